// Attention as its definition reads, one row at a time and in float64.
#pragma once

#include <vector>

#include "api/reference/arguments.hpp"
#include "maskl/experimental.hpp"

namespace maskl::api {

class Reference {
 public:
  /// The inputs are host tensors, and outlive it. The library's checks refuse bad ones, but nothing that those work
  /// out is used.
  Reference(const Attention& attention, const Inputs& inputs);

  const ReferenceArguments& arguments() const { return arguments_; }
  const ir::Program& program() const { return program_; }
  const std::vector<const Value*>& values() const { return values_; }

  /// A pair with a weight.
  struct Pair {
    std::int64_t kv;
    Place key;
    double logit;  ///< What the score takes in.
    double weight;
    double dropout;  ///< What dropout then multiplies the weight by.
  };
  struct Softmax {
    ir::Point at;
    std::vector<double> query{};
    std::vector<Pair> pairs{};
    double sink_weight = 0;
    double lse = 0;
  };
  Softmax softmax(const experimental::RowIndex& index);

 private:
  ir::Point point_of(const experimental::RowIndex& index) const;

  const Inputs& inputs_;
  ReferenceArguments arguments_;
  const ir::Program& program_;
  std::vector<const Value*> values_;
  ir::Interpreter mask_;
  ir::Interpreter score_;
};

}  // namespace maskl::api
