// The C interface's own work: conversions, struct sizes and errors. The examples of docs/c.md compile it as C99.
#include <array>
#include <cmath>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "maskl/maskl.h"
#include "maskl/maskl.hpp"
#include "support/catch.hpp"

namespace {

using Handle = std::unique_ptr<maskl_attention, decltype(&maskl_attention_destroy)>;

template <class Struct>
Struct sized() {
  Struct made{};
  made.size = sizeof made;
  return made;
}

Handle compiled(const char* mask, const char* score = nullptr) {
  const maskl_source source{sizeof source, mask, score, nullptr, 0};
  maskl_attention* attention = nullptr;
  maskl_compile(&source, &attention);
  return {attention, maskl_attention_destroy};
}

maskl_tensor view(const void* data, int32_t dtype, const std::vector<int64_t>& shape) {
  return maskl_view(data, dtype, {}, static_cast<int32_t>(shape.size()), shape.data());
}

maskl_value integer(int64_t value) { return {MASKL_VALUE_INT, 0, value, nullptr}; }
maskl_value real(float value) { return {MASKL_VALUE_FLOAT, value, 0, nullptr}; }

bool says(const char* words) { return std::string(maskl_last_error()->message).find(words) != std::string::npos; }

/// Eight queries and keys, all zero, so that the exponential of a row's LSE counts the keys that it keeps.
struct Problem {
  Problem() {
    inputs.q = inputs.k = inputs.v = &qkv;
    outputs.out = &out;
    outputs.lse = &lse;
  }
  maskl_status run(const Handle& attention, const maskl_run_options* options = nullptr) {
    return maskl_forward(attention.get(), nullptr, &inputs, &outputs, options);
  }
  long kept(int row) const { return std::lround(std::exp(sums[row])); }

  std::array<float, 32> zeros{}, result{};
  std::array<float, 8> sums{};
  maskl_tensor qkv = view(zeros.data(), MASKL_F32, {1, 1, 8, 4});
  maskl_tensor out = view(result.data(), MASKL_F32, {1, 1, 8, 4});
  maskl_tensor lse = view(sums.data(), MASKL_F32, {1, 1, 8});
  maskl_inputs inputs = sized<maskl_inputs>();
  maskl_outputs outputs = sized<maskl_outputs>();
};

}  // namespace

TEST_CASE("the structs keep the layout of the first release") {
  CHECK(sizeof(maskl_tensor) == 120);
  CHECK(sizeof(maskl_value) == 24);
  CHECK(sizeof(maskl_param) == 32);
  CHECK(offsetof(maskl_error, message) == 32);
  CHECK(offsetof(maskl_source, constant_count) == 32);
  CHECK(offsetof(maskl_inputs, cu_seqlens_q) == 120);
  CHECK(offsetof(maskl_inputs, sinks) == 256);
  CHECK(offsetof(maskl_inputs, seed) == 272);
  CHECK(offsetof(maskl_outputs, lse) == 16);
  CHECK(offsetof(maskl_gradients, d_sinks) == 64);
  CHECK(offsetof(maskl_signature, gradients) == 16);
  CHECK(offsetof(maskl_export_options, arch_count) == 16);
  CHECK(offsetof(maskl_run_options, threads) == 36);
}

TEST_CASE("an error has its code, text and span, on its own thread alone") {
  CHECK(compiled("causal", "score + (1") == nullptr);
  CHECK(maskl_last_error()->status == MASKL_ERROR_SYNTAX);
  CHECK(maskl_last_error()->span == MASKL_SPAN_SCORE);
  CHECK(compiled("causal && nope(q)") == nullptr);
  std::thread([] { maskl_compile(nullptr, nullptr); }).join();
  const maskl_error& error = *maskl_last_error();
  CHECK((error.span == MASKL_SPAN_MASK && error.begin == 10 && error.end >= 14));
  CHECK(says("nope"));
}

