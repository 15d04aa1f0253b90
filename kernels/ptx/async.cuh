// Hopper's barriers, TMA, and register hand-over between warpgroups.
#pragma once

#include "ptx/cp_async.cuh"

namespace maskl::device {

/// compute-sanitizer takes cp.async's wait on a barrier for an arrival, and does not see that one lane can arrive for
/// its whole warp. With MASKL_SANITIZER=1, the same barriers are passed in slower ways that it follows.
#ifdef MASKL_SANITIZER
constexpr bool is_sanitized = true;
#else
constexpr bool is_sanitized = false;
#endif

/// Orders this thread's ordinary accesses to shared memory before later ones by TMA or the tensor cores.
MASKL_INLINE void fence_for_async_units() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

/// True in one lane of a converged warp.
MASKL_INLINE bool elected() {
  u32 chosen;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(chosen));
  return chosen != 0;
}

struct Barrier {
  u64 state;

  MASKL_INLINE void init(i32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals * (is_sanitized ? warp_size : 1))
                 : "memory");
  }
  /// Called by one lane.
  MASKL_INLINE void arrive() {
    if constexpr (is_sanitized) return arrive_times(warp_size);
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  /// One arrival, after all that the warp's lanes have read and written. It takes no branch.
  MASKL_INLINE void arrive_as_warp(bool does = true) {
    __syncwarp();  // elect.sync orders no other lane's accesses before the arrival.
    if (is_sanitized && does) arrive_times(1);
    if (!is_sanitized && (elected() & does)) arrive();
  }
  MASKL_INLINE void expect(u32 bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  MASKL_INLINE void arrive_expecting(u32 bytes) {
    if constexpr (is_sanitized) {
      expect(bytes);
      return arrive();
    }
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  /// As arrive_as_warp(). The current phase also waits for the lanes' earlier cp.async copies.
  MASKL_INLINE void arrive_after_copies() {
    include_copies();
    arrive_as_warp();
  }
  MASKL_INLINE void arrive_after_copies(u32 expected_bytes) {
    if constexpr (is_sanitized) {
      if (elected()) expect(expected_bytes);
      arrive_after_copies();
    } else {
      include_copies();
      __syncwarp();
      if (elected()) arrive_expecting(expected_bytes);
    }
  }
  /// Until the phase of this parity is complete. On a new barrier, parity 1 counts as complete.
  MASKL_INLINE void wait(u32 parity) {
    asm volatile(
        "{\n"
        ".reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n"
        "}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
  /// Whether wait() would return at once.
  MASKL_INLINE bool test(u32 parity) {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done)
                 : "r"(shared_address(this)), "r"(parity)
                 : "memory");
    return done != 0;
  }

 private:
  MASKL_INLINE void arrive_times(u32 count) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(count) : "memory");
  }
  MASKL_INLINE void include_copies() {
    if constexpr (is_sanitized) {
      commit_copies();
      wait_for_copies<0>();
      fence_for_async_units();
    } else {
      asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
    }
  }
};

/// A named barrier, for which `threads` counts those who arrive and those who wait. Number 0 is __syncthreads()'s.
template <i32 threads>
MASKL_INLINE void arrive_at_barrier(u32 number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(threads) : "memory");
}
template <i32 threads>
MASKL_INLINE void wait_at_barrier(u32 number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(threads) : "memory");
}

/// Hands a ring of buffers from a writing warp to reading warps. Use number n takes buffer n % stages.
template <u32 stages>
struct Pipeline {
  Barrier filled[stages];
  Barrier freed[stages];

  MASKL_INLINE void init(i32 reading_warps, i32 writing_warps = 1) {
    for (u32 stage = 0; stage < stages; ++stage) {
      filled[stage].init(writing_warps);
      freed[stage].init(reading_warps);
    }
  }
  /// Waits for the buffer's last readers, and returns the barrier that says when it is filled.
  MASKL_INLINE Barrier& acquire(u32 use) {
    freed[use % stages].wait((use / stages + 1) % 2);
    return filled[use % stages];
  }
  /// Whether acquire() would return at once.
  MASKL_INLINE bool is_free(u32 use) { return freed[use % stages].test((use / stages + 1) % 2); }
  MASKL_INLINE void wait(u32 use) { filled[use % stages].wait(use / stages % 2); }
  MASKL_INLINE void release(u32 use) { release_if(true, use); }
  MASKL_INLINE void release_if(bool is_done, u32 use) { freed[use % stages].arrive_as_warp(is_done); }
};

/// The block's dynamic shared memory, once its barriers are ready.
template <class Storage, u32 bytes>
MASKL_INLINE Storage& initialised_storage() {
  Storage& storage = dynamic_shared<Storage, bytes>();
  if (threadIdx.x == 0) storage.init();
  __syncthreads();
  return storage;
}

/// What lies outside the tensor loads as zeros.
MASKL_INLINE void load_box(u32 to, const TensorMap& map, Corner at, Barrier& done, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(to),
      "l"(&map), "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(shared_address(&done)),
      "l"(static_cast<u64>(eviction))
      : "memory");
}

MASKL_INLINE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map)); }

MASKL_INLINE void prefetch_box(const TensorMap& map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map), "r"(at.column),
               "r"(at.row), "r"(at.head), "r"(at.outer));
}

MASKL_INLINE void prefetch_bytes(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

MASKL_INLINE void load_bytes(u32 to, const void* from, u32 bytes, Barrier& done) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(shared_address(&done))
               : "memory");
}

MASKL_INLINE void store_box(const TensorMap& map, Corner at, u32 from, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3, %4}], [%5], %6;" ::"l"(
          &map),
      "r"(at.column), "r"(at.row), "r"(at.head), "r"(at.outer), "r"(from), "l"(static_cast<u64>(eviction))
      : "memory");
}

MASKL_INLINE void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
/// Until this thread's committed stores have read their source.
MASKL_INLINE void wait_for_store_sources() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

template <i32 registers>
MASKL_INLINE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(registers));
}
template <i32 registers>
MASKL_INLINE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(registers));
}

}  // namespace maskl::device
