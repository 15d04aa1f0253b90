// A score's tables get their gradients by a way of their own for each kind of index.
#include "attention/harness/forced.hpp"
#include "attention/harness/gradients.hpp"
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

}  // namespace maskl::test
