// The warp that claims items and turns their rows of the plan into one flat stream of tiles.
#pragma once

#include "hopper/stream.cuh"
#include "plan/kept_tiles.cuh"
#include "plan/tile_bits.cuh"

namespace maskl::device {

/// Each tile is held back until it is known what follows it.
template <class Stream, i32 tile_columns, bool announces_masks = false>
class StreamWriter {
 public:
  MASKL_INLINE StreamWriter(const Plan& plan, Stream& stream) : plan_(plan), stream_(stream) {}

  /// For each ticket that the block gets, calls take(ticket, item), which may write the item, and then open, fill and
  /// close it. The first ticket is the block's own number, unless items wait for earlier ones. Then that could be a
  /// wait for a block that cannot start, as when another stream holds part of the GPU. A block with several streams
  /// counts as so many blocks.
  template <class Take>
  MASKL_INLINE void run(const Work& work, u32 tickets, bool draws_all, Take take, u32 streams = 1, u32 stream = 0) {
    const u32 blocks = streams * gridDim.x;
    const u32 dealt = draws_all ? 0 : blocks;
    // Each block's last draw is past the tickets. Drawing any earlier gains nothing, and unbalances long rows.
    const auto draw = [&] { return dealt + draw_ticket(work, tickets + blocks - dealt); };
    for (u32 ticket = draws_all ? draw() : stream * gridDim.x + blockIdx.x; ticket < tickets; ticket = draw())
      take(ticket, stream_.item(items_));
    push({Tile::stop | Tile::first});
  }

  MASKL_INLINE void open(const TileRow& row) {
    held_ = {Tile::first | Tile::ragged | Tile::blank, row.sequence.kv.len, items_, 0};
  }

  /// A tile that reaches past `whole_columns` is ragged.
  MASKL_INLINE void add(KeptTile kept, i32 whole_columns, i32 head = 0) {
    Tile tile{static_cast<u32>(head) << Tile::flag_bits, kept.index * tile_columns, items_, kept.slot};
    if (tile.first_column + tile_columns > whole_columns) tile.flags |= Tile::ragged;
    if (kept.is_partial) tile.flags |= has_stored_bits(plan_, kept.slot) ? Tile::has_bits : Tile::evaluate;
    if (held_.is(Tile::blank)) {
      tile.flags |= Tile::first;
    } else {
      if (announces_masks && tile.is(Tile::masked)) held_.flags |= Tile::before_masked;
      push(held_);
    }
    held_ = tile;
  }

  MASKL_INLINE void close() {
    held_.flags |= Tile::last;
    push(held_);
    ++items_;
  }

 private:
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
  Stream& stream_;
  Tile held_;
  u32 items_ = 0;
  u32 tiles_ = 0;
};

/// The forward pass's.
template <i32 tile_columns, class Stream>
MASKL_INLINE void run_scheduler(const Plan& plan, const Work& work, Stream& stream) {
  StreamWriter<Stream, tile_columns> writer(plan, stream);
  const u32 part_tickets = part_tickets_of(plan, work);
  writer.run(work, part_tickets + work.items, false, [&](u32 ticket, Item& item) {
    const TileRow* row = claim_item<false>(plan, work, ticket, part_tickets, item);
    if (row == nullptr) return;
    const i32 keys = row->sequence.kv.len;
    writer.open(*row);
    for_each_kept_tile(plan, *row, [&](KeptTile kept) { writer.add(kept, keys); });
    writer.close();
  });
}

}  // namespace maskl::device
