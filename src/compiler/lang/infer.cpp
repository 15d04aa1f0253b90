// Chooses types for unbound parameters such that the program is valid if any choice makes it so. It reports nothing:
// lowering then finds the errors that remain.
#include <algorithm>
#include <array>
#include <bit>
#include <optional>
#include <utility>
#include <vector>

#include "compiler/lang/builtins.hpp"
#include "compiler/lang/inliner.hpp"
#include "compiler/lang/names.hpp"

namespace maskl::lang {
namespace {

using ir::Type;
using Kind = Expr::Kind;

/// What is known of a value, taking unbound parameters as ints, and doubles as floats.
struct Guess {
  Type type = Type::Int;
  ParameterSet float_if = 0;  ///< It is a float if one of these is.
  ParameterSet scales = 0;    ///< Those of them that were not added to a position or the like.
  ParameterSet bool_if = 0;   ///< It may be a bool if these are.
  bool bitwise = false;       ///< It came from ~ & | or ^, so as a condition it needs those bools.
  bool literal = false;
  bool truthy = false;  ///< As an int, it may be a condition.
  /// Until it is used, a parameter may be given more indices.
  std::optional<std::size_t> parameter{};
  int indices = 0;
  ParameterSet elements = 0;  ///< The unbound parameters that it is made of, which a reduction may take for rows.
  bool has_bound_row = false;
};

class Inference {
 public:
  using Item = Guess;

  explicit Inference(Names& names) : names_(names) {}

  void run() {
    for (const Resolved& program : names_.programs) {
      const Guess result = used(Inliner(program, *this).run());
      unreduced_ |= result.elements;
      if (program.tree->text.is_score) {
        as_float(result);
      } else {
        as_condition(result);
      }
    }
    assign_reduced_ranks();
    assign_dtypes();
  }

  Guess evaluate(const Site& site, std::span<const Guess> operands) {
    const Expr& expr = site.expr;
    if (expr.kind == Kind::Index) return indexed(operands);
    std::vector<Guess> values;
    values.reserve(operands.size());
    for (const Guess& operand : operands) values.push_back(used(operand, takes_row(expr, values.size())));

    Guess result = typed(site, values);
    result.type = std::min(result.type, Type::Float);
    for (const Guess& value : values) {
      result.elements |= value.elements;
      result.has_bound_row |= value.has_bound_row;
    }
    if (expr.kind == Kind::Builtin && builtins()[expr.index].reduces(values.size())) {
      reductions_.emplace_back(std::exchange(result.elements, 0), std::exchange(result.has_bound_row, false));
    }
    return result;
  }

 private:
  using Guesses = std::span<const Guess>;

  Guess typed(const Site& site, Guesses values) {
    const Expr& expr = site.expr;
    switch (expr.kind) {
      case Kind::Int: return {.literal = true};
      case Kind::Float: return {Type::Float};
      case Kind::Reserved: return {reserved_names()[expr.index].type()};
      case Kind::Free: return named(site.program.meanings[expr.index]);
      case Kind::Builtin: return called(builtins()[expr.index], values);
      case Kind::Not:
      case Kind::Or:
      case Kind::And: return logical(values);
      case Kind::Invert:
      case Kind::BitOr:
      case Kind::BitXor:
      case Kind::BitAnd: return bitwise(values);
      case Kind::Shl:
      case Kind::Shr: return ints(values);
      case Kind::FloorDiv:
      case Kind::Mod: return floored(values);
      case Kind::Div: return quotient(values);
      case Kind::Pow: return site.tree.has_whole_exponent(expr) ? arithmetic(values) : floats(values);
      case Kind::Compare: return compared(values.size() > 2 ? never_bools(values) : values);
      case Kind::In:
      case Kind::NotIn: return compared(values);
      case Kind::Choice: return choice(values[0], values[1], values[2]);
      case Kind::IfElse: return choice(values[1], values[0], values[2]);
      default: return arithmetic(values, expr.kind == Kind::Mul);
    }
  }

  static bool takes_row(const Expr& expr, std::size_t operand) {
    if (expr.kind == Kind::Builtin) return operand == 0 && builtins()[expr.index].form == Builtin::Form::Row;
    return operand == 1 && expr.is_between(Kind::In, Kind::NotIn);
  }

