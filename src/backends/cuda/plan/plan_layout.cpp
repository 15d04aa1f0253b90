#include "backends/cuda/plan/plan_layout.hpp"

#include <algorithm>
#include <limits>

namespace maskl::cuda {
namespace {

/// Bits get this much room, or this many tiles a row if that is more: documents and windows have about three.
constexpr std::int64_t least_bit_bytes = 32 << 20;
constexpr std::int64_t slots_per_row = 4;
/// Most of a lattice's tiles are partial. Their bits get so many bytes for each row and head, as far as 16 heads.
constexpr std::int64_t reordered_bytes = 128;

abi::i32 checked_count(std::int64_t count) {
  constexpr std::int64_t most = std::numeric_limits<abi::i32>::max() / 2 / slots_per_row;
  if (count > most) fail(ErrorCode::limit, "a plan has at most {} rows of tiles, and this one needs {}", most, count);
  return static_cast<abi::i32>(count);
}

}  // namespace

abi::Tiling tiling_of(const abi::Axis& axis, Planes planes, std::int64_t wanted_size) {
  const std::int64_t size = std::min<std::int64_t>(wanted_size, abi::position_limit);
  const std::int64_t per_sequence = std::max<std::int64_t>(ceil_div(axis.max_len, size), 1);
  const std::int64_t slots =
      axis.starts != nullptr ? axis.packed_tokens / size + planes.sequences : per_sequence * planes.sequences;
  checked_count(slots * planes.heads);
  return {static_cast<abi::i32>(size), static_cast<abi::i32>(per_sequence), static_cast<abi::i32>(slots)};
}

abi::Grid grid_of(const abi::Batch& batch, Planes planes, TileShape tile) {
  const abi::Tiling rows = tiling_of(batch.q, planes, tile.rows);
  const std::int64_t columns = std::min<std::int64_t>(tile.columns, abi::position_limit);
  return {.batch = batch,
          .sequences = planes.sequences,
          .heads = planes.heads,
          .rows = rows,
          .tile_columns = static_cast<abi::i32>(columns),
          .query_spans = tiling_of(batch.q, planes, std::int64_t{rows.size} * abi::span_tiles),
          .key_spans = tiling_of(batch.kv, planes, columns * abi::span_tiles)};
}

abi::Plan lay_out_plan(const abi::Batch& batch, const MaskTraits& mask, TileShape tile, bool for_kernel,
                       Carver& memory) {
  abi::Plan plan{};
  const abi::Grid& grid = plan.grid = grid_of(batch, Planes::of(batch, mask.uses), tile);
  const std::int64_t rows = std::int64_t{grid.heads} * grid.rows.slots;
  const std::int64_t tiles = rows * ceil_div(batch.kv.max_len, grid.tile_columns);
  const std::int64_t bit_words = for_kernel ? tile.rows * abi::words_per_query : abi::tile_keys;
  const std::int64_t row_bytes = mask.is_reordered ? reordered_bytes * std::min(batch.heads / grid.heads, 16) : 0;
  const std::int64_t bit_bytes =
      std::max(least_bit_bytes, std::min(rows * tile.rows * row_bytes, std::int64_t{1} << 32));
  const std::int64_t room = std::max(bit_bytes / (bit_words * 4), slots_per_row * rows);
  plan.capacity = mask.is_constant ? 0 : static_cast<abi::i32>(std::min(tiles, room));

  plan.max_queries = batch.q.max_len;
  plan.tried_count = memory.take<abi::u64>({1});
  plan.query_summaries =
      memory.take<abi::i64>({grid.heads, grid.query_spans.slots, abi::span_tiles, mask.query_summaries});
  plan.key_summaries = memory.take<abi::i64>({grid.heads, grid.key_spans.slots, abi::span_tiles, mask.key_summaries});
  plan.span_summaries = memory.take<abi::i64>({grid.heads, grid.key_spans.slots, mask.key_summaries});
  plan.words = memory.take<abi::TileWord>({rows, grid.key_spans.per_sequence});
  plan.rows = memory.take<abi::TileRow>({rows});
  plan.weights = memory.take<abi::i32>({rows});
  plan.tried = memory.take<abi::TileIndex>({plan.capacity});
  if (for_kernel) {
    plan.schedule = memory.take<abi::TileRow>({rows});
    plan.bits = memory.take<abi::u32>({plan.capacity, bit_words});
  }
  return plan;
}

}  // namespace maskl::cuda
