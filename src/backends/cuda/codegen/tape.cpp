// The statements that run a passes::Tape: its words, and a loop around one case for each kind of step.
#include "compiler/passes/tape.hpp"

#include <fmt/format.h>

#include <array>
#include <map>
#include <tuple>

#include "backends/cuda/codegen/expression.hpp"
#include "core/fail.hpp"

namespace maskl::cuda {
namespace {

/// Expressions with a greater passes::compile_cost run from a tape.
constexpr std::size_t costliest_inline = 2000;
/// The driver sets aside a kernel's stack for every thread that the GPU can hold.
constexpr std::uint32_t max_cells = 4096;

std::string member_of(const std::string& cell, ir::Type type) {
  constexpr std::array members{"flag", "integer", "real", "wide"};
  return fmt::format("cells[{}].{}", cell, members.at(static_cast<std::size_t>(type)));
}

std::string words_of(const passes::Tape& tape) {
  constexpr std::size_t words_per_line = 32;
  std::string text = "static const u32 tape[] = {\n";
  for (std::span rest = tape.words; !rest.empty();) {
    const auto line = rest.first(std::min(rest.size(), words_per_line));
    text += fmt::format("{},\n", fmt::join(line, ","));
    rest = rest.subspan(line.size());
  }
  return text + "};\n";
}

/// Kinds that differ only in which tensor they read share their code, since that of a read can be long.
struct Case {
  std::string labels;
  std::string tensor;  ///< An expression that chooses it, by the step's kind.
};

std::string loop_over(const passes::Tape& tape, bool coarse_tanh) {
  Dialect dialect(tape.generic, tape.exact_kinds, coarse_tanh);
  std::map<std::tuple<std::string, DType, int>, Case> cases;
  for (std::size_t kind = 0; kind < tape.kinds.size(); ++kind) {
    const ir::Node& node = tape.generic[tape.kinds[kind]];
    std::vector<std::string> operands;
    for (const ir::Id arg : node.args) {
      operands.push_back(member_of(fmt::format("step[{}]", 2 + operands.size()), tape.generic[arg].type));
    }
    std::string code = fmt::format("{} = {}; step += {};", member_of("step[1]", node.type),
                                   dialect.spell(tape.kinds[kind], operands), 2 + operands.size());
    ParamType type;
    std::string field;
    if (ir::reads_parameter(node.op)) {
      const Parameter& parameter = tape.generic.parameters()[node.imm];
      type = parameter.type;
      field = "d." + field_of(parameter);
      code.replace(code.find(field), field.size(), "tensor");
    }
    Case& shared = cases[{code, type.dtype, type.rank}];
    shared.labels += fmt::format("case {}: ", kind);
    shared.tensor = shared.tensor.empty() ? field : fmt::format("step[0] == {} ? {} : {}", kind, field, shared.tensor);
  }

  std::string text =
      fmt::format("for (const u32* step = tape; step != tape + {};) {{\nswitch (step[0]) {{\n", tape.words.size());
  for (const auto& [key, shared] : cases) {
    const std::string choice = shared.tensor.empty() ? "" : fmt::format("const auto& tensor = {}; ", shared.tensor);
    text += fmt::format("{}{{ {}{} break; }}\n", shared.labels, choice, std::get<std::string>(key));
  }
  return text + "default: cells[step[1]].integer = i64(u64(step[3]) << 32 | step[2]); step += 4;\n}\n}\n";
}

}  // namespace

bool needs_tape(const ir::Graph& graph, std::span<const ir::Id> roots) {
  return passes::compile_cost(graph, roots) > costliest_inline;
}

std::vector<std::string> Body::compute_by_tape(std::span<const ir::Id> roots) {
  const ir::Graph& graph = dialect_.graph();
  const passes::Tape tape(graph, roots, dialect_.exact());
  if (tape.cells > max_cells) {
    fail(ErrorCode::limit, "on a GPU, a program can keep {} values waiting for later use, and this one keeps {}",
         max_cells, tape.cells);
  }
  const auto cell = [&](std::size_t number, ir::Id id) { return member_of(std::to_string(number), graph[id].type); };
  const std::vector<std::string> inputs = compute_inline(tape.inputs);
  statements_ += words_of(tape) +
                 fmt::format("union {{ i64 integer; float real; double wide; bool flag; }} cells[{}];\n", tape.cells);
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    statements_ += fmt::format("{} = {};\n", cell(i, tape.inputs[i]), inputs[i]);
  }
  statements_ += loop_over(tape, dialect_.coarse_tanh());

  std::vector<std::string> results;
  for (std::size_t i = 0; i < roots.size(); ++i) {
    results.push_back(fmt::format("{}({})", dialect_.type_of(roots[i]), cell(tape.results[i], roots[i])));
  }
  return results;
}

}  // namespace maskl::cuda
