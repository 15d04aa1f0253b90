#include "compiler/passes/prover/summaries.hpp"

#include <algorithm>
#include <cstdint>

namespace maskl::passes {
namespace {

using ir::Op;
using ir::Type;
using Reduce = Summary::Reduce;

/// A tile's values are hashed into this many 64-bit sets. Two tiles with two values each, all different, meet in
/// every set about once in 4,000 times.
constexpr int hashed_sets = 3;
constexpr int bits_per_slot = 6;

/// Multiplying by 2^64 over the golden ratio spreads both consecutive and strided ids over the top bits.
Expr slot_of(Expr value, int set) {
  const Expr spread = value * static_cast<std::int64_t>(ir::mix_increment);
  return apply(Op::Shr, spread, 64 - bits_per_slot * (set + 1)) & ((1 << bits_per_slot) - 1);
}

}  // namespace

Expr Summaries::reduce(Side side, Reduce how, Expr value, Range range) {
  const auto is_same = [&](const Summary& old) {
    return old.side == side && old.reduce == how && old.value == value.id();
  };
  const auto index = std::ranges::find_if(*list_, is_same) - list_->begin();
  if (index == std::ssize(*list_)) list_->push_back({side, how, value.id()});

  Builder& builder = value.builder();
  const auto uses = static_cast<ir::Uses>(value.uses() | (side == Side::Query ? ir::uses_q : ir::uses_kv));
  return builder[builder.graph().table_read(Op::Summary, index, value.type(), uses, {}, range)];
}

std::optional<Interval> Summaries::extremes(const Guarded& x) {
  Builder& builder = x.value.builder();
  if (!has_room_for(x.value.type() == Type::Bool ? 1 : 2)) return std::nullopt;
  if (x.value.type() == Type::Bool) {
    constexpr std::int64_t saw_false = 1;
    constexpr std::int64_t saw_true = 2;
    const Expr flag = select(x.value, builder.integer(saw_true), builder.integer(saw_false));
    const Expr seen = reduce(x.side, Reduce::BitOr, flag, {0, saw_false | saw_true});
    return between(equal(seen, saw_true), seen >= saw_true);
  }

  const Interval widest = anything_like(x.value);
  const Expr guard = x.value.type() == Type::Int ? x.guard : builder.boolean(true);
  const Expr low = reduce(x.side, Reduce::Min, select(guard, x.value, widest.high), x.value.range());
  const Expr high = reduce(x.side, Reduce::Max, select(guard, x.value, widest.low), x.value.range());
  return between(low, high);
}

std::optional<Expr> Summaries::may_share_a_value(const Guarded& x, const Guarded& y) {
  if (!has_room_for(std::size_t{2} * hashed_sets)) return std::nullopt;
  Builder& builder = x.value.builder();
  Expr may_share = builder.boolean(true);
  for (int set = 0; set < hashed_sets; ++set) {
    const auto members = [&](const Guarded& of) {
      const Expr bit = apply(Op::Shl, builder.integer(1), slot_of(of.value, set));
      return reduce(of.side, Reduce::BitOr, select(of.guard, bit, builder.integer(0)), {});
    };
    const Expr of_x = members(x);
    may_share = may_share && apply(Op::Ne, of_x & members(y), 0);
  }
  return may_share;
}

}  // namespace maskl::passes
