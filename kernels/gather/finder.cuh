// The one walk along a list, through pages of any size, to the rows of k and v. It also applies the mask, so that a key
// which no row keeps is never read.
#pragma once

#include "attention/key_rows.cuh"
#include "gather/segments.cuh"
#include "gather/tile_lists.cuh"

namespace maskl::device {

/// A warp finds so many keys of each step. Lanes that lie so far apart have the same key.
constexpr i32 chunk_keys = 16;

/// Rows for which the mask is the same form a group. This numbers those of a segment.
template <class Lists>
MASKL_INLINE i32 group_of_row(const ListPlan& plan, const Segment& segment, u32 row) {
  const u32 alike = Lists::uses_head ? 1 : plan.heads;
  return static_cast<i32>(row / alike - static_cast<u32>(segment.first_row) / alike);
}

template <class Stored>
struct FoundKeys {
  /// Where the lane's key lies: in k for the warp's first half, and in v for its second. Null stands for zeros.
  const Stored* mine;
  i32 position;
  u32 keepers;  ///< In lane i: the keys that group 2 i keeps, and above them those that group 2 i + 1 does.
  u32 kept;     ///< In its low bits: the warp's keys that some row keeps.
};

/// What those who compute a step must know of its keys.
template <class Config>
struct alignas(16) StepNotes {
  static constexpr i32 chunks = Config::tile_columns / chunk_keys;

  u32 keepers[Config::tile_rows / 2][chunks];
  i32 positions[Config::tile_columns];

  MASKL_INLINE void write(i32 chunk, const FoundKeys<typename Config::Stored>& found) {
    if (lane_index() < Config::tile_rows / 2) keepers[lane_index()][chunk] = found.keepers;
    if (lane_index() < chunk_keys) positions[chunk * chunk_keys + lane_index()] = found.position;
  }
};

/// The list is read two steps before a key is needed, and the page table one, so that copies wait for neither.
template <class Config, class Lists>
class KeyFinder {
  using Stored = typename Config::Stored;
  static constexpr i32 step_keys = Config::tile_columns;

 public:
  MASKL_INLINE KeyFinder(const GatherArguments& args, const typename Lists::Data& mask, const Segment& segment,
                         i32 chunk)
      : args_(args),
        mask_(mask),
        list_(segment.list),
        runs_(args.plan.runs + static_cast<i64>(segment.id) * args.plan.room),
        kv_head_(kv_head_of(args.plan.batch, segment.list)),
        groups_(group_of_row<Lists>(args.plan, segment, segment.end_row - 1) + 1),
        first_group_(Lists::uses_head ? segment.first_row : segment.first_row / args.plan.heads),
        place_(segment.first_step * step_keys + chunk * chunk_keys + lane_index() % chunk_keys) {
    const i32 run = run_at(place_);
    later_run_ = run_at(place_ + step_keys);
    locate(run);
  }

  MASKL_INLINE FoundKeys<Stored> next() {
    const i32 position = list_.sequence.kv.offset + max(key_, 0);
    u32 keepers = __ballot_sync(all_lanes, key_ >= 0);
    const u32 kept = uniform(is_settled_) ? keepers : apply_mask(position, keepers);
    const Stored* in_k = key_rows().template address<Stored>(args_.k, row_, kv_head_);
    const Stored* in_v = key_rows().template address<Stored>(args_.v, row_, kv_head_);
    const bool is_read = (kept >> lane_index() % chunk_keys & 1) != 0 && (!Config::paged || in_k != nullptr);
    const Stored* mine = lane_index() < chunk_keys ? in_k : in_v + first_value_column<Config>();

    place_ += step_keys;
    locate(later_run_);
    later_run_ = run_at(place_ + step_keys);
    return {is_read ? mine : nullptr, position, keepers, kept};
  }

  /// Brings the rows of k that next() will find to L2, whether or not they are kept.
  template <i32 row_bytes>
  MASKL_INLINE void prefetch() const {
    const auto* row = reinterpret_cast<const char*>(key_rows().template address<Stored>(args_.k, row_, kv_head_));
    if (key_ < 0 || row == nullptr) return;
#pragma unroll
    for (i32 line = 0; line < row_bytes; line += 256)
      prefetch_line(row + min(line + lane_index() / chunk_keys * 128, row_bytes - 1));
  }

  /// Whether next() will find keys of the list's runs, or others.
  MASKL_INLINE bool is_listed() const { return !Lists::has_others || place_ < listed_places(list_); }

 private:
  MASKL_INLINE KeyRows<Config::paged> key_rows() const { return {args_.pages, args_.plan.batch.kv}; }
  MASKL_INLINE u32 run_keys() const { return Lists::run_keys != 0 ? Lists::run_keys : list_.run_keys; }

  MASKL_INLINE i32 run_at(u32 place) const {
    const u32 index = place / run_keys();
    return index < list_.runs ? __ldg(runs_ + index) : no_run;
  }

  /// Of the key at place_.
  MASKL_INLINE void locate(i32 run) {
    const bool is_full = !Lists::selects && (run & 1) != 0;
    i32 key = run - (is_full ? 1 : 0) + static_cast<i32>(place_ % run_keys());
    is_settled_ = is_listed() && (Lists::keeps_listed_keys || is_full);
    if (!is_listed()) {
      key = list_.others[0].first + place_ - listed_places(list_);
      if (key >= list_.others[0].end) key += list_.others[1].first - list_.others[0].end;
      if (key >= list_.others[1].end) key = -1;
    }
    const Extent& keys = list_.sequence.kv;
    key_ = static_cast<u32>(key) < keys.len ? key : -1;
    row_ = key_rows().find(list_.b, keys, key_ >= 0 ? key_ : keys.len);
  }

  /// Sets `keepers`, and returns the keys that any row keeps. The two half-warps share out the groups.
  MASKL_INLINE u32 apply_mask(i32 position, u32& keepers) const {
    u32 kept = 0;
#pragma unroll 1
    for (i32 pair = 0; 2 * pair < groups_; ++pair) {
      const i32 group = first_group_ + min(2 * pair + lane_index() / chunk_keys, groups_ - 1);
      const ListRow row = Lists::uses_head ? ListRow::at(args_.plan, list_, group)
                                           : ListRow{list_.first_head, list_.first_query + group};
      const Context c = context_of(args_.plan.batch, list_.b, row.head, list_.sequence);
      const u32 votes = __ballot_sync(all_lanes, keeps(c, list_.sequence.q.offset + row.query, position) & (key_ >= 0));
      if (lane_index() == pair) keepers = votes;
      kept |= votes;
    }
    return kept | kept >> chunk_keys;
  }

  MASKL_INLINE bool keeps(const Context& c, i32 q, i32 kv) const {
    if constexpr (Lists::has_others) {
      if (!is_listed()) return Lists::keeps_other(mask_, c, q, kv);
    }
    return Lists::keeps_listed(mask_, c, q, kv);
  }

  const GatherArguments& args_;
  const typename Lists::Data& mask_;
  const KeyList& list_;
  const i32* const runs_;
  const i32 kv_head_;
  const i32 groups_;
  const i32 first_group_;

  i32 place_;
  i32 key_;          ///< At place_, or negative.
  KeyRow row_;       ///< Of that key.
  bool is_settled_;  ///< Every row keeps each of the warp's keys that exists.
  i32 later_run_;    ///< A step on.
};

}  // namespace maskl::device
