// Real arithmetic. Each rule removes an operator or trades one for a cheaper one, and keeps every bit of the result,
// so nothing is regrouped, and f + 0 stays, because -0 + 0 is +0. Rules that also hold for Ints are in ints.cpp.
#include "compiler/passes/rules/pattern.hpp"

namespace maskl::passes::rules {

std::span<const Rule> float_rules() {
  static constexpr auto table = std::to_array<Rule>({
      rule("add-negative-zero", f + -0.0F, f),
      rule("subtract-float-zero", f - 0.0F, f),
      rule("scale-by-one", f * 1.0F, f),
      rule("scale-by-minus-one", f * -1.0F, -f),
      rule("scale-negation", -f * k, f * -k),
      rule("exact-reciprocal", f / k, f * (1.0F / k), when(power_of_two(abs(k)))),
      rule("quotient-of-negations", -f / -g, f / g),

      rule("zeroth-power", pow(f, 0.0F), 1.0F),
      rule("first-power", pow(f, 1.0F), f),
      rule("square", pow(f, 2.0F), f * f),

      rule("floor-of-int", floor(to_float(x)), to_float(x)),
      rule("floor-of-wide-int", floor(to_double(x)), to_double(x)),
      rule("floor-of-floor", floor(floor(f)), floor(f)),
      rule("floor-of-ceil", floor(ceil(f)), ceil(f)),
      rule("ceil-of-int", ceil(to_float(x)), to_float(x)),
      rule("ceil-of-wide-int", ceil(to_double(x)), to_double(x)),
      rule("ceil-of-floor", ceil(floor(f)), floor(f)),
      rule("ceil-of-ceil", ceil(ceil(f)), ceil(f)),

      rule("float-of-bool", to_float(to_int(p)), to_float(p)),
      rule("int-through-float", to_int(to_float(x)), x, when(-(1 << 24) <= x && x <= (1 << 24))),
      rule("int-through-double", to_int(to_double(x)), x, when(fits_32_bits(x))),
  });
  return table;
}

}  // namespace maskl::passes::rules
