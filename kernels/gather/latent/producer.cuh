// The warpgroup that gathers queries and keys into swizzled tiles, by cp.async. Each warp fills 16 rows.
#pragma once

#include "gather/latent/storage.cuh"
#include "portable/tile.cuh"

namespace maskl::device {

template <class Config, class Lists>
class LatentProducer {
  using Shared = LatentStorage<Config>;
  using Element = typename Config::Element;
  static constexpr i32 rows_at_once = warp_size / slab_chunks;

 public:
  MASKL_INLINE LatentProducer(const GatherArguments& args, const typename Lists::Data& mask, Shared& shared, i32 warp)
      : args_(args), mask_(mask), shared_(shared), warp_(warp) {}

  MASKL_INLINE void run() {
    Segments<Config> segments(args_);
    u32 step = 0, opened = 0;
    for (Segment segment; segments.next(segment); ++opened) {
      KeyFinder<Config, Lists> finder(args_, mask_, segment, warp_);
      const Element* previous = nullptr;
#pragma unroll 1
      for (i32 i = 0; i < segment.steps; ++i, ++step) {
        const FoundKeys<Element> found = finder.next();
        load_keys(step, found);
        // The first keys have room before the last queries are done with.
        if (i == 0) load_queries(segment, opened);
        if (args_.values_apart && i > 0) load_values(step - 1, previous);
        previous = found.mine;
      }
      if (args_.values_apart) load_values(step - 1, previous);
    }
    commit_copies();
    wait_for_copies<0>();
  }

 private:
  MASKL_INLINE void load_keys(u32 step, const FoundKeys<Element>& found) {
    const u32 parity = parity_of_keys(args_, step);
    const u32 leading = leading_half(args_, step);
    BufferHalf* halves = shared_.halves[step % 2];
    char* tile = shared_.keys[step % 2];
    halves[0].freed.wait(parity ^ 1);
    copy<Shared::half_slabs>(tile, leading * Shared::half_slabs, found.mine, 0);
    copy<Shared::slabs - 2 * Shared::half_slabs, true>(tile, 2 * Shared::half_slabs, found.mine, 0);
    shared_.notes[step % 2].write(warp_, found);
    publish(halves[0].filled);
    halves[1].freed.wait(parity ^ 1);
    copy<Shared::half_slabs>(tile, (leading ^ 1) * Shared::half_slabs, found.mine, 0);
    publish(halves[1].filled);
  }

  MASKL_INLINE void load_values(u32 step, const Element* mine) {
#pragma unroll 1
    for (u32 turn = 0; turn < 2; ++turn) {
      BufferHalf& half = shared_.halves[step % 2][turn];
      half.freed.wait(parity_of_values ^ 1);
      copy<Shared::half_slabs>(shared_.keys[step % 2], (leading_half(args_, step) ^ turn) * Shared::half_slabs, mine,
                               chunk_keys);
      publish(half.filled);
    }
  }

  MASKL_INLINE void load_queries(const Segment& segment, u32 opened) {
    const i32 row = segment.first_row + warp_ * warp_rows + lane_index() % warp_rows;
    const Corner at = ListRow::at(args_.plan, segment.list, row).corner(args_.plan, segment.list);
    const Element* mine = row < segment.end_row ? row_of<Element>(args_.q, at, 0) : nullptr;
    shared_.q_freed.wait((opened + 1) % 2);
    copy<Shared::slabs, true>(shared_.q, 0, mine, 0);
    publish(shared_.q_filled);
  }

  /// Of the rows that the lanes from `first_lane` on have found. Slabs that `may_end` the row may be partly zeros.
  template <i32 slabs, bool may_end = false>
  MASKL_INLINE void copy(char* tile, u32 first_slab, const Element* mine, i32 first_lane) const {
    constexpr i32 chunk_columns = chunk_bytes / sizeof(Element);
    const u32 chunk = lane_index() % slab_chunks;
    const u32 column = first_slab * slab_columns + chunk * chunk_columns;
#pragma unroll
    for (i32 base = 0; base < (slabs > 0 ? warp_rows : 0); base += rows_at_once) {
      const u32 row = base + lane_index() / slab_chunks;
      const u64 found = __shfl_sync(all_lanes, reinterpret_cast<u64>(mine), first_lane + row);
      const Element* from = reinterpret_cast<const Element*>(found) + column;
      char* to = tile + first_slab * Shared::slab_bytes + swizzled<Shared::side>(warp_ * warp_rows + row, chunk);
#pragma unroll
      for (i32 slab = 0; slab < slabs; ++slab) {
        const bool is_inside =
            !may_end || Config::head_dim % slab_columns == 0 || column + slab * slab_columns < Config::head_dim;
        copy_chunk(reinterpret_cast<Element*>(to + slab * Shared::slab_bytes), from + slab * slab_columns,
                   found != 0 && is_inside);
      }
    }
  }

  static MASKL_INLINE void publish(Barrier& filled) {
    filled.include_copies();
    __syncwarp();
    if (elected()) filled.arrive();
  }

  const GatherArguments& args_;
  const typename Lists::Data& mask_;
  Shared& shared_;
  const i32 warp_;
};

}  // namespace maskl::device
