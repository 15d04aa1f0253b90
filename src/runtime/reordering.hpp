// Runs a mask that has a lattice or groups with the kernels of its reordered program, where that is faster.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "abi/ordering.h"
#include "compiler/schedule/boxes.hpp"
#include "runtime/backend.hpp"

namespace maskl::runtime {

/// What a back end adds for that, for one OrderForm, to which it refers.
class Orderer {
 public:
  virtual ~Orderer() = default;

  virtual void prepare() const = 0;
  virtual bool is_prepared() const = 0;
  /// Lets a first call compile, side by side, what it will ask of each of these.
  struct Request {
    const Kernels& kernels;
    const Problem& problem;
  };
  virtual void prepare_with(std::span<const Request> requests) const = 0;
  /// What fill() needs for the tokens' labels.
  virtual std::size_t label_bytes(const Problem& problem) const = 0;
  /// Fills the tables. For groups it first decides whether to, and says so in `is_sorted`.
  virtual void fill(const Problem& problem, const abi::OrderingArguments& tables, void* label_memory,
                    const Queue& queue) const = 0;
  /// What `work` queues takes effect only if the plan's `is_sorted` is as wanted. `follows_other` says that the other
  /// order's planning has just been queued.
  virtual void run_if(const abi::Gate& gate, bool follows_other, const std::function<void()>& work) const = 0;
};

struct KernelMakers {
  std::unique_ptr<Kernels> (*kernels)(passes::Optimised program, const KernelKey& key);
  std::unique_ptr<Orderer> (*orderer)(const schedule::OrderForm& form, const KernelKey& key);
  schedule::BoxCosts (*costs)(const KernelKey& key);
};

/// For a mask without a lattice or groups, just what `makers.kernels` gives.
std::unique_ptr<Kernels> make_reordering_kernels(passes::Optimised program, const KernelKey& key, KernelMakers makers);

}  // namespace maskl::runtime
