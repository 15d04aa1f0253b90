#include "compiler/passes/prover/reach.hpp"

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <unordered_map>
#include <vector>

namespace maskl::passes {
namespace {

using ir::Op;

/// These keep every product of two planes' numbers within 64 bits.
constexpr std::int64_t largest_factor = std::int64_t{1} << 24;
constexpr std::int64_t largest_offset = std::int64_t{1} << 36;
/// Larger bounds say nothing of use, and mostly come from the limit on positions.
constexpr std::int64_t longest_reach = std::int64_t{1} << 24;
constexpr std::size_t max_planes = 8;
constexpr std::size_t max_regions = 16;

/// (q_slope * q + kv_slope * kv + offset) / divisor, without rounding.
struct Plane {
  std::int64_t q_slope = 0, kv_slope = 0, offset = 0, divisor = 1;

  Plane times(std::int64_t factor) const { return {q_slope * factor, kv_slope * factor, offset * factor, divisor}; }
  Plane plus(const Plane& other) const {
    return {q_slope * other.divisor + other.q_slope * divisor, kv_slope * other.divisor + other.kv_slope * divisor,
            offset * other.divisor + other.offset * divisor, divisor * other.divisor};
  }
};

/// A value is at least each of these. Forgetting one is always sound.
class Floors {
 public:
  void add(Plane plane) {
    const std::int64_t common =
        std::gcd(std::gcd(plane.q_slope, plane.kv_slope), std::gcd(plane.offset, plane.divisor));
    plane = {plane.q_slope / common, plane.kv_slope / common, plane.offset / common, plane.divisor / common};
    const std::int64_t factor = std::max({std::abs(plane.q_slope), std::abs(plane.kv_slope), plane.divisor});
    if (factor > largest_factor || std::abs(plane.offset) > largest_offset) return;
    for (Plane& known : planes_) {
      const Plane above = plane.plus(known.times(-1));
      if (above.q_slope != 0 || above.kv_slope != 0) continue;
      if (above.offset > 0) known = plane;
      return;
    }
    if (planes_.size() < max_planes) planes_.push_back(plane);
  }

  auto begin() const { return planes_.begin(); }
  auto end() const { return planes_.end(); }

 private:
  std::vector<Plane> planes_;
};

Floors of_sum(const Floors& x, const Floors& y) {
  Floors sum;
  for (const Plane& left : x) {
    for (const Plane& right : y) sum.add(left.plus(right));
  }
  return sum;
}

Floors of_greater(Floors x, const Floors& y) {
  for (const Plane& plane : y) x.add(plane);
  return x;
}

/// Of a value that is one or the other.
Floors of_either(const Floors& x, const Floors& y) {
  Floors either;
  for (const Plane& left : x) {
    for (const Plane& right : y) {
      const Plane above = left.plus(right.times(-1));
      if (above.q_slope == 0 && above.kv_slope == 0) either.add(above.offset > 0 ? right : left);
    }
  }
  return either;
}

/// Of (x * factor + offset) / divisor, for a positive factor and divisor.
Floors scaled(const Floors& x, std::int64_t factor, std::int64_t offset, std::int64_t divisor) {
  Floors result;
  for (const Plane& plane : x) {
    Plane moved = plane.times(factor).plus({.offset = offset});
    moved.divisor *= divisor;
    result.add(moved);
  }
  return result;
}

/// The floors of an Int, and those of its negation.
struct Envelope {
  Floors plain{}, negated{};

