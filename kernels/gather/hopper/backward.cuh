// Key-major backward on sm_90a, for dims up to 128. Each of two warpgroups owns 64 of an item's keys. Scores are
// transposed, keys by rows, so that the weights and their gradients feed dV and dK from registers. dQ needs both
// warpgroups' score gradients, so it runs one step late.
#pragma once

#include "gather/hopper/backward_producers.cuh"
#include "hopper/ptxas.cuh"
#include "hopper/tiles.cuh"

namespace maskl::device {

template <class Config, class Lists, class Score>
class KeysConsumer {
  using Shared = KeysStorage<Config>;
  using Element = typename Config::Element;
  using KeyTile = SharedMatrix<Shared::keys>;
  using RowTile = SharedMatrix<warpgroup_rows>;
  static constexpr i32 pairs = warpgroup_rows / 2;                                   ///< That one thread holds.
  static constexpr i32 dq_columns = slabs_for(Config::head_dim) * slab_columns / 2;  ///< Of one warpgroup.
  static constexpr bool is_plain = Score::is_identity && !Config::dropout;

 public:
  MASKL_INLINE KeysConsumer(const ListBackwardArguments& args, const typename Lists::Data& mask,
                            const typename Score::Data& score, Shared& shared, i32 warp)
      : args_(args), mask_(mask), score_(score), shared_(shared), warp_(warp) {}

  MASKL_INLINE void run() {
    shared_.for_each_item([&](const KeysItem& item, u32 number, i32 steps) {
#pragma unroll
      for (float& sum : dk_) sum = 0;
#pragma unroll
      for (float& sum : dv_) sum = 0;
      shared_.keys_loaded.wait(number);
#pragma unroll 1
      for (i32 step = 0; step < steps; ++step, ++step_) run_step(item, step == 0);
      float dq[dq_columns / 2];
      multiply_dq(dq);
      wait_for_products<0>();
      shared_.keys_loaded.release(number);
      finish_dq(dq);
      add_key_gradients<Config::value_dim>(item, args_.dv, dv_);
      add_key_gradients<Config::head_dim>(item, args_.dk, dk_);
    });
  }

 private:
  MASKL_INLINE i32 warpgroup() const { return warp_ / warpgroup_warps; }
  MASKL_INLINE i32 key_of(const KeysItem& item, i32 which) const {
    return item.keys.first + warp_ * warp_rows + row_in_warp(which);
  }
  MASKL_INLINE RowTile q() const { return RowTile(shared_address(shared_.q[step_ % Config::stages])); }
  MASKL_INLINE RowTile d_out() const { return RowTile(shared_address(shared_.d_out[step_ % Config::stages])); }

  MASKL_INLINE void run_step(const KeysItem& item, bool is_first) {
    // The loaders have seen the step's notes.
    shared_.rows_loaded.wait(step_);
    const StepRows& rows = shared_.rows[step_ % Shared::noted_steps];
    float scores[pairs], d_weights[pairs];
    multiply_scores<Config::head_dim>(scores, shared_.k, q());
    multiply_scores<Config::value_dim>(d_weights, shared_.v, d_out());
    const bool is_masked = uniform(!rows.keep_all || key_of(item, 1) >= item.keys.end);
    const PairBits bits = is_masked ? kept_pairs(item, rows) : PairBits{all_lanes, all_lanes};
    if constexpr (is_plain) {
      differentiate_plainly(rows, is_masked, bits, scores, d_weights);
    } else {
      differentiate(item, rows, bits, scores, d_weights);
    }
    u32 weights[pairs / 2], d_scores[pairs / 2];
    pack_weights<Element>(scores, weights);
    pack_weights<Element>(d_weights, d_scores);
    pin(weights);
    pin(d_scores);

    if (is_first) {
      multiply_key_gradients(weights, d_scores);
      share(d_scores);
      wait_for_products<0>();
    } else {
      float dq[dq_columns / 2];
      multiply_dq(dq);
      multiply_key_gradients(weights, d_scores);
      share(d_scores);
      wait_for_products<1>();
      finish_dq(dq);
      wait_for_products<0>();
    }
    pin(dv_);
    pin(dk_);
    shared_.rows_loaded.release(step_);
  }

