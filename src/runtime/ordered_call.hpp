// The call that a reordered program gets, and the tables at the head of its plan.
#pragma once

#include <array>
#include <cstddef>

#include "abi/ordering.h"
#include "compiler/schedule/boxes.hpp"
#include "compiler/schedule/reorder.hpp"
#include "runtime/call.hpp"
#include "runtime/kernel_key.hpp"
#include "runtime/tensor_order.hpp"

namespace maskl::runtime {

class OrderedCall {
 public:
  /// The head ends with `label_bytes` for the back end. Given no `plan`, it only measures.
  OrderedCall(const schedule::OrderForm& form, const Problem& given, const schedule::Boxes& boxes,
              std::size_t label_bytes = 0, const void* plan = nullptr);
  OrderedCall(const OrderedCall&) = delete;
  OrderedCall& operator=(const OrderedCall&) = delete;

  const Problem& in_slots() const { return in_slots_; }
  /// For the plain program, in a plan that has the same head.
  const Problem& in_order() const { return in_order_; }
  const abi::OrderingArguments& tables() const { return tables_; }
  void* label_memory() const { return label_memory_; }

  /// They change the operands to refer to this.
  void order_forward(const KernelKey& key, Operands& operands);
  void order_backward(const KernelKey& key, Operands& operands, GradientOperands& gradients);

 private:
  enum Side : std::uint8_t { queries, keys };

  abi::RowOrder order_of(Side side) const;
  void order_inputs(const KernelKey& key, Operands& operands);
  void order(Rows& tensor, Side side, int dim, abi::Padding padding);

  Problem in_slots_, in_order_;
  abi::OrderingArguments tables_{};
  std::array<abi::i32, 2> offsets_;
  void* label_memory_ = nullptr;
  std::array<Value, schedule::order_parameters> values_;
  std::array<const Value*, ir::max_parameters> arguments_{};
  std::array<TensorOrder, 11> tensors_{};
  std::size_t tensor_count_ = 0;
};

}  // namespace maskl::runtime
