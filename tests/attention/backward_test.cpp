// Gradients. Tests share expressions, dtypes and dims, because a GPU compiles each combination.
#include <algorithm>
#include <cmath>
#include <limits>
#include <memory>

#include "attention/harness/gradients.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

const Source causal_source{.mask = "causal"};

/// Above dim 128, Hopper has another kernel.
constexpr int wide = 256;

/// A mask with tables and empty rows, and a score that is not linear, with a parameter of each kind.
const Source learned{
    .mask = "doc[q] == doc[kv] && q > kv",
    .score = "softcap(score, cap) * gain[h] + bias[h, clamp(q - kv, 0, 40) - 8] + edge[count(doc, 1, kv)]"};

Inputs learned_inputs(Arena& arena, DType dtype = DType::bf16, int dim = 64) {
  Inputs in = arena.inputs({.q_len = 400, .batch = 2, .heads = 4, .kv_heads = 2, .dim = dim, .dtype = dtype});
  // bias is read from its end, and both it and edge are read out of range.
  in.params = {{"doc", arena.documents({1, 70, 300, 29})},
               {"cap", 2.0F},
               {"gain", arena.filled(DType::bf16, {4}, 0.75)},
               {"bias", arena.normal(DType::f32, {30, 4}).transposed(0, 1)},
               {"edge", arena.normal(DType::f32, {50})}};
  in.sinks = arena.normal(DType::f32, {4});
  return in;
}
const std::vector<std::string> learned_names{"gain", "bias", "edge", "cap"};

}  // namespace

TEST_CASE("causal gradients are accurate in each dtype and dim, at lengths around a tile's edge", "[backward]") {
  const auto [dtype, dim] = GENERATE(std::pair{DType::bf16, 128}, std::pair{DType::bf16, wide},
                                     std::pair{DType::f16, 64}, std::pair{DType::f32, 40});

  const Attention causal = compile(causal_source);
  for (const std::int64_t length : {1, 127, 129, 257, 1025}) {
    CAPTURE(name_of(dtype), dim, length);
    Arena arena;
    const Shape shape{.q_len = length, .heads = length < 1000 ? 2 : 1, .dim = dim, .dtype = dtype};
    CHECK(training_fault(arena, causal, arena.inputs(shape)) == no_fault);
  }
}

TEST_CASE("unequal lengths, few queries and empty rows have gradients, under either alignment", "[backward]") {
  const int dim = GENERATE(128, wide);
  const Attention causal = compile(causal_source);
  for (const auto& [q_len, kv_len] :
       {std::pair{1, 300}, {5, 129}, {16, 700}, {17, 40}, {100, 300}, {400, 130}, {70, 1}}) {
    for (const Offset& offset : {Offset(0), Offset(align_end)}) {
      CAPTURE(dim, q_len, kv_len, offset == Offset(0));
      Arena arena;
      Inputs in = arena.inputs({.q_len = q_len, .kv_len = kv_len, .batch = 2, .heads = 1, .dim = dim});
      in.q_offset = offset;
      CHECK(training_fault(arena, causal, in) == no_fault);
    }
  }
}

TEST_CASE("without queries or without keys, every gradient is 0", "[backward]") {
  for (const auto& [q_len, kv_len] : {std::pair{0, 50}, {50, 0}}) {
    CAPTURE(q_len, kv_len);
    Arena arena;
    Inputs in = arena.inputs({.q_len = q_len, .kv_len = kv_len});
    in.sinks = arena.normal(DType::f32, {2});
    const Gradients gradients = poisoned_gradients(arena, in);
    train(arena, compile(causal_source), in, gradients);
    for (const Tensor& tensor : written_in(gradients)) {
      CHECK(elements_of(tensor) == std::vector<double>(tensor.elements()));
    }
  }
}

TEST_CASE("a mask that searches lists has gradients", "[backward]") {
  Arena arena;
  Inputs in = arena.inputs({.q_len = 300, .heads = 2});
  in.params = {{"top", arena.uniform(DType::i32, {2, 13, 3}, 0, 6)}, {"doc", arena.documents({170, 130})}};
  const Attention listed = compile({.mask = "causal && doc[q] == doc[kv] && kv // 44 in top[h, q // 24]"});
  CHECK(training_fault(arena, listed, in) == no_fault);
}

TEST_CASE("a key head's gradients sum over its query heads", "[backward]") {
  const Attention causal = compile(causal_source);
  for (const auto& [heads, kv_heads] : {std::pair{8, 2}, {3, 1}}) {
    CAPTURE(heads, kv_heads);
    Arena arena;
    CHECK(training_fault(arena, causal,
                         arena.inputs({.q_len = 150, .batch = 2, .heads = heads, .kv_heads = kv_heads})) == no_fault);
  }
}

