// A block's item, and its kept tiles from the last column to the first. One warp reads them from the plan a word at a
// time, so that the others spend no registers on it.
#pragma once

#include "attention/items.cuh"
#include "plan/pair_bits.cuh"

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
      const TileRow* row = claim_item<is_backward>(plan, work, ticket, item);
      if (lane_index() == 0) {
        row_id_ = row != nullptr ? row->id : -1;
        cursor_ = {0, 0, all_words, is_backward ? work.heads_per_item : 1};
        if (row != nullptr) locate(item);
      }
      __syncwarp();
      if (uniform(row != nullptr)) prepare(plan, 0);
    }
    __syncthreads();
    return uniform(row_id_ >= 0);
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
  static constexpr i32 all_words = 0x7fffffff;

  struct alignas(16) Cursor {
    i32 queued;
    i32 head;
    i32 end_word;  ///< The head's words from this one on are done.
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
    const i32 id = row_id_ + (grid.heads > 1 ? cursor.head * grid.rows.slots : 0);
    const TileWord* words = plan.words + static_cast<i64>(id) * grid.key_spans.per_sequence;
    const i32 first = plan.rows[id].first_word;
    const i32 last = min(cursor.end_word, plan.rows[id].end_word) - 1;
    const u32 live = __ballot_sync(all_lanes, last - lane >= first && words[last - lane].kept != 0);
    cursor.end_word = last + 1 - (live != 0 ? __ffs(static_cast<i32>(live)) : warp_size);
    if (live != 0) {
      const TileWord word = words[cursor.end_word];
      if ((word.kept >> lane & 1) != 0) {
        ring_[(cursor.queued + __popc(word.kept >> lane) - 1) % ring_size] = {
            (cursor.end_word * span_tiles + lane) * grid.tile_columns, cursor.head,
            word.first_slot + __popc(word.tried & low_bits(lane)), (word.dropped >> lane & 1) != 0};
      }
      cursor.queued += __popc(word.kept);
    }
    if (cursor.end_word <= first) cursor = {cursor.queued, cursor.head + 1, all_words, cursor.heads};
  }

  QueuedTile ring_[ring_size];
  Cursor cursor_;
  i32 row_id_;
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
  const Extent &rows = c.sequence.q, &across = c.sequence.kv;
  const i32 first_column = tile.first_column + part.first_column;
  PairBits bits{all_lanes, all_lanes};
  if (!Mask::keeps_all && uniform(tile.is_partial)) {
    if (uniform(tile.slot < static_cast<u32>(plan.capacity))) {
      const u32* stored =
          plan.bits + (static_cast<i64>(tile.slot) * plan.grid.rows.size + part.first_row) * words_per_query;
      const i32 skipped = part.first_column / words_per_query;
      bits = {__ldg(stored + lane_index()) >> skipped, __ldg(stored + warp_size + lane_index()) >> skipped};
    } else {
      bits = evaluate_pairs<Mask, 1, columns>(
          data, c, {rows.offset + item.first_row + part.first_row, rows.offset + rows.len - 1},
          {across.offset + first_column, across.offset + across.len - 1});
    }
  }
  const u32 existing = bits_below(min(across.len - first_column, columns));
  return {bits.rows[0] & existing, bits.rows[1] & existing};
}

}  // namespace maskl::device
