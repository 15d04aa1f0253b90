#include "compiler/lang/lower.hpp"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <utility>

#include "compiler/ir/reads.hpp"
#include "compiler/lang/builtins.hpp"
#include "compiler/lang/inliner.hpp"
#include "compiler/lang/misreadings.hpp"
#include "compiler/lang/mixed_types.hpp"
#include "compiler/lang/operands.hpp"
#include "compiler/lang/real_operators.hpp"
#include "compiler/lang/reductions.hpp"

namespace maskl::lang {
namespace {

using ir::Id;
using ir::Op;
using ir::Type;
using Kind = Expr::Kind;

bool comes_from_elements(Origin origin) {
  return origin == Origin::Element || origin == Origin::InvertedElement || origin == Origin::CombinedElements;
}

void refuse_bool_division(const Operands& in) {
  const Site& site = in.site();
  for (std::size_t i = 0; i < in.size(); ++i) {
    if (in.type(i) != Type::Bool) continue;
    site.fail(ErrorCode::type, site.operand(i).extent,
              "'{}' cannot take a bool; {}to count it as 0 or 1 write `int({})`", site.symbol(),
              site.expr.kind == Kind::FloorDiv ? "a comment starts with `#`, and " : "", site.quote(i));
  }
}

class Lowering {
 public:
  using Item = Operand;

  Lowering(ir::Graph& graph, const Names& names, const Tree& tree)
      : graph_(graph),
        names_(names),
        is_score_(tree.text.is_score),
        reducer_(graph, names, tree),
        context_{graph, names.unbound, reducer_.entry()} {}

  Id run(const Resolved& program) {
    const Operand result = Inliner(program, *this).run();
    const Tree& tree = *program.tree;
    const Expr whole{.kind = Kind::Plus, .operands = {tree.result.end - 1}};
    const Site site{program, tree, whole, nullptr};
    const Operands in(context_, site, std::span(&result, 1));
    reducer_.check_reduced(site, in.value(0).id);
    if (!is_score_) return in.condition(0);
    if (in.type(0) == Type::Bool) {
      site.fail(ErrorCode::type, site.operand(0).extent,
                "a score is a number, but this is a bool; pass it as the mask, or write `where({}, score, -inf)`",
                site.quote(0));
    }
    // A table of doubles should not slow down all that is done to the score, unless the program asks for that.
    if (in.type(0) == Type::Double && !asks_for_doubles_) return context_.narrower.narrowed(in.value(0).id);
    return in.number(0, Type::Float);
  }

  Operand evaluate(const Site& site, std::span<const Operand> items) {
    const Operands in(context_, site, items);
    const Expr& expr = site.expr;
    switch (expr.kind) {
      case Kind::Int: return {graph_.integer(expr.integer)};
      case Kind::Float: return number(expr.real);
      case Kind::Reserved: return reserved(reserved_names()[expr.index]);
      case Kind::Free: return named(site.program.meanings[expr.index]);
      case Kind::Builtin: return call(builtins()[expr.index], in);
      case Kind::Index: return in.indexed();
      case Kind::Plus: return {in.number(0, in.typing().type), in.typing().format};
      case Kind::Minus: return {negated(in.number(0, in.typing().type)), in.typing().format};
      case Kind::Not: return {graph_.make(Op::Not, {in.condition(0)})};
      case Kind::Invert: return inverted(in);
      case Kind::Or: return {logical(Op::Or, in)};
      case Kind::And: return {logical(Op::And, in)};
      case Kind::BitOr: return bitwise(Op::BitOr, Op::Or, in);
      case Kind::BitXor: return bitwise(Op::BitXor, Op::Ne, in);
      case Kind::BitAnd: return bitwise(Op::BitAnd, Op::And, in);
      case Kind::Shl: return {on_ints(Op::Shl, in)};
      case Kind::Shr: return {on_ints(Op::Shr, in)};
      case Kind::Add: return arithmetic(Op::Add, in);
      case Kind::Sub: return arithmetic(Op::Sub, in);
      case Kind::Mul: return arithmetic(Op::Mul, in);
      case Kind::Div: return quotient(in);
      case Kind::FloorDiv: return floored(Op::FloorDiv, in);
      case Kind::Mod: return floored(Op::Mod, in);
      case Kind::Pow: return power(in);
      case Kind::Compare: return {chain(in)};
      case Kind::In: return {search(Op::In, in, 1)};
      case Kind::NotIn: return {graph_.make(Op::Not, {search(Op::In, in, 1)})};
      case Kind::IfElse: return choice(in, 1, 0);
      default: return choice(in, 0, 1);
    }
  }

