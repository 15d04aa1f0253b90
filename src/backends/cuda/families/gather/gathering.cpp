#include "backends/cuda/families/gather/gathering.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "abi/scaled_rows.h"
#include "backends/cuda/families/attention_module.hpp"
#include "backends/cuda/families/gather/lists_code.hpp"
#include "backends/cuda/families/operands.hpp"
#include "compiler/schedule/override.hpp"

namespace maskl::cuda {
namespace {

/// With more items than this for each block, whole lists even out by themselves.
constexpr double most_dealt_waves = 8;
/// So many blocks that read the same keys at the same time are not bound by device memory.
constexpr int sharing_blocks = 4;

bool is_front_of(const runtime::Rows& v, const runtime::Rows& k) {
  const auto agree = [](std::int64_t count, std::int64_t first, std::int64_t second) {
    return count <= 1 || first == second;
  };
  return v.data == k.data && v.head_stride == k.head_stride && agree(k.outer_count, v.outer_stride, k.outer_stride) &&
         agree(k.row_count, v.row_stride, k.row_stride);
}

}  // namespace

Gathering::Gathering(const DeviceProgram& program, std::shared_ptr<const ListPlanner> planner, const Tiles& tiles,
                     const Design& design)
    : ForwardKernel(describe(design.title, tiles)),
      program_(program),
      planner_(std::move(planner)),
      tiles_(tiles),
      design_(design),
      kernels_([this] { return source(); },
               [this](const Module& module, const Gpu&) {
                 return Kernels{module.kernel(fmt::format("maskl_{}", design_.entry).c_str(), tiles_.shared_bytes),
                                module.kernel("maskl_combine_lists")};
               }) {}

std::string Gathering::source() const {
  const std::string entries = planner_->declaration() + list_entry(design_.entry, "GatherArguments", tiles_) +
                              plain_entry("combine_lists", "GatherArguments", abi::list_combining_threads);
  return attention_source(
      program_, program_.score,
      {.title = name(), .tiles = tiles_, .includes = {"gather/combine.cuh", design_.include}, .entries = entries});
}

int Gathering::resident_blocks() const {
  return std::max(program_.target.multiprocessors * tiles_.resident_blocks / tiles_.value_parts, 1);
}

int Gathering::row_tiles(const schedule::Part& part) const {
  return static_cast<int>(ceil_div(std::int64_t{part.packed_heads} * part.tile.queries, tiles_.rows));
}

double Gathering::key_bytes() const {
  const Formats& formats = program_.formats;
  const int columns = formats.head_dim + (design_.is_persistent ? 0 : formats.value_dim);
  if (formats.has_scaled_rows) return abi::scaled_row::bytes;
  return columns * static_cast<double>(size_of(formats.kv_dtype));
}

schedule::RowLengths Gathering::steps_per_list(const runtime::Problem& problem,
                                               const schedule::Extents& extents) const {
  if (!planner_->selection()) return schedule::row_lengths(program_.form, extents, {1, tiles_.columns});
  const double keys = planner_->listed_keys(problem, extents) + planner_->other_keys();
  const double steps = std::max(std::ceil(std::min(keys, extents.keys) / tiles_.columns), 1.0);
  return {steps, steps};
}

schedule::Estimate Gathering::estimate(const runtime::Problem& problem, const schedule::Part& part) const {
  const abi::Batch& batch = problem.batch;
  const schedule::Extents extents = schedule::extents_of(batch, part.queries);
  const double lists =
      extents.sequences * std::ceil(extents.queries / part.tile.queries) * batch.heads / part.packed_heads;
  schedule::RowLengths steps = steps_per_list(problem, extents);
  const double keys =
      std::min(lists * steps.average * tiles_.columns, extents.sequences * batch.kv_heads * extents.keys);
  const Formats& formats = program_.formats;
  const double row_bytes = (formats.head_dim + formats.value_dim) * static_cast<double>(size_of(formats.dtype));
  double items = lists;
  if (design_.is_team) steps.average = steps.longest = std::ceil(steps.longest / tiles_.warps);
  if (part.split > 1) {
    items = part.split;
    steps.average = steps.longest = lists * (steps.average + design_.opening_steps) / part.split;
  }
  return schedule::estimate(
      {.items = items * row_tiles(part) * tiles_.value_parts,
       .steps = steps,
       .step_microseconds = design_.step_microseconds,
       .item_microseconds = design_.opening_steps * design_.step_microseconds,
       .resident_blocks = tiles_.resident_blocks,
       .bytes = keys * key_bytes() + extents.sequences * extents.queries * batch.heads * row_bytes},
      program_.target.multiprocessors);
}

std::optional<schedule::Part> Gathering::propose(const runtime::Problem& problem, schedule::QueryCounts queries) const {
  const abi::Batch& batch = problem.batch;
  const std::optional<schedule::Selection>& selection = planner_->selection();
  const std::int64_t runs = planner_->runs_per_list(problem);
  // Where all queries share a table's row, tiles serve many of them well, however much it chooses.
  const bool is_optional = !design_.is_persistent && !program_.formats.has_scaled_rows;
  const bool is_for_decoding = is_optional && selection && selection->is_table && !selection->differs_by_query();
  if ((is_for_decoding || design_.is_team) && queries.most > abi::max_decode_queries) return std::nullopt;
  if (problem.batch_invariant) {
    const std::optional<int> run_keys = selection ? run_keys_of(*selection) : abi::list_tile_keys;
    if (!design_.is_invariant_choice || !run_keys || runs * *run_keys >= most_counted) return std::nullopt;
  }

  const schedule::Extents extents = schedule::extents_of(batch, queries);
  const int heads = planner_->heads_per_list(batch);
  const auto queries_for = [&](int most) {
    const int filling = std::max(tiles_.rows / heads, 1);
    const int wanted = std::max(std::min(static_cast<int>(std::ceil(extents.queries)), most), filling);
    return planner_->queries_per_list(std::clamp(queries.most, 1, wanted));
  };
  schedule::Part part{.queries = queries,
                      .rows = heads > 1 ? schedule::RowOrder::packed_heads : schedule::RowOrder::in_order,
                      .keys = schedule::KeyOrder::list,
                      .packed_heads = heads,
                      .tile = {queries_for(sharing_blocks * tiles_.rows / heads), tiles_.columns},
                      .reads_token_tables = !selection};
  const double items =
      extents.sequences * std::ceil(extents.queries / part.tile.queries) * batch.heads / heads * row_tiles(part);
  // A batch that is being decoded has sequences of any length, unless lists bound them.
  const bool is_uneven = !selection && queries.most <= abi::max_decode_queries;
  // Evening out the last wave gains at most one list's time, and dealing and combining take some too.
  constexpr double least_dealt_microseconds = 20;
  const bool are_brief =
      items >= resident_blocks() &&
      steps_per_list(problem, extents).longest * design_.step_microseconds < least_dealt_microseconds;
  const std::int64_t most_steps = 3 * ceil_div(std::int64_t{batch.kv.max_len} + (1 << 16), tiles_.columns);
  if (!problem.batch_invariant && !design_.is_team &&
      planner_->slots_of({problem, part}).count < most_counted / most_steps * 4 &&
      (is_uneven || (items < most_dealt_waves * resident_blocks() && !are_brief) || schedule::forces_split())) {
    part.split = std::max(resident_blocks() / row_tiles(part), 1);
  }
  if (part.split == 1) part.tile.queries = queries_for(abi::list_tile_keys);
  if (!planner_->fits({problem, part}) || (is_optional && planner_->may_dwarf_table({problem, part})))
    return std::nullopt;
  if (problem.batch_invariant) return part;
  part.estimate = estimate(problem, part);
  part.estimate.spared_microseconds = planner_->search_microseconds(problem, extents);
  return part;
}

void Gathering::add_plan_modules(const schedule::Part* /*part*/, ModuleList& modules) const {
  planner_->add_modules(modules);
}

void Gathering::add_launch_modules(const Assignment* /*work*/, ModuleList& modules) const {
  modules.push_back(&kernels_);
}

void Gathering::reserve_plan(const Assignment& work, Carver& plan) const { planner_->lay_out(work, plan); }

void Gathering::plan(const Assignment& work, Carver& plan, const Bindings& bindings) const {
  ListPlanner::Layout layout = planner_->lay_out(work, plan);
  layout.deal.opening_steps = schedule::forces_split() ? 0 : design_.opening_steps;
  layout.deal.least_steps = std::max(2 * layout.deal.opening_steps, 1);
  planner_->fill_counts(work.problem.batch, bindings);
  planner_->launch(layout, bindings);
}

/// Only a part's first and last segments can be partial, however many sequences there are.
abi::Partials Gathering::take_partials(const schedule::Part& part, Carver& workspace) const {
  if (part.split == 1) return {};
  return {workspace.take<abi::PartialWeight>({2, part.split, part.packed_heads, part.tile.queries}),
          workspace.take<float>({2, part.split, part.packed_heads, part.tile.queries, program_.formats.value_dim})};
}

void Gathering::reserve_workspace(const Assignment& work, Carver& workspace) const {
  take_partials(work.part, workspace);
}

void Gathering::launch(const Assignment& work, Carver& plan, Carver& workspace, const runtime::Operands& operands,
                       const Bindings& bindings) const {
  const schedule::Part& part = work.part;
  const ListPlanner::Layout layout = planner_->lay_out(work, plan);
  abi::GatherArguments arguments{};
  set_operands(arguments, operands);
  arguments.partials = take_partials(part, workspace);
  arguments.plan = layout.lists;
  arguments.deal = layout.deal;
  arguments.stamp = operands.stamp;
  arguments.row_tiles = row_tiles(part);
  arguments.values_apart = !is_front_of(operands.v, operands.k);
  arguments.is_streamed = arguments.row_tiles == 1 && part.queries.most <= part.tile.queries &&
                          tiles_.value_parts == 1 &&
                          part.packed_heads * work.problem.batch.kv_heads == work.problem.batch.heads;

  std::int64_t blocks = std::int64_t{part.split > 1 ? part.split : layout.lists.count} * arguments.row_tiles;
  if (part.split == 1 && design_.is_persistent && blocks > resident_blocks()) {
    blocks = resident_blocks();
    // Short sequences leave their later row tiles empty, which must not always fall to the same blocks.
    while (!abi::is_uniform(work.problem.batch.q) && std::gcd(blocks, arguments.row_tiles) > 1) --blocks;
  }
  kernels_->attend.launch({blocks, tiles_.threads(), tiles_.value_parts}, bindings.stream,
                          {&arguments, bindings.mask, bindings.score});
  if (part.split > 1) {
    kernels_->combine.launch({.blocks = 4 * std::int64_t{program_.target.multiprocessors},
                              .threads = abi::list_combining_threads,
                              .overlaps_previous = true},
                             bindings.stream, {&arguments});
  }
}

}  // namespace maskl::cuda
