// Runs backward on the tested device, and judges it by the float64 reference. Every tensor here is on the host.
#pragma once

#include <string>
#include <vector>

#include "attention/harness/judge.hpp"

namespace maskl::test {

/// A random d_out, and gradients full of NaN for q, k, v, any sinks and the named parameters.
Gradients poisoned_gradients(Arena& arena, const Inputs& inputs, const std::vector<std::string>& names = {});

/// Runs forward and then backward from one plan, and returns forward's outputs.
Outputs train(Arena& arena, const Attention& attention, const Inputs& inputs, const Gradients& gradients,
              RunOptions options = {});

/// Empty if the gradients are right; otherwise the first fault. Each head's, and each parameter's, must be within twice
/// the accuracy bound. Rows that nothing reaches must be exactly 0.
std::string fault_in(const Gradients& gradients, const Outputs& outputs, const Attention& attention,
                     const Inputs& inputs);

inline std::string training_fault(Arena& arena, const Attention& attention, const Inputs& inputs,
                                  const Gradients& gradients) {
  return fault_in(gradients, train(arena, attention, inputs, gradients), attention, inputs);
}
inline std::string training_fault(Arena& arena, const Attention& attention, const Inputs& inputs) {
  return training_fault(arena, attention, inputs, poisoned_gradients(arena, inputs));
}

/// Whether the GPU has only 64 KiB of shared memory, and says that no backward kernel for these dims fits in that.
bool is_too_wide_to_train(Arena& arena, const Attention& attention, const Inputs& inputs);

bool same_bits(const Gradients& first, const Gradients& second);

}  // namespace maskl::test
