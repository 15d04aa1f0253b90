#include "compiler/schedule/boxes.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

namespace maskl::schedule {
namespace {

using abi::lattice_axes;

/// Each axis has a stride and a dilation, and the innermost stride is 1.
constexpr std::size_t most_periods = 2 * lattice_axes - 1;
/// Starting and ending a row of tiles costs as much as so many keys.
constexpr double keys_of_an_item = 128;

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
  double covered_by(std::int64_t box) const {
    const std::int64_t near = std::max(ceil_div(before, box) + 1 + ceil_div(after, box), ceil_div(run, box));
    return static_cast<double>(box * std::min(near + std::min(others, other_runs + others / box), ceil_div(size, box)));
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

/// In the caller's order, a tile is a box that fills the digits from the innermost.
double keys_in_order(const Reaches& reaches, int tile) {
  double keys = 1;
  double left = tile;
  for (std::size_t digit = digit_count; digit-- > 0;) {
    const Reach& reach = reaches[digit];
    keys *= reach.covered_by(std::min(static_cast<std::int64_t>(std::ceil(left)), reach.size));
    left = std::max(left / static_cast<double>(reach.size), 1.0);
  }
  return keys;
}

using Shifts = std::array<int, lattice_axes>;

double keys_in_boxes(const Reaches& reaches, const Shifts& shifts) {
  double keys = 1;
  for (std::size_t a = 0; a < lattice_axes; ++a)
    keys *= reaches[2 * a].covered_by(std::int64_t{1} << shifts[a]) * reaches[2 * a + 1].covered_by(1);
  return keys;
}

/// Fills in all but the number of slots, and returns how many it needs.
std::int64_t lay_out(const Grid& grid, const Shifts& shifts, abi::i32 len, abi::Lattice& lattice) {
  std::int64_t tokens = 1;
  std::int64_t slots = 1;
  for (std::size_t a = 0; a < lattice_axes; ++a) {
    const std::int64_t boxes = ceil_div(grid.sides[a], grid.dilations[a] << shifts[a]);
    lattice.axes[a] = {static_cast<abi::i32>(grid.sides[a]), static_cast<abi::i32>(grid.dilations[a]), shifts[a],
                       static_cast<abi::i32>(boxes)};
    tokens *= grid.sides[a];
    slots *= (boxes << shifts[a]) * grid.dilations[a];
  }
  lattice.lead = static_cast<abi::i32>(grid.lead);
  lattice.len = len;
  return slots + len - tokens;
}

double copy_microseconds(const abi::Batch& batch, double queries, double keys, const BoxCosts& costs) {
  return costs.fixed_microseconds +
         costs.row_microseconds * batch.sequences * (queries * batch.heads + keys * batch.kv_heads);
}

class Search {
 public:
  Search(const LatticeForm& form, const abi::Batch& batch, std::span<const Value* const> arguments,
         const BoxCosts& costs)
      : form_(form),
        batch_(batch),
        costs_(costs),
        sequence_(abi::sequence_of(batch, 0)),
        mask_(form.simple.graph, form.shape, arguments) {}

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
  ir::Point first_pair(std::int64_t h) const {
    const auto [q, kv] = sequence_;
    return {0, h, q.offset, kv.offset, q.offset, kv.offset, 0, 0, q.len, kv.len, batch_.heads, batch_.kv_heads};
  }

  void try_grids(const std::array<Grid, 2>& grids) {
    std::vector<Reaches> samples{Probe(mask_, first_pair(0), grids).reaches()};
    if ((form_.simple.graph[form_.shape].uses & ir::uses_h) != 0) {
      for (const int h : {batch_.heads / 2, batch_.heads - 1})
        samples.push_back(Probe(mask_, first_pair(h), grids).reaches());
    }
    const auto microseconds = [&](std::int64_t queries, const BoxCosts::Tile& tile, auto keys_of) {
      double keys = keys_of_an_item;
      for (const Reaches& reaches : samples) keys += keys_of(reaches) / static_cast<double>(samples.size());
      return static_cast<double>(queries) * batch_.sequences * batch_.heads * keys * tile.pair_microseconds;
    };

    Boxes boxes{.offsets = {sequence_.q.offset, sequence_.kv.offset},
                .plain_microseconds = std::numeric_limits<double>::infinity()};
    for (const BoxCosts::Tile& tile : costs_.tiles) {
      const auto keys = [&](const Reaches& reaches) { return keys_in_order(reaches, tile.tokens / tile.panels); };
      boxes.plain_microseconds = std::min(boxes.plain_microseconds, microseconds(sequence_.q.len, tile, keys));
    }
    for (const BoxCosts::Tile& tile : costs_.tiles) {
      boxes.tokens = tile.tokens;
      const int bits = std::countr_zero(static_cast<unsigned>(tile.tokens));
      for (int first = 0; first <= bits; ++first) {
        for (int second = 0; first + second <= bits; ++second) {
          const Shifts shifts{first, second, bits - first - second};
          const std::int64_t queries = lay_out(grids[0], shifts, sequence_.q.len, boxes.sides[0]);
          if (!pad(boxes, queries, lay_out(grids[1], shifts, sequence_.kv.len, boxes.sides[1]))) continue;
          boxes.microseconds =
              microseconds(queries, tile, [&](const Reaches& reaches) { return keys_in_boxes(reaches, shifts); }) +
              copy_microseconds(batch_, boxes.sides[0].slots, boxes.sides[1].slots, costs_);
          if (!best_ || boxes.microseconds < best_->microseconds) best_ = boxes;
        }
      }
    }
  }

  /// Whether some level of padding has room for so many.
  bool pad(Boxes& boxes, std::int64_t queries, std::int64_t keys) const {
    for (int level = 0; level < padding_levels; ++level) {
      for (abi::Lattice& side : boxes.sides) side.slots = static_cast<abi::i32>(slots_for(side.len, level));
      if (queries <= boxes.sides[0].slots && keys <= boxes.sides[1].slots) return true;
    }
    return false;
  }

  const LatticeForm& form_;
  const abi::Batch& batch_;
  const BoxCosts& costs_;
  abi::Sequence sequence_;
  ir::Interpreter mask_;
  std::optional<Boxes> best_;
};

}  // namespace

std::int64_t slots_for(std::int64_t len, int level) {
  const std::int64_t padding = level * std::max<std::int64_t>(len / 16, abi::slot_alignment);
  return ceil_div(len + padding, abi::slot_alignment) * abi::slot_alignment;
}

bool is_large_enough(const abi::Batch& batch, const BoxCosts& costs) {
  // Below this, most tiles of keys are near most tiles of queries in any order.
  constexpr int fewest_tokens = 1024;
  const double queries = batch.q.max_len;
  const double keys = batch.kv.max_len;
  const double dense = queries * keys * batch.sequences * batch.heads * costs.tiles.front().pair_microseconds;
  return std::min(queries, keys) >= fewest_tokens && dense > 2 * copy_microseconds(batch, queries, keys, costs);
}

std::optional<Boxes> choose_boxes(const LatticeForm& form, const abi::Batch& batch,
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