TEST_CASE("each field of the inputs reaches the call") {
  const Handle attention = compiled("on && window(w)", "score + bias");
  Problem problem;
  const std::array<maskl_param, 3> params{
      {{"on", {MASKL_VALUE_BOOL, 0, 1, nullptr}}, {"w", integer(6)}, {"bias", real(0)}}};
  maskl_inputs& in = problem.inputs;
  in.params = params.data();
  in.param_count = params.size();
  const auto kept = [&](int row) { return problem.run(attention) == MASKL_OK ? problem.kept(row) : -1; };
  CHECK(kept(7) == 6);
  in.q_offset = integer(12);
  in.kv_offset = integer(10);
  CHECK(kept(0) == 3);

  const std::array<int32_t, 2> lengths{2, 5};
  const maskl_tensor q_lens = view(lengths.data(), MASKL_I32, {1});
  const maskl_tensor kv_lens = view(&lengths[1], MASKL_I32, {1});
  in.q_offset = {MASKL_VALUE_END, 0, 0, nullptr};
  in.q_lens = &q_lens;
  in.kv_lens = &kv_lens;
  CHECK(kept(0) == 4);
  in.max_kv_len = integer(4);
  CHECK((kept(0) == -1 && std::string(maskl_last_error()->message).find("max_kv_len") != std::string::npos));
  in.max_kv_len = integer(5);
  in.max_q_len = integer(1);
  CHECK((kept(0) == -1 && std::string(maskl_last_error()->message).find("max_q_len") != std::string::npos));
  in.max_q_len = integer(2);
  const maskl_run_options clearing{sizeof clearing, nullptr, nullptr, 0, MASKL_RUN_CLEAR_UNUSED, 0};
  CHECK((problem.run(attention, &clearing) == MASKL_OK && problem.sums[2] == -INFINITY));
  CHECK(maskl_check(attention.get(), MASKL_CHECK_NO_WAIT) == MASKL_OK);
  CHECK(maskl_plan_check(nullptr, 0) == MASKL_ERROR_ARGUMENT);
  const maskl_tensor sinks = view(problem.zeros.data(), MASKL_F32, {1});
  in.sinks = &sinks;
  CHECK(kept(0) == 5);

  const auto is_refused = [&](auto maskl_inputs::*field, auto value, const char* words) {
    const auto before = std::exchange(in.*field, value);
    const bool refused = problem.run(attention) == MASKL_ERROR_ARGUMENT && says(words);
    in.*field = before;
    return refused;
  };
  CHECK(is_refused(&maskl_inputs::scale, real(NAN), "scale must be finite"));
  CHECK(is_refused(&maskl_inputs::k_scale, real(2), "k_scale is for e4m3"));
  CHECK(is_refused(&maskl_inputs::v_scale, real(2), "v_scale is for e4m3"));
  CHECK(is_refused(&maskl_inputs::cu_seqlens_q, &q_lens, "with cu_seqlens_q"));
  CHECK(is_refused(&maskl_inputs::cu_seqlens_kv, &q_lens, "with cu_seqlens_kv"));
  CHECK(is_refused(&maskl_inputs::page_table, &q_lens, "'page_table' must be"));
  CHECK(is_refused(&maskl_inputs::k, nullptr, "'k' must not be null"));
  CHECK(is_refused(&maskl_inputs::params, nullptr, "'params' must not be null"));
  CHECK(is_refused(&maskl_inputs::scale, maskl_value{0, 2, 0, nullptr}, "its kind is MASKL_VALUE_NONE"));
  CHECK(is_refused(&maskl_inputs::q_offset, real(1), "the kind of 'q_offset'"));
  for (const maskl_tensor& bad :
       {view(nullptr, 256, {1}), view(nullptr, MASKL_F32, std::vector<int64_t>(7, 1)),
        maskl_view(nullptr, MASKL_F32, {}, 2, nullptr), maskl_view(nullptr, MASKL_F32, {256, 0}, 0, nullptr)}) {
    CHECK(is_refused(&maskl_inputs::sinks, &bad, "'sinks'"));
  }
}

