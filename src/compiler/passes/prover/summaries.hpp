// What one linear pass over the tokens learns about each tile's queries or keys.
#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "compiler/passes/pipeline.hpp"
#include "compiler/passes/prover/interval.hpp"

namespace maskl::passes {

inline constexpr std::size_t max_summaries = 32;

/// A one-sided value, which matters only at the tokens where `guard` is true.
struct Guarded {
  Side side;
  Expr value;
  Expr guard;
};

/// Each method gives nothing once too few summaries are left.
class Summaries {
 public:
  explicit Summaries(std::vector<Summary>& list) : list_(&list) {}

  /// The least and the greatest value. Only an Int's leave out the tokens that fail the guard.
  std::optional<Interval> extremes(const Guarded& x);

  /// A Bool whose falsehood proves that no query's Int equals any key's, in whatever order the values come.
  std::optional<Expr> may_share_a_value(const Guarded& x, const Guarded& y);

 private:
  Expr reduce(Side side, Summary::Reduce how, Expr value, Range range);
  bool has_room_for(std::size_t more) const { return list_->size() + more <= max_summaries; }

  std::vector<Summary>* list_;
};

}  // namespace maskl::passes
