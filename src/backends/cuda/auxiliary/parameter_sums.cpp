#include "backends/cuda/auxiliary/parameter_sums.hpp"

#include "backends/cuda/codegen/program.hpp"

namespace maskl::cuda {
namespace {

constexpr int rounding_threads = 256;

void clear_words(const void* address, std::int64_t words, CUstream stream) {
  if (words > 0) check(driver().MemsetD32Async(address_of(address), 0, words, stream), "clear a gradient");
}

}  // namespace

std::string ParameterSums::source() {
  return emit_file(std::array<std::string_view, 1>{"language/exact_sums.cuh"},
                   emit_entry("maskl_round_sums", rounding_threads,
                              std::array<std::string, 1>{"RoundingArguments args"}, "round_sums_kernel(args)"));
}

ParameterSums::ParameterSums(const ProgramData& score, const runtime::Problem& problem,
                             const runtime::GradientOperands& gradients, Carver& workspace)
    : score_(score), problem_(problem), gradients_(gradients), addresses_(gradients.d_params) {
  if (!gradients.deterministic) return;
  for (const std::size_t parameter : score.differentiated()) exact_count_ += elements_of(parameter);
  if (exact_count_ == 0) return;
  exact_ = {workspace.take<float>({exact_count_}), workspace.take<abi::u64>({exact_count_, abi::exact_digits})};
  // By address, since a workspace that is only being measured is null.
  std::uintptr_t next = address_of(exact_.floats);
  for (const std::size_t parameter : score.differentiated()) {
    addresses_[parameter] = reinterpret_cast<float*>(next);
    next += elements_of(parameter) * sizeof(float);
  }
}

std::int64_t ParameterSums::elements_of(std::size_t parameter) const {
  const auto* tensor = std::get_if<Tensor>(&problem_.arguments[parameter]->held);
  return tensor != nullptr ? tensor->elements() : 1;
}

void ParameterSums::clear(CUstream stream) const {
  for (std::size_t parameter = 0; parameter < problem_.arguments.size(); ++parameter) {
    if (const float* gradient = gradients_.d_params[parameter]) clear_words(gradient, elements_of(parameter), stream);
  }
  clear_words(exact_.floats, exact_count_, stream);
  clear_words(exact_.digits, 2 * exact_count_ * abi::exact_digits, stream);
}

void ParameterSums::finish(const Kernel& rounding, CUstream stream) const {
  for (const std::size_t parameter : score_.differentiated()) {
    const abi::RoundingArguments arguments{exact_, addresses_[parameter] - exact_.floats, elements_of(parameter),
                                           gradients_.d_params[parameter]};
    if (arguments.count > 0)
      rounding.launch({ceil_div(arguments.count, rounding_threads), rounding_threads}, stream, {&arguments});
  }
}

}  // namespace maskl::cuda
