#include "backends/cuda/codegen/byte_mask.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <unordered_set>

#include "backends/cuda/codegen/expression.hpp"
#include "compiler/ir/exactness.hpp"
#include "compiler/passes/tape.hpp"
#include "compiler/schedule/byte_tests.hpp"

namespace maskl::cuda {
namespace {

using ir::Id;
using ir::Op;
using schedule::ByteTest;

/// Each takes eight registers. Further ones are read pair by pair.
constexpr std::size_t most_tests = 3;
/// Past this passes::compile_cost, reading the bytes is the least of a pair's work.
constexpr std::size_t costliest_mask = 200;
/// A test that is not for zero is unrolled over hundreds of bytes.
constexpr std::size_t costliest_test = 4;

constexpr ir::Uses uses_pair = ir::uses_q | ir::uses_kv;

/// The nodes that vary within a tile and must be computed for `root`, once the given ones are known.
std::vector<Id> left_to_compute(const ir::Graph& graph, Id root, std::span<const Id> given) {
  const std::vector<Id> order = graph.post_order(std::array{root});
  std::unordered_set<Id> needed{root};
  std::vector<Id> left;
  for (auto id = order.rbegin(); id != order.rend(); ++id) {
    if (!needed.contains(*id) || std::ranges::find(given, *id) != given.end()) continue;
    needed.insert(graph[*id].args.begin(), graph[*id].args.end());
    if ((graph[*id].uses & uses_pair) != 0) left.push_back(*id);
  }
  return left;
}

std::vector<ByteTest> tests_worth_making(const ir::Graph& graph, Id mask) {
  const std::array root{mask};
  // The planner tries bounds on parts of a tile before it searches a list, which gains more.
  const auto searches = [&](Id id) { return graph[id].op == Op::In && (graph[id].uses & uses_pair) == uses_pair; };
  if (passes::compile_cost(graph, root) > costliest_mask || std::ranges::any_of(graph.post_order(root), searches))
    return {};
  std::vector<ByteTest> tests = schedule::byte_tests_in(graph, mask);
  std::erase_if(tests, [&](const ByteTest& one) {
    std::size_t cost = 0;
    for (const Id id : left_to_compute(graph, one.test, std::array{one.load})) cost += passes::compile_cost(graph, id);
    return cost > costliest_test;
  });
  if (tests.size() > most_tests) tests.erase(tests.begin() + most_tests, tests.end());
  return tests;
}

bool asks_for_nonzero(const ir::Graph& graph, const ByteTest& one) {
  const ir::Node& node = graph[one.test];
  const auto is_zero = [&](Id id) { return graph[id].op == Op::Const && graph[id].imm == 0; };
  return one.test == one.load ||
         (node.op == Op::Ne && std::ranges::count(node.args, one.load) == 1 && std::ranges::any_of(node.args, is_zero));
}

std::string function(std::string_view result, std::string_view name, std::string_view parameters, const Body& body,
                     const std::string& returned) {
  return fmt::format("static MASKL_INLINE {} {}(const Mask::Data& d, const Context& c, {}) {{\n{}return {};\n}}\n",
                     result, name, parameters, body.statements(), returned);
}

std::string members_of(Dialect& dialect, const ByteTest& one) {
  const ir::Graph& graph = dialect.graph();
  const Parameter& table = graph.parameters()[graph[one.load].imm];
  const bool is_plain = asks_for_nonzero(graph, one);
  std::string text = fmt::format(
      "static constexpr i32 query_axis = {}, key_axis = {};\nstatic constexpr bool asks_for_nonzero = {};\n"
      "static MASKL_INLINE const auto& table(const Mask::Data& d) {{ return d.{}; }}\n",
      one.query_axis, one.key_axis, is_plain, field_of(table));

  Body of_indices(dialect);
  const std::vector<std::string> indices = of_indices.compute(graph[one.load].args);
  text += function(fmt::format("Indices<{}>", indices.size()), "indices", "i32 q, i32 kv", of_indices,
                   fmt::format("{{{{{}}}}}", fmt::join(indices, ", ")));
  if (is_plain) return text;

  Body of_test(dialect);
  of_test.given(one.load, fmt::format("i32(static_cast<{}>(byte))", stored_type(table.type.dtype)));
  const std::string passes = of_test.compute(std::array{one.test})[0];
  return text + function("bool", "passes", "u32 byte", of_test, passes);
}

}  // namespace

std::string emit_byte_mask(const ProgramData& mask, bool transposed) {
  const ir::Graph& graph = mask.graph();
  const Id root = mask.program().value;
  const std::vector<ByteTest> tests = tests_worth_making(graph, root);
  if (tests.empty()) return "";

  Dialect dialect(graph, ir::reproducible_floats(graph, mask.roots()), false);
  std::string text;
  std::string names;
  std::vector<Id> given;
  Body rest(dialect);
  for (std::size_t i = 0; i < tests.size(); ++i) {
    text += fmt::format("\nstruct Test{} {{\n{}}};\n", i, members_of(dialect, tests[i]));
    names += fmt::format(", Test{}", i);
    given.push_back(tests[i].test);
    rest.given(tests[i].test, fmt::format("passed[{}]", i));
  }
  const std::string keeps = rest.compute(std::array{root})[0];
  const auto is_position = [&](Id id) { return graph[id].args.empty(); };
  return text + fmt::format(
                    "\nstruct MaskGivenTests {{\nusing Data = Mask::Data;\n"
                    "static constexpr bool uses_positions = {};\n{}}};\n"
                    "using Bytes = ByteMask<{}, MaskGivenTests{}>;\n",
                    std::ranges::any_of(left_to_compute(graph, root, given), is_position),
                    function("bool", "pair", "i32 q, i32 kv, const bool* passed", rest, keeps), transposed, names);
}

}  // namespace maskl::cuda
