#include "backends/cuda/families/forward/split.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/families/attention_module.hpp"
#include "compiler/schedule/override.hpp"

namespace maskl::cuda {
namespace {

/// There is room for the partial results of this many items for each block, which bounds the workspace.
constexpr int parts_per_block = 3;
constexpr int forced_parts = 12;

constexpr double item_microseconds = 1;
constexpr double combining_microseconds = 3;

/// Whether some sequences may have far longer rows than the host expects. In packed self-attention a long row comes
/// with many others.
bool may_be_skewed(const abi::Batch& batch) {
  if (batch.q.starts != nullptr && batch.q.starts == batch.kv.starts) return false;
  return batch.q.starts != nullptr || batch.q.used != nullptr || batch.kv.starts != nullptr || batch.kv.used != nullptr;
}

}  // namespace

SplitKv::SplitKv(const DeviceProgram& program, const Tiles& tiles)
    : program_(program),
      tiles_(tiles),
      kernels_([this] { return source(); },
               [](const Module& module, const Gpu&) {
                 return Kernels{module.kernel("maskl_cut_rows"), module.kernel("maskl_combine_parts")};
               }) {}

std::string SplitKv::source() const {
  const std::string entries =
      emit_entry("maskl_cut_rows", abi::splitting_threads, std::array<std::string, 2>{"Plan plan", "SplitCosts costs"},
                 "cut_rows_kernel(plan, costs)") +
      plain_entry("combine_parts", "ForwardArguments", abi::part_combining_threads);
  // Kernels whose tiles are as tall share it.
  return plain_source(program_, {.title = "Split-KV",
                                 .tiles = {.warps = 0, .rows = tiles_.rows, .columns = 0, .stages = 0, .widest = 0},
                                 .includes = {"attention/split/combine.cuh", "attention/split/cut_rows.cuh"},
                                 .entries = entries});
}

std::int64_t SplitKv::copies_of(const abi::Batch& batch, const schedule::Part& part) const {
  return std::int64_t{batch.sequences} / Planes::of(batch, program_.traits.uses).sequences *
         (batch.heads / part.packed_heads);
}

/// To store a part's results and to read them again, while every other block does the same.
double SplitKv::part_microseconds(const abi::Batch& batch, const schedule::Part& part) const {
  const double queries = std::min<double>(schedule::extents_of(batch, part.queries).queries, part.tile.queries);
  const double bytes = queries * part.packed_heads * tiles_.value_part * sizeof(float);
  return std::max(schedule::moving_microseconds(bytes * blocks()), 2.0);
}

/// Whether the plan may find rows that are far longer than the estimate has them, and too few to even themselves out.
bool SplitKv::may_hide_long_rows(const runtime::Problem& problem, double items, double longest_possible) const {
  const abi::Batch& batch = problem.batch;
  const schedule::MaskForm& form = program_.form;
  const bool each_fills_gpu =
      batch.q.starts == nullptr && batch.q.used == nullptr && items >= 4.0 * blocks() * batch.sequences;
  if (may_be_skewed(batch) && !each_fills_gpu) return true;
  // A lattice's global tokens follow its boxes, where the form cannot tell them from its other alternatives.
  if (problem.box_tokens != 0 && form.has_alternatives) return true;
  if (form.has_global_queries && 4 * items < longest_possible * blocks()) return true;
  // Documents, and a window that a parameter sets, may have any length.
  return form.has_short_rows && form.window_keys == 0 && problem.box_tokens == 0 && 2 * items <= blocks();
}

void SplitKv::consider(const runtime::Problem& problem, const schedule::Work& work, schedule::Part& part) const {
  const abi::Batch& batch = problem.batch;
  const auto room = static_cast<int>(
      std::min<std::int64_t>(parts_per_block * blocks() / copies_of(batch, part), abi::splitting_threads));
  const double longest_possible = std::ceil(1.0 * batch.kv.max_len / part.tile.keys);
  if (problem.batch_invariant || longest_possible < 2) return;
  if (schedule::forces_split()) part.split = std::max(room, forced_parts);
  if (room < 2 || part.split > 1) return;

  // Into as many parts as fill one wave, two or three.
  for (int waves = 1; waves <= parts_per_block; ++waves) {
    const double parts = std::min(std::floor(waves * blocks() * tiles_.value_parts / work.items), work.steps.longest);
    if (parts < 2) continue;
    schedule::Work split = work;
    split.items *= parts;
    split.steps = {work.steps.average / parts, std::ceil(work.steps.longest / parts)};
    split.item_microseconds += part_microseconds(batch, part);
    split.fixed_microseconds += combining_microseconds;
    const schedule::Estimate estimate = schedule::estimate(split, program_.target.multiprocessors);
    if (estimate.microseconds >= part.estimate.microseconds) continue;
    part.estimate = estimate;
    part.split = room;
  }
  const double reach =
      schedule::within_window(program_.form, {1, 1.0 * part.tile.queries, 1.0 * batch.kv.max_len}).keys;
  const bool could_gain = std::ceil(reach / part.tile.keys) * work.step_microseconds > 8 * combining_microseconds;
  if (could_gain && may_hide_long_rows(problem, work.items, longest_possible)) part.split = room;
}

abi::Splits SplitKv::lay_out(const abi::Grid& grid, const schedule::Part& part, Carver& plan) {
  if (part.split == 1) return {};
  return {plan.take<abi::TileRow>({grid.heads, part.split}), plan.take<abi::i32>({1}), part.split};
}

abi::Partials SplitKv::lay_out_partials(const Assignment& work, Carver& workspace) const {
  if (work.part.split == 1) return {};
  const std::int64_t tickets = work.part.split * copies_of(work.problem.batch, work.part);
  return {workspace.take<abi::PartialWeight>({tickets, tiles_.rows}),
          workspace.take<float>({tickets, tiles_.rows, program_.formats.value_dim})};
}

void SplitKv::cut_rows(const Assignment& work, const abi::Plan& plan, double step_microseconds, CUstream stream) const {
  const auto in_tiles = [&](double microseconds) { return static_cast<float>(microseconds / step_microseconds); };
  abi::SplitCosts costs{static_cast<abi::i32>(copies_of(work.problem.batch, work.part)), blocks(),
                        in_tiles(item_microseconds), in_tiles(part_microseconds(work.problem.batch, work.part)),
                        in_tiles(combining_microseconds)};
  // As if each part had a block to itself, and cost nothing.
  if (schedule::forces_split()) costs = {.copies = 1, .blocks = work.part.split, .item = 0, .part = 0, .combining = 0};
  kernels_->cut_rows.launch({.blocks = plan.grid.heads, .threads = abi::splitting_threads, .overlaps_previous = true},
                            stream, {&plan, &costs});
}

void SplitKv::combine(const abi::ForwardArguments& arguments, CUstream stream) const {
  kernels_->combine.launch({.blocks = std::int64_t{arguments.plan.splits.capacity} * arguments.work.copies,
                            .threads = abi::part_combining_threads,
                            .overlaps_previous = true},
                           stream, {&arguments});
}

}  // namespace maskl::cuda
