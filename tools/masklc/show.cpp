// The show command. It draws from a block mask, so a million tokens need no dense one.
#include <algorithm>
#include <bit>
#include <span>

#include "commands.hpp"
#include "console.hpp"
#include "failure.hpp"
#include "files.hpp"
#include "numbers.hpp"
#include "parallel.hpp"
#include "picture.hpp"
#include "problem.hpp"

namespace masklc {
namespace {

using maskl::Block;
using maskl::BlockMask;

/// The blocks of the sequence and head that are shown.
std::span<const Block> plane_of(const BlockMask& mask, const Options& options) {
  const std::int64_t plane = options.sequence % mask.batch * mask.heads + options.head % mask.heads;
  return std::span(mask.blocks).subspan(plane * mask.rows * mask.columns, mask.rows * mask.columns);
}

/// Counts kept pairs in a rectangle of the mask, by posing it as a small problem whose offsets lie there. The names
/// that would notice become parameters, which hold the whole problem's values.
class Magnifier {
 public:
  explicit Magnifier(const Call& call)
      : call_(call), origin_(call.problem.origin(call.problem.options.sequence)), inputs_(call.inputs) {
    const Sizes& sizes = call.problem.sizes;
    maskl::Source source = call.problem.program.attention.source();
    const maskl::Params wholes{
        {"q_len", sizes.q_len}, {"kv_len", sizes.kv_len}, {"q_offset", origin_.rows}, {"kv_offset", origin_.columns}};
    for (const auto& [name, value] : wholes) {
      source.mask = renamed(source.mask, name, stand_in(name));
      source.score = renamed(source.score, name, stand_in(name));
    }
    attention_ = maskl::compile(source);
    for (const auto& [name, value] : wholes) {
      if (type_by_use(*attention_, stand_in(name))) inputs_.params.push_back({stand_in(name), value});
    }
  }

  std::int64_t kept(Extent corner, Extent size) {
    inputs_.q_offset = origin_.rows + corner.rows;
    inputs_.kv_offset = origin_.columns + corner.columns;
    inputs_.q.shape[2] = size.rows;
    inputs_.k.shape[2] = inputs_.v.shape[2] = size.columns;
    const BlockMask pairs =
        attention_->block_mask(inputs_, {.block_rows = 1, .block_columns = 1, .threads = 1, .trust_reads = true});
    return std::ranges::count(plane_of(pairs, call_.problem.options), Block::full);
  }

 private:
  static std::string stand_in(const std::string& name) { return name + "_of_the_whole"; }

  const Call& call_;
  Extent origin_;
  maskl::Inputs inputs_;
  std::optional<maskl::Attention> attention_;
};

/// One plane of a block mask, with an estimate of how much its partial cells keep.
class Cells {
 public:
  Cells(const Call& call, const BlockMask& mask, Extent cell)
      : blocks_(plane_of(mask, call.problem.options)),
        grid_{mask.rows, mask.columns},
        cell_(cell),
        lengths_{call.problem.sizes.q_len, call.problem.sizes.kv_len},
        partial_count_(std::ranges::count(blocks_, Block::partial)) {
    if (partial_count_ > 0) partial_share_ = sample_partial_cells(call);
  }

  bool is_exact() const { return partial_count_ <= samples; }

  double density() const {
    double kept = 0;
    for (std::int64_t index = 0; index < std::ssize(blocks_); ++index) {
      if (blocks_[index] != Block::empty) kept += share_of(blocks_[index]) * area_of(size_of(index));
    }
    return kept / area_of(lengths_);
  }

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
  static constexpr std::int64_t samples = 256;

  static double area_of(Extent size) { return static_cast<double>(size.rows * size.columns); }

  static std::pair<std::int64_t, std::int64_t> cells_under(std::int64_t pixel, std::int64_t pixels,
                                                           std::int64_t cells) {
    const std::int64_t first = pixel * cells / pixels;
    return {first, std::max(first + 1, (pixel + 1) * cells / pixels)};
  }

  double share_of(Block block) const { return block == Block::partial ? partial_share_ : block == Block::full ? 1 : 0; }

  Extent corner_of(std::int64_t index) const {
    return {index / grid_.columns * cell_.rows, index % grid_.columns * cell_.columns};
  }

  Extent size_of(std::int64_t index) const {
    const Extent corner = corner_of(index);
    return {std::min(cell_.rows, lengths_.rows - corner.rows),
            std::min(cell_.columns, lengths_.columns - corner.columns)};
  }

  /// Takes one cell at random from each of `samples` equal runs of the partial ones.
  double sample_partial_cells(const Call& call) const {
    Magnifier magnifier(call);
    const std::int64_t runs = std::min(samples, partial_count_);
    double kept = 0, area = 0;
    std::int64_t index = -1, seen = 0;
    for (std::int64_t run = 0; run < runs; ++run) {
      const auto [first, end] = cells_under(run, runs, partial_count_);
      const auto chosen = first + static_cast<std::int64_t>(random_bits(0, run) % (end - first));
      while (seen <= chosen) seen += blocks_[++index] == Block::partial ? 1 : 0;
      kept += static_cast<double>(magnifier.kept(corner_of(index), size_of(index)));
      area += area_of(size_of(index));
    }
    return kept / area;
  }

  std::span<const Block> blocks_;
  Extent grid_, cell_, lengths_;
  std::int64_t partial_count_;
  double partial_share_ = 0;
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
    const Cells cells(call, cell == options.block ? tiles : finer, cell);
    const Picture picture = cells.draw(picture_size(sizes, options));

    Report report;
    if (options.output.empty()) {
      report.text = as_text(picture);
    } else {
      write_file(options.output, as_png(picture));
    }
    const std::span<const Block> plane = plane_of(tiles, options);
    const double density = cells.density();
    const double skipped =
        static_cast<double>(std::ranges::count(plane, Block::empty)) / static_cast<double>(plane.size());
    report.line("shown", "{} queries down, {} keys across, for b = {}, h = {}", sizes.q_len, sizes.kv_len,
                options.sequence, options.head);
    report.line("density", "{}{}", percent(density), cells.is_exact() ? "" : " (partial tiles sampled)");
    report.line("skipped", "{} of the {} x {} tiles", percent(skipped), options.block.rows, options.block.columns);
    report.set("density", density);
    report.set("density_is_exact", cells.is_exact());
    report.set("tiles_skipped", skipped);
    return report;
  });
}

}  // namespace masklc
