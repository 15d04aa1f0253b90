// Key-major forward for every GPU: selection where few rows share a list.
#pragma once

#include "gather/portable.cuh"
#include "gather/scattered_rows.cuh"

namespace maskl::device {

/// Walks two runs of keys, which are read whether or not a row keeps them.
template <class Config>
class RunFinder {
  using Stored = typename Config::Stored;

 public:
  MASKL_INLINE RunFinder(const GatherArguments& args, const KeyList& list, KeyRun earlier, KeyRun later, i32 chunk)
      : args_(args),
        list_(list),
        earlier_(earlier),
        later_(later),
        kv_head_(kv_head_of(args.plan.batch, list)),
        place_(earlier.first + chunk * chunk_keys + lane_index() % chunk_keys) {
    locate();
  }

  MASKL_INLINE i32 steps() const {
    return ceil_div(earlier_.end - earlier_.first + later_.end - later_.first, Config::tile_columns);
  }

  MASKL_INLINE FoundKeys<Stored> next() {
    const u32 existing = __ballot_sync(all_lanes, key_ >= 0);
    const Stored* mine =
        key_rows().template address<Stored>(lane_index() < chunk_keys ? args_.k : args_.v, row_, kv_head_);
    const FoundKeys<Stored> found{key_ >= 0 ? mine : nullptr, list_.sequence.kv.offset + max(key_, 0), existing,
                                  existing};
    place_ += Config::tile_columns;
    locate();
    return found;
  }

 private:
  MASKL_INLINE KeyRows<Config::paged> key_rows() const { return {args_.pages, args_.plan.batch.kv}; }

  MASKL_INLINE void locate() {
    const Extent& keys = list_.sequence.kv;
    const i32 key = place_ < earlier_.end ? place_ : place_ - earlier_.end + later_.first;
    key_ = (place_ < earlier_.end || key < later_.end) && static_cast<u32>(key) < keys.len ? key : -1;
    row_ = key_rows().find(list_.b, keys, key_ >= 0 ? key_ : keys.len);
  }

  const GatherArguments& args_;
  const KeyList& list_;
  const KeyRun earlier_, later_;
  const i32 kv_head_;
  i32 place_;
  i32 key_;
  KeyRow row_;
};

/// A block for each item.
template <class Config, class Lists, class Score>
MASKL_INLINE void runs_kernel(const KeyMajorArguments& args, const typename Lists::Data& mask,
                              const typename Score::Data& score) {
  auto& shared = dynamic_shared<GatherStorage<Config>, Config::shared_bytes>();
  const ListPlan& plan = args.plan;
  if (is_foreign(args.stamp) | (static_cast<i32>(blockIdx.x) >= *args.inversion.item_count)) return;
  const KeyItem item = args.inversion.items[blockIdx.x];
  const KeyList list = plan.lists[max(item.first_list, 0)];
  const i32 warp = warp_index();
  const i32 all_rows = list.sequence.q.len > 0 ? item.count * plan.heads : 0;
#pragma unroll 1
  for (i32 first_row = warp * warp_rows; first_row - warp * warp_rows < all_rows; first_row += Config::tile_rows) {
    ScatteredRows<Lists, true> where{mask, plan.batch, list, all_rows - first_row};
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const u32 row = min(first_row + row_in_warp(which), all_rows - 1);
      where.set_listed(which, plan, item.first_list, row, args.inversion.pairs[item.first + row / plan.heads]);
    }
    RunFinder<Config> finder(args, list, item.keys, {}, warp);
    const GatheredRows<Config, Score, decltype(where)> rows(args, score, where);
    GatheredSums<Config> sums;
    sums.attend(args, shared, finder, rows, finder.steps(), Eviction::normal);
    rows.template store<false, true>(rows.weights_of(sums.softmax), sums.out[0], 0, Config::value_dim);
  }
}

/// Adds the partial results of a row's runs, in the order of its list.
template <class Config, i32 count>
MASKL_INLINE void add_runs(const GatherArguments& args, i64 first, i32 runs, i32 which, PartialWeight& weight,
                           float (&values)[count]) {
  const i32 stride = args.plan.heads;
  float top = weight.top;
  for (i32 run = 0; run < runs; ++run) top = fmaxf(top, args.partials.weights[first + run * stride].top);
  const float own = Partial{weight}.factor_for(top);
  weight = {top, weight.total * own};
#pragma unroll
  for (i32 bit = 0; bit < count / 2; ++bit) values[accumulator_of(which, bit)] *= own;
#pragma unroll 1
  for (i32 run = 0; run < runs; ++run) {
    const Partial other{args.partials.weights[first + run * stride]};
    const float factor = other.factor_for(top);
    const float* row = args.partials.values + (first + run * stride) * Config::value_dim;
    weight.total += other.weight.total * factor;
#pragma unroll
    for (i32 bit = 0; bit < Config::value_dim / 4; bit += 2) {
      const float2 two = *reinterpret_cast<const float2*>(row + column_of_bit(bit));
      values[accumulator_of(which, bit)] += two.x * factor;
      values[accumulator_of(which, bit + 1)] += two.y * factor;
    }
  }
  __syncwarp();
}

/// A block for each slot of the groups.
template <class Config, class Lists, class Score>
MASKL_INLINE void remainders_kernel(const KeyMajorArguments& args, const typename Lists::Data& mask,
                                    const typename Score::Data& score) {
  auto& shared = dynamic_shared<GatherStorage<Config>, Config::shared_bytes>();
  const ListPlan& plan = args.plan;
  let_next_kernel_start();
  KeyList group = open_list(args.groups, static_cast<i32>(blockIdx.x));
  if (is_foreign(args.stamp) | (group.queries == 0)) return;
  i32 first_list = first_list_of(plan, group);
  const KeyList* lists = plan.lists + first_list;
  if (has_remainder<Lists>) join_others(lists, group);

  const i32 warp = warp_index();
  const i32 all_rows = group.queries * plan.heads;
  ScatteredRows<Lists, false> where{mask, plan.batch, group, all_rows - warp * warp_rows};
#pragma unroll
  for (i32 which = 0; which < 2; ++which) {
    where.set_in_order(which, plan, first_list, min(warp * warp_rows + row_in_warp(which), all_rows - 1));
    if (Lists::is_table) where.runs[which] = lists[where.rows[which].query].runs;
  }
  const GatheredRows<Config, Score, decltype(where)> rows(args, score, where);
  GatheredSums<Config> sums;
  if constexpr (has_remainder<Lists>) {
    RunFinder<Config> finder(args, group, group.others[0], group.others[1], warp);
    sums.attend(args, shared, finder, rows, finder.steps(), Eviction::normal);
  }
  RowWeights weights = rows.weights_of(sums.softmax);
  // The group is found again, so that it holds no registers meanwhile.
  u32 slot[1] = {blockIdx.x};
  pin(slot);
  group = open_list(args.groups, static_cast<i32>(slot[0]));
  first_list = first_list_of(plan, group);
#pragma unroll
  for (i32 which = 0; which < 2; ++which) {
    const ListRow row = where.rows[which];
    add_runs<Config>(args, first_partial_of(plan, group, first_list, row), plan.lists[first_list + row.query].runs,
                     which, weights.of[which], sums.out[0]);
  }
  rows.template store<false, true>(weights, sums.out[0], 0, Config::value_dim);
}

}  // namespace maskl::device