  Envelope operator-() const { return {negated, plain}; }
  Envelope operator+(const Envelope& other) const {
    return {of_sum(plain, other.plain), of_sum(negated, other.negated)};
  }
};

Envelope greater_of(const Envelope& x, const Envelope& y) {
  return {of_greater(x.plain, y.plain), of_either(x.negated, y.negated)};
}

/// Pairs whose q - kv lies in `distance`, and whose kv is at most `last_key`.
struct Region {
  Range distance{};
  std::int64_t last_key = ir::greatest_int;
};
/// Their union holds every pair at which a condition has some value.
using Regions = std::vector<Region>;

void add(Regions& regions, const Region& region) {
  if (region.distance.low > region.distance.high) return;
  if (regions.size() < max_regions) return regions.push_back(region);
  Region& last = regions.back();
  last = {{std::min(last.distance.low, region.distance.low), std::max(last.distance.high, region.distance.high)},
          std::max(last.last_key, region.last_key)};
}

Regions either(Regions x, const Regions& y) {
  for (const Region& region : y) add(x, region);
  return x;
}

Regions both(const Regions& x, const Regions& y) {
  Regions result;
  for (const Region& left : x) {
    for (const Region& right : y) {
      add(result, {{std::max(left.distance.low, right.distance.low), std::min(left.distance.high, right.distance.high)},
                   std::min(left.last_key, right.last_key)});
    }
  }
  return result;
}

/// Where x + gap <= y may hold.
Regions where_at_most(const Envelope& x, std::int64_t gap, const Envelope& y) {
  Region region;
  for (const Plane& plane : of_sum(x.plain, y.negated)) {
    // The plane's terms in q and kv come to no more than this.
    const std::int64_t room = -plane.offset - gap * plane.divisor;
    Range& distance = region.distance;
    if (plane.q_slope == 0 && plane.kv_slope > 0) {
      region.last_key = std::min(region.last_key, ir::floor_div(room, plane.kv_slope));
    } else if (plane.q_slope == -plane.kv_slope && plane.q_slope > 0) {
      distance.high = std::min(distance.high, ir::floor_div(room, plane.q_slope));
    } else if (plane.q_slope == -plane.kv_slope && plane.q_slope < 0) {
      distance.low = std::max(distance.low, -ir::floor_div(room, plane.kv_slope));
    }
  }
  return either({}, {region});
}

struct Outcomes {
  Regions if_true{Region{}}, if_false{Region{}};

  Outcomes operator!() const { return {if_false, if_true}; }
};

class Survey {
 public:
  Regions kept_by(Expr mask) {
    for (const Expr x : post_order(mask)) {
      if (x.type() == ir::Type::Bool) outcomes_.emplace(x.id(), outcomes_of(x));
      if (x.type() != ir::Type::Int) continue;
      Envelope envelope = envelope_of(x);
      if (x.range().low >= -largest_offset) envelope.plain.add({.offset = std::min(x.range().low, largest_offset)});
      if (x.range().high <= largest_offset)
        envelope.negated.add({.offset = -std::max(x.range().high, -largest_offset)});
      envelopes_.emplace(x.id(), envelope);
    }
    return outcomes_.at(mask.id()).if_true;
  }

 private:
  const Envelope& number(Expr x, std::size_t operand) const { return envelopes_.at(x.operand(operand).id()); }
  const Outcomes& condition(Expr x, std::size_t operand) const { return outcomes_.at(x.operand(operand).id()); }

  static Envelope position(const Plane& plane) {
    Envelope envelope;
    envelope.plain.add(plane);
    envelope.negated.add(plane.times(-1));
    return envelope;
  }

  Envelope by_constant(Expr x) const {
    if (x.operand(1).op() != Op::Const) return {};
    std::int64_t by = x.operand(1).imm();
    if (x.op() == Op::Shr) by = ir::shift_left(1, by);
    if (by == 0 || by > largest_factor || by < -largest_factor) return {};
    const Envelope operand = by > 0 ? number(x, 0) : -number(x, 0);
    by = std::abs(by);
    if (x.op() == Op::Mul) return {scaled(operand.plain, by, 0, 1), scaled(operand.negated, by, 0, 1)};
    return {scaled(operand.plain, 1, 1 - by, by), scaled(operand.negated, 1, 0, by)};
  }

