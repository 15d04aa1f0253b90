// Inputs that have broken attention kernels before. Those about caches are in serving_test.cpp.
#include "attention/harness/judge.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

/// Counts what came from the disk too, which an earlier run of the tests may have filled.
std::int64_t kernels_made() { return experimental::counters().compilations + experimental::counters().disk_hits; }

}  // namespace

TEST_CASE("rows past the end do not leak through a score that grows with distance", "[pitfalls]") {
  const Attention attention = compile({.mask = "causal", .score = "score + (q - kv)"});
  for (const std::int64_t length : {257, 1025}) {
    Arena arena;
    CHECK(fault_of(arena, attention, arena.inputs({.q_len = length, .dim = 64})) == no_fault);
  }
}

TEST_CASE("each of four queries keeps its own share of 2^20 keys", "[pitfalls][decode][large]") {
  constexpr std::int64_t keys = 1 << 20;
  Arena arena;
  Inputs in{.q = arena.normal(DType::bf16, {1, 8, 4, 64}),
            .k = arena.zeros(DType::bf16, {1, 1, keys, 64}),
            .v = arena.zeros(DType::bf16, {1, 1, keys, 64})};
  const std::int64_t offset = GENERATE(0, keys - 4);
  in.q_offset = offset != 0 ? Offset(align_end) : Offset(0);
  // Every logit is 0, so column d of a row is 1 / its number of keys if it keeps key offset + d.
  for (std::int64_t d = 0; d < 4; ++d) set(in.v, {0, 0, offset + d, d}, 1);
  const Outputs outputs = run(arena, compile({.mask = "causal"}), in);
  for (std::int64_t row = 0; row < 4; ++row) {
    for (std::int64_t d = 0; d < 4; ++d) {
      const double share = get(outputs.out, {0, 7, row, d}) * static_cast<double>(row + 1 + offset);
      CHECK(share == Approx(d <= row ? 1 : 0).epsilon(4e-3));
    }
  }
}

TEST_CASE("the last row of a table with more than 2^31 elements is read", "[pitfalls][large]") {
  constexpr std::int64_t side = 46400;
  Arena arena;
  Inputs in = arena.inputs({.q_len = 1, .kv_len = side, .heads = 1, .dim = 64});
  const Tensor member = arena.zeros(DType::boolean, {1, side, side});
  set(member, {0, side - 1, side - 3}, 1);
  in.params = {{"member", member}};
  in.q_offset = side - 1;
  CHECK(same_bits(run(arena, compile({.mask = "member[b, q, kv]"}), in).out, slice(in.v, 2, side - 3, side - 2)));
}

TEST_CASE("a call leaves nothing behind for the next", "[pitfalls]") {
  Arena arena;
  const Attention tree = compile({.mask = "tree[q, kv]"});
  const Inputs plain = arena.inputs({.q_len = 260});
  for (int round = 0; round < 2; ++round) {
    Inputs in = plain;
    in.params = {{"tree", arena.uniform(DType::boolean, {260, 260}, 0, 1)}};
    CHECK(fault_of(arena, tree, in) == no_fault);
    CHECK(fault_of(arena, compile({.mask = "causal"}), plain) == no_fault);
  }
}

TEST_CASE("a plan for other shapes is an error that names both", "[pitfalls]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  Inputs large = arena.inputs({.q_len = 128, .kv_len = 256});
  large.q_offset = 0;
  const Plan plan = causal.plan(arena.send(large));
  const Inputs small = arena.inputs({.q_len = 2, .kv_len = 2});
  const Error error =
      error_of([&] { causal.forward(plan, arena.send(small), arena.send(poisoned_outputs(arena, small))); });
  CHECK(error.code() == ErrorCode::argument);
  CHECK(mentions(error, "128 x 256"));
  CHECK(mentions(error, "2 x 2"));
}

TEST_CASE("lengths are not baked into code", "[pitfalls]") {
  Arena arena;
  const Attention attention = compile({.mask = "q - q_len >= kv - kv_len"});
  CHECK(fault_of(arena, attention, arena.inputs({.q_len = 100, .kv_len = 300})) == no_fault);
  attention.prepare({.device = tested_device()});
  const std::int64_t made = kernels_made();
  CHECK(fault_of(arena, attention, arena.inputs({.q_len = 7, .kv_len = 513})) == no_fault);
  CHECK(kernels_made() == made);
}

TEST_CASE("nearby lengths share their kernels", "[pitfalls]") {
  const Attention band = compile({.mask = "abs(q - kv) <= 256"});
  std::int64_t made = 0;
  for (std::int64_t length = 1000; length <= 1020; length += 4) {
    Arena arena;
    CHECK(fault_of(arena, band, arena.inputs({.q_len = length, .heads = 1})) == no_fault);
    if (length == 1000) made = kernels_made();
  }
  CHECK(kernels_made() == made);
}

TEST_CASE("planning a band takes nothing like length-squared memory", "[pitfalls]") {
  constexpr std::int64_t length = 1 << 20;
  const Tensor shaped = Tensor::view(nullptr, DType::bf16, tested_device(), {1, 1, length, 128});
  const Inputs in{.q = shaped, .k = shaped, .v = shaped};
  const Attention band = compile({.mask = "abs(q - kv) <= 256"});
  CHECK(band.plan_bytes(in) + band.workspace_bytes(in) < length * length / 4096);
}

TEST_CASE("a relative bias needs no tuning, even with large heads", "[pitfalls][score]") {
  const Attention attention = compile({.score = "score + bias[h, clamp(kv - q, -128, 128) + 128]"});
  Arena arena;
  Inputs in = arena.inputs({.q_len = 300, .dim = GENERATE(64, 256)});
  in.params = {{"bias", arena.normal(DType::f32, {2, 257})}};
  CHECK(fault_of(arena, attention, in) == no_fault);
}

TEST_CASE("one causal query at offset 0 sees the first value alone", "[pitfalls]") {
  Arena arena;
  Inputs in = arena.inputs({.q_len = 1, .kv_len = 100});
  in.q_offset = 0;
  CHECK(same_bits(run(arena, compile({.mask = "causal"}), in).out, slice(in.v, 2, 0, 1)));
}

}  // namespace maskl::test
