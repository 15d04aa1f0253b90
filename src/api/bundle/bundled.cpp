#include "api/bundle/bundled.hpp"

#include <algorithm>

#include "backends/cuda/backend.hpp"
#include "backends/cuda/driver/images.hpp"
#include "core/fail.hpp"

namespace maskl::api {
namespace {

std::string text_of(const ParamType& type) {
  return type.is_tensor ? fmt::format("{}={}[{}]", type.name, name_of(type.dtype), type.rank)
                        : fmt::format("{}={}", type.name, name_of(type.dtype));
}

std::string text_of(const Signature& signature) {
  std::string text = signature.head_dim == 0 ? "a block mask"
                                             : fmt::format("{} of dim {} over {} {}", name_of(signature.dtype),
                                                           signature.head_dim, signature.paged ? "paged" : "contiguous",
                                                           name_of(signature.kv_dtype.value_or(signature.dtype)));
  if (signature.dropout) text += " with dropout";
  if (signature.backward) text += " with backward";
  for (const std::string& name : signature.d_params) text += " d_" + name;
  for (const ParamType& type : signature.params) text += " " + text_of(type);
  return text;
}

/// Whether an exported signature is for those tensors and gradients. A block mask reads none.
bool has_tensors(Signature exported, const Signature& wanted) {
  exported.device = wanted.device;
  exported.params = wanted.params;
  if (!wanted.backward) {
    exported.backward = false;
    exported.d_params.clear();
  }
  return wanted.head_dim == 0 || exported == wanted;
}

bool has_types(const Signature& exported, const std::vector<ParamType>& types) {
  return std::ranges::all_of(types,
                             [&](const ParamType& type) { return std::ranges::count(exported.params, type) > 0; });
}

const Signature* exported_for(const Bundled& bundled, const Signature& wanted, const std::vector<ParamType>& types) {
  for (const Signature& exported : bundled.signatures) {
    if (has_tensors(exported, wanted) && has_types(exported, types)) return &exported;
  }
  return nullptr;
}

template <class Sources>
void check(const Bundled& bundled, const Signature& signature, Sources sources) {
  if (signature.device == Device::cpu()) {
    if (bundled.options.allow_compiling) return;
    fail(ErrorCode::unavailable, "a bundle holds no code for the CPU, and this one was loaded without allow_compiling");
  }
  const auto is_there = [&](const std::string& source) { return cuda::is_bundled(source, signature.device); };
  const std::vector<std::string> needed = sources();
  const auto lacking = std::ranges::find_if_not(needed, is_there);
  if (lacking == needed.end()) return;
  if (bundled.options.allow_compiling && cuda::find_nvrtc().found) return;

  const char* obstacle = bundled.options.allow_compiling ? "NVRTC was not found" : "allow_compiling is off";
  if (const std::string cause = cuda::obstacle_to_bundled(*lacking, signature.device); !cause.empty()) {
    fail(ErrorCode::unavailable, "the bundle is too new for this machine, and {}: {}; then export it again", obstacle,
         cause);
  }
  if (exported_for(bundled, signature, signature.params) != nullptr) {
    fail(ErrorCode::unavailable,
         "the bundle's kernels for {} (by {}) are not for this GPU and this build of MaskL {}, and {}; export it again",
         text_of(signature), bundled.origin, version(), obstacle);
  }
  std::string held;
  for (const Signature& exported : bundled.signatures) held += "\n  " + text_of(exported);
  fail(ErrorCode::unavailable, "the bundle has no kernels for {}, and {}; export it again with those types. It has:{}",
       text_of(signature), obstacle, held);
}

}  // namespace

std::vector<ParamType> Bundled::completed(const runtime::KernelKey& key, std::vector<ParamType> types) const {
  const Signature* exported = exported_for(*this, runtime::signature_for(key, {}), types);
  if (exported == nullptr) return types;
  for (const Parameter& parameter : parameters) {
    const std::string& name = parameter.type.name;
    const auto type = std::ranges::find(exported->params, name, &ParamType::name);
    const bool is_bound = std::ranges::count(types, name, &ParamType::name) > 0;
    if (!is_bound && !parameter.in_mask && type != exported->params.end()) types.push_back(*type);
  }
  return types;
}

void Bundled::check_kernels(const passes::Optimised& program, const runtime::KernelKey& key,
                            const Signature& signature) const {
  check(*this, signature, [&] { return cuda::module_sources(program, key); });
}

void Bundled::check_block_masker(const ir::Program& mask, const Signature& signature) const {
  check(*this, signature, [&] { return std::vector{cuda::block_masker_source(passes::optimise(mask))}; });
}

}  // namespace maskl::api
