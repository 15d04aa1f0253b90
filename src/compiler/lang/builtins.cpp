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
      {"min", Numbers, Op::Min, 1, or_more},
      {"max", Numbers, Op::Max, 1, or_more},
      {"clamp", Clamp, Op::Min, 3},
      {"where", Where, Op::Select, 3},
      {.name = "int", .form = Convert, .op = Op::ToInt, .arguments = 1, .gives = ir::Type::Int},
      {.name = "float", .form = Convert, .op = Op::ToFloat, .arguments = 1, .gives = ir::Type::Float},
      {.name = "double", .form = Convert, .op = Op::ToDouble, .arguments = 1, .gives = ir::Type::Double},
      {.name = "bool", .form = Convert, .op = Op::Ne, .arguments = 1, .gives = ir::Type::Bool},
      {"ilog2", Ints, Op::ILog2, 1},
      {"hash", Ints, Op::Mix, 1, or_more},
      {"len", Row, Op::Len, 1},
      {"segment", Row, Op::Segment, 2},
      {"count", Row, Op::Count, 3},
      {"sum", Reduce, Op::Add, 1},
      {"any", Reduce, Op::Or, 1},
      {"all", Reduce, Op::And, 1},
      {"dot", Dot, Op::Add, 2},
      {"with_gradient", WithGradient, Op::WithGradient, 2},
  });
  static const std::vector<Builtin> all = [] {
    std::vector<Builtin> list(table.begin(), table.end());
    for (int index = 0; index <= static_cast<int>(Op::AllIn); ++index) {
      const ir::OpInfo& info = ir::info_of(static_cast<Op>(index));
      if (is_real_function(info.op)) list.push_back({info.name, Reals, info.op, static_cast<std::size_t>(info.arity)});
    }
    return list;
  }();
  return all;
}

}  // namespace maskl::lang
