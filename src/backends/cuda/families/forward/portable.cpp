// The forward kernel for any GPU: a block for each item, cp.async and mma.sync.
#include <optional>

#include "backends/cuda/families/forward/tiled.hpp"
#include "backends/cuda/families/list.hpp"

namespace maskl::cuda {
namespace {

// Best first.
// clang-format off
constexpr Tiles table[] = {
//   warps rows columns stages widest
    {4,    128, 128,    1,     64},
    {4,    128, 64,     1,     128},
    {8,    128, 64,     1,     256},
    {8,    128, 32,     1,     256},
    {4,    64,  32,     1,     256},
    {4,    64,  16,     1,     256},
    {2,    32,  16,     1,     256},
    {1,    16,  16,     1,     256},
};
// clang-format on

int bytes_of(const Tiles& tiles, const Formats& formats) {
  return padded_tile_bytes(tiles.rows + tiles.columns, formats.head_dim, formats.dtype) +
         padded_tile_bytes(tiles.columns, tiles.value_part, formats.dtype) + tile_queue_bytes;
}

bool has_registers_for(const Tiles& tiles, const Formats& formats, const Target& target) {
  if (tiles.value_part > tiles.widest) return false;
  if (has_tensor_cores(formats, target) || tiles.columns <= 32) return true;
  // The halves of split floats take registers too. Plain multiply-adds gain nothing from large tiles.
  return formats.dtype == DType::f32 && target.instruction_set >= 80 && tiles.columns == 64 &&
         2 * tiles.value_part <= tiles.widest;
}

/// The first that fit. With no stages to hide its waits behind, the kernel prefers a later one that keeps eight warps
/// on an SM.
std::optional<Tiles> best_tiles(const Formats& formats, const Target& target) {
  constexpr int warps_that_hide_latency = 8;
  std::optional<Tiles> best;
  for (Tiles tiles : table) {
    tiles.cut_values(formats);
    if (!has_registers_for(tiles, formats, target)) continue;
    if (!tiles.fit(bytes_of(tiles, formats), target)) continue;
    if (tiles.resident_blocks * tiles.warps >= warps_that_hide_latency) return tiles;
    if (!best) best = tiles;
  }
  return best;
}

/// Floats are split for the tensor cores. Q's are split once, if keeping them costs no block its place.
bool make_room_to_split_queries(Tiles& tiles, const Formats& formats, const Target& target) {
  if (formats.dtype != DType::f32 || target.instruction_set < 80 || formats.head_dim <= 16) return false;
  Tiles larger = tiles;
  const int bytes = tiles.shared_bytes + padded_tile_bytes(tiles.rows, formats.head_dim, formats.dtype);
  if (!larger.fit(bytes, target) || larger.resident_blocks < tiles.resident_blocks) return false;
  tiles = larger;
  return true;
}

}  // namespace

void add_portable_forward(const DeviceProgram& program, ForwardKernels& kernels) {
  const Formats& formats = program.formats;
  std::optional<Tiles> tiles = best_tiles(formats, program.target);
  if (!kernels.empty() || !tiles) return;
  // Warps with two blocks of wide rows, or of long steps, have no registers to spare for a score or dropout. Split
  // floats have none for long steps.
  const bool is_tight = tiles->rows > tiles->warps * abi::warp_rows && (tiles->value_part > 64 || tiles->columns > 64);
  const bool is_tight_f32 = formats.dtype == DType::f32 && tiles->columns == 64;
  if ((is_tight && program.has_pair_code()) || is_tight_f32) {
    tiles->columns /= 2;
    tiles->shared_bytes = bytes_of(*tiles, formats);
  }
  const bool splits_queries = make_room_to_split_queries(*tiles, formats, program.target);
  const double operations = 2.0 * tiles->rows * abi::tile_keys * (formats.head_dim + tiles->value_part);
  const double slowdown = has_tensor_cores(formats, program.target) ? 2 : 8;
  kernels.push_back(std::make_unique<TiledForward>(
      program, *tiles,
      TiledForward::Design{
          .title = "portable forward",
          .include = "portable/forward.cuh",
          .config = fmt::format("static constexpr bool splits_queries = {};\n", splits_queries),
          .plan_keys = abi::tile_keys,
          .step_microseconds = slowdown * tiles->resident_blocks * schedule::product_microseconds(operations),
          .item_microseconds = 3}));
}

}  // namespace maskl::cuda
