#include "density.hpp"

#include <algorithm>

namespace masklc {
namespace {

using maskl::Block;
using maskl::BlockMask;

/// A rectangle of one plane.
struct Cell {
  Plane plane;
  Extent corner, size;

  double area() const { return static_cast<double>(size.rows * size.columns); }
};

/// Counts a cell's kept pairs, by posing it as a small problem whose offsets lie there. The names that would notice
/// become parameters, which hold the whole problem's values.
class Magnifier {
 public:
  explicit Magnifier(const Call& call) : call_(call) {
    maskl::Source source = call.problem.program.attention.source();
    for (const auto& [name, value] : wholes_of(0)) {
      source.mask = renamed(source.mask, name, stand_in(name));
      source.score = renamed(source.score, name, stand_in(name));
    }
    attention_ = maskl::compile(source);
  }

  std::int64_t kept(const Cell& cell) const {
    const Sizes& sizes = call_.problem.sizes;
    const Extent origin = call_.problem.origin(cell.plane.sequence);
    const auto rows = [&](std::int64_t heads, std::int64_t length, std::int64_t dim) {
      return maskl::Tensor::view(nullptr, call_.dtype, call_.device, {cell.plane.sequence + 1, heads, length, dim});
    };
    maskl::Inputs inputs{.q = rows(sizes.heads, cell.size.rows, sizes.head_dim),
                         .k = rows(sizes.kv_heads, cell.size.columns, sizes.head_dim),
                         .v = rows(sizes.kv_heads, cell.size.columns, sizes.value_dim),
                         .params = call_.inputs.params,
                         .q_offset = origin.rows + cell.corner.rows,
                         .kv_offset = origin.columns + cell.corner.columns};
    for (const auto& [name, value] : wholes_of(cell.plane.sequence)) {
      if (type_by_use(*attention_, stand_in(name))) inputs.params.push_back({stand_in(name), value});
    }
    const BlockMask pairs =
        attention_->block_mask(inputs, {.block_rows = 1, .block_columns = 1, .threads = 1, .trust_reads = true});
    return std::ranges::count(blocks_of(pairs, cell.plane), Block::full);
  }

 private:
  static std::string stand_in(const std::string& name) { return name + "_of_the_whole"; }

  maskl::Params wholes_of(std::int64_t sequence) const {
    const Sizes& sizes = call_.problem.sizes;
    const Extent lengths = sizes.lengths(sequence), origin = call_.problem.origin(sequence);
    const Extent before = sizes.tokens_before(sequence);
    return {{"q_len", lengths.rows},
            {"kv_len", lengths.columns},
            {"q_offset", origin.rows},
            {"kv_offset", origin.columns},
            {"q_start", sizes.queries.layout == Layout::packed ? before.rows : 0},
            {"kv_start", sizes.keys.layout == Layout::packed ? before.columns : 0}};
  }

  const Call& call_;
  std::optional<maskl::Attention> attention_;
};

/// Fewer where counting one cell costs that of many planes.
std::int64_t samples_for(const BlockMask& mask) {
  return std::clamp<std::int64_t>(4096 / (mask.batch * mask.heads), 32, 256);
}

}  // namespace

std::span<const Block> blocks_of(const BlockMask& mask, Plane plane) {
  const std::int64_t stored = plane.sequence % mask.batch * mask.heads + plane.head % mask.heads;
  return std::span(mask.blocks).subspan(stored * mask.rows * mask.columns, mask.rows * mask.columns);
}

Density density_of(const Call& call, const BlockMask& mask, Extent cell, std::optional<Plane> plane) {
  const std::span<const Block> blocks = plane ? blocks_of(mask, *plane) : std::span(mask.blocks);
  const auto cell_at = [&](std::int64_t index) {
    const std::int64_t stored = index / (mask.rows * mask.columns);
    const Plane own = plane.value_or(Plane{stored / mask.heads, stored % mask.heads});
    const Extent corner{index / mask.columns % mask.rows * cell.rows, index % mask.columns * cell.columns};
    const Extent lengths = call.problem.sizes.lengths(own.sequence);
    return Cell{
        own,
        corner,
        {std::min(cell.rows, lengths.rows - corner.rows), std::min(cell.columns, lengths.columns - corner.columns)}};
  };
  double full_area = 0, partial_area = 0;
  std::int64_t partial_count = 0;
  for (std::int64_t index = 0; index < std::ssize(blocks); ++index) {
    if (blocks[index] == Block::empty) continue;
    (blocks[index] == Block::full ? full_area : partial_area) += cell_at(index).area();
    partial_count += blocks[index] == Block::partial ? 1 : 0;
  }
  if (partial_count == 0) return {.visited_pairs = full_area, .kept_pairs = full_area};

  // One cell at random from each of so many equal runs of the partial ones.
  const std::int64_t runs = std::min(samples_for(mask), partial_count);
  const Magnifier magnifier(call);
  double kept = 0, area = 0;
  std::int64_t index = -1, seen = 0;
  for (std::int64_t run = 0; run < runs; ++run) {
    const std::int64_t first = run * partial_count / runs, end = (run + 1) * partial_count / runs;
    const auto chosen = first + static_cast<std::int64_t>(random_bits(0, run) % (end - first));
    while (seen <= chosen) seen += blocks[++index] == Block::partial ? 1 : 0;
    kept += static_cast<double>(magnifier.kept(cell_at(index)));
    area += cell_at(index).area();
  }
  return {full_area + partial_area, full_area + partial_area * kept / area, kept / area, runs == partial_count};
}

}  // namespace masklc