  Envelope envelope_of(Expr x) const {
    const Op op = x.op();
    const auto can_wrap = [&](Op how, Range left, Range right) { return !range_without_wrapping(how, left, right); };
    if (op == Op::Var && static_cast<ir::Var>(x.imm()) == ir::Var::Q) return position({.q_slope = 1});
    if (op == Op::Var && static_cast<ir::Var>(x.imm()) == ir::Var::Kv) return position({.kv_slope = 1});
    if (op == Op::Max) return greater_of(number(x, 0), number(x, 1));
    if (op == Op::Min) return -greater_of(-number(x, 0), -number(x, 1));
    if (op == Op::Select) {
      return {of_either(number(x, 1).plain, number(x, 2).plain), of_either(number(x, 1).negated, number(x, 2).negated)};
    }
    if (op == Op::Neg || op == Op::Abs || op == Op::FloorDiv || op == Op::Shr) {
      if (can_wrap(Op::Sub, {0, 0}, x.operand(0).range())) return {};
      if (op == Op::Neg) return -number(x, 0);
      return op == Op::Abs ? greater_of(number(x, 0), -number(x, 0)) : by_constant(x);
    }
    if (op != Op::Add && op != Op::Sub && op != Op::Mul) return {};
    if (can_wrap(op, x.operand(0).range(), x.operand(1).range())) return {};
    return op == Op::Mul ? by_constant(x) : number(x, 0) + (op == Op::Add ? number(x, 1) : -number(x, 1));
  }

  Outcomes outcomes_of(Expr x) const {
    const Op op = x.op();
    if (op == Op::Const) return x.imm() != 0 ? Outcomes{.if_false = {}} : Outcomes{.if_true = {}};
    if (op == Op::Not) return !condition(x, 0);
    if (op == Op::And || op == Op::Or) {
      const Outcomes& left = condition(x, 0);
      const Outcomes& right = condition(x, 1);
      if (op == Op::And) return {both(left.if_true, right.if_true), either(left.if_false, right.if_false)};
      return {either(left.if_true, right.if_true), both(left.if_false, right.if_false)};
    }
    if (op == Op::Select) {
      const auto chosen = [&](Regions Outcomes::*value) {
        return either(both(condition(x, 0).if_true, condition(x, 1).*value),
                      both(condition(x, 0).if_false, condition(x, 2).*value));
      };
      return {chosen(&Outcomes::if_true), chosen(&Outcomes::if_false)};
    }
    if (op < Op::Lt || op > Op::Ne || x.operand(0).type() != ir::Type::Int) return {};
    const Envelope& left = number(x, 0);
    const Envelope& right = number(x, 1);
    if (op == Op::Lt) return {where_at_most(left, 1, right), where_at_most(right, 0, left)};
    if (op == Op::Le) return {where_at_most(left, 0, right), where_at_most(right, 1, left)};
    const Outcomes equal{.if_true = both(where_at_most(left, 0, right), where_at_most(right, 0, left))};
    return op == Op::Eq ? equal : !equal;
  }

  std::unordered_map<ir::Id, Envelope> envelopes_;
  std::unordered_map<ir::Id, Outcomes> outcomes_;
};

}  // namespace

Reach reach_of(Expr mask) {
  Reach reach{.looks_ahead = false};
  std::int64_t window = 0;
  bool is_bounded = true;
  for (const auto& [distance, last_key] : Survey().kept_by(mask)) {
    reach.looks_ahead |= distance.low < 0;
    if (distance.high < longest_reach) {
      window = std::max(window, distance.high + 1);
    } else if (last_key < longest_reach) {
      reach.sink_keys = std::max(reach.sink_keys, last_key + 1);
    } else {
      is_bounded = false;
    }
  }
  if (!is_bounded) return {.looks_ahead = reach.looks_ahead};
  reach.window = window;
  return reach;
}

}  // namespace maskl::passes
