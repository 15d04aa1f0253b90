// A warp's share of a step's dQ, and what it does with that in each role.
#pragma once

#include "attention/backward/dq_sums.cuh"
#include "attention/backward/turns.cuh"
#include "attention/lane.cuh"

namespace maskl::device {

/// Where its sums start, and its role. One word holds both, since consumers have few registers to spare.
class DqShare {
 public:
  DqShare() = default;
  /// A whole step's.
  MASKL_INLINE DqShare(float* sums, DqRole role, i32 rows)
      : word_(reinterpret_cast<u64>(sums) | (rows - 1) / warp_rows * warp_rows | static_cast<u32>(role)) {}

  /// The part of the step's that starts at this row and column.
  template <class Config>
  MASKL_INLINE DqShare part(i32 row, i32 column) const {
    constexpr u32 row_bits = 0x70;
    const u32 offset = unit_offset<Config>(row, column) * sizeof(float);
    DqShare mine;
    mine.word_ = row <= (static_cast<u32>(word_) & row_bits) ? (word_ & ~u64{row_bits}) + offset : 0;
    return mine;
  }

  MASKL_INLINE DqShare from(i32 column) const {
    DqShare rest;
    rest.word_ = word_ + column * warp_rows * sizeof(float);
    return rest;
  }

  MASKL_INLINE bool is(DqRole role) const { return (static_cast<u32>(word_) & role_bits) == static_cast<u32>(role); }
  MASKL_INLINE bool writes_dq() const {
    return (static_cast<u32>(word_) & role_bits) >= static_cast<u32>(DqRole::finishes);
  }
  /// If the role is known to be that one: the address of a lane's four sums in the first unit.
  MASKL_INLINE u64 sums_as(DqRole role, i32 lane) const {
    return word_ + (lane * i64{sizeof(float4)} - static_cast<i32>(role));
  }

 private:
  static constexpr u32 role_bits = 7;

  u64 word_;
};

constexpr i32 unit_bytes = unit_sums * sizeof(float);
constexpr u32 turn_slots = 4;

/// What the block's warps know of a step's turn.
struct alignas(16) GivenTurn {
  DqShare share;
  u32* counter;
  void* first_dq_row;  ///< Of the step, or with ordered rows of its sequence and head.
  i32 rows;            ///< That exist, or with ordered rows the step's first entry in their table.
  bool is_last;        ///< Not a turn: the stream has ended.
};

/// The columns of a warp's accumulators that are its own, and exist.
struct DqColumns {
  i32 begin;
  i32 end;
};

/// Some of the sums that the last key tile adds to its share. Other roles get zeros.
template <i32 count>
struct EarlierSums {
  float at[count];

  /// For the accumulators from `first` on.
  MASKL_INLINE void load(DqShare share, DqColumns columns, i32 first) {
#pragma unroll
    for (float& sum : at) sum = 0;
    if (!share.is(DqRole::finishes)) return;
    const u64 mine = share.sums_as(DqRole::finishes, Lane().index);
#pragma unroll
    for (i32 i = 0; i < count; i += 4) {
      const i32 unit = (first + i) / 4;
      if (!has_unit(unit, columns.begin, columns.end)) continue;
      asm volatile("ld.relaxed.gpu.global.v4.f32 {%0, %1, %2, %3}, [%4];"
                   : "=f"(at[i]), "=f"(at[i + 1]), "=f"(at[i + 2]), "=f"(at[i + 3])
                   : "l"(mine + unit * unit_bytes)
                   : "memory");
    }
  }
};

template <DqRole role, i32 count>
MASKL_INLINE void send_sums(DqShare share, DqColumns columns, const float (&dq)[count], i32 lane) {
  const u64 mine = share.sums_as(role, lane);
#pragma unroll
  for (i32 i = 0; i < count; i += 4) {
    if (!has_unit(i / 4, columns.begin, columns.end)) continue;
    if constexpr (role == DqRole::adds) {
      add_four(mine + i / 4 * unit_bytes, dq + i);
    } else {
      asm volatile("st.relaxed.gpu.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(mine + i / 4 * unit_bytes), "f"(dq[i]),
                   "f"(dq[i + 1]), "f"(dq[i + 2]), "f"(dq[i + 3])
                   : "memory");
    }
  }
}

/// Adds `earlier` to the accumulators from `first` on, and starts to load the next sums into it.
template <i32 count, i32 at_once>
MASKL_INLINE void absorb_sums(DqShare share, DqColumns columns, float (&dq)[count], EarlierSums<at_once>& earlier,
                              i32 first) {
#pragma unroll
  for (i32 i = 0; i < at_once; ++i) dq[first + i] += earlier.at[i];
  if (first + at_once < count) earlier.load(share, columns, first + at_once);
}

/// The first sums have been absorbed. `to` is the corner of the warp's share. With ordered rows it lies in the first
/// token's row, `rows` is the sequence's length, and `tokens` are the warp's.
template <class Element, i32 count, i32 at_once>
MASKL_INLINE void finish_sums(DqShare share, DqColumns columns, float (&dq)[count], EarlierSums<at_once>& earlier,
                              float scale, Element* to, i64 row_stride, i32 rows, const i32* tokens) {
  const Lane lane;
  if (!rows_are_ordered) to += lane.row(0) * row_stride;
  const auto token_of = [&](i32 row) { return rows_are_ordered ? __ldg(tokens + lane.row(row)) : 8 * row; };
  const i32 below[2] = {token_of(0), token_of(1)};
  // Neighbouring lanes trade places, so that each store fills whole 32-byte sectors.
  const bool is_odd = lane.index % 2 != 0;
  const i32 my_column = lane.column(0) + (is_odd ? 6 : 0);
#pragma unroll
  for (i32 first = 0; first < count; first += 8) {
    if (first > 0 && first % at_once == 0) absorb_sums(share, columns, dq, earlier, first);
#pragma unroll
    for (i32 row = 0; row < 2; ++row) {
      const float* mine = &dq[first + 2 * row];
      const u32 near = pack<Element>(mine[0] * scale, mine[1] * scale);
      const u32 far = pack<Element>(mine[4] * scale, mine[5] * scale);
      const u32 traded = __shfl_xor_sync(all_lanes, is_odd ? near : far, 1);
      const bool is_mine = 2 * first >= columns.begin && 2 * first + 8 * is_odd < columns.end;
      if (is_mine && (rows_are_ordered ? static_cast<u32>(below[row]) < rows : lane.row(row) < rows)) {
        *reinterpret_cast<uint2*>(to + below[row] * row_stride + my_column + 2 * first) =
            is_odd ? uint2{traded, far} : uint2{near, traded};
      }
    }
  }
  // Nobody reads them again, so L2 need not write them back.
  constexpr i32 line_sums = 32;
  if (!share.is(DqRole::finishes)) return;
  const u64 first_line = share.sums_as(DqRole::finishes, 0);
  __syncwarp();
#pragma unroll
  for (i32 first = 0; first < count; first += warp_size) {
    const i32 line = first + lane.index;
    if (line < count && has_unit(line * line_sums / unit_sums, columns.begin, columns.end))
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(first_line + line * line_sums * sizeof(float)) : "memory");
  }
}

}  // namespace maskl::device
