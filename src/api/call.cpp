#include "api/call.hpp"

#include <algorithm>
#include <utility>

#include "api/memory.hpp"
#include "core/out_of_memory.hpp"
#include "runtime/arguments/checks.hpp"
#include "runtime/arguments/layout.hpp"
#include "runtime/host.hpp"

namespace maskl::api {
namespace {

void check_parameter(const Param& param, Device device) {
  const auto* tensor = std::get_if<Tensor>(&param.value.held);
  if (tensor == nullptr) return;
  runtime::check_readable(param.name, *tensor, device);
  if (is_float8(tensor->dtype)) {
    fail(ErrorCode::binding, "'{}' holds {}, which is for q, k and v alone", param.name, name_of(tensor->dtype));
  }
  if (tensor->rank > 0 && !std::in_range<std::int32_t>(tensor->strides[tensor->rank - 1])) {
    fail(ErrorCode::limit, "the last stride of '{}' must fit 32 bits; its strides are {}", param.name,
         runtime::text_of(runtime::strides_of(*tensor)));
  }
}

/// The values that a variable takes, from `first` up to but not including `end`.
struct Values {
  std::int64_t first = 0;
  std::int64_t end = 0;
};

/// None unless the host knows them.
Values positions_of(const abi::Axis& axis, const abi::Axis& keys) {
  if (!runtime::has_fixed_length(axis)) return {};
  if (axis.offset.kind == abi::Offset::constant) return {axis.offset.value, axis.offset.value + axis.max_len};
  if (axis.offset.kind != abi::Offset::align_end) return {};
  if (!runtime::has_fixed_length(keys) || keys.offset.kind != abi::Offset::constant) return {};
  const std::int64_t end = keys.offset.value + keys.max_len;
  return {end - axis.max_len, end};
}

Values values_of(ir::Var var, const abi::Batch& batch) {
  if (var == ir::Var::B) return {0, batch.sequences};
  if (var == ir::Var::H) return {0, batch.heads};
  return positions_of(var == ir::Var::Q ? batch.q : batch.kv, batch.kv);
}

bool has_a_row_per_sequence(const Variant& variant, std::size_t parameter) {
  return std::ranges::any_of(variant.bare_indices(), [&](const lang::BareIndex& index) {
    return index.parameter == parameter && index.var == ir::Var::B;
  });
}

void check_bare_index(const Call& call, const lang::BareIndex& index) {
  if (call.arguments[index.parameter] == nullptr) return;
  const Tensor& tensor = std::get<Tensor>(call.arguments[index.parameter]->held);
  const std::string& name = call.variant->parameters()[index.parameter].type.name;
  const std::int64_t size = tensor.shape[index.axis];

  if (size == 1 && index.var <= ir::Var::H) return;
  const Values values = values_of(index.var, call.batch);
  if (values.first < values.end && (values.end > size || values.first < -size)) {
    fail(ErrorCode::binding,
         "'{0}' is indexed by {1}, which runs from {2} to {3}, but axis {4} of its shape {5} has size {6}", name,
         name_of(index.var), values.first, values.end - 1, index.axis, runtime::text_of(runtime::shape_of(tensor)),
         size);
  }

  if (index.var != ir::Var::Q && index.var != ir::Var::Kv) return;
  const abi::Axis& axis = index.var == ir::Var::Q ? call.batch.q : call.batch.kv;
  const bool spans_the_batch = axis.starts != nullptr && call.batch.sequences > 1 && size == axis.packed_tokens;
  if (spans_the_batch && !has_a_row_per_sequence(*call.variant, index.parameter)) {
    fail(ErrorCode::binding,
         "axis {0} of '{1}' is as long as the whole packed batch ({2} tokens), but {3} starts again in each sequence; "
         "to read each token's own entry, write {1}[{3}_start + {3} - {3}_offset]",
         index.axis, name, size, name_of(index.var));
  }
}

/// Planning may be given the table's shape alone.
runtime::PageTable pages_to_search(const Tensor& table, Device device) {
  const bool is_readable =
      table.device == device && reinterpret_cast<std::uintptr_t>(table.data) % sizeof(std::int32_t) == 0;
  return {is_readable ? static_cast<const std::int32_t*>(table.data) : nullptr, table.strides[0], table.strides[1]};
}

abi::Batch checked_batch(const Inputs& inputs) {
  const abi::Batch batch = runtime::batch_of(inputs);
  for (const Param& param : inputs.params) check_parameter(param, inputs.q.device);
  return batch;
}

}  // namespace

Call::Call(const Variants& variants, const runtime::KernelKey& key, const Inputs& inputs, Need need)
    : batch(checked_batch(inputs)),
      lengths(runtime::room_in(inputs)),
      arguments(),
      variant(&variants.find(key, inputs.params, need, arguments)) {
  if (inputs.page_table) {
    pages = pages_to_search(*inputs.page_table, inputs.q.device);
    page_size = inputs.k.shape[2];
  }
  if (!runtime::has_queries(batch)) return;
  for (const lang::BareIndex& index : variant->bare_indices()) check_bare_index(*this, index);
  if (std::holds_alternative<std::monostate>(inputs.q_offset.held))
    lengths.must_match = variant->alignment(need).check(problem());
}

Call::Call(const Variants& variants, const Inputs& inputs, Need need)
    : Call(variants, runtime::key_of(inputs), inputs, need) {}

std::size_t plan_bytes_of(const Call& call, PlanKind kind) {
  if (kind.for_backward) call.variant->check_plans_backward();
  return runtime::has_queries(call.batch)
             ? runtime::aligned_size(call.variant->kernels().plan_bytes(call.problem(kind)))
             : 0;
}

std::size_t workspace_bytes_of(const Call& call, PlanKind kind) {
  return runtime::has_queries(call.batch) ? call.variant->kernels().workspace_bytes(call.problem(kind)) : 0;
}

runtime::Queue queue_of(Stream stream, int threads) {
  if (threads < 0) fail(ErrorCode::argument, "threads must be 0, for every core, or more; got {}", threads);
  return {stream, threads};
}

BlockMask block_mask_of(const Call& call, const BlockMaskOptions& options) {
  if (options.block_rows < 1 || options.block_columns < 1) {
    fail(ErrorCode::argument, "a block must be at least 1 x 1; got {} x {}", options.block_rows, options.block_columns);
  }
  const runtime::Queue queue = queue_of(options.stream, options.threads);
  const std::int64_t rows = std::min<std::int64_t>(options.block_rows, abi::position_limit);
  const std::int64_t columns = std::min<std::int64_t>(options.block_columns, abi::position_limit);
  const abi::Batch& batch = call.batch;
  if (options.check_reads) check_reads(call, Need::Mask, options.stream);
  if (!runtime::has_queries(batch) || batch.kv.max_len == 0) {
    return {batch.sequences, batch.heads, runtime::ceil_div(batch.q.max_len, rows),
            runtime::ceil_div(batch.kv.max_len, columns)};
  }
  check_mask_now(call, options.trust_reads, queue);
  return reporting_out_of_memory("a block mask this fine; try larger blocks", [&] {
    return call.variant->block_masker().block_mask(call.problem(), rows, columns, queue);
  });
}

}  // namespace maskl::api
