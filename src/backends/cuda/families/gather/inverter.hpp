// Turns a selection's lists inside out, for the key-major kernels.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "abi/key_major.h"
#include "backends/cuda/driver/carver.hpp"
#include "backends/cuda/driver/deferred.hpp"

namespace maskl::cuda {

/// For lists of one query each, whose runs all have `run_keys`.
class Inverter {
 public:
  explicit Inverter(int run_keys);

  /// See abi::Inversion.
  struct Shape {
    int chunk_queries;
    int item_queries;
    int item_keys;
    bool bins_others;
  };
  /// Whether 32 bits can count it all.
  bool fits(const abi::ListPlan& lists, const Shape& shape) const;
  std::int64_t most_items(const abi::ListPlan& lists, const Shape& shape) const;
  abi::Inversion lay_out(const abi::ListPlan& lists, const Shape& shape, Carver& memory) const;

  void add_modules(ModuleList& modules) const { modules.push_back(&kernels_); }
  void launch(const abi::ListPlan& lists, const abi::Inversion& inversion, CUstream stream) const;
  /// Afterwards, for backward to be repeatable. Chunks must be no longer than abi::most_chunk_queries.
  void sort(const abi::ListPlan& lists, const abi::Inversion& inversion, CUstream stream) const;

 private:
  struct Kernels {
    Kernel count, total, items, place, sort;
  };

  std::string source() const;
  /// In doubles, which cannot overflow.
  double bins_per_head(const abi::ListPlan& lists, const Shape& shape) const;
  double items_in(const abi::ListPlan& lists, const Shape& shape) const;

  int run_keys_;
  Deferred<Kernels> kernels_;
};

}  // namespace maskl::cuda
