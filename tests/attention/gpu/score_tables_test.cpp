// The ways in which a score's tables reach a tile of the forward kernels.
#include "attention/harness/faults.hpp"
#include "attention/harness/forced.hpp"
#include "attention/harness/gradients.hpp"
#include "attention/harness/judge.hpp"
#include "attention/harness/layouts.hpp"
#include "attention/harness/ledger.hpp"
#include "support/catch.hpp"

namespace maskl::test {

TEST_CASE("a table of pairs is right in every tile, dtype and packing of heads", "[tables]") {
  const auto [tile, dim, dtype, heads] = GENERATE(
      std::tuple{"192 queries", 64, DType::bf16, 4}, std::tuple{"192 queries", 32, DType::f32, 1},
      std::tuple{"256 queries", 64, DType::f16, 7}, std::tuple{"64 queries x 64", 32, DType::f32, 2},
      std::tuple{"128 queries,split", 128, DType::bf16, 3}, std::tuple{"64 queries x 32", 256, DType::bf16, 1});
  CAPTURE(tile, dim, name_of(dtype), heads);
  const Forced forced(tile);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 50, .kv_len = 400, .batch = 2, .heads = heads, .kv_heads = 1, .dim = dim});
  in.q_offset = align_end;
  in.params = {{"t", arena.normal(dtype, {2, heads, 400, 400})}};
  CHECK(fault_of(arena, compile({.mask = "causal", .score = "score + t[b, h, q, kv]"}), in) == no_fault);
}

TEST_CASE("a table of pairs is right whether or not its layout lets it come in tiles", "[tables][tile]") {
  Arena arena;
  Inputs in = arena.inputs({.q_len = 40, .kv_len = 140, .dim = 64});
  const Tensor wide = arena.normal(DType::bf16, {2, 200, 200});
  const Attention attention = compile({.score = "score * 0.5 - t[1 - h, q, kv]"});
  for (const auto& [table, q_offset, kv_offset] : {std::tuple{wide, 3, 8},
                                                   {wide, -9, 0},
                                                   {wide, 0, 3},
                                                   {slice(wide, 2, 1, 200), 0, 0},
                                                   {slice(wide, 2, 0, 141), 0, 0},
                                                   {wide.transposed(1, 2), 0, 0}}) {
    CAPTURE(q_offset, kv_offset, table.shape[2], table.strides[2]);
    in.q_offset = q_offset;
    in.kv_offset = kv_offset;
    in.params = {{"t", table}};
    CHECK(fault_of(arena, attention, in) == no_fault);
  }
}

TEST_CASE("a table of pairs is right from a copy, whatever its axes and strides", "[tables][tile]") {
  const Forced forced("copy,128 keys x 64");
  Arena arena;
  Inputs in = arena.inputs({.q_len = 45, .kv_len = 131, .batch = 2, .heads = 3, .kv_heads = 1, .dim = 64});
  in.q_offset = 0;
  const Tensor heads_last = arena.normal(DType::bf16, {131, 45, 3});
  Tensor broadcast = arena.normal(DType::f32, {2, 3, 45, 131});
  broadcast.strides[0] = 0;
  for (const auto& [read, table] : {std::pair{"t[kv, q, h]", heads_last},
                                    {"t[b, h, q, kv]", broadcast},
                                    {"t[h, q, kv]", heads_last.transposed(0, 2)}}) {
    CAPTURE(read);
    in.params = {{"t", table}};
    const Attention attention = compile({.score = std::string("score + ") + read});
    if (table.dtype == DType::f32) {
      CHECK(fault_of(arena, attention, in) == no_fault);
      continue;
    }
    const Gradients gradients = poisoned_gradients(arena, in, {"t"});
    const Outputs outputs = train(arena, attention, in, gradients);
    CHECK(fault_in(outputs, attention, in) == no_fault);
    CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
  }
}

TEST_CASE("a table of pairs is read in place with a workspace, or without room for a copy", "[tables][tile]") {
  const Forced forced("copy");
  Arena arena;
  Inputs in = arena.inputs({.q_len = 45, .kv_len = 131, .heads = 1, .dim = 64});
  in.q_offset = 0;
  constexpr std::size_t table_bytes = std::size_t{2} * 301 * 301;
  in.params = {{"t", arena.normal(DType::bf16, {301, 301})}};
  const Attention attention = compile({.score = "score + t[q, kv]"});
  const auto ledger = std::make_shared<Ledger>(arena);
  ledger->largest_given = table_bytes - 1;
  const Inputs sent = arena.send(in);
  const Workspace workspace = workspace_of(arena, attention.plan_bytes(sent) + attention.workspace_bytes(sent));

  CHECK(fault_in(run(arena, attention, in, {.workspace = workspace, .allocator = ledger}), attention, in) == no_fault);
  CHECK(ledger->largest_asked == 0);
  CHECK(fault_in(run(arena, attention, in, {.allocator = ledger}), attention, in) == no_fault);
  CHECK(ledger->largest_asked >= table_bytes);
  CHECK(ledger->held.empty());
}

TEST_CASE("a table of pairs that counts from each sequence's first token serves a packed batch", "[tables]") {
  Arena arena;
  Inputs in = packed(arena, {30, 0, 70}, {150, 9, 70});
  in.params = {{"t", arena.normal(DType::f32, {3, 72, 152})}};
  CHECK(fault_of(arena, compile({.mask = "causal", .score = "score + t[b, q - q_offset, kv - kv_offset]"}), in) ==
        no_fault);
}

TEST_CASE("tables by distance are right in any spelling", "[tables]") {
  const char* score = GENERATE("score + t[h, clamp(kv - q, -40, 40) + 40] + t[0, bucket[q + n - kv]]",
                               "t[h, (2 * q - 2 * kv) % 81] + 0.01 * bucket[n]",
                               "softcap(score * t[h, min(abs(q - kv), 80)], 9) + sin(score) + cos(score) * erf(score) "
                               "+ log1p(bucket[kv + n - q])");
  CAPTURE(score);
  Arena arena;
  Inputs in = arena.inputs({.q_len = 70, .kv_len = 270, .dim = 64});
  in.q_offset = 11;
  in.params = {
      {"t", arena.normal(DType::f32, {2, 81})}, {"bucket", arena.uniform(DType::i32, {700}, 0, 80)}, {"n", 300}};
  CHECK(fault_of(arena, compile({.score = score}), in) == no_fault);
}

}  // namespace maskl::test
