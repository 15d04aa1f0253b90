#include "api/reference/arguments.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "abi/dropout.h"
#include "core/fail.hpp"
#include "core/floats.hpp"

namespace maskl::api {
namespace {

std::int64_t offset_of(const Tensor& tensor, const Place& place) {
  return std::inner_product(place.begin(), place.end(), tensor.strides.begin(), std::int64_t{0});
}

std::int64_t integer_of(const Tensor& tensor, const Place& place) {
  const std::int64_t offset = offset_of(tensor, place);
  return tensor.dtype == DType::i32 ? static_cast<const std::int32_t*>(tensor.data)[offset]
                                    : static_cast<const std::int64_t*>(tensor.data)[offset];
}

/// Of a tensor with one value for all, or one for each.
Place one_or_each(const Tensor& tensor, std::int64_t index) { return tensor.elements() == 1 ? Place{} : Place{index}; }

std::int64_t position_of(const Offset& offset, std::int64_t b, std::int64_t at_the_end) {
  if (const auto* each = std::get_if<Tensor>(&offset.held)) return integer_of(*each, one_or_each(*each, b));
  if (const auto* position = std::get_if<std::int64_t>(&offset.held)) return *position;
  return std::holds_alternative<AlignEnd>(offset.held) ? at_the_end : 0;
}

std::int64_t length_of(const Tensor& tensor, const std::optional<Tensor>& starts, const std::optional<Tensor>& used,
                       std::int64_t b) {
  if (used) return integer_of(*used, {b});
  return starts ? integer_of(*starts, {b + 1}) - integer_of(*starts, {b}) : tensor.shape[2];
}

}  // namespace

double element_of(const Tensor& tensor, const Place& place) {
  const std::int64_t offset = offset_of(tensor, place);
  return tensor.dtype == DType::f64 ? static_cast<const double*>(tensor.data)[offset]
                                    : load_float(tensor.data, tensor.dtype, offset);
}

void read_row(std::vector<double>& row, const Tensor& tensor, const Place& place) {
  row.resize(static_cast<std::size_t>(tensor.shape[tensor.rank - 1]));
  std::int64_t offset = offset_of(tensor, place);
  for (double& element : row) {
    element = load_float(tensor.data, tensor.dtype, offset);
    offset += tensor.strides[tensor.rank - 1];
  }
}

void read_cached_row(std::vector<double>& row, const Tensor& tensor, const Place& place) {
  if (tensor.dtype != DType::u8) return read_row(row, tensor, place);
  const auto* bytes = static_cast<const std::byte*>(tensor.data) + offset_of(tensor, place);
  row.resize(tensor.shape[tensor.rank - 1] == 512 ? 512 : 576);
  for (std::int64_t i = 0; i < std::ssize(row); ++i) {
    const float value = i < 512 ? load_float(bytes, DType::e4m3, i) * load_float(bytes + 512, DType::f32, i / 128)
                                : load_float(bytes + 528, DType::bf16, i - 512);
    row[static_cast<std::size_t>(i)] = float_from_bf16(bf16_from_float(value));
  }
}

void ReferenceArguments::read_query(std::vector<double>& row, const ir::Point& at) const {
  read_row(row, in_.q, query_of(at));
  if (!in_.q_tail) return;
  std::vector<double> tail;
  read_row(tail, *in_.q_tail, query_of(at));
  row.insert(row.end(), tail.begin(), tail.end());
}

ir::Point ReferenceArguments::first_pair(std::int64_t b, std::int64_t h) const {
  ir::Point at{.b = b, .h = h, .num_heads = heads(), .num_kv_heads = in_.k.shape[1]};
  if (in_.cu_seqlens_q) at.q_start = integer_of(*in_.cu_seqlens_q, {b});
  if (in_.cu_seqlens_kv) at.kv_start = integer_of(*in_.cu_seqlens_kv, {b});
  at.q_len = length_of(in_.q, in_.cu_seqlens_q, in_.q_lens, b);
  if (at.q_len == 0) return at;
  at.kv_len = length_of(in_.k, in_.cu_seqlens_kv, in_.kv_lens, b);
  at.kv = at.kv_offset = position_of(in_.kv_offset, b, 0);
  at.q = at.q_offset = position_of(in_.q_offset, b, at.kv_offset + at.kv_len - at.q_len);
  return at;
}

Place ReferenceArguments::query_of(const ir::Point& at) const {
  const std::int64_t row = at.q - at.q_offset;
  return in_.cu_seqlens_q ? Place{at.q_start + row, at.h} : Place{at.b, at.h, row};
}

Place ReferenceArguments::key_of(const ir::Point& at) const {
  const std::int64_t column = at.kv - at.kv_offset;
  const std::int64_t head = kv_head_of(at.h);
  if (in_.cu_seqlens_kv) return {at.kv_start + column, head};
  if (!in_.page_table) return {at.b, head, column};
  const std::int64_t page = integer_of(*in_.page_table, {at.b, column / in_.k.shape[2]});
  if (page < 0 || page >= in_.k.shape[0]) {
    fail(ErrorCode::argument, "key {} of sequence {} is kept, but lies in page {} of {}", column, at.b, page,
         in_.k.shape[0]);
  }
  return {page, head, column % in_.k.shape[2]};
}

double ReferenceArguments::scale_of(const std::optional<Value>& scale, std::int64_t b, std::int64_t h) const {
  const auto number = [&]<class Held>(const Held& held) {
    if constexpr (std::is_same_v<Held, Tensor>) {
      if (held.rank < 2) return element_of(held, one_or_each(held, kv_head_of(h)));
      return element_of(held, {held.shape[0] == 1 ? 0 : b, held.shape[1] == 1 ? 0 : kv_head_of(h)});
    } else {
      return static_cast<double>(held);
    }
  };
  return scale ? std::visit(number, scale->held) : 1;
}

double ReferenceArguments::product_scale(std::int64_t b, std::int64_t h) const {
  const std::int64_t dim = in_.q.shape[in_.q.rank - 1] + (in_.q_tail ? in_.q_tail->shape[in_.q.rank - 1] : 0);
  const double usual = 1 / std::sqrt(static_cast<double>(dim));
  return (in_.scale ? *in_.scale : usual) * scale_of(in_.q_scale, b, h) * scale_of(in_.k_scale, b, h);
}

double ReferenceArguments::sink(std::int64_t h) const {
  return in_.sinks ? element_of(*in_.sinks, {h}) : -std::numeric_limits<double>::infinity();
}

double ReferenceArguments::dropout_at(const ir::Point& at) const {
  if (in_.dropout == 0) return 1;
  if (!in_.seed) fail(ErrorCode::argument, "the reference needs the seed that dropout used");
  const auto* tensor = std::get_if<Tensor>(&in_.seed->held);
  const std::int64_t seed = tensor != nullptr ? integer_of(*tensor, {}) : std::get<std::int64_t>(in_.seed->held);
  // The hash is the pattern's definition.
  const abi::DropoutKeys head =
      abi::dropout_keys({nullptr, seed, 0, 1}, static_cast<int>(at.b), static_cast<int>(at.h));
  const bool is_kept = abi::dropout_keeps(abi::dropout_query_word(head, static_cast<int>(at.q)),
                                          abi::dropout_key_word(head, static_cast<int>(at.kv)),
                                          static_cast<abi::u32>(std::ldexp(double{in_.dropout}, 32)));
  return is_kept ? 1 / (1 - double{in_.dropout}) : 0;
}

std::vector<const Value*> ReferenceArguments::bound_to(const std::vector<Parameter>& parameters) const {
  std::vector<const Value*> values;
  values.reserve(parameters.size());
  for (const Parameter& parameter : parameters) {
    values.push_back(&std::ranges::find(in_.params, parameter.type.name, &Param::name)->value);
  }
  return values;
}

}  // namespace maskl::api
