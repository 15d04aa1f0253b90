// Plans for the gathering kernels: a selection's own lists, or for any other mask the tiles that it keeps.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "abi/gather.h"
#include "backends/cuda/families/family.hpp"
#include "compiler/schedule/selection.hpp"

namespace maskl::cuda {

/// Keys, entries, items and steps stay below this, so that 32 bits hold their sums.
constexpr std::int64_t most_counted = 1 << 28;

/// In a Part of a gathering kernel, `packed_heads` and `tile.queries` are the rows of one list, `tile.keys` is a step,
/// and `split` is the number of parts that all lists are dealt into, or 1 if they stay whole.
class ListPlanner {
 public:
  explicit ListPlanner(const DeviceProgram& program);

  const std::optional<schedule::Selection>& selection() const { return selection_; }
  /// The type `Lists`, which follows the struct `Mask`.
  const std::string& declaration() const { return declaration_; }

  /// The most heads that can share a list.
  int heads_per_list(const abi::Batch& batch) const;
  /// The most queries, up to `wanted`, that can.
  int queries_per_list(int wanted) const;
  /// The room for one list's runs.
  std::int64_t runs_per_list(const runtime::Problem& problem) const;
  /// A guess at how many of them are used.
  double used_runs(const runtime::Problem& problem) const;
  /// Whether 32 bits can count its rows and keys.
  bool fits(const Assignment& work) const;
  /// Whether the lists of a table would dwarf it, as when many heads repeat them. Under batch_invariant no shape may
  /// decide, and any might.
  bool may_dwarf_table(const Assignment& work) const;
  /// Without any memory.
  abi::ListPlan slots_of(const Assignment& work) const;
  /// A guess at how many keys a selection's list names, and how many more its remainder keeps.
  double listed_keys(const runtime::Problem& problem, const schedule::Extents& extents) const;
  double other_keys() const;
  /// A call's share of what a plan of tiles would spend on searching the lists.
  double search_microseconds(const runtime::Problem& problem, const schedule::Extents& extents) const;

  struct Layout {
    abi::ListPlan lists;
    abi::Deal deal;  ///< Its costs are the caller's to set.
    abi::Plan tiles;
    bool are_tiny;  ///< A thread makes each list.
  };
  /// Only a table's lists may be given less room than runs_per_list(), and then they may be abi::spilled.
  Layout lay_out(const Assignment& work, Carver& memory, int most_runs = abi::position_limit) const;
  void add_modules(ModuleList& modules) const;
  /// Of the layout that this thread made last.
  void launch(const Layout& layout, const Bindings& bindings) const;
  /// A selection's lists need the mask's count tables, and no others.
  void fill_counts(const abi::Batch& batch, const Bindings& bindings) const;

 private:
  /// What a selection keeps besides its lists, as a mask of its own.
  struct Remainder {
    explicit Remainder(const schedule::Selection& selection);
    passes::Optimised optimised;
    ProgramData mask;
    Deferred<Planner> planner;
  };
  struct Kernels {
    Kernel count, tiny_lists, short_lists, long_lists, deal;
  };

  bool is_table() const { return selection_ && selection_->is_table; }
  bool has_long_lists() const { return selection_ && !is_table(); }
  bool has_counts() const { return selection_ && !program_.mask.program().counts.empty(); }
  std::string source() const;
  abi::Plan lay_out_tiles(const Assignment& work, const MaskTraits& mask, Carver& memory) const;

  const DeviceProgram& program_;
  std::optional<schedule::Selection> selection_;
  std::string declaration_ = "using Lists = TileLists<Mask>;\n";
  std::unique_ptr<Remainder> remainder_;
  Deferred<Kernels> kernels_;
  /// The last answer of heads_per_list(), below the numbers of heads that it was for.
  mutable std::atomic<std::uint64_t> known_heads_ = 0;
};

}  // namespace maskl::cuda
