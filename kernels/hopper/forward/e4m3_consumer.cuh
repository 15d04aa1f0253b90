// The consumer for queries in e4m3, whose two products run in that type. The tensor cores keep only 14 bits of such a
// sum, so each tile's product with the values starts from zero, and is added to a second accumulator in f32.
#pragma once

#include "hopper/forward/consumer.cuh"
#include "hopper/forward/e4m3_weights.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
class E4M3Consumer : Consumer<Config, Mask, Score, E4M3Weights<Config::tile_columns>> {
  using Base = Consumer<Config, Mask, Score, E4M3Weights<Config::tile_columns>>;
  using Round = typename Base::Round;
  using Shared = Storage<Config>;
  using Base::item_, Base::out_, Base::scores_, Base::shared_, Base::weights_;
  static constexpr i32 keys = Shared::keys;
  static constexpr i32 outputs = accumulators_for(Config::value_dim);
  /// With registers to spare, a tile's values are multiplied along with the next one's keys. Else they go first, into
  /// the scores' registers, as many columns at a time as those hold.
  static constexpr i32 spare_registers = Shared::consumer_registers - keys / 2 - keys / 8 - 2 * outputs;
  static constexpr bool overlaps =
      outputs <= most_accumulators && spare_registers >= (Score::is_identity && !Config::dropout ? 24 : 64);
  static constexpr i32 first_piece = overlaps ? outputs : (outputs < keys / 2 ? outputs : keys / 2);
  /// Three consumers take turns at the scores, which keeps their exponentials apart. A score would hold up the turn.
  static constexpr bool takes_turns = Shared::warpgroups == 3 && Score::is_identity;
  static constexpr i32 turn_threads = 2 * warpgroup_warps * warp_size;

 public:
  using Base::Base;

  /// As Consumer::run(), the first round's values and the last one's keys do not exist.
  MASKL_INLINE void run() {
    if constexpr (overlaps) ptxas::set_for_first_products(tile_out_);
    clear_outputs();
    if (this->warpgroup() == Shared::warpgroups - 1) pass_turn();
    for (u32 number = 0;; ++number) {
      if constexpr (!overlaps) multiply_values<first_piece>(number, scores_, 0);
      const Round round{number, uniform(this->await_tile(number))};
      if constexpr (!overlaps) add_pieces<0>(number);
      const PairBits bits = this->open_tile(round);
      await_turn();
      this->multiply_keys(round);
      if constexpr (overlaps) multiply_values<outputs>(number, tile_out_, 0);

      complete_scores(round, bits);
      pin(scores_);
      pass_turn();
      const auto units = weights_.find_units(scores_, this->to_log2());
      if constexpr (overlaps) add_product<outputs>(number, tile_out_, 0);
      float sums[2];
      weights_.replace(scores_, units, this->to_log2(), sums);
      this->apply_dropout(round);

      float factors[2];
      if (round.opens_item()) {
        if (round.closes_item()) {
          this->finish_item(item_ - 1, factors);
          this->store_item(item_ - 1, factors);
        }
        if (round.has(Tile::stop)) break;
        weights_.softmax.start(units.maxima);
        clear_outputs();
      } else if (weights_.softmax.follow(units.maxima, this->to_log2(), factors)) {
        scale_rows(out_, factors);
      }
      weights_.add(units, this->to_log2(), sums);
    }
    if (this->warpgroup() == 0) await_turn();
    wait_for_store_sources();
  }

 private:
  MASKL_INLINE void await_turn() const {
    if constexpr (takes_turns) wait_at_barrier<turn_threads>(1 + this->warpgroup());
  }
  MASKL_INLINE void pass_turn() const {
    if constexpr (takes_turns) arrive_at_barrier<turn_threads>(1 + (this->warpgroup() + 1) % Shared::warpgroups);
  }

  /// Starts the previous tile's product, for `count` accumulators from `first` on.
  template <i32 count>
  MASKL_INLINE void multiply_values(u32 number, float* sums, i32 first) {
    if (first == 0) shared_.v_loaded.wait(number);
    const SharedMatrix<Config::value_dim> values(shared_address(shared_.values_in(number)) +
                                                 2 * first * slab_row_bytes);
    pin(weights_.packed);
    begin_products();
#pragma unroll
    for (i32 step = 0; step < keys / Wgmma<E4M3>::depth; ++step)
      multiply_held<E4M3, Product::a_bt, count>(sums, &weights_.packed[4 * step], values.columns(step), step > 0);
    commit_products();
  }

  template <i32 count, i32 held>
  MASKL_INLINE void add_product(u32 number, float (&sums)[held], i32 first) {
    wait_for_products<0>();
    pin(sums);
    if (first + count == outputs) shared_.v_loaded.release(number);
#pragma unroll
    for (i32 i = 0; i < count; ++i)
      out_[first + i] = fmaf(sums[i], weights_.worth[row_of_accumulator(i)], out_[first + i]);
  }

  /// The first piece has been started.
  template <i32 first>
  MASKL_INLINE void add_pieces(u32 number) {
    constexpr i32 count = least(outputs - first, first_piece);
    if constexpr (first > 0) multiply_values<count>(number, scores_, first);
    add_product<count>(number, scores_, first);
    pin(out_);
    if constexpr (first + count < outputs) add_pieces<first + count>(number);
  }

  /// Leaves -inf for the pairs that are not kept.
  MASKL_INLINE void complete_scores(Round round, PairBits bits) {
    const bool is_plain = !round.has(Tile::first | Tile::masked) && (!Score::is_identity || this->scale_ > 0);
    if (!is_plain) bits = this->with_stored_bits(round, bits);
    wait_for_products<overlaps ? 1 : 0>();
    this->release_keys(round);
    if (!Score::is_identity && !round.has(Tile::stop)) this->apply_score(round);
    if (is_plain) return;
    if (Score::is_identity) this->apply_score(round);  // For a scale that is not positive.
    if (round.has(Tile::masked)) drop_masked(scores_, bits);
  }

  MASKL_INLINE void clear_outputs() {
#pragma unroll
    for (i32 i = 0; i < outputs; ++i) out_[i] = 0;
  }

  float tile_out_[overlaps ? outputs : 1];
};

}  // namespace maskl::device
