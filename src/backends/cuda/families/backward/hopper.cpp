// Hopper's backward kernel: persistent blocks, TMA and wgmma.
#include <algorithm>
#include <limits>

#include "backends/cuda/driver/tensor_map.hpp"
#include "backends/cuda/families/backward/tiled.hpp"
#include "backends/cuda/families/list.hpp"

namespace maskl::cuda {
namespace {

// clang-format off
//                       warps rows columns stages widest
constexpr Tiles square  {8,    128, 128,    2,     64};
constexpr Tiles narrow  {8,    128, 64,     2,     128};
constexpr Tiles deep    {8,    128, 64,     2,     192};
constexpr Tiles wide    {8,    64,  64,     2,     256};
// clang-format on

int bytes_of(const Tiles& tiles, int dim) {
  // Dims above 128 leave room for one tile of K and V. With 64 keys, the weights pass through shared memory too.
  const int value_dim = tiles.widest == deep.widest ? narrow.widest : dim;
  const auto both = [&](int rows) { return swizzled_tile_bytes(rows, dim) + swizzled_tile_bytes(rows, value_dim); };
  const int keys = (dim > narrow.widest ? 1 : 2) * both(tiles.rows);
  const int pairs = (tiles.rows == wide.rows ? 4 : 2) * swizzled_tile_bytes(tiles.rows, tiles.columns);
  const int step = both(tiles.columns) + abi::statistics_bytes(tiles.columns);
  return abi::round_up(keys + tiles.stages * step + pairs + tile_stream_bytes * 11 / 16, 1024);
}

BackwardSpeed speed_of(const Tiles& tiles, const Formats& formats) {
  const double products = step_product_microseconds(formats, tiles);
  constexpr double item_microseconds = 2;
  if (tiles.rows == wide.rows) return {2.1 * products, item_microseconds};
  if (tiles.widest == deep.widest) return {1.55 * products, item_microseconds};
  return {0.3 + 1.1 * products, item_microseconds};
}

/// A narrow kernel gives what shared memory it has left to a table of 16-bit floats. That may not be a whole step's.
int table_queries_of(const DeviceProgram& program, const Tiles& tiles) {
  constexpr int least = 32, swizzled_rows = 8;
  if (!program.table_tile || tiles.widest > narrow.widest) return 0;
  const ir::Graph& graph = program.score.graph();
  if (size_of(graph.parameters()[graph[program.table_tile->load].imm].type.dtype) != 2) return 0;
  const int fitting = (program.target.shared_bytes - tiles.shared_bytes) / swizzled_tile_bytes(1, tiles.rows);
  return fitting < least ? 0 : std::min(fitting / swizzled_rows * swizzled_rows, tiles.columns);
}

class HopperBackward final : public TiledBackward {
 public:
  using TiledBackward::TiledBackward;

 private:
  bool is_persistent() const override { return true; }
  /// Each turn holds the loader up, while the passes cost a block of queries the same however many keep it.
  int most_keepers_by_turns(bool deterministic) const override {
    return deterministic || description_.key_sweeps > 0 ? std::numeric_limits<int>::max() : 6;
  }

