// Each instruction set's arithmetic against float64. AVX-512's shapes also run as plain code, for machines without it.
#include <cmath>
#include <random>

#define MASKL_VECTOR_FLOATS 16
#include "backends/cpu/math/kernels.hpp"
#include "compiler/ir/arithmetic.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

using cpu::panel_rows;
using cpu::panel_scores;

std::vector<cpu::Math> all_maths() {
  std::vector<cpu::Math> maths{cpu::math_with<6, 4>("16 lanes as plain code")};
  for (const cpu::Math* math : cpu::usable_maths()) maths.push_back(*math);
  return maths;
}

std::vector<float> normal(int count) {
  static std::mt19937 engine(1);
  std::normal_distribution<float> distribution;
  std::vector<float> values(count);
  for (float& value : values) value = distribution(engine);
  return values;
}

/// The largest error of both products, for `rows` queries against `count` keys that also serve as values.
double error_of_products(const cpu::Products& products, bool by_row, int rows, int count, int dim) {
  const std::vector<float> cache = normal(count * dim);
  std::vector<const float*> each(count);
  for (int key = 0; key < count; ++key) each[key] = &cache[(count - 1 - key) * dim];
  const std::vector<float> queries = normal(rows * dim);
  const std::vector<float> rescale = normal(rows);
  std::vector<float> scores(cpu::tile_panels * panel_scores);
  std::vector<float> out = queries;
  const int units = by_row ? rows : rows / panel_rows;
  products.score({each.data(), count, dim}, queries.data(), units, scores.data());
  products.gather({each.data(), count, dim}, scores.data(), rescale.data(), units, out.data());

  double worst = 0;
  for (int row = 0; row < rows; ++row) {
    const auto at = [&](int d) {
      return by_row ? row * dim + d : (row / panel_rows * dim + d) * panel_rows + row % panel_rows;
    };
    std::vector<double> sums(dim);
    for (int key = 0; key < count; ++key) {
      double score = 0;
      for (int d = 0; d < dim; ++d) score += double{queries[at(d)]} * each[key][d];
      for (int d = 0; d < dim; ++d) sums[d] += score * each[key][d];
    }
    for (int d = 0; d < dim; ++d) {
      const double error = std::abs(out[at(d)] - (sums[d] + queries[at(d)] * rescale[row]));
      if (!(error <= worst)) worst = error;
    }
  }
  return worst / std::sqrt(count * dim);
}

}  // namespace

TEST_CASE("the products are right for every remainder of their blocks", "[math]") {
  for (const cpu::Math& math : all_maths()) {
    for (const auto& [count, dim] : {std::pair{1, 1}, {64, 7}, {11, 71}, {15, 16}, {3, 130}}) {
      CAPTURE(math.name, count, dim);
      for (const int rows : {16, 48, 64}) CHECK(error_of_products(math.by_panel, false, rows, count, dim) < 1e-5);
      CHECK(error_of_products(math.by_row, true, 3, count, dim) < 1e-5);
    }
  }
}

TEST_CASE("one row's whole step is its three parts", "[math]") {
  constexpr int dim = 37;
  for (const cpu::Math& math : all_maths()) {
    for (const int count : {1, 21, 64}) {
      CAPTURE(math.name, count);
      const std::vector<float> cache = normal(count * dim);
      const std::vector<float> query = normal(dim);
      std::vector<std::int32_t> tokens(count);
      std::vector<cpu::KeepBits> keep(count);
      for (int key = 0; key < count; ++key) {
        tokens[key] = count - 1 - key;
        keep[key] = key % 3 != 1 ? 1 : 0;
      }
      CHECK(math.interval_of(tokens.data(), count).least == 0);
      CHECK(math.interval_of(tokens.data(), count).greatest == count - 1);
      std::vector<const float*> each(count);
      math.locate(cache.data(), dim, tokens.data(), count, each.data());
      const cpu::Vectors keys{each.data(), count, dim};

      std::vector<float> scores(panel_scores), out = query, whole = query;
      std::vector<float> top(panel_rows, 0.5F), total = top, rescale = top;
      float whole_top = 0.5F, whole_total = 0.5F;
      math.by_row.score(keys, query.data(), 1, scores.data());
      math.softmax(scores.data(), keep.data(), count, top.data(), total.data(), rescale.data());
      math.by_row.gather(keys, scores.data(), rescale.data(), 1, out.data());
      math.attend_row(keys, keys, query.data(), keep.data(), &whole_top, &whole_total, whole.data());
      CHECK(whole_top == Approx(top[0]));
      CHECK(whole_total == Approx(total[0]));
      for (int d = 0; d < dim; ++d) CHECK(whole[d] == Approx(out[d]).margin(1e-5));
    }
  }
}

