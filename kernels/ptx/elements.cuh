// The types of q, k and v, and the arithmetic on floats that has instructions of its own.
#pragma once

#include "ptx/warp.cuh"

namespace maskl::device {

/// Narrow floats, as stored.
struct F16 {
  unsigned short bits;
};
struct BF16 {
  unsigned short bits;
};
struct E4M3 {
  unsigned char bits;
};
struct E5M2 {
  unsigned char bits;
};

/// Two of these fill a register.
template <class T>
concept HalfFloat = is_same<T, F16> || is_same<T, BF16>;
template <class T>
concept Float8 = is_same<T, E4M3> || is_same<T, E5M2>;

MASKL_INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

MASKL_INLINE float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

MASKL_INLINE float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

/// To nearest even, for GPUs that cannot convert to bf16.
MASKL_INLINE u32 bf16_bits(float value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

/// Two floats, rounded to Element, as the halves of a register.
template <HalfFloat Element>
MASKL_INLINE u32 pack(float low, float high) {
  u32 both;
  if constexpr (is_same<Element, BF16> && instruction_set >= 80) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  } else if constexpr (is_same<Element, BF16>) {
    both = bf16_bits(low) | bf16_bits(high) << 16;
  } else if constexpr (instruction_set >= 80) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  } else {
    asm("{ .reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }"
        : "=r"(both)
        : "f"(low), "f"(high));
  }
  return both;
}

/// From sm_89. The first goes in the low byte, and what is too large saturates.
MASKL_INLINE u32 pack_e4m3(const float (&four)[4]) {
  u32 bytes;
  asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;"
      " mov.b32 %0, {l, h}; }"
      : "=r"(bytes)
      : "f"(four[0]), "f"(four[1]), "f"(four[2]), "f"(four[3]));
  return bytes;
}

template <class Element>
MASKL_INLINE void store_two(Element* to, float2 values) {
  if constexpr (is_same<Element, float>) {
    *reinterpret_cast<float2*>(to) = values;
  } else {
    *reinterpret_cast<u32*>(to) = pack<Element>(values.x, values.y);
  }
}

/// From sm_90. Adds eight values to those in global memory.
template <HalfFloat Element>
MASKL_INLINE void add_eight(uint4* to, uint4 values) {
#define MASKL_ADD(type)                                                                                            \
  asm volatile("red.global.add.noftz.v4." type " [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(values.x), "r"(values.y), \
               "r"(values.z), "r"(values.w)                                                                        \
               : "memory")
  if constexpr (is_same<Element, BF16>) {
    MASKL_ADD("bf16x2");
  } else {
    MASKL_ADD("f16x2");
  }
#undef MASKL_ADD
}

template <HalfFloat Element>
MASKL_INLINE float2 unpack(u32 both) {
  if constexpr (is_same<Element, BF16>) return {__uint_as_float(both << 16), __uint_as_float(both & 0xffff0000U)};
  float2 values;
  asm("{ .reg .f16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }"
      : "=f"(values.x), "=f"(values.y)
      : "r"(both));
  return values;
}

/// The two values in the low half of `bytes`, as the halves of a register. Both types hold them exactly.
template <HalfFloat Element, Float8 Narrow>
MASKL_INLINE u32 widen(u32 bytes) {
  u32 halves;
  if constexpr (is_same<Narrow, E5M2>) {
    halves = __byte_perm(bytes, 0, 0x1404);
  } else if constexpr (instruction_set >= 89) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(static_cast<unsigned short>(bytes)));
  } else {
    // Moved down one bit, a magnitude is an f16 of 2^-8 times the value. Only a NaN's carries when 1 is added.
    constexpr u32 twice_256 = 0x5c005c00;
    const u32 spread = __byte_perm(bytes, 0, 0x1404);
    const u32 magnitudes = spread >> 1 & 0x3f803f80;
    const u32 small = (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(halves) : "r"(small), "r"(twice_256));
  }
  if constexpr (is_same<Element, F16>) return halves;
  const float2 values = unpack<F16>(halves);
  return __byte_perm(__float_as_uint(values.x), __float_as_uint(values.y), 0x7632);
}

MASKL_INLINE float to_float(float value) { return value; }
MASKL_INLINE float to_float(BF16 value) { return unpack<BF16>(value.bits).x; }
MASKL_INLINE float to_float(F16 value) { return unpack<F16>(value.bits).x; }
template <Float8 Narrow>
MASKL_INLINE float to_float(Narrow value) {
  return unpack<F16>(widen<F16, Narrow>(value.bits)).x;
}

/// Unlike a shift, this costs a conversion from e4m3 nothing.
MASKL_INLINE u32 high_half(u32 word) {
  unsigned short high;
  asm("{ .reg .b16 low; mov.b32 {low, %0}, %1; }" : "=h"(high) : "r"(word));
  return high;
}

template <class Element, Float8 Narrow>
MASKL_INLINE uint4 widen_eight(u32 low, u32 high) {
  return {widen<Element, Narrow>(low), widen<Element, Narrow>(high_half(low)), widen<Element, Narrow>(high),
          widen<Element, Narrow>(high_half(high))};
}

}  // namespace maskl::device
