// A block's item, and its kept tiles from the last column to the first. One warp reads them from the plan a word at a
// time, so that the others spend no registers on it.
#pragma once

#include "attention/items.cuh"
#include "plan/kept_tiles.cuh"
#include "plan/tile_bits.cuh"

namespace maskl::device {

struct alignas(16) QueuedTile {
  i32 first_column;  ///< Negative after the last tile.
  i32 head;          ///< Within the item, when its heads take turns.
  u32 slot;
  bool is_partial;

  MASKL_INLINE bool exists() const { return first_column >= 0; }
};

class TileQueue {
 public:
  Item item;

  /// Called by one warp, which calls claim(item), and then one thread locate(item), to work out once what every step
  /// needs. Each of `heads` gets its own tiles. After the next barrier, the first tile is ready if there is an item.
  template <class MakeClaim, class Locate>
  MASKL_INLINE void open(const Plan& plan, i32 heads, MakeClaim claim, Locate locate) {
    const Claim claimed = claim(item);
    if (lane_index() == 0) {
      claim_ = claimed;
      cursor_ = {0, 0, claimed.end_tile, heads};
      if (claimed.row != nullptr) locate(item);
    }
    __syncwarp();
    if (uniform(claimed.row != nullptr)) prepare(plan, 0);
  }
  MASKL_INLINE bool has_item() const { return uniform(claim_.row != nullptr); }

  /// Called by one warp, while no other is more than one tile behind. The others may read the tile after the next
  /// barrier.
  MASKL_INLINE void prepare(const Plan& plan, i32 number) {
    if (uniform(cursor_.queued > number)) return;
    Cursor cursor = cursor_;

    while (uniform(cursor.queued <= number)) advance(plan, cursor);
    __syncwarp();
    if (lane_index() == 0) cursor_ = cursor;
    __syncwarp();
  }

  MASKL_INLINE const QueuedTile& tile(u32 number) const { return ring_[number % ring_size]; }

 private:
  static constexpr u32 ring_size = 2 * span_tiles;

  struct alignas(16) Cursor {
    i32 queued;
    i32 head;
    i32 end_tile;  ///< The head's tiles from this one on are done.
    i32 heads;
  };

  /// Queues the tiles of one word, or passes over up to 32 empty words.
  MASKL_INLINE void advance(const Plan& plan, Cursor& cursor) {
    const i32 lane = lane_index();
    if (uniform(cursor.head == cursor.heads)) {
      if (lane == 0) ring_[cursor.queued % ring_size] = {-1};
      ++cursor.queued;
      return;
    }
    const Grid& grid = plan.grid;
    const bool has_own_row = grid.heads > 1 && cursor.head > 0;
    const TileRow& row = has_own_row ? plan.rows[claim_.row->id + cursor.head * grid.rows.slots] : *claim_.row;
    const i32 first_tile = max(row.first_tile, claim_.first_tile);
    const KeptSpan span = last_kept_span(plan, row.id, first_tile, min(cursor.end_tile, row.end_tile));
    if ((span.word.kept >> lane & 1) != 0) {
      const KeptTile tile = span.tile(lane);
      ring_[(cursor.queued + __popc(span.word.kept >> lane) - 1) % ring_size] = {
          tile.index * grid.tile_columns, cursor.head, tile.slot, tile.is_partial};
    }
    cursor.queued += __popc(span.word.kept);
    cursor.end_tile = span.first_tile;
    if (cursor.end_tile <= first_tile) cursor = {cursor.queued, cursor.head + 1, claim_.end_tile, cursor.heads};
  }

  QueuedTile ring_[ring_size];
  Cursor cursor_;
  Claim claim_;
};

/// Part of a tile: 16 rows, and `columns` columns, from a corner that counts from the tile's own.
struct TilePart {
  i32 first_row;
  i32 first_column;
};

/// The pairs of a part that are kept and whose columns exist. `c` and Mask are in the plan's terms.
template <class Mask, i32 columns>
MASKL_INLINE PairBits kept_pairs(const Plan& plan, const typename Mask::Data& data, const Context& c, const Item& item,
                                 const QueuedTile& tile, TilePart part) {
  const i32 first_column = tile.first_column + part.first_column;
  PairBits bits{all_lanes, all_lanes};
  if (!Mask::keeps_all && uniform(tile.is_partial)) {
    if (uniform(has_stored_bits(plan, tile.slot))) {
      const i32 skipped = part.first_column / words_per_query;
      bits = read_strip(stored_bits_at(plan, tile.slot, part.first_row),
                        [&](const u32* word) { return __ldg(word) >> skipped; });
    } else {
      bits = evaluate_strip<Mask, columns>(data, c, item.first_row + part.first_row, first_column);
    }
  }
  return bits & pairs_below(min(c.sequence.kv.len - first_column, columns));
}

}  // namespace maskl::device
