// Int arithmetic. Each rule removes an operator, trades one for a cheaper or more usual one, or moves a constant
// outwards, where it meets the others. Wrapping sums and products form a ring, so regrouping them needs no condition.
#include "compiler/passes/rules/pattern.hpp"

namespace maskl::passes::rules {

std::span<const Rule> int_rules() {
  static constexpr auto table = std::to_array<Rule>({
      rule("double-negation", -(-u), u),
      rule("negated-difference", -(x - y), y - x),
      rule("negated-offset", -(x + c0), -c0 - x),
      rule("negated-multiple", -(x * c0), x * -c0),

      rule("add-zero", x + 0, x),
      rule("add-negation", u + -v, u - v),
      rule("merge-offsets", (x + c0) + c1, x + (c0 + c1)),
      rule("merge-offset-into-minuend", (c0 - x) + c1, (c0 + c1) - x),
      rule("add-back", (x - y) + y, x),
      rule("lift-offset-from-sum", (x + c0) + y, (x + y) + c0),
      rule("lift-minuend-from-sum", (c0 - x) + y, (y - x) + c0),
      rule("merge-multiples", x * c0 + x * c1, x * (c0 + c1)),

      rule("subtract-constant", x - c0, x + -c0),
      rule("subtract-from-zero", 0 - x, -x),
      rule("subtract-self", x - x, 0),
      rule("subtract-negation", u - -v, u + v),
      rule("subtract-addend", (x + y) - y, x),
      rule("subtract-own-sum", x - (x + y), -y),
      rule("subtract-own-difference", x - (x - y), y),
      rule("subtract-minuend", (x - y) - x, -y),
      rule("cancel-addends", (x + z) - (y + z), x - y),
      rule("cancel-subtrahends", (x - z) - (y - z), x - y),
      rule("lift-offset-from-minuend", (x + c0) - y, (x - y) + c0),
      rule("lift-offset-from-subtrahend", x - (y + c0), (x - y) - c0),
      rule("lift-minuend-from-subtrahend", x - (c0 - y), (x + y) - c0),

      rule("multiply-by-one", x * 1, x),
      rule("multiply-by-minus-one", x * -1, -x),
      rule("merge-factors", (x * c0) * c1, x * (c0 * c1)),
      rule("multiple-of-negation", -x * c0, x * -c0),
      rule("product-of-negations", -u * -v, u * v),

      rule("divide-by-minus-one", floor_div(x, -1), -x),
      rule("divide-by-power-of-two", floor_div(x, c0), x >> ilog2(c0), when(power_of_two(c0))),
      rule("merge-divisors", floor_div(floor_div(x, c0), c1), floor_div(x, c0 * c1),
           when(0 < c0 && 0 < c1 && no_wrap(c0 * c1))),
      rule("remainder-of-small", x % y, x, when(0 <= x && x < y)),
      rule("remainder-by-power-of-two", x % c0, x & (c0 - 1), when(power_of_two(c0))),
      rule("repeated-remainder", (x % y) % y, x % y),

      rule("shift-left-multiplies", x << c0, x * (1 << c0), when(0 <= c0 && c0 < 63)),
      rule("shift-left-out", x << y, 0, when(y < 0 || 63 < y)),
      rule("shift-right-by-zero", x >> 0, x),
      rule("merge-shifts", (x >> c0) >> c1, x >> min(c0 + c1, 63), when(0 <= min(c0, c1) && max(c0, c1) < 64)),

      rule("double-complement", ~~x, x),
      rule("bit-and-self", x & x, x),
      rule("bit-and-all", x & -1, x),
      rule("bit-and-of-small", x & c0, x, when(power_of_two(c0 + 1) && 0 <= x && x <= c0)),
      rule("merge-bit-masks", (x & c0) & c1, x & (c0 & c1)),
      rule("bit-or-self", x | x, x),
      rule("bit-or-zero", x | 0, x),
      rule("bit-xor-self", x ^ x, 0),
      rule("bit-xor-zero", x ^ 0, x),

      rule("abs-of-non-negative", abs(x), x, when(0 <= x)),
      rule("abs-of-non-positive", abs(x), -x, when(x <= 0)),
      rule("abs-of-abs", abs(abs(u)), abs(u)),
      rule("abs-of-negation", abs(-u), abs(u)),
      rule("distance-from-query", abs(kv - q), abs(q - kv)),

      rule("min-of-self", min(u, u), u),
      rule("min-by-range", min(x, y), x, when(x <= y)),
      rule("repeated-min", min(min(u, v), v), min(u, v)),
      rule("merge-ceilings", min(min(x, c0), c1), min(x, min(c0, c1))),
      rule("max-of-self", max(u, u), u),
      rule("max-of-opposites", max(x, -x), abs(x)),
      rule("max-of-opposite-differences", max(x - y, y - x), abs(x - y)),
      rule("max-by-range", max(x, y), y, when(x <= y)),
      rule("repeated-max", max(max(u, v), v), max(u, v)),
      rule("merge-floors", max(max(x, c0), c1), max(x, max(c0, c1))),
  });
  return table;
}

}  // namespace maskl::passes::rules
