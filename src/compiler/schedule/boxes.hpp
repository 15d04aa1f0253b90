// Chooses the boxes into which a call's tokens are reordered, by trying the mask along each axis of its lattice.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "abi/lattice.h"
#include "compiler/schedule/lattice.hpp"

namespace maskl::schedule {

/// What a device's kernels and copies cost, for one signature.
struct BoxCosts {
  /// A square tile, which one box fills on each side.
  struct Tile {
    int tokens = 0;
    double pair_microseconds = 0;
    int panels = 1;  ///< Parts of its rows that each skip the keys at either end that they drop.
  };
  std::vector<Tile> tiles;
  double row_microseconds = 0;    ///< To copy two rows of one head: q and out, or k and v.
  double fixed_microseconds = 0;  ///< To start the copies.
};

/// A side is padded to one of a few lengths that follow from its own, so that shapes alone bound a call's memory.
inline constexpr int padding_levels = 7;
std::int64_t slots_for(std::int64_t len, int level);

struct Boxes {
  std::array<abi::Lattice, 2> sides{};  ///< The queries, then the keys. They differ only in their outermost axis.
  std::array<abi::i32, 2> offsets{};
  int tokens = 0;  ///< Of a box.
  double microseconds = 0, plain_microseconds = 0;
};

/// Whether any mask could repay the copies at these shapes.
bool is_large_enough(const abi::Batch& batch, const BoxCosts& costs);

/// The cheapest boxes, whether or not the plain order is cheaper still. The host knows the batch's lengths and offsets.
std::optional<Boxes> choose_boxes(const LatticeForm& form, const abi::Batch& batch,
                                  std::span<const Value* const> arguments, const BoxCosts& costs);

/// As in "boxes of 8 x 8 in a lattice of 256 x 256".
std::string describe(const abi::Lattice& lattice);

}  // namespace maskl::schedule
