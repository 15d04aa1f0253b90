// Shared memory by 32-bit address: matrix loads and stores, and the 128-byte swizzle.
#pragma once

#include "ptx/common.cuh"

namespace maskl::device {

MASKL_INLINE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

/// The block's dynamic shared memory, of which the host gives it `bytes`.
template <class Storage, u32 bytes>
MASKL_INLINE Storage& dynamic_shared() {
  static_assert(sizeof(Storage) <= bytes);
  extern __shared__ __align__(1024) char memory[];
  return *reinterpret_cast<Storage*>(memory);
}

/// On Hopper a tile is stored as slabs of 64 elements by all its rows. Within a slab's 128-byte row, 16-byte chunks are
/// permuted by the row's number, so that eight rows of one chunk fall in different banks.
constexpr i32 slab_columns = 64;
constexpr i32 slab_row_bytes = 128;
constexpr i32 chunk_bytes = 16;
constexpr i32 slab_chunks = slab_row_bytes / chunk_bytes;

MASKL_INLINE constexpr i32 slabs_for(i32 columns) { return round_up(columns, slab_columns) / slab_columns; }

/// The byte offset of a chunk in a tile of `rows` rows, which starts at a multiple of 1024 bytes.
template <i32 rows>
MASKL_INLINE u32 swizzled(u32 row, u32 chunk) {
  return (chunk / slab_chunks * rows + row) * slab_row_bytes + (chunk ^ row) % slab_chunks * chunk_bytes;
}

/// Four 8 x 8 matrices. Lanes 8 * i to 8 * i + 7 give the addresses of the rows of the one in register i.
MASKL_INLINE void load_matrices(u32 address, u32* to) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

MASKL_INLINE void load_matrices_transposed(u32 address, u32* to) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(address)
               : "memory");
}

MASKL_INLINE void store_matrices(u32 address, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(a), "r"(b),
               "r"(c), "r"(d)
               : "memory");
}

}  // namespace maskl::device
