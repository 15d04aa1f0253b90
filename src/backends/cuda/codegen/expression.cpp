#include "backends/cuda/codegen/expression.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "compiler/ir/indices.hpp"
#include "core/fail.hpp"

namespace maskl::cuda {
namespace {

using ir::Id;
using ir::Op;
using ir::Type;
using ir::Var;

std::string_view spelling_of(Var var) {
  switch (var) {
    case Var::B: return "c.b";
    case Var::H: return "c.h";
    case Var::Q: return "q";
    case Var::Kv: return "kv";
    case Var::QOffset: return "c.sequence.q.offset";
    case Var::KvOffset: return "c.sequence.kv.offset";
    case Var::QStart: return "c.sequence.q.start";
    case Var::KvStart: return "c.sequence.kv.start";
    case Var::QLen: return "c.sequence.q.len";
    case Var::KvLen: return "c.sequence.kv.len";
    case Var::NumHeads: return "c.heads";
    case Var::NumKvHeads: return "c.kv_heads";
    case Var::Score: return "score";
    case Var::QFirst: return "queries.first";
    case Var::QLast: return "queries.last";
    case Var::KvFirst: return "keys.first";
    case Var::KvLast: return "keys.last";
  }
  return {};
}

/// C++'s operator of the same meaning, barring overflow and contraction; empty if there is none.
std::string_view symbol_of(Op op) {
  switch (op) {
    case Op::Neg:
    case Op::Sub: return "-";
    case Op::Add: return "+";
    case Op::Mul: return "*";
    case Op::BitAnd: return "&";
    case Op::BitOr: return "|";
    case Op::BitXor: return "^";
    case Op::BitNot: return "~";
    case Op::Lt: return "<";
    case Op::Le: return "<=";
    case Op::Eq: return "==";
    case Op::Ne: return "!=";
    case Op::Not: return "!";
    case Op::And: return "&&";
    case Op::Or: return "||";
    default: return {};
  }
}

std::string infix(Op op, std::span<const std::string> x) {
  return x.size() == 1 ? fmt::format("({}{})", symbol_of(op), x[0])
                       : fmt::format("({} {} {})", x[0], symbol_of(op), x[1]);
}

/// Drops the parentheses around a whole expression, which spell() adds to every operator.
std::string bare(const std::string& text) {
  if (!text.starts_with('(')) return text;
  // Text that is bare already may start with one too, as in "(a == b) ? x : y".
  std::size_t closing = 0;
  for (int depth = 1; depth > 0;) {
    closing = text.find_first_of("()", closing + 1);
    depth += text.at(closing) == '(' ? 1 : -1;
  }
  return closing + 1 == text.size() ? text.substr(1, closing - 1) : text;
}

std::string call(std::string_view function, std::span<const std::string> arguments) {
  std::vector<std::string> plain(arguments.size());
  std::ranges::transform(arguments, plain.begin(), bare);
  return fmt::format("{}({})", function, fmt::join(plain, ", "));
}

std::string cast(std::string_view type, const std::string& text) { return call(type, {&text, 1}); }

std::string literal(std::string digits, std::string_view suffix) {
  if (digits.find_first_of(".e") == std::string::npos) digits += ".0";
  digits += suffix;
  return digits.starts_with('-') ? fmt::format("({})", digits) : digits;
}

std::string float_literal(float value) {
  if (!std::isfinite(value)) return fmt::format("__uint_as_float({:#x})", std::bit_cast<std::uint32_t>(value));
  return literal(fmt::format("{}", value), "F");
}

std::string double_literal(double value) {
  if (!std::isfinite(value)) return fmt::format("__longlong_as_double({}LL)", std::bit_cast<std::int64_t>(value));
  return literal(fmt::format("{}", value), "");
}

}  // namespace

std::string field_of(const Parameter& parameter) {
  const std::string& name = parameter.type.name;
  const auto is_alphanumeric = [](unsigned char letter) { return letter < 128 && std::isalnum(letter) != 0; };
  if (std::ranges::all_of(name, [&](char letter) { return is_alphanumeric(letter) || letter == '_'; }))
    return "p_" + name;
  // Under a prefix of their own, escaped names meet no plain one.
  std::string field = "x_";
  for (const unsigned char letter : name) {
    field += is_alphanumeric(letter) ? std::string(1, static_cast<char>(letter)) : fmt::format("_{:02x}", letter);
  }
  return field;
}

std::string_view Dialect::type_of(Id id) {
  if (graph_[id].type != Type::Int) return ir::name_of(graph_[id].type);
  return ranges_[id].fits_32_bits() ? "i32" : "i64";
}

bool Dialect::is_host_scalar(Id id) const {
  return graph_[id].op == Op::Scalar && !graph_.parameters()[graph_[id].imm].type.is_tensor;
}

bool Dialect::is_free(Id id) const {
  const ir::Node& node = graph_[id];
  if (node.op == Op::Scalar) return is_host_scalar(id);
  if (node.op == Op::ToFloat) return graph_[node.args[0]].type == Type::Double && is_host_scalar(node.args[0]);
  return node.op == Op::Const || (node.op == Op::Var && (node.uses & (ir::uses_q | ir::uses_kv)) == 0);
}

std::string Dialect::as(std::string_view type, Id id, const std::string& text) {
  return type_of(id) == type ? text : cast(type, text);
}

std::string Dialect::constant(Id id) {
  const ir::Node& node = graph_[id];
  if (node.type == Type::Bool) return node.imm != 0 ? "true" : "false";
  if (node.type == Type::Float) return float_literal(static_cast<float>(ir::real_of(node)));
  if (node.type == Type::Double) return double_literal(ir::real_of(node));
  // C++ reads the least value of a type as the negation of a wider literal.
  if (node.imm == ir::least_int) return "least_int";
  if (node.imm == std::numeric_limits<std::int32_t>::min()) return fmt::format("i32({})", node.imm);
  const std::string text = fmt::format("{}{}", node.imm, type_of(id) == "i64" ? "LL" : "");
  return node.imm < 0 ? fmt::format("({})", text) : text;
}

std::string Dialect::index(Id id, const std::string& text) {
  return ranges_[id].fits_32_bits() && ranges_[id].low >= 0 ? cast("u32", text) : text;
}

std::string Dialect::on_indices(std::string_view function, Id read, std::span<const std::string> operands) {
  const ir::Node& node = graph_[read];
  const Parameter& tensor = graph_.parameters()[node.imm];
  const std::size_t axes = node.op == Op::Load ? node.args.size() - 1 : ir::indices_of(graph_, node).size();
  std::vector<std::string> arguments{"d." + field_of(tensor)};
  for (std::size_t axis = 0; axis < axes; ++axis) arguments.push_back(index(node.args[axis], operands[axis]));
  return call(function, arguments);
}

std::string Dialect::spell_row(Id read, std::span<const std::string> operands) {
  return on_indices("row", read, operands);
}

std::string Dialect::spell_gradient(Id read, std::span<const std::string> indices) {
  const std::string field = field_of(graph_.parameters()[graph_[read].imm]);
  std::vector<std::string> arguments{"d.d" + field, "d." + field};
  for (std::size_t axis = 0; axis < indices.size(); ++axis)
    arguments.push_back(index(graph_[read].args[axis], indices[axis]));
  return indices.empty() ? arguments[0] : call("gradient_of", arguments);
}

std::string Dialect::read(Id id, std::span<const std::string> operands) {
  const ir::Node& node = graph_[id];
  const Parameter& parameter = graph_.parameters()[node.imm];
  const auto on_row = [&](std::string_view function, const std::string& last) {
    return call(function, std::array{spell_row(id, operands), last});
  };
  const auto on_box = [&](std::string_view function) {
    std::vector<std::string> bounds;
    for (std::size_t i = 0; i < operands.size(); i += 2) {
      bounds.push_back(fmt::format("{{{}, {}}}", bare(operands[i]), bare(operands[i + 1])));
    }
    return fmt::format("{}(d.{}, {{{}}})", function, field_of(parameter), fmt::join(bounds, ", "));
  };
  switch (node.op) {
    case Op::Scalar:
      if (parameter.type.is_tensor) return fmt::format("read(d.{})", field_of(parameter));
      return fmt::format("d.{}{}", field_of(parameter), is_real(node.type) ? ".wide" : "");
    case Op::Load: return on_row("at", index(node.args.back(), operands.back()));
    case Op::Len: return on_indices("axis_size", id, operands);
    case Op::Segment: return on_row("segment", operands.back());
    case Op::In: return on_row("contains", operands.back());
    case Op::BoxMin: return cast(type_of(id), on_box("box_extreme<false>"));
    case Op::BoxMax: return cast(type_of(id), on_box("box_extreme<true>"));
    case Op::AnyIn: return on_box("any_in");
    case Op::AllIn: return on_box("all_in");
    default:
      fail(ErrorCode::internal, "the CUDA emitter met {}, which passes should have removed", ir::name_of(node.op));
  }
}

/// In 32 bits if the result and every operand fit them, and otherwise in 64.
std::string Dialect::on_ints(Id id, std::span<const std::string> operands) {
  const ir::Node& node = graph_[id];
  const auto is_wide = [&](Id other) { return type_of(other) == "i64"; };
  const bool wide = is_wide(id) || std::ranges::any_of(node.args, is_wide);
  const std::string_view type = wide ? "i64" : "i32";
  std::vector<std::string> x;
  for (std::size_t i = 0; i < operands.size(); ++i) x.push_back(as(type, node.args[i], operands[i]));
  const auto of_type = [&](std::string_view made, const std::string& text) {
    return node.type == Type::Bool || type_of(id) == made ? text : cast(type_of(id), text);
  };
  switch (node.op) {
    case Op::Neg:
    case Op::Add:
    case Op::Sub:
    case Op::Mul:
      return of_type(type, wide ? call(fmt::format("wrapping_{}", ir::name_of(node.op)), x) : infix(node.op, x));
    case Op::Abs: return of_type(type, call(wide ? "wrapping_abs" : "abs", x));
    case Op::Sign:
    case Op::Min:
    case Op::Max:
    case Op::FloorDiv: return of_type(type, call(ir::name_of(node.op), x));
    case Op::Mod: return of_type(type, call("floor_mod", x));
    case Op::Shr: return of_type(type, call("shift_right", x));
    case Op::Shl: return of_type("i64", call("shift_left", operands));
    case Op::Mix: return of_type("i64", call("mix", operands));
    case Op::ILog2: return of_type("i32", call("ilog2", operands));
    case Op::BitAnd:
    case Op::BitOr:
    case Op::BitXor:
    case Op::BitNot:
    case MASKL_COMPARISON_OPS: return of_type(type, infix(node.op, x));
    case MASKL_READ_OPS:
    case MASKL_REAL_OPS:
    case MASKL_LOGIC_OPS:
    case MASKL_CONVERSION_OPS:
    case Op::Select: break;
  }
  fail(ErrorCode::internal, "the CUDA emitter has no '{}' of ints", ir::name_of(node.op));
}

std::string Dialect::on_reals(Id id, std::span<const std::string> x) const {
  const ir::Node& node = graph_[id];
  const std::string_view name = ir::name_of(node.op);
  const bool wide = node.type == Type::Double;
  const bool exact = wide || exact_[ir::index_of(id)];
  const auto unfused = [&] { return call(fmt::format("__{}{}_rn", wide ? 'd' : 'f', name), x); };
  const auto from_library = [&](std::string_view function) {
    return call(fmt::format("{}{}", function, wide ? "" : "f"), x);
  };
  const auto from_kernels = [&] {
    return call(fmt::format("{}::{}", wide ? "in_double" : (exact ? "exact" : "fast"), name), x);
  };
  switch (node.op) {
    case Op::Neg: return infix(node.op, x);
    case Op::Add:
    case Op::Sub:
    case Op::Mul: return exact ? unfused() : infix(node.op, x);
    case Op::Div: {
      if (exact) return unfused();
      const ir::Node& divisor = graph_[node.args[1]];
      const bool is_known = divisor.op == Op::Const;
      return infix(Op::Mul, std::array{x[0], is_known ? float_literal(1 / static_cast<float>(ir::real_of(divisor)))
                                                      : cast("fast_reciprocal", x[1])});
    }
    case Op::Abs: return from_library("fabs");
    case Op::Round: return from_library("rint");
    case Op::Floor:
    case Op::Ceil:
    case Op::Fmod: return from_library(name);
    case Op::Sign: return call("sign", x);
    case Op::Min: return call("nan_min", x);
    case Op::Max: return call("nan_max", x);
    case Op::Bf16: return call("nearest_bf16", x);
    case Op::F16: return call("nearest_f16", x);
    case Op::WithGradient: return x[0];
    case Op::Tanh: return coarse_tanh_ && !exact ? call("fast::coarse_tanh", x) : from_kernels();
    case Op::Pow:
    case Op::Exp:
    case Op::Exp2:
    case Op::Expm1:
    case Op::Log:
    case Op::Log2:
    case Op::Log1p:
    case Op::Sqrt:
    case Op::Rsqrt:
    case Op::Sigmoid:
    case Op::Erf:
    case Op::Sin:
    case Op::Cos:
    case Op::Tan:
    case Op::Atan: return from_kernels();
    case MASKL_READ_OPS:
    case MASKL_INT_OPS:
    case MASKL_COMPARISON_OPS:
    case MASKL_LOGIC_OPS:
    case MASKL_CONVERSION_OPS:
    case Op::Select: break;
  }
  fail(ErrorCode::internal, "the CUDA emitter has no '{}' of reals", name);
}

std::string Dialect::spell(Id id, std::span<const std::string> operands) {
  const ir::Node& node = graph_[id];
  if (ir::reads_parameter(node.op)) return read(id, operands);
  const bool of_queries = (node.uses & ir::uses_q) != 0;
  switch (node.op) {
    case Op::Const: return constant(id);
    case Op::Var: return std::string(spelling_of(static_cast<Var>(node.imm)));
    case Op::Prefix: return fmt::format("prefix(d.count{}, c, {})", node.imm, bare(operands[0]));
    case Op::Token:
      return cast(type_of(id),
                  fmt::format("token(d.token{0}, c, c.sequence.{1}, {1})", node.imm, of_queries ? "q" : "kv"));
    case Op::Summary: return cast(type_of(id), fmt::format("of_{}.s{}", of_queries ? "queries" : "keys", node.imm));
    case Op::Select:
      return fmt::format("({} ? {} : {})", operands[0], as(type_of(id), node.args[1], operands[1]),
                         as(type_of(id), node.args[2], operands[2]));
    case Op::ToFloat:
      if (!is_free(id)) return cast("float", operands[0]);
      return fmt::format("d.{}.narrow", field_of(graph_.parameters()[graph_[node.args[0]].imm]));
    case Op::ToDouble: return cast("double", operands[0]);
    case Op::ToInt:
      return cast(type_of(id), is_real(graph_[node.args[0]].type) ? call("to_int", operands) : operands[0]);
    default: break;
  }
  if (is_real(node.type)) return on_reals(id, operands);
  return graph_[node.args[0]].type == Type::Int ? on_ints(id, operands) : infix(node.op, operands);
}

std::vector<std::string> Body::compute(std::span<const Id> roots) {
  return needs_tape(dialect_.graph(), roots) ? compute_by_tape(roots) : compute_inline(roots);
}

std::vector<std::string> Body::compute_inline(std::span<const Id> roots) {
  constexpr std::size_t longest_inline = 60;
  const ir::Graph& graph = dialect_.graph();
  const std::vector<Id> order = graph.post_order(roots);
  std::unordered_map<Id, int> readers;
  for (const Id root : roots) ++readers[root];
  for (auto id = order.rbegin(); id != order.rend(); ++id) {
    if (!readers.contains(*id) || known_.contains(*id)) continue;
    for (const Id operand : graph[*id].args) ++readers[operand];
  }

  const auto texts_of = [&](std::span<const Id> ids) {
    std::vector<std::string> texts(ids.size());
    std::ranges::transform(ids, texts.begin(), [&](Id id) { return known_.at(id); });
    return texts;
  };
  for (const Id id : order) {
    if (!readers.contains(id) || known_.contains(id)) continue;
    const ir::Node& node = graph[id];
    std::string text = dialect_.spell(id, texts_of(node.args));
    // A read gets a statement of its own, so that && and ?: around it do not turn into branches.
    const bool is_read = ir::reads_parameter(node.op) || ir::reads_table(node.op);
    const bool is_atom = dialect_.is_free(id) || node.op == Op::Var || node.op == Op::Summary;
    if (!is_atom && (is_read || readers[id] > 1 || text.size() > longest_inline)) {
      const std::string name = fmt::format("t{}", locals_++);
      statements_ += fmt::format("const {} {} = {};\n", dialect_.type_of(id), name, bare(text));
      text = name;
    }
    known_.emplace(id, std::move(text));
  }
  std::vector<std::string> results = texts_of(roots);
  std::ranges::transform(results, results.begin(), bare);
  return results;
}

}  // namespace maskl::cuda
