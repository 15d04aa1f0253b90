#include "backends/cpu/listed_gradients.hpp"

#include <algorithm>

namespace maskl::cpu {

ListedKeySums::ListedKeySums(const Pass& call) : call_(call) {
  for (abi::i32 b = 0; b < call.batch.sequences; ++b) {
    first_keys_.push_back(first_keys_.back() + abi::sequence_of(call.batch, b).kv.len);
  }
  const auto keys = static_cast<std::size_t>(first_keys_.back() * call.batch.kv_heads);
  dk_.resize(keys * call.kernel_key.head_dim);
  dv_.resize(keys * call.kernel_key.value_dim);
}

ListedSweeper::ListedSweeper(const Pass& call, TileGradient& tile)
    : call_(call), tile_(tile), reader_(call), dq_(static_cast<std::size_t>(tile_rows) * call.kernel_key.head_dim) {
  ones_.fill(1);
}

void ListedSweeper::add_weights(const Item& item, double* totals) {
  tile_.point_at(item.row.b, item.h);
  reader_.for_each_group(item, [&](const Queries& group) {
    tile_.load_queries(group);
    reader_.for_each_tile(
        [&](const Tokens& keys, TileMask mask) { tile_.add_weights(keys, mask, totals + group.first % tile_rows); });
  });
}

const float* ListedSweeper::sweep_row(const Item& item, std::int64_t share) {
  const int dim = call_.kernel_key.head_dim;
  std::ranges::fill(dq_, 0);
  tile_.point_at(item.row.b, item.h);
  reader_.for_each_group(item, [&](const Queries& group) {
    tile_.load_queries(group);
    reader_.for_each_tile([&](const Tokens& keys, TileMask mask) {
      if (!tile_.differentiate(keys, mask, share)) return;
      for (int row = 0; row < group.count; row += panel_rows) {
        call_.math.by_row.gather(tile_.keys(), tile_.d_scores() + start_in_panels(row, tile_columns), ones_.data(),
                                 std::min(panel_rows, group.count - row), &dq_[(group.first % tile_rows + row) * dim]);
      }
    });
  });
  return dq_.data();
}

void ListedSweeper::sweep_keys(std::int64_t b, std::int64_t kv_head, KeyShare share, ListedKeySums& sums) {
  const auto add_group = [&](const Queries& group) {
    tile_.load_queries(group);
    reader_.for_each_tile([&](const Tokens& keys, TileMask mask) {
      if (!tile_.differentiate(keys, mask)) return;
      scatter(tile_.d_out(), tile_.transposed_weights(), keys, sums.dv(b, kv_head, 0));
      scatter(tile_.queries(), tile_.transposed_d_scores(), keys, sums.dk(b, kv_head, 0));
    });
  };
  const std::int64_t heads = call_.batch.heads / call_.batch.kv_heads;
  for (std::int64_t h = kv_head * heads; h < (kv_head + 1) * heads; ++h) {
    const std::int64_t q_len = tile_.point_at(b, h).q_len;
    for (std::int64_t row = 0; row * tile_rows < q_len; ++row) reader_.for_each_group({{b, row}, h}, add_group, share);
  }
}

void ListedSweeper::scatter(Vectors rows, const float* weights, const Tokens& keys, float* sums) const {
  for (int key = 0; key < keys.count; ++key) {
    if (!tile_.is_kept(key)) continue;
    call_.math.by_row.gather(rows, weights + start_in_panels(key, tile_rows), ones_.data(), 1,
                             sums + std::int64_t{keys.each[key]} * rows.dim);
  }
}

}  // namespace maskl::cpu
