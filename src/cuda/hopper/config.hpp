// The choices that shape the Hopper forward kernel. They follow from the IR and from shapes.
#pragma once

#include <cstdint>
#include <string>

#include "cuda/attention_module.hpp"
#include "cuda/plan_layout.hpp"

namespace maskl::cuda {

/// What is compiled in. kernels/hopper calls it Config.
struct ForwardConfig {
  Formats formats;
  int warpgroups;  ///< That compute, 64 rows each. Scores share plans, so it does not depend on the score.
  bool q_in_registers;
  int q_stages;
  int kv_stages;
  bool takes_turns;
  int most_heads_per_tile;
  std::int64_t l2_bytes;
  std::string extra;

  static ForwardConfig choose(const Formats& formats, const ProgramData& score);

  int tile_rows() const { return 64 * warpgroups; }
  int threads() const { return 128 * (warpgroups + 1); }
  int shared_bytes() const;
  std::string declaration() const;
};

int heads_per_tile(const ForwardConfig& config, const abi::Batch& batch, ir::Uses mask_uses);

}  // namespace maskl::cuda
