#include "compiler/passes/prover/reach.hpp"

#include <random>
#include <string>
#include <tuple>

#include "compiler/passes/simplify.hpp"
#include "support/catch.hpp"
#include "support/written.hpp"

namespace maskl::test {
namespace {

passes::Reach reach_of(ir::Program program) {
  passes::Builder builder(program.graph);
  return passes::reach_of(builder[passes::simplify(program.graph, program.mask)]);
}

/// Conditions over nearly linear terms, of which much can be proved.
std::string random_text(std::mt19937_64& random, char kind, int depth) {
  const auto pick = [&](std::initializer_list<const char*> forms) { return forms.begin()[random() % forms.size()]; };
  if (kind == 'n') return pick({"1", "2", "3", "4", "7", "(-3)"});
  if (kind != 'c' && depth <= 0) return kind == 'x' ? "q" : "kv";
  std::string form = pick({"@", "@ + $n", "@ - $n", "max(@, $n)", "min(@, @)", "@ // $n", "@ // 3 * 3", "@ * $n",
                           "@ - @ % 4", "h > 0 ? @ : @", "-(-@ // 2 * 2)", "abs(@)"});
  if (kind == 'c') {
    form = depth > 1 ? pick({"$c && $c", "$c && $c", "$c || $c", "!$c", "$c ? $c : $c"})
                     : pick({"$x >= $y", "$x - $y < $n", "$x == $y", "$x < $y", "$y < $n", "abs($x - $y) < $n"});
  }
  std::string text;
  for (std::size_t i = 0; i < form.size(); ++i) {
    if (form[i] == '$') {
      const char hole = form[++i];
      text += random_text(random, hole, hole == 'c' ? depth - 1 : static_cast<int>(random() % 3));
    } else {
      text += form[i] == '@' ? random_text(random, kind, depth - 1) : std::string(1, form[i]);
    }
  }
  return "(" + text + ")";
}

}  // namespace

TEST_CASE("windows and sinks are found in any spelling", "[reach]") {
  // The mask, whether it looks ahead, its window or -1, and its sink keys.
  const std::tuple<const char*, bool, int, int> cases[] = {
      {"causal", false, -1, 0},
      {"window(128)", false, 128, 0},
      {"max(q - 127, 0) <= kv < q + 1", false, 128, 0},
      {"abs(q - kv) < 9", true, 9, 0},
      {"kv < 4 || window(100)", true, 100, 4},
      {"causal && !(kv >= 4 && q - kv >= 100)", false, 100, 4},
      {"causal && chunk(1000) && doc[q] == doc[kv]", false, 1000, 0},
      {"causal && (q // 64 - kv // 64 < 3 || kv // 64 == 0)", false, 192, 64},
      {"q - q % 48 <= kv <= q", false, 48, 0},
      {"q // 16 >= kv // 16", true, -1, 0},
      {"h < 2 ? window(8) : window(32)", false, 32, 0},
      {"causal && q - kv < 100.5", false, 101, 0},
      {"window(min(w[h], 50))", false, 50, 0},
      {"window(w[h])", false, -1, 0},
      {"window(8) || causal && global[kv]", false, -1, 0},
      {"prefix(n[b])", true, -1, 0},
  };
  for (const auto& [mask, looks_ahead, window, sink_keys] : cases) {
    INFO(mask);
    const passes::Reach reach = reach_of(lang::Parsed({.mask = mask}).lower({}, lang::Purpose::Inspect).program);
    CHECK(reach.looks_ahead == looks_ahead);
    CHECK(reach.window.value_or(-1) == window);
    CHECK(reach.sink_keys == sink_keys);
  }
}

TEST_CASE("no kept pair lies beyond a mask's reach", "[reach]") {
  const std::uint64_t seeds = seed_count(400);
  std::uint64_t proved = 0;
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    std::mt19937_64 random(seed);
    const std::string mask = random_text(random, 'c', 1 + static_cast<int>(seed % 3));
    INFO(mask);
    const Written program({.mask = mask});
    const passes::Reach reach = reach_of(program.written);
    proved += reach.window || !reach.looks_ahead ? 1 : 0;
    ir::Interpreter keeps = program.interpreter(program.written.mask);
    for (std::int64_t q = -8; q < 24; ++q) {
      for (std::int64_t kv = -8; kv < 24; ++kv) {
        const bool is_beyond =
            (!reach.looks_ahead && kv > q) || (reach.window && q - kv >= *reach.window && kv >= reach.sink_keys);
        if (is_beyond && keeps.run({.h = q & 1, .q = q, .kv = kv}).integer != 0) FAIL("q " << q << ", kv " << kv);
      }
    }
  }
  CHECK(proved > seeds / 8);
}

}  // namespace maskl::test
