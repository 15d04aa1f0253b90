// What the backward kernels share that run from a transposed plan of tiles, and the linear passes around them.
#pragma once

#include <span>
#include <string>
#include <string_view>

#include "backends/cuda/auxiliary/table_gradients.hpp"
#include "backends/cuda/families/family.hpp"
#include "backends/cuda/families/tiles.hpp"

namespace maskl::cuda {

/// What the cost model knows of a kernel. The times are of one block, while its SM holds all the blocks that it can.
struct BackwardSpeed {
  double step_microseconds;
  double item_microseconds;
  double query_step_microseconds = 0;  ///< Where blocks of queries are items too.
};

/// Of one step's five products, for a whole SM. Below some dim the arithmetic on each pair takes longer than they do.
double step_product_microseconds(const Formats& formats, const Tiles& tiles);

class TiledBackward : public BackwardKernel {
 public:
  struct Description {
    std::string_view title;
    std::string_view include;  ///< It has the family's backward_kernel().
    BackwardSpeed speed;
    bool is_alternative;          ///< Another comes before it, which runs all calls with batch_invariant.
    bool can_omit_turns = false;  ///< It honours Config::takes_turns.
    bool halves_items = false;    ///< See abi::BackwardArguments::halved_items.
    /// If not 0, a key tile is so many items, and each block of queries is one that sums its own dQ.
    int key_sweeps = 0;
    int teams = 1;          ///< The items that a block works on at once.
    int table_queries = 0;  ///< Of a step: those for which it has room for the score's table of pairs.
    int block_items = 1;    ///< The most that a block can claim at once, to take them one after another.
  };
  TiledBackward(const DeviceProgram& program, const Tiles& tiles, const Description& description);

  std::optional<schedule::Part> propose(const runtime::Problem& problem, schedule::QueryCounts queries) const override;
  void add_plan_modules(const schedule::Part* part, ModuleList& modules) const override;
  void add_launch_modules(const Assignment* work, ModuleList& modules) const override;
  void reserve_plan(const Assignment& work, Carver& plan) const override { lay_out(work.problem.batch, plan); }
  void plan(const Assignment& work, Carver& plan, const Bindings& bindings) const override;
  passes::ParameterSet stored_parameters() const override { return tables_.stored_parameters(); }
  void reserve_workspace(const Assignment& work, bool deterministic, Carver& workspace) const override;
  void launch(const Assignment& work, Carver* plan, Carver& workspace, const Tensors& tensors,
              const Bindings& bindings) const override;

 protected:
  /// Adds what this kernel alone needs.
  virtual void complete(abi::BackwardArguments& /*arguments*/, const Tensors& /*tensors*/) const {}
  /// Its blocks then draw tickets. Otherwise each item has a block.
  virtual bool is_persistent() const { return false; }
  /// See abi::BackwardArguments. One key tile alone needs no turn.
  virtual int most_keepers_by_turns(bool /*deterministic*/) const { return 1; }

  /// dK or dV as items write it, in the workspace if they are split.
  static runtime::Rows parts_of(const abi::BackwardArguments& arguments, const abi::Strided& parts);

  const DeviceProgram& program_;
  const Tiles tiles_;
  const Description description_;

 private:
  /// Of the main kernel. The last also takes turns, and sums the gradients of the score's reads exactly.
  enum class Variant : std::uint8_t { with_turns, without_turns, exact };
  struct Main {
    Kernel backward, residues;
    TableKernels score_tables;
  };
  struct Passes {
    Kernel statistics, finish_dq, sum_parts, sink_gradients, clear_unused;
  };

  bool has_score() const { return !program_.score.is_identity(); }
  bool plan_may_pick_turns() const;
  /// On one SM.
  int items_at_once() const { return tiles_.resident_blocks * description_.teams; }
  schedule::Turns turns_for(const runtime::Problem& problem, const schedule::Extents& extents,
                            schedule::RowLengths steps) const;
  std::string config() const;
  std::string source(Variant variant, bool loads_table) const;
  Deferred<Main> defer(Variant variant, bool loads_table) const;
  const Deferred<Main>& module_of(Variant variant, bool loads_table) const {
    return modules_[static_cast<std::size_t>(variant)][loads_table];
  }
  /// Those that are launched: one, or two for the plan to choose from.
  std::span<const Variant> variants_of(const schedule::Part& part) const;
  Variant deterministic_variant() const;
  int shared_bytes(bool loads_table) const;
  std::string passes_source() const;
  std::int64_t cached_queries(const abi::Batch& batch) const;
  /// Of the wider of dK and dV.
  std::int64_t key_chunks_of(const abi::Batch& batch) const;
  abi::Plan lay_out(const abi::Batch& batch, Carver& memory) const;
  abi::BackwardArguments lay_out_workspace(const Assignment& work, Carver& workspace) const;
  abi::Work work_of(const Assignment& work, const abi::Plan& plan, bool deterministic, TicketCounter counter) const;
  int halved_items_for(const Assignment& work, const abi::Work& dealt) const;
  int block_items_for(const abi::BackwardArguments& arguments) const;
  void launch_passes_and_kernel(const schedule::Part& part, abi::BackwardArguments& arguments, const Tensors& tensors,
                                const Bindings& bindings) const;
  void clear_unused(const abi::BackwardArguments& arguments, const runtime::Operands& operands, CUstream stream) const;

  const TableGradients tables_{program_, tiles_};
  Deferred<Main> modules_[3][2] = {{defer(Variant::with_turns, false), defer(Variant::with_turns, true)},
                                   {defer(Variant::without_turns, false), defer(Variant::without_turns, true)},
                                   {defer(Variant::exact, false), defer(Variant::exact, true)}};
  Deferred<Passes> passes_;  ///< They compile beside it, and all masks share them.
};

}  // namespace maskl::cuda
