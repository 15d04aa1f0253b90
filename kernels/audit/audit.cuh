// The kernel that follows attention. While that runs, it looks for faults in the call's input. Afterwards it has
// nothing to do, unless it found one, a result is not finite, or rows are to be cleared.
#pragma once

#include "audit/fingerprint.cuh"
#include "audit/reads.cuh"
#include "audit/results.cuh"

namespace maskl::device {

/// A lane for each sequence.
MASKL_INLINE Fault fault_in_sequences(const AuditArguments& args, i32 task, bool is_foreign) {
  const i32 b = task * warp_size + lane_index();
  if (is_foreign) return {b == 0 ? Cause::foreign_plan : Cause::none};
  if (b >= args.batch.sequences) return {};
  Fault fault = fault_in_sequence(args.batch, args.lengths, b);
#pragma unroll
  for (const Verdict* verdicts : args.verdicts) {
    const Verdict verdict = verdicts != nullptr ? verdicts[b] : 0;
    if (verdict != 0 && fault.cause == Cause::none) fault = {Cause::bad_read, verdict - 1, b};
  }
  return fault;
}

/// Each lane returns its own finding.
template <class Pass>
MASKL_INLINE Fault run_task(const AuditArguments& args, const Pass& pass, i32 task) {
  const bool foreign = is_foreign(args.stamp);
  Fault fault;
  if (task < args.fingerprint_parts) {
    const u64 planned = reinterpret_cast<const Seal*>(args.stamp.found)->fingerprint[task];
    const u64 now = fingerprint_of<typename Pass::MaskChecks>(args, pass.mask, task);
    if (planned != now && lane_index() == 0) fault.cause = Cause::stale_plan;
  } else if (task -= args.fingerprint_parts; task < args.sequence_tasks) {
    return fault_in_sequences(args, task, foreign);
  } else {
    fault = pass.fault_in_tables(args, task - args.sequence_tasks);
    // Lengths that make no sense are the cause of whatever else is wrong with their sequence.
    if (fault.cause != Cause::none && fault.sequence >= 0) {
      if (fault_in_sequence(args.batch, args.lengths, fault.sequence).cause != Cause::none) return {};
    }
  }
  return foreign ? Fault{} : fault;
}

/// Returns whether these tasks find a fault, and if it `acts`, marks each.
template <class Pass>
MASKL_INLINE bool run_tasks(const AuditArguments& args, const Pass& pass, Share share, bool acts) {
  const i32 tasks = args.fingerprint_parts + args.sequence_tasks + args.page_tasks + args.row_tasks;
  bool found = false;
#pragma unroll 1
  for (i32 task = share.index; task < tasks; task += share.count) {
    const Fault mine = run_task(args, pass, task);
    u32 finders = __ballot_sync(all_lanes, mine.cause != Cause::none);
    found |= finders != 0;
#pragma unroll 1
    while (acts && finders != 0) {
      const i32 lane = __ffs(static_cast<i32>(finders)) - 1;
      const Fault fault{static_cast<Cause>(__shfl_sync(all_lanes, static_cast<u32>(mine.cause), lane)),
                        __shfl_sync(all_lanes, mine.subject, lane), __shfl_sync(all_lanes, mine.sequence, lane)};
      mark_fault(args, fault);
      finders &= ~__ballot_sync(all_lanes, mine.sequence == fault.sequence);
    }
  }
  return found;
}

/// Repairs would undo the marks of a fault, so the warp that is last to finish them runs every task again. It alone
/// returns true, if any warp has `found` a fault.
MASKL_INLINE bool finish_repairs(RepairWords& words, Share warp, bool found) {
  constexpr u32 one_fault = 1 << 16;
  __threadfence();
  __syncwarp();
  u32 arrivals = found ? one_fault + 1 : 1;
  if (lane_index() == 0) arrivals += atomicAdd(&words.arrivals, arrivals);
  arrivals = uniform(arrivals);
  if (arrivals % one_fault != warp.count) return false;
  __threadfence();
  if (lane_index() == 0) words = {};
  return arrivals >= one_fault;
}

/// Its loops have two turns, to look and to act, so that their long bodies are compiled once.
template <class Pass>
MASKL_INLINE void audit_kernel(const AuditArguments& args, const Pass& pass) {
  const Share warp = share_of_grid();
  Share tasks = warp;
  if (args.repair != nullptr) prefetch_line(args.repair);  // Reading it is all that most calls wait for.
#pragma unroll 1
  for (bool acts = false, clears = args.clears_unused, inspects = true;; acts = true) {
    if (clears) clears = visit_unused(args, warp, acts);
    if (inspects) inspects = run_tasks(args, pass, tasks, acts);
    if (acts) {
      if (inspects) pass.mark_the_rest(args);
      return;
    }
    wait_for_previous_kernel();
    if (args.repair != nullptr && *static_cast<volatile u32*>(&args.repair->has_non_finite) != 0) {
      pass.repair(args, warp);
      inspects = finish_repairs(*args.repair, warp, inspects);
      tasks = {0, 1};
    }
    if (!clears && !inspects) return;
  }
}

/// Forward has judged the reads, and the NaN that it left reaches the gradients.
template <class Checks>
struct BackwardAudit {
  using MaskChecks = Checks;
  const typename Checks::Data& mask;

  MASKL_INLINE Fault fault_in_tables(const AuditArguments&, i32) const { return {}; }
  MASKL_INLINE void repair(const AuditArguments&, Share) const {}
  MASKL_INLINE void mark_the_rest(const AuditArguments& args) const { mark_sums(args); }
};

}  // namespace maskl::device
