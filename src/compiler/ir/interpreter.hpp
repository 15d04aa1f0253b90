// Evaluates IR as written, one point at a time. It judges every pass and back end.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "compiler/ir/arithmetic.hpp"
#include "compiler/ir/graph.hpp"
#include "compiler/ir/reads.hpp"

namespace maskl::ir {

/// A value for each Var.
struct Point {
  std::int64_t b = 0, h = 0, q = 0, kv = 0;
  std::int64_t q_offset = 0, kv_offset = 0, q_start = 0, kv_start = 0, q_len = 0, kv_len = 0;
  std::int64_t num_heads = 1, num_kv_heads = 1;
  double score = 0;
  std::int64_t q_first = 0, q_last = 0, kv_first = 0, kv_last = 0;
};

/// Answers a Prefix, Token or Summary node. `i` is Prefix's operand.
using TableReader = std::function<Datum(const Node& node, std::int64_t i, const Point& point)>;

struct InterpreterOptions {
  /// For references: floats that need not be reproducible are computed in double.
  bool float64 = false;
  /// Enables bad_read().
  bool check_reads = false;
  TableReader tables{};
};

/// For one thread. The graph and the arguments outlive it, and the arguments' contents do not change meanwhile.
class Interpreter {
 public:
  /// One argument for each of the graph's parameters, in host memory; null if the roots do not read it.
  Interpreter(const Graph& graph, std::span<const Id> roots, std::span<const Value* const> arguments,
              InterpreterOptions options = {});
  Interpreter(const Graph& graph, Id root, std::span<const Value* const> arguments, InterpreterOptions options = {});

  /// Evaluates every root, without allocating, and returns the first.
  Datum run(const Point& point);

  /// The value in the last run of a root, or of any node below one.
  Datum operator[](Id id) const { return steps_[step_of_[index_of(id)]].value; }

  /// In words, the first read in the last run that affected that node and was out of range, wrapped (other than by a
  /// constant index), or searched a decreasing row. A read does not affect what a sound operand decides alone.
  std::optional<std::string> bad_read(Id id) const;

 private:
  static constexpr std::size_t no_step = static_cast<std::size_t>(-1);
  using Operands = std::array<std::int64_t, std::size_t{2} * Tensor::max_rank>;

  /// What a Count or a checked Segment last learnt about a row, so that a sweep along it takes linear time.
  struct Scan {
    Row row{};
    Datum value{};
    std::int64_t last = -1;
    std::int64_t result = 0;
  };

  struct Step {
    Id id{};
    std::vector<std::size_t> args{};
    bool in_float64 = false;
    Datum value{};
    std::size_t culprit = no_step;  ///< The bad read that affects this value.
    Scan scan{};
  };

  /// Why a read is bad.
  struct Fault {
    enum class Kind : std::uint8_t { OutOfRange, Wraps, Decreases };
    Kind kind;
    std::size_t axis;
    std::int64_t index;
  };

  Datum evaluate(Step& step, const Point& point);
  Datum read(Step& step);
  const Tensor& tensor_of(const Node& node) const;
  Operands integers_of(const Step& step) const;
  std::optional<Fault> fault_of(const Step& step) const;
  std::size_t inherited_culprit(const Step& step) const;

  const Graph* graph_;
  std::vector<const Value*> arguments_;
  InterpreterOptions options_;
  std::vector<Step> steps_;
  std::vector<std::size_t> step_of_;
  std::size_t first_root_ = no_step;
};

}  // namespace maskl::ir
