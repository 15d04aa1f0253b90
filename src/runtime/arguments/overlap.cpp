#include "runtime/arguments/overlap.hpp"

#include "maskl/experimental_options.hpp"

namespace maskl::runtime {
namespace {

/// Checks one written tensor against anything that may hold another.
struct Apart {
  const Checked& written;

  void from(std::string_view name, const auto& option) const {
    if (const Tensor* other = experimental::tensor_in(option))
      check_apart(written, {name, *other, check_shape(name, *other)});
  }
};

}  // namespace

void check_apart_from_settings(const Checked& written, const Inputs& inputs) {
  experimental::for_each_setting(inputs,
                                 [&](std::string_view name, const Tensor& other) { Apart{written}.from(name, other); });
}

void check_apart(const Region& region, const Inputs& inputs, const Outputs* outputs, const Gradients* gradients) {
  const auto bytes = static_cast<std::int64_t>(region.bytes);
  const Tensor view{const_cast<void*>(region.data), DType::u8, inputs.q.device, 1, {bytes}, {1}};
  const Checked written{region.name, view, {0, bytes}};
  check_apart_from_settings(written, inputs);
  if (outputs == nullptr) return;
  const Apart apart{written};
  apart.from("q", inputs.q);
  apart.from("k", inputs.k);
  apart.from("v", inputs.v);
  apart.from("out", outputs->out);
  apart.from("lse", outputs->lse);
  if (gradients == nullptr) return;
  apart.from("d_out", gradients->d_out);
  apart.from("d_lse", gradients->d_lse);
  apart.from("dq", gradients->dq);
  apart.from("dk", gradients->dk);
  apart.from("dv", gradients->dv);
  for (const auto& [name, value] : gradients->d_params) apart.from(name, value);
  apart.from("d_sinks", gradients->d_sinks);
}

}  // namespace maskl::runtime
