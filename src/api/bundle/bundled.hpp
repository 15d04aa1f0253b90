// How an Attention that was loaded from a bundle differs from a compiled one.
#pragma once

#include <string>
#include <vector>

#include "compiler/passes/pipeline.hpp"
#include "maskl/maskl.hpp"
#include "runtime/kernel_key.hpp"

namespace maskl::api {

struct Bundled {
  /// Planning may leave the score's parameters unbound. They get the types of an exported signature, if one fits.
  std::vector<ParamType> completed(const runtime::KernelKey& key, std::vector<ParamType> types) const;

  /// Both fail, saying what to export, if the machine code is not in a bundle and cannot or may not be compiled.
  void check_kernels(const passes::Optimised& program, const runtime::KernelKey& key, const Signature& signature) const;
  void check_block_masker(const ir::Program& mask, const Signature& signature) const;

  std::vector<Signature> signatures;
  std::vector<Parameter> parameters;
  LoadOptions options;
  std::string origin;
};

}  // namespace maskl::api
