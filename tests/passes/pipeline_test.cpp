// What the passes make of particular programs.
#include "compiler/passes/pipeline.hpp"

#include <algorithm>
#include <string>

#include "compiler/passes/hoist.hpp"
#include "compiler/passes/prover/summaries.hpp"
#include "compiler/passes/ranges.hpp"
#include "support/catch.hpp"
#include "tile_machine.hpp"

namespace maskl::test {
namespace {

using ir::Op;

Tensor ints(int rank, DType dtype = DType::i32) { return {.dtype = dtype, .rank = rank}; }

/// Whether any Int that varies with kv, or is an operand of something that does, needs 64 bits.
bool has_wide_pair_code(const passes::Optimised& program) {
  const ir::Graph& graph = program.graph;
  passes::Ranges ranges(graph);
  const auto is_wide = [&](ir::Id id) { return graph[id].type == ir::Type::Int && !ranges[id].fits_32_bits(); };
  return std::ranges::any_of(graph.post_order(std::array{program.mask.value}), [&](ir::Id id) {
    return (graph[id].uses & ir::uses_kv) != 0 && (is_wide(id) || std::ranges::any_of(graph[id].args, is_wide));
  });
}

std::string remarks_on(const char* mask, const Params& params = {}) {
  const Compiled compiled({.mask = mask}, params);
  std::string all;
  for (const std::string& remark : compiled.optimised.bounds.unproved) all += remark;
  return all;
}

/// `term` for each of 0 to count - 1 in place of K, joined by ||.
std::string any_of(int count, const std::string& term) {
  std::string text = "false";
  for (int k = 0; k < count; ++k) text += " || " + std::string(term).replace(term.find('K'), 1, std::to_string(k));
  return text;
}

}  // namespace

TEST_CASE("counts of one value in one row share a table, and each side reads its own tokens", "[hoist]") {
  const Compiled compiled({.mask = "count(tok[b], 2, q - 1) == count(tok[b], 2, kv - 1)"}, {{"tok", ints(2)}});
  const passes::Hoisted& mask = compiled.optimised.mask;
  CHECK(mask.counts.size() == 1);
  REQUIRE(mask.tokens.size() == 2);
  CHECK(mask.tokens[0].side != mask.tokens[1].side);
  CHECK((mask.tokens[0].narrow && mask.tokens[1].narrow));
  CHECK_FALSE(has_wide_pair_code(compiled.optimised));
}

TEST_CASE("a mask hoists costly work, a score only searches, and neither a plain load", "[hoist]") {
  const auto tokens_of_mask = [](const char* mask, const Params& params) {
    return Compiled({.mask = mask}, params).optimised.mask.tokens.size();
  };
  CHECK(tokens_of_mask("doc[q] == doc[kv]", {{"doc", ints(1)}}) == 0);
  CHECK(tokens_of_mask("chunk(n)", {{"n", 5}}) == 2);
  CHECK(tokens_of_mask("kv >= starts[doc[q] + 1] - starts[doc[q]]", {{"doc", ints(1)}, {"starts", ints(1)}}) == 1);
  CHECK(Compiled({.score = "score + (q // n - kv // n)"}, {{"n", 5}}).optimised.score.tokens.empty());
  CHECK(Compiled({.score = "score + segment(at, kv)"}, {{"at", ints(1)}}).optimised.score.tokens.size() == 1);
}

TEST_CASE("a count whose value needs another count is refused", "[hoist]") {
  const auto compile = [] { Compiled({.mask = "count(tok, count(tok, 1, 9), q) > kv"}, {{"tok", ints(1)}}); };
  CHECK(mentions(error_of(compile), "another count()"));
}

TEST_CASE("64-bit parameters leave the pair's code in 32 bits", "[narrow]") {
  CHECK_FALSE(has_wide_pair_code(Compiled({.mask = "window(w)"}, {{"w", 9}}).optimised));
  CHECK_FALSE(has_wide_pair_code(Compiled({.mask = "q - kv == w * (h + 1)"}, {{"w", 9}}).optimised));
  CHECK_FALSE(has_wide_pair_code(Compiled({.mask = "prefix(n[b])"}, {{"n", ints(1, DType::i64)}}).optimised));
  CHECK_FALSE(has_wide_pair_code(Compiled({.mask = "kv >= first[q]"}, {{"first", ints(1, DType::i64)}}).optimised));
}

TEST_CASE("a score's outermost -inf moves into the mask unless the plan would need more", "[pipeline]") {
  const auto moves = [](const Source& source, const Params& params = {}, bool allowed = true) {
    const Compiled compiled(source, params, {.fold_score_into_mask = allowed});
    return count_of(Op::Select, compiled.optimised.graph, std::array{compiled.optimised.score.value}) == 0;
  };
  CHECK(moves({.score = "where(q >= kv, score, -inf)"}));
  CHECK(moves({.score = "q < kv ? -inf : (q - kv < 9 ? 2 * score : -inf)"}));
  CHECK(moves({.mask = "kv < n", .score = "where(q - kv < n, score, -inf)"}, {{"n", 5}}));
  CHECK_FALSE(moves({.score = "where(q - kv < n, score, -inf)"}, {{"n", 5}}));
  CHECK_FALSE(moves({.score = "where(score > 0, score, -inf)"}));
  CHECK_FALSE(moves({.score = "where(q >= kv, score, -inf)"}, {}, false));
}

TEST_CASE("two spellings of a mask give the same code and bounds, whatever the score", "[pipeline]") {
  const auto structure_of = [](const Source& source, const Params& params) {
    const Compiled compiled(source, params);
    const passes::Optimised& program = compiled.optimised;
    std::vector<std::uint64_t> hashes{program.graph[program.mask.value].hash,
                                      program.graph[program.bounds.may_keep].hash};
    for (const passes::Summary& summary : program.bounds.summaries) hashes.push_back(program.graph[summary.value].hash);
    return hashes;
  };
  CHECK(structure_of({.mask = "q >= kv && doc[q] == doc[kv]"}, {{"doc", ints(1)}}) ==
        structure_of({.mask = "(doc[kv] == doc[q]) & causal", .score = "a * score"}, {{"a", 2.0}, {"doc", ints(1)}}));
}

TEST_CASE("masks over positions alone need no summaries", "[prover]") {
  const Compiled compiled({.mask = "window(w) && kv >= start[b] && abs(q % 128 - kv % 128) < 7"},
                          {{"w", 9}, {"start", ints(1)}});
  CHECK(compiled.optimised.bounds.summaries.empty());
}

TEST_CASE("the prover names the part of a mask that defeats it", "[prover]") {
  const auto names = [](const std::string& remarks, const char* part) {
    return remarks.find(part) != std::string::npos;
  };
  CHECK(names(remarks_on("causal && hash(q, kv) % 8 == 0"), "hash(q, kv)"));
  CHECK(names(remarks_on("causal || tree[q, kv] > 0", {{"tree", ints(2)}}), "'tree[q, kv]' reads its own element"));
  CHECK(names(remarks_on("sin(q - kv) > 0"), "sin("));
  CHECK(names(remarks_on("t[q >> 2, kv >> 2] > 0", {{"t", ints(2, DType::f32)}}), "reads floats"));
  CHECK(remarks_on("hash(q) % 2 == 0 && sin(kv) > 0").empty());
}

TEST_CASE("tables, summaries and bounds stay within their budgets, and remain sound", "[prover]") {
  const Compiled many({.mask = any_of(40, "(q + K) // n == kv")}, {{"n", 3}});
  CHECK(many.optimised.mask.tokens.size() == passes::max_token_tables);
  CHECK(many.optimised.bounds.summaries.size() == passes::max_summaries);
  const Compiled huge({.mask = any_of(2000, "(q ^ K) == kv")}, {});
  const passes::TileBounds& bounds = huge.optimised.bounds;
  CHECK(huge.optimised.graph.post_order(std::array{bounds.may_keep, bounds.must_keep}).size() < 20'000);

  for (const Compiled* compiled : {&many, &huge}) {
    CHECK_FALSE(compiled->optimised.bounds.unproved.empty());
    TileJudge judge(*compiled, {});
    for (std::int64_t kv = 0; kv < 2100; kv += kv < 30 ? 1 : 150) {
      const Tile tile{5, 6, kv, kv};
      const Block proved = judge.by_proof(tile);
      CHECK((proved == Block::partial || proved == judge.by_trial(tile)));
    }
  }
}

}  // namespace maskl::test
