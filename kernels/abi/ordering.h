// What a plan needs to fill the tables of abi/order.h. Host and device code share this file.
#pragma once

#include "abi/dropout.h"
#include "abi/lattice.h"

namespace maskl::abi {

/// Groups are sorted by a label of this many bits, which equal ids share.
constexpr i32 group_label_bits = 16;
constexpr i32 ordering_threads = 1024;

struct OrderingArguments {
  struct Side {
    Lattice lattice;  ///< Of groups, only the length and the slots.
    i32 sequences;    ///< That have an order of their own.
    i32 heads;
    i32* tokens;
    i32* spare;  ///< As large, for the sort.
  };
  Side sides[2];
  u64* first_word;  ///< Of the plan. It is cleared, since it may hold an earlier plan's seal.
  u32* is_sorted;
  bool has_labels;
};

/// What some samples of a side's labels show.
struct Disorder {
  i32 changes = 0;     ///< From one token to the next.
  i32 inversions = 0;  ///< Between tokens that are not far apart.
  i32 matches = 0;     ///< Between any two tokens.
  i32 returns = 0;     ///< Matches with another label halfway, which documents never have.
};

MASKL_SHARED i32 samples_of(const OrderingArguments::Side& side) {
  return clamped(static_cast<i64>(side.lattice.len) * side.sequences * side.heads / 4, 64, ordering_threads);
}

/// label(b, h, token) reads one.
template <class Label>
MASKL_SHARED void add_sample(const OrderingArguments::Side& side, u32 sample, Label label, Disorder& seen) {
  const auto draw = [&](u32 which, i32 below) {
    return static_cast<i32>(static_cast<u64>(scramble32(4 * sample + which + 1)) * static_cast<u32>(below) >> 32);
  };
  const i32 len = side.lattice.len;
  const i32 plane = draw(0, side.sequences * side.heads);
  const auto at = [&](i32 token) { return label(plane / side.heads, plane % side.heads, clamped(token, 0, len - 1)); };
  const i32 token = draw(1, len), other = draw(2, len);
  const i32 mine = at(token), next = at(token + 1), near = at(token + 1 + draw(3, len / 16));
  const i32 far = at(other), halfway = at((token + other) / 2);
  seen.changes += next != mine ? 1 : 0;
  seen.inversions += near < mine ? 1 : 0;
  seen.matches += far == mine ? 1 : 0;
  seen.returns += far == mine && halfway != mine ? 1 : 0;
}

/// Sorting gains nothing if labels are in order or in long runs already, or if most tokens share one.
MASKL_SHARED bool repays_sorting(const Disorder& seen, i32 samples) {
  const bool is_shuffled = 64 * seen.changes > samples && 8 * seen.inversions > samples;
  const bool is_interleaved = 512 * seen.changes > samples && seen.returns >= 4;
  return (is_shuffled || is_interleaved) && 10 * seen.matches < 7 * samples;
}

}  // namespace maskl::abi
