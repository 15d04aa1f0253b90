// What the audit writes over a call's results: NaN for a fault, and zeros in the rows of no sequence.
#pragma once

#include "audit/tasks.cuh"

namespace maskl::device {

/// A NaN in each type of float, or two.
constexpr u32 nan_bits = 0xffffffffU;

/// The warps take turns at the rows.
__device__ __noinline__ inline void fill_rows(const Written& tensor, const Batch& batch, i32 b, RowRange rows, u32 bits,
                                              Share share) {
  const i32 outer = (tensor.of_keys ? batch.kv : batch.q).starts != nullptr ? 0 : b;
  const i32 heads = tensor.of_keys ? batch.kv_heads : batch.heads;
#pragma unroll 1
  for (i32 row = rows.first + share.index; row < min(rows.end, tensor.row_count); row += share.count) {
    u32* first = row_of<u32>(tensor.rows, outer, 0, row);
#pragma unroll 2
    for (u32 i = lane_index(); i < heads * tensor.row_words; i += warp_size) {
      first[i / tensor.row_words * tensor.rows.head_stride + i % tensor.row_words] = bits;
    }
  }
}

/// One warp makes the fault's rows NaN, and reports it.
__device__ __noinline__ inline void mark_fault(const AuditArguments& args, Fault fault) {
  const Batch& batch = args.batch;
  const bool spoils_all = spoils_the_batch(fault.cause) || fault.sequence < 0;
  fault.sequence = max(fault.sequence, 0);
  const i32 end = spoils_all ? batch.sequences : fault.sequence + 1;
#pragma unroll 1
  for (const Written& tensor : args.written) {
    if (tensor.rows.data == nullptr) break;
    const Axis& axis = tensor.of_keys ? batch.kv : batch.q;
    if (fault.cause == Cause::starts_decrease && fault.subject == (tensor.of_keys ? 1 : 0)) {
      fill_rows(tensor, batch, 0, {0, axis.packed_tokens}, nan_bits, {0, 1});
      continue;
    }
    const i32 room = tensor.of_keys ? args.lengths.kv_room : args.lengths.q_room;
#pragma unroll 1
    for (i32 b = spoils_all ? 0 : fault.sequence; b < end; ++b) {
      fill_rows(tensor, batch, b, claimed_by(axis, room, b), nan_bits, {0, 1});
    }
  }
  if (lane_index() == 0) *static_cast<volatile u64*>(args.report.word) = word_of(fault, args.report.owner);
}

MASKL_INLINE void mark_sums(const AuditArguments& args) {
#pragma unroll 1
  for (const AuditedSums& sums : args.sums) {
#pragma unroll 1
    for (i64 i = lane_index(); i < sums.halves; i += warp_size)
      static_cast<unsigned short*>(sums.data)[i] = static_cast<unsigned short>(nan_bits);
  }
}

/// Visits the rows of no sequence that are this warp's to clear, and returns whether there are any. It writes them only
/// if it `acts`. Gap b follows sequence b; a packed batch also has one before its first sequence and one after its
/// last.
MASKL_INLINE bool visit_unused(const AuditArguments& args, Share warp, bool acts) {
  const Batch& batch = args.batch;
  const Axis& axis = batch.q;
  const i32 inner_gaps = axis.used != nullptr ? batch.sequences : 0;
  const i32 sharers = max(warp.count / max(inner_gaps, 1), 1);
  const i32 inner_tasks = inner_gaps * sharers;
  bool has_rows = false;
#pragma unroll 1
  for (i32 task = warp.index - (axis.starts != nullptr ? 2 * warp.count : 0); task < inner_tasks; task += warp.count) {
    const i32 b = max(task, 0) / sharers;
    const Share share = task < 0 ? warp : Share{task % sharers, sharers};
    RowRange rows{};
    if (task >= 0) {
      rows = {claimed_by(axis, args.lengths.q_room, b).end, room_of(axis, args.lengths.q_room, b).end};
    } else {
      rows = task < -warp.count ? RowRange{0, start_of(axis, 0)}
                                : RowRange{start_of(axis, batch.sequences), axis.packed_tokens};
    }
    has_rows |= rows.first + share.index < rows.end;
#pragma unroll 1
    for (i32 i = 0; acts && args.written[i].rows.data != nullptr; ++i) {
      fill_rows(args.written[i], batch, b, rows, args.written[i].unused, share);
    }
  }
  if (!has_rows || acts || axis.starts == nullptr) return has_rows;
  // Starts that decrease make every row NaN.
  bool decreases = false;
#pragma unroll 1
  for (i32 b = lane_index(); b < batch.sequences; b += warp_size) decreases |= axis.starts[b + 1] < axis.starts[b];
  return !uniform(decreases);
}

}  // namespace maskl::device
