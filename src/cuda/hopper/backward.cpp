#include "cuda/hopper/backward.hpp"

#include <algorithm>
#include <array>

#include "cuda/emit/program.hpp"
#include "cuda/hopper/tensor_map.hpp"
#include "cuda/operands.hpp"

namespace maskl::cuda {
namespace {

constexpr int backward_threads = 384;
constexpr int computing_warps = 8;
constexpr int sink_threads = abi::warp_size * abi::warp_size;
constexpr int shared_bytes = 227 << 10;

int step_queries(const Formats& formats) { return abi::step_elements / formats.head_dim; }

/// Each query streams Q and dO, and its f32 sums, for every head of a group.
std::int64_t cached_queries(const Formats& formats, const abi::Batch& batch) {
  const char* tune = std::getenv("MASKL_BL2");  // TUNE
  return (std::int64_t{tune != nullptr ? std::atoi(tune) : 32} << 20) /
         (std::int64_t{8} * formats.head_dim * (batch.heads / batch.kv_heads));
}

std::string pass_entry(const char* name, const char* instance, int threads) {
  return emit_entry(fmt::format("maskl_{}", name), threads, std::array<std::string, 1>{"BackwardArguments args"},
                    fmt::format("{}_kernel{}(args)", name, instance));
}

}  // namespace

std::string HopperBackward::source(const Formats& formats, const ProgramData& mask, const ProgramData& score) {
  return attention_source(
      {.formats = formats,
       .includes = {"hopper/backward/kernel.cuh", "hopper/backward/passes.cuh"},
       .config =
           fmt::format("static constexpr u32 stages = 2;\nstatic constexpr u32 shared_bytes = {};\n", shared_bytes),
       .entries = pass_entry("statistics", "<Config, Score>", abi::backward_pass_threads) +
                  attention_entry("backward", "BackwardArguments", backward_threads, 1) +
                  pass_entry("finish_dq", "<Config>", abi::backward_pass_threads) +
                  pass_entry("sink_gradients", "<Config>", sink_threads) +
                  pass_entry("clear_unused", "<Config>", abi::backward_pass_threads),
       .fills_score_tables = true},
      mask, score);
}

abi::Plan HopperBackward::lay_out(const Formats& formats, const abi::Batch& batch, const MaskTraits& mask,
                                  Carver& memory) {
  abi::Batch transposed = batch;
  std::swap(transposed.q, transposed.kv);
  MaskTraits traits = mask;
  std::swap(traits.query_summaries, traits.key_summaries);
  abi::Plan plan = lay_out_plan(transposed, traits, {abi::tile_keys, step_queries(formats)}, true, memory);
  plan.section_rows = section_rows_for(plan.grid, cached_queries(formats, batch));
  return plan;
}

abi::BackwardArguments HopperBackward::lay_out_workspace(const Formats& formats, const abi::Batch& batch,
                                                         bool deterministic, Carver& workspace) {
  abi::BackwardArguments arguments{};
  arguments.batch = batch;
  const abi::Tiling& blocks = arguments.query_blocks =
      tiling_of(batch.q, {batch.sequences, batch.heads}, step_queries(formats));
  arguments.statistics = workspace.take<float>({batch.heads, blocks.slots, 2, blocks.size});
  arguments.dq_sums = workspace.take<float>({batch.heads, blocks.slots, abi::step_elements});
  if (deterministic) {
    const int key_tiles = tiling_of(batch.kv, {batch.sequences, batch.kv_heads}, abi::tile_keys).slots;
    arguments.progress = workspace.take<abi::u32>({batch.kv_heads, key_tiles, computing_warps});
  }
  return arguments;
}

HopperBackward::HopperBackward(const Formats& formats, const Module& module, const ProgramData& score, const Gpu& gpu)
    : formats_(formats),
      gpu_(gpu),
      score_tables_(module, score),
      statistics_(module.kernel("maskl_statistics")),
      backward_(module.kernel("maskl_backward", shared_bytes)),
      finish_dq_(module.kernel("maskl_finish_dq")),
      sink_gradients_(module.kernel("maskl_sink_gradients")),
      clear_unused_(module.kernel("maskl_clear_unused")) {}

void HopperBackward::launch(abi::BackwardArguments arguments, const abi::Plan* plan, const runtime::Operands& operands,
                            const runtime::GradientOperands& gradients, const Bindings& bindings,
                            TicketCounter counter) const {
  const abi::Batch& batch = arguments.batch;
  arguments.results = results_of(operands);
  arguments.d_out_rows = strided(gradients.d_out);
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

void HopperBackward::launch_main(abi::BackwardArguments& arguments, const abi::Plan& plan,
                                 const runtime::Operands& operands, const runtime::GradientOperands& gradients,
                                 const Bindings& bindings, TicketCounter counter) const {
  const abi::Batch& batch = arguments.batch;
  const MapShape queries{formats_.head_dim, batch.heads, step_queries(formats_)};
  const MapShape keys{formats_.head_dim, batch.kv_heads, abi::tile_keys};
  const MapShape stored_keys{formats_.head_dim, batch.kv_heads, warp_rows};
  arguments.q = tensor_map_of(clipped(operands.q, batch.q), queries);
  arguments.d_out = tensor_map_of(clipped(gradients.d_out, batch.q), queries);
  arguments.k = tensor_map_of(clipped(operands.k, batch.kv), keys);
  arguments.v = tensor_map_of(clipped(operands.v, batch.kv), keys);
  arguments.dk_map = tensor_map_of(gradients.dk, stored_keys);
  arguments.dv_map = tensor_map_of(gradients.dv, stored_keys);
  arguments.plan = plan;
  abi::Work& work = arguments.work =
      work_for(plan, batch.heads / batch.kv_heads, cached_queries(formats_, batch), gpu_, counter);
  if (gradients.deterministic) {
    // Rows in their own order, as one section and one run: an item then follows the ticket `copies` before its own.
    arguments.plan.schedule = plan.rows;
    arguments.plan.section_rows = plan.grid.rows.slots;
    work.last_run = 0;
    work.keeps_order = true;
    check(driver().MemsetD32Async(address_of(arguments.progress), 0, std::size_t{work.items} * computing_warps,
                                  bindings.stream),
          "clear the progress counters");
  }
  score_tables_.launch(batch, bindings.score, bindings.stream);
  counter.prepare(bindings.stream);
  backward_.launch({std::min<std::int64_t>(work.items, gpu_.multiprocessors), backward_threads}, bindings.stream,
                   {&arguments, bindings.mask, bindings.score});
}

void HopperBackward::clear_unused(const abi::BackwardArguments& arguments, const runtime::Operands& operands,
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
