// Latent attention (MLA) on sm_90a: wide keys whose front is their values, so that one tile serves both products. One
// block stays on each SM, with a producer warpgroup and two consumers.
#pragma once

#include "gather/latent/consumer.cuh"
#include "gather/latent/producer.cuh"

namespace maskl::device {

template <class Config, class Lists, class Score>
MASKL_INLINE void latent_kernel(const GatherArguments& args, const typename Lists::Data& mask,
                                const typename Score::Data& score) {
  // The warpgroups' registers add up to the 3 x 168 that the block was launched with.
  constexpr i32 producer_registers = Config::has_scaled_rows ? 88 : 72;
  constexpr i32 consumer_registers = Config::has_scaled_rows ? 208 : 216;

  let_next_kernel_start();
  auto& shared = initialised_storage<LatentStorage<Config>, Config::shared_bytes>();
  const i32 warp = warp_index();
  if (warp < warpgroup_warps) {
    shrink_registers<producer_registers>();
    LatentProducer<Config, Lists>(args, mask, shared, warp).run();
  } else {
    grow_registers<consumer_registers>();
    LatentConsumer<Config, Lists, Score>(args, score, shared, warp - warpgroup_warps).run();
  }
}

}  // namespace maskl::device
