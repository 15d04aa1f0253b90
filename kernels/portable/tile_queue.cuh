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

  /// Called by the whole block. Returns false if it has no item; otherwise the first tile is ready, and one thread
  /// has called locate(item), to work out once what every step needs.
  template <bool is_backward, class Locate>
  MASKL_INLINE bool open(const Plan& plan, const Work& work, Locate locate) {
    if (warp_index() == 0) {
      // Items that wait for earlier ones must know that those have started.
      const u32 ticket = is_backward && work.keeps_order ? draw_ticket(work, work.items) : blockIdx.x;
      const u32 part_tickets = is_backward ? 0 : part_tickets_of(plan, work);
      const TileRow* row = uniform(ticket < part_tickets + work.items)
                               ? claim_item<is_backward>(plan, work, ticket, part_tickets, item)
                               : nullptr;
      if (lane_index() == 0) {
        row_ = row;
        cursor_ = {0, 0, all_tiles, is_backward ? work.heads_per_item : 1};
        if (row != nullptr) locate(item);
      }
      __syncwarp();
      if (uniform(row != nullptr)) prepare(plan, 0);
    }
    __syncthreads();
    return uniform(row_ != nullptr);
  }

  /// Called by the first warp, while no other is more than one tile behind. The others may read the tile after the next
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
  static constexpr i32 all_tiles = 0x7fffffff;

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
    const TileRow& row = has_own_row ? plan.rows[row_->id + cursor.head * grid.rows.slots] : *row_;
    const i32 first_tile = row.first_tile;
    const KeptSpan span = last_kept_span(plan, row.id, first_tile, min(cursor.end_tile, row.end_tile));
    if ((span.word.kept >> lane & 1) != 0) {
      const KeptTile tile = span.tile(lane);
      ring_[(cursor.queued + __popc(span.word.kept >> lane) - 1) % ring_size] = {
          tile.index * grid.tile_columns, cursor.head, tile.slot, tile.is_partial};
    }
    cursor.queued += __popc(span.word.kept);
    cursor.end_tile = span.first_tile;
    if (cursor.end_tile <= first_tile) cursor = {cursor.queued, cursor.head + 1, all_tiles, cursor.heads};
  }

  QueuedTile ring_[ring_size];
  Cursor cursor_;
  const TileRow* row_;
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
