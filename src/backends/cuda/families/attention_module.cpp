#include "backends/cuda/families/attention_module.hpp"

#include <algorithm>
#include <array>

#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/plan/planner.hpp"

namespace maskl::cuda {
namespace {

bool is_of_pairs(const ir::Node& node) { return (node.uses & ir::uses_q) != 0 && (node.uses & ir::uses_kv) != 0; }

/// A guess, from the conditions that must all hold: two of them relate q to kv, or one is an equality or a distance.
bool cuts_both_ends(const ProgramData& mask) {
  const ir::Graph& graph = mask.graph();
  const auto is_distance = [&](ir::Id id) { return graph[id].op == ir::Op::Abs && is_of_pairs(graph[id]); };
  ir::Id id = mask.program().value;
  while (graph[id].op == ir::Op::And) {
    const std::vector<ir::Id>& sides = graph[id].args;
    if (is_of_pairs(graph[sides[0]]) && is_of_pairs(graph[sides[1]])) return true;
    id = sides[is_of_pairs(graph[sides[0]]) ? 0 : 1];
  }
  return is_of_pairs(graph[id]) && (graph[id].op == ir::Op::Eq || std::ranges::any_of(graph[id].args, is_distance));
}

std::string declaration_of(const KernelConfig& config) {
  const Formats& formats = config.formats;
  const Tiles& tiles = config.tiles;
  std::string text = fmt::format("using Element = {};\nusing Stored = {};\n", stored_type(formats.dtype),
                                 stored_type(formats.kv_dtype));
  const auto add = [&](const char* type, const char* name, auto value) {
    text += fmt::format("static constexpr {} {} = {};\n", type, name, value);
  };
  add("i32", "head_dim", formats.head_dim);
  add("i32", "value_dim", formats.value_dim);
  add("bool", "paged", formats.paged);
  add("bool", "dropout", formats.dropout);
  text += fmt::format("// With {} KiB of shared memory: {}.\n", config.target.shared_bytes >> 10,
                      describe(config.pass, tiles));
  add("i32", "warps", tiles.warps);
  add("i32", "tile_rows", tiles.rows);
  add("i32", "tile_columns", tiles.columns);
  add("i32", "value_part", tiles.value_part);
  add("i32", "stages", tiles.stages);
  add("u32", "shared_bytes", tiles.shared_bytes);
  return text;
}

}  // namespace

Demands demands_of(const Formats& formats, const ProgramData& mask, const ProgramData& score) {
  const auto is_layout = [&](ir::Id id) {
    const ir::Node& node = mask.graph()[id];
    return (node.op == ir::Op::Load || node.op == ir::Op::In) && is_of_pairs(node);
  };
  return {.has_pair_code = formats.dropout || !score.is_identity(),
          .has_layout = std::ranges::any_of(mask.graph().post_order(mask.roots()), is_layout),
          .has_short_rows = cuts_both_ends(mask)};
}

KernelConfig KernelConfig::choose(Pass pass, const Formats& formats, const Target& target, Demands demands) {
  return {pass, formats, choose_tiles(pass, formats, target, demands), target, demands};
}

std::string attention_source(const KernelConfig& config, AttentionModule module, const ProgramData& mask,
                             const ProgramData& score) {
  const std::string table_entries = module.fills_score_tables ? TableKernels::entries(score, "Score") : "";
  module.includes.emplace_back(table_entries.empty() ? "language/reads.cuh" : "plan/tables.cuh");
  const ProgramParts score_parts{
      .name = "Score", .tables = !table_entries.empty(), .coarse_tanh = config.formats.dtype == DType::bf16};
  module.entries = fmt::format("{}\n{}{}{}", emit_program(mask, {.name = "Mask"}), emit_program(score, score_parts),
                               table_entries, module.entries);
  return plain_source(config, module);
}

std::string plain_source(const KernelConfig& config, const AttentionModule& module) {
  return emit_file(module.includes, fmt::format("struct Config {{\n{}{}}};\n\n{}", declaration_of(config),
                                                module.config, module.entries));
}

std::string attention_entry(const char* name, const char* arguments, const Tiles& tiles) {
  return emit_entry(
      fmt::format("maskl_{}", name), tiles.threads(),
      std::array<std::string, 3>{fmt::format("{} args", arguments), "Mask::Data mask", "Score::Data score"},
      fmt::format("{}_kernel<Config, Mask, Score>(args, mask, score)", name), tiles.resident_blocks);
}

}  // namespace maskl::cuda
