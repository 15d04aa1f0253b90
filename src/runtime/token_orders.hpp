// Decides whether a call's tokens are reordered, from its mask, shapes and host scalars, and remembers that.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <vector>

#include "compiler/schedule/reorder.hpp"
#include "core/fork.hpp"
#include "runtime/call.hpp"
#include "runtime/kernel_key.hpp"

namespace maskl::runtime {

/// A plan's stamp says whether the program that made it needs the caller's order. Others that use the plan follow it.
inline constexpr std::uint64_t stamped_in_order = 2;
inline std::uint64_t with_order(std::uint64_t stamp, bool needs_callers_order) {
  return needs_callers_order ? stamp | stamped_in_order : stamp & ~stamped_in_order;
}

/// Nothing for a KernelKey whose keys cannot be reordered.
std::optional<schedule::LatticeForm> lattice_of(const passes::Optimised& program, const KernelKey& key);

class TokenOrders {
 public:
  TokenOrders(schedule::LatticeForm form, schedule::BoxCosts costs)
      : form_(std::move(form)), costs_(std::move(costs)) {}

  const schedule::LatticeForm& form() const { return form_; }
  const schedule::BoxCosts& costs() const { return costs_; }

  /// Whether any call of these shapes can be reordered, whatever its scalars, offsets and options.
  bool may_reorder(const Problem& problem) const;
  /// Nothing for the caller's order. Shapes and scalars that were met before take no probing, and no memory.
  std::optional<schedule::Boxes> choose(const Problem& problem) const;

 private:
  std::optional<schedule::Boxes> remembered(const abi::Batch& batch, std::span<const Value* const> arguments) const;

  struct Choice {
    std::vector<std::int64_t> key;
    std::optional<schedule::Boxes> boxes;
  };
  schedule::LatticeForm form_;
  schedule::BoxCosts costs_;
  mutable Mutex choosing_;
  mutable std::vector<Choice> choices_;  ///< The latest first.
};

/// The call that a reordered program gets.
class ReorderedProblem {
 public:
  ReorderedProblem(const Problem& given, const schedule::Boxes& boxes);
  ReorderedProblem(const ReorderedProblem&) = delete;
  ReorderedProblem& operator=(const ReorderedProblem&) = delete;

  const Problem& get() const { return problem_; }

 private:
  std::array<Value, schedule::box_parameters> values_;
  std::array<const Value*, ir::max_parameters> arguments_{};
  Problem problem_;
};

}  // namespace maskl::runtime
