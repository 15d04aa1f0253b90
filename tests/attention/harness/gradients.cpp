#include "attention/harness/gradients.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "attention/harness/words.hpp"

namespace maskl::test {
namespace {

Sizes shape_of(const Tensor& tensor) { return {tensor.shape.begin(), tensor.shape.begin() + tensor.rank}; }

Tensor poisoned_like(Arena& arena, const Tensor& tensor, DType dtype) {
  return arena.filled(dtype, shape_of(tensor), std::numeric_limits<double>::quiet_NaN());
}

Tensor view_of(const std::vector<double>& values, const Tensor& like) {
  return Tensor::view(values.data(), DType::f64, Device::cpu(), shape_of(like));
}

/// A gradient that cancels to nothing, as dq does with one key, is judged against the inputs' scale of 1.
std::string fault_in_values(const Tensor& got, const Tensor& wanted, DType dtype) {
  const std::vector<double> values = elements_of(got);
  const std::vector<double> reference = elements_of(wanted);
  double error = 0;
  double norm = 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    error += (values[i] - reference[i]) * (values[i] - reference[i]);
    norm += reference[i] * reference[i];
  }
  if (norm < 1e-20) norm = static_cast<double>(values.size());
  const bool accurate = std::sqrt(error) <= 2 * accuracy_bound(dtype) * std::sqrt(norm);
  return accurate ? "" : words("has a relative error of", std::sqrt(error / norm));
}

std::string fault_in_heads(const Tensor& got, const Tensor& wanted, const std::optional<Tensor>& starts) {
  const std::int64_t sequences = starts ? starts->shape[0] - 1 : got.shape[0];
  for (std::int64_t b = 0; b < sequences; ++b) {
    for (std::int64_t h = 0; h < got.shape[1]; ++h) {
      const std::string fault = fault_in_values(rows_of(got, starts, b, h), rows_of(wanted, starts, b, h), got.dtype);
      if (!fault.empty()) return words("of sequence", b, "and head", h, fault);
    }
  }
  return "";
}

/// For each row, in row-major order, whether it is all zeros.
std::vector<bool> zero_rows(const Tensor& tensor) {
  const std::vector<double> values = elements_of(tensor);
  const std::int64_t dim = tensor.shape[tensor.rank - 1];
  std::vector<bool> zero;
  for (auto row = values.begin(); row != values.end(); row += dim)
    zero.push_back(std::count(row, row + dim, 0.0) == dim);
  return zero;
}

std::string fault_in_zeros(const Gradients& got, const experimental::ReferenceGradients& wanted, const Tensor& lse) {
  const std::vector<double> sums = elements_of(lse);  // -inf in empty rows, and still NaN in unused ones.
  const std::vector<bool> dq = zero_rows(got.dq);
  for (std::size_t row = 0; row < dq.size(); ++row) {
    if (!std::isfinite(sums[row]) && !dq[row]) return words("row", row, "of dq is not 0");
  }
  const std::vector<bool> dk = zero_rows(got.dk), wanted_dk = zero_rows(view_of(wanted.dk, got.dk));
  const std::vector<bool> dv = zero_rows(got.dv), wanted_dv = zero_rows(view_of(wanted.dv, got.dv));
  for (std::size_t row = 0; row < dk.size(); ++row) {
    if (wanted_dk[row] && wanted_dv[row] && !(dk[row] && dv[row])) return words("row", row, "of dk or dv is not 0");
  }
  return "";
}

}  // namespace

Gradients poisoned_gradients(Arena& arena, const Inputs& inputs, const std::vector<std::string>& names) {
  const DType dtype = inputs.q.dtype;
  Sizes out = shape_of(inputs.q);
  out.back() = shape_of(inputs.v).back();
  Gradients gradients{.d_out = arena.normal(dtype, out),
                      .dq = poisoned_like(arena, inputs.q, dtype),
                      .dk = poisoned_like(arena, inputs.k, dtype),
                      .dv = poisoned_like(arena, inputs.v, dtype)};
  if (inputs.sinks) gradients.d_sinks = poisoned_like(arena, *inputs.sinks, DType::f32);
  for (const std::string& name : names) {
    const auto* tensor = std::get_if<Tensor>(&std::ranges::find(inputs.params, name, &Param::name)->value.held);
    gradients.d_params.push_back({name, poisoned_like(arena, tensor != nullptr ? *tensor : Tensor{}, DType::f32)});
  }
  return gradients;
}

Outputs train(Arena& arena, const Attention& attention, const Inputs& inputs, const Gradients& gradients,
              RunOptions options) {
  options.for_backward = true;
  const Outputs outputs = poisoned_outputs(arena, inputs);
  const Inputs in = arena.send(inputs);
  const Outputs out = arena.send(outputs);
  const Gradients sent = arena.send(gradients);
  const Plan plan = attention.plan(in, options);
  attention.forward(plan, in, out, options);
  attention.backward(plan, in, out, sent, options);
  arena.fetch(outputs);
  arena.fetch(gradients);
  return outputs;
}

std::string fault_in(const Gradients& gradients, const Outputs& outputs, const Attention& attention,
                     const Inputs& inputs) {
  const auto wanted = experimental::reference_gradients(attention, inputs, outputs, gradients);
  std::string faults = fault_in_zeros(gradients, wanted, outputs.lse.value_or(Tensor{}));
  const auto add = [&](const std::string& name, const std::string& fault) {
    if (!fault.empty()) faults += words(name, fault);
  };
  const auto add_whole = [&](const std::string& name, const Tensor& got, const std::vector<double>& values) {
    const DType coarser = accuracy_bound(got.dtype) > accuracy_bound(inputs.q.dtype) ? got.dtype : inputs.q.dtype;
    add(name, fault_in_values(got, view_of(values, got), coarser));
  };
  add("dq", fault_in_heads(gradients.dq, view_of(wanted.dq, inputs.q), inputs.cu_seqlens_q));
  add("dk", fault_in_heads(gradients.dk, view_of(wanted.dk, inputs.k), inputs.cu_seqlens_kv));
  add("dv", fault_in_heads(gradients.dv, view_of(wanted.dv, inputs.v), inputs.cu_seqlens_kv));
  if (gradients.d_sinks) add_whole("d_sinks", *gradients.d_sinks, wanted.d_sinks);
  for (std::size_t i = 0; i < wanted.d_params.size(); ++i) {
    add_whole(gradients.d_params[i].name, std::get<Tensor>(gradients.d_params[i].value.held), wanted.d_params[i]);
  }
  return faults;
}

bool is_too_wide_to_train(Arena& arena, const Attention& attention, const Inputs& inputs) {
  try {
    attention.plan_bytes(arena.send(inputs), {.for_backward = true});
    return false;
  } catch (const Error& error) {
    if (std::string_view(error.what()).find("fits in 64 KiB") == std::string_view::npos) throw;
    return true;
  }
}

bool same_bits(const Gradients& first, const Gradients& second) {
  return std::ranges::equal(written_in(first), written_in(second),
                            [](const Tensor& x, const Tensor& y) { return same_bits(x, y); });
}

}  // namespace maskl::test
