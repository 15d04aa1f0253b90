// What the backward kernel's warps share. An item is a tile of keys of one key head. Its stream has a tile, here called
// a step, for each block of queries that keeps some of them, in each of that key head's query heads.
#pragma once

#include "attention/backward/differentiate.cuh"
#include "hopper/backward/dq_share.cuh"
#include "hopper/stream.cuh"
#include "ptx/wgmma.cuh"

namespace maskl::device {

/// Narrow items have 128 keys, and 64 queries a step, or with one slab 128. Wide ones have 64 keys and 64 queries. All
/// their tiles are as wide as the wider of keys and values. Deep ones have 128 keys of three slabs, and values of two.
template <class Config>
struct alignas(1024) BackwardStorage {
  static constexpr i32 keys = Config::tile_rows;
  static constexpr i32 step_queries = Config::tile_columns;
  static constexpr i32 wider_dim = Config::head_dim > Config::value_dim ? Config::head_dim : Config::value_dim;
  static constexpr i32 slabs = slabs_for(wider_dim);
  static constexpr bool is_wide = keys == 64;
  static constexpr bool is_deep = !is_wide && slabs > 2;
  static constexpr bool is_narrow = !is_wide && !is_deep;
  static constexpr i32 value_slabs = is_deep ? 2 : slabs;
  static constexpr i32 warp_queries = is_narrow ? step_queries : step_queries / 2;  ///< At a time.
  static constexpr i32 key_stages = slabs > 2 ? 1 : 2;
  static constexpr u32 pair_bytes = keys * step_queries * sizeof(typename Config::Element);
  static_assert(Config::warps == 2 * warpgroup_warps);
  static_assert(is_wide ? step_queries == 64 && slabs > 2 : keys == 128 && (step_queries == 64 || slabs == 1));
  static_assert(!is_deep || (slabs == 3 && Config::value_dim <= 128));

  char k[key_stages][keys * slabs * slab_row_bytes];
  char v[key_stages][keys * value_slabs * slab_row_bytes];  ///< Once a narrow item is done, also stages its dV and dK.
  char q[Config::stages][step_queries * slabs * slab_row_bytes];
  char d_out[Config::stages][step_queries * value_slabs * slab_row_bytes];
  char d_scores[2][(is_wide ? 2 : 1) * pair_bytes];  ///< Keys by queries. Wide ones are followed by weights().
  StatisticsFor<Config> statistics[Config::stages];
  GivenTurn turns[turn_slots];
  TileStream<Config::stages> stream;

  Pipeline<key_stages> keys_loaded;         ///< Loader to consumers, once an item: K and V.
  Pipeline<Config::stages> queries_loaded;  ///< Loader to consumers, once a step; it also publishes the Tile.
  Pipeline<2> scores_shared;                ///< Consumers to one another, once a step, by run_fencer(). Not if wide.
  Pipeline<turn_slots> turn_given;  ///< Loader to consumers and to run_passer(), which alone releases it, once a step.
  Pipeline<1> table_loaded;         ///< Loader to consumers, once a step. See table_tile.cuh.
  Barrier turn_ended[turn_slots];   ///< Consumers to run_passer().
  Barrier scores_written[2];
  Barrier landed;  ///< TMA to loader, for tiles whose tails the loader must clear.

  MASKL_INLINE char* weights(u32 step) { return d_scores[step % 2] + pair_bytes; }

  /// The corner of a warp's pairs in a step.
  static MASKL_INLINE i32 first_key(i32 warp) { return (is_wide ? warp % warpgroup_warps : warp) * warp_rows; }
  static MASKL_INLINE i32 first_query(i32 warp) { return is_wide ? warp / warpgroup_warps * warp_queries : 0; }

  /// A warpgroup multiplies half of a step's dQ: of 128 queries the first or the last, and of 64 the first dims or the
  /// last. With three slabs, wide ones both have the middle one. Deep ones cut the dims up themselves.
  static constexpr bool halves_dims = step_queries == 64;
  static constexpr i32 dq_columns =
      halves_dims ? (is_deep ? slabs * slab_columns : (slabs > 2 ? 128 : 32 * slabs)) : round_up(Config::head_dim, 16);
  static MASKL_INLINE i32 first_dq_row(i32 warp) { return (halves_dims ? warp % warpgroup_warps : warp) * warp_rows; }
  static MASKL_INLINE i32 first_dq_column(i32 warp) {
    return halves_dims ? warp / warpgroup_warps * (slabs * slab_columns - dq_columns) : 0;
  }
  /// Counted from the first of a deep piece.
  static MASKL_INLINE DqColumns own_dq_columns(i32 warp, i32 piece) {
    if (is_deep) return {0, Config::head_dim == dq_columns ? slab_columns : Config::head_dim - piece};
    constexpr i32 shared = is_wide && slabs == 3 ? slab_columns / 2 : 0;
    const bool is_second = warp >= warpgroup_warps;
    const i32 existing =
        Config::head_dim == slabs * slab_columns ? dq_columns : Config::head_dim - first_dq_column(warp);
    return {is_second ? shared : 0, least(existing, dq_columns - (is_second ? 0 : shared))};
  }
  /// An item's K, from that column on.
  MASKL_INLINE SharedMatrix<keys> keys_from(u32 item, u32 column) const {
    return SharedMatrix<keys>(shared_address(k[item % key_stages]) + column / slab_columns * keys * slab_row_bytes +
                              column % slab_columns * 2);
  }

  MASKL_INLINE void init() {
    stream.described.init(1);
    keys_loaded.init(Config::warps);
    queries_loaded.init(Config::warps);
    scores_shared.init(Config::warps);
    turn_given.init(1);
    if (Config::table_queries > 0) table_loaded.init(Config::warps);
    for (Barrier& ended : turn_ended) ended.init(Config::warps);
    for (Barrier& written : scores_written) written.init(Config::warps);
    landed.init(1);
    fence_for_async_units();
  }
};

}  // namespace maskl::device
