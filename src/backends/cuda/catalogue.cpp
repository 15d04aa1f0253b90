#include "backends/cuda/catalogue.hpp"

#include <algorithm>
#include <tuple>

#include "backends/cuda/auxiliary/parameter_sums.hpp"
#include "backends/cuda/auxiliary/staging.hpp"
#include "backends/cuda/auxiliary/table_copy.hpp"
#include "backends/cuda/families/list.hpp"
#include "compiler/schedule/override.hpp"

namespace maskl::cuda {
namespace {

[[noreturn]] void refuse(std::string_view pass, const DeviceProgram& program) {
  const Formats& formats = program.formats;
  fail(ErrorCode::unsupported, "no {} kernel for {} at dims {} and {} fits in {} KiB of shared memory{}", pass,
       name_of(formats.dtype), formats.head_dim, formats.value_dim, program.target.shared_bytes >> 10,
       formats.dtype == DType::f32 ? "; f16 would" : "");
}

/// Where a batch of unknown lengths is cut in two: at the queries whose heads fill one tile of the decoding kernel.
int few_queries(const abi::Batch& batch, const DeviceProgram& program) {
  constexpr int tile_rows = 64;
  constexpr int fewest = 4;
  if ((program.traits.uses & ir::uses_h) != 0) return abi::max_decode_queries;
  return std::clamp(tile_rows / (batch.heads / batch.kv_heads), fewest, abi::max_decode_queries);
}

template <class Kernels>
std::optional<schedule::Part> cheapest(const Kernels& kernels, const runtime::Problem& problem,
                                       schedule::QueryCounts queries, int box_tokens = 0) {
  const auto rank = [&](const schedule::Part& part) {
    // Boxes were chosen for the tile that they fill, and with more knowledge of the mask than a kernel has.
    const bool misses_box =
        box_tokens != 0 && (part.tile.queries * part.packed_heads != box_tokens || part.tile.keys > box_tokens);
    return std::tuple(!schedule::is_forced(kernels[part.kernel]->name()), misses_box,
                      part.estimate.microseconds - part.estimate.spared_microseconds);
  };
  std::optional<schedule::Part> best;
  for (std::size_t i = 0; i < kernels.size(); ++i) {
    std::optional<schedule::Part> part = kernels[i]->propose(problem, queries);
    if (!part) continue;
    part->kernel = i;
    if (!best || rank(*part) < rank(*best)) best = part;
  }
  return best;
}

}  // namespace

Catalogue::Catalogue(const passes::Optimised& optimised, const runtime::KernelKey& key, Target target)
    : score_tables([this] { return TableKernels::source(program_.score); },
                   [this](const Module& module, const Gpu&) { return TableKernels(module, program_.score); }),
      restride(Staging::source, Staging::kernel_in),
      copy_table(TableCopy::source, TableCopy::kernel_in),
      round_sums(ParameterSums::source, ParameterSums::kernel_in),
      program_(optimised, key, std::move(target)) {
  for (const KernelFamily& family : kernel_families()) {
    // A reordered program has long rows of many queries, which the first family that fits serves best.
    const auto is_wanted = [&](const auto& kernels) {
      return !program_.formats.ordered || (family.takes_ordered_rows && kernels.empty());
    };
    if (family.add_forward != nullptr && is_wanted(forward_)) family.add_forward(program_, forward_);
    if (family.add_backward != nullptr && is_wanted(backward_)) family.add_backward(program_, backward_);
  }
  if (program_.formats.has_scaled_rows) {
    std::erase_if(forward_, [](const auto& kernel) { return !kernel->reads_scaled_rows(); });
  }
  if (forward_.empty()) refuse("forward", program_);
}

const BackwardKernels& Catalogue::backward() const {
  if (backward_.empty()) refuse("backward", program_);
  return backward_;
}

schedule::Schedule Catalogue::choose(const runtime::Problem& problem) const {
  const int box_tokens = problem.box_tokens;
  const auto part_for = [&](schedule::QueryCounts queries) {
    const std::optional<schedule::Part> part = cheapest(forward_, problem, queries, box_tokens);
    if (!part) refuse("forward", program_);
    return *part;
  };
  const abi::Axis& q = problem.batch.q;
  const int few = few_queries(problem.batch, program_);
  schedule::Schedule chosen;
  if ((q.starts == nullptr && q.used == nullptr) || q.max_len <= few) {
    chosen.add_forward(part_for({1, q.max_len}));
  } else {
    const schedule::Part of_many = part_for({few + 1, q.max_len});
    const schedule::Part of_few = part_for({1, few});
    chosen.add_forward(of_many.kernel == of_few.kernel ? part_for({1, q.max_len}) : of_many);
    if (of_many.kernel != of_few.kernel) chosen.add_forward(of_few);
  }
  if (problem.for_backward) chosen.backward = choose_backward(problem);
  return chosen;
}

schedule::Part Catalogue::choose_backward(const runtime::Problem& problem) const {
  const std::optional<schedule::Part> part = cheapest(backward(), problem, {1, problem.batch.q.max_len});
  if (!part) refuse("backward", program_);
  return *part;
}

ModuleList Catalogue::all_modules(bool plans_backward) const {
  ModuleList found;
  if (program_.derived_score) {
    for (const auto& kernel : backward()) kernel->add_launch_modules(nullptr, found);
    if (ParameterSums::may_round(*program_.derived_score, true)) found.push_back(&round_sums);
  } else {
    for (const auto& kernel : forward_) {
      kernel->add_launch_modules(nullptr, found);
      kernel->add_plan_modules(nullptr, found);
    }
    if (program_.score.has_tables()) found.push_back(&score_tables);
    found.push_back(&holder);
  }
  if (plans_backward) {
    for (const auto& kernel : backward()) kernel->add_plan_modules(nullptr, found);
  }
  found.push_back(&restride);
  if (program_.table_tile) found.push_back(&copy_table);
  audit_.add_all_modules(found);
  ModuleList distinct;
  for (const DeferredModule* module : found) {
    if (std::ranges::find(distinct, module) == distinct.end()) distinct.push_back(module);
  }
  return distinct;
}

}  // namespace maskl::cuda
