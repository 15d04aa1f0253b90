// The decoding kernel, for sequences of a few queries. Reading keys and values is all its cost, so a block keeps many
// copies in flight, reads each key once for all the rows of its head, and never reads a key that no row keeps.
#pragma once

#include "decode/mma.cuh"
#include "decode/work.cuh"
#include "dropout_pattern.cuh"
#include "softmax.cuh"

namespace maskl::device {

/// Attends up to 64 rows of one key head to one segment's tiles, half a tile at a step.
template <class Config, class Mask, class Score>
class DecodePass {
  using Element = typename Config::Element;
  using Stored = typename Config::Stored;
  static constexpr bool is_fp8 = is_same<Stored, E4M3>;
  static constexpr i32 chunk_keys = 16;
  static constexpr i32 step_keys = decode_warps * chunk_keys;
  static constexpr i32 steps_per_tile = tile_keys / step_keys;
  static constexpr i32 row_chunks = Config::head_dim * sizeof(Stored) / chunk_bytes;
  /// One chunk of padding puts eight rows in different banks.
  static constexpr i32 pitch = (row_chunks + 1) * chunk_bytes;

 public:
  static constexpr i32 most_rows = decode_warps * warp_rows;

  struct Stage {
    char k[step_keys * pitch];
    char v[step_keys * pitch];
    unsigned short keepers[decode_warps][step_keys];  ///< For each block of 16 rows and each key: which rows keep it.
    alignas(16) i32 first_key;
  };

  MASKL_INLINE DecodePass(const DecodeArguments& args, const typename Mask::Data& mask,
                          const typename Score::Data& score, Stage* stages, i32 b, const Sequence& sequence,
                          i32 kv_head, i32 first_row)
      : args_(args),
        mask_(mask),
        score_(score),
        stages_(stages),
        b_(b),
        sequence_(sequence),
        kv_head_(kv_head),
        rows_(args.batch, sequence),
        first_row_(first_row),
        warp_(warp_index()),
        row_block_(warp_ / rows_.slices),
        scale_(args.scale * value_for(args.k_scale, kv_head)) {}

  MASKL_INLINE void run(const DecodeTile* tiles, i32 count, i32 segment) {
    const i32 steps = count * steps_per_tile;
    load_queries();
    softmax_.reset();
#pragma unroll 1
    for (i32 step = 1 - Config::stages; step < steps; ++step) {
      if (step >= 0) wait_for_copies<Config::stages - 2>();
      // Everyone's copies for this step have landed, and everyone has left the stage that is filled next.
      __syncthreads();
      const i32 ahead = step + Config::stages - 1;
      if (ahead < steps) start_step(tiles[ahead / steps_per_tile], ahead);
      commit_copies();
      if (step < 0) continue;
#pragma unroll 1
      for (i32 chunk = warp_ % rows_.slices; chunk < decode_warps; chunk += rows_.slices) {
        attend(stages_[step % Config::stages], chunk * chunk_keys);
      }
    }
    store_partials(segment);
  }

 private:
  MASKL_INLINE i32 my_row(i32 which) const { return first_row_ + row_block_ * warp_rows + row_in_warp(which); }
  MASKL_INLINE Context context_for(i32 row) const {
    return context_of(args_.batch, b_, kv_head_ * rows_.group + row % rows_.group, sequence_);
  }

  /// Spare rows repeat the last one. A thread's four e4m3 keys are neighbours, so its queries are read to match.
  MASKL_INLINE void load_queries() {
    const i32 outer = args_.batch.q.starts != nullptr ? 0 : b_;
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const i32 row = min(my_row(which), rows_.count - 1);
      const Context c = context_for(row);
      const u32* pairs =
          reinterpret_cast<const u32*>(row_of<Element>(args_.q, outer, c.h, sequence_.q.start + row / rows_.group));
#pragma unroll
      for (i32 i = 0; i < Config::head_dim / 8; ++i) {
        const i32 pair = is_fp8 ? 2 * (lane_index() % 4) + i % 2 : lane_index() % 4 + 4 * (i % 2);
        queries_[2 * i + which] = __ldg(pairs + i / 2 * 8 + pair);
      }
      heads_[which] = c.h;
      score_heads_[which] = Score::head(score_, c);
      score_queries_[which] = Score::query(score_, c, score_heads_[which], sequence_.q.offset + row / rows_.group);
    }
  }

