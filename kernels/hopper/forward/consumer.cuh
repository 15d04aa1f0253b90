// A warpgroup that computes 64 rows of every tile in the stream. It never drains between items: the scores of one
// tile are multiplied together with the values of the tile before, even when that one ended another item.
#pragma once

#include "forward_rows.cuh"
#include "hopper/forward/storage.cuh"
#include "hopper/tiles.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
class Consumer {
  using Shared = Storage<Config>;
  using Element = typename Config::Element;
  static constexpr i32 depth_steps = steps_for(Config::head_dim);
  static constexpr i32 keys = Shared::keys;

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

  MASKL_INLINE void multiply_values(u32 number, bool adds) {
    const SharedMatrix<keys> values(shared_address(shared_.v[number % Config::stages]));
    begin_products();
    multiply_down<Element>(out_, weights_, values, adds);
    commit_products();
  }

  /// Turns a tile's finished products into weights, and frees what they read. See OnlineSoftmax::absorb.
  MASKL_INLINE bool weigh(u32 number, u32 flags, PairBits bits, float (&factors)[2]) {
    if ((flags & (Config::q_in_registers ? Tile::first : Tile::last)) != 0) shared_.q_loaded.release(item_);
    const Item& item = shared_.stream.item(item_);
    const Tile& tile = shared_.stream.tile(number);
    row_scores_.apply(score_, context_for(item), item.first_row + first_row_, tile.first_column, scale_, scores_);
    if ((flags & (Tile::has_bits | Tile::evaluate | Tile::ragged)) != 0) {
      if ((flags & Tile::has_bits) != 0) {
        const u32* mine = shared_.bits[number % Config::stages] + first_row_ * words_per_query + lane_index();
        bits = {mine[0], mine[warp_size]};
      }
      if ((flags & Tile::ragged) != 0) {
        const u32 existing = bits_below(item.sequence.kv.len - tile.first_column);
        bits = {bits.rows[0] & existing, bits.rows[1] & existing};
      }
      drop_masked(scores_, bits);
      __syncwarp();
    }
    shared_.k_loaded.release(number);
    const bool moved = softmax_.absorb(scores_, unit_of_scores<Score>(scale_) * log2_e, factors);
    if constexpr (Config::dropout) {
      pin(softmax_.sums);  // Summed later, the dropped weights would need registers too.
      apply_dropout(args_.dropout, context_for(item), item.first_row + first_row_, tile.first_column, scores_);
    }
    return moved;
  }

  /// Each warp stores its own 16 rows, so no barrier is needed.
  MASKL_INLINE void store_item(u32 number, const OnlineSoftmax& softmax) {
    const Item& item = shared_.stream.item(number);
    const Results& results = args_.results;
    const i32 first_query = item.first_row + first_row_;
    const i32 rows = item.sequence.q.len - first_query;
    const Corner at =
        corner_of(args_.plan.grid.batch.q, item.sequence.q, item.b, item.first_head + head_in_tile_, first_query);
    const FinishedRows finished = finish_rows<Config, Score>(args_, at.head, item.kv_head, softmax);
    const RowsOut out{results.out, at, rows, 0, Config::value_dim};
    if constexpr (Config::stages_output) {
      store_rows<Element, warp_rows>(out_, finished.factors, shared_.out[warp_], args_.out_map, out);
    } else {
      store_directly<Element>(out_, finished.factors, out);
    }
    // After the fence, which would wait for it.
    finished.store_lse(results.lse, at, rows);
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
  RowScores<Score> row_scores_;
  OnlineSoftmax softmax_;
  u32 queries_[4 * depth_steps];
  float scores_[keys / 2];
  u32 weights_[keys / 4];
  float out_[accumulators_for(Config::value_dim)];
};

}  // namespace maskl::device