 private:
  Operand number(double value) { return {graph_.constant(Type::Double, {.real = value}), Format::Number}; }

  Operand reserved(const Reserved& name) {
    if (name.kind == Reserved::Kind::Var) return {graph_.var(name.var)};
    if (name.kind == Reserved::Kind::Infinity) return number(std::numeric_limits<double>::infinity());
    return {graph_.boolean(name.kind == Reserved::Kind::True)};
  }

  Operand named(Meaning meaning) {
    if (meaning.kind == Meaning::Kind::Parameter) return {.parameter = meaning.index};
    const Value& value = names_.constants[meaning.index].value;
    const Type type = type_of_constant(value);
    return {graph_.constant(type, ir::scalar_of(value)), is_real(type) ? Format::Number : Format::Own, Origin::Element};
  }

  /// A negative literal is a constant, which the checking mode takes for a deliberate index from the end.
  Id negated(Id x) {
    const ir::Node& node = graph_[x];
    if (node.op != Op::Const) return graph_.make(Op::Neg, {x});
    return graph_.constant(node.type, ir::apply(Op::Neg, node.type, ir::datum_of(node), {}));
  }

  Id logical(Op op, const Operands& in) { return graph_.make(op, {in.condition(0), in.condition(1)}); }
  Id on_ints(Op op, const Operands& in) { return graph_.make(op, {in.integer(0), in.integer(1)}); }

  /// Applies an operator to one operand, or folds it over several.
  Operand arithmetic(Op op, const Operands& in, Type least = Type::Int) {
    const auto [type, format] = in.typing(least);
    Id result = in.number(0, type);
    if (in.size() == 1) return {graph_.make(op, {result}), format};
    for (std::size_t i = 1; i < in.size(); ++i) result = graph_.make(op, {result, in.number(i, type)});
    return {result, format};
  }

  Operand real_function(Op op, const Operands& in) {
    if (op == Op::Bf16 || op == Op::F16) {
      const Format format = op == Op::Bf16 ? Format::Bf16 : Format::F16;
      return {rounded(graph_, in.number(0, in.typing().type), format), format};
    }
    const Operand result = arithmetic(op, in, Type::Double);
    // Libraries differ in a double's last bits, so a function of positions is a float, on which all back ends agree.
    const bool is_rounded = result.format == Format::Number && info_of(op).is_costly() && op != Op::Sqrt;
    return is_rounded && graph_[result.id].uses != 0 ? Operand{context_.narrower.narrowed(result.id)} : result;
  }

  Operand inverted(const Operands& in) {
    if (in.type(0) == Type::Bool) return {graph_.make(Op::Not, {in.condition(0)})};
    return {graph_.make(Op::BitNot, {in.integer(0)}), Format::Own,
            comes_from_elements(in.value(0).origin) ? Origin::InvertedElement : Origin::Inverted};
  }

  Operand bitwise(Op on_bits, Op on_conditions, const Operands& in) {
    if (in.typing().type == Type::Int && (in.type(0) == Type::Bool || in.type(1) == Type::Bool)) {
      return {logical(on_conditions, in)};
    }
    const bool elements = comes_from_elements(in.value(0).origin) && comes_from_elements(in.value(1).origin);
    const Site& site = in.site();
    return {on_ints(on_bits, in), Format::Own, elements ? Origin::CombinedElements : Origin::BitTest,
            looks_like_square(site.tree, site.expr) ? &site.expr : nullptr};
  }

