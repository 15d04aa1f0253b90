#include "backends/cpu/lists.hpp"

#include <array>
#include <cstring>
#include <utility>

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

Queries ListReader::read_group(std::int64_t first, std::int64_t end) {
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
    if (share_.count > 1) keep_share();
  }
  return {first, count, count <= most_single_rows};
}

template <class Entry>
void ListReader::read_entries(std::int64_t count, Entry entry) {
  const abi::Extent keys{0, static_cast<abi::i32>(at_.kv_len), static_cast<abi::i32>(at_.kv_offset)};
  const std::int64_t shift = shift_;
  const std::int64_t size = size_;
  std::uint64_t* const seen = seen_.data();
  runs_.resize(static_cast<std::size_t>(count));
  abi::KeyRun* next = runs_.data();
  for (std::int64_t i = 0; i < count; ++i) {
    const abi::KeyRun run = abi::keys_named(entry(i), shift, size, keys);
    if (run.first == run.end) continue;
    const auto first = static_cast<std::uint32_t>(run.first);
    if ((seen[first / 64] >> first % 64 & 1) != 0) continue;
    seen[first / 64] |= std::uint64_t{1} << first % 64;
    *next++ = run;
  }
  runs_.resize(static_cast<std::size_t>(next - runs_.data()));
  for (const abi::KeyRun run : runs_) seen[static_cast<std::uint32_t>(run.first) / 64] = 0;
}

void ListReader::keep_share() {
  spare_runs_.clear();
  for (const abi::KeyRun run : runs_) {
    for (abi::i32 first = run.first; first < run.end;) {
      const abi::i32 tile = first / tile_columns;
      const auto end = static_cast<abi::i32>(std::min<std::int64_t>((tile + std::int64_t{1}) * tile_columns, run.end));
      if (tile % share_.count == share_.index) spare_runs_.push_back({first, end});
      first = end;
    }
  }
  std::swap(runs_, spare_runs_);
}

}  // namespace maskl::cpu
