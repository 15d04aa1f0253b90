// The explain command: the schedule that a call would get on a GPU, which need not be present.
#include <algorithm>
#include <cmath>

#include "commands.hpp"
#include "console.hpp"
#include "density.hpp"
#include "maskl/experimental_schedules.hpp"

namespace masklc {
namespace {

using maskl::experimental::ExplainedPart;

/// The inputs are on the host, and have the types that a GPU would get.
Call host_call(const Problem& problem) {
  return {problem, maskl::Device::cpu(), problem.options.dtype.value_or(maskl::DType::bf16)};
}

void add_choice(Report& report, const std::string& path, const ExplainedPart& part) {
  const std::string pass = part.is_backward ? "backward" : "forward";
  report.line(pass, "{}", part.kernel);
  report.line("  sequences", "those with {} to {} queries", part.fewest_queries, part.most_queries);
  report.line("  rows", "{}", part.rows);
  report.line("  keys", "{}", part.keys);
  report.line("  split", "{}", part.split > 1 ? fmt::format("into at most {}", part.split) : "none");
  report.line("  why", "{}", part.reason);
  for (const std::string& rival : part.rivals) report.line("  rival", "{}", rival);
  report.set(path + "pass", pass);
  report.set(path + "kernel", part.kernel);
  report.set(path + "queries", Shape{part.fewest_queries, part.most_queries});
  report.set(path + "rows", part.rows);
  report.set(path + "keys", part.keys);
  report.set(path + "split", part.split);
  report.set(path + "tile", Shape{part.tile_queries, part.tile_keys});
  report.set(path + "expected_us", part.microseconds);
  report.set(path + "reason", part.reason);
  report.set(path + "rivals", part.rivals);
}

/// What the mask wastes is told apart from what hangs over the sequences' ends.
void add_kept_share(Report& report, const std::string& path, const ExplainedPart& part, const Problem& problem) {
  report.set(path + "visits_tiles", part.visits_tiles);
  if (!part.visits_tiles) {
    report.line("  kept", "not counted: keys are {}, so its tiles are not the mask's", part.keys);
    return;
  }
  Call call = host_call(problem);
  call.keep_sequences(part.fewest_queries, part.most_queries);
  const Extent tile{part.tile_queries, part.tile_keys};
  const maskl::BlockMask mask = call.block_mask(tile);
  const std::int64_t stored = std::ssize(mask.blocks) - std::ranges::count(mask.blocks, maskl::Block::empty);
  const std::int64_t copies = problem.sizes.batch * problem.sizes.heads / (mask.batch * mask.heads);
  report.set(path + "visited_tiles", stored * copies);
  if (stored == 0) {
    report.line("  visits", "no tile");
    return;
  }
  const Progress progress("counting kept pairs");
  const Density density = density_of(call, mask, tile);
  const double share = density.kept_pairs / density.visited_pairs;
  const double filled = density.visited_pairs / static_cast<double>(stored * tile.rows * tile.columns);
  report.line("  visits", "{} tiles of {} x {}, whose area is {} within the sequences", stored * copies, tile.rows,
              tile.columns, percent(filled));
  report.line("  kept", "{} of the visited pairs{}", percent(share),
              density.is_exact ? "" : " (partial tiles sampled)");
  report.set(path + "within_sequences", filled);
  report.set(path + "kept_pairs", static_cast<std::int64_t>(std::llround(density.kept_pairs)) * copies);
  report.set(path + "kept_share", share);
  report.set(path + "kept_is_exact", density.is_exact);
}

}  // namespace

Report explain(const Options& options) {
  constexpr std::int64_t default_length = 4096;
  const Problem problem(options, sizes_of(options, default_length));
  const Call call = host_call(problem);
  const maskl::experimental::Explanation explanation =
      maskl::experimental::explain(problem.program.attention, call.inputs, call.run_options, options.emit.arch);

  Report report;
  call.describe(report, options.emit.arch);
  report.set("parts", std::vector<std::string>{});
  for (std::size_t index = 0; index < explanation.parts.size(); ++index) {
    const std::string path = fmt::format("parts/{}/", index);
    add_choice(report, path, explanation.parts[index]);
    add_kept_share(report, path, explanation.parts[index], problem);
  }
  for (const std::string& read : explanation.reads) report.line("score reads", "{}", read);
  report.set("reads", explanation.reads);
  return report;
}

}  // namespace masklc
