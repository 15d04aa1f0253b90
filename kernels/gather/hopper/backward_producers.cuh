// The four warps that feed Hopper's key-major backward kernel: one notes each step's rows, one gathers K and Q, one V
// and dO, and one makes the fence that the tensor cores need before they read what consumers wrote.
#pragma once

#include "gather/hopper/backward_storage.cuh"

namespace maskl::device {

template <class Config, class Lists>
class KeysProducers {
  using Shared = KeysStorage<Config>;
  using Element = typename Config::Element;
  static constexpr i32 lane_rows = warpgroup_rows / warp_size;
  /// L2 should rather keep dQ's sums, which would have to be both read and written again.
  static constexpr Eviction eviction = Eviction::first;

 public:
  MASKL_INLINE KeysProducers(const ListBackwardArguments& args, const typename Lists::Data& mask, Shared& shared)
      : args_(args), mask_(mask), shared_(shared) {}

  MASKL_INLINE void run(i32 warp) {
    if (warp == 0) {
      schedule();
    } else if (warp == 1) {
      load<Config::head_dim>(args_.k, shared_.k, args_.q, shared_.q);
    } else if (warp == 2) {
      load<Config::value_dim>(args_.v, shared_.v, args_.d_out, shared_.d_out);
    } else {
      fence();
    }
    drain_copies();
  }

 private:
  MASKL_INLINE void schedule() {
    const u32 count = *args_.inversion.item_count;
    u32 number = 0;
#pragma unroll 1
    for (u32 ticket; (ticket = draw_ticket(args_.tickets)) < count;) {
      const KeyItem found = args_.inversion.items[ticket];
      const KeyList& list = args_.plan.lists[max(found.first_list, 0)];
      const KeyRun keys{max(found.keys.first, 0), min(found.keys.end, list.sequence.kv.len)};
      if (found.count <= 0 || keys.first >= keys.end) continue;
      const i32 steps = ceil_div(found.count * args_.plan.heads, warpgroup_rows);
      Barrier& described = shared_.described.acquire(number);
      KeysItem& item = shared_.item[number++ % Shared::items];
      if (lane_index() == 0) item = {list, keys, steps, found.is_listed};
      described.arrive_after_copies();
      note_rows(item, found, steps);
    }
    Barrier& described = shared_.described.acquire(number);
    if (lane_index() == 0) shared_.item[number % Shared::items].steps = 0;
    described.arrive_after_copies();
  }

  /// Pairs are read a step ahead of the statistics that they lead to.
  MASKL_INLINE void note_rows(const KeysItem& item, const KeyItem& found, i32 steps) {
    const ListPlan& plan = args_.plan;
    const KeyList& list = item.list;
    const auto row_at = [](i32 step, i32 i) -> u32 { return step * warpgroup_rows + i * warp_size + lane_index(); };
    const auto pair_at = [&](i32 step, i32 i) {
      const i32 index = found.first + min(row_at(step, i) / plan.heads, found.count - 1U);
      return found.is_listed ? __ldg(args_.inversion.pairs + index) : index;
    };
    i32 pairs[lane_rows] = {pair_at(0, 0), pair_at(0, 1)};
#pragma unroll 1
    for (i32 step = 0; step < steps; ++step, ++step_) {
      RowStatistics rows[lane_rows];
#pragma unroll
      for (i32 i = 0; i < lane_rows; ++i) {
        const u32 row = row_at(step, i);
        const ListRow place{list.first_head + static_cast<i32>(row % plan.heads),
                            found.is_listed ? static_cast<i32>(static_cast<u32>(pairs[i]) / plan.room) : pairs[i]};
        const bool exists = row < found.count * plan.heads && place.query < list.sequence.q.len;
        rows[i] = exists ? args_.statistics[index_in(args_.dq, place.corner(plan, list))] : RowStatistics{};
        pairs[i] = pair_at(step + 1, i);
      }
      Barrier& noted = shared_.rows_noted.acquire(step_);
      StepRows& notes = shared_.rows[step_ % Shared::noted_steps];
      bool keep_all = true;
#pragma unroll
      for (i32 i = 0; i < lane_rows; ++i) {
        if (rows[i].number == 0) rows[i].shift = -infinity();
        notes.set(i * warp_size + lane_index(), rows[i]);
        keep_all &= rows[i].number == 0 || keeps_all(item, rows[i]);
      }
      keep_all = !uniform(!keep_all);
      if (lane_index() == 0) notes.keep_all = keep_all;
      noted.arrive_after_copies();
    }
  }

