// The chain rule on the reference's rows, with derivatives of the score as it was written.
#include <algorithm>
#include <numeric>

#include "api/arguments/checks.hpp"
#include "api/arguments/layout.hpp"
#include "api/reference/reference.hpp"
#include "compiler/passes/derivative.hpp"
#include "core/floats.hpp"
#include "runtime/host.hpp"

namespace maskl::experimental {
namespace {

using api::Reference;
using Doubles = std::vector<double>;

/// A gradient, row-major in its input's shape.
class RowSums {
 public:
  RowSums(Doubles& sums, const Tensor& input, bool packed) {
    sums.resize(static_cast<std::size_t>(input.elements()));
    rows_ = api::rows_of(Tensor::view(sums.data(), DType::f64, Device::cpu(), api::shape_of(input)), packed);
  }

  void add(std::int64_t b, std::int64_t head, std::int64_t token, double factor, const Doubles& vector) const {
    double* sums = static_cast<double*>(rows_.data) + runtime::index_of(rows_, b, head, token);
    for (std::size_t d = 0; d < vector.size(); ++d) sums[d] += factor * vector[d];
  }

 private:
  runtime::Rows rows_;
};

/// The slopes of the score at a pair, and the sums that they lead to.
class ScoreChain {
 public:
  ScoreChain(const api::Call& call, const Params& wanted)
      : call_(call),
        graph_(call.variant->program().graph),
        derivatives_(differentiate(api::differentiable_set(graph_.parameters(), wanted, &Param::name))),
        interpreter_(graph_, derivatives_.roots_with(call.variant->program().score), call.problem().arguments,
                     {.float64 = true}),
        sums_(graph_.parameters().size()) {
    for (const auto& [name, gradient] : wanted) {
      sums_of(name).resize(static_cast<std::size_t>(std::get<Tensor>(gradient.held).elements()));
    }
  }

  /// Adds to the parameters' gradients, and returns the logit's.
  double pass_down(const ir::Point& pair, double d_score) {
    interpreter_.run(pair);
    for (const auto& [read, derivative] : derivatives_.by_read) {
      if (double* sum = sum_for(graph_[read])) *sum += d_score * interpreter_[derivative].real;
    }
    return d_score * interpreter_[derivatives_.by_score].real;
  }

  Doubles& sums_of(const std::string& name) { return sums_[api::differentiable_index(graph_.parameters(), name)]; }

 private:
  passes::Derivatives differentiate(const passes::ParameterSet& wanted) {
    passes::Builder builder(graph_);
    return passes::differentiate(builder[call_.variant->program().score], wanted);
  }

  double* sum_for(const ir::Node& read) {
    std::int64_t element = 0;
    for (std::size_t axis = 0; axis < read.args.size(); ++axis) {
      const std::int64_t size = std::get<Tensor>(call_.arguments[read.imm]->held).shape[axis];
      const std::int64_t index = interpreter_[read.args[axis]].integer;
      if (index < -size || index >= size) return nullptr;
      element = element * size + (index + size) % size;
    }
    return &sums_[read.imm][element];
  }

  const api::Call& call_;
  ir::Graph graph_;
  passes::Derivatives derivatives_;
  ir::Interpreter interpreter_;
  std::vector<Doubles> sums_;
};

}  // namespace

ReferenceGradients reference_gradients(const Attention& attention, const Inputs& inputs, const Outputs& outputs,
                                       const Gradients& gradients) {
  Reference judge(attention, inputs);
  const api::Call& call = judge.call();
  const Signature& tensors = call.variant->tensors();
  api::check_trainable(tensors);
  const runtime::Operands operands = api::operands_of(inputs, call.batch, &outputs);
  const runtime::GradientOperands given = api::gradients_of(inputs, outputs, gradients, call.variant->parameters(), {});

  ReferenceGradients result{.d_sinks = Doubles(call.batch.heads)};
  const RowSums dq(result.dq, inputs.q, inputs.cu_seqlens_q.has_value());
  const RowSums dk(result.dk, inputs.k, inputs.cu_seqlens_kv.has_value());
  const RowSums dv(result.dv, inputs.v, inputs.cu_seqlens_kv.has_value());
  ScoreChain chain(call, gradients.d_params);
  Doubles d_out(tensors.value_dim), value(tensors.value_dim), key(tensors.head_dim), d_weights;

  const auto add_row = [&](const RowIndex& index, std::int64_t token) {
    const auto [b, h, unused] = index;
    Reference::read(d_out, given.d_out, tensors.dtype, runtime::index_of(given.d_out, b, h, token));
    const double d_lse =
        gradients.d_lse ? load_float(given.d_lse.data, DType::f32, runtime::index_of(given.d_lse, b, h, token)) : 0;
    if (d_lse == 0 && std::ranges::count(d_out, 0.0) == std::ssize(d_out)) return;

    const Reference::Softmax row = judge.softmax(index);
    double baseline = -d_lse;
    d_weights.clear();
    for (const Reference::Pair& pair : row.pairs) {
      judge.read_cache(value, operands.v, row, pair.column);
      d_weights.push_back(pair.dropout * std::transform_reduce(value.begin(), value.end(), d_out.begin(), 0.0));
      baseline += pair.weight * d_weights.back();
      dv.add(b, row.kv_head, row.at.kv_start + pair.column, pair.weight * pair.dropout, d_out);
    }
    result.d_sinks[h] -= row.sink_weight * baseline;

    ir::Point at = row.at;
    for (std::size_t i = 0; i < row.pairs.size(); ++i) {
      const Reference::Pair& pair = row.pairs[i];
      if (pair.weight == 0) continue;
      at.kv = at.kv_offset + pair.column;
      at.score = pair.logit;
      const double d_product = operands.scale * chain.pass_down(at, pair.weight * (d_weights[i] - baseline));
      judge.read_cache(key, operands.k, row, pair.column);
      dq.add(b, h, token, d_product, key);
      dk.add(b, row.kv_head, at.kv_start + pair.column, d_product, row.query);
    }
  };
  for (abi::i32 b = 0; b < call.batch.sequences; ++b) {
    const abi::Extent queries = abi::sequence_of(call.batch, b).q;
    for (std::int64_t h = 0; h < call.batch.heads; ++h) {
      for (std::int64_t row = 0; row < queries.len; ++row) add_row({b, h, row}, queries.start + row);
    }
  }
  for (const Param& param : gradients.d_params) result.d_params.push_back(chain.sums_of(param.name));
  return result;
}

}  // namespace maskl::experimental
