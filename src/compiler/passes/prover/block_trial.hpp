// A condition that intervals cannot see into, such as `hash(q // 64, kv // 64) % 10 == 0`, may still be constant over
// blocks. A tile holds few of those, so each can be tried.
#pragma once

#include <optional>

#include "compiler/passes/prover/interval.hpp"

namespace maskl::passes {

/// The two quotients through which alone a condition reads q and kv.
struct BlockIndices {
  Expr query;
  Expr key;
};

/// Nothing unless the Bool is small, defeats intervals, and has no other condition within it.
std::optional<BlockIndices> block_indices_of(Expr condition);

/// Exact on tiles that span at most four blocks each way, given the intervals of the two indices.
Interval try_each_block(Expr condition, const BlockIndices& indices, const Interval& queries, const Interval& keys);

}  // namespace maskl::passes
