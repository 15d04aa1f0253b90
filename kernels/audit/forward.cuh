// What the audit of a forward call adds to that of any call.
#pragma once

#include "audit/audit.cuh"
#include "audit/repair.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score, class OfMask, class OfScore>
struct ForwardAudit {
  using MaskChecks = OfMask;
  const typename Mask::Data& mask;
  const typename Score::Data& score;

  MASKL_INLINE Fault fault_in_tables(const AuditArguments& args, i32 task) const {
    if constexpr (Config::paged) {
      if (task < args.page_tasks) return fault_in_pages<Mask, OfMask>(args, mask, task);
    }
    const Share share{task - args.page_tasks, args.row_tasks};
    Fault fault = fault_in_rows<OfMask>(args.batch, mask, share);
    if (fault.cause == Cause::none) fault = fault_in_rows<OfScore>(args.batch, score, share);
    fault.subject = fault.subject < named_rows ? args.row_subjects[fault.subject] : 0;
    return fault;
  }

  MASKL_INLINE void repair(const AuditArguments& args, Share warp) const {
    if constexpr (!Mask::keeps_all) repair_rows<Config, Mask, Score, OfMask>(args, mask, score, warp);
  }

  MASKL_INLINE void mark_the_rest(const AuditArguments&) const {}
};

}  // namespace maskl::device
