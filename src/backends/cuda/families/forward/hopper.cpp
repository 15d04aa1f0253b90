// Hopper's forward kernel: persistent blocks, TMA and wgmma.
#include <algorithm>
#include <array>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "backends/cuda/codegen/score_core.hpp"
#include "backends/cuda/driver/tensor_map.hpp"
#include "backends/cuda/families/forward/table_tile.hpp"
#include "backends/cuda/families/forward/tiled.hpp"
#include "backends/cuda/families/list.hpp"

namespace maskl::cuda {
namespace {

/// Pages of 16-bit values take longer to land, so their long rows get a stage more of them, in the output's room.
enum class Serves : std::uint8_t { all, long_paged_rows, e4m3_queries };

struct Choice {
  Tiles tiles;
  int blocks;  ///< On an SM.
  int q_stages;
  /// Measured on an H200: a step's time over what square_microseconds() expects, at dim 32 and above it, and the time
  /// that an item adds.
  double narrow_slowdown, slowdown, item_microseconds;
  Serves serves = Serves::all;
};

// A program gets all those of the least `widest` that it fits, and the first of them serves batch_invariant.
// clang-format off
constexpr Choice table[] = {
//    warps rows columns stages widest  blocks q_stages
    {{12,   192, 128,    3,     64},    1,     2,       1.25, 1.00, 1.1},
    {{16,   256, 64,     4,     64},    1,     2,       1.35, 1.08, 0.8},
    {{8,    128, 128,    3,     64},    1,     2,       1.15, 1.12, 1.2},
    {{4,    64,  128,    2,     64},    2,     2,       1.35, 1.25, 1.4},
    {{4,    64,  64,     2,     64},    3,     2,       1.45, 1.35, 1.4},
    {{8,    128, 128,    2,     128},   1,     1,       1.00, 1.00, 1.2},
    {{12,   192, 64,     2,     128},   1,     2,       1.01, 1.01, 1.2},
    {{8,    128, 128,    2,     128},   1,     1,       0.985, 0.985, 2.3, Serves::long_paged_rows},
    {{12,   192, 128,    2,     128},   1,     2,       0.92, 0.92, 1.4, Serves::e4m3_queries},
    {{4,    64,  64,     2,     128},   2,     1,       1.35, 1.35, 1.3},
    {{8,    128, 96,     2,     192},   1,     1,       1.00, 1.00, 1.4},
    {{4,    64,  32,     2,     192},   2,     1,       1.90, 1.90, 1.8},
    {{8,    128, 64,     2,     256},   1,     1,       1.00, 1.00, 1.8},
    {{4,    64,  32,     2,     256},   2,     1,       1.90, 1.90, 2.2},
};
// clang-format on

bool multiplies_e4m3(const Formats& formats) { return formats.q_dtype == DType::e4m3; }
bool widens(const Formats& formats) { return is_float8(formats.kv_dtype) && !multiplies_e4m3(formats); }

Serves special_need_of(const Formats& formats) {
  if (multiplies_e4m3(formats)) return Serves::e4m3_queries;
  return formats.paged && !is_float8(formats.kv_dtype) ? Serves::long_paged_rows : Serves::all;
}

int tile_bytes(int rows, int dim, DType dtype) { return swizzled_tile_bytes(rows, is_float8(dtype) ? dim / 2 : dim); }

/// What shared memory holds, besides the stages of K and V that `tiles` counts.
struct Buffers {
  Tiles tiles;
  int q_stages;
  int table_stages = 0;
  int table_entry_bytes = 0;
  bool stages_output = false;  ///< With room for it, the epilogue leaves its stores to TMA.
  int more_value_stages = 0;
  int key_landings = 0, value_landings = 0;  ///< Where 8-bit tiles wait to be converted, if not in their stages.

  int bytes(const Formats& formats) const {
    const int keys =
        tile_bytes(tiles.columns, formats.head_dim, formats.q_dtype) + tiles.rows * abi::words_per_query * 4;
    // Transposed, a row holds one dim of all the keys.
    const int values = multiplies_e4m3(formats) ? tile_bytes(formats.value_dim, tiles.columns, DType::e4m3)
                                                : swizzled_tile_bytes(tiles.columns, formats.value_dim);
    const int landings = key_landings * tile_bytes(tiles.columns, formats.head_dim, formats.kv_dtype) +
                         value_landings * tile_bytes(tiles.columns, formats.value_dim, formats.kv_dtype);
    const int output = stages_output ? swizzled_tile_bytes(tiles.rows, formats.value_dim) : 0;
    return q_stages * tile_bytes(tiles.rows, formats.head_dim, formats.q_dtype) + tiles.stages * keys +
           (tiles.stages + more_value_stages) * values + landings + output +
           table_stages * swizzled_tile_bytes(tiles.rows, tiles.columns * table_entry_bytes / 2) + tile_stream_bytes;
  }

