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
  std::vector<const void*> each(count);
  for (int key = 0; key < count; ++key) each[key] = &cache[(count - 1 - key) * dim];
  const std::vector<float> queries = normal(rows * dim);
  const std::vector<float> rescale = normal(rows);
  std::vector<float> scores(cpu::tile_panels * panel_scores);
  std::vector<float> out = queries;
  const int units = by_row ? rows : rows / panel_rows;
  const cpu::Vectors keys{each.data(), count, dim};
  products.score(keys, queries.data(), 0.5F, units, scores.data());
  products.gather(keys, scores.data(), rescale.data(), units, out.data());

  double worst = 0;
  for (int row = 0; row < rows; ++row) {
    const auto at = [&](int d) {
      return by_row ? row * dim + d : (row / panel_rows * dim + d) * panel_rows + row % panel_rows;
    };
    std::vector<double> sums(dim);
    for (int key = 0; key < count; ++key) {
      double score = 0;
      for (int d = 0; d < dim; ++d) score += 0.5 * queries[at(d)] * keys[key][d];
      for (int d = 0; d < dim; ++d) sums[d] += score * keys[key][d];
    }
    for (int d = 0; d < dim; ++d) {
      const double error = std::abs(out[at(d)] - (sums[d] + queries[at(d)] * rescale[row]));
      if (!(error <= worst)) worst = error;
    }
  }
  return 2 * worst / std::sqrt(count * dim);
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

TEST_CASE("products of bf16 pairs give the bits of f32 products whose weights are rounded", "[math]") {
  const auto& maths = cpu::usable_maths();
  const auto found = std::ranges::find_if(maths, [](const cpu::Math* math) { return math->by_pairs != nullptr; });
  if (found == maths.end()) {
    WARN("This machine has no products of pairs.");
    return;
  }
  const cpu::Math& math = **found;
  const int count = GENERATE(1, 11, 34, 64);
  const int dim = GENERATE(2, 32, 70);
  const int panels = GENERATE(1, 3, 4);
  CAPTURE(count, dim, panels);

  // Both forms of the same rows, which serve as keys, values and queries.
  std::vector<float> floats = normal(cpu::tile_rows * dim), pairs(floats.size() / 2);
  for (std::size_t i = 0; i < floats.size(); ++i) {
    floats[i] = float_from_bf16(bf16_from_float(floats[i]));
    store_float(pairs.data(), DType::bf16, static_cast<std::int64_t>(i), floats[i]);
  }
  const std::vector<float> weights = normal(panels * panel_scores), rescale = normal(cpu::tile_rows);
  const std::vector<float> earlier = normal(panels * panel_rows * dim);
  const auto products_of = [&](const cpu::Products& products, const std::vector<float>& rows, const float* factors) {
    const int steps = static_cast<int>(rows.size()) / cpu::tile_rows;
    std::vector<const void*> each(cpu::tile_rows);
    for (int row = 0; row < cpu::tile_rows; ++row) each[row] = &rows[row * steps];
    std::vector<float> queries(rows.size()), scores(weights.size()), out = earlier;
    for (int row = 0; row < cpu::tile_rows; row += panel_rows)
      math.to_panel({&each[row], panel_rows, steps}, &queries[row * steps]);
    products.score({each.data(), count, steps}, queries.data(), 0.3F, panels, scores.data());
    products.gather({each.data(), count, steps}, factors, rescale.data(), panels, out.data());
    return std::pair(scores, out);
  };
  std::vector<float> rounded = weights;
  for (float& weight : rounded) weight = float_from_bf16(bf16_from_float(weight));
  const auto [scores, out] = products_of(*math.by_pairs, pairs, weights.data());
  // The instruction takes the later element of each pair first.
  const std::vector<float> expected_out = products_of(math.by_panel, floats, rounded.data()).second;
  for (std::size_t i = 0; i < floats.size(); i += 2) std::swap(floats[i], floats[i + 1]);
  CHECK(scores == products_of(math.by_panel, floats, rounded.data()).first);
  CHECK(out == expected_out);
}

