// Finds shared prefixes in a page table. Two sequences with the same page at some depth are taken to agree up to there,
// as those of a prefix cache do. That is only a guess, which the kernel that runs a team checks.
#pragma once

#include "decode/plan/spans.cuh"

namespace maskl::device {

/// One block forms teams among as many sequences as it has threads. Each sequence tries a ladder of depths, and joins
/// those that it meets at the depth where that spares most.
class TeamFinder {
  static constexpr i32 threads = full_block_threads;
  static constexpr i32 table_entries = 2 * threads;
  static constexpr i32 probes_per_octave = 4;
  static constexpr i32 last_probe = 96;  ///< Deeper than any sequence.
  static constexpr u32 probe_bits = 7;
  static constexpr u32 query_bits = 5;
  static_assert(last_probe < 1 << probe_bits && max_decode_queries < 1 << query_bits);

 public:
  struct Shared {
    u32 shapes[threads];  ///< A sequence's whole tiles and its queries, or 0 if it can join no team.
    u32 best[threads];    ///< The most tiles that a probe would spare it, and that probe.
    u32 groups[threads];  ///< The key that it has there.
    i32 longest;
    union {
      struct {
        u32 keys[table_entries];
        i32 counts[table_entries];
      } table;
      /// By a team's first member.
      struct {
        i32 members[threads];
        i32 depths[threads];
        i32 teams[threads];
      } led;
    };
  };

  /// How many teams there are, and how many seats they have asked for.
  struct Counts {
    i32 teams = 0;
    i32 seats = 0;
  };

  MASKL_INLINE TeamFinder(const Plan& plan, const ListArguments& args, Shared& shared, i32 first)
      : plan_(plan),
        args_(args),
        shared_(shared),
        first_(first),
        count_(min(plan.grid.batch.sequences - first, threads)),
        me_(static_cast<i32>(threadIdx.x)) {}

  MASKL_INLINE void run(Counts& counts) const {
    Membership membership{};
    if (args_.pages.data != nullptr && is_worth_it()) membership = join(counts);
    wait_for_previous_kernel();
    if (me_ < count_) args_.teams.memberships[first_ + me_] = membership;
  }

 private:
  /// In tiles, from 2 up.
  static MASKL_INLINE i32 depth_of(i32 probe) {
    return (probes_per_octave + probe % probes_per_octave) << (probe / probes_per_octave) >> 1;
  }
  MASKL_INLINE i32 tiles_of(i32 i) const { return static_cast<i32>(shared_.shapes[i] >> query_bits); }
  MASKL_INLINE i32 queries_of(i32 i) const { return static_cast<i32>(shared_.shapes[i] % (1 << query_bits)); }
  MASKL_INLINE i32 most_members(i32 queries) const {
    return args_.team_rows / (plan_.grid.batch.heads / plan_.grid.batch.kv_heads * queries);
  }

  /// The last page of so many tiles.
  MASKL_INLINE const i32* entry_at(i32 i, i32 depth) const {
    const Pages& pages = args_.pages;
    const u32 entry = (static_cast<u32>(depth) * tile_keys - 1) / pages.page_size;
    return pages.data + (first_ + i) * pages.sequence_stride + entry * pages.page_stride;
  }
  MASKL_INLINE i32 page_at(i32 i, i32 depth) const { return __ldg(entry_at(i, depth)); }

  /// Equal for sequences that could be in one team at that depth, and seldom for others. 0 for a page that was freed.
  MASKL_INLINE u32 key_at(i32 i, i32 probe) const {
    const i32 page = page_at(i, depth_of(probe));
    return page < 0 ? 0 : (static_cast<u32>(page) + scramble32(probe)) << query_bits | queries_of(i);
  }

  /// The first search needs no plan of tiles, so a batch without sharing is known for one while that is being made.
  MASKL_INLINE bool is_worth_it() const {
    // Its first entry would otherwise wait for the lengths.
    const i32 first_depth = depth_of(min(me_ / count_ * probes_per_octave, last_probe));
    if (first_depth <= plan_.grid.batch.kv.max_len / tile_keys) prefetch_line(entry_at(me_ % count_, first_depth));
    const i32 my_tiles = measure();
#pragma unroll 1
    for (i32 turn = 0; turn < 2; ++turn) {
      const bool is_thorough = turn == 1;
      if (is_thorough) wait_for_previous_kernel();
      search(is_thorough);
      const auto spared = static_cast<i32>(__uint_as_float(shared_.best[me_] >> probe_bits << probe_bits));
      if (block_sum(spared) < (is_thorough ? max(args_.least_saved, block_sum(my_tiles) / 16) : 1)) return false;
    }
    return true;
  }

  /// Returns the tiles of this thread's sequence.
  MASKL_INLINE i32 measure() const {
    const Sequence sequence = me_ < count_ ? sequence_of(plan_.grid.batch, first_ + me_) : Sequence{};
    const i32 queries = sequence.q.len;
    const bool is_decoded = queries > 0 && queries <= plan_.max_queries;
    const i32 tiles = is_decoded ? sequence.kv.len / tile_keys : 0;
    const bool may_join = is_decoded && most_members(queries) > 1;
    __syncthreads();
    shared_.shapes[me_] = may_join ? tiles << query_bits | queries : 0;
    if (me_ == 0) shared_.longest = 0;
    __syncthreads();
    const i32 longest = warp_max(may_join ? tiles : 0);
    if (lane_index() == 0) atomicMax(&shared_.longest, longest);
    __syncthreads();
    return tiles;
  }

