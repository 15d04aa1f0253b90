// A serving engine's loop: continuous batching over a paged pool, chunked prefill mixed with decoding, and decoding
// steps replayed from a CUDA graph. It runs on the GPU if there is one, and otherwise smaller on the CPU.
// serving/engine.hpp holds every call to MaskL.
//
//   serving_engine [STEPS [small]]    1000 steps under each mask; `small` takes the CPU's sizes on a GPU too
//
// It fails unless sampled steps match float64, nothing compiles after warm-up, and the GPU's memory in use does not
// grow, which needs the GPU to itself.
#include <malloc.h>

#include <chrono>
#include <cstdio>
#include <random>
#include <string>

#include "serving/engine.hpp"
#include "serving/scheduler.hpp"

namespace example {
namespace {

namespace experimental = maskl::experimental;

constexpr Sizes large{.slots = 16,
                      .token_budget = 512,
                      .max_len = 2048,
                      .pages = 1024,
                      .heads = 32,
                      .kv_heads = 8,
                      .dim = 128,
                      .layers = 3};
constexpr Sizes small{
    .slots = 6, .token_budget = 64, .max_len = 320, .pages = 64, .heads = 4, .kv_heads = 2, .dim = 64, .layers = 2};

/// Requests of random lengths, whose prompts are documents of text and images.
class Traffic {
 public:
  explicit Traffic(const Sizes& sizes) : sizes_(sizes) {}

  /// At about the rate that the slots can serve.
  bool has_arrival() { return between(1, longest_reply() / sizes_.slots * 3 / 4 + 1) == 1; }

  Request next() {
    Request request{.prompt = between(1, sizes_.max_len - longest_reply())};
    request.length = request.prompt + between(1, longest_reply());
    request.padding = between(0, request.prompt / 2);
    int doc = 0;
    for (int part = 1; std::ssize(request.doc) < request.prompt; ++part) {
      const int tokens = std::min<int>(between(1, sizes_.token_budget / 2), request.prompt - std::ssize(request.doc));
      if (between(1, 4) == 1) ++doc;
      request.doc.insert(request.doc.end(), tokens, doc);
      request.image.insert(request.image.end(), tokens, between(1, 3) == 1 ? part : 0);
    }
    request.doc.resize(request.length, doc);
    request.image.resize(request.length, 0);
    return request;
  }

 private:
  int longest_reply() const { return sizes_.max_len / 8; }
  int between(int least, int most) { return least + static_cast<int>(random_() % (most - least + 1)); }

  Sizes sizes_;
  std::mt19937 random_;
};

/// The steps of one kind.
struct Tally {
  int steps = 0, checked = 0;
  double milliseconds = 0, worst_error = 0;

  bool report(const char* kind) const {
    std::printf("  %4d %s, %.2f ms each with their copies; %d checked, with a largest error of %.1e\n", steps, kind,
                milliseconds / std::max(steps, 1), checked, worst_error);
    return checked > 0 && worst_error <= accuracy_bound;
  }
};

/// Only differences between two answers mean anything.
long bytes_in_use(Device device) {
  if (device != Device::cpu()) return -static_cast<long>(experimental::free_memory(device));
  const struct mallinfo2 heap = mallinfo2();
  return static_cast<long>(heap.uordblks + heap.hblkhd);
}

bool serve(const maskl::Source& source, const Sizes& sizes, int steps, Device device) {
  std::printf("%s\n", source.mask.c_str());
  Engine engine(maskl::compile(source), sizes, device);
  const std::int64_t compiled_when_warm = experimental::counters().compilations;
  std::optional<long> used_when_warm;
  Tally mixed, replayed;
  {
    Scheduler scheduler(sizes);
    Traffic traffic(sizes);
    for (int step = 0; step < steps; ++step) {
      if (step < sizes.slots / 2 || traffic.has_arrival()) scheduler.submit(traffic.next());
      scheduler.next_step();
      const auto start = std::chrono::steady_clock::now();
      Tally& tally = engine.step(scheduler.slots()) ? replayed : mixed;
      tally.milliseconds += std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
      if (tally.steps++ % (steps / 50 + 1) == 0) {
        tally.worst_error = std::max(tally.worst_error, engine.worst_error(tally.checked++ % sizes.layers));
      }
      // The driver takes some memory of its own when a kernel or a graph first runs.
      if (!used_when_warm && mixed.steps > 0 && replayed.steps > 0) used_when_warm = bytes_in_use(device);
    }
    std::printf("  %d requests served on the %s\n", scheduler.finished(), device == Device::cpu() ? "CPU" : "GPU");
  }

  const std::int64_t compilations = experimental::counters().compilations - compiled_when_warm;
  const long grown = used_when_warm ? bytes_in_use(device) - *used_when_warm : 0;
  const bool mixed_match = mixed.report("steps with prompts");
  const bool replays_match = replayed.report("decoding steps from the graph");
  const bool on_gpu = device != Device::cpu();
  std::printf("  after warm-up: %ld compilations, %+ld bytes in use %s\n", compilations, grown,
              on_gpu ? "on the whole GPU" : "on the heap");
  // The CPU's threads keep buffers for the largest tiles that they have met.
  const bool memory_is_flat = grown <= 0 || !on_gpu;
  if (!memory_is_flat) {
    std::puts("  The GPU's free memory fell. Other processes count too, so this check needs the GPU to itself.");
  }
  return mixed_match && replays_match && compilations == 0 && memory_is_flat;
}

bool run(const std::vector<std::string>& arguments) {
  const int steps = arguments.empty() ? 1000 : std::atoi(arguments[0].c_str());
  if (steps < 1 || arguments.size() > 2 || (arguments.size() == 2 && arguments[1] != "small")) {
    throw std::invalid_argument("usage: serving_engine [STEPS [small]]");
  }
  const Device device = best_device();
  const Sizes& sizes = device == Device::cpu() || arguments.size() == 2 ? small : large;
  const maskl::Source window{.mask = "kv >= padding[b] && window(width)", .constants = {{"width", sizes.max_len / 4}}};
  const maskl::Source images{
      .mask = "doc[b, q] == doc[b, kv] && (causal || (image[b, q] != 0 && image[b, q] == image[b, kv]))"};
  bool passed = true;
  for (const maskl::Source& source : {window, images}) passed = serve(source, sizes, steps, device) && passed;
  std::puts(passed ? "passed" : "FAILED");
  return passed;
}

}  // namespace
}  // namespace example

int main(int argc, char** argv) {
  try {
    return example::run({argv + 1, argv + argc}) ? 0 : 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
