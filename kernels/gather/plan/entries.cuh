// A selection's list, cleaned of repeats and of entries that name no key, in time linear in its length.
#pragma once

#include "gather/plan/slots.cuh"
#include "language/reads.cuh"

namespace maskl::device {

constexpr i32 listing_warps = listing_threads / warp_size;

/// Writes the runs that a list's entries name, in their order. Of equal entries the first counts. A table's entries are
/// the blocks that it chooses.
template <class Lists>
class Entries {
  using Data = typename Lists::Data;
  static constexpr u32 vacant = ~0U;

 public:
  MASKL_INLINE Entries(const ListPlan& plan, const Data& data, i32 id, KeyList& list)
      : plan_(plan),
        list_(list),
        c_(context_of(plan.batch, list.b, list.first_head, list.sequence)),
        entries_(Lists::list(data, c_, list.sequence.q.offset + list.first_query)),
        count_(static_cast<i32>(entries_.len)),
        shift_(Lists::shift(data, c_)),
        size_(Lists::size(data, c_)),
        runs_(plan.runs + static_cast<i64>(id) * plan.room) {
    const i32 keys = list.sequence.kv.len;
    const i32 width = abs(clamped(size_, -keys, keys));
    list.run_keys = Lists::run_keys != 0 ? Lists::run_keys : max(width != 0 ? width : keys, 1);
  }

  MASKL_INLINE void list_by_thread() {
    if constexpr (Lists::is_table) {
      const BlockRange blocks = blocks_over(shift_, Lists::run_keys, list_.sequence.kv);
#pragma unroll 8
      for (i32 i = 0; i < blocks.count; ++i) {
        if (!at(entries_, blocks.first + i)) continue;
        const KeyRun run = keys_named(blocks.first + i, shift_, size_, list_.sequence.kv);
        if (list_.runs < plan_.room) runs_[list_.runs] = first_key_of(run);
        ++list_.runs;
        chosen_ = hull_of(chosen_, run);
      }
    } else {
#pragma unroll 1
      for (i32 i = 0; i < count_; ++i) {
        const KeyRun run = run_at(i);
        bool is_new = run.first < run.end;
#pragma unroll 1
        for (i32 earlier = 0; earlier < i; ++earlier) is_new &= entries_[earlier] != entries_[i];
        if (is_new || plan_.keeps_places) runs_[list_.runs++] = is_new ? first_key_of(run) : no_run;
      }
    }
  }

  /// A table's blocks come in order, so no place depends on how many follow.
  MASKL_INLINE void list_table_by_warp() {
    const BlockRange blocks = blocks_over(shift_, Lists::run_keys, list_.sequence.kv);
#pragma unroll 4
    for (i32 i = lane_index(); i - lane_index() < blocks.count; i += warp_size) {
      const bool is_chosen = (at(entries_, blocks.first + i) != 0) & (i < blocks.count);
      const u32 writers = __ballot_sync(all_lanes, is_chosen);
      const i32 place = list_.runs + __popc(writers & low_bits(lane_index()));
      const KeyRun run = is_chosen ? keys_named(blocks.first + i, shift_, size_, list_.sequence.kv) : KeyRun{};
      if (is_chosen && place < plan_.room) runs_[place] = first_key_of(run);
      list_.runs += __popc(writers);
      chosen_ = hull_of(chosen_, run);
    }
    chosen_ = hull_over_warp(chosen_);
  }

  /// Of a table: a run that holds all the chosen keys.
  MASKL_INLINE KeyRun chosen() const { return chosen_; }

  MASKL_INLINE void list_by_warp() {
    if (count_ == 0) return;
    const KeyRun run = run_at(lane_index());
    const bool exists = run.first < run.end;
    const bool is_new = exists & ((__match_any_sync(all_lanes, exists ? run.first : -1) & low_bits(lane_index())) == 0);
    list_.runs = write(0, writers_of(lane_index(), is_new), run, is_new);
  }

