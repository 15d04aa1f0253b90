// How far from its query a kept key can lie, at any length. Tile bounds cannot say, since a tile is a rectangle, so
// this bounds each Int between planes over (q, kv).
#pragma once

#include <cstdint>
#include <optional>

#include "compiler/passes/expr.hpp"

namespace maskl::passes {

struct Reach {
  bool looks_ahead = true;  ///< False proves that no pair with kv > q is kept.
  /// No pair with q - kv >= window is kept, unless kv < sink_keys.
  std::optional<std::int64_t> window{};
  std::int64_t sink_keys = 0;
};

/// The mask is simplified, and reads no table yet.
Reach reach_of(Expr mask);

}  // namespace maskl::passes
