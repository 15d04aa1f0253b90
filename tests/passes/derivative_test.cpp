#include <cmath>
#include <map>
#include <random>
#include <string>
#include <vector>

#include "compiler/ir/print.hpp"
#include "support/catch.hpp"
#include "support/random_program.hpp"
#include "tile_machine.hpp"

namespace maskl::test {
namespace {

using ir::Op;

const passes::PipelineOptions by_everything{.fold_score_into_mask = false, .backward = passes::ParameterSet().set()};

ir::Interpreter derivatives_of(const Compiled& compiled) {
  const passes::Optimised& program = compiled.optimised;
  return interpreter_with_tables(compiled, program.score, program.derivatives->roots_with(program.score.value));
}

double slope_at(const std::string& score, double x) {
  const Compiled compiled({.score = score}, {}, by_everything);
  ir::Interpreter interpreter = derivatives_of(compiled);
  interpreter.run({.q = 1, .score = x});
  return interpreter[compiled.optimised.derivatives->by_score].real;
}

std::string text_of_slope(const std::string& score, const Params& params = {}) {
  const Compiled compiled({.score = score}, params, by_everything);
  return ir::print(compiled.optimised.graph, compiled.optimised.derivatives->by_score);
}

/// Smooth almost everywhere, and of moderate size, with every float operator and reads that repeat.
std::string random_score(std::mt19937_64& random, int depth) {
  static const std::vector<std::string> leaves{"score", "score", "t[q % 3]", "t[kv % 3]",
                                               "t[1]",  "w",     "0.75",     "(q - kv) / 8.0"};
  static const std::vector<std::string> forms{"-@",
                                              "abs(@)",
                                              "@ + @",
                                              "@ - @",
                                              "@ * @",
                                              "@ / (2 + abs(@))",
                                              "min(@, @)",
                                              "max(@, @)",
                                              "clamp(@, -1, 0.6)",
                                              "pow(1 + abs(@), tanh(@))",
                                              "@ ** 3",
                                              "exp(sin(@))",
                                              "exp2(cos(@))",
                                              "log(1 + abs(@))",
                                              "log2(1 + abs(@))",
                                              "log1p(abs(@))",
                                              "sqrt(1 + abs(@))",
                                              "rsqrt(1 + abs(@))",
                                              "tanh(@)",
                                              "sigmoid(@)",
                                              "erf(@)",
                                              "expm1(sin(@))",
                                              "tan(sin(@))",
                                              "atan(@)",
                                              "gelu(@)",
                                              "silu(@)",
                                              "softplus(score * w) * @",
                                              "logsigmoid(score) * @",
                                              "fmod(score, w) * @",
                                              "score % w + @",
                                              "dot(t, t * @)",
                                              "max(t * score) * @",
                                              "softcap(@, w)",
                                              "where(q < kv, @, @)",
                                              "where(score < 0, @, @)",
                                              "floor(score) * @",
                                              "sign(score) * @"};
  const auto pick = [&](const std::vector<std::string>& from) { return from[random() % from.size()]; };
  if (depth == 0) return "(" + pick(leaves) + ")";
  std::string text;
  for (const char c : pick(forms)) text += c == '@' ? random_score(random, depth - 1) : std::string(1, c);
  return "(" + text + ")";
}

/// A central difference, or nothing where two step sizes or the two sides disagree, as they do near a kink.
template <class Function>
std::optional<double> finite_difference(const Function& f, double step) {
  const double slope = (f(step) - f(-step)) / (2 * step);
  const double wider = (f(2 * step) - f(-2 * step)) / (4 * step);
  const double forward = (4 * f(step) - 3 * f(0) - f(2 * step)) / (2 * step);
  const double limit = 1e-5 * (1 + std::abs(slope));
  return std::abs(slope - wider) < limit && std::abs(slope - forward) < limit ? std::optional(slope) : std::nullopt;
}

}  // namespace

TEST_CASE("derivatives by the score and by parameters match finite differences", "[derivative]") {
  int compared = 0;
  const std::uint64_t seeds = seed_count(300);
  for (std::uint64_t seed = 0; seed < seeds; ++seed) {
    std::mt19937_64 random(seed);
    const std::string score = "0 * t[0] * w + " + random_score(random, 1 + static_cast<int>(seed % 4));
    // t, then w. They stay exact in a float when a step is added.
    std::array<float, 4> values{0.40625F, -1.28125F, 0.84375F, 1.53125F};
    const Compiled compiled({.score = score},
                            {{"t", Tensor::view(values.data(), DType::f32, {}, {3})},
                             {"w", Tensor::view(&values[3], DType::f32, {}, std::span<const std::int64_t>())}},
                            by_everything);
    const ir::Graph& graph = compiled.optimised.graph;
    const passes::Derivatives& derivatives = *compiled.optimised.derivatives;
    ir::Interpreter written = compiled.interpreter(compiled.written.score, {.float64 = true});
    ir::Interpreter derived = derivatives_of(compiled);
    const ir::Point pair{.q = below(random, 9),
                         .kv = below(random, 9),
                         .score = static_cast<double>(below(random, 512)) / 128 - 2.00390625};
    derived.run(pair);

    std::array<double, 5> slopes{};  // By each of the values, then by the score.
    slopes.back() = derived[derivatives.by_score].real;
    for (const auto& [read, derivative] : derivatives.by_read) {
      slopes[graph[read].op == Op::Scalar ? 3 : derived[graph[read].args[0]].integer] += derived[derivative].real;
    }
    for (std::size_t i = 0; i < slopes.size(); ++i) {
      const auto moved_by = [&](double step) {
        const std::array<float, 4> before = values;
        ir::Point at = pair;
        if (i < values.size()) values[i] += static_cast<float>(step);
        if (i == values.size()) at.score += step;
        const double result = written.run(at).real;
        values = before;
        return result;
      };
      const std::optional<double> expected = finite_difference(moved_by, 0x1p-16);
      if (!expected) continue;
      INFO("seed " << seed << ", input " << i << ": " << score);
      REQUIRE(std::abs(slopes[i] - *expected) < 1e-4 * (1 + std::abs(*expected)));
      ++compared;
    }
  }
  CHECK(compared > static_cast<int>(seeds) * 9 / 2);
}

TEST_CASE("asking for derivatives changes neither the score nor the mask", "[derivative]") {
  for (std::uint64_t seed = 0; seed < seed_count(100); ++seed) {
    const RandomProgram program = random_program(seed, {.depth = depth_of(seed), .score = RandomScore::any});
    INFO("seed " << seed << ": " << program.score);
    const Source source{program.mask, program.score};
    const Compiled plain(source, program.params, {.fold_score_into_mask = false});
    const Compiled derived(source, program.params, by_everything);
    REQUIRE(ir::print(plain.optimised.graph, plain.optimised.mask.value) ==
            ir::print(derived.optimised.graph, derived.optimised.mask.value));
    std::mt19937_64 random(seed);
    const ir::Point pair = random_pair(random, 40);
    REQUIRE(same_bits(derivatives_of(derived).run(pair), plain.interpreter(plain.written.score).run(pair)));
  }
}

TEST_CASE("kinks have PyTorch's slopes", "[derivative]") {
  CHECK(slope_at("abs(score)", 0) == 0);
  CHECK(slope_at("max(score, float(q))", 1) == 0.5);
  CHECK(slope_at("min(score, 2 * score)", 0) == 1.5);
  CHECK(slope_at("clamp(score, -1, 1)", 1) == 1);
  CHECK(slope_at("clamp(score, -1, 1)", -1) == 1);
  CHECK(slope_at("clamp(score, -1, 1)", 1.5) == 0);
  CHECK(slope_at("pow(score, float(q - 1))", 0) == 0);
  CHECK(slope_at("pow(float(q - 1), score)", 2) == 0);
}

TEST_CASE("the prelude's functions have PyTorch's slopes at their kinks", "[derivative]") {
  CHECK(slope_at("relu(score)", 0) == 0);
  CHECK(slope_at("leaky_relu(score, 0.25)", 0) == 0.25);
  CHECK(slope_at("maximum(score, 1)", 1) == 0.5);
  CHECK(slope_at("minimum(score, 1)", 0) == 1);
  CHECK(slope_at("logsigmoid(score)", 0) == 0.5);
  CHECK(slope_at("softplus(score)", 200) == 1);
  CHECK(slope_at("clamp(score, float(q), 2 * score)", 1) == 1);
  CHECK(slope_at("clamp(0, score, q + 1)", 0) == 0);
}

TEST_CASE("a gradient can be stopped or rerouted, and passes through rounding", "[derivative]") {
  CHECK(slope_at("score * detach(score)", 3) == 3);
  CHECK(slope_at("with_gradient(round(score), 2 * score)", 0.3) == 2);
  CHECK(slope_at("bf16(score) + f16(score) + float(double(score) * double(score))", 2) == 6);
  CHECK(slope_at("score // 0.5 + 7 % score", 2) == -3);
  const Compiled compiled({.score = "relu(maximum(score, q))"}, {}, {});
  CHECK(count_of(Op::WithGradient, compiled.optimised.graph, {&compiled.optimised.score.value, 1}) == 0);
}

TEST_CASE("what is not selected gives no NaN", "[derivative]") {
  CHECK(slope_at("where(score > 0, sqrt(score), 3 * score)", -1) == 3);
  CHECK(slope_at("where(score > 0, log(score), 3 * score)", 0) == 3);
  CHECK(slope_at("sqrt(max(score, 0)) + score", -1) == 1);
  CHECK(slope_at("min(exp(score), 5) + score", 200) == 1);
}

TEST_CASE("common scores have their shortest derivatives", "[derivative]") {
  CHECK(text_of_slope("score + 0.5 * (kv - q)") == "1.0");
  for (const auto& [score, params] :
       std::map<std::string, Params>{{"softcap(score, 50)", {}}, {"softcap(score, cap)", {{"cap", 30.0F}}}}) {
    const Compiled compiled({.score = score}, params, by_everything);
    const passes::Optimised& program = compiled.optimised;
    const std::array with_slope{program.score.value, program.derivatives->by_score};
    // 1, tanh * tanh, and their difference.
    CHECK(program.graph.post_order(with_slope).size() == program.graph.post_order({with_slope.data(), 1}).size() + 3);
  }
}

TEST_CASE("a read that wants a gradient stays out of token tables, and its index goes in", "[derivative]") {
  const std::array<float, 2> gains{2, 3};
  const std::array<std::int32_t, 2> starts{0, 5};
  const Compiled compiled({.score = "score * exp(gain[segment(starts, q)])"},
                          {{"gain", Tensor::view(gains.data(), DType::f32, {}, {2})},
                           {"starts", Tensor::view(starts.data(), DType::i32, {}, {2})}},
                          by_everything);
  const passes::Optimised& program = compiled.optimised;
  REQUIRE(program.derivatives->by_read.size() == 1);
  const ir::Node& read = program.graph[program.derivatives->by_read[0].read];
  REQUIRE(read.op == Op::Load);
  CHECK(program.graph[read.args[0]].op == Op::Token);
  CHECK(program.score.tokens.size() == 1);
}

}  // namespace maskl::test
