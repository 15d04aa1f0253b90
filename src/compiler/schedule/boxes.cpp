#include "compiler/schedule/boxes.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>
#include <limits>

namespace maskl::schedule {
namespace {

using abi::lattice_axes;

/// Each axis has a stride and a dilation, and the innermost stride is 1.
constexpr std::size_t most_periods = 2 * lattice_axes - 1;
/// Starting and ending a row of tiles costs as much as so many keys.
constexpr double keys_of_an_item = 128;
/// Finding that a panel drops a key costs this share of attending to it.
constexpr double share_of_finding = 0.15;

std::int64_t ceil_div(std::int64_t count, std::int64_t size) { return (count + size - 1) / size; }

/// A coordinate is two digits: its index along one of the interleaved axes, and then which of them that is.
constexpr int digit_count = 2 * lattice_axes;
using Digits = std::array<std::int64_t, digit_count>;

/// One way to read the periods, on one side.
struct Grid {
  std::array<std::int64_t, lattice_axes> sides{}, dilations{};
  std::int64_t lead = 0;
  Digits sizes{}, strides{};
};

/// `outer` and `inner` are the strides of the first two axes, equal where the second is absent. Nothing unless each
/// other period is the dilation of an axis.
std::optional<Grid> grid_for(const std::vector<std::int64_t>& periods, std::int64_t outer, std::int64_t inner,
                             const abi::Extent& extent, std::int64_t origin) {
  if (outer % inner != 0) return std::nullopt;
  Grid grid{.dilations = {1, 1, 1}, .lead = origin - extent.offset};
  if (grid.lead < 0 || grid.lead > extent.len / 2) grid.lead = ir::floor_mod(grid.lead, outer);
  grid.sides = {(extent.len - grid.lead) / outer, outer / inner, inner};
  const std::array<std::int64_t, lattice_axes> strides{outer, inner, 1};
  for (const std::int64_t period : periods) {
    if (period == outer || period == inner) continue;
    const std::size_t a = period > outer ? 0 : (period > inner ? 1 : 2);
    if (period % strides[a] != 0 || grid.dilations[a] != 1) return std::nullopt;
    grid.dilations[a] = period / strides[a];
  }
  for (std::size_t a = 0; a < lattice_axes; ++a) {
    if (grid.sides[a] < grid.dilations[a]) return std::nullopt;
    grid.sizes[2 * a] = grid.sides[a] / grid.dilations[a];
    grid.sizes[2 * a + 1] = grid.dilations[a];
    grid.strides[2 * a] = strides[a] * grid.dilations[a];
    grid.strides[2 * a + 1] = strides[a];
  }
  return grid;
}

/// The keys that a query keeps among those that differ from its own in one digit.
struct Reach {
  std::int64_t size = 1;
  std::int64_t before = 0, after = 0;  ///< The run around its own key: from a box's first query, and from its last.
  std::int64_t run = 1;                ///< That run's length, for one query.
  std::int64_t others = 0, other_runs = 0;

  /// How many values of the digit are in the boxes of keys that a box of queries meets.
  double covered_by(std::int64_t box, std::int64_t phase = 0) const {
    const std::int64_t met = ceil_div(before - phase, box) + 1 + ceil_div(after + phase, box);
    const std::int64_t near = std::max(met, ceil_div(run, box));
    const std::int64_t all = ceil_div(size + phase, box);
    // A window that stops at the border starts with a box there.
    const double at_border = static_cast<double>(near - ceil_div(run, box)) / static_cast<double>(all);
    const auto far = static_cast<double>(std::min(others, other_runs + others / box));
    return static_cast<double>(box) * std::min(static_cast<double>(near) - at_border + far, static_cast<double>(all));
  }
  /// How many values of the digit so many neighbouring queries keep between them.
  double kept_by(std::int64_t queries) const {
    return static_cast<double>(
        std::min(size, std::max(before + queries + after, run) + others + other_runs * (queries - 1)));
  }
  /// Whether it keeps blocks, as shifted windows do, that such boxes would fit if they started elsewhere on both sides.
  bool straddles(std::int64_t box) const {
    return before % box != 0 && before + after == run && (run % box == 0 || box % run == 0);
  }
  /// As seen from a box that starts so much earlier.
  Reach moved_back(std::int64_t by) const {
    Reach moved = *this;
    moved.before = before - by;
    moved.after = (run - moved.before) % run;
    return moved;
  }
  /// Boxes of keys start where a box of queries' keys do, if it then meets fewer.
  std::int64_t phase_for(std::int64_t box) const {
    return covered_by(box, before % box) < covered_by(box) ? before % box : 0;
  }
};
/// The mask is taken to be the product of these. Where it is not, only time is lost.
using Reaches = std::array<Reach, digit_count>;

class Probe {
 public:
  Probe(ir::Interpreter& mask, const ir::Point& first, const std::array<Grid, 2>& grids)
      : mask_(mask), at_(first), queries_(grids[0]), keys_(grids[1]) {}

