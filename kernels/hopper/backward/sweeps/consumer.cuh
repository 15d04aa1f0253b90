// A warpgroup of the sweeping kernel. Scores are keys by queries in every sweep. Where there are two warpgroups, each
// differentiates half of a step's queries, and then sums every other slab of the gradient.
#pragma once

#include "attention/backward/dq_sums.cuh"
#include "attention/backward/items.cuh"
#include "hopper/backward/step_bits.cuh"
#include "hopper/backward/sweeps/storage.cuh"
#include "hopper/tiles.cuh"

namespace maskl::device {

/// For the sweeps that leave the gradients of a score's parameters to another.
template <class Score>
struct WithFixedParameters : Score {
  static constexpr i32 reads = 0;
};

template <class Config, class Mask, class Score>
class SweepConsumer {
  using Shared = SweepStorage<Config>;
  using Element = typename Config::Element;
  using Slab = SharedMatrix<Shared::tokens>;
  static constexpr i32 tokens = Shared::tokens;
  static constexpr i32 warpgroups = Shared::warpgroups;
  static constexpr i32 queries = tokens / warpgroups;  ///< That a warp differentiates.
  static constexpr i32 slab_steps = steps_for(slab_columns);
  using Factor = u32[tokens / 4];  ///< 16 rows of a tile's pairs, as the left factor of a product.
  template <i32 slabs>
  struct Sums {
    float of[round_up(slabs, warpgroups) / warpgroups][accumulators_for(slab_columns)];
  };

 public:
  MASKL_INLINE SweepConsumer(const BackwardArguments& args, const typename Mask::Data& mask,
                             const typename Score::Data& score, Shared& shared, u32 team, i32 warp)
      : args_(args), mask_(mask), score_(score), shared_(shared), team_(team), warp_(warp) {}

  MASKL_INLINE void run() {
    while (is_next(Sweep::keys)) take_item<Sweep::keys>();
    if constexpr (!Shared::sums_both) {
      while (is_next(Sweep::values)) take_item<Sweep::values>();
    }
    while (is_next(Sweep::queries)) take_item<Sweep::queries>();
  }

 private:
  MASKL_INLINE i32 warpgroup() const { return warpgroups > 1 ? warp_ / warpgroup_warps : 0; }
  MASKL_INLINE i32 first_row() const { return warp_ % warpgroup_warps * warp_rows; }
  MASKL_INLINE i32 first_query() const { return warpgroup() * queries; }
  MASKL_INLINE const Tile& tile() const { return shared_.stream.tile(step_); }

  MASKL_INLINE void wait_for_team() const { wait_at_barrier<Shared::warps * warp_size>(1 + team_); }

  MASKL_INLINE bool is_next(Sweep sweep) const {
    shared_.step_loaded.wait(step_);
    return uniform(!tile().is(Tile::stop) && shared_.sweep_of(tile()) == sweep);
  }

  template <Sweep sweep>
  MASKL_INLINE void take_item() {
    constexpr bool sums_both = sweep == Sweep::keys && Shared::sums_both;
    constexpr i32 first_slabs = Shared::first_slabs(sweep), slabs = Shared::step_slabs - first_slabs;
    const Item& item = shared_.stream.item(uniform(tile().item));
    Sums<slabs> sums = {};
    Sums<sums_both ? first_slabs : 1> dv = {};
    u32 flags = uniform(tile().flags);
    if ((flags & Tile::blank) != 0) {
      shared_.step_loaded.release(step_++);
    } else {
      shared_.held_loaded.wait(items_);
      await_slabs(slabs_);
      for (;;) {
        Factor weights, d_scores;
        differentiate<sweep>(item, flags, weights, d_scores);
        Factor& factor = sweep == Sweep::values ? weights : d_scores;
        if constexpr (!sums_both) share<sweep == Sweep::queries>(factor);
        pin(factor);
        __syncwarp();
        shared_.step_loaded.release(step_++);
        if constexpr (sums_both) start_sums<first_slabs, false>(dv, weights, slabs_);
        start_sums<slabs, sweep == Sweep::values>(sums, factor, slabs_ + first_slabs);
        // Each trip to shared memory queues behind the products, so the next step's are made under these.
        const bool is_last = (flags & Tile::last) != 0;
        if (!is_last) {
          shared_.step_loaded.wait(step_);
          flags = __reduce_or_sync(all_lanes, tile().flags);
          await_slabs(slabs_ + Shared::step_slabs);
        }
        if constexpr (sums_both) end_sums<first_slabs, slabs>(dv, slabs_);
        end_sums<slabs, 0>(sums, slabs_ + first_slabs);
        slabs_ += Shared::step_slabs;
        if (is_last) break;
      }
      ++items_;
    }
    const auto key_rows = [&](const Strided& parts, i32 dim) {
      return key_rows_of(args_, item, parts, first_row(), dim);
    };
    if constexpr (sums_both) store(dv, 1, key_rows(args_.dv_parts, Config::value_dim));
    if constexpr (sweep == Sweep::keys) store(sums, args_.scale, key_rows(args_.dk_parts, Config::head_dim));
    if constexpr (sweep == Sweep::values) store(sums, 1, key_rows(args_.dv_parts, Config::value_dim));
    if constexpr (sweep == Sweep::queries) {
      store(sums, args_.scale,
            query_rows_of(args_, item.b, item.first_head, item.sequence.q, item.first_row + first_row(), 0, 0,
                          Config::head_dim));
    }
    __syncwarp();
  }

