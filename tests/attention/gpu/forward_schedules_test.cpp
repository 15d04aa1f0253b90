// Every forward schedule, forced on small inputs. On a GPU without a named kernel, the cost model picks another.
#include "attention/harness/forced.hpp"
#include "attention/harness/judge.hpp"
#include "attention/harness/layouts.hpp"
#include "maskl/experimental_streams.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

constexpr const char* split_forward = "forward,split";

}  // namespace

TEST_CASE("each forward tile is right, split or whole", "[schedules]") {
  const auto [tile, dim] =
      GENERATE(std::pair{"192 queries", 64}, std::pair{"256 queries", 40}, std::pair{"128 queries", 64},
               std::pair{"64 queries x 128", 32}, std::pair{"64 queries x 64", 64}, std::pair{"64 queries x 64", 128},
               std::pair{"192 queries", 128}, std::pair{"128 queries", 256});
  const std::string split = GENERATE("", ",split");
  CAPTURE(tile, dim, split);
  const Forced forced(tile + split);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 70, .kv_len = 400, .heads = 2, .kv_heads = 1, .dim = dim});
  in.q_offset = align_end;
  CHECK(fault_of(arena, compile({.mask = "causal && (kv < 3 || q - kv < 200)"}), in) == no_fault);
}

TEST_CASE("under a coarse layout, rows may keep nothing until a late tile, or at all", "[schedules]") {
  const auto [tile, dim] = GENERATE(std::pair{"128 queries", 64}, std::pair{"128 queries", 128},
                                    std::pair{"64 queries x 128", 32}, std::pair{"64 queries x 64", 64});
  const float scale = GENERATE(0.125F, -0.125F);
  CAPTURE(tile, dim, scale);
  const Forced forced(tile);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 70, .kv_len = 620, .heads = 1, .dim = dim, .dtype = DType::f16});
  // The last tile towers over those before it.
  for (std::int64_t i = 0; i < dim; ++i) set(in.k, {0, 0, 600, i}, 16 * get(in.k, {0, 0, 600, i}));
  const Tensor layout = arena.zeros(DType::boolean, {5, 10});
  for (const Sizes& block : {Sizes{0, 0}, {0, 1}, {0, 9}, {1, 5}, {1, 9}, {3, 2}, {3, 6}, {3, 7}, {4, 9}})
    set(layout, block, 1);
  in.params = {{"layout", layout}};
  in.q_offset = 0;
  in.scale = scale;
  CHECK(fault_of(arena, compile({.mask = "layout[q // 16, kv // 64] && (q + kv) % 50 != 0"}), in) == no_fault);
}

TEST_CASE("a score's outer factors hold in a tile that towers over those before it", "[schedules][score]") {
  const char* score = GENERATE("softcap(score, 20 * gain[h])", "min(score / gain[h], 30) * -gain[h]");
  CAPTURE(score);
  const Forced forced("128 queries");
  Arena arena;
  Inputs in = arena.inputs({.q_len = 20, .kv_len = 512, .heads = 2, .kv_heads = 1, .dim = 64, .dtype = DType::f16});
  for (std::int64_t key = 128; key < 256; ++key) {
    for (std::int64_t i = 0; i < 64; ++i) set(in.k, {0, 0, key, i}, 8 * get(in.k, {0, 0, key, i}));
  }
  in.params = {{"gain", arena.list({2, -3}, DType::f32)}};
  CHECK(fault_of(arena, compile({.score = score}), in) == no_fault);
}

TEST_CASE("split rows keep scores, sinks, dropout and empty rows", "[schedules][split]") {
  const Forced forced(split_forward);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 20, .kv_len = 420, .heads = 2, .kv_heads = 1, .dim = 64});
  in.q_offset = align_end;
  in.sinks = arena.normal(DType::f32, {2});
  in.dropout = 0.2F;
  in.seed = 5;
  const Attention attention =
      compile({.mask = "q % 7 != 0 && (kv // 128 != 1 || h == 0)", .score = "softcap(score, 4)"});
  CHECK(fault_of(arena, attention, in) == no_fault);
}

TEST_CASE("split rows whose scores are all huge still weigh their parts by their keys", "[schedules]") {
  const Forced forced(split_forward);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 20, .kv_len = 300, .heads = 1, .dim = 64});
  in.params = {{"penalty", arena.filled(DType::f32, {300}, -1e30)}};
  CHECK(fault_of(arena, compile({.score = "score + penalty[kv]"}), in) == no_fault);
}

