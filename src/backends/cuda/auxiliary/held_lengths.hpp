// The kernel that copies a batch's lengths into a plan that was made for a capacity.
#pragma once

#include <array>
#include <string>

#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/driver/module.hpp"
#include "runtime/held_lengths.hpp"

namespace maskl::cuda {

class LengthHolder {
 public:
  static std::string source() {
    return emit_file(std::array<std::string_view, 1>{"auxiliary/held_lengths.cuh"},
                     emit_entry("maskl_hold", abi::holding_threads, std::array<std::string, 1>{"HoldArguments args"},
                                "hold_kernel(args)"));
  }
  static LengthHolder in(const Module& module, const Gpu& /*gpu*/) { return LengthHolder(module); }

  void launch(const runtime::Problem& problem, CUstream stream) const {
    const abi::HoldArguments arguments = runtime::holding_of(problem);
    kernel_.launch({.threads = abi::holding_threads}, stream, {&arguments});
  }

 private:
  explicit LengthHolder(const Module& module) : kernel_(module.kernel("maskl_hold")) {}

  Kernel kernel_;
};

}  // namespace maskl::cuda
