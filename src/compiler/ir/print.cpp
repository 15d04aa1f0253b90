#include "compiler/ir/print.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "compiler/ir/indices.hpp"

namespace maskl::ir {
namespace {

/// How tightly text binds, loosest first. The bitwise operators share a level, so mixing them prints parentheses.
enum class Level : std::uint8_t { Choice, Or, And, Comparison, Bitwise, Shift, Sum, Product, Unary, Atom };

constexpr int max_depth = 32;

/// How the language will read the text of a real.
enum class Reading : std::uint8_t {
  Typed,
  Half,    ///< It may round a number that it is compared with.
  Number,  ///< It is a double, unless something beside it is a float.
};

struct Text {
  std::string text;
  Level level = Level::Atom;
};

struct Infix {
  const char* symbol;
  Level level;
  Level operands;  ///< What an operand needs to go without parentheses, unless it continues a run to the left.
};

std::optional<Infix> infix_of(Op op) {
  switch (op) {
    case Op::Or: return Infix{"||", Level::Or, Level::Comparison};
    case Op::And: return Infix{"&&", Level::And, Level::Comparison};
    case Op::Lt: return Infix{"<", Level::Comparison, Level::Shift};
    case Op::Le: return Infix{"<=", Level::Comparison, Level::Shift};
    case Op::Eq: return Infix{"==", Level::Comparison, Level::Shift};
    case Op::Ne: return Infix{"!=", Level::Comparison, Level::Shift};
    case Op::BitOr: return Infix{"|", Level::Bitwise, Level::Unary};
    case Op::BitXor: return Infix{"^", Level::Bitwise, Level::Unary};
    case Op::BitAnd: return Infix{"&", Level::Bitwise, Level::Unary};
    case Op::Shl: return Infix{"<<", Level::Shift, Level::Unary};
    case Op::Shr: return Infix{">>", Level::Shift, Level::Unary};
    case Op::Add: return Infix{"+", Level::Sum, Level::Product};
    case Op::Sub: return Infix{"-", Level::Sum, Level::Product};
    case Op::Mul: return Infix{"*", Level::Product, Level::Unary};
    case Op::Div: return Infix{"/", Level::Product, Level::Unary};
    case Op::FloorDiv: return Infix{"//", Level::Product, Level::Unary};
    case Op::Mod: return Infix{"%", Level::Product, Level::Unary};
    default: return std::nullopt;
  }
}

Text constant_text(const Node& node) {
  if (node.type == Type::Bool) return {node.imm != 0 ? "true" : "false"};
  if (is_real(node.type) && std::isnan(real_of(node))) return {"inf - inf", Level::Sum};
  std::string text = std::to_string(node.imm);
  if (node.type == Type::Float) text = fmt::format("{}", static_cast<float>(real_of(node)));
  if (node.type == Type::Double) text = fmt::format("{}", real_of(node));
  if (is_real(node.type) && text.find_first_of(".ei") == std::string::npos) text += ".0";
  const Level level = text.front() == '-' ? Level::Unary : Level::Atom;
  return {std::move(text), level};
}

class Printer {
 public:
  Printer(const Graph& graph, Id root, std::string_view separator) : graph_(graph) {
    const std::vector<Id> order = graph.post_order(std::span(&root, 1));
    printed_[root].users = 1;
    for (auto id = order.rbegin(); id != order.rend(); ++id) {
      if (printed_[*id].users == 0) continue;
      for (const Id arg : as_written(*id).args) ++printed_[arg].users;
    }
    for (const Id id : order) {
      Printed& printed = printed_[id];
      if (printed.users == 0) continue;
      const Node node = as_written(id);
      print_node(node, printed);
      for (const Id arg : node.args) printed.depth = std::max(printed.depth, printed_[arg].depth + 1);
      const bool is_leaf = node.args.empty() || is_narrowed_number(node);
      if (id == root || is_leaf || (printed.users == 1 && printed.depth < max_depth)) continue;
      const std::string name = fresh_name();
      result_ += fmt::format("let {} = {};{}", name, printed.text.text, separator);
      printed.text = {name};
      printed.depth = 0;
    }
    result_ += printed_[root].text.text;
  }

  std::string take() { return std::move(result_); }

