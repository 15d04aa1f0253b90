// Where the gradients of the score's parameters add up. Any pair may reach any element, so the rows of tiles are dealt
// into shares, each with its own sums in double. The number of shares follows from shapes alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "backends/cpu/codegen/module.hpp"
#include "runtime/call.hpp"
#include "runtime/kernel_key.hpp"

namespace maskl::cpu {

class ParameterSums {
 public:
  ParameterSums(const passes::Optimised& program, const runtime::KernelKey& kernel_key,
                const runtime::Problem& problem);

  std::size_t bytes() const { return static_cast<std::size_t>(shares_ * elements_) * sizeof(double); }
  /// Takes that much memory, and zeroes it.
  void start(void* memory);

  std::size_t reads() const { return first_of_read_.size(); }
  std::int64_t shares() const { return shares_; }

  /// Adds what one panel gives, from the gradients of its scores and each read's slopes.
  void add(std::int64_t share, const float* d_scores, const ReadSlopes* slopes, int keys) const;
  void write(const runtime::GradientOperands& gradients) const;

 private:
  struct Wanted {
    std::size_t parameter;
    std::int64_t first;
    std::int64_t elements;
  };

  std::vector<Wanted> wanted_;
  std::vector<std::int64_t> first_of_read_;
  std::int64_t elements_ = 0;
  std::int64_t shares_ = 1;
  double* sums_ = nullptr;
};

}  // namespace maskl::cpu
