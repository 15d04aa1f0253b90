#include "backends/cpu/parameter_sums.hpp"

#include <algorithm>
#include <cstring>

#include "backends/cpu/tables.hpp"
#include "compiler/ir/indices.hpp"
#include "compiler/schedule/tables.hpp"
#include "core/floats.hpp"

namespace maskl::cpu {
namespace {

constexpr std::int64_t most_shares = 64;
/// Larger tables get fewer shares, and so fewer threads, to keep all the sums within 32 MiB where they can be.
constexpr std::int64_t most_sums = 1 << 22;

/// Whether no two pairs of the call read the same element.
bool has_an_element_for_each_pair(const ir::Graph& graph, const ir::Node& read, schedule::TileAxes axes,
                                  const Tensor& table, const abi::Batch& batch) {
  const auto tells_apart = [&](ir::Var var, std::int64_t count) {
    bool found = count == 1;
    for (int axis = 0; axis < table.rank; ++axis)
      found |= table.shape[axis] >= count && ir::bare_index(graph, read, axis) == var;
    return found;
  };
  // Along a shorter axis, a negative index could wrap on to another.
  return table.shape[axes.query] >= batch.q.max_len && table.shape[axes.key] >= batch.kv.max_len &&
         tells_apart(ir::Var::B, batch.sequences) && tells_apart(ir::Var::H, batch.heads);
}

passes::ParameterSet written_by_pairs(const passes::Optimised& program, const runtime::Problem& problem) {
  passes::ParameterSet found;
  const passes::Derivatives& derivatives = program.derivatives.value();
  for (const auto& [number, axes] : schedule::pair_gradients_of(program.graph, derivatives)) {
    const ir::Node& read = program.graph[derivatives.by_read[number].read];
    const auto& table = std::get<Tensor>(problem.arguments[read.imm]->held);
    if (axes && has_an_element_for_each_pair(program.graph, read, *axes, table, problem.batch)) found.set(read.imm);
  }
  return found;
}

}  // namespace

ParameterSums::ParameterSums(const passes::Optimised& program, const runtime::KernelKey& kernel_key,
                             const runtime::Problem& problem) {
  if (!program.derivatives) return;
  const passes::ParameterSet without_sums = written_by_pairs(program, problem);
  std::vector<std::size_t> place_of_parameter;
  for (const Parameter& parameter : program.graph.parameters()) {
    const std::size_t index = place_of_parameter.size();
    place_of_parameter.push_back(wanted_.size());
    if (std::ranges::count(kernel_key.d_params, parameter.type.name) == 0) continue;
    const auto* tensor = std::get_if<Tensor>(&problem.arguments[index]->held);
    wanted_.push_back({index, elements_, tensor != nullptr ? tensor->elements() : 1, !without_sums[index]});
    if (without_sums[index]) continue;
    elements_ = static_cast<std::int64_t>(
        checked_bytes(static_cast<std::size_t>(elements_) * sizeof(double), wanted_.back().elements, sizeof(double)) /
        sizeof(double));
  }
  if (elements_ > 0) shares_ = std::clamp<std::int64_t>(most_sums / elements_, 1, most_shares);
  for (const passes::ReadDerivative& by_read : program.derivatives->by_read)
    reads_.push_back(place_of_parameter[static_cast<std::size_t>(program.graph[by_read.read].imm)]);
}

void ParameterSums::start(void* memory, const runtime::GradientOperands& gradients) {
  sums_ = static_cast<double*>(memory);
  gradients_ = &gradients;
  std::fill_n(sums_, elements_ * shares_, 0);
  for (const Wanted& wanted : wanted_) {
    const auto& [data, dtype] = gradients.d_params[wanted.parameter];
    if (!wanted.has_sums && wanted.elements > 0) std::memset(data, 0, wanted.elements * size_of(dtype));
  }
}

void ParameterSums::add(std::int64_t share, const float* d_scores, const ReadSlopes* slopes, int keys) const {
  for (std::size_t read = 0; read < reads(); ++read) {
    const Wanted& wanted = wanted_[reads_[read]];
    const auto& [data, dtype] = gradients_->d_params[wanted.parameter];
    double* sums = sums_ + share * elements_ + wanted.first;
    for (int pair = 0; pair < keys * panel_rows; ++pair) {
      const std::int64_t element = slopes[read].elements[pair];
      if (d_scores[pair] == 0 || element < 0) continue;
      if (wanted.has_sums) {
        sums[element] += double{d_scores[pair]} * slopes[read].slopes[pair];
      } else {
        store_float(data, dtype, element, d_scores[pair] * slopes[read].slopes[pair]);
      }
    }
  }
}

void ParameterSums::write(const runtime::GradientOperands& gradients) const {
  for (const auto& [parameter, first, elements, has_sums] : wanted_) {
    const auto& [data, dtype] = gradients.d_params[parameter];
    for (std::int64_t element = 0; has_sums && element < elements; ++element) {
      double total = 0;
      for (std::int64_t share = 0; share < shares_; ++share) total += sums_[share * elements_ + first + element];
      store_float(data, dtype, element, static_cast<float>(total));
    }
  }
}

}  // namespace maskl::cpu
