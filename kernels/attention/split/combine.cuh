// Turns the partial results of a forward kernel's split rows into outputs.
#pragma once

#include "attention/items.cuh"
#include "attention/partials.cuh"

namespace maskl::device {

/// Each of a row's parts finishes an equal share of it, and so reads about one tile however many there are. A unit is
/// four columns of one query. Nothing hides the latency of its loads, so both ways keep many in flight.
template <class Config>
class PartShare {
  static constexpr i32 row_units = Config::value_dim / 4;

 public:
  MASKL_INLINE PartShare(const ForwardArguments& args, const Item& item, const TileRow& row)
      : args_(args),
        item_(item),
        queries_(min(item.sequence.q.len - item.first_row, args.plan.grid.rows.size)),
        parts_(row.parts),
        stride_(static_cast<i32>(args.work.copies) * Config::tile_rows),
        first_(static_cast<i64>(blockIdx.x) * Config::tile_rows - row.part * stride_) {
    const i32 units = args.work.heads_per_item * queries_ * row_units;
    begin_ = row.part * ceil_div(units, parts_);
    end_ = min(begin_ + ceil_div(units, parts_), units);
  }

  /// A thread takes several units at once.
  template <i32 most_parts>
  MASKL_INLINE void finish_few() const {
    constexpr i32 at_once = 8 / most_parts;
#pragma unroll 1
    for (i32 base = begin_ + static_cast<i32>(threadIdx.x); base < end_; base += at_once * part_combining_threads) {
      Partial loaded[at_once][most_parts];
#pragma unroll
      for (i32 i = 0; i < at_once * most_parts; ++i) {
        const Unit unit = unit_at(base + i / most_parts * part_combining_threads);
        const i64 index = unit.partials.first + i % most_parts * stride_;
        if (i % most_parts < parts_)
          loaded[i / most_parts][i % most_parts] = load_partial<Config>(args_.partials, index, unit.at.column);
      }
#pragma unroll
      for (i32 i = 0; i < at_once; ++i) {
        Partial sum;
        sum.add(loaded[i]);
        if (const i32 number = base + i * part_combining_threads; number < end_) store(unit_at(number), sum);
      }
    }
  }

  /// Lanes share out a unit's parts.
  MASKL_INLINE void finish_many() const {
    const i32 warp_units = max(warp_size >> highest_bit(2 * ceil_div(parts_, partials_in_flight) - 1), 1);
#pragma unroll 1
    for (i32 base = begin_ + warp_index() * warp_units; base < end_;
         base += part_combining_threads / warp_size * warp_units) {
      const Unit unit = unit_at(base + lane_index() % warp_units);
      const Partial sum = sum_of_partials<Config>(args_.partials, unit.partials, unit.at.column, warp_units);
      if (lane_index() < min(warp_units, end_ - base)) store(unit, sum);
    }
  }

 private:
  struct Unit {
    Corner at;
    PartialRow partials;
  };

  /// Those past the share repeat its last.
  MASKL_INLINE Unit unit_at(i32 number) const {
    const u32 unit = min(number, end_ - 1);
    const i32 head = static_cast<i32>(unit / row_units / queries_);
    const i32 query = static_cast<i32>(unit / row_units % queries_);
    Corner at =
        corner_of(args_.plan.grid.batch.q, item_.sequence.q, item_.b, item_.first_head + head, item_.first_row + query);
    at.column = static_cast<i32>(unit % row_units) * 4;
    return {at, {first_ + head * args_.plan.grid.rows.size + query, stride_, parts_}};
  }

  MASKL_INLINE void store(const Unit& unit, const Partial& sum) const {
    HeadEpilogue(args_, item_.b, unit.at.head, item_.kv_head)
        .template store<typename Config::Element>(args_.results, unit.at, sum);
  }

  const ForwardArguments& args_;
  const Item& item_;
  const i32 queries_;
  const i32 parts_;
  const i32 stride_;
  const i64 first_;
  i32 begin_, end_;
};

/// A block for each part's ticket.
template <class Config>
MASKL_INLINE void combine_parts_kernel(const ForwardArguments& args) {
  __shared__ Item item;
  __shared__ const TileRow* claimed;
  let_next_kernel_start();
  if (warp_index() == 0) {
    const u32 part_tickets = part_tickets_of(args.plan, args.work);
    const TileRow* found =
        blockIdx.x < part_tickets ? claim_item<false>(args.plan, args.work, blockIdx.x, part_tickets, item) : nullptr;
    if (lane_index() == 0) claimed = found;
  }
  __syncthreads();
  if (claimed == nullptr) {
    // So that this kernel never ends before the forward kernel.
    if (blockIdx.x == 0) wait_for_previous_kernel();
    return;
  }

  const PartShare<Config> share(args, item, *claimed);
  wait_for_previous_kernel();
  if (claimed->parts <= 2) {
    share.template finish_few<2>();
  } else if (claimed->parts <= 4) {
    share.template finish_few<4>();
  } else {
    share.finish_many();
  }
}

}  // namespace maskl::device
