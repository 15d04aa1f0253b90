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
#include "compiler/schedule/override.hpp"
#include "runtime/held_lengths.hpp"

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
/// In the time that a sequence's tile takes: a team's tile, and starting on a sequence or a team.
constexpr float team_tile_cost = 1.2F, owner_cost = 1;

/// All programs share it.
std::string list_source() {
  return emit_file(std::array<std::string_view, 1>{"decode/plan/list.cuh"},
                   emit_entry("maskl_list", list_threads, std::array<std::string, 2>{"Plan plan", "ListArguments args"},
                              "list_kernel(plan, args)"));
}

/// Of the combining kernel, each with four columns. Fewer lanes for a row leave more to share out its partial results.
int lanes_for_row(std::int64_t partials, int value_dim) {
  const auto share = static_cast<unsigned>(std::int64_t{abi::warp_size} * abi::partials_in_flight / partials);
  const unsigned whole_row = std::bit_ceil(static_cast<unsigned>(value_dim / 4));
  return std::clamp(static_cast<int>(std::min(std::bit_floor(share), whole_row)), 1, abi::warp_size);
}

class Decoding final : public ForwardKernel {
 public:
  Decoding(const DeviceProgram& program, const Tiles& tiles, bool parks_queries)
      : ForwardKernel(describe("portable decode", tiles)),
        program_(program),
        tiles_(tiles),
        parks_queries_(parks_queries),
        list_(list_source, [](const Module& module, const Gpu&) { return module.kernel("maskl_list"); }),
        kernels_([this] { return source(); },
                 [this](const Module& module, const Gpu&) {
                   return Kernels{module.kernel("maskl_decode", tiles_.shared_bytes), module.kernel("maskl_combine")};
                 }) {}

  std::optional<schedule::Part> propose(const runtime::Problem& problem, schedule::QueryCounts queries) const override {
    // How a sequence is split depends on its batch.
    if (queries.most > abi::max_decode_queries || problem.batch_invariant) return std::nullopt;
    const abi::Batch& batch = problem.batch;
    const schedule::Extents extents = schedule::within_window(program_.form, schedule::extents_of(batch, queries));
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
    modules.insert(modules.end(), {&program_.planner, &list_});
  }
  void add_launch_modules(const Assignment* /*work*/, ModuleList& modules) const override {
    modules.push_back(&kernels_);
  }

  void reserve_plan(const Assignment& work, Carver& plan) const override { lay_out(work, plan); }

  void plan(const Assignment& work, Carver& plan, const Bindings& bindings) const override {
    const runtime::Problem& problem = work.problem;
    const auto [tiles, lists] = lay_out(work, plan);
    const abi::ListArguments arguments{lists,
                                       {problem.pages.data, problem.pages.sequence_stride, problem.pages.page_stride,
                                        static_cast<abi::i32>(problem.page_size), 0},
                                       tiles_.rows,
                                       schedule::forces_split() ? 1 : work.part.split,
                                       team_tile_cost,
                                       owner_cost};
    program_.planner->launch(tiles, bindings.mask, bindings.stream);
    list_->launch({.threads = list_threads, .overlaps_previous = true}, bindings.stream, {&tiles, &arguments});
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
    // A capacity's other sequences are idle, and would only give the combining kernel more blocks.
    const int sequences = arguments.batch.sequences = runtime::given_batch(work.problem).sequences;
    static_cast<abi::DecodePlan&>(arguments) = lay_out(work, plan).lists;
    arguments.stamp = operands.stamp;
    arguments.max_queries = work.part.queries.most;
    arguments.most_passing_tiles = most_passing_tiles(batch.kv_heads);
    arguments.row_lanes = lanes_for_row(ceil_div(arguments.parts, sequences) + 1, program_.formats.value_dim);
    arguments.partials_per_segment = partials_per_segment(work);

    kernels_->decode.launch({std::int64_t{arguments.parts} * batch.kv_heads, tiles_.threads(), tiles_.value_parts},
                            bindings.stream, {&arguments, bindings.mask, bindings.score});
    kernels_->combine.launch(
        {.blocks = ceil_div(std::int64_t{sequences} * batch.heads, abi::combining_warps),
         .threads = abi::combining_warps * abi::warp_size,
         .blocks_y = static_cast<int>(ceil_div(program_.formats.value_dim, 4 * arguments.row_lanes)),
         .overlaps_previous = true},
        bindings.stream, {&arguments});
  }

 private:
  struct Kernels {
    Kernel decode, combine;
  };
  struct Planned {
    abi::Plan tiles;
    abi::DecodePlan lists;
  };

