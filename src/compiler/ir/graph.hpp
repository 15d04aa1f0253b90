// A typed, hash-consed DAG. Equal expressions are one node, and a node comes after its operands.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <unordered_map>
#include <utility>
#include <vector>

#include "compiler/ir/arithmetic.hpp"
#include "compiler/ir/op.hpp"
#include "maskl/maskl.hpp"

namespace maskl::ir {

inline constexpr std::size_t max_named_parameters = 64;
/// With those that reordering adds.
inline constexpr std::size_t max_parameters = max_named_parameters + 8;

/// A node's index in its Graph.
enum class Id : std::uint32_t {};
constexpr std::size_t index_of(Id id) { return static_cast<std::size_t>(id); }

/// A span of Ints, inclusive.
struct Range {
  std::int64_t low = least_int;
  std::int64_t high = greatest_int;

  bool is_point() const { return low == high; }
  bool fits_32_bits() const { return std::in_range<std::int32_t>(low) && std::in_range<std::int32_t>(high); }
  bool operator==(const Range&) const = default;
};

struct Node {
  Op op;
  Type type;
  Uses uses;
  std::int64_t imm;
  std::vector<Id> args;
  /// Of the expression's structure alone, so it is the same however and whenever the node was built.
  std::uint64_t hash;
  Range range{};  ///< For a Token or Summary, what its table can hold.
};

/// The type that reading an element gives.
Type type_of(DType dtype);
/// The same for a parameter. A host float is a Double, though its dtype is f32.
Type type_of(const ParamType& type);

class Graph {
 public:
  Graph() = default;
  explicit Graph(std::vector<Parameter> parameters);

  /// Sorted by name. A node's imm and a call's arguments index this list.
  /// Only those whose rows were unrolled have a row_length.
  const std::vector<Parameter>& parameters() const { return parameters_; }
  void fix_row_length(std::size_t parameter, std::int64_t length) { parameters_[parameter].type.row_length = length; }

  /// Making a node invalidates references to the others.
  const Node& operator[](Id id) const { return nodes_[index_of(id)]; }
  std::size_t size() const { return nodes_.size(); }

  Id boolean(bool value);
  Id integer(std::int64_t value);
  Id real(float value);
  /// A real is rounded to the type.
  Id constant(Type type, Datum value);
  Id var(Var var);
  /// Infers the type and the uses, and folds nothing. Ill-typed operands are an internal error.
  Id make(Op op, std::vector<Id> args, std::int64_t imm = 0);
  /// Prefix, Token and Summary, whose type and uses are those of the table that they read.
  Id table_read(Op op, std::int64_t table, Type type, Uses uses, std::vector<Id> args = {}, Range range = {});
  /// The same operator on other operands.
  Id with_args(Id id, std::vector<Id> args);

  /// The nodes that the roots need, operands first, in an order that depends on structure alone.
  std::vector<Id> post_order(std::span<const Id> roots) const;

 private:
  Id intern(Node node);

  std::vector<Parameter> parameters_;
  std::vector<Node> nodes_;
  std::unordered_multimap<std::uint64_t, Id> by_hash_;
};

double real_of(const Node& constant);
Datum datum_of(const Node& constant);

/// Without a mask, `mask` is true; without a score, `score` is Var::Score.
struct Program {
  Graph graph;
  Id mask{};
  Id score{};
};

}  // namespace maskl::ir
