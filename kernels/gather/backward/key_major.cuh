// Backward for lists of long runs. A block keeps 64 keys, gathers the rows that visit them, and scatters dQ.
#pragma once

#include "gather/backward/pairs.cuh"

namespace maskl::device {

template <class Config, class Lists, class Score>
MASKL_INLINE void differentiate_item(const ListBackwardArguments& args, const typename Lists::Data& mask,
                                     const typename Score::Data& score, PairStorage<Config>& shared,
                                     const KeyItem& item) {
  using Element = typename Config::Element;
  using Step = PairStep<Config, Lists, Score>;
  constexpr i32 stages = Config::stages;
  static_assert(stages > 1);
  const ListPlan& plan = args.plan;
  const KeyList list = plan.lists[max(item.first_list, 0)];
  const Step step(args, mask, score, shared, list);
  const i32 all_rows = item.count * plan.heads;
  const i32 steps = ceil_div(all_rows, warp_rows);
  const auto pair_for = [&](i32 number) {
    const i32 row = number * warp_rows + step.my_row();
    const i32 index = item.first + static_cast<i32>(static_cast<u32>(row) / plan.heads);
    return item.is_listed && row < all_rows ? __ldg(args.inversion.pairs + index) : index;
  };
  i32 pair = pair_for(0);

  const i32 key = item.keys.first + warp_index() * chunk_keys + lane_index() % chunk_keys;
  const bool exists = key < item.keys.end && static_cast<u32>(key) < list.sequence.kv.len;
  const Corner at = corner_of(plan.batch.kv, list.sequence.kv, list.b, kv_head_of(plan.batch, list), key);
  const Element* mine = row_of<Element>(lane_index() < chunk_keys ? args.k : args.v, at, 0);
  const ThreadKeys keys = step.copy_keys(exists ? mine : nullptr, exists ? key : 0, item.is_listed);
  float dk[1][round_up(Config::head_dim, product_depth) / 2] = {};
  float dv[1][round_up(Config::value_dim, product_depth) / 2] = {};

#pragma unroll 1
  for (i32 number = 1 - stages; number <= steps; ++number) {
    wait_for_copies<stages - 2>();
    // This step's rows have landed, and everyone has differentiated the last step and left its rows.
    __syncthreads();
    if (const i32 ahead = number + stages - 1; ahead < steps) {
      const u32 row = ahead * warp_rows + step.my_row();
      const i32 query = item.is_listed ? static_cast<i32>(static_cast<u32>(pair) / plan.room) : pair;
      step.copy_row(ahead, {list.first_head + static_cast<i32>(row % plan.heads), query},
                    row < all_rows && query < list.sequence.q.len);
      pair = pair_for(ahead + 1);
    }
    commit_copies();
    if (number > 0) {
      typename Step::QuerySums dq = {};
      step.add_dq(number - 1, dq);
      step.flush_dq(number - 1, dq);
    }
    if (number < 0 || number == steps) continue;
    typename Step::Pairs weights, d_scores;
    step.differentiate(number, keys, weights, d_scores);
    const auto& rows = shared.rows[static_cast<u32>(number) % stages];
    add_product<Element, warp_rows>(dv, as_factor<Element>(weights), columns_of(rows.narrow, 0));
    add_product<Element, warp_rows>(dk, as_factor<Element>(d_scores), columns_of(rows.wide, 0));
  }
  add_to_rows<Config, Config::head_dim>(args.dk, keys.indices, 0, dk[0]);
  add_to_rows<Config, Config::value_dim>(args.dv, keys.indices, 0, dv[0]);
}

/// Blocks take the items in order, so that the rows which they share stay in L2.
template <class Config, class Lists, class Score>
MASKL_INLINE void scatter_rows_kernel(const ListBackwardArguments& args, const typename Lists::Data& mask,
                                      const typename Score::Data& score) {
  auto& shared = pinned_shared<PairStorage<Config>, Config::shared_bytes>();
  __shared__ u32 ticket;
  const u32 items = *args.inversion.item_count;
  while (true) {
    if (threadIdx.x == 0) ticket = atomicAdd(args.tickets, 1U);
    __syncthreads();  // Everyone has also left the last item's keys.
    const u32 index = uniform(ticket);
    if (index >= items) return;
    const KeyItem item = args.inversion.items[index];
    if (item.count > 0) differentiate_item<Config, Lists, Score>(args, mask, score, shared, item);
    __syncthreads();
  }
}

}  // namespace maskl::device
