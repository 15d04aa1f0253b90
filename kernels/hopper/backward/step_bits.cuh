// The pairs that a warp keeps in a step of the backward pass: 16 keys by some queries.
#pragma once

#include "attention/backward/differentiate.cuh"
#include "hopper/stream.cuh"
#include "plan/tile_bits.cuh"
#include "plan/transposed.cuh"

namespace maskl::device {

/// place_of() is called only where the flags need it. Stored
/// bits are on their way when this returns.
template <class Mask, i32 queries, class Place>
MASKL_INLINE PairBits step_bits(const Plan& plan, const typename Mask::Data& mask, const Tile& tile, u32 flags,
                                i32 key_in_tile, i32 query_in_tile, Place place_of) {
  PairBits bits{all_lanes, all_lanes};
  if (!Mask::keeps_all && (flags & Tile::evaluate) != 0) {
    const PlaceOfPairs place = place_of();
    bits = evaluate_strip<Transposed<Mask>, queries>(mask, transposed(place.c), place.first_key, place.first_query);
  } else if ((flags & Tile::has_bits) != 0) {
    bits = read_strip(stored_bits_at(plan, tile.slot, key_in_tile), [&](const u32* word) -> u32 {
      // 32 queries are one byte. A shift would wait for the load.
      if constexpr (queries == 32) return __ldg(reinterpret_cast<const unsigned char*>(word) + query_in_tile / queries);
      return __ldg(word);
    });
  }
  if ((flags & Tile::ragged) != 0) {
    const PlaceOfPairs place = place_of();
    bits = bits & pairs_below(place.c.sequence.q.len - place.first_query);
    bits.keep_rows(place.c.sequence.kv.len - place.first_key);
  }
  return bits;
}

}  // namespace maskl::device
