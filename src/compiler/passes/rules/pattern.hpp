// Rewrite rules are constant data, written with ordinary operators:
//
//   rule("add-zero", x + 0, x)
//   rule("abs-of-non-negative", abs(x), x, when(0 <= x))
//
// A commutative operator matches in either order. A condition must be proved, from constants and ranges.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>
#include <string_view>

#include "compiler/ir/op.hpp"

namespace maskl::passes::rules {

/// What a condition can ask that no operator says.
enum class Test : std::uint8_t {
  NoWrap,      // of a sum, a difference or a product
  Fits32Bits,  // of an Int
  PowerOfTwo,  // of a constant; a real's reciprocal must be a normal number
  Small,       // of a Bool: it joins few conditions
};

struct Symbol {
  enum class Kind : std::uint8_t {
    Operator,  // `operands` patterns follow
    Test,      // value: a Test; one pattern follows
    Literal,   // value: an Int, a Bool, or a Float's bits
    Var,       // value: an ir::Var
    Anything,  // value: a slot; of any type
    Typed,     // value: a slot
    Constant,  // value: a slot
  };
  Kind kind{};
  ir::Type type{};
  ir::Op op{};
  std::uint8_t operands = 0;
  std::int32_t value = 0;
};

/// Symbols in prefix order.
class Pattern {
 public:
  constexpr Pattern(Symbol head, std::initializer_list<Pattern> operands = {}) : symbols_{head} {
    symbols_[0].operands = static_cast<std::uint8_t>(operands.size());
    for (const Pattern& operand : operands) {
      for (const Symbol& symbol : operand.symbols()) symbols_.at(size_++) = symbol;
    }
  }
  constexpr Pattern(bool value) : Pattern(ir::Type::Bool, value ? 1 : 0) {}
  constexpr Pattern(int value) : Pattern(ir::Type::Int, value) {}
  constexpr Pattern(float value) : Pattern(ir::Type::Float, std::bit_cast<std::int32_t>(value)) {}

  constexpr std::span<const Symbol> symbols() const { return {symbols_.data(), size_}; }

 private:
  constexpr Pattern(ir::Type type, std::int32_t value)
      : symbols_{Symbol{.kind = Symbol::Kind::Literal, .type = type, .value = value}} {}

