// Key-major forward on sm_90a. One block stays on each SM, with four producer warps and two consumer warpgroups. A
// consumer holds 64 gathered queries in registers, and multiplies a step's scores along with the last step's values.
#pragma once

#include "gather/hopper/forward_producers.cuh"
#include "gather/hopper/run_results.cuh"
#include "hopper/ptxas.cuh"

namespace maskl::device {

/// A step's keys, as GatheredRows asks for them.
struct KeysInOrder {
  struct {
    i32 first;
    MASKL_INLINE i32 operator[](i32 column) const { return first + column; }
  } positions;
};

template <class Config, class Lists, class Score, bool is_listed>
class RowsConsumer {
  using Shared = RowsStorage<Config>;
  using Element = typename Config::Element;
  using Item = RowsItem<Config>;
  using Where = ScatteredRows<Lists, is_listed>;
  using Rows = GatheredRows<Config, Score, Where>;
  static constexpr i32 keys = Config::tile_columns;
  static constexpr i32 depth_steps = steps_for(Config::head_dim);
  using Sums = float[accumulators_for(Config::value_dim)];

 public:
  MASKL_INLINE RowsConsumer(const KeyMajorArguments& args, const typename Lists::Data& mask,
                            const typename Score::Data& score, Shared& shared, i32 warp)
      : args_(args), mask_(mask), score_(score), shared_(shared), warp_(warp) {}

  MASKL_INLINE void run() {
    shared_.for_each_item([&](const Item& item) {
      const Where where = rows_of(item);
      const Rows rows(args_, score_, where);
      const RunResults<Config> results(args_);
      if (!is_listed) results.prefetch(where);
      softmax_.reset();
      Sums out = {};
      if constexpr (is_listed || has_remainder<Lists>) {
        if (const i32 steps = uniform(item.steps); steps > 0) attend(item, steps, where, rows, out);
      }
      RowWeights weights = rows.weights_of(softmax_);
      // Registers are short in attend(), and this is quickly worked out again.
      const Where again = rows_of(item);
      if constexpr (is_listed) {
        report_non_finite(args_.results, out);
#pragma unroll
        for (i32 which = 0; which < 2; ++which) {
          results.store(again.partial(which), row_in_warp(which) < again.existing, which, weights.of[which], out);
        }
      } else {
        results.add(again, weights, out);
        Rows(args_, score_, again).template store<false, true>(weights, out, 0, Config::value_dim);
      }
    });
  }

 private:
  MASKL_INLINE Where rows_of(const Item& item) const {
    Where where{mask_, args_.plan.batch, item.list, item.rows - warp_ * warp_rows};
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const i32 row = min(warp_ * warp_rows + row_in_warp(which), item.rows - 1);
      if constexpr (is_listed) {
        where.set_listed(which, args_.plan, item.first_list, row, item.words[row]);
      } else {
        where.set_in_order(which, args_.plan, item.first_list, row);
        where.runs[which] = item.words[row];
      }
    }
    return where;
  }

  MASKL_INLINE void attend(const Item& item, i32 steps, const Where& where, const Rows& rows, Sums& out) {
    u32 queries[4 * depth_steps];
    shared_.q_loaded.wait(opened_);
    const u32 row = warp_ * warp_rows + lane_index() % warp_rows;
#pragma unroll
    for (i32 step = 0; step < depth_steps; ++step) {
      load_matrices(shared_address(shared_.q) + swizzled<Config::tile_rows>(row, 2 * step + lane_index() / warp_rows),
                    &queries[4 * step]);
    }
    float scores[keys / 2], factors[2];
    u32 weights[keys / 4];
    multiply_keys(queries, scores);
    __syncwarp();
    shared_.q_loaded.release(opened_++);
    weigh<0>(item, 0, where, rows, scores, factors);
    pack_weights<Element>(scores, weights);
#pragma unroll 1
    for (i32 step = 1; step < steps; ++step) {
      ++number_;
      multiply_keys(queries, scores);
      multiply_values(number_ - 1, weights, out);
      const bool moved = weigh<1>(item, step, where, rows, scores, factors);
      pin(scores);
      ptxas::hold_next_wait_below([&] { shared_.v_loaded.wait(number_ - 1); });
      finish_values(number_ - 1, weights, out);
      if (moved) scale_rows(out, factors);
      pack_weights<Element>(scores, weights);
    }
    multiply_values(number_, weights, out);
    finish_values(number_++, weights, out);
  }

