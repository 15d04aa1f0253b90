// Each interval rule on the values that break naive intervals, which random programs meet too seldom.
#include <limits>
#include <random>
#include <string>
#include <vector>

#include "support/catch.hpp"
#include "tile_machine.hpp"

namespace maskl::test {
namespace {

constexpr std::int64_t length = 64;

/// In `value`, x varies with q, y with kv, and z with both; u is uniform. It is compared with each of `edges`.
template <class T>
void check_on_edges(const std::string& value, DType dtype, const std::vector<T>& edges) {
  INFO(value);
  std::mt19937_64 random(0);
  std::vector<T> shuffled(2 * length);
  for (T& element : shuffled) element = edges[random() % edges.size()];
  const Params params{{"edges", Tensor::view(edges.data(), dtype, Device::cpu(), {std::ssize(edges)})},
                      {"t", Tensor::view(shuffled.data(), dtype, Device::cpu(), {2, length})}};
  const std::string names = "let x = t[0, q]; let y = t[1, kv]; let z = kv % 4 < 3 ? x : y; let u = edges[h]; (";

  for (const char* comparison : {") < edges[b]", ") <= edges[b]"}) {
    const Compiled compiled({.mask = names + value + comparison}, params);
    for (std::int64_t b = 0; b < std::ssize(edges); ++b) {
      TileJudge judge(compiled, {.b = b, .h = static_cast<std::int64_t>(random() % edges.size())});
      for (std::int64_t q = 0; q + 1 < length; ++q) {
        const auto kv = static_cast<std::int64_t>(random() % (length - 1));
        const Tile tile{q, q + (q % 4 == 0 ? 0 : 1), kv, kv + static_cast<std::int64_t>(random() % 2)};
        const Block proved = judge.by_proof(tile);
        if (proved != Block::partial && proved != judge.by_trial(tile)) FAIL("b " << b << ", q " << q << ", kv " << kv);
      }
    }
  }
  SUCCEED();
}

}  // namespace

TEST_CASE("int bounds hold where arithmetic wraps or divides by zero", "[prover]") {
  constexpr std::int64_t least = ir::least_int;
  constexpr std::int64_t greatest = ir::greatest_int;
  const std::vector<std::int64_t> edges{
      least,     least + 1, least / 2,    -(1LL << 32),     -7,           -2,      -1, 0, 1, 2, 5, 62, 63, 64,
      1LL << 31, 1LL << 32, greatest / 2, greatest / 2 + 1, greatest - 1, greatest};
  for (const char* value : {"x + y",
                            "x - y",
                            "z + u",
                            "u - z",
                            "-z",
                            "~z",
                            "abs(z)",
                            "sign(z)",
                            "ilog2(z)",
                            "x * y",
                            "z * u",
                            "z * z",
                            "z * 3",
                            "x // y",
                            "z // u",
                            "z // -1",
                            "u // z",
                            "x % y",
                            "z % u",
                            "u % z",
                            "x << y",
                            "z << u",
                            "x >> y",
                            "z >> u",
                            "x & y",
                            "z & 7",
                            "x | y",
                            "x ^ y",
                            "min(x, y)",
                            "max(x, y)",
                            "hash(x, y)",
                            "hash(x // u, y >> 62) % 3 - 1",
                            "x - y + x",
                            "(x - y) * u - y",
                            "int(x + y < x + 1)",
                            "int(q - kv <= x)"}) {
    check_on_edges(value, DType::i64, edges);
  }
}

TEST_CASE("float bounds hold at infinities, zeros and NaN", "[prover]") {
  using Limits = std::numeric_limits<float>;
  const std::vector<float> edges{
      -Limits::infinity(), -3e38F, -2, -1, -0.5F, -0.0F, 0, Limits::denorm_min(), 0.5F, 1, 3, 3e38F, Limits::infinity(),
      Limits::quiet_NaN()};
  std::vector<double> wide_edges(edges.begin(), edges.end());
  wide_edges.insert(wide_edges.end(), {-1e308, 1e-320, 1 + 0x1p-52});
  for (const char* value :
       {"expm1(z)",  "atan(z)",  "bf16(z)",  "f16(z)",   "float(z)",      "double(z)",     "fmod(x, y)",
        "z // u",    "x % y",    "x + y",    "x - y",    "x * y",         "z * z",         "z * u",
        "x / y",     "z / u",    "u / z",    "-z",       "abs(z)",        "sign(z)",       "min(x, y)",
        "max(x, y)", "z ** 2",   "z ** 3",   "z ** 0.5", "pow(x, y)",     "sqrt(z)",       "rsqrt(z)",
        "log(z)",    "log2(z)",  "log1p(z)", "exp(z)",   "exp2(z)",       "tanh(z)",       "sigmoid(z)",
        "erf(z)",    "floor(z)", "ceil(z)",  "round(z)", "float(int(z))", "float(x == y)", "float(x != y)"}) {
    check_on_edges(value, DType::f32, edges);
    check_on_edges(value, DType::f64, wide_edges);
  }
}

}  // namespace maskl::test
