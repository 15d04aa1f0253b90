// Top-k selection: masks that pick their keys by `g(kv) in list[...]`, or by `table[..., g(kv)]`. It is read from the
// simplified IR.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "compiler/passes/pipeline.hpp"

namespace maskl::schedule {

/// The mask is `((kv + shift) // size in list && listed) || remainder`, and no pair is on both sides of the `||`. A
/// list is a set: it is unsorted, and may hold repeats and entries that name no key.
struct Selection {
  /// It has the program's parameters. The expressions below read no tables, so passes::optimise() takes them as masks.
  ir::Graph graph;

  std::size_t parameter = 0;  ///< The int tensor whose rows are the lists.
  /// The parameter is a table instead, and a row lists the blocks at which it is not 0. Their size is then a constant.
  bool is_table = false;
  ir::Id search{};          ///< Whether the key is in the list.
  std::vector<ir::Id> row;  ///< An index for each of its axes but the last. None depends on kv.
  /// Both are free of q, kv and h. The shift is less than 2^32 in size; see abi/lists.h for what an entry names.
  ir::Id shift{}, size{};

  /// Queries with equal `(q + query_shift) // queries_per_list` have the same row. The shift is as above.
  std::int64_t queries_per_list = 1;
  ir::Id query_shift{};

  ir::Id listed{};                  ///< What else a listed key must meet. It may be the constant true.
  std::optional<ir::Id> remainder;  ///< What is kept, listed or not: a window, sinks, the query's own block.

  /// What the row depends on. Without uses_q, `queries_per_list` means nothing.
  ir::Uses row_uses() const;
  bool differs_by_query() const { return (row_uses() & ir::uses_q) != 0; }
  /// Of `size`, if it is a constant.
  std::optional<std::int64_t> constant_size() const;

  /// The greatest divisor n of heads / kv_heads for which heads with equal `h // n` are known to have the same row.
  /// Host scalars help only if `arguments` is given, one for each parameter. This allocates.
  int heads_per_list(int heads, int kv_heads, std::span<const Value* const> arguments = {}) const;
};

/// Nothing if the mask has no such list, or if its remainder does not look short. Since no table's contents are known,
/// one is taken only if tiles would suit it badly: it chooses blocks of 8 keys or more, for single queries or heads.
std::optional<Selection> selection_of(const ir::Graph& graph, const passes::Hoisted& mask);

}  // namespace maskl::schedule
