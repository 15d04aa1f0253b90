// The kernels that gather their keys, forced on small inputs. Without Hopper's, the cost model picks another.
#include <cmath>
#include <string>

#include "attention/harness/forced.hpp"
#include "attention/harness/gradients.hpp"
#include "attention/harness/layouts.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

constexpr const char* one_warp = "gather, 16";
constexpr const char* four_warps = "gather, 64";

/// Lists over `blocks` blocks, with repeats and junk. Every list names block 0, but each seventh, which names none.
Tensor random_lists(Arena& arena, Sizes rows, std::int64_t width, std::int64_t blocks, DType dtype = DType::i32) {
  rows.push_back(width);
  const Tensor lists = arena.uniform(dtype, rows, -blocks / 4 - 1, blocks + blocks / 4);
  Tensor flat{.data = lists.data, .dtype = dtype, .rank = 2, .shape = {1, width}, .strides = {width, 1}};
  for (std::size_t axis = 0; axis + 1 < rows.size(); ++axis) flat.shape[0] *= rows[axis];
  for (std::int64_t row = 0; row < flat.shape[0]; ++row) {
    set(flat, {row, row % width}, 0);
    if (width > 2) set(flat, {row, (row + 1) % width}, dtype == DType::i64 ? 0x1p32 + 1 : 0x1p31 - 1);
    if (row % 7 == 3) fill(select(flat, 0, row), -1);
  }
  return lists;
}

Inputs with_latent_values(Inputs in, std::int64_t value_dim = 512) {
  in.v = slice(in.k, in.k.rank - 1, 0, value_dim);
  return in;
}

}  // namespace

TEST_CASE("a few listed keys of a paged latent cache", "[gather][tiny]") {
  const Forced forced(GENERATE("latent,split", one_warp));
  Arena arena;
  const Inputs plain = padded(arena, {.q_len = 1, .kv_len = 160, .heads = 3, .kv_heads = 1, .dim = 272}, {150});
  Inputs in = paged(arena, plain, 1);
  in.v = slice(GENERATE(false, true) ? in.k : in.v, 3, 0, 128);
  in.params = {{"top", random_lists(arena, {1}, 9, 15)}};
  CHECK(fault_of(arena, compile({.mask = "kv // 10 in top[b] || window(5)"}), in) == no_fault);
}

TEST_CASE("a team of warps shares out a list, however short", "[gather][tiny]") {
  const Forced forced("team");
  Arena arena;
  const Shape shape{.q_len = 2, .kv_len = 400, .batch = 3, .heads = 4, .kv_heads = 1, .dim = 48};
  Inputs in = paged(arena, padded(arena, shape, {400, 0, 30}), 16);
  in.sinks = arena.normal(DType::f32, {4});
  in.params = {{"top", random_lists(arena, {3}, 30, 25)}};
  CHECK(fault_of(arena, compile({.mask = "causal && (kv // 16 in top[b] || window(5))", .score = "score * 3"}), in) ==
        no_fault);
}

TEST_CASE("a few blocks for each head, forward and backward", "[gather][tiny]") {
  const Forced forced("Hopper key-major");
  Arena arena;
  Inputs in = arena.inputs({.q_len = 150, .kv_len = 300, .heads = 1, .dim = 24});
  in.q_offset = align_end;
  in.params = {{"top", random_lists(arena, {300}, 2, 2)}};
  const Attention attention = compile({.mask = "causal && (chunk(160) || kv // 160 in top[q])"});
  const Gradients gradients = poisoned_gradients(arena, in);
  const Outputs outputs = train(arena, attention, in, gradients);
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
}

