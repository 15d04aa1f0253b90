// The backward kernel for any GPU: a block for each item, cp.async and mma.sync.
#include <algorithm>

#include "backends/cuda/families/backward/tiled.hpp"
#include "backends/cuda/families/list.hpp"

namespace maskl::cuda {
namespace {

// Best first.
// clang-format off
constexpr Tiles table[] = {
//   warps rows columns stages widest
    {8,    128, 128,    1,     64},
    {8,    128, 64,     1,     128},
    {8,    64,  64,     1,     256},
    {8,    64,  32,     1,     256},
    {4,    32,  32,     1,     256},
    {4,    32,  16,     1,     256},
    {8,    32,  64,     1,     576},
    {8,    32,  32,     1,     576},
    {4,    16,  16,     1,     576},
};
/// For short sequences. Several blocks share an SM, and hide each other's waits for memory.
constexpr Tiles small{4, 64, 64, 1, 128};
// clang-format on

int bytes_of(const Tiles& tiles, const Formats& formats, int block_items = 1) {
  const int tokens = tiles.rows + tiles.columns;
  return padded_tile_bytes(tokens, formats.head_dim, formats.dtype) +
         padded_tile_bytes(tokens, formats.value_dim, formats.dtype) +
         2 * padded_tile_bytes(tiles.rows, tiles.columns, formats.dtype) + abi::statistics_bytes(tiles.columns) +
         block_items * tile_queue_bytes;
}

}  // namespace

void add_portable_backward(const DeviceProgram& program, BackwardKernels& kernels) {
  const Formats& formats = program.formats;
  const int dim = std::max(formats.head_dim, formats.value_dim);
  const bool is_fast = has_tensor_cores(formats, program.target);
  const bool splits_floats = formats.dtype == DType::f32 && program.target.instruction_set >= 80;
  const auto offer = [&](Tiles tiles, int most_warps, int block_items = 1) {
    tiles.cut_values(formats, tiles.widest);
    if (dim > tiles.widest || !tiles.fit(bytes_of(tiles, formats, block_items), program.target, most_warps)) return;
    const double slowdown = (is_fast ? 2.6 : (splits_floats ? 12 : 30)) * (tiles.rows > 64 ? 1 : 1.15);
    const BackwardSpeed speed{slowdown * step_product_microseconds(formats, tiles) * tiles.resident_blocks, 4};
    kernels.push_back(std::make_unique<TiledBackward>(program, tiles,
                                                      TiledBackward::Description{.title = "portable backward",
                                                                                 .include = "portable/backward.cuh",
                                                                                 .speed = speed,
                                                                                 .is_alternative = !kernels.empty(),
                                                                                 .block_items = block_items}));
  };
  // Splitting f32 takes long enough that two small blocks on an SM beat a large one.
  if (splits_floats && 2 * (bytes_of(small, formats) + 1024) <= program.target.shared_bytes) offer(small, 8);
  // Above dim 256, Hopper's kernel cannot split the keys of a few queries.
  const std::size_t enough = dim > 256 ? kernels.size() + 1 : 1;
  for (const Tiles& tiles : table) {
    // Without tensor cores, large tiles would only cost registers and time to compile.
    if (kernels.size() < enough && (is_fast || tiles.columns <= (splits_floats ? 64 : 32))) offer(tiles, 8);
  }
  if (is_fast) offer(small, dim <= 32 ? 16 : (dim <= 64 ? 12 : 8), small.warps);
}

}  // namespace maskl::cuda
