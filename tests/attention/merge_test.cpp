#include <cmath>
#include <future>
#include <limits>

#include "attention/harness/judge.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

void run_merge(Arena& arena, const Outputs& first, const Outputs& second, const Outputs& merged) {
  merge(arena.send(first), arena.send(second), arena.send(merged));
  arena.fetch(merged);
}

}  // namespace

TEST_CASE("attention over two ranges of keys merges into attention over both", "[merge]") {
  Arena arena;
  const Attention attention = compile({.mask = "window(60) && q != 7"});
  const Inputs whole = arena.inputs({.batch = 2, .dtype = DType::f16});
  const auto part = [&](std::int64_t begin, std::int64_t end) {
    return run(arena, attention,
               {.q = whole.q,
                .k = slice(whole.k, 2, begin, end),
                .v = slice(whole.v, 2, begin, end),
                .q_offset = 0,
                .kv_offset = begin});
  };
  const Outputs first = part(0, 90);
  const Outputs second = part(90, 200);
  const Outputs merged = poisoned_outputs(arena, whole);
  run_merge(arena, first, second, merged);
  CHECK(fault_in(merged, attention, whole) == no_fault);

  const Outputs& in_place = GENERATE(true, false) ? first : second;
  run_merge(arena, first, second, in_place);
  CHECK(same_bits(in_place, merged));
}

TEST_CASE("merge takes any float dtypes, dims and strides", "[merge]") {
  const auto [dtype, precision] =
      GENERATE(std::pair{DType::f32, 1e-5}, std::pair{DType::f16, 5e-4}, std::pair{DType::bf16, 4e-3});
  const std::int64_t dim = GENERATE(1, 200);
  Arena arena;
  const Outputs first{arena.normal(DType::bf16, {5, 3, dim}), arena.normal(DType::f32, {3, 5}).transposed(0, 1)};
  const Outputs second{arena.normal(DType::f16, {dim, 3, 5}).transposed(0, 2), arena.normal(DType::f32, {5, 3})};
  const Outputs merged{arena.zeros(dtype, {3, 5, dim}).transposed(0, 1), arena.zeros(DType::f32, {5, 3})};
  run_merge(arena, first, second, merged);

  int wrong = 0;
  for (std::int64_t row = 0; row < 15; ++row) {
    const Sizes at{row / 3, row % 3};
    const double one = std::exp(get(*first.lse, at));
    const double other = std::exp(get(*second.lse, at));
    CHECK(get(*merged.lse, at) == Approx(std::log(one + other)).margin(1e-5));
    for (std::int64_t d = 0; d < dim; ++d) {
      const Sizes index{at[0], at[1], d};
      const double wanted = (one * get(first.out, index) + other * get(second.out, index)) / (one + other);
      wrong += std::abs(get(merged.out, index) - wanted) <= precision * std::abs(wanted) + 1e-6 ? 0 : 1;
    }
  }
  CHECK(wrong == 0);
}

TEST_CASE("a part whose LSE is -inf adds nothing, and large LSEs do not overflow", "[merge]") {
  Arena arena;
  const auto part = [&](double value, double lse) {
    return Outputs{arena.filled(DType::f32, {1, 1, 4}, value), arena.filled(DType::f32, {1, 1}, lse)};
  };
  const auto merged = [&](const Outputs& first, const Outputs& second) {
    const Outputs result = part(NAN, NAN);
    run_merge(arena, first, second, result);
    return std::pair{get(result.out, {0, 0, 3}), get(*result.lse, {0, 0})};
  };
  CHECK(merged(part(NAN, -infinity), part(3, -500)) == std::pair{3.0, -500.0});
  CHECK(merged(part(3, 2), part(infinity, -infinity)) == std::pair{3.0, 2.0});
  CHECK(merged(part(NAN, -infinity), part(NAN, -infinity)) == std::pair{0.0, -infinity});
  CHECK(merged(part(1, 1e30), part(3, 1e30)).first == 2);
  CHECK(std::isnan(merged(part(1, NAN), part(3, 0)).first));

  const Outputs without_lse{.out = part(NAN, NAN).out};
  run_merge(arena, part(1, 0), part(5, 0), without_lse);
  CHECK(get(without_lse.out, {0, 0, 0}) == 3);
}

TEST_CASE("merge refuses parts that do not fit together", "[merge]") {
  Arena arena;
  const Outputs all = arena.send(Outputs{arena.zeros(DType::f32, {6, 2, 8}), arena.zeros(DType::f32, {6, 2})});
  const auto rows = [&](std::int64_t begin, std::int64_t end) {
    return Outputs{slice(all.out, 0, begin, end), slice(*all.lse, 0, begin, end)};
  };
  CHECK(mentions(error_of([&] { merge(rows(0, 2), {.out = rows(2, 4).out}, rows(4, 6)); }), "needs the lse"));
  CHECK(mentions(error_of([&] { merge(rows(0, 2), rows(2, 5), rows(0, 2)); }), "'second.out' must have the shape"));
  CHECK(mentions(error_of([&] { merge(rows(0, 2), rows(4, 6), rows(1, 3)); }), "must not share memory"));
  CHECK_NOTHROW(merge(rows(0, 0), rows(0, 0), rows(0, 0)));
}

TEST_CASE("kernels compile in the background, and say when they are ready", "[prepare]") {
  Arena arena;
  const Attention attention = compile({.mask = "window(60) && q != 7"});
  const Inputs host = arena.inputs({.dtype = DType::f16});
  const Signature signature = signature_of(arena.send(host));
  CHECK_FALSE(attention.is_prepared(signature));
  std::async(std::launch::async, &Attention::prepare, attention, signature).get();
  CHECK(attention.is_prepared(signature));
  CHECK_FALSE(attention.is_prepared({.device = tested_device()}));

  const std::int64_t compilations = experimental::counters().compilations;
  CHECK(fault_of(arena, attention, host) == no_fault);
  CHECK(experimental::counters().compilations == compilations);
}

}  // namespace maskl::test
