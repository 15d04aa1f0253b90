// masklc export: a bundle of kernels, for machines without NVRTC.
#include <algorithm>

#include "commands.hpp"
#include "console.hpp"
#include "failure.hpp"
#include "files.hpp"
#include "problem.hpp"

namespace masklc {
namespace {

using maskl::DType;
using maskl::ParamType;

/// As --type spells it: "i64" for a host scalar, and "i32[2]" for a tensor of rank 2.
std::string spelling_of(const ParamType& type) {
  return fmt::format("{}={}{}", type.name, name_of(type.dtype), type.is_tensor ? fmt::format("[{}]", type.rank) : "");
}

ParamType parse_type(const std::string& given) {
  const std::string name = given.substr(0, given.find('='));
  for (int dtype = 0; dtype < static_cast<int>(DType::e4m3); ++dtype) {
    for (int rank = -1; rank <= maskl::Tensor::max_rank; ++rank) {
      ParamType type{name, static_cast<DType>(dtype), std::max(rank, 0), rank >= 0};
      if (spelling_of(type) == given) return type;
    }
  }
  fail<UsageError>(
      "--type takes NAME=DTYPE[RANK] for a tensor, as in doc=i32[2], or NAME=DTYPE for a host scalar, not '{}'", given);
}

std::string description_of(const maskl::Signature& signature) {
  return fmt::format("{} of dim {} over {} {}{}{}", name_of(signature.dtype), signature.head_dim,
                     signature.paged ? "paged" : "contiguous", name_of(signature.kv_dtype.value_or(signature.dtype)),
                     signature.dropout ? " with dropout" : "", signature.backward ? " with backward" : "");
}

/// Those that are given, and for the rest what their use suggests.
std::vector<ParamType> parameter_types(const Program& program, const Options& options) {
  std::vector<ParamType> types = program.bound_types();
  for (const std::string& given : options.types) types.push_back(parse_type(given));
  for (const maskl::Parameter& parameter : maskl::experimental::describe(program.attention, types).parameters) {
    if (std::ranges::count(types, parameter.type.name, &ParamType::name) == 0) types.push_back(parameter.type);
  }
  return types;
}

}  // namespace

Report export_bundle(const Options& options) {
  if (options.output.empty()) fail<UsageError>("name a file for the bundle with -o");
  if (!options.d_params.empty() && !options.backward) fail<UsageError>("--gradient needs --backward");
  const Program program(options);
  const Sizes sizes = sizes_of(options, 0);
  const DType dtype = options.dtype.value_or(DType::bf16);
  const DType kv_dtype = options.kv_dtype.value_or(dtype);
  const std::vector<ParamType> types = parameter_types(program, options);

  Report report;
  std::vector<maskl::Signature> signatures;
  std::vector<std::string> described;
  for (const bool paged : {false, true}) {
    if (options.paged.value_or(paged && !options.backward) != paged) continue;
    signatures.push_back({.dtype = dtype,
                          .head_dim = static_cast<int>(sizes.head_dim),
                          .value_dim = static_cast<int>(sizes.value_dim),
                          .kv_dtype = kv_dtype,
                          .paged = paged,
                          .params = types,
                          .dropout = options.dropout > 0,
                          .backward = options.backward,
                          .d_params = options.d_params});
    described.push_back(description_of(signatures.back()));
    report.line("signature", "{}", described.back());
  }
  report.set("signatures", described);
  described.clear();
  for (const ParamType& type : types) report.line("type", "{}", described.emplace_back(spelling_of(type)));
  report.set("types", described);

  const Progress progress("compiling");
  write_file(options.output, maskl::export_bundle(program.attention, signatures, {options.archs}));
  report.set("output", options.output);
  return report;
}

}  // namespace masklc
