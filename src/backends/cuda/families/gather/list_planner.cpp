#include "backends/cuda/families/gather/list_planner.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <vector>

#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/families/gather/lists_code.hpp"

namespace maskl::cuda {
namespace {

constexpr int counting_threads = abi::warp_size * abi::warp_size;
constexpr int listing_blocks_of_an_sm = 4;

/// The remainder's Data. It is reused, so that a call allocates nothing.
thread_local std::vector<std::uint64_t> remainder_words;

passes::Optimised optimised_remainder(const schedule::Selection& selection) {
  ir::Program program{selection.graph, selection.remainder.value()};
  program.score = program.graph.var(ir::Var::Score);
  return passes::optimise(program);
}

}  // namespace

ListPlanner::Remainder::Remainder(const schedule::Selection& selection)
    : optimised(optimised_remainder(selection)),
      mask(ProgramData::of_mask(optimised)),
      planner([this] { return Planner::source(mask); },
              [this](const Module& module, const Gpu& gpu) { return Planner(module, mask, gpu); }) {}

ListPlanner::ListPlanner(const DeviceProgram& program)
    : program_(program),
      selection_(schedule::selection_of(program.optimised.graph, program.optimised.mask)),
      kernels_([this] { return source(); },
               [this](const Module& module, const Gpu&) {
                 return Kernels{
                     has_counts() ? module.kernel("maskl_count") : Kernel(),
                     selection_ ? module.kernel("maskl_tiny_lists") : Kernel(), module.kernel("maskl_short_lists"),
                     has_long_lists() ? module.kernel("maskl_long_lists") : Kernel(), module.kernel("maskl_deal")};
               }) {
  if (!selection_) return;
  if (const std::optional<std::string> code = emit_lists(*selection_, program.optimised.mask)) {
    declaration_ = *code;
    if (selection_->remainder) remainder_ = std::make_unique<Remainder>(*selection_);
  } else {
    selection_.reset();
  }
}

std::string ListPlanner::source() const {
  constexpr std::array<std::string_view, 4> includes{"gather/plan/deal.cuh", "gather/plan/lists.cuh",
                                                     "language/boxes.cuh", "plan/tables.cuh"};
  const auto lists_entry = [](const char* name) {
    return emit_entry(fmt::format("maskl_{}", name), abi::listing_threads,
                      std::array<std::string, 3>{"ListPlan plan", "Plan tiles", "Mask::Data mask"},
                      fmt::format("{}_kernel<Lists>(plan, tiles, mask)", name), listing_blocks_of_an_sm);
  };
  std::string text = emit_program(program_.mask, {.name = "Mask", .tables = has_counts()}) + "\n" + declaration_;
  if (has_counts()) {
    text += emit_entry("maskl_count", counting_threads, std::array<std::string, 2>{"Grid grid", "Mask::Data mask"},
                       "count_kernel<Mask>(grid, mask)");
  }
  text += lists_entry("short_lists");
  if (selection_) text += lists_entry("tiny_lists");
  if (has_long_lists()) text += lists_entry("long_lists");
  text += emit_entry("maskl_deal", abi::dealing_threads, std::array<std::string, 2>{"ListPlan plan", "Deal deal"},
                     "deal_kernel(plan, deal)");
  return emit_file(includes, text);
}

int ListPlanner::heads_per_list(const abi::Batch& batch) const {
  if (!selection_ || (selection_->row_uses() & ir::uses_h) == 0) return batch.heads / batch.kv_heads;
  constexpr int field_bits = 21;
  constexpr std::uint64_t field = std::uint64_t{1} << field_bits;
  const auto heads = static_cast<std::uint64_t>(batch.heads);
  if (heads >= field) return 1;
  const std::uint64_t asked = heads * field + static_cast<std::uint64_t>(batch.kv_heads);
  std::uint64_t known = known_heads_.load(std::memory_order_relaxed);
  if (known / field != asked) {
    // Host scalars are left out, since a plan keeps its size when it is updated with others.
    known = asked * field + static_cast<std::uint64_t>(selection_->heads_per_list(batch.heads, batch.kv_heads));
    known_heads_.store(known, std::memory_order_relaxed);
  }
  return static_cast<int>(known % field);
}

int ListPlanner::queries_per_list(int wanted) const {
  if (!selection_ || !selection_->differs_by_query()) return wanted;
  auto queries = static_cast<int>(std::min<std::int64_t>(wanted, selection_->queries_per_list));
  while (selection_->queries_per_list % queries != 0) --queries;
  return queries;
}

std::int64_t ListPlanner::runs_per_list(const runtime::Problem& problem) const {
  if (!selection_) return ceil_div(problem.batch.kv.max_len, abi::list_tile_keys);
  if (is_table()) return ceil_div(problem.batch.kv.max_len, selection_->constant_size().value()) + 1;
  const auto& lists = std::get<Tensor>(problem.arguments[selection_->parameter]->held);
  return lists.shape[lists.rank - 1];
}

double ListPlanner::used_runs(const runtime::Problem& problem) const {
  constexpr double usual_share = 0.125;
  const auto room = static_cast<double>(runs_per_list(problem));
  return is_table() ? std::ceil(room * usual_share) : room;
}

double ListPlanner::listed_keys(const runtime::Problem& problem, const schedule::Extents& extents) const {
  constexpr int usual_run_keys = 16;
  const int run_keys = run_keys_of(selection_.value()).value_or(usual_run_keys);
  return std::min(used_runs(problem) * run_keys, extents.keys);
}

double ListPlanner::other_keys() const {
  constexpr int usual = 128;
  return remainder_ ? usual : 0;
}

double ListPlanner::search_microseconds(const runtime::Problem& problem, const schedule::Extents& extents) const {
  constexpr double comparisons_per_microsecond = 8e5;
  constexpr double calls_per_plan = 4;
  if (!selection_) return 0;
  const Planes planes = Planes::of(problem.batch, program_.traits.uses);
  // A list that all queries share is searched once for each key. The bounds decide pairs of whole blocks at once.
  const double searching_rows = selection_->differs_by_query() ? extents.queries : 1;
  const bool has_blocks =
      std::min<std::int64_t>(selection_->queries_per_list, run_keys_of(*selection_).value_or(1)) >= abi::warp_rows;
  const double tried = has_blocks ? 1.0 / 64 : 1;
  const double pairs =
      std::min<double>(planes.sequences, extents.sequences) * planes.heads * searching_rows * extents.keys;
  const double comparisons = is_table() ? 1 : static_cast<double>(runs_per_list(problem));
  return tried * pairs * comparisons / comparisons_per_microsecond / calls_per_plan;
}

abi::ListPlan ListPlanner::slots_of(const Assignment& work) const {
  const abi::Batch& batch = work.problem.batch;
  const schedule::Part& part = work.part;
  const int size = part.tile.queries;
  // A block of queries may begin before its sequence does.
  const int straddles = selection_ && selection_->queries_per_list > 1 && size > 1 ? 1 : 0;
  const std::int64_t per_sequence = ceil_div(part.queries.most, size) + straddles;
  const int spare = size > 1 ? 1 + straddles : 0;
  const std::int64_t of_sequences = per_sequence * batch.sequences;
  const std::int64_t of_tokens = batch.q.packed_tokens / size + std::int64_t{spare} * batch.sequences;
  const bool follows_tokens = batch.q.starts != nullptr && of_tokens < of_sequences;

  abi::ListPlan plan{};
  plan.batch = batch;
  plan.heads = part.packed_heads;
  plan.queries = {size, static_cast<abi::i32>(per_sequence),
                  abi::clamped(follows_tokens ? of_tokens : of_sequences, 1, abi::position_limit)};
  plan.count = abi::clamped(std::int64_t{plan.queries.slots} * (batch.heads / plan.heads), 1, abi::position_limit);
  plan.room = static_cast<abi::i32>(runs_per_list(work.problem));
  plan.spare_slots = follows_tokens ? spare : -1;
  plan.min_queries = part.queries.fewest;
  plan.max_queries = part.queries.most;
  plan.keeps_places = work.problem.batch_invariant;
  return plan;
}

bool ListPlanner::fits(const Assignment& work) const {
  const abi::ListPlan plan = slots_of(work);
  const double rows = 1.0 * plan.count * plan.heads * plan.queries.size;
  return std::max({plan.count, plan.room, plan.batch.kv.max_len}) < most_counted && rows < 8.0 * most_counted;
}

bool ListPlanner::may_dwarf_table(const Assignment& work) const {
  constexpr double harmless_entries = 1 << 27;
  if (!is_table()) return false;
  const abi::ListPlan plan = slots_of(work);
  const auto& table = std::get<Tensor>(work.problem.arguments[selection_->parameter]->held);
  return work.problem.batch_invariant ||
         1.0 * plan.count * plan.room > std::max(harmless_entries, 2.0 * static_cast<double>(table.elements()));
}

abi::Plan ListPlanner::lay_out_tiles(const Assignment& work, const MaskTraits& mask, Carver& memory) const {
  const schedule::QueryCounts queries = work.part.queries;
  const int rows = queries.most <= abi::warp_rows ? abi::warp_rows : abi::list_tile_keys;
  abi::Plan tiles = lay_out_plan(work.problem.batch, mask, {rows, abi::list_tile_keys}, false, memory);
  tiles.min_queries = queries.fewest;
  tiles.max_queries = queries.most;
  return tiles;
}

ListPlanner::Layout ListPlanner::lay_out(const Assignment& work, Carver& memory, int most_runs) const {
  Layout layout{};
  abi::ListPlan& lists = layout.lists = slots_of(work);
  layout.are_tiny = selection_ && lists.max_queries > abi::max_decode_queries &&
                    lists.room <= (is_table() ? abi::most_flags_by_thread : abi::most_entries_by_thread);
  lists.room = std::min(lists.room, most_runs);
  lists.lists = memory.take<abi::KeyList>({lists.count});
  lists.runs = memory.take<abi::i32>({lists.count, lists.room});
  if (has_long_lists()) {
    lists.table_entries = static_cast<abi::i32>(std::bit_ceil(2 * static_cast<unsigned>(std::max(lists.room, 64))));
    if (lists.table_entries > abi::shared_table_entries) {
      lists.tables = memory.take<abi::SeenRun>({lists.count, lists.table_entries});
    }
  }
  if (const int parts = work.part.split; parts > 1) {
    abi::Deal& deal = layout.deal;
    deal.cuts = memory.take<abi::Cut>({parts + 1});
    deal.used_lists = memory.take<abi::i32>({lists.count});
    deal.splits = memory.take<abi::SplitList>({parts});
    deal.counts = memory.take<abi::SplitCounts>({1});
    deal.parts = parts;
    deal.step_keys = work.part.tile.keys;
  }
  if (remainder_) {
    remainder_->mask.pack(work.problem, memory, remainder_words);
    layout.tiles = lay_out_tiles(work, traits_of(remainder_->mask), memory);
  } else if (!selection_) {
    layout.tiles = lay_out_tiles(work, program_.traits, memory);
  }
  return layout;
}

void ListPlanner::add_modules(ModuleList& modules) const {
  modules.push_back(&kernels_);
  if (remainder_) modules.push_back(&remainder_->planner);
  if (!selection_) modules.push_back(&program_.planner);
}

void ListPlanner::fill_counts(const abi::Batch& batch, const Bindings& bindings) const {
  if (!has_counts()) return;
  const abi::Grid grid = grid_of(batch, Planes::of(batch, program_.traits.uses), {abi::tile_keys});
  const auto tables = static_cast<int>(program_.mask.program().counts.size());
  kernels_->count.launch({std::int64_t{grid.heads} * grid.sequences, counting_threads, tables}, bindings.stream,
                         {&grid, bindings.mask});
}

void ListPlanner::launch(const Layout& layout, const Bindings& bindings) const {
  if (remainder_) remainder_->planner->launch(layout.tiles, remainder_words.data(), bindings.stream);
  if (!selection_) program_.planner->launch(layout.tiles, bindings.mask, bindings.stream);
  const std::initializer_list<const void*> arguments{&layout.lists, &layout.tiles, bindings.mask};
  if (layout.are_tiny) {
    const std::int64_t blocks = ceil_div(layout.lists.count, abi::listing_threads);
    kernels_->tiny_lists.launch({blocks, abi::listing_threads}, bindings.stream, arguments);
  } else if (has_long_lists() && layout.lists.room > abi::warp_size) {
    const int entries = layout.lists.table_entries;
    // Few lists are done sooner by whole blocks, and many by fewer instructions.
    const bool are_few = layout.lists.count <= listing_blocks_of_an_sm * program_.target.multiprocessors;
    const int threads = are_few ? abi::listing_threads : entries / 2 / abi::entries_of_a_thread;
    kernels_->long_lists.launch(
        {.blocks = layout.lists.count,
         .threads = std::clamp(threads, abi::warp_size, abi::listing_threads),
         .more_shared_bytes = entries > abi::shared_table_entries ? 0 : entries * int{sizeof(abi::SeenRun)}},
        bindings.stream, arguments);
  } else {
    const std::int64_t blocks = ceil_div(layout.lists.count, abi::listing_threads / abi::warp_size);
    kernels_->short_lists.launch({blocks, abi::listing_threads}, bindings.stream, arguments);
  }
  if (layout.deal.parts > 0) {
    kernels_->deal.launch({.threads = abi::dealing_threads, .overlaps_previous = true}, bindings.stream,
                          {&layout.lists, &layout.deal});
  }
}

}  // namespace maskl::cuda
