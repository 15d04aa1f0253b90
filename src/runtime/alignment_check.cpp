#include "runtime/alignment_check.hpp"

#include "core/fail.hpp"
#include "runtime/faults.hpp"

namespace maskl::runtime {
namespace {

/// What gives a side's lengths, or null if its shape does.
const abi::i32* source_of(const abi::Axis& axis) { return axis.used != nullptr ? axis.used : axis.starts; }

const char* kind_of(const abi::Axis& axis) {
  if (axis.used != nullptr) return "a list of lengths";
  return axis.starts != nullptr ? "cu_seqlens" : "the shape";
}

}  // namespace

/// A table with just one row for each query, as in cross attention, could not be read with the queries at the end.
bool AlignmentCheck::fits_both_ways(Problem problem) const {
  if (pair_tables_.reads().empty() || problem.batch.q.max_len > problem.batch.kv.max_len) return false;
  problem.batch.q.offset.kind = abi::Offset::align_end;
  return pair_tables_.unproved(problem, IndexRanges::Given::values).empty();
}

bool AlignmentCheck::check(const Problem& problem) const {
  const abi::Axis &q = problem.batch.q, &kv = problem.batch.kv;
  const bool is_alike = std::string_view(kind_of(q)) == kind_of(kv);
  if (is_alike && (source_of(q) != nullptr ? source_of(q) == source_of(kv) : q.max_len == kv.max_len)) return false;
  if (kv.max_len == 0 || !(relates_positions_ || fits_both_ways(problem))) return false;
  if (is_alike && source_of(q) != nullptr) return true;
  const std::string lengths =
      is_alike ? fmt::format("there are {} queries and {} keys", q.max_len, kv.max_len)
               : fmt::format("{} gives the number of queries and {} that of keys", kind_of(q), kind_of(kv));
  fail(ErrorCode::argument, "{}, and the text relates their positions, but there is no q_offset{}", lengths,
       advice_for(abi::Cause::offset_missing));
}

}  // namespace maskl::runtime
