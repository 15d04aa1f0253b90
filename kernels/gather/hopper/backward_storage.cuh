// What the warps of Hopper's key-major backward kernel share. An item is 128 keys, and a step 64 gathered rows.
#pragma once

#include "gather/backward/pairs.cuh"
#include "gather/hopper/copies.cuh"

namespace maskl::device {

struct KeysItem {
  KeyList list;
  KeyRun keys;  ///< They all exist.
  i32 steps;    ///< 0 after the last item.
  bool is_listed;
};

/// The RowStatistics of a step, field by field.
struct alignas(16) StepRows {
  float shift[warpgroup_rows], delta[warpgroup_rows], residue[warpgroup_rows];
  i32 number[warpgroup_rows], head[warpgroup_rows], position[warpgroup_rows];
  bool keep_all;  ///< Every row that exists is proved to keep all the item's keys.

  MASKL_INLINE RowStatistics operator[](i32 row) const {
    return {shift[row], delta[row], residue[row], number[row], head[row], position[row]};
  }
  MASKL_INLINE void set(i32 row, const RowStatistics& to) {
    shift[row] = to.shift, delta[row] = to.delta, residue[row] = to.residue;
    number[row] = to.number, head[row] = to.head, position[row] = to.position;
  }
};

template <class Config>
struct alignas(1024) KeysStorage {
  static constexpr i32 keys = Config::tile_columns;
  static constexpr i32 items = 2;
  static constexpr i32 noted_steps = 2 * Config::stages;
  static constexpr i32 loaders = 2;
  static_assert(keys == Config::warps * warp_rows && Config::tile_rows == warpgroup_rows);

  char k[keys * slabs_for(Config::head_dim) * slab_row_bytes];
  char v[keys * slabs_for(Config::value_dim) * slab_row_bytes];
  char q[Config::stages][warpgroup_rows * slabs_for(Config::head_dim) * slab_row_bytes];
  char d_out[Config::stages][warpgroup_rows * slabs_for(Config::value_dim) * slab_row_bytes];
  char d_scores[2][keys * slab_row_bytes];  ///< Keys by rows.
  StepRows rows[noted_steps];
  KeysItem item[items];

  Pipeline<items> described;             ///< The scheduler to all other warps.
  Pipeline<noted_steps> rows_noted;      ///< The scheduler to the loaders and the consumers.
  Pipeline<1> keys_loaded;               ///< The loaders to the consumers, once an item.
  Pipeline<Config::stages> rows_loaded;  ///< The same, once a step.
  Barrier scores_written[2];             ///< The consumers to the fencer, who passes that on:
  Pipeline<2> scores_shared;

  MASKL_INLINE void init() {
    described.init(Config::warps + loaders + 1);
    rows_noted.init(Config::warps + loaders);
    keys_loaded.init(Config::warps, loaders);
    rows_loaded.init(Config::warps, loaders);
    for (Barrier& written : scores_written) written.init(Config::warps);
    scores_shared.init(Config::warps);
  }

  /// Calls visit(item, its number, its steps) for each, and then frees it.
  template <class Visit>
  MASKL_INLINE void for_each_item(Visit visit) {
#pragma unroll 1
    for (u32 number = 0;; ++number) {
      described.wait(number);
      const i32 steps = uniform(item[number % items].steps);
      if (steps == 0) return;
      visit(item[number % items], number, steps);
      __syncwarp();
      described.release(number);
    }
  }
};

}  // namespace maskl::device
