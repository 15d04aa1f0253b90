// The decoding kernel, for sequences of a few queries. Reading keys and values is all its cost, so a block keeps many
// copies in flight, reads each key once for all the rows of its head, and never reads a key that no row keeps.
#pragma once

#include "attention/dropout_pattern.cuh"
#include "attention/forward_rows.cuh"
#include "attention/key_rows.cuh"
#include "decode/partials.cuh"
#include "decode/products.cuh"

namespace maskl::device {

/// Attends up to 16 rows for each warp, all of one key head, to one segment's tiles. A step is 16 keys for each warp.
template <class Config, class Mask, class Score>
class DecodePass {
  using Element = typename Config::Element;
  using Stored = typename Config::Stored;
  static constexpr i32 warps = Config::warps;
  static constexpr i32 chunk_keys = 16;
  static constexpr i32 step_keys = warps * chunk_keys;
  static constexpr i32 steps_per_tile = tile_keys / step_keys;
  using Values = StepTile<Config, step_keys, Config::value_part>;
  using Scores = float[1][chunk_keys / 2];
  static constexpr bool has_spare_registers = DecodeQueries<Config>::is_in_registers;

 public:
  static constexpr i32 most_rows = warps * warp_rows;

  struct Stage {
    StepTile<Config, step_keys, Config::head_dim> k;
    Values v;
    unsigned short keepers[warps][step_keys];  ///< For each block of 16 rows and each key: which rows keep it.
    i32 first_key;
  };

  MASKL_INLINE DecodePass(const DecodeArguments& args, const typename Mask::Data& mask,
                          const typename Score::Data& score, Stage* stages, i32 b, const Sequence& sequence,
                          i32 kv_head, i32 first_row)
      : args_(args),
        mask_(mask),
        score_(score),
        stages_(stages),
        b_(b),
        sequence_(sequence),
        kv_head_(kv_head),
        rows_(args.batch, sequence),
        first_row_(first_row),
        warp_(warp_index()),
        row_block_(warp_ / rows_.slices),
        slice_(warp_ % rows_.slices),
        scale_(args.scale * value_for(args.k_scale, kv_head)) {}

  MASKL_INLINE void run(const DecodeTile* tiles, i32 count, i32 part) {
    const i32 steps = count * steps_per_tile;
    Ahead next = look_ahead(tiles[0].key_and_full, 0);
    i32 later_tile = tiles[min(1, steps - 1) / steps_per_tile].key_and_full;
    const Eviction eviction = eviction_for(args_, rows_.count <= most_rows);
    softmax_.reset();
#pragma unroll 1
    for (i32 step = 1 - Config::stages; step < steps; ++step) {
      if constexpr (Config::stages > 1) wait_for_copies<Config::stages - 2>();
      // Everyone's copies for this step have landed, and everyone has left the stage that is filled next.
      __syncthreads();
      const i32 ahead = step + Config::stages - 1;
      if (ahead < steps) {
        // With one stage, the copies need all the registers that they can get.
        if constexpr (Config::stages == 1) next = look_ahead(tiles[ahead / steps_per_tile].key_and_full, ahead);
        Stage& stage = stages_[ahead % Config::stages];
        const Stored* mine = mask_step(next, stage);
        // The list and the page table are read a step before they are needed, so that copies never wait for them.
        next = look_ahead(later_tile, min(ahead + 1, steps - 1));
        later_tile = tiles[min(ahead + 2, steps - 1) / steps_per_tile].key_and_full;
        start_copies(mine, stage, eviction);
      }
      commit_copies();
      // These can wait until the first copies are on their way.
      if (ahead == max(Config::stages - 2, 0)) {
        load_queries();
        if constexpr (has_spare_registers) find_partials(part);
      }
      if constexpr (Config::stages == 1) {
        wait_for_copies<0>();
        __syncthreads();
      }
      if (step < 0) continue;
#pragma unroll 1
      for (i32 chunk = slice_; chunk < warps; chunk += rows_.slices) {
        attend(stages_[step % Config::stages], chunk * chunk_keys);
      }
    }
    if constexpr (!has_spare_registers) find_partials(part);
    if constexpr (!Mask::keeps_all) report_non_finite(args_.results, out_[0]);
    store_partials();
  }

