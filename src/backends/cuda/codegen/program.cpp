#include "backends/cuda/codegen/program.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "backends/cuda/codegen/expression.hpp"
#include "backends/cuda/codegen/gradient_code.hpp"
#include "backends/cuda/codegen/score_code.hpp"
#include "backends/cuda/codegen/score_core.hpp"
#include "backends/cuda/codegen/stages.hpp"
#include "compiler/ir/exactness.hpp"
#include "compiler/passes/tape.hpp"

namespace maskl::cuda {
namespace {

using ir::Id;
using passes::Side;

/// Past this passes::compile_cost, even the few copies that inlining a function makes cost more than they save.
constexpr std::size_t costliest_inlined = 1000;

class ProgramWriter {
 public:
  ProgramWriter(const ProgramData& data, const ProgramParts& parts)
      : data_(data), parts_(parts), graph_(data.graph()), dialect_(graph_, exact_floats(), parts.coarse_tanh) {}

  std::string write() {
    std::string members = structure("Data", data_.declaration()) + stages();
    if (parts_.tables) members += "\n" + count_tables() + summary(Side::Query) + summary(Side::Key);
    if (parts_.tables && data_.bounds() != nullptr) members += "\n" + bounds();
    return structure(parts_.name, members);
  }

 private:
  /// A table's values and a tile's bounds are exact throughout.
  std::vector<bool> exact_floats() const {
    std::vector<bool> exact = ir::reproducible_floats(graph_, data_.roots());
    for (const Id id : graph_.post_order(data_.supporting_roots())) exact[ir::index_of(id)] = true;
    return exact;
  }

  std::string stages() {
    const Id root = data_.program().value;
    const std::vector<Id> needed = pair_roots_of(data_);
    const Stages stages(dialect_, needed);
    // Backward, and the planner of its mask, unroll over queries.
    const bool unrolls_queries = data_.bounds() != nullptr || data_.derivatives() != nullptr;
    const StageCosts costs = stages.costs_of(needed);
    const std::size_t per_tile = (data_.derivatives() != nullptr ? cost_of_gradients(data_) : 0) +
                                 (unrolls_queries ? costs[query_stage] : 0) + costs[key_stage] + costs[pair_stage];

    const ir::Node& value = graph_[root];
    const bool is_score = value.type == ir::Type::Float;
    const bool is_trivial = is_score ? value.op == ir::Op::Var : value.op == ir::Op::Const && value.imm != 0;
    const bool is_large = per_tile > costliest_unrolled;
    const bool inlined = !(is_large && is_score) && is_inlined(needed);
    std::string text = constant(is_score ? "is_identity" : "keeps_all", is_trivial) + constant("is_large", is_large) +
                       constant("uses_head", (value.uses & ir::uses_h) != 0);
    if (is_score) {
      text += constant("is_long", is_long(data_, per_tile));
    } else if (parts_.tables) {
      const auto searches = [&](Id id) { return graph_[id].op == ir::Op::In && stages.stage_of(id) == pair_stage; };
      text += constant("searches_lists", std::ranges::any_of(graph_.post_order(needed), searches));
    }
    for (const Stage stage : {head_stage, query_stage, key_stage}) text += "\n" + stages.emit_early(stage, inlined);
    if (!is_score) return text + "\n" + mask_pair(stages, inlined);
    return text + "\n" + emit_score_functions(data_, stages, parts_.loads_tile, inlined) +
           (data_.derivatives() == nullptr ? emit_score_core(dialect_, root) : "");
  }

  std::string mask_pair(const Stages& stages, bool inlined) const {
    Body body = stages.body_after(pair_stage);
    const std::string result = body.compute(data_.roots())[0];
    return function("bool", "pair", pair_parameters, fmt::format("{}return {};\n", body.statements(), result), inlined);
  }

  bool is_inlined(std::span<const Id> roots) const { return passes::compile_cost(graph_, roots) <= costliest_inlined; }

  std::string count_tables() {
    const std::vector<passes::CountTable>& tables = data_.program().counts;
    if (tables.empty()) return "";
    // One body finds every table's row and value, since they may share a long expression.
    std::vector<Id> roots;
    for (const passes::CountTable& table : tables) {
      roots.insert(roots.end(), graph_[table.count].args.begin(), graph_[table.count].args.end() - 1);
    }
    Body body(dialect_);
    const std::vector<std::string> results = body.compute(roots);
    std::string statements = body.statements();
    std::span<const std::string> rest = results;
    for (std::size_t i = 0; i < tables.size(); ++i) {
      const std::size_t operands = graph_[tables[i].count].args.size() - 1;
      statements += fmt::format("if (table == {0}) fill(d.count{0}, c, {1}, {2});\n", i,
                                dialect_.spell_row(tables[i].count, rest), rest[operands - 1]);
      rest = rest.subspan(operands);
    }
    // Where there are many tables, those of one type share the code that fills them.
    return "template <class... Arguments>\n" +
           fmt::format("static {} void fill(Arguments... arguments) {{ fill_counts(arguments...); }}\n",
                       qualifier(tables.size() <= 8)) +
           function("void", "fill_count_table", ", i32 table", statements);
  }

