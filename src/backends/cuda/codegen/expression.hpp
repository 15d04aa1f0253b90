// IR nodes as CUDA C++ statements.
#pragma once

#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "compiler/ir/graph.hpp"
#include "compiler/passes/ranges.hpp"

namespace maskl::cuda {

/// A parameter's field in a program's Data.
std::string field_of(const Parameter& parameter);

/// Decides each node's C++ type and spelling. Generated functions call their Data `d` and their Context `c`.
class Dialect {
 public:
  /// `exact` is indexed by node; the floats that it leaves unmarked may be approximated.
  Dialect(const ir::Graph& graph, std::vector<bool> exact, bool coarse_tanh)
      : graph_(graph), ranges_(graph), exact_(std::move(exact)), coarse_tanh_(coarse_tanh) {}

  const ir::Graph& graph() const { return graph_; }
  const std::vector<bool>& exact() const { return exact_; }
  bool coarse_tanh() const { return coarse_tanh_; }
  /// bool, float, double, i64, or i32 where the node's range allows.
  std::string_view type_of(ir::Id id);
  /// An expression of that type, given one for each operand.
  std::string spell(ir::Id id, std::span<const std::string> operands);
  /// An Int as the index of a read.
  std::string index(ir::Id id, const std::string& text);
  /// The row that a read's first operands select.
  std::string spell_row(ir::Id read, std::span<const std::string> operands);
  /// Where a read's gradient is added, given its indices.
  std::string spell_gradient(ir::Id read, std::span<const std::string> indices);
  /// Whether the node costs nothing to spell again wherever it is used.
  bool is_free(ir::Id id) const;

 private:
  std::string constant(ir::Id id);
  /// A call with a read's tensor and the indices of its row.
  std::string on_indices(std::string_view function, ir::Id read, std::span<const std::string> operands);
  std::string read(ir::Id id, std::span<const std::string> operands);
  std::string on_ints(ir::Id id, std::span<const std::string> operands);
  std::string on_reals(ir::Id id, std::span<const std::string> x) const;
  bool is_host_scalar(ir::Id id) const;
  std::string as(std::string_view type, ir::Id id, const std::string& text);

  const ir::Graph& graph_;
  passes::Ranges ranges_;
  std::vector<bool> exact_;
  bool coarse_tanh_;
};

/// Whether NVRTC would take so long over these expressions that they run from a tape.
bool needs_tape(const ir::Graph& graph, std::span<const ir::Id> roots);

/// The statements of one generated function.
class Body {
 public:
  explicit Body(Dialect& dialect) : dialect_(dialect) {}

  /// The function already has this node's value, under this name.
  void given(ir::Id id, std::string name) { known_.emplace(id, std::move(name)); }
  /// Adds the statements that the roots need, and returns an expression for each. A tape uses the given
  /// leaves, and computes all else itself.
  std::vector<std::string> compute(std::span<const ir::Id> roots);
  const std::string& statements() const { return statements_; }

 private:
  std::vector<std::string> compute_inline(std::span<const ir::Id> roots);
  std::vector<std::string> compute_by_tape(std::span<const ir::Id> roots);

  Dialect& dialect_;
  std::unordered_map<ir::Id, std::string> known_;
  std::string statements_;
  int locals_ = 0;
};

}  // namespace maskl::cuda
