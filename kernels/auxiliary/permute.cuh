// Copies a tensor between the caller's order and a lattice's slots.
#pragma once

#include "abi/lattice.h"
#include "ptx/common.cuh"

namespace maskl::device {

/// A warp takes a slot for each lane. Their rows are one run of units, of which a lane loads several before it stores.
template <class Unit>
MASKL_INLINE void permute_rows(const PermuteArguments& args, i64 first_row, Unit padding) {
  constexpr i32 in_flight = 4;
  const auto plane = static_cast<i32>(first_row / args.lattice.slots);
  const i32 own_token = token_in(args.lattice, static_cast<i32>(first_row % args.lattice.slots) + lane_index());
  Unit* slots = static_cast<Unit*>(args.slots) + first_row * args.units + lane_index();
  Unit* tokens = static_cast<Unit*>(args.tokens) + plane / args.heads * args.sequence_stride +
                 plane % args.heads * args.head_stride;
  const auto units = static_cast<u32>(args.units);
  for (u32 first = 0; first < units; first += in_flight) {
    Unit values[in_flight];
    Unit* targets[in_flight];
#pragma unroll
    for (u32 i = 0; i < in_flight; ++i) {
      const bool is_used = first + i < units;
      const u32 unit = (first + i) * warp_size + lane_index();
      const i32 token = __shfl_sync(all_lanes, own_token, static_cast<i32>(unit / units % warp_size));
      Unit* in_tokens =
          is_used && token >= 0 ? tokens + token * args.row_stride + unit % units * args.unit_stride : nullptr;
      Unit* in_slots = is_used ? slots + (first + i) * warp_size : nullptr;
      const Unit* source = args.to_slots ? in_tokens : in_slots;
      targets[i] = args.to_slots ? in_slots : in_tokens;
      values[i] = padding;
      if (in_tokens != nullptr) values[i] = *source;
    }
#pragma unroll
    for (u32 i = 0; i < in_flight; ++i) {
      if (targets[i] != nullptr) *targets[i] = values[i];
    }
  }
}

MASKL_INLINE void permute_kernel(const PermuteArguments& args) {
  const i64 first_row = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x / warp_size * warp_size;
  const u32 word = args.padding;
  if (args.unit_bytes == 1) permute_rows(args, first_row, static_cast<unsigned char>(word));
  if (args.unit_bytes == 2) permute_rows(args, first_row, static_cast<unsigned short>(word));
  if (args.unit_bytes == 4) permute_rows(args, first_row, word);
  if (args.unit_bytes == 16) permute_rows(args, first_row, uint4{word, word, word, word});
}

}  // namespace maskl::device
