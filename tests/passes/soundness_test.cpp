// Random programs: whatever the passes claim, the interpreter and brute force confirm.
#include <cmath>
#include <random>

#include "abi/batch.h"
#include "compiler/passes/ranges.hpp"
#include "support/catch.hpp"
#include "support/random_program.hpp"
#include "tile_machine.hpp"

namespace maskl::test {
namespace {

constexpr std::int64_t length = 40;

Tile random_tile(std::mt19937_64& random, const ir::Point& sequence) {
  const std::array<std::int64_t, 8> sizes{1, 1, 2, 2, 3, 4, 8, 21};
  const std::int64_t rows = sizes[random() % sizes.size()];
  const std::int64_t columns = sizes[random() % sizes.size()];
  const std::int64_t q = sequence.q_offset + below(random, length - rows + 1);
  const std::int64_t kv = sequence.kv_offset + below(random, length - columns + 1);
  return {q, q + rows - 1, kv, kv + columns - 1};
}

/// Watches the values of every node below some roots.
class RangeCheck {
 public:
  RangeCheck(const ir::Graph& graph, std::span<const ir::Id> roots) {
    passes::Ranges ranges(graph);
    for (const ir::Id id : graph.post_order(roots)) ranges_.emplace_back(id, ranges[id]);
  }

  void check(const ir::Interpreter& values) const {
    for (const auto& [id, range] : ranges_) {
      const std::int64_t value = values[id].integer;
      if (value < range.low || value > range.high) FAIL(value << " is outside " << range.low << ".." << range.high);
    }
  }

 private:
  std::vector<std::pair<ir::Id, ir::Range>> ranges_;
};

}  // namespace

TEST_CASE("tile bounds never contradict brute force, and their values stay within their ranges", "[prover]") {
  std::int64_t tiles = 0;
  std::int64_t decided = 0;
  for (std::uint64_t seed = 0; seed < seed_count(1200); ++seed) {
    const RandomProgram program = random_program(seed, {.positions = length, .depth = depth_of(seed)});
    INFO("seed " << seed << ": " << program.mask);
    const Compiled compiled({.mask = program.mask}, program.params);
    const passes::TileBounds& bounds = compiled.optimised.bounds;
    const RangeCheck ranges(compiled.optimised.graph, std::array{bounds.may_keep, bounds.must_keep});

    std::mt19937_64 random(seed);
    for (int round = 0; round < 2; ++round) {
      const ir::Point sequence = random_sequence(random, length);
      TileJudge judge(compiled, sequence);
      for (int i = 0; i < 20; ++i, ++tiles) {
        const Tile tile = random_tile(random, sequence);
        const Block proved = judge.by_proof(tile);
        ranges.check(judge.bounds());
        if (proved == Block::partial) continue;
        ++decided;
        if (judge.by_trial(tile) != proved) {
          FAIL("q " << tile.q_first << ".." << tile.q_last << ", kv " << tile.kv_first << ".." << tile.kv_last);
        }
      }
    }
  }
  CHECK(decided > tiles / 2);
}

TEST_CASE("hoisting and narrowing keep the interpreter's result, and every value stays within its range", "[hoist]") {
  for (std::uint64_t seed = 0; seed < seed_count(600); ++seed) {
    const RandomProgram program =
        random_program(seed, {.positions = length, .depth = depth_of(seed), .score = RandomScore::any});
    INFO("seed " << seed << ": " << program.mask << " with the score " << program.score);
    const Compiled compiled({.mask = program.mask, .score = program.score}, program.params);
    const passes::Optimised& optimised = compiled.optimised;
    const std::array written_roots{compiled.written.mask, compiled.written.score};
    const std::array mask_root{optimised.mask.value};
    const std::array score_root{optimised.score.value};
    ir::Interpreter written(compiled.written.graph, written_roots, compiled.arguments);
    ir::Interpreter mask = interpreter_with_tables(compiled, optimised.mask, mask_root);
    ir::Interpreter score = interpreter_with_tables(compiled, optimised.score, score_root);
    const RangeCheck written_ranges(compiled.written.graph, written_roots);
    const RangeCheck mask_ranges(optimised.graph, mask_root);
    const RangeCheck score_ranges(optimised.graph, score_root);

    std::mt19937_64 random(seed);
    for (int i = 0; i < 40; ++i) {
      const ir::Point pair = random_pair(random, length);
      // A masked pair and one that scores -inf mean the same.
      const double expected = written.run(pair).integer != 0 ? written[compiled.written.score].real : -HUGE_VAL;
      const double scored = score.run(pair).real;
      if (!same_bits(mask.run(pair).integer != 0 ? scored : -HUGE_VAL, expected)) {
        FAIL("q " << pair.q << ", kv " << pair.kv);
      }
      written_ranges.check(written);
      mask_ranges.check(mask);
      score_ranges.check(score);
    }
    std::vector<ir::Id> roots{optimised.mask.value, optimised.score.value, optimised.bounds.may_keep,
                              optimised.bounds.must_keep};
    for (const passes::Summary& summary : optimised.bounds.summaries) roots.push_back(summary.value);
    for (const passes::TokenTable& table : optimised.mask.tokens) roots.push_back(table.value);
    for (const passes::TokenTable& table : optimised.score.tokens) roots.push_back(table.value);
    CHECK(count_of(ir::Op::Count, optimised.graph, roots) == 0);
  }
}

TEST_CASE("narrowed comparisons and divisions are exact at the ends of the 32-bit range", "[narrow]") {
  constexpr std::int64_t limit = abi::position_limit;
  for (const char* mask : {"q - kv < w", "q - kv <= w", "q - kv > w", "q - kv >= w", "q - kv == w", "q - kv != w",
                           "kv // w == 0", "kv // w == -1", "q - kv < w + q"}) {
    for (const std::int64_t edge : {-2 * limit, -limit, limit, 2 * limit, ir::least_int + 2, ir::greatest_int - 2}) {
      for (std::int64_t nudge = -2; nudge <= 2; ++nudge) {
        INFO(mask << " with w = " << edge + nudge);
        const Compiled compiled({.mask = mask}, {{"w", edge + nudge}});
        const passes::Hoisted& hoisted = compiled.optimised.mask;
        ir::Interpreter written(compiled.written.graph, compiled.written.mask, compiled.arguments);
        ir::Interpreter narrowed = interpreter_with_tables(compiled, hoisted, std::array{hoisted.value});
        for (const ir::Point& pair : {ir::Point{.q = limit - 1, .kv = -limit}, {.q = -limit, .kv = limit - 1}}) {
          CHECK(narrowed.run(pair).integer == written.run(pair).integer);
        }
      }
    }
  }
}

}  // namespace maskl::test
