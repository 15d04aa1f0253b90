#define MASKL_VECTOR_FLOATS 8
#include "backends/cpu/math/kernels.hpp"

// 12 sums, 2 operands and a broadcast, in 16 registers.
constinit const maskl::cpu::Math maskl::cpu::avx2_math = math_with<6, 1>("AVX2");
