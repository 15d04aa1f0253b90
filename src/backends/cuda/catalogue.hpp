// The kernels that the families offer for one program, and the choice among them. None of it needs a GPU.
#pragma once

#include <string>
#include <vector>

#include "backends/cuda/audit/audit.hpp"
#include "backends/cuda/auxiliary/held_lengths.hpp"
#include "backends/cuda/families/family.hpp"
#include "runtime/kernel_key.hpp"

namespace maskl::cuda {

class Catalogue {
 public:
  /// It refers to `optimised`. Throws `unsupported` if no forward kernel serves the key.
  Catalogue(const passes::Optimised& optimised, const runtime::KernelKey& key, Target target);

  const DeviceProgram& program() const { return program_; }
  const Audit& audit() const { return audit_; }
  const ForwardKernels& forward() const { return forward_; }
  /// Throws `unsupported` if there is none, which does not keep the forward ones from running.
  const BackwardKernels& backward() const;

  /// The cheapest of what the kernels propose.
  schedule::Schedule choose(const runtime::Problem& problem) const;
  schedule::Part choose_backward(const runtime::Problem& problem) const;

  /// Every module that a call can need: with derivatives in the program, for backward(); else for forward() and
  /// plan(), and with `plans_backward` for a plan that serves backward.
  ModuleList all_modules(bool plans_backward) const;

  /// What comes before and after the kernels of any family.
  const Deferred<TableKernels> score_tables;
  const Deferred<Kernel> restride, copy_table, round_sums;
  const Deferred<LengthHolder> holder{LengthHolder::source, LengthHolder::in};

 private:
  DeviceProgram program_;
  Audit audit_{program_};
  ForwardKernels forward_;
  BackwardKernels backward_;
};

}  // namespace maskl::cuda
