#include "backends/cpu/blocks.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <utility>

#include "backends/cpu/threads.hpp"

namespace maskl::cpu {
namespace {

using passes::Side;
using passes::Summary;

/// Reduces the values of summaries.
class Summariser {
 public:
  Summariser(const passes::Optimised& program, const Code& code) : program_(program), code_(code) {}

  std::size_t facts() const { return corner_facts + program_.bounds.summaries.size(); }

  /// Writes the facts of tokens `first` up to `end`, `stride` apart. The other side's summaries are left alone.
  void summarise(Side side, const Frame& frame, std::int64_t offset, std::int64_t first, std::int64_t end, Cell* facts,
                 std::size_t stride) const {
    facts[0] = offset + first;
    facts[stride] = offset + end - 1;
    for (std::size_t i = 0; i < program_.bounds.summaries.size(); ++i) {
      const Summary& summary = program_.bounds.summaries[i];
      if (summary.side != side) continue;
      Cell result = 0;
      for_each_token(code_.summaries[i], frame, first, end, [&](std::int64_t token, Cell value) {
        result = token == first ? value : reduce(summary, result, value);
      });
      facts[(corner_facts + i) * stride] = result;
    }
  }

  /// Writes the facts of a whole group of key tiles into one lane of another group.
  void merge(const Cell* group, Cell* lane) const {
    lane[0] = group[0];
    lane[bounds_lanes] = group[2 * bounds_lanes - 1];
    for (std::size_t fact = corner_facts; fact < facts(); ++fact) {
      const Summary& summary = program_.bounds.summaries[fact - corner_facts];
      const Cell* values = group + fact * bounds_lanes;
      Cell result = values[0];
      for (int i = 1; i < bounds_lanes; ++i) result = reduce(summary, result, values[i]);
      lane[fact * bounds_lanes] = result;
    }
  }

 private:
  Cell reduce(const Summary& summary, Cell x, Cell y) const {
    if (summary.reduce == Summary::Reduce::BitOr) return x | y;
    const bool is_min = summary.reduce == Summary::Reduce::Min;
    const ir::Type type = program_.graph[summary.value].type;
    if (!is_real(type)) return is_min ? std::min(x, y) : std::max(x, y);
    return cell_of(type, ir::apply(is_min ? ir::Op::Min : ir::Op::Max, type, datum_of(type, x), datum_of(type, y)));
  }

  const passes::Optimised& program_;
  const Code& code_;
};

/// The facts of one plane's keys. Level 0 has those of each column of tiles, in groups of bounds_lanes, and each lane
/// of the next level covers one such group. Spare lanes repeat the last one in use.
class KeyPyramid {
 public:
  KeyPyramid() = default;
  KeyPyramid(const Summariser& summariser, const Frame& frame, const ir::Point& point, std::int64_t width)
      : columns_(runtime::ceil_div(point.kv_len, width)), group_size_(summariser.facts() * bounds_lanes) {
    if (columns_ == 0) return;
    add_level(columns_, [&](std::int64_t column, Cell* lane) {
      summariser.summarise(Side::Key, frame, point.kv_offset, column * width,
                           std::min((column + 1) * width, point.kv_len), lane, bounds_lanes);
    });
    while (levels_.back().size() > group_size_) {
      const std::size_t below = levels_.size() - 1;
      add_level(static_cast<std::int64_t>(levels_.back().size() / group_size_),
                [&](std::int64_t index, Cell* lane) { summariser.merge(group(below, index), lane); });
    }
  }

  std::int64_t columns() const { return columns_; }
  std::size_t levels() const { return levels_.size(); }
  const Cell* group(std::size_t level, std::int64_t index) const {
    return levels_[level].data() + static_cast<std::size_t>(index) * group_size_;
  }

 private:
  template <class Fill>
  void add_level(std::int64_t count, Fill fill) {
    const auto groups = static_cast<std::size_t>(runtime::ceil_div(count, bounds_lanes));
    std::vector<Cell> level(groups * group_size_);
    for (std::size_t i = 0; i < groups * bounds_lanes; ++i) {
      Cell* lane = level.data() + i / bounds_lanes * group_size_ + i % bounds_lanes;
      if (std::cmp_less(i, count)) {
        fill(static_cast<std::int64_t>(i), lane);
      } else {
        for (Cell* fact = lane; fact < level.data() + level.size(); fact += bounds_lanes) *fact = fact[-1];
      }
    }
    levels_.push_back(std::move(level));
  }

  std::int64_t columns_ = 0;
  std::size_t group_size_ = 0;
  std::vector<std::vector<Cell>> levels_;
};

/// One thread's state.
class RowClassifier {
 public:
  RowClassifier(const Summariser& summariser, const Code& code, const Tables& tables, const Tiling& tiling)
      : summariser_(summariser), code_(code), tables_(tables), tiling_(tiling), query_facts_(summariser.facts()) {}

