// A warpgroup that computes 64 rows of every tile in the stream. It never drains between items: the scores of one
// tile are multiplied together with the values of the tile before, even when that one ended another item.
#pragma once

#include "attention/forward_rows.cuh"
#include "hopper/forward/storage.cuh"
#include "hopper/forward/weights.cuh"
#include "hopper/tiles.cuh"
#include "plan/tile_bits.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
class Consumer {
  using Shared = Storage<Config>;
  using Element = typename Config::Element;
  static constexpr i32 depth_steps = steps_for(Config::head_dim);
  static constexpr i32 keys = Shared::keys;
  using Weights = TileWeights<Element, keys>;
  /// See TileWeights::try_replacing. Beside a long score or dropout it would save little.
  static constexpr bool has_shortcut = !Score::is_long && !Config::dropout;
  /// Whether the shortcut needs help to stay within its registers.
  static constexpr bool is_tight = Config::head_dim > 128 ||
                                   (Config::q_in_registers && Config::value_dim > 64 && Config::value_dim <= 96) ||
                                   (Shared::warpgroups > 2 && !Score::is_identity);
  /// Added to a tile's flags when this warp must not take the shortcut, and when it took it in vain.
  static constexpr u32 unsettled = 1U << Tile::flag_bits;
  static constexpr u32 retried = 2 * unsettled;

 public:
  MASKL_INLINE Consumer(const ForwardArguments& args, const typename Mask::Data& mask,
                        const typename Score::Data& score, Shared& shared, i32 warp)
      : args_(args),
        mask_(mask),
        score_(score),
        shared_(shared),
        warp_(warp),
        head_in_tile_(warp * warp_rows / args.plan.grid.rows.size),
        first_row_(warp * warp_rows % args.plan.grid.rows.size) {}

  /// The first round multiplies values that do not exist, and the last one keys that do not. Both results are dropped.
  /// That costs less than a microsecond, and keeps one copy of the loop's body, which halves the time to compile it.
  /// A branch that is taken costs as much as two exponentials, so conditions that seldom hold share theirs.
  MASKL_INLINE void run() {
    bool adds = false;
    u32 flags = uniform(next_flags(0));
    for (u32 number = 0;; ++number) {
      const bool is_first = (flags & Tile::first) != 0;
      const bool stops = (flags & Tile::stop) != 0;
      PairBits bits = open_tile(number, flags);
      multiply_keys(number);
      shared_.v_loaded.wait(number);
      multiply_values(number, adds);
      adds = !is_first;

      float factors[2];
      if (has_shortcut && (flags & (Tile::first | Tile::masked | unsettled)) == 0) {
        u32 next;
        if (take_shortcut(number, flags, next)) {
          flags = next;
          continue;
        }
        flags |= unsettled | retried;
      } else {
        bits = with_stored_bits(number, flags, bits);
        await_scores(number, flags);
        if (!Score::is_identity && !stops) apply_score(number, 0, keys / 2);
        if ((flags & (Tile::first | unsettled)) != 0) {
          if (is_first && number > 0) finish_item(item_ - 1, factors);
          if (Score::is_identity) apply_score(number, 0, keys / 2);  // For a scale that is not positive.
        }
      }
      const auto outcome =
          weights_.replace(scores_, bits, is_first, (flags & (Tile::first | unsettled)) != 0, to_log2(), factors);
      apply_dropout(number);
      pin(out_);
      shared_.v_loaded.release_if((flags & retried) == 0, number);
      if (is_first | outcome.moved) {
        if (!is_first) scale_rows(out_, factors);
        if (is_first && number > 0) store_item(item_ - 1, factors);
        if (stops) break;
      }
      flags = uniform(next_flags(number + 1)) | (outcome.is_settled && scale_ > 0 ? 0 : unsettled);
    }
    wait_for_store_sources();
  }

 private:
  MASKL_INLINE i32 warpgroup() const { return warp_ / warpgroup_warps; }
  MASKL_INLINE float to_log2() const { return unit_of_scores<Score>(scale_) * log2_e; }

  MASKL_INLINE u32 next_flags(u32 number) const {
    shared_.k_loaded.wait(number);
    return shared_.stream.tile(number).flags;
  }

  MASKL_INLINE Context context_for(const Item& item) const {
    return context_of(args_.plan.grid.batch, item.b, item.first_head + head_in_tile_, item.sequence);
  }

  /// Does what must come before a tile's product, while the scores' registers are still free.
  MASKL_INLINE PairBits open_tile(u32 number, u32 flags) {
    PairBits bits{all_lanes, all_lanes};
    if ((flags & (Tile::first | Tile::evaluate | Tile::ragged)) == 0) return bits;
    if ((flags & Tile::first) != 0) ++item_;
    if ((flags & Tile::stop) != 0) return {};
    if ((flags & Tile::first) != 0) open_item(item_);
    if ((flags & (Tile::evaluate | Tile::ragged)) == 0) return bits;
    const Item& item = shared_.stream.item(item_);
    const i32 first_column = shared_.stream.tile(number).first_column;
    if (!Mask::keeps_all && (flags & Tile::evaluate) != 0) {
      bits = evaluate_strip<Mask, keys, (Mask::is_large ? 1 : 2)>(mask_, context_for(item), item.first_row + first_row_,
                                                                  first_column);
    }
    return bits & pairs_below(item.sequence.kv.len - first_column);
  }

