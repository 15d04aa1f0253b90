#include "compiler/ir/op.hpp"

#include <array>
#include <cstddef>

namespace maskl::ir {
namespace {

constexpr Types bools = only(Type::Bool);
constexpr Types ints = only(Type::Int);
constexpr Types floats = only(Type::Float);
constexpr Types doubles = only(Type::Double);
constexpr Types reals = floats | doubles;
constexpr Types numbers = ints | reals;
constexpr std::optional<Type> same = std::nullopt;
constexpr bool commutes = true;

constexpr OpInfo function(Op op, std::string_view name, int arity, Curve curve, Types takes = reals) {
  return {.op = op, .name = name, .arity = arity, .takes = takes, .curve = curve};
}

constexpr auto table = std::to_array<OpInfo>({
    {Op::Const, "const"},
    {Op::Var, "var"},
    {Op::Scalar, "scalar"},
    {Op::Load, "load"},
    {Op::Len, "len"},
    {Op::Count, "count"},
    {Op::Segment, "segment"},
    {Op::In, "in"},
    {Op::Neg, "neg", 1, numbers},
    {Op::Abs, "abs", 1, numbers},
    function(Op::Sign, "sign", 1, Curve::Steps, numbers),
    {Op::Add, "add", 2, numbers, same, commutes},
    {Op::Sub, "sub", 2, numbers},
    {Op::Mul, "mul", 2, numbers, same, commutes},
    {Op::Min, "min", 2, numbers, same, commutes},
    {Op::Max, "max", 2, numbers, same, commutes},
    {Op::FloorDiv, "floor_div", 2, ints},
    {Op::Mod, "mod", 2, ints},
    {Op::Shl, "shl", 2, ints},
    {Op::Shr, "shr", 2, ints},
    {Op::BitAnd, "bit_and", 2, ints, same, commutes},
    {Op::BitOr, "bit_or", 2, ints, same, commutes},
    {Op::BitXor, "bit_xor", 2, ints, same, commutes},
    {Op::BitNot, "bit_not", 1, ints},
    {Op::ILog2, "ilog2", 1, ints},
    {Op::Mix, "mix", 2, ints},
    function(Op::Div, "div", 2, Curve::Smooth),
    function(Op::Pow, "pow", 2, Curve::Smooth),
    function(Op::Exp, "exp", 1, Curve::Smooth),
    function(Op::Exp2, "exp2", 1, Curve::Smooth),
    function(Op::Expm1, "expm1", 1, Curve::Smooth),
    function(Op::Log, "log", 1, Curve::Smooth),
    function(Op::Log2, "log2", 1, Curve::Smooth),
    function(Op::Log1p, "log1p", 1, Curve::Smooth),
    function(Op::Sqrt, "sqrt", 1, Curve::Smooth),
    function(Op::Rsqrt, "rsqrt", 1, Curve::Smooth),
    function(Op::Tanh, "tanh", 1, Curve::Bounded),
    function(Op::Sigmoid, "sigmoid", 1, Curve::Bounded),
    function(Op::Erf, "erf", 1, Curve::Bounded),
    function(Op::Sin, "sin", 1, Curve::Periodic),
    function(Op::Cos, "cos", 1, Curve::Periodic),
    function(Op::Tan, "tan", 1, Curve::Periodic),
    function(Op::Atan, "atan", 1, Curve::Bounded),
    function(Op::Floor, "floor", 1, Curve::Steps),
    function(Op::Ceil, "ceil", 1, Curve::Steps),
    function(Op::Round, "round", 1, Curve::Steps),
    function(Op::Fmod, "fmod", 2, Curve::Steps),
    function(Op::Bf16, "bf16", 1, Curve::Steps, floats),
    function(Op::F16, "f16", 1, Curve::Steps, floats),
    function(Op::WithGradient, "with_gradient", 2, Curve::Plain),
    {Op::Lt, "lt", 2, numbers, Type::Bool},
    {Op::Le, "le", 2, numbers, Type::Bool},
    {Op::Eq, "eq", 2, numbers | bools, Type::Bool, commutes},
    {Op::Ne, "ne", 2, numbers | bools, Type::Bool, commutes},
    {Op::Not, "not", 1, bools},
    {Op::And, "and", 2, bools, same, commutes},
    {Op::Or, "or", 2, bools, same, commutes},
    {Op::Select, "select"},
    {Op::ToInt, "to_int", 1, bools | reals, Type::Int},
    {Op::ToFloat, "to_float", 1, bools | ints | doubles, Type::Float},
    {Op::ToDouble, "to_double", 1, bools | ints | floats, Type::Double},
    {Op::Prefix, "prefix"},
    {Op::Token, "token"},
    {Op::Summary, "summary"},
    {Op::BoxMin, "box_min"},
    {Op::BoxMax, "box_max"},
    {Op::AnyIn, "any_in"},
    {Op::AllIn, "all_in"},
});

constexpr bool follows_the_enum() {
  for (std::size_t i = 0; i < table.size(); ++i) {
    if (table[i].op != static_cast<Op>(i)) return false;
  }
  return table.back().op == Op::AllIn;
}
static_assert(follows_the_enum());

}  // namespace

const OpInfo& info_of(Op op) { return table[static_cast<std::size_t>(op)]; }

std::string_view name_of(Op op) { return info_of(op).name; }

std::string_view name_of(Type type) {
  static constexpr auto names = std::to_array<std::string_view>({"bool", "int", "float", "double"});
  return names[static_cast<std::size_t>(type)];
}

std::string_view name_of(Var var) {
  static constexpr auto names = std::to_array<std::string_view>(
      {"b", "h", "q", "kv", "q_offset", "kv_offset", "q_start", "kv_start", "q_len", "kv_len", "num_heads",
       "num_kv_heads", "score", "q_first", "q_last", "kv_first", "kv_last"});
  return names[static_cast<std::size_t>(var)];
}

}  // namespace maskl::ir