  std::span<const Run> classify(TileRow row, std::int64_t h, const KeyPyramid& keys) {
    point_ = tables_.point_frame_at(frame_, row.b, h);
    first_row_ = row.row * tiling_.height;
    end_row_ = std::min(first_row_ + tiling_.height, point_.q_len);
    summariser_.summarise(Side::Query, frame_, point_.q_offset, first_row_, end_row_, query_facts_.data(), 1);
    runs_.clear();
    if (keys.levels() > 0) refine(keys, keys.levels() - 1, 0);
    return runs_;
  }

  std::int64_t settled() const { return settled_; }

 private:
  void refine(const KeyPyramid& keys, std::size_t level, std::int64_t group) {
    Verdicts verdicts{};
    code_.bounds(frame_.data(), query_facts_.data(), keys.group(level, group), &verdicts);
    std::int64_t span = 1;
    for (std::size_t i = 0; i < level; ++i) span *= bounds_lanes;
    for (int lane = 0; lane < bounds_lanes; ++lane) {
      const std::int64_t index = group * bounds_lanes + lane;
      if (index * span >= keys.columns() || (verdicts.may_keep >> lane & 1) == 0) continue;
      if ((verdicts.must_keep >> lane & 1) != 0) {
        runs_.push_back({index * span, std::min((index + 1) * span, keys.columns()), Block::full});
      } else if (level > 0) {
        refine(keys, level - 1, index);
      } else if (const Block block = settle(index); block != Block::empty) {
        runs_.push_back({index, index + 1, block});
      }
    }
  }

  /// Stops as soon as it has seen both kinds of pair.
  Block settle(std::int64_t column) {
    ++settled_;
    const std::int64_t end_key = std::min((column + 1) * tiling_.width, point_.kv_len);
    bool some_kept = false;
    bool some_dropped = false;
    for (std::int64_t row = first_row_; row < end_row_; row += panel_rows) {
      const KeepBits in_range = rows_in_range(end_row_ - row);
      for (std::int64_t key = column * tiling_.width; key < end_key; key += std::ssize(keep_)) {
        const std::int64_t count = std::min<std::int64_t>(std::ssize(keep_), end_key - key);
        code_.mask(frame_.data(), row, key, count, keep_.data());
        for (const KeepBits bits : std::span(keep_).first(static_cast<std::size_t>(count))) {
          some_kept |= (bits & in_range) != 0;
          some_dropped |= (bits & in_range) != in_range;
        }
        if (some_kept && some_dropped) return Block::partial;
      }
    }
    return some_kept ? Block::full : Block::empty;
  }

  const Summariser& summariser_;
  const Code& code_;
  const Tables& tables_;
  const Tiling& tiling_;
  Frame frame_;
  ir::Point point_;
  std::int64_t first_row_ = 0;
  std::int64_t end_row_ = 0;
  std::vector<Cell> query_facts_;
  std::array<KeepBits, 128> keep_{};
  std::vector<Run> runs_;
  std::int64_t settled_ = 0;
};

}  // namespace

std::vector<TileRow> tile_rows_of(const abi::Batch& batch, std::int64_t sequences, std::int64_t height) {
  std::vector<TileRow> rows;
  for (abi::i32 b = 0; b < sequences; ++b) {
    const std::int64_t count = runtime::ceil_div(abi::sequence_of(batch, b).q.len, height);
    for (std::int64_t row = 0; row < count; ++row) rows.push_back({b, row});
  }
  return rows;
}

std::int64_t classify_tiles(const passes::Optimised& program, const Code& code, const abi::Batch& batch,
                            const Tables& tables, const Tiling& tiling, const RowReceiver& receive) {
  const Summariser summariser(program, code);
  const runtime::Planes planes(batch, program.graph[program.mask.value].uses);
  std::vector<KeyPyramid> pyramids(static_cast<std::size_t>(planes.count()));
  for_each_task(planes.count(), tiling.threads, [&](std::int64_t plane) {
    const auto [b, h] = planes[plane];
    Frame frame;
    const ir::Point point = tables.point_frame_at(frame, b, h);
    pyramids[plane] = KeyPyramid(summariser, frame, point, tiling.width);
  });

  const std::vector<TileRow> rows = tile_rows_of(batch, planes.sequences, tiling.height);
  std::atomic<std::int64_t> settled = 0;
  share_tasks(std::ssize(rows) * planes.heads, tiling.threads, [&](Tasks& tasks) {
    RowClassifier classifier(summariser, code, tables, tiling);
    while (const std::optional<std::int64_t> task = tasks.next()) {
      const TileRow row = rows[*task % std::ssize(rows)];
      const std::int64_t h = *task / std::ssize(rows);
      receive(row, h, classifier.classify(row, h, pyramids[planes.index_of(row.b, h)]));
    }
    settled += classifier.settled();
  });
  return settled;
}

}  // namespace maskl::cpu
