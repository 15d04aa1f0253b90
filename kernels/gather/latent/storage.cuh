// What the warpgroups of the latent kernel share. Steps are numbered across segments. Consumer n % 2 owns step n: it
// scores the keys in buffer n % 2. Both consumers then multiply the weights with their halves of the values.
#pragma once

#include "gather/finder.cuh"
#include "ptx/async.cuh"
#include "ptx/wgmma.cuh"

namespace maskl::device {

constexpr i32 warpgroup_threads = warpgroup_warps * warp_size;

/// Half of a buffer's values, which is freed and filled by itself. The first of a step also holds the keys' tail,
/// which is no part of the values, and the notes.
struct BufferHalf {
  Barrier filled;  ///< Producer to consumers.
  Barrier freed;   ///< The one consumer that reads it last, to the producer.
};

template <class Config>
struct alignas(1024) LatentStorage {
  static constexpr i32 side = warpgroup_rows;
  static constexpr i32 slabs = slabs_for(Config::head_dim);
  static constexpr i32 half_slabs = Config::value_dim / slab_columns / 2;
  static constexpr u32 slab_bytes = side * slab_row_bytes;
  static_assert(Config::tile_rows == side && Config::tile_columns == side);
  static_assert(2 * half_slabs * slab_columns == Config::value_dim && Config::value_dim <= Config::head_dim);

  char q[slabs * slab_bytes];
  char keys[2][slabs * slab_bytes];
  /// From each thread of a step's owner to the same thread of the other consumer, which owns the next step.
  uint4 weights[side / product_depth][warpgroup_threads];
  float2 sums[warpgroup_threads];
  float2 references[warpgroup_threads / QuadLayout::row_lanes];
  StepNotes<Config> notes[2];
  BufferHalf halves[2][2];  ///< By buffer, and in the order in which a step's keys are multiplied.
  Barrier q_filled, q_freed;
  Barrier handed_over[warpgroup_warps];  ///< Each warp of a step's owner to its counterpart, once a step.

  MASKL_INLINE void init() {
    for (i32 i = 0; i < 4; ++i) {
      halves[i / 2][i % 2].filled.init(warpgroup_warps);
      halves[i / 2][i % 2].freed.init(warpgroup_warps);
      handed_over[i].init(1);
    }
    q_filled.init(warpgroup_warps);
    q_freed.init(2 * warpgroup_warps);
  }
};

/// The half of the values' columns that comes first in a step. The owner's is freed first, but a fixed order gives a
/// step the same bits whoever owns it.
MASKL_INLINE u32 leading_half(const GatherArguments& args, u32 step) { return args.plan.keeps_places ? 0 : step % 2; }

/// Values that lie apart take the place of their keys, so a buffer is filled twice for each of its steps.
MASKL_INLINE u32 parity_of_keys(const GatherArguments& args, u32 step) { return args.values_apart ? 0 : step / 2 % 2; }
constexpr u32 parity_of_values = 1;

}  // namespace maskl::device
