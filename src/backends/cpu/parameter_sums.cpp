#include "backends/cpu/parameter_sums.hpp"

#include <algorithm>

#include "backends/cpu/tables.hpp"

namespace maskl::cpu {
namespace {

constexpr std::int64_t most_shares = 64;
/// Larger tables get fewer shares, and so fewer threads, to keep all the sums within 32 MiB where they can be.
constexpr std::int64_t most_sums = 1 << 22;

}  // namespace

ParameterSums::ParameterSums(const passes::Optimised& program, const runtime::KernelKey& kernel_key,
                             const runtime::Problem& problem) {
  std::vector<std::int64_t> first_of_parameter;
  for (const Parameter& parameter : program.graph.parameters()) {
    const std::size_t index = first_of_parameter.size();
    first_of_parameter.push_back(elements_);
    if (std::ranges::count(kernel_key.d_params, parameter.type.name) == 0) continue;
    const auto* tensor = std::get_if<Tensor>(&problem.arguments[index]->held);
    wanted_.push_back({index, elements_, tensor != nullptr ? tensor->elements() : 1});
    elements_ =
        static_cast<std::int64_t>(checked_bytes(bytes(), wanted_.back().elements, sizeof(double)) / sizeof(double));
  }
  if (elements_ > 0) shares_ = std::clamp<std::int64_t>(most_sums / elements_, 1, most_shares);
  if (!program.derivatives) return;
  for (const passes::ReadDerivative& by_read : program.derivatives->by_read) {
    first_of_read_.push_back(first_of_parameter[static_cast<std::size_t>(program.graph[by_read.read].imm)]);
  }
}

void ParameterSums::start(void* memory) {
  sums_ = static_cast<double*>(memory);
  std::fill_n(sums_, shares_ * elements_, 0);
}

void ParameterSums::add(std::int64_t share, const float* d_scores, const ReadSlopes* slopes, int keys) const {
  for (std::size_t read = 0; read < reads(); ++read) {
    double* sums = sums_ + share * elements_ + first_of_read_[read];
    for (int pair = 0; pair < keys * panel_rows; ++pair) {
      const std::int64_t element = slopes[read].elements[pair];
      if (d_scores[pair] != 0 && element >= 0) sums[element] += double{d_scores[pair]} * slopes[read].slopes[pair];
    }
  }
}

void ParameterSums::write(const runtime::GradientOperands& gradients) const {
  for (const auto& [parameter, first, elements] : wanted_) {
    for (std::int64_t element = 0; element < elements; ++element) {
      double total = 0;
      for (std::int64_t share = 0; share < shares_; ++share) total += sums_[share * elements_ + first + element];
      gradients.d_params[parameter][element] = static_cast<float>(total);
    }
  }
}

}  // namespace maskl::cpu