  MASKL_INLINE void open_item(u32 number) {
    const Item& item = shared_.stream.item(number);
    scale_ = scale_for<Config>(args_, item.kv_head);
    row_scores_.open(score_, context_for(item), item.first_row + first_row_);
    shared_.q_loaded.wait(number);
    if constexpr (Config::q_in_registers) {
      const u32 tile = shared_address(shared_.q[number % Config::q_stages]);
      const u32 row = warp_ * warp_rows + lane_index() % warp_rows;
#pragma unroll
      for (i32 step = 0; step < depth_steps; ++step) {
        load_matrices(tile + swizzled<Shared::rows>(row, 2 * step + lane_index() / warp_rows), &queries_[4 * step]);
      }
    }
  }

  MASKL_INLINE void multiply_keys(u32 number) {
    const SharedMatrix<keys> k(shared_address(shared_.k[number % Config::stages]));
    const SharedMatrix<Shared::rows> queries(shared_address(shared_.q[item_ % Config::q_stages]) +
                                             warpgroup() * warpgroup_rows * slab_row_bytes);
    if constexpr (Config::q_in_registers) pin(queries_);
    begin_products();
#pragma unroll
    for (i32 step = 0; step < depth_steps; ++step) {
      if constexpr (Config::q_in_registers) {
        multiply_held<Element, Product::a_bt, keys / 2>(scores_, &queries_[4 * step], k.columns(step), step > 0);
      } else {
        multiply<Element, Product::a_bt, keys / 2>(scores_, queries.columns(step), k.columns(step), step > 0);
      }
    }
    commit_products();
  }

  /// Of the tile before. Each chunk is a group of its own, whose weights can be replaced as soon as it is done.
  MASKL_INLINE void multiply_values(u32 number, bool adds) {
    const SharedMatrix<keys> values(shared_address(shared_.v[number % Config::stages]));
    begin_products();
#pragma unroll
    for (i32 step = 0; step < keys / product_depth; step += Weights::chunk_steps) {
      multiply_down<Element>(out_, weights_.packed, values, adds, step, step + Weights::chunk_steps);
      commit_products();
    }
  }

  MASKL_INLINE PairBits with_stored_bits(u32 number, u32 flags, PairBits bits) const {
    const u32 ignored = (flags & Tile::has_bits) != 0 ? 0 : all_lanes;
    return bits & read_strip(shared_.bits[number % Config::stages] + first_row_ * words_per_query,
                             [&](const u32* word) { return *word | ignored; });
  }

  /// Waits for a tile's first product, and frees what it read.
  MASKL_INLINE void await_scores(u32 number, u32 flags) {
    wait_for_products<Weights::chunks>();
    pin(scores_);
    shared_.k_loaded.release(number);
    shared_.q_loaded.release_if((flags & (Config::q_in_registers ? Tile::first : Tile::last)) != 0, item_);
  }

  MASKL_INLINE void apply_score(u32 number, i32 begin, i32 end) {
    const Item& item = shared_.stream.item(item_);
    row_scores_.apply(score_, context_for(item), item.first_row + first_row_, shared_.stream.tile(number).first_column,
                      scale_, scores_, begin, end);
  }

  MASKL_INLINE void apply_dropout(u32 number) {
    if constexpr (Config::dropout) {
      const Item& item = shared_.stream.item(item_);
      for_each_dropped<keys / 2>(args_.dropout, context_for(item), item.first_row + first_row_,
                                 shared_.stream.tile(number).first_column, [&](i32 i) { weights_.drop(i); });
    }
  }

  /// Applies the score, frees the round's buffers, and finds the next tile's flags. Returns whether the weights hold.
  MASKL_INLINE bool take_shortcut(u32 number, u32 flags, u32& next) {
    await_scores(number, flags & ~Tile::first);
    const auto score = [&](i32 begin, i32 end) {
      if constexpr (!Score::is_identity) apply_score(number, begin, end);
    };
    const bool holds = weights_.template try_replacing<Shared::warpgroups == 2>(
        scores_, to_log2(), !is_tight || scale_ > 0, score, [&] { next = next_flags(number + 1); });
    pin(out_);
    shared_.v_loaded.release(number);
    next = uniform(next);
    return holds;
  }

  MASKL_INLINE RowsOut rows_of(const Destination& to) const {
    return {args_.results.out,
            {0, to.row + first_row_, to.head + head_in_tile_, to.outer},
            to.rows - first_row_,
            0,
            Config::value_dim};
  }

  /// What of an item's results need not wait for its last product.
  MASKL_INLINE void finish_item(u32 number, float (&factors)[2]) const {
    const Destination& to = shared_.destination(number);
    const RowsOut out = rows_of(to);
    const FinishedRows finished = finish_rows<Config, Score>(args_, out.at.head, to.kv_head, weights_.softmax);
    finished.store_lse(args_.results.lse, out.at, out.rows);
    factors[0] = finished.factors[0];
    factors[1] = finished.factors[1];
    __syncwarp();
  }

  /// Each warp stores its own 16 rows, so no barrier is needed.
  MASKL_INLINE void store_item(u32 number, const float (&factors)[2]) {
    const RowsOut out = rows_of(shared_.destination(number));
    if constexpr (!Mask::keeps_all) report_non_finite(args_.results, out_);
    if constexpr (Config::stages_output) {
      store_rows<Element, warp_rows>(out_, factors, shared_.out[warp_], args_.out_map, out);
    } else {
      store_directly<Element>(out_, factors, out);
      __syncwarp();
    }
  }

  const ForwardArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const i32 warp_;
  const i32 head_in_tile_;
  const i32 first_row_;  ///< This warp's, among the item's queries.

  u32 item_ = ~0U;
  float scale_ = args_.scale;
  RowScores<Score> row_scores_;
  Weights weights_;
  u32 queries_[4 * depth_steps];
  float scores_[keys / 2];
  float out_[accumulators_for(Config::value_dim)];
};

}  // namespace maskl::device
