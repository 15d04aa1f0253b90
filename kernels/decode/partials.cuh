// Partial results of decoding: where they lie, and how a block sums those of its warps.
#pragma once

#include "attention/partials.cuh"
#include "decode/work.cuh"

namespace maskl::device {

/// Where the partial results of a sequence or a team lie, for one key head. A row has one for each segment. A part
/// holds at most two segments of owners that are split, so each part has room for two, which an owner fills row by row,
/// so that the results to combine lie together. After those, each seat has room for an unsplit result of either kind.
struct PartialPlaces {
  i64 first;
  i32 per_row;
  i32 first_part;  ///< Of those that hold the owner's tiles.
  bool is_final;   ///< The one segment is all that its rows have, so its block finishes them.

  MASKL_INLINE i64 of_row(i32 row) const { return first + static_cast<i64>(row) * per_row; }
};

/// `seat` is negative for a sequence that is in no team.
MASKL_INLINE PartialPlaces partial_places(const DecodeArguments& args, const i32* tiles_before, const Split& split,
                                          i32 seat, i32 kv_head, i32 rows) {
  const i32 begin = tiles_before[0];
  const i32 end = tiles_before[1];
  const i32 first_part = split.part_of_tile(begin);
  const i32 per_row = begin == end ? 0 : split.part_of_tile(end - 1) + 1 - first_part;
  const i32 segments_before = 2 * (per_row > 1 ? first_part : args.parts);
  i64 room = static_cast<i64>(segments_before) * args.batch.kv_heads * args.partials_per_segment;
  if (per_row == 1) room += static_cast<i64>(seat) * args.batch.heads;
  return {room + static_cast<i64>(kv_head) * rows * per_row, per_row, first_part, per_row == 1 && seat < 0};
}

/// The caller may have changed the lengths since planning, and a member has only so many seats.
template <class Config>
MASKL_INLINE Membership membership_of(const DecodeArguments& args, i32 b, const Sequence& sequence) {
  const Membership found = shares_prefixes<Config> && args.teams.seats > 0 ? args.teams.memberships[b] : Membership{};
  return found.queries > 0 && found.queries == sequence.q.len ? found : Membership{-1, -1, 0};
}

MASKL_INLINE PartialPlaces places_of_sequence(const DecodeArguments& args, i32 b, const Membership& membership,
                                              i32 kv_head, i32 rows) {
  const Split split = split_of_sequences(args, *args.totals);
  return partial_places(args, args.list.tiles_before + b, split, membership.seat, kv_head, rows);
}

MASKL_INLINE PartialPlaces places_of_team(const DecodeArguments& args, const Split& split, u32 index, const Team& team,
                                          i32 kv_head) {
  const i32 rows = team.members * team.queries * (args.batch.heads / args.batch.kv_heads);
  return partial_places(args, args.teams.list.tiles_before + index, split, args.teams.seats + team.first_seat, kv_head,
                        rows);
}

/// In shared memory, what one warp has found for one row. Its size puts four rows' pairs in different banks.
template <i32 columns>
struct alignas(16) SliceResult {
  float values[columns];
  PartialWeight weight;
  float unused[6];
};

/// The block sums the slices of `rows` rows, which follow each other, and calls take(row, column, sum).
template <class Config, i32 columns, class Take>
MASKL_INLINE void sum_slices(const SliceResult<columns>* results, i32 rows, i32 slices, Take take) {
#pragma unroll 1
  for (u32 i = 4 * threadIdx.x; i < rows * columns; i += 4 * Config::warps * warp_size) {
    const u32 row = i / columns;
    const u32 column = i % columns;
    if (column >= used_value_columns<Config>()) continue;
    Partial parts[Config::warps];
#pragma unroll
    for (i32 slice = 0; slice < Config::warps; ++slice) {
      const SliceResult<columns>& result = results[slice * rows + row];
      if (slice < slices) parts[slice] = {result.weight, *reinterpret_cast<const float4*>(&result.values[column])};
    }
    Partial sum;
    sum.add(parts);
    take(static_cast<i32>(row), static_cast<i32>(first_value_column<Config>() + column), sum);
  }
}

}  // namespace maskl::device