 private:
  struct Printed {
    Text text{};
    int users = 0;
    int depth = 0;
    Reading reading = Reading::Typed;
  };

  Node as_written(Id id) const {
    Node node = graph_[id];
    if (!reads_parameter(node.op) || node.op >= Op::BoxMin) return node;
    for (std::size_t axis = 0; axis < indices_of(graph_, node).size(); ++axis) {
      node.args[axis] = written_index(graph_, node, axis);
    }
    return node;
  }

  bool is_host_scalar(const Node& node) const {
    return node.op == Op::Scalar && !graph_.parameters()[node.imm].type.is_tensor;
  }
  bool is_narrowed_number(const Node& node) const {
    return node.op == Op::ToFloat && graph_[node.args[0]].type == Type::Double && is_host_scalar(graph_[node.args[0]]);
  }

  bool holds_halves(const Node& node) const {
    if (!reads_parameter(node.op)) return node.op == Op::Bf16 || node.op == Op::F16;
    const DType dtype = graph_.parameters()[node.imm].type.dtype;
    return dtype == DType::f16 || dtype == DType::bf16;
  }

  /// A number is left bare where the operands beside it give it its type, and is converted elsewhere.
  void print_node(const Node& node, Printed& printed) {
    if (node.op == Op::Const || is_host_scalar(node) || is_narrowed_number(node)) {
      printed.text = node.args.empty() ? text_of(node) : printed_[node.args[0]].text;
      printed.reading = Reading::Number;
      return;
    }
    Reading firmest =
        reads_parameter(node.op) ? (holds_halves(node) ? Reading::Half : Reading::Typed) : Reading::Number;
    std::optional<Id> number;
    for (const Id arg : node.args) {
      if (!is_real(graph_[arg].type)) continue;
      firmest = std::min(firmest, printed_[arg].reading);
      if (printed_[arg].reading == Reading::Number) number = arg;
    }
    const bool stays_a_number = number && node.uses == 0 && graph_[*number].type == Type::Double;
    const bool would_round = firmest == Reading::Half && !is_real(node.type);
    if (number && (would_round || (firmest == Reading::Number && !stays_a_number))) {
      Text& text = printed_[*number].text;
      const Text bare = std::exchange(text, {fmt::format("{}({})", name_of(graph_[*number].type), text.text)});
      printed.text = text_of(node);
      text = bare;
    } else {
      printed.text = text_of(node);
    }
    const bool converts = node.op == Op::ToFloat || node.op == Op::ToDouble;
    if (holds_halves(node) || (firmest == Reading::Half && !converts)) printed.reading = Reading::Half;
    if (firmest == Reading::Number && stays_a_number && !converts) printed.reading = Reading::Number;
  }

  std::string fresh_name() {
    while (true) {
      std::string name = fmt::format("t{}", names_++);
      const auto has_name = [&](const Parameter& parameter) { return parameter.type.name == name; };
      if (std::ranges::none_of(graph_.parameters(), has_name)) return name;
    }
  }

  std::string operand(Id id, Level needed = Level::Choice) {
    const Text& text = printed_[id].text;
    return text.level >= needed ? text.text : "(" + text.text + ")";
  }

  std::string list(std::span<const Id> ids) {
    std::string text;
    for (const Id id : ids) text += (text.empty() ? "" : ", ") + operand(id);
    return text;
  }

  /// In hexadecimal, a constant cannot be taken for an exponent.
  std::string xor_operand(Id id) {
    const Node& node = graph_[id];
    return node.op == Op::Const && node.imm >= 0 ? fmt::format("{:#x}", node.imm) : operand(id, Level::Unary);
  }

  Text comparison_text(const Node& node, const Infix& infix) {
    Id left = node.args[0];
    Id right = node.args[1];
    std::string symbol = infix.symbol;
    if (graph_[left].op == Op::Const && graph_[right].op != Op::Const) {
      std::swap(left, right);
      std::ranges::replace(symbol, '<', '>');
    }
    const Level left_level = graph_[left].type == Type::Bool ? Level::Atom : infix.operands;
    return {fmt::format("{} {} {}", operand(left, left_level), symbol, operand(right, infix.operands)), infix.level};
  }

