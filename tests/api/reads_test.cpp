// Which texts need a q_offset, which reads are refused, and which outputs overlap.
#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "maskl/experimental.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

Tensor shaped(std::int64_t length) { return Tensor::view(nullptr, DType::f32, Device::cpu(), {1, 2, length, 8}); }

/// Binds t and u to 0, 1, ..., 19, `wide` to 20 x 20 zeros and `short` to 5 x 20.
Inputs inputs_for(const Attention& attention, std::int64_t q_len, std::int64_t kv_len) {
  static const std::vector<std::int32_t> zeros(400);
  static std::vector<std::int32_t> counting(20);
  std::iota(counting.begin(), counting.end(), 0);
  Inputs in{.q = shaped(q_len), .k = shaped(kv_len), .v = shaped(kv_len)};
  for (const Parameter& parameter : attention.parameters()) {
    const std::string& name = parameter.type.name;
    in.params.push_back({name, name.size() == 1 ? Tensor::view(counting.data(), DType::i32, Device::cpu(), {20})
                                                : Tensor::view(zeros.data(), DType::i32, Device::cpu(),
                                                               {name == "wide" ? 20 : 5, 20})});
  }
  return in;
}

}  // namespace

TEST_CASE("only text that relates the positions needs a q_offset", "[api]") {
  const auto check = [](const char* mask) {
    const Attention attention = compile({.mask = mask});
    experimental::check_inputs(attention, inputs_for(attention, 5, 20));
  };
  for (const char* mask :
       {"causal", "window(3)", "chunk(4)", "t[q] == t[kv]", "t[q - kv] > 0", "wide[q, kv]", "kv < q_offset",
        "float(q) * 0.5 > kv", "segment(t, q) == segment(t, kv)", "kv in wide[q]", "causal && kv_len > q_len"}) {
    CAPTURE(mask);
    CHECK(mentions(error_of([&] { check(mask); }), "q_offset"));
  }
  for (const char* mask :
       {"kv < 7", "q < 3 && kv < 7", "t[q] == u[kv]", "kv < t[q]", "short[q, kv]", "q - q_len >= kv - kv_len",
        "q - q_offset >= kv", "q - kv + kv_len - q_len >= 0", "hash(q, kv) % 2 == 0"}) {
    CAPTURE(mask);
    CHECK_NOTHROW(check(mask));
  }
}

TEST_CASE("a read out of range is refused unless something else decides the pair", "[api]") {
  const auto blocks = [](const char* mask) {
    const Attention attention = compile({.mask = mask});
    attention.block_mask(inputs_for(attention, 30, 30));
  };
  for (const char* mask : {"t[kv + 0 * q] > 0", "t[q - kv] > 0", "t[-21] > 0", "t[t[kv % 20] + 1] > 0",
                           "short[q // 5, 0]", "3 in short[q // 5]", "kv <= 20 && t[kv] > 0", "count(t, 3, kv) > 0",
                           "t[kv + 1] > 0 && u[kv + 1] > 0", "short[h + 4, kv // 2]"}) {
    CAPTURE(mask);
    CHECK(error_of([&] { blocks(mask); }).code() == ErrorCode::bad_read);
  }
  for (const char* mask :
       {"kv < len(t) && t[kv] > 0", "kv >= 20 || t[kv] > 0", "(kv < 20 ? t[kv] : 1) > 0", "(kv < 20) * t[kv] > 0",
        "window(20) && t[q - kv] > 0", "t[kv // 2 - 20] > 0", "count(t, 3, 1000) > kv", "short[q // 6, t[kv % 20]]"}) {
    CAPTURE(mask);
    CHECK_NOTHROW(blocks(mask));
  }
}

TEST_CASE("a strided output is refused exactly when it shares a byte with an input", "[api]") {
  if (!experimental::environment().cpu.found) return;
  std::mt19937 engine(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp): tests repeat
  std::vector<float> memory(400);
  const Attention attention = compile({});
  const auto some_view = [&](std::set<const float*>& elements) {
    const auto below = [&](int end) { return static_cast<std::int64_t>(engine() % end); };
    const std::int64_t step = 1 + below(3), row = 2 * step + below(12), sign = below(2) * 2 - 1;
    const float* first = memory.data() + 100 + below(30);
    for (int i = 0; i < 6; ++i) elements.insert(first + i / 2 * row * sign + i % 2 * step);
    return Tensor::view(first, DType::f32, Device::cpu(), {1, 1, 3, 2}, {0, 0, row * sign, step});
  };
  const Tensor apart = Tensor::view(memory.data(), DType::f32, Device::cpu(), {1, 1, 3, 2});
  for (int trial = 0; trial < 500; ++trial) {
    CAPTURE(trial);
    std::set<const float*> elements;
    const Inputs in{.q = apart, .k = some_view(elements), .v = apart};
    const Outputs outputs{some_view(elements)};
    if (elements.size() == 12) {
      CHECK_NOTHROW(attention.forward(in, outputs));
    } else {
      CHECK(mentions(error_of([&] { attention.forward(in, outputs); }), "must not share memory with 'k'"));
    }
  }
}

}  // namespace maskl::test
