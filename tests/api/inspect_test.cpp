// The reference, which judges every back end, against values worked out by hand; and the rest of the introspection.
#include <cmath>

#include "maskl/experimental.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

using experimental::reference;

template <class Element>
Tensor view(const std::vector<Element>& data, std::initializer_list<std::int64_t> shape) {
  return Tensor::view(data.data(), std::is_same_v<Element, float> ? DType::f32 : DType::i32, Device::cpu(), shape);
}

const std::vector<float> queries{1, 2, 3};
const std::vector<float> keys{0, 1, -1, 2};
const std::vector<float> values{10, 20, 30, 40};

/// The mean of `of`, weighted by the softmax of `logits`.
double attended(const std::vector<double>& logits, const std::vector<double>& of) {
  double sum = 0;
  double total = 0;
  for (std::size_t i = 0; i < logits.size(); ++i) {
    sum += std::exp(logits[i]) * of[i];
    total += std::exp(logits[i]);
  }
  return sum / total;
}

Approx exactly(double value) { return Approx(value).epsilon(1e-12); }

}  // namespace

TEST_CASE("the reference applies the scale, the score, the mask and the sink", "[reference]") {
  const Attention attention = compile({.mask = "causal", .score = "score + kv"});
  Inputs in{.q = view(queries, {1, 1, 3, 1}), .k = view(keys, {1, 1, 4, 1}), .v = view(values, {1, 1, 4, 1})};
  in.scale = 0.5F;
  in.q_offset = 0;
  in.kv_offset = 1;
  auto rows = reference(attention, in, {{0, 0, 0}, {0, 0, 2}});
  CHECK(rows[0].out[0] == 0);
  CHECK(rows[0].lse == -INFINITY);
  CHECK(rows[1].out[0] == exactly(attended({1, 3.5}, {10, 20})));
  CHECK(rows[1].lse == exactly(std::log(std::exp(1) + std::exp(3.5))));

  const std::vector<float> sink{2};
  in.sinks = view(sink, {1});
  rows = reference(attention, in, {{0, 0, 0}, {0, 0, 2}});
  CHECK(rows[0].lse == exactly(2));
  CHECK(rows[1].out[0] == exactly(attended({1, 3.5, 2}, {10, 20, 0})));
  CHECK(mentions(error_of([&] { reference(attention, in, {{0, 0, 3}}); }), "no row 3"));
}

TEST_CASE("the reference finds the tokens of packed and paged sequences, and the key head of a group", "[reference]") {
  const Attention causal = compile({.mask = "causal"});
  const std::vector<int> q_starts{0, 1, 3};
  const std::vector<int> kv_starts{0, 1, 4};
  Inputs in{
      .q = view(queries, {3, 1, 1}), .k = view(keys, {4, 1, 1}), .v = view(values, {4, 1, 1}), .q_offset = align_end};
  in.cu_seqlens_q = view(q_starts, {3});
  in.cu_seqlens_kv = view(kv_starts, {3});
  CHECK(reference(causal, in, {{1, 0, 0}})[0].out[0] == exactly(attended({2, -2}, {20, 30})));

  const std::vector<int> pages{0, 0, 1, 0};
  const std::vector<int> lengths{1, 3};
  in.k = view(keys, {2, 1, 2, 1});
  in.v = view(values, {2, 1, 2, 1});
  in.cu_seqlens_kv.reset();
  in.kv_lens = view(lengths, {2});
  in.page_table = view(pages, {2, 2});
  CHECK(reference(causal, in, {{1, 0, 1}})[0].out[0] == exactly(attended({-3, 6, 0}, {30, 40, 10})));

  const Inputs grouped{
      .q = view(values, {1, 4, 1, 1}), .k = view(keys, {1, 2, 2, 1}), .v = view(values, {1, 2, 2, 1}), .q_offset = 0};
  CHECK(reference(causal, grouped, {{0, 1, 0}})[0].out[0] == exactly(10));
  CHECK(reference(causal, grouped, {{0, 2, 0}})[0].out[0] == exactly(30));
}

TEST_CASE("an attention lists its parameters, and constants are not among them", "[api]") {
  const Attention attention =
      compile({.mask = "window(w) && t[b, kv] < n", .score = "score * t[0, q] * gain", .constants = {{"n", 4}}});
  std::string listed;
  for (const Parameter& parameter : attention.parameters()) {
    listed += parameter.type.name + std::to_string(parameter.type.rank) + (parameter.in_mask ? "m" : "") +
              (parameter.in_score ? "s " : " ");
  }
  CHECK(listed == "gain0s t2ms w0m ");
  CHECK(error_of([] { compile({.mask = "q >= "}); }).span().has_value());
}

TEST_CASE("a signature names the types of a call, and prepare checks one", "[api]") {
  const Inputs in{.q = view(queries, {1, 1, 1, 2}),
                  .k = view(keys, {1, 1, 1, 2}),
                  .v = view(values, {1, 1, 1, 4}),
                  .params = {{"flag", true}, {"t", view(keys, {4})}}};
  const Signature expected{
      {}, DType::f32, 2, 4, DType::f32, false, {{"flag", DType::boolean}, {"t", DType::f32, 1, true}}};
  CHECK(signature_of(in) == expected);
  const Attention window = compile({.mask = "window(w)"});
  CHECK(error_of([&] { window.prepare({}); }).code() == ErrorCode::binding);
  CHECK(mentions(error_of([&] { window.prepare({.params = {{"w", DType::i16}}}); }), "bool, i64 or f32; got i16"));
  CHECK(mentions(error_of([&] { window.prepare({.head_dim = 0, .params = {{"w"}}}); }), "head_dim"));
}

TEST_CASE("describe and emit show the simplified program", "[api]") {
  const Attention attention = compile({.mask = "!(q < kv) && true && segment(starts, q) == segment(starts, kv)"});
  const experimental::Description description = experimental::describe(attention);
  CHECK(description.mask == experimental::describe(compile({.mask = description.mask})).mask);
  CHECK(description.mask.find("true") == std::string::npos);
  CHECK(description.score.empty());
  CHECK(!description.rewrites.empty());
  const std::string listing = experimental::emit(attention, {.format = experimental::Format::ir});
  CHECK(listing.find("# mask, token table 0") != std::string::npos);
  CHECK(listing.find("# a tile may keep") != std::string::npos);

  const auto emit_llvm = [&] { return experimental::emit(attention, {.format = experimental::Format::llvm}); };
  if (experimental::environment().cpu.found) {
    CHECK(emit_llvm().find("<16 x i32>") != std::string::npos);
  } else {
    CHECK(error_of(emit_llvm).code() == ErrorCode::unavailable);
  }
}

TEST_CASE("convert rounds to the narrower type, and refuses ints", "[api]") {
  const std::vector<double> wide{1.00390625, -3};
  std::vector<std::uint16_t> narrow(2);
  experimental::convert(wide.data(), DType::f64, narrow.data(), DType::bf16, 2);
  CHECK(narrow == std::vector<std::uint16_t>{0x3f80, 0xc040});
  CHECK(
      mentions(error_of([&] { experimental::convert(wide.data(), DType::i64, narrow.data(), DType::f16, 2); }), "i64"));
}

}  // namespace maskl::test
