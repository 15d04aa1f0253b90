#include "backends/cuda/codegen/program.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <unordered_set>
#include <utility>

#include "backends/cuda/codegen/expression.hpp"
#include "backends/cuda/codegen/gradient_code.hpp"
#include "compiler/ir/exactness.hpp"
#include "compiler/passes/tape.hpp"

namespace maskl::cuda {
namespace {

using ir::Id;
using passes::Side;

/// Past this passes::compile_cost, a score is not unrolled over a tile. With its derivatives it may cost twice as much.
constexpr std::size_t costliest_unrolled_score = 26;
/// Past this one, even a few copies of a program cost more to compile than they save.
constexpr std::size_t costliest_unrolled = 200;
/// Past this one, so would even the few copies that inlining a function makes.
constexpr std::size_t costliest_inlined = 1000;

enum Stage : std::uint8_t { head_stage, query_stage, key_stage, pair_stage };

struct StageText {
  std::string_view type;
  std::string_view name;
  std::string_view parameters;
};
constexpr std::array<StageText, 3> stage_texts{{{"Head", "head", ""},
                                                {"Query", "query", ", const Head& head, i32 q"},
                                                {"Key", "key", ", const Head& head, i32 kv"}}};

Stage earliest_stage(const ir::Node& node) {
  switch (node.uses & (ir::uses_q | ir::uses_kv | ir::uses_score)) {
    case 0: return head_stage;
    case ir::uses_q: return query_stage;
    case ir::uses_kv: return key_stage;
    default: return pair_stage;
  }
}

std::string_view qualifier(bool inlined) { return inlined ? "MASKL_INLINE" : "__device__ __noinline__"; }

std::string function(std::string_view result, std::string_view name, std::string_view parameters,
                     const std::string& statements, bool inlined = true) {
  return fmt::format("static {} {} {}(const Data& d, const Context& c{}) {{\n{}}}\n", qualifier(inlined), result, name,
                     parameters, statements);
}

std::string structure(std::string_view name, const std::string& members) {
  return fmt::format("struct {} {{{}{}}};\n", name, members.empty() ? "" : "\n", members);
}

/// A score too large to inline shares nothing between pairs.
schedule::ScoreTables tables_of(const ProgramData& score) {
  const std::array root{score.program().value};
  if (passes::compile_cost(score.graph(), root) > costliest_unrolled) return {};
  return schedule::classify_tables(score.graph(), root[0]);
}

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
    const std::vector<Id> needed = pair_roots();
    const std::vector<Id> order = graph_.post_order(needed);
    // A tape is not cut into stages, which might hand on thousands of values.
    const bool is_taped = needs_tape(graph_, needed);
    const auto stage_of = [&](const ir::Node& node) {
      return is_taped && !node.args.empty() ? pair_stage : earliest_stage(node);
    };
    std::unordered_set<Id> crossing(needed.begin(), needed.end());
    for (const Id id : order) {
      for (const Id operand : graph_[id].args) {
        if (stage_of(graph_[operand]) != stage_of(graph_[id])) crossing.insert(operand);
      }
    }
    // Backward, and the planner of its mask, unroll over queries.
    const bool unrolls_queries = data_.bounds() != nullptr || data_.derivatives() != nullptr;
    std::size_t per_tile = data_.derivatives() != nullptr ? cost_of_gradients(data_) : 0;
    for (const Id id : order) {
      const Stage stage = stage_of(graph_[id]);
      if (dialect_.is_free(id)) continue;
      if (stage != pair_stage && crossing.contains(id)) handed_on_[stage].push_back(id);
      if (stage >= (unrolls_queries ? query_stage : key_stage)) per_tile += passes::compile_cost(graph_, id);
    }

    const ir::Node& value = graph_[root];
    const bool is_score = value.type == ir::Type::Float;
    const bool is_trivial = is_score ? value.op == ir::Op::Var : value.op == ir::Op::Const && value.imm != 0;
    const bool is_large = per_tile > costliest_unrolled;
    const bool inlined = !(is_large && is_score) && is_inlined(needed);
    std::string text = fmt::format("static constexpr bool {} = {};\nstatic constexpr bool is_large = {};\n",
                                   is_score ? "is_identity" : "keeps_all", is_trivial, is_large);
    text += fmt::format("static constexpr bool uses_head = {};\n", (value.uses & ir::uses_h) != 0);
    if (is_score) {
      const bool is_long = per_tile > costliest_unrolled_score * (data_.derivatives() != nullptr ? 2 : 1);
      text += fmt::format("static constexpr bool is_long = {};\n", is_long);
    } else if (parts_.tables) {
      const auto searches = [&](Id id) { return graph_[id].op == ir::Op::In && stage_of(graph_[id]) == pair_stage; };
      text += fmt::format("static constexpr bool searches_lists = {};\n", std::ranges::any_of(order, searches));
    }
    for (const Stage stage : {head_stage, query_stage, key_stage}) text += "\n" + early_stage(stage, inlined);
    text += "\n" + pair_function(is_score, inlined);
    if (!is_score || data_.derivatives() != nullptr) return text;
    return text + "\n" + tile_functions(tables_of(data_));
  }

