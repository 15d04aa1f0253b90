#include "backends/cuda/audit/words.hpp"

#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

namespace maskl::cuda {
namespace {

constexpr std::size_t block_bytes = 64 << 10;

struct Place {
  abi::u64* on_host;
  abi::Report report;
};

/// Its memory is never freed, because a graph may be replayed at any time.
class ReportWords {
 public:
  static ReportWords& all() {
    static auto& only = *new ReportWords;
    return only;
  }

  Place take() {
    const std::scoped_lock lock(mutex_);
    if (free_.empty()) grow();
    const Place place = free_.front();
    free_.pop_front();
    return place;
  }

  /// To the back of the queue, and with another owner, so that a late report reaches nobody.
  void give_back(Place place) {
    place.report.owner = (place.report.owner + 1) % (1U << abi::owner_bits);
    const std::scoped_lock lock(mutex_);
    free_.push_back(place);
  }

 private:
  void grow() {
    const RelaxedCapture relaxed;
    void* on_host = nullptr;
    CUdeviceptr on_device = 0;
    check(driver().MemHostAlloc(&on_host, block_bytes, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP),
          "allocate host memory");
    check(driver().MemHostGetDevicePointer(&on_device, on_host, 0), "map host memory");
    std::memset(on_host, 0, block_bytes);
    for (std::size_t i = 0; i < block_bytes / sizeof(abi::u64); ++i) {
      free_.push_back({static_cast<abi::u64*>(on_host) + i, {reinterpret_cast<abi::u64*>(on_device) + i, 0}});
    }
  }

  std::mutex mutex_;
  std::deque<Place> free_;
};

struct BorrowedWord final : runtime::Mailbox::Word {
  explicit BorrowedWord(Place place) {
    on_host = place.on_host;
    report = place.report;
  }
  ~BorrowedWord() override { ReportWords::all().give_back({on_host, report}); }
};

/// Cleared on a stream of its own, since the caller's may be being captured.
abi::RepairWords* new_block() {
  const RelaxedCapture relaxed;
  CUdeviceptr block = 0;
  CUstream stream = nullptr;
  check(driver().MemAlloc(&block, block_bytes), "allocate memory");
  check(driver().StreamCreate(&stream, CU_STREAM_NON_BLOCKING), "create a stream");
  const std::unique_ptr<CUstream_st, decltype(Driver::StreamDestroy)> owner(stream, driver().StreamDestroy);
  check(driver().MemsetD32Async(block, 0, block_bytes / sizeof(abi::u32), stream), "clear memory");
  check(driver().StreamSynchronize(stream), "clear memory");
  return reinterpret_cast<abi::RepairWords*>(block);
}

abi::RepairWords* new_repair_words(const Gpu& gpu) {
  struct Block {
    abi::RepairWords* first = nullptr;
    std::size_t left = 0;
  };
  static std::mutex mutex;
  static auto& blocks = *new std::map<const Gpu*, Block>;
  const std::scoped_lock lock(mutex);
  Block& block = blocks[&gpu];
  if (block.left == 0) block = {new_block(), block_bytes / sizeof(abi::RepairWords)};
  return block.first + --block.left;
}

}  // namespace

std::unique_ptr<runtime::Mailbox::Word> take_report_word() {
  return std::make_unique<BorrowedWord>(ReportWords::all().take());
}

abi::RepairWords* repair_words_for(const Gpu& gpu, CUstream stream) {
  if (is_capturing(stream)) return new_repair_words(gpu);
  unsigned long long id = 0;
  check(driver().StreamGetId(stream, &id), "use the stream");
  // By thread too, because the launches of two threads on one stream may interleave.
  thread_local std::map<std::pair<const Gpu*, unsigned long long>, abi::RepairWords*> by_stream;
  abi::RepairWords*& words = by_stream[{&gpu, id}];
  if (words == nullptr) words = new_repair_words(gpu);
  return words;
}

}  // namespace maskl::cuda
