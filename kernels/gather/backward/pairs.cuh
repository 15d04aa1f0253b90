// One step of backward over lists: 16 gathered rows by 64 keys, of which each warp takes 16. Whichever side stays in a
// block sums its gradients in registers, and the other adds them to memory at each step.
#pragma once

#include "abi/key_major.h"
#include "attention/backward/differentiate.cuh"
#include "gather/backward/sums.cuh"
#include "gather/finder.cuh"
#include "portable/products.cuh"

namespace maskl::device {

constexpr i32 list_backward_warps = list_tile_keys / chunk_keys;

/// Whether the mask keeps a pair, as one of a list's or else of the remainder's.
template <class Lists>
MASKL_INLINE bool keeps_in(const typename Lists::Data& mask, const Context& c, bool is_listed, i32 q, i32 kv) {
  return Lists::has_others && !is_listed ? Lists::keeps_other(mask, c, q, kv) : Lists::keeps_listed(mask, c, q, kv);
}

/// Takes a thread's pairs one by one, and adds to the gradients of the score's parameters.
template <class Config, class Score>
class PairGradients {
 public:
  MASKL_INLINE PairGradients(const ListBackwardArguments& args, const typename Score::Data& score, const KeyList& list)
      : args_(args), score_(score), list_(list) {}

  /// Turns a product into its weight, and that weight's gradient into the score's.
  MASKL_INLINE void differentiate(const RowStatistics& row, i32 kv, bool is_kept, float& product, float& gradient) {
    const Context c = context_of(args_.plan.batch, list_.b, row.head, list_.sequence);
    const i32 q = row.position;
    const auto head = Score::head(score_, c);
    const auto score = Score::derive(score_, c, head, Score::query(score_, c, head, q), Score::key(score_, c, head, kv),
                                     kv - q, product * args_.scale);
    const float bits = Score::is_identity ? fmaf(product, args_.scale * log2_e, row.shift)
                                          : fmaf(score.value + row.shift, log2_e, row.residue);
    const float weight = is_kept ? fast_exp2(bits) : 0;
    const DropoutPattern<Config::dropout> pattern(args_.dropout, c);
    const float factor =
        dropout_factor<Config::dropout>(args_.dropout, pattern.keeps(pattern.query(q), pattern.key(kv)));
    const float d_weight = gradient * factor - row.delta;
    product = weight * factor;
    gradient = weighted(weight, d_weight * score.by_score);
    if (Config::is_exact && args_.dq.data == nullptr) return;
#pragma unroll(Score::is_large ? 1 : 16)
    for (i32 read = 0; read < Score::reads; ++read) {
      runs_[read].add(parameter_sums_of<Config>(args_), score.of[read].gradient,
                      weighted(weight, d_weight * score.of[read].by_read));
    }
  }

  /// Called by the whole warp.
  MASKL_INLINE void finish() {
#pragma unroll(Score::is_large ? 1 : 16)
    for (i32 read = 0; read < Score::reads; ++read) runs_[read].finish(parameter_sums_of<Config>(args_));
  }

 private:
  const ListBackwardArguments& args_;
  const typename Score::Data& score_;
  const KeyList& list_;
  GradientRun runs_[Score::reads > 0 ? Score::reads : 1];
};

/// Tiles are filled with zeros to a width that the warps can share out.
template <class Config, i32 rows>
struct TilePair {
  SharedTile<typename Config::Element, rows, round_up(Config::head_dim, list_tile_keys)> wide;     ///< Q or K.
  SharedTile<typename Config::Element, rows, round_up(Config::value_dim, list_tile_keys)> narrow;  ///< dO or V.
};

template <class Config>
struct PairStorage {
  TilePair<Config, list_tile_keys> keys;
  TilePair<Config, warp_rows> rows[Config::stages];
  RowStatistics statistics[Config::stages + 1][warp_rows];  ///< A step's are read until the next one has begun.
  SharedTile<typename Config::Element, list_tile_keys, warp_rows> d_scores[least(Config::stages, 2)];
};

/// A thread's two keys.
struct ThreadKeys {
  i32 positions[2];
  i32 indices[2];  ///< In dK's and dV's sums. Negative for a key that does not exist, or that no row keeps.
  bool is_listed;
};

template <class Config, class Lists, class Score>
class PairStep {
  using Element = typename Config::Element;
  using Shared = PairStorage<Config>;
  static constexpr i32 warp_columns = round_up(Config::head_dim, list_tile_keys) / list_backward_warps;

 public:
  using Pairs = float[1][chunk_keys / 2];
  using QuerySums = float[1][warp_columns / 2];

  MASKL_INLINE PairStep(const ListBackwardArguments& args, const typename Lists::Data& mask,
                        const typename Score::Data& score, Shared& shared, const KeyList& list)
      : args_(args), mask_(mask), score_(score), shared_(shared), list_(list), warp_(warp_index()) {}

  /// Which of a step's rows this lane copies.
  MASKL_INLINE i32 my_row() const { return warp_ * (warp_rows / list_backward_warps) + row_of_lane(); }

