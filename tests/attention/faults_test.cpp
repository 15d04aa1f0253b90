// Bad input that only the contents of tensors show: lengths, offsets, pages, reads and stale plans.
#include "attention/harness/faults.hpp"

#include "attention/harness/gradients.hpp"
#include "maskl/experimental_streams.hpp"

namespace maskl::test {
namespace {

constexpr const char* documents_mask = "q>=kv && doc[q]==doc[kv]";

Inputs cached(Arena& arena, std::int64_t q_len, const Sizes& kv_lens) {
  Inputs in = arena.inputs({.q_len = q_len, .kv_len = 64, .batch = std::ssize(kv_lens), .heads = 1});
  in.q_offset = align_end;
  in.kv_lens = arena.list(kv_lens);
  return in;
}

Inputs packed(Arena& arena, const Sizes& starts) {
  const auto tokens = [&] { return arena.normal(DType::bf16, {50, 1, 128}); };
  Inputs in{.q = tokens(), .k = tokens(), .v = tokens()};
  in.cu_seqlens_q = in.cu_seqlens_kv = arena.list(starts);
  return in;
}

Inputs with(Inputs inputs, const std::function<void(Inputs&)>& change) {
  change(inputs);
  return inputs;
}

}  // namespace

TEST_CASE("a bad length or offset spoils its own sequence alone, and is named", "[faults]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const Inputs good = cached(arena, GENERATE(1, 20), {30, 50, 25});
  const auto fault = [&](const std::function<void(Inputs&)>& change) {
    return fault_in_sequence(arena, causal, with(good, change), 1, good);
  };
  CHECK(mentions(fault([](Inputs& in) { in.max_kv_len = 40; }), "more keys than max_kv_len"));
  CHECK(mentions(fault([&](Inputs& in) { in.kv_lens = arena.list({30, 65, 25}); }), "kv_lens gives"));
  CHECK(mentions(fault([&](Inputs& in) { in.kv_lens = arena.list({30, -1, 25}); }), "kv_lens is negative"));
  const std::int64_t rows = good.q.shape[2];
  CHECK(mentions(fault([&](Inputs& in) { in.q_lens = arena.list({rows, rows + 1, rows}); }), "q_lens gives"));
  CHECK(mentions(fault([&](Inputs& in) { in.kv_offset = arena.list({0, 1LL << 40, 0}, DType::i64); }), "kv_offset"));
}

TEST_CASE("a dense batch needs no bounds, and an idle slot may hold anything", "[faults]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const Inputs dense = arena.inputs({.q_len = 40, .heads = 1});
  CHECK(same_bits(run(arena, causal, with(dense, [](Inputs& in) { in.max_q_len = in.max_kv_len = 9; })),
                  run(arena, causal, dense)));

  Inputs idle = cached(arena, 1, {30, 1 << 20, -4});
  idle.q_lens = arena.list({1, 0, 0});
  idle.kv_offset = arena.list({0, 1LL << 40, 0}, DType::i64);
  CHECK(fault_of(arena, causal, idle) == no_fault);
  CHECK_NOTHROW(causal.check());
}

TEST_CASE("starts that decrease, overrun or pass the bound are faults", "[faults]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const auto check = [&](const Inputs& in, const char* words, std::int64_t right_rows) {
    const Outputs outputs = used_outputs(arena, in);
    CHECK(mentions(
        fault_after(causal, [&] { causal.forward(arena.send(in), arena.send(outputs), {.clear_unused = true}); }),
        words));
    arena.fetch(outputs);
    if (!on_gpu()) return;
    CHECK(is_all_nan(slice(outputs.out, 0, right_rows, 50)));
    const Outputs right = run(arena, causal, with(in, [&](Inputs& first) {
                                first.cu_seqlens_q = first.cu_seqlens_kv = arena.list({0, right_rows, right_rows});
                              }));
    CHECK(same_bits(slice(outputs.out, 0, 0, right_rows), slice(right.out, 0, 0, right_rows)));
  };
  check(packed(arena, {0, 30, 20}), "cu_seqlens_q decreases at sequence 1", 0);
  check(packed(arena, {0, 20, 70}), "cu_seqlens_q puts sequence 1 outside", 20);
  check(with(packed(arena, {0, 20, 50}), [](Inputs& in) { in.max_q_len = 25; }), "sequence 1 has more queries", 20);
}

