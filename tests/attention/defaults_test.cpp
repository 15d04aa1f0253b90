// What a call does about what it is not told: offsets, seeds, unused rows, and NaN that the mask hides.
#include "attention/harness/faults.hpp"
#include "attention/harness/gradients.hpp"
#include "maskl/experimental_streams.hpp"

namespace maskl::test {

TEST_CASE("lengths that differ need a q_offset, however they are given", "[defaults]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const auto is_refused = [&](const Inputs& in) {
    return mentions(error_of([&] { run(arena, causal, in); }), "q_offset=\"end\"");
  };
  CHECK(is_refused(arena.inputs({.q_len = 1, .kv_len = 30, .heads = 1})));
  CHECK(is_refused(arena.inputs({.q_len = 30, .kv_len = 20, .heads = 1})));

  Inputs padded = arena.inputs({.q_len = 30, .heads = 1});
  padded.kv_lens = arena.list({25});
  CHECK(is_refused(padded));
  padded.q_lens = arena.list({1});
  CHECK(is_refused(padded));
  set(*padded.q_lens, {0}, 25);
  CHECK(fault_of(arena, causal, padded) == no_fault);

  const auto tokens = [&] { return arena.normal(DType::bf16, {30, 1, 128}); };
  const Inputs packed{.q = tokens(),
                      .k = tokens(),
                      .v = tokens(),
                      .cu_seqlens_q = arena.list({0, 10, 30}),
                      .cu_seqlens_kv = arena.list({0, 10, 30})};
  CHECK(fault_of(arena, causal, packed) == no_fault);
  CHECK_NOTHROW(causal.check());
  set(*packed.cu_seqlens_q, {2}, 11);
  CHECK(mentions(fault_after(causal, [&] { run(arena, causal, packed); }), "sequence 1 has different numbers"));
}

TEST_CASE("rows of no sequence are cleared on request", "[defaults]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const auto tokens = [&] { return arena.normal(DType::bf16, {60, 2, 128}); };
  Inputs in{.q = tokens(), .k = tokens(), .v = tokens(), .q_offset = 0};
  in.cu_seqlens_q = in.cu_seqlens_kv = arena.list({3, 30, 30, 41});
  if (GENERATE(false, true)) in.q_lens = arena.list({20, 0, 1});
  const Outputs left = run(arena, causal, in);
  const Outputs cleared = run(arena, causal, in, {.clear_unused = true});
  for (std::int64_t token = 0; token < 60; ++token) {
    if (!std::isnan(get(left.out, {token}))) continue;
    fill(select(left.out, 0, token), 0);
    fill(select(*left.lse, 0, token), -INFINITY);
  }
  CHECK(same_bits(cleared, left));
}

TEST_CASE("dropout without a seed does not repeat, so backward and graphs refuse it", "[defaults]") {
  Arena arena;
  const Attention attention = compile({.mask = "causal"});
  Inputs in = arena.inputs({.q_len = 20, .heads = 1});
  in.dropout = 0.5F;
  CHECK(!same_bits(run(arena, attention, in), run(arena, attention, in)));
  const Inputs sent = arena.send(in);
  const Outputs outputs = arena.send(poisoned_outputs(arena, in));
  CHECK(mentions(error_of([&] { attention.backward(sent, outputs, arena.send(poisoned_gradients(arena, in))); }),
                 "same seed"));
  if (!on_gpu()) return;
  const experimental::DeviceStream stream(tested_device());
  const auto call = [&] { attention.forward(sent, outputs, {.stream = stream.handle()}); };
  CHECK(mentions(error_of([&] { experimental::DeviceGraph(stream, call); }), "give a seed"));
}

TEST_CASE("a NaN or an infinity in a masked key or value reaches no row that masks it", "[defaults][nan]") {
  const std::int64_t q_len = GENERATE(4, 70);
  const bool is_plain = GENERATE(true, false);
  CAPTURE(q_len, is_plain);
  Arena arena;
  const Attention attention =
      compile({.mask = "window(w)", .score = is_plain ? "" : "softcap(score, 5) + alibi(0.01)"});
  Inputs in = arena.inputs({.q_len = q_len, .kv_len = 96, .heads = 2, .kv_heads = 1, .dim = is_plain ? 128 : 80});
  in.params = {{"w", 40}};
  in.q_offset = align_end;
  if (!is_plain) {
    in.k = arena.normal(DType::e4m3, {3, 1, 32, 80});
    in.v = arena.normal(DType::e4m3, {3, 1, 32, 80});
    in.page_table = lifted(arena.list({1, 0, 2}));
    in.kv_lens = arena.list({96});
    in.k_scale = 0.5;
    in.v_scale = 3;
    in.sinks = arena.list({1, -2}, DType::f32);
    in.dropout = 0.25F;
    in.seed = 3;
  }
  // The last query alone keeps the last key.
  Inputs dirty = in;
  for (const auto& [tensor, bad] : {std::pair(&dirty.k, NAN), std::pair(&dirty.v, is_plain ? INFINITY : NAN)}) {
    const Tensor clean =
        std::exchange(*tensor, arena.zeros(tensor->dtype, {tensor->shape.begin(), tensor->shape.begin() + 4}));
    copy(clean, *tensor);
    fill(select(select(*tensor, 2, clean.shape[2] - 1), 0, clean.shape[0] - 1), bad);
  }
  const Outputs right = run(arena, attention, in);
  const Outputs outputs = run(arena, attention, dirty);
  CHECK(is_all_nan(select(outputs.out, 2, q_len - 1)));
  copy(select(right.out, 2, q_len - 1), select(outputs.out, 2, q_len - 1));
  copy(select(*right.lse, 2, q_len - 1), select(*outputs.lse, 2, q_len - 1));
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK(same_bits(run(arena, attention, in), right));
}

TEST_CASE("hidden NaN does not bring back the rows of a fault", "[defaults][nan]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  Inputs good = arena.inputs({.q_len = 20, .kv_len = 40, .batch = 2, .heads = 1});
  good.q_offset = 0;
  good.kv_lens = arena.list({40, 40});
  fill(slice(good.v, 2, 20, 40), NAN);
  Inputs bad = good;
  bad.kv_lens = arena.list({40, 41});
  CHECK(mentions(fault_in_sequence(arena, causal, bad, 1, good), "kv_lens"));
}

}  // namespace maskl::test
