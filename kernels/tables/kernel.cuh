// The gradient of one read of a table by query and key, on any GPU. It follows the backward kernel, whose blocks each
// see one sequence and so could only add to it pair by pair. Here a block owns a tile, loads its entries once, and
// computes the weights again for each sequence and head that reads it. Their gradients are summed in registers.
#pragma once

#include "portable/products.cuh"
#include "tables/loader.cuh"
#include "tables/warp_sums.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
class TableConsumer {
  using Shared = TableStorage<Config>;
  using Stage = typename Shared::Stage;
  using Element = typename Config::Element;
  using Square = typename SquareOf<Config, Score>::Type;
  static constexpr i32 chunks = Shared::chunks;
  static constexpr i32 warps_down = Config::tile_rows / square_tokens;
  /// A warp's, side by side.
  static constexpr i32 squares = Config::tile_columns / square_tokens / (Config::warps / warps_down);
  static_assert(squares == 1 || chunks == 1);

 public:
  MASKL_INLINE TableConsumer(const BackwardArguments& args, const TableArguments& tables,
                             const typename Mask::Data& mask, const typename Score::Data& score, Shared& shared)
      : args_(args),
        tables_(tables),
        mask_(mask),
        score_(score),
        shared_(shared),
        run_(shared.run),
        warp_(warp_index() - Config::producer_warps),
        tile_(run_.first_tile) {}

  /// Returns false if the unit marks the end.
  MASKL_INLINE bool take(u32 unit) {
    const Stage& stage = shared_.stages[unit % Config::stages];
    const TableStep& step = stage.step;
    const i32 chunk = static_cast<i32>(unit % chunks);
    if (chunk == 0) {
      move_to(step.tile);
      if (tile_ >= run_.end_tile) return false;
      open(step);
    }
#pragma unroll
    for (i32 square = 0; square < squares; ++square) {
      if (chunk == 0) clear(scores_), clear(d_weights_);
      if (!uniform(sums_[square].kept != 0)) continue;
      multiply(stage, chunk, square);
      if (chunk < chunks - 1) continue;
      sums_[square].add(
          args_, score_, context_for(step), step.first_query + first_row(), step.first_key + first_column(square),
          {stage.shifts + first_row(), stage.deltas + first_row(), stage.residues + first_row()}, scores_, d_weights_);
    }
    return true;
  }

 private:
  MASKL_INLINE i32 first_row() const { return warp_ % warps_down * square_tokens; }
  MASKL_INLINE i32 first_column(i32 square) const { return (warp_ / warps_down * squares + square) * square_tokens; }
  MASKL_INLINE Square square_at(i32 tile, i32 square) const {
    return {
        args_, tables_, score_, run_, run_.first_row + first_row(), tile * Config::tile_columns + first_column(square)};
  }

  MASKL_INLINE Context context_for(const TableStep& step) const {
    return context_of(args_.batch, step.b, step.h, step.sequence);
  }

  /// Finishes the tiles before that one. A stored gradient gets zeros in those that had no step.
  MASKL_INLINE void move_to(i32 tile) {
#pragma unroll 1
    for (; tile_ < tile && (stores_gradient<Config> || is_open_); ++tile_) {
#pragma unroll
      for (i32 square = 0; square < squares; ++square) {
        square_at(tile_, square).finish(sums_[square].sums, shared_.squares[warp_]);
        clear(sums_[square].sums);
      }
      is_open_ = false;
    }
    tile_ = tile;
  }

  MASKL_INLINE void open(const TableStep& step) {
    if (is_open_ && step.keeps_the_same) return;
#pragma unroll
    for (i32 square = 0; square < squares; ++square) {
      if (!is_open_) square_at(tile_, square).load(sums_[square].entries, shared_.squares[warp_]);
      sums_[square].find_kept(mask_, context_for(step), step.first_query + first_row(),
                              step.first_key + first_column(square), step.is_partial != 0);
    }
    is_open_ = true;
  }

