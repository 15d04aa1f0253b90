#include "backends/cuda/audit/search.hpp"

#include <algorithm>

#include "backends/cuda/audit/source.hpp"

namespace maskl::cuda {
namespace {

/// Reused, so that a call allocates nothing.
thread_local std::vector<std::uint64_t> data_words;

/// Tiles grow until their words are few, since every plan or workspace that may need a search has room for one.
TileShape tile_for(const abi::Batch& batch, Planes planes) {
  constexpr std::int64_t most_words = 1 << 15;
  const std::int64_t queries = abi::tokens_in(batch.q, planes.sequences) * planes.heads;
  std::int64_t side = abi::tile_keys;
  const auto spans = [&] { return ceil_div(batch.kv.max_len, side * abi::span_tiles); };
  while (spans() > 1 && std::max(queries / side, std::int64_t{planes.sequences} * planes.heads) > most_words / spans())
    side *= 2;
  return {std::min<std::int64_t>(side, batch.q.max_len), side};
}

}  // namespace

DeviceSearch::Compiled::Compiled(const ir::Program& program)
    : optimised(passes::optimise(program)), mask(ProgramData::of_mask(optimised)), traits(traits_of(mask)) {}

DeviceSearch::DeviceSearch(const ir::Graph& graph, ir::Id mask, std::optional<ir::Id> score)
    : ReadSearch(graph, mask, score),
      planner_([this] { return Planner::source(compiled().mask); },
               [this](const Module& module, const Gpu& gpu) { return Planner(module, compiled().mask, gpu); }),
      verdicts_(verdicts_source, [](const Module& module, const Gpu&) { return module.kernel("maskl_verdicts"); }) {}

const DeviceSearch::Compiled& DeviceSearch::compiled() const {
  return compiled_.get([&] { return std::make_unique<Compiled>(program()); });
}

abi::Plan DeviceSearch::lay_out(const runtime::Problem& problem, ir::Uses uses, Carver& memory) const {
  MaskTraits traits = compiled().traits;
  const TileShape tile = tile_for(problem.batch, Planes::of(problem.batch, traits.uses));
  traits.uses &= uses;
  compiled().mask.pack(problem, memory, data_words);
  return lay_out_plan(problem.batch, traits, tile, false, memory);
}

void DeviceSearch::reserve(const runtime::Problem& problem, Carver& memory) const {
  lay_out(problem, compiled().traits.uses, memory);
}

void DeviceSearch::launch(const runtime::Problem& problem, const Need& need, Carver& memory, abi::Verdict* verdicts,
                          CUstream stream) const {
  const abi::VerdictArguments arguments{lay_out(problem, need.uses, memory), verdicts, need.subject + 1};
  planner_->launch(arguments.bad_pairs, data_words.data(), stream);
  verdicts_->launch({.blocks = ceil_div(arguments.bad_pairs.grid.sequences, abi::audit_warps),
                     .threads = abi::audit_warps * abi::warp_size,
                     .overlaps_previous = true},
                    stream, {&arguments});
}

}  // namespace maskl::cuda
