// A score's table of pairs in the narrow backward kernel. One step's tile follows the block's storage, queries by keys,
// with as many queries as there is room for. Consumers read the others' entries from device memory.
#pragma once

#include "hopper/backward/storage.cuh"
#include "hopper/tiles.cuh"

namespace maskl::device {

template <class Config, class Score>
class StepTable {
  using Shared = BackwardStorage<Config>;
  static constexpr i32 slabs = slabs_for(Shared::keys);

 public:
  static constexpr i32 queries = Score::has_tile ? Config::table_queries : 0;
  static constexpr u32 bytes = queries * slabs * slab_row_bytes;
  static_assert(queries % 8 == 0 && sizeof(Shared) + bytes <= Config::shared_bytes);

  MASKL_INLINE StepTable(Shared& shared, u32 number, i32 warp = 0) : shared_(shared), number_(number), warp_(warp) {}

  /// Called by the loader for every entry of the stream, since consumers wait for each.
  MASKL_INLINE void start_loading(const BackwardArguments& args, const typename Score::Data& data,
                                  const Tile& tile) const {
    if constexpr (queries > 0) {
      const bool exists = !tile.is(Tile::blank | Tile::stop);
      Corner at{};
      if (exists) {
        const Item& item = shared_.stream.item(tile.item);
        const Context c = context_of(args.batch, item.b, item.first_head + tile.head_in_item(), item.sequence);
        at = Score::tile_corner(data, c, Score::head(data, c), c.sequence.q.offset + tile.first_column,
                                c.sequence.kv.offset + item.first_row);
      }
      Barrier& filled = shared_.table_loaded.acquire(number_);
      fence_for_async_units();  // Consumers read the last tile by ordinary loads.
      if (!elected()) return;
      filled.arrive_expecting(exists ? bytes : 0);
#pragma unroll
      for (i32 slab = 0; exists && slab < slabs; ++slab) {
        load_box(address() + slab * queries * slab_row_bytes, args.table_map,
                 {at.column + slab * slab_columns, at.row, at.head, 0}, filled, Eviction::normal);
      }
    }
  }

  MASKL_INLINE void await() const {
    if constexpr (queries > 0) shared_.table_loaded.wait(number_);
  }
  MASKL_INLINE void release() const {
    if constexpr (queries > 0) shared_.table_loaded.release(number_);
  }

  /// The entries of a warp's eight accumulators from `first` on. Those of queries that it lacks are of no use.
  MASKL_INLINE void load(i32 first, float (&to)[8]) const {
    if constexpr (queries > 0) {
      const u32 lane = lane_.index;
      const u32 first_row = min(2 * first, queries - 8), second_half = first_row + 8 < queries ? 8 : 0;
      const u32 chunk = Shared::first_key(warp_) / 8 + lane / 8 % 2;
      u32 packed[4];
      load_matrices_transposed(
          address() + swizzled<queries>(lane % 8, chunk) + (first_row + lane / 16 * second_half) * slab_row_bytes,
          packed);
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        const float2 both = unpack<typename Score::TileEntry>(packed[i]);
        to[2 * i] = both.x, to[2 * i + 1] = both.y;
      }
    }
  }

 private:
  MASKL_INLINE u32 address() const { return shared_address(&shared_) + sizeof(Shared); }

  Shared& shared_;
  const u32 number_;
  const i32 warp_;
  const Lane lane_;
};

}  // namespace maskl::device
