// The Hopper forward kernel: its source, and its launch.
#pragma once

#include <string>

#include "cuda/hopper/config.hpp"
#include "cuda/planner.hpp"

namespace maskl::cuda {

/// A GPU that no attention kernel serves is an `unsupported` error.
const Gpu& attention_gpu(Device device);

/// What an attention kernel is launched with, besides the caller's tensors.
struct Bindings {
  const void* mask;
  const void* score;
  CUstream stream;
};

class HopperForward {
 public:
  static std::string source(const ForwardConfig& config, const ProgramData& mask, const ProgramData& score);

  /// The index of the stream's ticket counter, or -1 if a launch on it needs a counter in its workspace: a captured
  /// launch may be replayed on any stream.
  static int counter_index(CUstream stream);

  /// Compiles and loads. A context of the GPU must be current.
  HopperForward(const ForwardConfig& config, const ProgramData& mask, const ProgramData& score, const Gpu& gpu);

  const TableKernels& score_tables() const { return score_tables_; }

  /// `counter` is used, and cleared first, when `counter_index` is -1.
  void launch(const abi::Plan& plan, const runtime::Operands& operands, const Bindings& bindings, int counter_index,
              abi::u32* counter) const;

 private:
  ForwardConfig config_;
  const Gpu& gpu_;
  Module module_;
  TableKernels score_tables_;
  Kernel kernel_;
};

}  // namespace maskl::cuda
