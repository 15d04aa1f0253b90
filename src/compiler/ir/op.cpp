#include "compiler/ir/op.hpp"

#include <array>
#include <cstddef>

namespace maskl::ir {
namespace {

constexpr Types bools = only(Type::Bool);
constexpr Types ints = only(Type::Int);
constexpr Types floats = only(Type::Float);
constexpr Types numbers = ints | floats;
constexpr std::optional<Type> same = std::nullopt;
constexpr bool commutes = true;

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
    {Op::Sign, "sign", 1, numbers},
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
    {Op::Div, "div", 2, floats},
    {Op::Pow, "pow", 2, floats},
    {Op::Exp, "exp", 1, floats},
    {Op::Exp2, "exp2", 1, floats},
    {Op::Log, "log", 1, floats},
    {Op::Log2, "log2", 1, floats},
    {Op::Log1p, "log1p", 1, floats},
    {Op::Sqrt, "sqrt", 1, floats},
    {Op::Rsqrt, "rsqrt", 1, floats},
    {Op::Tanh, "tanh", 1, floats},
    {Op::Sigmoid, "sigmoid", 1, floats},
    {Op::Erf, "erf", 1, floats},
    {Op::Sin, "sin", 1, floats},
    {Op::Cos, "cos", 1, floats},
    {Op::Floor, "floor", 1, floats},
    {Op::Ceil, "ceil", 1, floats},
    {Op::Round, "round", 1, floats},
    {Op::Lt, "lt", 2, numbers, Type::Bool},
    {Op::Le, "le", 2, numbers, Type::Bool},
    {Op::Eq, "eq", 2, numbers | bools, Type::Bool, commutes},
    {Op::Ne, "ne", 2, numbers | bools, Type::Bool, commutes},
    {Op::Not, "not", 1, bools},
    {Op::And, "and", 2, bools, same, commutes},
    {Op::Or, "or", 2, bools, same, commutes},
    {Op::Select, "select"},
    {Op::ToInt, "to_int", 1, bools | floats, Type::Int},
    {Op::ToFloat, "to_float", 1, bools | ints, Type::Float},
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
  static constexpr auto names = std::to_array<std::string_view>({"bool", "int", "float"});
  return names[static_cast<std::size_t>(type)];
}

std::string_view name_of(Var var) {
  static constexpr auto names = std::to_array<std::string_view>(
      {"b", "h", "q", "kv", "q_offset", "kv_offset", "q_start", "kv_start", "q_len", "kv_len", "num_heads",
       "num_kv_heads", "score", "q_first", "q_last", "kv_first", "kv_last"});
  return names[static_cast<std::size_t>(var)];
}

}  // namespace maskl::ir
