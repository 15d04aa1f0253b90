// A selection as the struct `Lists` that the gathering kernels are instantiated with.
#pragma once

#include <optional>
#include <string>

#include "backends/cuda/families/tiles.hpp"
#include "compiler/schedule/selection.hpp"

namespace maskl::cuda {

/// A constant size of blocks, if it is one that kernels have compiled in.
std::optional<int> run_keys_of(const schedule::Selection& selection);

/// It follows the struct `Mask`, whose Data it reads. Nothing if it would need other tables, or be slow to compile.
std::optional<std::string> emit_lists(schedule::Selection selection, const passes::Hoisted& mask);

/// maskl_NAME(arguments, mask, score), which calls NAME_kernel<Config, Lists, Score>.
std::string list_entry(const char* name, const char* arguments, const Tiles& tiles);

}  // namespace maskl::cuda
