#include "backends/cpu/lists.hpp"

#include <array>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <utility>

#include "abi/lists.h"

namespace maskl::cpu {
namespace {

/// Never empty, as an interpreter needs.
std::vector<ir::Id> indices_and_size(const schedule::Selection& selection) {
  std::vector<ir::Id> roots = selection.row;
  roots.push_back(selection.size);
  return roots;
}

template <class Integer>
auto entries_of(const ir::Row& list) {
  return [data = list.data, stride = list.stride_bytes](std::int64_t i) {
    Integer entry = 0;
    std::memcpy(&entry, data + i * stride, sizeof entry);
    return entry;
  };
}

}  // namespace

ListReader::ListReader(const Pass& call)
    : call_(call),
      lists_(*call.lists),
      tensor_(std::get<Tensor>(lists_.arguments[lists_.selection.parameter]->held)),
      indices_(lists_.selection.graph, indices_and_size(lists_.selection), lists_.arguments),
      blocks_(lists_.selection.graph, std::array{lists_.selection.shift, lists_.selection.size}, lists_.arguments) {}

void ListReader::point_at(const Item& item, KeyShare share) {
  if (item.row.b != at_.b || share.index != share_.index || share.count != share_.count) list_.reset();
  share_ = share;
  at_ = lists_.tables.point_frame_at(frame_, item.row.b, item.h);
  shift_ = blocks_.run(at_).integer;
  size_ = blocks_[lists_.selection.size].integer;
  named_by_.resize(std::max(named_by_.size(), static_cast<std::size_t>(at_.kv_len)));
  asked_row_ = -1;
}

ir::Row ListReader::list_of(std::int64_t row) {
  if (std::exchange(asked_row_, row) == row) return asked_list_;
  at_.q = at_.q_offset + row;
  indices_.run(at_);
  std::array<std::int64_t, Tensor::max_rank> indices{};
  std::ranges::transform(lists_.selection.row, indices.begin(), [&](ir::Id index) { return indices_[index].integer; });
  return asked_list_ = ir::row_of(tensor_, indices);
}

void ListReader::read_group(std::int64_t first, std::int64_t end) {
  const ir::Row list = list_of(first);
  int count = 1;
  // A row's company depends on how its prompt was cut into chunks, and decides how its sums are rounded.
  while (!call_.batch_invariant && first + count < end && list_of(first + count) == list) ++count;
  const bool is_new = std::exchange(list_, list) != list;
  if (is_new && lists_.selection.is_table) {
    read_table(list);
  } else if (is_new) {
    switch (list.dtype) {
      case DType::i32: read_entries(list.length, entries_of<std::int32_t>(list)); break;
      case DType::i64: read_entries(list.length, entries_of<std::int64_t>(list)); break;
      default: read_entries(list.length, [&](std::int64_t i) { return list[i].integer; });
    }
  }
  group_ = {first, count, count <= most_single_rows ? Method::by_row : method_for_panels(call_)};
}

void ListReader::read_table(const ir::Row& table) {
  const abi::BlockRange blocks = abi::blocks_over(shift_, static_cast<abi::i32>(size_), key_extent());
  chosen_.clear();
  const std::int64_t end = std::min<std::int64_t>(blocks.first + blocks.count, table.length);
  for (std::int64_t block = std::max<std::int64_t>(blocks.first, -table.length); block < end; ++block) {
    if (table[block < 0 ? block + table.length : block].integer != 0) chosen_.push_back(block);
  }
  read_entries(std::ssize(chosen_), [&](std::int64_t i) { return chosen_[i]; });
}

abi::Extent ListReader::key_extent() const {
  return {0, static_cast<abi::i32>(at_.kv_len), static_cast<abi::i32>(at_.kv_offset)};
}

template <class Entry>
void ListReader::read_entries(std::int64_t count, Entry entry) {
  const abi::Extent keys = key_extent();
  const std::int64_t shift = shift_;
  const std::int64_t size = size_;
  const std::int64_t width = std::clamp<std::int64_t>(size == 0 ? keys.len : size, -keys.len, keys.len);
  keys_.resize(std::max<std::size_t>(
      keys_.size(), std::min<std::int64_t>(std::min<std::int64_t>(count, keys.len) * std::abs(width), keys.len) + 1));

  // Different entries share no key, so an entry's first stands for it.
  std::int32_t* next = keys_.data();
  if (++list_number_ == 0) {
    std::ranges::fill(named_by_, 0);
    list_number_ = 1;
  }
  const auto is_new = [named_by = named_by_.data(), number = list_number_](std::uint64_t key) {
    const bool was_named = named_by[key] == number;
    named_by[key] = number;
    return !was_named;
  };
  if (size == 1) {
    const auto first = static_cast<std::uint64_t>(shift + keys.offset);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::uint64_t key = static_cast<std::uint64_t>(std::int64_t{entry(i)}) - first;
      if (key >= static_cast<std::uint64_t>(keys.len)) continue;
      *next = static_cast<std::int32_t>(key);
      next += is_new(key) ? 1 : 0;
    }
  } else {
    for (std::int64_t i = 0; i < count; ++i) {
      const abi::KeyRun run = abi::keys_named(entry(i), shift, size, keys);
      if (run.first == run.end || !is_new(static_cast<std::uint32_t>(run.first))) continue;
      std::iota(next, next + (run.end - run.first), run.first);
      next += run.end - run.first;
    }
  }
  if (share_.count > 1) {
    next = std::remove_if(keys_.data(), next, [share = share_](std::int32_t key) {
      return (key / tile_columns & (share.count - 1)) != share.index;
    });
  }
  listed_ = static_cast<std::size_t>(next - keys_.data());
}

/// Where the mask reads only positions, as `causal` does, a proof for the keys' whole range mostly spares trying each.
TileMask ListReader::mask_for(const Tokens& keys) const {
  if (!lists_.code.summaries.empty()) return {lists_.code.mask, &frame_};
  const auto [least, greatest] = call_.math.interval_of(keys.each.data(), keys.count);
  const std::array<Cell, corner_facts> queries{at_.q_offset + group_.first,
                                               at_.q_offset + group_.first + group_.count - 1};
  std::array<Cell, corner_facts * bounds_lanes> range{};
  std::fill_n(range.begin(), bounds_lanes, at_.kv_offset + least);
  std::fill_n(range.begin() + bounds_lanes, bounds_lanes, at_.kv_offset + greatest);
  Verdicts verdicts{};
  lists_.code.bounds(frame_.data(), queries.data(), range.data(), &verdicts);
  return {(verdicts.must_keep & 1) != 0 ? nullptr : lists_.code.mask, &frame_};
}

}  // namespace maskl::cpu
