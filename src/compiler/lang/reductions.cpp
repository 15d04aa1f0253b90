#include "compiler/lang/reductions.hpp"

#include <algorithm>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "compiler/lang/builtins.hpp"
#include "compiler/lang/real_operators.hpp"

namespace maskl::lang {
namespace {

using ir::Id;
using ir::Op;

/// For inspecting a program whose rows are not bound.
constexpr std::int64_t guessed_length = 2;

bool is_over_rows(const ir::Node& node) { return (node.uses & ir::uses_entry) != 0; }

}  // namespace

Reducer::Reducer(ir::Graph& graph, const Names& names, const Tree& tree) : graph_(graph), names_(names) {
  const auto reduces = [](const Expr& expr) {
    return expr.kind == Expr::Kind::Builtin && builtins()[expr.index].reduces(expr.operands.size());
  };
  if (std::ranges::any_of(tree.exprs, reduces)) entry_ = graph.table_read(Op::Token, 0, ir::Type::Int, ir::uses_entry);
}

bool Reducer::is_row(Id id) const { return graph_[id].op == Op::Load && graph_[id].args.back() == entry_; }

std::vector<Id> Reducer::nodes_over_rows(Id body) const {
  std::vector<Id> nodes{body};
  std::unordered_set<Id> seen{body};
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    for (const Id arg : graph_[nodes[i]].args) {
      if (arg != entry_ && is_over_rows(graph_[arg]) && seen.insert(arg).second) nodes.push_back(arg);
    }
  }
  std::ranges::sort(nodes);
  return nodes;
}

std::optional<Id> Reducer::as_search(Op op, Id body) {
  const ir::Node test = graph_[body];
  if (!(op == Op::Or && test.op == Op::Eq) && !(op == Op::And && test.op == Op::Ne)) return std::nullopt;
  for (const std::size_t side : {0, 1}) {
    const Id value = test.args[1 - side];
    if (!is_row(test.args[side]) || is_over_rows(graph_[value])) continue;
    ir::Node row = graph_[test.args[side]];
    row.args.back() = value;
    const Id found = graph_.make(Op::In, std::move(row.args), row.imm);
    return op == Op::Or ? found : graph_.make(Op::Not, {found});
  }
  return std::nullopt;
}

std::int64_t Reducer::fix_length(const Site& site, const std::vector<Id>& nodes) {
  const ParamType* longest = nullptr;
  for (const Id id : nodes) {
    if (!is_row(id)) continue;
    const auto parameter = static_cast<std::size_t>(graph_[id].imm);
    const ParamType& type = names_.parameters[parameter].type;
    if (!type.row_length) {
      if (names_.purpose == Purpose::Inspect) continue;
      site.fail(ErrorCode::binding, site.expr.extent,
                "'{}' is compiled for the length of its rows, so the type of '{}' "
                "needs a row_length",
                site.symbol(), type.name);
    }
    if (static_cast<std::uint64_t>(*type.row_length) > max_reduced_entries) {
      site.fail(
          ErrorCode::limit, site.expr.extent,
          "the rows of '{}' have {} entries, past the limit of {} for '{}'; reduce them beforehand, or use `in` or "
          "count(), which take any length",
          type.name, *type.row_length, max_reduced_entries, site.symbol());
    }
    graph_.fix_row_length(parameter, *type.row_length);
    if (longest == nullptr || longest->row_length == 1) longest = &type;
    if (type.row_length != 1 && type.row_length != longest->row_length) {
      site.fail(ErrorCode::binding, site.expr.extent, "the rows of '{}' have {} entries, but those of '{}' have {}",
                longest->name, longest->row_length.value_or(0), type.name, *type.row_length);
    }
  }
  return longest != nullptr ? longest->row_length.value_or(0) : guessed_length;
}

Id Reducer::at(const std::vector<Id>& nodes, std::int64_t index) {
  std::unordered_map<Id, Id> made;
  for (const Id id : nodes) {
    std::vector<Id> args = graph_[id].args;
    for (Id& arg : args) {
      if (arg == entry_) {
        arg = graph_.integer(graph_.parameters()[graph_[id].imm].type.row_length == 1 ? 0 : index);
      } else if (is_over_rows(graph_[arg])) {
        arg = made.at(arg);
      }
    }
    made.emplace(id, graph_.with_args(id, std::move(args)));
  }
  return made.at(nodes.back());
}

Id Reducer::reduce(const Site& site, Op op, Id body) {
  const bool is_extreme = op == Op::Min || op == Op::Max;
  if (!is_over_rows(graph_[body])) {
    if (names_.unbound != 0) return body;
    site.fail(
        ErrorCode::type, site.expr.extent,
        "'{}' takes {}a row: a tensor with all but its last index given, as in `{}(t[q])`, or an expression of rows",
        site.symbol(), is_extreme ? "at least 2 arguments, or " : "", site.symbol());
  }
  if (const std::optional<Id> search = as_search(op, body)) return *search;

  const std::vector<Id> nodes = nodes_over_rows(body);
  const std::int64_t length = fix_length(site, nodes);
  unrolled_nodes_ += (nodes.size() + 1) * static_cast<std::size_t>(length + 1);
  if (unrolled_nodes_ > max_nodes) {
    site.fail(ErrorCode::limit, site.expr.extent, "unrolled over their rows, the reductions pass the limit of {} nodes",
              max_nodes);
  }
  if (length == 0) {
    if (is_extreme) site.fail(ErrorCode::binding, site.expr.extent, "'{}' of an empty row has no value", site.symbol());
    return graph_.constant(graph_[body].type, {.integer = op == Op::And ? 1 : 0});
  }
  std::vector<Id> entries{at(nodes, 0)};
  Id result = entries.front();
  for (std::int64_t index = 1; index < length; ++index) {
    result = graph_.make(op, {result, entries.emplace_back(at(nodes, index))});
  }
  const bool has_gradient = is_real(graph_[result].type) && site.program.tree->text.is_score;
  return is_extreme && has_gradient ? with_shared_gradient(graph_, result, entries) : result;
}

void Reducer::check_reduced(const Site& site, Id result) const {
  if (!is_over_rows(graph_[result])) return;
  const Id row = nodes_over_rows(result).front();
  site.fail(
      names_.unbound != 0 ? ErrorCode::type : ErrorCode::binding, site.operand(0).extent,
      "this has a value for each entry of a row of '{}'; give that its last index, or use sum, any, all, min or max",
      graph_.parameters()[graph_[row].imm].type.name);
}

}  // namespace maskl::lang
