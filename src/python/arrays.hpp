// Views of Python's arrays, without copying. They are valid while the array lives.
#pragma once

#include <nanobind/nanobind.h>

#include <cstdint>
#include <string_view>

#include "maskl/maskl.hpp"

namespace maskl::python {

namespace nb = nanobind;

enum class Use : std::uint8_t { read, write };

/// `name` is what an error calls the array.
Tensor tensor_of(nb::handle array, std::string_view name, Use use = Use::read);

/// The part of a contiguous array that is aligned as workspaces must be.
Workspace workspace_of(nb::handle array, Device device);

/// What an array needs beyond a workspace's size, so that it holds that workspace wherever it starts.
inline constexpr std::size_t workspace_alignment = 256;

}  // namespace maskl::python
