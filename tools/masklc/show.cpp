// The show command. It draws from a block mask, so a million tokens need no dense one.
#include <algorithm>
#include <bit>
#include <span>

#include "commands.hpp"
#include "console.hpp"
#include "density.hpp"
#include "failure.hpp"
#include "files.hpp"
#include "numbers.hpp"
#include "parallel.hpp"
#include "picture.hpp"

namespace masklc {
namespace {

using maskl::Block;
using maskl::BlockMask;

/// One plane of a block mask, with an estimate of how much its partial cells keep.
class Cells {
 public:
  Cells(const BlockMask& mask, Plane plane, double partial_share)
      : blocks_(blocks_of(mask, plane)), grid_{mask.rows, mask.columns}, partial_share_(partial_share) {}

  Picture draw(Extent size) const {
    Picture picture{size, std::vector<float>(size.rows * size.columns)};
    in_parallel(size.rows, 1, [&](std::int64_t y, std::int64_t) {
      const auto [top, bottom] = cells_under(y, size.rows, grid_.rows);
      for (std::int64_t x = 0; x < size.columns; ++x) {
        const auto [left, right] = cells_under(x, size.columns, grid_.columns);
        double sum = 0;
        for (std::int64_t row = top; row < bottom; ++row) {
          for (const Block block : blocks_.subspan(row * grid_.columns + left, right - left)) sum += share_of(block);
        }
        const double share = sum / area_of({bottom - top, right - left});
        picture.shares[y * size.columns + x] = static_cast<float>(share < 1 ? std::min(share, 0.999) : 1);
      }
    });
    return picture;
  }

 private:
  static double area_of(Extent size) { return static_cast<double>(size.rows * size.columns); }

  static std::pair<std::int64_t, std::int64_t> cells_under(std::int64_t pixel, std::int64_t pixels,
                                                           std::int64_t cells) {
    const std::int64_t first = pixel * cells / pixels;
    return {first, std::max(first + 1, (pixel + 1) * cells / pixels)};
  }

  double share_of(Block block) const { return block == Block::partial ? partial_share_ : block == Block::full ? 1 : 0; }

  std::span<const Block> blocks_;
  Extent grid_;
  double partial_share_;
};

/// Single pairs for short sequences, then coarser, up to the tiles themselves.
std::int64_t cell_side(std::int64_t length, std::int64_t tile_side) {
  constexpr std::int64_t most_cells = 2048;
  const std::uint64_t least = (length + most_cells - 1) / most_cells;
  return std::min(static_cast<std::int64_t>(std::bit_ceil(least)), tile_side);
}

/// In proportion to the lengths, though never a sliver. A short sequence gets the same whole number of pixels for
/// each token. A terminal's characters are twice as tall as they are wide.
Extent picture_size(const Sizes& sizes, const Options& options) {
  const bool in_terminal = options.output.empty();
  const std::int64_t longest = std::max(sizes.q_len, sizes.kv_len), aspect = in_terminal ? 2 : 1;
  const std::int64_t side = options.size.value_or(in_terminal ? 64 : 512) / aspect;
  const auto pixels = [&](std::int64_t length) {
    if (longest <= side) return length * (in_terminal ? 1 : side / longest);
    return std::max(side * length / longest, in_terminal ? std::min(length, side / 4) : side / 4);
  };
  const std::int64_t columns = pixels(sizes.kv_len) * aspect;
  return {pixels(sizes.q_len), columns};
}

}  // namespace

Report show(const Options& options) {
  Sizes sizes = sizes_of(options);
  if (!options.batch) sizes.batch = options.sequence + 1;
  if (!options.heads && !options.kv_heads) sizes.heads = sizes.kv_heads = options.head + 1;
  if (options.sequence >= sizes.batch || options.head >= sizes.heads) {
    fail<UsageError>("--sequence and --head count from 0, and must be less than --batch and --heads");
  }
  if (sizes.q_len == 0 || sizes.kv_len == 0) fail<UsageError>("there is nothing to show at length 0");
  if (!options.output.empty() && !lower_case(options.output).ends_with(".png")) {
    fail<UsageError>("show writes PNG, so -o should end in .png; 'masklc eval' writes .npy");
  }
  const Problem problem(options, sizes);
  return on_device(options, [&](maskl::Device device) {
    const Call call(problem, device);
    const BlockMask tiles = call.block_mask(options.block);
    const Extent cell{cell_side(sizes.q_len, options.block.rows), cell_side(sizes.kv_len, options.block.columns)};
    const BlockMask finer = cell == options.block ? BlockMask{} : call.block_mask(cell);
    const Progress progress("drawing");
    const BlockMask& cells = cell == options.block ? tiles : finer;
    const Plane shown{options.sequence, options.head};
    const Density kept = density_of(call, cells, cell, shown);
    const Picture picture = Cells(cells, shown, kept.partial_share).draw(picture_size(sizes, options));

    Report report;
    if (options.output.empty()) {
      report.text = as_text(picture);
    } else {
      write_file(options.output, as_png(picture));
    }
    const std::span<const Block> plane = blocks_of(tiles, shown);
    const double density = kept.kept_pairs / static_cast<double>(sizes.q_len * sizes.kv_len);
    const double skipped =
        static_cast<double>(std::ranges::count(plane, Block::empty)) / static_cast<double>(plane.size());
    report.line("shown", "{} queries down, {} keys across, for b = {}, h = {}", sizes.q_len, sizes.kv_len,
                options.sequence, options.head);
    report.line("density", "{}{}", percent(density), kept.is_exact ? "" : " (partial tiles sampled)");
    report.line("skipped", "{} of the {} x {} tiles", percent(skipped), options.block.rows, options.block.columns);
    report.set("density", density);
    report.set("density_is_exact", kept.is_exact);
    report.set("tiles_skipped", skipped);
    return report;
  });
}

}  // namespace masklc