TEST_CASE("a softmax step weighs kept pairs alone, whatever the others hold", "[math]") {
  constexpr int count = 9;
  for (const cpu::Math& math : all_maths()) {
    std::vector<float> scores = normal(count * panel_rows);
    const std::array<cpu::KeepBits, count> keep{0x7ffe, 0, 0x00f0, 0x5554, 0x7ffe, 0x1234, 2, 0x4000, 0x0ff0};
    const auto is_kept = [&](int key, int row) { return (keep[key] >> row & 1) != 0; };
    for (int i = 0; i < count * panel_rows; ++i)
      scores[i] = is_kept(i / panel_rows, i % panel_rows) ? 5 * scores[i] : NAN;
    std::vector<float> weights = scores;
    std::vector<float> top(panel_rows, 1.5F);
    std::vector<float> total(panel_rows, 2);
    std::vector<float> rescale(panel_rows);
    top[0] = top[1] = -INFINITY;
    math.softmax(weights.data(), keep.data(), count, top.data(), total.data(), rescale.data());

    for (int row = 0; row < panel_rows; ++row) {
      CAPTURE(math.name, row);
      const double earlier = row < 2 ? 0 : std::exp(1.5 - top[row]);
      double sum = 2 * earlier;
      for (int key = 0; key < count; ++key) {
        const double weight = is_kept(key, row) ? std::exp(double{scores[key * panel_rows + row]} - top[row]) : 0;
        CHECK(weight <= 1);
        CHECK(weights[key * panel_rows + row] == Approx(weight).epsilon(4e-6));
        sum += weight;
      }
      CHECK(rescale[row] == Approx(earlier).epsilon(4e-6));
      CHECK(total[row] == Approx(sum).epsilon(1e-6));
    }
  }
}

TEST_CASE("the quick functions are close to the exact ones, from underflow to overflow", "[math]") {
  std::vector<float> inputs{0,   NAN,  INFINITY, -INFINITY, 1e-30F, -1e30F, 127.9F,
                            128, -140, -160,     88,        89,     0.39F,  -0.41F};
  for (int step = -400; inputs.size() % panel_rows != 0 || step < 400; ++step)
    inputs.push_back(step * std::abs(step) * 7e-5F);
  for (const cpu::Math& math : all_maths()) {
    for (const ir::Op op : {ir::Op::Exp, ir::Op::Exp2, ir::Op::Sigmoid, ir::Op::Tanh}) {
      std::vector<float> results = inputs;
      for (std::size_t i = 0; i < inputs.size(); i += panel_rows) math.approximate(op, &results[i]);
      for (std::size_t i = 0; i < inputs.size(); ++i) {
        const float exact = ir::apply_float(op, inputs[i]);
        const double allowed = 1e-7 * (5 + std::min(std::abs(inputs[i]), 100.0F)) * std::abs(exact) + 1e-38;
        if (results[i] == exact || (std::isnan(exact) && std::isnan(results[i]))) continue;
        CAPTURE(math.name, name_of(op), inputs[i], exact, results[i]);
        CHECK((std::isfinite(exact) && std::abs(results[i] - exact) <= allowed));
      }
    }
  }
}

TEST_CASE("widening reads every dtype at any stride", "[math]") {
  std::vector<std::uint32_t> memory(100);
  for (std::size_t i = 0; i < memory.size(); ++i) memory[i] = (0x9e3779b9U * (i + 1)) & 0xbfbfbfbfU;
  for (const cpu::Math& math : all_maths()) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16, DType::e4m3}) {
      for (const int stride : {1, 2, -1, 0}) {
        std::vector<float> row(27);
        std::vector<float> expected(27);
        math.widen(memory.data(), dtype, 31, stride, 27, row.data());
        for (int d = 0; d < 27; ++d) expected[d] = load_float(memory.data(), dtype, 31 + d * stride);
        CHECK(row == expected);
      }
    }
  }
}

}  // namespace maskl::test
