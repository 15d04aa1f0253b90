// Every backward schedule, forced on small inputs. On a GPU without a named kernel, the cost model picks another.
#include "attention/harness/forced.hpp"
#include "attention/harness/gradients.hpp"
#include "attention/harness/layouts.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

constexpr const char* small_tiles = "portable backward";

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
                                    std::pair{small_tiles, 24}, std::pair{"wide backward", 72});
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

TEST_CASE("split key tiles keep scores, sinks, dropout and empty rows", "[schedules][backward][split]") {
  const Forced forced(std::string(GENERATE("128 keys x 64", small_tiles)) + ",split");
  Arena arena;
  Inputs in = arena.inputs({.q_len = 140, .heads = 4, .kv_heads = 1, .dim = 32});
  in.sinks = arena.normal(DType::f32, {4});
  in.dropout = 0.2F;
  in.seed = 5;
  const Attention attention = compile({.mask = "q % 7 != 0 && (q // 64 != h || kv < 5)", .score = "softcap(score, 4)"});
  CHECK(training_fault(arena, attention, in) == no_fault);
}

TEST_CASE("a packed batch's key tiles are split, whatever their sequence's length", "[schedules][backward]") {
  const Forced forced(std::string(GENERATE("128 keys x 64", small_tiles)) + ",split");
  Arena arena;
  const Inputs in = packed(arena, {70, 0, 1, 20}, {140, 25, 30, 0});
  CHECK(training_fault(arena, compile({.mask = "causal"}), in) == no_fault);
}

TEST_CASE("the widest heads have gradients", "[backward]") {
  const auto [head_dim, value_dim] = GENERATE(std::pair{576, 512}, std::pair{192, 128});
  CAPTURE(head_dim, value_dim);
  Arena arena;
  Inputs in = arena.inputs({.q_len = head_dim > 256 ? 70 : 270, .heads = 2, .kv_heads = 1, .dim = head_dim});
  in.v = slice(in.v, 3, 0, value_dim);
  CHECK(training_fault(arena, compile({.mask = "causal"}), in) == no_fault);
}

}  // namespace maskl::test
