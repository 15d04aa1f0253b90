#include "tile_machine.hpp"

#include <algorithm>
#include <memory>
#include <utility>

#include "core/fail.hpp"

namespace maskl::test {
namespace {

using ir::Datum;
using ir::Op;

/// Answers Prefix with the table's Count, whose position is made q so that a Point can carry it.
ir::TableReader count_reader(const Compiled& compiled, const passes::Hoisted& hoisted) {
  auto graph = std::make_shared<ir::Graph>(compiled.optimised.graph);
  std::vector<ir::Id> counts;
  for (const passes::CountTable& table : hoisted.counts) {
    std::vector<ir::Id> args = (*graph)[table.count].args;
    args.back() = graph->var(ir::Var::Q);
    counts.push_back(graph->with_args(table.count, args));
  }
  auto tables = std::make_shared<std::vector<ir::Interpreter>>();
  for (const ir::Id count : counts) tables->emplace_back(*graph, count, compiled.arguments);
  return [graph, tables](const ir::Node& node, std::int64_t i, ir::Point point) {
    if (node.op != Op::Prefix) fail(ErrorCode::internal, "a table's value reads a '{}'", name_of(node.op));
    point.q = i;
    return tables->at(static_cast<std::size_t>(node.imm)).run(point);
  };
}

}  // namespace

Compiled::Compiled(const Source& source, Params bindings, const passes::PipelineOptions& options)
    : Written(source, std::move(bindings)), optimised(passes::optimise(written, options)) {}

std::ptrdiff_t count_of(Op op, const ir::Graph& graph, std::span<const ir::Id> roots) {
  return std::ranges::count_if(graph.post_order(roots), [&](ir::Id id) { return graph[id].op == op; });
}

ir::Interpreter interpreter_with_tables(const Compiled& compiled, const passes::Hoisted& hoisted,
                                        std::span<const ir::Id> roots, ir::TableReader summaries) {
  const ir::Graph& graph = compiled.optimised.graph;
  const ir::TableReader counts = count_reader(compiled, hoisted);
  auto tokens = std::make_shared<std::vector<ir::Interpreter>>();
  for (const passes::TokenTable& table : hoisted.tokens) {
    tokens->emplace_back(graph, table.value, compiled.arguments, ir::InterpreterOptions{.tables = counts});
  }
  const auto tables = [counts, tokens, summaries = std::move(summaries)](const ir::Node& node, std::int64_t i,
                                                                         const ir::Point& point) {
    if (node.op == Op::Token) return tokens->at(static_cast<std::size_t>(node.imm)).run(point);
    return node.op == Op::Summary ? summaries(node, i, point) : counts(node, i, point);
  };
  return {graph, roots, compiled.arguments, {.tables = tables}};
}

TileJudge::TileJudge(const Compiled& compiled, const ir::Point& sequence)
    : program_(&compiled.optimised.bounds),
      sequence_(sequence),
      written_(compiled.written.graph, compiled.written.mask, compiled.arguments),
      bounds_(interpreter_with_tables(compiled, {.counts = compiled.optimised.mask.counts, .tokens = {}},
                                      std::array{program_->may_keep, program_->must_keep},
                                      [this](const ir::Node& node, std::int64_t, const ir::Point& tile) {
                                        return summarise(static_cast<std::size_t>(node.imm), tile);
                                      })) {
  const ir::InterpreterOptions options{.tables = count_reader(compiled, compiled.optimised.mask)};
  for (const passes::Summary& summary : program_->summaries) {
    summary_values_.emplace_back(compiled.optimised.graph, summary.value, compiled.arguments, options);
    summary_types_.push_back(compiled.optimised.graph[summary.value].type);
  }
}

Datum TileJudge::summarise(std::size_t index, const ir::Point& tile) {
  const passes::Summary& summary = program_->summaries.at(index);
  const bool of_queries = summary.side == passes::Side::Query;
  const std::int64_t first = of_queries ? tile.q_first : tile.kv_first;
  const std::int64_t last = of_queries ? tile.q_last : tile.kv_last;
  const auto [entry, is_new] = summaries_.try_emplace({static_cast<std::int64_t>(index), first, last});
  if (!is_new) return entry->second;

  const Op op = std::array{Op::Min, Op::Max, Op::BitOr}[static_cast<std::size_t>(summary.reduce)];
  ir::Point token = sequence_;
  for (std::int64_t at = first; at <= last; ++at) {
    (of_queries ? token.q : token.kv) = at;
    const Datum value = summary_values_[index].run(token);
    entry->second = at == first ? value : ir::apply(op, summary_types_[index], entry->second, value);
  }
  return entry->second;
}

Block TileJudge::by_proof(const Tile& tile) {
  ir::Point point = sequence_;
  point.q_first = tile.q_first;
  point.q_last = tile.q_last;
  point.kv_first = tile.kv_first;
  point.kv_last = tile.kv_last;
  const bool may_keep = bounds_.run(point).integer != 0;
  const bool must_keep = bounds_[program_->must_keep].integer != 0;
  if (must_keep && !may_keep) fail(ErrorCode::internal, "a tile is proved both empty and full");
  if (must_keep) return Block::full;
  return may_keep ? Block::partial : Block::empty;
}

Block TileJudge::by_trial(const Tile& tile) {
  std::array<bool, 2> seen{};
  ir::Point pair = sequence_;
  for (pair.q = tile.q_first; pair.q <= tile.q_last; ++pair.q) {
    for (pair.kv = tile.kv_first; pair.kv <= tile.kv_last; ++pair.kv) {
      seen.at(static_cast<std::size_t>(written_.run(pair).integer)) = true;
      if (seen[0] && seen[1]) return Block::partial;
    }
  }
  return seen[1] ? Block::full : Block::empty;
}

}  // namespace maskl::test