  Reaches reaches() {
    // A query near the middle that is the first of its box, whatever the box.
    Digits middle{};
    std::int64_t query = at_.q_offset + queries_.lead;
    for (std::size_t digit = 0; digit < digit_count; ++digit) {
      const auto half = static_cast<std::uint64_t>(queries_.sizes[digit] / 2);
      const std::uint64_t aligned = std::clamp<std::uint64_t>(std::bit_floor(half), 1, abi::slot_alignment);
      middle[digit] = static_cast<std::int64_t>(half / aligned * aligned);
      query += middle[digit] * queries_.strides[digit];
    }
    Reaches found;
    for (std::size_t digit = 0; digit < digit_count; ++digit) {
      Reach& reach = found[digit];
      reach.size = keys_.sizes[digit];
      reach.before = scan(query, digit, -1, reach);
      reach.after = scan(query, digit, 1, reach);
      reach.run = reach.before + 1 + reach.after;
      Reach unused;
      if (middle[digit] > 0) reach.after = scan(query - queries_.strides[digit], digit, 1, unused);
    }
    return found;
  }

 private:
  /// Walks away from the query's own key, in steps that grow with the distance. It returns the length of the first run
  /// of kept keys, and adds the later ones to `reach`.
  std::int64_t scan(std::int64_t query, std::size_t digit, std::int64_t direction, Reach& reach) {
    constexpr std::int64_t resolution = 16;
    const std::int64_t first_key = at_.kv_offset + keys_.lead;
    const std::int64_t own = std::clamp<std::int64_t>(query - first_key, 0, keys_.sides[0] * keys_.strides[1] - 1);
    const std::size_t a = digit / 2;
    const std::int64_t coordinate = own / keys_.strides[2 * a + 1] % keys_.sides[a];
    const std::int64_t index = digit % 2 == 0 ? coordinate / keys_.dilations[a] : coordinate % keys_.dilations[a];
    const std::int64_t room = direction < 0 ? index : keys_.sizes[digit] - 1 - index;
    std::int64_t first_run = 0;
    bool was_kept = true;
    at_.q = query;
    for (std::int64_t distance = 1, step = 1; distance <= room; distance += step) {
      step = std::max<std::int64_t>(distance / resolution, 1);
      at_.kv = first_key + own + direction * distance * keys_.strides[digit];
      bool is_kept = mask_.run(at_).integer != 0;
      // A causal mask cuts the query's own line short, and not the line before.
      if (!is_kept && digit > 0) {
        at_.kv -= direction * keys_.strides[digit - 1];
        is_kept = mask_.run(at_).integer != 0;
      }
      if (is_kept) (first_run == distance - 1 ? first_run : reach.others) += step;
      if (is_kept && !was_kept) ++reach.other_runs;
      was_kept = is_kept;
    }
    return first_run;
  }

