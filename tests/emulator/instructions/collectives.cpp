// Instructions through which a warp's lanes exchange values.
#include <algorithm>

#include "emulator/instructions/decoders.hpp"

namespace maskl::emulator {
namespace {

enum class Shuffle : u8 { up, down, butterfly, index };

/// The lane to read, unless it is out of range.
std::optional<u32> source_lane(Shuffle mode, i32 lane, i32 operand, u32 bounds) {
  const auto segment = static_cast<i32>(bounds >> 8 & 31);
  const i32 first = lane & segment;
  const i32 limit = first | (static_cast<i32>(bounds & 31) & ~segment);
  const std::array sources{lane - operand, lane + operand, lane ^ operand, first | (operand & ~segment)};
  const i32 source = sources[static_cast<u32>(mode)];
  return (mode == Shuffle::up ? source >= limit : source <= limit) ? std::optional<u32>(source) : std::nullopt;
}

void decode_shuffle(Statement& s) {
  const auto mode = static_cast<Shuffle>(s.take_one({"up", "down", "bfly", "idx"}));
  const std::vector<Reg>& results = s.operand(0).regs;
  s.emit([mode, to = results[0], in_range = results.size() > 1 ? results[1] : sink_register, from = s[1],
          operand = s[2], bounds = s[3]](Warp& warp, Lanes lanes) {
    const Row values = warp[from];
    for_each_lane(lanes, [&](u32 lane) {
      const std::optional<u32> source = source_lane(mode, lane, warp[operand][lane] & 31, warp[bounds][lane]);
      warp[to][lane] = has_lane(lanes, source.value_or(lane)) ? values[source.value_or(lane)] : poison;
      warp[in_range][lane] = source ? 1 : 0;
    });
  });
}

/// to = result(the operand in all lanes, this lane's fellow members, this lane)
template <class Result>
void emit_over_members(Statement& s, Reg to, Reg operand, Reg members, Result result) {
  s.emit([=](Warp& warp, Lanes lanes) {
    const Row values = warp[operand];
    for_each_lane(lanes, [&](u32 lane) { warp[to][lane] = result(values, warp[members][lane] & lanes, lane); });
  });
}

void decode_vote(Statement& s) {
  s.emit([mode = s.take_one({"all", "any", "uni", "ballot"}), to = s[0], predicate = s[1], members = s[2]](
             Warp& warp, Lanes lanes) {
    const Lanes all_ayes = warp.where_true(predicate);
    for_each_lane(lanes, [&](u32 lane) {
      const Lanes voters = warp[members][lane] & lanes;
      const Lanes ayes = all_ayes & voters;
      warp[to][lane] = std::array<u64, 4>{ayes == voters, ayes != 0, ayes == voters || ayes == 0, ayes}[mode];
    });
  });
}

void decode_reduction(Statement& s, Type type) {
  const u32 mode = s.take_one({"add", "min", "max", "and", "or", "xor"});
  const u32 sign = type.is_signed() ? 1U << 31 : 0;
  emit_over_members(s, s[0], s[1], s[2], [=](const Row& values, Lanes members, u32) {
    u32 total = values[std::countr_zero(members)];
    for_each_lane(members & (members - 1), [&](u32 lane) {
      const u32 x = values[lane];
      const bool is_less = (x ^ sign) < (total ^ sign);
      total = std::array{total + x, is_less ? x : total, is_less ? total : x, total & x, total | x, total ^ x}[mode];
    });
    return total;
  });
}

void decode_match(Statement& s, Type type) {
  s.take_one({"any"});
  emit_over_members(s, s[0], s[1], s[2], [mask = low_bits(type.width)](const Row& values, Lanes members, u32 lane) {
    Lanes alike = 0;
    for_each_lane(members, [&](u32 other) { alike |= Lanes{((values[other] ^ values[lane]) & mask) == 0} << other; });
    return alike;
  });
}

void decode_election(Statement& s) {
  const std::vector<Reg>& results = s.operand(0).regs;
  s.emit([leader = results.at(0), is_leader = results.at(1)](Warp& warp, Lanes lanes) {
    for_each_lane(lanes, [&](u32 lane) {
      warp[leader][lane] = std::countr_zero(lanes);
      warp[is_leader][lane] = warp[leader][lane] == lane ? 1 : 0;
    });
  });
}

}  // namespace

bool decode_collective(Statement& s) {
  const std::string_view op = s.opcode;
  if (op != "shfl" && op != "vote" && op != "redux" && op != "match" && op != "elect") return false;
  s.take_one({"sync"});
  s.gather(s[s.operands.size() - 1]);
  if (op == "elect") {
    decode_election(s);
    return true;
  }
  const Type type = s.take_type();
  if (type.is_float()) s.unsupported();
  if (op == "shfl") decode_shuffle(s);
  if (op == "vote") decode_vote(s);
  if (op == "redux") decode_reduction(s, type);
  if (op == "match") decode_match(s, type);
  return true;
}

}  // namespace maskl::emulator
