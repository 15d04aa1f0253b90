#include "backends/cuda/layout.hpp"

#include "backends/cuda/families/backward.hpp"
#include "backends/cuda/families/decoder.hpp"
#include "backends/cuda/families/forward.hpp"

namespace maskl::cuda {
namespace {

bool may_prefill(const abi::Batch& batch) { return batch.q.max_len > abi::max_decode_queries; }
bool may_decode(const abi::Batch& batch) {
  return !may_prefill(batch) || batch.q.starts != nullptr || batch.q.used != nullptr;
}

}  // namespace

DeviceProgram::DeviceProgram(const passes::Optimised& program, const Signature& given, Target chosen)
    : signature(given),
      target(std::move(chosen)),
      formats(Formats::of(signature)),
      mask(ProgramData::of_mask(program)),
      score(ProgramData::of_score(program)),
      traits(traits_of(mask)),
      forward(KernelConfig::choose(Pass::forward, formats, target, demands_of(formats, mask, score))),
      decode(KernelConfig::choose(Pass::decode, formats, target, forward.demands)) {
  if (program.derivatives) derived_score.emplace(ProgramData::of_score(program, true));
  if (const std::optional<Tiles> tiles = find_tiles(Pass::backward, formats, target, forward.demands)) {
    backward_ = {Pass::backward, formats, *tiles, target, forward.demands};
  }
}

const KernelConfig& DeviceProgram::backward() const {
  if (!backward_) refuse_tiles(Pass::backward, formats, target);
  return *backward_;
}

PlanParts::PlanParts(const DeviceProgram& program, const runtime::Problem& problem, const void* address,
                     std::vector<std::uint64_t>& mask_words) {
  const abi::Batch& batch = problem.batch;
  Carver memory(address);
  program.mask.pack(problem, memory, mask_words);
  if (may_prefill(batch)) prefill = Forward::lay_out(program.forward, batch, program.traits, memory);
  if (may_decode(batch)) {
    decode = lay_out_plan(batch, program.traits, {abi::max_decode_queries}, false, memory);
    decode->max_queries = abi::max_decode_queries;
    list = Decoder::lay_out_list(batch, memory);
  }
  if (problem.for_backward) backward = Backward::lay_out(program.backward(), batch, program.traits, memory);
  bytes = memory.bytes();
}

ForwardWorkspace::ForwardWorkspace(const DeviceProgram& program, const Gpu& gpu, const runtime::Problem& problem,
                                   void* address, std::vector<std::uint64_t>& score_words) {
  Carver memory(address);
  program.score.pack(problem, memory, score_words);
  counter = memory.take<abi::u32>({1});
  if (may_decode(problem.batch)) decode = Decoder::split(program.decode, gpu, problem, memory);
  bytes = memory.bytes();
}

BackwardWorkspace::BackwardWorkspace(const DeviceProgram& program, const runtime::Problem& problem,
                                     const runtime::GradientOperands& gradients, void* address,
                                     std::vector<std::uint64_t>& score_words) {
  Carver memory(address);
  const ProgramData& score = program.derived_score.value();
  parameter_sums.emplace(score, problem, gradients, memory);
  score.pack(problem, memory, score_words, parameter_sums->addresses());
  counter = memory.take<abi::u32>({1});
  arguments = Backward::lay_out_workspace(program.backward(), problem.batch, gradients.deterministic, memory);
  arguments.parameter_sums = parameter_sums->exact();
  bytes = memory.bytes();
}

}  // namespace maskl::cuda
