// Backward's items: a tile of keys, some of its key head's query heads, and a range of their blocks of queries.
#pragma once

#include "abi/backward.h"
#include "attention/items.cuh"
#include "attention/store.cuh"

namespace maskl::device {

MASKL_INLINE u32 tickets_of(const BackwardArguments& args) { return args.work.items * args.query_parts; }

/// Called by a whole warp. The plan is transposed, but `item` has its queries in sequence.q and its keys in
/// sequence.kv. Its ticket becomes its head in dk_parts and dv_parts.
MASKL_INLINE Claim claim_keys(const BackwardArguments& args, u32 ticket, Item& item) {
  const u32 parts = args.query_parts;
  const u32 part = ticket % parts;
  const TileRow* row = claim_item<true>(args.plan, args.work, ticket / parts, 0, item);
  if (row == nullptr) return {};
  if (lane_index() == 0) {
    item.sequence = {row->sequence.kv, row->sequence.q};
    item.ticket = static_cast<u32>(item.first_head) / args.work.heads_per_item * parts + part;
  }
  // The outer parts are open-ended, since other heads may have rows of their own.
  const auto start_of_part = [&](u32 which) {
    const u32 tiles = row->end_tile - row->first_tile;
    return row->first_tile + static_cast<i32>(tiles / parts * which + min(tiles % parts, which));
  };
  return {row, part == 0 ? 0 : start_of_part(part), part == parts - 1 ? Claim::all_tiles : start_of_part(part + 1)};
}

/// The same for a kernel that has two tickets for each halved item.
MASKL_INLINE Claim claim_keys_or_half(const BackwardArguments& args, u32 ticket, Item& item) {
  const u32 whole = tickets_of(args) - args.halved_items;
  const bool is_half = ticket >= whole;
  Claim claim = claim_keys(args, is_half ? whole + (ticket - whole) / 2 : ticket, item);
  if (!is_half || claim.row == nullptr) return claim;
  if (lane_index() == 0) item.is_part = true;
  const i32 middle = claim.row->first_tile + (claim.row->end_tile - claim.row->first_tile) / 2;
  return (ticket - whole) % 2 == 0 ? Claim{claim.row, 0, middle} : Claim{claim.row, middle};
}

/// 16 rows of an item's dK or dV, from this key of its tile on.
MASKL_INLINE RowsOut key_rows_of(const BackwardArguments& args, const Item& item, const Strided& parts, i32 key,
                                 i32 dim) {
  const Extent& keys = item.sequence.kv;
  return {parts, corner_of(args.batch.kv, keys, item.b, static_cast<i32>(item.ticket), item.first_row + key),
          keys.len - item.first_row - key, 0, dim};
}

}  // namespace maskl::device
