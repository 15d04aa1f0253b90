// What the warps of Hopper's key-major forward kernels share. An item is a tile of rows, and one or two runs of keys.
#pragma once

#include "gather/hopper/copies.cuh"
#include "gather/scattered_rows.cuh"

namespace maskl::device {

template <class Config>
struct RowsItem {
  KeyList list;  ///< Its `others` are the item's keys, all of which exist.
  i32 first_list;
  i32 rows;  ///< 0 after the last item.
  i32 steps;
  i32 earlier_steps;  ///< Those of the first run.
  /// For each row: its pair in the Inversion, or in the remainder its list's runs. Spare rows repeat the last one.
  i32 words[Config::tile_rows];

  /// They end where their run does, which may be past the step.
  MASKL_INLINE KeyRun keys_of(i32 step) const {
    const bool is_later = step >= earlier_steps;
    const KeyRun run = list.others[is_later ? 1 : 0];
    return {run.first + (step - (is_later ? earlier_steps : 0)) * Config::tile_columns, run.end};
  }
};

template <class Config>
struct alignas(1024) RowsStorage {
  static constexpr i32 items = 4;
  static constexpr i32 loaders = 3;
  static_assert(Config::tile_rows == Config::warps * warp_rows);

  char q[Config::tile_rows * slabs_for(Config::head_dim) * slab_row_bytes];  ///< On its way to registers.
  char k[Config::stages][Config::tile_columns * slabs_for(Config::head_dim) * slab_row_bytes];
  char v[Config::stages][Config::tile_columns * slabs_for(Config::value_dim) * slab_row_bytes];
  RowsItem<Config> item[items];

  Pipeline<items> described;  ///< The scheduler to all other warps.
  Pipeline<1> q_loaded;       ///< Each loader to the consumers. An item without steps has no queries.
  Pipeline<Config::stages> k_loaded, v_loaded;

  MASKL_INLINE void init() {
    described.init(Config::warps + loaders);
    q_loaded.init(Config::warps);
    k_loaded.init(Config::warps);
    v_loaded.init(Config::warps);
  }

  /// Calls visit(item) for each, and then frees it.
  template <class Visit>
  MASKL_INLINE void for_each_item(Visit visit) {
#pragma unroll 1
    for (u32 number = 0;; ++number) {
      described.wait(number);
      if (uniform(item[number % items].rows == 0)) return;
      visit(item[number % items]);
      __syncwarp();
      described.release(number);
    }
  }
};

}  // namespace maskl::device
