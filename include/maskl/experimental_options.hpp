// The one table of a call's options, from which the C and Python bindings and the checks of memory follow. An option
// has the same name in every language, and its type in Inputs decides what it accepts. These names may change in any
// release.
#pragma once

#include <string_view>
#include <type_traits>
#include <variant>

#include "maskl/maskl.hpp"

// clang-format off
/// X(field of Inputs, whether a plan depends on what it holds)
#define MASKL_INPUT_OPTIONS(X) \
  X(scale, false)              \
  X(q_offset, true)            \
  X(kv_offset, true)           \
  X(cu_seqlens_q, true)        \
  X(cu_seqlens_kv, true)       \
  X(q_lens, true)              \
  X(kv_lens, true)             \
  X(max_q_len, false)          \
  X(max_kv_len, false)         \
  X(page_table, false)         \
  X(q_tail, false)             \
  X(q_scale, false)            \
  X(k_scale, false)            \
  X(v_scale, false)            \
  X(sinks, false)              \
  X(dropout, false)            \
  X(seed, false)

/// X(field of RunOptions, its flag in C)
#define MASKL_RUN_FLAGS(X)                      \
  X(check_reads, MASKL_RUN_CHECK_READS)         \
  X(batch_invariant, MASKL_RUN_BATCH_INVARIANT) \
  X(for_backward, MASKL_RUN_FOR_BACKWARD)       \
  X(deterministic, MASKL_RUN_DETERMINISTIC)     \
  X(trust_reads, MASKL_RUN_TRUST_READS)         \
  X(clear_unused, MASKL_RUN_CLEAR_UNUSED)
// clang-format on

namespace maskl::experimental {

/// The tensor that an option holds, or null. It is const if the option is.
template <class Option>
auto* tensor_in(Option& option) {
  using Result = std::conditional_t<std::is_const_v<Option>, const Tensor*, Tensor*>;
  if constexpr (std::is_same_v<const Option, const Tensor>) {
    return &option;
  } else if constexpr (requires { option.has_value(); }) {
    return option.has_value() ? tensor_in(*option) : nullptr;
  } else if constexpr (requires { option.held; }) {
    return std::get_if<Tensor>(&option.held);
  } else {
    return Result{};
  }
}

/// Calls visit(name, tensor) for each tensor of the inputs but q, k and v.
template <class SomeInputs, class Visit>
void for_each_setting(SomeInputs& inputs, Visit visit) {
  const auto visit_held = [&](std::string_view name, auto& option) {
    if (auto* tensor = tensor_in(option)) visit(name, *tensor);
  };
  for (auto& param : inputs.params) visit_held(param.name, param.value);
#define MASKL_VISIT(name, is_planned) visit_held(#name, inputs.name);
  MASKL_INPUT_OPTIONS(MASKL_VISIT)
#undef MASKL_VISIT
}

}  // namespace maskl::experimental
