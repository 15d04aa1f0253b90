// The tile sizes of one kernel, and the shared memory that tiles take.
#pragma once

#include <string>
#include <string_view>

#include "abi/launch.h"
#include "backends/cuda/codegen/formats.hpp"
#include "backends/cuda/driver/target.hpp"

namespace maskl::cuda {

/// kernels/ sees these in its Config.
struct Tiles {
  int warps;    ///< That compute.
  int rows;     ///< That a block owns: queries, or in the backward pass keys.
  int columns;  ///< That it takes at a step.
  int stages;
  int widest;  ///< The dim that registers have room for: of values, or in the backward pass of keys too.

  int producer_warps = 0;
  int value_part = 0;  ///< Wider values are cut into parts, each of which computes the scores again.
  int value_parts = 1;
  int shared_bytes = 0;
  int resident_blocks = 1;  ///< On one SM.

  int threads() const { return (warps + producer_warps) * abi::warp_size; }
  void cut_values(const Formats& formats, int widest_part = 256);
  /// Sets shared_bytes, and resident_blocks to what shared memory and `most_warps` allow. False if no block fits.
  bool fit(int bytes, const Target& target, int most_warps = 8);
};

// The kernels assert that the sizes made of these hold their storage.
constexpr int tile_queue_bytes = 1280;
constexpr int tile_stream_bytes = 2048;
/// Of a portable kernel's tile, whose rows are padded.
int padded_tile_bytes(int rows, int columns, DType dtype);
/// Of one of Hopper's, in whole slabs.
int swizzled_tile_bytes(int rows, int columns);

bool has_tensor_cores(const Formats& formats, const Target& target);

/// As "Hopper forward, 128 queries x 128 keys, 8 warps, 2 stages, 198 KiB".
std::string describe(std::string_view kernel, const Tiles& tiles, bool rows_are_keys = false);

}  // namespace maskl::cuda
