// Attends the rows of a whole team to its shared prefix, so that each key is read once for all of them.
#pragma once

#include "attention/forward_rows.cuh"
#include "decode/partials.cuh"
#include "decode/scores.cuh"
#include "decode/stage.cuh"

namespace maskl::device {

/// One segment of one key head. Each warp has 16 rows and takes every key, and each row has the mask, the score and the
/// positions of its own sequence.
///
/// The plan only guessed that the members' pages are the same, and from a table that need not be this call's. So they
/// are compared here, and a tile on which they differ is read for each member alone.
template <class Config, class Mask, class Score>
class TeamPass {
  using Stage = DecodeStage<Config>;
  using Queries = DecodeQueries<Config, Config::parks_queries>;
  static constexpr i32 threads = Config::warps * warp_size;
  static constexpr i32 everyone = -1;
  static constexpr i32 held_registers =
      Stage::Values::columns / 2 + (Queries::is_in_registers ? Queries::depth / 4 : 0);
  static constexpr i32 spare_registers = least(65536 / (threads * Config::resident_blocks), 255) - held_registers;
  /// That are scored at once.
  static constexpr i32 chunk_keys = least(
      Stage::keys, Score::is_long || Config::dropout || spare_registers < 110 ? 16 : (spare_registers < 130 ? 32 : 64));

 public:
  MASKL_INLINE TeamPass(const DecodeArguments& args, const typename Mask::Data& mask, const typename Score::Data& score,
                        DecodeStorage<Config>& shared, i32 index, i32 kv_head)
      : args_(args),
        mask_(mask),
        score_(score),
        shared_(shared),
        index_(index),
        team_(args.teams.teams[index]),
        kv_head_(kv_head),
        warp_(warp_index()) {}

  /// `begin` is in the teams' list.
  MASKL_INLINE void run(const Split& split, i32 part, i32 begin, i32 count) {
    const i32* before = args_.teams.list.tiles_before + index_;
    const PartialPlaces places = places_of_team(args_, split, index_, team_, kv_head_);
    // Rotated so, teams with one prefix reach each of its tiles at the same time, and all but one find it in L2.
    const i32 rotated = begin - split.start_of_part(places.first_part);
    Queries queries = shared_.queries();
    __syncthreads();
    if (threadIdx.x == 0) shared_.destination = {places.first + (part - places.first_part), places.per_row};
    open_rows(queries);
    softmax_.reset();
#pragma unroll 1
    for (i32 done = 0; done < count; done += warp_size) {
      const i32 tiles = min(count - done, warp_size);
      const u32 place = rotated + done + min(lane_index(), tiles - 1);
      my_tile_ = args_.teams.list.tiles[before[0] + place % (before[1] - before[0])].key_and_full;
      const u32 disputed = find_disputed(tiles);
#pragma unroll 1
      for (i32 member = everyone; member < (disputed != 0 ? uniform(team_.members) : 0); ++member) {
        // A weight of zero would not keep one member's NaN from the others, so their sums wait in memory.
        clear(out_);
        if (done > 0 || member != everyone)
          exchange_values(everyone, [](float* at, float& low, float& high) { low = at[0], high = at[1]; });
        attend_tiles(queries, member, member == everyone ? low_bits(tiles) & ~disputed : disputed);
        if constexpr (!Mask::keeps_all) report_non_finite(args_.results, out_[0]);
        exchange_values(member, [](float* at, float& low, float& high) { store_two(at, {low, high}); });
      }
    }
    store_weights();
  }

 private:
  MASKL_INLINE i32 group() const { return args_.batch.heads / args_.batch.kv_heads; }
  MASKL_INLINE i32 member_rows() const { return team_.queries * group(); }
  MASKL_INLINE i32 my_row(i32 which) const { return warp_ * warp_rows + row_in_warp(which); }
  MASKL_INLINE i32 sequence_of_member(i32 member) const {
    return args_.teams.seated[team_.first_seat + member * team_.queries];
  }
  MASKL_INLINE bool is_row_of(i32 member, i32 which) const {
    const u32 row = my_row(which) - max(member, 0) * member_rows();
    return row < (member == everyone ? team_.members : 1) * member_rows();
  }
  MASKL_INLINE i64 partial_of(i32 which) const {
    return shared_.destination.first_partial + my_row(which) * shared_.destination.partials_per_row;
  }

