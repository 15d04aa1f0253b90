// Attends one sequence's rows to its own tiles. It never reads a key that no row keeps.
#pragma once

#include "attention/forward_rows.cuh"
#include "decode/partials.cuh"
#include "decode/scores.cuh"
#include "decode/stage.cuh"

namespace maskl::device {

/// Up to 16 rows for each warp, all of one key head, and one segment's tiles.
template <class Config, class Mask, class Score>
class SequencePass {
  using Element = typename Config::Element;
  using Stored = typename Config::Stored;
  using Stage = DecodeStage<Config>;
  using Values = typename Stage::Values;
  static constexpr i32 warps = Config::warps;
  static constexpr i32 chunk_keys = Stage::warp_keys;
  using Scores = float[1][chunk_keys / 2];

 public:
  static constexpr i32 most_rows = warps * warp_rows;

  MASKL_INLINE SequencePass(const DecodeArguments& args, const typename Mask::Data& mask,
                            const typename Score::Data& score, DecodeStorage<Config>& shared, i32 b,
                            const Sequence& sequence, i32 kv_head, i32 first_row)
      : args_(args),
        mask_(mask),
        score_(score),
        stages_(shared.stages),
        destination_(shared.destination),
        b_(b),
        sequence_(sequence),
        kv_head_(kv_head),
        rows_(args.batch, sequence),
        first_row_(first_row),
        warp_(warp_index()),
        row_block_(warp_ / rows_.slices),
        slice_(warp_ % rows_.slices),
        scale_(product_scale(args, b, kv_head)),
        queries_(shared.queries()) {}

  MASKL_INLINE void run(const DecodeTile* tiles, i32 count, i32 part) {
    const i32 steps = count * Stage::per_tile;
    StepAhead next = look_ahead(tiles[0].key_and_full, 0);
    i32 later_tile = tiles[min(1, steps - 1) / Stage::per_tile].key_and_full;
    const Eviction eviction = eviction_for(args_, rows_.count <= most_rows);
    softmax_.reset();
    const auto fetch = [&](i32 step, Stage& stage) {
      // With one stage, the copies need all the registers that they can get.
      if constexpr (Config::stages == 1) next = look_ahead(tiles[step / Stage::per_tile].key_and_full, step);
      const Stored* mine = mask_step(next, stage);
      // The list and the page table are read a step before they are needed, so that copies never wait for them.
      next = look_ahead(later_tile, min(step + 1, steps - 1));
      later_tile = tiles[min(step + 2, steps - 1) / Stage::per_tile].key_and_full;
      stage.start_copies(mine, warp_, eviction);
    };
    const auto meanwhile = [&] {
      load_queries();
      find_partials(part);
      // Cleared only now, the sums leave their registers to the above.
      clear(out_);
    };
    stream_steps(stages_, steps, fetch, meanwhile, [&](const Stage& stage) {
#pragma unroll 1
      for (i32 chunk = slice_; chunk < warps; chunk += rows_.slices) attend(stage, chunk * chunk_keys);
    });
    if constexpr (!Mask::keeps_all) report_non_finite(args_.results, out_[0]);
    store_partials();
  }

 private:
  MASKL_INLINE i32 my_row(i32 which) const { return first_row_ + row_block_ * warp_rows + row_in_warp(which); }
  MASKL_INLINE Context context_for(i32 row) const {
    return context_of(args_.batch, b_, kv_head_ * rows_.group + row % rows_.group, sequence_);
  }

  /// Spare rows repeat the last one.
  MASKL_INLINE void load_queries() {
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const i32 row = min(my_row(which), rows_.count - 1);
      const Context c = context_for(row);
      queries_.open(
          which,
          row_of<typename Config::Query>(args_.q, corner_of(args_.batch.q, sequence_.q, b_, c.h, 0), row / rows_.group),
          my_row(which) >= rows_.count);
      heads_[which] = c.h;
      scores_.open(score_, which, {c, sequence_.q.offset + row / rows_.group});
    }
  }

  MASKL_INLINE void find_partials(i32 part) const {
    const Membership membership = membership_of<Config>(args_, b_, sequence_);
    const PartialPlaces places = places_of_sequence(args_, b_, membership, kv_head_, rows_.count);
    if (threadIdx.x == 0)
      destination_ = {places.of_row(first_row_) + (part - places.first_part), places.is_final ? 0 : places.per_row};
  }

  /// Which of this pass's rows keep a key. The two half-warps have the same keys, and share out the rows.
  MASKL_INLINE u64 keepers_of(i32 key) const {
    const i32 alike = Mask::uses_head ? 1 : rows_.group;
    const i32 end = min(first_row_ + most_rows, rows_.count);
    u64 keepers = 0;
    for (i32 row = (first_row_ / alike + lane_index() / chunk_keys) * alike; row < end; row += 2 * alike) {
      const Context c = context_for(row);
      const auto head = Mask::head(mask_, c);
      const auto query = Mask::query(mask_, c, head, sequence_.q.offset + row / rows_.group);
      if (Mask::pair(mask_, c, head, query, Mask::key(mask_, c, head, sequence_.kv.offset + key))) {
        const i32 from = max(row, first_row_);
        keepers |= ~0ULL >> (64 - (min(row + alike, end) - from)) << (from - first_row_);
      }
    }
    return keepers | __shfl_xor_sync(all_lanes, keepers, chunk_keys);
  }

