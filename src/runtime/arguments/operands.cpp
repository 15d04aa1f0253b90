#include <algorithm>
#include <cmath>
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

/// `scaled` is the tensor that it multiplies.
Scales scales_of(std::string_view name, const std::optional<Value>& scale, const Tensor& scaled,
                 const abi::Batch& batch) {
  if (!scale) return {};
  if (!is_float8(scaled.dtype)) {
    fail(ErrorCode::argument, "{} is for {}; got {}", name,
         name == "q_scale" ? "e4m3 queries" : "e4m3 or e5m2 keys and values", name_of(scaled.dtype));
  }
  if (const auto* real = std::get_if<double>(&scale->held))
    return {.value = checked_finite(name, static_cast<float>(*real))};
  if (const auto* integer = std::get_if<std::int64_t>(&scale->held)) return {.value = static_cast<float>(*integer)};
  const auto* tensor = std::get_if<Tensor>(&scale->held);
  if (tensor == nullptr) fail(ErrorCode::argument, "{} must be a number or a tensor; got a bool", name);

  check_readable(name, *tensor, scaled.device);
  check_dtype(name, *tensor, {DType::f32});
  const auto stride_along = [&](int axis, std::int64_t size) -> std::int64_t {
    if (axis < 0 || (tensor->rank <= 2 && tensor->shape[axis] == 1)) return 0;
    if (tensor->rank <= 2 && tensor->shape[axis] == size) return tensor->strides[axis];
    fail(ErrorCode::argument, "'{}' must broadcast to [batch, kv_heads] = [{}, {}]; got {}", name, batch.sequences,
         batch.kv_heads, text_of(shape_of(*tensor)));
  };
  return {static_cast<const float*>(tensor->data), stride_along(tensor->rank - 2, batch.sequences),
          stride_along(tensor->rank - 1, batch.kv_heads)};
}

Sinks sinks_of(const std::optional<Tensor>& sinks, std::int64_t heads, Device device) {
  if (!sinks) return {};
  check_readable("sinks", *sinks, device);
  check_dtype("sinks", *sinks, {DType::bf16, DType::f16, DType::f32, DType::f64});
  check_sizes("sinks", *sinks, {&heads, 1}, "[heads]");
  return {sinks->data, sinks->strides[0], sinks->dtype};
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
  const Checked out = checked_output("out", outputs.out, output_dtype(inputs.q.dtype), {shape.data(), rank},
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

/// MLA's fp8 rows are read as they lie.
void check_scaled_rows(const Operands& operands, std::int64_t kv_heads) {
  constexpr std::int64_t alignment = 16;
  const Rows &k = operands.k, &v = operands.v;
  if (k.outer_count == 0 || k.row_count == 0) return;
  const std::array counts{k.outer_count, kv_heads, k.row_count};
  const std::array of_k{k.outer_stride, k.head_stride, k.row_stride}, of_v{v.outer_stride, v.head_stride, v.row_stride};
  bool is_front = v.data == k.data && v.dim_stride == 1;
  bool is_aligned = k.dim_stride == 1 && reinterpret_cast<std::uintptr_t>(k.data) % alignment == 0;
  for (std::size_t axis = 0; axis < counts.size(); ++axis) {
    is_front &= counts[axis] == 1 || of_v[axis] == of_k[axis];
    is_aligned &= counts[axis] == 1 || (of_k[axis] >= 0 && of_k[axis] % alignment == 0);
  }
  if (!is_aligned) {
    fail(ErrorCode::argument,
         "each of MLA's fp8 rows in 'k' must be contiguous and aligned to {} bytes, with no negative stride",
         alignment);
  }
  if (!is_front) fail(ErrorCode::argument, "with MLA's fp8 rows, 'v' must be a view of the front of 'k'");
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

  void* write_whole(std::string_view name, const Tensor& gradient, const Tensor& of, DType dtype) {
    write(name, gradient, of, dtype);
    std::int64_t step = 1;
    for (int axis = gradient.rank; axis-- > 0; step *= gradient.shape[axis]) {
      if (gradient.shape[axis] <= 1 || gradient.strides[axis] == step || gradient.elements() == 0) continue;
      fail(ErrorCode::argument, "'{}' must be contiguous; its shape is {} and its strides are {}", name,
           text_of(shape_of(gradient)), text_of(strides_of(gradient)));
    }
    return gradient.data;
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
  if (inputs.k.dtype == DType::u8) check_scaled_rows(operands, batch.kv_heads);
  if (inputs.q_tail) {
    check_readable("q_tail", *inputs.q_tail, device);
    operands.q_tail = rows_of(*inputs.q_tail, inputs.cu_seqlens_q.has_value());
    operands.tail_dim = static_cast<int>(shape_of(*inputs.q_tail).back());
  }
  if (inputs.page_table) {
    const Tensor& table = *inputs.page_table;
    check_readable("page_table", table, device);
    operands.pages = {static_cast<const std::int32_t*>(table.data), table.strides[0], table.strides[1]};
  }
  operands.scale =
      inputs.scale
          ? checked_finite("scale", *inputs.scale)
          : static_cast<float>(1 / std::sqrt(static_cast<double>(shape_of(inputs.q).back() + operands.tail_dim)));
  operands.q_scale = scales_of("q_scale", inputs.q_scale, inputs.q, batch);
  operands.k_scale = scales_of("k_scale", inputs.k_scale, inputs.k, batch);
  operands.v_scale = scales_of("v_scale", inputs.v_scale, inputs.v, batch);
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
  if (inputs.q_tail) fail(ErrorCode::unsupported, "q_tail has no backward; join it to q instead");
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
    result.d_sinks = static_cast<float*>(checker.write_whole("d_sinks", *gradients.d_sinks, *inputs.sinks, DType::f32));
  }

  std::vector<std::string> labels;  // The checker refers to them.
  labels.reserve(gradients.d_params.size());
  for (const auto& [name, value] : gradients.d_params) {
    const std::string& label = labels.emplace_back(fmt::format("d_params[{}]", name));
    const auto* gradient = std::get_if<Tensor>(&value.held);
    if (gradient == nullptr) fail(ErrorCode::argument, "'{}' must be a tensor; got a host scalar", label);
    ParameterGradient& written = result.d_params[differentiable_index(parameters, name)];
    if (written.data != nullptr) fail(ErrorCode::argument, "'{}' is given twice", label);
    const auto* of = std::get_if<Tensor>(&std::ranges::find(inputs.params, name, &Param::name)->value.held);
    if (of != nullptr && (of->dtype == DType::f16 || of->dtype == DType::bf16)) {
      check_dtype(label, *gradient, {DType::f32, of->dtype});
      written.dtype = gradient->dtype;
    }
    written.data = checker.write_whole(label, *gradient, of != nullptr ? *of : Tensor{}, written.dtype);
  }
  return result;
}

}  // namespace maskl::runtime