TEST_CASE("gradients go to a packed QKV tensor in place, from a token-major d_out", "[backward]") {
  Arena arena;
  const Sizes shape{2, 150, 3, 2, 128};  // [batch, length, 3, heads, dim]
  const Tensor qkv = arena.normal(DType::bf16, shape);
  const Tensor d_qkv = arena.filled(DType::bf16, shape, NAN);
  const auto part = [](const Tensor& packed, int index) { return select(packed, 2, index).transposed(1, 2); };
  const Inputs in{.q = part(qkv, 0), .k = part(qkv, 1), .v = part(qkv, 2), .scale = -0.06F};
  const Gradients gradients{.d_out = arena.normal(DType::bf16, {2, 150, 2, 128}).transposed(1, 2),
                            .dq = part(d_qkv, 0),
                            .dk = part(d_qkv, 1),
                            .dv = part(d_qkv, 2)};
  CHECK(training_fault(arena, compile(causal_source), in, gradients) == no_fault);
}

TEST_CASE("a packed batch has gradients, and tokens outside every sequence get zeros", "[backward]") {
  const int dim = GENERATE(128, wide);
  CAPTURE(dim);
  Arena arena;
  Inputs in{.q = arena.normal(DType::bf16, {480, 4, dim}),
            .k = arena.normal(DType::bf16, {700, 2, dim}),
            .v = arena.normal(DType::bf16, {700, 2, dim}),
            .q_offset = align_end,
            .cu_seqlens_q = arena.list({0, 130, 130, 133, 400, 450}),
            .cu_seqlens_kv = arena.list({0, 130, 190, 390, 647, 647})};
  Gradients gradients = poisoned_gradients(arena, in);
  gradients.d_lse = arena.normal(DType::f32, {480, 4});
  for (const Tensor& tensor : {in.q, gradients.d_out, *gradients.d_lse}) fill(slice(tensor, 0, 450, 480), NAN);
  for (const Tensor& tensor : {in.k, in.v}) fill(slice(tensor, 0, 647, 700), NAN);
  const Attention causal = compile(causal_source);
  CHECK(training_fault(arena, causal, in, gradients) == no_fault);
  in.max_q_len = 267;
  in.max_kv_len = 257;
  CHECK(training_fault(arena, causal, in, gradients) == no_fault);
}

TEST_CASE("rows past a used length get zeros, and what they hold reaches nothing", "[backward]") {
  Arena arena;
  const Sizes q_lens{200, 3, 0, 129}, kv_lens{131, 260, 50, 0};
  Inputs in = arena.inputs({.q_len = 200, .kv_len = 260, .batch = 4, .dim = GENERATE(128, wide)});
  in.q_lens = arena.list(q_lens);
  in.kv_lens = arena.list(kv_lens);
  in.q_offset = align_end;
  const Gradients gradients = poisoned_gradients(arena, in);
  for (std::int64_t b = 0; b < 4; ++b) {
    for (const Tensor& tensor : {in.q, gradients.d_out}) fill(slice(select(tensor, 0, b), 1, q_lens[b], 200), NAN);
    for (const Tensor& tensor : {in.k, in.v}) fill(slice(select(tensor, 0, b), 1, kv_lens[b], 260), NAN);
  }
  CHECK(training_fault(arena, compile(causal_source), in, gradients) == no_fault);
}

TEST_CASE("a gradient arrives through the LSE, and reaches the sinks", "[backward]") {
  Arena arena;
  Inputs in = arena.inputs({.q_len = 200, .kv_len = 170, .batch = 2, .heads = 4});
  in.q_offset = align_end;
  if (GENERATE(false, true)) {
    in.sinks = arena.normal(DType::f32, {4});
    set(*in.sinks, {2}, -INFINITY);
  }
  Gradients gradients = poisoned_gradients(arena, in);
  gradients.d_lse = arena.normal(DType::f32, {2, 200, 4}).transposed(1, 2);
  CHECK(training_fault(arena, compile(causal_source), in, gradients) == no_fault);
}

TEST_CASE("the score's parameters have gradients", "[backward]") {
  Arena arena;
  const Inputs in = learned_inputs(arena, DType::f32);
  const Attention attention = compile(learned);
  const Gradients gradients = poisoned_gradients(arena, in, learned_names);
  CHECK(fault_in(gradients, train(arena, attention, in, gradients, {.trust_reads = true}), attention, in) == no_fault);
}

