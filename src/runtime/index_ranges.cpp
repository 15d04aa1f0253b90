#include "runtime/index_ranges.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "compiler/passes/ranges.hpp"

namespace maskl::runtime {
namespace {

using ir::Op;
using ir::Range;
using ir::Var;

Range exactly(std::int64_t value) { return {value, value}; }
Range below(std::int64_t end) { return {0, std::max<std::int64_t>(end - 1, 0)}; }
Range through(Op op, Range x, Range y) { return passes::range_without_wrapping(op, x, y).value_or(Range{}); }

/// Multiples of one side's row, offset and start. They are kept apart so that sums such as q - q_offset cancel.
struct Terms {
  std::int64_t row = 0, offset = 0, start = 0;
};

struct Linear {
  Range rest;
  std::array<Terms, 2> sides{};
};

/// What the queries or the keys of any sequence can have.
struct SideRanges {
  Range length, row, start, token, offset, position;

  SideRanges(const abi::Axis& axis, IndexRanges::Given given)
      : length{axis.starts == nullptr && axis.used == nullptr ? axis.max_len : 0, axis.max_len},
        row(below(axis.max_len)),
        start(below(axis.packed_tokens)),
        token(axis.starts != nullptr ? start : row),
        offset(axis.offset.kind == abi::Offset::constant && given == IndexRanges::Given::values
                   ? exactly(axis.offset.value)
                   : Range{-abi::position_limit, abi::position_limit}),
        position(through(Op::Add, offset, row)) {}

  void align_with_end_of(const SideRanges& keys) {
    const Range end = through(Op::Add, keys.offset, keys.length);
    offset = through(Op::Sub, end, length);
    position = {offset.low, end.high - 1};
  }

  Range of(Terms terms) const {
    Range sum = exactly(0);
    const auto add = [&](std::int64_t times, Range each) {
      if (times != 0) sum = through(Op::Add, sum, through(Op::Mul, exactly(times), each));
    };
    if (terms.row == terms.start) {
      add(terms.row, token), add(terms.offset, offset);
    } else if (terms.row == terms.offset) {
      add(terms.row, position), add(terms.start, start);
    } else {
      add(terms.row, row), add(terms.offset, offset), add(terms.start, start);
    }
    return sum;
  }
};

class Evaluator {
 public:
  Evaluator(const Problem& problem, IndexRanges::Given given, std::vector<Linear>& values)
      : problem_(problem),
        given_(given),
        sides_{{{problem.batch.q, given}, {problem.batch.kv, given}}},
        values_(values) {
    if (problem.batch.q.offset.kind == abi::Offset::align_end) sides_[0].align_with_end_of(sides_[1]);
  }

  Range range_of(std::size_t step) const {
    const Linear& x = values_[step];
    return through(Op::Add, x.rest, through(Op::Add, sides_[0].of(x.sides[0]), sides_[1].of(x.sides[1])));
  }

  Linear evaluate(const IndexRanges::Step& step) const {
    if (step.op == Op::Var) return variable(static_cast<Var>(step.imm));
    if ((step.op == Op::Add || step.op == Op::Sub) && !step.operands.empty()) return sum(step);
    const Range found = ir::reads_parameter(step.op) ? read(step) : apply(step);
    return {{std::max(found.low, step.range.low), std::min(found.high, step.range.high)}};
  }

 private:
  Linear variable(Var var) const {
    const abi::Batch& batch = problem_.batch;
    if (var == Var::B || var == Var::H) return {below(var == Var::B ? batch.sequences : batch.heads)};
    if (var == Var::NumHeads || var == Var::NumKvHeads)
      return {exactly(var == Var::NumHeads ? batch.heads : batch.kv_heads)};
    if (var == Var::QLen || var == Var::KvLen) return {sides_[var == Var::QLen ? 0 : 1].length};
    const bool is_position = var == Var::Q || var == Var::Kv;
    const bool is_start = var == Var::QStart || var == Var::KvStart;
    Linear x{exactly(0)};
    x.sides[var == Var::Q || var == Var::QOffset || var == Var::QStart ? 0 : 1] = {is_position ? 1 : 0,
                                                                                   is_start ? 0 : 1, is_start ? 1 : 0};
    return x;
  }

  /// Multiples wrap as the program's own sums do, and a product that would is unbounded.
  Linear sum(const IndexRanges::Step& step) const {
    const Linear &x = values_[step.operands[0]], &y = values_[step.operands[1]];
    const auto combine = step.op == Op::Add ? ir::wrapping_add : ir::wrapping_sub;
    Linear result{through(step.op, x.rest, y.rest)};
    for (std::size_t side = 0; side < 2; ++side) {
      const Terms &first = x.sides[side], &second = y.sides[side];
      result.sides[side] = {combine(first.row, second.row), combine(first.offset, second.offset),
                            combine(first.start, second.start)};
    }
    return result;
  }

