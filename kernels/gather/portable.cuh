// The gathering kernel for every GPU. Each warp finds and copies 16 keys of a step, and computes 16 rows of it. Where
// so few rows share a list, reading L2 is all the cost, and a block is one warp that waits for no other.
#pragma once

#include "attention/scaled_rows.cuh"
#include "decode/products.cuh"
#include "gather/rows.cuh"

namespace maskl::device {

template <class Config>
struct GatherStorage {
  StepTile<Config, Config::tile_columns, Config::head_dim> k[Config::stages];
  StepTile<Config, Config::tile_columns, Config::value_part> v[Config::stages];
  StepNotes<Config> notes[Config::stages];
};

/// As copy_found_rows(), for the columns of MLA's fp8 rows from `first_column` on. They pass through registers.
template <class Tile>
MASKL_INLINE void widen_found_rows(Tile& tile, i32 first_row, i32 first_column, const BF16* mine) {
#pragma unroll 1
  for (i32 base = 0; base < chunk_keys; base += warp_size / lanes_per_row) {
    const SourceRow<BF16> from = rows_found(mine)(base);
    const i32 row = first_row + base + row_of_lane();
#pragma unroll 4
    for (i32 chunk = lane_index() % lanes_per_row; chunk < Tile::chunks; chunk += lanes_per_row) {
      const i32 column = chunk * Tile::chunk_columns;
      *reinterpret_cast<uint4*>(tile.at[row] + Tile::place_of(row, column)) =
          from.exists ? scaled_chunk(from.data, first_column + column) : uint4{};
    }
    __syncwarp();
  }
}

/// A warp's rows, summed over the keys that a finder gives.
template <class Config>
struct GatheredSums {
  OnlineSoftmax softmax;
  float out[1][padded_columns(Config::value_part, sizeof(typename Config::Stored)) / 2] = {};

  MASKL_INLINE GatheredSums() { softmax.reset(); }

  static MASKL_INLINE void meet() {
    if constexpr (Config::warps > 1) {
      __syncthreads();
    } else {
      __syncwarp();
    }
  }

  template <class Finder, class Rows>
  MASKL_INLINE void attend(const GatherArguments& args, GatherStorage<Config>& shared, Finder& finder, const Rows& rows,
                           i32 steps, Eviction eviction) {
    constexpr i32 stages = Config::stages;
    const i32 warp = Config::warps > 1 ? warp_index() : 0;
    DecodeQueries<Config> queries;
#pragma unroll 1
    for (i32 ahead = 0, filled = 0; ahead < steps + stages - 1; ++ahead) {
      if constexpr (stages > 1) wait_for_copies<stages - 2>();
      // Everyone's copies for this step have landed, and everyone has left the stage that is filled next.
      meet();
      if (ahead < steps) {
        const auto found = finder.next();
        shared.notes[filled].write(warp, found);
        if constexpr (Config::has_scaled_rows) {
          widen_found_rows(shared.k[filled], warp * chunk_keys, 0, found.mine);
          widen_found_rows(shared.v[filled], warp * chunk_keys, first_value_column<Config>(), found.mine);
        } else if (found.kept != 0) {
          copy_found_rows(shared.k[filled], warp * chunk_keys, Config::head_dim, found.mine, 0, eviction);
          copy_found_rows(shared.v[filled], warp * chunk_keys, used_value_columns<Config>(), found.mine, chunk_keys,
                          eviction);
        }
      }
      commit_copies();
      filled = filled + 1 == stages ? 0 : filled + 1;
      // These can wait until the first copies are on their way.
      if (ahead == max(stages - 2, 0)) {
#pragma unroll
        for (i32 which = 0; which < 2; ++which) {
          queries.open(which, row_of<typename Config::Query>(args.q, rows.corner(which), 0), !rows.exists(which));
        }
      }
      if constexpr (stages == 1) {
        wait_for_copies<0>();
        meet();
      }
      if (ahead < stages - 1 || !rows.any_exists()) continue;

      const StepNotes<Config>& notes = shared.notes[filled];
#pragma unroll 1
      for (i32 chunk = 0; chunk < Config::warps; ++chunk) {
        const PairBits bits = rows.template kept_pairs<1>(notes, chunk);
        if (!__any_sync(all_lanes, (bits.rows[0] | bits.rows[1]) != 0)) continue;
        float scores[1][chunk_keys / 2] = {};
        multiply_keys(scores, queries, shared.k[filled], chunk * chunk_keys);
        rows.apply_score(notes, chunk, scores[0]);
        drop_masked(scores[0], bits);
        float factors[2];
        if (softmax.absorb(scores[0], rows.to_log2(), factors)) scale_rows(out[0], factors);
        rows.apply_dropout(notes, chunk, scores[0]);
        multiply_values<Config>(out, scores, shared.v[filled], chunk * chunk_keys);
      }
    }
  }
};

template <class Config, class Lists, class Score>
MASKL_INLINE void gather_kernel(const GatherArguments& args, const typename Lists::Data& mask,
                                const typename Score::Data& score) {
  auto& shared = dynamic_shared<GatherStorage<Config>, Config::shared_bytes>();
  let_next_kernel_start();
  Segments<Config> segments(args);
  const i32 warp = Config::warps > 1 ? warp_index() : 0;
  const Eviction eviction = args.is_streamed ? Eviction::first : Eviction::normal;
  for (Segment segment; segments.next(segment);) {
    KeyFinder<Config, Lists> finder(args, mask, segment, warp);
    const SegmentRows<Lists> where(args.plan, segment, warp);
    const GatheredRows<Config, Score, SegmentRows<Lists>> rows(args, score, where);
    GatheredSums<Config> sums;
    sums.attend(args, shared, finder, rows, segment.steps, eviction);
    rows.template store<widens_in_pairs<Config>, may_drop_pairs<Lists>>(
        rows.weights_of(sums.softmax), sums.out[0], first_value_column<Config>(), used_value_columns<Config>());
  }
}

}  // namespace maskl::device
