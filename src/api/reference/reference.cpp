#include "api/reference/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "api/arguments/checks.hpp"
#include "api/arguments/layout.hpp"
#include "api/state.hpp"
#include "core/fail.hpp"
#include "core/floats.hpp"
#include "runtime/host.hpp"

namespace maskl::api {
namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

const Inputs& on_host(const Inputs& inputs) {
  if (inputs.q.device != Device::cpu()) {
    fail(ErrorCode::argument, "the reference reads host tensors; q is on {}", text_of(inputs.q.device));
  }
  return inputs;
}

ir::Interpreter interpreter_of(const Call& call, ir::Id root) {
  return {call.variant->program().graph, root, call.problem().arguments, {.float64 = true}};
}

double dropout_at(const abi::Dropout& dropout, const ir::Point& at) {
  const abi::DropoutKeys head = abi::dropout_keys(dropout, static_cast<int>(at.b), static_cast<int>(at.h));
  const bool kept = abi::dropout_keeps(abi::dropout_query_word(head, static_cast<int>(at.q)),
                                       abi::dropout_key_word(head, static_cast<int>(at.kv)), dropout.threshold);
  return kept ? dropout.kept_scale : 0;
}

}  // namespace

Reference::Reference(const Attention& attention, const Inputs& inputs)
    : call_(detail::Access::state_of(attention).variants, on_host(inputs), Need::MaskAndScore),
      operands_(operands_of(inputs, call_.batch, nullptr)),
      mask_(interpreter_of(call_, call_.variant->program().mask)),
      score_(interpreter_of(call_, call_.variant->program().score)) {}

Reference::Softmax Reference::softmax(const experimental::RowIndex& index) {
  const Signature& tensors = call_.variant->tensors();
  ir::Point at = point_of(index);
  Softmax row{at, at.h / (call_.batch.heads / call_.batch.kv_heads), std::vector<double>(tensors.head_dim)};
  read(row.query, operands_.q, tensors.dtype, runtime::index_of(operands_.q, at.b, at.h, at.q_start + index.row));
  const double scale = double{operands_.scale} * runtime::value_of(operands_.k_scale, row.kv_head);
  const double sink = runtime::value_of(operands_.sinks, at.h);

  double top = sink;
  std::vector<double> key(row.query.size());
  for (std::int64_t column = 0; column < at.kv_len; ++column) {
    at.kv = at.kv_offset + column;
    if (mask_.run(at).integer == 0) continue;
    read_cache(key, operands_.k, row, column);
    at.score = scale * std::transform_reduce(key.begin(), key.end(), row.query.begin(), 0.0);
    const double score = score_.run(at).real;
    if (score == minus_infinity) continue;
    top = score > top || std::isnan(score) ? score : top;
    row.pairs.push_back({column, at.score, score, dropout_at(operands_.dropout, at)});
  }

  row.lse = top;
  if (top == minus_infinity) return row;
  double total = std::exp(sink - top);
  for (Pair& pair : row.pairs) total += pair.weight = std::exp(pair.weight - top);
  for (Pair& pair : row.pairs) pair.weight /= total;
  row.sink_weight = std::exp(sink - top) / total;
  row.lse += std::log(total);
  return row;
}

void Reference::read(std::vector<double>& row, const runtime::Rows& rows, DType dtype, std::int64_t index) {
  for (double& element : row) {
    element = load_float(rows.data, dtype, index);
    index += rows.dim_stride;
  }
}

void Reference::read_cache(std::vector<double>& row, const runtime::Rows& rows, const Softmax& of,
                           std::int64_t column) const {
  const Signature& tensors = call_.variant->tensors();
  if (const auto index = runtime::index_of(rows, operands_.pages, of.at.b, of.kv_head, of.at.kv_start + column)) {
    read(row, rows, tensors.kv_dtype.value_or(tensors.dtype), *index);
  } else {
    std::ranges::fill(row, 0);
  }
}

ir::Point Reference::point_of(const experimental::RowIndex& index) const {
  if (index.b < 0 || index.b >= call_.batch.sequences || index.h < 0 || index.h >= call_.batch.heads) {
    fail(ErrorCode::argument, "there is no sequence {} with head {} among {} sequences of {} heads", index.b, index.h,
         call_.batch.sequences, call_.batch.heads);
  }
  ir::Point at = runtime::first_point(call_.batch, index.b, index.h);
  if (index.row < 0 || index.row >= at.q_len) {
    fail(ErrorCode::argument, "sequence {} has no row {}; it has {} rows", index.b, index.row, at.q_len);
  }
  at.q += index.row;
  return at;
}

}  // namespace maskl::api

namespace maskl::experimental {

std::vector<ReferenceRow> reference(const Attention& attention, const Inputs& inputs,
                                    const std::vector<RowIndex>& rows) {
  api::Reference judge(attention, inputs);
  std::vector<double> value(judge.call().variant->tensors().value_dim);
  std::vector<ReferenceRow> results;
  results.reserve(rows.size());
  for (const RowIndex& index : rows) {
    const api::Reference::Softmax row = judge.softmax(index);
    ReferenceRow& result = results.emplace_back(ReferenceRow{std::vector<double>(value.size()), row.lse});
    for (const api::Reference::Pair& pair : row.pairs) {
      judge.read_cache(value, judge.operands().v, row, pair.column);
      const double weight = pair.weight * pair.dropout * runtime::value_of(judge.operands().v_scale, row.kv_head);
      for (std::size_t d = 0; d < value.size(); ++d) result.out[d] += weight * value[d];
    }
  }
  return results;
}

}  // namespace maskl::experimental
