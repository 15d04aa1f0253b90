#include "backends/cuda/codegen/score_code.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "backends/cuda/codegen/gradient_code.hpp"
#include "compiler/passes/tape.hpp"

namespace maskl::cuda {
namespace {

using ir::Id;

/// The value, and any derivatives.
std::vector<Id> results_of(const ProgramData& score) {
  std::vector<Id> results{score.program().value};
  if (const passes::Derivatives* derivatives = score.derivatives()) {
    results.push_back(derivatives->by_score);
    for (const passes::ReadDerivative& one : derivatives->by_read) results.push_back(one.derivative);
  }
  return results;
}

class ScoreWriter {
 public:
  ScoreWriter(const ProgramData& score, const Stages& stages, bool loads_tile, bool inlined)
      : score_(score),
        stages_(stages),
        graph_(score.graph()),
        dialect_(stages.dialect()),
        derivatives_(score.derivatives()),
        inlined_(inlined) {
    if (score.held_read()) {
      tables_.lookup = score.held_read();
    } else if (inlined) {
      tables_ = shared_tables_of(score);
    }
    if (tables_.tile && !loads_tile && derivatives_ == nullptr) {
      if (!tables_.lookup) tables_.lookup = tables_.tile->load;
      tables_.tile.reset();
    }
  }

  std::string write() const {
    std::string text;
    if (derivatives_ != nullptr) {
      text += fmt::format("static constexpr i32 reads = {};\n", derivatives_->by_read.size()) +
              constant("has_constant_slope", graph_[derivatives_->by_score].op == ir::Op::Const) +
              constant("is_pointwise", (graph_[score_.program().value].uses & (ir::uses_q | ir::uses_kv)) == 0) +
              emit_read_classes(score_, inlined_);
    }
    text += of_pair(name(), "", body_of_pair()) + "\n" + diagonal() + tile() + lookup();

    Body in_tile = body_of_pair();
    std::vector<Id> given;
    const auto give = [&](Id id, std::string as) { in_tile.given(given.emplace_back(id), std::move(as)); };
    for (std::size_t i = 0; i < tables_.diagonals.size(); ++i)
      give(tables_.diagonals[i], fmt::format("diagonal.v{}", i));
    if (tables_.tile) give(tables_.tile->load, "entry");
    if (tables_.lookup) give(*tables_.lookup, "looked_up");
    text += sharing(given);
    const std::string twin = name() + "_in_tile";
    constexpr std::string_view shared = ", const Diagonal& diagonal, float entry, float looked_up";
    if (!given.empty()) return text + of_pair(twin, shared, std::move(in_tile));
    return text + function(result_type(), twin, parameters(shared),
                           fmt::format("return {}(d, c, head, query, key, distance, score);\n", name()));
  }

 private:
  std::string name() const { return derivatives_ != nullptr ? "derive" : "pair"; }
  std::string_view result_type() const { return derivatives_ != nullptr ? "Derived<reads>" : "float"; }
  static std::string parameters(std::string_view more) {
    return fmt::format("{}, i32 distance, float score{}", pair_parameters, more);
  }

  /// Kernels pass kv - q in, because they know which of a thread's pairs share it. The compiler would not find out.
  Body body_of_pair() const {
    Body body = stages_.body_after(pair_stage);
    for (const Id id : graph_.post_order(pair_roots_of(score_))) {
      const ir::Node& node = graph_[id];
      const auto is_var = [&](Id operand) { return graph_[operand].op == ir::Op::Var; };
      const bool is_distance =
          node.op == ir::Op::Sub && node.uses == (ir::uses_q | ir::uses_kv) && std::ranges::all_of(node.args, is_var);
      if (is_distance) body.given(id, graph_[node.args[0]].uses == ir::uses_kv ? "distance" : "(-distance)");
    }
    return body;
  }

  std::string of_pair(std::string_view called, std::string_view more_parameters, Body body) const {
    const std::vector<std::string> results = body.compute(pair_roots_of(score_));
    const std::string result = derivatives_ != nullptr ? derived(results) : results[0];
    return function(result_type(), called, parameters(more_parameters),
                    fmt::format("{}return {};\n", body.statements(), result), inlined_);
  }

  std::string derived(std::span<const std::string> results) const {
    std::vector<std::string> reads;
    std::span<const std::string> rest = results.subspan(2);
    for (const passes::ReadDerivative& one : derivatives_->by_read) {
      const std::size_t rank = graph_[one.read].args.size();
      reads.push_back(fmt::format("{{{}, {}}}", dialect_.spell_gradient(one.read, rest.subspan(1, rank)), rest[0]));
      rest = rest.subspan(1 + rank);
    }
    return fmt::format("{{{}, {}, {{{}}}}}", results[0], results[1], fmt::join(reads, ", "));
  }

  /// Whether lanes share the stage of the columns, and whether what is then left for each pair is long.
  std::string sharing(std::span<const Id> given) const {
    constexpr std::size_t least_shared = 8;  // It takes a shuffle, which only a read or some arithmetic repays.
    constexpr std::size_t cost_of_entry = 4;
    const StageCosts costs = stages_.costs_of(results_of(score_), given);
    const bool has_query_columns = derivatives_ != nullptr && !score_.held_read();
    const std::size_t of_columns = costs[has_query_columns ? query_stage : key_stage];
    const bool shares = inlined_ && !score_.held_read() && of_columns >= least_shared;
    std::size_t left = costs[pair_stage] + (shares ? 0 : of_columns);
    if (derivatives_ != nullptr) left += cost_of_gradients(score_) + (tables_.tile ? cost_of_entry : 0);
    return constant("shares_columns", shares) + constant("is_long_in_tiles", !inlined_ || is_long(score_, left));
  }