  Operand quotient(const Operands& in) {
    refuse_bool_division(in);
    const Site& site = in.site();
    if (is_real(in.typing().type)) return arithmetic(Op::Div, in);
    site.fail(ErrorCode::type, site.expr.symbol,
              "C and Python read '/' between two ints differently; write `{0} // {1}` to floor, or `float({0}) / {1}`",
              site.quote(0), site.quote(1));
  }

  Operand floored(Op op, const Operands& in) {
    refuse_bool_division(in);
    const auto [type, format] = in.typing();
    if (!is_real(type)) return arithmetic(op, in);
    // Whoever writes `q % 2 ** n` means ints, and is told how to get them.
    const Expr& divisor = in.site().operand(1);
    if (divisor.kind == Kind::Pow && in.site().tree.operand(divisor, 0).kind == Kind::Int && !is_real(in.type(0))) {
      return {on_ints(op, in)};
    }
    const Id x = in.number(0, type);
    return {(op == Op::Mod ? real_mod : real_floor_div)(graph_, x, in.number(1, type)), format};
  }

  Operand power(const Operands& in) {
    const Site& site = in.site();
    if (is_real(in.type(0)) || !site.tree.has_whole_exponent(site.expr)) return real_function(Op::Pow, in);
    Id square = in.number(0, Type::Int);
    std::optional<Id> product;
    for (std::int64_t exponent = site.operand(1).integer; exponent > 0; exponent /= 2) {
      if (exponent % 2 == 1) product = product ? graph_.make(Op::Mul, {*product, square}) : square;
      if (exponent > 1) square = graph_.make(Op::Mul, {square, square});
    }
    return {product ? *product : graph_.integer(1)};
  }

  /// One side of a comparison. A number and a float meet in the float's format, as they do in PyTorch.
  Id compared(const Operands& in, std::size_t side, std::size_t other) {
    const std::size_t number = in.is_number(side) ? side : other;
    const std::size_t real = side + other - number;
    if (!in.is_number(number) || in.type(real) != Type::Float) return in.value(side).id;
    if (graph_[in.value(number).id].uses != 0) return in.converted(side, Type::Float);
    return rounded(graph_, in.value(side).id, in.value(real).format);
  }

  Id chain(const Operands& in) {
    const Site& site = in.site();
    Id all{};
    for (std::size_t i = 0; i < in.size(); ++i) {
      if (in.size() > 2 && in.type(i) == Type::Bool) {
        site.fail(ErrorCode::type, site.operand(i).extent,
                  "a chain of comparisons cannot hold a bool; join the comparisons with `&&`, or put parentheses "
                  "around one to compare its result");
      }
      if (i == 0) continue;
      const Id link = compare(graph_, site.expr.relations[i - 1], compared(in, i - 1, i), compared(in, i, i - 1));
      all = i == 1 ? link : graph_.make(Op::And, {all, link});
    }
    return all;
  }

  /// The other branch is the last operand.
  Operand choice(const Operands& in, std::size_t condition, std::size_t branch) {
    const Id test = in.condition(condition);
    const Operand x = in.value(branch);
    const Operand y = in.value(2);
    const auto [type, format] = in.typing(std::array{branch, std::size_t{2}}, Type::Bool);
    Operand result{graph_.make(Op::Select, {test, in.converted(branch, type), in.converted(2, type)}), format};
    if (in.is_condition(branch) && in.is_condition(2)) {
      result.origin = x.origin == Origin::BitTest && y.origin == Origin::BitTest ? Origin::BitTest : Origin::Element;
    }
    return result;
  }

  RowOperand fixed_row(const Operands& in) {
    RowOperand row = in.row(0);
    for (const Id index : row.indices) in.require_fixed(0, index, "the row's indices");
    return row;
  }

