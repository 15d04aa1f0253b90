// The kernels that gather: Hopper's for latent attention (MLA), and the portable one for top-k selection.
#include <algorithm>
#include <vector>

#include "backends/cuda/families/gather/gathering.hpp"
#include "backends/cuda/families/gather/key_major.hpp"
#include "backends/cuda/families/gather/list_backward.hpp"
#include "backends/cuda/families/gather/lists_code.hpp"
#include "backends/cuda/families/list.hpp"

namespace maskl::cuda {
namespace {

using SharedPlanner = std::shared_ptr<const ListPlanner>;

/// What one SM reads from L2 while all do.
constexpr double l2_bytes_per_microsecond = 60e3;

int notes_bytes(const Tiles& tiles) { return tiles.rows * tiles.warps * 2 + tiles.columns * 4; }

std::optional<Tiles> latent_tiles(const DeviceProgram& program) {
  // The weights, the softmax, two steps' notes, and the barriers.
  constexpr int other_bytes = 11 << 10;
  const Formats& formats = program.formats;
  const bool is_latent =
      formats.head_dim > 256 && formats.value_dim <= formats.head_dim && formats.value_dim % 128 == 0;
  if (!program.target.has_hopper_family || !is_latent || formats.dtype == DType::f32 ||
      formats.kv_dtype != formats.dtype) {
    return std::nullopt;
  }
  Tiles tiles{.warps = 8, .rows = 64, .columns = 64, .stages = 2, .widest = 512, .producer_warps = 4};
  tiles.cut_values(formats, tiles.widest);
  const bool fits = tiles.fit(3 * swizzled_tile_bytes(tiles.rows, formats.head_dim) + other_bytes, program.target);
  return fits ? std::optional(tiles) : std::nullopt;
}

std::optional<Tiles> portable_tiles(const DeviceProgram& program, int warps) {
  const Formats& formats = program.formats;
  const bool has_cp_async = program.target.instruction_set >= 80;
  Tiles tiles{
      .warps = warps, .rows = warps * abi::warp_rows, .columns = warps * abi::warp_rows, .stages = 0, .widest = 256};
  // Without cp.async, keys pass through registers, and the widest leave less room for values.
  tiles.cut_values(formats, !has_cp_async && formats.head_dim > 256 ? 128 : 256);
  const auto tile_bytes = [&](int columns) {
    const auto element_bytes = static_cast<int>(size_of(formats.kv_dtype));
    const int row_bytes = abi::padded_columns(columns, element_bytes) * element_bytes;
    const bool is_swizzled = has_tensor_cores(formats, program.target) && row_bytes % 128 == 0;
    return is_swizzled ? tiles.columns * row_bytes : padded_tile_bytes(tiles.columns, columns, formats.kv_dtype);
  };
  const int stage = tile_bytes(formats.head_dim) + tile_bytes(tiles.value_part) + notes_bytes(tiles);
  const bool is_light = has_cp_async && formats.dtype != DType::f32 && formats.head_dim + tiles.value_part <= 256;
  // More resident blocks hide more than a third stage would.
  for (tiles.stages = has_cp_async ? 2 : 1; tiles.stages > 0; --tiles.stages) {
    if (tiles.fit(abi::round_up(tiles.stages * stage, 128), program.target, is_light ? 12 : 8)) return tiles;
  }
  return std::nullopt;
}

/// Such lists name whole tiles of the kernels that do not gather, and are quickly planned for them.
bool names_whole_tiles(const schedule::Selection& selection) {
  return run_keys_of(selection).value_or(1) % abi::list_tile_keys == 0 &&
         selection.queries_per_list % abi::list_tile_keys == 0;
}

void add_portable(const DeviceProgram& program, const SharedPlanner& planner, bool has_latent,
                  ForwardKernels& kernels) {
  // How much longer mma.sync and the softmax take than wgmma alone.
  const double slowness = has_tensor_cores(program.formats, program.target) ? 3.4 : 20;
  for (const int warps : {1, 4}) {
    const std::optional<Tiles> tiles = portable_tiles(program, warps);
    if (!tiles) continue;
    const int columns = program.formats.head_dim + tiles->value_part;
    const double step = std::max(
        tiles->columns * columns * static_cast<double>(size_of(program.formats.kv_dtype)) / l2_bytes_per_microsecond,
        slowness * schedule::product_microseconds(2.0 * tiles->rows * tiles->columns * columns));
    kernels.push_back(std::make_unique<Gathering>(program, planner, *tiles,
                                                  Gathering::Design{.title = "portable gather",
                                                                    .include = "gather/portable.cuh",
                                                                    .entry = "gather",
                                                                    .is_persistent = false,
                                                                    .step_microseconds = step * tiles->resident_blocks,
                                                                    .opening_steps = 2,
                                                                    .is_invariant_choice = warps == 1 && !has_latent}));
    if (warps > 1 && KeyMajor::suits(program, *planner, *tiles)) {
      kernels.push_back(std::make_unique<KeyMajor>(program, planner, *tiles, step * tiles->resident_blocks));
    }
  }
}

}  // namespace

void add_gathering(const DeviceProgram& program, ForwardKernels& kernels) {
  const auto planner = std::make_shared<const ListPlanner>(program);
  const std::optional<Tiles> latent = latent_tiles(program);
  if (latent) {
    const double operations = 2.0 * latent->rows * latent->columns * (program.formats.head_dim + latent->value_part);
    kernels.push_back(std::make_unique<Gathering>(
        program, planner, *latent,
        Gathering::Design{.title = "Hopper latent",
                          .include = "gather/latent/kernel.cuh",
                          .entry = "latent",
                          .is_persistent = true,
                          .step_microseconds = 1.2 * schedule::product_microseconds(operations),
                          .opening_steps = 2,
                          .is_invariant_choice = true}));
  }
  if (planner->selection() && !names_whole_tiles(*planner->selection())) {
    add_portable(program, planner, latent.has_value(), kernels);
  }
}

void add_gathering_backward(const DeviceProgram& program, BackwardKernels& kernels) {
  const auto planner = std::make_shared<const ListPlanner>(program);
  if (kernels.empty() || !planner->selection() || names_whole_tiles(*planner->selection())) return;
  std::vector<const BackwardKernel*> tiled;
  for (const auto& kernel : kernels) tiled.push_back(kernel.get());
  for (const bool is_key_major : {false, true}) {
    if (const std::optional<Tiles> tiles = ListBackward::tiles_for(program, *planner, is_key_major)) {
      kernels.push_back(std::make_unique<ListBackward>(program, planner, *tiles, is_key_major, tiled));
    }
  }
}

}  // namespace maskl::cuda
