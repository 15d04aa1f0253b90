#include "backends/cuda/codegen/stages.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <unordered_set>

#include "compiler/passes/tape.hpp"

namespace maskl::cuda {
namespace {

using ir::Id;

struct StageText {
  std::string_view type;
  std::string_view name;
  std::string_view parameters;
};
constexpr std::array<StageText, 3> stage_texts{{{"Head", "head", ""},
                                                {"Query", "query", ", const Head& head, i32 q"},
                                                {"Key", "key", ", const Head& head, i32 kv"}}};

}  // namespace

std::string_view qualifier(bool inlined) { return inlined ? "MASKL_INLINE" : "__device__ __noinline__"; }

std::string function(std::string_view result, std::string_view name, std::string_view parameters,
                     const std::string& statements, bool inlined) {
  return fmt::format("static {} {} {}(const Data& d, const Context& c{}) {{\n{}}}\n", qualifier(inlined), result, name,
                     parameters, statements);
}

std::string structure(std::string_view name, const std::string& members) {
  return fmt::format("struct {} {{{}{}}};\n", name, members.empty() ? "" : "\n", members);
}

std::string constant(std::string_view name, bool value) {
  return fmt::format("static constexpr bool {} = {};\n", name, value);
}

std::vector<Id> pair_roots_of(const ProgramData& data) {
  const Id value = data.program().value;
  return data.derivatives() != nullptr ? data.derivatives()->roots_and_indices(data.graph(), value)
                                       : std::vector{value};
}

Stages::Stages(Dialect& dialect, std::span<const Id> roots)
    : dialect_(dialect), graph_(dialect.graph()), is_taped_(needs_tape(graph_, roots)) {
  const std::vector<Id> order = graph_.post_order(roots);
  std::unordered_set<Id> crossing(roots.begin(), roots.end());
  for (const Id id : order) {
    for (const Id operand : graph_[id].args) {
      if (stage_of(operand) != stage_of(id)) crossing.insert(operand);
    }
  }
  for (const Id id : order) {
    if (!dialect.is_free(id) && stage_of(id) != pair_stage && crossing.contains(id))
      handed_on_[stage_of(id)].push_back(id);
  }
}

Stage Stages::stage_of(Id id) const {
  const ir::Node& node = graph_[id];
  if (is_taped_ && !node.args.empty()) return pair_stage;
  switch (node.uses & (ir::uses_q | ir::uses_kv | ir::uses_score)) {
    case 0: return head_stage;
    case ir::uses_q: return query_stage;
    case ir::uses_kv: return key_stage;
    default: return pair_stage;
  }
}

StageCosts Stages::costs_of(std::span<const Id> roots, std::span<const Id> given) const {
  const std::vector<Id> order = graph_.post_order(roots);
  std::unordered_set<Id> needed(roots.begin(), roots.end());
  StageCosts costs{};
  for (auto id = order.rbegin(); id != order.rend(); ++id) {
    if (!needed.contains(*id) || std::ranges::find(given, *id) != given.end()) continue;
    needed.insert(graph_[*id].args.begin(), graph_[*id].args.end());
    if (!dialect_.is_free(*id)) costs[stage_of(*id)] += passes::compile_cost(graph_, *id);
  }
  return costs;
}

Body Stages::body_after(Stage stage) const {
  Body body(dialect_);
  for (const Stage earlier : {head_stage, query_stage, key_stage}) {
    if (stage != pair_stage && (earlier != head_stage || stage == head_stage)) continue;
    for (std::size_t i = 0; i < handed_on_[earlier].size(); ++i) {
      body.given(handed_on_[earlier][i], fmt::format("{}.{}", stage_texts[earlier].name, field_name(earlier, i)));
    }
  }
  return body;
}

std::string Stages::field_name(Stage stage, std::size_t i) const {
  return graph_[handed_on_[stage][i]].op == ir::Op::Var ? "position" : fmt::format("v{}", i);
}

std::string Stages::emit_early(Stage stage, bool inlined) const {
  const std::vector<Id>& values = handed_on_[stage];
  std::string fields;
  for (std::size_t i = 0; i < values.size(); ++i) {
    fields += fmt::format("{} {};\n", dialect_.type_of(values[i]), field_name(stage, i));
  }
  Body body = body_after(stage);
  const std::vector<std::string> results = body.compute(values);
  const auto& [type, name, parameters] = stage_texts[stage];
  return structure(type, fields) +
         function(type, name, parameters,
                  fmt::format("{}return {{{}}};\n", body.statements(), fmt::join(results, ", ")), inlined);
}

}  // namespace maskl::cuda
