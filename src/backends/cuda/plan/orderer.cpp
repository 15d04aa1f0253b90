#include "backends/cuda/plan/orderer.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <vector>

#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/driver/deferred.hpp"
#include "backends/cuda/driver/gate.hpp"
#include "backends/cuda/plan/planner.hpp"
#include "compiler/schedule/cost.hpp"

namespace maskl::cuda {
namespace {

constexpr int layout_threads = 256;

/// Reused, so that a call allocates nothing.
thread_local std::vector<std::uint64_t> label_words;

struct Labels {
  explicit Labels(const schedule::OrderForm& form)
      : program(schedule::label_program(form)), data(ProgramData::of_score(program)) {}
  passes::Optimised program;
  ProgramData data;
};

class DeviceOrderer final : public runtime::Orderer {
 public:
  DeviceOrderer(const schedule::OrderForm& form, const runtime::KernelKey& key)
      : form_(form),
        gpu_(gpu_of(key.device)),
        labels_(form.labels ? std::make_unique<Labels>(form) : nullptr),
        entries_([this] { return ordering_source(form_); },
                 [this](const Module& module, const Gpu&) { return open(module); }) {}

  void prepare() const override {
    const ContextScope scope(gpu_);
    load_missing({&entries_}, gpu_);
  }
  bool is_prepared() const override { return entries_.is_loaded(); }
  void prepare_with(std::span<const Request> requests) const override {
    const ContextScope scope(gpu_);
    ModuleList modules{&entries_};
    for (const auto& [kernels, problem] : requests) add_first_modules(kernels, problem, modules);
    load_missing(modules, gpu_);
  }

  std::size_t label_bytes(const runtime::Problem& problem) const override {
    Carver memory;
    if (labels_) labels_->data.pack(problem, memory, label_words);
    return memory.bytes();
  }

  void fill(const runtime::Problem& problem, const abi::OrderingArguments& tables, void* label_memory,
            const runtime::Queue& queue) const override {
    const ContextScope scope(gpu_);
    CUstream stream = stream_of(queue.stream);
    const Entries& entries = *entries_;
    const auto& [queries, keys] = tables.sides;
    if (form_.is_lattice) {
      const std::int64_t blocks = ceil_div(std::max(queries.lattice.slots, keys.lattice.slots), layout_threads);
      entries.lay_out.launch({blocks, layout_threads, 2}, stream, {&tables});
    }
    if (!entries.find_labels) return;
    Carver memory(label_memory);
    labels_->data.pack(problem, memory, label_words);
    entries.find_labels->launch(problem.batch, label_words.data(), stream);
    const int planes = std::max(queries.sequences * queries.heads, keys.sequences * keys.heads);
    entries.use_labels.launch({planes, abi::ordering_threads, 2, !form_.is_lattice}, stream,
                              {&tables, label_words.data()});
  }

  void run_if(const abi::Gate& gate, bool follows_other, const std::function<void()>& work) const override {
    if (!is_prepared()) prepare();
    const GateScope scope(gate, entries_->clear, follows_other);
    work();
  }

 private:
  struct Entries {
    Kernel lay_out, clear, use_labels;
    std::optional<TableKernels> find_labels;
  };

  Entries open(const Module& module) const {
    Entries entries;
    if (form_.is_lattice) {
      entries.lay_out = module.kernel("maskl_lay_out_boxes");
    } else {
      entries.clear = module.kernel("maskl_clear_words");
    }
    if (!labels_) return entries;
    entries.find_labels.emplace(module, labels_->data);
    entries.use_labels = module.kernel(form_.is_lattice ? "maskl_move_global_tokens" : "maskl_sort_groups");
    return entries;
  }

  const schedule::OrderForm& form_;
  const Gpu& gpu_;
  std::unique_ptr<Labels> labels_;
  Deferred<Entries> entries_;
};

}  // namespace

std::string ordering_source(const schedule::OrderForm& form) {
  std::string text =
      form.is_lattice
          ? emit_entry("maskl_lay_out_boxes", layout_threads, std::array<std::string, 1>{"OrderingArguments args"},
                       "lay_out_boxes_kernel(args)")
          : emit_entry("maskl_clear_words", clearing_threads, std::array<std::string, 2>{"u64 address", "i64 count"},
                       "clear_words_kernel(reinterpret_cast<u32*>(address), count)");
  if (form.labels) {
    const Labels labels(form);
    const char* name = form.is_lattice ? "move_global_tokens" : "sort_groups";
    text += emit_program(labels.data, {.name = "Labels", .tables = true}) +
            TableKernels::entries(labels.data, "Labels") +
            emit_entry(fmt::format("maskl_{}", name), abi::ordering_threads,
                       std::array<std::string, 2>{"OrderingArguments args", "Labels::Data labels"},
                       fmt::format("{}_kernel(args, labels.token0, labels.token1)", name));
  }
  return emit_file(std::array<std::string_view, 2>{"plan/ordering.cuh", "plan/tables.cuh"}, text);
}

// Of an H100. Other cards have about the same ratios, which are what decides.
schedule::BoxCosts box_costs(const runtime::KernelKey& key) {
  constexpr double multiprocessors = 132;
  constexpr double square = 128 * 128;
  constexpr double without_tensor_cores = 10;
  const double dims = key.head_dim + key.value_dim;
  const double products = schedule::product_microseconds(2 * square * dims);
  // At narrow dims the softmax takes longer than the products that should hide it.
  const double tile =
      key.dtype == DType::f32 ? without_tensor_cores * products : std::max(products, 0.55 + 0.47 * products);
  const double pair = tile / square / multiprocessors;
  // Small tiles read each key twice as often, which at wide dims is more than L2 can give.
  return {.tiles = {{128, pair}, {64, pair * (dims <= 128 ? 1.2 : 1.9)}},
          .backward_tokens = std::max(key.head_dim, key.value_dim) <= 64 ? 128 : 0,
          .fixed_microseconds = 15,
          .sorting_microseconds = 1000};
}

std::unique_ptr<runtime::Orderer> make_orderer(const schedule::OrderForm& form, const runtime::KernelKey& key) {
  return std::make_unique<DeviceOrderer>(form, key);
}

}  // namespace maskl::cuda
