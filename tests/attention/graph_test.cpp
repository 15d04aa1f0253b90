// Captured graphs, threads and streams. On the CPU a graph only repeats its calls.
#include <future>

#include "attention/harness/faults.hpp"
#include "maskl/experimental_streams.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

using experimental::DeviceGraph;
using experimental::DeviceStream;

void poison(Arena& arena, const Inputs& inputs, const Outputs& outputs) {
  const Outputs fresh = poisoned_outputs(arena, inputs);
  copy(fresh.out, outputs.out);
  copy(*fresh.lse, *outputs.lse);
  arena.send(outputs);
}

/// Three packed sequences over pages of 16, in which every length, offset and parameter is a tensor.
class Step {
 public:
  Step(Arena& arena, std::int64_t max_q_len) : arena_(arena), max_q_len_(max_q_len) {
    const auto pool = [&] { return arena.normal(DType::bf16, {120, 16, 2, 128}).transposed(1, 2); };
    host = {.q = arena.normal(DType::bf16, {3 * max_q_len, 4, 128}),
            .k = pool(),
            .v = pool(),
            .params = {{"width", width_}, {"sinks", sinks_}, {"cap", cap_}},
            .q_offset = align_end,
            .kv_offset = kv_offset_,
            .cu_seqlens_q = arena.zeros(DType::i32, {4}),
            .kv_lens = arena.zeros(DType::i32, {3}),
            .max_q_len = max_q_len,
            .page_table = arena.zeros(DType::i32, {3, 40})};
    change(0);
  }

  static Attention attention() {
    return compile({.mask = "causal && (kv - kv_offset < sinks[b] || window(width))", .score = "softcap(score, cap)"});
  }

  /// Changes contents alone. The rounds hold long, short and empty sequences.
  void change(int round) {
    const Sizes queries{max_q_len_, 1, 0, (max_q_len_ + 1) / 2, std::min<std::int64_t>(max_q_len_, 3)};
    std::int64_t start = 0;
    for (int b = 0; b < 3; ++b) {
      const std::int64_t rows = queries[(round + b) % queries.size()];
      start += rows;
      set(*host.cu_seqlens_q, {b + 1}, static_cast<double>(start));
      set(*host.kv_lens, {b}, static_cast<double>(rows + (round * 157 + b * 211) % 400));
      set(kv_offset_, {b}, round * 1000 * b);
      set(sinks_, {b}, (round + b) % 3 * 70);
    }
    copy(arena_.uniform(DType::i32, {3, 40}, 0, 119), *host.page_table);
    set(width_, {}, 20 + round * 130);
    set(cap_, {}, 5 + round);
  }

  Inputs host;

 private:
  Arena& arena_;
  std::int64_t max_q_len_;
  Tensor width_ = arena_.scalar(0), cap_ = arena_.scalar(0, DType::f32);
  Tensor sinks_ = arena_.zeros(DType::i32, {3}), kv_offset_ = arena_.zeros(DType::i64, {3});
};

}  // namespace

TEST_CASE("a graph follows new lengths, offsets, pages and parameters", "[graph]") {
  const std::int64_t max_q_len = GENERATE(1, 200);
  const bool has_workspaces = GENERATE(true, false);
  CAPTURE(max_q_len, has_workspaces);
  Arena arena;
  const DeviceStream stream(tested_device());
  const Attention attention = Step::attention();
  Step step(arena, max_q_len);
  const Outputs outputs = poisoned_outputs(arena, step.host);
  const Inputs in = arena.send(step.host);
  const Outputs out = arena.send(outputs);

  RunOptions planning{.stream = stream.handle()};
  RunOptions running = planning;
  if (has_workspaces) {
    planning.workspace = workspace_of(arena, attention.plan_bytes(in));
    running.workspace = workspace_of(arena, attention.workspace_bytes(in));
  }
  attention.prepare(signature_of(in));
  const std::int64_t compilations = experimental::counters().compilations;
  Plan plan = attention.plan(in, planning);
  const DeviceGraph graph(stream, [&] {
    plan.update(planning);
    attention.forward(plan, in, out, running);
  });
  stream.synchronize();

  for (int round = 1; round <= 5; ++round) {
    CAPTURE(round);
    step.change(round);
    arena.send(step.host);
    poison(arena, step.host, outputs);
    graph.replay(stream.handle());
    arena.fetch(outputs);
    CHECK(fault_in(outputs, attention, step.host) == no_fault);
  }
  CHECK(experimental::counters().compilations == compilations);
}

