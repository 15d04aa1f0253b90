#include <algorithm>
#include <cmath>
#include <limits>
#include <random>

#include "compiler/ir/graph.hpp"
#include "core/fail.hpp"
#include "runtime/arguments/checks.hpp"
#include "runtime/arguments/layout.hpp"
#include "runtime/arguments/overlap.hpp"

namespace maskl::runtime {
namespace {

float checked_finite(std::string_view name, float value) {
  if (!std::isfinite(value)) fail(ErrorCode::argument, "{} must be finite; got {}", name, value);
  return value;
}

PerHead cache_scale_of(std::string_view name, const std::optional<Value>& scale, const Inputs& inputs) {
  if (!scale) return {.value = 1};
  if (inputs.k.dtype != DType::e4m3) {
    fail(ErrorCode::argument, "{} is for e4m3 keys and values; got {}", name, name_of(inputs.k.dtype));
  }
  if (const auto* real = std::get_if<double>(&scale->held))
    return {.value = checked_finite(name, static_cast<float>(*real))};
  if (const auto* integer = std::get_if<std::int64_t>(&scale->held)) return {.value = static_cast<float>(*integer)};
  const auto* tensor = std::get_if<Tensor>(&scale->held);
  if (tensor == nullptr) fail(ErrorCode::argument, "{} must be a number or a tensor; got a bool", name);

  check_readable(name, *tensor, inputs.q.device);
  check_dtype(name, *tensor, {DType::f32});
  const bool is_single = tensor->rank == 0 || (tensor->rank == 1 && tensor->shape[0] == 1);
  if (!is_single) check_sizes(name, *tensor, {&inputs.k.shape[1], 1}, "[1] or [kv_heads]");
  return {static_cast<const float*>(tensor->data), is_single ? 0 : tensor->strides[0]};
}

PerHead sinks_of(const std::optional<Tensor>& sinks, std::int64_t heads, Device device) {
  if (!sinks) return {.value = -std::numeric_limits<float>::infinity()};
  check_readable("sinks", *sinks, device);
  check_dtype("sinks", *sinks, {DType::f32});
  check_sizes("sinks", *sinks, {&heads, 1}, "[heads]");
  return {static_cast<const float*>(sinks->data), sinks->strides[0]};
}

std::int64_t fresh_seed() {
  thread_local std::random_device source;
  return std::uniform_int_distribution<std::int64_t>()(source);
}

abi::Dropout dropout_of(const Inputs& inputs) {
  const double probability = inputs.dropout;
  if (std::isnan(probability) || probability < 0 || probability >= 1) {
    fail(ErrorCode::argument, "dropout must be at least 0 and below 1; got {}", inputs.dropout);
  }
  abi::Dropout dropout{nullptr, 0, static_cast<abi::u32>(std::ldexp(probability, 32)),
                       static_cast<float>(1 / (1 - probability))};
  if (!inputs.seed) {
    if (probability > 0) dropout.seed = fresh_seed();
    return dropout;
  }
  if (const auto* number = std::get_if<std::int64_t>(&inputs.seed->held)) {
    dropout.seed = *number;
    return dropout;
  }
  const auto* tensor = std::get_if<Tensor>(&inputs.seed->held);
  if (tensor == nullptr) fail(ErrorCode::argument, "seed must be an int or a 0-d i64 tensor; got a bool or a float");
  check_readable("seed", *tensor, inputs.q.device);
  check_dtype("seed", *tensor, {DType::i64});
  check_sizes("seed", *tensor, {}, "of a scalar");
  dropout.seed_address = static_cast<const abi::i64*>(tensor->data);
  return dropout;
}

Checked checked(std::string_view name, const Tensor& tensor, Device device) {
  return {name, tensor, check_readable(name, tensor, device)};
}

Checked checked_output(std::string_view name, const Tensor& tensor, DType dtype, std::span<const std::int64_t> shape,
                       std::string_view axes, std::span<const Checked> inputs) {
  const Checked output = checked(name, tensor, inputs.front().tensor.device);
  check_dtype(name, tensor, {dtype});
  check_sizes(name, tensor, shape, axes);
  check_writable(output);
  for (const Checked& input : inputs) check_apart(output, input);
  return output;
}

void add_outputs(Operands& operands, const Inputs& inputs, const Outputs& outputs, std::span<const Checked> read) {
  const bool packed = inputs.cu_seqlens_q.has_value();
  const auto rank = static_cast<std::size_t>(inputs.q.rank);
  auto shape = inputs.q.shape;
  shape[rank - 1] = shape_of(inputs.v).back();
  const Checked out = checked_output("out", outputs.out, inputs.q.dtype, {shape.data(), rank},
                                     packed ? "[tokens, heads, v's dim]" : "[batch, heads, length, v's dim]", read);
  check_apart_from_settings(out, inputs);
  operands.out = rows_of(outputs.out, packed);
  if (!outputs.lse) return;
  const Checked lse = checked_output("lse", *outputs.lse, DType::f32, {shape.data(), rank - 1},
                                     packed ? "[tokens, heads]" : "[batch, heads, length]", read);
  check_apart(lse, out);
  check_apart_from_settings(lse, inputs);
  operands.lse = rows_of(*outputs.lse, packed);
}

/// Checks each gradient against what it is the gradient of, and keeps those that are written apart from the rest.
class GradientChecker {
 public:
  explicit GradientChecker(const Inputs& inputs) : inputs_(inputs) {}

