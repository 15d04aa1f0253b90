#include "backends/cuda/families/tiles.hpp"

#include <algorithm>
#include <array>
#include <span>

#include "abi/launch.h"
#include "backends/cuda/driver/carver.hpp"
#include "core/fail.hpp"

namespace maskl::cuda {
namespace {

constexpr Family hopper = Family::hopper;
constexpr Family portable = Family::portable;

// Best first: the first row is chosen whose registers and shared memory suffice. The forward kernel, which has no
// stages to hide its waits behind, prefers a later one that keeps eight warps on an SM.
// clang-format off
constexpr Tiles forward_table[] = {
//   family    warps rows columns stages widest
    {hopper,   16,   256, 64,     4,     64},
    {hopper,   12,   192, 128,    3,     64},
    {hopper,   8,    128, 128,    3,     64},
    {hopper,   8,    128, 128,    2,     128},
    {hopper,   8,    128, 96,     2,     192},
    {hopper,   8,    128, 64,     2,     256},
    {portable, 4,    128, 128,    1,     64},
    {portable, 4,    128, 64,     1,     128},
    {portable, 8,    128, 64,     1,     256},
    {portable, 8,    128, 32,     1,     256},
    {portable, 4,    64,  32,     1,     256},
    {portable, 4,    64,  16,     1,     256},
    {portable, 2,    32,  16,     1,     256},
    {portable, 1,    16,  16,     1,     256},
};
constexpr Tiles decode_table[] = {
    {portable, 4,    64,  64,     3,     256},
    {portable, 4,    64,  64,     2,     256},
    {portable, 2,    32,  32,     3,     256},
    {portable, 2,    32,  32,     2,     256},
    {portable, 1,    16,  16,     3,     256},
    {portable, 1,    16,  16,     2,     256},
    {portable, 4,    64,  64,     1,     256},
    {portable, 2,    32,  32,     1,     256},
    {portable, 1,    16,  16,     1,     256},
};
constexpr Tiles backward_table[] = {
    {hopper,   8,    128, 128,    2,     64},
    {hopper,   8,    128, 64,     2,     128},
    {hopper,   8,    64,  64,     2,     192},
    {hopper,   8,    64,  64,     2,     256},
    {portable, 8,    128, 128,    1,     64},
    {portable, 8,    128, 64,     1,     128},
    {portable, 8,    64,  64,     1,     256},
    {portable, 8,    64,  32,     1,     256},
    {portable, 4,    32,  32,     1,     256},
    {portable, 4,    32,  16,     1,     256},
    {portable, 4,    16,  16,     1,     256},
};
// clang-format on

constexpr std::array<std::span<const Tiles>, 3> tables{forward_table, decode_table, backward_table};
constexpr std::array<const char*, 3> pass_names{"forward", "decode", "backward"};
constexpr int widest_part = 256;
constexpr int warps_that_hide_latency = 8;

// The kernels assert that these sizes hold their storage.
constexpr int queue_bytes = 1280;
constexpr int stream_bytes = 2048;

int tile_bytes(int rows, int columns, DType dtype) {
  constexpr int padding = 16;
  const auto element_bytes = static_cast<int>(size_of(dtype));
  return rows * (abi::padded_columns(columns, element_bytes) * element_bytes + padding);
}

int slab_bytes(int rows, int columns) { return rows * abi::round_up(columns, 64) * 2; }

int hopper_forward_bytes(const Tiles& tiles, const Formats& formats) {
  const int stage = slab_bytes(tiles.columns, formats.head_dim) + slab_bytes(tiles.columns, formats.value_dim) +
                    tiles.rows * abi::words_per_query * 4;
  const int output = tiles.stages_output ? slab_bytes(tiles.rows, formats.value_dim) : 0;
  return tiles.q_stages * slab_bytes(tiles.rows, formats.head_dim) + tiles.stages * stage + output + stream_bytes;
}

int hopper_backward_bytes(const Tiles& tiles) {
  // Wide dims leave room for one tile of K and V, and their weights pass through shared memory too.
  const bool is_wide = tiles.widest > 128;
  const int keys = (is_wide ? 2 : 4) * slab_bytes(tiles.rows, tiles.widest);
  const int pairs = (is_wide ? 4 : 2) * slab_bytes(tiles.rows, tiles.columns);
  const int step = 2 * slab_bytes(tiles.columns, tiles.widest) + 2 * tiles.columns * 4;
  return abi::round_up(keys + tiles.stages * step + pairs + stream_bytes / 2, 1024) + 1024;
}

int shared_bytes_of(Pass pass, const Tiles& tiles, const Formats& formats) {
  if (tiles.family == hopper) {
    return pass == Pass::forward ? hopper_forward_bytes(tiles, formats) : hopper_backward_bytes(tiles);
  }
  const auto both = [&](int rows, DType dtype) {
    return tile_bytes(rows, formats.head_dim, dtype) + tile_bytes(rows, tiles.value_part, dtype);
  };
  if (pass == Pass::forward) {
    return tile_bytes(tiles.rows, formats.head_dim, formats.dtype) + both(tiles.columns, formats.dtype) + queue_bytes;
  }
  if (pass == Pass::decode) {
    return tiles.stages * (both(tiles.columns, formats.kv_dtype) + 2 * tiles.warps * tiles.columns + 16);
  }
  return both(tiles.rows + tiles.columns, formats.dtype) + 2 * tile_bytes(tiles.rows, tiles.columns, formats.dtype) +
         2 * tiles.columns * 4 + queue_bytes;
}

bool suits(Pass pass, const Tiles& tiles, const Formats& formats, const Target& target) {
  const int wider = std::max(formats.head_dim, formats.value_dim);
  if ((pass == Pass::backward ? wider : tiles.value_part) > tiles.widest) return false;
  if (tiles.family == hopper) return target.has_hopper_family && formats.dtype != DType::f32 && wider <= widest_part;
  // Without tensor cores, large tiles would only cost registers and time to compile.
  const bool has_tensor_cores =
      formats.dtype == DType::f16 || (formats.dtype == DType::bf16 && target.instruction_set >= 80);
  if (!has_tensor_cores && pass != Pass::decode && tiles.columns > 32) return false;
  return tiles.stages == 1 || target.instruction_set >= 80;
}

bool meets(Demands demands, const Tiles& tiles) {
  // Taller tiles would mix the rows of a layout's blocks.
  if (tiles.rows > 128 && demands.has_layout) return false;
  // A fourth warpgroup hides the work between items, but its narrow steps make long rows 4% slower.
  return tiles.warps < 16 || demands.has_short_rows;
}

/// As many as shared memory holds, each with 1 KiB for the driver, and as registers hold.
int resident_blocks_of(Pass pass, const Tiles& tiles, const Formats& formats, const Target& target) {
  constexpr int reserved = 1024;
  const bool is_light = pass == Pass::decode && tiles.stages > 1 &&
                        std::max(formats.head_dim, formats.value_dim) * size_of(formats.kv_dtype) <= 128;
  const int most_warps = is_light ? 12 : 8;
  return std::max(
      std::min((target.shared_bytes + reserved) / (tiles.shared_bytes + reserved), most_warps / tiles.warps), 1);
}

}  // namespace

int Tiles::threads() const { return (warps + (family == hopper ? 4 : 0)) * abi::warp_size; }

int Tiles::plan_columns(Pass pass) const {
  return family == hopper || pass == Pass::backward ? columns : abi::tile_keys;
}

std::optional<Tiles> find_tiles(Pass pass, const Formats& formats, const Target& target, Demands demands) {
  // Without cp.async, keys pass through registers, and the widest leave decoding less room for values.
  const bool is_crowded = pass == Pass::decode && target.instruction_set < 80 && formats.head_dim > widest_part;
  std::optional<Tiles> best;
  for (Tiles tiles : tables[static_cast<std::size_t>(pass)]) {
    tiles.value_parts = static_cast<int>(ceil_div(formats.value_dim, widest_part / (is_crowded ? 2 : 1)));
    tiles.value_part =
        tiles.value_parts == 1 ? formats.value_dim : abi::round_up(formats.value_dim / tiles.value_parts, 32);
    if (!suits(pass, tiles, formats, target) || !meets(demands, tiles)) continue;
    if (tiles.family == hopper && pass == Pass::forward) {
      tiles.q_stages = std::min(tiles.stages - 1, 2);
      tiles.stages_output = true;
      tiles.stages_output = hopper_forward_bytes(tiles, formats) <= target.shared_bytes;
    }
    tiles.shared_bytes = shared_bytes_of(pass, tiles, formats);
    if (tiles.shared_bytes > target.shared_bytes) continue;
    tiles.resident_blocks = resident_blocks_of(pass, tiles, formats, target);
    const bool hides_latency = pass != Pass::forward || tiles.resident_blocks * tiles.warps >= warps_that_hide_latency;
    if (!best || hides_latency) best = tiles;
    if (hides_latency) break;
  }
  // Warps with two blocks of wide rows, or of long steps, have no registers to spare for it.
  const bool is_tight = best && pass == Pass::forward && best->rows > best->warps * abi::warp_rows &&
                        (best->value_part > 64 || best->columns > 64);
  if (is_tight && demands.has_pair_code) {
    best->columns /= 2;
    best->shared_bytes = shared_bytes_of(pass, *best, formats);
  }
  return best;
}

Tiles choose_tiles(Pass pass, const Formats& formats, const Target& target, Demands demands) {
  if (const std::optional<Tiles> tiles = find_tiles(pass, formats, target, demands)) return *tiles;
  refuse_tiles(pass, formats, target);
}

void refuse_tiles(Pass pass, const Formats& formats, const Target& target) {
  if (pass == Pass::backward && std::max(formats.head_dim, formats.value_dim) > widest_part) {
    fail(ErrorCode::unsupported, "on a GPU, the backward pass takes dims up to {}; got {} and {}", widest_part,
         formats.head_dim, formats.value_dim);
  }
  fail(ErrorCode::unsupported, "no {} kernel for {} at dims {} and {} fits in {} KiB of shared memory{}",
       pass_names[static_cast<std::size_t>(pass)], name_of(formats.dtype), formats.head_dim, formats.value_dim,
       target.shared_bytes >> 10, formats.dtype == DType::f32 ? "; f16 would" : "");
}

std::string describe(Pass pass, const Tiles& tiles) {
  const bool is_backward = pass == Pass::backward;
  return fmt::format("{} {}, {} {} x {} {}, {} warp{}, {} stage{}, {} KiB{}",
                     tiles.family == hopper ? "Hopper" : "portable", pass_names[static_cast<std::size_t>(pass)],
                     tiles.rows, is_backward ? "keys" : "queries", tiles.columns, is_backward ? "queries" : "keys",
                     tiles.warps, tiles.warps > 1 ? "s" : "", tiles.stages, tiles.stages > 1 ? "s" : "",
                     ceil_div(tiles.shared_bytes, 1024),
                     tiles.value_parts > 1 ? fmt::format(", values in {} parts", tiles.value_parts) : "");
}

std::vector<std::string> explain_tiles(const Target& target) {
  std::vector<std::string> lines{
      fmt::format("for {}, with {} KiB of shared memory a block and the instructions of sm_{}", target.arch,
                  target.shared_bytes >> 10, target.instruction_set)};
  for (const int dim : {64, 128, 256}) {
    for (const Pass pass : {Pass::forward, Pass::decode, Pass::backward}) {
      const Formats formats = Formats::of({.dtype = DType::f16, .head_dim = dim, .value_dim = dim});
      lines.push_back(fmt::format("dim {:3}: {}", dim, describe(pass, choose_tiles(pass, formats, target, {}))));
    }
  }
  return lines;
}

}  // namespace maskl::cuda
