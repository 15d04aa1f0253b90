// Groups, which the plan sorts if their ids are shuffled. The cost model would leave inputs this small in order.
#include <algorithm>
#include <functional>

#include "abi/ordering.h"
#include "attention/harness/faults.hpp"
#include "attention/harness/forced.hpp"
#include "attention/harness/gradients.hpp"
#include "maskl/experimental_streams.hpp"

namespace maskl::test {
namespace {

constexpr const char* causal_groups = "causal && id[q] == id[kv]";

DType tested_dtype() { return on_gpu() ? DType::f16 : DType::f32; }

bool may_be_sorted(const Attention& attention, const Inputs& inputs) {
  return experimental::explain(attention, inputs).parts.front().rows.find("groups") != std::string::npos;
}

/// Sorting changes the order of each row's sums, and so some of its last bits.
bool was_sorted(Arena& arena, const Attention& attention, const Inputs& inputs, const Outputs& outputs) {
  experimental::force_schedule("unpermuted");
  const Outputs in_order = run(arena, attention, inputs);
  experimental::force_schedule("reorder");
  return !same_bits(outputs, in_order);
}

}  // namespace

TEST_CASE("only shuffled or interleaved ids repay a sort", "[groups]") {
  const auto repays = [](const std::function<int(int)>& id) {
    const abi::OrderingArguments::Side side{
        {.axes = {}, .lead = 0, .len = 32768, .slots = 32768}, 1, 1, nullptr, nullptr};
    abi::Disorder seen;
    for (int i = 0; i < samples_of(side); ++i)
      add_sample(
          side, i, [&](int, int, int token) { return id(token); }, seen);
    return repays_sorting(seen, samples_of(side));
  };
  const auto random = [](int x, unsigned below) { return static_cast<int>(abi::scramble32(x + 99) % below); };
  CHECK(repays([&](int token) { return random(token, 40); }));
  CHECK(repays([&](int token) { return random(token, 2); }));
  CHECK(repays([&](int token) { return random(token, 9000); }));
  CHECK(repays([&](int token) { return random(token / 100, 40); }));
  CHECK(repays([](int token) { return token % 700; }));
  for (const int length : {1, 20, 300, 5000}) {
    CAPTURE(length);
    CHECK(!repays([&](int token) { return token / length; }));
    CHECK(!repays([&](int token) { return token < 30000 ? token / length + 1 : 0; }));
  }
  CHECK(!repays([&](int token) { return random(token / 300, 60000); }));
  CHECK(!repays([&](int token) { return random(token, 30) == 0 ? 1 : 0; }));
}

TEST_CASE("shuffled groups are right both ways, with scores, dropout and offsets", "[groups]") {
  const Forced forced("reorder");
  Arena arena;
  Inputs in =
      arena.inputs({.q_len = 150, .kv_len = 290, .heads = 2, .kv_heads = 1, .dim = 64, .dtype = tested_dtype()});
  const Tensor ids = arena.uniform(DType::i32, {300}, -1, 3);
  in.params = {{"id", ids}, {"bias", arena.normal(DType::f32, {2, 9})}};
  in.q_offset = align_end;
  in.kv_offset = 10;
  in.dropout = 0.25F;
  in.seed = 3;
  in.sinks = arena.normal(DType::f32, {2});
  const Attention attention = compile({.mask = causal_groups, .score = "score + bias[h, min((q - kv) // 16, 8)]"});
  const Gradients gradients = poisoned_gradients(arena, in, {"bias"});
  for (const bool is_shuffled : {true, false}) {
    CAPTURE(is_shuffled);
    if (!is_shuffled) copy(arena.documents({100, 130, 70}), ids);
    const Outputs outputs = train(arena, attention, in, gradients, {.deterministic = !is_shuffled});
    CHECK(fault_in(outputs, attention, in) == no_fault);
    CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
    CHECK(was_sorted(arena, attention, in, outputs) == is_shuffled);
  }
  CHECK_NOTHROW(attention.check());
}

TEST_CASE("each sequence and head may have groups of its own, of any ids", "[groups]") {
  const Forced forced("reorder");
  Arena arena;
  Inputs in = arena.inputs({.q_len = 140, .kv_len = 170, .batch = 2, .heads = 2, .dim = 72, .dtype = tested_dtype()});
  in.params = {{"of_query", arena.uniform(DType::i64, {2, 2, 140}, 0, 6)},
               {"of_key", arena.uniform(DType::i64, {2, 170}, 1, 9)}};
  in.params.push_back({"keep", arena.uniform(DType::i32, {140, 170}, 0, 5)});
  in.q_offset = 0;
  const Attention attention = compile({.mask = "hash(of_query[b, h, q]) == hash(of_key[b, kv]) && keep[q, kv] > 0"});
  const Gradients gradients = poisoned_gradients(arena, in);
  const Outputs outputs = train(arena, attention, in, gradients, {.deterministic = true});
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
  CHECK(was_sorted(arena, attention, in, outputs));
}

TEST_CASE("a graph sorts its groups or not, as each replay's ids are", "[groups][graph][faults]") {
  const Forced forced("reorder");
  Arena arena;
  const experimental::DeviceStream stream(tested_device());
  const Attention attention = compile({.mask = causal_groups});
  Inputs host = arena.inputs({.q_len = 260, .heads = 1, .dim = 64, .dtype = tested_dtype()});
  const Tensor ids = arena.documents({260});
  host.params = {{"id", ids}};
  const Outputs outputs = poisoned_outputs(arena, host);
  const Inputs in = arena.send(host);
  const Outputs out = arena.send(outputs);
  const RunOptions planning{.stream = stream.handle(), .workspace = workspace_of(arena, attention.plan_bytes(in))};
  const RunOptions running{.stream = stream.handle(), .workspace = workspace_of(arena, attention.workspace_bytes(in))};
  Plan plan = attention.plan(in, planning);
  const experimental::DeviceGraph graph(stream, [&] {
    plan.update({.stream = stream.handle()});
    attention.forward(plan, in, out, running);
  });
  stream.synchronize();
  for (const bool is_shuffled : {true, false, true}) {
    CAPTURE(is_shuffled);
    copy(is_shuffled ? arena.uniform(DType::i32, {260}, 0, 4) : arena.documents({99, 161}), ids);
    arena.send(host);
    graph.replay(stream.handle());
    arena.fetch(outputs);
    CHECK(fault_in(outputs, attention, host) == no_fault);
    CHECK(was_sorted(arena, attention, host, outputs) == is_shuffled);
  }
  set(ids, {7}, 77);
  CHECK(mentions(fault_after(attention, [&] { attention.forward(plan, arena.send(host), out); }), "plan"));
}

TEST_CASE("the spellings of groups are found, at sizes that can repay the search", "[groups][explain]") {
  Arena arena;
  const auto shaped = [&](std::int64_t tokens) {
    Tensor tensor = arena.zeros(DType::bf16, {1, 1, 1, 64});
    tensor.shape = {1, 16, tokens, 64};
    tensor.strides.fill(0);
    return Inputs{.q = tensor, .k = tensor, .v = tensor, .params = {{"id", arena.zeros(DType::i32, {tokens})}}};
  };
  for (const char* mask :
       {causal_groups, "id[kv] - id[q] == 0", "!(id[q] != id[kv] || q == kv)", "(id[q] ^ id[kv]) == 0",
        "id[q] % 5 == id[kv] % 5 && id[q] >= 0", "hash(q) % 40 == hash(kv) % 40 && id[kv] >= 0"}) {
    CAPTURE(mask);
    CHECK(may_be_sorted(compile({.mask = mask}), shaped(24000)));
  }
  CHECK(!may_be_sorted(compile({.mask = causal_groups}), shaped(2048)));
  for (const char* mask : {"causal || id[q] == id[kv]", "id[q] <= id[kv]", "segment(id, q) == segment(id, kv)"}) {
    CAPTURE(mask);
    CHECK(!may_be_sorted(compile({.mask = mask}), shaped(24000)));
  }
}

}  // namespace maskl::test
