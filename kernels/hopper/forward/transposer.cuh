// A product in e4m3 cannot transpose its operands. So these warps turn each V tile into one whose rows are dims, with
// every 16 keys in the order that a consumer's lanes hold their weights: 0, 1, 8, 9, 2, 3, 10, 11 and so on.
#pragma once

#include "hopper/forward/storage.cuh"

namespace maskl::device {

/// The warps take turns at the 16-byte chunks of a row, 32 keys at a time. Keys from `existing` on become zeros.
template <class Config>
MASKL_INLINE void transpose_values(char* from, char* to, i32 warp, i32 existing) {
  constexpr i32 keys = Config::tile_columns, groups = keys / warp_size, chunks = Config::value_dim / chunk_bytes;
  constexpr i32 warps = Storage<Config>::converting_warps;
  const i32 lane = lane_index();
  if (existing < keys) {
#pragma unroll 1
    for (i32 chunk = warp; chunk < chunks; chunk += warps) {
#pragma unroll 1
      for (i32 key = max(existing, 0) + lane; key < keys; key += warp_size)
        *reinterpret_cast<uint4*>(from + swizzled<keys>(key, chunk)) = {};
    }
    __syncwarp();
  }
  // ldmatrix moves pairs of dims. Half of the lanes store their odd dim first, so that eight rows fill all the banks.
  const u32 first_dim = lane < warp_size / 2 ? 0x6420 : 0x7531, second_dim = first_dim ^ 0x1111;
  const u32 dim = 2 * (lane % 8) + (lane / 4 + lane / 8) % 2;
  const u32 place = shared_address(to) + swizzled<Config::value_dim>(dim, lane / 16);
#pragma unroll 1
  for (i32 chunk = warp; chunk < chunks; chunk += warps) {
    const u32 source = shared_address(from) + swizzled<keys>(lane, chunk);
    u32 pairs[groups][4];
#pragma unroll
    for (i32 group = 0; group < groups; ++group)
      load_matrices_transposed(source + group * warp_size * slab_row_bytes, pairs[group]);
#pragma unroll
    for (i32 group = 0; group < groups; ++group) {
      const u32(&of)[4] = pairs[group];
      store_matrices((place + chunk * chunk_bytes * slab_row_bytes) ^ group * warp_size,
                     __byte_perm(of[0], of[1], first_dim), __byte_perm(of[0], of[1], second_dim),
                     __byte_perm(of[2], of[3], first_dim), __byte_perm(of[2], of[3], second_dim));
    }
  }
  fence_for_async_units();
  __syncwarp();
}

template <class Config>
MASKL_INLINE void run_transposer(Storage<Config>& shared, i32 warp) {
  if (elected()) shared.v_loaded.filled[0].arrive();
  for (u32 number = 0;; ++number) {
    shared.v_landed.wait(number);
    if (uniform(shared.stream.tile(number).is(Tile::stop))) return;
    const i32 existing = shared.existing_keys(number);
    Barrier& done = shared.v_loaded.acquire(number + 1);
    transpose_values<Config>(shared.landed_values(number), shared.values_of(number), warp, existing);
    if (elected()) done.arrive();
    shared.v_landed.release(number);
  }
}

}  // namespace maskl::device
