// The warp that claims items and turns their rows of the plan into one flat stream of tiles.
#pragma once

#include "hopper/storage.cuh"

namespace maskl::device {

/// One for each stream: its launches run one after another, and each leaves the counter at zero.
__device__ u32 ticket_counters[stream_counters];

template <class Config>
class Scheduler {
 public:
  MASKL_INLINE Scheduler(const ForwardArguments& args, Storage<Config>& shared) : args_(args), shared_(shared) {}

  MASKL_INLINE void run() {
    for (u32 ticket = blockIdx.x; ticket < args_.items; ticket = next_ticket()) {
      const TileRow* row = claim(ticket);
      if (row == nullptr) continue;
      stream_row(*row);
      ++items_;
    }
    push({Tile::stop | Tile::first});
  }

 private:
  /// Each block draws once for each item that it looks at, so the launch's last draw wraps the counter to zero.
  MASKL_INLINE u32 next_ticket() const {
    u32* counter = args_.counter != nullptr ? args_.counter : &ticket_counters[args_.counter_index];
    u32 drawn = 0;
    if (lane_index() == 0) drawn = atomicInc(counter, args_.items - 1);
    return gridDim.x + __shfl_sync(all_lanes, drawn, 0);
  }

  /// Tickets go by section, then run of copies, then rank in the section, then copy. Null for an unused row.
  MASKL_INLINE const TileRow* claim(u32 ticket) {
    const Plan& plan = args_.plan;
    const Grid& grid = plan.grid;
    const u32 copies = args_.copies;
    const u32 section = ticket / (plan.section_rows * copies);
    ticket -= section * plan.section_rows * copies;
    const i32 section_end = grid.rows.slots - section * plan.section_rows;
    const u32 section_rows = min(plan.section_rows, section_end);
    const u32 first_copy = ticket / (section_rows * args_.copies_per_run) * args_.copies_per_run;
    ticket -= first_copy * section_rows;
    const u32 run_copies = min(static_cast<u32>(args_.copies_per_run), copies - first_copy);
    const u32 rank = ticket / run_copies;
    const u32 head_in_batch = (first_copy + ticket - rank * run_copies) * args_.heads_per_tile;
    const u32 shared_b = head_in_batch / grid.batch.heads;
    const u32 head = head_in_batch - shared_b * grid.batch.heads;

    const TileRow* row =
        plan.schedule + (grid.heads == 1 ? 0 : head * grid.rows.slots) + section_end - section_rows + rank;
    const i32 first_query = row->first_query;
    if (first_query < 0) return nullptr;
    if (elected()) {
      const u32 kv_head = head / (static_cast<u32>(grid.batch.heads) / grid.batch.kv_heads);
      const Item item{row->sequence, static_cast<i32>(row->b + shared_b), first_query, static_cast<i32>(head),
                      static_cast<i32>(kv_head)};
      shared_.item(items_) = item;
#if TUNE_PREFETCH
      Corner at = corner_of(grid.batch.q, item.sequence.q, item.b, item.first_head, first_query);
      for (; at.column < Config::head_dim; at.column += slab_columns) prefetch_box(args_.q, at);
#endif
    }
    return row;
  }

  /// From the last key to the first: the largest scores tend to lie near the diagonal, and finding them early saves
  /// rescaling. Each tile is held back until it is known whether another follows.
  MASKL_INLINE void stream_row(const TileRow& row) {
    const Plan& plan = args_.plan;
    const TileWord* words = plan.words + static_cast<i64>(row.id) * plan.grid.key_spans.per_sequence;
    const i32 kv_len = row.sequence.kv.len;
    const i32 first_word = row.first_word;
    Tile held{Tile::first | Tile::ragged, kv_len, items_, 0};
    for (i32 end = row.end_word; end > first_word; end -= warp_size) {
      const i32 index = end - warp_size + lane_index();
      const TileWord mine = index >= first_word ? words[index] : TileWord{};
      for (u32 live = __ballot_sync(all_lanes, mine.kept != 0); live != 0; live &= low_bits(highest_bit(live))) {
        const i32 owner = highest_bit(live);
        for (u32 kept = __shfl_sync(all_lanes, mine.kept, owner); kept != 0; kept &= low_bits(highest_bit(kept))) {
          const i32 bit = highest_bit(kept);
          const bool is_first = held.first_key == kv_len;
          if (!is_first) push(held);
          held.first_key = ((end - warp_size + owner) * span_tiles + bit) * tile_keys;
          held.slot = __shfl_sync(all_lanes, mine.first_slot + __popc(mine.tried & low_bits(bit)), owner);
          held.flags = (is_first ? Tile::first : 0) | (held.first_key + tile_keys > kv_len ? Tile::ragged : 0);
          if ((__shfl_sync(all_lanes, mine.dropped, owner) >> bit & 1) != 0) {
            held.flags |= held.slot < static_cast<u32>(plan.capacity) ? Tile::has_bits : Tile::evaluate;
          }
        }
      }
    }
    held.flags |= Tile::last;
    push(held);
  }

  MASKL_INLINE void push(const Tile& tile) {
    Barrier& ready = shared_.described.acquire(tiles_);
    __syncwarp();
    if (elected()) {
      shared_.tile(tiles_) = tile;
      ready.arrive();
    }
    ++tiles_;
  }

  const ForwardArguments& args_;
  Storage<Config>& shared_;
  u32 items_ = 0;
  u32 tiles_ = 0;
};

}  // namespace maskl::device
