// Masks that select keys by lists, which the CPU gathers.
#include <cfloat>
#include <cmath>

#include "attention/harness/gradients.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

struct Selecting {
  const char* mask;
  Sizes shape;  ///< Of the lists.
  std::int64_t greatest;
  DType dtype = DType::i32;
};

/// Lists are unsorted, and have repeats, -1 and entries past the keys.
Inputs selecting(Arena& arena, const Selecting& form) {
  Inputs in =
      arena.inputs({.q_len = 70, .kv_len = 200, .batch = 2, .heads = 2, .kv_heads = 1, .dim = 8, .dtype = DType::f32});
  in.q_offset = align_end;
  in.kv_lens = arena.list({200, 77});
  in.params = {{"top", arena.uniform(form.dtype, form.shape, -1, form.greatest)}};
  return in;
}

}  // namespace

TEST_CASE("listed keys count once, forward and backward, with any number of threads", "[lists]") {
  const Selecting form =
      GENERATE(Selecting{"causal && kv in top[b, q]", {2, 200, 90}, 210}, Selecting{"kv in top", {30}, 210, DType::i64},
               Selecting{"kv // 7 in top[h, q // 3] || window(20) || kv < 2", {2, 70, 4}, 30, DType::i8},
               Selecting{"(kv + 5) // 100 in top[q // 48] && (q + kv) % 5 != 0", {5, 2}, 2},
               Selecting{"kv in top[q] || q == kv", {200, 0}, 0});
  CAPTURE(form.mask);
  Arena arena;
  const Inputs in = selecting(arena, form);
  const Attention attention = compile({.mask = form.mask});
  const Gradients first = poisoned_gradients(arena, in);
  const Outputs outputs = train(arena, attention, in, first, {.threads = 1});
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK(fault_in(first, outputs, attention, in) == no_fault);
  Gradients again = poisoned_gradients(arena, in);
  again.d_out = first.d_out;
  CHECK(same_bits(outputs, train(arena, attention, in, again, {.threads = 5})));
  CHECK(same_bits(first, again));
}

TEST_CASE("gathered keys take scores, their gradients, sinks, dropout and penalties", "[lists]") {
  const char* mask = GENERATE("kv in top[q] || window(3)", "kv // 4 in top[q // 20]");
  CAPTURE(mask);
  Arena arena;
  Inputs in = selecting(arena, {mask, {200, 24}, 60});
  const Tensor penalty = arena.zeros(DType::f32, {200});
  fill(slice(penalty, 0, 140, 150), -FLT_MAX);
  in.params.push_back({"bias", arena.normal(DType::f32, {2, 200})});
  in.params.push_back({"penalty", penalty});
  if (GENERATE(false, true)) in.sinks = arena.normal(DType::f32, {2});
  in.dropout = 0.25;
  in.seed = 3;
  const Attention attention = compile({.mask = mask, .score = "softcap(score, 5) + bias[h, abs(q - kv)] + penalty[q]"});
  CHECK(fault_of(arena, attention, in) == no_fault);
  CHECK(training_fault(arena, attention, in, poisoned_gradients(arena, in, {"bias"})) == no_fault);
}

TEST_CASE("lists pick keys from pages, and no others are read", "[lists][paged]") {
  Arena arena;
  Inputs in{.q = arena.normal(DType::bf16, {1, 2, 1, 16}),
            .k = arena.filled(DType::bf16, {4, 1, 8, 16}, NAN),
            .v = arena.filled(DType::bf16, {4, 1, 8, 16}, NAN),
            .params = {{"top", arena.list({2, -1, 0, 2})}},
            .q_offset = align_end,
            .kv_lens = arena.list({21}),
            .page_table = lifted(arena.list({3, 0, 1}))};
  for (const int page : {1, 3}) {
    for (const Tensor& cache : {in.k, in.v}) copy(arena.normal(DType::bf16, {1, 8, 16}), select(cache, 0, page));
  }
  CHECK(fault_of(arena, compile({.mask = "kv // 8 in top"}), in) == no_fault);
}

// As tiles, this would search 2^36 pairs.
TEST_CASE("lists cost what they hold, not queries times keys", "[lists]") {
  constexpr std::int64_t length = 1 << 18;
  Arena arena;
  Inputs in = arena.inputs({.q_len = length, .heads = 1, .dim = 1, .dtype = DType::f32});
  const Tensor top = arena.uniform(DType::i32, {length, 1}, 0, length - 1);
  in.params = {{"top", top}};
  const Outputs outputs = train(arena, compile({.mask = "kv in top[q]"}), in, poisoned_gradients(arena, in));
  for (std::int64_t row = 0; row < length; row += 9973) {
    CHECK(get(outputs.out, {0, 0, row}) == get(in.v, {0, 0, static_cast<std::int64_t>(get(top, {row}))}));
  }
}

}  // namespace maskl::test
