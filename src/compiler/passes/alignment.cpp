#include "compiler/passes/alignment.hpp"

#include <map>
#include <optional>

#include "compiler/ir/indices.hpp"

namespace maskl::passes {
namespace {

using ir::Op;
using ir::Var;

/// How a number follows the positions.
struct Motion {
  /// How far it moves when q_offset moves by one. Nothing if it moves, but not in step.
  std::optional<std::int64_t> with_queries = 0;
  bool with_keys = false;
  bool has_q_len = false;
  bool has_kv_len = false;

  bool follows_queries() const { return with_queries != 0; }
  bool lines_up() const { return has_q_len && has_kv_len; }
};

Motion motion_of(Var var) {
  return {var == Var::Q || var == Var::QOffset ? 1 : 0, var == Var::Kv, var == Var::QLen, var == Var::KvLen};
}

Motion joined(const ir::Node& node, const std::vector<Motion>& known) {
  Motion all;
  for (std::size_t i = 0; i < node.args.size(); ++i) {
    const Motion& one = known[ir::index_of(node.args[i])];
    if ((node.op == Op::Add || node.op == Op::Sub) && all.with_queries && one.with_queries) {
      const bool is_subtracted = node.op == Op::Sub && i == 1;
      all.with_queries = (is_subtracted ? ir::wrapping_sub : ir::wrapping_add)(*all.with_queries, *one.with_queries);
    } else if (one.follows_queries()) {
      all.with_queries.reset();
    }
    all.with_keys |= one.with_keys;
    all.has_q_len |= one.has_q_len;
    all.has_kv_len |= one.has_kv_len;
  }
  return all;
}

}  // namespace

Alignment find_alignment(const ir::Graph& graph, std::span<const ir::Id> roots) {
  Alignment result;
  std::vector<Motion> known(graph.size());
  std::map<std::pair<std::int64_t, std::size_t>, Motion> axes;
  // A number that mixes both is judged where it is used, since lengths may yet be added to it.
  const auto judge = [&](const Motion& used) {
    result.relates_positions |= used.follows_queries() && used.with_keys && !used.lines_up();
  };

  for (const ir::Id id : graph.post_order(roots)) {
    const ir::Node& node = graph[id];
    const Motion all = node.op == Op::Var ? motion_of(static_cast<Var>(node.imm)) : joined(node, known);
    if (!ir::reads_parameter(node.op)) {
      if (node.type == ir::Type::Bool) judge(all);
      if (node.type != ir::Type::Bool && node.op != Op::Mix) known[ir::index_of(id)] = all;
      continue;
    }
    for (std::size_t axis = 0; axis < node.args.size(); ++axis) {
      const Motion& index = known[ir::index_of(node.args[axis])];
      if (index.lines_up()) continue;
      Motion& earlier = axes[{node.imm, axis}];
      if (index.follows_queries()) earlier.with_queries.reset();
      earlier.with_keys |= index.with_keys;
      judge(earlier);
      if (index.follows_queries() && all.with_keys && axis < ir::indices_of(graph, node).size()) {
        result.pair_tables.push_back({static_cast<std::size_t>(node.imm), axis, node.args[axis]});
      }
    }
  }
  for (const ir::Id root : roots) judge(known[ir::index_of(root)]);
  return result;
}

}  // namespace maskl::passes
