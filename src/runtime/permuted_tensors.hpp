// The copies of one call's tensors, with their tokens in a lattice's slots.
#pragma once

#include <array>
#include <cstddef>

#include "runtime/reordering.hpp"

namespace maskl::runtime {

/// It changes the operands that it is given to point at the copies, which lie in `memory`. Given none, it only
/// measures.
class PermutedTensors {
 public:
  PermutedTensors(const KernelKey& key, const abi::Batch& batch, const schedule::Boxes& boxes, void* memory)
      : key_(key), batch_(batch), boxes_(boxes), memory_(static_cast<std::byte*>(memory)) {}

  void add_forward(Operands& operands);
  void add_backward(Operands& operands, GradientOperands& gradients);

  std::size_t bytes() const { return bytes_; }
  void copy_in(const Permuter& permuter, const Queue& queue) const { copy(true, permuter, queue); }
  void copy_back(const Permuter& permuter, const Queue& queue) const { copy(false, permuter, queue); }

 private:
  enum class Of : bool { queries, keys };
  enum class Use : bool { read, written };

  void add_inputs(Operands& operands);
  void add(Rows& tensor, Of side, int dim, DType dtype, Use use, float padding = 0);
  void copy(bool to_slots, const Permuter& permuter, const Queue& queue) const;

  const KernelKey& key_;
  const abi::Batch& batch_;
  const schedule::Boxes& boxes_;
  std::byte* memory_;
  std::size_t bytes_ = 0;
  std::array<abi::PermuteArguments, 10> copies_{};
  std::size_t count_ = 0;
};

}  // namespace maskl::runtime
