#pragma once

#include <vector>

#include "backends/cpu/codegen/module.hpp"
#include "backends/cpu/jit.hpp"

namespace maskl::cpu {

/// The compiled functions of an optimised program.
struct Code {
  explicit Code(const passes::Optimised& program) : Code(program, write_module(program)) {}
  Code(const passes::Optimised& program, const ModuleText& module);

  MachineCode machine_code;
  std::size_t tape_slots;
  MaskFunction* mask;
  ScoreFunction* score;              ///< Null if scores stay as they are.
  DerivativesFunction* derivatives;  ///< Null then too, and if the program has none.
  BoundsFunction* bounds;
  std::vector<TokenFunction*> mask_tokens;
  std::vector<TokenFunction*> score_tokens;
  std::vector<TokenFunction*> summaries;
};

}  // namespace maskl::cpu
