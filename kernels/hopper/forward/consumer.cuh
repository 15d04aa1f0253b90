// A warpgroup that computes 64 rows of every tile in the stream. It never drains between items: the scores of one
// tile are multiplied together with the values of the tile before, even when that one ended another item.
#pragma once

#include "attention/forward_rows.cuh"
#include "attention/score_core.cuh"
#include "hopper/forward/table_tile.cuh"
#include "hopper/forward/weights.cuh"
#include "hopper/tiles.cuh"
#include "plan/tile_bits.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score,
          class Weights =
              TileWeights<typename ValueElement<Config>::Type, Config::tile_columns, Config::has_coarse_layout>>
class Consumer {
 protected:
  using Shared = Storage<Config>;
  using Element = typename Config::Element;
  using Query = typename Config::Query;
  static constexpr i32 depth_steps = steps_for(Config::head_dim * sizeof(Query) / 2);
  static constexpr i32 keys = Shared::keys;
  using Value = typename ValueElement<Config>::Type;
  static constexpr bool has_fixed_unit = Score::is_identity && sizeof(typename Config::Stored) > 1;

  /// A round multiplies one tile's scores and the previous tile's values. A branch that is taken costs as much as two
  /// exponentials, so all that is known of it is in one word, where conditions that seldom hold share their branch.
  struct Round {
    u32 number;
    u32 flags;                                                 ///< The tile's, and these two:
    static constexpr u32 must_search = 1U << Tile::flag_bits;  ///< The softmax's references cannot be trusted.
    static constexpr u32 values_freed = 2 * must_search;

    MASKL_INLINE bool has(u32 any_of) const { return (flags & any_of) != 0; }
    MASKL_INLINE bool opens_item() const { return has(Tile::first); }
    MASKL_INLINE bool closes_item() const { return opens_item() && number > 0; }
    MASKL_INLINE bool searches() const { return has(Tile::first | must_search); }
    /// Beside a long score, weighing without a search would save little.
    MASKL_INLINE bool is_plain() const {
      return !Score::is_long_in_tiles && !has(Tile::first | Tile::masked | must_search);
    }
  };

 public:
  MASKL_INLINE Consumer(const ForwardArguments& args, const typename Mask::Data& mask,
                        const typename Score::Data& score, Shared& shared, i32 warp)
      : args_(args),
        mask_(mask),
        score_(score),
        shared_(shared),
        warp_(warp),
        head_in_tile_(min(warp * warp_rows / args.plan.grid.rows.size, args.work.heads_per_item - 1)),
        first_row_(warp * warp_rows - head_in_tile_ * args.plan.grid.rows.size) {
    ptxas::set_for_first_products(weights_.packed);
    ptxas::set_for_first_products(scores_);
    ptxas::set_for_first_products(out_);
    if constexpr (Config::q_in_registers) ptxas::set_for_first_products(queries_);
  }

  /// The first round multiplies values that do not exist, and the last one keys that do not. Both results are dropped.
  /// That costs less than a microsecond, and spares copies of the loop's body, which would double the time to compile
  /// it.
  MASKL_INLINE void run() {
    for (Round round{0, uniform(await_tile(0))};; ++round.number) {
      PairBits bits{all_lanes, all_lanes};
      float factors[2];
      if (run_plain_rounds(round)) {
        bits = open_tile(round);
        multiply_keys(round);
        multiply_previous_values(round);
        bits = with_stored_bits(round, bits);
        complete_scores(round, factors);
      }
      const auto weighed = weigh(round, bits, factors);
      if (round.opens_item() | weighed.moved) {
        if (!round.opens_item()) scale_rows(out_, factors);
        if (round.closes_item()) store_item(item_ - 1, factors);
        if (round.has(Tile::stop)) break;
      }
      round.flags =
          uniform(await_tile(round.number + 1)) | (weighed.is_settled && may_skip_search() ? 0 : Round::must_search);
    }
    wait_for_store_sources();
  }

 protected:
  MASKL_INLINE i32 warpgroup() const { return warp_ / warpgroup_warps; }
  MASKL_INLINE float to_log2() const {
    return has_fixed_unit ? fixed_to_log2_ : unit_of_scores<Score>(scale_) * log2_e;
  }
  /// Whether a warp searches depends on all its rows, and so then do a row's last bits.
  MASKL_INLINE bool may_skip_search() const { return scale_ > 0 && !args_.batch_invariant; }

  /// Returns its flags.
  MASKL_INLINE u32 await_tile(u32 number) const {
    shared_.k_loaded.wait(number);
    return shared_.stream.tile(number).flags;
  }

  MASKL_INLINE Context context_for(const Item& item) const {
    return context_of(args_.plan.grid.batch, item.b, item.first_head + head_in_tile_, item.sequence);
  }

