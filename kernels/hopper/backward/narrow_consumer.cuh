// For dims up to 128: a warpgroup that owns 64 keys of an item. Scores are computed transposed, keys by queries, so
// that the weights and their gradients feed dV and dK from registers. dQ needs both warpgroups' score gradients, so it
// runs one step late: that lets the two drift apart, and one's arithmetic fall under the other's products.
#pragma once

#include "attention/backward/pointwise.cuh"
#include "hopper/backward/steps.cuh"
#include "hopper/backward/table_tile.cuh"
#include "hopper/ptxas.cuh"
#include "hopper/tiles.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
class NarrowConsumer {
  using Shared = BackwardStorage<Config>;
  using Element = typename Config::Element;
  static constexpr i32 queries = Shared::step_queries;
  static constexpr i32 thread_pairs = queries / 2;  ///< That one thread holds.
  /// Where registers allow, statistics are read well before they are needed.
  static constexpr i32 held_columns = queries == 64 && Score::is_identity && !Config::dropout ? queries : 0;
  /// Reading shared memory is what limits the kernel, so the last spare registers hold some of V.
  static constexpr i32 held_steps = held_columns > 0 && Config::value_dim > slab_columns ? 2 : 0;
  /// With the larger step, writing first beats writing under the products, but dropout leaves it too few registers.
  static constexpr bool shares_first = queries > 64 && !Config::dropout;
  /// A head's values take a trip to shared memory and one to L1, and ptxas would wait for both between two products.
  static constexpr bool places_first = Score::uses_head && Score::reads == 0;
  static constexpr i32 dq_accumulators = accumulators_for(Shared::dq_columns);
  /// The earlier sums that registers have room for while the products run.
  static constexpr i32 sums_at_once = Shared::slabs > 1 ? 16 : dq_accumulators;

 public:
  MASKL_INLINE NarrowConsumer(const BackwardArguments& args, const typename Mask::Data& mask,
                              const typename Score::Data& score, Shared& shared, i32 warp)
      : args_(args), score_(score), shared_(shared), warp_(warp), steps_(args, mask, shared, warp) {}

  /// The first round's dQ, and all else in the last round, are products of stale data whose results are dropped.
  MASKL_INLINE void run() {
    u32 arriving = await_step(0);
    if (uniform((arriving & Tile::stop) != 0)) {
      if (elected()) shared_.scores_written[0].arrive();  // So that the fencer stops too.
      return;
    }
    PairBits bits = open_step(0, __reduce_or_sync(all_lanes, arriving));
    for (u32 number = 0;; ++number) {
      PlaceOfPairs place;
      if constexpr (places_first) place = steps_.place_of(item_, number);
      steps_.template multiply_scores<held_steps>(item_, number, scores_, d_weights_, values_);
      if constexpr (places_first) ptxas::end_basic_block(number);
      const StatisticsFor<Config>& statistics = shared_.statistics[number % Config::stages];
      const ColumnValues<held_columns> shifts(statistics.shift);
      const u32 flags = __reduce_or_sync(all_lanes, arriving);
      const bool stops = (flags & Tile::stop) != 0;
      const bool is_first = (flags & Tile::first) != 0;
      const bool is_masked = (flags & (Tile::masked | Tile::stop)) != 0;

      if constexpr (!places_first) place = steps_.place_of(item_, number);
      differentiate(number, place,
                    {shifts, statistics.delta, statistics.residues(0), statistics.has_residues(), bits, is_masked});

      const u32 previous_item = item_ - (is_first && !stops ? 1 : 0);
      DqShare of_step = Config::takes_turns ? DqShare{} : steps_.read_share(number - 1);
      if (shares_first) share_score_gradients(number);
      multiply_gradients(number, previous_item, !is_first);
      if (Config::takes_turns && number > 0) of_step = steps_.await_turn(number - 1);
      if (!shares_first) share_score_gradients(number);
      const DqShare share = steps_.my_part(of_step);
      EarlierSums<sums_at_once> earlier;
      steps_.load_earlier(share, earlier);
      wait_for_products<1>();
      pin(dq_);
      if (number > 0) finish_step(number - 1, share, earlier, previous_item, is_first);

      bits = {all_lanes, all_lanes};
      const bool opens_next = (flags & (Tile::last | Tile::before_masked)) != 0;
      const bool is_plain = WarpSteps<Config, Mask>::looks_ahead && !stops && !opens_next;
      if (is_plain && !(Config::takes_turns && uniform(of_step.writes_dq()))) {
        arriving = await_step(number + 1);
        end_step(number);
        continue;
      }
      end_step(number);
      steps_.write_dq(number - 1, share, dq_, earlier);
      if (stops) break;
      if ((flags & Tile::last) != 0) store_item((flags & Tile::blank) != 0);
      arriving = await_step(number + 1);
      if (opens_next) bits = open_step(number + 1, __reduce_or_sync(all_lanes, arriving));
    }
  }

 private:
  MASKL_INLINE i32 warpgroup() const { return warp_ / warpgroup_warps; }

  /// Returns its flags. Each trip to shared memory queues behind the products, so a plain step makes these under the
  /// last step's, and starts its own before the flags arrive.
  MASKL_INLINE u32 await_step(u32 number) const {
    shared_.queries_loaded.wait(number);
    return steps_.read_lazily(shared_.stream.tile(number).flags);
  }

  MASKL_INLINE void end_step(u32 number) {
    wait_for_products<0>();
    pin(dv_);
    pin(dk_);
    shared_.queries_loaded.release(number);
    __syncwarp();  // Or ptxas takes the whole loop for divergent, and keeps nothing in uniform registers.
  }

