// The one cost model: tiles visited, bytes moved, and how full the SMs are. It only has to rank a call's candidates.
#pragma once

#include "abi/batch.h"
#include "compiler/schedule/form.hpp"

namespace maskl::schedule {

/// Inclusive.
struct QueryCounts {
  int fewest = 0;
  int most = 0;
};

struct TileShape {
  int queries = 0;
  int keys = 0;
};

/// The sequences that a part is expected to take. Where only the device knows their lengths, it is a guess.
struct Extents {
  double sequences = 0;
  double queries = 0;
  double keys = 0;
};
Extents extents_of(const abi::Batch& batch, QueryCounts queries);
/// Without the keys that no query reaches, as those before a late chunk's window.
Extents within_window(const MaskForm& form, Extents extents);

/// How many tiles a row of them visits.
struct RowLengths {
  double average = 0;
  double longest = 0;
};
RowLengths row_lengths(const MaskForm& form, const Extents& extents, TileShape tile);
/// The same for a column, as in backward.
RowLengths column_lengths(const MaskForm& form, const Extents& extents, TileShape tile);

/// An item is what one block takes at a time, and a step is one tile of it.
struct Work {
  double items = 0;
  RowLengths steps{};
  /// Both are of one block, while its SM holds all the blocks that it can.
  double step_microseconds = 0;
  double item_microseconds = 0;
  int resident_blocks = 1;        ///< On one SM.
  double bytes = 0;               ///< To and from device memory.
  double fixed_microseconds = 0;  ///< Launches, and passes before and after.
};

struct Estimate {
  double microseconds = 0;
  double tiles = 0;
  double bytes = 0;
  double fullness = 0;             ///< The share of the SMs' time in which they have work.
  double spared_microseconds = 0;  ///< Planning that the other candidates need, and this one does not.
};
Estimate estimate(const Work& work, int multiprocessors);

/// For a whole SM, at the rate that its tensor cores reach within attention.
double product_microseconds(double operations);
/// To or from device memory, for the whole GPU.
double moving_microseconds(double bytes);

}  // namespace maskl::schedule
