// Key-major order: for each run of keys, the queries that list it. Their order within a bin is left to chance, since no
// row's result depends on its neighbours.
#pragma once

#include "abi/key_major.h"
#include "ptx/common.cuh"

namespace maskl::device {

MASKL_INLINE i32 run_bins(const KeyList& list, i32 keys) { return keys / list.run_keys + 2; }

/// The first bin of a list's chunk.
MASKL_INLINE Bin* bins_of(const ListPlan& plan, const Inversion& inversion, i32 id, const KeyList& list) {
  const auto bins_for = [&](i32 keys) { return run_bins(list, keys) + keys / list_tile_keys + 1; };
  const Extent& keys = list.sequence.kv;
  const i32 before = plan.batch.kv.starts != nullptr ? bins_for(keys.start) - bins_for(0) + 4 * list.b
                                                     : list.b * bins_for(plan.batch.kv.max_len);
  return inversion.bins + id / plan.queries.slots * inversion.bins_per_head + before * inversion.chunks +
         list.first_query / inversion.chunk_queries * bins_for(keys.len);
}

/// Only a query whose neighbour's remainder does not reach a tile can be that tile's first or last.
MASKL_INLINE void bin_others(const ListPlan& plan, const Inversion& inversion, i32 id, const KeyList& list, Bin* bins) {
  const i32 query = list.first_query;
  const bool has_earlier = query % inversion.chunk_queries != 0;
  const bool has_later = (query + 1) % inversion.chunk_queries != 0 && query + 1 < list.sequence.q.len;
  const KeyList earlier = plan.lists[max(id - 1, 0)], later = plan.lists[min(id + 1, plan.count - 1)];
  const auto reaches = [](const KeyList& other, i32 key) {
    return (key >= other.others[0].first && key < other.others[0].end) ||
           (key >= other.others[1].first && key < other.others[1].end);
  };
#pragma unroll
  for (const KeyRun run : list.others) {
    for (i32 key = run.first; key < run.end; key += list_tile_keys) {
      Bin& bin = bins[run_bins(list, list.sequence.kv.len) + key / list_tile_keys];
      if (!has_earlier || !reaches(earlier, key)) atomicMax(&bin.flipped_first_query, position_limit - query);
      if (has_later && reaches(later, key)) continue;
      atomicMax(&bin.end_query, query + 1);
      bin.first_list = id - query;
      bin.first_key = key;
    }
  }
}

/// A thread for each run of each list, and one for its remainder. It runs twice: to count, and then to place.
template <bool places>
MASKL_INLINE void invert_kernel(const ListPlan& plan, const Inversion& inversion) {
  const u32 thread = blockIdx.x * inverting_threads + threadIdx.x;
  const i32 id = static_cast<i32>(thread / (plan.room + 1));
  const i32 place = static_cast<i32>(thread % (plan.room + 1));
  if (id >= plan.count) return;
  const KeyList list = plan.lists[id];
  if (list.queries == 0) return;
  Bin* bins = bins_of(plan, inversion, id, list);
  if (!places && place == plan.room && inversion.bins_others) bin_others(plan, inversion, id, list, bins);
  if (place >= list.runs) return;
  const i32 first_key = plan.runs[static_cast<i64>(id) * plan.room + place];
  Bin& bin = bins[(first_key + list.run_keys - 1) / list.run_keys];
  if (places) {
    inversion.pairs[atomicAdd(&bin.next_pair, 1)] = list.first_query * plan.room + place;
  } else if (atomicAdd(&bin.pairs, 1) == 0) {
    bin.first_list = id - list.first_query;
    bin.first_key = first_key;
  }
}

/// One block gives each bin its place among the pairs, and cuts it into items.
template <i32 run_keys>
MASKL_INLINE void items_kernel(const Inversion& inversion) {
  i32 pairs = 0, items = 0;
  for (i32 index = threadIdx.x; index - static_cast<i32>(threadIdx.x) < inversion.bin_count;
       index += full_block_threads) {
    const Bin bin = index < inversion.bin_count ? inversion.bins[index] : Bin{};
    const bool is_listed = bin.pairs > 0;
    const i32 first_pair = sum_before_thread(bin.pairs, pairs);
    const i32 first = is_listed ? first_pair : position_limit - bin.flipped_first_query;
    const i32 count = is_listed ? bin.pairs : max(bin.end_query - first, 0);
    const i32 pieces = min(ceil_div(count, inversion.item_queries), is_listed ? count : most_other_pieces);
    const i32 keys = is_listed ? run_keys : list_tile_keys;
    const i32 each = ceil_div(count, max(pieces, 1));
    KeyItem* item = inversion.items + sum_before_thread(pieces * ceil_div(keys, inversion.item_keys), items);
    if (is_listed) inversion.bins[index].next_pair = first_pair;
    for (i32 piece = 0; piece < pieces; ++piece) {
      for (i32 key = 0; key < keys; key += inversion.item_keys) {
        *item++ = {bin.first_list,
                   {bin.first_key + key, bin.first_key + min(key + inversion.item_keys, keys)},
                   first + piece * each,
                   clamped(count - piece * each, 0, each),
                   is_listed};
      }
    }
    __syncwarp();
  }
  if (threadIdx.x == 0) *inversion.item_count = items;
}

}  // namespace maskl::device
