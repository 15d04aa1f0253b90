// What is particular to the CPU's plan and passes.
#include <cfloat>
#include <cmath>
#include <numeric>

#include "attention/harness/forced.hpp"
#include "attention/harness/gradients.hpp"
#include "support/catch.hpp"

namespace maskl::test {

TEST_CASE("a plan grows with the tokens alone", "[plan]") {
  constexpr std::int64_t tokens = 10'000'000;
  const Tensor long_one = Tensor::view(nullptr, DType::f32, Device::cpu(), {1, 1, tokens, 16});
  CHECK(compile({.mask = "window(256)"}).plan_bytes({.q = long_one, .k = long_one, .v = long_one}) < 5 * tokens);

  constexpr std::int64_t sequences = 100'000;
  Arena arena;
  Sizes starts(sequences + 1);
  for (std::int64_t b = 0; b <= sequences; ++b) starts[b] = 20 * b;
  const Tensor packed = Tensor::view(nullptr, DType::f32, Device::cpu(), {starts.back(), 1, 16});
  Inputs in{.q = packed, .k = packed, .v = packed};
  in.cu_seqlens_q = in.cu_seqlens_kv = arena.list(starts);
  in.params = {{"ids", arena.zeros(DType::i32, {starts.back()})}};
  const Attention documents = compile({.mask = "count(ids, 7, q_start + q) == count(ids, 7, kv_start + kv)"});
  CHECK(documents.plan_bytes(in) < static_cast<std::size_t>(50 * starts.back()));
}

TEST_CASE("a row with more runs of tiles than the plan has room for is right", "[plan][backward]") {
  Arena arena;
  Inputs in = arena.inputs({.q_len = 70, .kv_len = 9000, .heads = 1, .dim = 8, .dtype = DType::f32});
  in.q_offset = 0;
  in.params = {{"layout", arena.uniform(DType::boolean, {2, 141}, 0, 1)}};
  const Attention attention = compile({.mask = "layout[q // 64, kv // 64] && kv % 1000 != 0"});
  CHECK(fault_of(arena, attention, in) == no_fault);
  CHECK(training_fault(arena, attention, in) == no_fault);
}

TEST_CASE("split keys give the bits that one thread gives", "[decode][threads]") {
  Arena arena;
  const Attention attention = compile({.mask = "kv < 10 || window(5000)", .score = "softcap(score, 9)"});
  Inputs in =
      arena.inputs({.q_len = GENERATE(1, 3, 20), .kv_len = 9000, .kv_heads = 1, .dim = 16, .dtype = DType::f32});
  in.q_offset = align_end;
  in.sinks = arena.normal(DType::f32, {2});
  const Outputs alone = run(arena, attention, in, {.threads = 1});
  CHECK(fault_in(alone, attention, in) == no_fault);
  for (const int threads : {2, 5}) CHECK(same_bits(alone, run(arena, attention, in, {.threads = threads})));
}

TEST_CASE("threads that take many rows of tiles at a time give the bits of those that take one", "[threads]") {
  Arena arena;
  const Attention attention = compile({.mask = "window(9)"});
  Inputs in = arena.inputs({.q_len = 130, .batch = 4, .heads = 66, .kv_heads = 2, .dim = 8});
  in.q_offset = 0;
  in.q_lens = arena.list({130, 0, 3, 70});
  const Outputs in_turns = run(arena, attention, in, {.threads = 1});
  CHECK(fault_in(in_turns, attention, in) == no_fault);
  CHECK(same_bits(in_turns, run(arena, attention, in, {.threads = 8})));
}

TEST_CASE("heads share the kept pairs of a tile only where the mask ignores them", "[reorder]") {
  const Forced forced("reorder");
  const std::string radius = GENERATE("2", "1 + h", "1 + b");
  const Attention attention = compile({.mask = "abs(q // 19 - kv // 19) <= 2 && abs(q % 19 - kv % 19) <= " + radius});
  Arena arena;
  const auto tokens_first = [&] { return arena.normal(DType::bf16, {2, 152, 3, 16}).transposed(1, 2); };
  const Inputs in{.q = tokens_first(), .k = tokens_first(), .v = tokens_first()};
  CHECK(fault_in(run(arena, attention, in, {.threads = 1}), attention, in) == no_fault);
}

TEST_CASE("panels that skip scattered keys see their true positions", "[score][dropout]") {
  Arena arena;
  const Attention attention = compile({.mask = "(kv * kv + q // 16) % 5 < 2", .score = "score + bias[kv] * (q % 3)"});
  Inputs in =
      arena.inputs({.q_len = GENERATE(1, 3, 90), .kv_len = 150, .dim = 34, .dtype = GENERATE(DType::f32, DType::bf16)});
  in.q_offset = align_end;
  in.params = {{"bias", arena.normal(DType::f32, {150})}};
  in.dropout = 0.25F;
  in.seed = 3;
  CHECK(fault_of(arena, attention, in) == no_fault);
}

TEST_CASE("bf16 gives the same bits however its elements lie", "[dims][backward]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const std::int64_t dim = GENERATE(22, 23);
  const Inputs contiguous = arena.inputs({.q_len = 100, .dim = dim});
  const Gradients expected = poisoned_gradients(arena, contiguous);
  const Outputs outputs = train(arena, causal, contiguous, expected);
  CHECK(fault_in(outputs, causal, contiguous) == no_fault);
  CHECK(fault_in(expected, outputs, causal, contiguous) == no_fault);
  for (const bool is_dim_major : {false, true}) {
    const auto moved = [&](const Tensor& values) {
      const Tensor view = is_dim_major ? arena.zeros(DType::bf16, {1, 2, dim, 100}).transposed(2, 3)
                                       : slice(arena.zeros(DType::bf16, {1, 2, 100, 25}), 3, 1, 1 + dim);
      copy(values, view);
      return view;
    };
    const Inputs in{.q = moved(contiguous.q), .k = moved(contiguous.k), .v = moved(contiguous.v)};
    Gradients gradients = poisoned_gradients(arena, in);
    gradients.d_out = moved(expected.d_out);
    CHECK(same_bits(train(arena, causal, in, gradients), outputs));
    CHECK(same_bits(gradients, expected));
  }
}

TEST_CASE("backward finds forward's weights, however large the logits are", "[backward]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  Inputs in = arena.inputs({.q_len = 70, .heads = 1, .dim = 64, .dtype = GENERATE(DType::f32, DType::bf16)});
  in.scale = 1e9F;
  const Gradients gradients = poisoned_gradients(arena, in);
  fill(gradients.d_out, 1);
  train(arena, causal, in, gradients);
  // Each row gives all its weight to one key.
  const std::vector<double> dv = elements_of(select(gradients.dv, 3, 0));
  CHECK(std::accumulate(dv.begin(), dv.end(), 0.0) == 70);
}

TEST_CASE("a batch-invariant row does not depend on how its prompt was cut into chunks") {
  Arena arena;
  // Under the second, a row's company decides which keys its panel skips, and which tiles.
  const Attention causal =
      compile({.mask = GENERATE("causal", "causal && kv % 37 == q % 37 && kv // 64 % 3 != q // 25 % 3")});
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  Inputs whole = arena.inputs({.q_len = 100, .kv_len = 2100, .heads = 1, .dim = 24, .dtype = dtype});
  whole.q_offset = align_end;
  const Tensor out = run(arena, causal, whole, {.batch_invariant = true}).out;
  for (const auto& [first, end] : {std::pair{0, 1}, {47, 50}, {30, 100}}) {
    Inputs chunk = whole;
    chunk.q = slice(whole.q, 2, first, end);
    chunk.k = slice(whole.k, 2, 0, 2000 + end);
    chunk.v = slice(whole.v, 2, 0, 2000 + end);
    CHECK(same_bits(run(arena, causal, chunk, {.batch_invariant = true}).out, slice(out, 2, first, end)));
  }
}

TEST_CASE("NaN or infinity in a key or a value reaches just the rows that keep it") {
  const std::int64_t rows = GENERATE(1, 3, 16, 150);
  const double poison = GENERATE(NAN, INFINITY);
  const bool by_score = GENERATE(false, true);
  const DType dtype = GENERATE(DType::f32, DType::bf16);
  CAPTURE(rows, poison, by_score, dtype);
  const Attention attention =
      compile(by_score ? Source{.score = "score + log(float(kv % 7 != q % 7))"} : Source{.mask = "kv % 7 != q % 7"});
  Arena arena;
  Inputs in = arena.inputs({.q_len = rows, .kv_len = 200, .heads = 1, .dim = 20, .dtype = dtype});
  in.q_offset = 0;
  const Tensor clean = run(arena, attention, in).out;
  set(in.v, {0, 0, 70, 3}, poison);
  if (!by_score) fill(slice(in.k, 2, 140, 141), poison);
  const Tensor out = run(arena, attention, in).out;
  for (std::int64_t row = 0; row < rows; ++row) {
    if (row % 7 == 0) {
      CHECK(same_bits(slice(out, 2, row, row + 1), slice(clean, 2, row, row + 1)));
    } else {
      CHECK(!std::isfinite(get(out, {0, 0, row, 3})));
    }
  }
}

TEST_CASE("rows whose keys all carry a huge penalty get the gradients of their output", "[backward]") {
  const Attention attention = compile({.mask = "kv < q + 90", .score = "score + penalty[q]"});
  Arena arena;
  Inputs in = arena.inputs({.q_len = GENERATE(2, 100), .kv_len = 150, .dim = 16, .dtype = DType::f32});
  in.q_offset = 0;
  const Tensor penalty = arena.zeros(DType::f32, {100});
  in.params = {{"penalty", penalty}};
  const Gradients gradients = poisoned_gradients(arena, in);
  for (const double size : {double{FLT_MAX}, 1e30}) {
    fill(slice(penalty, 0, 1, 80), -size);
    CHECK(training_fault(arena, attention, in, gradients) == no_fault);
  }
  // Such a penalty swallows a logit in f32, though not in the reference's f64.
  const std::vector<double> swallowed = elements_of(gradients.dv);
  fill(slice(penalty, 0, 1, 80), -1e9);
  train(arena, attention, in, gradients);
  CHECK(elements_of(gradients.dv) == swallowed);
}

}  // namespace maskl::test
