// What the modules of all attention kernels have in common.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "cuda/platform/module.hpp"
#include "cuda/program_data.hpp"

namespace maskl::cuda {

/// A GPU that no attention kernel serves is an `unsupported` error.
const Gpu& attention_gpu(Device device);

/// What of a signature is compiled into every attention kernel.
struct Formats {
  DType dtype;
  DType kv_dtype;
  int head_dim;
  bool paged;
  bool dropout;

  /// A signature that no kernel serves is an `unsupported` error.
  static Formats of(const Signature& signature);
};

struct AttentionModule {
  Formats formats;
  std::vector<std::string_view> includes;
  std::string config;  ///< The members of Config besides the formats.
  std::string entries;
  bool fills_score_tables = false;
};

std::string attention_source(AttentionModule module, const ProgramData& mask, const ProgramData& score);

/// maskl_NAME(arguments, mask, score), which calls NAME_kernel<Config, Mask, Score>.
std::string attention_entry(const char* name, const char* arguments, int threads, int blocks_per_multiprocessor);

/// What an attention kernel is launched with, besides the caller's tensors.
struct Bindings {
  const void* mask;
  const void* score;
  CUstream stream;
};

}  // namespace maskl::cuda
