// The source of a module that instantiates an attention kernel.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/families/device_program.hpp"
#include "backends/cuda/families/tiles.hpp"

namespace maskl::cuda {

struct AttentionModule {
  std::string_view title;  ///< For a comment.
  Tiles tiles;
  std::vector<std::string_view> includes;
  std::string config{};  ///< The members of Config that this kernel alone has.
  std::string entries;
  bool fills_score_tables = false;
  bool loads_table_tile = false;
};

/// Config, Mask and Score, then the entries. `score` is the program's, with or without derivatives.
std::string attention_source(const DeviceProgram& program, const ProgramData& score, AttentionModule module);

/// For kernels that need Config, but neither the mask nor the score. All masks share them.
std::string plain_source(const DeviceProgram& program, const AttentionModule& module);

/// maskl_NAME(arguments, mask, score), which calls NAME_kernel<Config, Mask, Score>.
std::string attention_entry(const char* name, const char* arguments, const Tiles& tiles);
/// maskl_NAME(arguments), which calls NAME_kernel<Config>.
std::string plain_entry(const char* name, const char* arguments, int threads, int resident_blocks = 1);

}  // namespace maskl::cuda
