#include "compiler/lang/lang.hpp"

#include <algorithm>
#include <optional>
#include <set>
#include <utility>

#include "compiler/ir/indices.hpp"
#include "compiler/lang/lower.hpp"
#include "compiler/lang/names.hpp"
#include "compiler/lang/syntax.hpp"

namespace maskl::lang {
namespace {

using ir::Id;
using ir::Op;

std::optional<ir::Var> bare_position(const ir::Node& node) {
  if (node.op != Op::Var || static_cast<ir::Var>(node.imm) > ir::Var::Kv) return std::nullopt;
  return static_cast<ir::Var>(node.imm);
}

/// Adds the names that a node compares with something free of q and kv.
void add_guarded(const ir::Graph& graph, const ir::Node& node, std::set<ir::Var>& guarded) {
  if ((node.op < Op::Lt || node.op > Op::Ne) && node.op != Op::In) return;
  const auto varies = [&](Id id) { return (graph[id].uses & (ir::uses_q | ir::uses_kv)) != 0; };
  const auto varying = std::ranges::count_if(node.args, varies);
  for (const Id side : std::span(node.args).last(node.op == Op::In ? 1 : 2)) {
    const std::optional<ir::Var> var = bare_position(graph[side]);
    if (var && varying == (varies(side) ? 1 : 0)) guarded.insert(*var);
  }
}

/// The mask's comparisons also guard the score's reads, since a masked pair's score never matters.
std::vector<BareIndex> find_bare_indices(const ir::Program& program) {
  const ir::Graph& graph = program.graph;
  std::vector<BareIndex> found;
  std::set<ir::Var> guarded;
  for (const bool in_score : {false, true}) {
    const std::vector<Id> order = graph.post_order(std::span(in_score ? &program.score : &program.mask, 1));
    for (const Id id : order) add_guarded(graph, graph[id], guarded);
    for (const Id id : order) {
      const ir::Node& node = graph[id];
      if (!ir::reads_parameter(node.op)) continue;
      const auto parameter = static_cast<std::size_t>(node.imm);
      for (int axis = 0; axis < std::ssize(ir::indices_of(graph, node)); ++axis) {
        const std::optional<ir::Var> var = ir::bare_index(graph, node, axis);
        if (!var || guarded.contains(*var)) continue;
        const BareIndex bare{parameter, axis, *var, in_score};
        if (std::ranges::find(found, bare) == found.end()) found.push_back(bare);
      }
    }
  }
  return found;
}

}  // namespace

struct Parsed::Trees {
  std::vector<Tree> programs;  ///< Those that are not empty, the mask first.
  Params constants;
};

Parsed::Parsed(const Source& source) {
  Trees trees{{}, source.constants};
  if (!source.mask.empty()) trees.programs.push_back(parse({source.mask, false}));
  if (!source.score.empty()) trees.programs.push_back(parse({source.score, true}));
  trees_ = std::make_shared<const Trees>(std::move(trees));
}

Lowered Parsed::lower(std::span<const ParamType> types, Purpose purpose) const {
  Names names = resolve_names(trees_->programs, trees_->constants, types, purpose);
  infer_types(names);

  std::vector<Parameter> parameters = names.parameters;
  for (Parameter& parameter : parameters) parameter.type.row_length.reset();
  ir::Program program{ir::Graph(std::move(parameters))};
  program.mask = program.graph.boolean(true);
  program.score = program.graph.var(ir::Var::Score);
  for (const Resolved& resolved : names.programs) {
    (resolved.tree->text.is_score ? program.score : program.mask) = lower_program(program.graph, names, resolved);
  }
  std::vector<BareIndex> bare_indices = find_bare_indices(program);
  return {std::move(program), std::move(bare_indices)};
}

}  // namespace maskl::lang
