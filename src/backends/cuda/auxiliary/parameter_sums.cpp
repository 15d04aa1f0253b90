#include "backends/cuda/auxiliary/parameter_sums.hpp"

#include <algorithm>

#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/driver/gate.hpp"

namespace maskl::cuda {
namespace {

constexpr int rounding_threads = 256;

bool is_narrow(const Parameter& parameter) {
  return parameter.in_score && (parameter.type.dtype == DType::f16 || parameter.type.dtype == DType::bf16);
}

/// Compact sums make backward a third to a half slower, so they are for tables whose full ones would dwarf the call.
bool wants_compact_sums(const runtime::Problem& problem, std::int64_t count) {
  constexpr std::int64_t for_any_call = 1 << 14, for_a_token = 2;
  const abi::Batch& batch = problem.batch;
  const std::int64_t tokens = abi::tokens_in(batch.q, batch.sequences) + abi::tokens_in(batch.kv, batch.sequences);
  // Their last bits differ, so under batch_invariant the batch must not choose.
  return !problem.batch_invariant && count > for_any_call + for_a_token * tokens * batch.heads;
}

int words_of_sum(const abi::ExactSums& sums) { return sums.is_compact ? abi::compact_words : abi::full_words; }

}  // namespace

std::string ParameterSums::entry() {
  return emit_entry("maskl_round_sums", rounding_threads, std::array<std::string, 1>{"RoundingArguments args"},
                    "round_sums_kernel(args)");
}

std::string ParameterSums::source() {
  return emit_file(std::array<std::string_view, 1>{"tables/rounding.cuh"}, entry());
}

void ParameterSums::round(const Kernel& rounding, abi::RoundingArguments sums,
                          const runtime::ParameterGradient& gradient, CUstream stream) {
  using Type = abi::GradientType;
  sums.type = gradient.dtype == DType::f32 ? Type::f32 : (gradient.dtype == DType::f16 ? Type::f16 : Type::bf16);
  sums.rounded = gradient.data;
  if (sums.count > 0) rounding.launch({ceil_div(sums.count, rounding_threads), rounding_threads}, stream, {&sums});
}

bool ParameterSums::may_round(const ProgramData& score, bool deterministic) {
  return (deterministic && !score.differentiated().empty()) ||
         std::ranges::any_of(score.graph().parameters(), is_narrow);
}

ParameterSums::ParameterSums(const ProgramData& score, const passes::ParameterSet& stored,
                             const runtime::Problem& problem, const runtime::GradientOperands& gradients,
                             Carver& workspace)
    : problem_(problem), gradients_(gradients), stored_(stored) {
  for (const std::size_t parameter : score.differentiated()) {
    if (stored[parameter]) continue;
    addresses_[parameter] = static_cast<float*>(gradients.d_params[parameter].data);
    in_workspace_[parameter] = gradients.deterministic || is_narrow(score.graph().parameters()[parameter]);
    if (in_workspace_[parameter]) exact_.count += elements_of(parameter);
  }
  if (exact_.count == 0) return;
  exact_.floats = workspace.take<float>({exact_.count});
  if (gradients.deterministic) {
    exact_.is_compact = wants_compact_sums(problem, exact_.count);
    exact_.words = workspace.take<abi::u64>({words_of_sum(exact_), exact_.count});
  }
  // By address, since a workspace that is only being measured is null.
  std::uintptr_t next = address_of(exact_.floats);
  for (const std::size_t parameter : score.differentiated()) {
    if (!in_workspace_[parameter]) continue;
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
    const auto& [data, dtype] = gradients_.d_params[parameter];
    if (data != nullptr && dtype == DType::f32 && !stored_[parameter] && !in_workspace_[parameter])
      clear_words(data, elements_of(parameter), stream);
  }
  clear_words(exact_.floats, exact_.count, stream);
  if (exact_.words != nullptr) clear_words(exact_.words, 2 * words_of_sum(exact_) * exact_.count, stream);
}

void ParameterSums::finish(const Kernel& rounding, CUstream stream) const {
  for (std::size_t parameter = 0; parameter < problem_.arguments.size(); ++parameter) {
    const runtime::ParameterGradient& gradient = gradients_.d_params[parameter];
    if (gradient.data == nullptr || stored_[parameter]) continue;
    if (in_workspace_[parameter]) {
      const float* floats = addresses_[parameter];
      abi::ExactSums exact = exact_;
      if (exact.words != nullptr) exact.words += floats - exact.floats;
      round(rounding, {floats, exact, elements_of(parameter), 1}, gradient, stream);
    } else if (gradient.dtype != DType::f32) {
      // No read is left of it, and it need not be a whole number of words.
      round(rounding, {nullptr, {}, elements_of(parameter), 0}, gradient, stream);
    }
  }
}

}  // namespace maskl::cuda
