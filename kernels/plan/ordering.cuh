// Fills the tables that give a reordered program's slots their tokens.
#pragma once

#include "abi/ordering.h"
#include "ptx/common.cuh"

namespace maskl::device {

static_assert(ordering_threads == full_block_threads);

MASKL_INLINE void clear_words_kernel(u32* words, i64 count) {
  const i64 mine = static_cast<i64>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (mine < count) words[mine] = 0;
}

/// A thread for each slot. Blocks with y = 1 take the keys.
MASKL_INLINE void lay_out_boxes_kernel(const OrderingArguments& args) {
  const OrderingArguments::Side& side = args.sides[blockIdx.y];
  const i32 slots = side.lattice.slots;
  const i32 slot = static_cast<i32>(blockIdx.x * blockDim.x + threadIdx.x);
  if (slot == 0) *args.first_word = 0;
  if (slot >= slots) return;
  const SlotContents contents = contents_of(side.lattice, slot, args.has_labels);
  if (slot % corner_slots == 0)
    reinterpret_cast<BoxCorner*>(side.tokens)[(slot - slots) / corner_slots] = contents.corner;
  for (i32 plane = 0; plane < side.sequences * side.heads; ++plane) side.tokens[plane * slots + slot] = contents.token;
}

/// A block's sequence and head of one side, which is the keys for y = 1. Each of its warps has a run of the entries.
class OrderedPlane {
 public:
  MASKL_INLINE OrderedPlane(const OrderingArguments& args, const Table<i32>& labels)
      : side(args.sides[blockIdx.y]),
        tokens(side.tokens + blockIdx.x * side.lattice.slots),
        labels_(labels.data + blockIdx.x / side.heads * labels.sequence_stride +
                blockIdx.x % side.heads * labels.head_stride) {}

  MASKL_INLINE bool exists() const { return blockIdx.x < side.sequences * side.heads; }

  /// Calls visit(entry, token, label) in every lane, for the warp's run of `count` entries in order. The label is -1
  /// for padding, and past the run. Null `entries` are the tokens in the caller's order.
  template <class Visit>
  MASKL_INLINE void for_each_entry(const i32* entries, i32 count, Visit visit) const {
    constexpr i32 in_flight = 8;
    const i32 run = round_up(ceil_div(count, warp_size), warp_size);
    const i32 end = min((warp_index() + 1) * run, count);
#pragma unroll 1
    for (i32 first = warp_index() * run; first < end; first += in_flight * warp_size) {
      i32 found[in_flight], labels[in_flight];
#pragma unroll
      for (i32 i = 0; i < in_flight; ++i) {
        const i32 entry = first + i * warp_size + lane_index();
        found[i] = entry >= end ? -1 : (entries != nullptr ? entries[entry] : entry);
        labels[i] = found[i] < 0 ? -1 : labels_[found[i]];
      }
#pragma unroll
      for (i32 i = 0; i < in_flight; ++i) visit(first + i * warp_size + lane_index(), found[i], labels[i]);
    }
  }

  const OrderingArguments::Side& side;
  i32* const tokens;

