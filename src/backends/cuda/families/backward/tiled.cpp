#include "backends/cuda/families/backward/tiled.hpp"

#include <algorithm>
#include <cmath>

#include "backends/cuda/families/attention_module.hpp"
#include "backends/cuda/families/operands.hpp"
#include "backends/cuda/families/work.hpp"

namespace maskl::cuda {
namespace {

constexpr int sink_threads = abi::warp_size * abi::warp_size;
constexpr int most_sorted_rows = 1024;

}  // namespace

TiledBackward::TiledBackward(const DeviceProgram& program, const Tiles& tiles, std::string_view title,
                             std::string_view include)
    : BackwardKernel(describe(title, tiles, true)),
      program_(program),
      tiles_(tiles),
      main_([this, include] { return source(include); },
            [this](const Module& module, const Gpu&) {
              return Main{module.kernel("maskl_backward", tiles_.shared_bytes),
                          has_score() ? module.kernel("maskl_residues") : Kernel(),
                          {module, program_.derived_score.value()}};
            }),
      passes_([this] { return passes_source(); },
              [](const Module& module, const Gpu&) {
                return Passes{module.kernel("maskl_statistics"), module.kernel("maskl_finish_dq"),
                              module.kernel("maskl_sink_gradients"), module.kernel("maskl_clear_unused")};
              }) {}

std::string TiledBackward::config() const {
  return fmt::format("static constexpr bool has_score = {};\n", has_score());
}

std::string TiledBackward::source(std::string_view include) const {
  std::vector includes{include};
  std::string entries = attention_entry("backward", "BackwardArguments", tiles_);
  if (has_score()) {
    Tiles of_pass{};
    of_pass.warps = abi::backward_pass_threads / abi::warp_size;
    includes.emplace_back("attention/backward/residues.cuh");
    entries += attention_entry("residues", "BackwardArguments", of_pass);
  }
  return attention_source(program_, program_.derived_score.value(),
                          {.title = name(),
                           .tiles = tiles_,
                           .includes = includes,
                           .config = config(),
                           .entries = entries,
                           .fills_score_tables = true});
}

std::string TiledBackward::passes_source() const {
  const auto entry = [](const char* pass, int threads = abi::backward_pass_threads) {
    return plain_entry(pass, "BackwardArguments", threads);
  };
  return plain_source(program_, {.title = name(),
                                 .tiles = tiles_,
                                 .includes = {"attention/backward/passes.cuh"},
                                 .config = config(),
                                 .entries = entry("statistics") + entry("finish_dq") +
                                            entry("sink_gradients", sink_threads) + entry("clear_unused")});
}

std::optional<schedule::Part> TiledBackward::propose(const runtime::Problem& problem,
                                                     schedule::QueryCounts queries) const {
  const abi::Batch& batch = problem.batch;
  const Formats& formats = program_.formats;
  const schedule::Extents extents = schedule::extents_of(batch, queries);
  const double group = 1.0 * batch.heads / std::max(batch.kv_heads, 1);
  const schedule::RowLengths steps = schedule::row_lengths(
      program_.form, {extents.sequences, extents.keys, extents.queries}, {tiles_.rows, tiles_.columns});
  const double operations = 2.0 * tiles_.rows * tiles_.columns * (3 * formats.head_dim + 2 * formats.value_dim);
  const schedule::Work work{.items = extents.sequences * std::ceil(extents.keys / tiles_.rows) * batch.kv_heads,
                            .steps = {steps.average * group, steps.longest * group},
                            .step_microseconds = 1.3 * schedule::product_microseconds(operations),
                            .item_microseconds = 2,
                            .bytes = 2 * forward_bytes(formats, batch, extents)};
  return schedule::Part{.queries = queries,
                        .tile = {tiles_.columns, tiles_.rows},
                        .estimate = schedule::estimate(work, program_.target.multiprocessors)};
}

void TiledBackward::add_plan_modules(const schedule::Part* /*part*/, ModuleList& modules) const {
  modules.push_back(&program_.transposed_planner);
}

void TiledBackward::add_launch_modules(const schedule::Part* /*part*/, ModuleList& modules) const {
  modules.insert(modules.end(), {&main_, &passes_});
}

/// Each query streams Q and dO, and its f32 sums, for every head of a group.
std::int64_t TiledBackward::cached_queries(const abi::Batch& batch) const {
  const Formats& formats = program_.formats;
  const std::size_t bytes =
      (formats.head_dim + formats.value_dim) * size_of(formats.dtype) + formats.head_dim * sizeof(float);
  return cached_columns(program_.target, bytes * (batch.heads / batch.kv_heads));
}

abi::Plan TiledBackward::lay_out(const abi::Batch& batch, Carver& memory) const {
  abi::Batch transposed = batch;
  std::swap(transposed.q, transposed.kv);
  MaskTraits traits = program_.traits;
  std::swap(traits.query_summaries, traits.key_summaries);
  abi::Plan plan = lay_out_plan(transposed, traits, {tiles_.rows, tiles_.columns}, true, memory);
  std::int64_t section_queries = cached_queries(batch);
  // Items are long, so a heavy one must not start late, and the fewer items a row has, the finer their order must be.
  // With more rows that matters less, and sorting costs more.
  if (plan.grid.rows.slots <= most_sorted_rows) {
    const std::int64_t items_per_row =
        std::int64_t{batch.sequences} / std::max(plan.grid.sequences, 1) * batch.kv_heads;
    section_queries = std::min(section_queries, std::max<std::int64_t>(2 * items_per_row, 8) * tiles_.rows);
  }
  plan.section_rows = section_rows_for(plan.grid, section_queries);
  plan.sorts_sections = plan.section_rows < plan.grid.rows.slots && plan.grid.rows.slots <= most_sorted_rows;
  return plan;
}

void TiledBackward::plan(const Assignment& work, Carver& plan, const Bindings& bindings) const {
  program_.transposed_planner->launch(lay_out(work.problem.batch, plan), bindings.mask, bindings.stream);
}

abi::BackwardArguments TiledBackward::lay_out_workspace(const abi::Batch& batch, bool deterministic,
                                                        Carver& workspace) const {
  abi::BackwardArguments arguments{};
  arguments.batch = batch;
  const abi::Tiling& blocks = arguments.query_blocks =
      tiling_of(batch.q, {batch.sequences, batch.heads}, tiles_.columns);
  arguments.statistics = workspace.take<float>({batch.heads, blocks.slots, abi::statistics_bytes(blocks.size) / 4});
  arguments.dq_sums = workspace.take<float>({batch.heads, blocks.slots, blocks.size, program_.formats.head_dim});
  if (deterministic) {
    const int key_tiles = tiling_of(batch.kv, {batch.sequences, batch.kv_heads}, tiles_.rows).slots;
    arguments.progress = workspace.take<abi::u32>({batch.kv_heads, key_tiles, abi::most_backward_warps});
  }
  return arguments;
}

void TiledBackward::reserve_workspace(const Assignment& work, bool deterministic, Carver& workspace) const {
  lay_out_workspace(work.problem.batch, deterministic, workspace);
}

void TiledBackward::launch(const Assignment& work, Carver* plan, Carver& workspace, const Tensors& tensors,
                           const Bindings& bindings) const {
  const abi::Batch& batch = work.problem.batch;
  const runtime::Operands& operands = tensors.operands;
  const runtime::GradientOperands& gradients = tensors.gradients;
  abi::BackwardArguments arguments = lay_out_workspace(batch, gradients.deterministic, workspace);
  arguments.parameter_sums = tensors.parameter_sums;
  arguments.results = results_of(operands);
  arguments.q = strided(operands.q);
  arguments.k = strided(operands.k);
  arguments.v = strided(operands.v);
  arguments.d_out = strided(gradients.d_out);
  arguments.d_lse = strided(gradients.d_lse);
  arguments.dq = strided(gradients.dq);
  arguments.dk = strided(gradients.dk);
  arguments.dv = strided(gradients.dv);
  arguments.query_rows = static_cast<abi::i32>(operands.q.row_count);
  arguments.key_rows = static_cast<abi::i32>(operands.k.row_count);
  arguments.d_sinks = gradients.d_sinks;
  arguments.dropout = operands.dropout;
  arguments.scale = operands.scale;

  if (plan != nullptr) {
    const LaunchShape query_blocks{std::int64_t{batch.heads} * arguments.query_blocks.slots,
                                   abi::backward_pass_threads};
    passes_->statistics.launch(query_blocks, bindings.stream, {&arguments});
    if (batch.kv.max_len > 0) launch_main(arguments, lay_out(batch, *plan), tensors, bindings);
    passes_->finish_dq.launch(query_blocks, bindings.stream, {&arguments});
  }
  if (gradients.d_sinks != nullptr && batch.heads > 0)
    passes_->sink_gradients.launch({batch.heads, sink_threads}, bindings.stream, {&arguments});
  clear_unused(arguments, operands, bindings.stream);
}

void TiledBackward::launch_main(abi::BackwardArguments& arguments, const abi::Plan& plan, const Tensors& tensors,
                                const Bindings& bindings) const {
  const abi::Batch& batch = arguments.batch;
  arguments.plan = plan;
  abi::Work& work = arguments.work =
      work_for(plan, batch.heads / batch.kv_heads, cached_queries(batch),
               program_.target.multiprocessors * tiles_.resident_blocks, bindings.counter);
  const std::int64_t blocks = complete(arguments, tensors);
  if (tensors.gradients.deterministic) {
    // Rows in their own order, as one section and one run: an item then follows the ticket `copies` before its own.
    arguments.plan.schedule = plan.rows;
    arguments.plan.section_rows = plan.grid.rows.slots;
    work.last_run = 0;
    work.keeps_order = true;
    check(driver().MemsetD32Async(address_of(arguments.progress), 0, std::size_t{work.items} * abi::most_backward_warps,
                                  bindings.stream),
          "clear the progress counters");
  }
  main_->score_tables.launch(batch, bindings.score, bindings.stream);
  if (has_score()) {
    main_->residues.launch({2 * program_.target.multiprocessors, abi::backward_pass_threads, 1, true}, bindings.stream,
                           {&arguments, bindings.mask, bindings.score});
  }
  if (draws_tickets() || work.keeps_order) bindings.counter.prepare(bindings.stream);
  main_->backward.launch({blocks, tiles_.threads()}, bindings.stream, {&arguments, bindings.mask, bindings.score});
}

std::int64_t TiledBackward::complete(abi::BackwardArguments& arguments, const Tensors& /*tensors*/) const {
  return arguments.work.items;
}

void TiledBackward::clear_unused(const abi::BackwardArguments& arguments, const runtime::Operands& operands,
                                 CUstream stream) const {
  const auto may_be_unused = [&](const abi::Axis& axis, const runtime::Rows& tensor) {
    const bool all_used =
        arguments.work.items > 0 && axis.starts == nullptr && axis.used == nullptr && axis.max_len == tensor.row_count;
    return all_used ? 0 : tensor.outer_count * tensor.row_count;
  };
  const std::int64_t tokens =
      std::max(may_be_unused(arguments.batch.q, operands.q), may_be_unused(arguments.batch.kv, operands.k));
  if (tokens == 0) return;
  passes_->clear_unused.launch(
      {ceil_div(tokens, abi::backward_pass_threads / abi::warp_size), abi::backward_pass_threads, 2}, stream,
      {&arguments});
}

}  // namespace maskl::cuda
