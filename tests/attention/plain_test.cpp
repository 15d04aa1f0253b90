// Forward passes on [batch, heads, length, dim] tensors. Tests share expressions, because a GPU compiles each one.
#include <cmath>
#include <thread>

#include "attention/harness/judge.hpp"
#include "support/catch.hpp"

namespace maskl::test {

TEST_CASE("causal attention is accurate in each dtype and dim, at lengths around a tile's edge", "[plain]") {
  const Attention causal = compile({.mask = "causal"});
  const DType dtype = GENERATE(DType::bf16, DType::f16, DType::f32);
  const std::int64_t dim = GENERATE(128, 64);

  for (const std::int64_t length : {1, 17, 127, 128, 129, 700}) {
    CAPTURE(name_of(dtype), dim, length);
    Arena arena;
    CHECK(fault_of(arena, causal, arena.inputs({.q_len = length, .batch = 2, .dim = dim, .dtype = dtype})) == no_fault);
  }
}

TEST_CASE("without a mask every pair is kept, whatever the two lengths", "[plain]") {
  const Attention dense = compile({});
  for (const auto& [q_len, kv_len] : {std::pair{128, 128}, {256, 512}, {300, 1}, {33, 1000}, {513, 127}, {129, 129}}) {
    CAPTURE(q_len, kv_len);
    Arena arena;
    CHECK(fault_of(arena, dense, arena.inputs({.q_len = q_len, .kv_len = kv_len})) == no_fault);
  }
}

TEST_CASE("documents are attended apart at 10,521 tokens", "[plain]") {
  Arena arena;
  Inputs in = arena.inputs({.q_len = 10521, .heads = 2, .kv_heads = 1});
  in.params = {{"doc", arena.documents({1, 126, 1, 3000, 129, 5, 900, 4096, 263, 2000})}};
  CHECK(fault_of(arena, compile({.mask = "q>=kv && doc[q]==doc[kv]"}), in) == no_fault);
}

TEST_CASE("query heads share key heads in any ratio", "[plain]") {
  const Attention causal = compile({.mask = "causal"});
  for (const auto& [heads, kv_heads] : {std::pair{8, 2}, {6, 2}, {7, 1}, {3, 3}}) {
    CAPTURE(heads, kv_heads);
    Arena arena;
    CHECK(fault_of(arena, causal, arena.inputs({.q_len = 150, .batch = 3, .heads = heads, .kv_heads = kv_heads})) ==
          no_fault);
  }
}

TEST_CASE("a batch with more tiles than a device has cores is done whole", "[plain]") {
  Arena arena;
  const Inputs in = arena.inputs({.q_len = 260, .batch = 13, .heads = 12, .kv_heads = 4, .dim = 64});
  CHECK(fault_of(arena, compile({.mask = "causal"}), in) == no_fault);
}

TEST_CASE("rows that keep no key give 0 and an LSE of -inf", "[plain]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  Inputs in = arena.inputs({.q_len = 500, .kv_len = 200});
  in.q_offset = align_end;
  const Outputs outputs = run(arena, causal, in);
  CHECK(get(*outputs.lse, {0, 1, 299}) == -INFINITY);
  CHECK(std::isfinite(get(*outputs.lse, {0, 1, 300})));
  CHECK(fault_in(outputs, causal, in) == no_fault);

  in.q_offset = -500;
  CHECK(fault_of(arena, causal, in) == no_fault);
  CHECK(fault_of(arena, causal, arena.inputs({.q_len = 130, .kv_len = 0})) == no_fault);
}

TEST_CASE("offsets are numbers, device scalars, one per sequence, or the end", "[plain]") {
  Arena arena;
  const Attention window = compile({.mask = "window(w)"});
  Inputs in = arena.inputs({.q_len = 140, .kv_len = 400, .batch = 3});
  in.params = {{"w", 100}};
  const std::pair<Offset, Offset> offsets[] = {{77, 0},
                                               {align_end, 1000},
                                               {-20, -90},
                                               {arena.scalar(131), 0},
                                               {arena.list({0, 260, 55}, DType::i64), arena.list({3})},
                                               {align_end, arena.list({5, -7, 1 << 29})}};
  for (const auto& offset : offsets) {
    CAPTURE(&offset - offsets);
    std::tie(in.q_offset, in.kv_offset) = offset;
    CHECK(fault_of(arena, window, in) == no_fault);
  }
}

TEST_CASE("strided views give the bits that contiguous tensors give", "[plain]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const Inputs contiguous = arena.inputs({.q_len = 190, .batch = 2, .heads = 3});
  const Tensor qkv = arena.zeros(DType::bf16, {2, 190, 3, 3, 128});
  const auto part = [&](std::int64_t index, const Tensor& values) {
    const Tensor view = select(qkv, 2, index).transposed(1, 2);
    copy(values, view);
    return view;
  };
  const Inputs strided{.q = part(0, contiguous.q), .k = part(1, contiguous.k), .v = part(2, contiguous.v)};
  const Tensor wide = arena.filled(DType::bf16, {2, 190, 3, 192}, 7);
  const Outputs outputs{slice(wide, 3, 64, 192).transposed(1, 2),
                        arena.zeros(DType::f32, {2, 190, 3}).transposed(1, 2)};
  causal.forward(arena.send(strided), arena.send(outputs));
  arena.fetch(outputs);
  CHECK(same_bits(outputs, run(arena, causal, contiguous)));
  CHECK(same_bits(slice(wide, 3, 0, 64), arena.filled(DType::bf16, {2, 190, 3, 64}, 7)));
}

TEST_CASE("keys and values may be shared by a batch through a stride of 0", "[plain]") {
  Arena arena;
  Inputs in = arena.inputs({.batch = 3});
  in.k.strides[0] = in.v.strides[0] = 0;
  CHECK(fault_of(arena, compile({.mask = "causal"}), in) == no_fault);
}

TEST_CASE("the scale may be any finite number, and the LSE is optional", "[plain]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  Inputs in = arena.inputs({});
  for (const float scale : {0.02F, 0.0F, -0.1F}) {
    CAPTURE(scale);
    in.scale = scale;
    const Outputs outputs{poisoned_outputs(arena, in).out};
    causal.forward(arena.send(in), arena.send(outputs));
    arena.fetch(outputs);
    CHECK(fault_in(outputs, causal, in) == no_fault);
  }
}

TEST_CASE("logits may leap by any amount from one tile to the next, in either direction", "[plain][score]") {
  const Source source = GENERATE(Source{}, Source{.mask = "kv % 300 != q", .score = "score + 1"});
  const Attention attention = compile(source);
  // From within the softmax's headroom, past what f16 and f32 can hold, to where rounding a logit would show.
  for (const double leap : {4, 9, 14, 100, 512}) {
    CAPTURE(source.score, leap);
    Arena arena;
    Inputs in = arena.inputs({.q_len = 70, .kv_len = 700, .heads = 1, .dim = 64, .dtype = DType::f16});
    in.scale = 0.125;
    in.q_offset = 0;
    for (std::int64_t row = 0; row < 70; ++row) set(in.q, {0, 0, row, 0}, row < 32 ? 8 : row % 3 == 0 ? -8 : 0);
    for (std::int64_t key = 0; key < 700; ++key) {
      const std::int64_t level = 2 - key / 200;
      set(in.k, {0, 0, key, 0}, leap * static_cast<double>(level));
    }
    CHECK(fault_of(arena, attention, in) == no_fault);
  }
}

TEST_CASE("a score reads scalars, heads and tables", "[plain][score]") {
  Arena arena;
  Inputs in = arena.inputs({.q_len = 257, .kv_len = 300, .batch = 2});
  in.q_offset = 0;
  in.params = {
      {"cap", 20.0}, {"slope", arena.filled(DType::f32, {2}, 0.03)}, {"bias", arena.normal(DType::bf16, {2, 2, 65})}};
  const char* score = "softcap(score, cap) + alibi(slope[h]) + bias[b, h, clamp(q - kv, -32, 32) + 32]";
  CHECK(fault_of(arena, compile({.mask = "band(200, 20)", .score = score}), in) == no_fault);
}

TEST_CASE("a masked pair's score never matters, and scores of -inf keep nothing", "[plain][score]") {
  Arena arena;
  const char* score = "score + log(float(q - kv)) + (q % 50 == 7 ? -inf : 0.0)";
  CHECK(fault_of(arena, compile({.mask = "causal", .score = score}), arena.inputs({.q_len = 300})) == no_fault);
}

TEST_CASE("count, segment and in work in a mask and in a score", "[plain][score]") {
  Arena arena;
  Inputs in = arena.inputs({.q_len = 600, .batch = 2});
  in.params = {{"tok", arena.uniform(DType::i64, {2, 600}, 0, 150)},
               {"offsets", arena.list({0, 100, 130, 512})},
               {"top", arena.uniform(DType::i16, {2, 10, 3}, 0, 9)}};
  const Source source{.mask = "def doc(i) = count(tok[b], 0, i - 1); doc(q) == doc(kv) || kv // 64 in top[h, q // 64]",
                      .score = "score + 0.5 * segment(offsets, kv) - 0.25 * count(tok[b], 1, kv)"};
  CHECK(fault_of(arena, compile(source), in) == no_fault);
}

TEST_CASE("forward is bitwise repeatable, with any number of threads", "[plain]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const Inputs in = arena.inputs({.q_len = 600, .heads = 4});
  const Outputs first = run(arena, causal, in);
  for (const int threads : {0, 1, 3}) CHECK(same_bits(first, run(arena, causal, in, {.threads = threads})));
}

TEST_CASE("a plan serves many calls, and other scores", "[plain][plan]") {
  Arena arena;
  const Attention window = compile({.mask = "window(w)"});
  Inputs in = arena.inputs({.q_len = 400});
  in.params = {{"w", 70}};
  Inputs shapes = in;
  shapes.q.data = shapes.k.data = shapes.v.data = nullptr;
  const Plan plan = window.plan(arena.send(shapes));

  const auto fault_with_plan = [&](const Attention& attention) {
    in.q = arena.normal(DType::bf16, {1, 2, 400, 128});
    const Outputs outputs = poisoned_outputs(arena, in);
    attention.forward(plan, arena.send(in), arena.send(outputs));
    arena.fetch(outputs);
    return fault_in(outputs, attention, in);
  };
  CHECK(fault_with_plan(window) == no_fault);
  CHECK(fault_with_plan(window) == no_fault);
  in.params.push_back({"boost", 1.25});
  CHECK(fault_with_plan(compile({.mask = "window(w)", .score = "score * boost"})) == no_fault);
}

TEST_CASE("updating a plan follows new contents, addresses and offsets", "[plain][plan]") {
  Arena arena;
  const Attention documents = compile({.mask = "q>=kv && doc[q]==doc[kv]"});
  const Tensor doc = arena.documents({300, 400});
  Inputs in = arena.inputs({.q_len = 500, .kv_len = 700});
  in.q_offset = 0;
  in.params = {{"doc", doc}};
  Plan plan = documents.plan(arena.send(in));
  const auto fault_with_plan = [&] {
    const Outputs outputs = poisoned_outputs(arena, in);
    documents.forward(plan, arena.send(in), arena.send(outputs));
    arena.fetch(outputs);
    return fault_in(outputs, documents, in);
  };
  CHECK(fault_with_plan() == no_fault);

  copy(arena.documents({10, 20, 640, 30}), doc);
  arena.send(doc);
  plan.update();
  CHECK(fault_with_plan() == no_fault);

  in.params = {{"doc", arena.documents({128, 128, 444})}};
  in.q_offset = 200;
  plan.update(arena.send(in));
  CHECK(fault_with_plan() == no_fault);
}

TEST_CASE("a workspace of the size asked for needs no set-up, and is not overrun", "[plain][plan]") {
  Arena arena;
  const Attention documents = compile({.mask = "q>=kv && doc[q]==doc[kv]"});
  Inputs in = arena.inputs({.q_len = GENERATE(3, 500), .kv_len = 500});
  in.params = {{"doc", arena.documents({100, 400})}};
  in.q_offset = align_end;
  const std::size_t bytes = documents.plan_bytes(arena.send(in)) + documents.workspace_bytes(arena.send(in));
  const std::int64_t size = static_cast<std::int64_t>(bytes) + 1024;
  const Tensor memory = arena.filled(DType::u8, {size}, 0xa5);
  void* data = arena.send(memory).data;
  auto room = static_cast<std::size_t>(size);
  REQUIRE(std::align(256, bytes, data, room) != nullptr);

  CHECK(fault_in(run(arena, documents, in, {.workspace = {data, bytes}}), documents, in) == no_fault);
  arena.fetch({memory});
  const auto spare = static_cast<std::int64_t>(room - bytes);
  CHECK(same_bits(slice(memory, 0, size - spare, size), arena.filled(DType::u8, {spare}, 0xa5)));
}

TEST_CASE("threads share an attention and a plan", "[plain][plan]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const Inputs in = arena.inputs({.q_len = 300});
  const Inputs sent = arena.send(in);
  const Plan plan = causal.plan(sent);
  std::vector<Outputs> results;
  {
    std::vector<std::jthread> threads;
    for (int i = 0; i < 4; ++i) {
      results.push_back(poisoned_outputs(arena, in));
      threads.emplace_back([&, outputs = arena.send(results.back())] {
        for (int call = 0; call < 5; ++call) causal.forward(plan, sent, outputs);
      });
    }
  }
  const Outputs alone = run(arena, causal, in);
  for (const Outputs& outputs : results) {
    arena.fetch(outputs);
    CHECK(same_bits(outputs, alone));
  }
}

TEST_CASE("after prepare, no length, batch size or value compiles anything", "[plain][plan]") {
  Arena arena;
  const Attention window = compile({.mask = "window(w)"});
  window.prepare({.device = tested_device(), .params = {{"w"}}});
  const experimental::Counters before = experimental::counters();
  for (const std::int64_t q_len : {1, 9, 100, 333}) {
    Inputs in = arena.inputs({.q_len = q_len, .kv_len = 2 * q_len + 300, .batch = 1 + q_len % 3});
    in.params = {{"w", q_len + 5}};
    in.q_offset = align_end;
    CHECK(fault_of(arena, window, in) == no_fault);
  }
  CHECK(experimental::counters().compilations == before.compilations);
  CHECK(experimental::counters().disk_hits == before.disk_hits);
}

}  // namespace maskl::test
