#include "cuda/hopper/forward.hpp"

#include <mutex>
#include <numeric>
#include <unordered_map>

#include "cuda/hopper/tensor_map.hpp"
#include "cuda/operands.hpp"

namespace maskl::cuda {

std::string HopperForward::source(const ForwardConfig& config, const ProgramData& mask, const ProgramData& score) {
  return config.extra +
         attention_source({.formats = config.formats,
                           .includes = {"hopper/forward.cuh"},
                           .config = config.declaration(),
                           .entries = attention_entry("forward", "ForwardArguments", config.threads(), 1)},
                          mask, score);
}

int HopperForward::counter_index(CUstream stream) {
  if (is_capturing(stream)) return -1;
  unsigned long long id = 0;
  check(driver().StreamGetId(stream, &id), "use the stream");
  thread_local std::pair<unsigned long long, int> latest{0, -1};
  if (latest.second >= 0 && latest.first == id) return latest.second;

  static std::mutex mutex;
  static auto& indices = *new std::unordered_map<unsigned long long, int>;
  const std::scoped_lock lock(mutex);
  if (indices.size() == abi::stream_counters && !indices.contains(id)) return -1;
  latest = *indices.try_emplace(id, static_cast<int>(indices.size())).first;
  return latest.second;
}

HopperForward::HopperForward(ForwardConfig config, const Module& module, const Gpu& gpu)
    : config_(std::move(config)), gpu_(gpu), kernel_(module.kernel("maskl_forward", config_.shared_bytes())) {}

void HopperForward::launch(const abi::Plan& plan, const runtime::Operands& operands, const Bindings& bindings,
                           int counter_index, abi::u32* counter) const {
  const abi::Batch& batch = plan.grid.batch;
  const Formats& formats = config_.formats;
  const ForwardSchedule schedule = schedule_for(config_, plan.grid);
  const abi::Pages pages = pages_of(operands);
  const int box_keys = formats.paged ? std::gcd(pages.page_size, abi::tile_keys) : abi::tile_keys;
  const auto element_bytes = static_cast<int>(size_of(formats.kv_dtype));
  const auto key_map = [&](const runtime::Rows& tensor) {
    // The copy engine cannot describe an empty tensor. Then every box lies outside the map, so any tensor will do.
    const bool is_empty = tensor.outer_count == 0 || tensor.row_count == 0;
    return is_empty ? tensor_map_of({operands.q.data, 1, 1}, {formats.head_dim, 1, box_keys, 1, element_bytes})
                    : tensor_map_of(tensor, {formats.head_dim, batch.kv_heads, box_keys, 1, element_bytes});
  };
  const abi::ForwardArguments arguments{
      .q = tensor_map_of(operands.q, {formats.head_dim, batch.heads, plan.grid.rows.size, schedule.heads_per_tile}),
      .k = key_map(operands.k),
      .v = key_map(operands.v),
      .out = tensor_map_of(operands.out, {formats.head_dim, batch.heads, 16}),
      .plan = plan,
      .results = results_of(operands),
      .pages = pages,
      .k_scale = per_head(operands.k_scale),
      .v_scale = per_head(operands.v_scale),
      .scale = operands.scale,
      .box_keys = box_keys,
      .heads_per_tile = schedule.heads_per_tile,
      .copies = schedule.copies,
      .copies_per_run = schedule.copies_per_run,
      .items = schedule.items,
      .counter = counter_index < 0 ? counter : nullptr,
      .counter_index = counter_index};
  if (counter_index < 0) check(driver().MemsetD32Async(address_of(counter), 0, 1, bindings.stream), "clear a counter");
  kernel_.launch({std::min<std::int64_t>(schedule.items, gpu_.multiprocessors), config_.threads()}, bindings.stream,
                 {&arguments, bindings.mask, bindings.score});
}

}  // namespace maskl::cuda
