// The forward kernel for sm_90a. One block stays on each SM. In its first warpgroup, a scheduler warp turns the plan
// into a stream of tiles and loader warps copy them in; the other warpgroups compute.
#pragma once

#include "hopper/forward/consumer.cuh"
#include "hopper/forward/loader.cuh"
#include "hopper/forward/widener.cuh"
#include "hopper/scheduler.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
MASKL_INLINE void forward_kernel(const ForwardArguments& args, const typename Mask::Data& mask,
                                 const typename Score::Data& score) {
  // The warpgroups' registers add up to what the block was launched with: 3 x 168, 4 x 128 or 5 x 96.
  constexpr i32 warpgroups = Storage<Config>::warpgroups;
  constexpr i32 producer_registers = warpgroups == 2 ? 40 : 32;
  constexpr i32 consumer_registers = warpgroups == 2 ? 232 : warpgroups == 3 ? 160 : 112;

  Storage<Config>& shared = initialised_storage<Storage<Config>, Config::shared_bytes>();
  const i32 warp = warp_index();
  if (warp < warpgroup_warps) {
    shrink_registers<producer_registers>();
    // One chain, or ptxas would take the scheduler's divergence for the others' too, and give them slower code.
    Loader<Config> loader(args, shared);
    if (warp == 0) {
      Scheduler<decltype(shared.stream), Config::tile_columns, false>(args.plan, args.work, shared.stream).run();
    } else if constexpr (Storage<Config>::is_fp8) {
      if (warp == 1) {
        loader.run_all();
      } else {
        run_widener(shared, warp == 2);
      }
    } else if (warp == 1) {
      loader.run_keys();
    } else if (warp == 2) {
      loader.run_values();
    } else {
      loader.run_queries();
    }
  } else {
    grow_registers<consumer_registers>();
    Consumer<Config, Mask, Score>(args, mask, score, shared, warp - warpgroup_warps).run();
  }
}

}  // namespace maskl::device
