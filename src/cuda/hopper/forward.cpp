#include "cuda/hopper/forward.hpp"

#include <numeric>

#include "cuda/hopper/tensor_map.hpp"
#include "cuda/operands.hpp"

namespace maskl::cuda {

namespace {

std::int64_t cached_keys(const ForwardConfig& config) { return config.l2_bytes / (4 * config.formats.head_dim); }

}  // namespace

std::string HopperForward::source(const ForwardConfig& config, const ProgramData& mask, const ProgramData& score) {
  return config.extra +
         attention_source({.formats = config.formats,
                           .includes = {"hopper/forward/kernel.cuh"},
                           .config = config.declaration(),
                           .entries = attention_entry("forward", "ForwardArguments", config.threads(), 1)},
                          mask, score);
}

abi::Plan HopperForward::lay_out(const ForwardConfig& config, const abi::Batch& batch, const MaskTraits& mask,
                                 Carver& memory) {
  abi::Plan plan =
      lay_out_plan(batch, mask, {config.tile_rows() / heads_per_tile(config, batch, mask.uses)}, true, memory);
  plan.section_rows = section_rows_for(plan.grid, cached_keys(config));
  plan.min_queries = abi::max_decode_queries + 1;
  return plan;
}

HopperForward::HopperForward(ForwardConfig config, const Module& module, const Gpu& gpu)
    : config_(std::move(config)), gpu_(gpu), kernel_(module.kernel("maskl_forward", config_.shared_bytes())) {}

void HopperForward::launch(const abi::Plan& plan, const runtime::Operands& operands, const Bindings& bindings,
                           TicketCounter counter) const {
  const abi::Batch& batch = plan.grid.batch;
  const Formats& formats = config_.formats;
  const abi::Work work = work_for(plan, config_.tile_rows() / plan.grid.rows.size, cached_keys(config_), gpu_, counter);
  const abi::Pages pages = pages_of(operands);
  const int box_keys = formats.paged ? std::gcd(pages.page_size, abi::tile_keys) : abi::tile_keys;
  const auto element_bytes = static_cast<int>(size_of(formats.kv_dtype));
  const auto key_map = [&](const runtime::Rows& tensor) {
    // The copy engine cannot describe an empty tensor. Then every box lies outside the map, so any tensor will do.
    const bool is_empty = tensor.outer_count == 0 || tensor.row_count == 0 || batch.kv.max_len == 0;
    return is_empty ? tensor_map_of({operands.q.data, 1, 1}, {formats.head_dim, 1, box_keys, 1, element_bytes})
                    : tensor_map_of(formats.paged ? tensor : clipped(tensor, batch.kv),
                                    {formats.head_dim, batch.kv_heads, box_keys, 1, element_bytes});
  };
  const abi::ForwardArguments arguments{
      .q = tensor_map_of(operands.q, {formats.head_dim, batch.heads, plan.grid.rows.size, work.heads_per_item}),
      .k = key_map(operands.k),
      .v = key_map(operands.v),
      .out = tensor_map_of(operands.out, {formats.head_dim, batch.heads, warp_rows}),
      .plan = plan,
      .work = work,
      .results = results_of(operands),
      .pages = pages,
      .k_scale = per_head(operands.k_scale),
      .v_scale = per_head(operands.v_scale),
      .dropout = operands.dropout,
      .scale = operands.scale,
      .box_keys = box_keys};
  counter.prepare(bindings.stream);
  kernel_.launch({std::min<std::int64_t>(work.items, gpu_.multiprocessors), config_.threads()}, bindings.stream,
                 {&arguments, bindings.mask, bindings.score});
}

}  // namespace maskl::cuda
