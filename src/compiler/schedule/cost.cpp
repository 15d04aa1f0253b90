#include "compiler/schedule/cost.hpp"

#include <algorithm>
#include <cmath>

namespace maskl::schedule {
namespace {

// Of an H100. Other cards have about the same ratio between the two, which is what decides.
constexpr double bytes_per_microsecond = 3.0e6;
constexpr double operations_per_microsecond = 6.1e6;

/// The host cannot see a mask's tables and parameters, so these stand in for them.
constexpr double short_row_keys = 512;
constexpr double layout_density = 0.125;

}  // namespace

RowLengths row_lengths(const MaskForm& form, const Extents& extents, TileShape tile) {
  const double all = std::ceil(extents.keys / tile.keys);
  if (form.has_layout) {
    // Coarser layouts tend to repeat their rows, so that lower tiles would skip no more.
    const bool is_fine = form.layout_keys < 128;
    const double entries = std::max(1.0, 1.0 * tile.queries / static_cast<double>(form.layout_queries)) *
                           std::max(1.0, 1.0 * tile.keys / static_cast<double>(form.layout_keys));
    const double kept = std::max(all * (1 - std::pow(1 - layout_density, is_fine ? entries : 4)), 1.0);
    return {kept, kept};
  }
  if (!form.relates_positions) return {all, all};
  const double guess = form.has_short_rows ? short_row_keys : 0;
  const double row_keys = form.window_keys > 0 ? static_cast<double>(form.window_keys) : guess;
  const double later_rows = std::max(std::min(extents.queries, extents.keys) - tile.queries, 0.0);
  const double longest = row_keys > 0 ? std::ceil((row_keys + tile.queries) / tile.keys) : all;
  return {std::min(all - later_rows / 2 / tile.keys, longest), std::min(all, longest)};
}

Extents extents_of(const abi::Batch& batch, QueryCounts queries) {
  const double sequences = std::max(batch.sequences, 1);
  const auto length_of = [&](const abi::Axis& axis, double among) {
    const double longest = axis.max_len;
    return std::max(axis.starts != nullptr ? std::min(longest, axis.packed_tokens / among) : longest, 1.0);
  };
  // A packed batch has only so many tokens to give to sequences of many queries.
  const double taken = batch.q.starts != nullptr && queries.fewest > 1
                           ? std::clamp(2.0 * batch.q.packed_tokens / (queries.fewest + queries.most), 1.0, sequences)
                           : sequences;
  return {taken, std::min<double>(length_of(batch.q, taken), std::max(queries.most, 1)), length_of(batch.kv, taken)};
}

Extents within_window(const MaskForm& form, Extents extents) {
  if (form.window_keys > 0 && !form.has_global_queries)
    extents.keys = std::min(extents.keys, extents.queries + static_cast<double>(form.window_keys));
  return extents;
}

RowLengths column_lengths(const MaskForm& form, const Extents& extents, TileShape tile) {
  RowLengths lengths = row_lengths(form, {extents.sequences, extents.keys, extents.queries}, {tile.keys, tile.queries});
  // The tiles of global keys are partial, and count for more.
  if (form.has_global_keys && !form.has_layout) lengths.longest = 1.2 * std::ceil(extents.queries / tile.queries);
  return lengths;
}

Estimate estimate(const Work& work, int multiprocessors) {
  // A block that has its SM to itself is this much faster, and the lesser of computing and moving shows this much.
  constexpr double lone_block = 0.7;
  constexpr double unhidden = 0.15;
  const auto item_of = [&](double steps) { return steps * work.step_microseconds + work.item_microseconds; };
  const double items_each = work.items / multiprocessors;
  const double shared_item = item_of(work.steps.average) / work.resident_blocks;
  // Items of unequal lengths run longest first, and so end together.
  const double waves = work.steps.longest > 1.25 * work.steps.average ? items_each : std::ceil(items_each);
  const double computing =
      std::max(waves * shared_item, item_of(work.steps.longest) * (work.resident_blocks > 1 ? lone_block : 1));
  const double moving = work.bytes / bytes_per_microsecond;
  return {std::max(computing, moving) + unhidden * std::min(computing, moving) + work.fixed_microseconds,
          work.items * work.steps.average, work.bytes, computing > 0 ? items_each * shared_item / computing : 0};
}

double product_microseconds(double operations) { return operations / operations_per_microsecond; }
double moving_microseconds(double bytes) { return bytes / bytes_per_microsecond; }

}  // namespace maskl::schedule
