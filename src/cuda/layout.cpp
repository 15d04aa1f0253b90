#include "cuda/layout.hpp"

#include "cuda/decode/decoder.hpp"
#include "cuda/hopper/backward.hpp"
#include "cuda/hopper/forward.hpp"

namespace maskl::cuda {
namespace {

bool may_prefill(const abi::Batch& batch) { return batch.q.max_len > abi::max_decode_queries; }
bool may_decode(const abi::Batch& batch) {
  return !may_prefill(batch) || batch.q.starts != nullptr || batch.q.used != nullptr;
}

}  // namespace

DeviceProgram::DeviceProgram(const passes::Optimised& program, const Signature& signature)
    : formats(Formats::of(signature)),
      mask(ProgramData::of_mask(program)),
      score(ProgramData::of_score(program)),
      traits(traits_of(mask)),
      forward(ForwardConfig::choose(formats, score)) {
  if (program.derivatives) derived_score.emplace(ProgramData::of_score(program, true));
}

PlanParts::PlanParts(const DeviceProgram& program, const runtime::Problem& problem, const void* address,
                     std::vector<std::uint64_t>& mask_words) {
  const abi::Batch& batch = problem.batch;
  Carver memory(address);
  program.mask.pack(problem, memory, mask_words);
  if (may_prefill(batch)) prefill = HopperForward::lay_out(program.forward, batch, program.traits, memory);
  if (may_decode(batch)) {
    decode = lay_out_plan(batch, program.traits, {abi::max_decode_queries}, false, memory);
    decode->max_queries = abi::max_decode_queries;
    list = Decoder::lay_out_list(batch, memory);
  }
  if (problem.for_backward) backward = HopperBackward::lay_out(program.formats, batch, program.traits, memory);
  bytes = memory.bytes();
}

ForwardWorkspace::ForwardWorkspace(const DeviceProgram& program, const Gpu& gpu, const runtime::Problem& problem,
                                   void* address, std::vector<std::uint64_t>& score_words) {
  Carver memory(address);
  program.score.pack(problem, memory, score_words);
  counter = memory.take<abi::u32>({1});
  if (may_decode(problem.batch)) decode = Decoder::split(program.formats, gpu, problem, memory);
  bytes = memory.bytes();
}

BackwardWorkspace::BackwardWorkspace(const DeviceProgram& program, const runtime::Problem& problem,
                                     const runtime::GradientOperands& gradients, void* address,
                                     std::vector<std::uint64_t>& score_words) {
  Carver memory(address);
  program.derived_score.value().pack(problem, memory, score_words, gradients.d_params);
  counter = memory.take<abi::u32>({1});
  arguments = HopperBackward::lay_out_workspace(program.formats, problem.batch, gradients.deterministic, memory);
  bytes = memory.bytes();
}

}  // namespace maskl::cuda
