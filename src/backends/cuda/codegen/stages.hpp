// A program cut into stages by what each part depends on, and the pieces of text that its struct is made of.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "backends/cuda/codegen/expression.hpp"
#include "backends/cuda/codegen/program_data.hpp"

namespace maskl::cuda {

enum Stage : std::uint8_t { head_stage, query_stage, key_stage, pair_stage };
using StageCosts = std::array<std::size_t, 4>;

/// Past this passes::compile_cost, even a few copies of a program cost more to compile than they save.
inline constexpr std::size_t costliest_unrolled = 200;

/// What follows the Data and the Context in a function of the pair stage.
inline constexpr std::string_view pair_parameters = ", const Head& head, const Query& query, const Key& key";

std::string_view qualifier(bool inlined);
std::string function(std::string_view result, std::string_view name, std::string_view parameters,
                     const std::string& statements, bool inlined = true);
std::string structure(std::string_view name, const std::string& members);
std::string constant(std::string_view name, bool value);

/// What the pair stage gives: the value, and with derivatives those and the indices of their reads.
std::vector<ir::Id> pair_roots_of(const ProgramData& data);

class Stages {
 public:
  Stages(Dialect& dialect, std::span<const ir::Id> roots);

  Dialect& dialect() const { return dialect_; }
  Stage stage_of(ir::Id id) const;
  /// Of computing the roots, once the `given` values are known.
  StageCosts costs_of(std::span<const ir::Id> roots, std::span<const ir::Id> given = {}) const;

  /// A body that is given what the stages that feed `stage` hand on.
  Body body_after(Stage stage) const;
  /// The struct of what a stage before the pair's hands on, and its function.
  std::string emit_early(Stage stage, bool inlined) const;

 private:
  std::string field_name(Stage stage, std::size_t i) const;

  Dialect& dialect_;
  const ir::Graph& graph_;
  const bool is_taped_;  ///< A tape is not cut into stages, which might hand on thousands of values.
  std::array<std::vector<ir::Id>, 3> handed_on_;  ///< By stage: what later stages read.
};

}  // namespace maskl::cuda
