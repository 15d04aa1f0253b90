// The key tiles that keep a block of queries take turns at its dQ. The first stores its share, and the last adds the
// sum to its own and writes dQ, so the sums need no pass before or after and seldom leave L2. Turns go by arrival, or
// in the deterministic mode in the keys' order. Either way a block waits only for one that is running.
// Among many key tiles turns cost more than those passes, so then they are taken only for the order.
#pragma once

#include "attention/backward/statistics.cuh"
#include "attention/items.cuh"
#include "plan/kept_tiles.cuh"

namespace maskl::device {

/// A column of the transposed plan: which key tiles keep a block of queries.
class Keepers {
 public:
  MASKL_INLINE Keepers(const Plan& plan, i32 b, i32 h, u32 query_block) : bit_(1U << query_block % span_tiles) {
    const Grid& grid = plan.grid;
    const i32 first_row =
        first_slot(grid.batch.q, grid.rows, grid.sequences > 1 ? b : 0) + (grid.heads > 1 ? h : 0) * grid.rows.slots;
    words_ = words_of(plan, first_row) + query_block / span_tiles;
    stride_ = grid.key_spans.per_sequence;
  }

  MASKL_INLINE const TileWord& word(i32 key_tile) const { return words_[static_cast<i64>(key_tile) * stride_]; }
  MASKL_INLINE bool keeps(i32 key_tile) const { return (word(key_tile).kept & bit_) != 0; }
  MASKL_INLINE bool drops(i32 key_tile) const { return (word(key_tile).dropped & bit_) != 0; }

  struct Count {
    i32 keepers;
    i32 first;  ///< If they follow each other, else -1.
  };

  /// Called by a whole warp, for the first `key_tiles`.
  MASKL_INLINE Count count(i32 key_tiles) const {
    i32 count = 0, last = -1, from_end = 0;
#pragma unroll 4
    for (i32 tile = lane_index(); tile < key_tiles; tile += warp_size) {
      if (!keeps(tile)) continue;
      ++count;
      last = tile;
      from_end = max(from_end, key_tiles - tile);
    }
    count = warp_sum(count);
    const i32 first = key_tiles - warp_max(from_end);
    return {count, warp_max(last) - first + 1 == count ? first : -1};
  }

 private:
  const TileWord* words_;
  i32 stride_;
  u32 bit_;
};

/// Whether the plan's rows are short enough for turns. A whole warp samples them, and all warps find the same.
class RowSample {
 public:
  /// No length of documents falls in with steps of the golden ratio.
  MASKL_INLINE explicit RowSample(const BackwardArguments& args) : most_steps_(args.most_steps_with_turns) {
    constexpr u32 golden_ratio = 0x9e3779b9;
    const Grid& grid = args.plan.grid;
    if (most_steps_ != 0)
      steps_ = args.plan.weights[__umulhi(lane_index() * golden_ratio, grid.heads * grid.rows.slots)];
  }

  MASKL_INLINE bool allows_turns() const { return warp_sum(steps_ > 0 ? steps_ - most_steps_ : 0) <= 0; }

 private:
  i32 most_steps_;
  i32 steps_ = 0;
};

/// What a key tile does with its share of a block's dQ.
enum class DqRole : u32 { none, adds, starts, finishes, is_alone };

/// A whole warp takes it on behalf of its block. Sums are touched only in L2, and only once the turn has been seen to
/// come, so waiting needs no acquire, which would empty L1 of the score's tables at every step.
class Turn {
 public:
  /// It touches no memory if nobody waits.
  MASKL_INLINE Turn(const BackwardArguments& args, const Item& item, i32 head, u32 query_block, i64 number, i32 keepers)
      : args_(args), turns_(args.dq_turns + number), keepers_(keepers) {
    if (!is_awaited()) return;
    if (!args.work.keeps_order && lane_index() == 0) rank_ = atomicAdd(&turns_->drawn, 1);
    look();
    if (!args.work.keeps_order) return;
    const i32 mine = item.first_row / args.plan.grid.rows.size;
    const i32 first = uniform(turns_->first_keeper);
    rank_ = first >= 0 ? mine - first : Keepers(args.plan, item.b, head, query_block).count(mine).keepers;
  }

  MASKL_INLINE DqRole role() const {
    const u32 rank = uniform(rank_);
    if (keepers_ == 1) return DqRole::is_alone;
    if (has_passes()) return DqRole::adds;
    return rank == 0 ? DqRole::starts : (rank + 1 == keepers_ ? DqRole::finishes : DqRole::adds);
  }

  MASKL_INLINE bool has_come() const {
    const u32 rank = uniform(rank_);
    return uniform(done_ >= (args_.work.keeps_order || rank + 1 == keepers_ ? rank : min(rank, 1U)));
  }
  MASKL_INLINE void look() {
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(done_) : "l"(&turns_->done) : "memory");
  }

  /// What to pass() when it is over, or null if nobody waits for that.
  MASKL_INLINE u32* counter() const { return uniform(rank_) + 1 < keepers_ && is_awaited() ? &turns_->done : nullptr; }
  /// After a barrier with the warps that added. Each lane may pass a turn.
  static MASKL_INLINE void pass(u32* counter) {
    if (counter != nullptr) {
      asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
    }
    __syncwarp();
  }

 private:
  MASKL_INLINE bool has_passes() const { return static_cast<i32>(keepers_) > args_.most_keepers_by_turns; }
  MASKL_INLINE bool is_awaited() const { return keepers_ > 1 && (args_.work.keeps_order || !has_passes()); }

  const BackwardArguments& args_;
  DqTurns* turns_;
  u32 keepers_;
  u32 rank_ = 0;
  u32 done_ = 0;
};

}  // namespace maskl::device
