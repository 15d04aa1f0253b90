#pragma once

#include "abi/merge.h"
#include "maskl/maskl.hpp"

namespace maskl::cuda {

/// One module serves every dtype and shape.
inline constexpr const char* merge_source = "#include \"auxiliary/merge.cuh\"\n";

/// There must be a row.
void merge(const abi::MergeArguments& arguments, Device device, Stream stream);

}  // namespace maskl::cuda
