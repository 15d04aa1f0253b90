// Masks whose tokens gain from another order: lattices and groups. They are read from the simplified IR.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <vector>

#include "compiler/passes/expr.hpp"
#include "compiler/passes/pipeline.hpp"

namespace maskl::schedule {

struct OrderForm {
  ir::Program simple;
  ir::Id written_mask{}, written_score{};  ///< In the same graph.
  bool is_lattice = false;                 ///< Otherwise it has groups.
  /// A lattice's mask, less its global tokens and its one-sided conditions on tensors. The host can evaluate it.
  ir::Id shape{};
  /// Masks that add up to `shape`, such as an image's rows and its columns. Each is about a product of its axes.
  std::vector<ir::Id> alternatives{};
  std::vector<std::size_t> scalars{};  ///< The parameters that `shape` reads.
  /// An Int of a query, and one of a key. In a lattice it is 1 for a global token and else 0. With groups it has
  /// abi::group_label_bits, and the mask keeps only pairs whose labels are equal.
  std::optional<std::array<ir::Id, 2>> labels{};
};

/// It follows from the optimised mask alone, so programs that share plans agree.
std::optional<OrderForm> order_form_of(const passes::Optimised& program);

/// A program whose score has the labels as its two token tables.
passes::Optimised label_program(const OrderForm& form);

/// The operands of a chain of And, or of Or, each once.
std::vector<passes::Expr> terms_of(passes::Expr chain, ir::Op op);

}  // namespace maskl::schedule
