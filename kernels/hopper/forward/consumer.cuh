// A warpgroup that computes 64 rows of every tile in the stream. It never drains between items: the scores of one
// tile are multiplied together with the values of the tile before, even when that one ended another item.
#pragma once

#include "forward_rows.cuh"
#include "hopper/forward/storage.cuh"
#include "hopper/forward/weights.cuh"
#include "hopper/tiles.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
class Consumer {
  using Shared = Storage<Config>;
  using Element = typename Config::Element;
  static constexpr i32 depth_steps = steps_for(Config::head_dim);
  static constexpr i32 keys = Shared::keys;
  using Weights = TileWeights<Element, keys>;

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
    if (warpgroup() == Shared::warpgroups - 1) pass_turn();
    bool weights_are_first = true;
    u32 flags = next_tile(0);
    for (u32 number = 0;; ++number) {
      const bool is_first = (flags & Tile::first) != 0;
      const bool stops = (flags & Tile::stop) != 0;
      PairBits bits = open_tile(number, flags);
      take_turn();
      multiply_keys(number);
      shared_.v_loaded.wait(number);
      multiply_values(number, !weights_are_first);
      pass_turn();

      float item_factors[2];
      if (is_first && number > 0) finish_item(shared_.stream.tile(number - 1).item, item_factors);
      if (is_first) weights_.reset();
      const bool is_masked = (flags & Tile::masked) != 0;
      if (is_masked) bits = complete_bits(number, flags, bits);
      const u32 live = is_masked ? Weights::live_bits(bits) : all_lanes;

      wait_for_products<Weights::chunks>();
      pin(scores_);
      shared_.k_loaded.release(number);
      float factors[2];
      bool moved = false;
      if (!stops) moved = weigh(number, flags, bits, live, factors);
      wait_for_products<0>();
      pin(out_);
      shared_.v_loaded.release(number);

      if (is_first) {
        if (number > 0) store_item(shared_.stream.tile(number - 1).item, item_factors);
        if (stops) break;
      } else if (moved) {
        scale_rows(out_, factors);
      }
      flags = next_tile(number + 1);
      weights_are_first = is_first;
    }
if (warpgroup() == 0) take_turn();
    wait_for_store_sources();
  }

 private:
  MASKL_INLINE i32 warpgroup() const { return warp_ / warpgroup_warps; }

  /// Warpgroups issue their products in rotation, so that one's softmax falls under another's products.
  MASKL_INLINE void take_turn() const { sync_named(1 + warpgroup(), 2 * warpgroup_threads); }
  MASKL_INLINE void pass_turn() const {
    arrive_named(1 + (warpgroup() + 1) % Shared::warpgroups, 2 * warpgroup_threads);
  }

  MASKL_INLINE u32 next_tile(u32 number) const {
    shared_.k_loaded.wait(number);
    return uniform(shared_.stream.tile(number).flags);
  }

  MASKL_INLINE Context context_for(const Item& item) const {
    return context_of(args_.plan.grid.batch, item.b, item.first_head + head_in_tile_, item.sequence);
  }

  /// Does what must come before a tile's product, while the scores' registers are still free.
  MASKL_INLINE PairBits open_tile(u32 number, u32 flags) {
    PairBits bits{all_lanes, all_lanes};
    if ((flags & (Tile::first | Tile::evaluate)) == 0 || (flags & Tile::stop) != 0) return bits;
    const Tile& tile = shared_.stream.tile(number);
    if ((flags & Tile::first) != 0) open_item(uniform(tile.item));
    if (!Mask::keeps_all && (flags & Tile::evaluate) != 0) {
      const Item& item = shared_.stream.item(tile.item);
      const Extent &q = item.sequence.q, &kv = item.sequence.kv;
      bits = evaluate_pairs<Mask, (Mask::is_large ? 1 : 2), keys>(
          mask_, context_for(item), {q.offset + item.first_row + first_row_, q.offset + q.len - 1},
          {kv.offset + tile.first_column, kv.offset + kv.len - 1});
    }
    return bits;
  }

  MASKL_INLINE void open_item(u32 number) {
    item_ = number;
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
        multiply_held<Element, false, keys / 2>(scores_, &queries_[4 * step], k.columns(step), step > 0);
      } else {
        multiply<Element, false>(scores_, queries.columns(step), k.columns(step), step > 0);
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

  MASKL_INLINE PairBits complete_bits(u32 number, u32 flags, PairBits bits) const {
    if ((flags & Tile::has_bits) != 0) {
      const u32* mine = shared_.bits[number % Config::stages] + first_row_ * words_per_query + lane_index();
      bits = {mine[0], mine[warp_size]};
    }
    if ((flags & Tile::ragged) == 0) return bits;
    const u32 existing = bits_below(shared_.stream.item(item_).sequence.kv.len - shared_.stream.tile(number).first_column);
    return {bits.rows[0] & existing, bits.rows[1] & existing};
  }

  /// Turns a tile's finished products into weights. See TileWeights::replace.
  MASKL_INLINE bool weigh(u32 number, u32 flags, PairBits bits, u32 live, float (&factors)[2]) {
    if ((flags & (Config::q_in_registers ? Tile::first : Tile::last)) != 0) shared_.q_loaded.release(item_);
    const Item& item = shared_.stream.item(item_);
    const Tile& tile = shared_.stream.tile(number);
    const bool is_masked = (flags & Tile::masked) != 0;
    // Most tiles get past both with one branch.
    if (is_masked || !Score::is_identity || !(scale_ > 0)) {
      row_scores_.apply(score_, context_for(item), item.first_row + first_row_, tile.first_column, scale_, scores_);
      if (is_masked) Weights::mask(scores_, bits, live);
    }
    const bool moved = weights_.replace(scores_, live, unit_of_scores<Score>(scale_) * log2_e, factors);
    if constexpr (Config::dropout) {
      for_each_dropped<keys / 2>(args_.dropout, context_for(item), item.first_row + first_row_, tile.first_column,
                                 [&](i32 i) { weights_.drop(i); });
    }
    return moved;
  }

  MASKL_INLINE RowsOut rows_of(const Item& item) const {
    const i32 first_query = item.first_row + first_row_;
    const Corner at =
        corner_of(args_.plan.grid.batch.q, item.sequence.q, item.b, item.first_head + head_in_tile_, first_query);
    return {args_.results.out, at, item.sequence.q.len - first_query, 0, Config::value_dim};
  }

  /// What of an item's results need not wait for its last product.
  MASKL_INLINE void finish_item(u32 number, float (&factors)[2]) const {
    const Item& item = shared_.stream.item(number);
    const RowsOut out = rows_of(item);
    const FinishedRows finished = finish_rows<Config, Score>(args_, out.at.head, item.kv_head, weights_.softmax);
    finished.store_lse(args_.results.lse, out.at, out.rows);
    factors[0] = finished.factors[0];
    factors[1] = finished.factors[1];
    __syncwarp();
  }

  /// Each warp stores its own 16 rows, so no barrier is needed.
  MASKL_INLINE void store_item(u32 number, const float (&factors)[2]) {
    const RowsOut out = rows_of(shared_.stream.item(number));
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

  u32 item_ = 0;
  float scale_ = args_.scale;
  RowScores<Score> row_scores_;
  Weights weights_;
  u32 queries_[4 * depth_steps];
  float scores_[keys / 2];
  
  float out_[accumulators_for(Config::value_dim)];
};

}  // namespace maskl::device
