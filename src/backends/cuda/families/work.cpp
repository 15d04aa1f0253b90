#include "backends/cuda/families/work.hpp"

#include <algorithm>
#include <limits>
#include <mutex>
#include <unordered_map>

#include "backends/cuda/driver/carver.hpp"

namespace maskl::cuda {

TicketCounter TicketCounter::of(CUstream stream) {
  if (is_capturing(stream)) return {};
  unsigned long long id = 0;
  check(driver().StreamGetId(stream, &id), "use the stream");
  thread_local std::pair<unsigned long long, int> latest{0, -1};
  if (latest.second >= 0 && latest.first == id) return {latest.second};

  static std::mutex mutex;
  static auto& indices = *new std::unordered_map<unsigned long long, int>;
  const std::scoped_lock lock(mutex);
  if (indices.size() == abi::stream_counters && !indices.contains(id)) return {};
  latest = *indices.try_emplace(id, static_cast<int>(indices.size())).first;
  return {latest.second};
}

void TicketCounter::prepare(CUstream stream) const {
  if (needs_workspace()) check(driver().MemsetD32Async(address_of(in_workspace), 0, 1, stream), "clear a counter");
}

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
          .counter = counter.needs_workspace() ? counter.in_workspace : nullptr};
}

std::int64_t blocks_for(const abi::Work& work, const Tiles& tiles, const Gpu& gpu) {
  return tiles.family == Family::hopper ? std::min<std::int64_t>(work.items, gpu.multiprocessors) : work.items;
}

}  // namespace maskl::cuda
