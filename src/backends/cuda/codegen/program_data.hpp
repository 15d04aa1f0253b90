// The kernel argument that carries a program's parameters and tables: its generated declaration, and its bytes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "abi/launch.h"
#include "backends/cuda/driver/carver.hpp"
#include "compiler/passes/pipeline.hpp"
#include "runtime/call.hpp"

namespace maskl::cuda {

/// The type of an element, as device code names it.
std::string_view stored_type(DType dtype);

/// The sequences and heads for which a value can differ: 1 of either where it cannot.
struct Planes {
  int sequences = 1;
  int heads = 1;

  static Planes of(const abi::Batch& batch, ir::Uses uses);
};

/// Every field is a multiple of 8 bytes, so the struct is a list of words.
class ProgramData {
 public:
  static ProgramData of_mask(const passes::Optimised& program);
  static ProgramData of_score(const passes::Optimised& program, bool with_derivatives = false);
  /// The same struct, for a kernel that adds to the gradients of only those reads. It adds to those `by_squares`
  /// only where abi::aligns_squares() holds.
  ProgramData with_reads(std::vector<passes::ReadDerivative> by_read, std::vector<ir::Id> by_squares = {}) const;
  /// The same struct, for a kernel that holds that read's entries and sums its gradient.
  ProgramData holding(const passes::ReadDerivative& read) const;

  const ir::Graph& graph() const { return graph_; }
  const passes::Hoisted& program() const { return program_; }
  /// Null unless it is a mask.
  const passes::TileBounds* bounds() const { return bounds_; }
  const passes::Derivatives* derivatives() const { return derivatives_ ? &*derivatives_ : nullptr; }
  std::optional<ir::Id> held_read() const { return held_read_; }
  const std::vector<ir::Id>& reads_by_squares() const { return reads_by_squares_; }
  /// The parameters that have gradients.
  const std::vector<std::size_t>& differentiated() const { return differentiated_; }
  bool has_tables() const { return !program_.counts.empty() || !program_.tokens.empty(); }
  /// Whether it is a score that changes nothing.
  bool is_identity() const { return graph_[program_.value].op == ir::Op::Var; }
  /// What is computed for each pair: the value, then any derivatives.
  const std::vector<ir::Id>& roots() const { return roots_; }
  /// The expressions that fill the tables, and for a mask the bounds and their summaries.
  const std::vector<ir::Id>& supporting_roots() const { return supporting_; }
  /// Of the program and everything that supports it.
  ir::Uses uses() const { return uses_; }

  std::string declaration() const;

  /// Takes the tables from `memory`, and writes the struct to `words`. `gradients` is by parameter, or empty.
  void pack(const runtime::Problem& problem, Carver& memory, std::vector<std::uint64_t>& words,
            std::span<float* const> gradients = {}) const;

 private:
  ProgramData(const ir::Graph& graph, const passes::Hoisted& program, const passes::TileBounds* bounds,
              const passes::Derivatives* derivatives);

  const ir::Graph& graph_;
  const passes::Hoisted& program_;
  const passes::TileBounds* bounds_;
  std::optional<passes::Derivatives> derivatives_;
  std::optional<ir::Id> held_read_;
  std::vector<ir::Id> reads_by_squares_;
  std::vector<ir::Id> roots_;
  std::vector<ir::Id> supporting_;
  std::vector<std::size_t> parameters_;
  std::vector<std::size_t> differentiated_;
  ir::Uses uses_ = 0;
};

}  // namespace maskl::cuda
