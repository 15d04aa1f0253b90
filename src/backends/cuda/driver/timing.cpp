// Times queued work in short bursts, because sustained load throttles a GPU and moves its timings.
#include <algorithm>
#include <array>
#include <chrono>
#include <thread>

#include "backends/cuda/driver/module.hpp"
#include "maskl/experimental.hpp"

namespace maskl::cuda {
namespace {

constexpr std::size_t repeats = 5;

template <class Number>
Number median_of(std::array<Number, repeats> values) {
  std::ranges::sort(values);
  return values[repeats / 2];
}

class Event {
 public:
  Event() { check(driver().EventCreate(&handle_, CU_EVENT_DEFAULT), "create an event"); }
  ~Event() { driver().EventDestroy(handle_); }
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;

  void record() const { check(driver().EventRecord(handle_, nullptr), "record an event"); }
  float milliseconds_since(const Event& start) const {
    float elapsed = 0;
    check(driver().EventElapsedTime(&elapsed, start.handle_, handle_), "read a timer");
    return elapsed;
  }

 private:
  CUevent handle_ = nullptr;
};

class Stopwatch {
 public:
  explicit Stopwatch(Device device)
      : device_(device),
        larger_than_l2_(device, 256 << 20),
        idle_(Module("#include \"auxiliary/idle.cuh\"\n", gpu_of(device)).kernel("maskl_idle")) {}

  float burst(const std::function<void()>& call) const {
    std::this_thread::sleep_for(std::chrono::milliseconds(30));
    // The host queues the burst while the GPU idles, so its own time is not counted.
    const long long cycles = 50'000'000;
    idle_.launch({}, nullptr, {&cycles});
    for (const auto& [start, end] : marks_) {
      check(driver().MemsetD32Async(address_of(larger_than_l2_.data()), 0, larger_than_l2_.bytes() / 4, nullptr),
            "flush L2");
      start.record();
      call();
      end.record();
    }
    experimental::synchronize(device_);
    std::array<float, repeats> times{};
    std::ranges::transform(marks_, times.begin(),
                           [](const auto& mark) { return mark.second.milliseconds_since(mark.first); });
    return median_of(times);
  }

 private:
  Device device_;
  experimental::DeviceBuffer larger_than_l2_;
  Kernel idle_;
  std::array<std::pair<Event, Event>, repeats> marks_;
};

}  // namespace
}  // namespace maskl::cuda

std::vector<double> maskl::experimental::time_on_gpu(Device device, const std::vector<std::function<void()>>& calls) {
  const cuda::ContextScope scope(cuda::gpu_of(device));
  const cuda::Stopwatch stopwatch(device);
  std::vector<std::array<double, cuda::repeats>> bursts(calls.size());
  for (std::size_t round = 0; round < cuda::repeats; ++round) {
    for (std::size_t i = 0; i < calls.size(); ++i) bursts[i][round] = stopwatch.burst(calls[i]);
  }
  std::vector<double> medians(calls.size());
  std::ranges::transform(bursts, medians.begin(), cuda::median_of<double>);
  return medians;
}
