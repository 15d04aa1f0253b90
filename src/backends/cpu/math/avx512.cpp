#define MASKL_VECTOR_FLOATS 16
#include "backends/cpu/math/kernels.hpp"

// 24 sums, 4 operands and a broadcast, in 32 registers.
constinit const maskl::cpu::Math maskl::cpu::avx512_math = math_with<6, 4>("AVX-512");