  /// Spare rows repeat the last one.
  MASKL_INLINE DecodeRow find_row(i32 which) const {
    const u32 row = min(my_row(which), team_.members * member_rows() - 1);
    const i32 b = args_.teams.seated[team_.first_seat + row / group()];
    const Sequence sequence = sequence_of(args_.batch, b);
    return {context_of(args_.batch, b, kv_head_ * group() + static_cast<i32>(row % group()), sequence),
            sequence.q.offset + static_cast<i32>(row / group() % team_.queries)};
  }

  /// The caller may have changed the lengths since planning.
  MASKL_INLINE const typename Config::Query* query_of(const DecodeRow& row) const {
    const Extent& q = row.c.sequence.q;
    const i32 query = row.position - q.offset;
    const Corner at = query < q.len ? corner_of(args_.batch.q, q, row.c.b, row.c.h, query) : Corner{};
    return row_of<typename Config::Query>(args_.q, at, 0);
  }

  MASKL_INLINE void open_rows(Queries& queries) {
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const DecodeRow& row = rows_[which] = find_row(which);
      queries.open(which, query_of(row), !is_row_of(everyone, which));
      scores_.open(score_, which, row);
      const float scale = value_for(args_.q_scale, row.c.b, kv_head_) * value_for(args_.k_scale, row.c.b, kv_head_);
      if constexpr (widens_in_pairs<Config>) queries.scale_by(which, scale);
    }
  }

  /// A bit for each of the first lanes' tiles, which is set if two members have different pages there.
  MASKL_INLINE u32 find_disputed(i32 tiles) const {
    constexpr i32 at_once = 16;
    const Pages& pages = args_.pages;
    const u32 size = pages.page_size;
    const i32 per_tile = ceil_div(tile_keys, size) + (tile_keys % size != 0 ? 1 : 0);
    u32 disputed = 0;
#pragma unroll 1
    for (i32 first = 0; first < team_.members; first += at_once - 1) {
      i32 members[at_once];
#pragma unroll
      for (i32 i = 0; i < at_once; ++i) members[i] = sequence_of_member(min(first + i, team_.members - 1));
#pragma unroll 1
      for (i32 base = warp_ * warp_size; base < tiles * per_tile; base += threads) {
        const u32 task = min(base + lane_index(), tiles * per_tile - 1);
        const u32 first_key = __shfl_sync(all_lanes, my_tile_, task / per_tile) & ~1;
        const u32 entry = min(first_key + task % per_tile * size, first_key + tile_keys - 1) / size;
        const i32* column = pages.data + entry * pages.page_stride;
        const i32 page = __ldg(column + members[0] * pages.sequence_stride);
        i32 differences = 0;
#pragma unroll
        for (i32 i = 1; i < at_once; ++i) differences |= __ldg(column + members[i] * pages.sequence_stride) ^ page;
        if (differences != 0) disputed |= 1U << task / per_tile;
      }
      if (first + at_once >= team_.members) break;
    }
#pragma unroll
    for (i32 step = 1; step < warp_size; step *= 2) disputed |= __shfl_xor_sync(all_lanes, disputed, step);
    if (lane_index() == 0) shared_.stages[0].findings[warp_] = disputed;
    __syncthreads();
#pragma unroll
    for (const u32 finding : shared_.stages[0].findings) disputed |= finding;
    return uniform(disputed);
  }

