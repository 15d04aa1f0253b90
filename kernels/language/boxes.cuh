// What tile bounds ask about a box of a table's indices. Each gives up, on the safe side, when the box is too large.
#pragma once

#include "language/reads.cuh"

namespace maskl::device {

constexpr i64 box_budget = 4096;

struct Bounds {
  i64 first;
  i64 last;

  /// Past the budget if the bounds are the wrong way round.
  MASKL_INLINE i64 size() const {
    const u64 steps = static_cast<u64>(last) - static_cast<u64>(first);
    return last < first || steps >= box_budget ? box_budget + 1 : static_cast<i64>(steps) + 1;
  }
};

/// Calls visit(row) for each row in the box, unless that would cost more than the budget at `cost` each.
template <class Element, i32 rank, class Visit>
MASKL_INLINE bool visit_rows(const TensorParam<Element, rank>& tensor, const Bounds* box, i64 cost, Visit visit) {
  i32 rows = 1;
#pragma unroll
  for (i32 axis = 0; axis + 1 < rank; ++axis) rows = static_cast<i32>(min(rows * box[axis].size(), box_budget + 1));
  if (rows * min(cost, box_budget + 1) > box_budget) return false;
#pragma unroll 2
  for (i32 number = 0; number < rows; ++number) {
    Row<Element> entries(tensor);
    u32 rest = number;
#pragma unroll
    for (i32 axis = rank - 2; axis >= 0; --axis) {
      const u32 size = static_cast<u32>(box[axis].size());
      entries.descend(tensor.axes[axis], box[axis].first + (axis == 0 ? rest : rest % size));
      rest /= size;
    }
    visit(entries);
  }
  return true;
}

template <bool greatest, class Element, i32 rank>
MASKL_INLINE i64 box_extreme(const TensorParam<Element, rank>& tensor, const Bounds (&box)[rank]) {
  const Bounds columns = box[rank - 1];
  i64 extreme = greatest ? least_int : greatest_int;
  const bool visited = visit_rows(tensor, box, columns.size(), [&](const Row<Element>& entries) {
#pragma unroll 2
    for (i32 i = 0; i < static_cast<i32>(columns.size()); ++i) {
      const i64 element = at(entries, columns.first + i);
      extreme = greatest ? max(extreme, element) : min(extreme, element);
    }
  });
  return visited ? extreme : (greatest ? greatest_int : least_int);
}

/// In these two, the box's last bounds are the values looked for.
template <class Element, i32 rank>
MASKL_INLINE bool any_in(const TensorParam<Element, rank>& tensor, const Bounds (&box)[rank]) {
  const Bounds values = box[rank - 1];
  bool found = values.last < values.first;
  return !visit_rows(tensor, box, max(tensor.axes[rank - 1].size, 1LL), [&](const Row<Element>& entries) {
#pragma unroll 4
    for (u32 i = 0; i < entries.len; ++i) found |= (values.first <= entries[i]) & (entries[i] <= values.last);
  }) || found;
}

template <class Element, i32 rank>
MASKL_INLINE bool all_in(const TensorParam<Element, rank>& tensor, const Bounds (&box)[rank]) {
  const Bounds values = box[rank - 1];
  bool all = true;
  return visit_rows(tensor, box, max(tensor.axes[rank - 1].size, 1LL) * values.size(),
                    [&](const Row<Element>& entries) {
                      for (i32 i = 0; all && i < static_cast<i32>(values.size()); ++i)
                        all = contains(entries, values.first + i);
                    }) &&
         all;
}

}  // namespace maskl::device
