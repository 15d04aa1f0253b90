// How one warp brings a tile of a reordered program's slots into shared memory, straight from the caller's tensor: by
// TMA where they are boxes of a lattice, and else by cp.async, a row at a time.
#pragma once

#include "ptx/async.cuh"

namespace maskl::device {

/// Only tensors of many rows are reordered, so it fits.
MASKL_INLINE u32 row_bytes_of(const Strided& tensor) { return static_cast<u32>(tensor.row_stride) * 2; }

/// Hides how it was made, so that the compiler does not work it out again for each row.
MASKL_INLINE const char* opaque_address(const void* address) {
  u64 bits = reinterpret_cast<u64>(address);
  asm("" : "+l"(bits));
  return reinterpret_cast<const char*>(bits);
}

/// Up to 128 slots of some heads, which follow each other in a tile. Making one starts to read the tables, so it comes
/// before the wait for a buffer. That also brings close what storing these rows will read.
struct OrderedRows {
  const Strided& tensor;
  const TensorMap& map;
  i32 dim;
  Corner at;  ///< Its row is a multiple of corner_slots, as `count` is, unless its outer is negative: that gives zeros.
  i32 count;
  i32 heads = 1;
  int4 my_tokens = four_tokens_from(4 * lane_index());
  i32 my_origin = tensor.box_tokens != 0 && has_slot(lane_index() * corner_slots)
                      ? __ldg(&corner(lane_index() * corner_slots)->origin)
                      : BoxCorner::empty;

  MASKL_INLINE i32 rows_at_once() const { return rows_of_a_copy(count, tensor.box_tokens); }
  MASKL_INLINE bool has_slot(i32 row) const { return at.outer >= 0 && row < min(count, tensor.order.slots - at.row); }
  MASKL_INLINE int4 four_tokens_from(i32 row) const {
    const i32 entry = first_entry_of(tensor.order, at.outer, at.head) + at.row + row;
    return has_slot(row) ? __ldg(reinterpret_cast<const int4*>(tensor.order.tokens + entry)) : int4{-1, -1, -1, -1};
  }
  MASKL_INLINE const BoxCorner* corner(i32 row) const {
    return corners_of(tensor.order) + static_cast<u32>(at.row + row) / corner_slots;
  }

  MASKL_INLINE bool are_boxes() const { return tensor.box_tokens != 0 && !uniform(my_origin == BoxCorner::scattered); }

  /// Calls visit(row in the tile, place in the map). The map's last axis has an entry for every 16 bytes of the tensor.
  template <class Visit>
  MASKL_INLINE void for_each_box(Visit visit) const {
#pragma unroll 1
    for (i32 row = 0; row < count; row += rows_at_once()) {
      const int4 box = has_slot(row) ? __ldg(reinterpret_cast<const int4*>(corner(row))) : int4{0, 0, 0, -1};
#pragma unroll 1
      for (i32 head = 0; head < heads; ++head) {
        const i64 first =
            at.outer * tensor.outer_stride + (at.head + head) * tensor.head_stride + box.w * tensor.row_stride;
        visit(head * count + row, int4{box.z, box.y, box.x, box.w < 0 ? -1 : static_cast<i32>(first >> 3)});
      }
    }
  }

  /// Into L2.
  template <i32 slabs>
  MASKL_INLINE void prefetch_boxes() const {
    if (!are_boxes() || !elected()) return;
    for_each_box([&](i32, int4 box) {
#pragma unroll
      for (i32 slab = 0; slab < slabs; ++slab) {
        asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
                     "r"(slab * slab_columns), "r"(box.x), "r"(box.y), "r"(box.z), "r"(box.w));
      }
    });
  }

  /// Starts to fill a tile of `rows` rows. Returns whether it gathers; finish_ordered() must follow.
  template <i32 rows, i32 slabs>
  MASKL_INLINE bool start(char* tile, Barrier& done, Eviction eviction) const {
    static_assert(!rows_are_ordered || rows <= 4 * warp_size);
    if (!are_boxes()) {
#pragma unroll 1
      for (i32 head = 0; head < heads; ++head) gather<rows, slabs>(tile + head * count * slab_row_bytes, head);
      return true;
    }
    if (elected()) {
      done.expect(heads * count * slabs * slab_row_bytes);
      for_each_box([&](i32 row, int4 box) {
#pragma unroll
        for (i32 slab = 0; slab < slabs; ++slab) {
          asm volatile(
              "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
              " [%0], [%1, {%2, %3, %4, %5, %6}], [%7], %8;" ::"r"(shared_address(tile) +
                                                                   (slab * rows + row) * slab_row_bytes),
              "l"(&map), "r"(slab * slab_columns), "r"(box.x), "r"(box.y), "r"(box.z), "r"(box.w),
              "r"(shared_address(&done)), "l"(static_cast<u64>(eviction))
              : "memory");
        }
      });
    }
    __syncwarp();
    return false;
  }

