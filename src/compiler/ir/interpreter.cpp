#include "compiler/ir/interpreter.hpp"

#include <algorithm>
#include <utility>

#include "compiler/ir/exactness.hpp"
#include "compiler/ir/indices.hpp"
#include "core/fail.hpp"

namespace maskl::ir {
namespace {

Datum value_of(Var var, const Point& point) {
  switch (var) {
    case Var::B: return {point.b};
    case Var::H: return {point.h};
    case Var::Q: return {point.q};
    case Var::Kv: return {point.kv};
    case Var::QOffset: return {point.q_offset};
    case Var::KvOffset: return {point.kv_offset};
    case Var::QStart: return {point.q_start};
    case Var::KvStart: return {point.kv_start};
    case Var::QLen: return {point.q_len};
    case Var::KvLen: return {point.kv_len};
    case Var::NumHeads: return {point.num_heads};
    case Var::NumKvHeads: return {point.num_kv_heads};
    case Var::Score: return {.real = point.score};
    case Var::QFirst: return {point.q_first};
    case Var::QLast: return {point.q_last};
    case Var::KvFirst: return {point.kv_first};
    case Var::KvLast: return {point.kv_last};
  }
  return {};
}

/// The first index whose entry is below the one before it, or 0 if there is none.
std::int64_t first_decrease(const Row& row) {
  for (std::int64_t i = 1; i < row.length; ++i) {
    if (row[i].integer < row[i - 1].integer) return i;
  }
  return 0;
}

/// Whether this value of one operand fixes the result, whatever the other is.
bool decides_alone(Op op, Datum operand) {
  if (op == Op::Or) return operand.integer != 0;
  return (op == Op::And || op == Op::BitAnd || op == Op::Mul) && operand.integer == 0 && operand.real == 0;
}

}  // namespace

Interpreter::Interpreter(const Graph& graph, Id root, std::span<const Value* const> arguments,
                         InterpreterOptions options)
    : Interpreter(graph, std::span(&root, 1), arguments, std::move(options)) {}

Interpreter::Interpreter(const Graph& graph, std::span<const Id> roots, std::span<const Value* const> arguments,
                         InterpreterOptions options)
    : graph_(&graph),
      arguments_(arguments.begin(), arguments.end()),
      options_(std::move(options)),
      step_of_(graph.size(), no_step) {
  const std::vector<bool> reproducible = options_.float64 ? reproducible_floats(graph, roots) : std::vector<bool>();
  for (const Id id : graph.post_order(roots)) {
    const Node& node = graph[id];
    if (reads_parameter(node.op) && (node.imm >= std::ssize(arguments_) || arguments_[node.imm] == nullptr)) {
      fail(ErrorCode::internal, "the interpreter was given no '{}'", graph.parameters()[node.imm].type.name);
    }
    if (reads_table(node.op) && !options_.tables) fail(ErrorCode::internal, "the interpreter was given no tables");
    Step step{.id = id, .in_float64 = options_.float64 && !reproducible[index_of(id)]};
    for (const Id arg : node.args) step.args.push_back(step_of_[index_of(arg)]);
    step_of_[index_of(id)] = steps_.size();
    steps_.push_back(std::move(step));
  }
  if (!roots.empty()) first_root_ = step_of_[index_of(roots.front())];
}

Datum Interpreter::run(const Point& point) {
  for (std::size_t i = 0; i < steps_.size(); ++i) {
    Step& step = steps_[i];
    step.value = evaluate(step, point);
    if (!options_.check_reads) continue;
    step.culprit = inherited_culprit(step);
    if (step.culprit == no_step && fault_of(step)) step.culprit = i;
  }
  return first_root_ == no_step ? Datum{} : steps_[first_root_].value;
}

Datum Interpreter::evaluate(Step& step, const Point& point) {
  const Node& node = (*graph_)[step.id];
  const auto operand = [&](std::size_t i) { return i < step.args.size() ? steps_[step.args[i]].value : Datum{}; };
  if (node.op == Op::Const) return datum_of(node);
  if (node.op == Op::Var) {
    Datum value = value_of(static_cast<Var>(node.imm), point);
    if (!step.in_float64) value.real = static_cast<float>(value.real);
    return value;
  }
  if (node.op == Op::Select) return operand(operand(0).integer != 0 ? 1 : 2);
  if (node.op == Op::Scalar) return scalar_of(*arguments_[node.imm]);
  if (reads_parameter(node.op)) return read(step);
  if (reads_table(node.op)) return options_.tables(node, operand(0).integer, point);
  return apply(node.op, (*graph_)[node.args[0]].type, operand(0), operand(1), step.in_float64);
}

const Tensor& Interpreter::tensor_of(const Node& node) const { return std::get<Tensor>(arguments_[node.imm]->held); }

Interpreter::Operands Interpreter::integers_of(const Step& step) const {
  Operands integers{};
  for (std::size_t i = 0; i < step.args.size(); ++i) integers[i] = steps_[step.args[i]].value.integer;
  return integers;
}

Datum Interpreter::read(Step& step) {
  const Node& node = (*graph_)[step.id];
  const Tensor& tensor = tensor_of(node);
  const Operands integers = integers_of(step);
  const std::size_t size = step.args.size();
  const Indices all(integers.data(), size);
  switch (node.op) {
    case Op::Load: return load(tensor, all);
    case Op::Len: return {length(tensor, all)};
    case Op::BoxMin: return {box_min(tensor, all)};
    case Op::BoxMax: return {box_max(tensor, all)};
    case Op::AnyIn: return {any_in(tensor, all.first(size - 2), all[size - 2], all.back()) ? 1 : 0};
    case Op::AllIn: return {all_in(tensor, all.first(size - 2), all[size - 2], all.back()) ? 1 : 0};
    default: break;
  }

  const Row row = row_of(tensor, all);
  Scan& scan = step.scan;
  if (node.op == Op::Segment) {
    if (options_.check_reads && scan.row != row) scan = {.row = row, .result = first_decrease(row)};
    return {segment(row, all.back())};
  }

  const Datum value = steps_[step.args[tensor.rank - 1]].value;
  if (node.op == Op::In) return {contains(row, value) ? 1 : 0};
  const std::int64_t last = std::clamp<std::int64_t>(all.back(), -1, row.length - 1);
  if (scan.row != row || scan.value != value || last < scan.last) scan = {.row = row, .value = value};
  scan.result += count(row, value, last, scan.last + 1);
  scan.last = last;
  return {scan.result};
}

std::optional<Interpreter::Fault> Interpreter::fault_of(const Step& step) const {
  const Node& node = (*graph_)[step.id];
  if (node.op < Op::Load || node.op > Op::In) return std::nullopt;
  const Tensor& tensor = tensor_of(node);
  const Operands integers = integers_of(step);
  const auto last = static_cast<std::size_t>(tensor.rank - 1);
  for (std::size_t axis = 0; axis < indices_of(*graph_, node).size(); ++axis) {
    const std::int64_t index = integers[axis];
    if (index < -tensor.shape[axis] || index >= tensor.shape[axis]) return Fault{Fault::Kind::OutOfRange, axis, index};
    if (index < 0 && (*graph_)[node.args[axis]].op != Op::Const) return Fault{Fault::Kind::Wraps, axis, index};
  }
  if (node.op == Op::Count && integers[last + 1] >= tensor.shape[last]) {
    return Fault{Fault::Kind::OutOfRange, last, integers[last + 1]};
  }
  if (node.op == Op::Segment && step.scan.result != 0) return Fault{Fault::Kind::Decreases, last, step.scan.result};
  return std::nullopt;
}

std::size_t Interpreter::inherited_culprit(const Step& step) const {
  const Op op = (*graph_)[step.id].op;
  if (op == Op::Select) {
    const Step& condition = steps_[step.args[0]];
    if (condition.culprit != no_step) return condition.culprit;
    return steps_[step.args[condition.value.integer != 0 ? 1 : 2]].culprit;
  }
  std::size_t first = no_step;
  for (const std::size_t arg : step.args) {
    if (steps_[arg].culprit == no_step && decides_alone(op, steps_[arg].value)) return no_step;
    first = std::min(first, steps_[arg].culprit);
  }
  return first;
}

std::optional<std::string> Interpreter::bad_read(Id id) const {
  const std::size_t culprit = steps_[step_of_[index_of(id)]].culprit;
  const std::optional<Fault> fault = culprit == no_step ? std::nullopt : fault_of(steps_[culprit]);
  if (!fault) return std::nullopt;
  const Node& node = (*graph_)[steps_[culprit].id];
  const std::string& name = graph_->parameters()[node.imm].type.name;
  if (fault->kind == Fault::Kind::Decreases) {
    return fmt::format("segment needs a row that does not decrease, but '{}' decreases at index {}", name,
                       fault->index);
  }
  return fmt::format("index {} {} on axis {} of '{}', whose size is {}", fault->index,
                     fault->kind == Fault::Kind::Wraps ? "wraps to the end" : "is out of range", fault->axis, name,
                     tensor_of(node).shape[fault->axis]);
}

}  // namespace maskl::ir
