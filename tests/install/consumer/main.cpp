// With equal logits, attention averages the values that the mask keeps.
#include <cstdio>
#include <exception>
#include <maskl/maskl.hpp>

int main() {
  const float zeros[4] = {}, values[4] = {2, 4, 8, 16};
  float out[4] = {};
  const auto view = [](const float* data) {
    return maskl::Tensor::view(data, maskl::DType::f32, maskl::Device::cpu(), {1, 1, 4, 1});
  };
  maskl::compile({.mask = "window(w)"})
      .forward({.q = view(zeros), .k = view(zeros), .v = view(values), .params = {{"w", 2}}}, {.out = view(out)});
  try {
    maskl::compile({.mask = "q >="});
    return 1;
  } catch (const maskl::Error&) {
    if (std::uncaught_exceptions() != 0) return 1;  // The library has a second C++ runtime.
  }
  std::printf("%.3g %.3g %.3g %.3g\n", out[0], out[1], out[2], out[3]);
}
