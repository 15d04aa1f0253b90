#include "runtime/token_orders.hpp"

#include <algorithm>
#include <bit>

#include "compiler/schedule/override.hpp"
#include "compiler/schedule/reorder.hpp"

namespace maskl::runtime {
namespace {

/// Padding must not pass the limit on positions.
constexpr abi::i32 most_tokens = abi::position_limit / 2;
/// Kernels index a side's tables of tokens in 32 bits.
constexpr double most_entries = 1 << 30;
/// The share of the plain order's time that a reordered call must be expected to stay under.
constexpr double worthwhile = 0.9;

bool is_forced() { return schedule::is_forced("reorder"); }

bool is_known(const abi::Offset& offset) {
  return offset.kind == abi::Offset::constant || offset.kind == abi::Offset::align_end;
}

std::int64_t bits_of(const Value& scalar) {
  if (const auto* real = std::get_if<double>(&scalar.held)) return std::bit_cast<std::int64_t>(*real);
  if (const auto* flag = std::get_if<bool>(&scalar.held)) return *flag ? 1 : 0;
  return std::get<std::int64_t>(scalar.held);
}

}  // namespace

std::optional<schedule::OrderForm> order_form_of(const passes::Optimised& program, const KernelKey& key) {
  return key.paged || key.q_dtype != key.dtype || key.kv_dtype != key.dtype ? std::nullopt
                                                                            : schedule::order_form_of(program);
}

KernelKey reordered_key(KernelKey key, const schedule::OrderForm& form) {
  key.order = form.is_lattice ? TokenOrder::boxes : TokenOrder::groups;
  return key;
}

bool TokenOrders::may_reorder(const Problem& problem) const {
  abi::Batch batch = problem.batch;
  const auto is_suitable = [&](const abi::Axis& axis, abi::i32 room, ir::Uses uses) {
    const double planes =
        ((uses & ir::uses_b) != 0 ? batch.sequences : 1.0) * ((uses & ir::uses_h) != 0 ? batch.heads : 1);
    return abi::is_uniform(axis) && axis.max_len == room && room > abi::max_decode_queries && room <= most_tokens &&
           planes * static_cast<double>(schedule::slots_for(room, schedule::padding_levels)) <= most_entries;
  };
  const ir::Uses of_keys = schedule::uses_of_order(form_, 1);
  if (problem.held != nullptr || !has_queries(batch) ||
      !is_suitable(batch.q, problem.lengths.q_room, schedule::uses_of_order(form_, 0)) ||
      !is_suitable(batch.kv, problem.lengths.kv_room, of_keys))
    return false;
  // A key head has one order, whichever query head it serves.
  if ((of_keys & ir::uses_h) != 0 && batch.heads != batch.kv_heads) return false;
  if (is_forced()) return true;
  if (schedule::is_forced("unpermuted") || !schedule::is_large_enough(form_, batch, costs_)) return false;
  if (!form_.is_lattice || !form_.scalars.empty()) return true;
  // The usual offsets speak for all, so that a mask which gains nothing needs no memory for its order.
  batch.kv.offset = {.data = nullptr, .stride = 0, .value = 0, .kind = abi::Offset::constant};
  batch.q.offset = {.data = nullptr, .stride = 0, .value = 0, .kind = abi::Offset::align_end};
  return remembered(batch, problem.arguments).has_value();
}

std::optional<schedule::Boxes> TokenOrders::choose(const Problem& problem) const {
  const abi::Batch& batch = problem.batch;
  if (problem.batch_invariant) return std::nullopt;
  if (!is_known(batch.q.offset) || !is_known(batch.kv.offset) || !may_reorder(problem)) return std::nullopt;
  if (form_.is_lattice) return remembered(batch, problem.arguments);
  const auto [q, kv] = abi::sequence_of(batch, 0);
  schedule::Boxes sides = padded_sides(batch, 0, 0);
  sides.offsets = {q.offset, kv.offset};
  return sides;
}

std::optional<schedule::Boxes> TokenOrders::remembered(const abi::Batch& batch,
                                                       std::span<const Value* const> arguments) const {
  const auto [q, kv] = abi::sequence_of(batch, 0);
  const bool forced = is_forced();
  thread_local std::vector<std::int64_t> key;
  key.assign({batch.sequences, batch.heads, batch.kv_heads, q.len, q.offset, kv.len, kv.offset, forced ? 1 : 0});
  for (const std::size_t index : form_.scalars) key.push_back(bits_of(*arguments[index]));

  return choices_.get(key, [&] {
    std::optional<schedule::Boxes> boxes = schedule::choose_boxes(form_, batch, arguments, costs_);
    if (boxes && !forced && boxes->microseconds > worthwhile * boxes->plain_microseconds) boxes.reset();
    return boxes;
  });
}

schedule::Boxes padded_sides(const abi::Batch& batch, int query_level, int key_level) {
  const auto side_of = [](abi::i32 len, int level) {
    return abi::Lattice{
        .axes = {}, .lead = 0, .len = len, .slots = static_cast<abi::i32>(schedule::slots_for(len, level))};
  };
  return {.sides = {side_of(batch.q.max_len, query_level), side_of(batch.kv.max_len, key_level)}};
}

}  // namespace maskl::runtime
