#include "backends/cuda/families/work.hpp"

#include <algorithm>
#include <limits>

#include "backends/cuda/driver/carver.hpp"

namespace maskl::cuda {

std::int64_t cached_columns(const Target& target, std::size_t column_bytes) {
  // An H100's L2 is two halves that each keep a copy, and much passes through once. This gives 12 MiB of its 50.
  return std::int64_t{target.l2_bytes} * 6 / 25 / static_cast<std::int64_t>(column_bytes);
}

int section_rows_for(const abi::Grid& grid, std::int64_t cached_columns) {
  const std::int64_t sections = ceil_div(grid.rows.slots, std::max<std::int64_t>(cached_columns / grid.rows.size, 1));
  return static_cast<int>(ceil_div(grid.rows.slots, sections));
}

abi::Work work_for(const abi::Plan& plan, int heads_per_item, std::int64_t cached_columns, int resident_blocks,
                   TicketCounter counter) {
  const abi::Grid& grid = plan.grid;
  const abi::Batch& batch = grid.batch;
  const std::int64_t copies = std::int64_t{batch.sequences} / grid.sequences * (batch.heads / heads_per_item);
  const std::int64_t items = copies * grid.rows.slots;
  if (items > std::numeric_limits<std::int32_t>::max()) {
    fail(ErrorCode::limit, "a call has at most 2^31 rows of tiles, and this one has {}", items);
  }

  const std::int64_t all_columns =
      batch.kv.starts != nullptr ? batch.kv.packed_tokens : std::int64_t{batch.kv.max_len} * grid.sequences;
  const std::int64_t section_columns =
      std::max<std::int64_t>({all_columns * plan.section_rows / grid.rows.slots, batch.kv.max_len, 1});
  const std::int64_t copies_per_kv_head = batch.heads / batch.kv_heads / heads_per_item;
  const std::int64_t kv_heads = copies / copies_per_kv_head;
  const std::int64_t runs = ceil_div(kv_heads, std::max<std::int64_t>(cached_columns / section_columns, 1));
  const std::int64_t copies_per_run = ceil_div(kv_heads, runs) * copies_per_kv_head;
  // With fewer items than blocks, the last run's longest would start too late to end with the rest.
  const std::int64_t last_copies = std::min(ceil_div(resident_blocks, plan.section_rows), copies);
  return {.heads_per_item = heads_per_item,
          .copies = static_cast<abi::u32>(copies),
          .copies_per_run = static_cast<abi::u32>(copies_per_run),
          .last_run = static_cast<abi::u32>((copies - last_copies) / copies_per_run * copies_per_run),
          .items = static_cast<abi::u32>(items),
          .keeps_order = false,
          .counter_index = counter.index,
          .counter = counter.needs_workspace() ? counter.in_workspace : nullptr,
          .stamp = {}};
}

double forward_bytes(const Formats& formats, const abi::Batch& batch, const schedule::Extents& extents) {
  const double of_queries = extents.queries * batch.heads * static_cast<double>(size_of(formats.dtype));
  const double of_keys = extents.keys * batch.kv_heads * static_cast<double>(size_of(formats.kv_dtype));
  return extents.sequences * (of_queries + of_keys) * (formats.head_dim + formats.value_dim);
}

}  // namespace maskl::cuda