  /// `in` and count(), which look for a value that may have another type than the row's elements.
  Id search(Op op, const Operands& in, std::size_t row_operand) {
    RowOperand row = op == Op::In ? in.row(row_operand) : fixed_row(in);
    const Id value = in.value(1 - row_operand).id;
    const bool is_rounded = row.element.type == Type::Float && in.is_number(1 - row_operand);
    const Id element =
        is_rounded ? rounded(graph_, value, row.element.format) : convert(graph_, value, row.element.type);
    row.indices.push_back(element);
    if (op == Op::Count) {
      in.require_fixed(1, value, "the value");
      row.indices.push_back(in.integer(2));
    }
    const Id found = graph_.make(op, std::move(row.indices), row.parameter);
    if (is_rounded || element == value || graph_[value].type == Type::Bool) return found;
    const Id representable = compare(graph_, Relation::Equal, element, value);
    if (op == Op::In) return graph_.make(Op::And, {representable, found});
    return graph_.make(Op::Select, {representable, found, graph_.integer(0)});
  }

  Id on_row(Op op, const Operands& in) {
    if (op == Op::Count) return search(op, in, 0);
    RowOperand row = fixed_row(in);
    if (op == Op::Segment) {
      if (row.element.type != Type::Int) {
        in.site().fail(ErrorCode::type, in.site().operand(0).extent, "'segment' needs a row of ints, not of {}s",
                       ir::name_of(row.element.type));
      }
      row.indices.push_back(in.integer(1));
    }
    return graph_.make(op, std::move(row.indices), row.parameter);
  }

  Id hash(const Operands& in) {
    Id state = graph_.integer(0);
    for (std::size_t i = 0; i < in.size(); ++i) state = graph_.make(Op::Mix, {state, in.integer(i)});
    return state;
  }

  Operand clamp(const Operands& in) {
    const auto [type, format] = in.typing();
    const Id x = in.number(0, type);
    const Id low = in.number(1, type);
    const Id high = in.number(2, type);
    const Id clamped = graph_.make(Op::Min, {graph_.make(Op::Max, {x, low}), high});
    // At a tie, min and max already give nothing to a bound that is a plain number.
    const bool would_share = is_score_ && is_real(type) && (graph_[low].uses | graph_[high].uses) != 0;
    return {would_share ? with_clamp_gradient(graph_, clamped, x, low, high) : clamped, format};
  }

  Operand reduction(const Builtin& builtin, const Operands& in) {
    Operand body;
    if (builtin.form == Builtin::Form::Dot) {
      body = arithmetic(Op::Mul, in);
    } else if (builtin.op == Op::And || builtin.op == Op::Or) {
      body = {in.condition(0)};
    } else {
      body = {in.number(0, in.typing().type), in.typing().format};
    }
    return {reducer_.reduce(in.site(), builtin.op, body.id), body.format};
  }

  Operand call(const Builtin& builtin, const Operands& in) {
    switch (builtin.form) {
      case Builtin::Form::Numbers:
        return builtin.reduces(in.size()) ? reduction(builtin, in) : arithmetic(builtin.op, in);
      case Builtin::Form::Reals: return real_function(builtin.op, in);
      case Builtin::Form::Ints: return {builtin.op == Op::Mix ? hash(in) : graph_.make(builtin.op, {in.integer(0)})};
      case Builtin::Form::Clamp: return clamp(in);
      case Builtin::Form::Where: return choice(in, 0, 1);
      case Builtin::Form::Convert:
        asks_for_doubles_ |= builtin.gives == Type::Double;
        return {convert(graph_, in.value(0).id, builtin.gives)};
      case Builtin::Form::Row: return {on_row(builtin.op, in)};
      case Builtin::Form::Reduce:
      case Builtin::Form::Dot: return reduction(builtin, in);
      case Builtin::Form::WithGradient: break;
    }
    return is_score_ && is_real(in.type(0)) ? arithmetic(Op::WithGradient, in) : in.value(0);
  }

  ir::Graph& graph_;
  const Names& names_;
  bool is_score_;
  Reducer reducer_;
  Context context_;
  bool asks_for_doubles_ = false;
};

}  // namespace

Id lower_program(ir::Graph& graph, const Names& names, const Resolved& program) {
  return Lowering(graph, names, *program.tree).run(program);
}

}  // namespace maskl::lang