  template <i32 dim>
  MASKL_INLINE void multiply_scores(float (&scores)[pairs], const char* keys, RowTile rows) const {
    const KeyTile mine(shared_address(keys) + warpgroup() * warpgroup_rows * slab_row_bytes);
    begin_products();
#pragma unroll
    for (i32 step = 0; step < steps_for(dim); ++step) {
      multiply<Element, Product::a_bt, pairs>(scores, mine.columns(step), rows.columns(step), step > 0);
    }
    commit_products();
  }

  MASKL_INLINE PairBits kept_pairs(const KeysItem& item, const StepRows& rows) const {
    PairBits bits{all_lanes, all_lanes};
    if (uniform(!rows.keep_all)) {
      bits = {};
      const bool is_listed = item.is_listed;
      const Sequence sequence = item.list.sequence;
      const i32 b = item.list.b, first = sequence.kv.offset + key_of(item, 0);
#pragma unroll 4
      for (i32 bit = 0; bit < pairs / 2; ++bit) {
        const Context c = context_of(args_.plan.batch, b, rows.head[column_of_bit(bit)], sequence);
        const i32 q = rows.position[column_of_bit(bit)];
        if (keeps_in<Lists>(mask_, c, is_listed, q, first)) bits.rows[0] |= 1U << bit;
        if (keeps_in<Lists>(mask_, c, is_listed, q, first + 8)) bits.rows[1] |= 1U << bit;
      }
      __syncwarp();
    }
    bits.keep_rows(item.keys.end - item.keys.first - warp_ * warp_rows);
    return bits;
  }

  /// Turns products into weights, and the weights' gradients into the scores', as soon as each is there.
  MASKL_INLINE void differentiate_plainly(const StepRows& rows, bool is_masked, PairBits bits, float (&scores)[pairs],
                                          float (&d_weights)[pairs]) const {
    const ColumnValues<warpgroup_rows> shifts(rows.shift);
    wait_for_products<1>();
    pin(scores);
#pragma unroll
    for (i32 i = 0; i < pairs; ++i) scores[i] = fmaf(scores[i], args_.scale * log2_e, shifts.of_accumulator(i));
    if (is_masked) drop_masked(scores, bits);
    const ColumnValues<warpgroup_rows> deltas(rows.delta);
#pragma unroll
    for (float& score : scores) score = fast_exp2(score);
    pin(scores);
    ptxas::hold_next_wait_below([&] { shared_.rows_loaded.wait(step_); });
    wait_for_products<0>();
    pin(d_weights);
#pragma unroll
    for (i32 i = 0; i < pairs; ++i) d_weights[i] = scores[i] * (d_weights[i] - deltas.of_accumulator(i));
  }

  MASKL_INLINE void differentiate(const KeysItem& item, const StepRows& rows, PairBits bits, float (&scores)[pairs],
                                  float (&d_weights)[pairs]) const {
    constexpr i32 group = Score::reads > 0 || Score::is_long ? 4 : 8;
    wait_for_products<0>();
    pin(scores);
    pin(d_weights);
    PairGradients<Config, Score> gradients(args_, score_, item.list);
#pragma unroll 1
    for (i32 first = 0; first < pairs / 2; first += group / 2) {
#pragma unroll
      for (i32 bit = 0; bit < group / 2; ++bit) {
        const RowStatistics row = rows[column_of_bit(first + bit)];
#pragma unroll
        for (i32 which = 0; which < 2; ++which) {
          const i32 i = accumulator_of(which, bit);
          gradients.differentiate(row, item.list.sequence.kv.offset + key_of(item, which),
                                  row.number != 0 && bits.has(which, first + bit), scores[i], d_weights[i]);
        }
      }
      rotate<group>(scores);
      rotate<group>(d_weights);
    }
    gradients.finish();
  }

