// What MLA's callers bring: queries in two parts, and the fp8 row with its scales.
#include <cmath>
#include <cstddef>
#include <string>

#include "attention/harness/forced.hpp"
#include "attention/harness/judge.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

void part_queries(Arena& arena, Inputs& in, std::int64_t front) {
  const int axis = in.q.rank - 1;
  Sizes shape(in.q.shape.begin(), in.q.shape.begin() + in.q.rank);
  shape.back() -= front;
  in.q_tail = arena.normal(in.q.dtype, shape);
  in.q = slice(in.q, axis, 0, front);
}

/// Some columns of rows of bytes, as another dtype.
Tensor field_of(Tensor rows, std::int64_t first_byte, DType dtype, std::int64_t count) {
  rows.data = static_cast<std::byte*>(rows.data) + first_byte;
  rows.dtype = dtype;
  rows.shape[3] = count;
  for (int axis = 0; axis < 3; ++axis) rows.strides[axis] /= static_cast<std::int64_t>(size_of(dtype));
  return rows;
}

/// Two sequences in ten pages of 16. Their scales differ, and are no powers of two.
Inputs with_scaled_rows(Arena& arena, std::int64_t heads, std::int64_t queries) {
  const Tensor rows = arena.zeros(DType::u8, {10, 1, 16, 656});
  copy(arena.normal(DType::e4m3, {10, 1, 16, 512}), field_of(rows, 0, DType::e4m3, 512));
  copy(arena.normal(DType::f32, {10, 1, 16, 4}), field_of(rows, 512, DType::f32, 4));
  copy(arena.normal(DType::bf16, {10, 1, 16, 64}), field_of(rows, 528, DType::bf16, 64));
  Tensor table = arena.list({3, 8, 0, 5, 9, 1, 7, 2, 6, 4, 0, 0, 0, 0, 0, 0, 0, 0});
  table.rank = 2, table.shape = {2, 9}, table.strides = {9, 1};
  return {.q = arena.normal(DType::bf16, {2, heads, queries, 576}),
          .k = rows,
          .v = slice(rows, 3, 0, 512),
          .q_offset = align_end,
          .kv_lens = arena.list({140, 13}),
          .page_table = table};
}

}  // namespace

TEST_CASE("queries may come in two parts, cut anywhere", "[latent]") {
  const auto [dim, value_dim, front] =
      GENERATE(std::tuple{576, 512, 512}, std::tuple{576, 512, 100}, std::tuple{43, 16, 16});
  CAPTURE(dim, front);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 3, .kv_len = 70, .batch = 2, .heads = 16, .kv_heads = 1, .dim = dim});
  in.v = slice(in.k, 3, 0, value_dim);
  in.q_offset = align_end;
  part_queries(arena, in, front);
  const Attention attention = compile({.mask = "causal"});
  CHECK(fault_of(arena, attention, in) == no_fault);
  // Only the last query keeps the NaN, so a GPU computes the rows before it again.
  const Outputs clean = run(arena, attention, in);
  set(in.k, {1, 0, 69, 0}, NAN);
  CHECK(std::abs(get(run(arena, attention, in).out, {1, 5, 1, 0}) - get(clean.out, {1, 5, 1, 0})) < 0.005);
}

TEST_CASE("queries in two parts may be reordered", "[latent]") {
  const Forced forced("reorder");
  Arena arena;
  Inputs in = arena.inputs({.q_len = 100, .heads = 1, .dim = 32});
  part_queries(arena, in, 24);
  CHECK(fault_of(arena, compile({.mask = "(q - kv) % 3 == 0"}), in) == no_fault);
}

TEST_CASE("MLA's fp8 rows are widened by their scales, under any mask and score", "[latent]") {
  const std::string kernel = on_gpu() ? GENERATE("latent", "latent,split", "gather, 16") : "";
  const bool selects = GENERATE(false, true);
  CAPTURE(kernel, selects);
  const Forced forced(kernel);
  Arena arena;
  Inputs in = with_scaled_rows(arena, selects ? 16 : 40, 2);
  if (selects) {
    in.params = {{"top", arena.uniform(DType::i32, {2, 140, 90}, -1, 150)}};
    part_queries(arena, in, 512);
  }
  const Attention attention =
      compile(selects ? Source{.mask = "kv in top[b, q]"} : Source{.mask = "causal", .score = "softcap(score, 9)"});
  CHECK(fault_of(arena, attention, in) == no_fault);
}

TEST_CASE("a NaN in an fp8 row reaches only the queries that keep it", "[latent][nan]") {
  Arena arena;
  const Inputs in = with_scaled_rows(arena, 2, 2);
  const Attention attention = compile({.mask = "causal"});
  const Outputs clean = run(arena, attention, in);
  set(field_of(in.k, 512, DType::f32, 4), {4, 0, 12, 1}, NAN);
  const Outputs spoiled = run(arena, attention, in);
  CHECK(std::isnan(get(spoiled.out, {1, 0, 1, 0})));
  for (const std::int64_t column : {0, 130, 511}) {
    CHECK(std::abs(get(spoiled.out, {1, 1, 0, column}) - get(clean.out, {1, 1, 0, column})) < 0.02);
  }
}

TEST_CASE("fp8 rows and parts of queries that do not fit are refused", "[latent]") {
  Arena arena;
  const Inputs good = with_scaled_rows(arena, 2, 1);
  const Attention attention = compile({});
  const auto refusal_of = [&](auto change) {
    Inputs in = good;
    change(in);
    return error_of([&] { run(arena, attention, in); });
  };
  CHECK(mentions(refusal_of([](Inputs& in) { in.k = slice(in.k, 3, 0, 576); }), "its own dim 656"));
  CHECK(mentions(refusal_of([](Inputs& in) { in.v = slice(in.k, 3, 16, 528); }), "the front of 'k'"));
  CHECK(mentions(refusal_of([](Inputs& in) { in.k.strides[2] = in.v.strides[2] = 648; }), "aligned to 16"));
  CHECK(mentions(refusal_of([](Inputs& in) { in.k_scale = 2.0; }), "k_scale is for"));
  CHECK(mentions(refusal_of([](Inputs& in) { in.q_tail = slice(in.q, 1, 0, 1); }), "q's shape"));
}

}  // namespace maskl::test
