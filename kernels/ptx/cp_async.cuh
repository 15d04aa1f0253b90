// Small copies from global to shared memory, which each thread starts and waits for itself.
#pragma once

#include "ptx/shared_memory.cuh"

namespace maskl::device {

/// Fills one chunk. It is there after wait_for_copies(), or at once if it had to be widened or the GPU has no cp.async.
template <class Element, class Stored>
MASKL_INLINE void copy_chunk(Element* to, const Stored* from, bool exists) {
  if constexpr (Float8<Stored> && is_same<Element, float>) {
    const u32 bytes = exists ? __ldg(reinterpret_cast<const u32*>(from)) : 0;
    const float2 low = unpack<F16>(widen<F16, Stored>(bytes)), high = unpack<F16>(widen<F16, Stored>(bytes >> 16));
    *reinterpret_cast<float4*>(to) = {low.x, low.y, high.x, high.y};
  } else if constexpr (!is_same<Element, Stored>) {
    const uint2 bytes = exists ? __ldg(reinterpret_cast<const uint2*>(from)) : uint2{};
    *reinterpret_cast<uint4*>(to) = widen_eight<Element, Stored>(bytes.x, bytes.y);
  } else if constexpr (instruction_set < 80) {
    *reinterpret_cast<uint4*>(to) = exists ? __ldg(reinterpret_cast<const uint4*>(from)) : uint4{};
  } else {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
                 "r"(exists ? chunk_bytes : 0)
                 : "memory");
  }
}

/// The operand of a copy's L2 hint.
enum class Eviction : u64 { normal = 0x1000000000000000, first = 0x12F0000000000000, last = 0x14F0000000000000 };

/// As copy_chunk(), with hints for L2, which may fetch 256 bytes at the first request.
template <bool fetches_ahead>
MASKL_INLINE void copy_with_hints(u32 to, const void* from, bool exists, Eviction eviction) {
#define MASKL_COPY(fetched)                                                                                  \
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::" fetched " [%0], [%1], 16, %2, %3;" ::"r"(to), \
               "l"(from), "r"(exists ? chunk_bytes : 0), "l"(static_cast<u64>(eviction))                     \
               : "memory")
  if constexpr (fetches_ahead) {
    MASKL_COPY("256B");
  } else {
    MASKL_COPY("128B");
  }
#undef MASKL_COPY
}

MASKL_INLINE void copy_float(float* to, const float* from) {
  if constexpr (instruction_set < 80) {
    *to = __ldg(from);
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from) : "memory");
  }
}

MASKL_INLINE void commit_copies() {
  if constexpr (instruction_set >= 80) asm volatile("cp.async.commit_group;" ::: "memory");
}
template <i32 still_running>
MASKL_INLINE void wait_for_copies() {
  if constexpr (instruction_set >= 80) asm volatile("cp.async.wait_group %0;" ::"n"(still_running) : "memory");
}

}  // namespace maskl::device
