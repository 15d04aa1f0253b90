// Whether a program's meaning depends on how the queries line up with the keys.
#pragma once

#include <span>
#include <vector>

#include "compiler/passes/bad_reads.hpp"

namespace maskl::passes {

struct Alignment {
  /// A query's position meets a key's in one operator, or both index one axis of a table.
  bool relates_positions = false;
  /// The query's axis in each read such as t[q, kv]. Its size may show which alignment is meant.
  std::vector<AxisRead> pair_tables;
};

/// Text that lines the positions up itself, from q_len and kv_len or as q - q_offset, does not count.
Alignment find_alignment(const ir::Graph& graph, std::span<const ir::Id> roots);

}  // namespace maskl::passes
