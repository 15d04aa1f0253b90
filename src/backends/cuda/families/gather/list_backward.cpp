#include "backends/cuda/families/gather/list_backward.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/driver/gate.hpp"
#include "backends/cuda/families/attention_module.hpp"
#include "backends/cuda/families/gather/lists_code.hpp"
#include "backends/cuda/families/operands.hpp"
#include "compiler/schedule/override.hpp"

namespace maskl::cuda {
namespace {

constexpr int sink_threads = abi::warp_size * abi::warp_size;

std::int64_t outers_of(const abi::Batch& batch, const abi::Axis& axis) {
  return axis.starts != nullptr ? 1 : batch.sequences;
}
int rows_of(const abi::Axis& axis) { return axis.starts != nullptr ? axis.packed_tokens : axis.max_len; }
std::int64_t tokens_of(const abi::Batch& batch, const abi::Axis& axis) {
  return outers_of(batch, axis) * rows_of(axis);
}

const char* title_of(ListBackward::Design design) {
  using Design = ListBackward::Design;
  if (design == Design::hopper_key_major) return "Hopper key-major backward";
  return design == Design::key_major ? "portable key-major backward" : "portable query-major backward";
}

std::optional<Tiles> hopper_tiles(const DeviceProgram& program) {
  constexpr int notes_bytes = 11 << 10;
  const Formats& formats = program.formats;
  Tiles tiles{.warps = 8, .rows = 64, .columns = 128, .stages = 3, .widest = 128, .producer_warps = 4};
  if (!program.target.has_hopper_family || formats.dtype == DType::f32 ||
      std::max(formats.head_dim, formats.value_dim) > tiles.widest) {
    return std::nullopt;
  }
  tiles.cut_values(formats, tiles.widest);
  const int tokens = tiles.columns + tiles.stages * tiles.rows;
  const int bytes = swizzled_tile_bytes(tokens, formats.head_dim) + swizzled_tile_bytes(tokens, formats.value_dim) +
                    2 * swizzled_tile_bytes(tiles.columns, tiles.rows) + notes_bytes;
  return tiles.fit(bytes, program.target) ? std::optional(tiles) : std::nullopt;
}

}  // namespace

std::optional<Tiles> ListBackward::tiles_for(const DeviceProgram& program, const ListPlanner& planner, Design design) {
  const bool is_key_major = design != Design::query_major;
  constexpr int most_summed_columns = 320;
  const Formats& formats = program.formats;
  const int columns = formats.head_dim + formats.value_dim;
  const bool has_long_runs = run_keys_of(planner.selection().value()).value_or(0) >= abi::warp_rows;
  if (formats.paged || formats.kv_dtype != formats.dtype) return std::nullopt;
  if (is_key_major && (!has_long_runs || columns > most_summed_columns)) return std::nullopt;
  if (design == Design::hopper_key_major) return hopper_tiles(program);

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

ListBackward::ListBackward(const DeviceProgram& program, std::shared_ptr<const ListPlanner> planner, Design design,
                           bool is_exact)
    : BackwardKernel(describe(title_of(design), tiles_for(program, *planner, design).value())),
      program_(program),
      planner_(std::move(planner)),
      design_(design),
      tiles_(tiles_for(program, *planner_, design).value()),
      run_keys_(run_keys_of(planner_->selection().value()).value_or(1)),
      kernels_([this] { return source(); },
               [this](const Module& module, const Gpu& gpu) {
                 return Kernels{module.kernel("maskl_row_statistics"),
                                module.kernel(fmt::format("maskl_{}", entry()).c_str(), tiles_.shared_bytes),
                                module.kernel("maskl_finish_sums"),
                                module.kernel("maskl_sum_sinks"),
                                module.kernel("maskl_sort_runs"),
                                {module, program_.derived_score.value()},
                                &gpu};
               }) {
  if (design != Design::query_major) inverter_.emplace(run_keys_);
  if (is_exact) return;
  exact_ = std::make_unique<ListBackward>(program, planner_, inverter_ ? Design::key_major : design, true);
}

const char* ListBackward::entry() const {
  if (design_ == Design::hopper_key_major) return "hopper_scatter_rows";
  return inverter_ ? "scatter_rows" : "scatter_keys";
}

std::string ListBackward::source() const {
  Tiles of_pass{};
  of_pass.warps = abi::backward_pass_threads / abi::warp_size;
  const std::string entries = planner_->declaration() + list_entry("row_statistics", "ListBackwardArguments", of_pass) +
                              list_entry(entry(), "ListBackwardArguments", tiles_) +
                              plain_entry("finish_sums", "FinishSumsArguments", abi::backward_pass_threads) +
                              plain_entry("sum_sinks", "SinkSumsArguments", sink_threads) +
                              emit_entry("maskl_sort_runs", abi::warp_size, std::array<std::string, 1>{"ListPlan plan"},
                                         "sort_runs_kernel(plan)");
  const char* portable = inverter_ ? "gather/backward/key_major.cuh" : "gather/backward/query_major.cuh";
  return attention_source(program_, program_.derived_score.value(),
                          {.title = name(),
                           .tiles = tiles_,
                           .includes = {"gather/backward/passes.cuh", "gather/plan/sort.cuh",
                                        design_ == Design::hopper_key_major ? "gather/hopper/backward.cuh" : portable},
                           .config = fmt::format("static constexpr bool is_exact = {};\n", exact_ == nullptr),
                           .entries = entries,
                           .fills_score_tables = true});
}

Inverter::Shape ListBackward::shape_of(const Assignment& work) const {
  // Fewer rows in a bin would not pay for loading its keys and adding to their gradients.
  const bool is_hopper = design_ == Design::hopper_key_major;
  const std::int64_t least_bin_rows = is_hopper ? 1024 : 512;
  const int item_rows = is_hopper ? 4096 : 2048;
  const Formats& formats = program_.formats;
  const std::int64_t heads = work.part.packed_heads;
  const auto row_bytes = static_cast<std::int64_t>((formats.head_dim + formats.value_dim) * size_of(formats.dtype) +
                                                   formats.head_dim * sizeof(float));
  const std::int64_t cached = program_.target.l2_bytes / 3 / (heads * row_bytes);
  const std::int64_t runs = std::max(static_cast<std::int64_t>(planner_->used_runs(work.problem)), std::int64_t{1});
  const std::int64_t filling = least_bin_rows * (work.problem.batch.kv.max_len / run_keys_) / (runs * heads);
  // Hopper's kernel has L2 keep dQ's sums before all else. Bins of a sixth of the rows cost as much as losing those.
  // A longer run's items follow each other, and so find its rows in L2 anyway.
  const auto sum_bytes = static_cast<std::int64_t>(formats.head_dim * sizeof(float));
  const std::int64_t summed = cached * row_bytes / sum_bytes;
  const std::int64_t enlarged =
      is_hopper && run_keys_ <= tiles_.columns && filling <= 6 * summed ? std::min(filling, summed) : filling;
  // Under batch_invariant, where a sequence is cut must not depend on the others' lengths.
  const std::int64_t wanted = work.problem.batch_invariant ? cached : std::max(cached, enlarged);
  return {.chunk_queries = abi::clamped(wanted, 1, std::min(work.part.queries.most, abi::most_chunk_queries)),
          .item_queries = std::max(item_rows / work.part.packed_heads, 1),
          .item_keys = tiles_.columns,
          .bins_others = planner_->selection()->remainder.has_value()};
}

bool ListBackward::fits(const Assignment& work) const {
  return !inverter_ || inverter_->fits(planner_->slots_of(work), shape_of(work));
}

schedule::Estimate ListBackward::estimate(const Assignment& work) const {
  // Of a whole SM, at dims of 128. Query-major is bound by the additions in L2, and key-major by shared memory.
  const double usual_step = design_ == Design::hopper_key_major ? 2.2 : (inverter_ ? 0.9 : 3);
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
  if (!runtime::has_queries(batch) || batch.kv.max_len == 0) return std::nullopt;
  const int heads = planner_->heads_per_list(batch);
  const int filling = std::clamp(tiles_.rows / heads, 1, problem.batch_invariant ? tiles_.rows : queries.most);
  schedule::Part part{.queries = queries,
                      .rows = inverter_ ? schedule::RowOrder::list : schedule::RowOrder::packed_heads,
                      .keys = inverter_ ? schedule::KeyOrder::in_order : schedule::KeyOrder::list,
                      .packed_heads = heads,
                      .tile = {inverter_ ? 1 : planner_->queries_per_list(filling), tiles_.columns}};
  const Assignment work{problem, part};
  const std::int64_t tokens = std::max(tokens_of(batch, batch.q), tokens_of(batch, batch.kv));
  if (!planner_->fits(work) || tokens >= abi::position_limit / batch.heads) return std::nullopt;
  if (!fits(work) || !exact_->fits(work) || planner_->may_dwarf_table(work)) return std::nullopt;
  if (!problem.batch_invariant) {
    part.estimate = estimate(work);
  } else if (planner_->selection()->differs_by_query() && run_keys_of(*planner_->selection())) {
    // No cost may decide. So lists come before tiles, and each design before the last.
    part.estimate.spared_microseconds = 1e9 * (1 + static_cast<int>(design_));
  } else {
    return std::nullopt;
  }
  return part;
}

void ListBackward::add_launch_modules(const Assignment* work, ModuleList& modules) const {
  modules.push_back(&kernels_);
  planner_->add_modules(modules);
  if (inverter_) inverter_->add_modules(modules);
  if (work == nullptr && exact_) exact_->add_launch_modules(nullptr, modules);
}

void ListBackward::choose_passes(const Assignment& work, abi::ListBackwardArguments& arguments) const {
  const Formats& formats = program_.formats;
  const std::size_t sum_bytes = exact_ ? sizeof(float) : sizeof(abi::i64);
  const auto key_bytes =
      static_cast<int>((formats.head_dim + formats.value_dim) * (size_of(formats.dtype) + sum_bytes));
  constexpr int cached_percent = 60;
  const int cached_keys = program_.target.l2_bytes / 100 * cached_percent / key_bytes;
  arguments.pass_keys = schedule::forces_split() ? tiles_.columns : std::max(cached_keys, tiles_.columns);
  arguments.passes = 1;
  if (inverter_ || work.problem.batch_invariant || arguments.plan.room > abi::most_sorted_runs) return;
  const std::int64_t steps = ceil_div(std::int64_t{arguments.plan.room} * run_keys_, tiles_.columns);
  constexpr int most_passes = 64;
  const int wanted = abi::clamped(ceil_div(work.problem.batch.kv.max_len, arguments.pass_keys), 1, most_passes);
  // Passes take whole steps, and one that is left with none would still cost its blocks.
  if (steps > 1) arguments.passes = static_cast<abi::i32>(ceil_div(steps, ceil_div(steps, wanted)));
}

ListBackward::Workspace ListBackward::lay_out(const Assignment& work, Carver& memory) const {
  const abi::Batch& batch = work.problem.batch;
  const Formats& formats = program_.formats;
  Workspace found{planner_->lay_out(work, memory), {}, 0};
  abi::ListBackwardArguments& arguments = found.arguments;
  arguments.plan = found.layout.lists;
  arguments.row_tiles = static_cast<abi::i32>(ceil_div(arguments.plan.heads * work.part.tile.queries, tiles_.rows));
  choose_passes(work, arguments);
  if (inverter_) arguments.inversion = inverter_->lay_out(arguments.plan, shape_of(work), memory);
  arguments.statistics = memory.take<abi::RowStatistics>({tokens_of(batch, batch.q), batch.heads});

  const std::size_t before = memory.bytes();
  const auto take_sums = [&](const abi::Axis& axis, int heads, int dim, bool is_exact) {
    const std::int64_t rows = tokens_of(batch, axis) * heads;
    return abi::RowSums{memory.take<float>({rows, abi::round_up(dim, abi::product_depth), is_exact ? 2 : 1}),
                        is_exact ? memory.take<abi::u32>({rows}) : nullptr, rows_of(axis), heads};
  };
  arguments.tickets = memory.take<abi::u32>({2});
  // In query-major order, a launch adds to a row of dQ only once.
  arguments.dq = take_sums(batch.q, batch.heads, formats.head_dim, !exact_ && inverter_);
  arguments.dk = take_sums(batch.kv, batch.kv_heads, formats.head_dim, !exact_);
  arguments.dv = take_sums(batch.kv, batch.kv_heads, formats.value_dim, !exact_);
  found.cleared_bytes = memory.bytes() - before;
  return found;
}

void ListBackward::reserve_workspace(const Assignment& work, bool deterministic, Carver& workspace) const {
  (deterministic ? *exact_ : *this).lay_out(work, workspace);
}

void ListBackward::differentiate(abi::ListBackwardArguments arguments, const Bindings& bindings) const {
  const std::int64_t blocks = inverter_ ? std::int64_t{program_.target.multiprocessors} * tiles_.resident_blocks
                                        : std::int64_t{arguments.plan.count} * arguments.row_tiles;
  for (; arguments.pass < arguments.passes; ++arguments.pass) {
    kernels_->backward.launch({blocks, tiles_.threads()}, bindings.stream, {&arguments, bindings.mask, bindings.score});
  }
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
  if (gradients.deterministic && exact_) {
    ModuleList modules;
    exact_->add_launch_modules(&work, modules);
    load_missing(modules, *kernels_->gpu);
    return exact_->launch(work, nullptr, workspace, tensors, bindings);
  }
  const abi::Batch& batch = work.problem.batch;
  CUstream stream = bindings.stream;
  auto [layout, arguments, cleared_bytes] = lay_out(work, workspace);
  set_operands(arguments, tensors.operands);
  arguments.d_out = strided(gradients.d_out);
  arguments.d_lse = strided(gradients.d_lse);
  arguments.parameter_sums = tensors.parameter_sums;

  planner_->launch(layout, bindings);
  if (inverter_) inverter_->launch(arguments.plan, arguments.inversion, stream);
  if (inverter_ && !exact_) inverter_->sort(arguments.plan, arguments.inversion, stream);
  if (arguments.passes > 1)
    kernels_->sort_runs.launch({arguments.plan.count, abi::warp_size}, stream, {&arguments.plan});
  kernels_->score_tables.launch(batch, bindings.score, stream);
  const auto clear = [&](const void* data, std::size_t words) {
    clear_words(data, static_cast<std::int64_t>(words), stream);
  };
  clear(arguments.tickets, cleared_bytes / sizeof(float));
  const std::int64_t tokens = tokens_of(batch, batch.q);
  if (gradients.d_sinks != nullptr) {
    clear(arguments.statistics,
          static_cast<std::size_t>(tokens * batch.heads) * sizeof(abi::RowStatistics) / sizeof(float));
  }

  constexpr int rows_per_block = abi::backward_pass_threads / 8;
  const abi::ListPlan& lists = arguments.plan;
  const std::initializer_list<const void*> all{&arguments, bindings.mask, bindings.score};
  kernels_->statistics.launch({ceil_div(std::int64_t{lists.count} * lists.heads * lists.queries.size, rows_per_block),
                               abi::backward_pass_threads},
                              stream, all);
  if (gradients.d_sinks != nullptr) {
    const abi::SinkSumsArguments sinks{arguments.statistics, gradients.d_sinks, static_cast<abi::i32>(tokens)};
    kernels_->sum_sinks.launch({batch.heads, sink_threads}, stream, {&sinks});
  }
  if (!exact_) {
    abi::ListBackwardArguments measuring = arguments;
    measuring.dq.data = measuring.dk.data = measuring.dv.data = nullptr;
    ++measuring.tickets;
    differentiate(measuring, bindings);
  }
  differentiate(arguments, bindings);
  const Formats& formats = program_.formats;
  finish(arguments.dq, gradients.dq, formats.head_dim, arguments.scale, stream);
  finish(arguments.dk, gradients.dk, formats.head_dim, arguments.scale, stream);
  finish(arguments.dv, gradients.dv, formats.value_dim, 1, stream);
}

}  // namespace maskl::cuda
