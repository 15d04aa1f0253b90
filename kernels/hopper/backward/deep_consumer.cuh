// For keys up to dim 192 with values up to 128, as in MLA's training: a warpgroup owns 64 keys, as a narrow one does,
// but dV and dK leave it registers for only half a step's scores at a time. Each half takes a piece of the previous
// step's dQ along, so that the warpgroups can drift apart. K has one buffer, so an item's last dQ is not put off.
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
  /// A warpgroup's pieces of dQ are an outer slab, and half of the middle one.
  static constexpr i32 outer = accumulators_for(slab_columns), middle = outer / 2;

 public:
  MASKL_INLINE DeepConsumer(const BackwardArguments& args, const typename Mask::Data& mask,
                            const typename Score::Data& score, Shared& shared, i32 warp)
      : args_(args), mask_(mask), score_(score), shared_(shared), warp_(warp), steps_(args, mask, shared, warp) {}

  MASKL_INLINE void run() {
    for (u32 number = 0;; ++number) {
      shared_.queries_loaded.wait(number);
      const u32 flags = uniform(shared_.stream.tile(number).flags);
      if ((flags & Tile::stop) != 0) {
        if (elected()) shared_.scores_written[number % 2].arrive();  // So that the fencer stops too.
        return;
      }
      if ((flags & Tile::first) != 0) shared_.keys_loaded.wait(++item_);
      take_half<0>(number, flags);
      take_half<1>(number, flags);
      shared_.queries_loaded.release(number);
      if ((flags & Tile::last) == 0) continue;
      add_last_dq(number);
      store_item((flags & Tile::blank) != 0);
    }
  }

 private:
  template <i32 count>
  MASKL_INLINE i32 first_column_of_piece() const {
    const bool is_second = warp_ >= warpgroup_warps;
    return count == outer ? (is_second ? 2 * slab_columns : 0) : (is_second ? 3 * slab_columns / 2 : slab_columns);
  }

  /// In an item's first step, the piece is a product of stale data, and is dropped. A buffer for dS is free once the
  /// step between has been shared, since a warp shares a step only after its last product with the one before.
  template <i32 half>
  MASKL_INLINE void take_half(u32 number, u32 flags) {
    constexpr i32 registers = half_queries / 4;
    constexpr i32 steps = steps_for(half_queries);
    const bool is_first = (flags & Tile::first) != 0;
    u32 weights[2 * registers], d_scores[2 * registers];
    Steps(args_, mask_, shared_, warp_, half * half_queries)
        .template differentiate<Score, 0>(score_, item_, number, flags, weights + half * registers,
                                          d_scores + half * registers);
    // Only the first half needs this, but its branch keeps ptxas from holding the scores beside a piece.
    if (number > 0) shared_.scores_shared.wait(number - 1);
    stage_rows<keys, half_queries>(
        shared_address(shared_.d_scores[number % 2]) + Shared::first_key(warp_) * slab_row_bytes,
        [&](i32 i) { return d_scores[half * registers + i]; }, half * half_queries);
    const SharedMatrix<Shared::step_queries> q(shared_address(shared_.q[number % Config::stages]));
    const SharedMatrix<Shared::step_queries> d_out(shared_address(shared_.d_out[number % Config::stages]));
    // Registers have room for the smaller piece beside these products, but for the larger only after them.
    float dq[middle];
    if (half == 1) multiply_piece(number - 1, dq);
    begin_products();
    multiply_down<Element>(dv_, weights, d_out, !is_first, half * steps, (half + 1) * steps);
    multiply_down<Element>(dk_, d_scores, q, !is_first, half * steps, (half + 1) * steps);
    commit_products();
    const DqShare share = is_first ? DqShare{} : steps_.my_part(steps_.await_turn(number - 1));
    if (half == 1) {
      send_piece<1>(number - 1, share, dq, [&] {
        __syncwarp();
        if (elected()) shared_.scores_written[number % 2].arrive();
      });
      if (!is_first) steps_.end_turn(number - 1);
    }
    wait_for_products<0>();
    pin(dv_);
    pin(dk_);
    if (half == 0) add_piece<outer>(number - 1, share, [] {});
  }

  MASKL_INLINE void add_last_dq(u32 number) const {
    shared_.scores_shared.wait(number);
    const DqShare share = steps_.my_part(steps_.await_turn(number));
    add_piece<middle>(number, share, [] {});
    add_piece<outer>(number, share, [&] { shared_.keys_loaded.release(item_); });
    steps_.end_turn(number);
  }

  template <i32 count, class Then>
  MASKL_INLINE void add_piece(u32 number, DqShare share, Then once_multiplied) const {
    float dq[count];
    multiply_piece(number, dq);
    send_piece<0>(number, share, dq, once_multiplied);
  }

  template <i32 count>
  MASKL_INLINE void multiply_piece(u32 number, float (&dq)[count]) const {
    const SharedMatrix<keys> d_scores(shared_address(shared_.d_scores[number % 2]));
    const SharedMatrix<keys> k = shared_.keys_from(item_, first_column_of_piece<count>());
    begin_products();
#pragma unroll
    for (i32 step = 0; step < steps_for(keys); ++step) {
      multiply<Element, Product::at_b, count>(dq, d_scores.row_band(step), k.row_band(step), step > 0);
    }
    commit_products();
  }

  template <i32 still_running, i32 count, class Then>
  MASKL_INLINE void send_piece(u32 number, DqShare share, float (&dq)[count], Then once_multiplied) const {
    // Otherwise what follows from it is worked out before the loop over steps, and spills.
    u32 column[1] = {static_cast<u32>(first_column_of_piece<count>())};
    pin(column);
    const i32 first = static_cast<i32>(column[0]);
    EarlierSums<8> earlier;
    steps_.load_earlier(share, earlier, first);
    wait_for_products<still_running>();
    pin(dq);
    once_multiplied();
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