 private:
  /// What a thread must know to start a step.
  struct Ahead {
    i32 key_and_full;  ///< As a DecodeTile's, but of the step.
    KeyRow place;      ///< Of this thread's key.
  };

  MASKL_INLINE KeyRows<Config::paged> key_rows() const { return {args_.pages, args_.batch.kv}; }
  MASKL_INLINE i32 my_slot() const { return warp_ * chunk_keys + lane_index() % chunk_keys; }
  MASKL_INLINE i32 my_row(i32 which) const { return first_row_ + row_block_ * warp_rows + row_in_warp(which); }
  MASKL_INLINE i32 position_of_row(i32 which) const { return sequence_.q.offset + my_row(which) / rows_.group; }
  MASKL_INLINE Context context_for(i32 row) const {
    return context_of(args_.batch, b_, kv_head_ * rows_.group + row % rows_.group, sequence_);
  }

  /// Spare rows repeat the last one.
  MASKL_INLINE void load_queries() {
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const i32 row = min(my_row(which), rows_.count - 1);
      const Context c = context_for(row);
      queries_.open(which,
                    row_of<Element>(args_.q, corner_of(args_.batch.q, sequence_.q, b_, c.h, 0), row / rows_.group),
                    my_row(which) >= rows_.count);
      heads_[which] = c.h;
      score_heads_[which] = Score::head(score_, c);
      score_queries_[which] = Score::query(score_, c, score_heads_[which], sequence_.q.offset + row / rows_.group);
    }
  }

  MASKL_INLINE void find_partials(i32 part) {
    const PartialPlaces places = partial_places(args_, b_, kv_head_, rows_.count);
    first_partial_ = places.first + static_cast<i64>(first_row_) * places.per_row + (part - places.first_part);
    partials_per_row_ = places.per_row;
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

  MASKL_INLINE Ahead look_ahead(i32 tile_key_and_full, i32 step) const {
    const i32 key_and_full = tile_key_and_full + step % steps_per_tile * step_keys;
    return {key_and_full, key_rows().find(b_, sequence_.kv, (key_and_full & ~1) + my_slot())};
  }

  /// Each warp masks 16 keys. Returns where this thread's key lies: in K for the warp's first half, and in V for its
  /// second. Null for a key that no row keeps, or whose page is out of range.
  MASKL_INLINE const Stored* mask_step(const Ahead& step, Stage& stage) const {
    const i32 first_key = step.key_and_full & ~1;
    const i32 slot = my_slot();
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
    const Stored* in_k = key_rows().template address<Stored>(args_.k, step.place, kv_head_);
    const Stored* in_v = key_rows().template address<Stored>(args_.v, step.place, kv_head_);
    if (keepers == 0 || (Config::paged && in_k == nullptr)) return nullptr;
    return finds_keys ? in_k : in_v + first_value_column<Config>();
  }

  MASKL_INLINE void start_copies(const Stored* mine, Stage& stage, Eviction eviction) const {
    copy_found_rows(stage.k, warp_ * chunk_keys, Config::head_dim, mine, 0, eviction);
    copy_found_rows(stage.v, warp_ * chunk_keys, used_value_columns<Config>(), mine, chunk_keys, eviction);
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

    Scores scores = {};
    multiply_keys(scores, queries_, stage.k, first_slot);
    apply_score(stage.first_key + first_slot, scores[0]);
    drop_masked(scores[0], bits);
    float factors[2];
    if (softmax_.absorb(scores[0], unit_of_scores<Score>(scale_) * log2_e, factors)) scale_rows(out_[0], factors);
    if constexpr (Config::dropout) apply_dropout(stage.first_key + first_slot, scores[0]);
    multiply_values<Config>(out_, scores, stage.v, first_slot);
  }

  MASKL_INLINE void apply_score(i32 first_key, float (&scores)[8]) const {
    if constexpr (Score::is_identity) {
      if (!(scale_ > 0)) scale_rows(scores, {scale_, scale_});
    } else {
#pragma unroll
      for (i32 i = 0; i < 8; ++i) {
        const i32 row = row_of_accumulator(i);
        const Context c = context_of(args_.batch, b_, heads_[row], sequence_);
        const i32 kv = sequence_.kv.offset + first_key + column_of_bit(bit_of_accumulator(i));
        scores[i] =
            Score::pair(score_, c, score_heads_[row], score_queries_[row], Score::key(score_, c, score_heads_[row], kv),
                        kv - position_of_row(row), scores[i] * scale_);
      }
    }
  }

  MASKL_INLINE void apply_dropout(i32 first_key, float (&weights)[8]) const {
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const DropoutPattern<true> pattern(args_.dropout, context_of(args_.batch, b_, heads_[which], sequence_));
      const u32 query_word = pattern.query(position_of_row(which));
#pragma unroll
      for (i32 bit = 0; bit < 4; ++bit) {
        const u32 key_word = pattern.key(sequence_.kv.offset + first_key + column_of_bit(bit));
        if (!pattern.keeps(query_word, key_word)) weights[accumulator_of(which, bit)] = 0;
      }
    }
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
        store_values<Config>(result.values, out_[0], which);
      }
      __syncthreads();
      sum_slices<Config>(results, count, rows_.slices,
                         [&](i32 row, i32 column, const Partial& sum) { store(done + row, column, sum); });
    }
  }

  MASKL_INLINE void store(i32 row_in_pass, i32 column, const Partial& sum) const {
    if (partials_per_row_ > 1) {
      const i64 partial = first_partial_ + row_in_pass * partials_per_row_;
      if (column == 0) args_.partials.weights[partial] = sum.weight;
      *reinterpret_cast<float4*>(args_.partials.values + partial * Config::value_dim + column) = sum.values;
      return;
    }
    const i32 row = first_row_ + row_in_pass;
    Corner at = corner_of(args_.batch.q, sequence_.q, b_, context_for(row).h, row / rows_.group);
    at.column = column;
    HeadEpilogue(args_, at.head, kv_head_).template store<Element>(args_.results, at, sum);
  }

  const DecodeArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Stage* const stages_;
  const i32 b_;
  const Sequence sequence_;
  const i32 kv_head_;
  const DecodeRows<warps> rows_;
  const i32 first_row_;
  const i32 warp_;
  const i32 row_block_;
  const i32 slice_;
  const float scale_;

  i64 first_partial_;
  i32 partials_per_row_;
  i32 heads_[2];
  typename Score::Head score_heads_[2];
  typename Score::Query score_queries_[2];
  OnlineSoftmax softmax_;
  DecodeQueries<Config> queries_;
  float out_[1][Values::columns / 2] = {};
};