  void note(std::string_view name, const Tensor& tensor) { seen_.push_back(checked(name, tensor, inputs_.q.device)); }

  void read(std::string_view name, const Tensor& gradient, const Tensor& of) {
    note(name, gradient);
    check_dtype(name, gradient, {of.dtype});
    check_sizes(name, gradient, shape_of(of), axes);
  }

  void write(std::string_view name, const Tensor& gradient, const Tensor& of, DType dtype) {
    seen_.push_back(checked_output(name, gradient, dtype, shape_of(of), axes, seen_));
    check_apart_from_settings(seen_.back(), inputs_);
  }

  float* write_floats(std::string_view name, const Tensor& gradient, const Tensor& of) {
    write(name, gradient, of, DType::f32);
    std::int64_t step = 1;
    for (int axis = gradient.rank; axis-- > 0; step *= gradient.shape[axis]) {
      if (gradient.shape[axis] <= 1 || gradient.strides[axis] == step || gradient.elements() == 0) continue;
      fail(ErrorCode::argument, "'{}' must be contiguous; its shape is {} and its strides are {}", name,
           text_of(shape_of(gradient)), text_of(strides_of(gradient)));
    }
    return static_cast<float*>(gradient.data);
  }

 private:
  static constexpr std::string_view axes = "of what it is the gradient of";
  const Inputs& inputs_;
  std::vector<Checked> seen_;
};

}  // namespace

Rows rows_of(const Tensor& tensor, bool packed) {
  const auto& strides = tensor.strides;
  const int dim_axis = packed ? 2 : 3;
  const std::int64_t dim_stride = dim_axis < tensor.rank ? strides[dim_axis] : 0;
  if (packed) return {tensor.data, 1, tensor.shape[0], 0, strides[1], strides[0], dim_stride};
  return {tensor.data, tensor.shape[0], tensor.shape[2], strides[0], strides[1], strides[2], dim_stride};
}

Operands operands_of(const Inputs& inputs, const abi::Batch& batch, const Outputs* outputs) {
  const Device device = inputs.q.device;
  const std::array read{checked("q", inputs.q, device), checked("k", inputs.k, device), checked("v", inputs.v, device)};
  Operands operands;
  operands.q = rows_of(inputs.q, inputs.cu_seqlens_q.has_value());
  operands.k = rows_of(inputs.k, inputs.cu_seqlens_kv.has_value());
  operands.v = rows_of(inputs.v, inputs.cu_seqlens_kv.has_value());
  if (inputs.page_table) {
    const Tensor& table = *inputs.page_table;
    check_readable("page_table", table, device);
    operands.pages = {static_cast<const std::int32_t*>(table.data), table.strides[0], table.strides[1]};
  }
  operands.scale = inputs.scale ? checked_finite("scale", *inputs.scale)
                                : static_cast<float>(1 / std::sqrt(static_cast<double>(shape_of(inputs.q).back())));
  operands.k_scale = cache_scale_of("k_scale", inputs.k_scale, inputs);
  operands.v_scale = cache_scale_of("v_scale", inputs.v_scale, inputs);
  operands.sinks = sinks_of(inputs.sinks, batch.heads, device);
  operands.dropout = dropout_of(inputs);
  if (outputs != nullptr) add_outputs(operands, inputs, *outputs, read);
  return operands;
}

std::size_t differentiable_index(const std::vector<Parameter>& parameters, const std::string& name) {
  const auto found = std::ranges::find_if(parameters, [&](const Parameter& known) { return known.type.name == name; });
  if (found == parameters.end() || !found->in_score) {
    fail(ErrorCode::binding, "'{}' has no gradient, because it is not a parameter of the score", name);
  }
  if (!is_real(ir::type_of(found->type.dtype))) {
    fail(ErrorCode::binding, "'{}' has no gradient, because it holds {}, not floats", name, name_of(found->type.dtype));
  }
  return static_cast<std::size_t>(found - parameters.begin());
}

GradientOperands gradients_of(const Inputs& inputs, const Outputs& outputs, const Gradients& gradients,
                              const std::vector<Parameter>& parameters, const RunOptions& options) {
  if (!outputs.lse) fail(ErrorCode::argument, "backward needs the lse that forward wrote, but the outputs have none");
  if (inputs.dropout > 0 && !inputs.seed) {
    fail(ErrorCode::argument, "backward must drop what forward did, so give both calls the same seed; it has none");
  }
  const Tensor& lse = *outputs.lse;
  GradientChecker checker(inputs);
  checker.note("q", inputs.q);
  checker.note("k", inputs.k);
  checker.note("v", inputs.v);
  checker.note("out", outputs.out);
  checker.note("lse", lse);
  checker.read("d_out", gradients.d_out, outputs.out);
  if (gradients.d_lse) checker.read("d_lse", *gradients.d_lse, lse);
  checker.write("dq", gradients.dq, inputs.q, inputs.q.dtype);
  checker.write("dk", gradients.dk, inputs.k, inputs.k.dtype);
  checker.write("dv", gradients.dv, inputs.v, inputs.v.dtype);

  const bool packed_q = inputs.cu_seqlens_q.has_value();
  const bool packed_kv = inputs.cu_seqlens_kv.has_value();
  GradientOperands result{.d_out = rows_of(gradients.d_out, packed_q),
                          .d_lse = gradients.d_lse ? rows_of(*gradients.d_lse, packed_q) : Rows{},
                          .dq = rows_of(gradients.dq, packed_q),
                          .dk = rows_of(gradients.dk, packed_kv),
                          .dv = rows_of(gradients.dv, packed_kv),
                          .deterministic = options.deterministic};
  if (gradients.d_sinks) {
    if (!inputs.sinks) fail(ErrorCode::argument, "d_sinks is given, but the inputs have no sinks");
    result.d_sinks = checker.write_floats("d_sinks", *gradients.d_sinks, *inputs.sinks);
  }

  std::vector<std::string> labels;  // The checker refers to them.
  labels.reserve(gradients.d_params.size());
  for (const auto& [name, value] : gradients.d_params) {
    const std::string& label = labels.emplace_back(fmt::format("d_params[{}]", name));
    const auto* gradient = std::get_if<Tensor>(&value.held);
    if (gradient == nullptr) fail(ErrorCode::argument, "'{}' must be a tensor; got a host scalar", label);
    float*& address = result.d_params[differentiable_index(parameters, name)];
    if (address != nullptr) fail(ErrorCode::argument, "'{}' is given twice", label);
    const auto* of = std::get_if<Tensor>(&std::ranges::find(inputs.params, name, &Param::name)->value.held);
    address = checker.write_floats(label, *gradient, of != nullptr ? *of : Tensor{});
  }
  return result;
}

}  // namespace maskl::runtime
