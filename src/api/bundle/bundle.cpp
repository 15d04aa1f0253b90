#include <algorithm>
#include <set>

#include "api/bundle/format.hpp"
#include "api/state.hpp"
#include "backends/cuda/auxiliary/merge.hpp"
#include "backends/cuda/backend.hpp"
#include "backends/cuda/driver/images.hpp"
#include "core/fail.hpp"
#include "runtime/arguments/layout.hpp"

namespace maskl {
namespace {

/// Of every module that calls with this key can load.
std::vector<std::string> sources_for(const api::Variant& variant, const runtime::KernelKey& key,
                                     const std::string& arch) {
  std::vector<std::string> sources = cuda::module_sources(passes::optimise(variant.program()), key, arch);
  if (key.backward) {
    const passes::ParameterSet wanted = api::differentiable_set(variant.parameters(), key.d_params);
    const passes::Optimised derived = passes::optimise(variant.program(), {.backward = wanted});
    std::ranges::move(cuda::module_sources(derived, key, arch), std::back_inserter(sources));
  }
  sources.push_back(cuda::block_masker_source(passes::optimise(variant.without_score())));
  sources.emplace_back(cuda::merge_source);
  return sources;
}

}  // namespace

std::string export_bundle(const Attention& attention, const std::vector<Signature>& signatures,
                          const ExportOptions& options) {
  if (signatures.empty()) fail(ErrorCode::argument, "a bundle needs at least one signature");
  std::set<std::string> archs;
  for (const std::string& name : options.archs) archs.insert(cuda::arch_of_gpus(name));
  if (archs.empty()) archs.insert("sm_90a");
  api::BundleContents contents{.source = attention.source(), .origin = fmt::format("MaskL {} for", version())};
  for (const std::string& arch : archs) contents.origin += " " + arch;
  for (Signature given : signatures) {
    given.device = Device::cuda();
    const api::Variant& variant = detail::Access::state_of(attention).variants.find(given);
    const runtime::KernelKey key =
        given.backward ? variant.backward_key(api::differentiable_set(variant.parameters(), given.d_params))
                       : variant.key();
    const Signature signature = variant.signature(key);
    const auto is_same = [&](const Signature& known) {
      return known == signature &&
             std::ranges::equal(known.params, signature.params, {}, &ParamType::row_length, &ParamType::row_length);
    };
    if (std::ranges::any_of(contents.signatures, is_same)) continue;
    contents.signatures.push_back(signature);
    for (const std::string& arch : archs) {
      contents.images_by_tag.merge(cuda::images_of(sources_for(variant, key, arch), arch));
    }
  }
  return api::write_bundle(contents);
}

Bundle load_bundle(std::string_view bytes, const LoadOptions& options) {
  const api::BundleContents contents = api::read_bundle(bytes);
  for (const Signature& signature : contents.signatures) runtime::key_of(signature);  // For its errors.
  const api::Bundled bundled{contents.signatures, compile(contents.source).parameters(), options, contents.origin};
  cuda::add_bundled_images(contents.images_by_tag);
  return {detail::Access::attention(std::make_shared<detail::AttentionState>(contents.source, bundled)),
          contents.signatures};
}

}  // namespace maskl
