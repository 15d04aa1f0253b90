// Any dims and strides.
#include <cmath>

#include "attention/harness/gradients.hpp"
#include "support/catch.hpp"

namespace maskl::test {

namespace {

struct Dims {
  DType dtype;
  std::int64_t head;
  std::int64_t value = head;
};

Inputs inputs_of(Arena& arena, Dims dims, std::int64_t q_len, DType kv_dtype) {
  return {.q = arena.normal(dims.dtype, {1, 2, q_len, dims.head}),
          .k = arena.normal(kv_dtype, {1, 1, 270, dims.head}),
          .v = arena.normal(kv_dtype, {1, 1, 270, dims.value}),
          .q_offset = align_end};
}

/// Decoding, prefill and, where there is one, backward. The band leaves tiles of every kind.
void check_dims(Dims dims) {
  CAPTURE(name_of(dims.dtype), dims.head, dims.value);
  const Attention band = compile({.mask = "band(200, 3)"});
  for (const std::int64_t q_len : {3, 150}) {
    CAPTURE(q_len);
    Arena arena;
    CHECK(fault_of(arena, band, inputs_of(arena, dims, q_len, dims.dtype)) == no_fault);
  }
  if (on_gpu() && std::max(dims.head, dims.value) > 256) return;
  Arena arena;
  CHECK(training_fault(arena, band, inputs_of(arena, dims, 150, dims.dtype)) == no_fault);
}

}  // namespace

TEST_CASE("any head dim and value dim are accurate in f32", "[dims]") {
  for (const auto& [head, value] : {std::pair{1, 1}, {7, 33}, {80, 5}, {300, 192}})
    check_dims({DType::f32, head, value});
}

TEST_CASE("narrow heads are accurate", "[dims]") {
  for (const Dims dims : {Dims{DType::f16, 16},
                          {DType::bf16, 32},
                          {DType::bf16, 72},
                          {DType::f16, 80},
                          {DType::bf16, 96},
                          {DType::f16, 20, 100}}) {
    check_dims(dims);
  }
}

TEST_CASE("wide heads are accurate", "[dims]") {
  for (const Dims dims : {Dims{DType::bf16, 192, 128},
                          {DType::f16, 168},
                          {DType::bf16, 64, 200},
                          {DType::f16, 256},
                          {DType::bf16, 264},
                          {DType::f16, 512},
                          {DType::bf16, 576, 512}}) {
    check_dims(dims);
  }
}

TEST_CASE("every multiple of 8 up to 256 is accurate", "[.][every_dim]") {
  for (std::int64_t dim = 8; dim <= 256; dim += 8) check_dims({DType::f16, dim, dim % 24 == 0 ? 264 - dim : dim});
}

TEST_CASE("e4m3 keys and values take any dims, and any queries", "[dims][fp8]") {
  const Attention causal = compile({.mask = "causal"});
  for (const Dims dims : {Dims{DType::f16, 80, 64}, {DType::bf16, 192, 256}, {DType::f32, 24}}) {
    for (const std::int64_t q_len : {3, 70}) {
      CAPTURE(name_of(dims.dtype), dims.head, q_len);
      Arena arena;
      CHECK(fault_of(arena, causal, inputs_of(arena, dims, q_len, DType::e4m3)) == no_fault);
    }
  }
}

TEST_CASE("tensors may start and step off any alignment, and what lies between their rows is left alone", "[dims]") {
  Arena arena;
  const Attention causal = compile({.mask = "causal"});
  const auto inside = [](const Tensor& wide) { return slice(wide, 3, 1, 129); };
  const auto random = [&] { return inside(arena.normal(DType::bf16, {2, 2, 70, 131})); };
  const Inputs in{.q = random(), .k = random(), .v = random(), .q_offset = 0, .q_lens = arena.list({70, 9})};
  const Tensor wide = arena.filled(DType::bf16, {2, 2, 70, 131}, NAN);
  const Outputs outputs{inside(wide)};
  causal.forward(arena.send(in), arena.send(outputs));
  arena.fetch(outputs);
  CHECK(fault_in(outputs, causal, in) == no_fault);
  CHECK(same_bits(slice(wide, 3, 129, 131), arena.filled(DType::bf16, {2, 2, 70, 2}, NAN)));
  CHECK(training_fault(arena, causal, in, {.d_out = random(), .dq = random(), .dk = random(), .dv = random()}) ==
        no_fault);
}

TEST_CASE("the dim may be strided, and strides negative", "[dims]") {
  const Attention causal = compile({.mask = "causal"});
  const DType dtype = GENERATE(DType::f32, DType::f16);
  Arena arena;
  const auto backwards = [](const Tensor& tensor) {
    Tensor view = slice(tensor, 2, 99, 199);
    view.strides[2] = -view.strides[2];
    return view;
  };
  const auto dim_major = [&] { return arena.normal(dtype, {1, 2, 24, 100}).transposed(2, 3); };
  const Inputs in{.q = dim_major(), .k = backwards(arena.normal(dtype, {1, 2, 100, 24})), .v = backwards(dim_major())};
  const Outputs outputs{backwards(dim_major())};
  causal.forward(arena.send(in), arena.send(outputs));
  arena.fetch(outputs);
  CHECK(fault_in(outputs, causal, in) == no_fault);
}

TEST_CASE("f32 stays within its bound over 2^18 keys, and under a soft cap", "[dims][score][large]") {
  Arena arena;
  const Shape long_rows{.q_len = GENERATE(1, 5), .kv_len = 1 << 18, .heads = 1, .dim = 4, .dtype = DType::f32};
  CHECK(fault_of(arena, compile({}), arena.inputs(long_rows)) == no_fault);
  CHECK(fault_of(arena, compile({.score = "softcap(score, 50)"}), arena.inputs({.q_len = 70, .dtype = DType::f32})) ==
        no_fault);
}

TEST_CASE("a kept NaN reaches its own row and no other", "[plain][score]") {
  Arena arena;
  const Attention attention = compile({.mask = "causal", .score = "q == 20 && kv == 3 ? score * inf * 0.0 : score"});
  const Outputs outputs = run(arena, attention, arena.inputs({.q_len = 40, .heads = 1}));
  for (std::int64_t row = 0; row < 40; ++row) CHECK(std::isnan(get(outputs.out, {0, 0, row, 5})) == (row == 20));
}

}  // namespace maskl::test
