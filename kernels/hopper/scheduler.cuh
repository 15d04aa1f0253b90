// The warp that claims items and turns their rows of the plan into one flat stream of tiles.
#pragma once

#include "hopper/stream.cuh"
#include "plan/kept_tiles.cuh"
#include "plan/tile_bits.cuh"

namespace maskl::device {

/// In the forward pass an item's heads share each tile's rows. In the backward pass they get a tile each.
template <class Stream, i32 tile_columns, bool is_backward>
class Scheduler {
 public:
  MASKL_INLINE Scheduler(const Plan& plan, const Work& work, Stream& stream)
      : plan_(plan), work_(work), stream_(stream), part_tickets_(is_backward ? 0 : part_tickets_of(plan, work)) {}

  MASKL_INLINE void run() {
    for (u32 ticket = draws_all() ? next_ticket() : blockIdx.x; ticket < tickets(); ticket = next_ticket()) {
      const TileRow* row = claim_item<is_backward>(plan_, work_, ticket, part_tickets_, stream_.item(items_));
      if (row != nullptr) stream_item(*row);
    }
    push({Tile::stop | Tile::first});
  }

 private:
  /// A block's first ticket is its own number, unless items wait for earlier ones. Then that could be a wait for a
  /// block that cannot start, as when another stream holds part of the GPU.
  MASKL_INLINE bool draws_all() const { return is_backward && work_.keeps_order; }

  MASKL_INLINE u32 tickets() const { return part_tickets_ + work_.items; }

  /// Each block's last draw is past the tickets. Drawing any earlier gains nothing, and unbalances long rows.
  MASKL_INLINE u32 next_ticket() const {
    const u32 dealt = draws_all() ? 0 : gridDim.x;
    return dealt + draw_ticket(work_, tickets() + gridDim.x - dealt);
  }

  MASKL_INLINE void stream_item(const TileRow& row) {
    held_ = {Tile::first | Tile::ragged | Tile::blank, row.sequence.kv.len, items_, 0};
    const i32 heads = is_backward ? work_.heads_per_item : 1;
    const i32 heads_per_tile = is_backward && goes_head_by_head(row) ? 1 : heads;
    for (i32 head = 0; head < heads; head += heads_per_tile) {
      const bool has_own_row = is_backward && plan_.grid.heads > 1;
      stream_row(has_own_row ? plan_.rows[row.id + head * plan_.grid.rows.slots] : row, head, head + heads_per_tile);
    }
    held_.flags |= Tile::last;
    push(held_);
    ++items_;
  }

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

  MASKL_INLINE void stream_row(const TileRow& row, i32 first_head, i32 end_head) {
    const bool has_spare_rows = is_backward && row.first_query + plan_.grid.rows.size > row.sequence.q.len;
    const i32 whole_columns = has_spare_rows ? 0 : row.sequence.kv.len;
    for_each_kept_tile(plan_, row, [&](KeptTile kept) {
      Tile tile{0, kept.index * tile_columns, items_, kept.slot};
      if (tile.first_column + tile_columns > whole_columns) tile.flags = Tile::ragged;
      if (kept.is_partial) tile.flags |= has_stored_bits(plan_, kept.slot) ? Tile::has_bits : Tile::evaluate;
#pragma unroll 1
      for (i32 head = first_head; head < end_head; ++head) hold(tile, head);
    });
  }

  /// Each tile is held back until it is known whether another follows.
  MASKL_INLINE void hold(const Tile& tile, i32 head) {
    const bool is_first = held_.is(Tile::blank);
    if (is_backward && tile.is(Tile::masked)) held_.flags |= Tile::before_masked;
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
  const u32 part_tickets_;
  Tile held_;
  u32 items_ = 0;
  u32 tiles_ = 0;
};

}  // namespace maskl::device
