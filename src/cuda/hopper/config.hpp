// The choices that shape the Hopper forward kernel and its schedule. They follow from the IR and from shapes.
#pragma once

#include <cstdint>
#include <string>

#include "cuda/attention_module.hpp"
#include "cuda/plan_layout.hpp"

namespace maskl::cuda {

/// What is compiled in. kernels/hopper calls it Config.
struct ForwardConfig {
  Formats formats;
  int warpgroups;  ///< That compute, 64 rows each.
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

/// How one call's work is cut into items and ordered. abi::ForwardArguments explains the names.
struct ForwardSchedule {
  int heads_per_tile;
  int section_rows;
  int copies;
  int copies_per_run;
  std::uint32_t items;
};

int heads_per_tile(const ForwardConfig& config, const abi::Batch& batch, ir::Uses mask_uses);
ForwardSchedule schedule_for(const ForwardConfig& config, const abi::Grid& grid);

}  // namespace maskl::cuda
