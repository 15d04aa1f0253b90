// How many pairs a block mask's cells keep, without trying every pair.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "problem.hpp"

namespace masklc {

struct Plane {
  std::int64_t sequence = 0, head = 0;
};

std::span<const maskl::Block> blocks_of(const maskl::BlockMask& mask, Plane plane);

struct Density {
  double visited_pairs = 0;  ///< Those in cells that are not empty.
  double kept_pairs = 0;
  double partial_share = 0;  ///< Of the pairs in partial cells.
  bool is_exact = true;      ///< False if only some of those cells were counted.
};

/// `mask` is the call's, for cells of that size. Without a plane, it is of all the planes that the mask stores.
Density density_of(const Call& call, const maskl::BlockMask& mask, Extent cell, std::optional<Plane> plane = {});

}  // namespace masklc