  ir::Interpreter& mask_;
  ir::Point at_;
  const Grid &queries_, &keys_;
};

/// The keys that a query pays for, given those in the tiles that it meets and those that its panel keeps.
double keys_paid_for(const BoxCosts::Tile& tile, double covered, double kept) {
  return tile.panels == 1 ? covered : kept + share_of_finding * covered;
}

/// In the caller's order, neighbouring queries are a box that fills the digits from the innermost.
template <class KeysOf>
double keys_of_neighbours(const Reaches& reaches, int queries, KeysOf keys_of) {
  double keys = 1;
  double left = queries;
  for (std::size_t digit = digit_count; digit-- > 0;) {
    const Reach& reach = reaches[digit];
    keys *= keys_of(reach, std::min(static_cast<std::int64_t>(std::ceil(left)), reach.size));
    left = std::max(left / static_cast<double>(reach.size), 1.0);
  }
  return keys;
}

double keys_in_order(const Reaches& reaches, const BoxCosts::Tile& tile) {
  const auto covered = [](const Reach& reach, std::int64_t box) { return reach.covered_by(box); };
  return keys_paid_for(tile, keys_of_neighbours(reaches, tile.tokens, covered),
                       keys_of_neighbours(reaches, tile.tokens / tile.panels, std::mem_fn(&Reach::kept_by)));
}

/// How one axis is cut.
struct Cut {
  int shift = 0;
  std::int64_t phase = 0;      ///< Of the keys.
  std::int64_t multiple = 1;   ///< Of its number of boxes.
  bool moves_queries = false;  ///< They have the same phase.
};
using Cuts = std::array<Cut, lattice_axes>;

double keys_in_boxes(const Reaches& reaches, const Cuts& cuts, const BoxCosts::Tile& tile) {
  // A panel is as square as its box allows.
  Cuts panel = cuts;
  for (int parts = 1; parts < tile.panels; parts *= 2) --std::ranges::max_element(panel, {}, &Cut::shift)->shift;
  double covered = 1, kept = 1;
  for (std::size_t a = 0; a < lattice_axes; ++a) {
    const Cut& cut = cuts[a];
    const Reach reach = cut.moves_queries ? reaches[2 * a].moved_back(cut.phase) : reaches[2 * a];
    covered *= reach.covered_by(std::int64_t{1} << cut.shift, cut.moves_queries ? 0 : cut.phase) *
               reaches[2 * a + 1].covered_by(1);
    kept *= reach.kept_by(std::int64_t{1} << panel[a].shift) * reaches[2 * a + 1].kept_by(1);
  }
  return keys_paid_for(tile, covered, kept);
}

/// A box whose lines are short takes longer to fetch.
double slowdown_of(const Cuts& cuts) {
  int shift = 0;
  for (const Cut& cut : cuts) shift = cut.shift > 0 ? cut.shift : shift;
  return 1 + 0.3 / (1 << shift);
}

/// Backward's tiles hold two boxes that follow each other. This keeps those in one line, and in phase if they are
/// square.
Cuts paired(Cuts cuts, const Reaches& reaches, bool is_square) {
  Cut& cut = cuts.back();
  const Reach& reach = reaches[2 * (lattice_axes - 1)];
  const std::int64_t box = std::int64_t{1} << cut.shift;
  const std::int64_t phase = reach.phase_for(2 * box), rounded = ceil_div(phase, box) * box;
  const double covered = reach.covered_by(box, cut.phase);
  cut.multiple = 2;
  if (cut.moves_queries) return cuts;
  for (const std::int64_t better : {rounded % (2 * box), phase}) {
    const bool helps = reach.covered_by(2 * box, better) < reach.covered_by(2 * box, cut.phase);
    if (is_square && helps && reach.covered_by(box, better % box) <= covered) cut.phase = better;
  }
  return cuts;
}

/// Fills in all but the number of slots, and returns how many it needs.
std::int64_t lay_out(const Grid& grid, const Cuts& cuts, bool of_keys, abi::i32 len, abi::Lattice& lattice) {
  std::int64_t tokens = 1;
  std::int64_t slots = 1;
  for (std::size_t a = 0; a < lattice_axes; ++a) {
    const auto [shift, key_phase, multiple, moves_queries] = cuts[a];
    const std::int64_t phase = of_keys || moves_queries ? key_phase : 0;
    const std::int64_t boxes =
        ceil_div(ceil_div(grid.sides[a], grid.dilations[a]) + phase, multiple << shift) * multiple;
    lattice.axes[a] = {static_cast<abi::i32>(grid.sides[a]), static_cast<abi::i32>(grid.dilations[a]), shift,
                       static_cast<abi::i32>(boxes), static_cast<abi::i32>(phase)};
    tokens *= grid.sides[a];
    slots *= (boxes << shift) * grid.dilations[a];
  }
  lattice.lead = static_cast<abi::i32>(grid.lead);
  lattice.len = len;
  return slots + len - tokens;
}

class Search {
 public:
  Search(const OrderForm& form, const abi::Batch& batch, std::span<const Value* const> arguments, const BoxCosts& costs)
      : form_(form),
        batch_(batch),
        costs_(costs),
        sequence_(abi::sequence_of(batch, 0)),
        mask_(form.simple.graph, form.shape, arguments) {
    if (form.alternatives.size() < 2) return;
    for (const ir::Id alternative : form.alternatives)
      alternatives_.emplace_back(form.simple.graph, alternative, arguments);
  }

