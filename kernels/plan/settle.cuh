// Finishes a plan: tries the pairs of undecided tiles, keeps their bits while there is room, and orders the rows.
#pragma once

#include "plan/byte_bands.cuh"
#include "plan/factors.cuh"
#include "plan/kept_tiles.cuh"
#include "plan/summaries.cuh"
#include "plan/tile_bits.cuh"

namespace maskl::device {

MASKL_INLINE TileWord* word_of(const Plan& plan, TileIndex tile) {
  return words_of(plan, tile.row) + tile.column / span_tiles;
}

/// Stands for the ByteMask of a mask that has none.
struct NoBytes {
  static constexpr i32 tests = 0;
};

/// What a warp has seen of a tile so far.
struct Findings {
  bool kept = false;
  bool dropped = false;

  MASKL_INLINE bool is_partial() const { return kept && dropped; }
  MASKL_INLINE void add(PairBits pairs, PairBits inside = {all_lanes, all_lanes}) {
    kept |= __any_sync(all_lanes, (pairs.rows[0] | pairs.rows[1]) != 0) != 0;
    dropped |= __any_sync(all_lanes, pairs.rows[0] != inside.rows[0] || pairs.rows[1] != inside.rows[1]) != 0;
  }
  MASKL_INLINE void record(const Plan& plan, TileIndex tile) const {
    if (lane_index() != 0) return;
    TileWord* word = word_of(plan, tile);
    const u32 bit = 1U << (tile.column % span_tiles);
    if (kept) atomicOr(&word->kept, bit);
    if (dropped) atomicOr(&word->dropped, bit);
  }
};

/// `bits` is the tile's, or null.
MASKL_INLINE void store_strip(u32* bits, i32 strip, PairBits pairs) {
  if (bits == nullptr) return;
  u32* mine = bits + strip * warp_rows * words_per_query + lane_index();
  mine[0] = pairs.rows[0];
  mine[warp_size] = pairs.rows[1];
}

/// Like evaluate_pairs(), but it tries bounds first on each 8 columns, which are two bits in every lane. That pays when
/// each pair would search a list. A tile's summaries hold for its parts.
template <class Mask>
MASKL_INLINE PairBits prove_or_evaluate_pairs(const typename Mask::Data& data, const Context& c,
                                              const RowSummaries<Mask>& summaries, i32 tile, Interval queries,
                                              Interval keys) {
  constexpr i32 part_keys = 8;
  const i32 first_key = min(keys.first + lane_index() / 2 * part_keys, keys.last);
  const Proof proof =
      Mask::bounds(data, c, {queries.first, min(queries.first + warp_rows - 1, queries.last)}, summaries.of_queries(),
                   {first_key, min(first_key + part_keys - 1, keys.last)}, summaries.of_tile(tile));
  const u32 full = __ballot_sync(all_lanes, proof.must_keep);
  const u32 open = __ballot_sync(all_lanes, proof.may_keep) & ~full;
  const PairBits tried = open != 0 ? evaluate_pairs<Mask, 1>(data, c, queries, keys, open) : PairBits{};
  return {full | tried.rows[0], full | tried.rows[1]};
}

/// A warp tries one strip of 16 queries across a tile.
template <class Mask>
MASKL_INLINE void settle_strip(const Plan& plan, const typename Mask::Data& data, TileIndex tile, i32 strip,
                               u32* bits) {
  const Grid& grid = plan.grid;
  const TileRow row = plan.rows[tile.row];
  const Context c = context_of(grid.batch, row.b, tile.row / grid.rows.slots, row.sequence);
  Interval queries = interval_of(c.sequence.q, grid.rows.size, row.first_query / grid.rows.size);
  // Strips past a ragged edge repeat the last query, so that every bit of a slot is written.
  queries.first += min(strip * warp_rows, queries.last - queries.first);

  Findings found;
  Interval keys = interval_of(c.sequence.kv, grid.tile_columns, tile.column);
  for (; keys.first <= keys.last && !found.is_partial(); keys.first += tile_keys) {
    PairBits pairs;
    if constexpr (Mask::searches_lists && !Mask::is_large) {
      pairs = prove_or_evaluate_pairs<Mask>(data, c, {plan, c, row}, tile.column, queries, keys);
    } else {
      pairs = evaluate_pairs<Mask, (Mask::is_large ? 1 : 8)>(data, c, queries, keys);
    }
    found.add(pairs);
    store_strip(bits, strip, pairs);
  }
  found.record(plan, tile);
}

/// The same for a band of strips, by wide loads. It does nothing, and returns false, if those cannot reach its bytes.
template <class Bytes, class Data>
MASKL_INLINE bool settle_band(const Plan& plan, const Data& data, TileIndex tile, i32 first_strip, i32 end_strip,
                              u32* bits) {
  const Grid& grid = plan.grid;
  const TileRow row = plan.rows[tile.row];
  const Context c = context_of(grid.batch, row.b, tile.row / grid.rows.slots, row.sequence);
  const i32 skipped = first_strip * warp_rows;
  const i32 rows = min(min(c.sequence.q.len - row.first_query, grid.rows.size) - skipped, band_rows);
  if (rows > 0) {
    const i32 first = c.sequence.q.offset + row.first_query + skipped;
    const Interval keys = interval_of(c.sequence.kv, grid.tile_columns, tile.column);
    const Bytes band(data, c, {first, first + rows - 1}, keys);
    if (!band.can_be_read()) return false;
    Findings found;
    for (i32 column = 0; column <= keys.last - keys.first && !found.is_partial(); column += tile_keys) {
      band.for_each_strip(column, [&](i32 strip, PairBits pairs, PairBits inside) {
        found.add(pairs, inside);
        store_strip(bits, first_strip + strip, pairs);
      });
    }
    found.record(plan, tile);
  }
#pragma unroll 1
  for (i32 strip = first_strip + ceil_div(max(rows, 0), warp_rows); strip < end_strip; ++strip)
    store_strip(bits, strip, {});
  return true;
}

/// The same for a band of strips, a factor at a time. The tile is no wider than tile_keys.
template <class Factors, class Data>
MASKL_INLINE void settle_factors(const Plan& plan, const Data& data, TileIndex tile, i32 first_strip, u32* bits) {
  const Grid& grid = plan.grid;
  const TileRow row = plan.rows[tile.row];
  const Context c = context_of(grid.batch, row.b, tile.row / grid.rows.slots, row.sequence);
  Interval queries = interval_of(c.sequence.q, grid.rows.size, row.first_query / grid.rows.size);
  queries.first += min(first_strip * warp_rows, queries.last - queries.first);
  const RowBits band = Factors::bits(data, c, queries, interval_of(c.sequence.kv, grid.tile_columns, tile.column));
  u32 any = 0, all = all_lanes;
#pragma unroll
  for (i32 half = 0; half < 2; ++half) {
    const auto& [first, second, third, fourth] = band.words[half];
    const i32 mine = first_strip * warp_rows + half * warp_size + lane_index();
    if (mine >= grid.rows.size) continue;
    any |= first | second | third | fourth;
    all &= first & second & third & fourth;
    if (bits != nullptr) reinterpret_cast<uint4*>(bits)[mine] = {first, second, third, fourth};
  }
  Findings{uniform(any != 0), uniform(all != all_lanes)}.record(plan, tile);
}

/// The tiles of one word that found no slot.
MASKL_INLINE u32 unlisted_tiles(const Plan& plan, TileIndex first) {
  const TileRow& row = plan.rows[first.row];
  if (first.column >= row.end_tile) return 0;
  const TileWord* word = word_of(plan, first);
  const u32 tried = word->tried;
  const bool has_slot = has_stored_bits(plan, word->first_slot + __popc(tried & low_bits(lane_index())));
  return tried & ~__ballot_sync(all_lanes, has_slot);
}

/// How many rows the sections have that go before a head's section, for having a heavier row or as heavy a one earlier.
MASKL_INLINE i32 rows_in_heavier_sections(const Plan& plan, const i32* weights, i32 my_begin) {
  const i32 slots = plan.grid.rows.slots;
  const auto heaviest = [&](i32 begin) {
    i32 weight = -1;
    for (i32 slot = begin; slot < min(begin + plan.section_rows, slots); ++slot) weight = max(weight, weights[slot]);
    return weight;
  };
  const i32 mine = heaviest(my_begin);
  i32 rows = 0;
  for (i32 begin = lane_index() * plan.section_rows; begin < slots; begin += warp_size * plan.section_rows) {
    if (heaviest(begin) >= mine + (begin < my_begin ? 0 : 1)) rows += min(plan.section_rows, slots - begin);
  }
  return warp_sum(rows);
}

/// A warp finds one row's rank in its section, heavier and then later rows first, and copies the row there.
MASKL_INLINE void schedule_row(const Plan& plan, i32 id) {
  const i32 slots = plan.grid.rows.slots;
  const i32 begin = id - id % slots % plan.section_rows;
  const i32 end = min(begin + plan.section_rows, id - id % slots + slots);
  const i32 weight = plan.weights[id];
  i32 ahead = 0;
  for (i32 other = begin + lane_index(); other < end; other += warp_size) {
    ahead += plan.weights[other] >= weight + (other > id ? 0 : 1) ? 1 : 0;
  }
  const i32 rank = warp_sum(ahead);
  const i32 first = id - id % slots;
  const i32 place =
      plan.sorts_sections ? first + rows_in_heavier_sections(plan, plan.weights + first, begin - first) : begin;
  if (lane_index() == 0) plan.schedule[place + rank] = plan.rows[id];
}

/// Any number of blocks. Their warps share out the strips or bands of the listed tiles, then those of the unlisted
/// ones.
template <class Mask, class Bytes, class Factors>
MASKL_INLINE void settle_kernel(const Plan& plan, const typename Mask::Data& data) {
  const i32 warps = static_cast<i32>(gridDim.x * (blockDim.x / warp_size));
  const i32 warp = warp_index() * static_cast<i32>(gridDim.x) + static_cast<i32>(blockIdx.x);
  const i32 rows = plan.grid.heads * plan.grid.rows.slots;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const u64 tried = *plan.tried_count;
  if (plan.schedule != nullptr) {
    // From the last warp down, since the first ones are the likeliest to have strips.
    for (i32 id = warps - 1 - warp; id < rows; id += warps) schedule_row(plan, id);
  }

  const i32 strips = ceil_div(plan.grid.rows.size, warp_rows);
  bool takes_bands = false;
  if constexpr (Bytes::tests > 0) takes_bands = Bytes::suits(data, plan.grid);
  const i32 part_strips = Factors::exist ? factored_rows / warp_rows : (takes_bands ? band_strips : 1);
  const i32 parts = ceil_div(strips, part_strips);
  const i32 words = plan.grid.key_spans.per_sequence;
  const bool overflowed = tried > static_cast<u64>(plan.capacity);
  const i64 listed = overflowed ? plan.capacity : static_cast<i64>(tried);
  const i64 tasks = listed + (overflowed ? static_cast<i64>(rows) * words : 0);
  for (i64 unit = warp; unit < tasks * parts; unit += warps) {
    const i64 task = unit / parts;
    const i32 first_strip = static_cast<i32>(unit - task * parts) * part_strips;
    const i32 end_strip = takes_bands ? min(first_strip + band_strips, strips) : first_strip + 1;
    TileIndex first{};
    u32 tiles = 1;
    u32* bits = nullptr;
    if (task < listed) {
      first = plan.tried[task];
      if (plan.bits != nullptr) bits = stored_bits_at(plan, static_cast<u32>(task));
    } else {
      // Row by row within a span, so that a warp's stride does not hold it to one span of a triangular mask.
      first = {static_cast<i32>((task - listed) % rows), static_cast<i32>((task - listed) / rows) * span_tiles};
      tiles = unlisted_tiles(plan, first);
    }
    for (; tiles != 0; tiles &= tiles - 1) {
      const TileIndex tile{first.row, first.column + __ffs(static_cast<i32>(tiles)) - 1};
      if constexpr (Bytes::tests > 0) {
        if (takes_bands && settle_band<Bytes>(plan, data, tile, first_strip, end_strip, bits)) continue;
      }
      if constexpr (Factors::exist) {
        settle_factors<Factors>(plan, data, tile, first_strip, bits);
      } else {
#pragma unroll 1
        for (i32 strip = first_strip; strip < end_strip; ++strip) settle_strip<Mask>(plan, data, tile, strip, bits);
      }
    }
  }
}

}  // namespace maskl::device