  /// Its visit() also stores the token's entry in each table of that side.
  std::string summary(Side side) {
    std::vector<Id> roots;
    std::vector<std::size_t> tables;
    for (std::size_t i = 0; i < data_.program().tokens.size(); ++i) {
      if (data_.program().tokens[i].side != side) continue;
      roots.push_back(data_.program().tokens[i].value);
      tables.push_back(i);
    }
    std::string fields;
    std::string merges;
    for (std::size_t i = 0; data_.bounds() != nullptr && i < data_.bounds()->summaries.size(); ++i) {
      const passes::Summary& one = data_.bounds()->summaries[i];
      if (one.side != side) continue;
      roots.push_back(one.value);
      fields += fmt::format("{} s{};\n", dialect_.type_of(one.value), i);
      merges += merge_of(one, i);
    }

    Body body(dialect_);
    const std::vector<std::string> results = body.compute(roots);
    const std::string_view position = side == Side::Query ? "q" : "kv";
    std::string statements = body.statements();
    for (std::size_t i = 0; i < tables.size(); ++i) {
      statements += fmt::format("token(d.token{0}, c, c.sequence.{1}, {1}) = {2};\n", tables[i], position, results[i]);
    }
    statements += fmt::format("return {{{}}};\n", fmt::join(std::span(results).subspan(tables.size()), ", "));
    const std::string_view type = side == Side::Query ? "QuerySummary" : "KeySummary";
    return structure(
        type,
        fmt::format("static constexpr bool is_empty = {};\n{}{}MASKL_INLINE void merge(const {}& other) {{\n{}}}\n",
                    fields.empty(), fields,
                    function(type, "visit", fmt::format(", i32 {}", position), statements, is_inlined(roots)), type,
                    merges));
  }

  std::string merge_of(const passes::Summary& one, std::size_t i) const {
    using Reduce = passes::Summary::Reduce;
    if (one.reduce == Reduce::BitOr) return fmt::format("s{0} |= other.s{0};\n", i);
    return fmt::format("s{0} = {1}{2}(s{0}, other.s{0});\n", i, is_real(graph_[one.value].type) ? "nan_" : "",
                       one.reduce == Reduce::Min ? "min" : "max");
  }

  std::string bounds() {
    Body body(dialect_);
    const std::array roots{data_.bounds()->may_keep, data_.bounds()->must_keep};
    const std::vector<std::string> results = body.compute(roots);
    const auto reads_box = [&](Id id) {
      const ir::Op op = graph_[id].op;
      return op == ir::Op::BoxMin || op == ir::Op::BoxMax || op == ir::Op::AnyIn || op == ir::Op::AllIn;
    };
    return fmt::format("static constexpr bool reads_boxes = {};\n",
                       std::ranges::any_of(graph_.post_order(roots), reads_box)) +
           function("Proof", "bounds",
                    ", Interval queries, const QuerySummary& of_queries, Interval keys, const KeySummary& of_keys",
                    fmt::format("{}return {{{}}};\n", body.statements(), fmt::join(results, ", ")), is_inlined(roots));
  }

  const ProgramData& data_;
  const ProgramParts& parts_;
  const ir::Graph& graph_;
  Dialect dialect_;
};

std::string indented(std::string_view text) {
  std::string result;
  std::size_t depth = 0;
  while (!text.empty()) {
    const std::string_view line = text.substr(0, text.find('\n'));
    text.remove_prefix(std::min(line.size() + 1, text.size()));
    if (line.starts_with('}')) --depth;
    result.append(line.empty() ? 0 : 2 * depth, ' ').append(line).push_back('\n');
    if (line.ends_with('{')) ++depth;
  }
  return result;
}

}  // namespace

std::string emit_program(const ProgramData& data, const ProgramParts& parts) {
  return ProgramWriter(data, parts).write();
}

std::optional<schedule::TileRead> tile_read_of(const ProgramData& score) { return shared_tables_of(score).tile; }

std::string emit_entry(const std::string& name, int threads, std::span<const std::string> parameters,
                       const std::string& call, int blocks_per_multiprocessor) {
  return fmt::format(
      "\nextern \"C\" __global__ void __launch_bounds__({}, {})\n{}(const __grid_constant__ {}, const Gate gate) "
      "{{\nif (stops_at(gate)) return;\n{};\n}}\n",
      threads, blocks_per_multiprocessor, name, fmt::join(parameters, ", const __grid_constant__ "), call);
}

std::string emit_file(std::span<const std::string_view> includes, const std::string& declarations) {
  return fmt::format(
      "// Generated by MaskL.\n#include \"{}\"\n\nnamespace maskl::device {{\n\n{}\n}}  // namespace maskl::device\n",
      fmt::join(includes, "\"\n#include \""), indented(declarations));
}

}  // namespace maskl::cuda
