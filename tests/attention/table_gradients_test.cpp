// A score's tables get their gradients by a way of their own for each kind of index.
#include <cmath>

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

TEST_CASE("a table over the axes of an image 16 wide has the right gradient at any offset", "[backward][tables]") {
  const auto [score, kernel] = GENERATE(table<std::string, std::string>(
      {{"score + ", "Hopper backward"}, {"score * ", "128 keys x 64"}, {"score - ", "portable backward,split"}}));
  const Forced forced(kernel);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 90, .kv_len = 140, .batch = 2, .heads = 1, .dim = 32, .dtype = DType::f16});
  in.params = {{"t", arena.normal(DType::f32, {21, 31})}};
  const Attention attention = compile({.score = score + "t[q // 16 - kv // 16 + 10, q % 16 - kv % 16 + 15] / 2"});
  for (const auto& [q_offset, kv_offset] : {std::pair{0, 0}, {48, 16}, {8, 0}, {0, 3}}) {
    CAPTURE(score, kernel, q_offset, kv_offset);
    in.q_offset = q_offset;
    in.kv_offset = kv_offset;
    CHECK(training_fault(arena, attention, in, poisoned_gradients(arena, in, {"t"})) == no_fault);
  }
  // Only the device knows that the first sequence's offsets are multiples of 16, and the second's are not.
  in.q_offset = arena.list({32, 5});
  in.kv_offset = 16;
  CHECK(training_fault(arena, attention, in, poisoned_gradients(arena, in, {"t"})) == no_fault);
}

TEST_CASE("deterministic sums hold any magnitude, and those of a large table take 20 bytes", "[backward][tables]") {
  constexpr std::int64_t length = 150, large = 1 << 15;
  const std::int64_t elements = GENERATE_COPY(length, large);
  CAPTURE(elements);
  Arena arena;
  Inputs in = arena.inputs({.q_len = length, .batch = 3, .heads = 1, .dim = 32});
  const Tensor sizes = arena.zeros(DType::f32, {length});
  for (std::int64_t kv = 0; kv < length; ++kv) set(sizes, {kv}, std::ldexp(1, static_cast<int>(kv * 3 / 2) - 115));
  set(sizes, {0}, 0);
  in.params = {{"t", arena.zeros(DType::f32, {elements})}, {"size", sizes}};
  // Each element has addends of one size, but for the sequences, whose weights for it are 2^40 apart.
  const Attention attention = compile({.score = "score + t[kv] * size[kv] - (kv + b) % 3 * 28"});
  const Gradients first = poisoned_gradients(arena, in, {"t"});
  const Outputs outputs = train(arena, attention, in, first, {.deterministic = true});
  const std::vector<double> wanted = experimental::reference_gradients(attention, in, outputs, first).d_params[0];
  const std::vector<double> found = elements_of(std::get<Tensor>(first.d_params[0].value.held));
  double errors = 0, magnitudes = 0;
  for (std::int64_t kv = 1; kv < length; ++kv) {
    errors += std::pow((found[kv] - wanted[kv]) / get(sizes, {kv}), 2);
    magnitudes += std::pow(wanted[kv] / get(sizes, {kv}), 2);
  }
  CHECK(found[0] == 0);
  CHECK(std::sqrt(errors / magnitudes) <= 2 * accuracy_bound(DType::bf16));

  Gradients again = poisoned_gradients(arena, in, {"t"});
  again.d_out = first.d_out;
  train(arena, attention, in, again, {.deterministic = true});
  CHECK(same_bits(first, again));

  set(first.d_out, {1, 0, 7, 0}, NAN);
  train(arena, attention, in, first, {.deterministic = true});
  CHECK(std::isnan(get(std::get<Tensor>(first.d_params[0].value.held), {2})));

  if (!on_gpu()) return;
  const auto bytes_with = [&](std::int64_t count) {
    in.params[0].value = arena.zeros(DType::f32, {count});
    return attention.backward_workspace_bytes(arena.send(in), {.d_params = {{"t", 0}}}, {.deterministic = true});
  };
  CHECK(bytes_with(2 * large) - bytes_with(large) == 20 * large);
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
