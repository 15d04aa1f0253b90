// From the structs of maskl.h to those of maskl.hpp.
#pragma once

#include <cstdint>
#include <string_view>

#include "core/fail.hpp"
#include "maskl/capacity.hpp"
#include "maskl/maskl.h"
#include "maskl/maskl.hpp"
#include "maskl/properties.hpp"

namespace maskl::c {

template <class T>
T& required(std::string_view name, T* pointer) {
  if (pointer == nullptr) fail(ErrorCode::argument, "'{}' must not be null", name);
  return *pointer;
}

/// Flags that this release does not know are an `unsupported` error.
void check_flags(std::uint32_t flags, std::uint32_t known);

Params params_of(const maskl_param* given, std::size_t count);
/// Writes the fields that the caller's struct has, and zeroes those that are newer than this release.
void write(const MaskProperties& properties, maskl_mask_properties* given);

Source source_of(const maskl_source* given);
/// The result lasts until this thread's next call. It is reused, so that a planned call allocates nothing.
const Inputs& inputs_of(const maskl_inputs* given, bool may_lack_qkv = false);
Capacity capacity_of(const maskl_capacity* given);
Outputs outputs_of(const maskl_outputs* given);
/// Reused as the inputs are.
const Gradients& gradients_of(const maskl_gradients* given);
/// With the names in d_params, and nothing else.
Gradients wanted_gradients_of(const maskl_gradients* given);
Signature signature_of(const maskl_signature* given);
RunOptions options_of(const maskl_run_options* given);
ExportOptions options_of(const maskl_export_options* given);

}  // namespace maskl::c