TEST_CASE("the deterministic mode is bitwise repeatable, with any number of threads", "[backward]") {
  Arena arena;
  const bool has_parameters = GENERATE(false, true);
  const bool is_wide = on_gpu() && GENERATE(false, true);
  CAPTURE(has_parameters, is_wide);
  // The gradient of cap is one sum, so it can be judged only on data where that does not nearly cancel.
  const Inputs in = has_parameters
                        ? learned_inputs(arena, DType::bf16, is_wide ? 136 : 64)
                        : arena.inputs({.q_len = 900, .heads = 4, .kv_heads = 1, .dim = is_wide ? wide : 128});
  const std::vector<std::string> names = has_parameters ? learned_names : std::vector<std::string>();
  const Attention attention = compile(has_parameters ? learned : causal_source);
  const Gradients first = poisoned_gradients(arena, in, names);
  const Outputs outputs =
      train(arena, attention, in, first, {.threads = 1, .deterministic = true, .trust_reads = true});
  if (on_gpu()) CHECK(fault_in(first, outputs, attention, in) == no_fault);
  for (const int threads : {2, 3, 7}) {
    Gradients again = poisoned_gradients(arena, in, names);
    again.d_out = first.d_out;
    train(arena, attention, in, again, {.threads = threads, .deterministic = true, .trust_reads = true});
    CHECK(same_bits(first, again));
  }
}

TEST_CASE("partial tiles that outnumber a plan's room for bits give the same bits", "[backward][large]") {
  if (!on_gpu()) return;
  Arena arena;
  const Attention sieve = compile({.mask = "(q + kv + shift[b]) % 3 != 0"});
  constexpr std::int64_t batch = 72;
  Inputs all = arena.inputs({.q_len = 2040, .batch = batch, .heads = 1, .dim = GENERATE(128, 136)});
  const Tensor shifts = arena.uniform(DType::i32, {batch}, 0, 2);
  all.params = {{"shift", shifts}};
  const RunOptions options{.batch_invariant = true, .deterministic = true};
  const Gradients together = poisoned_gradients(arena, all);
  const Outputs outputs = train(arena, sieve, all, together, options);

  const auto last = [](const Tensor& tensor) { return slice(tensor, 0, batch - 1, batch); };
  const Inputs one{.q = last(all.q), .k = last(all.k), .v = last(all.v), .params = {{"shift", last(shifts)}}};
  Gradients alone = poisoned_gradients(arena, one);
  alone.d_out = last(together.d_out);
  const Outputs expected = train(arena, sieve, one, alone, options);
  CHECK(fault_in(expected, sieve, one) == no_fault);
  CHECK(same_bits(last(outputs.out), expected.out));
  CHECK(same_bits({.dq = last(together.dq), .dk = last(together.dk), .dv = last(together.dv)}, alone));
}

TEST_CASE("a masked pair's NaN, and a score of -inf, never reach a gradient", "[backward]") {
  // Above the diagonal the score and its slopes are NaN. On every third key the score is -inf and they are infinite.
  const Attention attention =
      compile({.mask = "causal", .score = "score * rsqrt(1.0 + (q - kv) / 0.5) + log(weight[kv % 3])"});
  Arena arena;
  Inputs in = arena.inputs({.q_len = 200, .dim = 128, .dtype = DType::f16});
  in.params = {{"weight", arena.list({0, 1, 2}, DType::f32)}};
  Gradients gradients = poisoned_gradients(arena, in, {"weight"});
  gradients.d_lse = arena.filled(DType::f32, {1, 2, 200}, 1);
  CHECK(training_fault(arena, attention, in, gradients) == no_fault);
}

