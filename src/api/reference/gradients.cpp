// The chain rule on the reference's rows, with derivatives of the score as it was written.
#include <algorithm>
#include <numeric>

#include "api/reference/reference.hpp"
#include "api/state.hpp"
#include "compiler/passes/derivative.hpp"
#include "runtime/arguments/layout.hpp"

namespace maskl::experimental {
namespace {

using api::Reference;
using Doubles = std::vector<double>;

/// Adds to one row of a gradient, which is row-major in its input's shape.
void add_to(Doubles& gradient, const Tensor& input, const api::Place& place, double factor, const Doubles& vector) {
  std::int64_t row = 0;
  for (std::size_t axis = 0; axis < place.size(); ++axis) row = row * input.shape[axis] + place[axis];
  for (std::size_t d = 0; d < vector.size(); ++d) gradient[row * vector.size() + d] += factor * vector[d];
}

void check_arguments(const Attention& attention, const Inputs& inputs, const Outputs& outputs,
                     const Gradients& gradients) {
  const api::Call call(detail::Access::state_of(attention).variants, inputs, api::Need::MaskAndScore);
  api::check_trainable(call.variant->key());
  runtime::operands_of(inputs, call.batch, &outputs);
  runtime::gradients_of(inputs, outputs, gradients, call.variant->parameters(), {});
}

/// The slopes of the score at a pair, and the sums that they lead to.
class ScoreChain {
 public:
  ScoreChain(const Reference& judge, const Params& wanted)
      : judge_(judge),
        graph_(judge.program().graph),
        derivatives_(differentiate(api::differentiable_set(graph_.parameters(), wanted, &Param::name))),
        interpreter_(graph_, derivatives_.roots_with(judge.program().score), judge.values(), {.float64 = true}),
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

  Doubles& sums_of(const std::string& name) { return sums_[runtime::differentiable_index(graph_.parameters(), name)]; }

 private:
  passes::Derivatives differentiate(const passes::ParameterSet& wanted) {
    passes::Builder builder(graph_);
    return passes::differentiate(builder[judge_.program().score], wanted);
  }

  double* sum_for(const ir::Node& read) {
    std::int64_t element = 0;
    for (std::size_t axis = 0; axis < read.args.size(); ++axis) {
      const std::int64_t size = std::get<Tensor>(judge_.values()[read.imm]->held).shape[axis];
      const std::int64_t index = interpreter_[read.args[axis]].integer;
      if (index < -size || index >= size) return nullptr;
      element = element * size + (index + size) % size;
    }
    return &sums_[read.imm][element];
  }

  const Reference& judge_;
  ir::Graph graph_;
  passes::Derivatives derivatives_;
  ir::Interpreter interpreter_;
  std::vector<Doubles> sums_;
};

}  // namespace

ReferenceGradients reference_gradients(const Attention& attention, const Inputs& inputs, const Outputs& outputs,
                                       const Gradients& gradients) {
  Reference judge(attention, inputs);
  check_arguments(attention, inputs, outputs, gradients);
  const api::ReferenceArguments& arguments = judge.arguments();
  ReferenceGradients result{.dq = Doubles(inputs.q.elements()),
                            .dk = Doubles(inputs.k.elements()),
                            .dv = Doubles(inputs.v.elements()),
                            .d_sinks = Doubles(arguments.heads())};
  ScoreChain chain(judge, gradients.d_params);
  Doubles d_out, value, key, d_weights;

  const auto add_row = [&](ir::Point at) {
    const api::Place query = arguments.query_of(at);
    api::read_row(d_out, gradients.d_out, query);
    const double d_lse = gradients.d_lse ? api::element_of(*gradients.d_lse, query) : 0;
    if (d_lse == 0 && std::ranges::count(d_out, 0.0) == std::ssize(d_out)) return;

    const Reference::Softmax row = judge.softmax({at.b, at.h, at.q - at.q_offset});
    double baseline = -d_lse;
    d_weights.clear();
    for (const Reference::Pair& pair : row.pairs) {
      api::read_row(value, inputs.v, pair.key);
      d_weights.push_back(pair.dropout * std::transform_reduce(value.begin(), value.end(), d_out.begin(), 0.0));
      baseline += pair.weight * d_weights.back();
      add_to(result.dv, inputs.v, pair.key, pair.weight * pair.dropout, d_out);
    }
    result.d_sinks[at.h] -= row.sink_weight * baseline;

    const double scale = arguments.product_scale(at.b, at.h);
    for (std::size_t i = 0; i < row.pairs.size(); ++i) {
      const Reference::Pair& pair = row.pairs[i];
      if (pair.weight == 0) continue;
      at.kv = pair.kv;
      at.score = pair.logit;
      const double d_product = scale * chain.pass_down(at, pair.weight * (d_weights[i] - baseline));
      api::read_row(key, inputs.k, pair.key);
      add_to(result.dq, inputs.q, query, d_product, key);
      add_to(result.dk, inputs.k, pair.key, d_product, row.query);
    }
  };
  for (std::int64_t b = 0; b < arguments.sequences(); ++b) {
    for (std::int64_t h = 0; h < arguments.heads(); ++h) {
      for (ir::Point at = arguments.first_pair(b, h); at.q < at.q_offset + at.q_len; ++at.q) add_row(at);
    }
  }
  for (const Param& param : gradients.d_params) result.d_params.push_back(chain.sums_of(param.name));
  return result;
}

}  // namespace maskl::experimental
