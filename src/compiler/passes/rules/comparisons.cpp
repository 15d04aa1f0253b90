// Comparisons. Each rule removes an operator, or moves a constant towards standing alone on its side. A bound by a
// constant ends as x < c or c <= x, and a distance as q - kv. Order survives a move only where nothing can wrap.
// A bound on abs becomes one on each side, where it can meet other bounds.
#include "compiler/passes/rules/pattern.hpp"

namespace maskl::passes::rules {

std::span<const Rule> comparison_rules() {
  static constexpr auto table = std::to_array<Rule>({
      rule("less-than-self", u < u, false),
      rule("exclusive-lower-bound", c0 < x, c0 + 1 <= x, when(no_wrap(c0 + 1))),
      rule("abs-below", abs(x) < y, x < y && -x < y),
      rule("abs-above", y < abs(x), y < x || y < -x),
      rule("upper-bound-of-offset", x + c0 < c1, x < c1 - c0, when(no_wrap(x + c0) && no_wrap(c1 - c0))),
      rule("upper-bound-of-remaining", c0 - x < c1, c0 - c1 < x, when(no_wrap(c0 - x) && no_wrap(c0 - c1))),
      rule("upper-bound-of-negation", -x < c0, -c0 < x, when(no_wrap(0 - x) && no_wrap(0 - c0))),
      rule("negative-difference", x - y < 0, x < y, when(no_wrap(x - y))),
      rule("non-positive-difference", x - y < 1, x <= y, when(no_wrap(x - y))),
      rule("upper-bound-of-lookahead", kv - q < c0, -c0 < q - kv, when(no_wrap(0 - c0))),
      rule("bool-below-one", to_int(p) < 1, !p),
      rule("less-cancels-addends", x + z < y + z, x < y, when(no_wrap(x + z) && no_wrap(y + z))),
      rule("less-merges-offsets", x + c0 < y + c1, x < y + (c1 - c0),
           when(fits_32_bits(x) && fits_32_bits(y) && fits_32_bits(c0) && fits_32_bits(c1))),
      rule("less-than-successor", x < y + 1, x <= y, when(no_wrap(y + 1))),
      rule("predecessor-less-than", x + -1 < y, x <= y, when(no_wrap(x + -1))),
      rule("less-than-offset", x < y + c0, x - y < c0, when(no_wrap(y + c0) && no_wrap(x - y) && fits_32_bits(x - y))),
      rule("offset-less-than", x + c0 < y, c0 < y - x, when(no_wrap(x + c0) && no_wrap(y - x) && fits_32_bits(y - x))),

      rule("at-most-self", x <= x, true),
      rule("inclusive-upper-bound", x <= c0, x < c0 + 1, when(no_wrap(c0 + 1))),
      rule("abs-at-most", abs(x) <= y, x <= y && -x <= y),
      rule("abs-at-least", y <= abs(x), y <= x || y <= -x),
      rule("lower-bound-of-offset", c1 <= x + c0, c1 - c0 <= x, when(no_wrap(x + c0) && no_wrap(c1 - c0))),
      rule("lower-bound-of-remaining", c1 <= c0 - x, x <= c0 - c1, when(no_wrap(c0 - x) && no_wrap(c0 - c1))),
      rule("lower-bound-of-negation", c0 <= -x, x <= -c0, when(no_wrap(0 - x) && no_wrap(0 - c0))),
      rule("non-negative-difference", 0 <= x - y, y <= x, when(no_wrap(x - y))),
      rule("positive-difference", 1 <= x - y, y < x, when(no_wrap(x - y))),
      rule("lower-bound-of-lookahead", c0 <= kv - q, q - kv <= -c0, when(no_wrap(0 - c0))),
      rule("bool-at-least-one", 1 <= to_int(p), p),
      rule("at-most-cancels-addends", x + z <= y + z, x <= y, when(no_wrap(x + z) && no_wrap(y + z))),
      rule("at-most-merges-offsets", x + c0 <= y + c1, x <= y + (c1 - c0),
           when(fits_32_bits(x) && fits_32_bits(y) && fits_32_bits(c0) && fits_32_bits(c1))),
      rule("successor-at-most", x + 1 <= y, x < y, when(no_wrap(x + 1))),
      rule("at-most-predecessor", x <= y + -1, x < y, when(no_wrap(y + -1))),
      rule("at-most-offset", x <= y + c0, x - y <= c0, when(no_wrap(y + c0) && no_wrap(x - y) && fits_32_bits(x - y))),
      rule("offset-at-most", x + c0 <= y, c0 <= y - x, when(no_wrap(x + c0) && no_wrap(y - x) && fits_32_bits(y - x))),

      rule("equal-to-self", x == x, true),
      rule("equal-offset", x + c0 == c1, x == c1 - c0),
      rule("zero-difference", x - y == 0, x == y),
      rule("equal-cancels-addends", x + z == y + z, x == y),
      rule("bool-equals-zero", to_int(p) == 0, !p),
      rule("bool-equals-one", to_int(p) == 1, p),
      rule("equal-bools", to_int(p) == to_int(r), p == r),
      rule("same-condition", p == p, true),
      rule("equals-true", p == true, p),
      rule("equals-false", p == false, !p),

      rule("unequal-to-self", x != x, false),
      rule("unequal-offset", x + c0 != c1, x != c1 - c0),
      rule("non-zero-difference", x - y != 0, x != y),
      rule("unequal-cancels-addends", x + z != y + z, x != y),
      rule("bool-differs-from-zero", to_int(p) != 0, p),
      rule("bool-differs-from-one", to_int(p) != 1, !p),
      rule("unequal-bools", to_int(p) != to_int(r), p != r),
      rule("xor-self", p != p, false),
      rule("xor-true", p != true, !p),
      rule("xor-false", p != false, p),
      rule("choice-as-condition", select(p, x, c0) != 0, select(p, x != 0, c0 != 0)),
      rule("mirrored-choice-as-condition", select(p, c0, x) != 0, select(p, c0 != 0, x != 0)),
  });
  return table;
}

}  // namespace maskl::passes::rules
