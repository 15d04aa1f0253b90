#include "backends/cuda/families/forward/tiled.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "backends/cuda/families/attention_module.hpp"
#include "backends/cuda/families/forward/table_tile.hpp"
#include "backends/cuda/families/operands.hpp"
#include "backends/cuda/families/work.hpp"

namespace maskl::cuda {

TiledForward::TiledForward(const DeviceProgram& program, const Tiles& tiles, Design design)
    : ForwardKernel(describe(design.title, tiles)), program_(program), tiles_(tiles), design_(std::move(design)) {}

Deferred<Kernel> TiledForward::module_of(bool loads_table_tile) const {
  const auto tiles = [=, this] { return loads_table_tile ? design_.with_table_tile.value().tiles : tiles_; };
  const auto source = [=, this] {
    return attention_source(program_, program_.score,
                            {.title = name(),
                             .tiles = tiles(),
                             .includes = {design_.include},
                             .config = loads_table_tile ? design_.with_table_tile.value().config : design_.config,
                             .entries = attention_entry("forward", "ForwardArguments", tiles_),
                             .loads_table_tile = loads_table_tile});
  };
  return {source,
          [=](const Module& module, const Gpu&) { return module.kernel("maskl_forward", tiles().shared_bytes); }};
}

std::int64_t TiledForward::cached_keys() const {
  const Formats& formats = program_.formats;
  return cached_columns(program_.target, (formats.head_dim + formats.value_dim) * size_of(formats.dtype));
}

int TiledForward::queries_per_head(int packed_heads) const {
  return tiles_.warps / packed_heads * (tiles_.rows / tiles_.warps);
}

/// Heads that share a tile give it fewer queries, so it follows a mask's edges more closely, but the plan's rows
/// multiply. Four are best, unless others fill their tiles better.
int TiledForward::packed_heads(const abi::Batch& batch, double queries) const {
  constexpr int usual_heads = 4;
  constexpr std::int64_t most_words = 1 << 19;
  const ir::Uses uses = program_.traits.uses;
  const int group = batch.heads / batch.kv_heads;
  if ((uses & ir::uses_h) != 0 || group == 1) return 1;
  const std::int64_t planned_queries = batch.q.starts != nullptr
                                           ? batch.q.packed_tokens
                                           : std::int64_t{batch.q.max_len} * Planes::of(batch, uses).sequences;
  const std::int64_t words =
      ceil_div(planned_queries, tiles_.rows) * ceil_div(batch.kv.max_len, design_.plan_keys * abi::span_tiles);
  int best = 1;
  double fewest_tiles = std::numeric_limits<double>::infinity();
  for (int rank = 0; rank < std::max(tiles_.warps, usual_heads); ++rank) {
    const int heads = rank < usual_heads ? usual_heads - rank : rank + 1;
    if (heads > tiles_.warps || group % heads != 0 || (heads > 1 && words * heads > most_words)) continue;
    if (!design_.spares_warps && tiles_.warps % heads != 0) continue;
    const double tiles = std::ceil(queries / queries_per_head(heads)) / heads;
    if (tiles > 0.95 * fewest_tiles) continue;
    best = heads;
    fewest_tiles = tiles;
  }
  return best;
}

/// The plan has rows for the queries of longer sequences too, and a block must draw each to find that it is not its
/// own.
double TiledForward::idle_microseconds(const abi::Batch& batch, schedule::QueryCounts queries, schedule::TileShape tile,
                                       int packed_heads) const {
  constexpr double ticket_microseconds = 1;
  if (batch.q.max_len <= queries.most) return 0;
  const double rows = tiling_of(batch.q, {batch.sequences, batch.heads}, tile.queries).slots;
  const int blocks = program_.target.multiprocessors * tiles_.resident_blocks;
  return rows * batch.heads / packed_heads * ticket_microseconds / blocks;
}

std::optional<schedule::Part> TiledForward::propose(const runtime::Problem& problem,
                                                    schedule::QueryCounts queries) const {
  if (problem.batch_invariant && !design_.serves_invariance) return std::nullopt;
  const abi::Batch& batch = problem.batch;
  const schedule::Extents extents = schedule::within_window(program_.form, schedule::extents_of(batch, queries));
  const int heads = packed_heads(batch, extents.queries);
  const schedule::TileShape tile{queries_per_head(heads), design_.plan_keys};
  const schedule::Work work{
      .items = extents.sequences * std::ceil(extents.queries / tile.queries) * batch.heads / heads * tiles_.value_parts,
      .steps = schedule::row_lengths(program_.form, extents, tile),
      .step_microseconds = design_.step_microseconds,
      .item_microseconds = design_.item_microseconds,
      .resident_blocks = tiles_.resident_blocks,
      .bytes = forward_bytes(program_.formats, batch, extents),
      .fixed_microseconds = 4 + idle_microseconds(batch, queries, tile, heads)};
  schedule::Part part{.queries = queries,
                      .rows = heads > 1 ? schedule::RowOrder::packed_heads : schedule::RowOrder::in_order,
                      .keys = program_.formats.paged ? schedule::KeyOrder::pages : schedule::KeyOrder::in_order,
                      .packed_heads = heads,
                      .tile = tile,
                      .estimate = schedule::estimate(work, program_.target.multiprocessors)};
  part.loads_table_tile =
      design_.with_table_tile && can_load_table_tile(*program_.table_tile, program_.score.graph(), problem);
  split_.consider(problem, work, part);
  // The decoding kernel skips single keys, and keeps more of small pages in flight. The host can see neither.
  if (queries.most <= abi::max_decode_queries) part.estimate.microseconds *= 1.08;
  return part;
}

void TiledForward::add_plan_modules(const schedule::Part* part, ModuleList& modules) const {
  modules.push_back(&program_.planner);
  if (part == nullptr || part->split > 1) modules.push_back(&split_.module());
}

void TiledForward::add_launch_modules(const Assignment* work, ModuleList& modules) const {
  if (work == nullptr || !work->part.loads_table_tile) modules.push_back(&kernel_);
  if (work == nullptr ? design_.with_table_tile.has_value() : work->part.loads_table_tile)
    modules.push_back(&with_table_tile_);
  if (work == nullptr || work->part.split > 1) modules.push_back(&split_.module());
}

abi::Plan TiledForward::lay_out(const Assignment& work, Carver& memory) const {
  const schedule::Part& part = work.part;
  abi::Plan plan = lay_out_plan(work.problem.batch, program_.traits, {part.tile.queries, part.tile.keys}, true, memory);
  plan.section_rows = section_rows_for(plan.grid, cached_keys());
  plan.min_queries = part.queries.fewest;
  plan.max_queries = part.queries.most;
  plan.splits = SplitKv::lay_out(plan.grid, part, memory);
  return plan;
}

void TiledForward::plan(const Assignment& work, Carver& plan, const Bindings& bindings) const {
  const abi::Plan tiles = lay_out(work, plan);
  program_.planner->launch(tiles, bindings.mask, bindings.stream);
  if (work.part.split > 1) split_.cut_rows(work, tiles, design_.step_microseconds, bindings.stream);
}

void TiledForward::reserve_workspace(const Assignment& work, Carver& workspace) const {
  split_.lay_out_partials(work, workspace);
}

void TiledForward::launch(const Assignment& work, Carver& plan, Carver& workspace, const runtime::Operands& operands,
                          const Bindings& bindings) const {
  const int resident_blocks = program_.target.multiprocessors * tiles_.resident_blocks;
  abi::ForwardArguments arguments{};
  set_operands(arguments, operands);
  arguments.partials = split_.lay_out_partials(work, workspace);
  arguments.plan = lay_out(work, plan);
  arguments.work = work_for(arguments.plan, work.part.packed_heads, cached_keys(), resident_blocks, bindings.counter);
  arguments.work.stamp = operands.stamp;
  arguments.batch_invariant = work.problem.batch_invariant;
  complete(work, arguments, operands);

  // Blocks that draw tickets stay on their SMs. Otherwise there is one for each ticket that the plan could give out.
  std::int64_t blocks = arguments.work.items + std::int64_t{arguments.plan.splits.capacity} * arguments.work.copies;
  if (draws_tickets()) {
    blocks = std::min<std::int64_t>(
        blocks, multiprocessors_for(gpu_of(program_.device), bindings.stream) * tiles_.resident_blocks);
    bindings.counter.prepare(bindings.stream);
  }
  const Kernel& kernel = work.part.loads_table_tile ? *with_table_tile_ : *kernel_;
  kernel.launch({blocks, tiles_.threads(), tiles_.value_parts}, bindings.stream,
                {&arguments, bindings.mask, bindings.score});
  if (work.part.split > 1) split_.combine(arguments, bindings.stream);
}

}  // namespace maskl::cuda
