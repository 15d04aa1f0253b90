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

/// What a device's kernels cost, for one signature.
struct BoxCosts {
  /// A square tile, which one box fills on each side.
  struct Tile {
    int tokens = 0;
    double pair_microseconds = 0;
    int panels = 1;  ///< If several, parts of its rows that each skip the keys that they drop.
  };
  std::vector<Tile> tiles;
  int backward_tokens = 0;        ///< Of backward's square tile, if it has one that holds two boxes.
  double fixed_microseconds = 0;  ///< What another order adds to a call.
  /// The time over all pairs from which ids are looked at. Sorted ones pay a little for that.
  double sorting_microseconds = 0;
};

/// A side is padded to one of a few lengths that follow from its own, so that shapes alone bound a call's memory.
/// The keys' level is at least the queries'.
inline constexpr int padding_levels = 8;
std::int64_t slots_for(std::int64_t len, int level);

/// Groups have none: their sides are just lengths, and `tokens` is 0.
struct Boxes {
  std::array<abi::Lattice, 2> sides{};  ///< The queries, then the keys.
  std::array<abi::i32, 2> offsets{};
  int tokens = 0;  ///< Of a box.
  double keys_of_a_row = 0;
  double microseconds = 0, plain_microseconds = 0;
};

/// Whether any mask of the form's kind could repay another order at these shapes.
bool is_large_enough(const OrderForm& form, const abi::Batch& batch, const BoxCosts& costs);

/// The cheapest boxes, whether or not the plain order is cheaper still. The host knows the batch's lengths and offsets.
std::optional<Boxes> choose_boxes(const OrderForm& form, const abi::Batch& batch,
                                  std::span<const Value* const> arguments, const BoxCosts& costs);

/// As in "boxes of 8 x 8 in a lattice of 256 x 256".
std::string describe(const abi::Lattice& lattice);

}  // namespace maskl::schedule