  MASKL_INLINE void copy_row(u32 step, ListRow row, bool exists) const {
    constexpr i32 rows = warp_rows / list_backward_warps;
    const Corner at = row.corner(args_.plan, list_);
    auto& tiles = shared_.rows[step % Config::stages];
    const auto from = [&](const Strided& tensor) {
      return [source = SourceRow<Element>{row_of<Element>(tensor, at, 0), exists}](i32) { return source; };
    };
    copy_rows<rows>(tiles.wide, warp_ * rows, Config::head_dim, from(args_.q));
    copy_rows<rows>(tiles.narrow, warp_ * rows, Config::value_dim, from(args_.d_out));
    const i32 first = lane_index() % lanes_per_row * (chunk_bytes / sizeof(float));
    if (first * sizeof(float) < sizeof(RowStatistics)) {
      copy_chunk(reinterpret_cast<float*>(statistics_of(step) + my_row()) + first,
                 reinterpret_cast<const float*>(args_.statistics + index_in(args_.dq, at)) + first, exists);
    }
  }

  /// `mine` is as a FoundKeys', and `key` is its row in the sequence.
  MASKL_INLINE ThreadKeys copy_keys(const Element* mine, i32 key, bool is_listed) const {
    copy_rows<chunk_keys>(shared_.keys.wide, warp_ * chunk_keys, Config::head_dim, rows_found(mine));
    copy_rows<chunk_keys>(shared_.keys.narrow, warp_ * chunk_keys, Config::value_dim, rows_found(mine, chunk_keys));
    const Batch& batch = args_.plan.batch;
    const Corner at = corner_of(batch.kv, list_.sequence.kv, list_.b, kv_head_of(batch, list_), key);
    ThreadKeys keys{.is_listed = is_listed};
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      keys.positions[which] = list_.sequence.kv.offset + __shfl_sync(all_lanes, key, row_in_warp(which));
      keys.indices[which] = __shfl_sync(all_lanes, mine != nullptr ? index_in(args_.dk, at) : -1, row_in_warp(which));
    }
    return keys;
  }

  /// The warp's weights and the gradients of its scores, keys by rows. The latter also go to shared memory.
  MASKL_INLINE void differentiate(u32 step, const ThreadKeys& keys, Pairs& weights, Pairs& d_scores) const {
    const auto& rows = shared_.rows[step % Config::stages];
    clear(weights);
    clear(d_scores);
    add_product<Element, round_up(Config::head_dim, product_depth)>(
        weights, rows_of(shared_.keys.wide, warp_ * chunk_keys), rows_of(rows.wide, 0));
    add_product<Element, round_up(Config::value_dim, product_depth)>(
        d_scores, rows_of(shared_.keys.narrow, warp_ * chunk_keys), rows_of(rows.narrow, 0));

    PairGradients<Config, Score> gradients(args_, score_, list_);
    constexpr i32 at_once = Score::reads > 0 || Score::is_long ? 2 : 4;
#pragma unroll 1
    for (i32 first = 0; first < 4; first += at_once) {
#pragma unroll
      for (i32 bit = 0; bit < at_once; ++bit) {
        const RowStatistics row = statistics_of(step)[column_of_bit(first + bit)];
#pragma unroll
        for (i32 which = 0; which < 2; ++which) {
          const i32 i = accumulator_of(which, bit);
          const Context c = context_of(args_.plan.batch, list_.b, row.head, list_.sequence);
          const i32 kv = keys.positions[which];
          const bool is_kept = (row.number != 0) & (keys.indices[which] >= 0) &
                               keeps_in<Lists>(mask_, c, keys.is_listed, row.position, kv);
          gradients.differentiate(row, kv, is_kept, weights[0][i], d_scores[0][i]);
        }
      }
      if constexpr (at_once < 4) rotate<2 * at_once>(weights[0]), rotate<2 * at_once>(d_scores[0]);
    }
    gradients.finish();
#pragma unroll
    for (i32 i = 0; i < chunk_keys / 2; i += 2) {
      const i32 key = warp_ * chunk_keys + row_in_warp(row_of_accumulator(i));
      store_two(&d_scores_of(step).at[key][column_of_bit(bit_of_accumulator(i))], {d_scores[0][i], d_scores[0][i + 1]});
    }
  }

  /// Once every warp has differentiated the step. Each takes some of the columns.
  MASKL_INLINE void add_dq(u32 step, QuerySums& dq) const {
    add_product<Element, list_tile_keys>(dq, columns_of(d_scores_of(step), 0),
                                         columns_of(shared_.keys.wide, warp_ * warp_columns));
  }
  MASKL_INLINE void flush_dq(u32 step, const QuerySums& dq) const {
    const RowStatistics* rows = statistics_of(step);
    add_to_rows<Config, Config::head_dim>(args_.dq, {rows[row_in_warp(0)].number - 1, rows[row_in_warp(1)].number - 1},
                                          warp_ * warp_columns, dq[0]);
  }

 private:
  MASKL_INLINE RowStatistics* statistics_of(u32 step) const { return shared_.statistics[step % (Config::stages + 1)]; }
  MASKL_INLINE auto& d_scores_of(u32 step) const { return shared_.d_scores[step % least(Config::stages, 2)]; }

  const ListBackwardArguments& args_;
  const typename Lists::Data& mask_;
  const typename Score::Data& score_;
  Shared& shared_;
  const KeyList& list_;
  const i32 warp_;
};

}  // namespace maskl::device
