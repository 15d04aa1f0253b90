#include "backends/cuda/driver/deferred.hpp"

#include <algorithm>

#include "backends/cuda/driver/images.hpp"

namespace maskl::cuda {

void load_missing(const ModuleList& modules, const Gpu& gpu) {
  ModuleList missing;
  std::vector<std::string> sources;
  for (const DeferredModule* module : modules) {
    if (module->is_loaded() || std::ranges::find(missing, module) != missing.end()) continue;
    missing.push_back(module);
    sources.push_back(module->source());
  }
  if (missing.empty()) return;
  images_of(sources, gpu.arch());
  for (std::size_t i = 0; i < missing.size(); ++i) missing[i]->load(sources[i], gpu);
}

}  // namespace maskl::cuda
