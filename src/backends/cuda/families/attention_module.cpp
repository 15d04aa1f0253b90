#include "backends/cuda/families/attention_module.hpp"

#include <array>

#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/plan/planner.hpp"

namespace maskl::cuda {
namespace {

std::string declaration_of(const Formats& formats, const AttentionModule& module) {
  const Tiles& tiles = module.tiles;
  std::string text =
      fmt::format("using Element = {};\nusing Query = {};\nusing Stored = {};\n", stored_type(formats.dtype),
                  stored_type(formats.q_dtype), stored_type(formats.kv_dtype));
  const auto add = [&](const char* type, const char* name, auto value) {
    text += fmt::format("static constexpr {} {} = {};\n", type, name, value);
  };
  add("i32", "head_dim", formats.head_dim);
  add("i32", "value_dim", formats.value_dim);
  add("bool", "has_scaled_rows", formats.has_scaled_rows);
  add("bool", "paged", formats.paged);
  add("bool", "dropout", formats.dropout);
  text += fmt::format("// {}.\n", module.title);
  add("i32", "warps", tiles.warps);
  add("i32", "tile_rows", tiles.rows);
  add("i32", "tile_columns", tiles.columns);
  add("i32", "value_part", tiles.value_part);
  add("i32", "stages", tiles.stages);
  add("i32", "resident_blocks", tiles.resident_blocks);
  add("u32", "shared_bytes", tiles.shared_bytes);
  return text;
}

}  // namespace

std::string attention_source(const DeviceProgram& program, const ProgramData& score, AttentionModule module) {
  const std::string table_entries = module.fills_score_tables ? TableKernels::entries(score, "Score") : "";
  module.includes.emplace_back(table_entries.empty() ? "language/reads.cuh" : "plan/tables.cuh");
  const ProgramParts score_parts{.name = "Score",
                                 .tables = !table_entries.empty(),
                                 .coarse_tanh = program.formats.dtype == DType::bf16,
                                 .loads_tile = module.loads_table_tile};
  module.entries = fmt::format("{}\n{}{}{}", emit_program(program.mask, {.name = "Mask"}),
                               emit_program(score, score_parts), table_entries, module.entries);
  return plain_source(program, module);
}

std::string plain_source(const DeviceProgram& program, const AttentionModule& module) {
  return program.formats.prologue() + emit_file(module.includes, fmt::format("struct Config {{\n{}{}}};\n\n{}",
                                                                             declaration_of(program.formats, module),
                                                                             module.config, module.entries));
}

std::string attention_entry(const char* name, const char* arguments, const Tiles& tiles) {
  return emit_entry(
      fmt::format("maskl_{}", name), tiles.threads(),
      std::array<std::string, 3>{fmt::format("{} args", arguments), "Mask::Data mask", "Score::Data score"},
      fmt::format("{}_kernel<Config, Mask, Score>(args, mask, score)", name), tiles.resident_blocks);
}

std::string plain_entry(const char* name, const char* arguments, int threads, int resident_blocks) {
  return emit_entry(fmt::format("maskl_{}", name), threads, std::array{fmt::format("{} args", arguments)},
                    fmt::format("{}_kernel<Config>(args)", name), resident_blocks);
}

}  // namespace maskl::cuda
