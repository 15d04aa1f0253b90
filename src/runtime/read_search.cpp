#include "runtime/read_search.hpp"

#include <bitset>
#include <string>

#include "runtime/faults.hpp"

namespace maskl::runtime {

ReadSearch::ReadSearch(const ir::Graph& graph, ir::Id mask, std::optional<ir::Id> score)
    : found_(passes::find_bad_reads(graph, mask, score)), ranges_(found_.program.graph, found_.suspects) {}

bool ReadSearch::may_be_needed(const Problem& problem) const {
  return !ranges_.unproved(problem, IndexRanges::Given::shapes).empty();
}

std::optional<ReadSearch::Need> ReadSearch::need_for(const Problem& problem) const {
  if (problem.trusts_reads || problem.batch.kv.max_len == 0) return std::nullopt;
  const ir::Graph& graph = program().graph;
  std::bitset<ir::max_parameters> doubted;
  ir::Uses uses = found_.guard_uses;
  for (const passes::AxisRead* read : ranges_.unproved(problem, IndexRanges::Given::values)) {
    doubted.set(read->parameter);
    uses |= graph[read->index].uses;
  }
  if (doubted.none()) return std::nullopt;

  thread_local std::string names;
  names.clear();
  for (std::size_t i = 0; i < graph.parameters().size(); ++i) {
    if (doubted[i]) names.append(names.empty() ? "'" : " or '").append(graph.parameters()[i].type.name).append("'");
  }
  return Need{subject_for(names), uses};
}

}  // namespace maskl::runtime
