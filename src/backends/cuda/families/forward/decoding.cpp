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
/// With batch_invariant. More would suit one long sequence, at the price of workspace for every sequence.
constexpr int parts_per_sequence = 16;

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
    if (queries.most > abi::max_decode_queries) return std::nullopt;
    const abi::Batch& batch = problem.batch;
    const schedule::Extents extents = schedule::extents_of(batch, queries);
    const int group = batch.heads / batch.kv_heads;
    const double passes = std::ceil(extents.queries * group / tiles_.rows);
    const int parts = parts_for(problem);
    const double tiles = extents.sequences * std::ceil(extents.keys / abi::tile_keys) * passes / parts;
    const schedule::Work work{.items = 1.0 * parts * batch.kv_heads,
                              .steps = {tiles, tiles},
                              .resident_blocks = tiles_.resident_blocks,
                              .bytes = forward_bytes(program_.formats, batch, extents) * passes};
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

  void reserve_workspace(const Assignment& work, Carver& workspace) const override { arguments_of(work, workspace); }

  void launch(const Assignment& work, Carver& plan, Carver& workspace, const runtime::Operands& operands,
              const Bindings& bindings) const override {
    abi::DecodeArguments arguments = arguments_of(work, workspace);
    arguments.list = lay_out(work, plan).list;
    set_operands(arguments, operands);

    const abi::Batch& batch = arguments.batch;
    const std::int64_t parts = std::int64_t{arguments.parts} * (arguments.batch_invariant ? batch.sequences : 1);
    kernels_->decode.launch({parts * batch.kv_heads, tiles_.threads(), tiles_.value_parts}, bindings.stream,
                            {&arguments, bindings.mask, bindings.score});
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

  /// Without batch_invariant all blocks are resident at once, with equal work, so they end together.
  int parts_for(const runtime::Problem& problem) const {
    const int blocks = program_.target.multiprocessors * tiles_.resident_blocks;
    return problem.batch_invariant ? parts_per_sequence
                                   : std::max(blocks / tiles_.value_parts / problem.batch.kv_heads, 1);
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

  /// Those that say how the work is split, with partial results in `workspace`.
  abi::DecodeArguments arguments_of(const Assignment& work, Carver& workspace) const {
    const abi::Batch& batch = work.problem.batch;
    const int value_dim = program_.formats.value_dim;
    abi::DecodeArguments arguments{};
    arguments.batch = batch;
    arguments.batch_invariant = work.problem.batch_invariant;
    arguments.parts = work.part.split;
    arguments.partials_per_segment = batch.heads / batch.kv_heads * work.part.queries.most;
    arguments.most_passing_tiles = most_passing_tiles(batch.kv_heads);

    const std::int64_t sequences = batch.sequences;
    // With batch_invariant this is the same in every batch, and so is the order of the sums.
    const std::int64_t usual_segments =
        arguments.batch_invariant ? arguments.parts : ceil_div(arguments.parts, sequences) + 1;
    arguments.row_lanes = lanes_for_row(usual_segments, value_dim);
    const std::int64_t segments = arguments.batch_invariant ? sequences * arguments.parts : sequences + arguments.parts;
    arguments.partial_weights =
        workspace.take<abi::PartialWeight>({segments, batch.kv_heads, arguments.partials_per_segment});
    arguments.partial_values =
        workspace.take<float>({segments, batch.kv_heads, arguments.partials_per_segment, value_dim});
    return arguments;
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
