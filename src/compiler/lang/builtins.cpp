#include "compiler/lang/builtins.hpp"

#include <algorithm>
#include <array>
#include <vector>

namespace maskl::lang {

std::span<const Reserved> reserved_names() {
  using enum Reserved::Kind;
  static const std::vector<Reserved> names = [] {
    std::vector<Reserved> list;
    for (int index = 0; index <= static_cast<int>(ir::Var::Score); ++index) {
      const auto var = static_cast<ir::Var>(index);
      list.push_back({ir::name_of(var), Var, var});
    }
    list.insert(list.end(), {{"q_idx", Var, ir::Var::Q},
                             {"kv_idx", Var, ir::Var::Kv},
                             {"true", True},
                             {"True", True},
                             {"false", False},
                             {"False", False},
                             {"inf", Infinity}});
    return list;
  }();
  return names;
}

const Reserved* find_reserved(std::string_view name) {
  const auto found = std::ranges::find(reserved_names(), name, &Reserved::name);
  return found == reserved_names().end() ? nullptr : &*found;
}

std::span<const Builtin> builtins() {
  using enum Builtin::Form;
  using ir::Op;
  constexpr bool or_more = true;
  static constexpr auto table = std::to_array<Builtin>({
      {"abs", Numbers, Op::Abs, 1},
      {"sign", Numbers, Op::Sign, 1},
      {"min", Numbers, Op::Min, 2, or_more},
      {"max", Numbers, Op::Max, 2, or_more},
      {"clamp", Clamp, Op::Min, 3},
      {"where", Where, Op::Select, 3},
      {"exp", Floats, Op::Exp, 1},
      {"exp2", Floats, Op::Exp2, 1},
      {"log", Floats, Op::Log, 1},
      {"log2", Floats, Op::Log2, 1},
      {"log1p", Floats, Op::Log1p, 1},
      {"sqrt", Floats, Op::Sqrt, 1},
      {"rsqrt", Floats, Op::Rsqrt, 1},
      {"tanh", Floats, Op::Tanh, 1},
      {"sigmoid", Floats, Op::Sigmoid, 1},
      {"erf", Floats, Op::Erf, 1},
      {"sin", Floats, Op::Sin, 1},
      {"cos", Floats, Op::Cos, 1},
      {"pow", Floats, Op::Pow, 2},
      {"floor", Floats, Op::Floor, 1},
      {"ceil", Floats, Op::Ceil, 1},
      {"round", Floats, Op::Round, 1},
      {.name = "int", .form = Convert, .op = Op::ToInt, .arguments = 1, .gives = ir::Type::Int},
      {.name = "float", .form = Convert, .op = Op::ToFloat, .arguments = 1, .gives = ir::Type::Float},
      {.name = "bool", .form = Convert, .op = Op::Ne, .arguments = 1, .gives = ir::Type::Bool},
      {"ilog2", Ints, Op::ILog2, 1},
      {"hash", Ints, Op::Mix, 1, or_more},
      {"len", Row, Op::Len, 1},
      {"segment", Row, Op::Segment, 2},
      {"count", Row, Op::Count, 3},
  });
  return table;
}

}  // namespace maskl::lang