  /// Does what must come before a tile's product, while the scores' registers are still free.
  MASKL_INLINE PairBits open_tile(Round round) {
    PairBits bits{all_lanes, all_lanes};
    if (!round.has(Tile::first | Tile::evaluate | Tile::ragged)) return bits;
    if (round.opens_item()) ++item_;
    if (round.has(Tile::stop)) return {};
    if (round.opens_item()) open_item(item_);
    if (!round.has(Tile::evaluate | Tile::ragged)) return bits;
    const Item& item = shared_.stream.item(item_);
    const i32 first_column = shared_.stream.tile(round.number).first_column;
    if (!Mask::keeps_all && round.has(Tile::evaluate)) {
      bits = evaluate_strip<Mask, keys, (Mask::is_large ? 1 : 2)>(mask_, context_for(item), item.first_row + first_row_,
                                                                  first_column);
    }
    return bits & pairs_below(item.sequence.kv.len - first_column);
  }

  MASKL_INLINE void open_item(u32 number) {
    const Item& item = shared_.stream.item(number);
    scale_ = scale_for<Config>(args_, item.b, item.kv_head);
    row_scores_.open(score_, context_for(item), item.first_row + first_row_);
    core_.open(score_, context_for(item), scale_);
    if constexpr (Config::dropout) dropout_keys_ = dropout_keys(args_.dropout, item.b, context_for(item).h);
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

  MASKL_INLINE void multiply_keys(Round round) {
    const SharedMatrix<keys> k(shared_address(shared_.k[round.number % Config::stages]));
    const SharedMatrix<Shared::rows> queries(shared_address(shared_.q[item_ % Config::q_stages]) +
                                             warpgroup() * warpgroup_rows * slab_row_bytes);
    if constexpr (Config::q_in_registers) pin(queries_);
    begin_products();
#pragma unroll
    for (i32 step = 0; step < depth_steps; ++step) {
      if constexpr (Config::q_in_registers) {
        multiply_held<Query, Product::a_bt, keys / 2>(scores_, &queries_[4 * step], k.columns(step), step > 0);
      } else {
        multiply<Query, Product::a_bt, keys / 2>(scores_, queries.columns(step), k.columns(step), step > 0);
      }
    }
    commit_products();
  }

  /// Each chunk is a group of its own, whose weights can be replaced as soon as it is done.
  MASKL_INLINE void multiply_previous_values(Round round) {
    shared_.v_loaded.wait(round.number);
    const SharedMatrix<keys> values(shared_address(shared_.values_in(round.number)));
    begin_products();
#pragma unroll
    for (i32 step = 0; step < keys / product_depth; step += Weights::chunk_steps) {
      multiply_down<Value>(out_, weights_.packed, values, has_sums_, step, step + Weights::chunk_steps);
      commit_products();
    }
    has_sums_ = !round.opens_item();
  }

  MASKL_INLINE PairBits with_stored_bits(Round round, PairBits bits) const {
    const u32 ignored = round.has(Tile::has_bits) ? 0 : all_lanes;
    return bits & read_strip(shared_.bits[round.number % Config::stages] + first_row_ * words_per_query,
                             [&](const u32* word) { return *word | ignored; });
  }

  /// Waits for a tile's first product, and frees what it read.
  MASKL_INLINE void await_scores(Round round) {
    wait_for_products<Weights::chunks>();
    release_keys(round);
  }

  MASKL_INLINE void release_keys(Round round) {
    pin(scores_);
    shared_.k_loaded.release(round.number);
    // The stream's end has no queries, and a barrier's phase may not begin before the last has been waited for.
    constexpr u32 frees_queries = Config::q_in_registers ? Tile::first : Tile::last;
    shared_.q_loaded.release_if((round.flags & (frees_queries | Tile::stop)) == frees_queries, item_);
  }

  MASKL_INLINE void apply_score(Round round, i32 begin = 0, i32 end = keys / 2) {
    if (Score::loads_tile && begin == 0) shared_.table_loaded.wait(round.number);
    const Item& item = shared_.stream.item(item_);
    row_scores_.apply(score_, context_for(item), item.first_row + first_row_,
                      shared_.stream.tile(round.number).first_column, scale_, scores_, begin, end, table_strip(round));
    if (Score::loads_tile && end == keys / 2) shared_.table_loaded.release(round.number);
  }

  MASKL_INLINE auto table_strip(Round round) const {
    if constexpr (Score::loads_tile) {
      return TableStrip<typename Score::TileEntry, Shared::rows>{shared_.table_of(round.number) +
                                                                 warp_ * warp_rows * slab_row_bytes};
    } else {
      return NoEntries{};
    }
  }

  MASKL_INLINE void apply_dropout(Round round) {
    if constexpr (Config::dropout) {
      const Item& item = shared_.stream.item(item_);
      const Context c = context_for(item);
      for_each_dropped<keys / 2>({args_.dropout, c, dropout_keys_}, c, item.first_row + first_row_,
                                 shared_.stream.tile(round.number).first_column, [&](i32 i) { weights_.drop(i); });
    }
  }

  /// The way of most tiles, which also awaits the next one. Returns false if weigh() must follow.
  MASKL_INLINE bool weigh_without_search(Round round, u32& next_flags) {
    await_scores(round);
    const auto score = [&](i32 begin, i32 end) {
      if constexpr (Score::has_core) {
        core_.apply(score_, context_for(shared_.stream.item(item_)), scores_, begin, end);
      } else if constexpr (!Score::is_identity) {
        apply_score(round, begin, end);
      }
    };
    // The score need not wait for the old products, but that takes registers, and a core overlaps best with
    // exponentials.
    constexpr bool scores_early = Shared::consumer_registers > 200 && !Score::has_core;
    // With registers to spare, ptxas does better if it may put some exponentials off.
    constexpr bool holds_first_half = !scores_early || Config::dropout || Config::head_dim > 128 ||
                                      (Config::q_in_registers && Config::value_dim > 64 && Config::value_dim <= 96);
    const auto await_next = [&] { next_flags = await_tile(round.number + 1); };
    const bool holds = weights_.template try_replacing<scores_early, holds_first_half>(scores_, to_log2(), core_.unit(),
                                                                                       score, await_next);
    if (Score::has_core && !holds) scale_rows(scores_, {core_.unit(), core_.unit()});
    pin(out_);
    shared_.v_loaded.release(round.number);
    next_flags = uniform(next_flags);
    return holds;
  }

  /// Returns true before the first round that is not plain, or false within one whose scores must be weighed again.
  MASKL_INLINE bool run_plain_rounds(Round& round) {
    for (; round.is_plain(); ++round.number) {
      const Round plain{round.number, round.flags & ~Tile::first};
      multiply_keys(plain);
      multiply_previous_values(plain);
      u32 next_flags;
      if (!weigh_without_search(plain, next_flags)) {
        round.flags |= Round::must_search | Round::values_freed;
        return false;
      }
      apply_dropout(plain);
      round.flags = next_flags;
    }
    return true;
  }

  /// Readies the scores for weigh(). The softmax is about to start again, so it also finishes the previous item's.
  MASKL_INLINE void complete_scores(Round round, float (&factors)[2]) {
    await_scores(round);
    if (!Score::is_identity && !round.has(Tile::stop)) apply_score(round);
    if (!round.searches()) return;
    if (round.closes_item()) finish_item(item_ - 1, factors);
    if (Score::is_identity) apply_score(round);  // For a scale that is not positive.
  }

  /// When this returns, the previous tile's values have been multiplied.
  MASKL_INLINE auto weigh(Round round, PairBits bits, float (&factors)[2]) {
    const auto outcome = weights_.replace(scores_, bits, round.opens_item(), round.searches(), to_log2(), factors);
    apply_dropout(round);
    pin(out_);
    shared_.v_loaded.release_if(!round.has(Round::values_freed), round.number);
    return outcome;
  }

  MASKL_INLINE PartialRows<Config> partial_rows(const Destination& to) const {
    return {args_.partials, to.part_ticket, warp_ * warp_rows, to.rows - first_row_};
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
    if (uniform(to.part_ticket != Destination::whole)) {
      partial_rows(to).store_weights(weights_.softmax,
                                     unit_of_scores<Score>(scale_for<Config>(args_, to.b, to.kv_head)));
      __syncwarp();
      return;
    }
    const RowsOut out = rows_of(to);
    const FinishedRows finished = finish_rows<Config, Score>(args_, to.b, out.at.head, to.kv_head, weights_.softmax);
    finished.store_lse(args_.results.lse, out.at, out.rows);
    factors[0] = finished.factors[0];
    factors[1] = finished.factors[1];
    __syncwarp();
  }

  /// Each warp stores its own 16 rows, so no barrier is needed.
  MASKL_INLINE void store_item(u32 number, const float (&factors)[2]) {
    const Destination& to = shared_.destination(number);
    if constexpr (!Mask::keeps_all) report_non_finite(args_.results, out_);
    if (uniform(to.part_ticket != Destination::whole)) {
      partial_rows(to).store_values(out_);
    } else if constexpr (Config::stages_output) {
      store_rows<Element, warp_rows>(out_, factors, shared_.out[warp_], args_.out_map, rows_of(to));
    } else {
      store_directly<Element>(out_, factors, rows_of(to));
    }
    __syncwarp();
  }

  const ForwardArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const i32 warp_;
  const i32 head_in_tile_;
  const i32 first_row_;  ///< This warp's, among the item's queries. A spare warp's lies past them.

  u32 item_ = ~0U;
  bool has_sums_ = false;  ///< The output's accumulators hold earlier tiles of the item whose values come next.
  float scale_ = args_.scale;
  const float fixed_to_log2_ = ptxas::held(unit_of_scores<Score>(args_.scale) * log2_e);
  RowScores<Score> row_scores_;
  ScoreCore<Score> core_;
  DropoutKeys dropout_keys_;
  Weights weights_;
  u32 queries_[4 * depth_steps];
  float scores_[keys / 2];
  float out_[accumulators_for(Config::value_dim)];
};

}  // namespace maskl::device
