// Attention as its definition reads, one row at a time and in float64.
#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "api/checks.hpp"
#include "api/layout.hpp"
#include "api/state.hpp"
#include "core/fail.hpp"
#include "core/floats.hpp"
#include "runtime/host.hpp"

namespace maskl::experimental {
namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

class Reference {
 public:
  Reference(const api::Call& call, const runtime::Operands& operands)
      : batch_(call.batch),
        tensors_(call.variant->tensors()),
        kv_dtype_(tensors_.kv_dtype.value_or(tensors_.dtype)),
        operands_(operands),
        mask_(interpreter_of(call, call.variant->program().mask)),
        score_(interpreter_of(call, call.variant->program().score)) {}

  ReferenceRow row(const RowIndex& index) {
    const ir::Point at = point_of(index);
    const std::int64_t kv_head = at.h / (batch_.heads / batch_.kv_heads);
    const std::vector<double> logits = logits_of(at, kv_head);
    const double sink = runtime::value_of(operands_.sinks, at.h);
    double top = sink;
    for (const double logit : logits) top = logit > top || std::isnan(logit) ? logit : top;

    ReferenceRow result{std::vector<double>(static_cast<std::size_t>(tensors_.value_dim)), minus_infinity};
    if (top == minus_infinity) return result;
    double total = std::exp(sink - top);
    std::vector<double> value(result.out.size());
    for (std::int64_t column = 0; column < at.kv_len; ++column) {
      if (logits[column] == minus_infinity) continue;
      const double weight = std::exp(logits[column] - top);
      total += weight;
      read_cache(value, operands_.v, at, kv_head, column);
      for (std::size_t d = 0; d < value.size(); ++d) result.out[d] += weight * value[d];
    }
    for (double& element : result.out) element *= runtime::value_of(operands_.v_scale, kv_head) / total;
    result.lse = top + std::log(total);
    return result;
  }

 private:
  static ir::Interpreter interpreter_of(const api::Call& call, ir::Id root) {
    return {call.variant->program().graph, root, call.problem().arguments, {.float64 = true}};
  }

  static void read(std::vector<double>& row, const runtime::Rows& rows, DType dtype, std::int64_t index) {
    for (double& element : row) {
      element = load_float(rows.data, dtype, index);
      index += rows.dim_stride;
    }
  }

  void read_cache(std::vector<double>& row, const runtime::Rows& rows, const ir::Point& at, std::int64_t kv_head,
                  std::int64_t column) const {
    if (const auto index = runtime::index_of(rows, operands_.pages, at.b, kv_head, at.kv_start + column)) {
      read(row, rows, kv_dtype_, *index);
    } else {
      std::ranges::fill(row, 0);
    }
  }

  ir::Point point_of(const RowIndex& index) const {
    if (index.b < 0 || index.b >= batch_.sequences || index.h < 0 || index.h >= batch_.heads) {
      fail(ErrorCode::argument, "there is no sequence {} with head {} among {} sequences of {} heads", index.b, index.h,
           batch_.sequences, batch_.heads);
    }
    ir::Point at = runtime::first_point(batch_, index.b, index.h);
    if (index.row < 0 || index.row >= at.q_len) {
      fail(ErrorCode::argument, "sequence {} has no row {}; it has {} rows", index.b, index.row, at.q_len);
    }
    at.q += index.row;
    return at;
  }

  /// -inf for a masked pair.
  std::vector<double> logits_of(ir::Point at, std::int64_t kv_head) {
    std::vector<double> query(static_cast<std::size_t>(tensors_.head_dim));
    std::vector<double> key(query.size());
    const std::int64_t row = at.q_start + at.q - at.q_offset;
    read(query, operands_.q, tensors_.dtype, runtime::index_of(operands_.q, at.b, at.h, row));
    const double scale = double{operands_.scale} * runtime::value_of(operands_.k_scale, kv_head);

    std::vector<double> logits(static_cast<std::size_t>(at.kv_len), minus_infinity);
    for (std::int64_t column = 0; column < at.kv_len; ++column) {
      at.kv = at.kv_offset + column;
      if (mask_.run(at).integer == 0) continue;
      read_cache(key, operands_.k, at, kv_head, column);
      at.score = scale * std::transform_reduce(query.begin(), query.end(), key.begin(), 0.0);
      logits[column] = score_.run(at).real;
    }
    return logits;
  }

  abi::Batch batch_;
  Signature tensors_;
  DType kv_dtype_;
  runtime::Operands operands_;
  ir::Interpreter mask_;
  ir::Interpreter score_;
};

}  // namespace

std::vector<ReferenceRow> reference(const Attention& attention, const Inputs& inputs,
                                    const std::vector<RowIndex>& rows) {
  if (inputs.q.device != Device::cpu()) {
    fail(ErrorCode::argument, "the reference reads host tensors; q is on {}", api::text_of(inputs.q.device));
  }
  const api::Call call(detail::Access::state_of(attention).variants, inputs, api::Need::MaskAndScore);
  Reference judge(call, api::operands_of(inputs, call.batch, nullptr));
  std::vector<ReferenceRow> results;
  results.reserve(rows.size());
  for (const RowIndex& index : rows) results.push_back(judge.row(index));
  return results;
}

}  // namespace maskl::experimental
