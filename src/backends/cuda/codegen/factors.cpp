#include "backends/cuda/codegen/factors.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <optional>
#include <unordered_set>
#include <vector>

#include "backends/cuda/codegen/expression.hpp"
#include "compiler/ir/exactness.hpp"
#include "compiler/passes/dependence.hpp"
#include "compiler/passes/tape.hpp"

namespace maskl::cuda {
namespace {

using ir::Id;
using ir::Op;
using passes::uses_pair;

/// Past this passes::compile_cost, the copies of each factor take too long to compile.
constexpr std::size_t costliest_mask = 200;

bool is_of_pairs(const ir::Node& node) { return (node.uses & uses_pair) == uses_pair; }
bool joins_factors(const ir::Node& node) {
  return is_of_pairs(node) && (node.op == Op::And || node.op == Op::Or || node.op == Op::Not);
}

/// The root, and the operands of each such node that `opens`, in post order.
std::vector<Id> top_of(const ir::Graph& graph, Id root, bool (*opens)(const ir::Node&)) {
  std::vector<Id> order = graph.post_order(std::array{root});
  std::unordered_set<Id> reached{root};
  for (auto id = order.rbegin(); id != order.rend(); ++id) {
    if (reached.contains(*id) && opens(graph[*id])) reached.insert(graph[*id].args.begin(), graph[*id].args.end());
  }
  std::erase_if(order, [&](Id id) { return !reached.contains(id); });
  return order;
}

std::string function(std::string_view result, std::string_view name, std::string_view parameters,
                     const std::string& statements, const std::string& returned) {
  return fmt::format("static MASKL_INLINE {} {}(const Mask::Data& d, const Context& c, {}) {{\n{}return {};\n}}\n",
                     result, name, parameters, statements, returned);
}

/// Nothing if a row holds a real, which may be unlike itself.
std::optional<std::string> members_of(Dialect& dialect, Id factor, bool transposed) {
  const ir::Graph& graph = dialect.graph();
  const std::vector<Id> top = top_of(graph, factor, is_of_pairs);
  Body of_pair(dialect);
  std::string text;
  std::string alike = "true";
  for (const bool of_rows : {true, false}) {
    const bool of_queries = of_rows != transposed;
    const char* type = of_rows ? "OfRow" : "OfColumn";
    const char* name = of_rows ? "of_row" : "of_column";
    std::vector<Id> inputs;
    std::string fields;
    for (const Id id : top) {
      if ((graph[id].uses & uses_pair) != (of_queries ? ir::uses_q : ir::uses_kv)) continue;
      if (of_rows && is_real(graph[id].type)) return std::nullopt;
      if (of_rows) alike += fmt::format(" && x.v{0} == y.v{0}", inputs.size());
      fields += fmt::format("{} v{};\n", dialect.type_of(id), inputs.size());
      of_pair.given(id, fmt::format("{}.v{}", name, inputs.size()));
      inputs.push_back(id);
    }
    Body body(dialect);
    const std::vector<std::string> values = body.compute(inputs);
    text += fmt::format("struct {} {{\n{}}};\n", type, fields) +
            function(type, name, of_queries ? "i32 q" : "i32 kv", body.statements(),
                     fmt::format("{{{}}}", fmt::join(values, ", ")));
  }
  const std::string keeps = of_pair.compute(std::array{factor})[0];
  return text +
         fmt::format("static MASKL_INLINE bool are_alike(const OfRow& x, const OfRow& y) {{ return {}; }}\n", alike) +
         function("bool", "keeps", "const OfRow& of_row, const OfColumn& of_column", of_pair.statements(), keeps);
}

}  // namespace

std::string emit_factors(const ProgramData& mask, bool transposed) {
  const ir::Graph& graph = mask.graph();
  const Id root = mask.program().value;
  if (passes::compile_cost(graph, std::array{root}) > costliest_mask) return "";
  Dialect dialect(graph, ir::reproducible_floats(graph, mask.roots()), false);
  const std::vector<Id> top = top_of(graph, root, joins_factors);
  const auto name_of = [&](Id id) { return fmt::format("bits{}", std::ranges::find(top, id) - top.begin()); };
  std::string text;
  std::string statements;
  for (std::size_t i = 0; i < top.size(); ++i) {
    const ir::Node& node = graph[top[i]];
    std::string value;
    if (!joins_factors(node)) {
      const std::optional<std::string> members = members_of(dialect, top[i], transposed);
      if (!members) return "";
      text += fmt::format("\nstruct Factor{} {{\n{}}};\n", i, *members);
      value = fmt::format("bits_of_factor<Factor{}>(d, {}, rows, columns)", i, transposed ? "transposed(c)" : "c");
    } else if (node.op == Op::Not) {
      value = "~" + name_of(node.args[0]);
    } else {
      value = fmt::format("{} {} {}", name_of(node.args[0]), node.op == Op::And ? '&' : '|', name_of(node.args[1]));
    }
    statements += fmt::format("const RowBits bits{} = {};\n", i, value);
  }
  return text + fmt::format("\nstruct Factors {{\nstatic constexpr bool exist = true;\n{}}};\n",
                            function("RowBits", "bits", "Interval rows, Interval columns", statements, name_of(root)));
}

}  // namespace maskl::cuda