  /// Eight lanes share four neighbouring slots, whose tokens one lane holds.
  template <i32 rows, i32 slabs>
  MASKL_INLINE void gather(char* tile, i32 head) const {
    using Element = unsigned short;
    constexpr i32 chunk_columns = chunk_bytes / sizeof(Element);
    // Otherwise what follows from the lane is worked out before the loader's loop, and holds registers throughout it.
    u32 lane[1] = {threadIdx.x % warp_size};
    pin(lane);
    const i32 chunk = lane[0] % slab_chunks, my_row = lane[0] / slab_chunks * 4;
    const char* first =
        opaque_address(static_cast<const Element*>(tensor.data) + max(at.outer, 0) * tensor.outer_stride +
                       (at.head + head) * tensor.head_stride + chunk * chunk_columns);
    // One warp must keep up with the consumers, so a copy takes four instructions.
    const u32 row_bytes = row_bytes_of(tensor);
    u32 places[4];
#pragma unroll
    for (i32 i = 0; i < 4; ++i) places[i] = shared_address(tile) + swizzled<rows>(my_row + i, chunk);
    pin(places);
#pragma unroll
    for (i32 row = 0; row < rows; row += corner_slots) {
      if (row >= count) break;
      const int4 found = from_lane(my_tokens, (row + my_row) / 4);
      const u32 four[4] = {static_cast<u32>(found.x), static_cast<u32>(found.y), static_cast<u32>(found.z),
                           static_cast<u32>(found.w)};
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        const char* from = first + static_cast<u64>(four[i]) * row_bytes;
#pragma unroll
        for (i32 slab = 0; slab < slabs; ++slab) {
          const bool is_inside = (slab + 1) * slab_columns <= dim || slab * slab_columns + chunk * chunk_columns < dim;
          asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(places[i] + (slab * rows + row) *
                                                                                                      slab_row_bytes),
                       "l"(from + slab * slab_row_bytes), "r"(four[i] < tensor.order.len && is_inside ? chunk_bytes : 0)
                       : "memory");
        }
      }
    }
  }
};

/// Makes the loader's arrival. `done` then completes its phase when the tiles have landed, and `more_bytes` of another
/// copy.
MASKL_INLINE void finish_ordered(bool gathers, Barrier& done, u32 more_bytes = 0) {
  if (gathers) return done.arrive_after_copies(more_bytes);
  if (elected()) done.arrive_expecting(more_bytes);
}

/// A warp stores the first `existing` of 16 rows, whose chunks lie in a tile of `rows` rows from `staged` on.
template <class Element, i32 rows, i32 slabs>
MASKL_INLINE void scatter_rows(const char* staged, const Strided& tensor, Corner at, i32 existing, i32 dim) {
  const i32 chunk = lane_index() % slab_chunks, my_row = lane_index() / slab_chunks * 4;
  if (my_row >= existing) return;
  const RowOrder& order = tensor.order;
  const int4 tokens =
      __ldg(reinterpret_cast<const int4*>(order.tokens + (first_entry_of(order, at.outer, at.head) + at.row + my_row)));
  const i32 four[4] = {tokens.x, tokens.y, tokens.z, tokens.w};
  Element* first = static_cast<Element*>(tensor.data) + at.outer * tensor.outer_stride + at.head * tensor.head_stride;
#pragma unroll
  for (i32 i = 0; i < 4; ++i) {
    uint4* to = reinterpret_cast<uint4*>(reinterpret_cast<char*>(first) +
                                         static_cast<u64>(static_cast<u32>(four[i])) * row_bytes_of(tensor));
#pragma unroll
    for (i32 slab = 0; slab < slabs; ++slab) {
      const i32 mine = slab * slab_chunks + chunk;
      const uint4 value = *reinterpret_cast<const uint4*>(staged + swizzled<rows>(my_row + i, mine));
      if (static_cast<u32>(four[i]) < static_cast<u32>(order.len) && mine * chunk_bytes < dim * sizeof(Element))
        to[mine] = value;
    }
  }
}

}  // namespace maskl::device
