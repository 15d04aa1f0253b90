#include "backends/cuda/families/gather/key_major.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backends/cuda/driver/gate.hpp"
#include "backends/cuda/families/attention_module.hpp"
#include "backends/cuda/families/gather/lists_code.hpp"
#include "backends/cuda/families/operands.hpp"

namespace maskl::cuda {
namespace {

constexpr int portable_item_rows = 256;
/// A table's row that chooses more blocks than this is attended to along with the remainder.
constexpr int most_table_runs = 16;
/// Each run of each row leaves a partial result. Rather than take more memory than this, other kernels run.
constexpr double most_partial_bytes = 8.0 * (1 << 30);

}  // namespace

bool KeyMajor::suits(const DeviceProgram& program, const ListPlanner& planner, const Tiles& tiles) {
  return run_keys_of(planner.selection().value()).value_or(0) >= abi::list_tile_keys / 2 && tiles.value_parts == 1 &&
         program.formats.kv_dtype == program.formats.dtype && planner.selection()->differs_by_query();
}

KeyMajor::KeyMajor(const DeviceProgram& program, std::shared_ptr<const ListPlanner> planner, const Tiles& tiles,
                   double step_microseconds)
    : ForwardKernel(describe(tiles.producer_warps > 0 ? "Hopper key-major" : "portable key-major", tiles)),
      program_(program),
      planner_(std::move(planner)),
      tiles_(tiles),
      step_microseconds_(step_microseconds),
      run_keys_(run_keys_of(planner_->selection().value()).value()),
      inverter_(run_keys_),
      kernels_([this] { return source(); },
               [this](const Module& module, const Gpu&) {
                 return Kernels{module.kernel(("maskl_" + entry("runs")).c_str(), tiles_.shared_bytes),
                                module.kernel(("maskl_" + entry("remainders")).c_str(), tiles_.shared_bytes)};
               }) {}

std::string KeyMajor::entry(const char* name) const { return std::string(is_hopper() ? "hopper_" : "") + name; }

int KeyMajor::most_runs() const { return planner_->selection()->is_table ? most_table_runs : abi::position_limit; }

abi::ListPlan KeyMajor::slots_of(const Assignment& work) const {
  abi::ListPlan slots = planner_->slots_of(work);
  slots.room = std::min(slots.room, most_runs());
  return slots;
}

std::string KeyMajor::source() const {
  return attention_source(
      program_, program_.score,
      {.title = name(),
       .tiles = tiles_,
       .includes = {is_hopper() ? "gather/hopper/forward.cuh" : "gather/key_major.cuh"},
       .entries = planner_->declaration() + list_entry(entry("runs").c_str(), "KeyMajorArguments", tiles_) +
                  list_entry(entry("remainders").c_str(), "KeyMajorArguments", tiles_)});
}

Inverter::Shape KeyMajor::shape_of(const schedule::Part& part) const {
  return {.chunk_queries = part.queries.most,
          .item_queries = (is_hopper() ? tiles_.rows : portable_item_rows) / part.packed_heads,
          .item_keys = run_keys_,
          .bins_others = false};
}

std::optional<schedule::Part> KeyMajor::propose(const runtime::Problem& problem, schedule::QueryCounts queries) const {
  const abi::Batch& batch = problem.batch;
  const int heads = planner_->heads_per_list(batch);
  if (problem.batch_invariant || queries.most <= abi::max_decode_queries || heads >= abi::warp_rows)
    return std::nullopt;
  schedule::Part part{.queries = queries,
                      .rows = schedule::RowOrder::list,
                      .keys = program_.formats.paged ? schedule::KeyOrder::pages : schedule::KeyOrder::in_order,
                      .packed_heads = heads,
                      .tile = {1, tiles_.columns},
                      .reads_token_tables = false};
  if (!planner_->fits({problem, part})) return std::nullopt;
  const abi::ListPlan slots = slots_of({problem, part});
  const double partial_bytes = (program_.formats.value_dim + 4.0) * (is_hopper() ? 2 : 4) * heads;
  if (!inverter_.fits(slots, shape_of(part)) || partial_bytes * slots.count * slots.room > most_partial_bytes) {
    return std::nullopt;
  }

  const schedule::Extents extents = schedule::extents_of(batch, queries);
  const double planes = extents.sequences * batch.heads / heads;
  const double pairs = planes * extents.queries *
                       std::min<double>(std::ceil(planner_->listed_keys(problem, extents) / run_keys_), slots.room);
  const double run_tiles = pairs * heads / tiles_.rows + std::min(pairs, planes * extents.keys / run_keys_) / 2;
  const double groups = planes * std::ceil(extents.queries * heads / tiles_.rows);
  const double all_steps =
      run_tiles * std::ceil(1.0 * run_keys_ / tiles_.columns) + groups * planner_->other_keys() / tiles_.columns;
  const double steps = all_steps / (run_tiles + groups);
  part.estimate = schedule::estimate({.items = run_tiles + groups,
                                      .steps = {steps, steps},
                                      .step_microseconds = step_microseconds_,
                                      .item_microseconds = step_microseconds_,
                                      .resident_blocks = tiles_.resident_blocks,
                                      .bytes = 2.5 * pairs * partial_bytes,
                                      .fixed_microseconds = 20},
                                     program_.target.multiprocessors);
  part.estimate.spared_microseconds = planner_->search_microseconds(problem, extents);
  return part;
}

void KeyMajor::add_plan_modules(const schedule::Part* /*part*/, ModuleList& modules) const {
  planner_->add_modules(modules);
  inverter_.add_modules(modules);
}

void KeyMajor::add_launch_modules(const Assignment* /*work*/, ModuleList& modules) const {
  modules.push_back(&kernels_);
}

void KeyMajor::reserve_plan(const Assignment& work, Carver& plan) const {
  inverter_.lay_out(planner_->lay_out(work, plan, most_runs()).lists, shape_of(work.part), plan);
}

void KeyMajor::plan(const Assignment& work, Carver& plan, const Bindings& bindings) const {
  const ListPlanner::Layout layout = planner_->lay_out(work, plan, most_runs());
  planner_->fill_counts(work.problem.batch, bindings);
  planner_->launch(layout, bindings);
  inverter_.launch(layout.lists, inverter_.lay_out(layout.lists, shape_of(work.part), plan), bindings.stream);
}

void KeyMajor::take_workspace(const Assignment& work, Carver& workspace, abi::KeyMajorArguments& arguments) const {
  const abi::ListPlan slots = slots_of(work);
  const std::int64_t results = std::int64_t{slots.count} * slots.room * slots.heads;
  const int dim = program_.formats.value_dim;
  if (is_hopper()) {
    arguments.tickets = workspace.take<abi::u32>({2});
    arguments.run_weights = workspace.take<abi::RunWeight>({results});
    arguments.run_values = workspace.take<std::uint16_t>({results, abi::round_up(dim, abi::run_result_columns)});
  } else {
    arguments.partials = {workspace.take<abi::PartialWeight>({results}), workspace.take<float>({results, dim})};
  }
}

void KeyMajor::reserve_workspace(const Assignment& work, Carver& workspace) const {
  abi::KeyMajorArguments unused{};
  take_workspace(work, workspace, unused);
}

void KeyMajor::launch(const Assignment& work, Carver& plan, Carver& workspace, const runtime::Operands& operands,
                      const Bindings& bindings) const {
  abi::KeyMajorArguments arguments{};
  set_operands(arguments, operands);
  take_workspace(work, workspace, arguments);
  arguments.plan = planner_->lay_out(work, plan, most_runs()).lists;
  arguments.stamp = operands.stamp;
  arguments.inversion = inverter_.lay_out(arguments.plan, shape_of(work.part), plan);
  schedule::Part grouped = work.part;
  grouped.tile.queries = tiles_.rows / grouped.packed_heads;
  arguments.groups = planner_->slots_of({work.problem, grouped});

  const std::initializer_list<const void*> all{&arguments, bindings.mask, bindings.score};
  const auto launch_for = [&](const Kernel& kernel, std::int64_t items) {
    const std::int64_t blocks = is_hopper() ? std::min<std::int64_t>(items, program_.target.multiprocessors) : items;
    kernel.launch({blocks, tiles_.threads()}, bindings.stream, all);
  };
  if (is_hopper()) clear_words(arguments.tickets, 2, bindings.stream);
  launch_for(kernels_->runs, inverter_.most_items(arguments.plan, shape_of(work.part)));
  launch_for(kernels_->remainders, arguments.groups.count);
}

}  // namespace maskl::cuda
