// The kernels for sequences of a few queries, on every GPU.
#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>

#include "abi/decode.h"
#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/families/attention_module.hpp"
#include "backends/cuda/families/list.hpp"
#include "backends/cuda/families/operands.hpp"
#include "backends/cuda/families/work.hpp"

namespace maskl::cuda {
namespace {

// Best first.
// clang-format off
constexpr Tiles table[] = {
//   warps rows columns stages widest
    {4,    64,  64,     3,     256},
    {4,    64,  64,     2,     256},
    {2,    32,  32,     3,     256},
    {2,    32,  32,     2,     256},
    {1,    16,  16,     3,     256},
    {1,    16,  16,     2,     256},
    {4,    64,  64,     1,     256},
    {2,    32,  32,     1,     256},
    {1,    16,  16,     1,     256},
};
// clang-format on

constexpr int list_threads = abi::warp_size * abi::warp_size;

/// Of the combining kernel, each with four columns. Fewer lanes for a row leave more to share out its partial results.
int lanes_for_row(std::int64_t partials, int value_dim) {
  const auto share = static_cast<unsigned>(std::int64_t{abi::warp_size} * abi::partials_in_flight / partials);
  const unsigned whole_row = std::bit_ceil(static_cast<unsigned>(value_dim / 4));
  return std::clamp(static_cast<int>(std::min(std::bit_floor(share), whole_row)), 1, abi::warp_size);
}

class Decoding final : public ForwardKernel {
 public:
  Decoding(const DeviceProgram& program, const Tiles& tiles)
      : ForwardKernel(describe("portable decode", tiles)),
        program_(program),
        tiles_(tiles),
        kernels_([this] { return source(); },
                 [this](const Module& module, const Gpu&) {
                   return Kernels{module.kernel("maskl_list"), module.kernel("maskl_decode", tiles_.shared_bytes),
                                  module.kernel("maskl_combine")};
                 }) {}

  std::optional<schedule::Part> propose(const runtime::Problem& problem, schedule::QueryCounts queries) const override {
    // How a sequence is split depends on its batch.
    if (queries.most > abi::max_decode_queries || problem.batch_invariant) return std::nullopt;
    const abi::Batch& batch = problem.batch;
    const schedule::Extents extents = schedule::extents_of(batch, queries);
    const int group = batch.heads / batch.kv_heads;
    const double passes = std::ceil(extents.queries * group / tiles_.rows);
    // All blocks are resident at once, with equal work, so they end together.
    const int blocks = program_.target.multiprocessors * tiles_.resident_blocks;
    const int parts = std::max(blocks / tiles_.value_parts / batch.kv_heads, 1);
    const double tiles = std::ceil(extents.sequences * std::ceil(extents.keys / abi::tile_keys) / parts) * passes;
    const double rows =
        std::min<double>(std::ceil(extents.queries * group / abi::warp_rows) * abi::warp_rows, tiles_.rows);
    const Formats& formats = program_.formats;
    const double operations = 2 * rows * abi::tile_keys * (formats.head_dim + tiles_.value_part);
    const schedule::Work work{
        .items = 1.0 * parts * batch.kv_heads * tiles_.value_parts,
        .steps = {tiles, tiles},
        .step_microseconds = 1.5 + 3.4 * tiles_.resident_blocks * schedule::product_microseconds(operations),
        .item_microseconds = 3.3 * std::ceil(extents.sequences / parts) * passes,
        .resident_blocks = tiles_.resident_blocks,
        .bytes = forward_bytes(formats, batch, extents) * passes,
        // Nothing is in flight while a block starts its next sequence.
        .fixed_microseconds = 1 + 1.2 * std::ceil(extents.sequences / parts)};
    return schedule::Part{.queries = queries,
                          .rows = group > 1 ? schedule::RowOrder::packed_heads : schedule::RowOrder::in_order,
                          .keys = program_.formats.paged ? schedule::KeyOrder::pages : schedule::KeyOrder::in_order,
                          .packed_heads = group,
                          .split = parts,
                          .tile = {abi::max_decode_queries, abi::tile_keys},
                          .estimate = schedule::estimate(work, program_.target.multiprocessors)};
  }

  void add_plan_modules(const schedule::Part* /*part*/, ModuleList& modules) const override {
    modules.insert(modules.end(), {&program_.planner, &kernels_});
  }
  void add_launch_modules(const schedule::Part* /*part*/, ModuleList& modules) const override {
    modules.push_back(&kernels_);
  }

  void reserve_plan(const Assignment& work, Carver& plan) const override { lay_out(work, plan); }

  void plan(const Assignment& work, Carver& plan, const Bindings& bindings) const override {
    const auto [tiles, list] = lay_out(work, plan);
    program_.planner->launch(tiles, bindings.mask, bindings.stream);
    kernels_->list.launch({.threads = list_threads, .overlaps_previous = true}, bindings.stream, {&tiles, &list});
  }

  void reserve_workspace(const Assignment& work, Carver& workspace) const override {
    lay_out_partials(work, workspace);
  }