TEST_CASE("latent attention is right for any rows, lengths and pages, split or whole", "[gather][latent]") {
  const auto [heads, queries, page] = GENERATE(std::tuple{16, 1, 64}, std::tuple{128, 2, 1}, std::tuple{24, 5, 7});
  const std::string split = GENERATE("", ",split");
  const bool is_invariant = split.empty() && GENERATE(false, true);
  CAPTURE(heads, queries, page, split, is_invariant);
  const Forced forced("latent" + split);
  Arena arena;
  const Shape shape{.q_len = queries, .kv_len = 700, .batch = 4, .heads = heads, .kv_heads = 1, .dim = 576};
  Inputs in = paged(arena, padded(arena, shape, {700, 0, 65, 130}), page);
  in.sinks = arena.normal(DType::f32, {heads});
  const Attention causal = compile({.mask = "causal"});
  const Inputs apart = [&] {
    Inputs with_own_values = in;
    with_own_values.v = slice(in.v, 3, 64, 576);
    return with_own_values;
  }();
  for (const Inputs& each : {with_latent_values(in), apart}) {
    CHECK(fault_in(run(arena, causal, each, {.batch_invariant = is_invariant}), causal, each) == no_fault);
  }
}

TEST_CASE("latent attention takes any mask, score, dims and dropout, over many lists", "[gather][latent]") {
  const auto [dim, value_dim, dtype] =
      GENERATE(std::tuple{512, 512, DType::f16}, std::tuple{296, 256, DType::bf16}, std::tuple{448, 384, DType::f16});
  CAPTURE(dim, value_dim);
  const Forced forced("latent");
  Arena arena;
  Inputs in = with_latent_values(
      arena.inputs({.q_len = 150, .kv_len = 260, .batch = 2, .heads = 6, .kv_heads = 2, .dim = dim, .dtype = dtype}),
      value_dim);
  in.q_offset = 90;
  in.kv_offset = -9;
  in.dropout = 0.2F;
  in.seed = 3;
  in.params = {{"slope", arena.normal(DType::f32, {6})}, {"ends", arena.list({-9, 70, 200, 210})}};
  const Attention attention =
      compile({.mask = "segment(ends, q) == segment(ends, kv) && (q + h) % 9 != 0 && kv // 64 != h",
               .score = "softcap(score, 3) + slope[h] * (q - kv) / 64"});
  const bool is_invariant = GENERATE(false, true);
  CHECK(fault_in(run(arena, attention, in, {.batch_invariant = is_invariant}), attention, in) == no_fault);
}

TEST_CASE("lists are sets, whoever shares them and whatever else is kept", "[gather][selection]") {
  struct Case {
    const char* mask;
    Sizes rows;
    std::int64_t width;
    std::int64_t blocks;
  };
  const Case given =
      GENERATE(Case{"kv in top[q]", {300}, 40, 300},
               Case{"causal && (chunk(16) || kv // 16 in top[h // 4, q])", {2, 300}, 5, 19},
               Case{"kv < 2 || window(70) || (kv // n in top[b, q // 6] && (q + h) % 5 != 0)", {2, 50}, 4, 43},
               Case{"count(top[1], 0, kv % 3) > 0 && (kv - kv_offset + 3) // 100 in top[h] && causal", {8}, 3, 4});
  const std::string kernel = GENERATE(one_warp, four_warps, "latent", "team");
  const std::string split = GENERATE("", ",split");
  CAPTURE(given.mask, kernel, split);
  const Forced forced(kernel + split);
  Arena arena;
  const bool is_latent = kernel == "latent";
  Inputs in =
      padded(arena, {.q_len = 14, .kv_len = 290, .batch = 2, .heads = 8, .kv_heads = 2, .dim = is_latent ? 320 : 64},
             {290, 100});
  if (is_latent) in = with_latent_values(in, 256);
  in.kv_offset = -5;
  in.params = {{"top", random_lists(arena, given.rows, given.width, given.blocks, DType::i64)}};
  if (std::string(given.mask).find("// n") != std::string::npos) in.params.push_back({"n", 7});
  const Attention attention = compile({.mask = given.mask});
  const Outputs outputs = run(arena, attention, in);
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK(same_bits(outputs, run(arena, attention, in)));
  CHECK(fault_in(run(arena, attention, in, {.batch_invariant = true}), attention, in) == no_fault);
}

