// What a plan remembers, and where its memory comes from.
#include "attention/harness/judge.hpp"
#include "attention/harness/ledger.hpp"
#include "support/catch.hpp"

namespace maskl::test {

TEST_CASE("a call that differs from its plan is refused, with both values", "[plan]") {
  Arena arena;
  const Attention documents = compile({.mask = "q>=kv && doc[q]==doc[kv]"});
  Inputs host = arena.inputs({});
  host.params = {{"doc", arena.documents({100, 200})}};
  host.q_offset = 0;
  const Inputs planned = arena.send(host);
  const Outputs outputs = arena.send(poisoned_outputs(arena, host));
  Plan plan = documents.plan(planned);
  const auto refusal = [&](const std::function<void(Inputs&)>& change) -> std::string {
    Inputs in = planned;
    change(in);
    return error_of([&] { documents.forward(plan, in, outputs); }).what();
  };
  const auto has = [](const std::string& text, const char* part) { return text.find(part) != std::string::npos; };
  const auto bind = [&](const Tensor& doc) { return [&, doc](Inputs& in) { in.params[0].value = arena.send(doc); }; };

  CHECK(has(refusal([](Inputs& in) { in.q_offset = 7; }), "q_offset = 0, but this call has 7"));
  CHECK(has(refusal([&](Inputs& in) { in.kv_lens = arena.send(arena.list({5})); }), "kv_lens"));
  CHECK(has(refusal([](Inputs& in) { in.q.dtype = in.k.dtype = in.v.dtype = DType::f16; }), "this call has f16"));
  CHECK(has(refusal(bind(arena.documents({300}))), "update()"));
  CHECK(has(refusal(bind(arena.documents({301}))), "i32 [300], but this call binds i32 [301]"));
  CHECK(has(refusal(bind(arena.zeros(DType::i64, {300}))), "1-d i32 tensor, but this call binds a 1-d i64"));

  Inputs shorter = planned;
  shorter.k.shape[2] = shorter.v.shape[2] = 50;
  CHECK(mentions(error_of([&] { plan.update(shorter); }), "200 x 50"));
  const Attention other = compile({.mask = "doc[q]==doc[kv]"});
  CHECK(mentions(error_of([&] { other.forward(plan, planned, outputs); }), "another mask, 'q>=kv && doc[q]==doc[kv]'"));
}

TEST_CASE("a plan serves another spelling of its mask, but not a score that narrows it", "[plan]") {
  Arena arena;
  const Inputs in = arena.inputs({});
  const Plan plan = compile({.mask = "causal"}).plan(arena.send(in));
  const Attention respelt = compile({.mask = "not (kv_idx > q_idx)"});
  const Outputs outputs = poisoned_outputs(arena, in);
  respelt.forward(plan, arena.send(in), arena.send(outputs));
  arena.fetch(outputs);
  CHECK(fault_in(outputs, respelt, in) == no_fault);

  const Attention narrower = compile({.mask = "causal", .score = "kv > 3 ? score : -inf"});
  CHECK(mentions(error_of([&] { narrower.forward(plan, arena.send(in), arena.send(outputs)); }), "another mask"));
}

TEST_CASE("a plan needs the mask's parameters alone, and a host scalar by value", "[plan][score]") {
  Arena arena;
  const Attention boosted = compile({.mask = "window(w)", .score = "score * boost"});
  Inputs in = arena.inputs({});
  in.params = {{"w", 70}};
  const Plan plan = boosted.plan(arena.send(in));
  const Outputs outputs = poisoned_outputs(arena, in);
  const auto forward = [&] { boosted.forward(plan, arena.send(in), arena.send(outputs)); };
  CHECK(error_of(forward).code() == ErrorCode::binding);

  in.params = {{"boost", 0.5}, {"w", 71}};
  CHECK(mentions(error_of(forward), "w = 70, but this call has 71"));
  in.params[1].value = 70;
  forward();
  arena.fetch(outputs);
  CHECK(fault_in(outputs, boosted, in) == no_fault);
}

TEST_CASE("an allocator gets back every block, a plan's when its last handle goes", "[plan]") {
  Arena arena;
  const auto ledger = std::make_shared<Ledger>(arena);
  const Attention causal = compile({.mask = "causal"});
  const Inputs in = arena.inputs({});
  CHECK(fault_in(run(arena, causal, in, {.allocator = ledger}), causal, in) == no_fault);
  CHECK(ledger->held.empty());

  std::optional<Plan> copy;
  {
    const Plan plan = causal.plan(arena.send(in), {.allocator = ledger});
    copy = plan;
  }
  CHECK(ledger->held.size() == 1);
  copy.reset();
  CHECK(ledger->held.empty());

  ledger->is_full = true;
  CHECK(error_of([&] { run(arena, causal, in, {.allocator = ledger}); }).code() == ErrorCode::out_of_memory);
}

TEST_CASE("a workspace that is too small or misaligned is refused before anything is written", "[plan]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const Inputs host = arena.inputs({});
  const Inputs in = arena.send(host);
  const Outputs outputs = poisoned_outputs(arena, host);
  const std::size_t bytes = causal.plan_bytes(in);
  auto* data = static_cast<std::byte*>(Ledger(arena).allocate(bytes + 8, tested_device(), nullptr));

  const Error small = error_of([&] { causal.plan(in, {.workspace = {data, bytes - 1}}); });
  CHECK(mentions(small, "must have " + std::to_string(bytes) + " bytes"));
  CHECK(mentions(small, "got " + std::to_string(bytes - 1)));
  CHECK(mentions(error_of([&] { causal.plan(in, {.workspace = {data + 8, bytes}}); }), "aligned to 256"));
  CHECK(mentions(error_of([&] { causal.plan(in, {.workspace = {nullptr, bytes}}); }), "not null"));
  CHECK(mentions(error_of([&] { causal.forward(in, arena.send(outputs), {.workspace = {data, 1}}); }), "got 1"));
  arena.fetch(outputs);
  CHECK(same_bits(outputs, poisoned_outputs(arena, host)));
}

TEST_CASE("the checking mode reads tensors wherever they are, and reports the first bad read", "[plan]") {
  Arena arena;
  const Attention documents = compile({.mask = "q>=kv && doc[q]==doc[kv]"});
  Inputs in = arena.inputs({.q_len = 20, .kv_len = 30, .batch = 2});
  in.params = {{"doc", arena.documents({10, 20})}};
  in.q_offset = arena.list({10, 12}, DType::i64);
  in.q_lens = arena.list({20, 18});
  CHECK(fault_in(run(arena, documents, in, {.check_reads = true}), documents, in) == no_fault);
  set(*in.q_lens, {1}, 19);
  const Error error = error_of([&] { documents.plan(arena.send(in), {.check_reads = true}); });
  CHECK(error.code() == ErrorCode::bad_read);
  CHECK(mentions(error, "b = 1, h = 0, q = 30, kv = 0: index 30 is out of range"));
}

}  // namespace maskl::test
