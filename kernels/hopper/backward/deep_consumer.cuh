// For keys up to dim 192 with values up to 128, as in MLA's training: a warpgroup owns 64 keys, as a narrow one does,
// but dV and dK leave it registers for only half a step's scores at a time, and for dQ only once those are gone.
#pragma once

#include "hopper/backward/steps.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
class DeepConsumer {
  using Shared = BackwardStorage<Config>;
  using Steps = WarpSteps<Config, Mask>;
  using Element = typename Config::Element;
  static constexpr i32 keys = Shared::keys;
  static constexpr i32 half_queries = Shared::warp_queries;
  static constexpr i32 piece_columns = Shared::dq_columns / 3;

 public:
  MASKL_INLINE DeepConsumer(const BackwardArguments& args, const typename Mask::Data& mask,
                            const typename Score::Data& score, Shared& shared, i32 warp)
      : args_(args), mask_(mask), score_(score), shared_(shared), warp_(warp), steps_(args, mask, shared, warp) {}

  MASKL_INLINE void run() {
    for (u32 number = 0;; ++number) {
      shared_.queries_loaded.wait(number);
      const u32 flags = uniform(shared_.stream.tile(number).flags);
      if ((flags & Tile::stop) != 0) return;
      const bool is_first = (flags & Tile::first) != 0;
      if (is_first) shared_.keys_loaded.wait(++item_);

      take_half<0>(number, flags, !is_first);
      wait_for_products<0>();  // Their operands leave no room for the next scores.
      pin(dv_);
      pin(dk_);
      take_half<1>(number, flags, true);
      fence_for_async_units();
      __syncwarp();
      if (elected()) shared_.scores_written[number % 2].arrive();
      const DqShare share = steps_.await_turn(number);
      shared_.scores_written[number % 2].wait(number / 2 % 2);
      wait_for_products<0>();
      pin(dv_);
      pin(dk_);
      shared_.queries_loaded.release(number);
      add_dq(number, share, (flags & Tile::last) != 0);
      if ((flags & Tile::last) != 0) store_item((flags & Tile::blank) != 0);
    }
  }

 private:
  /// Leaves the products that add to dV and dK running. The last readers of the buffer for dS, two steps ago, had
  /// finished when they wrote the step between.
  template <i32 half>
  MASKL_INLINE void take_half(u32 number, u32 flags, bool adds) {
    constexpr i32 registers = half_queries / 4;
    constexpr i32 steps = steps_for(half_queries);
    u32 weights[2 * registers], d_scores[2 * registers];
    Steps(args_, mask_, shared_, warp_, half * half_queries)
        .template differentiate<Score, 0>(score_, item_, number, flags, weights + half * registers,
                                          d_scores + half * registers);
    const SharedMatrix<Shared::step_queries> q(shared_address(shared_.q[number % Config::stages]));
    const SharedMatrix<Shared::step_queries> d_out(shared_address(shared_.d_out[number % Config::stages]));
    begin_products();
    multiply_down<Element>(dv_, weights, d_out, adds, half * steps, (half + 1) * steps);
    multiply_down<Element>(dk_, d_scores, q, adds, half * steps, (half + 1) * steps);
    commit_products();
    stage_rows<keys, half_queries>(
        shared_address(shared_.d_scores[number % 2]) + Shared::first_key(warp_) * slab_row_bytes,
        [&](i32 i) { return d_scores[half * registers + i]; }, half * half_queries);
  }

  /// In three pieces, of which registers hold two. One is sent while the next is multiplied.
  MASKL_INLINE void add_dq(u32 number, DqShare share, bool ends_item) const {
    float pieces[2][accumulators_for(piece_columns)];
    multiply_piece(number, 0, pieces[0]);
    multiply_piece(number, piece_columns, pieces[1]);
    send_piece<1>(number, share, 0, pieces[0]);
    multiply_piece(number, 2 * piece_columns, pieces[0]);
    send_piece<1>(number, share, piece_columns, pieces[1]);
    send_piece<0>(number, share, 2 * piece_columns, pieces[0]);
    shared_.keys_loaded.release_if(ends_item, item_);
    steps_.end_turn(number);
  }

  template <i32 count>
  MASKL_INLINE void multiply_piece(u32 number, i32 first, float (&dq)[count]) const {
    const SharedMatrix<keys> d_scores(shared_address(shared_.d_scores[number % 2]));
    const SharedMatrix<keys> k = shared_.keys_from(item_, Shared::first_dq_column(warp_) + first);
    begin_products();
#pragma unroll
    for (i32 step = 0; step < steps_for(keys); ++step) {
      multiply<Element, Product::at_b, count>(dq, d_scores.row_band(step), k.row_band(step), step > 0);
    }
    commit_products();
  }

  template <i32 still_running, i32 count>
  MASKL_INLINE void send_piece(u32 number, DqShare share, i32 first, float (&dq)[count]) const {
    EarlierSums<count / 2> earlier;
    steps_.load_earlier(share, earlier, first);
    wait_for_products<still_running>();
    pin(dq);
    steps_.send_dq(share, dq, earlier, first);
    steps_.write_dq(number, share, dq, earlier, first);
  }

  MASKL_INLINE void store_item(bool is_blank) {
    if (is_blank) {
#pragma unroll
      for (float& sum : dv_) sum = 0;
#pragma unroll
      for (float& sum : dk_) sum = 0;
    }
    store_directly<Element>(dv_, {1, 1}, steps_.rows_of(item_, args_.dv_parts, Config::value_dim));
    store_directly<Element>(dk_, {args_.scale, args_.scale}, steps_.rows_of(item_, args_.dk_parts, Config::head_dim));
    __syncwarp();
  }

  const BackwardArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const i32 warp_;
  const Steps steps_;

  u32 item_ = ~0U;
  // Before 12.9, ptxas serialises all products if one of them is given a register that was never set.
  float dk_[accumulators_for(Config::head_dim)]{};
  float dv_[accumulators_for(Config::value_dim)]{};
};

}  // namespace maskl::device
