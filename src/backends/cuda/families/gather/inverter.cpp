#include "backends/cuda/families/gather/inverter.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/driver/gate.hpp"
#include "compiler/schedule/override.hpp"

namespace maskl::cuda {
namespace {

constexpr int item_threads = abi::warp_size * abi::warp_size;
constexpr int most_stretches = 256;
static_assert(most_stretches <= item_threads);

std::int64_t chunks_of(const abi::ListPlan& lists, const Inverter::Shape& shape) {
  return ceil_div(lists.max_queries, shape.chunk_queries);
}

/// The blocks that cut bins into items. A second launch costs as much as a few rounds of one block.
int stretches_of(std::int64_t bins) {
  constexpr int few_rounds = 4;
  if (schedule::forces_split()) return 3;
  return bins <= few_rounds * item_threads ? 1 : abi::clamped(ceil_div(bins, item_threads), 1, most_stretches);
}

int head_groups(const abi::ListPlan& lists) { return lists.batch.heads / lists.heads; }

}  // namespace

Inverter::Inverter(int run_keys)
    : run_keys_(run_keys),
      kernels_([this] { return source(); },
               [](const Module& module, const Gpu&) {
                 return Kernels{module.kernel("maskl_count_pairs"), module.kernel("maskl_total_bins"),
                                module.kernel("maskl_items"), module.kernel("maskl_place_pairs"),
                                module.kernel("maskl_sort_pairs")};
               }) {}

std::string Inverter::source() const {
  const std::array<std::string, 2> both{"ListPlan plan", "Inversion inversion"};
  const auto of_bins = [&](const char* name, bool writes) {
    return emit_entry(name, item_threads, std::span(both).last(1),
                      fmt::format("items_kernel<{}, {}>(inversion)", run_keys_, writes));
  };
  return emit_file(
      std::array<std::string_view, 1>{"gather/plan/invert.cuh"},
      emit_entry("maskl_count_pairs", abi::inverting_threads, both, "invert_kernel<false>(plan, inversion)") +
          of_bins("maskl_total_bins", false) + of_bins("maskl_items", true) +
          emit_entry("maskl_place_pairs", abi::inverting_threads, both, "invert_kernel<true>(plan, inversion)") +
          emit_entry("maskl_sort_pairs", item_threads, both, "sort_pairs_kernel(plan, inversion)"));
}

double Inverter::bins_per_head(const abi::ListPlan& lists, const Shape& shape) const {
  const abi::Batch& batch = lists.batch;
  const auto whole_bins = [&](std::int64_t keys) { return keys / run_keys_ + keys / abi::list_tile_keys; };
  const std::int64_t per_chunk = batch.kv.starts != nullptr
                                     ? whole_bins(batch.kv.packed_tokens) + std::int64_t{4} * batch.sequences
                                     : (whole_bins(batch.kv.max_len) + 3) * batch.sequences;
  return static_cast<double>(per_chunk) * static_cast<double>(chunks_of(lists, shape));
}

double Inverter::items_in(const abi::ListPlan& lists, const Shape& shape) const {
  const double per_piece = std::ceil(1.0 * run_keys_ / shape.item_keys);
  const double per_bin = std::max<double>(per_piece, shape.bins_others ? abi::most_other_pieces : 1);
  return head_groups(lists) * bins_per_head(lists, shape) * per_bin +
         std::ceil(1.0 * lists.count * lists.room / shape.item_queries) * per_piece;
}

bool Inverter::fits(const abi::ListPlan& lists, const Shape& shape) const {
  constexpr double most = 1 << 30;
  return lists.count * (lists.room + 1.0) < most && items_in(lists, shape) < most / 16;
}

std::int64_t Inverter::most_items(const abi::ListPlan& lists, const Shape& shape) const {
  return static_cast<std::int64_t>(items_in(lists, shape));
}

abi::Inversion Inverter::lay_out(const abi::ListPlan& lists, const Shape& shape, Carver& memory) const {
  const auto per_head = static_cast<abi::i32>(bins_per_head(lists, shape));
  return {.bins = memory.take<abi::Bin>({head_groups(lists), per_head}),
          .pairs = memory.take<abi::i32>({lists.count, lists.room}),
          .items = memory.take<abi::KeyItem>({most_items(lists, shape)}),
          .item_count = memory.take<abi::i32>({1}),
          .totals = memory.take<abi::BinTotals>({most_stretches}),
          .bin_count = head_groups(lists) * per_head,
          .bins_per_head = per_head,
          .chunks = static_cast<abi::i32>(chunks_of(lists, shape)),
          .chunk_queries = shape.chunk_queries,
          .item_queries = shape.item_queries,
          .item_keys = shape.item_keys,
          .bins_others = shape.bins_others};
}

void Inverter::launch(const abi::ListPlan& lists, const abi::Inversion& inversion, CUstream stream) const {
  clear_words(inversion.bins, std::int64_t{inversion.bin_count} * std::int64_t{sizeof(abi::Bin) / sizeof(abi::i32)},
              stream);
  const LaunchShape over_runs{
      ceil_div(std::int64_t{lists.count} * abi::inverting_threads_for(lists.room), abi::inverting_threads),
      abi::inverting_threads};
  kernels_->count.launch(over_runs, stream, {&lists, &inversion});
  const LaunchShape over_bins{stretches_of(inversion.bin_count), item_threads};
  if (over_bins.blocks > 1) kernels_->total.launch(over_bins, stream, {&inversion});
  kernels_->items.launch(over_bins, stream, {&inversion});
  kernels_->place.launch(over_runs, stream, {&lists, &inversion});
}

void Inverter::sort(const abi::ListPlan& lists, const abi::Inversion& inversion, CUstream stream) const {
  constexpr int most_blocks = 4096;
  kernels_->sort.launch({std::min(inversion.bin_count, most_blocks), item_threads}, stream, {&lists, &inversion});
}

}  // namespace maskl::cuda
