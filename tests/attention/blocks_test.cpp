// Block masks, against oracles that are written in C++ and try every pair.
#include <algorithm>
#include <cmath>

#include "attention/harness/judge.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

using Index = std::int64_t;

/// A block mask needs no q, k or v, only their shapes.
Inputs shapes(Index batch, Index heads, Index q_len, Index kv_len) {
  return {.q = Tensor::view(nullptr, DType::bf16, Device::cpu(), {batch, heads, q_len, 64}),
          .k = Tensor::view(nullptr, DType::bf16, Device::cpu(), {batch, heads, kv_len, 64}),
          .q_offset = 0};
}

void check_block_sizes(Arena& arena, const char* mask, const Inputs& in, const Sizes& q_lens, const Sizes& kv_lens,
                       const Oracle& keeps) {
  const Attention attention = compile({.mask = mask});
  for (const auto& [rows, columns] : {std::pair{128, 128}, {16, 24}, {1, 1}, {7, 300}, {5000, 3}}) {
    CAPTURE(mask, rows, columns);
    const BlockMaskOptions options{.block_rows = rows, .block_columns = columns};
    const BlockMask blocks = attention.block_mask(arena.send(in), options);
    CHECK(fault_in(blocks, options, in.q.shape[1], q_lens, kv_lens, keeps) == no_fault);
  }
}

}  // namespace

TEST_CASE("a window's blocks are exact at any block size and offset", "[blocks]") {
  Arena arena;
  Inputs in = shapes(1, 1, 333, 520);
  in.params = {{"w", 290}};
  in.q_offset = 150;
  in.kv_offset = -9;
  check_block_sizes(arena, "window(w)", in, {333}, {520},
                    [](Index, Index, Index i, Index j) { return i + 159 >= j && i + 159 - j < 290; });
}

TEST_CASE("blocks are exact for documents whose ids are not sorted", "[blocks]") {
  Arena arena;
  Sizes ids;
  for (const auto& [id, length] : {std::pair{0, 140}, {5, 3}, {0, 30}, {2, 270}, {5, 57}})
    ids.insert(ids.end(), length, id);
  Inputs in = shapes(1, 1, 500, 500);
  in.params = {{"doc", arena.list(ids)}};
  check_block_sizes(arena, "q>=kv && doc[q]==doc[kv]", in, {500}, {500},
                    [&](Index, Index, Index i, Index j) { return i >= j && ids[i] == ids[j]; });
}

TEST_CASE("blocks are exact where no proof decides them", "[blocks]") {
  Arena arena;
  check_block_sizes(arena, "(q * q + kv * (b + 1)) % 1009 < 900 * h", shapes(2, 3, 140, 150), {140, 140}, {150, 150},
                    [](Index b, Index h, Index i, Index j) { return (i * i + j * (b + 1)) % 1009 < 900 * h; });
}

TEST_CASE("blocks are exact for lists of blocks whose edges fall anywhere in a tile", "[blocks]") {
  Arena arena;
  const Tensor top = arena.uniform(DType::i32, {14, 3}, 0, 9);
  Inputs in = shapes(1, 1, 333, 420);
  in.params = {{"top", top}, {"doc", arena.documents({200, 220})}};
  check_block_sizes(arena, "doc[q] == doc[kv] && kv // 44 in top[q // 24]", in, {333}, {420},
                    [&](Index, Index, Index i, Index j) {
                      const auto lists = [&](Index place) { return std::lround(get(top, {i / 24, place})) == j / 44; };
                      return (i < 200) == (j < 200) && (lists(0) || lists(1) || lists(2));
                    });
}

TEST_CASE("blocks past the end of a packed sequence are empty", "[blocks][packed]") {
  Arena arena;
  const Sizes q_lens{130, 0, 40, 260};
  const Sizes kv_lens{200, 9, 0, 129};
  const Inputs in{.q = Tensor::view(nullptr, DType::bf16, Device::cpu(), {430, 1, 64}),
                  .k = Tensor::view(nullptr, DType::bf16, Device::cpu(), {338, 1, 64}),
                  .params = {{"w", 150}},
                  .q_offset = align_end,
                  .cu_seqlens_q = arena.list({0, 130, 130, 170, 430}),
                  .cu_seqlens_kv = arena.list({0, 200, 209, 209, 338})};
  check_block_sizes(arena, "window(w)", in, q_lens, kv_lens, [&](Index b, Index, Index i, Index j) {
    const Index distance = i + kv_lens[b] - q_lens[b] - j;
    return distance >= 0 && distance < 150;
  });
}

TEST_CASE("a mask that ignores b and h has one plane, and a plan gives the same blocks", "[blocks][plan]") {
  Arena arena;
  const Attention window = compile({.mask = "window(w)"});
  Inputs in = arena.inputs({.q_len = 400, .batch = 2});
  in.params = {{"w", 100}};
  const BlockMask blocks = window.block_mask(arena.send(in));
  CHECK(Sizes{blocks.batch, blocks.heads, blocks.rows, blocks.columns} == Sizes{1, 1, 4, 4});
  CHECK(window.plan(arena.send(in)).block_mask().blocks == blocks.blocks);
}

TEST_CASE("causal documents at a million tokens are decided by proof, but for their partial blocks", "[blocks]") {
  constexpr Index tokens = 1 << 20;
  constexpr Index documents = tokens / 4096;
  Arena arena;
  Inputs in = shapes(1, 1, tokens, tokens);
  in.params = {{"doc", arena.documents(Sizes(documents, 4096))}};
  const BlockMask blocks = compile({.mask = "q>=kv && doc[q]==doc[kv]"})
                               .block_mask(arena.send(in), {.block_rows = 512, .block_columns = 512});
  CHECK(std::ranges::count(blocks.blocks, Block::partial) == documents * 8);
  CHECK(std::ranges::count(blocks.blocks, Block::full) == documents * 28);
  CHECK(blocks.evaluated <= documents * 8);
}

}  // namespace maskl::test
