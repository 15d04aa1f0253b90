#include "backends/cuda/auxiliary/staging.hpp"

#include <span>
#include <utility>

#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/driver/carver.hpp"
#include "backends/cuda/families/operands.hpp"

namespace maskl::cuda {
namespace {

constexpr int chunk_bytes = 16;
constexpr int block_warps = 8;

bool moves_in_chunks(const runtime::Rows& tensor, int heads, DType dtype) {
  const auto chunk = static_cast<std::int64_t>(chunk_bytes / size_of(dtype));
  const auto is_fine = [&](std::int64_t count, std::int64_t stride) {
    return count == 1 || (stride >= 0 && stride % chunk == 0);
  };
  return tensor.dim_stride == 1 && reinterpret_cast<std::uintptr_t>(tensor.data) % chunk_bytes == 0 &&
         is_fine(tensor.outer_count, tensor.outer_stride) && is_fine(heads, tensor.head_stride) &&
         is_fine(tensor.row_count, tensor.row_stride);
}

void launch(const Kernel& kernel, const abi::RestrideArguments& arguments, CUstream stream) {
  kernel.launch({ceil_div(arguments.all_rows, block_warps), block_warps * abi::warp_size}, stream, {&arguments});
}

}  // namespace

std::string Staging::source() {
  return emit_file(std::array<std::string_view, 1>{"auxiliary/staging.cuh"},
                   emit_entry("maskl_restride", block_warps * abi::warp_size,
                              std::array<std::string, 1>{"RestrideArguments args"}, "restride_kernel(args)"));
}

void Staging::add_inputs(runtime::Operands& operands) {
  if (operands.tail_dim == 0) add(operands.q, keys(batch_.heads, formats_.q_dtype), {.reads = true, .writes = false});
  if (formats_.has_scaled_rows) {
    for (std::int64_t* stride : {&operands.k.outer_stride, &operands.k.head_stride, &operands.k.row_stride}) {
      *stride /= static_cast<std::int64_t>(size_of(formats_.kv_dtype));
    }
    operands.v = operands.k;
    return;
  }
  add(operands.k, keys(batch_.kv_heads, formats_.kv_dtype), {.reads = true, .writes = false});
  add(operands.v, values(batch_.kv_heads, formats_.kv_dtype), {.reads = true, .writes = false});
}

void Staging::add_parted_queries(runtime::Operands& operands, bool read_tails) {
  Form front = keys(batch_.heads, formats_.q_dtype);
  const auto is_aligned = [&](const runtime::Rows& part) { return moves_in_chunks(part, front.heads, front.dtype); };
  const bool is_whole = front.dim == front.kernel_dim;
  front.dim -= operands.tail_dim;
  if (read_tails && is_whole && front.dim == formats_.value_dim && is_aligned(operands.q) &&
      is_aligned(operands.q_tail))
    return;
  const runtime::Rows tail = std::exchange(operands.q_tail, {});
  tail_ = {strided(tail), tail.dim_stride, operands.tail_dim};
  add_copy(operands.q, front, {.reads = true, .writes = false}, tail.outer_count);
}

void Staging::add_forward(runtime::Operands& operands, bool read_tails) {
  if (operands.q_tail.data != nullptr) add_parted_queries(operands, read_tails);
  add_inputs(operands);
  // Rows that are not in use must stay as they are.
  add(operands.out, values(batch_.heads, formats_.dtype), {.reads = true, .writes = true});
}

void Staging::add_backward(runtime::Operands& operands, runtime::GradientOperands& gradients) {
  add_inputs(operands);
  add(operands.out, values(batch_.heads, formats_.dtype), {.reads = true, .writes = false});
  add(gradients.d_out, values(batch_.heads, formats_.dtype), {.reads = true, .writes = false});
  add(gradients.dq, keys(batch_.heads, formats_.dtype), {.reads = false, .writes = true});
  add(gradients.dk, keys(batch_.kv_heads, formats_.dtype), {.reads = false, .writes = true});
  add(gradients.dv, values(batch_.kv_heads, formats_.dtype), {.reads = false, .writes = true});
}

void Staging::add(runtime::Rows& tensor, const Form& form, Use use) {
  if (tensor.outer_count == 0 || form.heads == 0 || tensor.row_count == 0) return;
  if (form.dim == form.kernel_dim && moves_in_chunks(tensor, form.heads, form.dtype)) return;
  // What a batch shares is copied once.
  add_copy(tensor, form, use, tensor.outer_stride == 0 ? 1 : tensor.outer_count);
}

void Staging::add_copy(runtime::Rows& tensor, const Form& form, Use use, std::int64_t outers) {
  const abi::RestrideArguments::Side given{strided(tensor), tensor.dim_stride, form.dim};
  tensor.dim_stride = 1;
  tensor.row_stride = form.kernel_dim;
  tensor.head_stride = tensor.row_count * tensor.row_stride;
  tensor.outer_stride = outers == 1 ? 0 : form.heads * tensor.head_stride;
  copies_.at(count_++) = {&tensor,
                          {given,
                           {strided(tensor), 1, form.kernel_dim},
                           outers * form.heads * tensor.row_count,
                           form.heads,
                           static_cast<abi::i32>(tensor.row_count),
                           static_cast<abi::i32>(size_of(form.dtype))},
                          use};
}

void Staging::copy_in(const Kernel& kernel, runtime::Scratch& scratch, CUstream stream) {
  const std::span copies(copies_.data(), count_);
  const auto lay_out = [&](void* address) {
    Carver memory(address);
    for (Copy& copy : copies) {
      abi::RestrideArguments& inwards = copy.inwards;
      copy.operand->data = inwards.to.rows.data =
          memory.take<std::byte>({inwards.all_rows, inwards.to.dim, inwards.element_bytes});
    }
    return memory.bytes();
  };
  lay_out(scratch.allocate(lay_out(nullptr)));
  for (const Copy& copy : copies) {
    if (copy.use.reads) launch(kernel, copy.inwards, stream);
  }
  if (!tail_) return;
  abi::RestrideArguments joining = copies_.front().inwards;
  joining.to.rows.data = static_cast<std::byte*>(joining.to.rows.data) + joining.from.dim * joining.element_bytes;
  joining.to.dim = tail_->dim;
  joining.from = *tail_;
  launch(kernel, joining, stream);
}

void Staging::copy_back(const Kernel& kernel, CUstream stream) const {
  for (const Copy& copy : std::span(copies_.data(), count_)) {
    if (!copy.use.writes) continue;
    abi::RestrideArguments outwards = copy.inwards;
    std::swap(outwards.from, outwards.to);
    launch(kernel, outwards, stream);
  }
}

}  // namespace maskl::cuda
