#include "attention/harness/layouts.hpp"

#include <algorithm>
#include <iterator>
#include <numeric>

namespace maskl::test {

Tensor running_sum(Arena& arena, const Sizes& lengths) {
  Sizes starts{0};
  std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(starts));
  return arena.list(starts);
}

std::int64_t total(const Sizes& lengths) { return std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0}); }

Inputs packed(Arena& arena, const Sizes& q_lens, const Sizes& kv_lens) {
  return {.q = arena.normal(DType::bf16, {total(q_lens), 4, 128}),
          .k = arena.normal(DType::bf16, {total(kv_lens), 2, 128}),
          .v = arena.normal(DType::bf16, {total(kv_lens), 2, 128}),
          .q_offset = align_end,
          .cu_seqlens_q = running_sum(arena, q_lens),
          .cu_seqlens_kv = running_sum(arena, kv_lens)};
}

Inputs padded(Arena& arena, const Shape& shape, const Sizes& kv_lens) {
  Inputs in = arena.inputs(shape);
  in.q_offset = align_end;
  in.kv_lens = arena.list(kv_lens);
  for (std::int64_t b = 0; b < shape.batch; ++b) {
    for (const Tensor& cache : {in.k, in.v}) fill(slice(select(cache, 0, b), 1, kv_lens[b], shape.kv_len), NAN);
  }
  return in;
}

Inputs paged(Arena& arena, const Inputs& plain, std::int64_t page_size, double unused) {
  const std::int64_t batch = plain.k.shape[0];
  const std::int64_t per_sequence = plain.k.shape[2] / page_size + 2;
  const std::int64_t pages = batch * per_sequence;
  const Sizes pool{pages, page_size, plain.k.shape[1], plain.k.shape[3]};
  Inputs in = plain;
  in.k = arena.filled(plain.k.dtype, pool, unused).transposed(1, 2);
  in.v = arena.filled(plain.k.dtype, pool, unused).transposed(1, 2);
  in.page_table = arena.uniform(DType::i32, {batch, per_sequence}, -(1 << 29), 1 << 29);
  for (std::int64_t b = 0; b < batch; ++b) {
    const auto length = static_cast<std::int64_t>(get(*plain.kv_lens, {b}));
    for (std::int64_t first = 0; first < length; first += page_size) {
      const std::int64_t page = (b * per_sequence + first / page_size) * 7919 % pages;
      const std::int64_t slots = std::min(page_size, length - first);
      set(*in.page_table, {b, first / page_size}, static_cast<double>(page));
      copy(slice(select(plain.k, 0, b), 1, first, first + slots), slice(select(in.k, 0, page), 1, 0, slots));
      copy(slice(select(plain.v, 0, b), 1, first, first + slots), slice(select(in.v, 0, page), 1, 0, slots));
    }
  }
  return in;
}

}  // namespace maskl::test