TEST_CASE("backward with dropout gives the bits that C++ gives, with a plan and without") {
  // q, k, v and d_out; then out, dq, dk and dv; then lse, d_lse, and one value each for gain, sinks and their
  // gradients.
  std::array<std::array<float, 32>, 14> memory{};
  for (std::size_t i = 0; i < memory.size() * 32; ++i) memory[i / 32][i % 32] = std::sin(static_cast<float>(i * i));
  auto wanted = memory;
  const auto shape = [](int i) {
    return i < 8 ? std::vector<int64_t>{1, 1, 8, 4} : i < 10 ? std::vector<int64_t>{1, 1, 8} : std::vector<int64_t>{1};
  };
  std::vector<maskl::Tensor> cpp;
  std::vector<maskl_tensor> c;
  for (int i = 0; i < 14; ++i) {
    cpp.push_back(maskl::Tensor::view(wanted[i].data(), maskl::DType::f32, {}, shape(i)));
    c.push_back(view(memory[i].data(), MASKL_F32, shape(i)));
  }
  const maskl::Attention judge = maskl::compile({.mask = "causal", .score = "score * gain[h]"});
  const maskl::Inputs in{.q = cpp[0],
                         .k = cpp[1],
                         .v = cpp[2],
                         .params = {{"gain", cpp[10]}},
                         .sinks = cpp[11],
                         .dropout = 0.4F,
                         .seed = 9};
  judge.forward(in, {cpp[4], cpp[8]});
  judge.backward(in, {cpp[4], cpp[8]}, {cpp[3], cpp[9], cpp[5], cpp[6], cpp[7], {{"gain", cpp[12]}}, cpp[13]});

  const Handle attention = compiled("causal", "score * gain[h]");
  const maskl_param gain{"gain", {MASKL_VALUE_TENSOR, 0, 0, &c[10]}};
  const maskl_param d_gain{"gain", {MASKL_VALUE_TENSOR, 0, 0, &c[12]}};
  auto inputs = sized<maskl_inputs>();
  inputs.q = c.data();
  inputs.k = &c[1];
  inputs.v = &c[2];
  inputs.params = &gain;
  inputs.param_count = 1;
  inputs.sinks = &c[11];
  inputs.dropout = 0.4F;
  inputs.seed = integer(9);
  const maskl_outputs outputs{sizeof outputs, &c[4], &c[8]};
  const maskl_gradients gradients{sizeof gradients, &c[3], &c[9], &c[5], &c[6], &c[7], &d_gain, 1, &c[13]};

  const maskl_param name{"gain", {}};
  const maskl_gradients names{sizeof names, nullptr, nullptr, nullptr, nullptr, nullptr, &name, 1, nullptr};
  const maskl_signature forward{sizeof forward, &inputs, nullptr};
  const maskl_signature training{sizeof training, &inputs, &names};
  int32_t is_prepared = 1;
  REQUIRE(maskl_prepare(attention.get(), &forward) == MASKL_OK);
  CHECK((maskl_is_prepared(attention.get(), &training, &is_prepared) == MASKL_OK && is_prepared == 0));
  REQUIRE(maskl_prepare(attention.get(), &training) == MASKL_OK);
  CHECK((maskl_is_prepared(attention.get(), &training, &is_prepared) == MASKL_OK && is_prepared == 1));
  size_t bytes = 0;
  CHECK(maskl_backward_workspace_bytes(attention.get(), &inputs, &names, nullptr, &bytes) == MASKL_OK);
  CHECK(bytes == judge.backward_workspace_bytes(in, {.d_params = {{"gain"}}}));

  auto options = sized<maskl_run_options>();
  maskl_plan* plan = nullptr;
  REQUIRE(maskl_plan_create(attention.get(), &inputs, &options, &plan) == MASKL_OK);
  CHECK(maskl_forward(attention.get(), plan, &inputs, &outputs, nullptr) == MASKL_OK);
  CHECK(maskl_backward(attention.get(), plan, &inputs, &outputs, &gradients, nullptr) == MASKL_ERROR_ARGUMENT);
  maskl_plan_destroy(std::exchange(plan, nullptr));

  options.flags = MASKL_RUN_FOR_BACKWARD | MASKL_RUN_DETERMINISTIC;
  if (GENERATE(true, false)) REQUIRE(maskl_plan_create(attention.get(), &inputs, &options, &plan) == MASKL_OK);
  CHECK(maskl_backward(attention.get(), plan, &inputs, &outputs, &gradients, &options) == MASKL_OK);
  maskl_plan_destroy(plan);
  CHECK(memory == wanted);
}

TEST_CASE("a newer caller's struct serves until it sets a newer field or flag") {
  const Handle attention = compiled("causal");
  Problem problem;
  struct {
    maskl_run_options known;
    uint64_t newer;
  } options{};
  CHECK(problem.run(attention, &options.known) == MASKL_ERROR_ARGUMENT);
  CHECK(says("size field of 'options'"));
  options.known.size = sizeof options;
  CHECK(problem.run(attention, &options.known) == MASKL_OK);
  options.known.flags = 1U << 31;
  CHECK(problem.run(attention, &options.known) == MASKL_ERROR_UNSUPPORTED);
  options.known.flags = 0;
  options.newer = 1;
  CHECK(problem.run(attention, &options.known) == MASKL_ERROR_UNSUPPORTED);
}

TEST_CASE("null handles and results are errors, and destroying null is not") {
  Problem problem;
  size_t bytes = 7;
  CHECK(maskl_plan_bytes(nullptr, &problem.inputs, nullptr, &bytes) == MASKL_ERROR_ARGUMENT);
  CHECK(bytes == 0);
  CHECK(maskl_plan_create(compiled("causal").get(), &problem.inputs, nullptr, nullptr) == MASKL_ERROR_ARGUMENT);
  CHECK(maskl_plan_update(nullptr, nullptr, nullptr) == MASKL_ERROR_ARGUMENT);
  CHECK(maskl_merge(nullptr, nullptr, nullptr, nullptr) == MASKL_ERROR_ARGUMENT);
  maskl_attention_destroy(nullptr);
  maskl_plan_destroy(nullptr);
  maskl_free(nullptr);
}

