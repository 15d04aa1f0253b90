// Plans that are made for a capacity.
#include "maskl/capacity.hpp"

#include "attention/harness/faults.hpp"
#include "attention/harness/layouts.hpp"
#include "maskl/experimental_streams.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

using experimental::DeviceGraph;
using experimental::DeviceStream;

/// An engine's buffers, of which a step uses the fronts.
class Buffers {
 public:
  static constexpr std::int64_t slots = 6, tokens = 48, width = 20;

  Buffers(Arena& arena, Params params)
      : arena_(arena),
        all_{.q = arena.normal(DType::bf16, {tokens, 4, 64}),
             .k = arena.normal(DType::bf16, {50, 16, 2, 64}).transposed(1, 2),
             .v = arena.normal(DType::bf16, {50, 16, 2, 64}).transposed(1, 2),
             .params = std::move(params),
             .q_offset = align_end,
             .cu_seqlens_q = arena.zeros(DType::i32, {slots + 1}),
             .kv_lens = arena.zeros(DType::i32, {slots}),
             .page_table = arena.uniform(DType::i32, {slots, width}, 0, 49)},
        outputs_(poisoned_outputs(arena, all_)) {}

  Capacity capacity() const {
    Capacity most{.device = tested_device(),
                  .head_dim = 64,
                  .heads = 4,
                  .kv_heads = 2,
                  .batch = slots,
                  .max_q_len = tokens,
                  .max_kv_len = 16 * width,
                  .q_tokens = tokens,
                  .page_size = 16,
                  .params = all_.params};
    for (Param& param : most.params) std::get<Tensor>(param.value.held).data = nullptr;
    return most;
  }

  Inputs inputs(std::int64_t sequences, std::int64_t queries) const {
    Inputs in = all_;
    in.q = slice(all_.q, 0, 0, queries);
    in.cu_seqlens_q = slice(*all_.cu_seqlens_q, 0, 0, sequences + 1);
    in.kv_lens = slice(*all_.kv_lens, 0, 0, sequences);
    in.page_table = slice(*all_.page_table, 0, 0, sequences);
    if (queries == sequences) in.max_q_len = 1;
    return in;
  }
  Outputs outputs(std::int64_t queries) const {
    return {slice(outputs_.out, 0, 0, queries), slice(*outputs_.lse, 0, 0, queries)};
  }

  /// Returns what a plan is told: the step's real sizes, in tensors of its own, and no q, k or v.
  Inputs begin_step(const Sizes& q_lens, const Sizes& kv_lens) {
    const Tensor starts = running_sum(arena_, q_lens), lengths = arena_.list(kv_lens);
    fill(*all_.cu_seqlens_q, static_cast<double>(total(q_lens)));
    copy(starts, slice(*all_.cu_seqlens_q, 0, 0, std::ssize(q_lens) + 1));
    copy(lengths, slice(*all_.kv_lens, 0, 0, std::ssize(q_lens)));
    fill(outputs_.out, NAN);
    fill(*outputs_.lse, NAN);
    arena_.send(outputs_);
    const Inputs sent = arena_.send(all_);
    return {.params = sent.params,
            .q_offset = align_end,
            .cu_seqlens_q = arena_.send(starts),
            .kv_lens = arena_.send(lengths),
            .max_q_len = std::ranges::max(q_lens),
            .max_kv_len = std::ranges::max(kv_lens),
            .page_table = slice(*sent.page_table, 0, 0, std::ssize(q_lens))};
  }

 private:
  Arena& arena_;
  Inputs all_;
  Outputs outputs_;
};

}  // namespace

TEST_CASE("graphs of three sizes replay from one plan", "[capacity][graph]") {
  Arena arena;
  const bool selects = GENERATE(false, true);
  const Attention attention =
      compile({.mask = selects ? "causal && kv // 16 in top[b, h // 2]" : "kv < 4 || window(top[b, 0, 0] * 20 + 1)"});
  Buffers buffers(arena, {{"top", arena.uniform(DType::i32, {Buffers::slots, 2, 5}, 0, 12)}});
  const Capacity capacity = buffers.capacity();
  const DeviceStream stream(tested_device());
  const RunOptions options{.stream = stream.handle(),
                           .workspace = workspace_of(arena, workspace_bytes_for(attention, capacity))};
  Plan plan = plan_for(attention, capacity, {.workspace = workspace_of(arena, plan_bytes_for(attention, capacity))});
  plan.update(buffers.begin_step({1}, {1}), {.stream = stream.handle()});
  stream.synchronize();

  const std::vector<std::pair<std::int64_t, std::int64_t>> sizes{{2, 2}, {4, 4}, {Buffers::slots, Buffers::tokens}};
  std::vector<DeviceGraph> graphs;
  for (const auto& [sequences, queries] : sizes) {
    const Inputs in = arena.send(buffers.inputs(sequences, queries));
    const Outputs out = arena.send(buffers.outputs(queries));
    attention.forward(plan, in, out, options);  // compiles
    stream.synchronize();
    graphs.emplace_back(stream, [=, &attention, &plan] { attention.forward(plan, in, out, options); });
  }
  struct Step {
    std::size_t graph;
    Sizes q_lens, kv_lens;
  };
  for (const Step& step : {Step{2, {1, 30, 0, 3, 1}, {320, 150, 9, 3, 200}}, Step{0, {1, 1}, {140, 17}},
                           Step{1, {1, 0, 1}, {300, 0, 129}}, Step{2, {1}, {60}}}) {
    CAPTURE(selects, step.graph);
    plan.update(buffers.begin_step(step.q_lens, step.kv_lens), {.stream = stream.handle()});
    graphs[step.graph].replay(stream.handle());
    stream.synchronize();
    const auto [sequences, queries] = sizes[step.graph];
    arena.fetch(buffers.outputs(queries));
    CHECK_NOTHROW(plan.check());
    CHECK(fault_in(buffers.outputs(queries), attention, buffers.inputs(sequences, queries)) == no_fault);
  }
}

