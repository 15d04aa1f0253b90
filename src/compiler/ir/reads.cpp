#include "compiler/ir/reads.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>

#include "core/floats.hpp"

namespace maskl::ir {
namespace {

template <class Stored>
Stored stored_at(const void* address) {
  Stored value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

/// Where an index falls on an axis, once a negative one has counted from the end.
std::optional<std::int64_t> position_on_axis(std::int64_t index, std::int64_t size) {
  if (index < -size || index >= size) return std::nullopt;
  return index < 0 ? index + size : index;
}

/// How many values lie in [first, last], or more than the budget if they are too many or none.
std::int64_t extent(std::int64_t first, std::int64_t last) {
  const auto gap = static_cast<std::uint64_t>(wrapping_sub(last, first));
  return last < first || gap > box_budget ? box_budget + 1 : static_cast<std::int64_t>(gap) + 1;
}

/// Calls `visit` with each index of a box, or returns false if that would pass the budget at `cost` for each.
template <class Visit>
bool visit_box(Indices box, std::int64_t cost, Visit visit) {
  const std::size_t axes = box.size() / 2;
  std::array<std::int64_t, Tensor::max_rank> index{};
  for (std::size_t axis = 0; axis < axes && cost <= box_budget; ++axis) {
    index[axis] = box[2 * axis];
    cost *= extent(box[2 * axis], box[2 * axis + 1]);
  }
  if (cost > box_budget) return false;
  while (true) {
    visit(Indices(index.data(), axes));
    std::size_t axis = axes;
    for (; axis > 0 && index[axis - 1] == box[2 * axis - 1]; --axis) index[axis - 1] = box[2 * axis - 2];
    if (axis == 0) return true;
    ++index[axis - 1];
  }
}

std::int64_t row_cost(const Tensor& tensor) {
  return std::clamp<std::int64_t>(tensor.shape[tensor.rank - 1], 1, box_budget + 1);
}

}  // namespace

Datum element_at(const void* address, DType dtype) {
  switch (dtype) {
    case DType::boolean: return {.integer = stored_at<std::uint8_t>(address) != 0 ? 1 : 0};
    case DType::u8: return {.integer = stored_at<std::uint8_t>(address)};
    case DType::i8: return {.integer = stored_at<std::int8_t>(address)};
    case DType::i16: return {.integer = stored_at<std::int16_t>(address)};
    case DType::i32: return {.integer = stored_at<std::int32_t>(address)};
    case DType::i64: return {.integer = stored_at<std::int64_t>(address)};
    case DType::f16: return {.real = float_from_f16(stored_at<std::uint16_t>(address))};
    case DType::bf16: return {.real = float_from_bf16(stored_at<std::uint16_t>(address))};
    case DType::f32: return {.real = stored_at<float>(address)};
    case DType::f64: return {.real = stored_at<double>(address)};
    case DType::e5m2: return {.real = float_from_e5m2(stored_at<std::uint8_t>(address))};
    case DType::e4m3: return {.real = float_from_e4m3(stored_at<std::uint8_t>(address))};
  }
  return {};
}

Datum scalar_of(const Value& value) {
  if (const auto* tensor = std::get_if<Tensor>(&value.held)) return element_at(tensor->data, tensor->dtype);
  if (const auto* real = std::get_if<double>(&value.held)) return {.real = *real};
  if (const auto* flag = std::get_if<bool>(&value.held)) return {.integer = *flag ? 1 : 0};
  return {.integer = std::get<std::int64_t>(value.held)};
}

std::int64_t length(const Tensor& tensor, Indices indices) {
  for (std::size_t axis = 0; axis < indices.size(); ++axis) {
    if (!position_on_axis(indices[axis], tensor.shape[axis])) return 0;
  }
  return tensor.shape[indices.size()];
}

Row row_of(const Tensor& tensor, Indices indices) {
  const auto last = static_cast<std::size_t>(tensor.rank - 1);
  if (tensor.shape[last] == 0) return {};
  std::int64_t offset = 0;
  for (std::size_t axis = 0; axis < last; ++axis) {
    const std::optional<std::int64_t> position = position_on_axis(indices[axis], tensor.shape[axis]);
    if (!position) return {};
    offset += *position * tensor.strides[axis];
  }
  const auto bytes = static_cast<std::int64_t>(size_of(tensor.dtype));
  return {static_cast<const std::byte*>(tensor.data) + offset * bytes, tensor.shape[last], tensor.strides[last] * bytes,
          tensor.dtype};
}

Datum load(const Tensor& tensor, Indices indices) {
  const Row row = row_of(tensor, indices);
  const std::optional<std::int64_t> position = position_on_axis(indices.back(), row.length);
  return position ? row[*position] : Datum{};
}

std::int64_t count(const Row& row, Datum value, std::int64_t i, std::int64_t first) {
  std::int64_t matches = 0;
  for (std::int64_t at = first; at <= i && at < row.length; ++at) matches += row[at] == value ? 1 : 0;
  return matches;
}

std::int64_t segment(const Row& row, std::int64_t i) {
  std::int64_t low = 0;
  std::int64_t high = row.length;
  while (low < high) {
    const std::int64_t middle = (low + high) / 2;
    if (row[middle].integer <= i) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low - 1;
}

bool contains(const Row& row, Datum value) { return count(row, value, greatest_int) > 0; }

std::int64_t box_min(const Tensor& tensor, Indices box) {
  std::int64_t least = greatest_int;
  const auto visit = [&](Indices at) { least = std::min(least, load(tensor, at).integer); };
  return visit_box(box, 1, visit) ? least : least_int;
}

std::int64_t box_max(const Tensor& tensor, Indices box) {
  std::int64_t greatest = least_int;
  const auto visit = [&](Indices at) { greatest = std::max(greatest, load(tensor, at).integer); };
  return visit_box(box, 1, visit) ? greatest : greatest_int;
}

bool any_in(const Tensor& tensor, Indices rows, std::int64_t low, std::int64_t high) {
  bool found = false;
  const auto visit = [&](Indices at) {
    const Row row = row_of(tensor, at);
    for (std::int64_t i = 0; i < row.length && !found; ++i) found = low <= row[i].integer && row[i].integer <= high;
  };
  return high < low || !visit_box(rows, row_cost(tensor), visit) || found;
}

bool all_in(const Tensor& tensor, Indices rows, std::int64_t low, std::int64_t high) {
  const std::int64_t values = extent(low, high);
  bool all = true;
  const auto visit = [&](Indices at) {
    const Row row = row_of(tensor, at);
    for (std::int64_t i = 0; i < values && all; ++i) all = contains(row, {.integer = low + i});
  };
  return visit_box(rows, row_cost(tensor) * values, visit) && all;
}

}  // namespace maskl::ir
