// A serving engine's loop: continuous batching over a paged pool, chunked prefill mixed with decoding, shared prompts,
// pages freed behind a window, and decoding replayed from CUDA graphs. Its model has GQA layers and an MLA layer. It
// runs on the GPU if there is one, and otherwise smaller on the CPU. serving/layers.hpp holds the calls of attention.
//
//   serving_engine [STEPS [small]]    300 steps under each mask; `small` takes the CPU's sizes on a GPU too
//
// It fails unless sampled steps match float64, nothing compiles after warm-up, and the GPU's memory in use does not
// grow, which needs the GPU to itself.
#include <array>
#include <chrono>
#include <cstdio>
#include <random>
#include <string>

#include "serving/engine.hpp"
#include "serving/scheduler.hpp"

namespace example {
namespace {

namespace experimental = maskl::experimental;

struct Setting {
  Sizes sizes;
  std::vector<LayerKind> model;
};

Setting large() {
  return {{.slots = 32, .token_budget = 2048, .max_len = 2048, .pages = 3072},
          {{.layers = 2, .heads = 16, .kv_heads = 4, .dim = 128, .value_dim = 128, .is_latent = false},
           {.layers = 1, .heads = 16, .kv_heads = 1, .dim = 576, .value_dim = 512, .is_latent = true}}};
}

Setting small() {
  return {{.slots = 8, .token_budget = 192, .max_len = 640, .pages = 320},
          {{.layers = 2, .heads = 4, .kv_heads = 2, .dim = 64, .value_dim = 64, .is_latent = false},
           {.layers = 1, .heads = 2, .kv_heads = 1, .dim = 576, .value_dim = 512, .is_latent = true}}};
}

/// Requests of random lengths, whose prompts are a system prompt and then documents of text and images.
class Traffic {
 public:
  explicit Traffic(const Sizes& sizes) : sizes_(sizes) {}

  Request next() {
    Request request{.id = made_++,
                    .system_prompt = between(1, Sizes::system_prompts),
                    .prompt = sizes_.system_tokens() + between(1, sizes_.max_len / 4)};
    request.length = request.prompt + between(longest_reply() / 2, longest_reply());
    request.padding = between(0, request.prompt / 2);
    request.doc.resize(sizes_.system_tokens());
    request.image.resize(sizes_.system_tokens());
    int doc = 0;
    for (int part = 1; std::ssize(request.doc) < request.prompt; ++part) {
      const int tokens = std::min<int>(between(1, sizes_.token_budget / 8), request.prompt - std::ssize(request.doc));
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
  int made_ = 0;
};

/// The steps of one kind.
struct Tally {
  int steps = 0, checked = 0;
  double milliseconds = 0, worst_error = 0;

  bool report(const std::string& kind) const {
    std::printf("  %4d %s, %.2f ms each with their copies; %d checked, with a largest error of %.1e\n", steps,
                kind.c_str(), milliseconds / std::max(steps, 1), checked, worst_error);
    return checked > 0 && worst_error <= accuracy_bound;
  }
};

bool serve(const maskl::Source& source, const Setting& setting, int steps, Device device) {
  std::printf("%s\n", source.mask.c_str());
  const maskl::Attention attention = maskl::compile(source);
  const maskl::MaskProperties known = maskl::properties_of(attention);
  Engine engine(attention, setting.model, setting.sizes, device);
  const std::int64_t compiled_when_warm = experimental::counters().compilations;
  const bool on_gpu = device != Device::cpu();
  const auto free_bytes = [&] { return on_gpu ? static_cast<long>(experimental::free_memory(device)) : 0; };
  long free_when_warm = 0;
  std::array<Tally, Engine::graph_count + 1> tallies;  // each graph's, and last that of the steps with prompts
  bool passed = true;
  {
    Scheduler scheduler(setting.sizes, known);
    Traffic traffic(setting.sizes);
    for (int step = 0; step < steps; ++step) {
      // The load rises through the sizes of the graphs, and stays a little short of each.
      const int load = engine.graph_size(step * Engine::graph_count / steps) * 7 / 8;
      while (scheduler.requests() < load) scheduler.submit(traffic.next());
      scheduler.next_step();
      const auto start = std::chrono::steady_clock::now();
      Tally& tally = tallies[engine.step(scheduler.running()).value_or(Engine::graph_count)];
      tally.milliseconds += std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
      if (tally.steps++ % (steps / 15 + 1) == 0)
        tally.worst_error = std::max(tally.worst_error, engine.worst_error(tally.checked++));
      // The driver takes some memory of its own when a kernel or a graph first runs.
      if (tally.steps == 1) free_when_warm = free_bytes();
    }
    attention.check();
    const Scheduler::Counts& counts = scheduler.counts();
    std::printf("  %d requests served on the %s; %d pages shared, and %d freed behind a window\n", counts.finished,
                on_gpu ? "GPU" : "CPU", counts.shared_pages, counts.freed_pages);
    passed = (counts.shared_pages > 0) == scheduler.shares_prefixes() &&
             (counts.freed_pages > 0) == known.window.has_value();
  }

  const std::int64_t compilations = experimental::counters().compilations - compiled_when_warm;
  const long grown = free_when_warm - free_bytes();
  passed = tallies.back().report("steps with prompts") && passed;
  for (int graph = 0; graph < Engine::graph_count; ++graph)
    passed = tallies[graph].report("steps from the graph of " + std::to_string(engine.graph_size(graph))) && passed;
  std::printf("  after warm-up: %ld compilations\n", compilations);
  if (on_gpu) std::printf("  and %+ld bytes in use on the whole GPU, where other processes count too\n", grown);
  return passed && compilations == 0 && grown <= 0;
}

bool run(const std::vector<std::string>& arguments) {
  const int steps = arguments.empty() ? 300 : std::atoi(arguments[0].c_str());
  if (steps < 1 || arguments.size() > 2 || (arguments.size() == 2 && arguments[1] != "small")) {
    throw std::invalid_argument("usage: serving_engine [STEPS [small]]");
  }
  const Device device = best_device();
  const Setting setting = device == Device::cpu() || arguments.size() == 2 ? small() : large();
  const maskl::Params width{{"w", setting.sizes.max_len / 2}};
  // The second is not causal among the sinks, so only the first may share prefixes.
  const std::array<maskl::Source, 3> sources{
      {{.mask = "causal && (kv < 4 || window(w))", .constants = width},
       {.mask = "kv < 4 || window(w)", .constants = width},
       {.mask = "kv >= padding[b] && doc[b, q] == doc[b, kv] && "
                "(causal || (image[b, q] != 0 && image[b, q] == image[b, kv]))"}}};
  bool passed = true;
  for (const maskl::Source& source : sources) passed = serve(source, setting, steps, device) && passed;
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
