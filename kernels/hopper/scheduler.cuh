// The warp that claims items and turns their rows of the plan into one flat stream of tiles.
#pragma once

#include "hopper/stream.cuh"

namespace maskl::device {

/// One for each stream: its launches run one after another, and each leaves the counter at zero.
__device__ u32 ticket_counters[stream_counters];

/// In the forward pass an item's heads share each tile's rows. In the backward pass they get a tile each.
template <class Stream, i32 tile_columns, bool is_backward>
class Scheduler {
 public:
  MASKL_INLINE Scheduler(const Plan& plan, const Work& work, Stream& stream)
      : plan_(plan), work_(work), stream_(stream) {}

  MASKL_INLINE void run() {
    for (u32 ticket = blockIdx.x; ticket < work_.items; ticket = next_ticket()) {
      const TileRow* row = claim(ticket);
      if (row == nullptr) continue;
      held_ = {Tile::first | Tile::ragged | Tile::blank, row->sequence.kv.len, items_, 0};
      const i32 heads = is_backward ? work_.heads_per_item : 1;
      const i32 heads_per_tile = is_backward && goes_head_by_head(*row) ? 1 : heads;
      for (i32 head = 0; head < heads; head += heads_per_tile) {
        const bool has_own_row = is_backward && plan_.grid.heads > 1;
        stream_row(has_own_row ? plan_.rows[row->id + head * plan_.grid.rows.slots] : *row, head,
                   head + heads_per_tile);
      }
      held_.flags |= Tile::last;
      push(held_);
      ++items_;
    }
    push({Tile::stop | Tile::first});
  }

 private:
  /// Neighbouring rows run at about the same time, and should reach a column while it is still in L2. If they start at
  /// the same column, taking all heads at each keeps them level. If not, as in a window, that would spread them
  /// further.
  MASKL_INLINE bool goes_head_by_head(const TileRow& row) const {
    if (plan_.grid.heads > 1 || work_.keeps_order) return plan_.grid.heads > 1;
    const auto starts_alike = [&](i32 other) {
      return other >= 0 && other < plan_.grid.rows.slots && plan_.rows[other].end_tile == row.end_tile;
    };
    return !starts_alike(row.id - 1) && !starts_alike(row.id + 1);
  }

  /// Each block draws once for each item that it looks at, so the launch's last draw wraps the counter to zero.
  MASKL_INLINE u32 next_ticket() const {
    u32* counter = work_.counter != nullptr ? work_.counter : &ticket_counters[work_.counter_index];
    u32 drawn = 0;
    if (lane_index() == 0) drawn = atomicInc(counter, work_.items - 1);
    return gridDim.x + __shfl_sync(all_lanes, drawn, 0);
  }

  /// Tickets go by section, then run of copies, then rank in the section, then copy. Null for an unused row.
  MASKL_INLINE const TileRow* claim(u32 ticket) {
    const Grid& grid = plan_.grid;
    // Under a causal mask the heaviest sections are the last of queries and the first of keys, so those go first.
    const u32 section_items = plan_.section_rows * work_.copies;
    const u32 section_begin = (is_backward ? ticket : work_.items - 1 - ticket) / section_items * plan_.section_rows;
    const u32 section_rows = min(plan_.section_rows, grid.rows.slots - section_begin);
    const u32 rows_before = is_backward ? section_begin : grid.rows.slots - section_begin - section_rows;
    u32 rest = ticket - rows_before * work_.copies;
    const u32 last_run = rows_before + section_rows == grid.rows.slots ? work_.last_run : work_.copies;
    const u32 first_copy = min(rest / (section_rows * work_.copies_per_run) * work_.copies_per_run, last_run);
    rest -= first_copy * section_rows;
    const u32 run_copies = min(work_.copies - first_copy, first_copy == last_run ? work_.copies : work_.copies_per_run);
    const u32 rank = rest / run_copies;
    const u32 head_in_batch = (first_copy + rest - rank * run_copies) * work_.heads_per_item;
    const u32 shared_b = head_in_batch / grid.batch.heads;
    const u32 head = head_in_batch - shared_b * grid.batch.heads;

    const TileRow* row = plan_.schedule + (grid.heads == 1 ? 0 : head * grid.rows.slots) + section_begin + rank;
    const i32 first_row = row->first_query;
    if (first_row < 0) return nullptr;
    if (elected()) {
      const u32 kv_head = head / (static_cast<u32>(grid.batch.heads) / grid.batch.kv_heads);
      const bool follows_a_row =
          is_backward && work_.keeps_order && rank > 0 && row[-1].b == row->b && row[-1].first_query >= 0;
      stream_.item(items_) = Item{row->sequence,          static_cast<i32>(row->b + shared_b), first_row,
                                  static_cast<i32>(head), static_cast<i32>(kv_head),           ticket,
                                  follows_a_row};
    }
    return row;
  }

  /// From the last column to the first: the largest scores tend to lie near the diagonal, and finding them early saves
  /// the forward pass rescaling.
  MASKL_INLINE void stream_row(const TileRow& row, i32 first_head, i32 end_head) {
    const TileWord* words = plan_.words + static_cast<i64>(row.id) * plan_.grid.key_spans.per_sequence;
    const i32 columns = row.sequence.kv.len;
    const i32 first_word = row.first_word;
    for (i32 end = row.end_word; end > first_word; end -= warp_size) {
      const i32 index = end - warp_size + lane_index();
      const TileWord mine = index >= first_word ? words[index] : TileWord{};
      for (u32 live = __ballot_sync(all_lanes, mine.kept != 0); live != 0; live &= low_bits(highest_bit(live))) {
        const i32 owner = highest_bit(live);
        for (u32 kept = __shfl_sync(all_lanes, mine.kept, owner); kept != 0; kept &= low_bits(highest_bit(kept))) {
          const i32 bit = highest_bit(kept);
          Tile tile{0, ((end - warp_size + owner) * span_tiles + bit) * tile_columns, items_,
                    __shfl_sync(all_lanes, mine.first_slot + __popc(mine.tried & low_bits(bit)), owner)};
          if (tile.first_column + tile_columns > columns) tile.flags = Tile::ragged;
          if ((__shfl_sync(all_lanes, mine.dropped, owner) >> bit & 1) != 0) {
            tile.flags |= tile.slot < static_cast<u32>(plan_.capacity) ? Tile::has_bits : Tile::evaluate;
          }
#pragma unroll 1
          for (i32 head = first_head; head < end_head; ++head) hold(tile, head);
        }
      }
    }
  }

  /// Each tile is held back until it is known whether another follows.
  MASKL_INLINE void hold(const Tile& tile, i32 head) {
    const bool is_first = held_.is(Tile::blank);
    if (!is_first) push(held_);
    held_ = tile;
    held_.flags |= head << Tile::flag_bits | (is_first ? Tile::first : 0);
  }

  MASKL_INLINE void push(const Tile& tile) {
    Barrier& ready = stream_.described.acquire(tiles_);
    __syncwarp();
    if (elected()) {
      stream_.tile(tiles_) = tile;
      ready.arrive();
    }
    ++tiles_;
  }

  const Plan& plan_;
  const Work& work_;
  Stream& stream_;
  Tile held_;
  u32 items_ = 0;
  u32 tiles_ = 0;
};

}  // namespace maskl::device