  /// The table has linear probing. Each warp takes consecutive entries, so that its writes are consecutive too.
  MASKL_INLINE void list_by_block(SeenRun* table) {
    constexpr i32 rounds = entries_of_a_thread;
    const i32 threads = static_cast<i32>(blockDim.x);
    __shared__ i32 warp_totals[listing_warps];
    for (i32 i = threadIdx.x; i < plan_.table_entries; i += threads) table[i] = {vacant, vacant};
    const i32 warp = warp_index();
#pragma unroll 1
    for (i32 base = 0; base < count_; base += rounds * threads) {
      const i32 used_rounds = min(ceil_div(count_ - base, threads), rounds);
      const auto index_in = [&](i32 round) {
        return round < used_rounds ? base + (warp * used_rounds + round) * warp_size + lane_index() : count_;
      };
      KeyRun runs[rounds];
      u32 places[rounds], writers[rounds];
#pragma unroll
      for (i32 round = 0; round < rounds; ++round) runs[round] = run_at(index_in(round));
      __syncthreads();  // The table is clear, and the totals have been read.
#pragma unroll
      for (i32 round = 0; round < rounds; ++round) {
        places[round] =
            runs[round].first < runs[round].end ? insert(table, runs[round].first, index_in(round)) : vacant;
      }
      __syncthreads();
      i32 total = 0;
#pragma unroll
      for (i32 round = 0; round < rounds; ++round) {
        if (places[round] != vacant && table[places[round]].first_index != index_in(round)) places[round] = vacant;
        writers[round] = writers_of(index_in(round), places[round] != vacant);
        total += __popc(writers[round]);
      }
      if (lane_index() == 0) warp_totals[warp] = total;
      __syncthreads();
      i32 written = list_.runs;
      for (i32 other = 0; other < threads / warp_size; ++other) {
        if (other < warp) written += warp_totals[other];
        list_.runs += warp_totals[other];
      }
#pragma unroll
      for (i32 round = 0; round < rounds; ++round) {
        written = write(written, writers[round], runs[round], places[round] != vacant);
      }
    }
  }

 private:
  /// The load is unconditional, so that a thread's loads are all in flight at once.
  MASKL_INLINE KeyRun run_at(i32 index) const {
    const KeyRun run = keys_named(entries_[min(index, count_ - 1)], shift_, size_, list_.sequence.kv);
    return index < count_ ? run : KeyRun{};
  }

  MASKL_INLINE i32 first_key_of(KeyRun run) const { return run.first > 0 ? run.first : run.end - list_.run_keys; }

  MASKL_INLINE u32 insert(SeenRun* table, u32 first_key, u32 index) const {
    constexpr u32 golden_ratio = 0x9E3779B9U;
    u32 place = __umulhi(first_key * golden_ratio, plan_.table_entries);
    for (;; place = (place + 1) & (plan_.table_entries - 1)) {
      const u32 found = atomicCAS(&table[place].first_key, vacant, first_key);
      if (found == vacant || found == first_key) break;
    }
    atomicMin(&table[place].first_index, index);
    return place;
  }

  MASKL_INLINE u32 writers_of(i32 index, bool is_new) const {
    return __ballot_sync(all_lanes, plan_.keeps_places ? index < count_ : is_new);
  }

  /// Returns how many runs lie before the next warp's worth.
  MASKL_INLINE i32 write(i32 written, u32 writers, KeyRun run, bool is_new) const {
    if ((writers >> lane_index() & 1) != 0) {
      runs_[written + __popc(writers & low_bits(lane_index()))] = is_new ? first_key_of(run) : no_run;
    }
    return written + __popc(writers);
  }

  const ListPlan& plan_;
  KeyList& list_;
  const Context c_;
  const typename Lists::List entries_;
  const i32 count_;
  const i64 shift_, size_;
  i32* const runs_;
  KeyRun chosen_{};
};

}  // namespace maskl::device
