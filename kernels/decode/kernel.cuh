// The decoding kernel, for sequences of a few queries. Reading keys and values is all its cost, so a block keeps many
// copies in flight, and reads each key once for all the rows of its head, and of a team that shares it.
#pragma once

#include "decode/sequence_pass.cuh"
#include "decode/team_pass.cuh"

namespace maskl::device {

/// One block for each part and key head. Neighbouring blocks read the heads of the same pages at the same time.
template <class Config, class Mask, class Score>
MASKL_INLINE void decode_kernel(const DecodeArguments& args, const typename Mask::Data& mask,
                                const typename Score::Data& score) {
  using Pass = SequencePass<Config, Mask, Score>;
  auto& shared = dynamic_shared<DecodeStorage<Config>, Config::shared_bytes>();
  const DecodeTotals planned = *args.totals;
  prefetch_work<Config>(args);
  let_next_kernel_start();

  const i32 kv_head = static_cast<i32>(blockIdx.x) % args.batch.kv_heads;
  const i32 part = static_cast<i32>(blockIdx.x) / args.batch.kv_heads;
  const DecodeTotals totals = is_foreign(args.stamp) ? DecodeTotals{} : planned;
  if constexpr (shares_prefixes<Config>) {
    if (part < totals.team_parts) {
      const Split split = split_of_teams(totals);
      for_each_segment(args.teams.list, totals.team_tiles, split, part, [&](i32 team, i32 begin, i32 count) {
        TeamPass<Config, Mask, Score>(args, mask, score, shared, team, kv_head).run(split, part, begin, count);
      });
      return;
    }
  }
  for_each_segment(args.list, totals.tiles, split_of_sequences(args, totals), part, [&](i32 b, i32 begin, i32 count) {
    const Sequence sequence = sequence_of(args.batch, b);
    // The caller may have changed the lengths since planning, and only this many rows have room.
    const i32 rows = sequence.q.len <= args.max_queries ? DecodeRows<Config::warps>(args.batch, sequence).count : 0;
    for (i32 first_row = 0; first_row < rows; first_row += Pass::most_rows) {
      Pass(args, mask, score, shared, b, sequence, kv_head, first_row).run(args.list.tiles + begin, count, part);
    }
  });
}

}  // namespace maskl::device
