// One step's keys and values in shared memory, and how a block fetches them. A step is 16 keys for each warp.
#pragma once

#include "attention/key_rows.cuh"
#include "decode/products.cuh"

namespace maskl::device {

/// What a thread must know to start a step.
struct StepAhead {
  i32 key_and_full;  ///< As a DecodeTile's, but of the step.
  KeyRow place;      ///< Of this thread's key.
};

template <class Config>
struct DecodeStage {
  using Stored = typename Config::Stored;
  static constexpr i32 warp_keys = 16;
  static constexpr i32 keys = Config::warps * warp_keys;
  static constexpr i32 per_tile = tile_keys / keys;
  using Values = StepTile<Config, keys, Config::value_part>;

  StepTile<Config, keys, Config::head_dim> k;
  Values v;
  union {
    unsigned short keepers[Config::warps][keys];  ///< For each block of 16 rows and each key: which rows keep it.
    u32 findings[Config::warps];                  ///< A team has no keepers, and its warps compare notes here.
  };
  i32 first_key;  ///< For a team, plus 1 if every row keeps all the keys.

  /// Both halves of a warp have the same keys.
  static MASKL_INLINE i32 slot_of(i32 warp) { return warp * warp_keys + lane_index() % warp_keys; }

  /// Of a step of the tile, among sequence b's `extent`.
  static MASKL_INLINE StepAhead look_ahead(const DecodeArguments& args, i32 b, const Extent& extent,
                                           i32 tile_key_and_full, i32 step, i32 warp) {
    const i32 key_and_full = tile_key_and_full + step % per_tile * keys;
    const KeyRows<Config::paged> rows{args.pages, args.batch.kv};
    return {key_and_full, rows.find(b, extent, (key_and_full & ~1) + slot_of(warp))};
  }

  /// Where this thread's key lies: in K for a warp's first half, and in V for its second. Null for a page out of range.
  static MASKL_INLINE const Stored* address_of(const DecodeArguments& args, KeyRow place, i32 kv_head) {
    const KeyRows<Config::paged> rows{args.pages, args.batch.kv};
    const Stored* in_k = rows.template address<Stored>(args.k, place, kv_head);
    const Stored* in_v = rows.template address<Stored>(args.v, place, kv_head);
    if (Config::paged && in_k == nullptr) return nullptr;
    return lane_index() < warp_keys ? in_k : in_v + first_value_column<Config>();
  }

  /// `mine` is from address_of(), or null for a key that is not to be read.
  MASKL_INLINE void start_copies(const Stored* mine, i32 warp, Eviction eviction) {
    copy_found_rows<false>(k, warp * warp_keys, Config::head_dim, mine, 0, eviction);
    copy_found_rows<false>(v, warp * warp_keys, used_value_columns<Config>(), mine, warp_keys, eviction);
  }
};

/// Where a segment's results go.
struct Destination {
  i64 first_partial;
  i32 partials_per_row;  ///< 0 if this block finishes the rows.
};

template <class Config, bool parks_queries = Config::parks_queries>
struct DecodeStorage {
  DecodeStage<Config> stages[Config::stages];
  /// It is found early and needed late, and registers are too few to hold it.
  Destination destination;

  MASKL_INLINE DecodeQueries<Config, false> queries() { return DecodeQueries<Config, false>(); }
};

template <class Config>
struct DecodeStorage<Config, true> : DecodeStorage<Config, false> {
  ParkedQueries<Config> parked;

  MASKL_INLINE DecodeQueries<Config, true> queries() { return DecodeQueries<Config, true>(&parked); }
};

/// Keeps all stages but one in flight. fetch(step, stage) starts a step's copies, and use(stage) follows once they have
/// landed. meanwhile() is for what can wait until the first copies are on their way.
template <class Config, class Fetch, class Meanwhile, class Use>
MASKL_INLINE void stream_steps(DecodeStage<Config>* stages, i32 steps, Fetch fetch, Meanwhile meanwhile, Use use) {
#pragma unroll 1
  for (i32 step = 1 - Config::stages; step < steps; ++step) {
    if constexpr (Config::stages > 1) wait_for_copies<Config::stages - 2>();
    // Everyone's copies for this step have landed, and everyone has left the stage that is filled next.
    __syncthreads();
    const i32 ahead = step + Config::stages - 1;
    if (ahead < steps) fetch(ahead, stages[ahead % Config::stages]);
    commit_copies();
    if (ahead == max(Config::stages - 2, 0)) meanwhile();
    if constexpr (Config::stages == 1) {
      wait_for_copies<0>();
      __syncthreads();
    }
    if (step >= 0) use(stages[step % Config::stages]);
  }
}

}  // namespace maskl::device
