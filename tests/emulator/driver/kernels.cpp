// Loads and launches kernels.
#include <cstring>

#include "emulator/driver/streams.hpp"
#include "emulator/machine/card.hpp"
#include "emulator/machine/launch.hpp"
#include "emulator/machine/memory.hpp"
#include "emulator/ptx/linker.hpp"

/// A CUfunction is the same thing, since there is one context.
struct CUkern_st {
  maskl::emulator::Kernel kernel;
  maskl::emulator::u32 dynamic_shared_limit;
  bool is_unloaded = false;
};

struct CUlib_st {
  maskl::emulator::Module module;
  std::map<std::string, CUkern_st> kernels;
};

namespace maskl::emulator {
namespace {

CUlibrary load(const char* image) {
  forbid_during_capture();
  require(!std::string_view(image).starts_with("\177ELF"), "the emulator runs PTX alone: set CUDA_FORCE_PTX_JIT=1",
          CUDA_ERROR_NO_BINARY_FOR_GPU);
  std::unique_ptr<CUlib_st> library(new CUlib_st{Module(image), {}});
  const Module& module = library->module;
  require(module.is_for_target_alone ? module.target == card().capability : module.target <= card().capability,
          "the PTX is for another GPU", CUDA_ERROR_NO_BINARY_FOR_GPU);
  // Never freed, so that a launch after unloading is noticed.
  static auto& libraries = *new std::vector<std::unique_ptr<CUlib_st>>;
  return libraries.emplace_back(std::move(library)).get();
}

CUkernel kernel_in(CUlib_st& library, const char* name) {
  require(library.module.functions.contains(name), "no kernel has that name", CUDA_ERROR_NOT_FOUND);
  if (!library.kernels.contains(name)) {
    Kernel kernel = link(library.module, name);
    require(kernel.static_shared_bytes <= default_shared_bytes, "static shared memory passes 48 KiB");
    const u32 limit = default_shared_bytes - kernel.static_shared_bytes;
    library.kernels.emplace(name, CUkern_st{std::move(kernel), limit});
  }
  return &library.kernels.at(name);
}

void set_attribute(CUkern_st& loaded, CUfunction_attribute which, int value) {
  if (which == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return;
  if (which != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
    fault("the emulator lacks kernel attribute {}", static_cast<int>(which));
  }
  require(value >= 0 && loaded.kernel.static_shared_bytes + value <= card().shared_bytes,
          "the GPU has less shared memory for a block");
  loaded.dynamic_shared_limit = value;
}

void check_shape(const Launch& launch, const CUkern_st& loaded) {
  const auto [x, y, z] = launch.grid;
  require(volume(launch.grid) != 0 && x < 1U << 31 && y < 1U << 16 && z < 1U << 16, "the grid is empty or too large");
  require(volume(launch.block) != 0 && volume(launch.block) <= loaded.kernel.most_threads && launch.block[2] <= 64,
          "the block is empty, or too large for the kernel");
  require(launch.dynamic_shared_bytes <= loaded.dynamic_shared_limit,
          "the kernel was not allowed that much shared memory");
  require(loaded.kernel.parameter_bytes <= 4096, "the kernel's parameters pass 4 KiB");
}

bool overlaps_previous(const CUlaunchConfig& config) {
  bool overlaps = false;
  for (unsigned i = 0; i < config.numAttrs; ++i) {
    if (config.attrs[i].id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
      fault("the emulator lacks launch attribute {}", static_cast<int>(config.attrs[i].id));
    }
    overlaps = config.attrs[i].value.programmaticStreamSerializationAllowed != 0;
  }
  require(!overlaps || card().capability >= 90, "launches overlap from sm_90 on", CUDA_ERROR_NOT_SUPPORTED);
  return overlaps;
}

void launch_kernel(const CUlaunchConfig& config, const CUkern_st& loaded, void** arguments) {
  const Kernel& kernel = loaded.kernel;
  Launch launch{&kernel,
                {config.gridDimX, config.gridDimY, config.gridDimZ},
                {config.blockDimX, config.blockDimY, config.blockDimZ},
                config.sharedMemBytes,
                std::vector<std::byte>(kernel.parameter_bytes)};
  check_shape(launch, loaded);
  for (const Span& parameter : kernel.parameters) {
    std::memcpy(&launch.parameters[parameter.address - parameter_window], *arguments++, parameter.bytes);
  }
  enqueue(config.hStream, [launch, &loaded, overlaps = overlaps_previous(config)](Progress& progress) mutable {
    require(!loaded.is_unloaded, "the kernel was unloaded", CUDA_ERROR_INVALID_HANDLE);
    static u32 launches = 0;
    launch.number = ++launches;
    if (!overlaps || progress.first_running == 0) progress.first_running = launch.number;
    launch.first_running = progress.first_running;
    run(launch);
  });
}

}  // namespace

void offer_kernels(Functions& functions) {
  MASKL_OFFER(LibraryLoadData, [](CUlibrary* library, const void* image, auto... /*options*/) {
    *library = load(static_cast<const char*>(image));
  });
  MASKL_OFFER(LibraryUnload, [](CUlibrary library) {
    forbid_during_capture();
    for (auto& [name, kernel] : library->kernels) kernel.is_unloaded = true;
  });
  MASKL_OFFER(LibraryGetKernel,
              [](CUkernel* kernel, CUlibrary library, const char* name) { *kernel = kernel_in(*library, name); });
  MASKL_OFFER(KernelGetFunction, [](CUfunction* function, CUkernel kernel) {
    require_context();
    *function = reinterpret_cast<CUfunction>(kernel);
  });
  MASKL_OFFER(KernelSetAttribute, [](CUfunction_attribute which, int value, CUkernel kernel, CUdevice) {
    set_attribute(*kernel, which, value);
  });
  MASKL_OFFER(LaunchKernelEx, [](const CUlaunchConfig* config, CUfunction function, void** arguments, void**) {
    launch_kernel(*config, *reinterpret_cast<CUkernel>(function), arguments);
  });
}

}  // namespace maskl::emulator
