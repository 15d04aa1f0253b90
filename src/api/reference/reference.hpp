// Attention as its definition reads, one row at a time and in float64.
#pragma once

#include <vector>

#include "api/call.hpp"
#include "compiler/ir/interpreter.hpp"
#include "maskl/experimental.hpp"

namespace maskl::api {

class Reference {
 public:
  /// The inputs are host tensors, and outlive it.
  Reference(const Attention& attention, const Inputs& inputs);

  const Call& call() const { return call_; }
  const runtime::Operands& operands() const { return operands_; }

  /// A pair with a weight.
  struct Pair {
    std::int64_t column;
    double logit;  ///< What the score takes in.
    double weight;
    double dropout;  ///< What dropout then multiplies the weight by.
  };
  struct Softmax {
    ir::Point at;
    std::int64_t kv_head = 0;
    std::vector<double> query{};
    std::vector<Pair> pairs{};
    double sink_weight = 0;
    double lse = 0;
  };
  Softmax softmax(const experimental::RowIndex& index);

  static void read(std::vector<double>& row, const runtime::Rows& rows, DType dtype, std::int64_t index);
  /// `rows` are the keys or the values.
  void read_cache(std::vector<double>& row, const runtime::Rows& rows, const Softmax& of, std::int64_t column) const;

 private:
  ir::Point point_of(const experimental::RowIndex& index) const;

  Call call_;
  runtime::Operands operands_;
  ir::Interpreter mask_;
  ir::Interpreter score_;
};

}  // namespace maskl::api
