#include "backends/cuda/families/gather/lists_code.hpp"

#include <fmt/format.h>

#include <array>
#include <vector>

#include "backends/cuda/codegen/expression.hpp"
#include "backends/cuda/codegen/program.hpp"
#include "compiler/passes/hoist.hpp"
#include "compiler/passes/prover/bounds.hpp"
#include "compiler/passes/prover/corners.hpp"
#include "compiler/passes/tape.hpp"

namespace maskl::cuda {

std::optional<int> run_keys_of(const schedule::Selection& selection) {
  constexpr std::int64_t most = 1 << 16;
  const std::int64_t size = selection.constant_size().value_or(0);
  return size >= 1 && size <= most ? std::optional(static_cast<int>(size)) : std::nullopt;
}

std::optional<std::string> emit_lists(schedule::Selection selection, const passes::Hoisted& mask) {
  constexpr std::size_t costliest = 2000;
  ir::Graph& graph = selection.graph;
  std::vector<ir::Id> args = selection.row;
  args.push_back(graph.integer(0));
  ir::Id search =
      graph.make(selection.is_table ? ir::Op::Load : ir::Op::In, args, static_cast<std::int64_t>(selection.parameter));
  ir::Id other = selection.remainder.value_or(graph.boolean(false));

  passes::Builder builder(graph);
  // Where a proof would need more than the mask's tables, pairs are tried instead.
  const auto proof_of = [&](ir::Id condition) {
    std::vector<passes::CountTable> needed = mask.counts;
    const ir::Id bound = passes::must_keep_by_corners(graph, passes::bound_tiles(builder[condition]));
    const std::array proof{passes::hoist_counts(builder[bound], needed).id()};
    const bool is_cheap = needed.size() == mask.counts.size() && passes::compile_cost(graph, proof) <= costliest / 8;
    return is_cheap ? proof[0] : graph.boolean(false);
  };
  const ir::Id all_listed = proof_of(selection.listed);
  const ir::Id all_others = proof_of(other);
  ir::Id chosen = selection.is_table ? (builder[selection.search] && builder[selection.listed]).id() : other;
  std::vector<passes::CountTable> counts = mask.counts;
  std::vector<ir::Id> roots;
  for (ir::Id* root :
       {&search, &other, &chosen, &selection.listed, &selection.shift, &selection.size, &selection.query_shift}) {
    roots.push_back(*root = passes::hoist_counts(builder[*root], counts).id());
  }
  if (counts.size() > mask.counts.size() || passes::compile_cost(graph, roots) > costliest) return std::nullopt;

  Dialect dialect(graph, std::vector<bool>(graph.size(), true), false);
  const auto function = [](const char* signature, const char* parameters, const Body& body, const std::string& result) {
    return fmt::format("static MASKL_INLINE {}(const Data& d, const Context& c{}) {{\n{}return {};\n}}\n", signature,
                       parameters, body.statements(), result);
  };
  const auto returning = [&](const char* signature, const char* parameters, ir::Id root) {
    Body body(dialect);
    const std::string result = body.compute(std::array{root})[0];
    return function(signature, parameters, body, result);
  };
  Body indices(dialect);
  const std::string row = dialect.spell_row(search, indices.compute(graph[search].args));
  const ir::Node& listed = graph[selection.listed];
  return fmt::format(
      "struct Lists {{\nusing Data = Mask::Data;\nusing List = Row<{}>;\nstatic constexpr bool selects = true;\n"
      "static constexpr bool is_table = {};\nstatic constexpr bool has_others = {};\nstatic constexpr bool "
      "has_query_blocks = {};\n"
      "static constexpr bool keeps_listed_keys = {};\nstatic constexpr bool uses_head = {};\n"
      "static constexpr i32 run_keys = {};\n\n{}{}{}{}{}{}{}{}{}}};\n",
      stored_type(graph.parameters()[selection.parameter].type.dtype), selection.is_table,
      selection.remainder.has_value(), selection.queries_per_list > 1, listed.op == ir::Op::Const && listed.imm != 0,
      ((listed.uses | graph[other].uses) & ir::uses_h) != 0, run_keys_of(selection).value_or(0),
      function("List list", ", i32 q", indices, row), returning("i64 shift", "", selection.shift),
      returning("i64 size", "", selection.size), returning("i64 query_shift", "", selection.query_shift),
      returning("bool keeps_listed", ", i32 q, i32 kv", selection.listed),
      returning("bool keeps_other", ", i32 q, i32 kv", other),
      selection.is_table ? returning("bool keeps_chosen", ", i32 q, i32 kv", chosen) : "",
      returning("bool keeps_all_listed", ", Interval queries, Interval keys", all_listed),
      returning("bool keeps_all_others", ", Interval queries, Interval keys", all_others));
}

std::string list_entry(const char* name, const char* arguments, const Tiles& tiles) {
  return emit_entry(
      fmt::format("maskl_{}", name), tiles.threads(),
      std::array<std::string, 3>{fmt::format("{} args", arguments), "Mask::Data mask", "Score::Data score"},
      fmt::format("{}_kernel<Config, Lists, Score>(args, mask, score)", name), tiles.resident_blocks);
}

}  // namespace maskl::cuda
