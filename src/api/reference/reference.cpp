#include "api/reference/reference.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "api/state.hpp"
#include "core/fail.hpp"
#include "runtime/arguments/checks.hpp"
#include "runtime/arguments/layout.hpp"

namespace maskl::api {
namespace {

constexpr double minus_infinity = -std::numeric_limits<double>::infinity();

const ir::Program& checked_program(const Attention& attention, const Inputs& inputs) {
  if (inputs.q.device != Device::cpu()) {
    fail(ErrorCode::argument, "the reference reads host tensors; q is on {}", runtime::text_of(inputs.q.device));
  }
  const Call call(detail::Access::state_of(attention).variants, inputs, Need::MaskAndScore);
  runtime::operands_of(inputs, call.batch, nullptr);
  runtime::check_lengths(call.problem());
  return call.variant->program();
}

}  // namespace

Reference::Reference(const Attention& attention, const Inputs& inputs)
    : inputs_(inputs),
      arguments_(inputs),
      program_(checked_program(attention, inputs)),
      values_(arguments_.bound_to(program_.graph.parameters())),
      mask_(program_.graph, program_.mask, values_, {.float64 = true}),
      score_(program_.graph, program_.score, values_, {.float64 = true}) {}

Reference::Softmax Reference::softmax(const experimental::RowIndex& index) {
  ir::Point at = point_of(index);
  Softmax row{at};
  arguments_.read_query(row.query, at);
  const double scale = arguments_.product_scale(at.b, at.h);
  const double sink = arguments_.sink(at.h);

  double top = sink;
  std::vector<double> key;
  for (; at.kv < at.kv_offset + at.kv_len; ++at.kv) {
    if (mask_.run(at).integer == 0) continue;
    Place place = arguments_.key_of(at);
    read_cached_row(key, inputs_.k, place);
    at.score = scale * std::transform_reduce(key.begin(), key.end(), row.query.begin(), 0.0);
    const double score = score_.run(at).real;
    if (score == minus_infinity) continue;
    top = score > top || std::isnan(score) ? score : top;
    row.pairs.push_back({at.kv, std::move(place), at.score, score, arguments_.dropout_at(at)});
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

ir::Point Reference::point_of(const experimental::RowIndex& index) const {
  if (index.b < 0 || index.b >= arguments_.sequences() || index.h < 0 || index.h >= arguments_.heads()) {
    fail(ErrorCode::argument, "there is no sequence {} with head {} among {} sequences of {} heads", index.b, index.h,
         arguments_.sequences(), arguments_.heads());
  }
  ir::Point at = arguments_.first_pair(index.b, index.h);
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
  std::vector<double> value(inputs.v.shape[inputs.v.rank - 1]);
  std::vector<ReferenceRow> results;
  results.reserve(rows.size());
  for (const RowIndex& index : rows) {
    const api::Reference::Softmax row = judge.softmax(index);
    ReferenceRow& result = results.emplace_back(ReferenceRow{std::vector<double>(value.size()), row.lse});
    for (const api::Reference::Pair& pair : row.pairs) {
      api::read_cached_row(value, inputs.v, pair.key);
      const double weight = pair.weight * pair.dropout * judge.arguments().value_scale(index.b, index.h);
      for (std::size_t d = 0; d < value.size(); ++d) result.out[d] += weight * value[d];
    }
  }
  return results;
}

}  // namespace maskl::experimental
