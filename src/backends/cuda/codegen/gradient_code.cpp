#include "backends/cuda/codegen/gradient_code.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <optional>
#include <utility>
#include <vector>

#include "abi/backward.h"
#include "compiler/schedule/tables.hpp"

namespace maskl::cuda {
namespace {

using schedule::Reach;

const char* name_of(Reach reach) {
  switch (reach) {
    case Reach::head: return "head";
    case Reach::query: return "query";
    case Reach::key: return "key";
    case Reach::distance: return "distance";
    case Reach::pair: break;
  }
  return "pair";
}

bool has_few_reads(const ProgramData& score) {
  return score.derivatives()->by_read.size() <= abi::most_classified_reads;
}

/// Whether each read's gradient is the score's, times something that is the same throughout a tile.
bool only_adds_reads(const ProgramData& score) {
  const ir::Graph& graph = score.graph();
  return has_few_reads(score) &&
         std::ranges::all_of(score.derivatives()->by_read, [&](const passes::ReadDerivative& one) {
           return (graph[one.derivative].uses & (ir::uses_q | ir::uses_kv | ir::uses_score)) == 0 &&
                  (graph[one.read].uses & ir::uses_score) == 0;
         });
}

std::string tile_view(const ProgramData& score, ir::Id load, Dialect& dialect) {
  Body body(dialect);
  std::vector<std::string> indices = body.compute(score.graph()[load].args);
  const std::string key = std::exchange(indices.back(), "0");
  const std::string query = std::exchange(indices[indices.size() - 2], "0");
  const Parameter& table = score.graph().parameters()[score.graph()[load].imm];
  const auto& by_read = score.derivatives()->by_read;
  const bool is_learned = std::ranges::find(by_read, load, &passes::ReadDerivative::read) != by_read.end();
  return fmt::format(
      "static MASKL_INLINE auto tile_view(const Data& d, const Context& c, i32 q, i32 kv) {{\n"
      "{}return view_of(d.{}, {}, {}, {}, {});\n}}\n",
      body.statements(), field_of(table), dialect.spell_row(load, indices),
      is_learned ? dialect.spell_gradient(load, indices) : "nullptr", query, key);
}

}  // namespace

std::size_t cost_of_gradients(const ProgramData& score) {
  // Reads that are only added get their gradients after the score's own code.
  const bool adds = only_adds_reads(score) && score.graph()[score.derivatives()->by_score].op == ir::Op::Const;
  return (adds ? 2 : 20) * score.derivatives()->by_read.size();
}

std::optional<ir::Id> tile_read_with_derivatives(const ProgramData& score) {
  const std::optional<schedule::TileRead> tile = schedule::classify_tables(score.graph(), score.program().value).tile;
  if (!tile || needs_tape(score.graph(), score.roots())) return std::nullopt;
  return tile->load;
}

std::string emit_read_classes(const ProgramData& score, Dialect& dialect, std::optional<ir::Id> tile, bool inlined) {
  const ir::Graph& graph = score.graph();
  const std::vector<passes::ReadDerivative>& by_read = score.derivatives()->by_read;
  std::string choices;
  if (inlined && has_few_reads(score)) {
    const std::vector<Reach> reaches =
        schedule::reaches_of(graph, score.derivatives()->roots_with(score.program().value));
    for (std::size_t i = 0; i < by_read.size(); ++i) {
      const ir::Id read = by_read[i].read;
      choices +=
          fmt::format("read == {} ? Reach::{} : ", i, tile == read ? "tile" : name_of(reaches[ir::index_of(read)]));
    }
  }
  return fmt::format(
             "static MASKL_INLINE constexpr Reach reach_of(i32 read) {{ return {}Reach::pair; }}\n"
             "static constexpr bool only_adds_reads = {};\n"
             "static constexpr bool has_tile = {};\n",
             choices, by_read.empty() || (inlined && only_adds_reads(score)), tile.has_value()) +
         (tile ? tile_view(score, *tile, dialect) : "");
}

}  // namespace maskl::cuda