  /// Which of this pass's rows keep a key. The two half-warps have the same keys, and share out the rows.
  MASKL_INLINE u64 keepers_of(i32 key) const {
    const i32 alike = Mask::uses_head ? 1 : rows_.group;
    const i32 end = min(first_row_ + most_rows, rows_.count);
    u64 keepers = 0;
    for (i32 row = (first_row_ / alike + lane_index() / chunk_keys) * alike; row < end; row += 2 * alike) {
      const Context c = context_for(row);
      const auto head = Mask::head(mask_, c);
      const auto query = Mask::query(mask_, c, head, sequence_.q.offset + row / rows_.group);
      if (Mask::pair(mask_, c, head, query, Mask::key(mask_, c, head, sequence_.kv.offset + key))) {
        const i32 from = max(row, first_row_);
        keepers |= ~0ULL >> (64 - (min(row + alike, end) - from)) << (from - first_row_);
      }
    }
    return keepers | __shfl_xor_sync(all_lanes, keepers, chunk_keys);
  }

  /// Null for a page out of range.
  MASKL_INLINE const char* address_of(const Strided& tensor, i32 key) const {
    i32 outer = args_.batch.kv.starts != nullptr ? 0 : b_;
    i32 row = sequence_.kv.start + key;
    if constexpr (Config::paged) {
      const Pages& pages = args_.pages;
      const u32 page = static_cast<u32>(key) / pages.page_size;
      outer = __ldg(pages.data + b_ * pages.sequence_stride + page * pages.page_stride);
      row = key - page * pages.page_size;
      if (static_cast<u32>(outer) >= pages.page_count) return nullptr;
    }
    return reinterpret_cast<const char*>(row_of<Stored>(tensor, outer, kv_head_, row));
  }

  /// Each warp masks and copies 16 keys. Its first half finds them in K, and its second half in V.
  MASKL_INLINE void start_step(DecodeTile tile, i32 step) {
    Stage& stage = stages_[step % Config::stages];
    const i32 first_key = tile.key_and_full / tile_keys * tile_keys + step % steps_per_tile * step_keys;
    const i32 slot = warp_ * chunk_keys + lane_index() % chunk_keys;
    const i32 key = first_key + slot;
    u64 keepers = Mask::keeps_all || tile.key_and_full % 2 != 0 ? ~0ULL : keepers_of(min(key, sequence_.kv.len - 1));
    if (key >= sequence_.kv.len) keepers = 0;
    const bool finds_keys = lane_index() < chunk_keys;
    const char* mine = keepers != 0 ? address_of(finds_keys ? args_.k : args_.v, key) : nullptr;
#pragma unroll
    for (i32 i = 0; i < decode_warps / 2; ++i) {
      const i32 block = 2 * i + (finds_keys ? 0 : 1);
      stage.keepers[block][slot] = static_cast<unsigned short>(keepers >> (block * warp_rows));
    }
    if (threadIdx.x == 0) stage.first_key = first_key;

    const i32 offset = lane_index() % row_chunks * chunk_bytes;
#pragma unroll
    for (i32 i = 0; i < row_chunks; ++i) {
      constexpr i32 rows_at_once = warp_size / row_chunks;
      const i32 finder = i * rows_at_once + lane_index() / row_chunks;
      const auto* from = reinterpret_cast<const char*>(__shfl_sync(all_lanes, reinterpret_cast<u64>(mine), finder));
      const u32 buffer = shared_address(i < row_chunks / 2 ? stage.k : stage.v);
      copy_chunk(buffer + (warp_ * chunk_keys + finder % chunk_keys) * pitch + offset, from, offset, args_.q.data);
    }
  }

