#include "maskl/tensor.hpp"

#include "support/catch.hpp"

namespace maskl::test {

TEST_CASE("a view without strides is row-major, and transposing swaps sizes with strides", "[tensor]") {
  const Tensor tensor = Tensor::view(nullptr, DType::bf16, Device::cpu(), {2, 5, 3, 8}).transposed(1, 2);
  CHECK(tensor == Tensor::view(nullptr, DType::bf16, Device::cpu(), {2, 3, 5, 8}, {120, 8, 24, 1}));
  CHECK(tensor.elements() == 240);
}

TEST_CASE("a view refuses shapes that no memory can have", "[tensor]") {
  const auto refusal = [](std::initializer_list<std::int64_t> shape) {
    return error_of([&] { Tensor::view(nullptr, DType::f32, Device::cpu(), shape); });
  };
  CHECK(mentions(refusal({2, -1}), "negative size -1"));
  CHECK(mentions(refusal({1, 1, 1, 1, 1, 1, 1}), "at most 6 axes"));
  CHECK(mentions(refusal({1LL << 40, 1LL << 40}), "does not fit 64 bits"));
}

}  // namespace maskl::test
