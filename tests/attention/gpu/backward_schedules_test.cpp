// Every backward schedule, forced on small inputs. On a GPU without a named kernel, the cost model picks another.
#include <cmath>

#include "attention/harness/forced.hpp"
#include "attention/harness/gradients.hpp"
#include "attention/harness/layouts.hpp"
#include "maskl/experimental_streams.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

constexpr const char* small_tiles = "portable backward";
constexpr const char* sweeps = "in sweeps";

/// Its blocks of queries have no key tile, one, two, or three, and those are not always neighbours.
const Source patchy{.mask = "layout[q // 64, kv // 64]"};

Inputs patchy_inputs(Arena& arena, std::int64_t dim) {
  Inputs in = arena.inputs({.q_len = 270, .kv_len = 290, .heads = 2, .kv_heads = 1, .dim = dim});
  const Tensor layout = arena.zeros(DType::boolean, {5, 5});
  for (const Sizes& block : {Sizes{0, 0}, {0, 2}, {0, 4}, {1, 1}, {1, 4}, {4, 3}}) set(layout, block, 1);
  in.params = {{"layout", layout}};
  in.q_offset = 0;
  return in;
}

/// Empty if the deterministic mode is right, and gives the same bits twice.
std::string deterministic_fault(Arena& arena, const Attention& attention, const Inputs& in) {
  const Gradients first = poisoned_gradients(arena, in);
  const Outputs outputs = train(arena, attention, in, first, {.deterministic = true});
  Gradients again = poisoned_gradients(arena, in);
  again.d_out = first.d_out;
  train(arena, attention, in, again, {.deterministic = true});
  return same_bits(first, again) ? fault_in(first, outputs, attention, in) : "two runs differ";
}

}  // namespace

TEST_CASE("each backward tile is right and repeatable, split or whole", "[schedules][backward]") {
  const auto [tile, dim] = GENERATE(std::pair{"128 keys x 128", 24}, std::pair{"128 keys x 64", 24},
                                    std::pair{small_tiles, 24}, std::pair{"wide backward", 136}, std::pair{sweeps, 72});
  const std::string split = GENERATE("", ",split");
  CAPTURE(tile, dim, split);
  const Forced forced(tile + split);
  Arena arena;
  const Attention attention = compile(patchy);
  const Inputs in = patchy_inputs(arena, dim);
  CHECK(training_fault(arena, attention, in) == no_fault);
  CHECK(deterministic_fault(arena, attention, in) == no_fault);
}

TEST_CASE("dQ is right whether few key tiles keep its queries or many", "[schedules][backward]") {
  const Forced forced("128 keys x 64");
  Arena arena;
  Inputs in = arena.inputs({.q_len = 130, .kv_len = 900, .heads = 1, .dim = 24});
  in.q_offset = 0;
  CHECK(training_fault(arena, compile({.mask = "kv < 200 || q >= 64"}), in) == no_fault);
}

TEST_CASE("long rows need no turns at dQ, unless their order is fixed", "[schedules][backward]") {
  const auto [dim, value_dim] = GENERATE(std::pair{24, 24}, std::pair{72, 72}, std::pair{136, 8}, std::pair{8, 136});
  CAPTURE(dim, value_dim);
  const Forced forced(value_dim > 128 ? "wide backward" : "Hopper backward");
  Arena arena;
  const Inputs in{.q = arena.normal(DType::bf16, {1, 1, 70, dim}),
                  .k = arena.normal(DType::bf16, {1, 1, 1700, dim}),
                  .v = arena.normal(DType::bf16, {1, 1, 1700, value_dim}),
                  .q_offset = 0};
  const Attention attention = compile({.mask = "kv // 128 != 3"});
  CHECK(training_fault(arena, attention, in) == no_fault);
  if (dim == 24) CHECK(deterministic_fault(arena, attention, in) == no_fault);
}

TEST_CASE("a plan picks the kernel with turns for short documents, and the other for long", "[schedules][backward]") {
  // Either way some blocks of queries have many keepers, and some few.
  const auto [first_length, other_lengths] = GENERATE(std::pair{1200, 2000}, std::pair{800, 60});
  const std::string split = GENERATE("", ",split");
  CAPTURE(first_length, split);
  const Forced forced("128 keys x 64,turns" + split);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 1300, .kv_len = 2400, .heads = 1, .dim = 16});
  const Tensor doc = arena.zeros(DType::i32, {2400});
  for (std::int64_t i = first_length; i < 2400; ++i) {
    const std::int64_t number = i < 1400 ? 1 + (i - first_length) / other_lengths : -1;
    set(doc, {i}, static_cast<double>(number));
  }
  in.params = {{"doc", doc}};
  in.q_offset = 0;
  CHECK(training_fault(arena, compile({.mask = "doc[q] == doc[kv]"}), in) == no_fault);
}

