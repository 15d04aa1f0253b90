#include "compiler/passes/simplify.hpp"

#include <string>

#include "compiler/ir/print.hpp"
#include "support/catch.hpp"
#include "support/random_program.hpp"
#include "support/written.hpp"

namespace maskl::test {
namespace {

using ir::Id;
using ir::Op;

/// Parameters get the types that their use suggests.
struct Simplified {
  explicit Simplified(const Source& source) : program(lang::Parsed(source).lower({}, lang::Purpose::Inspect).program) {
    root = passes::simplify(program.graph, source.mask.empty() ? program.score : program.mask, &trace);
  }
  std::string text() const { return ir::print(program.graph, root, " "); }

  ir::Program program;
  passes::Trace trace;
  Id root{};
};

std::string simple_mask(const std::string& mask) { return Simplified({.mask = mask}).text(); }

/// Sums, comparisons and conditions over few leaves, so that rules meet each other often.
std::string crowded(std::mt19937_64& random, bool condition, int depth) {
  const auto pick = [&](std::initializer_list<const char*> words) {
    return std::string(words.begin()[below(random, std::ssize(words))]);
  };
  const auto part = [&](bool is_condition) { return crowded(random, is_condition, depth - 1); };
  const auto joined = [&](bool of_conditions, const std::string& symbol) {
    const std::string left = part(of_conditions);
    return "(" + left + symbol + part(of_conditions) + ")";
  };
  if (!condition && (depth <= 0 || below(random, 4) == 0))
    return pick({"q", "kv", "q", "kv", "n", "h", "1", "2", "-1"});
  const std::int64_t choice = depth <= 0 ? 9 : below(random, 10);
  if (choice == 0) return "(" + (condition ? "!" : pick({"-", "abs", "~"})) + ("(" + part(condition) + "))");
  if (choice == 1) {
    const std::string test = part(true);
    return "where(" + test + ", " + joined(condition, ", ").substr(1);
  }
  if (condition && choice < 8) return joined(true, pick({" && ", " || "}));
  if (condition) return joined(false, pick({" < ", " <= ", " == ", " != "}));
  if (choice == 2) return pick({"min", "max"}) + joined(false, ", ");
  return joined(false, pick({" + ", " - ", " + ", " - ", " + ", " - ", " * ", " // ", " % ", " >> ", " & "}));
}

void check_simplifying(Written& program, Id root, std::uint64_t seed) {
  ir::Graph& graph = program.written.graph;
  const Id simple = passes::simplify(graph, root);
  const Id again = passes::simplify(graph, simple);
  if (again != simple) FAIL(ir::print(graph, simple) << " simplifies again, to " << ir::print(graph, again));

  ir::Interpreter before = program.interpreter(root);
  ir::Interpreter after = program.interpreter(simple);
  std::mt19937_64 random(seed);
  for (int i = 0; i < 40; ++i) {
    const ir::Point pair = random_pair(random, i % 2 == 0 ? 4 : 40);
    if (!same_bits(before.run(pair), after.run(pair))) {
      FAIL(ir::print(graph, simple) << " differs at q " << pair.q << ", kv " << pair.kv);
    }
  }
}

}  // namespace

TEST_CASE("masks simplify to the expected text", "[simplify]") {
  const std::pair<const char*, const char*> cases[] = {
      {"2 + 3 * 4 == 14", "true"},
      {"causal && true", "kv <= q"},
      {"causal || !causal", "true"},
      {"q - kv >= 0", "kv <= q"},
      {"q + 1 > kv", "kv <= q"},
      {"q // 64 == kv // 64", "q >> 6 == kv >> 6"},
      {"kv % 8 == 0", "(kv & 7) == 0"},
      {"q // 3 // 5 < 7", "q // 15 < 7"},
      {"q - kv < 100 && q - kv <= 50", "q - kv < 51"},
      {"kv > 4 && kv < 3", "false"},
      {"q % 10 < 10", "true"},
      {"abs(h) == 2", "h == 2"},
      {"q - 3 + 1 == n", "q - 2 == n"},
      {"(causal ? q : q) > 5", "q >= 6"},
      {"q < 2.5", "q < 3"},
      // n + 1 can wrap, and x can be NaN.
      {"n + 1 > n", "n < n + 1"},
      {"!(x < 0.5)", "!(x < 0.5)"},
      {"x * 0.0 == 0", "x * 0.0 == 0.0"},
  };
  for (const auto& [mask, expected] : cases) {
    INFO(mask);
    CHECK(simple_mask(mask) == expected);
  }
}

TEST_CASE("scores change only where every bit is kept", "[simplify]") {
  const std::pair<const char*, const char*> cases[] = {
      {"score * 1", "score"},
      {"score / 4", "score * 0.25"},
      {"score / 50", "score / 50.0"},
      {"score + 0", "score + 0.0"},
      {"score - 0", "score"},
      {"score ** 2", "score * score"},
      {"score - score", "score - score"},
      {"exp2(3) * score", "score * 8.0"},
  };
  for (const auto& [score, expected] : cases) CHECK(Simplified({.score = score}).text() == expected);
}

TEST_CASE("spellings of one mask reach one form", "[simplify]") {
  const std::vector<std::vector<const char*>> groups = {
      {"q>=kv && doc[q]==doc[kv]", "(doc[kv]==doc[q]) & (kv<=q)", "causal and not doc[q]!=doc[kv]",
       "!(q < kv || doc[q] != doc[kv])", "doc[q] == doc[kv] if causal else false"},
      {"window(w)", "q>=kv && q-kv<w", "w > q - kv and causal", "causal && window(w)"},
      {"window(128)", "band(127, 0)", "kv <= q && q < kv + 128", "q - 127 <= kv <= q", "kv - q > -128 && kv - q < 1"},
      {"a[q] && (c[kv] && d[q]) && causal", "(d[q] && causal) && (c[kv] && a[q] && d[q])"},
      {"chunk(64)", "kv >> 6 == q // 64", "q // 8 // 8 - kv // 64 == 0"},
      {"causal && kv < n || causal && w[q]", "causal && (w[q] || n > kv)"},
      {"abs(q - kv) <= 8", "abs(kv - q) < 9", "max(q - kv, kv - q) < 9", "q - kv < 9 && kv - q < 9", "band(8, 8)",
       "!(abs(q - kv) > 8)"},
      {"abs(q - kv) < w", "max(kv - q, q - kv) < w", "q - kv < w && kv - q < w", "-w < q - kv < w"},
      {"abs(q % 7 - kv % 7) <= w", "abs(kv % 7 - q % 7) <= w", "-w <= kv % 7 - q % 7 <= w"},
      {"window(9)", "causal && abs(q - kv) < 9"},
      {"kv // 8 in top[q]", "any(top[q] == kv // 8)", "!all(kv // 8 != top[q])"},
  };
  for (const auto& spellings : groups) {
    for (const char* mask : spellings) CHECK(simple_mask(mask) == simple_mask(spellings.front()));
  }
}

TEST_CASE("a mask's form does not depend on the score's parameters", "[simplify]") {
  const char* mask = "m[q] == m[kv] && x[q] && y[q] && z[q] && t + u < v";
  CHECK(Simplified({.mask = mask, .score = "score + a + n"}).text() == simple_mask(mask));
}

TEST_CASE("the trace names each rule with what it did", "[simplify]") {
  CHECK(Simplified({.mask = "q // 16 < n"}).trace ==
        passes::Trace{"divide-by-power-of-two: q // 16 -> q >> ilog2(16)", "fold-constants: ilog2(16) -> 4"});
}

TEST_CASE("table and box reads are kept, and their operands simplified", "[simplify]") {
  ir::Graph graph(std::vector{Parameter{{"t", DType::i32, 1, true}}});
  const Id first = graph.var(ir::Var::QFirst);
  const Id summary = graph.table_read(Op::Summary, 0, ir::Type::Int, ir::uses_q);
  const auto reads = [&](Id at) {
    return graph.make(Op::BoxMin, {graph.table_read(Op::Prefix, 1, ir::Type::Int, 0, {at}), summary});
  };
  const Id simple = passes::simplify(graph, reads(graph.make(Op::Add, {first, graph.integer(0)})));
  CHECK(simple == reads(first));
  CHECK(ir::print(graph, simple) == "box_min(t, prefix_1(q_first), summary_0())");
}

TEST_CASE("long programs simplify without recursion, in few nodes, to a form that stays", "[simplify]") {
  const auto repeated = [](int count, const std::string& before, const std::string& after = "") {
    std::string text;
    for (int i = 0; i < count; ++i) text.append(before).append(std::to_string(i)).append(after);
    return text;
  };
  const std::string sum = repeated(3000, "+t[", "]");
  const std::string cancelling = "q" + sum + "-(kv" + sum + ")<0";
  for (const std::string& mask :
       {cancelling, "!(causal" + repeated(5000, "||t[q]==") + ")", "q" + repeated(7000, "+", "-kv") + "<0",
        repeated(3500, "q==", "?t[kv]:") + "false"}) {
    Simplified result({.mask = mask});
    CHECK(result.program.graph.size() < 10 * mask.size());
    CHECK(result.trace.size() <= 1001);
    CHECK(passes::simplify(result.program.graph, result.root) == result.root);
  }
}

TEST_CASE("simplifying a random program keeps its result, and is idempotent", "[simplify]") {
  for (std::uint64_t seed = 0; seed < seed_count(1500); ++seed) {
    const RandomProgram random = random_program(seed, {.depth = depth_of(seed), .score = RandomScore::any});
    INFO("seed " << seed << ": " << random.mask << " with the score " << random.score);
    Written program({.mask = random.mask, .score = random.score}, random.params);
    check_simplifying(program, program.written.mask, seed);
    check_simplifying(program, program.written.score, seed);
  }
}

TEST_CASE("simplifying keeps the result, and is idempotent, where rules crowd together", "[simplify]") {
  for (std::uint64_t seed = 0; seed < seed_count(1500); ++seed) {
    std::mt19937_64 random(seed);
    const std::string mask = "let named = n; " + crowded(random, true, depth_of(seed) + 1);
    const std::int64_t n = ir::wrapping_add(seed % 3 == 0 ? ir::least_int : 0, below(random, 7) - 3);
    INFO("seed " << seed << ": " << mask << " with n = " << n);
    Written program({.mask = mask}, {{"n", n}});
    check_simplifying(program, program.written.mask, seed);
  }
}

}  // namespace maskl::test
