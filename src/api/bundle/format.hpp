// The bytes of a bundle, as docs/bundles.md specifies them. Every later release must read what this one writes.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/driver/images.hpp"
#include "maskl/maskl.hpp"

namespace maskl::api {

struct BundleContents {
  Source source{};
  std::vector<Signature> signatures{};  ///< With their defaults filled in.
  cuda::ImagesByTag images_by_tag{};
  std::string origin{};  ///< In words: which release exported it, for which GPUs.
};

std::string write_bundle(const BundleContents& contents);
/// Takes any bytes, and touches nothing outside its result. It neither parses the source nor looks into the images.
BundleContents read_bundle(std::string_view bytes);

}  // namespace maskl::api