TEST_CASE("a page out of range is a fault only if a kept key lies in it", "[faults]") {
  Arena arena;
  const Attention window = compile({.mask = "window(w)"});
  Inputs good = cached(arena, GENERATE(1, 18), {60, 60});
  good.k = arena.normal(DType::bf16, {4, 1, 16, 128});
  good.v = arena.normal(DType::bf16, {4, 1, 16, 128});
  good.params = {{"w", 12 - good.q.shape[2] + 17}};  // The first query keeps key 32, and not key 31.
  const auto table = [&](std::int64_t third) {
    const Tensor pages = arena.list({-1, 99, 0, 1, -1, -1, -1, third, 3, 77});
    return Tensor::view(pages.data, DType::i32, Device::cpu(), {2, 5});
  };
  good.page_table = table(2);
  const Inputs bad = with(good, [&](Inputs& in) { in.page_table = table(GENERATE(-1, 4)); });
  CHECK(mentions(fault_in_sequence(arena, window, bad, 1, good), "page_table"));
}

TEST_CASE("a token past the end of its table joins no document", "[faults][reads]") {
  Arena arena;
  const Attention documents = compile({.mask = documents_mask});
  Inputs good = cached(arena, GENERATE(1, 20), {40, 40});
  good.params = {{"doc", arena.documents({25, 15})}};
  const Inputs bad = with(good, [&](Inputs& in) { in.kv_lens = arena.list({40, 41}); });
  const Error error = fault_in_sequence(arena, documents, bad, 1, good);
  CHECK((error.code() == ErrorCode::bad_read && mentions(error, "'doc'")));
  CHECK(mentions(error_of([&] { documents.block_mask(arena.send(bad)); }), "q = 40"));

  CHECK(fault_in(run(arena, documents, bad, {.trust_reads = true}), documents, bad) == no_fault);
  CHECK_NOTHROW(documents.check());
}

TEST_CASE("a score's reads count only at the pairs that are kept, also through another table", "[faults][reads]") {
  Arena arena;
  const Attention biased = compile({.mask = "window(6)", .score = "score + bias[h, bucket[b, q - kv]]"});
  Inputs good = cached(arena, 20, {30, 50});
  const Tensor buckets = arena.uniform(DType::i32, {2, 6}, 0, 2);
  good.params = {{"bias", arena.normal(DType::f32, {1, 3})}, {"bucket", buckets}};
  const Tensor spoilt = arena.zeros(DType::i32, {2, 6});
  copy(buckets, spoilt);
  set(spoilt, {1, 5}, 3);
  const Inputs bad = with(good, [&](Inputs& in) { in.params[1].value = spoilt; });
  CHECK(mentions(fault_in_sequence(arena, biased, bad, 1, good), "'bias'"));
}

TEST_CASE("a row of segment that decreases is a fault of its sequence", "[faults][reads]") {
  Arena arena;
  const Attention segments = compile({.mask = "segment(starts[b], q) == segment(starts[b], kv)"});
  const auto rows = [&](const Sizes& entries) -> Params {
    return {{"starts", Tensor::view(arena.list(entries).data, DType::i32, Device::cpu(), {2, 3})}};
  };
  Inputs good = cached(arena, 1, {30, 50});
  good.params = rows({0, 9, 9, 0, 20, 30});
  const Inputs bad = with(good, [&](Inputs& in) { in.params = rows({0, 9, 9, 0, 30, 20}); });
  CHECK(mentions(fault_in_sequence(arena, segments, bad, 1, good), "'starts'"));
}