TEST_CASE("repeats are found in lists of any length", "[gather][selection]") {
  const Forced forced(one_warp);
  // Many lists, for the emulator's few SMs, each get a part of a block.
  const auto [width, batch] = GENERATE(std::pair{0, 2}, std::pair{32, 2}, std::pair{33, 2}, std::pair{2048, 2},
                                       std::pair{2049, 2}, std::pair{130, 13}, std::pair{300, 13});
  CAPTURE(width);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 1, .kv_len = 1500, .batch = batch, .heads = 1, .dim = 32, .dtype = DType::f32});
  in.params = {{"top", arena.uniform(DType::i16, {batch, width}, -3, width)}};
  CHECK(fault_of(arena, compile({.mask = "kv in top[b]"}), in) == no_fault);
}

TEST_CASE("a size of blocks that is a parameter may be anything", "[gather][selection]") {
  const Forced forced(one_warp);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 9, .kv_len = 100, .dim = 32});
  in.q_offset = align_end;
  in.kv_offset = -30;
  const Attention attention = compile({.mask = "kv // n in top[q % 9]"});
  const Tensor top = random_lists(arena, {9}, 4, 4);
  for (const std::int64_t size : {std::int64_t{1}, std::int64_t{0}, std::int64_t{-24}, std::int64_t{1} << 40}) {
    CAPTURE(size);
    in.params = {{"n", size}, {"top", top}};
    CHECK(fault_of(arena, attention, in) == no_fault);
  }
}

TEST_CASE("selection in a packed batch keeps scores, sinks, dropout and its sequences apart", "[gather][selection]") {
  const std::string kernel = GENERATE(one_warp, four_warps);
  const Forced forced(kernel + GENERATE("", ",split"));
  Arena arena;
  Inputs in = packed(arena, {50, 0, 1, 19, 3}, {200, 25, 130, 19, 0});
  in.sinks = arena.normal(DType::f32, {4});
  in.dropout = 0.3F;
  in.seed = 1;
  in.params = {{"top", random_lists(arena, {73}, 6, 25)}, {"bias", arena.normal(DType::f32, {4, 9})}};
  const Attention attention = compile(
      {.mask = "causal && kv // 8 in top[q_start + q - q_offset]", .score = "score + bias[h, clamp(q - kv, 0, 8)]"});
  CHECK(fault_of(arena, attention, in) == no_fault);
}

TEST_CASE("selection reads no key that is not listed, in any type and width", "[gather][selection]") {
  const auto [dtype, stored, dim] =
      GENERATE(std::tuple{DType::f16, DType::e4m3, 128}, std::tuple{DType::f32, DType::f32, 40},
               std::tuple{DType::bf16, DType::bf16, 72}, std::tuple{DType::f16, DType::f16, 512});
  CAPTURE(dim);
  const Forced forced(GENERATE(std::string(one_warp), std::string(one_warp) + ",split", std::string("team")));
  Arena arena;
  Inputs in = padded(arena, {.q_len = 2, .kv_len = 120, .heads = 4, .kv_heads = 1, .dim = dim, .dtype = dtype}, {120});
  for (Tensor* cache : {&in.k, &in.v}) {
    *cache = arena.normal(stored, {1, 1, 120, dim});
    fill(slice(*cache, 2, 10, 50), NAN);
  }
  in = paged(arena, in, 16);
  in.params = {{"top", arena.list({11, 0, -1, 5, 7, 11, 9})}};
  CHECK(fault_of(arena, compile({.mask = "kv // 10 in top"}), in) == no_fault);
}

TEST_CASE("key-major order keeps each pair once, forward and backward", "[gather][key_major]") {
  struct Case {
    const char* mask;
    Sizes rows;
    std::int64_t blocks;
  };
  const Case given =
      GENERATE(Case{"causal && (chunk(64) || kv // 64 in top[h, q])", {6, 200}, 4},
               Case{"kv < 2 || window(9) || ((kv + 7) // 80 in top[h // 3, q // 2] && h != 1)", {2, 100}, 3},
               Case{"kv // 32 in top[b, q]", {2, 200}, 7});
  const std::string order = GENERATE("Hopper key-major", "portable key-major", "query-major");
  CAPTURE(given.mask, order);
  const Forced forced(order);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 70, .kv_len = 200, .batch = 2, .heads = 6, .kv_heads = 2, .dim = 40});
  in.q_offset = 130;
  in.q_lens = arena.list({70, 21});
  in.kv_lens = arena.list({200, 150});
  in.params = {{"top", random_lists(arena, given.rows, 3, given.blocks)}};
  const Attention attention = compile({.mask = given.mask});
  const Gradients gradients = poisoned_gradients(arena, in);
  const Outputs outputs = train(arena, attention, in, gradients);
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
  CHECK(same_bits(outputs, run(arena, attention, in)));
}

