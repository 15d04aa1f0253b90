// Gathering for `g(kv) in list[...]`. The lists are the plan: each pass reads them where they lie, in time and memory
// that are linear in them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backends/cpu/tile.hpp"
#include "compiler/schedule/selection.hpp"

namespace maskl::cpu {

/// The listed part of one call.
struct Lists {
  const schedule::Selection& selection;
  std::span<const Value* const> arguments;
  /// Of what else a listed key must meet.
  const Code& code;
  const Tables& tables;
};

/// One of `count` shares of a sequence's keys, which are dealt out a tile's width at a time.
struct KeyShare {
  std::int64_t index = 0;
  std::int64_t count = 1;  ///< A power of two.
};

/// One thread's state.
class ListReader {
 public:
  explicit ListReader(const Pass& call);

  /// Calls visit(queries) for each group of the item's queries that are neighbours and share a list, unless that list
  /// names none of the keys in `share`. Only for_each_tile() may be called meanwhile.
  template <class Visit>
  void for_each_group(const Item& item, Visit visit, KeyShare share = {}) {
    point_at(item, share);
    const std::int64_t end = std::min((item.row.row + 1) * tile_rows, at_.q_len);
    for (std::int64_t first = item.row.row * tile_rows; first < end;) {
      read_group(first, end);
      if (listed_ > 0) visit(group_);
      first += group_.count;
    }
  }

  /// Calls visit(keys, mask) for the group's keys, each of which comes once.
  template <class Visit>
  void for_each_tile(Visit visit) const {
    Tokens keys;
    for (std::size_t first = 0; first < listed_; first += tile_columns) {
      keys.count = static_cast<int>(std::min<std::size_t>(tile_columns, listed_ - first));
      std::copy_n(&keys_[first], keys.count, keys.each.begin());
      visit(keys, mask_for(keys));
    }
  }

 private:
  void point_at(const Item& item, KeyShare share);
  ir::Row list_of(std::int64_t row);
  void read_group(std::int64_t first, std::int64_t end);
  void read_table(const ir::Row& table);
  abi::Extent key_extent() const;
  template <class Entry>
  void read_entries(std::int64_t count, Entry entry);
  TileMask mask_for(const Tokens& keys) const;

  const Pass& call_;
  const Lists& lists_;
  const Tensor& tensor_;
  ir::Interpreter indices_;
  ir::Interpreter blocks_;

  ir::Point at_;
  Frame frame_;
  KeyShare share_;
  std::int64_t shift_ = 0;
  std::int64_t size_ = 1;
  /// What keys_ was read from, so that heads and rows of tiles with one list read it once.
  std::optional<ir::Row> list_;
  Queries group_{};
  std::vector<std::int64_t> chosen_;  ///< The blocks of a table's row.
  /// The first `listed_` are in use.
  std::vector<std::int32_t> keys_;
  std::size_t listed_ = 0;
  /// For each key, the number of the last list that named it.
  std::vector<std::uint16_t> named_by_;
  std::uint16_t list_number_ = 0;
  /// The last answer of list_of(), which ends one group and begins the next.
  std::int64_t asked_row_ = -1;
  ir::Row asked_list_;
};

}  // namespace maskl::cpu