TEST_CASE("a plan whose tensors have changed is refused, forward and backward", "[faults]") {
  Arena arena;
  const Attention documents = compile({.mask = documents_mask});
  Inputs host = cached(arena, 20, {40});
  const Tensor doc = arena.documents({30, 34});
  host.params = {{"doc", doc}};
  const Outputs outputs = used_outputs(arena, host);
  const Gradients gradients = poisoned_gradients(arena, host);
  Plan plan = documents.plan(arena.send(host), {.for_backward = true});
  const auto forward = [&] { documents.forward(plan, arena.send(host), arena.send(outputs)); };
  const auto change = [&](const Tensor& tensor, std::int64_t index, double value) { set(tensor, {index}, value); };

  for (const bool of_lengths : {false, true}) {
    of_lengths ? change(*host.kv_lens, 0, 41) : change(doc, 29, 1);
    CHECK(mentions(fault_after(documents, forward), "the plan is stale"));
    arena.fetch(outputs);
    if (on_gpu()) CHECK(is_all_nan(outputs.out));
    plan.update();
    forward();
    arena.fetch(outputs);
    CHECK(fault_in(outputs, documents, host) == no_fault);
  }

  change(doc, 28, 1);
  fill(gradients.dq, 7);
  CHECK(mentions(
      fault_after(documents,
                  [&] { documents.backward(plan, arena.send(host), arena.send(outputs), arena.send(gradients)); }),
      "stale"));
  arena.fetch(gradients);
  if (on_gpu()) CHECK(is_all_nan(gradients.dq));
}

TEST_CASE("a graph is not replayed over memory that was planned with other bounds", "[faults][graph]") {
  Arena arena;
  const experimental::DeviceStream stream(tested_device());
  const Attention causal = compile({.mask = "causal"});
  const Inputs host = cached(arena, GENERATE(1, 20), {30, 40});
  const Outputs outputs = used_outputs(arena, host);
  const Inputs in = arena.send(host);
  const Outputs out = arena.send(outputs);
  const RunOptions planning{.stream = stream.handle(), .workspace = workspace_of(arena, causal.plan_bytes(in))};
  const Plan captured = causal.plan(in, planning);
  const experimental::DeviceGraph graph(stream,
                                        [&] { causal.forward(captured, in, out, {.stream = stream.handle()}); });
  const auto replay = [&] { graph.replay(stream.handle()); };

  causal.plan(with(in, [](Inputs& bounded) { bounded.max_kv_len = 40; }), planning);
  CHECK(mentions(fault_after(causal, replay), "planned again"));
  arena.fetch(outputs);
  if (on_gpu()) CHECK(is_all_nan(outputs.out));

  // Nor does it follow anything that it finds there.
  const Tensor noise = arena.uniform(DType::u8, {static_cast<std::int64_t>(planning.workspace.bytes)}, 0, 127);
  stream.copy(planning.workspace.data, arena.send(noise).data, planning.workspace.bytes);
  CHECK(mentions(fault_after(causal, replay), "overwritten"));

  causal.plan(in, planning);
  replay();
  arena.fetch(outputs);
  CHECK(fault_in(outputs, causal, host) == no_fault);
  CHECK_NOTHROW(causal.check());
}

TEST_CASE("the next call raises a fault once, and only where it was reported", "[faults]") {
  if (!on_gpu()) return;
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const Attention other = compile({.mask = "causal"});
  const Inputs good = cached(arena, 1, {30});
  const Inputs bad = cached(arena, 1, {99});
  run(arena, causal, bad);
  CHECK_NOTHROW(run(arena, other, good));
  CHECK(mentions(error_of([&] { run(arena, causal, good); }), "an earlier call"));
  CHECK_NOTHROW(run(arena, causal, good));

  const Status quiet(false);
  for (int turn = 0; turn < 2; ++turn) run(arena, causal, bad, {.status = quiet});
  CHECK_NOTHROW(causal.check());
  CHECK(mentions(error_of([&] { quiet.poll(); }), "kv_lens"));

  Plan plan = causal.plan(arena.send(bad));
  const auto borrow = [&] {
    other.forward(plan, arena.send(bad), arena.send(used_outputs(arena, bad)));
    experimental::synchronize(tested_device());
  };
  borrow();
  CHECK_THROWS_AS(other.check(), Error);
  borrow();
  CHECK_THROWS_AS(plan.update(), Error);
  CHECK_NOTHROW(other.check());
}

}  // namespace maskl::test