TEST_CASE("backward over lists keeps scores, their gradients, sinks, dropout and the deterministic mode",
          "[gather][key_major]") {
  const Forced forced(GENERATE("Hopper key-major", "portable key-major", "query-major"));
  Arena arena;
  Inputs in = packed(arena, {45, 0, 6, 19}, {150, 25, 70, 19});
  in.sinks = arena.normal(DType::f32, {4});
  in.dropout = 0.3F;
  in.seed = 1;
  in.params = {{"top", random_lists(arena, {70}, 3, 5)}, {"bias", arena.normal(DType::f32, {4, 9})}};
  const Attention attention = compile({.mask = "causal && (window(3) || kv // 32 in top[q_start + q - q_offset])",
                                       .score = "softcap(score, 5) + bias[h, clamp(q - kv, 0, 8)]"});
  const Gradients gradients = poisoned_gradients(arena, in, {"bias"});
  const Outputs outputs = train(arena, attention, in, gradients, {.deterministic = GENERATE(false, true)});
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
}

TEST_CASE("backward over lists of tokens takes any type and width", "[gather][key_major]") {
  const auto [dtype, dim] =
      GENERATE(std::pair{DType::f32, 24}, std::pair{DType::f16, 128}, std::pair{DType::bf16, 256});
  CAPTURE(dim);
  const Forced forced("query-major");
  Arena arena;
  Inputs in = arena.inputs({.q_len = 5, .kv_len = 150, .heads = 20, .kv_heads = 1, .dim = dim, .dtype = dtype});
  in.q_offset = 0;
  in.params = {{"top", random_lists(arena, {5}, 120, 150)}};
  CHECK(training_fault(arena, compile({.mask = "kv in top[q]"}), in) == no_fault);
}

TEST_CASE("listed keys that all have a huge penalty still get right gradients", "[gather][key_major]") {
  const Forced forced(GENERATE("Hopper key-major", "portable key-major", "query-major"));
  Arena arena;
  Inputs in = arena.inputs({.q_len = 20, .kv_len = 100, .dim = 32});
  in.q_offset = 0;
  in.params = {{"top", random_lists(arena, {20}, 2, 4)}, {"penalty", arena.filled(DType::f32, {100}, -1e30)}};
  CHECK(training_fault(arena, compile({.mask = "kv // 32 in top[q]", .score = "score + penalty[kv]"}), in) == no_fault);
}

TEST_CASE("under batch_invariant, gathered rows have the same bits however they are chunked", "[gather]") {
  const auto [mask, dim] = GENERATE(std::pair{"causal && (window(20) || kv // 4 in top[q])", 64},
                                    std::pair{"causal && (window(20) || kv // 4 in top[q])", 576},
                                    std::pair{"window(150) && top[0, 0] < 99", 576});
  CAPTURE(mask, dim);
  Arena arena;
  Inputs whole = arena.inputs({.q_len = 300, .heads = 4, .kv_heads = 1, .dim = dim});
  if (dim > 512) whole = with_latent_values(whole);
  whole.params = {{"top", random_lists(arena, {300}, 30, 75)}};
  const Attention attention = compile({.mask = mask});
  const Outputs all = run(arena, attention, whole, {.batch_invariant = true});
  for (const auto& [first, end] : {std::pair{0, 70}, {70, 233}, {233, 234}}) {
    Inputs chunk = whole;
    chunk.q = slice(whole.q, 2, first, end);
    chunk.k = slice(whole.k, 2, 0, end);
    chunk.v = slice(whole.v, 2, 0, end);
    chunk.q_offset = align_end;
    CHECK(same_bits(run(arena, attention, chunk, {.batch_invariant = true}).out, slice(all.out, 2, first, end)));
  }
}

}  // namespace maskl::test
