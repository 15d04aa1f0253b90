// The few words that the audit needs outside any workspace.
#pragma once

#include <memory>

#include "abi/audit_launch.h"
#include "backends/cuda/driver/driver.hpp"
#include "runtime/faults.hpp"

namespace maskl::cuda {

/// A word of host memory that every GPU can write. A context must be current.
std::unique_ptr<runtime::Mailbox::Word> take_report_word();

/// Words that no launch uses at the same time as this one. A launch that is being captured gets its own for good, since
/// clearing words of its workspace would add a node to the graph.
abi::RepairWords* repair_words_for(const Gpu& gpu, CUstream stream);

}  // namespace maskl::cuda
