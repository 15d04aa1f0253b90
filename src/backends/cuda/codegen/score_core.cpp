#include "backends/cuda/codegen/score_core.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

namespace maskl::cuda {
namespace {

using ir::Id;

bool uses_score(const ir::Graph& graph, Id id) { return (graph[id].uses & ir::uses_score) != 0; }

/// The operand that a node multiplies or divides by something that the score has no part in.
std::optional<Id> scaled_by(const ir::Graph& graph, Id id) {
  const ir::Node& node = graph[id];
  if (node.type != ir::Type::Float || (node.op != ir::Op::Mul && node.op != ir::Op::Div)) return std::nullopt;
  if (!uses_score(graph, node.args[1])) return node.args[0];
  return node.op == ir::Op::Mul && !uses_score(graph, node.args[0]) ? std::optional(node.args[1]) : std::nullopt;
}

/// The first node that every use of the score passes through, and that only scales it: at least the score itself.
Id scaled_input(const ir::Graph& graph, Id root) {
  const std::vector<Id> order = graph.post_order(std::array{root});
  const Id score = *std::ranges::find_if(order, [&](Id id) { return uses_score(graph, id); });
  const auto reads_score = [&](Id id) { return std::ranges::count(graph[id].args, score) > 0; };
  if (std::ranges::count_if(order, reads_score) != 1) return score;
  const Id reader = *std::ranges::find_if(order, reads_score);
  return scaled_by(graph, reader) == score ? reader : score;
}

}  // namespace

bool has_score_core(const ir::Graph& graph, Id score) {
  const bool is_pointwise = (graph[score].uses & (ir::uses_q | ir::uses_kv | ir::uses_score)) == ir::uses_score;
  return is_pointwise && scaled_by(graph, score) && !needs_tape(graph, std::array{score});
}

std::string emit_score_core(Dialect& dialect, Id score) {
  const ir::Graph& graph = dialect.graph();
  if (!has_score_core(graph, score)) return "static constexpr bool has_core = false;\n";
  const Id core = scaled_by(graph, score).value();

  const auto function = [&](const char* name, Id result, std::optional<Id> argument) {
    Body body(dialect);
    if (argument) body.given(*argument, "score");
    const std::string value = body.compute(std::array{result})[0];
    return fmt::format(
        "static MASKL_INLINE float {}(const Data& d, const Context& c, float score) {{\n{}return {};\n}}\n", name,
        body.statements(), value);
  };
  const Id input = scaled_input(graph, core);
  return "static constexpr bool has_core = true;\n" + function("inner", input, std::nullopt) +
         function("core", core, input) + function("outer", score, core);
}

}  // namespace maskl::cuda
