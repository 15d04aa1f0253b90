// Selection where few rows share a list. Each run of keys gathers the rows that list it into dense tiles, and leaves
// partial results. A second kernel takes the rows in order, attends to the remainder, and adds those to it.
#pragma once

#include "abi/key_major.h"
#include "gather/plan/slots.cuh"
#include "gather/portable.cuh"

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

/// A thread's two rows, for GatheredRows. Each may be another query, so each thread applies the mask to its own pairs.
template <class Lists, bool is_listed>
struct ScatteredRows {
  const typename Lists::Data& mask;
  const Batch& batch;
  const KeyList& list;
  i32 existing;  ///< Of the warp's rows, or more.
  ListRow rows[2];
  i64 partials[2];

  MASKL_INLINE i64 partial(i32 which) const { return partials[which]; }
  MASKL_INLINE bool is_partial() const { return is_listed; }

  template <i32 chunks, class Notes>
  MASKL_INLINE PairBits kept_pairs(const Notes& notes, i32 chunk) const {
    static_assert(chunks == 1);
    const u32 keys = notes.keepers[0][chunk] >> column_of_bit(0);
    const u32 present = (keys & 3) | (keys >> 6 & 12);
    PairBits bits{};
#pragma unroll
    for (i32 i = 0; i < chunk_keys / 2; ++i) {
      const i32 which = row_of_accumulator(i), bit = bit_of_accumulator(i);
      const Context c = context_of(batch, list.b, rows[which].head, list.sequence);
      const i32 q = list.sequence.q.offset + rows[which].query;
      const i32 kv = notes.positions[chunk * chunk_keys + column_of_bit(bit)];
      if (is_listed ? Lists::keeps_listed(mask, c, q, kv) : Lists::keeps_other(mask, c, q, kv))
        bits.rows[which] |= 1U << bit;
    }
    return bits & PairBits{present, present};
  }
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
      const u32 pair = args.inversion.pairs[item.first + row / plan.heads];
      const i32 head = static_cast<i32>(row % plan.heads);
      where.rows[which] = {list.first_head + head, min(static_cast<i32>(pair / plan.room), list.sequence.q.len - 1)};
      const i32 place = clamped(i64{item.first_list} * plan.room + pair, 0, plan.count * plan.room - 1);
      where.partials[which] = i64{place} * plan.heads + head;
    }
    RunFinder<Config> finder(args, list, item.keys, {}, warp);
    const GatheredRows<Config, Score, decltype(where)> rows(args, score, where);
    GatheredSums<Config> sums;
    sums.attend(args, shared, finder, rows, finder.steps(), Eviction::normal);
    rows.template store<false, true>(rows.weights_of(sums.softmax), sums.out[0], 0, Config::value_dim);
  }
}

/// Two runs, in order and apart, that hold the others of both lists.
MASKL_INLINE void join_others(const KeyList& one, const KeyList& another, KeyRun& earlier, KeyRun& later) {
  const auto hull = [](KeyRun a, KeyRun b) {
    return a.first == a.end ? b : (b.first == b.end ? a : KeyRun{min(a.first, b.first), max(a.end, b.end)});
  };
  earlier = hull(one.others[0], another.others[0]);
  later = hull(one.others[1], another.others[1]);
  if (later.first >= earlier.end) return;
  earlier = hull(earlier, later);
  later = {};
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

/// A block for each slot of the groups, whose queries lie in at most two rows of the remainder's plan.
template <class Config, class Lists, class Score>
MASKL_INLINE void remainders_kernel(const KeyMajorArguments& args, const typename Lists::Data& mask,
                                    const typename Score::Data& score) {
  static_assert(Config::tile_rows <= list_tile_keys);
  auto& shared = dynamic_shared<GatherStorage<Config>, Config::shared_bytes>();
  const ListPlan& plan = args.plan;
  let_next_kernel_start();
  const KeyList group = open_list(args.groups, static_cast<i32>(blockIdx.x));
  if (is_foreign(args.stamp) | (group.queries == 0)) return;
  const i32 first_list = group.first_head / plan.heads * plan.queries.slots + first_slot(plan, group.b);
  const KeyList* lists = plan.lists + first_list;
  KeyRun earlier, later;
  join_others(lists[group.first_query], lists[group.first_query + group.queries - 1], earlier, later);

  const i32 warp = warp_index();
  const i32 all_rows = group.queries * plan.heads;
  ScatteredRows<Lists, false> where{mask, plan.batch, group, all_rows - warp * warp_rows};
#pragma unroll
  for (i32 which = 0; which < 2; ++which) {
    where.rows[which] = ListRow::at(plan, group, min(warp * warp_rows + row_in_warp(which), all_rows - 1));
  }
  const GatheredRows<Config, Score, decltype(where)> rows(args, score, where);
  GatheredSums<Config> sums;
  if constexpr (Lists::has_others) {
    RunFinder<Config> finder(args, group, earlier, later, warp);
    sums.attend(args, shared, finder, rows, finder.steps(), Eviction::normal);
  }
  RowWeights weights = rows.weights_of(sums.softmax);
#pragma unroll
  for (i32 which = 0; which < 2; ++which) {
    const ListRow row = where.rows[which];
    const i64 first = (i64{first_list} + row.query) * plan.room * plan.heads + (row.head - group.first_head);
    add_runs<Config>(args, first, lists[row.query].runs, which, weights.of[which], sums.out[0]);
  }
  rows.template store<false, true>(weights, sums.out[0], 0, Config::value_dim);
}

}  // namespace maskl::device