  Guess named(Meaning meaning) const {
    if (meaning.kind == Meaning::Kind::Constant)
      return {.type = type_of_constant(names_.constants[meaning.index].value), .truthy = true};
    return {.parameter = meaning.index};
  }

  Guess indexed(Guesses operands) {
    for (const Guess& index : operands.subspan(1)) {
      const Guess value = used(index);
      as_int(value);
      unreduced_ |= value.elements;
    }
    Guess tensor = operands.front();
    tensor.indices = std::min(tensor.indices + static_cast<int>(operands.size()) - 1, Tensor::max_rank);
    return tensor;
  }

  /// The first use of a parameter fixes its rank.
  Guess used(const Guess& guess, bool as_row = false) {
    if (!guess.parameter) return guess;
    ParamType& type = names_.parameters[*guess.parameter].type;
    const ParameterSet self = set_of(*guess.parameter);
    const int rank = std::min(guess.indices + (as_row ? 1 : 0), Tensor::max_rank);
    if ((names_.unbound & self) == 0) {
      return {
          .type = std::min(ir::type_of(type.dtype), Type::Float), .truthy = true, .has_bound_row = rank < type.rank};
    }
    if ((ranked_ & self) == 0) type.rank = rank;
    if (rank != type.rank) uneven_ |= self;
    most_indices_[*guess.parameter] = std::max(most_indices_[*guess.parameter], rank);
    ranked_ |= self;
    if (as_row) unreduced_ |= self;
    return {.float_if = self, .scales = self, .bool_if = self, .truthy = true, .elements = as_row ? 0 : self};
  }

  /// A reduction needs a row. Unless it is known to have one, those tensors are rows that only reductions use.
  void assign_reduced_ranks() {
    ParameterSet reduced = 0, rows = 0, indexed = 0;
    for (std::size_t i = 0; i < names_.parameters.size(); ++i) indexed |= most_indices_[i] > 0 ? set_of(i) : 0;
    for (const auto& [elements, has_bound_row] : reductions_) {
      reduced |= elements;
      if (has_bound_row || (elements & uneven_) != 0) continue;
      const ParameterSet able = elements & ~unreduced_;
      rows |= (able & indexed) != 0 ? able & indexed : able;
    }
    for (std::size_t i = 0; i < names_.parameters.size(); ++i) {
      if ((reduced & set_of(i)) == 0) continue;
      names_.parameters[i].type.rank = std::min(most_indices_[i] + ((rows & set_of(i)) != 0 ? 1 : 0), Tensor::max_rank);
    }
  }

  void as_int(const Guess& guess) {
    never_float_ |= guess.float_if;
    numeric_ |= guess.bool_if;
  }

  void as_float(const Guess& guess) { prefer_float_ |= guess.scales; }

  void as_condition(const Guess& guess) {
    never_float_ |= guess.float_if;
    (guess.bitwise ? need_bool_ : prefer_bool_) |= guess.bool_if;
  }

  Guesses never_bools(Guesses values) {
    for (const Guess& value : values) never_bool_ |= value.bool_if;
    return values;
  }

  Guess ints(Guesses values) {
    for (const Guess& value : values) as_int(value);
    return {};
  }

  Guess floats(Guesses values) {
    for (const Guess& value : values) as_float(value);
    return {Type::Float};
  }

  Guess logical(Guesses values) {
    for (const Guess& value : values) as_condition(value);
    return {Type::Bool};
  }

  /// The value that holds any of them.
  Guess joined(Guesses values) {
    Guess result{.type = Type::Bool, .literal = true, .truthy = true};
    for (const Guess& value : values) {
      result.type = std::max(result.type, value.type);
      result.float_if |= value.float_if;
      result.scales |= value.scales;
      result.bool_if |= value.bool_if;
      result.bitwise |= value.bitwise;
      result.literal &= value.literal;
      result.truthy &= value.truthy || value.type == Type::Bool;
    }
    return result.type == Type::Float ? floats(values) : result;
  }

  Guess arithmetic(Guesses values, bool multiplies = false) {
    Guess result = joined(values);
    result.type = std::max(result.type, Type::Int);
    result.truthy = false;
    numeric_ |= std::exchange(result.bool_if, 0);
    const auto is_position = [](const Guess& x) { return x.type == Type::Int && !x.literal && x.scales == 0; };
    if (!multiplies && std::ranges::any_of(values, is_position)) result.scales = 0;
    return result;
  }

