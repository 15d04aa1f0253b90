// A score's tables get their gradients by a way of their own for each kind of index.
#include "attention/harness/forced.hpp"
#include "attention/harness/layouts.hpp"
#include "attention/harness/narrow_gradients.hpp"
#include "support/catch.hpp"

namespace maskl::test {

TEST_CASE("tables have right gradients by any kind of index, added or not", "[backward][tables]") {
  const char* score =
      GENERATE("score + by_query[h, q] - by_key[h, kv] + 2 * by_distance[h, clamp(kv - q, -20, 9) + 20] + by_head[h]",
               "score + by_pair[h, q, kv] + by_axes[q // 32 - kv // 32 + 4, q % 32 - kv % 32 + 31] + by_key[h, (q * 3 "
               "+ kv) % 50]",
               "score * by_key[h, kv] + by_query[h, q] * by_distance[h, (q - kv) % 30] + by_pair[h, q, kv]");
  const std::string tiles = on_gpu() ? GENERATE("Hopper backward", "portable backward") : "";
  CAPTURE(score, tiles);
  const Forced forced(tiles);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 150, .kv_len = 75, .heads = 2, .kv_heads = 1, .dim = 32, .dtype = DType::f16});
  in.q_offset = 0;
  in.kv_offset = 60;
  const Params all{
      {"by_query", arena.normal(DType::f32, {2, 150})},     {"by_key", arena.normal(DType::f32, {2, 135})},
      {"by_distance", arena.normal(DType::bf16, {2, 30})},  {"by_head", arena.normal(DType::f32, {2})},
      {"by_pair", arena.normal(DType::f16, {2, 150, 135})}, {"by_axes", arena.normal(DType::f32, {9, 63})}};
  std::vector<std::string> names;
  for (const Param& param : all) {
    if (std::string_view(score).find(param.name) == std::string_view::npos) continue;
    in.params.push_back(param);
    names.push_back(param.name);
  }
  // What all of a row's pairs share has a gradient only through the LSE.
  Gradients gradients = poisoned_gradients(arena, in, names);
  gradients.d_lse = arena.uniform(DType::f32, {1, 2, 150}, 1, 3);
  const Attention attention = compile({.mask = "(q + kv) % 11 != 0", .score = score});
  for (const bool deterministic : {false, true}) {
    CAPTURE(deterministic);
    const Outputs outputs = train(arena, attention, in, gradients, {.deterministic = deterministic});
    CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
  }
}

TEST_CASE("a table of pairs gets its gradient in its own dtype, with zeros where nothing reads it",
          "[backward][tables]") {
  const auto [index, sizes] = GENERATE(table<std::string, Sizes>({{"b, h, q, kv", {3, 2, 40, 336}},
                                                                  {"b, h, q, kv", {1, 2, 37, 301}},
                                                                  {"b % 2, kv - 150, q - 3, h", {3, 290, 37, 2}}}));
  const std::string kernel = GENERATE("Hopper backward", "portable backward,split");
  CAPTURE(index, sizes, kernel);
  const Forced forced(kernel);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 37, .kv_len = 290, .batch = 3, .heads = 2, .kv_heads = 1, .dim = 32});
  in.q_offset = 0;
  in.kv_lens = arena.list({290, 0, 133});
  in.params = {{"t", arena.normal(DType::bf16, sizes)}};
  const Attention attention = compile({.mask = "kv < 100 + q || kv > 270", .score = "score + t[" + index + "]"});
  CHECK(training_fault(arena, attention, in, poisoned_narrow_gradients(arena, in, {"t"})) == no_fault);
}

