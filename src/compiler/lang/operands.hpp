// Lowered values, and the checks that taking one as a number, a condition or a row needs.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "compiler/ir/graph.hpp"
#include "compiler/lang/inliner.hpp"
#include "compiler/lang/mixed_types.hpp"
#include "compiler/lang/precision.hpp"

namespace maskl::lang {

/// How an int was made, which says whether it may be a condition.
enum class Origin : std::uint8_t {
  Arithmetic,        // no
  Element,           // yes: a parameter, an element, or a choice between them
  BitTest,           // yes
  Inverted,          // no: ~x
  InvertedElement,   // no: ~t[i]
  CombinedElements,  // no: s[i] & t[j]
};

struct Typing {
  ir::Type type;
  Format format = Format::Own;
};

/// A value, or a parameter with the indices that it has been given so far.
struct Operand {
  ir::Id id{};
  Format format = Format::Own;
  Origin origin = Origin::Arithmetic;
  const Expr* square = nullptr;  ///< The `x ^ 2` that made it, if one did.
  std::optional<std::size_t> parameter{};
  std::array<ir::Id, Tensor::max_rank> indices{};
  std::size_t index_count = 0;
};

struct RowOperand {
  std::int64_t parameter;
  Typing element;
  std::vector<ir::Id> indices;
};

/// What all the expressions of a mask or a score share.
struct Context {
  ir::Graph& graph;
  ParameterSet unbound;         ///< The parameters whose types were inferred.
  std::optional<ir::Id> entry;  ///< The last index of a row that is taken for a value.
  Narrower narrower{graph};
};

/// The operands of one expression. Each method takes one of them in some role, or explains why it cannot have it.
class Operands {
 public:
  Operands(Context& context, const Site& site, std::span<const Operand> items)
      : context_(context), graph_(context.graph), site_(site), items_(items) {}

  const Site& site() const { return site_; }
  std::size_t size() const { return items_.size(); }

  /// A value of any type.
  Operand value(std::size_t i) const;
  ir::Type type(std::size_t i) const { return graph_[value(i).id].type; }
  bool is_condition(std::size_t i) const;
  /// Whether it takes the type of a float beside it, and with nothing that varies, the format too.
  bool is_number(std::size_t i) const;
  /// The type that these operands, or all of them, meet in. Double, as the least, stands for any real.
  Typing typing(std::span<const std::size_t> among, ir::Type least) const;
  Typing typing(ir::Type least = ir::Type::Int) const;

  ir::Id condition(std::size_t i) const;
  /// For arithmetic in the given type.
  ir::Id number(std::size_t i, ir::Type type) const;
  ir::Id converted(std::size_t i, ir::Type type) const;
  /// An int, or a bool as one.
  ir::Id integer(std::size_t i) const;
  /// Fails if it depends on q, kv or the score; `role` names it.
  void require_fixed(std::size_t i, ir::Id id, std::string_view role) const;
  RowOperand row(std::size_t i) const;
  /// The first operand, given the others as indices.
  Operand indexed() const;

 private:
  const Expr& expr(std::size_t i) const;
  std::size_t rank_of(std::size_t parameter) const;
  Typing typing_of(std::size_t parameter) const;
  [[noreturn]] void refuse_rank(Extent extent, std::size_t parameter, std::size_t indices, bool as_row) const;

  Context& context_;
  ir::Graph& graph_;
  const Site& site_;
  std::span<const Operand> items_;
};

}  // namespace maskl::lang
