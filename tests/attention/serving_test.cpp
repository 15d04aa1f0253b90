// The layouts of a serving engine: packed batches, padded and paged caches, decoding and sinks.
#include <cmath>
#include <numeric>

#include "attention/harness/faults.hpp"
#include "attention/harness/layouts.hpp"
#include "support/catch.hpp"

namespace maskl::test {
TEST_CASE("a packed batch keeps its sequences apart, empty ones included", "[packed]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  Inputs in = packed(arena, {130, 0, 1, 300, 40, 17}, {130, 25, 200, 257, 0, 17});
  CHECK(fault_of(arena, causal, in) == no_fault);
  in.max_q_len = 300;
  in.max_kv_len = 257;
  CHECK(fault_of(arena, causal, in) == no_fault);
}

TEST_CASE("a packed sequence is untouched by NaN in its neighbours", "[packed]") {
  Arena arena;
  Inputs in = packed(arena, {100, 60, 150}, {100, 60, 150});
  for (const Tensor& tensor : {in.q, in.k, in.v}) fill(slice(tensor, 0, 100, 160), NAN);
  in.q_lens = arena.list({100, 0, 150});
  CHECK(fault_of(arena, compile({.mask = "causal"}), in) == no_fault);
}

TEST_CASE("q_start and kv_start reach per-token tables of a packed batch", "[packed]") {
  Arena arena;
  Inputs in = packed(arena, {200, 3, 150}, {200, 3, 150});
  in.kv_offset = arena.list({0, 50, 7});
  in.params = {{"doc", arena.documents({90, 111, 100, 52})}};
  const char* mask = "doc[q_start + q - q_offset] == doc[kv_start + kv - kv_offset] && (causal || b == 2)";
  CHECK(fault_of(arena, compile({.mask = mask}), in) == no_fault);
}

TEST_CASE("used lengths hide padding, and leave its outputs alone", "[packed]") {
  Arena arena;
  Inputs in = padded(arena, {.q_len = 200, .kv_len = 400, .batch = 4}, {400, 129, 0, 37});
  in.q_lens = arena.list({200, 70, 140, 0});
  CHECK(fault_of(arena, compile({.mask = "causal"}), in) == no_fault);
}

TEST_CASE("lengths and starts that make no sense write nothing outside the output", "[packed]") {
  Arena arena;
  Inputs in = packed(arena, {100, 100, 100, 0, 0}, {100, 100, 100, 0, 0});
  in.cu_seqlens_q = in.cu_seqlens_kv = arena.list({-5, 300, 0, 1 << 30, 20, 290});
  in.kv_lens = arena.list({1 << 30, -1, 250, 7, 1000});
  const Tensor guarded = arena.filled(DType::bf16, {900, 4, 128}, 7);
  const Outputs outputs{slice(guarded, 0, 300, 600)};
  const Attention causal = compile({.mask = "causal"});
  const auto call = [&] { causal.forward(arena.send(in), arena.send(outputs), {.clear_unused = true}); };
  CHECK(fault_after(causal, call).code() == ErrorCode::argument);
  arena.fetch(outputs);
  const Tensor untouched = arena.filled(DType::bf16, {300, 4, 128}, 7);
  CHECK(same_bits(slice(guarded, 0, 0, 300), untouched));
  CHECK(same_bits(slice(guarded, 0, 600, 900), untouched));
}

TEST_CASE("decoding is accurate for 1 to 16 queries and any group of heads", "[decode]") {
  const Attention window = compile({.mask = "window(w)"});
  for (const auto& [q_len, heads] : {std::pair{1, 8}, {1, 2}, {4, 6}, {16, 16}, {5, 14}}) {
    Arena arena;
    Inputs in =
        padded(arena, {.q_len = q_len, .kv_len = 1500, .batch = 3, .heads = heads, .kv_heads = 2}, {1500, 3, 641});
    for (const int width : {5000, 200}) {
      CAPTURE(q_len, heads, width);
      in.params = {{"w", width}};
      CHECK(fault_of(arena, window, in) == no_fault);
    }
  }
}

TEST_CASE("stale cache slots that no decoding row keeps are never used", "[decode]") {
  Arena arena;
  const Attention window = compile({.mask = "window(w)"});
  Inputs in = arena.inputs({.q_len = 8, .kv_len = 300});
  in.params = {{"w", 100}};
  in.q_offset = align_end;
  const Outputs clean = run(arena, window, in);
  CHECK(fault_in(clean, window, in) == no_fault);
  for (const Tensor& cache : {in.k, in.v}) fill(slice(cache, 2, 0, 193), NAN);
  CHECK(same_bits(run(arena, window, in), clean));
}

TEST_CASE("a speculative tree is masked by its table", "[decode]") {
  Arena arena;
  Inputs in = padded(arena, {.q_len = 7, .kv_len = 600, .batch = 2, .heads = 4, .kv_heads = 1}, {600, 133});
  in.params = {{"tree", arena.uniform(DType::boolean, {2, 7, 7}, 0, 1)}};
  CHECK(fault_of(arena, compile({.mask = "kv < q_offset || tree[b, q - q_offset, kv - q_offset]"}), in) == no_fault);
}

TEST_CASE("with batch_invariant, a sequence's bits do not depend on its batch", "[decode]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const Inputs all = packed(arena, {2, 200, 1, 1}, {2500, 200, 40, 900});
  const Inputs first{.q = slice(all.q, 0, 0, 2),
                     .k = slice(all.k, 0, 0, 2500),
                     .v = slice(all.v, 0, 0, 2500),
                     .q_offset = align_end,
                     .cu_seqlens_q = arena.list({0, 2}),
                     .cu_seqlens_kv = arena.list({0, 2500})};
  const Outputs together = run(arena, causal, all, {.batch_invariant = true});
  CHECK(fault_in(together, causal, all) == no_fault);
  CHECK(same_bits(slice(together.out, 0, 0, 2), run(arena, causal, first, {.batch_invariant = true}).out));
}

TEST_CASE("paged keys give the result of contiguous ones, at any page size", "[paged]") {
  const Attention causal = compile({.mask = "causal"});
  const std::int64_t q_len = GENERATE(1, 150);
  for (const std::int64_t page_size : {16, 1, 5, 32, 64, 256}) {
    CAPTURE(q_len, page_size);
    Arena arena;
    const Inputs plain =
        padded(arena, {.q_len = q_len, .kv_len = 400, .batch = 3, .heads = 4, .kv_heads = 2}, {400, 0, 161});
    CHECK(fault_in(run(arena, causal, paged(arena, plain, page_size)), causal, plain) == no_fault);
  }
}

TEST_CASE("pages fill the tiles of every dim", "[paged][dims]") {
  const Attention window = compile({.mask = "window(150)"});
  const std::int64_t dim = GENERATE(64, 192, 256);
  for (const std::int64_t page_size : {1, 16, 32, 48}) {
    CAPTURE(dim, page_size);
    Arena arena;
    const Inputs plain = padded(arena, {.q_len = 40, .kv_len = 250, .batch = 2, .heads = 1, .dim = dim}, {250, 97});
    CHECK(fault_in(run(arena, window, paged(arena, plain, page_size)), window, plain) == no_fault);
  }
}

TEST_CASE("one paged call mixes prefill with decoding", "[paged][decode]") {
  Arena arena;
  Inputs in = paged(arena, padded(arena, {.kv_len = 700, .batch = 5}, {700, 300, 90, 513, 16}), 16);
  in.q = arena.normal(DType::bf16, {223, 8, 128});
  in.cu_seqlens_q = running_sum(arena, {1, 200, 0, 5, 17});
  CHECK(fault_of(arena, compile({.mask = "causal"}), in) == no_fault);
}

TEST_CASE("the last page's unused slots never matter", "[paged]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const Inputs plain = padded(arena, {.q_len = GENERATE(2, 37), .kv_len = 37}, {37});
  const Outputs with_nan = run(arena, causal, paged(arena, plain, 16, NAN));
  CHECK(fault_in(with_nan, causal, plain) == no_fault);
  CHECK(same_bits(with_nan, run(arena, causal, paged(arena, plain, 16, 6e4))));
}

TEST_CASE("pages beyond element 2^31 of a pool are read", "[paged][large]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const Inputs plain = padded(arena, {.q_len = 20, .kv_len = 32, .heads = 1}, {32});
  const std::int64_t far = (std::int64_t{1} << 31) / 16 / 128;
  const Tensor pool = arena.zeros(DType::bf16, {far + 4, 1, 16, 128});
  Inputs in = plain;
  in.k = slice(pool, 0, 0, far + 2);
  in.v = slice(pool, 0, 2, far + 4);
  in.page_table = lifted(arena.list({far + 1, far}));
  for (const std::int64_t page : {0, 1}) {
    copy(slice(plain.k, 2, 16 * page, 16 * page + 16), slice(in.k, 0, far + 1 - page, far + 2 - page));
    copy(slice(plain.v, 2, 16 * page, 16 * page + 16), slice(in.v, 0, far + 1 - page, far + 2 - page));
  }
  CHECK(fault_in(run(arena, causal, in), causal, plain) == no_fault);
}

TEST_CASE("a sink takes weight from every row, and is an empty row's LSE", "[sinks]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  Inputs in =
      padded(arena, {.q_len = GENERATE(2, 200), .kv_len = 900, .batch = 2, .heads = 4, .kv_heads = 2}, {900, 1});
  in.sinks = arena.list({3, -2, 9, 0}, DType::f32);
  set(*in.sinks, {3}, -INFINITY);
  const Outputs outputs = run(arena, causal, in);
  CHECK(fault_in(outputs, causal, in) == no_fault);
  CHECK(get(*outputs.lse, {1, 0, 0}) == Approx(3));
}

TEST_CASE("sinks may be any float, with any stride", "[sinks]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  Inputs in = padded(arena, {.q_len = GENERATE(2, 40), .kv_len = 50, .heads = 2}, {45});
  in.sinks = arena.list({3, -2}, DType::f32);
  const Outputs expected = run(arena, causal, in);
  for (const DType dtype : {DType::f16, DType::bf16, DType::f64}) {
    in.sinks = arena.list({3, 7, -2}, dtype);
    in.sinks->shape[0] = in.sinks->strides[0] = 2;
    const Outputs outputs = run(arena, causal, in);
    CHECK(same_bits(outputs, expected));
    CHECK(fault_in(outputs, causal, in) == no_fault);
  }
}

}  // namespace maskl::test
