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
  seen_.resize(std::max(seen_.size(), static_cast<std::size_t>(at_.kv_len / 64 + 1)));
}

ir::Row ListReader::list_of(std::int64_t row) {
  at_.q = at_.q_offset + row;
  indices_.run(at_);
  std::array<std::int64_t, Tensor::max_rank> indices{};
  std::ranges::transform(lists_.selection.row, indices.begin(), [&](ir::Id index) { return indices_[index].integer; });
  return ir::row_of(tensor_, indices);
}

void ListReader::read_group(std::int64_t first, std::int64_t end) {
  const ir::Row list = list_of(first);
  int count = 1;
  // A row's company depends on how its prompt was cut into chunks, and decides how its sums are rounded.
  while (!call_.batch_invariant && first + count < end && list_of(first + count) == list) ++count;
  if (std::exchange(list_, list) != list) {
    switch (list.dtype) {
      case DType::i32: read_entries(list.length, entries_of<std::int32_t>(list)); break;
      case DType::i64: read_entries(list.length, entries_of<std::int64_t>(list)); break;
      default: read_entries(list.length, [&](std::int64_t i) { return list[i].integer; });
    }
  }
  group_ = {first, count, count <= most_single_rows};
}

template <class Entry>
void ListReader::read_entries(std::int64_t count, Entry entry) {
  const abi::Extent keys{0, static_cast<abi::i32>(at_.kv_len), static_cast<abi::i32>(at_.kv_offset)};
  const std::int64_t shift = shift_;
  const std::int64_t size = size_;
  std::uint64_t* const seen = seen_.data();
  const std::int64_t width = std::clamp<std::int64_t>(size == 0 ? keys.len : size, -keys.len, keys.len);
  keys_.resize(std::max<std::size_t>(
      keys_.size(), std::min<std::int64_t>(std::min<std::int64_t>(count, keys.len) * std::abs(width), keys.len)));

  // Different entries share no key, so an entry's first stands for it.
  std::int32_t* next = keys_.data();
  const auto is_new = [seen](std::uint32_t key) {
    const std::uint64_t bit = std::uint64_t{1} << key % 64;
    return (std::exchange(seen[key / 64], seen[key / 64] | bit) & bit) == 0;
  };
  if (size == 1) {
    const auto first = static_cast<std::uint64_t>(shift + keys.offset);
    for (std::int64_t i = 0; i < count; ++i) {
      const std::uint64_t key = static_cast<std::uint64_t>(std::int64_t{entry(i)}) - first;
      if (key < static_cast<std::uint64_t>(keys.len) && is_new(static_cast<std::uint32_t>(key)))
        *next++ = static_cast<std::int32_t>(key);
    }
    for (const std::int32_t* key = keys_.data(); key != next; ++key) seen[*key >> 6] = 0;
  } else {
    const auto run_of = [&](std::int64_t i) { return abi::keys_named(entry(i), shift, size, keys); };
    for (std::int64_t i = 0; i < count; ++i) {
      const abi::KeyRun run = run_of(i);
      if (run.first == run.end || !is_new(static_cast<std::uint32_t>(run.first))) continue;
      std::iota(next, next + (run.end - run.first), run.first);
      next += run.end - run.first;
    }
    for (std::int64_t i = 0; i < count; ++i) seen[run_of(i).first >> 6] = 0;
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
