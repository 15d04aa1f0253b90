// How a plan's rows are ordered and dealt out to blocks.
#pragma once

#include <cstdint>

#include "abi/launch.h"
#include "backends/cuda/codegen/formats.hpp"
#include "backends/cuda/driver/target.hpp"
#include "backends/cuda/families/tickets.hpp"
#include "compiler/schedule/cost.hpp"

namespace maskl::cuda {

/// How many columns stay in L2, if each has this many bytes for one key head.
std::int64_t cached_columns(const Target& target, std::size_t column_bytes);

/// A section's rows are reordered freely, so together they should stream no more than `cached_columns`.
int section_rows_for(const abi::Grid& grid, std::int64_t cached_columns);

/// `resident_blocks` is of the whole GPU.
abi::Work work_for(const abi::Plan& plan, int heads_per_item, std::int64_t cached_columns, int resident_blocks,
                   TicketCounter counter);

/// What forward must move: q, k, v and the output, once each.
double forward_bytes(const Formats& formats, const abi::Batch& batch, const schedule::Extents& extents);

}  // namespace maskl::cuda
