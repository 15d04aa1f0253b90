// For dims above 128, where one warpgroup's registers cannot hold both dV and dK. The two warpgroups share an item's 64
// keys. Each differentiates half a step's queries, and they meet in shared memory. Then the first adds to dV and the
// second to dK, and each multiplies half the dims of dQ. What limits it is the rate at which L2 adds to dQ.
#pragma once

#include "hopper/backward/steps.cuh"
#include "hopper/tiles.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
class WideConsumer {
  using Shared = BackwardStorage<Config>;
  using Element = typename Config::Element;
  static constexpr i32 keys = Shared::keys;
  static constexpr i32 thread_pairs = Shared::warp_queries / 2;  ///< That one thread holds.
  static constexpr i32 dq_accumulators = accumulators_for(Shared::dq_columns);
  static constexpr i32 accumulators = accumulators_for(Shared::wider_dim);
  /// Where registers allow, statistics are read before the products crowd shared memory.
  static constexpr i32 held_columns = Score::is_identity && !Config::dropout ? Shared::warp_queries : 0;

 public:
  MASKL_INLINE WideConsumer(const BackwardArguments& args, const typename Mask::Data& mask,
                            const typename Score::Data& score, Shared& shared, i32 warp)
      : args_(args), score_(score), shared_(shared), warp_(warp), steps_(args, mask, shared, warp) {}

  MASKL_INLINE void run() {
    for (u32 number = 0;; ++number) {
      shared_.queries_loaded.wait(number);
      const u32 flags = uniform(shared_.stream.tile(number).flags);
      if ((flags & Tile::stop) != 0) return;
      const bool is_first = (flags & Tile::first) != 0;
      const bool is_last = (flags & Tile::last) != 0;
      if (is_first) shared_.keys_loaded.wait(++item_);

      differentiate(number, flags);
      shared_.scores_written[number % 2].wait(number / 2 % 2);
      multiply_gradients(number, !is_first);
      const DqShare share = steps_.my_part(steps_.await_turn(number));
      EarlierSums<16> earlier;
      steps_.load_earlier(share, earlier);
      wait_for_products<1>();
      pin(dq_);
      shared_.keys_loaded.release_if(is_last, item_);
      steps_.send_dq(share, dq_, earlier);
      steps_.end_turn(number);
      wait_for_products<0>();
      pin(dv_or_dk_);
      shared_.queries_loaded.release(number);
      steps_.write_dq(number, share, dq_, earlier);
      if (is_last) store_item((flags & Tile::blank) != 0);
    }
  }

 private:
  MASKL_INLINE bool sums_dk() const { return warp_ >= warpgroup_warps; }

  /// Leaves this warp's weights and their scores' gradients in shared memory. The buffers' last readers, two steps ago,
  /// had finished when they wrote the step between.
  MASKL_INLINE void differentiate(u32 number, u32 flags) {
    u32 weights[thread_pairs / 2], d_scores[thread_pairs / 2];
    steps_.template differentiate<Score, held_columns>(score_, item_, number, flags, weights, d_scores);
    const auto share = [&](const char* tile, const u32* packed) {
      stage_rows<keys, Shared::warp_queries>(
          shared_address(tile) + Shared::first_key(warp_) * slab_row_bytes, [&](i32 i) { return packed[i]; },
          Shared::first_query(warp_));
    };
    share(shared_.weights(number), weights);
    share(shared_.d_scores[number % 2], d_scores);
    fence_for_async_units();
    __syncwarp();
    if (elected()) shared_.scores_written[number % 2].arrive();
  }

  /// dQ goes first, so that it is added to its sums under the other product.
  MASKL_INLINE void multiply_gradients(u32 number, bool adds) {
    const u32 stage = number % Config::stages;
    const SharedMatrix<keys> d_scores(shared_address(shared_.d_scores[number % 2]));
    const SharedMatrix<keys> k = shared_.keys_from(item_, Shared::first_dq_column(warp_));
    const SharedMatrix<keys> left(shared_address(sums_dk() ? shared_.d_scores[number % 2] : shared_.weights(number)));
    const SharedMatrix<Shared::step_queries> right(shared_address(sums_dk() ? shared_.q[stage] : shared_.d_out[stage]));
    begin_products();
#pragma unroll
    for (i32 step = 0; step < steps_for(keys); ++step) {
      multiply<Element, Product::at_b, dq_accumulators>(dq_, d_scores.row_band(step), k.row_band(step), step > 0);
    }
    commit_products();
    constexpr i32 most = least(accumulators, most_accumulators);
#pragma unroll
    for (i32 step = 0; step < steps_for(Shared::step_queries); ++step) {
      multiply<Element, Product::a_b, most>(dv_or_dk_, left.columns(step), right.row_band(step), adds || step > 0);
      if constexpr (accumulators > most) {
        multiply<Element, Product::a_b, accumulators - most>(
            dv_or_dk_ + most, left.columns(step), right.row_band(step, slabs_for(2 * most)), adds || step > 0);
      }
    }
    commit_products();
  }

  MASKL_INLINE void store_item(bool is_blank) {
    if (is_blank) {
#pragma unroll
      for (float& sum : dv_or_dk_) sum = 0;
    }
    const float factor = sums_dk() ? args_.scale : 1;
    store_directly<Element>(dv_or_dk_, {factor, factor},
                            steps_.rows_of(item_, sums_dk() ? args_.dk_parts : args_.dv_parts,
                                           sums_dk() ? Config::head_dim : Config::value_dim));
    __syncwarp();
  }

  const BackwardArguments& args_;
  const typename Score::Data& score_;
  Shared& shared_;
  const i32 warp_;
  const WarpSteps<Config, Mask> steps_;

  u32 item_ = ~0U;
  // Before 12.9, ptxas serialises all products if one of them is given a register that was never set.
  float dq_[dq_accumulators]{};
  float dv_or_dk_[accumulators]{};
};

}  // namespace maskl::device
