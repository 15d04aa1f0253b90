// The kernel families.
#pragma once

#include <span>

#include "backends/cuda/families/family.hpp"

namespace maskl::cuda {

/// In the order in which they are asked.
std::span<const KernelFamily> kernel_families();

void add_hopper_forward(const DeviceProgram& program, ForwardKernels& kernels);
void add_hopper_backward(const DeviceProgram& program, BackwardKernels& kernels);
void add_portable_forward(const DeviceProgram& program, ForwardKernels& kernels);
void add_portable_backward(const DeviceProgram& program, BackwardKernels& kernels);
void add_decoding(const DeviceProgram& program, ForwardKernels& kernels);
void add_gathering(const DeviceProgram& program, ForwardKernels& kernels);
void add_gathering_backward(const DeviceProgram& program, BackwardKernels& kernels);

}  // namespace maskl::cuda
