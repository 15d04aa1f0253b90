// What can be learnt without running anything: generated code and tile sizes.
#include <algorithm>
#include <iterator>

#include "backends/cuda/backend.hpp"
#include "backends/cuda/catalogue.hpp"
#include "backends/cuda/driver/images.hpp"
#include "backends/cuda/plan/orderer.hpp"
#include "compiler/schedule/override.hpp"
#include "compiler/schedule/reorder.hpp"
#include "runtime/in_order_backward.hpp"
#include "runtime/token_orders.hpp"

namespace maskl::cuda {
namespace {

/// Of the first module that has the kernel, unless another is forced.
std::string source_of(const passes::Optimised& program, const runtime::KernelKey& key,
                      const experimental::EmitOptions& options) {
  if (options.kernel == "plan") return Planner::source(ProgramData::of_mask(program));
  const Catalogue catalogue(program, key, Target::named(options.arch));
  std::string found;
  for (const DeferredModule* module : catalogue.all_modules(false)) {
    std::string source = module->source();
    if (source.find(fmt::format("maskl_{}(", options.kernel)) == std::string::npos) continue;
    // The source has its kernel's name in a comment.
    if (schedule::is_forced(source)) return source;
    if (found.empty()) found = std::move(source);
  }
  if (!found.empty()) return found;
  fail(ErrorCode::unsupported, "{} has no {} kernel for these types and dims", options.arch, options.kernel);
}

std::vector<std::string> sources_in_order(const passes::Optimised& program, const runtime::KernelKey& key,
                                          const std::string& arch) {
  const Catalogue catalogue(program, key, Target::of(arch, key.device));
  std::vector<std::string> sources;
  for (const DeferredModule* module : catalogue.all_modules(key.backward || program.derivatives)) {
    sources.push_back(module->source());
  }
  return sources;
}

}  // namespace

std::vector<std::string> module_sources(const passes::Optimised& program, const runtime::KernelKey& key,
                                        const std::string& arch) {
  std::vector<std::string> sources = sources_in_order(program, key, arch);
  const std::optional<schedule::OrderForm> form = runtime::order_form_of(program, key);
  if (!form || runtime::stores_a_gradient(program)) return sources;
  const passes::Optimised reordered = schedule::reorder(*form, program.derivatives ? &key.d_params : nullptr);
  std::ranges::move(sources_in_order(reordered, runtime::reordered_key(key, *form), arch), std::back_inserter(sources));
  sources.push_back(ordering_source(*form));
  return sources;
}

std::string emit(const passes::Optimised& program, const runtime::KernelKey& key,
                 const experimental::EmitOptions& options) {
  const std::optional<schedule::OrderForm> form =
      schedule::is_forced("reorder") ? runtime::order_form_of(program, key) : std::nullopt;
  const std::vector<std::string>* d_params = program.derivatives ? &options.signature.d_params : nullptr;
  std::string source = form ? source_of(schedule::reorder(*form, d_params), runtime::reordered_key(key, *form), options)
                            : source_of(program, key, options);
  if (options.format == experimental::Format::ptx) return compile(source, options.arch).ptx;
  if (options.format == experimental::Format::cubin) {
    const std::shared_ptr<const Image> image = cached_image(source, options.arch);
    warn_if_serialised(*image);
    return image->bytes;
  }
  return source;
}

}  // namespace maskl::cuda

std::vector<std::string> maskl::experimental::explain_tiles(const std::string& arch) {
  const cuda::Target target = cuda::Target::of(arch, Device::cuda());
  std::vector<std::string> lines{
      fmt::format("for {}, with {} KiB of shared memory a block and the instructions of sm_{}", target.arch,
                  target.shared_bytes >> 10, target.instruction_set)};
  ir::Program dense;
  dense.mask = dense.graph.boolean(true);
  dense.score = dense.graph.var(ir::Var::Score);
  const passes::Optimised program = passes::optimise(dense);
  for (const int dim : {64, 128, 256}) {
    const cuda::Catalogue catalogue(program, {.dtype = DType::f16, .head_dim = dim, .value_dim = dim}, target);
    const auto add = [&](const auto& kernels) {
      for (const auto& kernel : kernels) lines.push_back(fmt::format("dim {:3}: {}", dim, kernel->name()));
    };
    add(catalogue.forward());
    add(catalogue.backward());
  }
  return lines;
}
