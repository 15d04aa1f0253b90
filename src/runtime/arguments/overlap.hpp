// What a call writes must lie apart from all else that it touches. Nothing here allocates unless it fails.
#pragma once

#include <cstddef>

#include "runtime/arguments/checks.hpp"

namespace maskl::runtime {

/// Against the tensors of `inputs` other than q, k and v.
void check_apart_from_settings(const Checked& written, const Inputs& inputs);

/// A plan's memory, or the part of a workspace that a call needs.
struct Region {
  const char* name;
  const void* data;
  std::size_t bytes;
};

/// Without outputs, as in planning, the data of q, k and v is never read, and so is not looked at.
void check_apart(const Region& region, const Inputs& inputs, const Outputs* outputs = nullptr,
                 const Gradients* gradients = nullptr);

}  // namespace maskl::runtime
