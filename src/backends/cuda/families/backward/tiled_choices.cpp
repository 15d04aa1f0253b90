// What a tiled backward kernel proposes for a call, and how it deals out its items.
#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cuda/families/backward/tiled.hpp"
#include "backends/cuda/families/forward/table_tile.hpp"
#include "backends/cuda/families/work.hpp"
#include "compiler/schedule/override.hpp"

namespace maskl::cuda {

using schedule::Turns;

double step_product_microseconds(const Formats& formats, const Tiles& tiles) {
  constexpr int least_dims = 5 * 52;
  const int dims = std::max(3 * formats.head_dim + 2 * formats.value_dim, least_dims);
  return schedule::product_microseconds(2.0 * tiles.rows * tiles.columns * dims);
}

/// Where a mask's rows are cut short at places that only its parameters tell.
bool TiledBackward::plan_may_pick_turns() const {
  const schedule::MaskForm& form = program_.form;
  return form.has_short_rows && form.window_keys == 0 && !form.has_global_keys && !program_.formats.ordered;
}

/// Turns spare a block of queries the passes if few key tiles keep it, and slow every step by about 3%.
Turns TiledBackward::turns_for(const runtime::Problem& problem, const schedule::Extents& extents,
                               schedule::RowLengths steps) const {
  const auto taken_if = [](bool has_few_keepers) { return has_few_keepers ? Turns::taken : Turns::omitted; };
  // Reordered tokens give the loader more to do, and it also takes the turns.
  if (program_.formats.ordered) return taken_if(problem.keys_of_a_row > 0 && problem.keys_of_a_row <= 2 * tiles_.rows);
  const double most = most_keepers_by_turns(false), key_tiles = std::ceil(extents.keys / tiles_.rows);
  const schedule::MaskForm& form = program_.form;
  // In a shorter sequence, the first queries have few keepers under any window.
  if (key_tiles > 3 * most) {
    const auto window = static_cast<double>(program_.window_keys(problem.arguments));
    if (window > 0) return taken_if(std::ceil(window / tiles_.rows) + (form.has_global_keys ? 2 : 1) <= most);
    if (form.has_global_keys) return Turns::omitted;
    // A launch that does nothing must cost less than a wrong guess would.
    constexpr double least_microseconds = 200;
    const double all_steps = extents.sequences * problem.batch.heads * key_tiles * steps.average;
    const double microseconds = all_steps * description_.speed.step_microseconds / program_.target.multiprocessors;
    if (plan_may_pick_turns() && (microseconds > least_microseconds || schedule::is_forced("turns")))
      return Turns::by_plan;
  }
  // A guess gets the benefit of the doubt.
  return taken_if(steps.average * key_tiles / std::max(std::ceil(extents.queries / tiles_.columns), 1.0) <= 2 * most);
}

std::optional<schedule::Part> TiledBackward::propose(const runtime::Problem& problem,
                                                     schedule::QueryCounts queries) const {
  const abi::Batch& batch = problem.batch;
  const Formats& formats = program_.formats;
  const schedule::Extents extents = schedule::extents_of(batch, queries);
  if (problem.batch_invariant && description_.is_alternative) return std::nullopt;
  const int group = std::max(batch.heads / std::max(batch.kv_heads, 1), 1);
  const int multiprocessors = program_.target.multiprocessors;
  const double key_tiles = extents.sequences * std::ceil(extents.keys / tiles_.rows) * batch.kv_heads;
  const schedule::RowLengths steps = schedule::column_lengths(program_.form, extents, {tiles_.columns, tiles_.rows});
  const double key_bytes = extents.sequences * extents.keys * batch.kv_heads * (formats.head_dim + formats.value_dim) *
                           static_cast<double>(size_of(formats.dtype));
  const double sum_bytes = extents.sequences * extents.queries * batch.heads * formats.head_dim * sizeof(float);
  const bool passes_over_sums = ceil_div(batch.kv.max_len, tiles_.rows) > most_keepers_by_turns(false);
  const Turns turns =
      description_.can_omit_turns && passes_over_sums ? turns_for(problem, extents, steps) : Turns::taken;
  const bool loads_table = description_.table_queries > 0 &&
                           can_load_table_tile(program_.table_tile.value(), program_.score.graph(), problem);

  const auto with_query_items = [&](schedule::Estimate of_keys) {
    if (description_.key_sweeps == 0) return of_keys;
    const schedule::Estimate of_queries =
        schedule::estimate({.items = extents.sequences * std::ceil(extents.queries / tiles_.columns) * batch.heads,
                            .steps = schedule::row_lengths(program_.form, extents, {tiles_.columns, tiles_.rows}),
                            .step_microseconds = description_.speed.query_step_microseconds,
                            .item_microseconds = description_.speed.item_microseconds,
                            .resident_blocks = items_at_once(),
                            .bytes = forward_bytes(formats, batch, extents)},
                           multiprocessors);
    // Either kind runs on the SMs that the other leaves idle.
    of_keys.microseconds = std::max(of_keys.microseconds + of_queries.microseconds * of_queries.fullness,
                                    of_queries.microseconds + of_keys.microseconds * of_keys.fullness);
    return of_keys;
  };
  const auto part_with = [&](int heads, int query_parts) {
    constexpr double launch_microseconds = 3;
    const int parts = group / heads * query_parts;
    const auto share_of = [&](double all) { return std::max(all / query_parts, 1.0) * heads; };
    const double part_bytes = parts > 1 ? parts * key_bytes : 0;
    const double pass_bytes = part_bytes + (passes_over_sums ? 2.5 * sum_bytes : 0);
    const schedule::Work work{.items = key_tiles * parts * std::max(description_.key_sweeps, 1),
                              .steps = {share_of(steps.average), std::ceil(steps.longest / query_parts) * heads},
                              .step_microseconds = description_.speed.step_microseconds,
                              .item_microseconds = description_.speed.item_microseconds,
                              .resident_blocks = items_at_once(),
                              .bytes = 2 * forward_bytes(formats, batch, extents) + part_bytes,
                              .fixed_microseconds = launch_microseconds * (2 + int{parts > 1} + int{passes_over_sums}) +
                                                    schedule::moving_microseconds(pass_bytes)};
    return schedule::Part{.queries = queries,
                          .packed_heads = heads,
                          .split = parts,
                          .tile = {tiles_.columns, tiles_.rows},
                          .estimate = with_query_items(schedule::estimate(work, multiprocessors)),
                          .loads_table_tile = loads_table,
                          .turns = turns};
  };

  schedule::Part best = part_with(group, 1);
  const std::int64_t chunks = key_chunks_of(batch);
  if (problem.batch_invariant || chunks == 0 || chunks > std::numeric_limits<std::int32_t>::max()) return best;
  if (schedule::forces_split()) return part_with(group % 2 == 0 ? group / 2 : 1, 3);
  if (schedule::is_forced("halves")) return best;
  // Beyond a few items for each block they end together anyway, unless the longest is many of the others. Then the
  // workspace is the limit, since each part has its own dK and dV.
  const double parts_per_wave = multiprocessors * items_at_once() / std::max(key_tiles, 1.0);
  const double evening_parts = 2 * parts_per_wave * steps.longest / std::max(steps.average, 1.0);
  const double most_parts = std::max(8 * parts_per_wave, std::min(evening_parts, 4.0 * group));
  const auto consider = [&](int heads, int query_parts) {
    const schedule::Part part = part_with(heads, query_parts);
    if (part.estimate.microseconds < 0.97 * best.estimate.microseconds) best = part;
  };
  for (int head_parts = 2; head_parts <= std::min<double>(group, most_parts); ++head_parts) {
    if (group % head_parts == 0) consider(group / head_parts, 1);
  }
  for (int parts = 2; parts <= std::min({steps.longest, most_parts / group}); parts += 1 + parts / 4)
    consider(1, parts);
  return best;
}

/// Long items of one length leave many SMs idle in the last wave.
int TiledBackward::halved_items_for(const Assignment& work, const abi::Work& dealt) const {
  constexpr double least_item_microseconds = 30;
  const schedule::Part& part = work.part;
  if (!description_.halves_items || part.split > 1 || dealt.keeps_order || work.problem.batch_invariant) return 0;
  const auto blocks = static_cast<abi::u32>(program_.target.multiprocessors);
  const schedule::RowLengths steps =
      schedule::column_lengths(program_.form, schedule::extents_of(work.problem.batch, part.queries), part.tile);
  const bool pays = dealt.items > blocks && steps.longest <= 1.25 * steps.average &&
                    steps.average * part.packed_heads * description_.speed.step_microseconds >= least_item_microseconds;
  return pays || schedule::is_forced("halves") ? static_cast<int>(std::min(blocks, dealt.items)) : 0;
}

/// Several only where they are so many that blocks still end together.
int TiledBackward::block_items_for(const abi::BackwardArguments& arguments) const {
  // An item that waits for an earlier one must not hold that up.
  if (arguments.work.keeps_order) return 1;
  if (schedule::forces_split()) return description_.block_items;
  constexpr int least_waves = 5;
  const std::int64_t waves = std::int64_t{arguments.work.items} * arguments.query_parts /
                             (std::int64_t{program_.target.multiprocessors} * items_at_once());
  return abi::clamped(waves / least_waves, 1, description_.block_items);
}

}  // namespace maskl::cuda
