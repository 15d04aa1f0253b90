#include "backends/cuda/families/forward.hpp"

#include <algorithm>
#include <numeric>

#include "backends/cuda/driver/tensor_map.hpp"
#include "backends/cuda/families/operands.hpp"

namespace maskl::cuda {
namespace {

std::int64_t cached_keys(const KernelConfig& config) {
  const Formats& formats = config.formats;
  return cached_columns(config.target, (formats.head_dim + formats.value_dim) * size_of(formats.dtype));
}

/// Heads that share a tile give it fewer queries, so it follows a mask's edges more closely. The plan's rows multiply.
int heads_per_tile(const Tiles& tiles, const abi::Batch& batch, ir::Uses mask_uses) {
  constexpr int most_heads = 4;
  constexpr std::int64_t most_words = 1 << 19;
  if ((mask_uses & ir::uses_h) != 0) return 1;
  const std::int64_t queries = batch.q.starts != nullptr
                                   ? batch.q.packed_tokens
                                   : std::int64_t{batch.q.max_len} * Planes::of(batch, mask_uses).sequences;
  const std::int64_t words =
      ceil_div(queries, tiles.rows) * ceil_div(batch.kv.max_len, tiles.plan_columns(Pass::forward) * abi::span_tiles);
  int heads = std::min(most_heads, tiles.warps);
  while (heads > 1 &&
         (tiles.warps % heads != 0 || batch.heads / batch.kv_heads % heads != 0 || words * heads > most_words)) {
    --heads;
  }
  return heads;
}

std::string hopper_members(const KernelConfig& config) {
  const Tiles& tiles = config.tiles;
  // Q in registers spares shared memory a third of the scores' reads, where there are registers for it.
  const bool q_in_registers =
      tiles.warps == 8 && tiles.widest <= 128 && config.formats.head_dim <= 128 && !config.demands.has_pair_code;
  return fmt::format(
      "static constexpr bool q_in_registers = {};\n"
      "static constexpr u32 q_stages = {};\n"
      "static constexpr bool stages_output = {};\n",
      q_in_registers, tiles.q_stages, tiles.stages_output);
}

}  // namespace

std::string Forward::source(const KernelConfig& config, const ProgramData& mask, const ProgramData& score) {
  return attention_source(config,
                          {.includes = {config.is_hopper() ? "hopper/forward/kernel.cuh" : "portable/forward.cuh"},
                           .config = config.is_hopper() ? hopper_members(config) : "",
                           .entries = attention_entry("forward", "ForwardArguments", config.tiles)},
                          mask, score);
}

abi::Plan Forward::lay_out(const KernelConfig& config, const abi::Batch& batch, const MaskTraits& mask,
                           Carver& memory) {
  const Tiles& tiles = config.tiles;
  abi::Plan plan = lay_out_plan(
      batch, mask, {tiles.rows / heads_per_tile(tiles, batch, mask.uses), tiles.plan_columns(Pass::forward)}, true,
      memory);
  plan.section_rows = section_rows_for(plan.grid, cached_keys(config));
  plan.min_queries = abi::max_decode_queries + 1;
  return plan;
}

Forward::Forward(const KernelConfig& config, const Module& module, const Gpu& gpu)
    : config_(config), gpu_(gpu), kernel_(module.kernel("maskl_forward", config.tiles.shared_bytes)) {}

void Forward::launch(const abi::Plan& plan, const runtime::Operands& operands, const Bindings& bindings,
                     TicketCounter counter) const {
  const Tiles& tiles = config_.tiles;
  abi::ForwardArguments arguments{};
  set_operands(arguments, operands);
  arguments.plan = plan;
  arguments.work = work_for(plan, tiles.rows / plan.grid.rows.size, cached_keys(config_),
                            gpu_.multiprocessors * tiles.resident_blocks, counter);
  if (config_.is_hopper()) {
    add_tensor_maps(arguments, operands);
    counter.prepare(bindings.stream);
  }
  kernel_.launch({blocks_for(arguments.work, tiles, gpu_), tiles.threads(), tiles.value_parts}, bindings.stream,
                 {&arguments, bindings.mask, bindings.score});
}

void Forward::add_tensor_maps(abi::ForwardArguments& arguments, const runtime::Operands& operands) const {
  const abi::Grid& grid = arguments.plan.grid;
  const abi::Batch& batch = grid.batch;
  const Formats& formats = config_.formats;
  const int box_keys = formats.paged ? std::gcd(arguments.pages.page_size, grid.tile_columns) : grid.tile_columns;
  const auto element_bytes = static_cast<int>(size_of(formats.kv_dtype));
  const auto key_map = [&](const runtime::Rows& tensor, int dim) {
    // The copy engine cannot describe an empty tensor. Then every box lies outside the map, so any tensor will do.
    const bool is_empty = tensor.outer_count == 0 || tensor.row_count == 0 || batch.kv.max_len == 0;
    return is_empty ? tensor_map_of({operands.q.data, 1, 1}, {dim, 1, box_keys, 1, element_bytes})
                    : tensor_map_of(formats.paged ? tensor : clipped(tensor, batch.kv),
                                    {dim, batch.kv_heads, box_keys, 1, element_bytes});
  };
  arguments.q_map =
      tensor_map_of(operands.q, {formats.head_dim, batch.heads, grid.rows.size, arguments.work.heads_per_item});
  arguments.k_map = key_map(operands.k, formats.head_dim);
  arguments.v_map = key_map(operands.v, formats.value_dim);
  arguments.out_map = tensor_map_of(operands.out, {formats.value_dim, batch.heads, abi::warp_rows});
  arguments.box_keys = box_keys;
}

}  // namespace maskl::cuda
