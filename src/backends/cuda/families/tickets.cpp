#include "backends/cuda/families/tickets.hpp"

#include <mutex>
#include <unordered_map>
#include <utility>
#include "core/fork.hpp"

namespace maskl::cuda {

TicketCounter TicketCounter::of(CUstream stream) {
  if (is_capturing(stream)) return {};
  unsigned long long id = 0;
  check(driver().StreamGetId(stream, &id), "use the stream");
  thread_local std::pair<unsigned long long, int> latest{0, -1};
  if (latest.second >= 0 && latest.first == id) return {latest.second};

  static Mutex mutex;
  static auto& indices = *new std::unordered_map<unsigned long long, int>;
  const std::scoped_lock lock(mutex);
  if (indices.size() == abi::stream_counters && !indices.contains(id)) return {};
  latest = *indices.try_emplace(id, static_cast<int>(indices.size())).first;
  return {latest.second};
}

void TicketCounter::prepare(CUstream stream) const {
  if (needs_workspace()) check(driver().MemsetD32Async(address_of(in_workspace), 0, 1, stream), "clear a counter");
}

}  // namespace maskl::cuda
