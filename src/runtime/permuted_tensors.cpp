#include "runtime/permuted_tensors.hpp"

#include <bit>
#include <cstdint>
#include <limits>
#include <span>

#include "core/fail.hpp"

namespace maskl::runtime {

void PermutedTensors::add_inputs(Operands& operands) {
  const DType stored = key_.kv_dtype;
  add(operands.q, Of::queries, key_.head_dim, key_.dtype, Use::read);
  add(operands.k, Of::keys, key_.head_dim, stored, Use::read);
  add(operands.v, Of::keys, key_.value_dim, stored, Use::read);
}

void PermutedTensors::add_forward(Operands& operands) {
  add_inputs(operands);
  add(operands.out, Of::queries, key_.value_dim, key_.dtype, Use::written);
  add(operands.lse, Of::queries, 1, DType::f32, Use::written);
}

void PermutedTensors::add_backward(Operands& operands, GradientOperands& gradients) {
  add_inputs(operands);
  add(operands.out, Of::queries, key_.value_dim, key_.dtype, Use::read);
  // So padding gives no weight to any key, nor to a sink of any size.
  add(operands.lse, Of::queries, 1, DType::f32, Use::read, std::numeric_limits<float>::infinity());
  add(gradients.d_out, Of::queries, key_.value_dim, key_.dtype, Use::read);
  add(gradients.d_lse, Of::queries, 1, DType::f32, Use::read);
  add(gradients.dq, Of::queries, key_.head_dim, key_.dtype, Use::written);
  add(gradients.dk, Of::keys, key_.head_dim, key_.dtype, Use::written);
  add(gradients.dv, Of::keys, key_.value_dim, key_.dtype, Use::written);
}

void PermutedTensors::add(Rows& tensor, Of side, int dim, DType dtype, Use use, float padding) {
  constexpr std::int64_t widest_unit = 16;
  constexpr double most_bytes = 0x1p46;
  const abi::Lattice& lattice = boxes_.sides[side == Of::queries ? 0 : 1];
  const abi::i32 heads = side == Of::queries ? batch_.heads : batch_.kv_heads;
  const auto element_bytes = static_cast<std::int64_t>(size_of(dtype));
  if (1.0 * batch_.sequences * heads * lattice.slots * dim * static_cast<double>(element_bytes) > most_bytes)
    fail(ErrorCode::limit, "these shapes need more than 64 TiB of workspace");
  const std::int64_t plane = std::int64_t{lattice.slots} * dim;
  const std::size_t start = bytes_;
  bytes_ += aligned_size(static_cast<std::size_t>(plane * heads * batch_.sequences * element_bytes));
  if (memory_ == nullptr || tensor.data == nullptr) return;

  const std::int64_t wide = widest_unit / element_bytes;
  const bool is_aligned = tensor.dim_stride == 1 && reinterpret_cast<std::uintptr_t>(tensor.data) % widest_unit == 0 &&
                          (dim | tensor.outer_stride | tensor.head_stride | tensor.row_stride) % wide == 0;
  const std::int64_t unit = is_aligned ? wide : 1;
  copies_.at(count_++) = {.lattice = lattice,
                          .tokens = tensor.data,
                          .sequence_stride = tensor.outer_stride / unit,
                          .head_stride = tensor.head_stride / unit,
                          .row_stride = tensor.row_stride / unit,
                          .unit_stride = tensor.dim_stride,
                          .slots = memory_ + start,
                          .sequences = batch_.sequences,
                          .heads = heads,
                          .units = static_cast<abi::i32>(dim / unit),
                          .unit_bytes = static_cast<abi::i32>(unit * element_bytes),
                          .padding = std::bit_cast<abi::u32>(padding),
                          .to_slots = use == Use::read};
  tensor = {memory_ + start, batch_.sequences, lattice.slots, plane * heads, plane, dim, 1};
}

void PermutedTensors::copy(bool to_slots, const Permuter& permuter, const Queue& queue) const {
  for (const abi::PermuteArguments& arguments : std::span(copies_.data(), count_)) {
    if (arguments.to_slots == to_slots) permuter.copy(arguments, queue);
  }
}

}  // namespace maskl::runtime
