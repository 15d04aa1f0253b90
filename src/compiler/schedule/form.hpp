// What of a mask's meaning bears on its schedule. It is read from the simplified IR, so equal masks have equal forms.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "compiler/passes/pipeline.hpp"

namespace maskl::schedule {

struct MaskForm {
  bool relates_positions = false;   ///< Some condition depends on a query and a key together.
  bool has_short_rows = false;      ///< It cuts most queries' keys off at both ends, as windows and documents do.
  bool has_global_keys = false;     ///< But most queries also see some keys, such as sinks.
  bool has_global_queries = false;  ///< But some queries see most keys.
  bool has_alternatives = false;    ///< Some such condition stands under `||`, as it does beside global tokens.
  bool has_layout = false;          ///< It reads a table by query and key together, as block layouts and lists do.
  /// The queries and the keys that share one entry of that table.
  std::int64_t layout_queries = 1;
  std::int64_t layout_keys = 1;
  std::int64_t window_keys = 0;  ///< About how far a row stretches, global keys aside, if constants alone decide that.
  std::vector<std::size_t> window_scalars{};  ///< The parameters that do, if they are all ints.
};

MaskForm form_of(const ir::Graph& graph, const passes::Hoisted& mask);

/// For a mask that reads no tensor. It tries keys ever nearer to a few queries of a very long sequence, and gives 0 if
/// their rows have no end.
std::int64_t window_keys_of(const ir::Graph& graph, ir::Id mask, std::span<const Value* const> arguments);

}  // namespace maskl::schedule