  MASKL_INLINE void attend(const Stage& stage, i32 first_slot) {
    const u32* keepers = reinterpret_cast<const u32*>(&stage.keepers[row_block_][first_slot]) + lane_index() % 4;
    const u32 near = keepers[0];
    const u32 far = keepers[4];
    if (!__any_sync(all_lanes, (near | far) != 0)) return;
    PairBits bits;
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const u32 spread = (near >> row_in_warp(which) & 0x10001) | (far >> row_in_warp(which) & 0x10001) << 2;
      bits.rows[which] = spread | spread >> 15;
    }

    float scores[8] = {};
    multiply_keys(shared_address(stage.k) + first_slot * pitch, scores);
    apply_score(stage.first_key + first_slot, scores);
    drop_masked(scores, bits);
    float factors[2];
    if (softmax_.absorb(scores, unit_of_scores<Score>(scale_) * log2_e, factors)) scale_rows(out_, factors);
    if constexpr (Config::dropout) apply_dropout(stage.first_key + first_slot, scores);
    u32 weights[4];
    pack_weights<Element>(scores, weights);
    multiply_values(shared_address(stage.v) + first_slot * pitch, weights);
  }

  MASKL_INLINE void multiply_keys(u32 keys, float (&scores)[8]) const {
    const u32 mine = keys + (lane_index() / 16 * 8 + lane_index() % 8) * pitch + lane_index() / 8 % 2 * chunk_bytes;
#pragma unroll
    for (i32 pair = 0; pair < row_chunks / 2; ++pair) {
      u32 loaded[4];
      load_matrices(mine + 2 * pair * chunk_bytes, loaded);
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        if constexpr (is_fp8) {
          multiply_add<Element>(&scores[i / 2 * 4], &queries_[4 * (2 * pair + i % 2)], widen<Element>(loaded[i]),
                                widen<Element>(loaded[i] >> 16));
        } else if (i % 2 == 0) {
          multiply_add<Element>(&scores[i / 2 * 4], &queries_[4 * pair], loaded[i], loaded[i + 1]);
        }
      }
    }
  }

  /// With e4m3, a chunk's even dims go to one block of accumulators and its odd dims to the next.
  MASKL_INLINE void multiply_values(u32 values, const u32 (&weights)[4]) {
    const u32 mine = values + lane_index() % 16 * pitch + lane_index() / 16 * chunk_bytes;
#pragma unroll
    for (i32 pair = 0; pair < row_chunks / 2; ++pair) {
      u32 loaded[4];
      load_matrices_transposed(mine + 2 * pair * chunk_bytes, loaded);
#pragma unroll
      for (i32 i = 0; i < 4; ++i) {
        if constexpr (is_fp8) {
          const auto parity = [&](u32 bytes) {
            return widen<Element>(__byte_perm(bytes, 0, i % 2 == 0 ? 0x20 : 0x31));
          };
          multiply_add<Element>(&out_[4 * (4 * pair + i)], weights, parity(loaded[i / 2 * 2]),
                                parity(loaded[i / 2 * 2 + 1]));
        } else if (i % 2 == 0) {
          multiply_add<Element>(&out_[4 * (2 * pair + i / 2)], weights, loaded[i], loaded[i + 1]);
        }
      }
    }
  }

  MASKL_INLINE void apply_score(i32 first_key, float (&scores)[8]) const {
    if constexpr (Score::is_identity) {
      if (!(scale_ > 0)) scale_rows(scores, {scale_, scale_});
    } else {
#pragma unroll
      for (i32 i = 0; i < 8; ++i) {
        const i32 row = row_of_accumulator(i);
        const Context c = context_of(args_.batch, b_, heads_[row], sequence_);
        const i32 kv = sequence_.kv.offset + first_key + column_of_bit(bit_of_accumulator(i));
        scores[i] = Score::pair(score_, c, score_heads_[row], score_queries_[row],
                                Score::key(score_, c, score_heads_[row], kv), scores[i] * scale_);
      }
    }
  }

  MASKL_INLINE void apply_dropout(i32 first_key, float (&weights)[8]) const {
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const DropoutPattern<true> pattern(args_.dropout, context_of(args_.batch, b_, heads_[which], sequence_));
      pattern.drop(weights, which, sequence_.q.offset + my_row(which) / rows_.group, sequence_.kv.offset + first_key);
    }
  }

  MASKL_INLINE void store_partials(i32 segment) const {
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const float total = sum_over_row(softmax_.sums[which]);
      if (my_row(which) >= rows_.count) continue;
      const i64 partial = rows_.partial(args_, segment, kv_head_, warp_ % rows_.slices, my_row(which));
      if (lane_index() % 4 == 0)
        args_.partial_weights[partial] = {softmax_.reference[which] * unit_of_scores<Score>(scale_), total};
      float2* pairs = reinterpret_cast<float2*>(args_.partial_values + partial * Config::head_dim);
#pragma unroll
      for (i32 block = 0; block < Config::head_dim / 8; ++block) {
        if constexpr (is_fp8) {
          const i32 i = block / 2 * 8 + 2 * which + block % 2;
          pairs[block / 2 * 8 + 2 * (lane_index() % 4) + block % 2] = {out_[i], out_[i + 4]};
        } else {
          pairs[4 * block + lane_index() % 4] = {out_[4 * block + 2 * which], out_[4 * block + 2 * which + 1]};
        }
      }
    }
  }

  const DecodeArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  Stage* const stages_;
  const i32 b_;
  const Sequence sequence_;
  const i32 kv_head_;
  const DecodeRows rows_;
  const i32 first_row_;
  const i32 warp_;
  const i32 row_block_;
  const float scale_;

  i32 heads_[2];
  typename Score::Head score_heads_[2];
  typename Score::Query score_queries_[2];
  OnlineSoftmax softmax_;
  u32 queries_[Config::head_dim / 4];
  float out_[Config::head_dim / 2] = {};
};

