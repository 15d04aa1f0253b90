#include "backends/cuda/families/tiles.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "backends/cuda/driver/carver.hpp"

namespace maskl::cuda {

void Tiles::cut_values(const Formats& formats, int widest_part) {
  value_parts = static_cast<int>(ceil_div(formats.value_dim, widest_part));
  value_part = value_parts == 1 ? formats.value_dim : abi::round_up(formats.value_dim / value_parts, 32);
}

bool Tiles::fit(int bytes, const Target& target, int most_warps) {
  constexpr int for_the_driver = 1024;
  shared_bytes = bytes;
  resident_blocks =
      std::max(std::min((target.shared_bytes + for_the_driver) / (bytes + for_the_driver), most_warps / warps), 1);
  return bytes <= target.shared_bytes;
}

int padded_tile_bytes(int rows, int columns, DType dtype) {
  constexpr int padding = 16;
  const auto element_bytes = static_cast<int>(size_of(dtype));
  return rows * (abi::padded_columns(columns, element_bytes) * element_bytes + padding);
}

int swizzled_tile_bytes(int rows, int columns) { return rows * abi::round_up(columns, 64) * 2; }

bool has_tensor_cores(const Formats& formats, const Target& target) {
  return formats.dtype == DType::f16 || (formats.dtype == DType::bf16 && target.instruction_set >= 80);
}

std::string describe(std::string_view kernel, const Tiles& tiles, bool rows_are_keys) {
  return fmt::format("{}, {} {} x {} {}, {} warp{}, {} stage{}, {} KiB{}", kernel, tiles.rows,
                     rows_are_keys ? "keys" : "queries", tiles.columns, rows_are_keys ? "queries" : "keys", tiles.warps,
                     tiles.warps > 1 ? "s" : "", tiles.stages, tiles.stages > 1 ? "s" : "",
                     ceil_div(tiles.shared_bytes, 1024),
                     tiles.value_parts > 1 ? fmt::format(", values in {} parts", tiles.value_parts) : "");
}

}  // namespace maskl::cuda
