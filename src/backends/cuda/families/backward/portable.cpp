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
    {4,    16,  16,     1,     256},
};
// clang-format on

int bytes_of(const Tiles& tiles, const Formats& formats) {
  const int tokens = tiles.rows + tiles.columns;
  return padded_tile_bytes(tokens, formats.head_dim, formats.dtype) +
         padded_tile_bytes(tokens, tiles.value_part, formats.dtype) +
         2 * padded_tile_bytes(tiles.rows, tiles.columns, formats.dtype) + abi::statistics_bytes(tiles.columns) +
         tile_queue_bytes;
}

}  // namespace

void add_portable_backward(const DeviceProgram& program, BackwardKernels& kernels) {
  const Formats& formats = program.formats;
  if (!kernels.empty()) return;
  for (Tiles tiles : table) {
    tiles.cut_values(formats);
    if (std::max(formats.head_dim, formats.value_dim) > tiles.widest) continue;
    // Without tensor cores, large tiles would only cost registers and time to compile.
    if (!has_tensor_cores(formats, program.target) && tiles.columns > 32) continue;
    if (!tiles.fit(bytes_of(tiles, formats), program.target)) continue;
    kernels.push_back(std::make_unique<TiledBackward>(program, tiles, "portable backward", "portable/backward.cuh"));
    return;
  }
}

}  // namespace maskl::cuda
