#include "maskl/experimental_schedules.hpp"

#include "api/state.hpp"
#include "backends/cuda/explain.hpp"
#include "compiler/schedule/override.hpp"

namespace maskl::experimental {

Explanation explain(const Attention& attention, const Inputs& inputs, const RunOptions& options,
                    const std::string& arch) {
  const api::Call call(detail::Access::state_of(attention).variants, inputs, api::Need::Mask);
  if (options.for_backward) api::check_trainable(call.variant->key());
  return cuda::explain(passes::optimise(call.variant->program()), call.variant->key(), arch,
                       call.problem(api::kind_of(options)));
}

void force_schedule(const std::string& words) { schedule::force(words); }

}  // namespace maskl::experimental
