#include "api/arguments/overlap.hpp"

namespace maskl::api {
namespace {

/// Checks one written tensor against anything that may hold another.
struct Apart {
  const Checked& written;

  void from(std::string_view name, const Tensor& other) const {
    check_apart(written, {name, other, check_shape(name, other)});
  }
  template <class Held>
  void from(std::string_view name, const std::optional<Held>& other) const {
    if (other) from(name, *other);
  }
  void from(std::string_view name, const Value& other) const { from_variant(name, other.held); }
  void from(std::string_view name, const Offset& other) const { from_variant(name, other.held); }
  void from(const Params& params) const {
    for (const auto& [name, value] : params) from(name, value);
  }
  void from_variant(std::string_view name, const auto& held) const {
    if (const auto* tensor = std::get_if<Tensor>(&held)) from(name, *tensor);
  }
};

}  // namespace

void check_apart_from_settings(const Checked& written, const Inputs& inputs) {
  const Apart apart{written};
  apart.from(inputs.params);
  apart.from("q_offset", inputs.q_offset);
  apart.from("kv_offset", inputs.kv_offset);
  apart.from("cu_seqlens_q", inputs.cu_seqlens_q);
  apart.from("cu_seqlens_kv", inputs.cu_seqlens_kv);
  apart.from("q_lens", inputs.q_lens);
  apart.from("kv_lens", inputs.kv_lens);
  apart.from("page_table", inputs.page_table);
  apart.from("k_scale", inputs.k_scale);
  apart.from("v_scale", inputs.v_scale);
  apart.from("sinks", inputs.sinks);
  apart.from("seed", inputs.seed);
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
  apart.from(gradients->d_params);
  apart.from("d_sinks", gradients->d_sinks);
}

}  // namespace maskl::api