TEST_CASE("tables by query and key have right gradients in a packed batch, and under dropout", "[backward][tables]") {
  const auto [index, sizes] = GENERATE(table<std::string, Sizes>(
      {{"h, q_start + q - q_offset, kv - kv_offset", {4, 75, 72}}, {"h, q // 6 - kv // 6, (q - kv) % 3", {4, 30, 3}}}));
  CAPTURE(index);
  Arena arena;
  Inputs in = packed(arena, {9, 0, 66}, {40, 5, 70});
  in.params = {{"t", arena.normal(DType::f16, sizes)}};
  in.dropout = 0.2F;
  in.seed = 7;
  const Attention attention = compile({.mask = "causal", .score = "score * (1 + 0.2 * t[" + index + "])"});
  CHECK(training_fault(arena, attention, in, poisoned_narrow_gradients(arena, in, {"t"})) == no_fault);
}

TEST_CASE("a table over two axes may be out of range where the mask drops the pair", "[backward][tables]") {
  Arena arena;
  Inputs in = arena.inputs({.q_len = 96, .kv_len = 96, .batch = 2, .heads = 1, .kv_heads = 1, .dim = 32});
  in.params = {{"t", arena.normal(DType::f32, {3, 5})}};
  const Attention attention = compile({.mask = "abs(q // 32 - kv // 32) <= 1 && abs(q % 32 - kv % 32) <= 2",
                                       .score = "score + t[q // 32 - kv // 32 + 1, q % 32 - kv % 32 + 2]"});
  const Gradients gradients = poisoned_gradients(arena, in, {"t"});
  const Outputs outputs = train(arena, attention, in, gradients);
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
}

TEST_CASE("a table of pairs has the right gradient under a mask that reorders tokens", "[backward][tables]") {
  const Forced forced("reorder");
  Arena arena;
  Inputs in = arena.inputs({.q_len = 136, .kv_len = 136, .heads = 1, .kv_heads = 1, .dim = 32});
  in.params = {{"t", arena.normal(DType::bf16, {136, 136})}, {"id", arena.uniform(DType::i32, {136}, 0, 2)}};
  const Attention attention = compile({.mask = "id[q] == id[kv]", .score = "score + t[q, kv]"});
  CHECK(training_fault(arena, attention, in, poisoned_narrow_gradients(arena, in, {"t"})) == no_fault);
}

TEST_CASE("a table with an element for each pair needs no sums in the workspace", "[backward][tables]") {
  Arena arena;
  Inputs in = arena.inputs({.q_len = 256, .kv_len = 256, .batch = 2, .heads = 2, .kv_heads = 2, .dim = 32});
  in.params = {{"t", arena.normal(DType::bf16, {2, 2, 256, 256})}};
  const Forced forced("reorder");
  const Attention attention = compile({.mask = GENERATE("", "(q - kv) % 4 == 0"), .score = "score + t[b, h, q, kv]"});
  const Inputs sent = arena.send(in);
  for (const bool deterministic : {false, true}) {
    const std::size_t fixed = attention.backward_workspace_bytes(sent, {}, {.deterministic = deterministic}) +
                              attention.plan_bytes(sent, {.for_backward = true});
    CHECK(attention.backward_workspace_bytes(sent, {.d_params = {{"t", 0}}}, {.deterministic = deterministic}) <=
          fixed + 1024);
  }
}

TEST_CASE("a narrow table that the score has no use for gets zeros, and no gradient has a third dtype",
          "[backward][tables]") {
  Arena arena;
  Inputs in = arena.inputs({.q_len = 9, .kv_len = 9, .heads = 1, .kv_heads = 1, .dim = 32});
  in.params = {{"t", arena.normal(DType::bf16, {9})}};
  const Attention attention = compile({.score = "score + sign(t[kv])"});
  Gradients gradients = poisoned_narrow_gradients(arena, in, {"t"});
  train(arena, attention, in, gradients);
  CHECK(elements_of(std::get<Tensor>(gradients.d_params[0].value.held)) == std::vector<double>(9, 0));
  gradients.d_params[0].value = arena.filled(DType::f16, {9}, 0);
  CHECK(mentions(error_of([&] { train(arena, attention, in, gradients); }), "d_params[t]"));
}

}  // namespace maskl::test
