// The arguments of the kernels that seal a plan and audit a call. Host and device code share this file.
#pragma once

#include "abi/audit.h"
#include "abi/forward.h"

namespace maskl::abi {

constexpr i32 audit_warps = 4;
/// Each is one warp's sum, so that no warp waits for another.
constexpr i32 most_fingerprint_parts = 512;
constexpr i32 loads_in_flight = 4;

/// What a plan that outlives its call starts with.
struct Seal {
  u64 stamp;
  u64 fingerprint[most_fingerprint_parts];
};

/// For each sequence, 0 or else one more than the subject of a bad read.
using Verdict = u32;

struct SealArguments {
  Batch batch;
  Seal* seal;
  u64 stamp;
  i32 fingerprint_parts;
  u32 most_read_whole;
  Verdict* cleared;  ///< The mask's verdicts if no search wrote them, or null.
};

struct VerdictArguments {
  Plan bad_pairs;
  Verdict* verdicts;
  Verdict if_bad;
};

/// A tensor that the call writes, as rows of 32-bit words. Its strides count words.
struct Written {
  Strided rows;
  i32 row_count;  ///< A reordered program has more slots.
  i32 row_words;
  bool of_keys;
  u32 unused;  ///< The bits of a row that belongs to no sequence.
};

/// Zero between launches.
struct RepairWords {
  u32 has_non_finite;
  u32 arrivals;  ///< In the low half. The high half counts those that found a fault.
};

/// The sums over all sequences that backward writes. A fault spoils the first so many, besides dq, dk and dv.
constexpr i32 most_audited_sums = 16;
struct AuditedSums {
  void* data;
  i64 halves;  ///< Of 16 bits.
};

/// A fault names the table of the first so many rows that `segment` searches.
constexpr i32 named_rows = 8;

struct AuditArguments {
  Batch batch;
  LengthRules lengths;
  Report report;
  Stamp stamp;          ///< Leads to the Seal.
  u32 most_read_whole;  ///< As when that was made.
  /// How many tasks of each kind there are, in this order.
  i32 fingerprint_parts, sequence_tasks, page_tasks, row_tasks;
  const Verdict* verdicts[2];  ///< Of the mask and of the score, or null.
  u32 row_subjects[named_rows];
  Written written[3];  ///< Null data ends the list.
  bool clears_unused;
  RepairWords* repair;  ///< Null if the mask keeps every pair.
  union {
    ForwardOperands forward;
    AuditedSums sums[most_audited_sums];
  };
};

}  // namespace maskl::abi
