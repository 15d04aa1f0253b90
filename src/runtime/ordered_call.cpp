#include "runtime/ordered_call.hpp"

#include <algorithm>
#include <cstdint>

#include "runtime/backend.hpp"
#include "runtime/host.hpp"

namespace maskl::runtime {

using abi::Padding;

OrderedCall::OrderedCall(const schedule::OrderForm& form, const Problem& given, const schedule::Boxes& boxes,
                         std::size_t label_bytes, const void* plan)
    : in_slots_(given), in_order_(given), offsets_(boxes.offsets) {
  // By address, since a plan that is only being measured is null.
  std::size_t head = 0;
  const auto take = [&](std::int64_t bytes) {
    void* const start = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(plan) + head);
    head += aligned_size(static_cast<std::size_t>(bytes));
    return start;
  };
  tables_.first_word = static_cast<abi::u64*>(take(room_for_seal));
  tables_.is_sorted = static_cast<abi::u32*>(take(sizeof(abi::u32)));
  tables_.has_labels = form.labels.has_value();
  for (const Side side : {queries, keys}) {
    const abi::Lattice& lattice = boxes.sides[side];
    const Planes planes(given.batch, schedule::uses_of_order(form, side));
    const std::int64_t bytes = planes.count() * lattice.slots * std::int64_t{sizeof(abi::i32)};
    if (form.is_lattice) take(lattice.slots / abi::corner_slots * std::int64_t{sizeof(abi::BoxCorner)});
    auto* const tokens = static_cast<abi::i32*>(take(bytes));
    tables_.sides[side] = {lattice, static_cast<abi::i32>(planes.sequences), static_cast<abi::i32>(planes.heads),
                           tokens, static_cast<abi::i32*>(take(form.is_lattice ? 0 : bytes))};

    Tensor table{.dtype = DType::i32, .rank = 3};
    table.data = tokens;
    table.shape = {planes.sequences, planes.heads, lattice.slots};
    table.strides = {planes.heads * lattice.slots, lattice.slots, 1};
    const std::size_t first = side * schedule::order_parameters / 2;
    values_[first] = table;
    values_[first + 1] = lattice.len;
    values_[first + 2] = boxes.offsets[side];

    abi::Axis& axis = side == queries ? in_slots_.batch.q : in_slots_.batch.kv;
    axis = {};
    axis.max_len = form.is_lattice ? lattice.slots : lattice.len;
  }
  label_memory_ = take(static_cast<std::int64_t>(label_bytes));
  in_slots_.plan_head = in_order_.plan_head = static_cast<std::int64_t>(head);

  std::ranges::copy(given.arguments, arguments_.begin());
  std::size_t count = given.arguments.size();
  for (const Value& value : values_) arguments_.at(count++) = &value;
  in_slots_.arguments = {arguments_.data(), count};
  in_slots_.lengths = {in_slots_.batch.q.max_len, in_slots_.batch.kv.max_len, false};
  in_slots_.box_tokens = boxes.tokens;
  in_slots_.keys_of_a_row = boxes.keys_of_a_row;
}

abi::RowOrder OrderedCall::order_of(Side side) const {
  const auto& [lattice, sequences, heads, tokens, spare] = tables_.sides[side];
  return {tokens, sequences > 1 ? heads * lattice.slots : 0, heads > 1 ? lattice.slots : 0, lattice.slots, lattice.len};
}

void OrderedCall::order_inputs(const KernelKey& key, Operands& operands) {
  order(operands.q, queries, key.head_dim, Padding::zeros);
  order(operands.q_tail, queries, operands.tail_dim, Padding::zeros);
  order(operands.k, keys, key.head_dim, Padding::zeros);
  order(operands.v, keys, key.value_dim, Padding::zeros);
  operands.dropout.queries = {order_of(queries), offsets_[queries]};
  operands.dropout.keys = {order_of(keys), offsets_[keys]};
}

void OrderedCall::order_forward(const KernelKey& key, Operands& operands) {
  order_inputs(key, operands);
  order(operands.out, queries, key.value_dim, Padding::discarded);
  order(operands.lse, queries, 1, Padding::discarded);
}

void OrderedCall::order_backward(const KernelKey& key, Operands& operands, GradientOperands& gradients) {
  order_inputs(key, operands);
  order(operands.out, queries, key.value_dim, Padding::zeros);
  order(operands.lse, queries, 1, Padding::infinity);
  order(gradients.d_out, queries, key.value_dim, Padding::zeros);
  order(gradients.d_lse, queries, 1, Padding::zeros);
  order(gradients.dq, queries, key.head_dim, Padding::discarded);
  order(gradients.dk, keys, key.head_dim, Padding::discarded);
  order(gradients.dv, keys, key.value_dim, Padding::discarded);
}

void OrderedCall::order(Rows& tensor, Side side, int dim, Padding padding) {
  // TMA counts steps of eight elements in 31 bits, in the tensor or in a copy whose rows are aligned.
  constexpr double most_elements = 0x1p34;
  const double heads = side == queries ? in_slots_.batch.heads : in_slots_.batch.kv_heads;
  const auto outers = static_cast<double>(tensor.outer_count), rows = static_cast<double>(tensor.row_count);
  const double span = (outers - 1) * static_cast<double>(tensor.outer_stride) +
                      (heads - 1) * static_cast<double>(tensor.head_stride) +
                      rows * static_cast<double>(tensor.row_stride);
  const bool has_boxes = in_slots_.box_tokens != 0 && std::max(span, outers * heads * rows * (dim + 8)) < most_elements;
  tensor.order =
      &(tensors_.at(tensor_count_++) = {order_of(side), padding, has_boxes ? &tables_.sides[side].lattice : nullptr});
}

}  // namespace maskl::runtime