  /// Whether that many blocks fit on an SM, with the output staged or not.
  bool fit(const DeviceProgram& program, int blocks) {
    return std::ranges::any_of(std::array{true, false}, [&](bool staged) {
      stages_output = staged;
      return tiles.fit(bytes(program.formats), program.target, blocks * tiles.warps) && tiles.resident_blocks == blocks;
    });
  }

  std::string config(const DeviceProgram& program) const {
    // Q in registers spares shared memory a third of the scores' reads or more, where there are registers for it.
    const int widest_held = tiles.resident_blocks > 2 ? 64 : 128;
    const bool has_core = !program.formats.dropout && tiles.resident_blocks == 1 &&
                          !is_float8(program.formats.kv_dtype) &&
                          has_score_core(program.score.graph(), program.score.program().value);
    const bool q_in_registers = tiles.warps <= 8 && tiles.widest <= 128 && program.formats.head_dim <= widest_held &&
                                (!program.has_pair_code() || has_core) && !multiplies_e4m3(program.formats);
    const bool has_coarse_layout = program.form.has_layout && program.form.layout_keys >= 64 && tiles.columns % 64 == 0;
    return fmt::format(
        "static constexpr bool q_in_registers = {};\n"
        "static constexpr bool has_coarse_layout = {};\n"
        "static constexpr u32 q_stages = {};\n"
        "static constexpr bool stages_output = {};\n"
        "static constexpr u32 table_stages = {};\n"
        "static constexpr i32 table_entry_bytes = {};\n"
        "static constexpr i32 producer_warps = {};\n"
        "static constexpr u32 value_stages = {};\n"
        "static constexpr u32 key_landings = {};\n"
        "static constexpr u32 value_landings = {};\n",
        q_in_registers, has_coarse_layout, q_stages, stages_output, table_stages, table_entry_bytes,
        tiles.producer_warps, tiles.stages + more_value_stages, key_landings, value_landings);
  }
};

/// The best that fit.
std::optional<Buffers> buffers_for(const DeviceProgram& program, const Choice& choice) {
  const Formats& formats = program.formats;
  Buffers plain{choice.tiles, choice.q_stages};
  // Two warps cannot widen as fast as two warpgroups multiply. Other shapes have no registers to spare for more.
  plain.tiles.producer_warps = widens(formats) && plain.tiles.warps == 8 ? 8 : 4;
  plain.tiles.cut_values(formats);
  std::vector<Buffers> candidates;
  const auto add = [&](int key_landings, int value_landings) -> Buffers& {
    Buffers& added = candidates.emplace_back(plain);
    added.key_landings = key_landings;
    added.value_landings = value_landings;
    return added;
  };
  if (multiplies_e4m3(formats)) {
    Buffers& deepest = add(0, 2);
    deepest.tiles.stages = 2;  // Dividing by three shows in so short a step.
    deepest.q_stages = 2;
    add(0, 2);
    add(0, 1);
  } else {
    if (widens(formats)) {
      add(2, 2);
      add(2, 1);
      add(1, 1);
    }
    add(0, 0).more_value_stages = choice.serves == Serves::long_paged_rows ? 1 : 0;
  }
  for (Buffers& buffers : candidates) {
    if (buffers.fit(program, choice.blocks)) return buffers;
  }
  return std::nullopt;
}

/// The table's stages take the room of all others beyond the fewest.
std::optional<TiledForward::WithTableTile> with_table_tile(const DeviceProgram& program, const Buffers& plain) {
  if (!program.table_tile || is_float8(program.formats.kv_dtype)) return std::nullopt;
  const ir::Graph& graph = program.score.graph();
  const auto entry_bytes =
      static_cast<int>(size_of(graph.parameters()[graph[program.table_tile->load].imm].type.dtype));
  for (const auto& [table_stages, q_stages] : {std::pair{2, plain.q_stages}, {2, 1}, {1, plain.q_stages}, {1, 1}}) {
    Buffers buffers{plain.tiles, q_stages, table_stages, entry_bytes};
    buffers.tiles.stages = 2;
    if (buffers.fit(program, plain.tiles.resident_blocks)) return {{buffers.tiles, buffers.config(program)}};
  }
  return std::nullopt;
}

/// For 128 x 128 pairs. At narrow dims the softmax takes longer than the products that should hide it.
double square_microseconds(const Formats& formats) {
  constexpr double softmax = 0.55;
  const double products = schedule::product_microseconds(2.0 * 128 * 128 * (formats.head_dim + formats.value_dim));
  if (multiplies_e4m3(formats)) return 1.2 * softmax + 0.25 * products;
  return std::max(products, softmax + 0.47 * products);
}

TiledForward::Design design_of(const DeviceProgram& program, const Choice& choice, const Buffers& buffers) {
  const Formats& formats = program.formats;
  const Tiles& tiles = choice.tiles;
  const double slowdown = formats.head_dim + formats.value_dim <= 64 ? choice.narrow_slowdown : choice.slowdown;
  const double widening = !widens(formats) ? 1 : (tiles.warps == 8 ? 1.15 : 1.5);
  const double squares = choice.blocks * tiles.rows * tiles.columns / (128.0 * 128);
  return {.title = choice.serves == Serves::long_paged_rows ? "Hopper forward for long rows" : "Hopper forward",
          .include = "hopper/forward/kernel.cuh",
          .config = buffers.config(program),
          .plan_keys = tiles.columns,
          .step_microseconds = squares * square_microseconds(formats) * slowdown * widening,
          .item_microseconds = choice.item_microseconds,
          .spares_warps = true,
          .with_table_tile = with_table_tile(program, buffers)};
}

class HopperForward final : public TiledForward {
 public:
  using TiledForward::TiledForward;