 private:
  const i32* const labels_;
};

/// Moves the tokens whose label is 1 from their boxes to the spare slots.
MASKL_INLINE void move_global_tokens_kernel(const OrderingArguments& args, const Table<i32>& of_queries,
                                            const Table<i32>& of_keys) {
  const OrderedPlane plane(args, blockIdx.y == 0 ? of_queries : of_keys);
  if (!plane.exists()) return;
  const Lattice& lattice = plane.side.lattice;
  i32 mine = 0;
  plane.for_each_entry(plane.tokens, slots_in_boxes(lattice), [&](i32, i32, i32 label) { mine += label > 0 ? 1 : 0; });
  const i32 of_warp = warp_sum(mine);
  i32 carried = first_spare_slot(lattice);
  i32 next = sum_before_warp(of_warp, carried);
  if (of_warp == 0) return;
  plane.for_each_entry(plane.tokens, slots_in_boxes(lattice), [&](i32 slot, i32 token, i32 label) {
    const u32 movers = __ballot_sync(all_lanes, label > 0);
    const i32 place = next + __popc(movers & low_bits(lane_index()));
    next += __popc(movers);
    if (label <= 0 || place >= lattice.slots) return;
    plane.tokens[place] = token;
    plane.tokens[slot] = -1;
  });
}

/// A thread's sample, with its counts in 16 bits each.
MASKL_INLINE u64 sample_of(const OrderingArguments::Side& side, const Table<i32>& labels) {
  const auto label = [&](i32 b, i32 h, i32 token) {
    return labels.data[b * labels.sequence_stride + h * labels.head_stride + token];
  };
  Disorder mine;
  add_sample(side, threadIdx.x, label, mine);
  const u64 counts = static_cast<u64>(mine.changes << 16 | mine.inversions) << 32 | (mine.matches << 16 | mine.returns);
  return threadIdx.x < samples_of(side) ? counts : 0;
}

/// Every block takes the same samples, so all agree without meeting.
MASKL_INLINE bool is_worth_sorting(const OrderingArguments& args, const Table<i32>& of_queries,
                                   const Table<i32>& of_keys) {
  __shared__ u64 of_warps[2][warp_size];
  const u64 mine[2] = {sample_of(args.sides[0], of_queries), sample_of(args.sides[1], of_keys)};
#pragma unroll
  for (i32 side = 0; side < 2; ++side) {
    const u64 sum = warp_sum(mine[side]);
    if (lane_index() == 0) of_warps[side][threadIdx.x / warp_size] = sum;
  }
  __syncthreads();
  bool repays = false;
#pragma unroll
  for (i32 side = 0; side < 2; ++side) {
    const u64 sum = warp_sum(of_warps[side][lane_index()]);
    const auto count = [&](i32 shift) { return static_cast<i32>(sum >> shift & 0xffff); };
    repays |= repays_sorting({count(48), count(32), count(16), count(0)}, samples_of(args.sides[side]));
  }
  return repays;
}

/// A stable radix sort by label, if the labels repay it. The second digit is skipped where all are 0.
MASKL_INLINE void sort_groups_kernel(const OrderingArguments& args, const Table<i32>& of_queries,
                                     const Table<i32>& of_keys) {
  constexpr i32 digit_bits = group_label_bits / 2;
  constexpr i32 digits = 1 << digit_bits;
  constexpr i32 thread_counts = digits * warp_size / ordering_threads;
  __shared__ i32 places[warp_size][digits + 1];
  __shared__ u32 has_second_digit;
  const OrderedPlane plane(args, blockIdx.y == 0 ? of_queries : of_keys);
  if (!plane.exists()) return;
  wait_for_previous_kernel();
  if (threadIdx.x == 0) has_second_digit = 0;
  const bool sorts = is_worth_sorting(args, of_queries, of_keys);
  if (blockIdx.x + blockIdx.y + threadIdx.x == 0) *args.first_word = 0, *args.is_sorted = sorts ? 1 : 0;
  if (!sorts) return;

  const Lattice& lattice = plane.side.lattice;
  if (lattice.len + threadIdx.x < lattice.slots) plane.tokens[lattice.len + threadIdx.x] = -1;
  i32* const spare = plane.side.spare + blockIdx.x * lattice.slots;
  i32* const of_warp = places[warp_index()];
#pragma unroll 1
  for (i32 shift = 0;; shift += digit_bits) {
    const i32* const from = shift == 0 ? nullptr : spare;
    for (i32 digit = lane_index(); digit < digits; digit += warp_size) of_warp[digit] = 0;
    __syncwarp();
    i32 highest = 0;
    plane.for_each_entry(from, lattice.len, [&](i32, i32, i32 label) {
      if (label >= 0) atomicAdd(&of_warp[(label >> shift) % digits], 1);
      highest = max(highest, label);
    });
    if (uniform(highest >= digits) && lane_index() == 0) atomicOr(&has_second_digit, 1U);
    __syncthreads();

    // Counts become places: by digit, and within a digit by warp.
    const bool is_last = shift > 0 || has_second_digit == 0;
    const i32 my_digit = threadIdx.x * thread_counts / warp_size, first_warp = threadIdx.x * thread_counts % warp_size;
    i32 mine = 0, carried = 0;
    for (i32 i = 0; i < thread_counts; ++i) mine += places[first_warp + i][my_digit];
    i32 place = sum_before_thread(mine, carried);
    for (i32 i = 0; i < thread_counts; ++i) {
      const i32 count = places[first_warp + i][my_digit];
      places[first_warp + i][my_digit] = place;
      place += count;
    }
    __syncthreads();

    i32* const to = is_last ? plane.tokens : spare;
    plane.for_each_entry(from, lattice.len, [&](i32, i32 token, i32 label) {
      const i32 digit = label >= 0 ? (label >> shift) % digits : digits;
      const u32 peers = __match_any_sync(all_lanes, digit);
      const i32 rank = __popc(peers & low_bits(lane_index()));
      const i32 first = label >= 0 ? of_warp[digit] : 0;
      __syncwarp();
      if (label >= 0) to[first + rank] = token;
      if (label >= 0 && rank == 0) of_warp[digit] = first + __popc(peers);
      __syncwarp();
    });
    if (is_last) return;
    __syncthreads();
  }
}

}  // namespace maskl::device
