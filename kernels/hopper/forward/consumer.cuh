// A warpgroup that computes 64 rows of every tile in the stream. It never drains between items: the scores of one
// tile are multiplied together with the values of the tile before, even when that one ended another item.
#pragma once

#include "dropout_pattern.cuh"
#include "hopper/forward/storage.cuh"
#include "hopper/tiles.cuh"
#include "softmax.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
class Consumer {
  using Shared = Storage<Config>;
  using Element = typename Config::Element;
  static constexpr i32 depth_steps = Config::head_dim / product_depth;
  static constexpr i32 key_steps = tile_keys / product_depth;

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
  MASKL_INLINE void run() {
    if (Config::takes_turns && warpgroup() == Config::warpgroups - 1) pass_turn();
    bool weights_are_first = true;
    u32 flags = next_tile(0);
    for (u32 number = 0;; ++number) {
      const bool is_first = (flags & Tile::first) != 0;
      const bool stops = (flags & Tile::stop) != 0;
      const PairBits bits = open_tile(number, flags);
      take_turn();
      multiply_keys(number);
      if (number > 0) shared_.v_loaded.wait(number - 1);
      multiply_values(number - 1, !weights_are_first);
      pass_turn();

      const OnlineSoftmax finished = softmax_;
      if (is_first) softmax_.reset();
      wait_for_products<1>();
      pin(scores_);
      float factors[2];
      bool moved = false;
      if (!stops) {
        moved = weigh(number, flags, bits, factors);
        // Waiting for the next tile here also keeps ptxas from lifting the wait below above the exponentials.
        flags = next_tile(number + 1);
      }
      wait_for_products<0>();
      pin(out_);
      if (number > 0) shared_.v_loaded.release(number - 1);

      if (!is_first) {
        if (moved) scale_rows(out_, factors);
      } else if (number > 0) {
        store_item(shared_.stream.tile(number - 1).item, finished);
      }
      if (stops) break;
      pack_weights<Element>(scores_, weights_);
      weights_are_first = is_first;
    }
    if (Config::takes_turns && warpgroup() == 0) take_turn();
    wait_for_store_sources();
  }

 private:
  MASKL_INLINE i32 warpgroup() const { return warp_ / warpgroup_warps; }

  /// Warpgroups issue their products in rotation, so that one's softmax falls under another's products.
  MASKL_INLINE void take_turn() const {
    if constexpr (Config::takes_turns) sync_named(1 + warpgroup(), 2 * warpgroup_threads);
  }
  MASKL_INLINE void pass_turn() const {
    if constexpr (Config::takes_turns) arrive_named(1 + (warpgroup() + 1) % Config::warpgroups, 2 * warpgroup_threads);
  }

  MASKL_INLINE u32 next_tile(u32 number) const {
    shared_.k_loaded.wait(number);
    return __shfl_sync(all_lanes, shared_.stream.tile(number).flags, 0);
  }

  MASKL_INLINE Context context_for(const Item& item) const {
    return context_of(args_.plan.grid.batch, item.b, item.first_head + head_in_tile_, item.sequence);
  }

  /// Does what must come before a tile's product, while the scores' registers are still free.
  MASKL_INLINE PairBits open_tile(u32 number, u32 flags) {
    PairBits bits{all_lanes, all_lanes};
    if ((flags & (Tile::first | Tile::evaluate)) == 0 || (flags & Tile::stop) != 0) return bits;
    const Tile& tile = shared_.stream.tile(number);
    if ((flags & Tile::first) != 0) open_item(__shfl_sync(all_lanes, tile.item, 0));
    if (!Mask::keeps_all && (flags & Tile::evaluate) != 0) {
      const Item& item = shared_.stream.item(tile.item);
      const Extent &q = item.sequence.q, &kv = item.sequence.kv;
      bits = evaluate_pairs<Mask, (Mask::is_large ? 1 : 2)>(
          mask_, context_for(item), {q.offset + item.first_row + first_row_, q.offset + q.len - 1},
          {kv.offset + tile.first_column, kv.offset + kv.len - 1});
    }
    return bits;
  }

  MASKL_INLINE void open_item(u32 number) {
    item_ = number;
    if constexpr (Shared::is_fp8) scale_ = scale_of(shared_.stream.item(number));
    if constexpr (!Score::is_identity) {
      const Item& item = shared_.stream.item(number);
      const Context c = context_for(item);
      score_head_ = Score::head(score_, c);
#pragma unroll
      for (i32 row = 0; row < 2; ++row) {
        const i32 query = min(item.first_row + first_row_ + row_in_warp(row), c.sequence.q.len - 1);
        score_queries_[row] = Score::query(score_, c, score_head_, c.sequence.q.offset + query);
      }
    }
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
    const SharedMatrix<tile_keys> keys(shared_address(shared_.k[number % Config::kv_stages]));
    const SharedMatrix<Shared::rows> queries(shared_address(shared_.q[item_ % Config::q_stages]) +
                                             warpgroup() * warpgroup_rows * slab_row_bytes);
    if constexpr (Config::q_in_registers) pin(queries_);
    begin_products();
#pragma unroll
    for (i32 step = 0; step < depth_steps; ++step) {
      if constexpr (Config::q_in_registers) {
        multiply<Element, false>(scores_, &queries_[4 * step], keys.columns(step), step > 0);
      } else {
        multiply<Element, false>(scores_, queries.columns(step), keys.columns(step), step > 0);
      }
    }
    commit_products();
  }

