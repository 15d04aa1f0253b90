// The four warps that feed Hopper's key-major forward kernels: one describes items, and one each gathers q, k and v.
#pragma once

#include "gather/hopper/forward_storage.cuh"

namespace maskl::device {

template <class Config, class Lists, bool is_listed>
class RowsProducers {
  using Shared = RowsStorage<Config>;
  using Element = typename Config::Element;
  using Item = RowsItem<Config>;
  static constexpr i32 lane_rows = Config::tile_rows / warp_size;

 public:
  MASKL_INLINE RowsProducers(const KeyMajorArguments& args, Shared& shared) : args_(args), shared_(shared) {}

  MASKL_INLINE void run(i32 warp) {
    if (warp == 0) {
      schedule();
    } else if (warp == 1) {
      load_queries();
    } else if (warp == 2) {
      load_keys<Config::head_dim>(args_.k, shared_.k, shared_.k_loaded);
    } else {
      load_keys<Config::value_dim>(args_.v, shared_.v, shared_.v_loaded);
    }
    drain_copies();
  }

 private:
  MASKL_INLINE void schedule() {
    const ListPlan& plan = args_.plan;
    const u32 count = is_foreign(args_.stamp) ? 0 : (is_listed ? *args_.inversion.item_count : args_.groups.count);
    u32 number = 0;
#pragma unroll 1
    for (u32 ticket; (ticket = draw_ticket(args_.tickets + (is_listed ? 0 : 1))) < count;) {
      KeyList list;
      KeyItem found{};
      if constexpr (is_listed) {
        found = args_.inversion.items[ticket];
        list = plan.lists[max(found.first_list, 0)];
        list.others[0] = found.keys;
        list.others[1] = {};
      } else {
        list = open_list(args_.groups, static_cast<i32>(ticket));
        found.first_list = first_list_of(plan, list);
        found.count = list.queries;
        if (has_remainder<Lists>) join_others(plan.lists + found.first_list, list);
      }
      if (found.count <= 0 || list.sequence.q.len <= 0) continue;
      i32 words[lane_rows];
#pragma unroll
      for (i32 i = 0; i < lane_rows; ++i) {
        const i32 index = min(static_cast<u32>(i * warp_size + lane_index()) / plan.heads, found.count - 1U);
        words[i] = is_listed ? args_.inversion.pairs[found.first + index]
                             : plan.lists[found.first_list + list.first_query + index].runs;
      }
      describe(number++, list, found, words);
    }
    Barrier& described = shared_.described.acquire(number);
    if (lane_index() == 0) shared_.item[number % Shared::items].rows = 0;
    described.arrive_after_copies();
  }

  MASKL_INLINE void describe(u32 number, KeyList& list, const KeyItem& found, const i32 (&words)[lane_rows]) {
    i32 steps[2];
#pragma unroll
    for (i32 i = 0; i < 2; ++i) {
      KeyRun& run = list.others[i];
      run = {max(run.first, 0), min(run.end, list.sequence.kv.len)};
      steps[i] = ceil_div(max(run.end - run.first, 0), Config::tile_columns);
    }
    Barrier& described = shared_.described.acquire(number);
    Item& item = shared_.item[number % Shared::items];
#pragma unroll
    for (i32 i = 0; i < lane_rows; ++i) item.words[i * warp_size + lane_index()] = words[i];
    if (lane_index() == 0) {
      item.list = list;
      item.first_list = found.first_list;
      item.rows = found.count * args_.plan.heads;
      item.steps = steps[0] + steps[1];
      item.earlier_steps = steps[0];
    }
    described.arrive_after_copies();
  }

  MASKL_INLINE void load_queries() {
    const ListPlan& plan = args_.plan;
    u32 number = 0;
    shared_.for_each_item([&](const Item& item) {
      if (item.steps == 0) return;
      Barrier& loaded = shared_.q_loaded.acquire(number++);
#pragma unroll 1
      for (i32 first = 0; first < Config::tile_rows; first += warp_size) {
        const i32 row = first + lane_index();
        ListRow place = ListRow::at(plan, item.list, row);
        if (is_listed) place.query = static_cast<i32>(static_cast<u32>(item.words[row]) / plan.room);
        const bool exists = row < item.rows && place.query < item.list.sequence.q.len;
        const Element* mine = exists ? row_of<Element>(args_.q, place.corner(plan, item.list), 0) : nullptr;
        gather_rows<Element, Config::tile_rows, Config::head_dim>(shared_.q, first, rows_found(mine));
      }
      loaded.arrive_after_copies();
    });
  }

  template <i32 dim, class Tiles>
  MASKL_INLINE void load_keys(const Strided& tensor, Tiles& tiles, Pipeline<Config::stages>& pipeline) {
    constexpr i32 keys = Config::tile_columns;
    const KeyRows<Config::paged> key_rows{args_.pages, args_.plan.batch.kv};
    u32 number = 0;
    shared_.for_each_item([&](const Item& item) {
      const i32 b = item.list.b, kv_head = kv_head_of(args_.plan.batch, item.list);
      const Extent extent = item.list.sequence.kv;
      const auto address_of = [&](i32 key) {
        return key_rows.template address<Element>(tensor, key_rows.find(b, extent, key), kv_head);
      };
#pragma unroll 1
      for (i32 step = 0; step < item.steps; ++step, ++number) {
        const KeyRun run = item.keys_of(step);
        const Element* found[keys / warp_size];
#pragma unroll
        for (i32 i = 0; i < keys / warp_size; ++i) {
          const i32 key = run.first + i * warp_size + lane_index();
          found[i] = Config::paged ? address_of(key < run.end ? key : extent.len) : address_of(0);
        }
        Barrier& loaded = pipeline.acquire(number);
        char* tile = tiles[number % Config::stages];
#pragma unroll(Config::paged ? keys / warp_size : 1)
        for (i32 first = 0; first < keys; first += warp_size) {
          if constexpr (Config::paged) {
            gather_rows<Element, keys, dim>(tile, first, rows_found(found[first / warp_size]));
          } else {
            gather_rows<Element, keys, dim>(tile, first, rows_from(found[0], tensor, run.first + first, run.end));
          }
        }
        loaded.arrive_after_copies();
      }
    });
  }

  const KeyMajorArguments& args_;
  Shared& shared_;
};

}  // namespace maskl::device