TEST_CASE("the halves of the last items add up to dK and dV", "[schedules][backward]") {
  const auto [tile, dim, dtype] =
      GENERATE(std::tuple{"128 keys x 128", 24, DType::f16}, std::tuple{"128 keys x 64", 72, DType::bf16});
  CAPTURE(tile, dim);
  const Forced forced(tile + std::string(",halves"));
  Arena arena;
  Inputs in =
      arena.inputs({.q_len = 270, .kv_len = 300, .batch = 2, .heads = 2, .kv_heads = 1, .dim = dim, .dtype = dtype});
  in.q_offset = 0;
  for (const char* mask : {"window(100)", "abs(q - kv) < 50 + 100 * h && q < 200", "q // 9 == (kv - 130) // 200"}) {
    CAPTURE(mask);
    CHECK(training_fault(arena, compile({.mask = mask}), in) == no_fault);
  }
  CHECK(training_fault(arena, compile({.mask = "window(150)"}), packed(arena, {140, 0, 1, 200}, {140, 25, 30, 205})) ==
        no_fault);
}

TEST_CASE("each backward schedule replays a packed batch with a learned score, sinks, dropout and empty rows",
          "[schedules][backward][graph]") {
  const auto [tile, dim, value_dim] =
      GENERATE(std::tuple{"128 keys x 128", 32, 32}, std::tuple{"128 keys x 64", 72, 72},
               std::tuple{"128 keys x 64", 136, 8}, std::tuple{"wide backward", 8, 136},
               std::tuple{small_tiles, 32, 32}, std::tuple{sweeps, 32, 32}, std::tuple{sweeps, 264, 8});
  const std::string split = GENERATE("", ",split");
  CAPTURE(tile, dim, value_dim, split);
  const Forced forced(tile + split);
  Arena arena;
  const Attention attention = compile(
      {.mask = "q % 7 != 0 && layout[h, q // 64, kv // 64]", .score = "softcap(score, 4) * gain[h] * by_key[h, kv]"});
  const Tensor layout = arena.filled(DType::boolean, {2, 2, 3}, 1);
  for (const Sizes& block : {Sizes{0, 0, 1}, {1, 1, 0}, {0, 1, 2}}) set(layout, block, 0);
  constexpr double gain = 0.8;
  const Inputs host{.q = arena.normal(DType::bf16, {91, 2, dim}),
                    .k = arena.normal(DType::bf16, {165, 1, dim}),
                    .v = arena.normal(DType::bf16, {165, 1, value_dim}),
                    .params = {{"layout", layout},
                               {"gain", arena.filled(DType::f32, {2}, gain)},
                               {"by_key", arena.filled(DType::f32, {2, 135}, 1)}},
                    .q_offset = 0,
                    .cu_seqlens_q = running_sum(arena, {1, 90, 0, 0}),
                    .cu_seqlens_kv = running_sum(arena, {5, 0, 160, 0}),
                    .sinks = arena.normal(DType::f32, {2}),
                    .dropout = 0.2F,
                    .seed = 5};
  const Outputs outputs = poisoned_outputs(arena, host);
  Gradients gradients = poisoned_gradients(arena, host, {"by_key", "gain"});
  const Inputs in = arena.send(host);
  const Outputs out = arena.send(outputs);
  const Gradients sent = arena.send(gradients);
  const experimental::DeviceStream stream(tested_device());
  const RunOptions options{.stream = stream.handle(), .for_backward = true};
  Plan plan = attention.plan(in, options);
  const experimental::DeviceGraph graph(stream, [&] {
    plan.update(options);
    attention.forward(plan, in, out, options);
    attention.backward(plan, in, out, sent, options);
  });
  stream.synchronize();

  copy(running_sum(arena, {70, 0, 1, 20}), *host.cu_seqlens_q);
  copy(running_sum(arena, {135, 10, 20, 0}), *host.cu_seqlens_kv);
  arena.send(host);
  arena.send(outputs);
  arena.send(gradients);
  graph.replay(stream.handle());
  arena.fetch(outputs);
  arena.fetch(gradients);

  // A head's gain sums its keys' terms, which mostly cancel, so its error is judged against their magnitudes.
  const auto wanted = experimental::reference_gradients(attention, host, outputs, gradients).d_params;
  const std::vector<double> d_gain = elements_of(std::get<Tensor>(gradients.d_params[1].value.held));
  for (std::size_t h = 0; h < 2; ++h) {
    double magnitudes = 0;
    for (std::size_t kv = 0; kv < 135; ++kv) magnitudes += std::abs(wanted[0][h * 135 + kv]) / gain;
    CHECK(std::abs(d_gain[h] - wanted[1][h]) <= accuracy_bound(DType::bf16) * magnitudes);
  }
  gradients.d_params.pop_back();
  CHECK(fault_in(gradients, outputs, attention, host) == no_fault);
}

TEST_CASE("the widest heads have gradients", "[backward]") {
  const auto [head_dim, value_dim] = GENERATE(std::pair{576, 512}, std::pair{192, 128});
  CAPTURE(head_dim, value_dim);
  const Forced forced(head_dim > 256 ? GENERATE(sweeps, "portable backward") : "");
  Arena arena;
  Inputs in = arena.inputs({.q_len = head_dim > 256 ? 70 : 270, .heads = 2, .kv_heads = 1, .dim = head_dim});
  in.v = slice(in.v, 3, 0, value_dim);
  const Attention causal = compile({.mask = "causal"});
  if (head_dim > 448 && is_too_wide_to_train(arena, causal, in)) return;
  CHECK(training_fault(arena, causal, in) == no_fault);
}

}  // namespace maskl::test
