// Key-major order: for each run of keys, the queries that list it. Their order within a bin is left to chance, unless
// they are sorted afterwards: no row's result depends on its neighbours, but the last bits of a key's gradient do.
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
  const i32 size = inversion.item_keys;
  const auto reaches = [&](const KeyList& other, i32 key) {
    const auto meets = [&](KeyRun run) { return max(run.first, key) < min(run.end, key + size); };
    return meets(other.others[0]) || meets(other.others[1]);
  };
#pragma unroll
  for (const KeyRun run : list.others) {
    for (i32 key = run.first < run.end ? run.first / size * size : run.end; key < run.end; key += size) {
      Bin& bin = bins[run_bins(list, list.sequence.kv.len) + key / list_tile_keys];
      if (!has_earlier || !reaches(earlier, key)) atomicMax(&bin.flipped_first_query, position_limit - query);
      if (has_later && reaches(later, key)) continue;
      atomicMax(&bin.end_query, query + 1);
      bin.first_list = id - query;
      bin.first_key = key;
    }
  }
}

/// `threads` threads share out each list's runs, and the first also takes its remainder. It runs twice: to count, and
/// then to place. Lanes that have the same bin add to it together, since every query may list one block.
template <bool places>
MASKL_INLINE void invert_kernel(const ListPlan& plan, const Inversion& inversion) {
  const u32 threads = inverting_threads_for(plan.room);
  const u32 thread = blockIdx.x * inverting_threads + threadIdx.x;
  const i32 id = static_cast<i32>(thread / threads);
  const KeyList list = plan.lists[min(id, plan.count - 1)];
  const bool is_used = id < plan.count && list.queries > 0;
  Bin* bins = is_used ? bins_of(plan, inversion, id, list) : nullptr;
  if (!places && is_used && thread % threads == 0 && inversion.bins_others) bin_others(plan, inversion, id, list, bins);
  const i32 runs = is_used ? list.runs : 0;
#pragma unroll 1
  for (i32 place = static_cast<i32>(thread % threads); uniform(place < runs); place += threads) {
    const i32 first_key = place < runs ? plan.runs[static_cast<i64>(id) * plan.room + place] : no_run;
    Bin* bin = first_key != no_run ? bins + (first_key + list.run_keys - 1) / list.run_keys : nullptr;
    const u32 alike = __match_any_sync(all_lanes, bin != nullptr ? static_cast<i32>(bin - inversion.bins) : -1);
    const i32 leader = highest_bit(alike);
    const bool leads = bin != nullptr && lane_index() == leader;
    const i32 before = leads ? atomicAdd(places ? &bin->next_pair : &bin->pairs, __popc(alike)) : 0;
    if constexpr (places) {
      const i32 index = __shfl_sync(all_lanes, before, leader) + __popc(alike & low_bits(lane_index()));
      if (bin != nullptr) inversion.pairs[index] = list.first_query * plan.room + place;
    } else if (leads && before == 0) {
      bin->first_list = id - list.first_query;
      bin->first_key = first_key;
    }
  }
}

/// Full blocks take the bins in turn, and put their queries in order. The runs' places are lost.
MASKL_INLINE void sort_pairs_kernel(const ListPlan& plan, const Inversion& inversion) {
  __shared__ u32 present[most_chunk_queries / warp_size];
  const i32 thread = static_cast<i32>(threadIdx.x);
  const i32 words = ceil_div(inversion.chunk_queries, warp_size);
  for (i32 index = blockIdx.x; index < inversion.bin_count; index += gridDim.x) {
    const Bin bin = inversion.bins[index];
    if (bin.pairs < 2) continue;
    i32* pairs = inversion.pairs + (bin.next_pair - bin.pairs);
    const i32 origin = pairs[0] / plan.room / inversion.chunk_queries * inversion.chunk_queries;
    for (i32 word = thread; word < words; word += full_block_threads) present[word] = 0;
    __syncthreads();
    for (i32 i = thread; i < bin.pairs; i += full_block_threads) {
      const u32 query = pairs[i] / plan.room % inversion.chunk_queries;
      atomicOr(&present[query / warp_size], 1U << query % warp_size);
    }
    __syncthreads();
    for (i32 word = thread, written = 0; word - thread < words; word += full_block_threads) {
      u32 bits = word < words ? present[word] : 0;
      for (i32 i = sum_before_thread(__popc(bits), written); bits != 0; bits &= bits - 1) {
        pairs[i++] = (origin + word * warp_size + __ffs(static_cast<i32>(bits)) - 1) * plan.room;
      }
      __syncwarp();
    }
  }
}

/// Gives each bin its place among the pairs, and cuts it into items. Each block takes a stretch of the bins. If there
/// are several, it runs twice, first to find their totals.
template <i32 run_keys, bool writes>
MASKL_INLINE void items_kernel(const Inversion& inversion) {
  i32 pairs = 0, items = 0;
  if (writes && blockIdx.x > 0) {
    const BinTotals earlier = threadIdx.x < blockIdx.x ? inversion.totals[threadIdx.x] : BinTotals{};
    sum_before_thread(earlier.pairs, pairs);
    sum_before_thread(earlier.items, items);
  }
  const i32 stretch = ceil_div(inversion.bin_count, static_cast<i32>(gridDim.x));
  const i32 begin = static_cast<i32>(blockIdx.x) * stretch, end = min(begin + stretch, inversion.bin_count);
  for (i32 index = begin + static_cast<i32>(threadIdx.x); index - static_cast<i32>(threadIdx.x) < end;
       index += full_block_threads) {
    const Bin bin = index < end ? inversion.bins[index] : Bin{};
    const bool is_listed = bin.pairs > 0;
    const i32 first_pair = sum_before_thread(bin.pairs, pairs);
    const i32 first = is_listed ? first_pair : position_limit - bin.flipped_first_query;
    const i32 count = is_listed ? bin.pairs : max(bin.end_query - first, 0);
    const i32 pieces = min(ceil_div(count, inversion.item_queries), is_listed ? count : most_other_pieces);
    const i32 keys = is_listed ? run_keys : inversion.item_keys;
    const i32 each = ceil_div(count, max(pieces, 1));
    KeyItem* item = inversion.items + sum_before_thread(pieces * ceil_div(keys, inversion.item_keys), items);
    if (!writes) continue;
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
  if (threadIdx.x != 0) return;
  if (!writes) inversion.totals[blockIdx.x] = {pairs, items};
  if (writes && blockIdx.x + 1 == gridDim.x) *inversion.item_count = items;
}

}  // namespace maskl::device
