// What both backward consumers do for a warp's part of a step: its place, its bits, its scores, and its turn at dQ.
#pragma once

#include "attention/backward/dq_sums.cuh"
#include "attention/store.cuh"
#include "hopper/backward/storage.cuh"
#include "plan/tile_bits.cuh"
#include "plan/transposed.cuh"

namespace maskl::device {

/// Items are named by their numbers in the stream, as steps are.
template <class Config, class Mask>
class WarpSteps {
  using Shared = BackwardStorage<Config>;
  using Element = typename Config::Element;
  static constexpr i32 keys = Shared::keys;

 public:
  static constexpr i32 queries = Shared::warp_queries;

  MASKL_INLINE WarpSteps(const BackwardArguments& args, const typename Mask::Data& mask, Shared& shared, i32 warp)
      : args_(args), mask_(mask), shared_(shared), warp_(warp) {}

  MASKL_INLINE PlaceOfPairs place_of(u32 item_number, u32 number) const {
    const Item& item = shared_.stream.item(item_number);
    const Tile& tile = shared_.stream.tile(number);
    return {transposed(context_for(item, tile)), first_key(item), first_query(tile)};
  }

  /// Stored bits are on their way when this returns.
  MASKL_INLINE PairBits kept_bits(u32 item_number, u32 number, u32 flags) const {
    const Item& item = shared_.stream.item(item_number);
    const Tile& tile = shared_.stream.tile(number);
    const PairBits bits = mask_bits(item, tile, flags);
    return (flags & Tile::ragged) != 0 ? existing_bits(item, tile, bits) : bits;
  }

  /// Starts K Q^T and then V dO^T, as a group each.
  MASKL_INLINE void multiply_scores(u32 item_number, u32 number, float (&scores)[queries / 2],
                                    float (&d_weights)[queries / 2]) const {
    const u32 my_keys = Shared::first_key(warp_) / warpgroup_rows * warpgroup_rows * slab_row_bytes;
    const u32 my_queries = Shared::first_query(warp_) * slab_row_bytes;
    const SharedMatrix<keys> k(shared_address(shared_.k[item_number % Shared::key_stages]) + my_keys);
    const SharedMatrix<keys> v(shared_address(shared_.v[item_number % Shared::key_stages]) + my_keys);
    const SharedMatrix<Shared::step_queries> q(shared_address(shared_.q[number % Config::stages]) + my_queries);
    const SharedMatrix<Shared::step_queries> d_out(shared_address(shared_.d_out[number % Config::stages]) + my_queries);
    begin_products();
#pragma unroll
    for (i32 step = 0; step < steps_for(Config::head_dim); ++step) {
      multiply<Element, Product::a_bt, queries / 2>(scores, k.columns(step), q.columns(step), step > 0);
    }
    commit_products();
#pragma unroll
    for (i32 step = 0; step < steps_for(Config::value_dim); ++step) {
      multiply<Element, Product::a_bt, queries / 2>(d_weights, v.columns(step), d_out.columns(step), step > 0);
    }
    commit_products();
  }

  /// Calls add(), in the deterministic mode when it is this warp's turn. Null sums are a blank step's.
  template <class Add>
  MASKL_INLINE void add_in_turn(u32 item_number, u32 number, const float* sums, bool ends_item, Add add) const {
    const Tile& tile = shared_.stream.tile(number);
    const auto turn = [&] { return Turn(args_, shared_.stream.item(item_number), warp_); };
    const auto place = [&] {
      return Turn::place_of(args_, tile.first_column, tile.head_in_item(), args_.plan.grid.heads > 1);
    };
    if (args_.work.keeps_order && sums != nullptr) turn().wait(place());
    if (sums != nullptr) add();
    if (!args_.work.keeps_order) return;
    if (ends_item) {
      turn().finish();
    } else {
      turn().pass(place());
    }
  }

  /// This warp's rows of dK or dV.
  MASKL_INLINE RowsOut rows_of(u32 item_number, const Strided& tensor, i32 dim) const {
    const Item& item = shared_.stream.item(item_number);
    return {tensor, corner_of(args_.batch.kv, item.sequence.q, item.b, item.kv_head, first_key(item)),
            item.sequence.q.len - first_key(item), 0, dim};
  }

 private:
  MASKL_INLINE i32 first_key(const Item& item) const { return item.first_row + Shared::first_key(warp_); }
  MASKL_INLINE i32 first_query(const Tile& tile) const { return tile.first_column + Shared::first_query(warp_); }

  /// In the plan's terms, where rows are keys.
  MASKL_INLINE Context context_for(const Item& item, const Tile& tile) const {
    return context_of(args_.batch, item.b, item.first_head + tile.head_in_item(), item.sequence);
  }

  MASKL_INLINE PairBits mask_bits(const Item& item, const Tile& tile, u32 flags) const {
    if (!Mask::keeps_all && (flags & Tile::evaluate) != 0) {
      return evaluate_strip<Transposed<Mask>, queries>(mask_, context_for(item, tile), first_key(item),
                                                       first_query(tile));
    }
    if ((flags & Tile::has_bits) == 0) return {all_lanes, all_lanes};
    const u32* strip = stored_bits_at(args_.plan, tile.slot, Shared::first_key(warp_));
    if constexpr (Shared::is_wide) {
      // Its 32 queries are one byte. A shift would wait for the load.
      return read_strip(strip, [&](const u32* word) -> u32 {
        return __ldg(reinterpret_cast<const unsigned char*>(word) + Shared::first_query(warp_) / queries);
      });
    }
    return read_strip(strip);
  }

  MASKL_INLINE PairBits existing_bits(const Item& item, const Tile& tile, PairBits bits) const {
    bits = bits & pairs_below(item.sequence.kv.len - first_query(tile));
    bits.keep_rows(item.sequence.q.len - first_key(item));
    return bits;
  }

  const BackwardArguments& args_;
  const typename Mask::Data& mask_;
  Shared& shared_;
  const i32 warp_;
};

}  // namespace maskl::device