  MASKL_INLINE StepAhead look_ahead(i32 tile_key_and_full, i32 step) const {
    return Stage::look_ahead(args_, b_, sequence_.kv, tile_key_and_full, step, warp_);
  }

  /// Each warp masks 16 keys. Returns the address of this thread's, or null if no row keeps it.
  MASKL_INLINE const Stored* mask_step(const StepAhead& step, Stage& stage) const {
    const i32 first_key = step.key_and_full & ~1;
    const i32 slot = Stage::slot_of(warp_);
    const i32 key = first_key + slot;
    u64 keepers =
        Mask::keeps_all || step.key_and_full != first_key ? ~0ULL : keepers_of(min(key, sequence_.kv.len - 1));
    if (key >= sequence_.kv.len) keepers = 0;
    const bool finds_keys = lane_index() < chunk_keys;
#pragma unroll
    for (i32 pair = 0; pair < warps; pair += 2) {
      const i32 block = pair + (finds_keys ? 0 : 1);
      if (block < warps) stage.keepers[block][slot] = static_cast<unsigned short>(keepers >> (block * warp_rows));
    }
    if (threadIdx.x == 0) stage.first_key = first_key;
    const Stored* mine = Stage::address_of(args_, step.place, kv_head_);
    return keepers != 0 ? mine : nullptr;
  }

  MASKL_INLINE void attend(const Stage& stage, i32 first_slot) {
    const u32* keepers = reinterpret_cast<const u32*>(&stage.keepers[row_block_][first_slot]) + lane_index() % 4;
    const u32 near = keepers[0];
    const u32 far = keepers[4];
    if (!__any_sync(all_lanes, (near | far) != 0)) return;
    PairBits bits;
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const u32 spread = (near >> row_in_warp(which) & 0x10001) | (far >> row_in_warp(which) & 0x10001) << 2;
      bits.rows[which] = spread | spread >> 15;
    }

    const auto row_at = [&](i32 which) {
      return DecodeRow{context_of(args_.batch, b_, heads_[which], sequence_),
                       sequence_.q.offset + my_row(which) / rows_.group};
    };
    Scores scores = {};
    multiply_keys(scores, queries_, stage.k, first_slot);
    scores_.apply(score_, row_at, stage.first_key + first_slot, scale_, scores[0]);
    drop_masked(scores[0], bits);
    float factors[2];
    if (softmax_.absorb(scores[0], unit_of_scores<Score>(scale_) * log2_e, factors)) scale_rows(out_[0], factors);
    if constexpr (Config::dropout) drop_weights(args_.dropout, row_at, stage.first_key + first_slot, scores[0]);
    multiply_values<Config>(out_, scores, stage.v, first_slot);
  }

  /// The warps leave their results where the stages were, as many rows at a time as fit, and the block sums them.
  MASKL_INLINE void store_partials() const {
    using Result = SliceResult<Values::columns>;
    constexpr i32 room = sizeof(Stage[Config::stages]) / sizeof(Result);
    static_assert(room >= warps);
    auto* results = reinterpret_cast<Result*>(stages_);
    const float totals[2] = {sum_over_row(softmax_.sums[0]), sum_over_row(softmax_.sums[1])};
    const i32 at_once = room >> highest_bit(rows_.slices);
    const i32 all = min(rows_.count - first_row_, most_rows);
#pragma unroll 1
    for (i32 done = 0; done < all; done += at_once) {
      const i32 count = min(all - done, at_once);
      __syncthreads();
#pragma unroll
      for (i32 which = 0; which < 2; ++which) {
        const i32 row = my_row(which) - first_row_ - done;
        if (row < 0 || row >= count) continue;
        Result& result = results[slice_ * count + row];
        if (lane_index() % 4 == 0)
          result.weight = {softmax_.reference[which] * unit_of_scores<Score>(scale_), totals[which]};
        for_each_value_pair<Config>(out_[0], which, [&](i32 column, float low, float high) {
          store_two(result.values + column, {low, high});
        });
      }
      __syncthreads();
      sum_slices<Config>(results, count, rows_.slices,
                         [&](i32 row, i32 column, const Partial& sum) { store(done + row, column, sum); });
    }
  }

  MASKL_INLINE void store(i32 row_in_pass, i32 column, const Partial& sum) const {
    if (destination_.partials_per_row > 0) {
      const i64 partial = destination_.first_partial + row_in_pass * destination_.partials_per_row;
      if (column == 0) args_.partials.weights[partial] = sum.weight;
      *reinterpret_cast<float4*>(args_.partials.values + partial * Config::value_dim + column) = sum.values;
      return;
    }
    const i32 row = first_row_ + row_in_pass;
    Corner at = corner_of(args_.batch.q, sequence_.q, b_, context_for(row).h, row / rows_.group);
    at.column = column;
    HeadEpilogue(args_, b_, at.head, kv_head_).template store<Element>(args_.results, at, sum);
  }

  const DecodeArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Stage* const stages_;
  Destination& destination_;
  const i32 b_;
  const Sequence sequence_;
  const i32 kv_head_;
  const DecodeRows<warps> rows_;
  const i32 first_row_;
  const i32 warp_;
  const i32 row_block_;
  const i32 slice_;
  const float scale_;

  i32 heads_[2];
  DecodeScores<Score> scores_;
  OnlineSoftmax softmax_;
  DecodeQueries<Config, Config::parks_queries> queries_;
  float out_[1][Values::columns / 2] = {};
};

}  // namespace maskl::device
