#include "maskl/properties.hpp"

#include <algorithm>
#include <array>

#include "api/state.hpp"
#include "compiler/ir/reads.hpp"
#include "compiler/passes/prover/reach.hpp"
#include "compiler/passes/simplify.hpp"

namespace maskl {
namespace {

ir::Id with_host_scalars(passes::Expr root, const Params& params) {
  ir::Graph& graph = root.builder().graph();
  const auto bake = [&](passes::Expr, passes::Expr x) {
    if (x.op() != ir::Op::Scalar) return x;
    const auto given = std::ranges::find(params, graph.parameters()[x.imm()].type.name, &Param::name);
    if (given == params.end() || std::holds_alternative<Tensor>(given->value.held)) return x;
    return x.builder()[graph.constant(x.type(), ir::scalar_of(given->value))];
  };
  return passes::rewrite(root, bake).id();
}

}  // namespace

MaskProperties properties_of(const Attention& attention, const Params& params) {
  std::vector<ParamType> types;
  for (const Param& param : params) types.push_back(api::type_of(param));
  ir::Program program =
      detail::Access::state_of(attention).variants.parsed().lower(types, lang::Purpose::Inspect).program;
  passes::Builder builder(program.graph);
  const std::vector<ir::Id> roots = passes::simplify(
      program.graph,
      std::array{with_host_scalars(builder[program.mask], params), with_host_scalars(builder[program.score], params)});

  const std::vector<ir::Id> nodes = program.graph.post_order(roots);
  const auto reads = [&](auto... vars) { return (... || (std::ranges::count(nodes, program.graph.var(vars)) > 0)); };
  const passes::Reach reach = passes::reach_of(builder[roots[0]]);
  using enum ir::Var;
  return {reach.looks_ahead, reads(B, QStart, KvStart), reads(QLen, KvLen, QOffset, KvOffset), reach.window,
          reach.sink_keys};
}

}  // namespace maskl