TEST_CASE("a bundle exported from C keeps its constants, and may be forbidden to compile") {
  const std::array<maskl_param, 3> constants{
      {{"on", {MASKL_VALUE_BOOL, 0, 1, nullptr}}, {"w", integer(3)}, {"bias", real(std::log(2.0F))}}};
  const maskl_source source{sizeof source, "on && window(w)", "score + bias", constants.data(), constants.size()};
  maskl_attention* made = nullptr;
  REQUIRE(maskl_compile(&source, &made) == MASKL_OK);
  const Handle attention(made, maskl_attention_destroy);

  const maskl_tensor like = view(nullptr, MASKL_BF16, {1, 1, 1, 64});
  auto types = sized<maskl_inputs>();
  types.q = types.k = types.v = &like;
  const maskl_signature signature{sizeof signature, &types, nullptr};
  const std::array<const maskl_signature*, 2> twice{&signature, &signature};
  void* bytes = nullptr;
  size_t count = 0;
  CHECK(maskl_export_bundle(attention.get(), nullptr, 0, nullptr, &bytes, &count) == MASKL_ERROR_ARGUMENT);
  const std::array<const char*, 2> archs{"sm_90", "sm_90a"};
  const maskl_export_options options{sizeof options, archs.data(), archs.size()};
  REQUIRE(maskl_export_bundle(attention.get(), twice.data(), twice.size(), &options, &bytes, &count) == MASKL_OK);
  const std::string bundle(static_cast<char*>(bytes), count);
  maskl_free(bytes);
  CHECK(bundle.find(" for sm_90a\n") != std::string::npos);
  CHECK(maskl::load_bundle(bundle).signatures.size() == 1);

  const auto load = [&](uint32_t flags) {
    REQUIRE(maskl_load_bundle(bundle.data(), bundle.size(), flags, &made) == MASKL_OK);
    return Handle(made, maskl_attention_destroy);
  };
  Problem problem;
  CHECK(problem.run(load(MASKL_LOAD_FORBID_COMPILING)) == MASKL_ERROR_UNAVAILABLE);
  CHECK(problem.run(load(0)) == MASKL_OK);
  CHECK(problem.kept(7) == 6);
}

TEST_CASE("a mask's properties follow its scalars, of which a double keeps every bit", "[c]") {
  const Handle attention = compiled("causal && (kv < 4 || q - kv < end - 1.7e9)");
  const maskl_param end{"end", maskl_double(1.7e9 + 3)};
  auto properties = sized<maskl_mask_properties>();
  REQUIRE(maskl_properties(attention.get(), &end, 1, &properties) == MASKL_OK);
  CHECK((properties.looks_ahead == 0 && properties.has_window == 1));
  CHECK((properties.window == 3 && properties.sink_keys == 4));
  REQUIRE(maskl_properties(attention.get(), nullptr, 0, &properties) == MASKL_OK);
  CHECK(properties.has_window == 0);
  properties.size = 0;
  CHECK(maskl_properties(attention.get(), nullptr, 0, &properties) == MASKL_ERROR_ARGUMENT);
}

TEST_CASE("a plan for a capacity is made from sizes, and updated without q, k and v", "[c]") {
  const Handle causal = compiled("causal");
  auto capacity = sized<maskl_capacity>();
  capacity.dtype = MASKL_F32;
  capacity.head_dim = 4;
  capacity.heads = 1;
  capacity.batch = 3;
  capacity.max_q_len = capacity.max_kv_len = 50;
  std::size_t plan_bytes = 0, scratch_bytes = 1;
  CHECK(maskl_plan_bytes_for(causal.get(), &capacity, nullptr, &plan_bytes) == MASKL_OK);
  CHECK(maskl_workspace_bytes_for(causal.get(), &capacity, nullptr, &scratch_bytes) == MASKL_OK);
  CHECK((plan_bytes > 0 && scratch_bytes == 0));
  maskl_plan* plan = nullptr;
  REQUIRE(maskl_plan_create_for(causal.get(), &capacity, nullptr, &plan) == MASKL_OK);

  Problem problem;
  CHECK(maskl_forward(causal.get(), plan, &problem.inputs, &problem.outputs, nullptr) == MASKL_ERROR_ARGUMENT);
  CHECK(says("empty until"));
  const int32_t length = 8;
  const maskl_tensor lengths = view(&length, MASKL_I32, {1});
  auto step = sized<maskl_inputs>();
  step.q_lens = step.kv_lens = &lengths;
  CHECK(maskl_plan_update(plan, &step, nullptr) == MASKL_OK);
  CHECK(maskl_forward(causal.get(), plan, &problem.inputs, &problem.outputs, nullptr) == MASKL_OK);
  CHECK(problem.kept(5) == 6);
  maskl_plan_destroy(plan);
}
