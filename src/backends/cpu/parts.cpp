#include "backends/cpu/parts.hpp"

#include <utility>

namespace maskl::cpu {

Parts::Parts(passes::Optimised program)
    : selection(schedule::selection_of(program.graph, program.mask)), scored(std::move(program)) {
  if (!selection) return;
  ir::Program part{selection->graph};
  part.score = part.graph.var(ir::Var::Score);
  part.mask = selection->remainder ? *selection->remainder : part.graph.boolean(false);
  remainder = passes::optimise(part);
  part.mask = selection->listed;
  listed = passes::optimise(part);

  const ir::Id everything = scored.graph.boolean(true);
  scored.mask = {};
  scored.bounds = {};
  scored.mask.value = scored.bounds.may_keep = scored.bounds.must_keep = everything;
}

CompiledParts::CompiledParts(const Parts& parts) : scored(parts.scored) {
  if (parts.remainder) remainder.emplace(*parts.remainder);
  if (parts.listed) listed.emplace(*parts.listed);
}

}  // namespace maskl::cpu