  std::string tile_functions(const schedule::ScoreTables& tables) {
    const bool loads_tile = parts_.loads_tile && tables.tile;
    std::string text =
        fmt::format("static constexpr bool has_diagonals = {};\nstatic constexpr bool loads_tile = {};\n",
                    !tables.diagonals.empty(), loads_tile);
    const auto in_tile = [](const std::string& statements) {
      return function("float", "pair_in_tile",
                      ", const Head& head, const Query& query, const Key& key, i32 distance, float score, "
                      "const Diagonal& diagonal, float entry",
                      statements);
    };
    if (tables.diagonals.empty() && !loads_tile) {
      return text + "static constexpr bool is_long_in_tiles = is_long;\n" + structure("Diagonal", "") +
             in_tile("return pair(d, c, head, query, key, distance, score);\n");
    }

    Body of_pair = body_after(pair_stage);
    give_distance(of_pair);
    std::vector<Id> given = tables.diagonals;
    std::string fields;
    for (std::size_t i = 0; i < given.size(); ++i) {
      fields += fmt::format("{} v{};\n", dialect_.type_of(given[i]), i);
      of_pair.given(given[i], fmt::format("diagonal.v{}", i));
    }
    Body of_diagonal = body_after(query_stage);
    const std::vector<std::string> values = of_diagonal.compute(given);
    text += structure("Diagonal", fields) +
            function("Diagonal", "diagonal", ", const Head& head, i32 q, i32 kv",
                     fmt::format("{}return {{{}}};\n", of_diagonal.statements(), fmt::join(values, ", ")));
    if (loads_tile) {
      given.push_back(tables.tile->load);
      of_pair.given(given.back(), "entry");
      text += tile_corner(given.back());
    }
    const std::string result = of_pair.compute(pair_roots())[0];
    return text +
           fmt::format("static constexpr bool is_long_in_tiles = {};\n", cost_given(given) > costliest_unrolled_score) +
           in_tile(fmt::format("{}return {};\n", of_pair.statements(), result));
  }

  /// Of what is left to do for each key and pair, once those values are known.
  std::size_t cost_given(std::span<const Id> given) const {
    const std::vector<Id> order = graph_.post_order(pair_roots());
    std::unordered_set<Id> needed{data_.program().value};
    std::size_t cost = 0;
    for (auto id = order.rbegin(); id != order.rend(); ++id) {
      if (!needed.contains(*id) || std::ranges::find(given, *id) != given.end()) continue;
      needed.insert(graph_[*id].args.begin(), graph_[*id].args.end());
      if (!dialect_.is_free(*id) && earliest_stage(graph_[*id]) >= key_stage) cost += passes::compile_cost(graph_, *id);
    }
    return cost;
  }

  std::string tile_corner(Id load) {
    const Parameter& table = graph_.parameters()[graph_[load].imm];
    Body body = body_after(query_stage);
    std::vector<std::string> indices = body.compute(graph_[load].args);
    const std::string query = std::exchange(indices[indices.size() - 2], "0");
    return fmt::format("using TileEntry = {};\n", stored_type(table.type.dtype)) +
           function("Corner", "tile_corner", ", const Head& head, i32 q, i32 kv",
                    fmt::format("{}return corner_in_table(d.{}, {}, {}, {});\n", body.statements(), field_of(table),
                                dialect_.spell_row(load, indices), query, indices.back()));
  }

  bool is_inlined(std::span<const Id> roots) const { return passes::compile_cost(graph_, roots) <= costliest_inlined; }

  std::vector<Id> pair_roots() const {
    const Id value = data_.program().value;
    return data_.derivatives() != nullptr ? data_.derivatives()->roots_and_indices(graph_, value) : std::vector{value};
  }

