// Work runs as it is queued, unless its stream is being captured.
#pragma once

#include "emulator/driver/entry.hpp"

namespace maskl::emulator {

/// What the stream's earlier work leaves to the next.
struct Progress {
  u32 first_running = 0;  ///< The earliest launch that a kernel which overlaps its predecessor can run beside, if any.
};

void enqueue(CUstream stream, std::function<void(Progress&)> work);
/// For anything but a kernel.
void enqueue_serial(CUstream stream, std::function<void()> work);

/// Refuses a call that CUDA forbids while this thread captures a stream, unless the thread's mode is relaxed.
void forbid_during_capture();

}  // namespace maskl::emulator
