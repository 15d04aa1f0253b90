#include "backends/cuda/audit/source.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "abi/audit_launch.h"
#include "backends/cuda/codegen/expression.hpp"
#include "backends/cuda/codegen/program.hpp"
#include "compiler/passes/bad_reads.hpp"
#include "compiler/passes/expr.hpp"
#include "compiler/passes/prover/corners.hpp"
#include "compiler/schedule/reorder.hpp"
#include "compiler/schedule/selection.hpp"

namespace maskl::cuda {
namespace {

constexpr int audit_threads = abi::audit_warps * abi::warp_size;

std::vector<ir::Id> all_roots(const ProgramData& program) {
  std::vector<ir::Id> roots = program.roots();
  roots.insert(roots.end(), program.supporting_roots().begin(), program.supporting_roots().end());
  return roots;
}

Dialect exact_dialect(const ir::Graph& graph) { return {graph, std::vector(graph.size(), true), false}; }

std::string tensor_list(const ProgramData& mask) {
  std::string statements;
  for (const std::size_t index : tensors_of(mask)) {
    statements += fmt::format("fingerprint.add(d.{});\n", field_of(mask.graph().parameters()[index]));
  }
  return fmt::format("static MASKL_INLINE void add_tensors(const Data& d, Fingerprint& fingerprint) {{\n{}}}\n",
                     statements);
}

std::string corner_bounds(const ProgramData& mask) {
  ir::Graph graph = mask.graph();
  const std::array root{passes::may_keep_by_corners(graph, *mask.bounds())};
  Dialect dialect = exact_dialect(graph);
  Body body(dialect);
  const std::string result = body.compute(root)[0];
  return fmt::format(
      "static MASKL_INLINE bool may_keep(const Data& d, const Context& c, Interval queries, Interval keys) "
      "{{\n{}return {};\n}}\n",
      body.statements(), result);
}

std::string row_checks(const ProgramData& program, std::size_t first_number) {
  const SearchedRows rows(program);
  if (rows.segments.empty()) return "static constexpr bool searches_rows = false;\n";
  std::vector<ir::Id> indices;
  for (const ir::Id id : rows.segments) {
    indices.insert(indices.end(), program.graph()[id].args.begin(), program.graph()[id].args.end() - 1);
  }
  Dialect dialect = exact_dialect(program.graph());
  Body body(dialect);
  const std::vector<std::string> results = body.compute(indices);
  std::string statements = body.statements();
  std::span<const std::string> rest = results;
  for (const ir::Id id : rows.segments) {
    statements += fmt::format("if (decreases({}, share)) return {};\n", dialect.spell_row(id, rest), first_number++);
    rest = rest.subspan(program.graph()[id].args.size() - 1);
  }
  return fmt::format(
      "static constexpr bool searches_rows = true;\n"
      "static constexpr bool rows_differ_by_sequence = {};\n"
      "static constexpr bool rows_differ_by_head = {};\n"
      "static MASKL_INLINE i32 decreasing_row(const Data& d, const Context& c, Share share) {{\n{}return -1;\n}}\n",
      rows.differ_by_sequence, rows.differ_by_head, statements);
}

/// A selection's schedule may leave the token tables out, so its mask computes their values itself.
std::string mask_source(const DeviceProgram& program) {
  const passes::Optimised& given = program.optimised;
  if (given.mask.tokens.empty() || !schedule::selection_of(given.graph, given.mask)) {
    return emit_program(program.mask, {.name = "Mask"});
  }
  passes::Optimised untabled = given;
  passes::Builder builder(untabled.graph);
  const auto compute_token = [&](passes::Expr, passes::Expr x) {
    return x.op() == ir::Op::Token ? builder[given.mask.tokens[static_cast<std::size_t>(x.imm())].value] : x;
  };
  untabled.mask.value = passes::rewrite(builder[given.mask.value], compute_token).id();
  return emit_program(ProgramData::of_mask(untabled), {.name = "Mask"});
}

std::string backward_source(const ProgramData& mask) {
  return emit_file(
      std::array<std::string_view, 1>{"audit/audit.cuh"},
      fmt::format("struct MaskChecks {{\nstruct Data {{\n{}}};\n{}}};\n", mask.declaration(), tensor_list(mask)) +
          emit_entry("maskl_audit", audit_threads,
                     std::array<std::string, 2>{"AuditArguments args", "MaskChecks::Data mask"},
                     "audit_kernel(args, BackwardAudit<MaskChecks>{mask})"));
}

}  // namespace

SearchedRows::SearchedRows(const ProgramData& program)
    : segments(passes::searched_rows(program.graph(), all_roots(program))) {
  for (const ir::Id id : segments) {
    const std::vector<ir::Id>& operands = program.graph()[id].args;
    for (const ir::Id index : std::span(operands).first(operands.size() - 1)) {
      differ_by_sequence |= (program.graph()[index].uses & (ir::uses_b | ir::uses_sequence)) != 0;
      differ_by_head |= (program.graph()[index].uses & ir::uses_h) != 0;
    }
  }
}

std::vector<std::size_t> tensors_of(const ProgramData& mask) {
  const ir::Graph& graph = mask.graph();
  std::set<std::size_t> tensors;
  for (const ir::Id id : graph.post_order(all_roots(mask))) {
    const ir::Node& node = graph[id];
    if (!ir::reads_parameter(node.op)) continue;
    const Parameter& parameter = graph.parameters()[node.imm];
    if (parameter.type.is_tensor && !schedule::is_order_parameter(parameter)) tensors.insert(node.imm);
  }
  return {tensors.begin(), tensors.end()};
}

std::string audit_source(const DeviceProgram& program) {
  const ProgramData& mask = program.mask;
  if (program.derived_score) return backward_source(mask);
  const Formats& formats = program.formats;
  std::string text = fmt::format(
      "struct Config {{\nusing Element = {};\nusing Query = {};\nusing Stored = {};\n"
      "static constexpr i32 head_dim = {};\nstatic constexpr i32 value_dim = {};\n"
      "static constexpr bool paged = {};\nstatic constexpr bool dropout = {};\n"
      "static constexpr bool has_scaled_rows = {};\n}};\n\n",
      stored_type(formats.dtype), stored_type(formats.q_dtype), stored_type(formats.kv_dtype), formats.head_dim,
      formats.value_dim, formats.paged, formats.dropout, formats.has_scaled_rows);
  text += mask_source(program);
  text += emit_program(program.score, {.name = "Score", .coarse_tanh = formats.dtype == DType::bf16});
  text += fmt::format("struct MaskChecks {{\nusing Data = Mask::Data;\n{}{}{}}};\n", tensor_list(mask),
                      corner_bounds(mask), row_checks(mask, 0));
  text += fmt::format("struct ScoreChecks {{\nusing Data = Score::Data;\n{}}};\n",
                      row_checks(program.score, SearchedRows(mask).segments.size()));
  text += emit_entry("maskl_seal", audit_threads, std::array<std::string, 2>{"SealArguments args", "Mask::Data mask"},
                     "seal_kernel<MaskChecks>(args, mask)");
  text += emit_entry("maskl_audit", audit_threads,
                     std::array<std::string, 3>{"AuditArguments args", "Mask::Data mask", "Score::Data score"},
                     "audit_kernel(args, ForwardAudit<Config, Mask, Score, MaskChecks, ScoreChecks>{mask, score})");
  return formats.prologue() + emit_file(std::array<std::string_view, 1>{"audit/forward.cuh"}, text);
}

std::string verdicts_source() {
  return emit_file(std::array<std::string_view, 1>{"audit/verdicts.cuh"},
                   emit_entry("maskl_verdicts", audit_threads, std::array<std::string, 1>{"VerdictArguments args"},
                              "verdicts_kernel(args)"));
}

}  // namespace maskl::cuda