  bool draws_tickets() const override { return true; }

 private:
  void complete(const Assignment& work, abi::ForwardArguments& arguments,
                const runtime::Operands& operands) const override {
    const abi::Grid& grid = arguments.plan.grid;
    const abi::Batch& batch = grid.batch;
    const Formats& formats = program_.formats;
    constexpr int smallest_box = 8;
    const int whole_keys = formats.paged ? std::gcd(arguments.pages.page_size, grid.tile_columns) : grid.tile_columns;
    const int box_keys = whole_keys < smallest_box ? 1 : whole_keys;
    const auto element_bytes = static_cast<int>(size_of(formats.kv_dtype));
    const auto key_map = [&](const runtime::Rows& tensor, int dim) {
      // TMA cannot describe an empty tensor. Then every box lies outside the map, so any tensor will do.
      const bool is_empty = tensor.outer_count == 0 || tensor.row_count == 0 || batch.kv.max_len == 0;
      return is_empty ? tensor_map_of({operands.q.data, 1, 1}, {dim, 1, box_keys, 1, element_bytes})
                      : tensor_map_of(formats.paged ? tensor : clipped(tensor, batch.kv),
                                      {dim, batch.kv_heads, box_keys, 1, element_bytes});
    };
    arguments.q_map =
        tensor_map_of(operands.q, {formats.head_dim, batch.heads, grid.rows.size, arguments.work.heads_per_item,
                                   static_cast<int>(size_of(formats.q_dtype))});
    arguments.k_map = key_map(operands.k, formats.head_dim);
    arguments.v_map = key_map(operands.v, formats.value_dim);
    arguments.out_map = tensor_map_of(operands.out, {formats.value_dim, batch.heads, abi::warp_rows});
    arguments.box_keys = box_keys;
    arguments.pools_are_near =
        std::ranges::all_of(std::array{&operands.k, &operands.v}, [&](const runtime::Rows* pool) {
          const std::int64_t last =
              (pool->outer_count - 1) * pool->outer_stride + (pool->row_count - 1) * pool->row_stride;
          return last * element_bytes < std::int64_t{16} << 32;
        });
    if (work.part.loads_table_tile)
      describe_table(*program_.table_tile, program_.score.graph(), work.problem, program_.target, arguments);
  }
};

}  // namespace

void add_hopper_forward(const DeviceProgram& program, ForwardKernels& kernels) {
  const Formats& formats = program.formats;
  if (!program.target.has_hopper_family || formats.dtype == DType::f32 || formats.head_dim > 256) return;
  int widest = 0;
  for (const Choice& choice : table) {
    const Tiles& tiles = choice.tiles;
    if (formats.value_dim > tiles.widest || (widest != 0 && tiles.widest != widest)) continue;
    // Taller tiles would mix the rows of a layout's blocks, or of boxes, or more rows with a global query's.
    if (tiles.rows > 128 && (program.form.has_layout || program.form.has_global_queries || formats.ordered)) continue;
    // Three consumers of wide values leave the loaders too few registers for pages.
    if (tiles.rows > 128 && tiles.widest > 64 && choice.serves == Serves::all &&
        (formats.paged || is_float8(formats.kv_dtype)))
      continue;
    if (choice.serves != Serves::all && (widest == 0 || choice.serves != special_need_of(formats))) continue;
    const std::optional<Buffers> buffers = buffers_for(program, choice);
    if (!buffers) continue;
    TiledForward::Design design = design_of(program, choice, *buffers);
    design.serves_invariance = std::exchange(widest, tiles.widest) == 0;
    kernels.push_back(std::make_unique<HopperForward>(program, buffers->tiles, std::move(design)));
  }
}

}  // namespace maskl::cuda