TEST_CASE("one row's whole step is its three parts", "[math]") {
  constexpr int dim = 37;
  for (const cpu::Math& math : all_maths()) {
    for (const int count : {1, 21, 64}) {
      CAPTURE(math.name, count);
      const std::vector<float> cache = normal(count * dim);
      const std::vector<float> query = normal(dim);
      std::vector<std::int32_t> tokens(count);
      std::vector<const void*> each(count);
      for (int key = 0; key < count; ++key) {
        tokens[key] = count - 1 - key;
        each[key] = &cache[tokens[key] * dim];
      }
      CHECK(math.interval_of(tokens.data(), count).least == 0);
      CHECK(math.interval_of(tokens.data(), count).greatest == count - 1);
      const cpu::Vectors keys{each.data(), count, dim};

      std::vector<float> scores(panel_scores), out = query, whole = query;
      std::vector<float> top(panel_rows, 0.5F), total = top, rescale = top;
      float whole_top = 0.5F, whole_total = 0.5F;
      math.by_row.score(keys, query.data(), 0.7F, 1, scores.data());
      math.softmax(scores.data(), nullptr, count, top.data(), total.data(), rescale.data());
      math.by_row.gather(keys, scores.data(), rescale.data(), 1, out.data());
      math.attend_row(keys, keys, query.data(), 0.7F, &whole_top, &whole_total, whole.data());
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
        const void* const row = reinterpret_cast<const std::byte*>(memory.data()) + 31 * size_of(dtype);
        const std::array<const void*, 2> each{nullptr, row};
        std::vector<float> rows(2 * 27, 5), expected = rows;
        math.widen(each.data(), 2, {dtype, stride, 27}, rows.data());
        for (int d = 0; d < 27; ++d) expected[27 + d] = load_float(memory.data(), dtype, 31 + d * stride);
        CHECK(rows == expected);
      }
    }
  }
}

TEST_CASE("narrowing stores a row at any stride, and nothing between", "[math]") {
  const std::vector<float> row = normal(37);
  for (const cpu::Math& math : all_maths()) {
    for (const DType dtype : {DType::f32, DType::f16, DType::bf16}) {
      for (const int stride : {1, 2, -1}) {
        std::vector<std::uint32_t> memory(120, 7), expected = memory;
        math.narrow(row.data(), 3, {dtype, stride, 37},
                    reinterpret_cast<std::byte*>(memory.data()) + 40 * size_of(dtype));
        for (int d = 0; d < 37; ++d) store_float(expected.data(), dtype, 40 + d * stride, 3 * row[d]);
        CHECK(memory == expected);
      }
    }
  }
}

TEST_CASE("rows come back from a panel as they went in, with zeros for the lanes left over", "[math]") {
  for (const cpu::Math& math : all_maths()) {
    for (const auto& [count, dim] : {std::pair{1, 1}, {16, 16}, {5, 37}, {13, 64}}) {
      CAPTURE(math.name, count, dim);
      std::vector<float> rows = normal(count * dim);
      std::vector<const void*> each(count);
      for (int row = 0; row < count; ++row) each[row] = &rows[row * dim];
      std::vector<float> panel = normal(panel_rows * dim), back = panel;
      math.to_panel({each.data(), count, dim}, panel.data());
      CHECK(panel[(dim - 1) * panel_rows + count - 1] == rows.back());
      math.from_panel(panel.data(), dim, back.data());
      rows.resize(back.size());
      CHECK(back == rows);
    }
  }
}

TEST_CASE("only the rows that exist and that some query keeps are located", "[math]") {
  const std::array<char, 40> tensor{};
  const char absent = 0;
  const std::array<std::int32_t, 5> tokens{4, -1, 5, 0, 2};
  std::array<cpu::KeepBits, cpu::tile_columns> keep{0x8000, 1, 0x100, 0, 3};
  keep[63] = 0x200;
  for (const cpu::Math& math : all_maths()) {
    std::array<const void*, 5> rows{};
    math.locate({tensor.data(), 8, 5, &absent}, tokens.data(), keep.data(), 5, rows.data());
    CHECK(rows == std::array<const void*, 5>{&tensor[32], &absent, &absent, &absent, &tensor[16]});
    CHECK(math.places_of_kept(keep.data()) == 0x8000000000000017);
  }
}

}  // namespace maskl::test
