// Hopper's forward kernel: persistent blocks, TMA and wgmma.
#include <algorithm>
#include <numeric>

#include "backends/cuda/driver/tensor_map.hpp"
#include "backends/cuda/families/forward/tiled.hpp"
#include "backends/cuda/families/list.hpp"

namespace maskl::cuda {
namespace {

// Best first.
// clang-format off
constexpr Tiles table[] = {
//   warps rows columns stages widest
    {16,   256, 64,     4,     64},
    {12,   192, 128,    3,     64},
    {8,    128, 128,    3,     64},
    {8,    128, 128,    2,     128},
    {8,    128, 96,     2,     192},
    {8,    128, 64,     2,     256},
};
// clang-format on

int q_stages_of(const Tiles& tiles) { return std::min(tiles.stages - 1, 2); }

int bytes_of(const Tiles& tiles, const Formats& formats, bool stages_output) {
  const int stage = swizzled_tile_bytes(tiles.columns, formats.head_dim) +
                    swizzled_tile_bytes(tiles.columns, formats.value_dim) + tiles.rows * abi::words_per_query * 4;
  const int output = stages_output ? swizzled_tile_bytes(tiles.rows, formats.value_dim) : 0;
  return q_stages_of(tiles) * swizzled_tile_bytes(tiles.rows, formats.head_dim) + tiles.stages * stage + output +
         tile_stream_bytes;
}

bool suits(const schedule::MaskForm& form, const Tiles& tiles) {
  // Taller tiles would mix the rows of a layout's blocks.
  if (tiles.rows > 128 && form.has_layout) return false;
  // A fourth warpgroup hides the work between items, but its narrow steps make long rows 4% slower.
  return tiles.warps < 16 || form.has_short_rows;
}

TiledForward::Design design_of(const DeviceProgram& program, const Tiles& tiles, bool stages_output) {
  const Formats& formats = program.formats;
  // Q in registers spares shared memory a third of the scores' reads, where there are registers for it.
  const bool q_in_registers =
      tiles.warps == 8 && tiles.widest <= 128 && formats.head_dim <= 128 && !program.has_pair_code();
  return {.title = "Hopper forward",
          .include = "hopper/forward/kernel.cuh",
          .config = fmt::format("static constexpr bool q_in_registers = {};\n"
                                "static constexpr u32 q_stages = {};\n"
                                "static constexpr bool stages_output = {};\n",
                                q_in_registers, q_stages_of(tiles), stages_output),
          .plan_keys = tiles.columns,
          .step_microseconds =
              schedule::product_microseconds(2.0 * tiles.rows * tiles.columns * (formats.head_dim + formats.value_dim)),
          .item_microseconds = 1};
}

class HopperForward final : public TiledForward {
 public:
  using TiledForward::TiledForward;

  bool draws_tickets() const override { return true; }

 private:
  std::int64_t complete(abi::ForwardArguments& arguments, const runtime::Operands& operands) const override {
    const abi::Grid& grid = arguments.plan.grid;
    const abi::Batch& batch = grid.batch;
    const Formats& formats = program_.formats;
    const int box_keys = formats.paged ? std::gcd(arguments.pages.page_size, grid.tile_columns) : grid.tile_columns;
    const auto element_bytes = static_cast<int>(size_of(formats.kv_dtype));
    const auto key_map = [&](const runtime::Rows& tensor, int dim) {
      // TMA cannot describe an empty tensor. Then every box lies outside the map, so any tensor will do.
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
    return std::min<std::int64_t>(arguments.work.items, program_.target.multiprocessors);
  }
};

}  // namespace

void add_hopper_forward(const DeviceProgram& program, ForwardKernels& kernels) {
  const Formats& formats = program.formats;
  if (!program.target.has_hopper_family || formats.dtype == DType::f32 || formats.head_dim > 256) return;
  for (Tiles tiles : table) {
    if (formats.value_dim > tiles.widest || !suits(program.form, tiles)) continue;
    tiles.producer_warps = 4;
    tiles.cut_values(formats);
    // With room for it, the epilogue leaves its stores to TMA.
    const bool stages_output = bytes_of(tiles, formats, true) <= program.target.shared_bytes;
    if (!tiles.fit(bytes_of(tiles, formats, stages_output), program.target)) continue;
    kernels.push_back(std::make_unique<HopperForward>(program, tiles, design_of(program, tiles, stages_output)));
    return;
  }
}

}  // namespace maskl::cuda
