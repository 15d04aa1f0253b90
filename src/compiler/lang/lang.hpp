// The front end: text is parsed once, and lowered for each list of parameter types.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "compiler/ir/graph.hpp"
#include "maskl/maskl.hpp"

namespace maskl::lang {

enum class Purpose : std::uint8_t {
  /// A parameter that is not given gets the type that its use suggests. Errors that another binding of it would cure
  /// are not raised.
  Inspect,
  /// Every parameter is given.
  Call,
  /// As Call, but the score is left out: the program has only the mask's parameters, and the score's may be given.
  MaskOnly,
};

/// An axis that a bare b, h, q or kv indexes, while the program never compares that name with something free of q and
/// kv. A call whose values of the name pass the end of the axis is an error, unless b or h broadcasts over it.
struct BareIndex {
  std::size_t parameter;  ///< In the graph's list.
  int axis;
  ir::Var var;
  bool in_score;

  bool operator==(const BareIndex&) const = default;
};

struct Lowered {
  /// As written, with the constants baked in. Its parameters are those that the text names.
  ir::Program program;
  std::vector<BareIndex> bare_indices;
};

/// A parsed mask and score. Immutable, cheap to copy and safe to share between threads.
class Parsed {
 public:
  /// Raises syntax errors. Lowering with Purpose::Inspect finds the other errors that no binding would cure.
  explicit Parsed(const Source& source);

  /// `types` come in any order. For every purpose, one that is repeated, reserved, a constant or unused is an error.
  Lowered lower(std::span<const ParamType> types, Purpose purpose) const;

 private:
  struct Trees;
  std::shared_ptr<const Trees> trees_;
};

}  // namespace maskl::lang
