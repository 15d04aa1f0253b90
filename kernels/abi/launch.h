// The plan's format, and what all kernels' arguments are made of. Host and device code share this file.
#pragma once

#include "abi/batch.h"
#include "abi/dropout.h"
#include "abi/faults.h"

namespace maskl::abi {

constexpr i32 warp_size = 32;
/// The rows of one warp's accumulators, and the depth of one matrix instruction.
constexpr i32 warp_rows = 16;
constexpr i32 product_depth = 16;
/// The most columns in a tile of any attention kernel.
constexpr i32 tile_keys = 128;
/// A span is the tiles that one TileWord describes. Bounds are tried on a whole span before its tiles.
constexpr i32 span_tiles = 32;

MASKL_SHARED constexpr i32 round_up(i32 count, i32 multiple) { return (count + multiple - 1) / multiple * multiple; }

/// The columns that a row of a portable kernel's tile is filled to with zeros.
MASKL_SHARED constexpr i32 padded_columns(i32 columns, i32 element_bytes) {
  return round_up(columns, element_bytes == 1 ? 2 * product_depth : product_depth);
}

/// Cuts one axis of every planned sequence into pieces, and gives each piece a slot. A packed batch needs no prefix sum
/// for that: sequence b starts at slot start / size + b, which leaves at most one slot a sequence unused.
struct Tiling {
  i32 size;
  i32 per_sequence;
  i32 slots;
};

/// What is planned. A mask that is the same for all sequences, or all heads, has one of them here.
struct Grid {
  Batch batch;
  i32 sequences;
  i32 heads;
  Tiling rows;
  i32 tile_columns;
  Tiling query_spans;
  Tiling key_spans;
};

/// One bit for each tile of a span. A tile is empty without `kept`, full without `dropped`, and partial with both.
struct alignas(16) TileWord {
  u32 kept;
  u32 dropped;
  u32 tried;       ///< No proof decided these, so their pairs were tried.
  u32 first_slot;  ///< The tried tiles have consecutive slots from here. Slots past the capacity do not exist.
};

/// A row of tiles.
struct alignas(16) TileRow {
  Sequence sequence;
  i32 b;
  i32 first_query;  ///< Negative for an unused slot.
  i32 id;           ///< head * rows.slots + slot
  i32 first_tile;   ///< Tiles outside [first_tile, end_tile) keep nothing.
  i32 end_tile;
  short part, parts;  ///< Only where it stands for one of the parts of a row that is split.
};

struct TileIndex {
  i32 row;  ///< A TileRow's id.
  i32 column;
};

/// A query's pairs in a tile take four words of bits, in the order of an mma accumulator: bit 2 * i + j of word w is
/// column 8 * i + 2 * w + j.
constexpr i32 words_per_query = tile_keys / 32;

/// Split-KV: the parts of those rows that several blocks share. A row's parts follow each other.
struct Splits {
  TileRow* parts;  ///< [heads][capacity]
  i32* used;       ///< No head uses more of its entries.
  i32 capacity;    ///< 0 if no row may be split.
};

struct Plan {
  Grid grid;
  void* query_summaries;  ///< [heads][query span][tile]
  void* key_summaries;    ///< [heads][key span][tile]
  void* span_summaries;   ///< [heads][key span]
  TileWord* words;        ///< [row id][key_spans.per_sequence]
  TileRow* rows;          ///< [row id]
  i32* weights;           ///< [row id]: how many tiles the row may keep, or -1 for an unused slot.
  TileRow* schedule;      ///< The rows again, heaviest first within each section. Null when nothing will run.
  u64* tried_count;
  TileIndex* tried;  ///< [capacity]
  u32* bits;         ///< [capacity][rows.size][words_per_query], or null.
  i32 capacity;
  i32 section_rows;
  bool sorts_sections;  ///< By their heaviest rows, instead of leaving them in place.
  i32 min_queries;      ///< Sequences with fewer queries, or more than the most, belong to another kernel.
  i32 max_queries;
  Splits splits;
};

/// Per-token values or running counts that a program reads.
template <class T>
struct Table {
  T* data;
  i64 sequence_stride;
  i64 head_stride;
  i64 len;
};

struct ParamAxis {
  i64 size;
  i64 stride;  ///< In elements.
};

template <class Element, int rank>
struct TensorParam {
  const Element* data;
  ParamAxis axes[rank];
};

/// A tensor indexed [outer, head, row], whose rows are contiguous. Strides count elements.
struct Strided {
  void* data;
  i64 outer_stride;
  i64 head_stride;
  i64 row_stride;
  // Only the kernels of a reordered program heed these.
  RowOrder order{};
  Padding padding = Padding::zeros;
  i32 box_tokens = 0;  ///< Of a lattice whose boxes TMA can fetch.
};

/// A float for each sequence and key head, or `value` for all when data is null.
struct Scales {
  const float* data;
  i64 sequence_stride;
  i64 head_stride;
  float value;
};

/// A logit for each query head, or -inf when data is null.
struct Sinks {
  const void* data;
  i64 stride;
  i32 element_bytes;
  bool is_bf16;
};

/// Null data means that keys are not paged.
struct Pages {
  const i32* data;
  i64 sequence_stride;
  i64 page_stride;
  i32 page_size;
  i32 page_count;
};

/// What any attention kernel needs to turn accumulators into results.
struct Results {
  Strided out;
  Strided lse;  ///< Null data when it is not wanted.
  Sinks sinks;
  /// Null, or set to 1 by an epilogue that finds a NaN or an infinity, which may have come from a masked value.
  u32* has_non_finite;
};

struct alignas(64) TensorMap {
  u64 opaque[16];
};

/// Streams that get a ticket counter inside the forward kernel's module, and so need no workspace.
constexpr i32 stream_counters = 1024;

/// How a plan's rows become the items that blocks claim.
struct Work {
  i32 heads_per_item;  ///< Query heads, all of one key head.
  u32 copies;          ///< Items for each row of the plan: its groups of heads, in each sequence that shares it.
  u32 copies_per_run;  ///< How many of them run together, so that what they stream stays in L2.
  u32 last_run;      ///< The first copy of the launch's last run, which is longer if that lets all blocks end together.
  u32 items;         ///< Besides the parts of split rows, whose tickets come first.
  bool keeps_order;  ///< All items take their tiles in one order, as the deterministic backward pass needs.
  i32 counter_index;  ///< Which of the module's ticket counters to use, if `counter` is null.
  u32* counter;       ///< Zero on entry and on exit.
  Stamp stamp;        ///< A foreign plan has no items.
};

struct RestrideArguments {
  struct Side {
    Strided rows;
    i64 dim_stride;
    i32 dim;
  };
  Side from, to;
  i64 all_rows;
  i32 heads;
  i32 rows;
  i32 element_bytes;
};

}  // namespace maskl::abi
