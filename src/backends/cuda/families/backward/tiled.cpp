#include "backends/cuda/families/backward/tiled.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "backends/cuda/codegen/stages.hpp"
#include "backends/cuda/families/attention_module.hpp"
#include "backends/cuda/families/forward/table_tile.hpp"
#include "backends/cuda/families/operands.hpp"
#include "backends/cuda/families/work.hpp"

namespace maskl::cuda {
namespace {

using schedule::Turns;

constexpr int sink_threads = abi::warp_size * abi::warp_size;
constexpr int most_sorted_rows = 1024;

bool is_packed(const abi::Axis& axis) { return axis.starts != nullptr; }
std::int64_t outers_of(const abi::Batch& batch) { return is_packed(batch.kv) ? 1 : batch.sequences; }
std::int64_t key_rows_of(const abi::Batch& batch) {
  return is_packed(batch.kv) ? batch.kv.packed_tokens : batch.kv.max_len;
}

/// For each block of queries, whose output has so many bytes. No more than fill the GPU a few times over, since each
/// must find its block, even one that has nothing to do, and a launch behind a closed gate costs by its blocks.
int pass_warps_for(std::int64_t query_blocks, std::size_t block_bytes, const Target& target) {
  constexpr std::int64_t warps_for_an_sm = 200;
  constexpr std::size_t least_bytes = 2048;
  int warps = 1;
  while (warps < abi::backward_pass_threads / abi::warp_size && least_bytes * warps < block_bytes &&
         query_blocks * warps < warps_for_an_sm * target.multiprocessors)
    warps *= 2;
  return warps;
}

bool reads_by_token(const ProgramData& score) {
  const ir::Graph& graph = score.graph();
  return std::ranges::any_of(graph.post_order(score.roots()), [&](ir::Id id) {
    return graph[id].op == ir::Op::Load && (graph[id].uses & (ir::uses_q | ir::uses_kv)) != 0;
  });
}

}  // namespace

TiledBackward::TiledBackward(const DeviceProgram& program, const Tiles& tiles, const Description& description)
    : BackwardKernel(describe(description.title, tiles, true)),
      program_(program),
      tiles_(tiles),
      description_(description),
      passes_([this] { return passes_source(); },
              [](const Module& module, const Gpu&) {
                return Passes{module.kernel("maskl_statistics"), module.kernel("maskl_finish_dq"),
                              module.kernel("maskl_sum_parts"), module.kernel("maskl_sink_gradients"),
                              module.kernel("maskl_clear_unused")};
              }) {}

Deferred<TiledBackward::Main> TiledBackward::defer(Variant variant, bool loads_table) const {
  return {[=, this] { return source(variant, loads_table); },
          [=, this](const Module& module, const Gpu&) {
            return Main{module.kernel("maskl_backward", shared_bytes(loads_table)),
                        has_score() ? module.kernel("maskl_residues") : Kernel(),
                        {module, program_.derived_score.value()}};
          }};
}

std::span<const TiledBackward::Variant> TiledBackward::variants_of(const schedule::Part& part) const {
  static constexpr std::array all{Variant::with_turns, Variant::without_turns, Variant::exact};
  const auto only = [](Variant variant) { return std::span(all).subspan(static_cast<std::size_t>(variant), 1); };
  if (part.is_deterministic) return only(deterministic_variant());
  if (part.turns == Turns::by_plan) return std::span(all).first(2);
  return only(part.turns == Turns::taken ? Variant::with_turns : Variant::without_turns);
}

/// Turns fix the order of the additions to dQ, but not of those to a parameter's gradient.
TiledBackward::Variant TiledBackward::deterministic_variant() const {
  return tables_.score_of_backward().derivatives()->by_read.empty() ? Variant::with_turns : Variant::exact;
}

int TiledBackward::shared_bytes(bool loads_table) const {
  return tiles_.shared_bytes + (loads_table ? swizzled_tile_bytes(description_.table_queries, tiles_.rows) : 0);
}

std::string TiledBackward::config() const {
  return fmt::format("static constexpr bool has_score = {};\n", has_score());
}

std::string TiledBackward::source(Variant variant, bool loads_table) const {
  std::vector includes{description_.include};
  std::string entries = attention_entry("backward", "BackwardArguments", tiles_);
  if (has_score()) {
    Tiles of_pass{};
    of_pass.warps = abi::backward_pass_threads / abi::warp_size;
    includes.emplace_back("attention/backward/residues.cuh");
    entries += attention_entry("residues", "BackwardArguments", of_pass);
  }
  Tiles tiles = tiles_;
  tiles.shared_bytes = shared_bytes(loads_table);
  const std::string choices =
      constant("takes_turns", variant != Variant::without_turns) + constant("is_exact", variant == Variant::exact) +
      constant("plan_may_pick_turns", plan_may_pick_turns()) + constant("halves_items", description_.halves_items) +
      fmt::format("static constexpr i32 table_queries = {};\nstatic constexpr i32 block_items = {};\n",
                  loads_table ? description_.table_queries : 0, description_.block_items);
  return attention_source(program_, tables_.score_of_backward(),
                          {.title = name(),
                           .tiles = tiles,
                           .includes = includes,
                           .config = config() + choices + constant("has_tables", reads_by_token(program_.score)),
                           .entries = entries,
                           .fills_score_tables = true});
}

std::string TiledBackward::passes_source() const {
  const auto entry = [](const char* pass, int threads = abi::backward_pass_threads) {
    return plain_entry(pass, "BackwardArguments", threads);
  };
  // It waits for memory, and left to itself takes registers that allow only three blocks.
  const std::string statistics = plain_entry("statistics", "BackwardArguments", abi::backward_pass_threads, 4);
  // Kernels whose steps have as many queries share them.
  Tiles steps{};
  steps.columns = tiles_.columns;
  return plain_source(program_, {.title = "Backward's passes",
                                 .tiles = steps,
                                 .includes = {"attention/backward/passes.cuh"},
                                 .config = config(),
                                 .entries = statistics + entry("finish_dq") + entry("sum_parts") +
                                            entry("sink_gradients", sink_threads) + entry("clear_unused")});
}

void TiledBackward::add_plan_modules(const schedule::Part* /*part*/, ModuleList& modules) const {
  modules.push_back(&program_.transposed_planner);
}

void TiledBackward::add_launch_modules(const Assignment* work, ModuleList& modules) const {
  if (work != nullptr) {
    for (const Variant variant : variants_of(work->part))
      modules.push_back(&module_of(variant, work->part.loads_table_tile));
  }
  for (const bool loads_table : {false, true}) {
    if (work != nullptr || (loads_table && description_.table_queries == 0)) continue;
    modules.push_back(&module_of(Variant::with_turns, loads_table));
    if (deterministic_variant() == Variant::exact) modules.push_back(&module_of(Variant::exact, loads_table));
    if (description_.can_omit_turns) modules.push_back(&module_of(Variant::without_turns, loads_table));
  }
  modules.push_back(&passes_);
  tables_.add_modules(work != nullptr ? &work->problem.batch : nullptr, modules);
}

/// Each query streams Q and dO, and its f32 sums, for every head of a group.
std::int64_t TiledBackward::cached_queries(const abi::Batch& batch) const {
  const Formats& formats = program_.formats;
  const std::size_t bytes =
      (formats.head_dim + formats.value_dim) * size_of(formats.dtype) + formats.head_dim * sizeof(float);
  return cached_columns(program_.target, bytes * (batch.heads / batch.kv_heads));
}

std::int64_t TiledBackward::key_chunks_of(const abi::Batch& batch) const {
  const Formats& formats = program_.formats;
  const auto row_bytes =
      static_cast<std::int64_t>(std::max(formats.head_dim, formats.value_dim) * size_of(formats.dtype));
  return outers_of(batch) * batch.kv_heads * key_rows_of(batch) * (row_bytes / 16);
}

abi::Plan TiledBackward::lay_out(const abi::Batch& batch, Carver& memory) const {
  abi::Batch transposed = batch;
  std::swap(transposed.q, transposed.kv);
  MaskTraits traits = program_.traits;
  std::swap(traits.query_summaries, traits.key_summaries);
  abi::Plan plan = lay_out_plan(transposed, traits, {tiles_.rows, tiles_.columns}, true, memory);
  std::int64_t section_queries = cached_queries(batch);
  // Items are long, so a heavy one must not start late, and the fewer items a row has, the finer their order must be.
  // With more rows that matters less, and sorting costs more.
  if (plan.grid.rows.slots <= most_sorted_rows) {
    const std::int64_t items_per_row =
        std::int64_t{batch.sequences} / std::max(plan.grid.sequences, 1) * batch.kv_heads;
    section_queries = std::min(section_queries, std::max<std::int64_t>(2 * items_per_row, 8) * tiles_.rows);
  }
  plan.section_rows = section_rows_for(plan.grid, section_queries);
  plan.sorts_sections = plan.section_rows < plan.grid.rows.slots && plan.grid.rows.slots <= most_sorted_rows;
  return plan;
}

void TiledBackward::plan(const Assignment& work, Carver& plan, const Bindings& bindings) const {
  program_.transposed_planner->launch(lay_out(work.problem.batch, plan), bindings.mask, bindings.stream);
}

abi::BackwardArguments TiledBackward::lay_out_workspace(const Assignment& work, Carver& workspace) const {
  const abi::Batch& batch = work.problem.batch;
  const Formats& formats = program_.formats;
  abi::BackwardArguments arguments{};
  arguments.batch = batch;
  const abi::Tiling& blocks = arguments.query_blocks =
      tiling_of(batch.q, {batch.sequences, batch.heads}, tiles_.columns);
  arguments.statistics = workspace.take<float>({batch.heads, blocks.slots, abi::statistics_bytes(blocks.size) / 4});
  arguments.dq_turns = workspace.take<abi::DqTurns>({batch.heads, blocks.slots});
  if (batch.kv.max_len > tiles_.rows && description_.key_sweeps == 0) {
    arguments.dq_sums = workspace.take<float>({batch.heads, blocks.slots, blocks.size, formats.head_dim});
  }
  const int parts = arguments.parts = work.part.split;
  arguments.query_parts = parts > 1 ? parts * work.part.packed_heads / (batch.heads / batch.kv_heads) : 1;
  const auto take_parts = [&](std::int64_t dim) {
    const std::int64_t heads = std::int64_t{batch.kv_heads} * parts, rows = key_rows_of(batch);
    void* data =
        workspace.take<std::byte>({outers_of(batch), heads, rows, dim, static_cast<int>(size_of(formats.dtype))});
    return abi::Strided{data, heads * rows * dim, rows * dim, dim};
  };
  if (parts > 1) {
    arguments.dk_parts = take_parts(formats.head_dim);
    arguments.dv_parts = take_parts(formats.value_dim);
  }
  return arguments;
}

runtime::Rows TiledBackward::parts_of(const abi::BackwardArguments& arguments, const abi::Strided& parts) {
  return {parts.data,
          outers_of(arguments.batch),
          key_rows_of(arguments.batch),
          parts.outer_stride,
          parts.head_stride,
          parts.row_stride,
          1};
}

void TiledBackward::reserve_workspace(const Assignment& work, bool /*deterministic*/, Carver& workspace) const {
  lay_out_workspace(work, workspace);
  tables_.reserve_workspace(work.problem, workspace);
}

abi::Work TiledBackward::work_of(const Assignment& work, const abi::Plan& plan, bool deterministic,
                                 TicketCounter counter) const {
  const abi::Batch& batch = work.problem.batch;
  const int blocks = program_.target.multiprocessors * items_at_once();
  abi::Work dealt = work_for(plan, work.part.packed_heads, cached_queries(batch), blocks, counter);
  if (!deterministic) return dealt;
  // A head's key tiles now follow each other through its queries. The more heads run together, the less those wait for
  // each other, but the further apart they are, and what the first has read must stay in L2 for the next.
  const double cached_heads = static_cast<double>(cached_queries(batch)) / std::max(batch.q.max_len, 1);
  const double kv_heads = std::max({cached_heads, std::sqrt(cached_heads * blocks), 1.0});
  const int copies_per_kv_head = batch.heads / batch.kv_heads / work.part.packed_heads;
  const auto runs = static_cast<abi::u32>(std::max(dealt.copies / (kv_heads * copies_per_kv_head), 1.0));
  dealt.copies_per_run = dealt.copies / runs;
  dealt.last_run = (runs - 1) * dealt.copies_per_run;
  dealt.keeps_order = true;
  return dealt;
}

void TiledBackward::launch(const Assignment& work, Carver* plan, Carver& workspace, const Tensors& tensors,
                           const Bindings& bindings) const {
  const abi::Batch& batch = work.problem.batch;
  const runtime::Operands& operands = tensors.operands;
  const runtime::GradientOperands& gradients = tensors.gradients;
  abi::BackwardArguments arguments = lay_out_workspace(work, workspace);
  const std::span<const Variant> variants = variants_of(work.part);
  if (variants.front() != Variant::without_turns)
    arguments.most_keepers_by_turns = most_keepers_by_turns(gradients.deterministic);
  // Where queries are as many as keys, a block of them then has about that many keepers.
  if (variants.size() > 1)
    arguments.most_steps_with_turns = (arguments.most_keepers_by_turns + 1) * tiles_.rows / tiles_.columns;
  arguments.parameter_sums = tensors.parameter_sums;
  arguments.results = results_of(operands);
  arguments.q = strided(operands.q);
  arguments.k = strided(operands.k);
  arguments.v = strided(operands.v);
  arguments.d_out = strided(gradients.d_out);
  arguments.d_lse = strided(gradients.d_lse);
  arguments.dq = strided(gradients.dq);
  arguments.dk = strided(gradients.dk);
  arguments.dv = strided(gradients.dv);
  arguments.query_rows = static_cast<abi::i32>(operands.q.row_count);
  arguments.key_rows = static_cast<abi::i32>(operands.k.row_count);
  arguments.d_sinks = gradients.d_sinks;
  arguments.dropout = operands.dropout;
  arguments.scale = operands.scale;

  if (arguments.parts == 1) {
    arguments.dk_parts = arguments.dk;
    arguments.dv_parts = arguments.dv;
  }

  if (plan != nullptr && batch.kv.max_len > 0) {
    arguments.plan = lay_out(batch, *plan);
    if (gradients.deterministic) {
      // Rows in their own order, as one section: an item's ticket then comes after those that it waits for.
      arguments.plan.schedule = arguments.plan.rows;
      arguments.plan.section_rows = arguments.plan.grid.rows.slots;
    }
    arguments.work = work_of(work, arguments.plan, gradients.deterministic, bindings.counter);
    arguments.work.stamp = operands.stamp;
    arguments.halved_items = halved_items_for(work, arguments.work);
    if (work.part.loads_table_tile) {
      arguments.table_map =
          table_map_of(program_.table_tile.value(), program_.score.graph(), work.problem, description_.table_queries);
    }
  }
  if (plan != nullptr) launch_passes_and_kernel(work.part, arguments, tensors, bindings);
  tables_.launch(work.problem, arguments, gradients, workspace, bindings);
  if (gradients.d_sinks != nullptr && batch.heads > 0)
    passes_->sink_gradients.launch({batch.heads, sink_threads}, bindings.stream, {&arguments});
  clear_unused(arguments, operands, bindings.stream);
}

void TiledBackward::launch_passes_and_kernel(const schedule::Part& part, abi::BackwardArguments& arguments,
                                             const Tensors& tensors, const Bindings& bindings) const {
  constexpr int threads = abi::backward_pass_threads;
  const abi::Batch& batch = arguments.batch;
  CUstream stream = bindings.stream;
  const std::int64_t query_blocks = std::int64_t{batch.heads} * arguments.query_blocks.slots;
  arguments.pass_warps = pass_warps_for(
      query_blocks, size_of(program_.formats.dtype) * program_.formats.value_dim * tiles_.columns, program_.target);
  const LaunchShape pass{ceil_div(query_blocks * arguments.pass_warps, threads / abi::warp_size), threads};
  if (arguments.work.items == 0) return passes_->statistics.launch(pass, stream, {&arguments});

  complete(arguments, tensors);
  arguments.block_items = block_items_for(arguments);
  std::int64_t blocks = ceil_div(std::int64_t{arguments.work.items} * arguments.query_parts + arguments.halved_items,
                                 arguments.block_items);
  if (description_.key_sweeps > 0) blocks = blocks * description_.key_sweeps + query_blocks;
  if (is_persistent()) blocks = std::min<std::int64_t>(blocks, multiprocessors_for(gpu_of(program_.device), stream));
  const Main& main = *module_of(variants_of(part).front(), part.loads_table_tile);
  main.score_tables.launch(batch, bindings.score, stream);
  if (is_persistent() || arguments.work.keeps_order) bindings.counter.prepare(stream);
  passes_->statistics.launch({pass.blocks + arguments.halved_items, threads}, stream, {&arguments});
  const std::initializer_list<const void*> with_programs{&arguments, bindings.mask, bindings.score};
  if (has_score()) main.residues.launch({2 * program_.target.multiprocessors, threads, 1, true}, stream, with_programs);
  for (const Variant variant : variants_of(part)) {
    const Kernel& backward = module_of(variant, part.loads_table_tile)->backward;
    backward.launch({blocks, tiles_.threads(), 1, true}, stream, with_programs);
  }
  if (arguments.parts > 1) {
    passes_->sum_parts.launch({ceil_div(key_chunks_of(batch), threads), threads, 2, true}, stream, {&arguments});
  }
  if (ceil_div(batch.kv.max_len, tiles_.rows) > arguments.most_keepers_by_turns)
    passes_->finish_dq.launch(pass, stream, {&arguments});
}

void TiledBackward::clear_unused(const abi::BackwardArguments& arguments, const runtime::Operands& operands,
                                 CUstream stream) const {
  const auto may_be_unused = [&](const abi::Axis& axis, const runtime::Rows& tensor) {
    const bool all_used =
        arguments.work.items > 0 && axis.starts == nullptr && axis.used == nullptr && axis.max_len >= tensor.row_count;
    return all_used ? 0 : tensor.outer_count * tensor.row_count;
  };
  const std::int64_t tokens =
      std::max(may_be_unused(arguments.batch.q, operands.q), may_be_unused(arguments.batch.kv, operands.k));
  if (tokens == 0) return;
  passes_->clear_unused.launch(
      {ceil_div(tokens, abi::backward_pass_threads / abi::warp_size), abi::backward_pass_threads, 2}, stream,
      {&arguments});
}

}  // namespace maskl::cuda
