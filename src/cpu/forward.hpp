// The forward pass. One thread takes a row of tiles from start to end, so no result depends on the number of threads.
#pragma once

#include "cpu/math/math.hpp"
#include "cpu/plan.hpp"

namespace maskl::cpu {

struct Forward {
  const Code& code;
  const Math& math;
  const Signature& signature;
  const abi::Batch& batch;
  const TilePlan& plan;
  const Tables& score_tables;
  const runtime::Operands& operands;
};

void run_forward(const Forward& call, int threads);

}  // namespace maskl::cpu