  MASKL_INLINE void multiply_keys(u32 (&queries)[4 * depth_steps], float (&scores)[keys / 2]) const {
    shared_.k_loaded.wait(number_);
    const SharedMatrix<keys> k(shared_address(shared_.k[number_ % Config::stages]));
    pin(queries);
    begin_products();
#pragma unroll
    for (i32 step = 0; step < depth_steps; ++step) {
      multiply_held<Element, Product::a_bt, keys / 2>(scores, &queries[4 * step], k.columns(step), step > 0);
    }
    commit_products();
  }

  MASKL_INLINE void multiply_values(u32 number, u32 (&weights)[keys / 4], Sums& out) const {
    shared_.v_loaded.wait(number);
    pin(out);
    pin(weights);
    begin_products();
    multiply_down<Element>(out, weights, SharedMatrix<keys>(shared_address(shared_.v[number % Config::stages])), true);
    commit_products();
  }

  MASKL_INLINE void finish_values(u32 number, u32 (&weights)[keys / 4], Sums& out) const {
    wait_for_products<0>();
    pin(out);
    pin(weights);
    shared_.v_loaded.release(number);
  }

  /// Turns a step's products into weights, once they are there. It returns what OnlineSoftmax::absorb() does.
  template <i32 still_running>
  MASKL_INLINE bool weigh(const Item& item, i32 step, const Where& where, const Rows& rows, float (&scores)[keys / 2],
                          float (&factors)[2]) {
    const KeyRun run = item.keys_of(step);
    const i32 first = item.list.sequence.kv.offset + run.first;
    const i32 count = min(run.end - run.first, keys);
    const Interval all{first, first + count - 1};
    PairBits bits{all_lanes, all_lanes};
    const bool is_unproved = uniform(!where.keeps_all(0, all) || !where.keeps_all(1, all));
    if (is_unproved) {
      bits = {};
#pragma unroll 4
      for (i32 bit = 0; bit < keys / QuadLayout::row_lanes; ++bit) {
        const i32 kv = min(first + column_of_bit(bit), all.last);
        if (where.keeps(0, kv)) bits.rows[0] |= 1U << bit;
        if (where.keeps(1, kv)) bits.rows[1] |= 1U << bit;
      }
      __syncwarp();
    }
    const bool is_masked = is_unproved | uniform(count < keys);
    wait_for_products<still_running>();
    pin(scores);
    shared_.k_loaded.release(number_);
    const KeysInOrder notes{{first}};
    rows.apply_score(notes, 0, scores);
    if (is_masked) drop_masked(scores, bits & PairBits{bits_below(count), bits_below(count)});
    const bool moved = softmax_.absorb(scores, rows.to_log2(), factors);
    rows.apply_dropout(notes, 0, scores);
    return moved;
  }

  const KeyMajorArguments& args_;
  const typename Lists::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const i32 warp_;

  u32 opened_ = 0;  ///< Items that had steps.
  u32 number_ = 0;  ///< The step's, across items.
  OnlineSoftmax softmax_;
};

template <class Config, class Lists, class Score, bool is_listed>
MASKL_INLINE void attend_to_items(const KeyMajorArguments& args, const typename Lists::Data& mask,
                                  const typename Score::Data& score) {
  auto& shared = initialised_storage<RowsStorage<Config>, Config::shared_bytes>();
  const i32 warp = warp_index();
  // The warpgroups' registers add up to the 3 x 168 that the block was launched with.
  if (warp < warpgroup_warps) {
    shrink_registers<Config::paged ? 56 : 40>();
    RowsProducers<Config, Lists, is_listed>(args, shared).run(warp);
  } else {
    grow_registers<Config::paged ? 224 : 232>();
    RowsConsumer<Config, Lists, Score, is_listed>(args, mask, score, shared, warp - warpgroup_warps).run();
  }
}

template <class Config, class Lists, class Score>
MASKL_INLINE void hopper_runs_kernel(const KeyMajorArguments& args, const typename Lists::Data& mask,
                                     const typename Score::Data& score) {
  attend_to_items<Config, Lists, Score, true>(args, mask, score);
}

template <class Config, class Lists, class Score>
MASKL_INLINE void hopper_remainders_kernel(const KeyMajorArguments& args, const typename Lists::Data& mask,
                                           const typename Score::Data& score) {
  let_next_kernel_start();
  attend_to_items<Config, Lists, Score, false>(args, mask, score);
}

}  // namespace maskl::device