  std::optional<Boxes> run() && {
    mask_.run(first_pair(0));
    Periods periods = periods_of(form_, mask_);
    std::erase_if(periods.lengths, [&](std::int64_t period) { return period > sequence_.kv.len / 2; });
    if (periods.lengths.empty() || periods.lengths.size() > most_periods) return std::nullopt;
    std::vector<std::int64_t> strides = periods.lengths;
    strides.insert(strides.begin(), 1);
    for (const std::int64_t outer : strides) {
      for (const std::int64_t inner : strides) {
        if (inner == 1 && outer != 1) continue;
        const std::optional<Grid> queries = grid_for(periods.lengths, outer, inner, sequence_.q, periods.origins[0]);
        const std::optional<Grid> keys = grid_for(periods.lengths, outer, inner, sequence_.kv, periods.origins[1]);
        if (queries && keys) try_grids({*queries, *keys});
      }
    }
    return best_;
  }

 private:
  /// Of one head.
  struct Sample {
    Reaches whole;
    std::vector<Reaches> alternatives{};
  };

  ir::Point first_pair(std::int64_t h) const {
    const auto [q, kv] = sequence_;
    return {0, h, q.offset, kv.offset, q.offset, kv.offset, 0, 0, q.len, kv.len, batch_.heads, batch_.kv_heads};
  }

  void try_grids(const std::array<Grid, 2>& grids) {
    grids_ = grids;
    samples_.clear();
    const bool differs_by_head = (form_.simple.graph[form_.shape].uses & ir::uses_h) != 0;
    for (const int h : differs_by_head ? std::vector{0, batch_.heads / 2, batch_.heads - 1} : std::vector{0}) {
      Sample& sample = samples_.emplace_back(Sample{.whole = Probe(mask_, first_pair(h), grids).reaches()});
      for (ir::Interpreter& alternative : alternatives_)
        sample.alternatives.push_back(Probe(alternative, first_pair(h), grids).reaches());
    }
    plain_microseconds_ = std::numeric_limits<double>::infinity();
    for (const BoxCosts::Tile& tile : costs_.tiles) {
      const double keys = average([&](const Reaches& reaches) { return keys_in_order(reaches, tile); });
      plain_microseconds_ = std::min(plain_microseconds_, microseconds(sequence_.q.len, keys, tile));
    }
    for (const BoxCosts::Tile& tile : costs_.tiles) {
      const int bits = std::countr_zero(static_cast<unsigned>(tile.tokens));
      for (int first = 0; first <= bits; ++first) {
        for (int second = 0; first + second <= bits; ++second)
          try_box(tile, {{{first}, {second}, {bits - first - second}}});
      }
    }
  }

  void try_box(const BoxCosts::Tile& tile, Cuts cuts) {
    const Reaches& reaches = samples_.front().whole;
    for (unsigned phased = 0; phased < 1U << lattice_axes; ++phased) {
      for (std::size_t a = 0; a < lattice_axes; ++a) {
        const Reach& reach = reaches[2 * a];
        const std::int64_t box = std::int64_t{1} << cuts[a].shift;
        const bool is_phased = (phased >> a & 1) != 0;
        cuts[a].moves_queries = is_phased && reach.straddles(box);
        cuts[a].phase = cuts[a].moves_queries ? reach.before % box : (is_phased ? reach.phase_for(box) : 0);
      }
      const std::optional<Boxes> boxes = boxes_for(tile, cuts);
      if (!boxes || (best_ && boxes->microseconds >= least_microseconds_)) continue;
      best_ = boxes;
      least_microseconds_ = boxes->microseconds;
      if (tile.tokens == costs_.tiles.front().tokens) continue;
      const std::optional<Boxes> in_pairs = boxes_for(tile, paired(cuts, reaches, costs_.backward_tokens != 0));
      if (in_pairs && in_pairs->microseconds < 1.03 * boxes->microseconds) best_ = in_pairs;
    }
  }