TEST_CASE("a first call, which compiles and plans, can be captured", "[graph]") {
  Arena arena;
  const DeviceStream stream(tested_device());
  const Attention attention = Step::attention();
  Step step(arena, 200);
  const Outputs outputs = poisoned_outputs(arena, step.host);
  const Inputs in = arena.send(step.host);
  const Outputs out = arena.send(outputs);
  const DeviceGraph graph(stream, [&] { attention.forward(in, out, {.stream = stream.handle()}); });
  step.change(3);
  arena.send(step.host);
  graph.replay(stream.handle());
  arena.fetch(outputs);
  CHECK(fault_in(outputs, attention, step.host) == no_fault);
}

TEST_CASE("threads on their own streams share a plan, with and without graphs, and agree bitwise", "[graph]") {
  constexpr int threads = 8;
  Arena arena;
  const Attention attention = Step::attention();
  const Step step(arena, 200);
  const Outputs alone = run(arena, attention, step.host);
  REQUIRE(fault_in(alone, attention, step.host) == no_fault);

  const Inputs in = arena.send(step.host);
  const Plan shared = attention.plan(in);
  std::vector<Outputs> outputs;
  std::vector<Outputs> sent;
  for (int thread = 0; thread < threads; ++thread) {
    outputs.push_back(poisoned_outputs(arena, step.host));
    sent.push_back(arena.send(outputs.back()));
  }
  experimental::synchronize(tested_device());

  const auto work = [&](int thread) {
    const DeviceStream stream(tested_device());
    const RunOptions options{.stream = stream.handle(), .threads = 1};
    const std::function<void()> planned = [&] { attention.forward(shared, in, sent[thread], options); };
    const std::function<void()> unplanned = [&] { attention.forward(in, sent[thread], options); };
    const std::function<void()>& call = thread % 2 == 0 ? planned : unplanned;
    std::optional<DeviceGraph> graph;
    if (thread % 4 >= 2) graph.emplace(stream, call);
    for (int repeat = 0; repeat < (on_gpu() ? 50 : 2); ++repeat) graph ? graph->replay(stream.handle()) : call();
    stream.synchronize();
  };
  std::vector<std::future<void>> working(threads);
  for (int thread = 0; thread < threads; ++thread) working[thread] = std::async(std::launch::async, work, thread);
  for (std::future<void>& each : working) each.get();
  for (const Outputs& each : outputs) {
    arena.fetch(each);
    CHECK(same_bits(each, alone));
  }
}

TEST_CASE("a plan can be dropped while another stream still runs it", "[graph]") {
  Arena arena;
  const DeviceStream home(tested_device());
  const DeviceStream other(tested_device());
  const Attention attention = Step::attention();
  const Step step(arena, 200);
  Step different(arena, 200);
  different.change(2);
  const Outputs outputs = poisoned_outputs(arena, step.host);
  const Inputs in = arena.send(step.host);
  const Inputs different_in = arena.send(different.host);
  const Outputs out = arena.send(outputs);
  {
    const Plan plan = attention.plan(in, {.stream = home.handle()});
    home.synchronize();
    for (int repeat = 0; repeat < (on_gpu() ? 200 : 1); ++repeat) {
      attention.forward(plan, in, out, {.stream = other.handle()});
    }
  }
  const Plan in_the_same_memory = attention.plan(different_in, {.stream = home.handle()});
  arena.fetch(outputs);
  CHECK(fault_in(outputs, attention, step.host) == no_fault);
}

}  // namespace maskl::test
