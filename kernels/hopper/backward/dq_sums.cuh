// Adds a warp's share of one step's dQ to the sums in device memory.
#pragma once

#include "hopper/backward/storage.cuh"

namespace maskl::device {

MASKL_INLINE void add_four(float* to, const float* values) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(values[0]), "f"(values[1]),
               "f"(values[2]), "f"(values[3])
               : "memory");
}

/// In the deterministic mode, a sequence's key tiles add to each sum in order. All items take their steps in one order,
/// and each warp publishes how far it has come; the same warp of the next key tile stays behind that. An item waits
/// only for one with an earlier ticket, which is running or done.
class Turn {
 public:
  static constexpr u32 finished = 0xffffffffU;

  MASKL_INLINE Turn(const BackwardArguments& args, const Item& item, i32 warp)
      : mine_(args.progress + static_cast<i64>(item.ticket) * backward_warps + warp),
        ahead_(item.follows_a_row ? mine_ - static_cast<i64>(args.work.copies) * backward_warps : nullptr) {}

  /// Counts from 1, over all the steps that an item could take.
  static MASKL_INLINE u32 place_of(const BackwardArguments& args, const Tile& tile) {
    const Tiling& blocks = args.query_blocks;
    const u32 from_last = blocks.per_sequence - 1 - tile.first_column / blocks.size;
    const u32 head = tile.head_in_item();
    return 1 + (args.plan.grid.heads > 1 ? head * blocks.per_sequence + from_last
                                         : from_last * args.work.heads_per_item + head);
  }

  MASKL_INLINE void wait(u32 place) const {
    for (u32 reached = ahead_ == nullptr ? finished : 0; reached < place;) {
      asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(reached) : "l"(ahead_) : "memory");
    }
    __syncwarp();
  }

  MASKL_INLINE void pass(u32 place) const {
    __threadfence();
    __syncwarp();
    if (lane_index() == 0) asm volatile("st.release.gpu.global.u32 [%0], %1;" ::"l"(mine_), "r"(place) : "memory");
  }

 private:
  u32* mine_;
  const u32* ahead_;
};

template <i32 step_queries>
MASKL_INLINE void add_dq(const BackwardArguments& args, const Item& item, const Tile& tile, i32 warp,
                         const float (&dq)[4 * dq_groups]) {
  const bool is_ordered = args.work.keeps_order;
  if (!tile.is(Tile::blank)) {
    if (is_ordered) Turn(args, item, warp).wait(Turn::place_of(args, tile));
    const i64 block = query_block<step_queries>(args, item.b, item.first_head + tile.head_in_item(), item.sequence.kv,
                                                tile.first_column);
    float* sums = args.dq_sums + block * step_elements + 4 * (warp * dq_groups * warp_size + lane_index());
#pragma unroll
    for (i32 group = 0; group < dq_groups; ++group) add_four(sums + 4 * group * warp_size, &dq[4 * group]);
  }
  if (!is_ordered) return;
  const Turn turn(args, item, warp);
  if (tile.is(Tile::last)) turn.wait(Turn::finished);
  turn.pass(tile.is(Tile::last) ? Turn::finished : Turn::place_of(args, tile));
}

}  // namespace maskl::device
