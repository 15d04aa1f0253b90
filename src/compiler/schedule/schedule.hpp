// How one call's pairs are dealt out to kernels. It is a plain value, and follows from shapes alone.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "compiler/schedule/cost.hpp"

namespace maskl::schedule {

enum class RowOrder : std::uint8_t { in_order, packed_heads, list };
enum class KeyOrder : std::uint8_t { in_order, pages, list };
/// Whether backward's key tiles can take turns at dQ. If not, they only add to its sums, which is a leaner kernel.
/// Where the plan decides, both kernels are launched, and one ends at once.
enum class Turns : std::uint8_t { taken, omitted, by_plan };

struct Part {
  std::size_t kernel = 0;  ///< Among the program's kernels for that pass. The chooser sets it.
  QueryCounts queries{};   ///< Its share of the pairs: those of the sequences with so many queries.
  RowOrder rows = RowOrder::in_order;
  KeyOrder keys = KeyOrder::in_order;
  int packed_heads = 1;  ///< The query heads of one key head that share a tile (GQA).
  /// The most blocks that share a row's keys (split-KV), or in backward a key tile's queries and heads.
  int split = 1;
  TileShape tile{};  ///< Of one head.
  Estimate estimate{};
  /// Whether the score's table of pairs comes as a tile, by TMA. It alone follows the score, and no plan depends on it.
  bool loads_table_tile = false;
  Turns turns = Turns::taken;
  bool is_deterministic = false;   ///< A backward call sets it, and no plan depends on it.
  bool reads_token_tables = true;  ///< The mask's. Those of a selection would hold a search for every key.
};

class Schedule {
 public:
  /// Where only the device knows how many queries each sequence has, few and many get a part each.
  std::span<const Part> forward() const { return {forward_.data(), forward_count_}; }
  void add_forward(const Part& part) { forward_.at(forward_count_++) = part; }

  std::optional<Part> backward;

 private:
  std::array<Part, 2> forward_{};
  std::size_t forward_count_ = 0;
};

}  // namespace maskl::schedule
