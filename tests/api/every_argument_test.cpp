// Each tensor of a call is damaged in each way in turn. The call is refused by name, and has written nothing.
#include <cstring>
#include <functional>

#include "maskl/experimental.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

struct Named {
  const char* name;
  Tensor* tensor;
};

/// A valid call that gives every tensor it can: a training step on a packed batch, or else a step over a paged cache.
class FullCall {
 public:
  explicit FullCall(bool trains) : trains_(trains) {
    const auto floats = [&](std::initializer_list<std::int64_t> shape) { return take(DType::f32, shape); };
    const auto ints = [&](std::initializer_list<std::int64_t> shape) { return take(DType::i32, shape); };
    in = {.q = floats({9, 4, 8}),
          .k = trains ? floats({11, 2, 8}) : take(DType::e4m3, {5, 2, 4, 8}),
          .v = trains ? floats({11, 2, 3}) : take(DType::e4m3, {5, 2, 4, 3}),
          .params = {{"doc", ints({16})}, {"bias", floats({4})}},
          .q_offset = ints({2}),
          .kv_offset = ints({2}),
          .cu_seqlens_q = ints({3}),
          .q_lens = ints({2}),
          .kv_lens = ints({2}),
          .sinks = floats({4}),
          .seed = take(DType::i64, {})};
    outputs = {floats({9, 4, 3}), floats({9, 4})};
    if (trains) {
      in.cu_seqlens_kv = ints({3});
      in.dropout = 0.5F;
      gradients = {floats({9, 4, 3}),  floats({9, 4}),          floats({9, 4, 8}), floats({11, 2, 8}),
                   floats({11, 2, 3}), {{"bias", floats({4})}}, floats({4})};
    } else {
      in.page_table = ints({2, 3});
      in.k_scale = floats({2, 2});
      in.v_scale = floats({2, 2});
    }
    options.workspace = {take(DType::u8, {}).data, memory_.size() - used_};
  }

  std::vector<Named> written() {
    if (!trains_) return {{"out", &outputs.out}, {"lse", &*outputs.lse}};
    return {{"dq", &gradients.dq},
            {"dk", &gradients.dk},
            {"dv", &gradients.dv},
            {"d_params[bias]", held(gradients.d_params[0].value)},
            {"d_sinks", &*gradients.d_sinks}};
  }

  std::vector<Named> all() {
    std::vector<Named> tensors = written();
    tensors.insert(tensors.end(), {{"q", &in.q},
                                   {"k", &in.k},
                                   {"v", &in.v},
                                   {"doc", held(in.params[0].value)},
                                   {"bias", held(in.params[1].value)},
                                   {"q_offset", held(in.q_offset)},
                                   {"kv_offset", held(in.kv_offset)},
                                   {"cu_seqlens_q", &*in.cu_seqlens_q},
                                   {"q_lens", &*in.q_lens},
                                   {"kv_lens", &*in.kv_lens},
                                   {"sinks", &*in.sinks},
                                   {"seed", held(*in.seed)}});
    if (trains_) {
      tensors.insert(tensors.end(), {{"cu_seqlens_kv", &*in.cu_seqlens_kv},
                                     {"out", &outputs.out},
                                     {"lse", &*outputs.lse},
                                     {"d_out", &gradients.d_out},
                                     {"d_lse", &*gradients.d_lse}});
    } else {
      tensors.insert(tensors.end(),
                     {{"page_table", &*in.page_table}, {"k_scale", held(*in.k_scale)}, {"v_scale", held(*in.v_scale)}});
    }
    return tensors;
  }

  void run() const {
    trains_ ? attention().backward(in, outputs, gradients, options) : attention().forward(in, outputs, options);
  }

  /// The message of the refusal.
  std::string refusal() {
    std::memset(memory_.data(), 1, memory_.size());
    const std::vector<char> before = memory_;
    const Error error = error_of([&] { run(); });
    CAPTURE(error.what());
    CHECK((error.code() >= ErrorCode::type && error.code() <= ErrorCode::argument));
    CHECK(std::memcmp(memory_.data(), before.data(), before.size()) == 0);
    return error.what();
  }

  static const Attention& attention() {
    static const Attention compiled = compile({.mask = "doc[q // 2] == doc[kv // 2]", .score = "score + bias[h]"});
    return compiled;
  }

  Inputs in;
  Outputs outputs;
  Gradients gradients;
  RunOptions options;

 private:
  static Tensor* held(auto& value) { return &std::get<Tensor>(value.held); }

  /// Each view is aligned as a workspace must be, and has room for any other.
  Tensor take(DType dtype, std::initializer_list<std::int64_t> shape) {
    used_ += 2048;
    used_ -= reinterpret_cast<std::uintptr_t>(memory_.data() + used_) % 256;
    return Tensor::view(memory_.data() + used_, dtype, Device::cpu(), shape);
  }