TEST_CASE("rows whose keys all carry a huge penalty have right gradients", "[backward][pitfalls]") {
  // The first penalty swallows every logit, in float64 too. The others replace it, by steps that f32 holds exactly.
  const Attention attention =
      compile({.mask = "causal", .score = "q % 5 < 2 ? score + penalty[q % 5] : penalty[q % 5] + kv % 3 * 0.5"});
  Arena arena;
  const DType dtype = GENERATE(DType::bf16, DType::f32);
  Inputs in = arena.inputs({.q_len = 150, .heads = 2, .kv_heads = 1, .dim = 40, .dtype = dtype});
  in.params = {{"penalty", arena.list({0, 0, -10'000, -1'000'000, 4'000'000}, DType::f32)}};
  set(std::get<Tensor>(in.params[0].value.held), {0}, std::numeric_limits<float>::lowest());
  CHECK(training_fault(arena, attention, in) == no_fault);
}

TEST_CASE("rows past the end do not leak into gradients", "[backward][pitfalls]") {
  const Attention attention = compile({.mask = "causal", .score = "score + (q - kv)"});
  for (const std::int64_t length : {257, 1025}) {
    CAPTURE(length);
    Arena arena;
    CHECK(training_fault(arena, attention, arena.inputs({.q_len = length, .heads = 1, .dim = 64})) == no_fault);
  }
}

TEST_CASE("backward runs without a plan, in the caller's workspace, and compiles nothing once prepared", "[backward]") {
  Arena arena;
  const Attention attention = compile(learned);
  const Inputs inputs = learned_inputs(arena);
  const Inputs in = arena.send(inputs);
  Signature signature = signature_of(in);
  signature.backward = true;
  signature.d_params = learned_names;
  attention.prepare(signature);
  const experimental::Counters before = experimental::counters();

  const Outputs outputs = run(arena, attention, inputs, {.trust_reads = true});
  const Gradients gradients = poisoned_gradients(arena, inputs, learned_names);
  const std::size_t bytes =
      attention.plan_bytes(in, {.for_backward = true}) + attention.backward_workspace_bytes(in, gradients);
  std::size_t room = bytes + 256;
  void* memory = arena.send(arena.filled(DType::u8, {static_cast<std::int64_t>(room)}, 255)).data;
  const Workspace workspace{std::align(256, bytes, memory, room), bytes};
  attention.backward(in, arena.send(outputs), arena.send(gradients), {.workspace = workspace});
  arena.fetch(gradients);
  CHECK(fault_in(gradients, outputs, attention, inputs) == no_fault);
  CHECK(experimental::counters().compilations + experimental::counters().disk_hits ==
        before.compilations + before.disk_hits);
}

TEST_CASE("backward refuses what has no gradient, and a plan or outputs that were not made for it", "[backward]") {
  Arena arena;
  const Attention attention = compile({.mask = "kv < n", .score = "score * steps"});
  Inputs in = arena.inputs({.q_len = 20});
  in.params = {{"n", 9.5F}, {"steps", 2}};
  const Outputs outputs = arena.send(run(arena, attention, in));
  const Gradients gradients = arena.send(poisoned_gradients(arena, in));
  in = arena.send(in);
  const auto refusal = [&](const Outputs& results, const Gradients& wanted) {
    return error_of([&] { attention.backward(in, results, wanted); });
  };
  CHECK(mentions(error_of([&] { attention.backward(attention.plan(in), in, outputs, gradients); }), "for_backward"));
  CHECK(mentions(refusal({.out = outputs.out}, gradients), "needs the lse"));

  const Tensor scalar = arena.send(arena.scalar(0, DType::f32));
  Gradients more = gradients;
  more.d_params = {{"n", scalar}};
  CHECK(mentions(refusal(outputs, more), "'n' has no gradient, because it is not a parameter of the score"));
  more.d_params = {{"steps", scalar}};
  CHECK(mentions(refusal(outputs, more), "'steps' has no gradient, because it holds i64"));
  more = gradients;
  more.d_sinks = scalar;
  CHECK(mentions(refusal(outputs, more), "the inputs have no sinks"));
}

TEST_CASE("dropout drops the reference's pairs in forward and backward, and leaves the LSE alone", "[dropout]") {
  const int dim = GENERATE(64, 160);
  const Attention causal = compile(causal_source);
  for (const auto& [q_len, kv_len] : {std::pair{257, 257}, {3, 400}, {130, 300}}) {
    CAPTURE(dim, q_len, kv_len);
    Arena arena;
    Inputs in = arena.inputs({.q_len = q_len, .kv_len = kv_len, .batch = 2, .heads = 4, .kv_heads = 2, .dim = dim});
    in.kv_offset = arena.list({0, -1000});
    in.q_offset = align_end;
    in.dropout = 0.3F;
    in.seed = -q_len * (std::int64_t{1} << 40);
    const Gradients gradients = poisoned_gradients(arena, in);
    const Outputs outputs = train(arena, causal, in, gradients);
    CHECK(fault_in(outputs, causal, in) == no_fault);
    CHECK(fault_in(gradients, outputs, causal, in) == no_fault);
  }
}

TEST_CASE("a seed in a tensor is read when the call runs, and a weight is either dropped or scaled", "[dropout]") {
  Arena arena;
  const Attention causal = compile(causal_source);
  Inputs in = arena.inputs({.q_len = 200, .kv_len = 64, .heads = 1, .dim = 64});
  fill(in.q, 0);
  fill(in.v, 0);
  for (std::int64_t key = 0; key < 64; ++key) set(in.v, {0, 0, key, key}, 1);  // So the output is the weights.
  in.q_offset = 63;
  in.dropout = 0.75F;
  in.seed = 5;
  const Outputs from_host = run(arena, causal, in);
  const std::vector<double> weights = elements_of(from_host.out);
  const auto dropped = std::ranges::count(weights, 0.0);
  CHECK(dropped + std::ranges::count(weights, 4.0 / 64) == 200 * 64);
  CHECK(std::abs(dropped - 200 * 48) < 200);  // Four standard deviations.

  const Tensor seed = arena.scalar(5, DType::i64);
  in.seed = seed;
  CHECK(same_bits(run(arena, causal, in), from_host));
  fill(seed, 6);
  CHECK_FALSE(same_bits(run(arena, causal, in), from_host));
}

}  // namespace maskl::test