  Guess compared(Guesses values) {
    arithmetic(values);
    return {Type::Bool};
  }

  Guess floored(Guesses values) {
    Guess result = arithmetic(never_bools(values));
    prefer_int_ |= result.float_if;
    result.scales = 0;
    result.literal = false;
    return result;
  }

  Guess quotient(Guesses values) {
    if (joined(never_bools(values)).type != Type::Float)
      quotients_.emplace_back(values[0].float_if, values[1].float_if);
    return {Type::Float};
  }

  Guess bitwise(Guesses values) {
    if (std::ranges::any_of(values, [](const Guess& x) { return x.type == Type::Bool; })) return logical(values);
    Guess result = joined(values);
    never_float_ |= result.float_if;
    // A bool would make the operator logical, which needs every operand to be a condition.
    if (!result.truthy) never_bool_ |= std::exchange(result.bool_if, 0);
    return {.bool_if = result.bool_if, .bitwise = true, .truthy = values.size() == 2 || result.bool_if != 0};
  }

  Guess choice(const Guess& condition, const Guess& x, const Guess& y) {
    as_condition(condition);
    return joined(std::array{x, y});
  }

  Guess called(const Builtin& builtin, Guesses values) {
    switch (builtin.form) {
      case Builtin::Form::Reals: return floats(values);
      case Builtin::Form::Reduce: return builtin.op == ir::Op::Add ? arithmetic(values) : logical(values);
      case Builtin::Form::Dot: return arithmetic(values, true);
      case Builtin::Form::WithGradient: return values[0];
      case Builtin::Form::Ints: return ints(values);
      case Builtin::Form::Where: return choice(values[0], values[1], values[2]);
      case Builtin::Form::Convert: return {builtin.gives};
      case Builtin::Form::Row:
        if (builtin.op == ir::Op::Segment) return ints(never_bools(values));
        if (builtin.op == ir::Op::Len) return {};
        if (values[1].type == Type::Bool) prefer_bool_ |= values[0].bool_if;
        joined(values.first(2));
        return ints(values.last(1));
      default: return arithmetic(values);
    }
  }

  void assign_dtypes() {
    ParameterSet floats = prefer_float_ & ~never_float_ & ~prefer_int_;
    for (const auto& [dividend, divisor] : quotients_) {
      if (((dividend | divisor) & floats) != 0) continue;
      const ParameterSet ruled_out =
          never_float_ | (((dividend | divisor) & ~never_float_ & ~prefer_int_) != 0 ? prefer_int_ : 0);
      const ParameterSet able = ((divisor & ~ruled_out) != 0 ? divisor : dividend) & ~ruled_out;
      if (able != 0) floats |= std::bit_floor(able);
    }
    const ParameterSet bools = (need_bool_ | (prefer_bool_ & ~numeric_)) & ~never_bool_;
    for (std::size_t i = 0; i < names_.parameters.size(); ++i) {
      if ((names_.unbound & set_of(i)) == 0) continue;
      ParamType& type = names_.parameters[i].type;
      type.is_tensor = type.rank > 0;
      if ((bools & set_of(i)) != 0) type.dtype = DType::boolean;
      if ((floats & set_of(i)) != 0) type.dtype = DType::f32;
    }
  }

  Names& names_;
  ParameterSet ranked_ = 0;
  ParameterSet uneven_ = 0;  ///< Used with different numbers of indices.
  ParameterSet unreduced_ = 0;
  std::array<int, ir::max_parameters> most_indices_{};
  /// For each reduction, its Guess's elements and has_bound_row.
  std::vector<std::pair<ParameterSet, bool>> reductions_;
  ParameterSet never_float_ = 0, prefer_float_ = 0, prefer_int_ = 0;
  ParameterSet never_bool_ = 0, numeric_ = 0, prefer_bool_ = 0, need_bool_ = 0;
  /// For each '/' without a known float, the parameters that could make its dividend or its divisor one.
  std::vector<std::pair<ParameterSet, ParameterSet>> quotients_;
};

}  // namespace

void infer_types(Names& names) {
  if (names.unbound != 0) Inference(names).run();
}

}  // namespace maskl::lang
