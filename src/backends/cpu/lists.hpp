// Gathering for `g(kv) in list[...]`. The lists are the plan: each pass reads them where they lie, in time and memory
// that are linear in them.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "abi/lists.h"
#include "backends/cpu/tile.hpp"
#include "compiler/schedule/selection.hpp"

namespace maskl::cpu {

/// The listed part of one call.
struct Lists {
  const schedule::Selection& selection;
  std::span<const Value* const> arguments;
  MaskFunction* mask;    ///< What else a listed key must meet; null if nothing.
  const Tables& tables;  ///< That mask's.
};

/// One of `count` shares of a sequence's keys, which are dealt out a tile's width at a time.
struct KeyShare {
  std::int64_t index = 0;
  std::int64_t count = 1;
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
      const Queries group = read_group(first, end);
      if (!runs_.empty()) visit(group);
      first += group.count;
    }
  }

  /// Calls visit(keys, mask) for the group's keys, each of which comes once.
  template <class Visit>
  void for_each_tile(Visit visit) const {
    const TileMask mask{lists_.mask, &frame_};
    Tokens keys;
    for (const abi::KeyRun run : runs_) {
      for (abi::i32 key = run.first; key < run.end;) {
        const int length = std::min(run.end - key, tile_columns - keys.count);
        keys.are_in_order = keys.count == 0;
        for (int i = 0; i < length; ++i) keys.each[keys.count + i] = key + i;
        key += length;
        if ((keys.count += length) < tile_columns) continue;
        visit(keys, mask);
        keys.count = 0;
      }
    }
    if (keys.count > 0) visit(keys, mask);
  }

 private:
  void point_at(const Item& item, KeyShare share);
  ir::Row list_of(std::int64_t row);
  Queries read_group(std::int64_t first, std::int64_t end);
  template <class Entry>
  void read_entries(std::int64_t count, Entry entry);
  void keep_share();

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
  /// What runs_ was read from, so that heads and rows of tiles with one list read it once.
  std::optional<ir::Row> list_;
  std::vector<abi::KeyRun> runs_;
  std::vector<abi::KeyRun> spare_runs_;
  /// A bit for each key, set while a list is read at the first key of each run so far.
  std::vector<std::uint64_t> seen_;
};

}  // namespace maskl::cpu
