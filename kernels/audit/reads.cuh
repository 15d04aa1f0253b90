// Faults in what a call reads through a table: pages that a kept key lacks, and rows of `segment` that decrease.
#pragma once

#include "audit/tasks.cuh"
#include "language/reads.cuh"

namespace maskl::device {

/// Whether this lane finds an entry that is below the one before it.
template <class Element>
MASKL_INLINE bool decreases(const Row<Element>& entries, Share share) {
  bool found = false;
#pragma unroll 2
  for (u32 i = share.first_lane() + 1; i < entries.len; i += share.lanes()) found |= entries[i] < entries[i - 1];
  return found;
}

/// A task is a sequence, or if all sequences have the same rows, a share of those. Each lane returns its own finding,
/// whose subject is the row's number, and whose sequence is -1 if all share the row.
template <class Checks>
MASKL_INLINE Fault fault_in_rows(const Batch& batch, const typename Checks::Data& data, Share task) {
  if constexpr (Checks::searches_rows) {
    constexpr bool is_shared = !Checks::rows_differ_by_sequence;
    const i32 b = is_shared ? 0 : task.index;
    if (b >= batch.sequences) return {};
    const Sequence sequence = sequence_of(batch, b);
    if (!is_shared && (sequence.q.len == 0 || sequence.kv.len == 0)) return {};
#pragma unroll 1
    for (i32 h = 0; h < (Checks::rows_differ_by_head ? batch.heads : 1); ++h) {
      const i32 row = Checks::decreasing_row(data, context_of(batch, b, h, sequence), is_shared ? task : Share{0, 1});
      if (row >= 0) return {Cause::row_decreases, static_cast<u32>(row), is_shared ? -1 : b};
    }
  }
  return {};
}

/// One lane tries the pairs of one page.
template <class Mask, class Checks>
MASKL_INLINE bool keeps_a_key(const typename Mask::Data& data, const Context& c, Interval keys) {
  constexpr i32 strip = 32;
  const Extent& q = c.sequence.q;
  const auto head = Mask::head(data, c);
  // The first turn of the loop tries all queries at once.
#pragma unroll 1
  for (i32 row = -strip; row < q.len; row += strip) {
    const Interval queries{q.offset + max(row, 0), q.offset + (row < 0 ? q.len : min(row + strip, q.len)) - 1};
    const bool may_keep = Checks::may_keep(data, c, queries, keys);
    if (row < 0 && !may_keep) return false;
    if (row < 0 || !may_keep) continue;
#pragma unroll 1
    for (i32 position = queries.first; position <= queries.last; ++position) {
      const auto query = Mask::query(data, c, head, position);
#pragma unroll 1
      for (i32 key = keys.first; key <= keys.last; ++key) {
        if (Mask::pair(data, c, head, query, Mask::key(data, c, head, key))) return true;
      }
    }
  }
  return false;
}

/// Each sequence has the same number of tasks, which take turns at its pages. Each lane returns its own finding.
template <class Mask, class Checks>
MASKL_INLINE Fault fault_in_pages(const AuditArguments& args, const typename Mask::Data& data, i32 task) {
  const Batch& batch = args.batch;
  const Pages& pages = args.forward.pages;
  const i32 sharers = args.page_tasks / batch.sequences;
  const i32 b = task / sharers;
  const Share share{task % sharers, sharers};
  const Sequence sequence = sequence_of(batch, b);
  const u32 used = sequence.q.len > 0 ? ceil_div(sequence.kv.len, pages.page_size) : 0;
  const i32* entries = pages.data + b * pages.sequence_stride;
#pragma unroll 1
  for (u32 first = share.first_lane(); first < used; first += loads_in_flight * share.lanes()) {
    u32 missing = 0;
#pragma unroll
    for (i32 i = 0; i < loads_in_flight; ++i) {
      const u32 page = entries[min(first + i * share.lanes(), used - 1) * pages.page_stride];
      missing |= page >= pages.page_count ? 1U << i : 0;
    }
#pragma unroll 1
    for (; missing != 0; missing &= missing - 1) {
      const i32 key = min(first + (__ffs(static_cast<i32>(missing)) - 1) * share.lanes(), used - 1) * pages.page_size;
      const Interval keys{sequence.kv.offset + key,
                          sequence.kv.offset + key + min(pages.page_size, sequence.kv.len - key) - 1};
#pragma unroll 1
      for (i32 h = 0; h < (Mask::uses_head ? batch.heads : 1); ++h) {
        if (keeps_a_key<Mask, Checks>(data, context_of(batch, b, h, sequence), keys)) return {Cause::bad_page, 0, b};
      }
    }
  }
  return {};
}

}  // namespace maskl::device