  /// Nothing if they need too much padding.
  std::optional<Boxes> boxes_for(const BoxCosts::Tile& tile, const Cuts& cuts) const {
    Boxes boxes{.offsets = {sequence_.q.offset, sequence_.kv.offset},
                .tokens = tile.tokens,
                .keys_of_a_row = average([&](const Reaches& reaches) { return keys_in_boxes(reaches, cuts, tile); }),
                .plain_microseconds = plain_microseconds_};
    const std::int64_t queries = lay_out(grids_[0], cuts, false, sequence_.q.len, boxes.sides[0]);
    const std::int64_t keys = lay_out(grids_[1], cuts, true, sequence_.kv.len, boxes.sides[1]);
    const auto level_for = [&](std::int64_t slots, std::int64_t len) {
      if (form_.labels) slots += std::max<std::int64_t>(len / 64, abi::slot_alignment / 2);
      int level = 0;
      while (level < padding_levels && slots_for(len, level) < slots) ++level;
      return level;
    };
    const int of_queries = level_for(queries, sequence_.q.len);
    const int of_keys = std::max(level_for(keys, sequence_.kv.len), of_queries);
    if (of_keys == padding_levels) return std::nullopt;
    boxes.sides[0].slots = static_cast<abi::i32>(slots_for(sequence_.q.len, of_queries));
    boxes.sides[1].slots = static_cast<abi::i32>(slots_for(sequence_.kv.len, of_keys));
    // Rows of padding are items too, and in backward so are the keys'.
    const std::int64_t idle = boxes.sides[0].slots - queries + (keys - sequence_.kv.len) / 4;
    boxes.microseconds = microseconds(queries, boxes.keys_of_a_row, tile) * slowdown_of(cuts) +
                         microseconds(idle, 0, tile) + costs_.fixed_microseconds;
    return boxes;
  }

  template <class KeysOf>
  double average(KeysOf keys_of) const {
    double keys = 0;
    for (const Sample& sample : samples_) {
      // A cross is far less than the product of its arms, and two windows that overlap are less than their sum.
      double sum = sample.alternatives.empty() ? std::numeric_limits<double>::infinity() : 0;
      for (const Reaches& reaches : sample.alternatives) sum += keys_of(reaches);
      keys += std::min(keys_of(sample.whole), sum);
    }
    return keys / static_cast<double>(samples_.size());
  }

  double microseconds(std::int64_t queries, double keys, const BoxCosts::Tile& tile) const {
    return static_cast<double>(queries) * batch_.sequences * batch_.heads * (keys + keys_of_an_item) *
           tile.pair_microseconds;
  }

  const OrderForm& form_;
  const abi::Batch& batch_;
  const BoxCosts& costs_;
  abi::Sequence sequence_;
  ir::Interpreter mask_;
  std::vector<ir::Interpreter> alternatives_;
  std::array<Grid, 2> grids_;
  std::vector<Sample> samples_;
  double plain_microseconds_ = 0;
  std::optional<Boxes> best_;
  double least_microseconds_ = 0;
};

}  // namespace

std::int64_t slots_for(std::int64_t len, int level) {
  const std::int64_t padding = level * std::max<std::int64_t>(len / 16, abi::slot_alignment);
  return ceil_div(len + padding, abi::slot_alignment) * abi::slot_alignment;
}

bool is_large_enough(const OrderForm& form, const abi::Batch& batch, const BoxCosts& costs) {
  // Below this, most tiles of keys are near most tiles of queries in any order.
  constexpr int fewest_tokens = 1024;
  const double queries = batch.q.max_len;
  const double keys = batch.kv.max_len;
  const double dense = queries * keys * batch.sequences * batch.heads * costs.tiles.front().pair_microseconds;
  return std::min(queries, keys) >= fewest_tokens &&
         dense > (form.is_lattice ? 4 * costs.fixed_microseconds : costs.sorting_microseconds);
}

std::optional<Boxes> choose_boxes(const OrderForm& form, const abi::Batch& batch,
                                  std::span<const Value* const> arguments, const BoxCosts& costs) {
  return Search(form, batch, arguments, costs).run();
}

std::string describe(const abi::Lattice& lattice) {
  std::vector<int> box, sides, dilations;
  for (const abi::LatticeAxis& axis : lattice.axes) {
    if (axis.side == 1 && axis.box_shift == 0) continue;
    box.push_back(1 << axis.box_shift);
    sides.push_back(axis.side);
    dilations.push_back(axis.dilation);
  }
  std::string words = fmt::format("boxes of {} in a lattice of {}", fmt::join(box, " x "), fmt::join(sides, " x "));
  if (std::ranges::max(dilations) > 1) words += fmt::format(", dilated by {}", fmt::join(dilations, " x "));
  if (lattice.lead > 0) words += fmt::format(", after {} loose tokens", lattice.lead);
  return words;
}

}  // namespace maskl::schedule
