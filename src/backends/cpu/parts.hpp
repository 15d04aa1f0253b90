// A program, cut into the parts that the CPU runs. The keys that a list selects are gathered, and all others are
// visited as tiles.
#pragma once

#include <optional>

#include "backends/cpu/code.hpp"
#include "compiler/schedule/selection.hpp"

namespace maskl::cpu {

struct Parts {
  explicit Parts(passes::Optimised program);

  /// The program whose mask the tiles take.
  const passes::Optimised& tiled() const { return remainder ? *remainder : scored; }

  std::optional<schedule::Selection> selection;
  /// With a selection, the masks of the keys that are kept whatever the lists hold, and of the other listed ones.
  std::optional<passes::Optimised> remainder, listed;
  passes::Optimised scored;  ///< With the score and its derivatives; and with the mask, unless there is a selection.
};

struct CompiledParts {
  explicit CompiledParts(const Parts& parts);

  const Code& tiled() const { return remainder ? *remainder : scored; }

  Code scored;
  std::optional<Code> remainder, listed;
};

}  // namespace maskl::cpu