  void complete(abi::BackwardArguments& arguments, const Tensors& tensors) const override {
    const abi::Batch& batch = arguments.batch;
    const Formats& formats = program_.formats;
    const runtime::Operands& operands = tensors.operands;
    const runtime::GradientOperands& gradients = tensors.gradients;
    arguments.q_map = tensor_map_of(clipped(operands.q, batch.q), {formats.head_dim, batch.heads, tiles_.columns});
    arguments.d_out_map =
        tensor_map_of(clipped(gradients.d_out, batch.q), {formats.value_dim, batch.heads, tiles_.columns});
    arguments.k_map = tensor_map_of(clipped(operands.k, batch.kv), {formats.head_dim, batch.kv_heads, tiles_.rows});
    arguments.v_map = tensor_map_of(clipped(operands.v, batch.kv), {formats.value_dim, batch.kv_heads, tiles_.rows});
    const int part_heads = batch.kv_heads * arguments.parts;
    arguments.dk_map =
        tensor_map_of(parts_of(arguments, arguments.dk_parts), {formats.head_dim, part_heads, abi::warp_rows});
    arguments.dv_map =
        tensor_map_of(parts_of(arguments, arguments.dv_parts), {formats.value_dim, part_heads, abi::warp_rows});
  }
};

/// Up to dim 128, each warpgroup has its own items and storage. The stages are slabs, as many as there is room for.
void offer_sweeps(const DeviceProgram& program, BackwardKernels& kernels) {
  constexpr int tokens = 64, most_stages = 16;
  const Formats& formats = program.formats;
  const int dim = std::max(formats.head_dim, formats.value_dim);
  const bool is_narrow = dim <= narrow.widest;
  const int slab_bytes = swizzled_tile_bytes(tokens, 1);
  const int other_bytes = swizzled_tile_bytes(tokens, formats.head_dim) +
                          swizzled_tile_bytes(tokens, formats.value_dim) + slab_bytes + 3 * 1024;
  const int stages = is_narrow ? 8 : std::min((program.target.shared_bytes - other_bytes) / slab_bytes, most_stages);
  const int teams = is_narrow ? 2 : 1;
  Tiles tiles{8, tokens, tokens, stages, dim, 4};
  tiles.cut_values(formats, dim);
  if (stages <= ceil_div(dim, tokens) || !tiles.fit(teams * (other_bytes + stages * slab_bytes), program.target))
    return;
  const double products = step_product_microseconds(formats, tiles);
  const BackwardSpeed speed = is_narrow ? BackwardSpeed{0.5 + 1.7 * products, 3, 0.5 + 1.4 * products}
                                        : BackwardSpeed{0.8 * products, 2, 0.95 * products};
  kernels.push_back(
      std::make_unique<HopperBackward>(program, tiles,
                                       TiledBackward::Description{.title = "Hopper backward in sweeps",
                                                                  .include = "hopper/backward/sweeps/kernel.cuh",
                                                                  .speed = speed,
                                                                  .is_alternative = !kernels.empty(),
                                                                  .key_sweeps = is_narrow ? 1 : 2,
                                                                  .teams = teams}));
}

}  // namespace

void add_hopper_backward(const DeviceProgram& program, BackwardKernels& kernels) {
  const Formats& formats = program.formats;
  if (!program.target.has_hopper_family || formats.dtype == DType::f32) return;
  const int dim = std::max(formats.head_dim, formats.value_dim);
  const auto offer = [&](Tiles tiles) {
    tiles.producer_warps = 4;
    tiles.cut_values(formats);
    if (dim > tiles.widest || !tiles.fit(bytes_of(tiles, dim), program.target)) return;
    // Other masks gain about 1%, and the extra code can cost their loop more than that in its choice of registers.
    const bool halves_items = program.form.has_short_rows && tiles.widest <= narrow.widest && !formats.ordered;
    kernels.push_back(std::make_unique<HopperBackward>(
        program, tiles,
        TiledBackward::Description{.title = tiles.rows == wide.rows ? "Hopper wide backward" : "Hopper backward",
                                   .include = "hopper/backward/kernel.cuh",
                                   .speed = speed_of(tiles, formats),
                                   .is_alternative = !kernels.empty(),
                                   .can_omit_turns = true,
                                   .halves_items = halves_items,
                                   .table_queries = table_queries_of(program, tiles)}));
  };
  offer(square);
  offer(narrow);
  if (dim > narrow.widest && formats.value_dim <= narrow.widest) offer(deep);
  const bool is_fine = program.form.has_layout && program.form.layout_keys < narrow.rows;
  if (kernels.empty() || (dim > narrow.widest && is_fine)) offer(wide);
  if (formats.ordered) return;
  if ((dim <= narrow.widest && is_fine) || dim > wide.widest) offer_sweeps(program, kernels);
}

}  // namespace maskl::cuda
