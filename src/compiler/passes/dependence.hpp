// How an expression depends on the pair (q, kv), and what that costs.
#pragma once

#include <optional>
#include <unordered_map>

#include "compiler/passes/expr.hpp"
#include "compiler/passes/pipeline.hpp"

namespace maskl::passes {

inline constexpr ir::Uses uses_pair = ir::uses_q | ir::uses_kv;

/// The same for every pair of a sequence and head.
inline bool is_uniform(Expr x) { return (x.uses() & (uses_pair | ir::uses_score)) == 0; }

/// The side of an expression that varies with q alone or kv alone.
std::optional<Side> side_of(Expr x);

/// The work that a one-sided expression takes for each token. Its uniform parts are free.
struct TokenCost {
  int steps = 0;              ///< Roughly in additions; it stops counting at a large number.
  bool reads_memory = false;  ///< At an address that varies.
  bool searches = false;      ///< It holds a count, a segment or an `in`.
  bool unordered = false;     ///< It holds a tensor element or a hash, so near tokens can have far values.

  /// Cheaper to read from a table than to compute again for each tile.
  bool is_high() const;
};

class TokenCosts {
 public:
  explicit TokenCosts(const std::vector<Expr>& roots);
  /// Nothing for a node that is not one-sided.
  TokenCost operator[](Expr x) const;

 private:
  std::unordered_map<ir::Id, TokenCost> costs_;
};

}  // namespace maskl::passes