  void launch(const Assignment& work, Carver& plan, Carver& workspace, const runtime::Operands& operands,
              const Bindings& bindings) const override {
    const abi::Batch& batch = work.problem.batch;
    abi::DecodeArguments arguments{};
    set_operands(arguments, operands);
    arguments.partials = lay_out_partials(work, workspace);
    arguments.batch = batch;
    arguments.list = lay_out(work, plan).list;
    arguments.stamp = operands.stamp;
    arguments.max_queries = work.part.queries.most;
    arguments.parts = work.part.split;
    arguments.most_passing_tiles = most_passing_tiles(batch.kv_heads);
    arguments.row_lanes = lanes_for_row(ceil_div(arguments.parts, batch.sequences) + 1, program_.formats.value_dim);
    arguments.partials_per_segment = work.part.packed_heads * work.part.queries.most;

    kernels_->decode.launch({std::int64_t{arguments.parts} * batch.kv_heads, tiles_.threads(), tiles_.value_parts},
                            bindings.stream, {&arguments, bindings.mask, bindings.score});
    kernels_->combine.launch(
        {.blocks = ceil_div(std::int64_t{batch.sequences} * batch.heads, abi::combining_warps),
         .threads = abi::combining_warps * abi::warp_size,
         .blocks_y = static_cast<int>(ceil_div(program_.formats.value_dim, 4 * arguments.row_lanes)),
         .overlaps_previous = true},
        bindings.stream, {&arguments});
  }

 private:
  struct Kernels {
    Kernel list, decode, combine;
  };
  struct Planned {
    abi::Plan tiles;
    abi::DecodeList list;
  };

  std::string source() const {
    const std::string entries =
        emit_entry("maskl_list", list_threads, std::array<std::string, 2>{"Plan plan", "DecodeList list"},
                   "list_kernel(plan, list)") +
        attention_entry("decode", "DecodeArguments", tiles_) +
        plain_entry("combine", "DecodeArguments", abi::combining_warps * abi::warp_size);
    return attention_source(program_, program_.score,
                            {.title = name(),
                             .tiles = tiles_,
                             .includes = {"decode/combine.cuh", "decode/decode.cuh"},
                             .entries = entries});
  }

  int most_passing_tiles(int kv_heads) const {
    // On an H100, sparing L2 gains 5 us when reading about its size, 2 us at 5 times that, and loses 4 us at 10 times.
    constexpr std::int64_t times_l2 = 6;
    // The blocks for each part of the values read the same keys.
    if (tiles_.value_parts > 1) return 0;
    const Formats& formats = program_.formats;
    const std::int64_t key_bytes =
        (formats.head_dim + formats.value_dim) * static_cast<std::int64_t>(size_of(formats.kv_dtype));
    return static_cast<int>(times_l2 * program_.target.l2_bytes / (abi::tile_keys * key_bytes * kv_heads));
  }

  Planned lay_out(const Assignment& work, Carver& memory) const {
    const abi::Batch& batch = work.problem.batch;
    const std::int64_t listed = batch.sequences * ceil_div(batch.kv.max_len, abi::tile_keys);
    if (listed > std::numeric_limits<abi::i32>::max() / 2) {
      fail(ErrorCode::limit, "{} sequences of up to {} keys are too many to decode at once; is max_kv_len set?",
           batch.sequences, batch.kv.max_len);
    }
    abi::Plan tiles = lay_out_plan(batch, program_.traits, {abi::max_decode_queries}, false, memory);
    tiles.max_queries = work.part.queries.most;
    return {tiles,
            {memory.take<abi::DecodeTile>({listed}), memory.take<abi::i32>({std::int64_t{batch.sequences} + 1})}};
  }

  /// Each part has room for two segments.
  abi::Partials lay_out_partials(const Assignment& work, Carver& workspace) const {
    const std::int64_t partials = std::int64_t{2} * work.part.split * work.problem.batch.heads * work.part.queries.most;
    return {workspace.take<abi::PartialWeight>({partials}),
            workspace.take<float>({partials, program_.formats.value_dim})};
  }

  const DeviceProgram& program_;
  const Tiles tiles_;
  Deferred<Kernels> kernels_;
};

}  // namespace

void add_decoding(const DeviceProgram& program, ForwardKernels& kernels) {
  const Formats& formats = program.formats;
  const bool has_cp_async = program.target.instruction_set >= 80;
  for (Tiles tiles : table) {
    if (tiles.stages > 1 && !has_cp_async) continue;
    // Without cp.async, keys pass through registers, and the widest leave less room for values.
    tiles.cut_values(formats, !has_cp_async && formats.head_dim > 256 ? 128 : 256);
    const int stage = padded_tile_bytes(tiles.columns, formats.head_dim, formats.kv_dtype) +
                      padded_tile_bytes(tiles.columns, tiles.value_part, formats.kv_dtype) +
                      2 * tiles.warps * tiles.columns + 16;
    const bool is_light =
        tiles.stages > 1 && std::max(formats.head_dim, formats.value_dim) * size_of(formats.kv_dtype) <= 128;
    if (!tiles.fit(tiles.stages * stage, program.target, is_light ? 12 : 8)) continue;
    kernels.push_back(std::make_unique<Decoding>(program, tiles));
    return;
  }
}

}  // namespace maskl::cuda