  std::string diagonal() const {
    std::string fields;
    for (std::size_t i = 0; i < tables_.diagonals.size(); ++i)
      fields += fmt::format("{} v{};\n", dialect_.type_of(tables_.diagonals[i]), i);
    std::string text = constant("has_diagonals", !fields.empty()) + structure("Diagonal", fields);
    if (fields.empty()) return text;
    Body body = stages_.body_after(query_stage);
    const std::vector<std::string> values = body.compute(tables_.diagonals);
    return text + function("Diagonal", "diagonal", ", const Head& head, i32 q, i32 kv",
                           fmt::format("{}return {{{}}};\n", body.statements(), fmt::join(values, ", ")));
  }

  /// tile_corner() is for TMA. Backward also has tile_view(), for the entries that do not come that way.
  std::string tile() const {
    const bool is_backward = derivatives_ != nullptr;
    std::string text = constant(is_backward ? "has_tile" : "loads_tile", tables_.tile.has_value());
    if (!tables_.tile) return text;
    const Id load = tables_.tile->load;
    const std::size_t query = tables_.tile->axes.query, key = tables_.tile->axes.key;
    const auto calling = [&](std::string_view maker, Body body) {
      const std::vector<std::string> indices = body.compute(graph_[load].args);
      std::string of_plane;
      for (std::size_t axis = 0; axis < indices.size(); ++axis) {
        if (axis != query && axis != key) of_plane += dialect_.index(graph_[load].args[axis], indices[axis]) + ", ";
      }
      return fmt::format("{}const auto table = by_planes<{}, {}>(d.{});\nreturn {}(table, row(table, {}0U), {}, {});\n",
                         body.statements(), query, key, field_of(table_of(load)), maker, of_plane, indices[query],
                         indices[key]);
    };
    return text + fmt::format("using TileEntry = {};\n", stored_type(table_of(load).type.dtype)) +
           function("Corner", "tile_corner", ", const Head& head, i32 q, i32 kv",
                    calling("corner_in_table", stages_.body_after(query_stage))) +
           (is_backward ? function("auto", "tile_view", ", i32 q, i32 kv", calling("view_of", Body(dialect_))) : "");
  }

  std::string lookup() const {
    std::string text = constant("has_lookup", tables_.lookup.has_value());
    if (!tables_.lookup) return text;
    const Id load = *tables_.lookup;
    const std::vector<Id>& indices = graph_[load].args;
    unsigned varying_axes = 0;
    for (std::size_t axis = 0; axis < indices.size(); ++axis) {
      if ((graph_[indices[axis]].uses & (ir::uses_q | ir::uses_kv)) != 0) varying_axes |= 1U << axis;
    }
    const std::string field = field_of(table_of(load));
    std::string members = fmt::format(
        "using Entry = {};\nstatic constexpr i32 rank = {};\nstatic constexpr u32 varying_axes = {:#b};\n{}"
        "static MASKL_INLINE const TensorParam<Entry, rank>& table(const Data& d) {{ return d.{}; }}\n",
        stored_type(table_of(load).type.dtype), indices.size(), varying_axes,
        constant("is_separable", schedule::is_separable(graph_, load)), field);
    if (score_.held_read())
      members += fmt::format("static MASKL_INLINE float* gradient(const Data& d) {{ return d.d{}; }}\n", field);
    Body body = body_of_pair();
    const std::vector<std::string> values = body.compute(indices);
    members += function(
        "LookupIndices<rank>", "indices", fmt::format("{}, i32 distance", pair_parameters),
        fmt::format("{}return {{{{narrow_index({})}}}};\n", body.statements(), fmt::join(values, "), narrow_index(")),
        inlined_);
    return text + structure("Lookup", members);
  }

  const Parameter& table_of(Id load) const { return graph_.parameters()[graph_[load].imm]; }

  const ProgramData& score_;
  const Stages& stages_;
  const ir::Graph& graph_;
  Dialect& dialect_;
  const passes::Derivatives* derivatives_;
  const bool inlined_;
  schedule::ScoreTables tables_;  ///< Those that the twin is given.
};

}  // namespace

bool is_long(const ProgramData& score, std::size_t cost) {
  constexpr std::size_t costliest_unrolled_score = 26;
  return cost > costliest_unrolled_score * (score.derivatives() != nullptr ? 2 : 1);
}

schedule::ScoreTables shared_tables_of(const ProgramData& score) {
  if (passes::compile_cost(score.graph(), std::array{score.program().value}) > costliest_unrolled) return {};
  return schedule::classify_tables(score.graph(), results_of(score));
}

std::string emit_score_functions(const ProgramData& score, const Stages& stages, bool loads_tile, bool inlined) {
  return ScoreWriter(score, stages, loads_tile, inlined).write();
}

}  // namespace maskl::cuda
