// Attention kernels multiply whole tiles, and a weight of zero does not cancel a NaN or an infinity in a masked value.
// So rows that are not finite are computed again here, a warp for each, from their kept keys alone. Their LSE stands.
#pragma once

#include "attention/dropout_pattern.cuh"
#include "attention/key_rows.cuh"
#include "attention/scaled_rows.cuh"
#include "audit/tasks.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score, class Checks>
class RowRepair {
  using Element = typename Config::Element;
  using Query = typename Config::Query;
  using Stored = typename Config::Stored;
  /// A lane holds pairs of neighbouring columns.
  static constexpr i32 pairs = round_up(Config::value_dim, 2 * warp_size) / (2 * warp_size);

  template <class T, i32 count>
  struct alignas(count * sizeof(T) < 16 ? count * sizeof(T) : 16) Several {
    T at[count];
  };

 public:
  MASKL_INLINE RowRepair(const AuditArguments& args, const typename Mask::Data& mask, const typename Score::Data& score,
                         const Context& c, i32 row)
      : args_(args.forward),
        batch_(args.batch),
        mask_(mask),
        score_(score),
        c_(c),
        at_(corner_of(batch_.q, c.sequence.q, c.b, c.h, row)),
        position_(c.sequence.q.offset + row),
        kv_head_(c.h / (c.heads / c.kv_heads)) {}

  MASKL_INLINE bool is_needed() const {
    bool is_finite = true;
#pragma unroll 1
    for (i32 column = lane_index(); column < Config::value_dim; column += warp_size) {
      is_finite &= fabsf(to_float(row_of<Element>(args_.results.out, at_, 0)[column])) < infinity();
    }
    return uniform(!is_finite);
  }

  /// It starts at the query's own tile, which most masks keep, and stops once a kept NaN has decided the row. So a
  /// model that has diverged costs little more than one that has not.
  MASKL_INLINE void run() {
    const Extent& kv = c_.sequence.kv;
    top_ = value_for(args_.results.sinks, c_.h);
    total_ = top_ == -infinity() ? 0 : 1;
    const i32 tiles = ceil_div(kv.len, warp_size);
    const i32 own = max(min(position_ - kv.offset, kv.len - 1), 0) / warp_size;
#pragma unroll 1
    for (i32 done = 0; done < tiles; done += warp_size) {
      const i32 back = min(done + lane_index(), tiles - 1);
      const i32 first = (own - back + (back > own ? tiles : 0)) * warp_size;
      const Interval keys{kv.offset + first, kv.offset + min(first + warp_size, kv.len) - 1};
      const bool is_open = back == done + lane_index() && Checks::may_keep(mask_, c_, {position_, position_}, keys);
#pragma unroll 1
      for (u32 open = __ballot_sync(all_lanes, is_open); open != 0; open &= open - 1) {
        add_keys(__shfl_sync(all_lanes, first, __ffs(static_cast<i32>(open)) - 1));
        if (is_all_nan()) return store();
      }
    }
    store();
  }

 private:
  static MASKL_INLINE i32 column_of(i32 pair) { return 2 * (pair * warp_size + lane_index()); }

  template <i32 count>
  static MASKL_INLINE auto read(const Stored* row, i32 column) {
    if constexpr (Config::has_scaled_rows) {
      Several<float, count> found;
#pragma unroll
      for (i32 i = 0; i < count; ++i) found.at[i] = scaled_element(row, column + i);
      return found;
    } else {
      return *reinterpret_cast<const Several<Stored, count>*>(row + column);
    }
  }

  MASKL_INLINE bool is_all_nan() const {
    bool all = true;
#pragma unroll
    for (i32 pair = 0; pair < pairs; ++pair) all &= sums_[pair].x != sums_[pair].x && sums_[pair].y != sums_[pair].y;
    return !uniform(!all);
  }

  MASKL_INLINE float product_with(const Stored* key) const {
    constexpr i32 step = 8;
    const Query* query = row_of<Query>(args_.q, at_, 0);
    float sum = 0;
#pragma unroll 1
    for (i32 column = 0; column < Config::head_dim; column += step) {
      if (column == Config::value_dim && args_.q_tail.data != nullptr)
        query = row_of<Query>(args_.q_tail, at_, 0) - column;
      const auto of_query = *reinterpret_cast<const Several<Query, step>*>(query + column);
      const auto of_key = read<step>(key, column);
#pragma unroll
      for (i32 i = 0; i < step; ++i) sum = fmaf(to_float(of_query.at[i]), to_float(of_key.at[i]), sum);
    }
    return sum * product_scale(args_, c_.b, kv_head_);
  }