/// One block for each part and key head. Neighbouring blocks read the heads of the same pages at the same time.
template <class Config, class Mask, class Score>
MASKL_INLINE void decode_kernel(const DecodeArguments& args, const typename Mask::Data& mask,
                                const typename Score::Data& score) {
  using Pass = DecodePass<Config, Mask, Score>;
  auto& stages = dynamic_shared<typename Pass::Stage[Config::stages], Config::shared_bytes>();
  prefetch_work(args);
  let_next_kernel_start();

  const i32 kv_head = static_cast<i32>(blockIdx.x) % args.batch.kv_heads;
  const i32 part = static_cast<i32>(blockIdx.x) / args.batch.kv_heads;
  const i32* before = args.list.tiles_before;
  const Split split = split_of(args);
  i32 begin = split.start_of_part(part);
  const i32 end = is_foreign(args.stamp) ? begin : min(split.start_of_part(part + 1), before[args.batch.sequences]);
  while (begin < end) {
    const i32 b = args.list.tiles[begin].b;
    const i32 count = min(before[b + 1], end) - begin;
    const Sequence sequence = sequence_of(args.batch, b);
    // The caller may have changed the lengths since planning, and only this many rows have room.
    const i32 rows = sequence.q.len <= args.max_queries ? DecodeRows<Config::warps>(args.batch, sequence).count : 0;
    for (i32 first_row = 0; first_row < rows; first_row += Pass::most_rows) {
      Pass(args, mask, score, stages, b, sequence, kv_head, first_row).run(args.list.tiles + begin, count, part);
    }
    begin += count;
  }
}

}  // namespace maskl::device
