// The score and dropout, for a thread's two rows, which may be of any sequences and heads.
#pragma once

#include "attention/dropout_pattern.cuh"
#include "attention/softmax.cuh"

namespace maskl::device {

struct DecodeRow {
  Context c;
  i32 position;
};

/// Holds what of the score depends on the rows alone. row_at(which) gives a DecodeRow, and `first_key` counts from the
/// start of each row's sequence.
template <class Score>
class DecodeScores {
 public:
  MASKL_INLINE void open(const typename Score::Data& data, i32 which, const DecodeRow& row) {
    heads_[which] = Score::head(data, row.c);
    queries_[which] = Score::query(data, row.c, heads_[which], row.position);
  }

  /// Turns products into scores, in the unit of unit_of_scores().
  template <i32 count, class RowAt>
  MASKL_INLINE void apply(const typename Score::Data& data, RowAt row_at, i32 first_key, float scale,
                          float (&scores)[count]) const {
    if constexpr (Score::is_identity) {
      if (!(scale > 0)) scale_rows(scores, {scale, scale});
    } else {
#pragma unroll
      for (i32 i = 0; i < count; ++i) {
        const i32 which = row_of_accumulator(i);
        const DecodeRow row = row_at(which);
        const i32 kv = row.c.sequence.kv.offset + first_key + column_of_bit(bit_of_accumulator(i));
        scores[i] = Score::pair(data, row.c, heads_[which], queries_[which], Score::key(data, row.c, heads_[which], kv),
                                kv - row.position, scores[i] * scale);
      }
    }
  }

 private:
  typename Score::Head heads_[2];
  typename Score::Query queries_[2];
};

template <i32 count, class RowAt>
MASKL_INLINE void drop_weights(const Dropout& dropout, RowAt row_at, i32 first_key, float (&weights)[count]) {
#pragma unroll
  for (i32 which = 0; which < 2; ++which) {
    const DecodeRow row = row_at(which);
    const DropoutPattern<true> pattern(dropout, row.c);
    const u32 query_word = pattern.query(row.position);
#pragma unroll
    for (i32 bit = 0; bit < count / 2; ++bit) {
      const u32 key_word = pattern.key(row.c.sequence.kv.offset + first_key + column_of_bit(bit));
      if (!pattern.keeps(query_word, key_word)) weights[accumulator_of(which, bit)] = 0;
    }
  }
}

}  // namespace maskl::device
