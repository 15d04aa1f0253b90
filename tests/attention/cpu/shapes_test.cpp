// What only the CPU serves: any dims and strides.
#include <cmath>

#include "attention/harness/judge.hpp"
#include "support/catch.hpp"

namespace maskl::test {

TEST_CASE("any head dim and value dim are accurate in f32", "[plain]") {
  const Attention band = compile({.mask = "band(90, 3)"});
  for (const auto& [head_dim, value_dim] : {std::pair{1, 1}, {7, 33}, {80, 5}, {300, 192}}) {
    for (const std::int64_t q_len : {3, 67, 150}) {
      CAPTURE(head_dim, value_dim, q_len);
      Arena arena;
      Inputs in = arena.inputs({.q_len = q_len, .kv_len = 150, .heads = 1, .dim = head_dim, .dtype = DType::f32});
      in.v = arena.normal(DType::f32, {1, 1, 150, value_dim});
      CHECK(fault_of(arena, band, in) == no_fault);
    }
  }
}

TEST_CASE("the dim may be strided, and strides negative", "[plain]") {
  const Attention causal = compile({.mask = "causal"});
  const DType dtype = GENERATE(DType::f32, DType::f16);
  Arena arena;
  const auto backwards = [](const Tensor& tensor) {
    Tensor view = slice(tensor, 2, 99, 199);
    view.strides[2] = -view.strides[2];
    return view;
  };
  const auto dim_major = [&] { return arena.normal(dtype, {1, 2, 24, 100}).transposed(2, 3); };
  const Inputs in{.q = dim_major(), .k = backwards(arena.normal(dtype, {1, 2, 100, 24})), .v = backwards(dim_major())};
  const Outputs outputs{backwards(dim_major())};
  causal.forward(in, outputs);
  CHECK(fault_in(outputs, causal, in) == no_fault);
}

TEST_CASE("f32 stays within its bound over 2^18 keys, and under a soft cap", "[plain][score]") {
  Arena arena;
  const Shape long_rows{.q_len = GENERATE(1, 5), .kv_len = 1 << 18, .heads = 1, .dim = 4, .dtype = DType::f32};
  CHECK(fault_of(arena, compile({}), arena.inputs(long_rows)) == no_fault);
  CHECK(fault_of(arena, compile({.score = "softcap(score, 50)"}), arena.inputs({.q_len = 70, .dtype = DType::f32})) ==
        no_fault);
}

TEST_CASE("a kept NaN reaches its own row and no other", "[plain][score]") {
  Arena arena;
  const Attention attention = compile({.mask = "causal", .score = "q == 20 && kv == 3 ? score * inf * 0.0 : score"});
  const Outputs outputs = run(arena, attention, arena.inputs({.q_len = 40, .heads = 1}));
  for (std::int64_t row = 0; row < 40; ++row) CHECK(std::isnan(get(outputs.out, {0, 0, row, 5})) == (row == 20));
}

}  // namespace maskl::test
