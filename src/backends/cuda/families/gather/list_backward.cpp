#include "backends/cuda/families/gather/list_backward.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cuda/families/attention_module.hpp"
#include "backends/cuda/families/gather/lists_code.hpp"
#include "backends/cuda/families/operands.hpp"

namespace maskl::cuda {
namespace {

std::int64_t outers_of(const abi::Batch& batch, const abi::Axis& axis) {
  return axis.starts != nullptr ? 1 : batch.sequences;
}
int rows_of(const abi::Axis& axis) { return axis.starts != nullptr ? axis.packed_tokens : axis.max_len; }
std::int64_t tokens_of(const abi::Batch& batch, const abi::Axis& axis) {
  return outers_of(batch, axis) * rows_of(axis);
}

}  // namespace

std::optional<Tiles> ListBackward::tiles_for(const DeviceProgram& program, const ListPlanner& planner,
                                             bool is_key_major) {
  constexpr int most_summed_columns = 320;
  const Formats& formats = program.formats;
  const int columns = formats.head_dim + formats.value_dim;
  const bool has_long_runs = run_keys_of(planner.selection().value()).value_or(0) >= abi::warp_rows;
  if (formats.paged || formats.kv_dtype != formats.dtype) return std::nullopt;
  if (is_key_major && (!has_long_runs || columns > most_summed_columns)) return std::nullopt;

  Tiles tiles{.warps = 4,
              .rows = abi::warp_rows,
              .columns = abi::list_tile_keys,
              .stages = is_key_major ? 3 : 1,
              .widest = 576};
  tiles.cut_values(formats, tiles.widest);
  const auto bytes_of = [&](int rows, int dim) {
    return padded_tile_bytes(rows, abi::round_up(dim, abi::list_tile_keys), formats.dtype);
  };
  const int tokens = tiles.columns + tiles.stages * tiles.rows;
  const int bytes = bytes_of(tokens, formats.head_dim) + bytes_of(tokens, formats.value_dim) +
                    (tiles.stages + 1) * tiles.rows * static_cast<int>(sizeof(abi::RowStatistics)) +
                    std::min(tiles.stages, 2) * padded_tile_bytes(tiles.columns, tiles.rows, formats.dtype);
  const bool is_light = has_tensor_cores(formats, program.target) && columns <= (is_key_major ? 128 : 256);
  // The key-major kernel's ticket is static.
  constexpr int static_bytes = 1024;
  if (bytes + static_bytes > program.target.shared_bytes) return std::nullopt;
  tiles.fit(bytes, program.target, is_light ? 12 : 8);
  return tiles;
}

ListBackward::ListBackward(const DeviceProgram& program, std::shared_ptr<const ListPlanner> planner, const Tiles& tiles,
                           bool is_key_major, std::vector<const BackwardKernel*> tiled)
    : BackwardKernel(describe(is_key_major ? "portable key-major backward" : "portable query-major backward", tiles)),
      program_(program),
      planner_(std::move(planner)),
      tiles_(tiles),
      tiled_(std::move(tiled)),
      run_keys_(run_keys_of(planner_->selection().value()).value_or(1)),
      kernels_([this] { return source(); },
               [this](const Module& module, const Gpu& gpu) {
                 return Kernels{module.kernel("maskl_row_statistics"),
                                module.kernel(fmt::format("maskl_{}", entry()).c_str(), tiles_.shared_bytes),
                                module.kernel("maskl_finish_sums"),
                                {module, program_.derived_score.value()},
                                &gpu};
               }) {
  if (is_key_major) inverter_.emplace(run_keys_);
}

std::string ListBackward::source() const {
  Tiles of_pass{};
  of_pass.warps = abi::backward_pass_threads / abi::warp_size;
  const std::string entries = planner_->declaration() + list_entry("row_statistics", "ListBackwardArguments", of_pass) +
                              list_entry(entry(), "ListBackwardArguments", tiles_) +
                              plain_entry("finish_sums", "FinishSumsArguments", abi::backward_pass_threads);
  return attention_source(program_, program_.derived_score.value(),
                          {.title = name(),
                           .tiles = tiles_,
                           .includes = {"gather/backward/passes.cuh", inverter_ ? "gather/backward/key_major.cuh"
                                                                                : "gather/backward/query_major.cuh"},
                           .entries = entries,
                           .fills_score_tables = true});
}

Inverter::Shape ListBackward::shape_of(const Assignment& work) const {
  // Fewer rows in a bin would not pay for loading its keys and adding to their gradients.
  constexpr std::int64_t least_bin_rows = 512;
  constexpr int item_rows = 2048;
  const Formats& formats = program_.formats;
  const std::int64_t heads = work.part.packed_heads;
  const auto row_bytes = static_cast<std::int64_t>((formats.head_dim + formats.value_dim) * size_of(formats.dtype) +
                                                   formats.head_dim * sizeof(float));
  const std::int64_t cached = program_.target.l2_bytes / 3 / (heads * row_bytes);
  const std::int64_t runs = std::max<std::int64_t>(planner_->runs_per_list(work.problem), 1);
  const std::int64_t filling = least_bin_rows * (work.problem.batch.kv.max_len / run_keys_) / (runs * heads);
  return {.chunk_queries = abi::clamped(std::max(cached, filling), 1, work.part.queries.most),
          .item_queries = std::max(item_rows / work.part.packed_heads, 1),
          .item_keys = tiles_.columns,
          .bins_others = planner_->selection()->remainder.has_value()};
}

schedule::Estimate ListBackward::estimate(const Assignment& work) const {
  // Of a whole SM, at dims of 128. Query-major is bound by the additions in L2, and key-major by shared memory.
  const double usual_step = inverter_ ? 0.9 : 3;
  const abi::Batch& batch = work.problem.batch;
  const Formats& formats = program_.formats;
  const schedule::Part& part = work.part;
  const schedule::Extents extents = schedule::extents_of(batch, part.queries);
  const double lists =
      extents.sequences * std::ceil(extents.queries / part.tile.queries) * batch.heads / part.packed_heads;
  const double rows = 1.0 * part.packed_heads * part.tile.queries / tiles_.rows;
  const double filled = inverter_ ? run_keys_ / (tiles_.columns * std::ceil(1.0 * run_keys_ / tiles_.columns)) : 1;
  const double steps =
      (planner_->listed_keys(work.problem, extents) / filled + planner_->other_keys()) / tiles_.columns;
  const double step = std::max((formats.head_dim + formats.value_dim) / 256.0, 0.5) *
                      (has_tensor_cores(formats, program_.target) ? usual_step : 8) * tiles_.resident_blocks;
  const double summed = extents.sequences * (extents.queries * batch.heads + extents.keys * batch.kv_heads);
  constexpr double passes_microseconds = 40;
  constexpr double summed_bytes_per_microsecond = 5e5;
  schedule::Estimate found =
      schedule::estimate({.items = lists * (inverter_ ? rows : std::ceil(rows)),
                          .steps = {steps, steps},
                          .step_microseconds = step,
                          .item_microseconds = step,
                          .resident_blocks = tiles_.resident_blocks,
                          .fixed_microseconds = passes_microseconds + summed * formats.head_dim * sizeof(float) /
                                                                          summed_bytes_per_microsecond},
                         program_.target.multiprocessors);
  found.spared_microseconds = planner_->search_microseconds(work.problem, extents);
  return found;
}

std::optional<schedule::Part> ListBackward::propose(const runtime::Problem& problem,
                                                    schedule::QueryCounts queries) const {
  const abi::Batch& batch = problem.batch;
  if (problem.batch_invariant || !runtime::has_queries(batch) || batch.kv.max_len == 0) return std::nullopt;
  const int heads = planner_->heads_per_list(batch);
  const int filling = std::clamp(tiles_.rows / heads, 1, queries.most);
  schedule::Part part{.queries = queries,
                      .rows = inverter_ ? schedule::RowOrder::list : schedule::RowOrder::packed_heads,
                      .keys = inverter_ ? schedule::KeyOrder::in_order : schedule::KeyOrder::list,
                      .packed_heads = heads,
                      .tile = {inverter_ ? 1 : planner_->queries_per_list(filling), tiles_.columns}};
  const Assignment work{problem, part};
  const std::int64_t tokens = std::max(tokens_of(batch, batch.q), tokens_of(batch, batch.kv));
  if (!planner_->fits(work) || tokens >= abi::position_limit / batch.heads) return std::nullopt;
  if (inverter_ && !inverter_->fits(planner_->slots_of(work), shape_of(work))) return std::nullopt;
  part.estimate = estimate(work);
  return part;
}

void ListBackward::add_launch_modules(const schedule::Part* part, ModuleList& modules) const {
  modules.push_back(&kernels_);
  planner_->add_modules(modules);
  if (inverter_) inverter_->add_modules(modules);
  if (part != nullptr) return;
  for (const BackwardKernel* kernel : tiled_) kernel->add_plan_modules(nullptr, modules);
}

ListBackward::Workspace ListBackward::lay_out(const Assignment& work, Carver& memory) const {
  const abi::Batch& batch = work.problem.batch;
  const Formats& formats = program_.formats;
  Workspace found{planner_->lay_out(work, memory), {}, 0};
  abi::ListBackwardArguments& arguments = found.arguments;
  arguments.plan = found.layout.lists;
  arguments.row_tiles = static_cast<abi::i32>(ceil_div(arguments.plan.heads * work.part.tile.queries, tiles_.rows));
  if (inverter_) arguments.inversion = inverter_->lay_out(arguments.plan, shape_of(work), memory);
  arguments.statistics = memory.take<abi::RowStatistics>({tokens_of(batch, batch.q), batch.heads});

  const std::size_t before = memory.bytes();
  const auto take_sums = [&](const abi::Axis& axis, int heads, int dim) {
    return abi::RowSums{memory.take<float>({tokens_of(batch, axis), heads, abi::round_up(dim, abi::product_depth)}),
                        rows_of(axis), heads};
  };
  arguments.tickets = memory.take<abi::u32>({1});
  arguments.dq = take_sums(batch.q, batch.heads, formats.head_dim);
  arguments.dk = take_sums(batch.kv, batch.kv_heads, formats.head_dim);
  arguments.dv = take_sums(batch.kv, batch.kv_heads, formats.value_dim);
  found.cleared_bytes = memory.bytes() - before;
  return found;
}

ListBackward::Fallback ListBackward::fallback_for(const Assignment& work) const {
  Fallback best{};
  for (const BackwardKernel* kernel : tiled_) {
    const std::optional<schedule::Part> part = kernel->propose(work.problem, work.part.queries);
    if (part && (best.kernel == nullptr || part->estimate.microseconds < best.part.estimate.microseconds)) {
      best = {kernel, *part};
    }
  }
  if (best.kernel == nullptr) fail(ErrorCode::unsupported, "no backward kernel for these shapes is deterministic");
  return best;
}

void ListBackward::reserve_workspace(const Assignment& work, bool deterministic, Carver& workspace) const {
  if (!deterministic) {
    lay_out(work, workspace);
    return;
  }
  const auto [kernel, part] = fallback_for(work);
  kernel->reserve_plan({work.problem, part}, workspace);
  kernel->reserve_workspace({work.problem, part}, true, workspace);
}

void ListBackward::launch_fallback(const Assignment& work, Carver& workspace, const Tensors& tensors,
                                   const Bindings& bindings) const {
  const auto [kernel, part] = fallback_for(work);
  ModuleList modules;
  kernel->add_plan_modules(&part, modules);
  kernel->add_launch_modules(&part, modules);
  load_missing(modules, *kernels_->gpu);
  Carver plan = workspace;
  kernel->plan({work.problem, part}, workspace, bindings);
  kernel->launch({work.problem, part}, &plan, workspace, tensors, bindings);
}

void ListBackward::finish(const abi::RowSums& sums, const runtime::Rows& tensor, int dim, float factor,
                          CUstream stream) const {
  const abi::FinishSumsArguments arguments{sums, strided(tensor), tensor.row_count, tensor.outer_count, dim, factor};
  const std::int64_t tasks = tensor.outer_count * tensor.row_count * sums.heads * ceil_div(dim, abi::product_depth);
  if (tasks == 0) return;
  kernels_->finish.launch({ceil_div(tasks, abi::backward_pass_threads), abi::backward_pass_threads}, stream,
                          {&arguments});
}

void ListBackward::launch(const Assignment& work, Carver* /*plan*/, Carver& workspace, const Tensors& tensors,
                          const Bindings& bindings) const {
  const runtime::GradientOperands& gradients = tensors.gradients;
  if (gradients.deterministic) return launch_fallback(work, workspace, tensors, bindings);
  const abi::Batch& batch = work.problem.batch;
  CUstream stream = bindings.stream;
  auto [layout, arguments, cleared_bytes] = lay_out(work, workspace);
  set_operands(arguments, tensors.operands);
  arguments.d_out = strided(gradients.d_out);
  arguments.d_lse = strided(gradients.d_lse);
  arguments.d_sinks = gradients.d_sinks;
  arguments.parameter_sums = tensors.parameter_sums;

  planner_->launch(layout, bindings);
  if (inverter_) inverter_->launch(arguments.plan, arguments.inversion, stream);
  kernels_->score_tables.launch(batch, bindings.score, stream);
  const auto clear = [&](const void* data, std::size_t words) {
    if (data != nullptr) check(driver().MemsetD32Async(address_of(data), 0, words, stream), "clear a gradient");
  };
  clear(arguments.tickets, cleared_bytes / sizeof(float));
  clear(gradients.d_sinks, static_cast<std::size_t>(batch.heads));

  constexpr int rows_per_block = abi::backward_pass_threads / 8;
  const abi::ListPlan& lists = arguments.plan;
  const std::initializer_list<const void*> all{&arguments, bindings.mask, bindings.score};
  kernels_->statistics.launch({ceil_div(std::int64_t{lists.count} * lists.heads * lists.queries.size, rows_per_block),
                               abi::backward_pass_threads},
                              stream, all);
  const std::int64_t blocks = inverter_ ? std::int64_t{program_.target.multiprocessors} * tiles_.resident_blocks
                                        : std::int64_t{lists.count} * arguments.row_tiles;
  kernels_->backward.launch({blocks, tiles_.threads()}, stream, all);
  const Formats& formats = program_.formats;
  finish(arguments.dq, gradients.dq, formats.head_dim, arguments.scale, stream);
  finish(arguments.dk, gradients.dk, formats.head_dim, arguments.scale, stream);
  finish(arguments.dv, gradients.dv, formats.value_dim, 1, stream);
}

}  // namespace maskl::cuda