  /// A whole step's, if the ring has room for them beside another's. Otherwise each is awaited when it is needed.
  MASKL_INLINE void await_slabs(u32 first) const {
#pragma unroll
    for (i32 i = 0; Shared::holds_two_steps && i < Shared::step_slabs; ++i) shared_.slab_loaded.wait(first + i);
  }

  /// Fills the first registers of both factors with this warp's pairs.
  template <Sweep sweep>
  MASKL_INLINE void differentiate(const Item& item, u32 flags, Factor& weights, Factor& d_scores) const {
    const auto place_of = [&] {
      const i32 held = item.first_row, streamed = tile().first_column;
      return PlaceOfPairs{context_of(args_.batch, item.b, item.first_head + tile().head_in_item(), item.sequence),
                          (sweep == Sweep::queries ? streamed : held) + first_row(),
                          (sweep == Sweep::queries ? held : streamed) + first_query()};
    };
    const PairBits bits =
        step_bits<Mask, queries>(args_.plan, mask_, tile(), flags, first_row(), first_query(), place_of);
    // Where registers allow, statistics are read before the products crowd shared memory.
    constexpr bool has_room = Shared::sums_both ? sweep == Sweep::queries : Shared::key_slabs <= 8;
    constexpr i32 held_columns = has_room && Score::is_identity && !Config::dropout ? queries : 0;
    const StatisticsFor<Config>& statistics = shared_.statistics[step_ % Shared::step_stages];
    const PairsOfWarpWith<held_columns> pairs{statistics.shift + first_query(),
                                              statistics.delta + first_query(),
                                              statistics.residues(first_query()),
                                              statistics.has_residues(),
                                              bits,
                                              (flags & Tile::masked) != 0};
    float scores[queries / 2], d_weights[queries / 2];
    multiply_scores<sweep>(scores, d_weights);
    shared_.held_loaded.release_if((flags & Tile::last) != 0, items_);

    const auto take = [&](i32 i, float2 two_weights, float2 two_d_scores) {
      weights[i / 2] = pack<Element>(two_weights.x, two_weights.y);
      d_scores[i / 2] = pack<Element>(two_d_scores.x, two_d_scores.y);
    };
    if constexpr (sweep == Sweep::keys) {
      differentiate_pairs<Config, Score>(args_, score_, place_of(), pairs, scores, d_weights, take);
    } else {
      differentiate_pairs<Config, WithFixedParameters<Score>>(args_, score_, place_of(), pairs, scores, d_weights,
                                                              take);
    }
  }

