#include "backends/cuda/families/device_program.hpp"

#include "backends/cuda/codegen/program.hpp"

namespace maskl::cuda {
namespace {

Deferred<Planner> planner_of(const ProgramData& mask, bool transposed) {
  return {[&mask, transposed] { return Planner::source(mask, transposed); },
          [&mask](const Module& module, const Gpu& gpu) { return Planner(module, mask, gpu); }};
}

}  // namespace

DeviceProgram::DeviceProgram(const passes::Optimised& program, const runtime::KernelKey& key, Target chosen)
    : optimised(program),
      device(key.device),
      target(std::move(chosen)),
      formats(Formats::of(key)),
      mask(ProgramData::of_mask(program)),
      score(ProgramData::of_score(program)),
      traits(traits_of(mask)),
      form(schedule::form_of(program.graph, program.mask)),
      table_tile(tile_read_of(score)),
      planner(planner_of(mask, false)),
      transposed_planner(planner_of(mask, true)) {
  if (program.derivatives) derived_score.emplace(ProgramData::of_score(program, true));
}

std::int64_t DeviceProgram::window_keys(std::span<const Value* const> arguments) const {
  if (form.window_scalars.empty()) return form.window_keys;
  thread_local std::vector<std::int64_t> key;
  key.clear();
  for (const std::size_t index : form.window_scalars) {
    const auto* on_host = std::get_if<std::int64_t>(&arguments[index]->held);
    if (on_host == nullptr) return 0;
    key.push_back(*on_host);
  }
  return windows_.get(key, [&] { return schedule::window_keys_of(optimised.graph, optimised.mask.value, arguments); });
}

}  // namespace maskl::cuda
