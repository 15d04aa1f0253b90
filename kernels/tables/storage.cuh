// What the warps of the table kernel share. A unit is one stage's load: a step, or for wide dims one chunk of a step.
#pragma once

#include "portable/tile.cuh"
#include "ptx/async.cuh"
#include "tables/scattered.cuh"
#include "tables/stored.cuh"

namespace maskl::device {

template <class Config>
struct TableStorage {
  /// Without producers, the warps that compute also load.
  static constexpr i32 loading_warps = Config::producer_warps > 0 ? Config::producer_warps : Config::warps;
  static constexpr i32 wider_dim = Config::head_dim > Config::value_dim ? Config::head_dim : Config::value_dim;
  static constexpr i32 chunks = round_up(wider_dim, Config::chunk_dims) / Config::chunk_dims;
  using Queries = SharedTile<typename Config::Element, Config::tile_rows, Config::chunk_dims>;
  using Keys = SharedTile<typename Config::Element, Config::tile_columns, Config::chunk_dims>;

  struct Stage {
    Queries q, d_out;
    Keys k, v;
    float shifts[Config::tile_rows], deltas[Config::tile_rows], residues[Config::tile_rows];
    TableStep step;  ///< After the last, its tile is the run's end_tile.
  };

  Stage stages[Config::stages];
  SharedSquare squares[Config::warps];
  TableStep steps[loading_warps * warp_size];
  Pipeline<Config::stages> loaded;  ///< Producers to consumers, once a unit.
  TableRun run;
  i32 steps_of_warp[loading_warps];
};

template <class Config, class Score, bool is_stored = stores_gradient<Config>>
struct SquareOf {
  using Type = StoredSquare<Config, Score>;
};
template <class Config, class Score>
struct SquareOf<Config, Score, false> {
  using Type = ScatteredSquare<Config, Score>;
};

}  // namespace maskl::device