  /// V dO^T where it is needed, and K Q^T, a slab at a time as they arrive.
  template <Sweep sweep>
  MASKL_INLINE void multiply_scores(float (&scores)[queries / 2], float (&d_weights)[queries / 2]) const {
    constexpr i32 value_slabs = sweep == Sweep::values ? 0 : Shared::value_slabs;
    constexpr i32 slabs = value_slabs + Shared::key_slabs;
    constexpr i32 leaving = sweep == Sweep::keys && Shared::sums_both ? 0 : Shared::first_slabs(sweep);
    constexpr i32 running = 2;  ///< The slabs whose products keep the tensor cores busy while an earlier one leaves.
#pragma unroll
    for (i32 i = 0; i < slabs; ++i) {
      const bool of_values = i < value_slabs;
      const i32 slab = of_values ? i : i - value_slabs;
      const u32 held = shared_address(shared_.held[of_values ? Shared::key_slabs + slab : slab]);
      const u32 streamed = shared_address(shared_.slab(slabs_ + i));
      const Slab left(sweep == Sweep::queries ? streamed : held);
      const Slab right((sweep == Sweep::queries ? held : streamed) + first_query() * slab_row_bytes);
      if (!Shared::holds_two_steps) shared_.slab_loaded.wait(slabs_ + i);
      if (!Shared::holds_two_steps || i == 0) begin_products();
#pragma unroll
      for (i32 step = 0; step < slab_steps; ++step) {
        if (slab * slab_steps + step >= steps_for(of_values ? Config::value_dim : Config::head_dim)) continue;
        multiply<Element, Product::a_bt, queries / 2>(of_values ? d_weights : scores, left.columns(step),
                                                      right.columns(step), slab > 0 || step > 0);
      }
      commit_products();
      if (i >= running && i - running < leaving) {
        wait_for_products<running>();
        shared_.slab_loaded.release(slabs_ + i - running);
      }
    }
    wait_for_products<0>();
    pin(scores);
    if constexpr (sweep == Sweep::values) {
#pragma unroll
      for (float& unused : d_weights) unused = 0;
    } else {
      pin(d_weights);
    }
#pragma unroll
    for (i32 i = slabs > running ? slabs - running : 0; i < leaving; ++i) shared_.slab_loaded.release(slabs_ + i);
  }

  /// Trades this warp's pairs for 16 whole rows of the tile, or of its transpose.
  template <bool transposes>
  MASKL_INLINE void share(Factor& factor) const {
    const u32 pairs = shared_address(shared_.pairs);
    wait_for_team();  // It has read the last pairs.
    stage_rows<tokens, queries>(
        pairs + first_row() * slab_row_bytes, [&](i32 i) { return factor[i]; }, first_query());
    wait_for_team();
    const i32 lane = lane_index();
#pragma unroll
    for (i32 step = 0; step < steps_for(tokens); ++step) {
      if constexpr (transposes) {
        const u32 key = step * product_depth + lane / 16 * 8 + lane % 8;
        load_matrices_transposed(pairs + swizzled<tokens>(key, first_row() / 8 + lane / 8 % 2), &factor[4 * step]);
      } else {
        load_matrices(pairs + swizzled<tokens>(first_row() + lane % 16, 2 * step + lane / 16), &factor[4 * step]);
      }
    }
  }

  /// A group of products for each of the warpgroup's slabs. If they are odd, both warpgroups multiply the last.
  template <i32 slabs, bool are_unseen>
  MASKL_INLINE void start_sums(Sums<slabs>& sums, Factor& factor, u32 first) const {
    pin(factor);
#pragma unroll
    for (i32 slab = 0; slab < slabs; slab += warpgroups) {
#pragma unroll
      for (i32 each = slab; are_unseen && each < least(slab + warpgroups, slabs); ++each)
        shared_.slab_loaded.wait(first + each);
      const Slab right(shared_address(shared_.slab(first + slab + (slab + 1 < slabs ? warpgroup() : 0))));
      begin_products();
      multiply_down<Element>(sums.of[slab / warpgroups], factor, right, true);
      commit_products();
    }
  }

  /// `later` groups of products have been started since.
  template <i32 slabs, i32 later, i32 slab = 0>
  MASKL_INLINE void end_sums(Sums<slabs>& sums, u32 first) const {
    wait_for_products<(slabs - 1 - slab) / warpgroups + later>();
    pin(sums.of[slab / warpgroups]);
#pragma unroll
    for (i32 each = slab; each < least(slab + warpgroups, slabs); ++each) shared_.slab_loaded.release(first + each);
    if constexpr (slab + warpgroups < slabs) end_sums<slabs, later, slab + warpgroups>(sums, first);
  }

  template <i32 slabs>
  MASKL_INLINE void store(const Sums<slabs>& sums, float factor, const RowsOut& rows) const {
#pragma unroll
    for (i32 slab = 0; slab < slabs; slab += warpgroups) {
      RowsOut out = rows;
      out.at.column = (slab + warpgroup()) * slab_columns;
      out.end -= out.at.column;
      store_directly<Element>(sums.of[slab / warpgroups], {factor, factor}, out);
    }
  }

  const BackwardArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const u32 team_;
  const i32 warp_;  ///< In its team.

  // How many of each have gone by.
  u32 step_ = 0;
  u32 items_ = 0;
  u32 slabs_ = 0;
};

}  // namespace maskl::device
