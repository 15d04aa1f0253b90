// Backward for lists of single keys or short runs. A block keeps 16 rows of a list, and scatters dK and dV.
#pragma once

#include "gather/backward/pairs.cuh"

namespace maskl::device {

template <class Config, i32 dim, class Tile>
MASKL_INLINE void scatter_product(const RowSums& sums, const ThreadKeys& keys, const float (&pairs)[1][chunk_keys / 2],
                                  const Tile& of_rows) {
  using Element = typename Config::Element;
#pragma unroll 2
  for (i32 first = 0; first < dim; first += list_tile_keys) {
    float product[1][list_tile_keys / 2] = {};
    add_product<Element, warp_rows>(product, as_factor<Element>(pairs), columns_of(of_rows, first));
    add_to_rows<Config, dim>(sums, keys.indices, first, product[0]);
  }
}

/// Cuts a segment down to this pass's steps, and returns whether there are any. Neighbouring lists tend to span the
/// same keys, so their shares do too.
MASKL_INLINE bool take_pass(const ListBackwardArguments& args, Segment& segment) {
  if (args.passes == 1) return true;
  const i32* runs = args.plan.runs + i64{segment.id} * args.plan.room;
  const i32 span = segment.list.runs > 0 ? runs[segment.list.runs - 1] - runs[0] : 0;
  const i32 passes = min(span / args.pass_keys + 1, args.passes);
  const i32 each = ceil_div(segment.steps, passes);
  segment.first_step = args.pass * each;
  segment.steps = min(each, segment.steps - segment.first_step);
  return segment.steps > 0;
}

/// A block for each row tile of each list. Several share an SM, and hide each other's copies.
template <class Config, class Lists, class Score>
MASKL_INLINE void scatter_keys_kernel(const ListBackwardArguments& args, const typename Lists::Data& mask,
                                      const typename Score::Data& score) {
  using Step = PairStep<Config, Lists, Score>;
  static_assert(Config::stages == 1);
  auto& shared = pinned_shared<PairStorage<Config>, Config::shared_bytes>();
  Segment segment;
  if (!Segments<Config>(args).next(segment) || !take_pass(args, segment)) return;
  const Step step(args, mask, score, shared, segment.list);
  const i32 row = segment.first_row + step.my_row();
  step.copy_row(0, ListRow::at(args.plan, segment.list, row), row < segment.end_row);
  KeyFinder<Config, Lists> finder(args, mask, segment, warp_index());
  typename Step::QuerySums dq = {};
#pragma unroll 1
  for (i32 i = 0; i < segment.steps; ++i) {
    const bool is_listed = finder.is_listed();
    const auto found = finder.next();
    const ThreadKeys keys = step.copy_keys(found.mine, found.position - segment.list.sequence.kv.offset, is_listed);
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();  // The rows have landed.
    typename Step::Pairs weights, d_scores;
    step.differentiate(0, keys, weights, d_scores);
    __syncthreads();  // All the pairs are there.
    step.add_dq(0, dq);
    __syncthreads();  // Everyone has left the keys.
    if (found.kept == 0) continue;
    scatter_product<Config, Config::value_dim>(args.dv, keys, weights, shared.rows[0].narrow);
    scatter_product<Config, Config::head_dim>(args.dk, keys, d_scores, shared.rows[0].wide);
  }
  step.flush_dq(0, dq);
}

}  // namespace maskl::device
