#include "runtime/token_orders.hpp"

#include <algorithm>
#include <bit>
#include <mutex>

#include "compiler/schedule/override.hpp"

namespace maskl::runtime {
namespace {

constexpr std::size_t most_choices = 64;
/// Padding must not pass the limit on positions.
constexpr abi::i32 most_tokens = abi::position_limit / 2;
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

std::optional<schedule::LatticeForm> lattice_of(const passes::Optimised& program, const KernelKey& key) {
  return key.paged ? std::nullopt : schedule::lattice_of(program);
}

bool TokenOrders::may_reorder(const Problem& problem) const {
  abi::Batch batch = problem.batch;
  const auto is_suitable = [](const abi::Axis& axis) {
    return abi::is_uniform(axis) && axis.max_len > abi::max_decode_queries && axis.max_len <= most_tokens;
  };
  if (!has_queries(batch) || !is_suitable(batch.q) || !is_suitable(batch.kv)) return false;
  if (is_forced()) return true;
  if (schedule::is_forced("unpermuted") || !schedule::is_large_enough(batch, costs_)) return false;
  if (!form_.scalars.empty()) return true;
  // The usual offsets speak for all, so that a mask which gains nothing needs no memory for copies.
  batch.kv.offset = {.data = nullptr, .stride = 0, .value = 0, .kind = abi::Offset::constant};
  batch.q.offset = {.data = nullptr, .stride = 0, .value = 0, .kind = abi::Offset::align_end};
  return remembered(batch, problem.arguments).has_value();
}

std::optional<schedule::Boxes> TokenOrders::choose(const Problem& problem) const {
  const abi::Batch& batch = problem.batch;
  if (problem.batch_invariant || (problem.stamp & stamped_in_order) != 0) return std::nullopt;
  if (!is_known(batch.q.offset) || !is_known(batch.kv.offset) || !may_reorder(problem)) return std::nullopt;
  return remembered(batch, problem.arguments);
}

std::optional<schedule::Boxes> TokenOrders::remembered(const abi::Batch& batch,
                                                       std::span<const Value* const> arguments) const {
  const auto [q, kv] = abi::sequence_of(batch, 0);
  const bool forced = is_forced();
  thread_local std::vector<std::int64_t> key;
  key.assign({batch.sequences, batch.heads, batch.kv_heads, q.len, q.offset, kv.len, kv.offset, forced ? 1 : 0});
  for (const std::size_t index : form_.scalars) key.push_back(bits_of(*arguments[index]));

  const std::lock_guard lock(choosing_);
  auto found = std::ranges::find(choices_, key, &Choice::key);
  if (found == choices_.end()) {
    std::optional<schedule::Boxes> boxes = schedule::choose_boxes(form_, batch, arguments, costs_);
    if (boxes && !forced && boxes->microseconds > worthwhile * boxes->plain_microseconds) boxes.reset();
    if (choices_.size() == most_choices) choices_.pop_back();
    found = choices_.insert(choices_.end(), {key, boxes});
  }
  std::rotate(choices_.begin(), found, found + 1);
  return choices_.front().boxes;
}

ReorderedProblem::ReorderedProblem(const Problem& given, const schedule::Boxes& boxes)
    : values_(schedule::box_arguments(boxes)), problem_(given) {
  std::ranges::copy(given.arguments, arguments_.begin());
  std::size_t count = given.arguments.size();
  for (const Value& value : values_) arguments_.at(count++) = &value;
  problem_.arguments = {arguments_.data(), count};
  problem_.batch.q = problem_.batch.kv = {};
  problem_.batch.q.max_len = problem_.lengths.q_room = boxes.sides[0].slots;
  problem_.batch.kv.max_len = problem_.lengths.kv_room = boxes.sides[1].slots;
  problem_.lengths.must_match = false;
}

}  // namespace maskl::runtime
