// Caches of 8-bit floats, and queries in e4m3 too.
#include <cmath>
#include <tuple>

#include "attention/harness/forced.hpp"
#include "attention/harness/judge.hpp"
#include "attention/harness/layouts.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

Inputs in_float8(Arena& arena, Shape shape, const Sizes& kv_lens, DType of_q, DType of_cache = DType::e4m3) {
  shape.dtype = of_cache;
  Inputs in = padded(arena, shape, kv_lens);
  in.q = arena.normal(of_q, {shape.batch, shape.heads, shape.q_len, shape.dim});
  return in;
}

Tensor scales_in(Arena& arena, const Sizes& shape) {
  const Tensor scales = arena.zeros(DType::f32, shape);
  for (std::int64_t i = 0; i < scales.elements(); ++i)
    static_cast<float*>(scales.data)[i] = 0.5F + 0.25F * static_cast<float>(i);
  return scales;
}

}  // namespace

TEST_CASE("8-bit inputs are scaled by a number, by head or by sequence", "[fp8]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const auto [of_q, of_cache] = GENERATE(std::tuple{DType::bf16, DType::e4m3}, std::tuple{DType::f16, DType::e5m2},
                                         std::tuple{DType::e4m3, DType::e4m3});
  const std::int64_t q_len = GENERATE(1, 70);
  CAPTURE(name_of(of_q), name_of(of_cache), q_len);
  Inputs plain = in_float8(arena, {.q_len = q_len, .kv_len = 300, .batch = 2, .heads = 4, .kv_heads = 2}, {300, 170},
                           of_q, of_cache);
  if (of_q == DType::e4m3) plain.q_scale = scales_in(arena, {2, 1});
  plain.k_scale = 0.75;
  plain.v_scale = arena.list({3, -2}, DType::f32);
  CHECK(fault_of(arena, causal, plain) == no_fault);
  plain.k_scale = scales_in(arena, {2, 2}).transposed(0, 1);
  plain.v_scale = scales_in(arena, {2, 2});
  plain.scale = -0.03F;
  const Forced split(q_len > 1 ? "split" : "");
  CHECK(fault_in(run(arena, causal, paged(arena, plain, of_q == DType::bf16 ? 16 : 3)), causal, plain) == no_fault);
}

TEST_CASE("e4m3 queries take any mask, score and dim", "[fp8]") {
  Arena arena;
  const auto [dim, mask, score] = GENERATE(table<std::int64_t, const char*, const char*>(
      {{64, "window(150) && (q + kv) % 5 != 0 && q % 7 != 0", "softcap(score, 3) - 0.01 * (q - kv)"},
       {256, "causal && kv % 2 == h", ""},
       {72, "kv // 16 in top[q // 32]", ""}}));
  CAPTURE(dim, mask, score);
  Inputs in = in_float8(arena, {.q_len = 70, .kv_len = 300, .kv_heads = 1, .dim = dim}, {290}, DType::e4m3);
  if (dim == 72) in.params = {{"top", arena.uniform(DType::i32, {10, 4}, 0, 17)}};
  if (dim == 64) in.dropout = 0.25F, in.seed = 1;
  in.sinks = arena.list({1, -1}, DType::bf16);
  CHECK(fault_of(arena, compile({.mask = mask, .score = score}), in) == no_fault);
}

TEST_CASE("e4m3 queries take logits that are all negative or huge, and masked NaNs", "[fp8]") {
  Arena arena;
  Inputs in = in_float8(arena, {.q_len = 70, .kv_len = 400, .heads = 1, .dim = 64}, {390}, DType::e4m3);
  in.params = {{"shift", arena.list({0, -30, 2000, -2000, 0}, DType::f32)}};
  for (const Tensor& cache : {in.k, in.v}) fill(slice(cache, 2, 200, 201), NAN);
  const Attention attention =
      compile({.mask = "causal && kv != 200 && (kv < 128 || q % 3 != 0)", .score = "score + shift[q % 5] - 0.1 * kv"});
  CHECK(fault_of(arena, attention, in) == no_fault);
  in.v = arena.normal(DType::e4m3, {1, 1, 400, 64});
  CHECK(fault_of(arena, attention, in) == no_fault);
}

// Each query finds one key, which takes about half of its weight. The others are 2^17 times lighter, too light for e4m3
// beside it, and their values share a mean, which the tensor cores' own accumulator would lose.
TEST_CASE("retrieval among 128k keys in e4m3 meets the bound", "[fp8][long]") {
  constexpr std::int64_t keys = 1 << 17, queries = 32, dim = 128;
  Arena arena;
  Inputs in = arena.inputs({.q_len = queries, .kv_len = keys, .heads = 1, .dim = dim, .dtype = DType::e4m3});
  fill(slice(in.v, 3, 0, dim / 4), 1.75);
  for (std::int64_t row = 0; row < queries; ++row) {
    const std::int64_t needle = row * (keys - 1) / (queries - 1);
    copy(slice(in.q, 2, row, row + 1), slice(in.k, 2, needle, needle + 1));
    fill(slice(slice(in.v, 2, needle, needle + 1), 3, 0, dim / 8), -1);
  }
  const Attention all = compile({});
  const Outputs whole = run(arena, all, in, {.batch_invariant = true});
  CHECK(fault_in(whole, all, in) == no_fault);
  // Where every value is the same, so is their mean.
  for (std::int64_t row = 0; row < queries; ++row)
    CHECK(get(whole.out, {0, 0, row, dim / 4 - 1}) == Approx(1.75).epsilon(4e-2));
}

}  // namespace maskl::test