TEST_CASE("packed and paged batches are split by their lengths", "[schedules]") {
  const Forced forced(GENERATE(split_forward, "split"));
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  CHECK(fault_of(arena, causal, packed(arena, {40, 0, 1, 33, 20}, {700, 25, 300, 33, 0})) == no_fault);
  const Inputs plain = padded(arena, {.q_len = 19, .kv_len = 600, .batch = 2, .heads = 4, .kv_heads = 1}, {600, 130});
  CHECK(fault_of(arena, causal, paged(arena, plain, 16)) == no_fault);
}

TEST_CASE("any group of heads fills a tile, with warps to spare or not", "[schedules]") {
  const auto [heads, queries] = GENERATE(std::pair{7, 12}, std::pair{3, 30}, std::pair{16, 9}, std::pair{5, 40});
  CAPTURE(heads, queries);
  const Forced forced(GENERATE("128 queries", "128 queries,split"));
  Arena arena;
  Inputs in = arena.inputs({.q_len = queries, .kv_len = 300, .heads = heads, .kv_heads = 1});
  in.q_offset = align_end;
  CHECK(fault_of(arena, compile({.mask = "causal"}), in) == no_fault);
}

TEST_CASE("a replayed graph splits its rows anew as their lengths change", "[schedules][graph]") {
  const Forced forced(split_forward);
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  Inputs host = arena.inputs({.q_len = 20, .kv_len = 520, .batch = 2, .heads = 1});
  host.q_offset = align_end;
  host.kv_lens = arena.list({520, 20});
  const Inputs in = arena.send(host);
  const Outputs outputs = poisoned_outputs(arena, host);
  const Outputs out = arena.send(outputs);
  causal.prepare(signature_of(in));
  const experimental::DeviceStream stream(tested_device());
  const experimental::DeviceGraph graph(stream, [&] { causal.forward(in, out, {.stream = stream.handle()}); });
  for (const Sizes& lengths : {Sizes{520, 20}, Sizes{30, 100}, Sizes{260, 400}}) {
    copy(arena.list(lengths), *host.kv_lens);
    arena.send(host);
    graph.replay(stream.handle());
    arena.fetch(outputs);
    CHECK(fault_in(outputs, causal, host) == no_fault);
  }
}

TEST_CASE("with batch_invariant, a row's bits do not depend on how its prompt was cut into chunks", "[schedules]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  Inputs whole = arena.inputs({.q_len = 300, .heads = 2, .kv_heads = 1, .dim = GENERATE(64, 128)});
  // Scores this far apart make rows move their references at different tiles.
  whole.scale = 0.7F;
  const Tensor expected = run(arena, causal, whole, {.batch_invariant = true}).out;
  for (const auto& [first, end] : {std::pair{299, 300}, std::pair{130, 135}, std::pair{57, 290}}) {
    CAPTURE(first, end);
    Inputs chunk = whole;
    chunk.q = slice(whole.q, 2, first, end);
    chunk.k = slice(whole.k, 2, 0, end);
    chunk.v = slice(whole.v, 2, 0, end);
    chunk.q_offset = align_end;
    CHECK(same_bits(run(arena, causal, chunk, {.batch_invariant = true}).out, slice(expected, 2, first, end)));
  }
}

TEST_CASE("a step of 1,024 requests takes at most 64 MiB of scratch", "[schedules][split]") {
  Arena arena;
  const auto shaped = [](std::initializer_list<std::int64_t> shape) {
    return Tensor::view(nullptr, DType::bf16, tested_device(), shape);
  };
  const Inputs in{.q = shaped({8192, 32, 128}),
                  .k = shaped({50000, 8, 64, 128}),
                  .v = shaped({50000, 8, 64, 128}),
                  .q_offset = align_end,
                  .cu_seqlens_q = arena.send(arena.zeros(DType::i32, {1025})),
                  .kv_lens = arena.send(arena.zeros(DType::i32, {1024})),
                  .page_table = arena.send(arena.zeros(DType::i32, {1024, 512}))};
  const Attention causal = compile({.mask = "causal"});
  CHECK(causal.workspace_bytes(in) <= 64 << 20);
  CHECK(causal.workspace_bytes(in, {.batch_invariant = true}) <= 64 << 20);
}

}  // namespace maskl::test