  /// -inf for a key that takes no part.
  MASKL_INLINE float score_of(i32 kv, const Stored* key) const {
    const auto head = Mask::head(mask_, c_);
    if (!Mask::pair(mask_, c_, head, Mask::query(mask_, c_, head, position_), Mask::key(mask_, c_, head, kv)))
      return -infinity();
    const auto of_head = Score::head(score_, c_);
    return Score::pair(score_, c_, of_head, Score::query(score_, c_, of_head, position_),
                       Score::key(score_, c_, of_head, kv), kv - position_, product_with(key));
  }

  /// Each lane scores one key, and then the warp adds up their values.
  MASKL_INLINE void add_keys(i32 first) {
    const Extent& kv = c_.sequence.kv;
    const KeyRows<Config::paged> rows{args_.pages, batch_.kv};
    const i32 key = first + lane_index();
    const KeyRow place = rows.find(c_.b, kv, key);
    const Stored* in_k = rows.template address<Stored>(args_.k, place, kv_head_);
    const float score = key < kv.len && in_k != nullptr ? score_of(kv.offset + key, in_k) : -infinity();
    const u32 kept = __ballot_sync(all_lanes, score != -infinity());
    if (kept == 0) return;

    float top = fmaxf(top_, score);
#pragma unroll 1
    for (i32 step = 1; step < warp_size; step *= 2) top = fmaxf(top, __shfl_xor_sync(all_lanes, top, step));
    const float factor = top == top_ ? 1 : __expf(top_ - top);
    float weight = score == -infinity() ? 0 : __expf(score - top);
    top_ = top;
    total_ = fmaf(total_, factor, warp_sum(weight));
    const DropoutPattern<Config::dropout> pattern(args_.dropout, c_);
    if (!pattern.keeps(pattern.query(position_), pattern.key(kv.offset + key))) weight = 0;
#pragma unroll
    for (float2& sum : sums_) sum = {sum.x * factor, sum.y * factor};

    const u64 in_v = reinterpret_cast<u64>(row_of<Stored>(args_.v, place.outer, kv_head_, place.row));
#pragma unroll 1
    for (u32 left = kept; left != 0; left &= left - 1) {
      const i32 lane = __ffs(static_cast<i32>(left)) - 1;
      const auto* value = reinterpret_cast<const Stored*>(__shfl_sync(all_lanes, in_v, lane));
      const float share = __shfl_sync(all_lanes, weight, lane);
#pragma unroll
      for (i32 pair = 0; pair < pairs; ++pair) {
        // Lanes past the row repeat its last columns.
        const auto two = read<2>(value, min(column_of(pair), Config::value_dim - 2));
        sums_[pair] = {fmaf(share, to_float(two.at[0]), sums_[pair].x),
                       fmaf(share, to_float(two.at[1]), sums_[pair].y)};
      }
    }
  }

  MASKL_INLINE void store() const {
    const float factor =
        total_ == 0 ? 0 : value_for(args_.v_scale, c_.b, kv_head_) * args_.dropout.kept_scale * fast_reciprocal(total_);
    Element* out = row_of<Element>(args_.results.out, at_, 0);
#pragma unroll
    for (i32 pair = 0; pair < pairs; ++pair) {
      if (column_of(pair) < Config::value_dim)
        store_two(out + column_of(pair), {sums_[pair].x * factor, sums_[pair].y * factor});
    }
  }

  const ForwardOperands& args_;
  const Batch& batch_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  const Context c_;
  const Corner at_;
  const i32 position_;
  const i32 kv_head_;
  float top_;
  float total_;
  float2 sums_[pairs] = {};
};

/// The warps take turns at the rows of the whole batch.
template <class Config, class Mask, class Score, class Checks>
MASKL_INLINE void repair_rows(const AuditArguments& args, const typename Mask::Data& mask,
                              const typename Score::Data& score, Share warp) {
  const Batch& batch = args.batch;
  i32 row = warp.index;
#pragma unroll 1
  for (i32 b = 0; b < batch.sequences; ++b) {
    const Sequence sequence = sequence_of(batch, b);
#pragma unroll 1
    for (i32 h = 0; h < batch.heads; ++h, row -= sequence.q.len) {
#pragma unroll 1
      for (; row < sequence.q.len; row += warp.count) {
        RowRepair<Config, Mask, Score, Checks> repair(args, mask, score, context_of(batch, b, h, sequence), row);
        if (repair.is_needed()) repair.run();
      }
    }
  }
}

}  // namespace maskl::device
