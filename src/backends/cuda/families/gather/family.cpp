// The kernels that gather: Hopper's for latent attention (MLA), and those for top-k selection.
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

void add_hopper_key_major(const DeviceProgram& program, const SharedPlanner& planner, ForwardKernels& kernels) {
  constexpr int items_bytes = 3 << 10;
  constexpr int most_held_registers = 192;
  const Formats& formats = program.formats;
  if (!program.target.has_hopper_family || formats.dtype == DType::f32) return;
  const auto has_registers_for = [&](int keys) {
    return formats.head_dim / 4 + formats.value_dim / 2 + keys * 3 / 4 <= most_held_registers;
  };
  const bool is_wide = run_keys_of(planner->selection().value()).value_or(0) > 64 && has_registers_for(128);
  Tiles tiles{.warps = 8, .rows = 128, .columns = is_wide ? 128 : 64, .stages = 0, .widest = 256, .producer_warps = 4};
  tiles.cut_values(formats, tiles.widest);
  if (!has_registers_for(tiles.columns) || !KeyMajor::suits(program, *planner, tiles)) return;
  const int stage =
      swizzled_tile_bytes(tiles.columns, formats.head_dim) + swizzled_tile_bytes(tiles.columns, formats.value_dim);
  for (tiles.stages = 3; tiles.stages > 1; --tiles.stages) {
    const int bytes = swizzled_tile_bytes(tiles.rows, formats.head_dim) + tiles.stages * stage + items_bytes;
    if (!tiles.fit(bytes, program.target)) continue;
    const double operations = 2.0 * tiles.rows * tiles.columns * std::max(formats.head_dim + formats.value_dim, 160);
    kernels.push_back(
        std::make_unique<KeyMajor>(program, planner, tiles, 1.1 * schedule::product_microseconds(operations)));
    return;
  }
}

/// Such lists name whole tiles of the kernels that do not gather, and are quickly planned for them.
bool names_whole_tiles(const schedule::Selection& selection) {
  return run_keys_of(selection).value_or(1) % abi::list_tile_keys == 0 &&
         selection.queries_per_list % abi::list_tile_keys == 0;
}

/// `member` is the kernel of one warp, whose step takes so long while it has its SM to itself.
void add_team(const DeviceProgram& program, const SharedPlanner& planner, const Tiles& member, double step,
              ForwardKernels& kernels) {
  Tiles tiles = member;
  tiles.warps = 8;
  const int result_bytes =
      (abi::round_up(tiles.value_part, 32) / 2 + 4) * abi::warp_size * static_cast<int>(sizeof(float));
  if (!planner->selection() || tiles.value_parts > 1 ||
      !tiles.fit(tiles.warps * std::max(member.shared_bytes, result_bytes), program.target))
    return;
  kernels.push_back(std::make_unique<Gathering>(program, planner, tiles,
                                                Gathering::Design{.title = "portable team",
                                                                  .include = "gather/team.cuh",
                                                                  .entry = "team",
                                                                  .is_persistent = false,
                                                                  .step_microseconds = step * tiles.warps,
                                                                  .opening_steps = 2,
                                                                  .is_invariant_choice = false,
                                                                  .is_team = true}));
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
    if (warps == 1) add_team(program, planner, *tiles, step, kernels);
    if (warps > 1 && planner->selection() && KeyMajor::suits(program, *planner, *tiles)) {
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
  if (program.formats.has_scaled_rows) {
    add_portable(program, planner, latent.has_value(), kernels);
  } else if (planner->selection() && !names_whole_tiles(*planner->selection())) {
    add_portable(program, planner, latent.has_value(), kernels);
    add_hopper_key_major(program, planner, kernels);
  }
}

void add_gathering_backward(const DeviceProgram& program, BackwardKernels& kernels) {
  const auto planner = std::make_shared<const ListPlanner>(program);
  const std::optional<schedule::Selection>& selection = planner->selection();
  if (!selection || names_whole_tiles(*selection) || (selection->is_table && !selection->differs_by_query())) return;
  using Design = ListBackward::Design;
  for (const Design design : {Design::query_major, Design::key_major, Design::hopper_key_major}) {
    if (ListBackward::tiles_for(program, *planner, design)) {
      kernels.push_back(std::make_unique<ListBackward>(program, planner, design));
    }
  }
}

}  // namespace maskl::cuda
