// The stream of tiles that a block's warps follow.
#pragma once

#include "attention/items.cuh"
#include "ptx/async.cuh"

namespace maskl::device {

struct alignas(16) Tile {
  enum Flag : u32 {
    first = 1,            ///< Of its item.
    last = 2,             ///< Of its item.
    has_bits = 4,         ///< Partial, with bits in the plan.
    evaluate = 8,         ///< Partial, and the plan had no room for its bits.
    ragged = 16,          ///< Some of its columns do not exist, or in the backward pass some of its rows.
    blank = 32,           ///< No column does. An item that keeps nothing gets one such tile.
    stop = 64,            ///< Not a tile: the stream has ended.
    before_masked = 128,  ///< In the backward pass: the next tile of its item is masked.
    masked = has_bits | evaluate | ragged,
  };
  static constexpr i32 flag_bits = 8;

  u32 flags;  ///< Above flag_bits, when an item's heads take turns: which of them this tile is for.
  i32 first_column;
  u32 item;  ///< Counts this block's items.
  u32 slot;

  MASKL_INLINE bool is(u32 any_of) const { return (flags & any_of) != 0; }
  MASKL_INLINE i32 head_in_item() const { return static_cast<i32>(flags >> flag_bits); }
};

/// Consumers read the entry before their tile's, and trail the loader by at most `stages`.
template <u32 stages>
struct TileStream {
  /// How far the scheduler runs ahead of the loader. It hides the reads that start an item, but more would claim work
  /// too early.
  static constexpr u32 lookahead = 4;
  static constexpr u32 ring = 16;
  static_assert(lookahead + stages + 4 <= ring);

  Tile tiles[ring];
  Item items[ring];
  Pipeline<lookahead> described;  ///< Scheduler to loaders.

  MASKL_INLINE Tile& tile(u32 number) { return tiles[number % ring]; }
  MASKL_INLINE Item& item(u32 number) { return items[number % ring]; }
};

/// Whether a tile that overhangs its sequence can read other data, where TMA would otherwise give zeros.
MASKL_INLINE bool has_neighbours(const Axis& axis) { return axis.starts != nullptr || axis.used != nullptr; }

}  // namespace maskl::device
