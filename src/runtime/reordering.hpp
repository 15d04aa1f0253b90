// Runs a mask that has a lattice on tokens that are copied into boxes, with the kernels of its reordered program.
#pragma once

#include <memory>

#include "abi/lattice.h"
#include "compiler/schedule/boxes.hpp"
#include "runtime/backend.hpp"

namespace maskl::runtime {

/// What a back end adds for that, for one KernelKey.
class Permuter {
 public:
  virtual ~Permuter() = default;

  virtual schedule::BoxCosts costs() const = 0;
  virtual void prepare() const = 0;
  virtual bool is_prepared() const = 0;
  virtual void copy(const abi::PermuteArguments& arguments, const Queue& queue) const = 0;
};

struct KernelMakers {
  std::unique_ptr<Kernels> (*kernels)(passes::Optimised program, const KernelKey& key);
  std::unique_ptr<Permuter> (*permuter)(const KernelKey& key);
};

/// For a mask without a lattice, just what `makers.kernels` gives.
std::unique_ptr<Kernels> make_reordering_kernels(passes::Optimised program, const KernelKey& key, KernelMakers makers);

}  // namespace maskl::runtime
