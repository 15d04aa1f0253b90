// How calls are scheduled on a GPU. These names may change in any release.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "maskl/maskl.hpp"

namespace maskl::experimental {

/// One kernel's share of a call.
struct ExplainedPart {
  bool is_backward = false;
  std::string kernel{};
  std::int64_t fewest_queries = 0, most_queries = 0;  ///< It takes the sequences with so many.
  std::string rows{}, keys{};                         ///< In words, how a tile gets them.
  std::int64_t split = 1;                             ///< The most parts into which the plan may cut its work.
  std::int64_t tile_queries = 0, tile_keys = 0;       ///< Of one head.
  bool visits_tiles = true;                           ///< False where keys are gathered from lists.
  double microseconds = 0;  ///< As the cost model expects, without seeing the contents of any tensor.
  std::string reason{};
  std::vector<std::string> rivals{};  ///< The other kernels that could run it, with their expected times.
};

struct Explanation {
  std::vector<ExplainedPart> parts{};
  std::vector<std::string> reads{};  ///< For each read of a table in the score, its class.
};

/// The schedule that such a call gets on the named GPU, which need not be present. The inputs are on the host, and no
/// tensor's data is read. Of the options, for_backward and batch_invariant apply.
MASKL_API Explanation explain(const Attention& attention, const Inputs& inputs, const RunOptions& options = {},
                              const std::string& arch = "sm_90a");

/// For tests and benchmarks: makes every later call in this process prefer the kernels whose names hold one of the
/// comma-separated words, and with the word "split" split whatever it can. Empty ends that. Plans made before must not
/// be used after.
MASKL_API void force_schedule(const std::string& words);

}  // namespace maskl::experimental