  std::string pair_function(bool is_score, bool inlined) {
    if (data_.derivatives() != nullptr) return derived_functions(inlined);
    Body body = body_after(pair_stage);
    if (is_score) give_distance(body);
    const std::string result = body.compute(pair_roots())[0];
    return function(is_score ? "float" : "bool", "pair",
                    fmt::format(", const Head& head, const Query& query, const Key& key{}",
                                is_score ? ", i32 distance, float score" : ""),
                    fmt::format("{}return {};\n", body.statements(), result), inlined);
  }

  /// derive(), and for a score that reads a tile derive_in_tile(), which is given the pair's entry.
  std::string derived_functions(bool inlined) {
    const passes::Derivatives& derivatives = *data_.derivatives();
    const auto derive = [&](std::optional<Id> entry) {
      Body body = body_after(pair_stage);
      give_distance(body);
      if (entry) body.given(*entry, "entry");
      const std::vector<std::string> results = body.compute(pair_roots());
      std::vector<std::string> reads;
      std::span<const std::string> rest = std::span(results).subspan(2);
      for (const passes::ReadDerivative& one : derivatives.by_read) {
        const std::size_t rank = graph_[one.read].args.size();
        reads.push_back(fmt::format("{{{}, {}}}", dialect_.spell_gradient(one.read, rest.subspan(1, rank)), rest[0]));
        rest = rest.subspan(1 + rank);
      }
      return function("Derived<reads>", entry ? "derive_in_tile" : "derive",
                      fmt::format(", const Head& head, const Query& query, const Key& key, i32 distance, float score{}",
                                  entry ? ", float entry" : ""),
                      fmt::format("{}return {{{}, {}, {{{}}}}};\n", body.statements(), results[0], results[1],
                                  fmt::join(reads, ", ")),
                      inlined);
    };
    const std::optional<Id> tile = inlined ? tile_read_with_derivatives(data_) : std::nullopt;
    return fmt::format("static constexpr i32 reads = {};\nstatic constexpr bool has_constant_slope = {};\n",
                       derivatives.by_read.size(), graph_[derivatives.by_score].op == ir::Op::Const) +
           emit_read_classes(data_, dialect_, tile, inlined) + derive(std::nullopt) + (tile ? derive(tile) : "");
  }

  /// Kernels pass kv - q in, because they know which of a thread's pairs share it. The compiler would not find out.
  void give_distance(Body& body) {
    for (const Id id : graph_.post_order(pair_roots())) {
      const ir::Node& node = graph_[id];
      const auto is_var = [&](Id operand) { return graph_[operand].op == ir::Op::Var; };
      const bool is_distance =
          node.op == ir::Op::Sub && node.uses == (ir::uses_q | ir::uses_kv) && std::ranges::all_of(node.args, is_var);
      if (is_distance) body.given(id, graph_[node.args[0]].uses == ir::uses_kv ? "distance" : "(-distance)");
    }
  }

  /// A body that is given what the stages that feed `stage` hand on.
  Body body_after(Stage stage) {
    Body body(dialect_);
    for (const Stage earlier : {head_stage, query_stage, key_stage}) {
      if (stage != pair_stage && (earlier != head_stage || stage == head_stage)) continue;
      for (std::size_t i = 0; i < handed_on_[earlier].size(); ++i) {
        body.given(handed_on_[earlier][i], fmt::format("{}.{}", stage_texts[earlier].name, field_name(earlier, i)));
      }
    }
    return body;
  }

  std::string field_name(Stage stage, std::size_t i) const {
    return graph_[handed_on_[stage][i]].op == ir::Op::Var ? "position" : fmt::format("v{}", i);
  }

  std::string early_stage(Stage stage, bool inlined) {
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
  std::array<std::vector<Id>, 3> handed_on_;  ///< By stage: what later stages read.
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

std::optional<schedule::TileRead> tile_read_of(const ProgramData& score) { return tables_of(score).tile; }

std::string emit_entry(const std::string& name, int threads, std::span<const std::string> parameters,
                       const std::string& call, int blocks_per_multiprocessor) {
  return fmt::format(
      "\nextern \"C\" __global__ void __launch_bounds__({}, {})\n{}(const __grid_constant__ {}) {{\n{};\n}}\n", threads,
      blocks_per_multiprocessor, name, fmt::join(parameters, ", const __grid_constant__ "), call);
}

std::string emit_file(std::span<const std::string_view> includes, const std::string& declarations) {
  return fmt::format(
      "// Generated by MaskL.\n#include \"{}\"\n\nnamespace maskl::device {{\n\n{}\n}}  // namespace maskl::device\n",
      fmt::join(includes, "\"\n#include \""), indented(declarations));
}

}  // namespace maskl::cuda
