#include "backends/cpu/frame.hpp"

#include <array>
#include <bit>

#include "backends/cpu/math/math.hpp"

namespace maskl::cpu {
namespace {

using ir::Op;

/// Past this many elements, trying a tile's pairs in compiled code is quicker than visiting its box here.
constexpr double largest_useful_box = 512;

template <class Real>
void exact_reals(std::int64_t code, std::int64_t lanes, void* values, const void* /*tensor*/) {
  const auto op = static_cast<Op>(code);
  auto* x = static_cast<Real*>(values);
  const Real* y = info_of(op).arity == 2 ? x + lanes : x;
  for (std::int64_t lane = 0; lane < lanes; ++lane) x[lane] = static_cast<Real>(ir::apply_double(op, x[lane], y[lane]));
}

void quick_floats(std::int64_t op, std::int64_t /*lanes*/, void* values, const void* /*tensor*/) {
  usable_maths().front()->approximate(static_cast<Op>(op), static_cast<float*>(values));
}

std::int64_t evaluate_box(Op op, const Tensor& tensor, ir::Indices operands) {
  if (op == Op::AnyIn || op == Op::AllIn) {
    const std::size_t rows = operands.size() - 2;
    return (op == Op::AnyIn ? ir::any_in : ir::all_in)(tensor, operands.first(rows), operands[rows], operands.back())
               ? 1
               : 0;
  }
  double elements = 1;
  for (std::size_t i = 0; i < operands.size(); i += 2) {
    elements *= static_cast<double>(operands[i + 1]) - static_cast<double>(operands[i]) + 1;
  }
  if (elements > largest_useful_box) return op == Op::BoxMin ? ir::least_int : ir::greatest_int;
  return op == Op::BoxMin ? ir::box_min(tensor, operands) : ir::box_max(tensor, operands);
}

void boxes(std::int64_t op, std::int64_t lanes, void* values, const void* address) {
  const auto& tensor = *static_cast<const Tensor*>(address);
  auto* cells = static_cast<Cell*>(values);
  const std::size_t count = 2 * static_cast<std::size_t>(tensor.rank);
  std::array<Cell, std::size_t{2} * Tensor::max_rank> operands{};
  for (std::int64_t lane = 0; lane < lanes; ++lane) {
    const auto previous = operands;
    for (std::size_t i = 0; i < count; ++i) operands[i] = cells[i * lanes + lane];
    const bool repeats = lane > 0 && operands == previous;
    cells[lane] = repeats ? cells[lane - 1] : evaluate_box(static_cast<Op>(op), tensor, {operands.data(), count});
  }
}

Cell cell_of(Helper helper) { return reinterpret_cast<Cell>(helper); }

}  // namespace

Cell cell_of(ir::Type type, ir::Datum value) {
  if (type == ir::Type::Double) return std::bit_cast<Cell>(value.real);
  return type == ir::Type::Float ? std::bit_cast<std::uint32_t>(static_cast<float>(value.real)) : value.integer;
}

ir::Datum datum_of(ir::Type type, Cell cell) {
  if (type == ir::Type::Double) return {.real = std::bit_cast<double>(cell)};
  if (type == ir::Type::Float) return {.real = std::bit_cast<float>(static_cast<std::uint32_t>(cell))};
  return {.integer = cell};
}

Slots::Slots(const ir::Graph& graph, const passes::Hoisted& part) : first_count_(double_helper + 1) {
  for (const Parameter& parameter : graph.parameters()) {
    parameters_.push_back(first_count_);
    first_count_ += 2 + 2 * static_cast<std::size_t>(parameter.type.rank);
  }
  first_token_ = first_count_ + part.counts.size();
  end_ = first_token_ + part.tokens.size();
}

Frame frame_of(const Slots& slots, const ir::Graph& graph, std::span<const Value* const> arguments) {
  Frame frame(slots.end());
  frame[Slots::exact_float_helper] = cell_of(exact_reals<float>);
  frame[Slots::double_helper] = cell_of(exact_reals<double>);
  frame[Slots::quick_float_helper] = cell_of(quick_floats);
  frame[Slots::box_helper] = cell_of(boxes);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    if (arguments[i] == nullptr) continue;
    const ParamType& type = graph.parameters()[i].type;
    if (type.rank == 0) {
      frame[slots.value(i)] = cell_of(ir::type_of(type), ir::scalar_of(*arguments[i]));
      continue;
    }
    const auto& tensor = std::get<Tensor>(arguments[i]->held);
    frame[slots.value(i)] = reinterpret_cast<Cell>(tensor.data);
    frame[slots.tensor(i)] = reinterpret_cast<Cell>(&tensor);
    for (std::size_t axis = 0; axis < static_cast<std::size_t>(tensor.rank); ++axis) {
      frame[slots.size(i, axis)] = tensor.shape[axis];
      frame[slots.stride_bytes(i, axis)] =
          ir::wrapping_mul(tensor.strides[axis], static_cast<Cell>(size_of(tensor.dtype)));
    }
  }
  return frame;
}

void set_variables(Frame& frame, const ir::Point& point) {
  const auto set = [&](ir::Var var, Cell value) { frame[static_cast<std::size_t>(var)] = value; };
  set(ir::Var::B, point.b);
  set(ir::Var::H, point.h);
  set(ir::Var::QOffset, point.q_offset);
  set(ir::Var::KvOffset, point.kv_offset);
  set(ir::Var::QStart, point.q_start);
  set(ir::Var::KvStart, point.kv_start);
  set(ir::Var::QLen, point.q_len);
  set(ir::Var::KvLen, point.kv_len);
  set(ir::Var::NumHeads, point.num_heads);
  set(ir::Var::NumKvHeads, point.num_kv_heads);
}

}  // namespace maskl::cpu
