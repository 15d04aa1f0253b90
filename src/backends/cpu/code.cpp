#include "backends/cpu/code.hpp"

namespace maskl::cpu {
namespace {

std::vector<TokenFunction*> find_all(const MachineCode& code, std::string_view name, std::size_t count) {
  std::vector<TokenFunction*> functions(count);
  for (std::size_t i = 0; i < count; ++i) functions[i] = code.find<TokenFunction>(numbered(name, i));
  return functions;
}

}  // namespace

Code::Code(const passes::Optimised& program, const ModuleText& module)
    : machine_code(module.text),
      tape_slots(module.tape_slots),
      mask(machine_code.find<MaskFunction>("mask")),
      score(program.graph[program.score.value].op == ir::Op::Var ? nullptr : machine_code.find<ScoreFunction>("score")),
      derivatives(score != nullptr && program.derivatives ? machine_code.find<DerivativesFunction>("derivatives")
                                                          : nullptr),
      bounds(machine_code.find<BoundsFunction>("bounds")),
      mask_tokens(find_all(machine_code, "mask_token", program.mask.tokens.size())),
      score_tokens(find_all(machine_code, "score_token", program.score.tokens.size())),
      summaries(find_all(machine_code, "summary", program.bounds.summaries.size())) {}

}  // namespace maskl::cpu
