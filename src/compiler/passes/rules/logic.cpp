// Conditions and choices. Each rule removes an operator or moves a negation towards the leaves. The rules for && and ||
// are tried on every pair of terms in a chain. The order of reals is never negated, because of NaN.
#include "compiler/passes/rules/pattern.hpp"

namespace maskl::passes::rules {

std::span<const Rule> logic_rules() {
  static constexpr auto table = std::to_array<Rule>({
      rule("double-not", !!p, p),
      rule("not-less", !(x < y), y <= x),
      rule("not-at-most", !(x <= y), y < x),
      rule("not-equal", !(u == v), u != v),
      rule("not-unequal", !(u != v), u == v),
      rule("not-both", !(p && r), !p || !r, when(small(p) && small(r))),
      rule("not-either", !(p || r), !p && !r, when(small(p) && small(r))),

      rule("and-true", p && true, p),
      rule("and-self", p && p, p),
      rule("and-opposite", p && !p, false),
      rule("and-absorbs-or", p && (p || r), p),
      rule("and-resolves-or", p && (!p || r), p && r),
      rule("factor-or", (p || r) && (p || s), p || (r && s)),
      rule("less-and-at-least", u < v && v <= u, false),
      rule("less-and-greater", u < v && v < u, false),
      rule("less-and-equal", u < v && u == v, false),
      rule("equal-and-unequal", u == v && u != v, false),
      rule("less-and-at-most", u < v && u <= v, u < v),
      rule("equal-and-at-most", u == v && u <= v, u == v),
      rule("at-most-and-at-least", u <= v && v <= u, u == v),
      rule("at-most-and-unequal", u <= v && u != v, u < v),
      rule("lower-ceiling-wins", x < c0 && x < c1, x < min(c0, c1)),
      rule("higher-floor-wins", c0 <= x && c1 <= x, max(c0, c1) <= x),
      rule("empty-interval", c0 <= x && x < c1, false, when(c1 <= c0)),
      rule("one-point-interval", c0 <= x && x < c1, x == c0, when(c0 < c1 && c1 - c0 == 1)),
      rule("order-wins-over-floor", c0 <= x - y && y <= x, y <= x, when(c0 <= 0 && no_wrap(x - y))),
      rule("between-opposites", -y < x && x < y, -x < y && x < y, when(no_wrap(0 - x))),
      rule("within-opposites", -y <= x && x <= y, -x <= y && x <= y, when(no_wrap(0 - x))),
      rule("two-different-values", x == c0 && x == c1, false, when(c0 != c1)),

      rule("or-false", p || false, p),
      rule("or-self", p || p, p),
      rule("or-opposite", p || !p, true),
      rule("or-absorbs-and", p || (p && r), p),
      rule("or-resolves-and", p || (!p && r), p || r),
      rule("factor-and", (p && r) || (p && s), p && (r || s)),
      rule("less-or-at-least", x < y || y <= x, true),
      rule("at-most-or-at-least", x <= y || y <= x, true),
      rule("equal-or-unequal", u == v || u != v, true),
      rule("less-or-at-most", u < v || u <= v, u <= v),
      rule("equal-or-at-most", u == v || u <= v, u <= v),
      rule("less-or-equal", u < v || u == v, u <= v),
      rule("less-or-greater", x < y || y < x, x != y),
      rule("higher-ceiling-wins", x < c0 || x < c1, x < max(c0, c1)),
      rule("lower-floor-wins", c0 <= x || c1 <= x, min(c0, c1) <= x),
      rule("covering-intervals", c0 <= x || x < c1, true, when(c0 <= c1)),

      rule("choose-first", select(true, u, v), u),
      rule("choose-second", select(false, u, v), v),
      rule("equal-branches", select(p, u, u), u),
      rule("choice-by-negation", select(!p, u, v), select(p, v, u)),
      rule("choice-by-inequality", select(x != y, u, v), select(x == y, v, u)),
      rule("choice-by-at-most", select(x <= y, u, v), select(y < x, v, u)),
      rule("repeated-choice-in-first", select(p, select(p, u, v), w), select(p, u, w)),
      rule("repeated-choice-in-second", select(p, u, select(p, v, w)), select(p, u, w)),
      rule("choice-or-false", select(p, r, false), p && r),
      rule("choice-or-true", select(p, r, true), !p || r),
      rule("true-or-choice", select(p, true, r), p || r),
      rule("false-or-choice", select(p, false, r), !p && r),
      rule("one-or-zero", select(p, 1, 0), to_int(p)),
      rule("zero-or-one", select(p, 0, 1), to_int(!p)),
      rule("choose-lesser", select(x < y, x, y), min(x, y)),
      rule("choose-greater", select(x < y, y, x), max(x, y)),
  });
  return table;
}

}  // namespace maskl::passes::rules