TEST_CASE("a call that is too small for the planned batch is a fault, and writes nothing beyond itself", "[capacity]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  Buffers buffers(arena, {});
  Plan plan = plan_for(causal, buffers.capacity());
  plan.update(buffers.begin_step({1, 1, 20, 1}, {40, 50, 60, 70}));
  const Outputs all = used_outputs(arena, buffers.inputs(Buffers::slots, Buffers::tokens));
  const Outputs front{slice(all.out, 0, 0, 2), slice(*all.lse, 0, 0, 2)};
  const auto call = [&] { causal.forward(plan, arena.send(buffers.inputs(2, 2)), arena.send(front)); };
  CHECK(fault_after(causal, call).code() == ErrorCode::argument);
  arena.fetch(all);
  CHECK(is_all_nan(front.out) == on_gpu());
  CHECK(same_bits(slice(all.out, 0, 2, Buffers::tokens), arena.filled(DType::bf16, {Buffers::tokens - 2, 4, 64}, 7)));
}

TEST_CASE("a capacity serves padded and packed batches of any shape within it", "[capacity]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const auto check_with = [&](Plan& plan, const Inputs& in) {
    plan.update(arena.send(in));
    const Outputs outputs = poisoned_outputs(arena, in);
    causal.forward(plan, arena.send(in), arena.send(outputs));
    arena.fetch(outputs);
    CHECK_NOTHROW(plan.check());
    CHECK(fault_in(outputs, causal, in) == no_fault);
  };
  Capacity capacity{
      .device = tested_device(), .heads = 4, .kv_heads = 2, .batch = 40, .max_q_len = 300, .max_kv_len = 500};
  Plan for_padded = plan_for(causal, capacity);
  check_with(for_padded, arena.inputs({.q_len = 70, .heads = 4, .kv_heads = 2}));
  Inputs in = padded(arena, {.q_len = 2, .kv_len = 140, .batch = 2, .heads = 4, .kv_heads = 2}, {140, 9});
  in.kv_offset = arena.list({1000, 3}, DType::i64);
  check_with(for_padded, in);

  capacity.q_tokens = capacity.kv_tokens = 600;
  Plan for_packed = plan_for(causal, capacity);
  check_with(for_packed, packed(arena, {40, 0, 1}, {40, 5, 130}));
}

TEST_CASE("what exceeds a capacity is refused with its cause", "[capacity]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const Capacity capacity{.device = tested_device(), .heads = 2, .batch = 2, .max_q_len = 4, .max_kv_len = 100};
  Plan plan = plan_for(causal, capacity);
  const auto refusal = [&](Inputs in) {
    in.q_offset = align_end;
    return error_of([&] { plan.update(arena.send(in)); });
  };
  CHECK(mentions(error_of([&] { plan.update(); }), "empty until"));
  CHECK(mentions(refusal(arena.inputs({.q_len = 1, .batch = 3})), "for 2 sequences, but this call has 3"));
  CHECK(mentions(refusal(arena.inputs({.q_len = 5})), "for 4 queries a sequence"));
  CHECK(mentions(refusal(arena.inputs({.q_len = 1, .kv_len = 101})), "for 100 keys a sequence"));
  CHECK(mentions(refusal(arena.inputs({.q_len = 1, .heads = 4})), "heads 2 over 2"));
  CHECK(mentions(refusal(arena.inputs({.q_len = 1, .dim = 64})), "dim 128"));
  CHECK(mentions(error_of([&] { plan_for(causal, {.heads = 2}); }), "batch must be 1 to"));
  CHECK(error_of([&] { plan_for(causal, capacity, {.for_backward = true}); }).code() == ErrorCode::unsupported);

  const Inputs longer = padded(arena, {.q_len = 1, .kv_len = 120}, {110});
  const auto call = [&] {
    plan.update(arena.send(longer));
    causal.forward(plan, arena.send(longer), arena.send(poisoned_outputs(arena, longer)));
  };
  CHECK(mentions(fault_after(causal, call), "more keys than max_kv_len"));
}

TEST_CASE("a capacity's memory follows the tokens that can be present", "[capacity]") {
  constexpr std::size_t mebibyte = 1 << 20;
  const std::int64_t max_q_len = GENERATE(1, 8192);
  CAPTURE(max_q_len);
  Capacity capacity{.device = tested_device(),
                    .heads = 32,
                    .kv_heads = 8,
                    .batch = 512,
                    .max_q_len = max_q_len,
                    .max_kv_len = 128 << 10,
                    .q_tokens = std::max<std::int64_t>(max_q_len, 512),
                    .page_size = 16,
                    .params = {{"top", Tensor::view(nullptr, DType::i32, tested_device(), {512, 8, 64})}}};
  CHECK(plan_bytes_for(compile({.mask = "kv // 64 in top[b, h // 4]"}), capacity) <= 64 * mebibyte);

  const Attention causal = compile({.mask = "causal"});
  capacity.params = {};
  capacity.batch = 1024;
  capacity.q_tokens = std::max<std::int64_t>(max_q_len, 1024);
  CHECK(workspace_bytes_for(causal, capacity) <= 64 * mebibyte);
  capacity.head_dim = 576, capacity.value_dim = 512, capacity.heads = 128, capacity.kv_heads = 1;
  CHECK(workspace_bytes_for(causal, capacity) <= 256 * mebibyte);
}

}  // namespace maskl::test