  std::string source() const {
    const std::string entries = attention_entry("decode", "DecodeArguments", tiles_) +
                                plain_entry("combine", "DecodeArguments", abi::combining_warps * abi::warp_size);
    return attention_source(program_, program_.score,
                            {.title = name(),
                             .tiles = tiles_,
                             .includes = {"decode/combine.cuh", "decode/kernel.cuh"},
                             .config = fmt::format("static constexpr bool parks_queries = {};\n", parks_queries_),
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

  /// How many queries can be in teams: one of every sequence, and more in small batches. Each takes scratch.
  int seats_for(const Assignment& work) const {
    constexpr std::int64_t cheap_seats = 512;
    const abi::Batch& batch = work.problem.batch;
    const Formats& formats = program_.formats;
    const int queries = std::min(work.part.queries.most, tiles_.rows / 2 / work.part.packed_heads);
    const bool may_share = formats.paged && has_tensor_cores(formats, program_.target) && batch.sequences > 1 &&
                           batch.kv.max_len >= 2 * abi::tile_keys && work.part.split > 1;
    if (!may_share) return 0;
    return static_cast<int>(
        std::min<std::int64_t>({std::int64_t{batch.sequences} * queries, abi::tokens_in(batch.q, batch.sequences),
                                std::max<std::int64_t>(batch.sequences, cheap_seats)}));
  }

  int partials_per_segment(const Assignment& work) const {
    const int group = work.part.packed_heads;
    return group * std::max(work.part.queries.most, std::min(seats_for(work), tiles_.rows / group));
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
    const auto take_list = [&](std::int64_t owners) {
      return abi::DecodeList{memory.take<abi::DecodeTile>({owners, ceil_div(batch.kv.max_len, abi::tile_keys)}),
                             memory.take<abi::i32>({owners + 1})};
    };
    abi::DecodePlan lists{memory.take<abi::DecodeTotals>({1}), take_list(batch.sequences), {}, work.part.split};
    if (const int seats = seats_for(work); seats > 0) {
      const int teams = batch.sequences / 2;
      lists.teams = {take_list(teams),
                     memory.take<abi::Team>({teams}),
                     memory.take<abi::SpanTiles>({teams, tiles.grid.key_spans.per_sequence}),
                     memory.take<abi::Membership>({batch.sequences}),
                     memory.take<abi::i32>({seats}),
                     seats};
    }
    return {tiles, lists};
  }

  /// Each part has room for two segments, and each seat for two results.
  abi::Partials lay_out_partials(const Assignment& work, Carver& workspace) const {
    const abi::Batch& batch = work.problem.batch;
    const std::int64_t partials = 2 * (std::int64_t{work.part.split} * batch.kv_heads * partials_per_segment(work) +
                                       std::int64_t{seats_for(work)} * batch.heads);
    return {workspace.take<abi::PartialWeight>({partials}),
            workspace.take<float>({partials, program_.formats.value_dim})};
  }

  const DeviceProgram& program_;
  const Tiles tiles_;
  const bool parks_queries_;
  Deferred<Kernel> list_;
  Deferred<Kernels> kernels_;
};

}  // namespace

void add_decoding(const DeviceProgram& program, ForwardKernels& kernels) {
  const Formats& formats = program.formats;
  const bool has_cp_async = program.target.instruction_set >= 80;
  // Of such wide keys, any larger stages leave an SM four warps, which Hopper's memory outruns.
  const std::size_t key_bytes = (formats.head_dim + formats.value_dim) * size_of(formats.kv_dtype);
  const bool wants_small_stages = program.target.has_hopper_family && has_tensor_cores(formats, program.target) &&
                                  key_bytes > 896 && key_bytes <= 1024 && formats.value_dim <= 256;
  for (Tiles tiles : table) {
    if (wants_small_stages && tiles.stages * tiles.columns > 64) continue;
    if (tiles.stages > 1 && !has_cp_async) continue;
    // Without cp.async, keys pass through registers, and the widest leave less room for values.
    tiles.cut_values(formats, !has_cp_async && formats.head_dim > 256 ? 128 : 256);
    const int stage = padded_tile_bytes(tiles.columns, formats.head_dim, formats.kv_dtype) +
                      padded_tile_bytes(tiles.columns, tiles.value_part, formats.kv_dtype) +
                      2 * tiles.warps * tiles.columns + 16;
    const bool is_light =
        tiles.stages > 1 && std::max(formats.head_dim, formats.value_dim) * size_of(formats.kv_dtype) <= 128;
    if (!tiles.fit(tiles.stages * stage + 16, program.target, is_light ? 12 : 8)) continue;
    // Queries wait in shared memory where registers are short, as they are sooner with more warps, if that costs no
    // block.
    const int depth = abi::padded_columns(formats.head_dim, static_cast<int>(size_of(formats.kv_dtype)));
    Tiles parking = tiles;
    const bool parks = has_tensor_cores(formats, program.target) &&
                       depth + 2 * tiles.value_part > (tiles.resident_blocks * tiles.warps > 8 ? 320 : 640) &&
                       parking.fit(abi::round_up(tiles.shared_bytes, 128) + tiles.threads() * depth, program.target,
                                   tiles.resident_blocks * tiles.warps) &&
                       parking.resident_blocks == tiles.resident_blocks;
    kernels.push_back(std::make_unique<Decoding>(program, parks ? parking : tiles, parks));
    return;
  }
}

}  // namespace maskl::cuda
