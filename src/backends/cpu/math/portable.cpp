#define MASKL_VECTOR_FLOATS 4
#include "backends/cpu/math/kernels.hpp"

// 8 sums, with room for the products that a machine without fused multiply-add needs.
constinit const maskl::cpu::Math maskl::cpu::portable_math = math_with<2, 1>("portable");
