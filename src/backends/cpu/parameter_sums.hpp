// Where the gradients of the score's parameters add up. Any pair may reach any element, so the rows of tiles are dealt
// into shares, each with its own sums in double. The number of shares follows from shapes alone. A table that has an
// element for each pair needs no sums, and its gradient is written as the pairs come.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "backends/cpu/codegen/module.hpp"
#include "runtime/call.hpp"
#include "runtime/kernel_key.hpp"

namespace maskl::cpu {

class ParameterSums {
 public:
  ParameterSums(const passes::Optimised& program, const runtime::KernelKey& kernel_key,
                const runtime::Problem& problem);

  std::size_t bytes() const { return static_cast<std::size_t>(elements_ * shares_) * sizeof(double); }
  /// Takes that much memory, and zeroes it and the gradients that have no sums.
  void start(void* memory, const runtime::GradientOperands& gradients);

  std::size_t reads() const { return reads_.size(); }
  std::int64_t shares() const { return shares_; }

  /// Adds what one panel gives, from the gradients of its scores and each read's slopes.
  void add(std::int64_t share, const float* d_scores, const ReadSlopes* slopes, int keys) const;
  void write(const runtime::GradientOperands& gradients) const;

 private:
  struct Wanted {
    std::size_t parameter;
    std::int64_t first;
    std::int64_t elements;
    bool has_sums;
  };

  std::vector<Wanted> wanted_;
  std::vector<std::size_t> reads_;  ///< Each one's place among those.
  const runtime::GradientOperands* gradients_ = nullptr;
  std::int64_t elements_ = 0;
  std::int64_t shares_ = std::numeric_limits<std::int64_t>::max();
  double* sums_ = nullptr;
};

}  // namespace maskl::cpu
