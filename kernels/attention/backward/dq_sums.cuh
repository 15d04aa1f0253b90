// dQ is summed in device memory, in f32, one block of queries at a time. A block is stored as units of 16 queries by 8
// dims, each in the order that lets a warp add its accumulators with the fewest transactions.
#pragma once

#include "attention/backward/statistics.cuh"
#include "attention/items.cuh"
#include "plan/pair_bits.cuh"

namespace maskl::device {

constexpr i32 unit_columns = 8;
constexpr i32 unit_sums = warp_rows * unit_columns;
/// A unit is [lane][accumulator] where one instruction adds four floats, and otherwise [accumulator][lane].
constexpr bool adds_four_at_once = instruction_set >= 90;

/// The unit that starts at this row and column of a block.
template <class Config>
MASKL_INLINE float* sums_at(const BackwardArguments& args, i64 block, i32 row, i32 column) {
  return args.dq_sums + block * (Config::tile_columns * Config::head_dim) +
         (row * Config::head_dim + column * warp_rows);
}

/// A warp adds those columns of its accumulators that lie in [begin, end).
template <i32 count>
MASKL_INLINE void add_to_sums(float* first_unit, const float (&values)[count], i32 begin, i32 end) {
  float* const mine = first_unit + (adds_four_at_once ? 4 : 1) * lane_index();
#pragma unroll
  for (i32 unit = 0; unit < count / 4; ++unit) {
    if (unit * unit_columns < begin || unit * unit_columns >= end) continue;
    float* sums = mine + unit * unit_sums;
    const float* four = &values[4 * unit];
    if constexpr (adds_four_at_once) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(sums), "f"(four[0]), "f"(four[1]),
                   "f"(four[2]), "f"(four[3])
                   : "memory");
    } else {
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        asm volatile("red.global.add.f32 [%0], %1;" ::"l"(sums + i * warp_size), "f"(four[i]) : "memory");
      }
    }
  }
}

/// Rows `row` and `row` + 8 of a unit.
MASKL_INLINE void read_sums(const float* unit, i32 row, float (&rows)[2][unit_columns]) {
#pragma unroll
  for (i32 part = 0; part < 4; ++part) {
    const float4 loaded =
        __ldg(reinterpret_cast<const float4*>(unit) + (adds_four_at_once ? 4 * row + part : 8 * part + row));
    const float four[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
    for (i32 i = 0; i < 4; ++i) {
      const i32 holder = adds_four_at_once ? part : i;
      const i32 accumulator = adds_four_at_once ? i : part;
      rows[accumulator / 2][2 * holder + accumulator % 2] = four[i];
    }
  }
}

/// In the deterministic mode, a sequence's key tiles add to each sum in order. All items take their steps in one order,
/// and each warp publishes how far it has come; the same warp of the next key tile stays behind that. An item waits
/// only for one with an earlier ticket, which is running or done.
class Turn {
 public:
  MASKL_INLINE Turn(const BackwardArguments& args, const Item& item, i32 warp)
      : mine_(args.progress + static_cast<i64>(item.ticket) * most_backward_warps + warp),
        ahead_(item.follows_a_row ? mine_ - static_cast<i64>(args.work.copies) * most_backward_warps : nullptr) {}

  /// Counts from 1, over all the steps that an item could take.
  static MASKL_INLINE u32 place_of(const BackwardArguments& args, i32 first_query, u32 head, bool goes_head_by_head) {
    const Tiling& blocks = args.query_blocks;
    const u32 from_last = blocks.per_sequence - 1 - first_query / blocks.size;
    return 1 +
           (goes_head_by_head ? head * blocks.per_sequence + from_last : from_last * args.work.heads_per_item + head);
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

  /// The next item may need a place that this one skipped, so this one ends no sooner than the one ahead.
  MASKL_INLINE void finish() const {
    wait(finished);
    pass(finished);
  }

 private:
  static constexpr u32 finished = 0xffffffffU;

  u32* mine_;
  const u32* ahead_;
};

}  // namespace maskl::device