  /// A thread takes one probe of one sequence at a time. A thorough search tries all probes, at kept tiles alone.
  MASKL_INLINE void search(bool is_thorough) const {
    const i32 stride = is_thorough ? 1 : probes_per_octave;
    const i32 at_once = threads / count_;
    const i32 i = me_ % count_;
    shared_.best[me_] = 0;
#pragma unroll 1
    for (i32 done = 0; depth_of(min(done * stride, last_probe)) <= shared_.longest; done += at_once) {
      const i32 probe = me_ / count_ < at_once ? min((done + me_ / count_) * stride, last_probe) : last_probe;
      const i32 depth = depth_of(probe);
      u32 key = depth <= tiles_of(i) ? key_at(i, probe) : 0;
      if (is_thorough && key != 0) {
        const u32 kept = tiles_in_span(plan_, first_ + i, (depth - 1) / span_tiles).kept;
        if ((kept >> (depth - 1) % span_tiles & 1) == 0) key = 0;
      }
      const i32 sharers = count_equal(key);
      if (sharers > 1) {
        const float spared = depth - static_cast<float>(depth) / min(sharers, most_members(queries_of(i)));
        atomicMax(&shared_.best[i], __float_as_uint(spared) >> probe_bits << probe_bits | probe);
      }
      __syncthreads();
    }
  }

  /// How many threads have this one's key, or 0 for the key 0.
  MASKL_INLINE i32 count_equal(u32 key) const {
    auto& table = shared_.table;
    for (i32 entry = me_; entry < table_entries; entry += threads) table.keys[entry] = table.counts[entry] = 0;
    __syncthreads();
    u32 entry = scramble32(key) % table_entries;
    if (key != 0) {
      for (u32 held; (held = atomicCAS(&table.keys[entry], 0U, key)) != 0 && held != key;)
        entry = (entry + 1) % table_entries;
      atomicAdd(&table.counts[entry], 1);
    }
    __syncthreads();
    return key != 0 ? table.counts[entry] : 0;
  }

  /// How many tiles this thread's sequence has in common with another, which it has met at that depth.
  MASKL_INLINE i32 common_tiles(i32 other, i32 depth) const {
    i32 most = min(min(tiles_of(me_), tiles_of(other)), 2 * depth);
    while (depth < most) {
      const i32 middle = (depth + most + 1) / 2;
      if (page_at(me_, middle) == page_at(other, middle)) {
        depth = middle;
      } else {
        most = middle - 1;
      }
    }
    return most;
  }

  /// A group fills its teams in the order of its sequences, so that results repeat bit for bit.
  MASKL_INLINE Membership join(Counts& counts) const {
    auto& led = shared_.led;
    const auto probe = static_cast<i32>(shared_.best[me_] % (1 << probe_bits));
    const u32 group = shared_.best[me_] != 0 ? key_at(me_, probe) : 0;
    const i32 queries = queries_of(me_);
    shared_.groups[me_] = group;
    led.members[me_] = 0;
    led.depths[me_] = tiles_of(me_);
    __syncthreads();

    i32 leader = me_, rank = 0;
    if (group != 0) {
      const i32 most = most_members(queries);
#pragma unroll 4
      for (i32 other = 0; other < me_; ++other) {
        if (shared_.groups[other] != group) continue;
        if (rank == 0) leader = other;
        rank = rank + 1 < most ? rank + 1 : 0;
      }
      if (rank == 0) leader = me_;
      atomicAdd(&led.members[leader], 1);
      if (rank > 0) atomicMin(&led.depths[leader], common_tiles(leader, depth_of(probe)));
    }
    __syncthreads();

    const i32 seats = led.members[me_] > 1 ? led.members[me_] * queries : 0;
    const i32 first_seat = sum_before_thread(seats, counts.seats);
    const bool leads = seats > 0 && first_seat + seats <= args_.teams.seats;
    const i32 my_team = sum_before_thread(leads ? 1 : 0, counts.teams);
    led.teams[me_] = leads ? my_team : -1;
    if (leads) found(my_team, {first_seat, led.members[me_], queries}, led.depths[me_]);
    __syncthreads();

    const i32 team = led.teams[leader];
    if (team < 0) return {};
    const i32 seat = args_.teams.teams[team].first_seat + rank * queries;
    for (i32 query = 0; query < queries; ++query) args_.teams.seated[seat + query] = first_ + me_;
    return {team, seat, queries};
  }

  /// It starts with all the tiles of its prefix.
  MASKL_INLINE void found(i32 index, const Team& team, i32 depth) const {
    const i32 spans = plan_.grid.key_spans.per_sequence;
    args_.teams.teams[index] = team;
    for (i32 span = 0; span < spans; ++span)
      args_.teams.spans[index * spans + span] = {low_bits(depth - span * span_tiles), all_lanes};
  }

  const Plan& plan_;
  const ListArguments& args_;
  Shared& shared_;
  const i32 first_;
  const i32 count_;
  const i32 me_;
};

/// Returns how many. Each sequence's membership is written, whether it has one or not.
MASKL_INLINE i32 form_teams(const Plan& plan, const ListArguments& args) {
  __shared__ TeamFinder::Shared shared;
  TeamFinder::Counts counts;
#pragma unroll 1
  for (i32 first = 0; first < plan.grid.batch.sequences; first += full_block_threads)
    TeamFinder(plan, args, shared, first).run(counts);
  return counts.teams;
}

}  // namespace maskl::device