  MASKL_INLINE void multiply_values(u32 number, bool adds) {
    const SharedMatrix<tile_keys> values(shared_address(shared_.v[number % Config::kv_stages]));
    begin_products();
#pragma unroll
    for (i32 step = 0; step < key_steps; ++step) {
      multiply<Element, true>(out_, &weights_[4 * step], values.row_band(step), adds || step > 0);
    }
    commit_products();
  }

  MASKL_INLINE float scale_of(const Item& item) const {
    return Shared::is_fp8 ? args_.scale * value_for(args_.k_scale, item.kv_head) : args_.scale;
  }

  /// Turns a tile's finished products into weights, and frees what they read. See OnlineSoftmax::absorb.
  MASKL_INLINE bool weigh(u32 number, u32 flags, PairBits bits, float (&factors)[2]) {
    if ((flags & (Config::q_in_registers ? Tile::first : Tile::last)) != 0) shared_.q_loaded.release(item_);
    if constexpr (!Score::is_identity) {
      apply_score(shared_.stream.tile(number));
    } else if (!(scale_ > 0)) {
      scale_rows(scores_, {scale_, scale_});
    }
    if ((flags & (Tile::has_bits | Tile::evaluate | Tile::ragged)) != 0) {
      if ((flags & Tile::has_bits) != 0) {
        const u32* mine = shared_.bits[number % Config::kv_stages] + first_row_ * words_per_query + lane_index();
        bits = {mine[0], mine[warp_size]};
      }
      if ((flags & Tile::ragged) != 0) {
        const u32 existing =
            bits_below(shared_.stream.item(item_).sequence.kv.len - shared_.stream.tile(number).first_column);
        bits = {bits.rows[0] & existing, bits.rows[1] & existing};
      }
      drop_masked(scores_, bits);
      __syncwarp();
    }
    shared_.k_loaded.release(number);
    const bool moved = softmax_.absorb(scores_, unit_of_scores<Score>(scale_) * log2_e, factors);
    if constexpr (Config::dropout) apply_dropout(shared_.stream.tile(number));
    return moved;
  }

  MASKL_INLINE void apply_score(const Tile& tile) {
    const Context c = context_for(shared_.stream.item(item_));
    const i32 first_key = c.sequence.kv.offset + tile.first_column;
#pragma unroll
    for (i32 bit = 0; bit < 32; ++bit) {
      const auto key = Score::key(score_, c, score_head_, first_key + column_of_bit(bit));
#pragma unroll
      for (i32 row = 0; row < 2; ++row) {
        float& score = scores_[accumulator_of(row, bit)];
        score = Score::pair(score_, c, score_head_, score_queries_[row], key, score * scale_);
      }
    }
  }

  MASKL_INLINE void apply_dropout(const Tile& tile) {
    const Item& item = shared_.stream.item(item_);
    const DropoutPattern<true> pattern(args_.dropout, context_for(item));
    const i32 first_q = item.sequence.q.offset + item.first_row + first_row_;
#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      pattern.drop(scores_, row, first_q + row_in_warp(row), item.sequence.kv.offset + tile.first_column);
    }
  }

  /// Each warp stores its own 16 rows, so no barrier is needed.
  MASKL_INLINE void store_item(u32 number, const OnlineSoftmax& softmax) {
    const Item& item = shared_.stream.item(number);
    const Results& results = args_.results;
    const i32 first_query = item.first_row + first_row_;
    const i32 rows = item.sequence.q.len - first_query;
    const Corner at =
        corner_of(args_.plan.grid.batch.q, item.sequence.q, item.b, item.first_head + head_in_tile_, first_query);
    const float sink = value_for(results.sinks, at.head);
    RowResult finished[2];
#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      finished[row] = finish_row(softmax.reference[row] * unit_of_scores<Score>(scale_of(item)),
                                 sum_over_row(softmax.sums[row]), sink);
      if constexpr (Shared::is_fp8) finished[row].factor *= value_for(args_.v_scale, item.kv_head);
      if constexpr (Config::dropout) finished[row].factor *= args_.dropout.kept_scale;
    }

    store_rows<Element, warp_rows>(out_, {finished[0].factor, finished[1].factor}, shared_.out[warp_],
                                   {args_.out, results.out, at, rows});
    // After the fence, which would wait for it. Of the four lanes that share two rows, the first two write one each.
    const i32 which = lane_index() % 4;
    if (results.lse.data != nullptr && which < 2 && row_in_warp(which) < rows) {
      *row_of<float>(results.lse, at.outer, at.head, at.row + row_in_warp(which)) =
          which == 0 ? finished[0].lse : finished[1].lse;
    }
    __syncwarp();
  }

  const ForwardArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const i32 warp_;
  const i32 head_in_tile_;
  const i32 first_row_;  ///< This warp's, among the item's queries.

  u32 item_ = 0;
  float scale_ = args_.scale;
  typename Score::Head score_head_;
  typename Score::Query score_queries_[2];
  OnlineSoftmax softmax_;
  u32 queries_[4 * depth_steps];
  float scores_[tile_keys / 2];
  u32 weights_[tile_keys / 4];
  float out_[Config::head_dim / 2];
};

}  // namespace maskl::device
