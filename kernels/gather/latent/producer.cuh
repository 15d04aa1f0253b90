// The warpgroup that gathers queries and keys into swizzled tiles, by cp.async. Each warp fills 16 rows.
#pragma once

#include "attention/lane.cuh"
#include "attention/scaled_rows.cuh"
#include "gather/hopper/copies.cuh"
#include "gather/latent/storage.cuh"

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
      if constexpr (Config::has_scaled_rows) {
        widen_segment(segment, finder, step, opened);
      } else {
        load_segment(segment, finder, step, opened);
      }
    }
    drain_copies();
  }

 private:
  MASKL_INLINE void load_segment(const Segment& segment, KeyFinder<Config, Lists>& finder, u32& step, u32 opened) {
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

  MASKL_INLINE void load_keys(u32 step, const FoundKeys<Element>& found) {
    const u32 parity = parity_of_keys(args_, step);
    const u32 leading = leading_half(args_, step);
    BufferHalf* halves = shared_.halves[step % 2];
    char* tile = shared_.keys[step % 2];
    halves[0].freed.wait(parity ^ 1);
    copy<Shared::half_slabs>(tile, leading * Shared::half_slabs, found.mine, 0);
    copy<Shared::slabs - 2 * Shared::half_slabs, true>(tile, 2 * Shared::half_slabs, found.mine, 0);
    shared_.notes[step % 2].write(warp_, found);
    halves[0].filled.arrive_after_copies();
    halves[1].freed.wait(parity ^ 1);
    copy<Shared::half_slabs>(tile, (leading ^ 1) * Shared::half_slabs, found.mine, 0);
    halves[1].filled.arrive_after_copies();
  }

  /// A lane's part of one scale's columns, in each of four rows of MLA's fp8.
  struct ScaledGroup {
    uint2 bytes[warp_rows / rows_at_once][scaled_row::group / slab_columns];
    float scale;  ///< Of the row that the lane has found.
  };

  /// Rows pass through registers, half a step ahead of those that are being widened.
  MASKL_INLINE void widen_segment(const Segment& segment, KeyFinder<Config, Lists>& finder, u32& step, u32 opened) {
    constexpr u32 half_columns = scaled_row::values / 2;
    const auto first_column = [&](u32 half) {
      return (leading_half(args_, step + half / 2) ^ half % 2) * half_columns;
    };
    load_queries(segment, opened);
    FoundKeys<Element> found{};
    ScaledGroup groups[2];
    // Half number 2 is the next step's first, and the first round only reads.
    --step;
#pragma unroll 1
    for (i32 round = -1; round < 2 * segment.steps; ++round) {
      const u32 half = round & 1;
      char* tile = shared_.keys[step % 2];
      BufferHalf& barriers = shared_.halves[step % 2][half];
      if (half == 1) {
        found = round + 1 < 2 * segment.steps ? finder.next() : FoundKeys<Element>{};
        finder.template prefetch<scaled_row::bytes>();
      }
      if (round >= 0) barriers.freed.wait(parity_of_keys(args_, step) ^ 1);
      if (half == 0) {
        copy<1>(tile, 2 * Shared::half_slabs, found.mine != nullptr ? row_of_tail(found.mine) : nullptr, 0);
        shared_.notes[step % 2].write(warp_, found);
      }
#pragma unroll
      for (u32 i = 0; i < 2; ++i) {
        if (round >= 0) write_group(tile, first_column(half) + i * scaled_row::group, groups[i]);
        if (i == 1 && round >= 0) {
          fence_for_async_units();
          barriers.filled.arrive_after_copies();
        }
        groups[i] = read_group(found.mine, first_column(half + 1) + i * scaled_row::group);
      }
      step += half;
    }
  }

  static MASKL_INLINE ScaledGroup read_group(const Element* mine, u32 column) {
    ScaledGroup group{};
#pragma unroll
    for (i32 i = 0; i < warp_rows / rows_at_once; ++i) {
      const SourceRow<Element> row = rows_found(mine)(i * rows_at_once);
      const uint2* bytes = reinterpret_cast<const uint2*>(bytes_of(row.data) + column) + lane_index() % slab_chunks;
      if (!row.exists) continue;
      group.bytes[i][0] = __ldg(bytes);
      group.bytes[i][1] = __ldg(bytes + slab_chunks);
    }
    if (mine != nullptr && lane_index() < chunk_keys) group.scale = scale_at(mine, column);
    return group;
  }

  MASKL_INLINE void write_group(char* tile, u32 column, const ScaledGroup& group) const {
    // Otherwise each row's address would hold a register throughout.
    const u32 lane = Lane().index;
#pragma unroll
    for (i32 i = 0; i < warp_rows / rows_at_once; ++i) {
      char* to = tile + column / slab_columns * Shared::slab_bytes +
                 swizzled<Shared::side>(warp_ * warp_rows + i * rows_at_once + lane / slab_chunks, lane % slab_chunks);
      const float scale = __shfl_sync(all_lanes, group.scale, i * rows_at_once + lane / slab_chunks);
      *reinterpret_cast<uint4*>(to) = scale_eight(group.bytes[i][0], scale);
      *reinterpret_cast<uint4*>(to + Shared::slab_bytes) = scale_eight(group.bytes[i][1], scale);
    }
  }

  MASKL_INLINE void load_values(u32 step, const Element* mine) {
#pragma unroll 1
    for (u32 turn = 0; turn < 2; ++turn) {
      BufferHalf& half = shared_.halves[step % 2][turn];
      half.freed.wait(parity_of_values ^ 1);
      copy<Shared::half_slabs>(shared_.keys[step % 2], (leading_half(args_, step) ^ turn) * Shared::half_slabs, mine,
                               chunk_keys);
      half.filled.arrive_after_copies();
    }
  }

  MASKL_INLINE void load_queries(const Segment& segment, u32 opened) {
    const i32 row = segment.first_row + warp_ * warp_rows + lane_index() % warp_rows;
    const Corner at = ListRow::at(args_.plan, segment.list, row).corner(args_.plan, segment.list);
    const Element* mine = row < segment.end_row ? row_of<Element>(args_.q, at, 0) : nullptr;
    shared_.q_freed.wait((opened + 1) % 2);
    copy<2 * Shared::half_slabs>(shared_.q, 0, mine, 0);
    if (mine != nullptr && args_.q_tail.data != nullptr)
      mine = row_of<Element>(args_.q_tail, at, 0) - Config::value_dim;
    copy<Shared::slabs - 2 * Shared::half_slabs, true>(shared_.q, 2 * Shared::half_slabs, mine, 0);
    shared_.q_filled.arrive_after_copies();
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

  const GatherArguments& args_;
  const typename Lists::Data& mask_;
  Shared& shared_;
  const i32 warp_;
};

}  // namespace maskl::device
