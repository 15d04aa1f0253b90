// What the modules of all attention kernels have in common.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/codegen/program_data.hpp"
#include "backends/cuda/driver/module.hpp"
#include "backends/cuda/families/tiles.hpp"

namespace maskl::cuda {

Demands demands_of(const Formats& formats, const ProgramData& mask, const ProgramData& score);

/// What is compiled into one attention kernel, besides the mask and the score. kernels/ calls it Config.
struct KernelConfig {
  Pass pass;
  Formats formats;
  Tiles tiles;
  Target target;
  Demands demands;

  /// Throws `unsupported` if no kernel fits.
  static KernelConfig choose(Pass pass, const Formats& formats, const Target& target, Demands demands);

  bool is_hopper() const { return tiles.family == Family::hopper; }
};

struct AttentionModule {
  std::vector<std::string_view> includes;
  std::string config{};  ///< The members of Config that this kernel alone has.
  std::string entries;
  bool fills_score_tables = false;
};

std::string attention_source(const KernelConfig& config, AttentionModule module, const ProgramData& mask,
                             const ProgramData& score);

/// For kernels that need Config, but neither the mask nor the score.
std::string plain_source(const KernelConfig& config, const AttentionModule& module);

/// maskl_NAME(arguments, mask, score), which calls NAME_kernel<Config, Mask, Score>.
std::string attention_entry(const char* name, const char* arguments, const Tiles& tiles);

/// What an attention kernel is launched with, besides the caller's tensors.
struct Bindings {
  const void* mask;
  const void* score;
  CUstream stream;
};

}  // namespace maskl::cuda
