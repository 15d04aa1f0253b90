// Brings a tile's rows from a tensor to the products.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "backends/cpu/stored_rows.hpp"

namespace maskl::cpu {

class TokenReader {
 public:
  TokenReader(const Math& math, const runtime::Rows& rows, DType dtype, int dim, const runtime::PageTable& pages = {});

  /// A key that no row keeps is never read, so stale slots cannot matter. `wanted` is null if all are kept.
  void find(std::int64_t b, std::int64_t head, std::int64_t start, const Tokens& tokens, const KeepBits* wanted,
            StoredRows& found) const {
    finder_.find(b, head, start, tokens, wanted, in_place_ ? zeros() : nullptr, found);
  }

  /// Rows that already have the form stay in place, and the result refers to `stored`. Copies last until the same form
  /// is asked for again.
  Vectors floats(const StoredRows& stored);
  Vectors pairs(const StoredRows& stored);
  Vectors read(const StoredRows& stored, Method method) {
    return method == Method::by_pairs ? pairs(stored) : floats(stored);
  }

  const float* zeros() const { return floats_.get() + tile_columns * dim_; }

 private:
  using Each = std::array<const void*, tile_columns>;

  Vectors point_at(const float* copies, int dim, const StoredRows& stored, Each& each) const;

  const Math& math_;
  RowFinder finder_;
  int dim_;
  bool in_place_;
  Buffer floats_;
  std::vector<float> pairs_;
  Each each_of_floats_{};
  Each each_of_pairs_{};
};

/// Lays out queries as the products of their method take them: the part of each from element `first` on, of `dim` in
/// all.
void lay_out(const Math& math, Method method, Vectors parts, int first, int dim, float* queries);

}  // namespace maskl::cpu