  MASKL_INLINE void multiply(const Stage& stage, i32 chunk, i32 square) {
    constexpr i32 depth = Config::chunk_dims;
    if (chunk * depth < Config::head_dim)
      add_product<Element, depth>(scores_, rows_of(stage.q, first_row()), rows_of(stage.k, first_column(square)));
    if (chunk * depth < Config::value_dim)
      add_product<Element, depth>(d_weights_, rows_of(stage.d_out, first_row()),
                                  rows_of(stage.v, first_column(square)));
  }

  const BackwardArguments& args_;
  const TableArguments& tables_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const TableRun& run_;
  const i32 warp_;

  i32 tile_;
  bool is_open_ = false;  ///< That tile has had a step.
  SquareSums<Config, Mask, Score> sums_[squares];
  SquareAccumulators scores_{}, d_weights_{};
};

/// A warp that starts copies waits for L2 to take them, so Hopper leaves that to producers.
template <class Config, class Mask, class Score>
MASKL_INLINE void run_with_producers(const BackwardArguments& args, const TableArguments& tables,
                                     const typename Mask::Data& mask, const typename Score::Data& score,
                                     TableStorage<Config>& shared) {
  constexpr bool lacks_registers = Config::warps * Config::resident_blocks == 8;
  if (warp_index() < Config::producer_warps) {
    if constexpr (lacks_registers) shrink_registers<56>();
    TableLoader<Config, Mask, Score> loader(args, tables, score, shared);
    for (u32 unit = 0;; ++unit) {
      const bool exists = loader.find_next();
      Barrier& filled = shared.loaded.acquire(unit);
      loader.fill(shared.stages[unit % Config::stages], exists);
      filled.arrive_after_copies();
      if (!exists) break;
    }
    commit_copies();
    wait_for_copies<0>();
  } else {
    if constexpr (lacks_registers) grow_registers<Config::resident_blocks == 1 ? 224 : 200>();
    TableConsumer<Config, Mask, Score> consumer(args, tables, mask, score, shared);
    for (u32 unit = 0;; ++unit) {
      shared.loaded.wait(unit);
      if (!consumer.take(unit)) break;
      shared.loaded.release(unit);
    }
  }
}

template <class Config, class Mask, class Score>
MASKL_INLINE void run_in_step(const BackwardArguments& args, const TableArguments& tables,
                              const typename Mask::Data& mask, const typename Score::Data& score,
                              TableStorage<Config>& shared) {
  constexpr u32 ahead = Config::stages - 1;
  static_assert(ahead > 0);
  TableLoader<Config, Mask, Score> loader(args, tables, score, shared);
  TableConsumer<Config, Mask, Score> consumer(args, tables, mask, score, shared);
  for (u32 unit = 0;; ++unit) {
    const bool exists = loader.find_next();
    wait_for_copies<ahead - 1>();
    __syncthreads();  // The oldest unit has landed, and everyone has left the one before it.
    loader.fill(shared.stages[unit % Config::stages], exists);
    commit_copies();
    if (unit >= ahead && !consumer.take(unit - ahead)) return;
  }
}

template <class Config, class Mask, class Score>
MASKL_INLINE void table_gradient_kernel(const BackwardArguments& args, const TableArguments& tables,
                                        const typename Mask::Data& mask, const typename Score::Data& score) {
  auto& shared = pinned_shared<TableStorage<Config>, Config::shared_bytes>();
  if (warp_index() == 0) {
    const TableRun run = run_of_block<Config, Score>(args, tables, score);
    if (lane_index() == 0) {
      shared.run = run;
      if constexpr (Config::producer_warps > 0) shared.loaded.init(Config::warps, Config::producer_warps);
    }
  }
  __syncthreads();
  if constexpr (Config::producer_warps > 0) {
    run_with_producers<Config, Mask, Score>(args, tables, mask, score, shared);
  } else {
    run_in_step<Config, Mask, Score>(args, tables, mask, score, shared);
  }
}

}  // namespace maskl::device
