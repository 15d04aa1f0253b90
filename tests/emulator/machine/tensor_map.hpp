// What the emulator keeps in a CUtensorMap, and the swizzle that TMA and wgmma share.
#pragma once

#include <array>

#include "emulator/machine/base.hpp"

namespace maskl::emulator {

struct TensorMap {
  static constexpr u32 most_axes = 5;
  static constexpr u32 mark = 0x70616d74;

  u64 address;
  u64 unused;  ///< Callers clear a bit here, to work around real drivers.
  std::array<u64, most_axes> extents;
  std::array<u64, most_axes> strides;  ///< In bytes, so the first is the size of an element.
  std::array<u16, most_axes> box;
  u16 rank;
  u32 swizzle_bytes;  ///< 16 without a swizzle.
  u32 validity = mark;
};

/// Within each span of `swizzle_bytes`, 16-byte chunks are permuted by the address's bits from 7 up.
constexpr u32 swizzled(u32 address, u32 swizzle_bytes) { return address ^ (address >> 3 & (swizzle_bytes - 16)); }

}  // namespace maskl::emulator