  Range read(const IndexRanges::Step& step) const {
    const auto& held = problem_.arguments[static_cast<std::size_t>(step.imm)]->held;
    const auto* tensor = std::get_if<Tensor>(&held);
    if (tensor == nullptr) {
      const auto* number = std::get_if<std::int64_t>(&held);
      return number != nullptr && given_ == IndexRanges::Given::values ? exactly(*number) : Range{};
    }
    if (step.op == Op::Segment) return {-1, tensor->shape[tensor->rank - 1] - 1};
    if (step.op == Op::Count) return {0, tensor->shape[tensor->rank - 1]};
    if (step.op != Op::Len) return {};
    Range size = exactly(tensor->shape[step.operands.size()]);
    for (std::size_t axis = 0; axis < step.operands.size(); ++axis) {
      const Range index = range_of(step.operands[axis]);
      if (index.low < -tensor->shape[axis] || index.high >= tensor->shape[axis]) size.low = 0;
    }
    return size;
  }

  Range apply(const IndexRanges::Step& step) const {
    if (step.operands.empty()) return {};
    const Op op = step.op;
    const Range x = range_of(step.operands.front());
    const Range y = range_of(step.operands.back());
    if (op == Op::Select) {
      const Range chosen = range_of(step.operands[1]);
      if (x.is_point()) return x.low != 0 ? chosen : y;
      return {std::min(chosen.low, y.low), std::max(chosen.high, y.high)};
    }
    if (op == Op::Eq) return x.is_point() && y.is_point() ? exactly(x == y ? 1 : 0) : Range{};
    if (op == Op::Mul) return through(op, x, y);
    if (op == Op::Neg) return through(Op::Sub, exactly(0), x);
    if (op == Op::Abs && x.low != ir::least_int)
      return {std::max<std::int64_t>({x.low, -x.high, 0}), std::max(-x.low, x.high)};
    if (op == Op::Min) return {std::min(x.low, y.low), std::min(x.high, y.high)};
    if (op == Op::Max) return {std::max(x.low, y.low), std::max(x.high, y.high)};
    if (op == Op::Mod && y.low > 0) return x.low >= 0 && x.high < y.low ? x : below(y.high);
    if ((op == Op::FloorDiv && y.low > 0) || (op == Op::Shr && y.low >= 0)) {
      const auto at = [&](std::int64_t first, std::int64_t second) {
        return ir::apply(op, ir::Type::Int, {first}, {second}, false).integer;
      };
      return {std::min(at(x.low, y.low), at(x.low, y.high)), std::max(at(x.high, y.low), at(x.high, y.high))};
    }
    return {};
  }

  const Problem& problem_;
  IndexRanges::Given given_;
  std::array<SideRanges, 2> sides_;
  const std::vector<Linear>& values_;
};

}  // namespace

IndexRanges::IndexRanges(const ir::Graph& graph, std::vector<passes::AxisRead> reads) : reads_(std::move(reads)) {
  std::vector<ir::Id> indices;
  indices.reserve(reads_.size());
  for (const passes::AxisRead& read : reads_) indices.push_back(read.index);
  passes::Ranges ranges(graph);
  std::vector<std::size_t> step_of(graph.size());
  const auto is_real = [&](ir::Id id) { return ir::is_real(graph[id].type); };
  for (const ir::Id id : graph.post_order(indices)) {
    if (is_real(id)) continue;
    const ir::Node& node = graph[id];
    Step step{node.op, node.imm, {}, ranges[id]};
    if (std::ranges::none_of(node.args, is_real)) {
      for (const ir::Id operand : node.args) step.operands.push_back(step_of[ir::index_of(operand)]);
    }
    step_of[ir::index_of(id)] = steps_.size();
    steps_.push_back(std::move(step));
  }
  for (const ir::Id index : indices) step_of_read_.push_back(step_of[ir::index_of(index)]);
}

std::span<const passes::AxisRead* const> IndexRanges::unproved(const Problem& problem, Given given) const {
  if (reads_.empty()) return {};
  // Reused, so that a call allocates nothing.
  thread_local std::vector<Linear> values;
  thread_local std::vector<const passes::AxisRead*> found;
  values.clear();
  found.clear();
  const Evaluator evaluator(problem, given, values);
  for (const Step& step : steps_) values.push_back(evaluator.evaluate(step));
  for (std::size_t i = 0; i < reads_.size(); ++i) {
    const passes::AxisRead& read = reads_[i];
    const std::int64_t size = std::get<Tensor>(problem.arguments[read.parameter]->held).shape[read.axis];
    const Range index = evaluator.range_of(step_of_read_[i]);
    if (index.high >= size || (index.low < -size && !read.takes_any_negative)) found.push_back(&read);
  }
  return found;
}

}  // namespace maskl::runtime
