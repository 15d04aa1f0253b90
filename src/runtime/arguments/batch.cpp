#include <algorithm>
#include <limits>

#include "core/fail.hpp"
#include "runtime/arguments/checks.hpp"
#include "runtime/arguments/layout.hpp"

namespace maskl::runtime {
namespace {

/// The fields of Inputs that lay out the queries or the keys, and their names.
struct SideNames {
  std::string_view tensor, starts, used, bound, offset;
};
constexpr SideNames query_names{"q", "cu_seqlens_q", "q_lens", "max_q_len", "q_offset"};
constexpr SideNames key_names{"k", "cu_seqlens_kv", "kv_lens", "max_kv_len", "kv_offset"};

struct Side {
  const SideNames& names;
  const Tensor& tensor;
  const std::optional<Tensor>& starts;
  const std::optional<Tensor>& used;
  const std::optional<std::int64_t>& bound;
  const Offset& offset;
};

/// How many sequences a side holds, and the most tokens that one of them has room for.
struct Capacity {
  std::int64_t sequences;
  std::int64_t tokens;
};

const abi::i32* checked_list(std::string_view name, const Tensor& list, Device device) {
  check_readable(name, list, device);
  check_dtype(name, list, {DType::i32});
  if (list.rank != 1 || (list.shape[0] > 1 && list.strides[0] != 1)) {
    fail(ErrorCode::argument, "'{}' must have one axis and be contiguous; got the shape {} with strides {}", name,
         text_of(shape_of(list)), text_of(strides_of(list)));
  }
  return static_cast<const abi::i32*>(list.data);
}

Capacity capacity_of(const Side& side) {
  const Tensor& tensor = side.tensor;
  check_shape(side.names.tensor, tensor);
  if (tensor.rank != (side.starts ? 3 : 4)) {
    fail(ErrorCode::argument,
         "'{0}' must be [batch, heads, length, dim], or with {1}, [tokens, heads, dim]; got {2} {3} {1}",
         side.names.tensor, side.names.starts, text_of(shape_of(tensor)), side.starts ? "with" : "without");
  }
  if (!side.starts) return {tensor.shape[0], tensor.shape[2]};
  check_shape(side.names.starts, *side.starts);
  if (side.starts->rank == 1 && side.starts->shape[0] == 0) {
    fail(ErrorCode::argument, "'{}' must have batch + 1 entries; got none", side.names.starts);
  }
  return {side.starts->rank == 1 ? side.starts->shape[0] - 1 : 0, tensor.shape[0]};
}

Capacity paged_capacity_of(const Inputs& inputs, const Tensor& table) {
  check_shape("k", inputs.k);
  check_shape("page_table", table);
  if (inputs.cu_seqlens_kv) fail(ErrorCode::argument, "paged keys take their lengths from kv_lens, not cu_seqlens_kv");
  if (!inputs.kv_lens) fail(ErrorCode::argument, "a page_table needs kv_lens, the number of keys of each sequence");
  if (inputs.k.rank != 4 || inputs.k.shape[2] == 0) {
    fail(ErrorCode::argument, "paged 'k' must be [pages, kv_heads, page size of 1 or more, dim]; got {}",
         text_of(shape_of(inputs.k)));
  }
  if (table.rank != 2 || table.dtype != DType::i32) {
    fail(ErrorCode::argument, "'page_table' must be i32 [batch, pages per sequence]; got {}", text_of(table));
  }
  return {table.shape[0], std::min<std::int64_t>(table.shape[1] * inputs.k.shape[2], abi::position_limit)};
}

void check_positions(std::string_view name, std::int64_t offset, std::int64_t length) {
  if (offset < -abi::position_limit || offset > abi::position_limit - length) {
    fail(ErrorCode::limit, "positions must lie within +-2^30; got {} = {} with {} tokens", name, offset, length);
  }
}

abi::Offset offset_of(const Side& side, std::int64_t sequences, std::int64_t known_length, Device device) {
  const std::string_view name = side.names.offset;
  if (std::holds_alternative<std::monostate>(side.offset.held)) return {nullptr, 0, 0, abi::Offset::constant};
  if (const auto* position = std::get_if<std::int64_t>(&side.offset.held)) {
    check_positions(name, *position, known_length);
    return {nullptr, 0, static_cast<abi::i32>(*position), abi::Offset::constant};
  }
  const auto* tensor = std::get_if<Tensor>(&side.offset.held);
  if (tensor == nullptr) return {nullptr, 0, 0, abi::Offset::align_end};

  check_readable(name, *tensor, device);
  check_dtype(name, *tensor, {DType::i32, DType::i64});
  const std::int64_t count = tensor->rank == 0 ? 1 : tensor->shape[0];
  if (tensor->rank > 1 || (count != 1 && count != sequences)) {
    fail(ErrorCode::argument, "'{}' must hold one value, or one for each of the {} sequences; got the shape {}", name,
         sequences, text_of(shape_of(*tensor)));
  }
  return {tensor->data, count > 1 ? tensor->strides[0] : 0, 0,
          tensor->dtype == DType::i32 ? abi::Offset::array32 : abi::Offset::array64};
}

abi::Axis axis_of(const Side& side, Capacity capacity, Device device) {
  abi::Axis axis{};
  if (side.starts) {
    axis.starts = checked_list(side.names.starts, *side.starts, device);
    axis.packed_tokens = static_cast<abi::i32>(capacity.tokens);
  }
  if (side.used) {
    axis.used = checked_list(side.names.used, *side.used, device);
    check_sizes(side.names.used, *side.used, {&capacity.sequences, 1}, "[batch]");
  }
  if (side.bound && *side.bound < 0) {
    fail(ErrorCode::argument, "{} must be 0 or more; got {}", side.names.bound, *side.bound);
  }
  if (capacity.tokens > abi::position_limit) {
    fail(ErrorCode::limit, "'{}' may hold at most 2^30 tokens; got {}", side.names.tensor, capacity.tokens);
  }
  // A shape needs no bound. One of 0 would leave nothing to run, and so nothing to find a sequence that breaks it.
  const std::int64_t bound =
      side.bound && !has_fixed_length(axis) ? std::max<std::int64_t>(*side.bound, 1) : capacity.tokens;
  axis.max_len = static_cast<abi::i32>(std::min(capacity.tokens, bound));
  axis.offset = offset_of(side, capacity.sequences, has_fixed_length(axis) ? axis.max_len : 0, device);
  return axis;
}

void check_totals(const abi::Batch& batch) {
  const std::int64_t planes = std::int64_t{batch.sequences} * batch.heads;
  std::int64_t pairs = 0;
  if (planes > std::numeric_limits<abi::i32>::max() ||
      __builtin_mul_overflow(planes, std::int64_t{batch.q.max_len} * batch.kv.max_len, &pairs)) {
    fail(ErrorCode::limit,
         "batch x heads must fit 31 bits, and the number of pairs 63; got {} x {} with lengths up to {} and {}",
         batch.sequences, batch.heads, batch.q.max_len, batch.kv.max_len);
  }
  const bool end_is_known = has_fixed_length(batch.q) && has_fixed_length(batch.kv);
  if (end_is_known && batch.q.offset.kind == abi::Offset::align_end) {
    const std::int64_t end = std::int64_t{batch.kv.offset.value} + batch.kv.max_len;
    check_positions("q_offset", end - batch.q.max_len, batch.q.max_len);
  }
}

}  // namespace

abi::LengthRules room_in(const Inputs& inputs) {
  const auto rows = [](const Tensor& tensor) { return tensor.shape[tensor.rank == 3 ? 0 : 2]; };
  const std::int64_t keys = inputs.page_table ? paged_capacity_of(inputs, *inputs.page_table).tokens : rows(inputs.k);
  return {static_cast<abi::i32>(rows(inputs.q)), static_cast<abi::i32>(keys), false};
}

abi::Batch batch_of(const Inputs& inputs) {
  const Device device = inputs.q.device;
  check_device(device);
  const Side queries{query_names, inputs.q, inputs.cu_seqlens_q, inputs.q_lens, inputs.max_q_len, inputs.q_offset};
  const Side keys{key_names, inputs.k, inputs.cu_seqlens_kv, inputs.kv_lens, inputs.max_kv_len, inputs.kv_offset};
  const Capacity of_queries = capacity_of(queries);
  const Capacity of_keys = inputs.page_table ? paged_capacity_of(inputs, *inputs.page_table) : capacity_of(keys);
  if (std::holds_alternative<AlignEnd>(inputs.kv_offset.held)) {
    fail(ErrorCode::argument, "only q_offset can be aligned to the end; kv_offset must be a number or a tensor");
  }

  const abi::Axis q = axis_of(queries, of_queries, device);
  const abi::Axis kv = axis_of(keys, of_keys, device);
  if (of_queries.sequences != of_keys.sequences) {
    const std::string_view of_packed_keys = keys.starts ? key_names.starts : "k";
    fail(ErrorCode::argument, "the batch must have one size; '{}' gives {} sequences and '{}' gives {}",
         queries.starts ? query_names.starts : "q", of_queries.sequences,
         inputs.page_table ? "page_table" : of_packed_keys, of_keys.sequences);
  }
  const std::int64_t heads = inputs.q.shape[1];
  const std::int64_t kv_heads = inputs.k.shape[1];
  if (heads != 0 && (kv_heads == 0 || heads % kv_heads != 0)) {
    fail(ErrorCode::argument,
         "q's {} heads must be a multiple of k's {}; q is {} and k is {}, and heads are their second axis", heads,
         kv_heads, text_of(shape_of(inputs.q)), text_of(shape_of(inputs.k)));
  }
  const abi::Batch batch{static_cast<abi::i32>(of_queries.sequences), static_cast<abi::i32>(heads),
                         static_cast<abi::i32>(kv_heads), q, kv};
  check_totals(batch);
  return batch;
}

}  // namespace maskl::runtime