  MASKL_INLINE void multiply_key_gradients(const u32 (&weights)[pairs / 2], const u32 (&d_scores)[pairs / 2]) {
    begin_products();
    multiply_down<Element>(dv_, weights, d_out(), true);
    multiply_down<Element>(dk_, d_scores, q(), true);
    commit_products();
  }

  MASKL_INLINE void share(const u32 (&d_scores)[pairs / 2]) const {
    shared_.scores_shared.acquire(step_);
    stage_rows<Shared::keys, warpgroup_rows>(
        shared_address(shared_.d_scores[step_ % 2]) + warp_ * warp_rows * slab_row_bytes,
        [&](i32 i) { return d_scores[i]; });
    __syncwarp();
    if (elected()) shared_.scores_written[step_ % 2].arrive();
  }

  /// Both are for the step before.
  MASKL_INLINE void multiply_dq(float (&dq)[dq_columns / 2]) const {
    const u32 column = warpgroup() * dq_columns;
    const KeyTile d_scores(shared_address(shared_.d_scores[(step_ - 1) % 2]));
    const KeyTile k(shared_address(shared_.k) + column / slab_columns * Shared::keys * slab_row_bytes +
                    column % slab_columns * sizeof(Element));
    shared_.scores_shared.wait(step_ - 1);
    begin_products();
#pragma unroll
    for (i32 step = 0; step < Shared::keys / product_depth; ++step) {
      multiply<Element, Product::at_b, dq_columns / 2>(dq, d_scores.row_band(step), k.row_band(step), step > 0);
    }
    commit_products();
  }
  MASKL_INLINE void finish_dq(float (&dq)[dq_columns / 2]) const {
    const i32* numbers = shared_.rows[(step_ - 1) % Shared::noted_steps].number + warp_ % warpgroup_warps * warp_rows;
    const i32 indices[2] = {numbers[row_in_warp(0)] - 1, numbers[row_in_warp(1)] - 1};
    pin(dq);
    shared_.scores_shared.release(step_ - 1);
    add_to_rows<Config, Config::head_dim>(args_.dq, indices, warpgroup() * dq_columns, dq);
    shared_.rows_noted.release(step_ - 1);
  }

  template <i32 dim>
  MASKL_INLINE void add_key_gradients(const KeysItem& item, const RowSums& sums,
                                      const float (&values)[accumulators_for(dim)]) const {
    const Batch& batch = args_.plan.batch;
    const auto index_of = [&](i32 key) {
      const Corner at = corner_of(batch.kv, item.list.sequence.kv, item.list.b, kv_head_of(batch, item.list), key);
      return key < item.keys.end ? index_in(sums, at) : -1;
    };
    add_to_rows<Config, dim, true>(sums, {index_of(key_of(item, 0)), index_of(key_of(item, 1))}, 0, values);
  }

  const ListBackwardArguments& args_;
  const typename Lists::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const i32 warp_;

  u32 step_ = 0;  ///< Across items.
  float dk_[accumulators_for(Config::head_dim)];
  float dv_[accumulators_for(Config::value_dim)];
};

template <class Config, class Lists, class Score>
MASKL_INLINE void hopper_scatter_rows_kernel(const ListBackwardArguments& args, const typename Lists::Data& mask,
                                             const typename Score::Data& score) {
  auto& shared = initialised_storage<KeysStorage<Config>, Config::shared_bytes>();
  const i32 warp = warp_index();
  if (warp < warpgroup_warps) {
    shrink_registers<40>();
    KeysProducers<Config, Lists>(args, mask, shared).run(warp);
  } else {
    grow_registers<232>();
    KeysConsumer<Config, Lists, Score>(args, mask, score, shared, warp - warpgroup_warps).run();
  }
}

}  // namespace maskl::device
