#include "backends/cpu/permuter.hpp"

#include <cstring>

#include "backends/cpu/math/math.hpp"
#include "backends/cpu/threads.hpp"

namespace maskl::cpu {
namespace {

/// `row` counts the slots of all heads.
void copy_row(const abi::PermuteArguments& arguments, std::int64_t row) {
  const std::int64_t plane = row / arguments.lattice.slots;
  const std::int64_t token = token_in(arguments.lattice, static_cast<abi::i32>(row % arguments.lattice.slots));
  const std::int64_t unit = arguments.unit_bytes;
  const std::int64_t row_bytes = arguments.units * unit;
  std::byte* in_slots = static_cast<std::byte*>(arguments.slots) + row * row_bytes;
  if (token < 0) {
    if (!arguments.to_slots) return;
    std::memset(in_slots, 0, row_bytes);
    for (std::int64_t at = 0; arguments.padding != 0 && at < row_bytes; at += sizeof arguments.padding)
      std::memcpy(in_slots + at, &arguments.padding, sizeof arguments.padding);
    return;
  }
  std::byte* in_tokens = static_cast<std::byte*>(arguments.tokens) +
                         unit * (plane / arguments.heads * arguments.sequence_stride +
                                 plane % arguments.heads * arguments.head_stride + token * arguments.row_stride);
  const std::int64_t run = arguments.unit_stride == 1 ? row_bytes : unit;
  for (std::int64_t at = 0; at < row_bytes; at += run) {
    std::byte* given = in_tokens + at * arguments.unit_stride;
    std::memcpy(arguments.to_slots ? in_slots + at : given, arguments.to_slots ? given : in_slots + at, run);
  }
}

class HostPermuter final : public runtime::Permuter {
 public:
  explicit HostPermuter(const runtime::KernelKey& key)
      : dims_(key.head_dim + key.value_dim), element_bytes_(static_cast<double>(size_of(key.dtype))) {}

  /// For one core, whose copies also fault in new pages.
  schedule::BoxCosts costs() const override {
    constexpr double operations_per_microsecond = 1e5;
    constexpr double bytes_per_microsecond = 2e3;
    return {.tiles = {{tile_rows, 2 * dims_ / operations_per_microsecond, tile_panels}},
            .row_microseconds = dims_ * element_bytes_ / bytes_per_microsecond,
            .fixed_microseconds = 100};
  }

  void prepare() const override {}
  bool is_prepared() const override { return true; }

  void copy(const abi::PermuteArguments& arguments, const runtime::Queue& queue) const override {
    const std::int64_t rows = std::int64_t{arguments.sequences} * arguments.heads * arguments.lattice.slots;
    for_each_task(rows / abi::slot_alignment, queue.threads, [&](std::int64_t task) {
      for (int i = 0; i < abi::slot_alignment; ++i) copy_row(arguments, task * abi::slot_alignment + i);
    });
  }

 private:
  double dims_;
  double element_bytes_;
};

}  // namespace

std::unique_ptr<runtime::Permuter> make_permuter(const runtime::KernelKey& key) {
  return std::make_unique<HostPermuter>(key);
}

}  // namespace maskl::cpu
