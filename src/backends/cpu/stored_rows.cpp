#include "backends/cpu/stored_rows.hpp"

#include <algorithm>
#include <cstddef>
#include <limits>
#include <optional>
#include <span>

namespace maskl::cpu {
namespace {

void prefetch(std::span<const void* const> rows, int bytes) {
  constexpr int line_bytes = 64, to_l2 = 2;
  for (int at = 0; at < bytes; at += line_bytes) {
#pragma GCC unroll 4
    for (const void* row : rows) {
      if (row != nullptr) __builtin_prefetch(static_cast<const std::byte*>(row) + at, 0, to_l2);
    }
  }
}

}  // namespace

RowFinder::RowFinder(const Math& math, const runtime::Rows& rows, DType dtype, int dim, const runtime::PageTable& pages)
    : math_(math),
      rows_(rows),
      pages_(pages),
      format_{dtype, rows.dim_stride, dim},
      element_bytes_(static_cast<int>(size_of(dtype))) {}

void RowFinder::find(std::int64_t b, std::int64_t head, std::int64_t start, const Tokens& tokens,
                     const KeepBits* wanted, const void* absent, StoredRows& found) const {
  const int count = found.count = tokens.count;
  found.bytes = format_.stride == 1 ? format_.dim * element_bytes_ : 0;
  const auto address_of = [&](std::int64_t index) {
    return static_cast<const std::byte*>(rows_.data) + index * element_bytes_;
  };
  if (pages_.data != nullptr) {
    for (int i = 0; i < count; ++i) {
      std::optional<std::int64_t> index;
      if (wanted == nullptr || wanted[i] != 0)
        index = runtime::index_of(rows_, pages_, b, head, start + tokens.each[i]);
      found.each[i] = index ? address_of(*index) : absent;
    }
    return;
  }
  RowPlaces places{address_of(runtime::index_of(rows_, b, head, start)), rows_.row_stride * element_bytes_,
                   std::numeric_limits<std::uint32_t>::max(), absent};
  if (rows_.order == nullptr) return math_.locate(places, tokens.each.data(), wanted, count, found.each.data());

  const abi::RowOrder& order = rows_.order->rows;
  const std::int32_t* const table =
      order.tokens + first_entry_of(order, static_cast<abi::i32>(b), static_cast<abi::i32>(head));
  places.count = static_cast<std::uint32_t>(order.len);
  tokens.for_each_run([&](std::int64_t slot, int place, int length) {
    math_.locate(places, table + slot, wanted != nullptr ? wanted + place : nullptr, length, &found.each[place]);
  });
}

void Prefetcher::fetch(int rows) {
  while (rows > 0 && next_ < upcoming_.size()) {
    const StoredRows* const stored = upcoming_[next_];
    const int count = stored != nullptr ? std::min(stored->count - row_, rows) : 0;
    if (count == 0) {
      ++next_;
      row_ = 0;
    } else {
      prefetch(std::span(stored->each).subspan(row_, count), stored->bytes);
      row_ += count;
      rows -= count;
    }
  }
}

}  // namespace maskl::cpu