  /// Does what must come before a step's products, and starts to read its stored bits.
  MASKL_INLINE PairBits open_step(u32 number, u32 flags) {
    // The last round keeps no pair, so that it adds to no parameter's gradient.
    if ((flags & Tile::stop) != 0) return {};
    if ((flags & Tile::first) != 0) open_item();
    return steps_.kept_bits(item_, number, flags);
  }

  MASKL_INLINE void open_item() {
    shared_.keys_loaded.wait(++item_);
    const Lane lane;
#pragma unroll
    for (i32 step = 0; step < held_steps; ++step) {
      const u32 offset = swizzled<tile_keys>(warp_ * warp_rows + lane.index % 16, 2 * step + lane.index / 16);
      load_matrices(shared_address(shared_.v[item_ % 2]) + offset, &values_[4 * step]);
    }
  }

  /// Turns scores into weights, and the weights' gradients into the scores'.
  MASKL_INLINE void differentiate(u32 number, const PlaceOfPairs& place, PairsOfWarpWith<held_columns> pairs) {
    const auto take = [&](i32 i, float2 weights, float2 d_scores) {
      weights_[i / 2] = pack<Element>(weights.x, weights.y);
      d_scores_[i / 2] = pack<Element>(d_scores.x, d_scores.y);
    };
    const auto await_gradients = [&] {
      pairs.deltas = shared_.statistics[number % Config::stages].delta;  // Held only once the shifts have gone.
      pin(scores_);
      // Waiting for this here also keeps ptxas from lifting the wait below above the exponentials.
      if (number > 0) shared_.scores_shared.wait(number - 1);
      wait_for_products<0>();
      pin(d_weights_);
    };
    const auto await_scores = [&] {
      wait_for_products<1>();
      pin(scores_);
    };
    if constexpr (is_short_and_pointwise<Config, Score>) {
      differentiate_pointwise<Config, Score>(args_, score_, place.c, pairs, scores_, d_weights_, weights_, d_scores_,
                                             await_gradients, await_scores);
    } else {
      differentiate_pairs<Config, Score>(args_, score_, place, pairs, scores_, d_weights_, take, await_gradients,
                                         await_scores, StepTable<Config, Score>(shared_, number, warp_));
    }
  }

  MASKL_INLINE void share_score_gradients(u32 number) {
    shared_.scores_shared.acquire(number);
    stage_rows<tile_keys, queries>(shared_address(shared_.d_scores[number % 2]) + warp_ * warp_rows * slab_row_bytes,
                                   [&](i32 i) { return d_scores_[i]; });
    __syncwarp();
    if (elected()) shared_.scores_written[number % 2].arrive();
  }

  MASKL_INLINE void multiply_gradients(u32 number, u32 previous_item, bool adds) {
    const u32 my_slab = warpgroup() * tile_keys * slab_row_bytes;
    const SharedMatrix<tile_keys> d_scores(shared_address(shared_.d_scores[(number - 1) % 2]) +
                                           (queries > slab_columns ? my_slab : 0));
    const SharedMatrix<tile_keys> k = shared_.keys_from(previous_item, Shared::first_dq_column(warp_));
    const SharedMatrix<queries> q(shared_address(shared_.q[number % Config::stages]));
    const SharedMatrix<queries> d_out(shared_address(shared_.d_out[number % Config::stages]));
    pin(weights_);
    pin(d_scores_);
    begin_products();
#pragma unroll
    for (i32 step = 0; step < tile_keys / product_depth; ++step) {
      multiply<Element, Product::at_b, dq_accumulators>(dq_, d_scores.row_band(step), k.row_band(step), step > 0);
    }
    commit_products();
    multiply_down<Element>(dv_, weights_, d_out, adds);
    multiply_down<Element>(dk_, d_scores_, q, adds);
    commit_products();
  }

  MASKL_INLINE void finish_step(u32 number, DqShare share, EarlierSums<sums_at_once>& earlier, u32 item,
                                bool ended_item) {
    shared_.scores_shared.release(number);
    steps_.send_dq(share, dq_, earlier);
    steps_.end_turn(number);
    if (!ended_item) return;
    wait_for_store_sources();
    __syncwarp();
    shared_.keys_loaded.release(item);
  }

  MASKL_INLINE void store_item(bool is_blank) {
    if (is_blank) {
#pragma unroll
      for (float& sum : dv_) sum = 0;
#pragma unroll
      for (float& sum : dk_) sum = 0;
    }
    const char* staging = shared_.v[item_ % 2] + warp_ * warp_rows * slab_row_bytes;
    const bool is_half = Config::halves_items && uniform(shared_.stream.item(item_).is_part);
    store_rows<Element, tile_keys>(dv_, {1, 1}, staging, args_.dv_map,
                                   steps_.rows_of(item_, args_.dv_parts, Config::value_dim), is_half);
    store_rows<Element, tile_keys>(dk_, {args_.scale, args_.scale}, staging, args_.dk_map,
                                   steps_.rows_of(item_, args_.dk_parts, Config::head_dim), is_half);
  }

  const BackwardArguments& args_;
  const typename Score::Data& score_;
  Shared& shared_;
  const i32 warp_;
  const WarpSteps<Config, Mask> steps_;

  u32 item_ = ~0U;
  // Before 12.9, ptxas serialises all products if one of them is given a register that was never set.
  u32 values_[held_steps > 0 ? 4 * held_steps : 1]{};
  float scores_[thread_pairs]{};
  float d_weights_[thread_pairs]{};
  u32 weights_[thread_pairs / 2];
  u32 d_scores_[thread_pairs / 2];
  float dq_[dq_accumulators]{};
  float dk_[accumulators_for(Config::head_dim)]{};
  float dv_[accumulators_for(Config::value_dim)]{};
};

}  // namespace maskl::device