/// One block for each part and key head. Neighbouring blocks read the heads of the same pages at the same time.
template <class Config, class Mask, class Score>
MASKL_INLINE void decode_kernel(const DecodeArguments& args, const typename Mask::Data& mask,
                                const typename Score::Data& score) {
  using Pass = DecodePass<Config, Mask, Score>;
  static_assert(Config::stages * sizeof(typename Pass::Stage) <= Config::shared_bytes);
  extern __shared__ __align__(16) char memory[];
  let_next_kernel_start();

  const i32 kv_head = static_cast<i32>(blockIdx.x) % args.batch.kv_heads;
  const i32 part = static_cast<i32>(blockIdx.x) / args.batch.kv_heads % args.parts;
  const i32 alone = static_cast<i32>(blockIdx.x) / args.batch.kv_heads / args.parts;
  const i32* before = args.list.tiles_before;
  const Split split = split_of(args, alone);
  i32 begin = split.origin + part * split.tiles_per_part;
  const i32 end = min(begin + split.tiles_per_part, before[args.batch_invariant ? alone + 1 : args.batch.sequences]);
  while (begin < end) {
    const i32 b = args.list.tiles[begin].b;
    const i32 count = min(before[b + 1], end) - begin;
    const Sequence sequence = sequence_of(args.batch, b);
    // The caller may have changed the lengths since planning, and only this many rows have room.
    const i32 rows = sequence.q.len <= max_decode_queries ? DecodeRows(args.batch, sequence).count : 0;
    for (i32 first_row = 0; first_row < rows; first_row += Pass::most_rows) {
      Pass(args, mask, score, reinterpret_cast<typename Pass::Stage*>(memory), b, sequence, kv_head, first_row)
          .run(args.list.tiles + begin, count, split_of(args, b).first_segment + part);
    }
    begin += count;
  }
}

}  // namespace maskl::device