  bool trains_;
  std::vector<char> memory_ = std::vector<char>(1 << 17);
  std::size_t used_ = 0;
};

bool has(const std::string& text, const std::string& words) { return text.find(words) != std::string::npos; }

bool can_run() {
  const bool found = experimental::environment().cpu.found;
  if (!found) WARN("there is no CPU back end");
  return found;
}

}  // namespace

TEST_CASE("every tensor's pointer, device, dtype, rank, sizes and strides are checked", "[api]") {
  if (!can_run()) return;
  const bool trains = GENERATE(false, true);
  CHECK_NOTHROW(FullCall(trains).run());
  struct Damage {
    const char* what;
    /// False if this tensor cannot be damaged so.
    std::function<bool(Tensor&)> apply;
  };
  const std::vector<Damage> damages{
      {"null", [](Tensor& t) { return t.data = nullptr, true; }},
      {"misaligned", [](Tensor& t) { return t.data = static_cast<char*>(t.data) + 1, size_of(t.dtype) > 1; }},
      {"on a GPU", [](Tensor& t) { return t.device = Device::cuda(), true; }},
      {"on no device", [](Tensor& t) { return t.device.kind = static_cast<Device::Kind>(9), true; }},
      {"another dtype", [](Tensor& t) { return t.dtype = t.dtype == DType::e4m3 ? DType::i8 : DType::e4m3, true; }},
      {"no dtype", [](Tensor& t) { return t.dtype = static_cast<DType>(99), true; }},
      {"one more axis", [](Tensor& t) { return t.shape[t.rank++] = 2, true; }},
      {"a negative rank", [](Tensor& t) { return t.rank = -1, true; }},
      {"a huge rank", [](Tensor& t) { return t.rank = 1 << 20, true; }},
      {"a negative size", [](Tensor& t) { return t.shape[0] = INT64_MIN, t.rank > 0; }},
      {"a huge size", [](Tensor& t) { return t.shape[0] = INT64_MAX, t.rank > 0; }},
      {"a huge stride", [](Tensor& t) { return t.strides[0] = INT64_MIN, t.rank > 0; }},
  };
  for (std::size_t i = 0; i < FullCall(trains).all().size(); ++i) {
    for (const auto& [what, apply] : damages) {
      FullCall call(trains);
      const auto [name, tensor] = call.all()[i];
      if (!apply(*tensor)) continue;
      const std::string message = call.refusal();
      CAPTURE(trains, name, what, message);
      // An e4m3 k is valid, and then v is at fault. So is an e4m3 q, and then out is.
      CHECK((has(message, name) || has(message, "is not a dtype") || has(message, "a device is") ||
             has(message, "'v' must hold e4m3") || has(message, "'out' must hold bf16")));
    }
  }
}

TEST_CASE("nothing that a call writes may lie on another of its tensors", "[api]") {
  if (!can_run()) return;
  const bool trains = GENERATE(false, true);
  const std::size_t outputs = FullCall(trains).written().size();
  for (std::size_t other = 0; other < FullCall(trains).all().size(); ++other) {
    // The last is the workspace.
    for (std::size_t written = 0; written <= outputs; ++written) {
      if (written == other && written < outputs) continue;
      FullCall call(trains);
      const auto [name, tensor] = call.all()[other];
      (written < outputs ? call.written()[written].tensor->data : call.options.workspace.data) = tensor->data;
      const std::string message = call.refusal();
      CAPTURE(trains, written, name, message);
      CHECK(has(message, "must not share memory"));
      CHECK(has(message, written < outputs ? name : "'workspace'"));
    }
  }
}

TEST_CASE("a workspace must be there, aligned and large enough, and a plan in it is not an output", "[api]") {
  if (!can_run()) return;
  FullCall call(GENERATE(false, true));
  const Workspace whole = call.options.workspace;
  call.options.workspace = {nullptr, whole.bytes};
  CHECK(has(call.refusal(), "not null"));
  call.options.workspace = {static_cast<char*>(whole.data) + 8, whole.bytes - 8};
  CHECK(has(call.refusal(), "aligned to 256 bytes"));
  call.options.workspace = {whole.data, FullCall::attention().plan_bytes(call.in) - 1};
  CHECK(has(call.refusal(), "the workspace must have"));

  FullCall planned(false);
  const Plan plan = FullCall::attention().plan(planned.in, planned.options);
  planned.outputs.out.data = planned.options.workspace.data;
  CHECK(mentions(error_of([&] { FullCall::attention().forward(plan, planned.in, planned.outputs); }),
                 "'plan' must not share memory with 'out'"));
}

}  // namespace maskl::test
