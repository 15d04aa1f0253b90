#include "backends/cuda/driver/module.hpp"

#include <array>
#include <limits>

#include "backends/cuda/driver/gate.hpp"
#include "backends/cuda/driver/images.hpp"
#include "backends/cuda/driver/library.hpp"
#include "core/fail.hpp"

namespace maskl::cuda {

void Kernel::launch(const LaunchShape& shape, CUstream stream, std::initializer_list<const void*> arguments) const {
  if (shape.blocks > std::numeric_limits<std::int32_t>::max()) {
    fail(ErrorCode::limit, "a launch of {} blocks passes CUDA's limit", shape.blocks);
  }
  CUlaunchAttribute overlap{};
  overlap.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  overlap.value.programmaticStreamSerializationAllowed = 1;
  CUlaunchConfig config{};
  config.gridDimX = static_cast<unsigned>(shape.blocks);
  config.gridDimY = shape.blocks_y;
  config.blockDimX = shape.threads;
  config.gridDimZ = config.blockDimY = config.blockDimZ = 1;
  config.sharedMemBytes = shared_bytes_ + shape.more_shared_bytes;
  config.hStream = stream;
  config.attrs = &overlap;
  config.numAttrs = (take_overlap() || shape.overlaps_previous) && library_->gpu().capability >= 90 ? 1 : 0;
  std::array<const void*, 8> with_gate{};
  std::size_t count = 0;
  for (const void* argument : arguments) {
    if (argument != nullptr) with_gate.at(count++) = argument;
  }
  with_gate.at(count) = &current_gate();
  library_->note_launch(stream);
  check(driver().LaunchKernelEx(&config, reinterpret_cast<CUfunction>(handle_), const_cast<void**>(with_gate.data()),
                                nullptr),
        "launch a kernel");
}

Module::Module(const std::string& source, const Gpu& gpu)
    : library_(Library::load(image_of(source, gpu.arch()), gpu)) {}

Kernel Module::kernel(const char* name, int shared_bytes) const {
  const RelaxedCapture relaxed;
  CUkernel handle = nullptr;
  check(driver().LibraryGetKernel(&handle, library_->handle(), name), "find a kernel");
  if (shared_bytes > 0) {
    check(driver().KernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes, handle,
                                      library_->gpu().handle),
          "give a kernel its shared memory");
  }
  CUfunction in_context = nullptr;
  check(driver().KernelGetFunction(&in_context, handle), "load a kernel");
  return {library_, handle, shared_bytes};
}

}  // namespace maskl::cuda
