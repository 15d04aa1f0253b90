// Decides whether a call's tokens may be reordered, from its mask, shapes and host scalars, and remembers that.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "compiler/schedule/boxes.hpp"
#include "runtime/call.hpp"
#include "runtime/kernel_key.hpp"
#include "runtime/recent_values.hpp"

namespace maskl::runtime {

/// Nothing for a KernelKey whose keys cannot be reordered.
std::optional<schedule::OrderForm> order_form_of(const passes::Optimised& program, const KernelKey& key);

/// That of the reordered program.
KernelKey reordered_key(KernelKey key, const schedule::OrderForm& form);

class TokenOrders {
 public:
  TokenOrders(schedule::OrderForm form, schedule::BoxCosts costs) : form_(std::move(form)), costs_(std::move(costs)) {}

  const schedule::OrderForm& form() const { return form_; }
  const schedule::BoxCosts& costs() const { return costs_; }

  /// Whether any call of these shapes can be reordered, whatever its scalars, offsets and options.
  bool may_reorder(const Problem& problem) const;
  /// Nothing for the caller's order. Groups leave the last word to the plan, which sees their ids. Shapes and scalars
  /// that were met before take no probing, and no memory.
  std::optional<schedule::Boxes> choose(const Problem& problem) const;

 private:
  std::optional<schedule::Boxes> remembered(const abi::Batch& batch, std::span<const Value* const> arguments) const;

  schedule::OrderForm form_;
  schedule::BoxCosts costs_;
  RecentValues<std::optional<schedule::Boxes>> choices_;
};

/// The lengths alone, padded to those levels.
schedule::Boxes padded_sides(const abi::Batch& batch, int query_level, int key_level);

}  // namespace maskl::runtime
