// The plan and the arguments of the kernels that gather their keys from lists. Host and device code share this file.
#pragma once

#include "abi/forward.h"
#include "abi/lists.h"

namespace maskl::abi {

/// The keys in a tile of the plans that lists are made from. A gathering kernel's step divides it.
constexpr i32 list_tile_keys = 64;
/// Repeats in a list of up to half so many entries are found in shared memory.
constexpr i32 shared_table_entries = 4096;
/// Where lists are many, one thread makes a list of up to so many entries, or from a table's row of so many.
constexpr i32 most_entries_by_thread = 16;
constexpr i32 most_flags_by_thread = 128;
/// In place of the runs of a list that has no room for what its table chooses. Its others then hold them.
constexpr i32 spilled = -1;
/// In place of the first key of a run that was dropped, in a plan that keeps places.
constexpr i32 no_run = -position_limit;
constexpr i32 listing_threads = 256;
/// In a block that makes one list, at a time.
constexpr i32 entries_of_a_thread = shared_table_entries / 2 / listing_threads;
/// A block sorts a list of up to so many runs.
constexpr i32 most_sorted_runs = 4096;
constexpr i32 dealing_threads = 1024;
constexpr i32 list_combining_threads = 256;

/// The keys that some rows of one key head visit. Its rows are the heads of its first query, then those of the second,
/// and so on. Its places are the keys of its runs, then a gap up to a whole tile, and then the others.
struct alignas(16) KeyList {
  Sequence sequence;
  i32 b;
  i32 first_head;
  i32 first_query;
  i32 queries;  ///< 0 for an unused slot.
  i32 runs;
  i32 run_keys;
  KeyRun others[2];  ///< Whole tiles, which hold all that a selection's remainder keeps.
};

MASKL_SHARED i32 listed_places(const KeyList& list) { return round_up(list.runs * list.run_keys, list_tile_keys); }

/// At least one, since rows that keep nothing have results too.
MASKL_SHARED i32 steps_in(const KeyList& list, i32 step_keys) {
  const i32 others = list.others[0].end - list.others[0].first + list.others[1].end - list.others[1].first;
  const i32 places = others > 0 ? listed_places(list) + others : list.runs * list.run_keys;
  return places > 0 ? (places + step_keys - 1) / step_keys : 1;
}

/// An entry of the hash table that finds repeats.
struct alignas(8) SeenRun {
  u32 first_key;
  u32 first_index;  ///< In the list.
};

struct ListPlan {
  Batch batch;
  KeyList* lists;  ///< [group of heads][slot]
  /// [list][room]: each run's first key, which is negative if the sequence starts within the run. Where runs are a
  /// plan's tiles, 1 is added if every row keeps the whole tile.
  i32* runs;
  SeenRun* tables;  ///< [list][table_entries], for lists too long for shared memory; else null.
  i32 count;
  i32 room;
  i32 table_entries;  ///< A power of two.
  i32 heads;          ///< Of one list.
  Tiling queries;
  i32 spare_slots;  ///< Where slots follow a packed batch's tokens, how many more each sequence has; else negative.
  i32 min_queries;  ///< Sequences with fewer queries, or more than the most, belong to another kernel.
  i32 max_queries;
  bool keeps_places;  ///< An entry that is dropped leaves a gap, so that no place depends on the sequence's length.
};

/// Where a part begins.
struct alignas(16) Cut {
  i32 rank;  ///< Among the lists in use.
  i32 list;
  i32 step;
  i32 partial;  ///< Of the part's first segment, if the cut lies within a list. The list's previous one comes before.
};

/// A list that several parts share.
struct alignas(16) SplitList {
  i32 list;
  i32 first_partial;
  i32 partials;
};

struct SplitCounts {
  i32 lists;
  i32 most_partials;
};

/// Split-KV: the steps of all lists, cut into parts of equal length. Without parts, blocks take whole lists in turn.
struct Deal {
  Cut* cuts;          ///< [parts + 1]
  i32* used_lists;    ///< [rank]
  SplitList* splits;  ///< [parts]
  SplitCounts* counts;
  i32 parts;
  i32 step_keys;
  i32 opening_steps;  ///< What starting on a list costs.
  i32 least_steps;    ///< In a part.
};

struct GatherArguments : ForwardOperands {
  ListPlan plan;
  Deal deal;
  Stamp stamp;        ///< A foreign plan has no lists.
  i32 row_tiles;      ///< Blocks that share a list's rows.
  bool values_apart;  ///< v is not the front of k.
  bool is_streamed;   ///< No key is read twice.
};

}  // namespace maskl::abi
