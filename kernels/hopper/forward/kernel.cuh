// The forward kernel for sm_90a. Its blocks stay on their SMs. In the first warpgroup, a scheduler warp turns the plan
// into a stream of tiles and loader warps copy them in; more warps convert 8-bit tiles; the last warpgroups consume
// them.
#pragma once

#include "hopper/forward/consumer.cuh"
#include "hopper/forward/e4m3_consumer.cuh"
#include "hopper/forward/loader.cuh"
#include "hopper/forward/transposer.cuh"
#include "hopper/forward/widener.cuh"
#include "hopper/scheduler.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
MASKL_INLINE void forward_kernel(const ForwardArguments& args, const typename Mask::Data& mask,
                                 const typename Score::Data& score) {
  let_next_kernel_start();
  using Shared = Storage<Config>;
  Shared& shared = initialised_storage<Shared, Config::shared_bytes>();
  const i32 warp = warp_index();
  if (warp < Config::producer_warps) {
    shrink_registers<Shared::producer_registers>();
    // One chain, or ptxas would take the scheduler's divergence for the others' too, and give them slower code.
    Loader<Config, Score> loader(args, score, shared);
    if (warp == 0) {
      run_scheduler<Config::tile_columns>(args.plan, args.work, shared.stream);
    } else if (Shared::converts && warp > Shared::loading_warps) {
      if constexpr (Shared::widens) run_widener(args.plan, shared, warp - Shared::loading_warps - 1);
      if constexpr (Shared::multiplies_e4m3) run_transposer(shared, warp - Shared::loading_warps - 1);
    } else if constexpr (Shared::loading_warps == 1) {
      loader.run_all();
    } else if (warp == 1) {
      loader.run_keys();
    } else if (warp == 2) {
      loader.run_values();
    } else {
      loader.run_queries();
    }
  } else {
    grow_registers<Shared::consumer_registers>();
    if constexpr (Shared::multiplies_e4m3) {
      E4M3Consumer<Config, Mask, Score>(args, mask, score, shared, warp - Config::producer_warps).run();
    } else {
      Consumer<Config, Mask, Score>(args, mask, score, shared, warp - Config::producer_warps).run();
    }
  }
}

}  // namespace maskl::device
