// Numbers are doubles, and so is what they make with ints. Where such a double is needed only as a float, as in
// `score + 0.5 * (kv - q)`, most of the work can be done in floats. Only what floats would ruin stays in doubles, such
// as the difference in `0.5 * (t[q] - 1.7e9)`.
#pragma once

#include <cstdint>
#include <unordered_map>
#include <vector>

#include "compiler/ir/graph.hpp"

namespace maskl::lang {

class Narrower {
 public:
  explicit Narrower(ir::Graph& graph) : graph_(graph) {}

  /// A Float that is within a few roundings of a Double.
  ir::Id narrowed(ir::Id root);

 private:
  /// The most that a Double was made from, which says how many of its digits may matter.
  enum class Data : std::uint8_t {
    Constants,
    Small,      ///< Host scalars, distances, flags and the score.
    Positions,  ///< They are large, and lie close together.
    IntTables,
    RealTables,
    Extreme,  ///< A constant beyond the range of floats.
  };

  Data data_of(ir::Id id);
  Data infer(const ir::Node& node) const;
  Data data_of_other_type(const ir::Node& node) const;
  /// Whether the operator may take Floats for its operands.
  bool can_narrow(ir::Id id);

  ir::Graph& graph_;
  std::vector<Data> data_;
  std::unordered_map<ir::Id, ir::Id> narrowed_;
};

}  // namespace maskl::lang
