// What valid programs mean.
#include <cmath>
#include <fstream>
#include <string>

#include "bindings.hpp"
#include "compiler/ir/print.hpp"
#include "support/catch.hpp"
#include "support/random_program.hpp"

namespace maskl::test {
namespace {

using lang::Purpose;

/// Each is true, as a mask, at b = 1, q = 4 and kv = 2.
void check_facts(std::initializer_list<const char*> masks) {
  for (const char* mask : masks) {
    INFO(mask);
    CHECK(holds(mask));
  }
}

ir::Program inspected(const Source& source) { return lang::Parsed(source).lower({}, Purpose::Inspect).program; }

std::string inferred(const Source& source) {
  std::string text;
  const ir::Program program = inspected(source);
  for (const Parameter& parameter : program.graph.parameters()) {
    const ParamType& type = parameter.type;
    text += (text.empty() ? "" : " ") + type.name + ":" + name_of(type.dtype);
    if (type.is_tensor) text += "[" + std::to_string(type.rank) + "]";
  }
  return text;
}

std::string bare_indices(const Source& source) {
  const lang::Lowered lowered = lang::Parsed(source).lower({}, Purpose::Inspect);
  std::string text;
  for (const lang::BareIndex& bare : lowered.bare_indices) {
    text += lowered.program.graph.parameters()[bare.parameter].type.name + std::to_string(bare.axis) + "=" +
            std::string(name_of(bare.var)) + (bare.in_score ? "(score) " : " ");
  }
  return text;
}

}  // namespace

TEST_CASE("operators group as the grammar says", "[lang]") {
  const std::pair<const char*, const char*> cases[] = {
      {"a || c && d", "a || (c && d)"},
      {"not a and c or d", "((!a) && c) || d"},
      {"not q < kv", "!(q < kv)"},
      {"0 <= q - kv < 512", "(0 <= (q - kv)) && ((q - kv) < 512)"},
      {"(q | kv ^ h & b) == 0", "(q | (kv ^ (h & b))) == 0"},
      {"q << 1 + h * 2 > 0", "(q << (1 + (h * 2))) > 0"},
      {"q - kv - 1 > q // 2 % 3", "((q - kv) - 1) > ((q // 2) % 3)"},
      {"-q ** 2 < 0", "-(q ** 2) < 0"},
      {"2.0 ** 3.0 ** -x > 0", "pow(2.0, pow(3.0, -x)) > 0"},
      {"a ? c : d ? e : f", "where(a, c, where(d, e, f))"},
      {"a ? c ? d : e : f", "where(a, where(c, d, e), f)"},
      {"c if a else e if d else f", "where(a, c, where(d, e, f))"},
      {"t[b][q,] # comment\n;", "t[b, q]"},
      {"q + 1 not in t", "!((q + 1) in t)"},
      {"(q_idx >= kv_idx) & ~(kv > 3) | True", "(q >= kv && !(kv > 3)) || true"},
  };
  for (const auto& [text, grouped] : cases) {
    const ir::Program left = inspected({.mask = text});
    const ir::Program right = inspected({.mask = grouped});
    CHECK(ir::print(left.graph, left.mask) == ir::print(right.graph, right.mask));
  }
}

TEST_CASE("numbers are read in every spelling", "[lang]") {
  check_facts({"1_024 == 1024", "0xff == 255 == 0XF_F", ".5 == 0.5f == 5e-1 == 0.05E+1", "1. == 1", "010.5 == 10.5",
               "0xFFFFFFFFFFFFFFFF == -1", "-9223372036854775808 == 1 << 63", "1e-40 > 0", "-inf < -3e38"});
}

TEST_CASE("ints wrap, and division floors", "[lang]") {
  check_facts({"9223372036854775807 + 1 < 0",
               "abs(1 << 63) < 0",
               "(1 << 63) // -1 == 1 << 63",
               "(1 << 63) % -1 == 0",
               "-7 // 2 == -4 == 7 // -2",
               "-7 % 2 == 1 && 7 % -2 == -1",
               "q // zero == 0 == q % zero",
               "1 << 64 == 0 == 1 << -1",
               "-8 >> 1 == -4",
               "-8 >> 64 == -1 == -8 >> -1",
               "8 >> -1 == 0",
               "~q == -5",
               "3 ** 39 == 4052555153018976267",
               "q ** 0 == 1",
               "2 ** -1 == 0.5",
               "ilog2(0) == -1 && ilog2(1023) == 9",
               "true + true == 2",
               "-flag == -1",
               "sign(-q) == -1",
               "min(q, 9, kv) == 2 && clamp(q, 5, 3) == 3"});
}

TEST_CASE("floats follow IEEE, and NaN passes through", "[lang]") {
  check_facts({"nan != nan", "min(nan, 1) != min(nan, 1)", "max(1, nan) != max(1, nan)", "sign(nan) != sign(nan)",
               "1 / min(0.0, -0.0) == -inf && 1 / max(-0.0, 0.0) == inf", "round(2.5) == 2 && round(-3.5) == -4",
               "int(-2.9) == -2 && int(nan) == 0", "int(inf) == 9223372036854775807 && int(-1e30) == 1 << 63",
               "bool(nan) && !bool(-0.0)", "float(16777216) + 1 == 16777216", "slope[1] == 0.1", "sigmoid(0) == 0.5",
               "rsqrt(4) == 0.5 && log2(8) == 3", "float(q) / 8 == half"});
}

TEST_CASE("doubles keep their precision, and so does a number beside an int", "[lang]") {
  check_facts({"seconds[1] - seconds[0] == 9.75", "seconds[0] < seconds[1] && seconds[0] == epoch",
               "stamp[0] - 1.7e9 == 3 && stamp[0] - epoch == 2.5", "16777217 < 16777217.5 && q + 16777213.5 > 16777217",
               "float(seconds[1]) == float(seconds[0])", "double(stamp[0]) / 2 == 850000001.5",
               "tenth[0] * (stamp[0] - 1.7e9) == 0.3", "tenth[0] * (seconds[1] - epoch) > 0.97",
               "abs(sin(stamp[0] * 0.5) - sin(850000001.5)) < 1e-6", "log(seconds[1]) > log(seconds[0])"});
}

TEST_CASE("a number takes the type of a float beside it", "[lang]") {
  check_facts({"tenth[0] == 0.1 && tenth[0] == 1 / 10.0 && double(tenth[0]) != 0.1", "0.1 in tenth",
               "fill[1] == -1e9 && !(fill[1] > -1e9) && float(fill[1]) > -1e9", "fill[2] == -10000 && -10000 in fill",
               "fill[0] + fill[1] <= -1e9 && abs(fill[1]) >= 1e9", "count(fill, -1e9, 2) == 1",
               "bf16(257) == 256 && float(bf16(259)) == 260 && f16(65520) == inf && float(f16(2049)) == 2048"});
}

TEST_CASE("scores in floats do no work in doubles", "[lang]") {
  for (const char* text :
       {"softcap(score, 50.0)", "softcap(score, half)", "score + alibi(half)", "score + alibi(slope[h])",
        "score + 0.5 * (kv - q) + where(causal, 0.0, -1e9)", "score - log(1.0 + abs(q - kv)) / 8",
        "score + 2.0 ** (-8.0 * (h + 1) / num_heads) * (kv - q)", "30 * tanh(score + slope[kv])",
        "score + (1.0 - valid[kv]) * -1e9", "gelu(score)"}) {
    INFO(text);
    const Written program({.score = text}, bindings_for({.score = text}));
    const ir::Graph& graph = program.written.graph;
    for (const ir::Id id : graph.post_order({&program.written.score, 1})) {
      const bool is_of_pairs = (graph[id].uses & (ir::uses_q | ir::uses_score)) != 0;
      CHECK_FALSE((graph[id].type == ir::Type::Double && is_of_pairs));
    }
  }
}

TEST_CASE("a score keeps in doubles what floats would ruin", "[lang]") {
  const std::pair<const char*, double> cases[] = {{"score + seconds[1] - seconds[0]", 11.25},
                                                  {"score + 0.5 * (stamp[0] - 1.7e9)", 3},
                                                  {"score + (stamp[0] * 1e-9 - 1.7) * 1e9", 4.5},
                                                  {"score + log(slope[0] * 1e-200) - log(1e-200 * 0.5)", 1.5}};
  for (const auto& [text, expected] : cases) {
    INFO(text);
    const Written program({.score = text}, bindings_for({.score = text}));
    CHECK(std::abs(program.interpreter(program.written.score).run(example_pair).real - expected) < 1e-5);
  }
}

TEST_CASE("floats divide and leave remainders as Python's do", "[lang]") {
  check_facts({"8 // 1.6 == 4 && floor(8 / 1.6) == 5", "8 % 1.6 == 1.5999999999999996",
               "-7.5 // 2 == -4 && -7.5 % 2 == 0.5", "7.5 // -2 == -4 && 7.5 % -2 == -0.5", "fmod(-7.5, 2) == -1.5",
               "1 // 0.0 == inf && -1 // inf == -1", "1 / (-0.0 // 3) == -inf", "float(8) // 1.6 == 4",
               "q % 0.0 != q % 0.0", "seconds[1] % 60 == 30.25"});
}

TEST_CASE("reductions fold an expression over the entries of rows", "[lang]") {
  check_facts({"sum(doc) == 5 && sum(doc == 1) == 3 && sum(doc * q + 1) == 26", "min(tok[b]) == -1 && max(tok[b]) == 9",
               "dot(tok[0], tok[b]) == 89 == sum(tok[0] * tok[1])", "any(valid) && !all(valid) && all(offsets < 7)",
               "any(offsets == kv) && all(q != offsets)", "let d = abs(offsets - q); min(d) == 1 && max(d) == 4",
               "sum(offsets - min(offsets + 1)) == 9", "sum(offsets[doc]) == 11", "sum(doc * tenth) == 0.5",
               "max(seconds) - min(seconds) == 9.75", "sum(offsets in doc) == 2"});
}

TEST_CASE("only a reduction that is not a search fixes the length of its rows", "[lang]") {
  const auto fixed = [](const char* mask) {
    return Written({.mask = mask}, bindings_for({.mask = mask})).written.graph.parameters()[0].type.row_length;
  };
  CHECK(fixed("any(tok[q] > kv)") == 4);
  CHECK_FALSE(fixed("any(tok[q] == kv // 8)"));
  CHECK_FALSE(fixed("all(kv != tok[q])"));
  const Tensor too_long{.dtype = DType::i32, .rank = 1, .shape = {257}};
  CHECK(error_of([&] { Written({.mask = "sum(t) > q"}, {{"t", too_long}}); }).code() == ErrorCode::limit);
}

TEST_CASE("a bare b or h broadcasts over an axis of size 1", "[lang]") {
  check_facts({"stamp[b] == stamp[0]", "stamp[b + 0] == 0", "tok[b, 0] == 2"});
}

TEST_CASE("a neighbourhood's window shifts inwards, by strides, within its dilation", "[lang]") {
  const auto keys_of = [](const std::string& mask, std::int64_t q, std::int64_t length) {
    const Written program({.mask = mask});
    ir::Interpreter keeps = program.interpreter(program.written.mask);
    std::string row;
    for (std::int64_t kv = 0; kv < length; ++kv) row += keeps.run({.q = q, .kv = kv}).integer != 0 ? '#' : '.';
    return row;
  };
  CHECK(keys_of("neighbourhood1d(7, 3, 1, 1)", 0, 7) == "###....");
  CHECK(keys_of("neighbourhood1d(7, 4, 1, 1)", 3, 7) == ".####..");
  CHECK(keys_of("neighbourhood1d(7, 3, 1, 2)", 6, 7) == "..#.#.#");
  CHECK(keys_of("neighbourhood1d(7, 3, 1, 2)", 5, 7) == ".#.#.#.");
  CHECK(keys_of("neighbourhood1d(8, 3, 2, 1)", 2, 8) == "..###...");
  CHECK(keys_of("neighbourhood2d(3, 4, 2, 1, 1)", 11, 12) == "......##..##");
  CHECK(keys_of("neighbourhood3d(3, 2, 3, 2, 1, 1)", 17, 18) == ".......##.##.##.##");
}

TEST_CASE("an int and a float compare exactly", "[lang]") {
  constexpr float infinity = std::numeric_limits<float>::infinity();
  for (const std::int64_t i :
       {ir::least_int, ir::least_int + 1, -3L, -2L, 0L, 2L, 3L, 16777216L, 16777217L, ir::greatest_int}) {
    for (const float f : {-infinity, -1e30F, -0x1p63F, -2.5F, -0.0F, 2.0F, 2.5F, 0x1p24F, 0x1p63F,
                          std::numeric_limits<float>::quiet_NaN()}) {
      // A long double holds every value of both types.
      const auto x = static_cast<long double>(i);
      const auto y = static_cast<long double>(f);
      const std::pair<const char*, bool> cases[] = {{"i < f", x < y},   {"i <= f", x <= y}, {"i > f", x > y},
                                                    {"i >= f", x >= y}, {"i == f", x == y}, {"f == i", x == y},
                                                    {"i != f", x != y}, {"f != i", x != y}};
      for (const auto& [mask, expected] : cases) {
        INFO(mask << " with " << i << " and " << f);
        const Written program({.mask = mask}, {{"i", i}, {"f", f}});
        CHECK((program.interpreter(program.written.mask).run({}).integer != 0) == expected);
      }
    }
  }
}

TEST_CASE("reads wrap once and otherwise give zero", "[lang]") {
  check_facts({"doc[-1] == 2", "doc[6] == 0 == doc[-7]", "tok[b, 1] == -1 == tok[-1][-3]", "tok[2, 0] == 0",
               "valid[2] == 1", "doc[causal] == 0", "len(tok[b]) == 4 && len(tok[2]) == 0"});
}

TEST_CASE("count, segment and in search a row", "[lang]") {
  check_facts({"count(tok[0], 7, 2) == 2 && count(tok[0], 7, 99) == 3 && count(tok[0], 7, -1) == 0",
               "count(tok[5], 0, 2) == 0", "count(valid, true, 3) == 2 == count(valid, 1, 3)",
               "count(valid, 2, 3) == 0", "count(doc, 1.0, 5) == 3 && count(doc, 1.5, 5) == 0",
               "count(doc, nan, 5) == 0", "count(tok[0], 263, 3) == 0",
               "segment(offsets, -1) == -1 && segment(offsets, 2) == 1 == segment(offsets, 4)",
               "segment(offsets, 6) == 3", "kv in tok[q - 4] && q not in tok[b]", "0 not in tok[9]",
               "16777216 in slope && 16777217 not in slope", "half in slope && half not in doc"});
}

TEST_CASE("elements, parameters, choices and bit tests are conditions", "[lang]") {
  check_facts({"doc[q]", "n && !zero", "causal ? doc[q] : false", "q & 4", "!(q & 1)", "doc[5] & causal", "doc[5] & 2",
               "(doc[5] & doc[2]) == 0", "valid[1] & doc[5]", "~valid[0]", "flag ^ (q < kv)", "(q ^ 2) == 6",
               "(q ^ 0x2) + 1 == 7", "(q // 2 ^ 1) == 3"});
}

TEST_CASE("definitions are lexically scoped, and may stand for tensors and rows", "[lang]") {
  check_facts({"let x = 1; def f(y) = x + y; let x = 10; f(x) == 11", "let n = n + 1; n == 4",
               "def at(t, i) = t[i]; at(doc, 5) == at(tok[b], 0)", "def row() = tok[b]; 9 in row() && row()[0] == 2",
               "let window = 3; window(window)", "def window(w) = w == 0; window(0)", "def abs(x) = 7; abs(1) == 7",
               "let causal = false; !causal && prefix(0)", "def f(causal) = !causal; f(false)",
               "band(2, 0) && !band(1, 5) && !window(2) && chunk(5) && !chunk(4)",
               "alibi(half) == -1 && softcap(0, 50) == 0"});
}

TEST_CASE("a bound parameter or a constant hides the prelude's value", "[lang]") {
  const Written bound({.mask = "causal"}, {{"causal", false}});
  CHECK(bound.interpreter(bound.written.mask).run(example_pair).integer == 0);
  const ir::Program baked = inspected({.mask = "causal && q < w", .constants = {{"w", 7}, {"causal", false}}});
  CHECK(baked.graph.parameters().empty());
  CHECK(ir::print(baked.graph, baked.mask) == "false && q < 7");
}

TEST_CASE("unbound parameters get the types that their use suggests", "[lang]") {
  CHECK(inferred({.mask = "doc[b, q] == doc[b][kv] && q - kv < w"}) == "doc:i64[2] w:i64");
  CHECK(inferred({.mask = "valid[kv] && kv in top[b, h] && count(tok, eos, q) > 0"}) ==
        "eos:i64 tok:i64[1] top:i64[3] valid:bool[1]");
  CHECK(inferred({.score = "softcap(score, cap) + slope[h] * (kv - q + shift)"}) == "cap:f32 shift:i64 slope:f32[1]");
  CHECK(inferred({.mask = "x / y > q // y"}) == "x:f32 y:i64");
  CHECK(inferred({.mask = "~s[q] & t[kv] | (u[q] & 4)"}) == "s:bool[1] t:bool[1] u:i64[1]");
  CHECK(inferred({.mask = "(s & t) && q // s > 0"}) == "s:i64 t:bool");
  CHECK(inferred({.mask = "causal[q]"}) == "causal:bool[1]");
  CHECK(inferred({.score = "score + dot(l[q], r[kv]) * w"}) == "l:f32[2] r:f32[2] w:f32");
  CHECK(inferred({.mask = "any(top[q] == doc[kv]) && doc[q] > sum(t) + t[0]"}) == "doc:i64[1] t:i64[1] top:i64[2]");
}

TEST_CASE("parameters are sorted, and say which text names them", "[lang]") {
  const lang::Parsed parsed({.mask = "let unread = z; m && both", .score = "score + a * both"});
  const std::vector<ParamType> types{{"z"}, {"m"}, {"a"}, {"both"}};
  const auto listed = [&](Purpose purpose) {
    std::string text;
    const lang::Lowered lowered = parsed.lower(types, purpose);
    for (const Parameter& each : lowered.program.graph.parameters()) {
      text += each.type.name + (each.in_mask ? "M" : "") + (each.in_score ? "S " : " ");
    }
    return text;
  };
  CHECK(listed(Purpose::Call) == "aS bothMS mM zM ");
  CHECK(listed(Purpose::MaskOnly) == "bothM mM zM ");
}

TEST_CASE("bare indices are listed unless the program bounds the name", "[lang]") {
  CHECK(bare_indices({.mask = "def at(i) = t[b, i]; at(q) == at(kv + 1)"}) == "t0=b t1=q ");
  CHECK(bare_indices({.mask = "kv < n && t[q, kv] && q >= kv"}) == "t0=q ");
  CHECK(bare_indices({.mask = "count(t[b], 0, q) > 0"}) == "t0=b ");
  CHECK(bare_indices({.mask = "kv < n", .score = "score + t[h, kv]"}) == "t0=h(score) ");
  CHECK(bare_indices({.mask = "t[kv]", .score = "where(kv < 4, score, 0)"}) == "t0=kv ");
}

TEST_CASE("a random program can be inspected unbound, and its printed IR parses back", "[lang]") {
  for (std::uint64_t seed = 0; seed < seed_count(1000); ++seed) {
    const RandomProgram random = random_program(seed, {.depth = depth_of(seed), .score = RandomScore::any});
    INFO("seed " << seed << ": " << random.mask << " with the score " << random.score);
    const Source source{.mask = random.mask, .score = random.score};
    REQUIRE(inspected(source).graph.parameters().size() == random.params.size());

    const Written first(source, random.params);
    std::string unread;
    for (const Param& param : random.params) unread += "let unread = " + param.name + "; ";
    const ir::Program& program = first.written;
    const Written second({unread + ir::print(program.graph, program.mask), ir::print(program.graph, program.score)},
                         random.params);
    std::mt19937_64 points(seed);
    for (const auto root : {&ir::Program::mask, &ir::Program::score}) {
      ir::Interpreter before = first.interpreter(program.*root);
      ir::Interpreter after = second.interpreter(second.written.*root);
      for (int i = 0; i < 20; ++i) {
        const ir::Point pair = random_pair(points, 40);
        if (!same_bits(before.run(pair), after.run(pair))) FAIL(ir::print(program.graph, program.*root) << " differs");
      }
    }
  }
}

// A fence's label says what each of its lines is, or for "maskl program" what all of them are together.
TEST_CASE("the manual's examples behave as it says", "[lang][docs]") {
  std::ifstream page(MASKL_LANGUAGE_PAGE);
  std::string fence;
  std::string program;
  int examples = 0;
  for (std::string line; std::getline(page, line);) {
    INFO(line);
    if (line.starts_with("```")) {
      if (fence == "maskl program") CHECK_NOTHROW(inspected({.mask = std::exchange(program, "")}));
      fence = line.substr(3);
      continue;
    }
    examples += fence.starts_with("maskl") ? 1 : 0;
    if (fence == "maskl program") program += line + "\n";
    if (fence == "maskl mask") CHECK_NOTHROW(inspected({.mask = line}));
    if (fence == "maskl score") CHECK_NOTHROW(inspected({.score = line}));
    if (fence == "maskl true") CHECK(holds(line));
    if (fence == "maskl error") {
      const std::size_t comment = line.find(" # write ");
      REQUIRE(comment != std::string::npos);
      CHECK_THROWS_AS(inspected({.mask = line.substr(0, comment)}), Error);
      CHECK_NOTHROW(inspected({.mask = line.substr(comment + 9)}));
    }
  }
  CHECK(examples > 40);
}

}  // namespace maskl::test