  Text infix_text(const Node& node, Infix infix) {
    if (infix.level == Level::Comparison) return comparison_text(node, infix);
    const Id left = node.args[0];
    const Id right = node.args[1];
    const bool mixes = infix.level == Level::Sum || infix.level == Level::Product;
    const bool continues = printed_[left].text.level == infix.level && (mixes || graph_[left].op == node.op);
    std::string right_text = node.op == Op::BitXor ? xor_operand(right) : operand(right, infix.operands);
    // The language refuses a literal zero divisor.
    if ((node.op == Op::FloorDiv || node.op == Op::Mod) && right_text == "0") right_text = "int(0)";
    const bool subtracts = node.op == Op::Add && graph_[right].op == Op::Const && right_text.starts_with('-');
    if (subtracts && graph_[right].imm != least_int) {
      right_text.erase(0, 1);
      infix.symbol = "-";
    }
    return {fmt::format("{} {} {}", operand(left, continues ? infix.level : infix.operands), infix.symbol, right_text),
            infix.level};
  }

  Text hash_text(const Node& node) {
    const Node& state = graph_[node.args[0]];
    const std::string& state_text = printed_[node.args[0]].text.text;
    if (state.op == Op::Const && state.imm == 0) return {fmt::format("hash({})", operand(node.args[1]))};
    if (state.op == Op::Mix && state_text.ends_with(')')) {
      return {fmt::format("{}, {})", state_text.substr(0, state_text.size() - 1), operand(node.args[1]))};
    }
    // A step sees only the xor of its operands, and hash() starts from 0.
    return {fmt::format("hash({} ^ {})", xor_operand(node.args[0]), xor_operand(node.args[1]))};
  }

  Text read_text(const Node& node) {
    const ParamType& parameter = graph_.parameters()[node.imm].type;
    if (node.op == Op::Scalar) return {parameter.name};
    if (node.op == Op::Load) return {fmt::format("{}[{}]", parameter.name, list(node.args))};
    if (node.op >= Op::BoxMin) return {fmt::format("{}({}, {})", name_of(node.op), parameter.name, list(node.args))};

    const std::span<const Id> indices = indices_of(graph_, node);
    const auto rest = std::span(node.args).subspan(indices.size());
    const std::string row = indices.empty() ? parameter.name : fmt::format("{}[{}]", parameter.name, list(indices));
    if (node.op == Op::In) return {fmt::format("{} in {}", operand(rest[0], Level::Atom), row), Level::Comparison};
    return {fmt::format("{}({}{}{})", name_of(node.op), row, rest.empty() ? "" : ", ", list(rest))};
  }

  Text text_of(const Node& node) {
    if (const std::optional<Infix> infix = infix_of(node.op)) return infix_text(node, *infix);
    if (reads_parameter(node.op)) return read_text(node);
    if (reads_table(node.op)) return {fmt::format("{}_{}({})", name_of(node.op), node.imm, list(node.args))};
    switch (node.op) {
      case Op::Const: return constant_text(node);
      case Op::Var: return {std::string(name_of(static_cast<Var>(node.imm)))};
      case Op::Neg: return {fmt::format("-{}", operand(node.args[0], Level::Atom)), Level::Unary};
      case Op::BitNot: return {fmt::format("~{}", operand(node.args[0], Level::Atom)), Level::Unary};
      case Op::Not: return {fmt::format("!{}", operand(node.args[0], Level::Atom)), Level::Unary};
      case Op::Mix: return hash_text(node);
      case MASKL_CONVERSION_OPS: return {fmt::format("{}({})", name_of(node.type), list(node.args))};
      case Op::Select:
        return {fmt::format("{} ? {} : {}", operand(node.args[0], Level::Or), operand(node.args[1], Level::Or),
                            operand(node.args[2], Level::Or)),
                Level::Choice};
      default: return {fmt::format("{}({})", name_of(node.op), list(node.args))};
    }
  }

  const Graph& graph_;
  std::unordered_map<Id, Printed> printed_;
  std::string result_;
  int names_ = 0;
};

}  // namespace

std::string print(const Graph& graph, Id root, std::string_view separator) {
  return Printer(graph, root, separator).take();
}

}  // namespace maskl::ir
