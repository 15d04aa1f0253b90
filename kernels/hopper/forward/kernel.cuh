// The forward kernel for sm_90a. Its blocks stay on their SMs. In the first warpgroup, a scheduler warp turns the plan
// into a stream of tiles and loader warps copy them in; the other warpgroups consume them.
#pragma once

#include "hopper/forward/consumer.cuh"
#include "hopper/forward/loader.cuh"
#include "hopper/forward/widener.cuh"
#include "hopper/scheduler.cuh"

namespace maskl::device {

template <class Config, class Mask, class Score>
MASKL_INLINE void forward_kernel(const ForwardArguments& args, const typename Mask::Data& mask,
                                 const typename Score::Data& score) {
  let_next_kernel_start();
  Storage<Config>& shared = initialised_storage<Storage<Config>, Config::shared_bytes>();
  const i32 warp = warp_index();
  if (warp < warpgroup_warps) {
    shrink_registers<Storage<Config>::producer_registers>();
    // One chain, or ptxas would take the scheduler's divergence for the others' too, and give them slower code.
    Loader<Config, Score> loader(args, score, shared);
    if (warp == 0) {
      run_scheduler<Config::tile_columns>(args.plan, args.work, shared.stream);
    } else if constexpr (Storage<Config>::is_fp8) {
      if (warp == 1) {
        loader.run_all();
      } else {
        run_widener(shared, warp - 2);
      }
    } else if (warp == 1) {
      loader.run_keys();
    } else if (warp == 2) {
      loader.run_values();
    } else {
      loader.run_queries();
    }
  } else {
    grow_registers<Storage<Config>::consumer_registers>();
    Consumer<Config, Mask, Score>(args, mask, score, shared, warp - warpgroup_warps).run();
  }
}

}  // namespace maskl::device
