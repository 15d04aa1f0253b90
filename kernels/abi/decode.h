// The decoding kernels' arguments. Host and device code share this file.
#pragma once

#include "abi/forward.h"

namespace maskl::abi {

struct alignas(8) DecodeTile {
  i32 owner;         ///< A sequence, or a team.
  i32 key_and_full;  ///< The tile's first key, plus 1 if every row keeps all its keys.
};

/// The kept tiles of the sequences that are decoded, or of their teams.
struct DecodeList {
  DecodeTile* tiles;
  i32* tiles_before;  ///< [owners + 1]
};

/// The tiles of one span that some row keeps, and those that every row keeps whole.
struct SpanTiles {
  u32 kept;
  u32 full;
};

/// Sequences whose page tables begin alike, and whose rows meet that prefix together, as one tile (cascade attention).
/// Each of their queries has a seat, and a team's seats follow each other.
struct alignas(16) Team {
  i32 first_seat;
  i32 members;
  i32 queries;  ///< Of each member.
};

struct alignas(16) Membership {
  i32 team;
  i32 seat;     ///< Of its first query.
  i32 queries;  ///< 0 for a sequence that is in no team.
};

struct Teams {
  DecodeList list;          ///< The tiles that all members keep, which their own lists lack.
  Team* teams;              ///< [sequences / 2]
  SpanTiles* spans;         ///< [team][key span]
  Membership* memberships;  ///< [sequences]
  i32* seated;              ///< [seats]: whose query each is.
  i32 seats;                ///< 0 if no team is formed.
};

struct alignas(16) DecodeTotals {
  i32 tiles;
  i32 team_tiles;
  i32 team_parts;  ///< The first so many parts are of the teams' list, and the rest of the sequences'.
};

struct DecodePlan {
  DecodeTotals* totals;
  DecodeList list;
  Teams teams;
  i32 parts;
};

struct ListArguments : DecodePlan {
  Pages pages;                       ///< Null data forms no team.
  i32 team_rows;                     ///< The most, of one key head.
  i32 least_saved;                   ///< Teams that spare fewer tiles are not worth their latency.
  float team_tile_cost, owner_cost;  ///< In the time that a sequence's tile takes.
};

constexpr i32 combining_warps = 4;
struct DecodeArguments : ForwardOperands, DecodePlan {
  Batch batch;
  Stamp stamp;               ///< A foreign plan's list is not followed.
  i32 max_queries;           ///< Sequences with more belong to another kernel.
  i32 most_passing_tiles;    ///< A list of no more tiles is read without displacing what L2 holds.
  i32 row_lanes;             ///< That combine a row's columns, four each. A power of two.
  i32 partials_per_segment;  ///< For each key head.
};

}  // namespace maskl::abi