  MASKL_INLINE bool keeps_all(const KeysItem& item, const RowStatistics& row) const {
    const Context c = context_of(args_.plan.batch, item.list.b, row.head, item.list.sequence);
    const Interval query{row.position, row.position};
    const Interval keys{c.sequence.kv.offset + item.keys.first, c.sequence.kv.offset + item.keys.end - 1};
    return Lists::has_others && !item.is_listed ? Lists::keeps_all_others(mask_, c, query, keys)
                                                : Lists::keeps_all_listed(mask_, c, query, keys);
  }

  template <i32 dim, class Tiles>
  MASKL_INLINE void load(const Strided& of_keys, char* key_tile, const Strided& of_rows, Tiles& row_tiles) {
    const Batch& batch = args_.plan.batch;
    shared_.for_each_item([&](const KeysItem& item, u32 number, i32 steps) {
      const KeyList& list = item.list;
#pragma unroll 1
      for (i32 step = 0; step < steps; ++step, ++step_) {
        shared_.rows_noted.wait(step_);
        const StepRows& notes = shared_.rows[step_ % Shared::noted_steps];
        Barrier& loaded = shared_.rows_loaded.acquire(step_);
#pragma unroll 1
        for (i32 first = 0; first < warpgroup_rows; first += warp_size) {
          const i32 row = first + lane_index();
          const Corner at = corner_of(batch.q, list.sequence.q, list.b, notes.head[row],
                                      notes.position[row] - list.sequence.q.offset);
          const Element* mine = notes.number[row] != 0 ? row_of<Element>(of_rows, at, 0) : nullptr;
          gather_rows<Element, warpgroup_rows, dim, eviction>(row_tiles[step_ % Config::stages], first,
                                                              rows_found(mine));
        }
        loaded.arrive_after_copies();
        shared_.rows_noted.release(step_);
        // The first rows have room before the last keys are done with.
        if (step == 0) load_keys<dim>(item, number, of_keys, key_tile);
      }
    });
  }

  template <i32 dim>
  MASKL_INLINE void load_keys(const KeysItem& item, u32 number, const Strided& tensor, char* tile) {
    const Batch& batch = args_.plan.batch;
    const KeyRun keys = item.keys;
    const Element* origin = row_of<Element>(
        tensor, corner_of(batch.kv, item.list.sequence.kv, item.list.b, kv_head_of(batch, item.list), 0), 0);
    Barrier& loaded = shared_.keys_loaded.acquire(number);
#pragma unroll 1
    for (i32 first = 0; first < Shared::keys; first += warp_size) {
      gather_rows<Element, Shared::keys, dim, eviction>(tile, first,
                                                        rows_from(origin, tensor, keys.first + first, keys.end));
    }
    loaded.arrive_after_copies();
  }

  /// The fence takes hundreds of cycles while shared memory is this busy, and any thread in between can make it.
  MASKL_INLINE void fence() {
    shared_.for_each_item([&](const KeysItem&, u32, i32 steps) {
#pragma unroll 1
      for (const u32 end = step_ + steps; step_ != end; ++step_) {
        shared_.scores_written[step_ % 2].wait(step_ / 2 % 2);
        fence_for_async_units();
        __syncwarp();
        if (elected()) shared_.scores_shared.filled[step_ % 2].arrive();
      }
    });
  }

  const ListBackwardArguments& args_;
  const typename Lists::Data& mask_;
  Shared& shared_;
  u32 step_ = 0;  ///< Across items.
};

}  // namespace maskl::device
