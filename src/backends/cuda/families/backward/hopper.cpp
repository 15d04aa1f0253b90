// Hopper's backward kernel: persistent blocks, TMA and wgmma.
#include <algorithm>

#include "backends/cuda/driver/tensor_map.hpp"
#include "backends/cuda/families/backward/tiled.hpp"
#include "backends/cuda/families/list.hpp"

namespace maskl::cuda {
namespace {

// Best first.
// clang-format off
constexpr Tiles table[] = {
//   warps rows columns stages widest
    {8,    128, 128,    2,     64},
    {8,    128, 64,     2,     128},
    {8,    64,  64,     2,     192},
    {8,    64,  64,     2,     256},
};
// clang-format on

int bytes_of(const Tiles& tiles) {
  // Wide dims leave room for one tile of K and V, and their weights pass through shared memory too.
  const bool is_wide = tiles.widest > 128;
  const int keys = (is_wide ? 2 : 4) * swizzled_tile_bytes(tiles.rows, tiles.widest);
  const int pairs = (is_wide ? 4 : 2) * swizzled_tile_bytes(tiles.rows, tiles.columns);
  const int step = 2 * swizzled_tile_bytes(tiles.columns, tiles.widest) + abi::statistics_bytes(tiles.columns);
  return abi::round_up(keys + tiles.stages * step + pairs + tile_stream_bytes * 5 / 8, 1024);
}

class HopperBackward final : public TiledBackward {
 public:
  HopperBackward(const DeviceProgram& program, const Tiles& tiles)
      : TiledBackward(program, tiles, "Hopper backward", "hopper/backward/kernel.cuh") {}

 private:
  bool draws_tickets() const override { return true; }

  std::int64_t complete(abi::BackwardArguments& arguments, const Tensors& tensors) const override {
    const abi::Batch& batch = arguments.batch;
    const Formats& formats = program_.formats;
    const runtime::Operands& operands = tensors.operands;
    const runtime::GradientOperands& gradients = tensors.gradients;
    arguments.q_map = tensor_map_of(clipped(operands.q, batch.q), {formats.head_dim, batch.heads, tiles_.columns});
    arguments.d_out_map =
        tensor_map_of(clipped(gradients.d_out, batch.q), {formats.value_dim, batch.heads, tiles_.columns});
    arguments.k_map = tensor_map_of(clipped(operands.k, batch.kv), {formats.head_dim, batch.kv_heads, tiles_.rows});
    arguments.v_map = tensor_map_of(clipped(operands.v, batch.kv), {formats.value_dim, batch.kv_heads, tiles_.rows});
    arguments.dk_map = tensor_map_of(gradients.dk, {formats.head_dim, batch.kv_heads, abi::warp_rows});
    arguments.dv_map = tensor_map_of(gradients.dv, {formats.value_dim, batch.kv_heads, abi::warp_rows});
    return std::min<std::int64_t>(arguments.work.items, program_.target.multiprocessors);
  }
};

}  // namespace

void add_hopper_backward(const DeviceProgram& program, BackwardKernels& kernels) {
  const Formats& formats = program.formats;
  if (!program.target.has_hopper_family || formats.dtype == DType::f32) return;
  for (Tiles tiles : table) {
    tiles.producer_warps = 4;
    tiles.cut_values(formats);
    if (std::max(formats.head_dim, formats.value_dim) > tiles.widest || !tiles.fit(bytes_of(tiles), program.target))
      continue;
    kernels.push_back(std::make_unique<HopperBackward>(program, tiles));
    return;
  }
}

}  // namespace maskl::cuda
