#include "backends/cuda/families/forward/tiled.hpp"

#include <algorithm>
#include <cmath>

#include "backends/cuda/families/attention_module.hpp"
#include "backends/cuda/families/operands.hpp"
#include "backends/cuda/families/work.hpp"

namespace maskl::cuda {

TiledForward::TiledForward(const DeviceProgram& program, const Tiles& tiles, Design design)
    : ForwardKernel(describe(design.title, tiles)),
      program_(program),
      tiles_(tiles),
      design_(std::move(design)),
      kernel_(
          [this] { return source(); },
          [this](const Module& module, const Gpu&) { return module.kernel("maskl_forward", tiles_.shared_bytes); }) {}

std::string TiledForward::source() const {
  return attention_source(program_, program_.score,
                          {.title = name(),
                           .tiles = tiles_,
                           .includes = {design_.include},
                           .config = design_.config,
                           .entries = attention_entry("forward", "ForwardArguments", tiles_)});
}

std::int64_t TiledForward::cached_keys() const {
  const Formats& formats = program_.formats;
  return cached_columns(program_.target, (formats.head_dim + formats.value_dim) * size_of(formats.dtype));
}

/// Heads that share a tile give it fewer queries, so it follows a mask's edges more closely. The plan's rows multiply.
int TiledForward::packed_heads(const abi::Batch& batch) const {
  constexpr int most_heads = 4;
  constexpr std::int64_t most_words = 1 << 19;
  const ir::Uses uses = program_.traits.uses;
  if ((uses & ir::uses_h) != 0) return 1;
  const std::int64_t queries = batch.q.starts != nullptr
                                   ? batch.q.packed_tokens
                                   : std::int64_t{batch.q.max_len} * Planes::of(batch, uses).sequences;
  const std::int64_t words =
      ceil_div(queries, tiles_.rows) * ceil_div(batch.kv.max_len, design_.plan_keys * abi::span_tiles);
  int heads = std::min(most_heads, tiles_.warps);
  while (heads > 1 &&
         (tiles_.warps % heads != 0 || batch.heads / batch.kv_heads % heads != 0 || words * heads > most_words)) {
    --heads;
  }
  return heads;
}

std::optional<schedule::Part> TiledForward::propose(const runtime::Problem& problem,
                                                    schedule::QueryCounts queries) const {
  if (queries.most <= abi::max_decode_queries) return std::nullopt;
  const abi::Batch& batch = problem.batch;
  const int heads = packed_heads(batch);
  const schedule::TileShape tile{tiles_.rows / heads, design_.plan_keys};
  const schedule::Extents extents = schedule::extents_of(batch, queries);
  const schedule::Work work{
      .items = extents.sequences * std::ceil(extents.queries / tile.queries) * batch.heads / heads * tiles_.value_parts,
      .steps = schedule::row_lengths(program_.form, extents, tile),
      .step_microseconds = design_.step_microseconds,
      .item_microseconds = design_.item_microseconds,
      .resident_blocks = tiles_.resident_blocks,
      .bytes = forward_bytes(program_.formats, batch, extents)};
  return schedule::Part{.queries = queries,
                        .rows = heads > 1 ? schedule::RowOrder::packed_heads : schedule::RowOrder::in_order,
                        .keys = program_.formats.paged ? schedule::KeyOrder::pages : schedule::KeyOrder::in_order,
                        .packed_heads = heads,
                        .tile = tile,
                        .estimate = schedule::estimate(work, program_.target.multiprocessors)};
}

void TiledForward::add_plan_modules(const schedule::Part* /*part*/, ModuleList& modules) const {
  modules.push_back(&program_.planner);
}

void TiledForward::add_launch_modules(const schedule::Part* /*part*/, ModuleList& modules) const {
  modules.push_back(&kernel_);
}

abi::Plan TiledForward::lay_out(const Assignment& work, Carver& memory) const {
  const schedule::Part& part = work.part;
  abi::Plan plan = lay_out_plan(work.problem.batch, program_.traits, {part.tile.queries, part.tile.keys}, true, memory);
  plan.section_rows = section_rows_for(plan.grid, cached_keys());
  plan.min_queries = part.queries.fewest;
  plan.max_queries = part.queries.most;
  return plan;
}

void TiledForward::plan(const Assignment& work, Carver& plan, const Bindings& bindings) const {
  program_.planner->launch(lay_out(work, plan), bindings.mask, bindings.stream);
}

void TiledForward::reserve_workspace(const Assignment& /*work*/, Carver& /*workspace*/) const {}

void TiledForward::launch(const Assignment& work, Carver& plan, Carver& /*workspace*/,
                          const runtime::Operands& operands, const Bindings& bindings) const {
  abi::ForwardArguments arguments{};
  set_operands(arguments, operands);
  arguments.plan = lay_out(work, plan);
  arguments.work = work_for(arguments.plan, work.part.packed_heads, cached_keys(),
                            program_.target.multiprocessors * tiles_.resident_blocks, bindings.counter);
  const std::int64_t blocks = complete(arguments, operands);
  if (draws_tickets()) bindings.counter.prepare(bindings.stream);
  kernel_->launch({blocks, tiles_.threads(), tiles_.value_parts}, bindings.stream,
                  {&arguments, bindings.mask, bindings.score});
}

std::int64_t TiledForward::complete(abi::ForwardArguments& arguments, const runtime::Operands& /*operands*/) const {
  return arguments.work.items;
}

}  // namespace maskl::cuda