  std::array<Symbol, 20> symbols_;
  std::size_t size_ = 1;
};

struct Rule {
  std::string_view name;
  Pattern before, after, condition;
};

constexpr Rule rule(std::string_view name, const Pattern& before, const Pattern& after,
                    const Pattern& condition = true) {
  return {name, before, after, condition};
}
constexpr Pattern when(const Pattern& condition) { return condition; }

constexpr Pattern leaf(Symbol::Kind kind, ir::Type type, std::int32_t value) {
  return Symbol{.kind = kind, .type = type, .value = value};
}

inline constexpr Pattern x = leaf(Symbol::Kind::Typed, ir::Type::Int, 0);
inline constexpr Pattern y = leaf(Symbol::Kind::Typed, ir::Type::Int, 1);
inline constexpr Pattern z = leaf(Symbol::Kind::Typed, ir::Type::Int, 2);
inline constexpr Pattern c0 = leaf(Symbol::Kind::Constant, ir::Type::Int, 3);
inline constexpr Pattern c1 = leaf(Symbol::Kind::Constant, ir::Type::Int, 4);
/// These three, and float literals, stand for either real type. A rule with such a literal has an f.
inline constexpr Pattern f = leaf(Symbol::Kind::Typed, ir::Type::Float, 5);
inline constexpr Pattern g = leaf(Symbol::Kind::Typed, ir::Type::Float, 6);
inline constexpr Pattern k = leaf(Symbol::Kind::Constant, ir::Type::Float, 7);
inline constexpr Pattern p = leaf(Symbol::Kind::Typed, ir::Type::Bool, 8);
inline constexpr Pattern r = leaf(Symbol::Kind::Typed, ir::Type::Bool, 9);
inline constexpr Pattern s = leaf(Symbol::Kind::Typed, ir::Type::Bool, 10);
/// These three have one type, whichever the operators allow.
inline constexpr Pattern u = leaf(Symbol::Kind::Anything, {}, 11);
inline constexpr Pattern v = leaf(Symbol::Kind::Anything, {}, 12);
inline constexpr Pattern w = leaf(Symbol::Kind::Anything, {}, 13);
inline constexpr std::size_t slots = 14;

inline constexpr Pattern q = leaf(Symbol::Kind::Var, ir::Type::Int, static_cast<int>(ir::Var::Q));
inline constexpr Pattern kv = leaf(Symbol::Kind::Var, ir::Type::Int, static_cast<int>(ir::Var::Kv));

template <ir::Op op>
inline constexpr auto call = [](const auto&... operands) { return Pattern(Symbol{.op = op}, {Pattern(operands)...}); };

template <Test test>
constexpr Pattern holds(const Pattern& of) {
  return {Symbol{.kind = Symbol::Kind::Test, .value = static_cast<int>(test)}, {of}};
}

inline constexpr auto no_wrap = holds<Test::NoWrap>;
inline constexpr auto fits_32_bits = holds<Test::Fits32Bits>;
inline constexpr auto power_of_two = holds<Test::PowerOfTwo>;
inline constexpr auto small = holds<Test::Small>;

inline constexpr auto abs = call<ir::Op::Abs>;
inline constexpr auto min = call<ir::Op::Min>;
inline constexpr auto max = call<ir::Op::Max>;
inline constexpr auto floor_div = call<ir::Op::FloorDiv>;
inline constexpr auto ilog2 = call<ir::Op::ILog2>;
inline constexpr auto pow = call<ir::Op::Pow>;
inline constexpr auto floor = call<ir::Op::Floor>;
inline constexpr auto ceil = call<ir::Op::Ceil>;
inline constexpr auto select = call<ir::Op::Select>;
inline constexpr auto to_int = call<ir::Op::ToInt>;
inline constexpr auto to_float = call<ir::Op::ToFloat>;
inline constexpr auto to_double = call<ir::Op::ToDouble>;

constexpr Pattern operator-(const Pattern& a) { return call<ir::Op::Neg>(a); }
constexpr Pattern operator~(const Pattern& a) { return call<ir::Op::BitNot>(a); }
constexpr Pattern operator!(const Pattern& a) { return call<ir::Op::Not>(a); }
constexpr Pattern operator+(const Pattern& a, const Pattern& b) { return call<ir::Op::Add>(a, b); }
constexpr Pattern operator-(const Pattern& a, const Pattern& b) { return call<ir::Op::Sub>(a, b); }
constexpr Pattern operator*(const Pattern& a, const Pattern& b) { return call<ir::Op::Mul>(a, b); }
constexpr Pattern operator/(const Pattern& a, const Pattern& b) { return call<ir::Op::Div>(a, b); }
constexpr Pattern operator%(const Pattern& a, const Pattern& b) { return call<ir::Op::Mod>(a, b); }
constexpr Pattern operator<<(const Pattern& a, const Pattern& b) { return call<ir::Op::Shl>(a, b); }
constexpr Pattern operator>>(const Pattern& a, const Pattern& b) { return call<ir::Op::Shr>(a, b); }
constexpr Pattern operator&(const Pattern& a, const Pattern& b) { return call<ir::Op::BitAnd>(a, b); }
constexpr Pattern operator|(const Pattern& a, const Pattern& b) { return call<ir::Op::BitOr>(a, b); }
constexpr Pattern operator^(const Pattern& a, const Pattern& b) { return call<ir::Op::BitXor>(a, b); }
constexpr Pattern operator<(const Pattern& a, const Pattern& b) { return call<ir::Op::Lt>(a, b); }
constexpr Pattern operator<=(const Pattern& a, const Pattern& b) { return call<ir::Op::Le>(a, b); }
constexpr Pattern operator==(const Pattern& a, const Pattern& b) { return call<ir::Op::Eq>(a, b); }
constexpr Pattern operator!=(const Pattern& a, const Pattern& b) { return call<ir::Op::Ne>(a, b); }
constexpr Pattern operator&&(const Pattern& a, const Pattern& b) { return call<ir::Op::And>(a, b); }
constexpr Pattern operator||(const Pattern& a, const Pattern& b) { return call<ir::Op::Or>(a, b); }

std::span<const Rule> int_rules();
std::span<const Rule> float_rules();
std::span<const Rule> comparison_rules();
std::span<const Rule> logic_rules();

}  // namespace maskl::passes::rules