  /// `tiles` has a bit for each lane whose tile is wanted.
  MASKL_INLINE void attend_tiles(const Queries& queries, i32 member, u32 tiles) {
    const i32 b = uniform(sequence_of_member(max(member, 0)));
    const i32 steps = __popc(tiles) * Stage::per_tile;
    const bool takes_part[2] = {is_row_of(member, 0), is_row_of(member, 1)};
    const bool has_rows = uniform(takes_part[0] || takes_part[1]);
    // Called for each step in turn.
    const auto look_ahead = [&](i32 step) {
      const i32 tile = __shfl_sync(all_lanes, my_tile_, max(__ffs(static_cast<i32>(tiles)) - 1, 0));
      if (step % Stage::per_tile == Stage::per_tile - 1) tiles &= tiles - 1;
      return Stage::look_ahead(args_, b, {0, args_.batch.kv.max_len, 0}, tile, step, warp_);
    };
    StepAhead next = look_ahead(0);
    const auto fetch = [&](i32 step, Stage& stage) {
      const auto* mine = Stage::address_of(args_, next.place, kv_head_);
      if (threadIdx.x == 0) stage.first_key = next.key_and_full;
      next = look_ahead(step + 1);
      stage.start_copies(mine, warp_, Eviction::normal);
    };
    const auto use = [&](const Stage& stage) {
      if (!has_rows) return;
#pragma unroll 1
      for (i32 slot = 0; slot < Stage::keys; slot += chunk_keys)
        attend(queries, stage, slot, member == everyone, takes_part);
    };
    stream_steps(
        shared_.stages, steps, fetch, [] {}, use);
  }

  MASKL_INLINE PairBits evaluate_mask(i32 first_key) const {
    PairBits bits{};
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const Context& c = rows_[which].c;
      const auto head = Mask::head(mask_, c);
      const auto query = Mask::query(mask_, c, head, rows_[which].position);
#pragma unroll 2
      for (i32 bit = 0; bit < chunk_keys / 4; ++bit) {
        const auto key = Mask::key(mask_, c, head, c.sequence.kv.offset + first_key + column_of_bit(bit));
        if (Mask::pair(mask_, c, head, query, key)) bits.rows[which] |= 1U << bit;
      }
    }
    return bits;
  }

  MASKL_INLINE void attend(const Queries& queries, const Stage& stage, i32 first_slot, bool is_for_everyone,
                           const bool (&takes_part)[2]) {
    const i32 first_key = (stage.first_key & ~1) + first_slot;
    const bool is_full = Mask::keeps_all || (stage.first_key & 1) != 0;
    const auto row_at = [&](i32 which) { return rows_[which]; };
    float scores[1][chunk_keys / 2] = {};
    multiply_keys(scores, queries, stage.k, first_slot);
    scores_.apply(score_, row_at, first_key, args_.scale, scores[0]);
    if (!is_full || !is_for_everyone) {
      const PairBits wanted{takes_part[0] ? all_lanes : 0, takes_part[1] ? all_lanes : 0};
      drop_masked(scores[0], is_full ? wanted : evaluate_mask(first_key) & wanted);
    }
    float factors[2];
    if (softmax_.absorb(scores[0], unit_of_scores<Score>(args_.scale) * log2_e, factors)) scale_rows(out_[0], factors);
    if constexpr (Config::dropout) drop_weights(args_.dropout, row_at, first_key, scores[0]);
    multiply_values<Config>(out_, scores, stage.v, first_slot);
  }

  /// Calls move(address, low, high) for each two sums that this thread has of a member's rows.
  template <class Move>
  MASKL_INLINE void exchange_values(i32 member, Move move) {
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      if (!is_row_of(member, which)) continue;
      float* row = args_.partials.values + partial_of(which) * Config::value_dim + first_value_column<Config>();
      for_each_value_pair<Config>(out_[0], which, [&](i32 column, float& low, float& high) {
        if (column < used_value_columns<Config>()) move(row + column, low, high);
      });
    }
  }

  MASKL_INLINE void store_weights() const {
#pragma unroll
    for (i32 which = 0; which < 2; ++which) {
      const PartialWeight weight{softmax_.reference[which] * unit_of_scores<Score>(args_.scale),
                                 sum_over_row(softmax_.sums[which])};
      if (is_row_of(everyone, which) && lane_index() % 4 == 0 && first_value_column<Config>() == 0)
        args_.partials.weights[partial_of(which)] = weight;
    }
  }

  const DecodeArguments& args_;
  const typename Mask::Data& mask_;
  const typename Score::Data& score_;
  DecodeStorage<Config>& shared_;
  const u32 index_;
  const Team& team_;
  const i32 kv_head_;
  const i32 warp_;

  DecodeRow rows_[2];
  i32 my_tile_;  ///< Each lane has one tile's key_and_full.
  DecodeScores<Score> scores_;
  OnlineSoftmax softmax_;
  float out_[1][Stage::Values::columns / 2];
};

}  // namespace maskl::device
