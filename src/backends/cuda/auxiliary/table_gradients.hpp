// The gradients of a score's reads by query and key. A tiled backward kernel leaves each to a launch of its own, which
// sums it on chip over the sequences and heads that share its entries. See kernels/tables/kernel.cuh.
#pragma once

#include <deque>
#include <optional>
#include <string>

#include "abi/tables.h"
#include "backends/cuda/families/family.hpp"
#include "backends/cuda/families/tiles.hpp"

namespace maskl::cuda {

class TableGradients {
 public:
  /// They follow a backward kernel with these tiles, and read its plan and its statistics.
  TableGradients(const DeviceProgram& program, const Tiles& of_backward);
  TableGradients(const TableGradients&) = delete;
  TableGradients& operator=(const TableGradients&) = delete;

  /// The score with the derivatives that are left to that kernel.
  const ProgramData& score_of_backward() const { return score_of_backward_.value(); }
  /// Those whose gradients launch() writes whole, in the caller's type.
  const passes::ParameterSet& stored_parameters() const { return stored_; }

  /// Those that this batch needs, or with null any.
  void add_modules(const abi::Batch* batch, ModuleList& modules) const;
  void reserve_workspace(const runtime::Problem& problem, Carver& workspace) const;
  /// Also where that kernel had no items.
  void launch(const runtime::Problem& problem, const abi::BackwardArguments& backward,
              const runtime::GradientOperands& gradients, Carver& workspace, const Bindings& bindings) const;

 private:
  struct Entries {
    Kernel gradient, find_readers, round_sums;
  };
  struct Read {
    Read(const TableGradients& owner, const passes::ReadDerivative& read, std::optional<schedule::TileAxes> axes,
         bool by_squares);

    bool is_needed_for(const abi::Batch& batch) const;

    passes::ReadDerivative derivative;
    std::optional<schedule::TileAxes> stored_by;
    bool leaves_aligned_squares;  ///< Backward itself takes the sequences that abi::aligns_squares().
    Deferred<Entries> module;
  };

  std::string source(const Read& read) const;
  std::size_t parameter_of(const Read& read) const;
  /// It has no planes if there is nothing to write.
  abi::TableArguments lay_out(const Read& read, const runtime::Problem& problem, Carver& workspace) const;
  void cut(abi::TableArguments& arguments, std::int64_t columns, std::int64_t readers, std::int64_t most_parts) const;

  const DeviceProgram& program_;
  const int statistics_queries_;
  Tiles tiles_{};  ///< Its rows are queries.
  int chunk_dims_ = 0;
  std::deque<Read> reads_;
  std::optional<ProgramData> score_of_backward_;
  passes::ParameterSet stored_;
};

}  // namespace maskl::cuda
