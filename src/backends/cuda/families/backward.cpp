#include "backends/cuda/families/backward.hpp"

#include <algorithm>
#include <array>

#include "backends/cuda/auxiliary/parameter_sums.hpp"
#include "backends/cuda/auxiliary/staging.hpp"
#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/driver/tensor_map.hpp"
#include "backends/cuda/families/operands.hpp"

namespace maskl::cuda {
namespace {

constexpr int sink_threads = abi::warp_size * abi::warp_size;
constexpr int most_sorted_rows = 1024;

/// Each query streams Q and dO, and its f32 sums, for every head of a group.
std::int64_t cached_queries(const KernelConfig& config, const abi::Batch& batch) {
  const Formats& formats = config.formats;
  const std::size_t bytes =
      (formats.head_dim + formats.value_dim) * size_of(formats.dtype) + formats.head_dim * sizeof(float);
  return cached_columns(config.target, bytes * (batch.heads / batch.kv_heads));
}

std::string pass_entry(const char* name, int threads) {
  return emit_entry(fmt::format("maskl_{}", name), threads, std::array<std::string, 1>{"BackwardArguments args"},
                    fmt::format("{}_kernel<Config>(args)", name));
}

}  // namespace

std::string Backward::source(const KernelConfig& config, const ProgramData& mask, const ProgramData& score) {
  return attention_source(config,
                          {.includes = {config.is_hopper() ? "hopper/backward/kernel.cuh" : "portable/backward.cuh"},
                           .entries = attention_entry("backward", "BackwardArguments", config.tiles),
                           .fills_score_tables = true},
                          mask, score);
}

std::string Backward::passes_source(const KernelConfig& config, const ProgramData& score) {
  return plain_source(
      config,
      {.includes = {"attention/backward/passes.cuh", "language/exact_sums.cuh", "auxiliary/staging.cuh"},
       .config = fmt::format("static constexpr bool has_score = {};\n", !score.is_identity()),
       .entries = pass_entry("statistics", abi::backward_pass_threads) +
                  pass_entry("finish_dq", abi::backward_pass_threads) + pass_entry("sink_gradients", sink_threads) +
                  pass_entry("clear_unused", abi::backward_pass_threads) + ParameterSums::entry() + Staging::entry()});
}

abi::Plan Backward::lay_out(const KernelConfig& config, const abi::Batch& batch, const MaskTraits& mask,
                            Carver& memory) {
  abi::Batch transposed = batch;
  std::swap(transposed.q, transposed.kv);
  MaskTraits traits = mask;
  std::swap(traits.query_summaries, traits.key_summaries);
  abi::Plan plan = lay_out_plan(transposed, traits, {config.tiles.rows, config.tiles.columns}, true, memory);
  std::int64_t section_queries = cached_queries(config, batch);
  // Items are long, so a heavy one must not start late, and the fewer items a row has, the finer their order must be.
  // With more rows that matters less, and sorting costs more.
  if (plan.grid.rows.slots <= most_sorted_rows) {
    const std::int64_t items_per_row =
        std::int64_t{batch.sequences} / std::max(plan.grid.sequences, 1) * batch.kv_heads;
    section_queries = std::min(section_queries, std::max<std::int64_t>(2 * items_per_row, 8) * config.tiles.rows);
  }
  plan.section_rows = section_rows_for(plan.grid, section_queries);
  plan.sorts_sections = plan.section_rows < plan.grid.rows.slots && plan.grid.rows.slots <= most_sorted_rows;
  return plan;
}

abi::BackwardArguments Backward::lay_out_workspace(const KernelConfig& config, const abi::Batch& batch,
                                                   bool deterministic, Carver& workspace) {
  abi::BackwardArguments arguments{};
  arguments.batch = batch;
  const abi::Tiling& blocks = arguments.query_blocks =
      tiling_of(batch.q, {batch.sequences, batch.heads}, config.tiles.columns);
  arguments.statistics = workspace.take<float>({batch.heads, blocks.slots, 2, blocks.size});
  arguments.dq_sums = workspace.take<float>({batch.heads, blocks.slots, blocks.size, config.formats.head_dim});
  if (deterministic) {
    const int key_tiles = tiling_of(batch.kv, {batch.sequences, batch.kv_heads}, config.tiles.rows).slots;
    arguments.progress = workspace.take<abi::u32>({batch.kv_heads, key_tiles, abi::most_backward_warps});
  }
  return arguments;
}

Backward::Backward(const KernelConfig& config, const Module& module, const Module& passes, const ProgramData& score,
                   const Gpu& gpu)
    : config_(config),
      gpu_(gpu),
      score_tables_(module, score),
      statistics_(passes.kernel("maskl_statistics")),
      backward_(module.kernel("maskl_backward", config.tiles.shared_bytes)),
      finish_dq_(passes.kernel("maskl_finish_dq")),
      sink_gradients_(passes.kernel("maskl_sink_gradients")),
      clear_unused_(passes.kernel("maskl_clear_unused")) {}

void Backward::launch(abi::BackwardArguments& arguments, const abi::Plan* plan, const runtime::Operands& operands,
                      const runtime::GradientOperands& gradients, const Bindings& bindings,
                      TicketCounter counter) const {
  const abi::Batch& batch = arguments.batch;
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

  if (plan != nullptr) {
    const LaunchShape query_blocks{std::int64_t{batch.heads} * arguments.query_blocks.slots,
                                   abi::backward_pass_threads};
    statistics_.launch(query_blocks, bindings.stream, {&arguments});
    if (batch.kv.max_len > 0) launch_main(arguments, *plan, operands, gradients, bindings, counter);
    finish_dq_.launch(query_blocks, bindings.stream, {&arguments});
  }
  if (gradients.d_sinks != nullptr && batch.heads > 0)
    sink_gradients_.launch({batch.heads, sink_threads}, bindings.stream, {&arguments});
  clear_unused(arguments, operands, bindings.stream);
}

void Backward::launch_main(abi::BackwardArguments& arguments, const abi::Plan& plan, const runtime::Operands& operands,
                           const runtime::GradientOperands& gradients, const Bindings& bindings,
                           TicketCounter counter) const {
  const abi::Batch& batch = arguments.batch;
  const Tiles& tiles = config_.tiles;
  if (config_.is_hopper()) add_tensor_maps(arguments, operands, gradients);
  arguments.plan = plan;
  abi::Work& work = arguments.work = work_for(plan, batch.heads / batch.kv_heads, cached_queries(config_, batch),
                                              gpu_.multiprocessors * tiles.resident_blocks, counter);
  if (gradients.deterministic) {
    // Rows in their own order, as one section and one run: an item then follows the ticket `copies` before its own.
    arguments.plan.schedule = plan.rows;
    arguments.plan.section_rows = plan.grid.rows.slots;
    work.last_run = 0;
    work.keeps_order = true;
    check(driver().MemsetD32Async(address_of(arguments.progress), 0, std::size_t{work.items} * abi::most_backward_warps,
                                  bindings.stream),
          "clear the progress counters");
  }
  score_tables_.launch(batch, bindings.score, bindings.stream);
  if (config_.is_hopper() || work.keeps_order) counter.prepare(bindings.stream);
  backward_.launch({blocks_for(work, tiles, gpu_), tiles.threads()}, bindings.stream,
                   {&arguments, bindings.mask, bindings.score});
}

void Backward::add_tensor_maps(abi::BackwardArguments& arguments, const runtime::Operands& operands,
                               const runtime::GradientOperands& gradients) const {
  const abi::Batch& batch = arguments.batch;
  const Formats& formats = config_.formats;
  const Tiles& tiles = config_.tiles;
  arguments.q_map = tensor_map_of(clipped(operands.q, batch.q), {formats.head_dim, batch.heads, tiles.columns});
  arguments.d_out_map =
      tensor_map_of(clipped(gradients.d_out, batch.q), {formats.value_dim, batch.heads, tiles.columns});
  arguments.k_map = tensor_map_of(clipped(operands.k, batch.kv), {formats.head_dim, batch.kv_heads, tiles.rows});
  arguments.v_map = tensor_map_of(clipped(operands.v, batch.kv), {formats.value_dim, batch.kv_heads, tiles.rows});
  arguments.dk_map = tensor_map_of(gradients.dk, {formats.head_dim, batch.kv_heads, abi::warp_rows});
  arguments.dv_map = tensor_map_of(gradients.dv, {formats.value_dim, batch.kv_heads, abi::warp_rows});
}

void Backward::clear_unused(const abi::BackwardArguments& arguments, const runtime::Operands& operands,
                            CUstream stream) const {
  const auto may_be_unused = [&](const abi::Axis& axis, const runtime::Rows& tensor) {
    const bool all_used =
        arguments.work.items > 0 && axis.starts == nullptr && axis.used == nullptr && axis.max_len == tensor.row_count;
    return all_used ? 0 : tensor.outer_count * tensor.row_count;
  };
  const std::int64_t tokens =
      std::max(may_be_unused(arguments.batch.q, operands.q), may_be_unused(arguments.batch.kv, operands.k));
  if (tokens == 0) return;
  clear_unused_.launch({ceil_div(tokens, abi::backward_pass_threads / abi::warp_size), abi::backward_pass_threads, 2},
                       stream, {&arguments});
}

}  // namespace maskl::cuda
