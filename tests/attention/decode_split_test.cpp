// However decoding cuts a batch's keys into parts, every key counts once.
#include "attention/harness/judge.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

/// One query for each sequence, at its last key. In f32, even one key too many or too few shows.
Inputs decoding(Arena& arena, const Sizes& kv_lens, std::int64_t heads, std::int64_t dim) {
  Sizes starts{0};
  for (const std::int64_t length : kv_lens) starts.push_back(starts.back() + length);
  Sizes query_starts;
  for (std::int64_t b = 0; b <= std::ssize(kv_lens); ++b) query_starts.push_back(b);
  return {.q = arena.normal(DType::f32, {std::ssize(kv_lens), heads, dim}),
          .k = arena.normal(DType::f32, {starts.back(), heads, dim}),
          .v = arena.normal(DType::f32, {starts.back(), heads, dim}),
          .q_offset = align_end,
          .cu_seqlens_q = arena.list(query_starts),
          .cu_seqlens_kv = arena.list(starts)};
}

}  // namespace

TEST_CASE("so many key heads that each gets only a few long parts of unequal length", "[decode][large]") {
  Arena arena;
  CHECK(fault_of(arena, compile({.mask = "causal"}), decoding(arena, {5000, 3, 4500}, 128, 8)) == no_fault);
}

TEST_CASE("one long sequence among many short ones has far more partial results than they", "[decode]") {
  Sizes kv_lens(70, 2);
  kv_lens[33] = 9000;
  for (const int dim : {24, 136}) {
    CAPTURE(dim);
    Arena arena;
    CHECK(fault_of(arena, compile({.mask = "causal"}), decoding(arena, kv_lens, 1, dim)) == no_fault);
  }
}

}  // namespace maskl::test
