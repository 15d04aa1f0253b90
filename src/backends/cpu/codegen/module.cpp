#include "backends/cpu/codegen/module.hpp"

#include <memory>
#include <unordered_map>

#include "backends/cpu/codegen/nodes.hpp"
#include "compiler/ir/exactness.hpp"

namespace maskl::cpu {
namespace {

using ir::Op;
using ir::Var;

/// Expressions with a greater passes::compile_cost run from a tape.
constexpr std::size_t costliest_inline = 8000;

/// Writes the expressions of one function.
class Function : public NodeWriter {
 public:
  /// Gives the value of a Var, Token or Summary that the frame does not hold.
  using Leaf = std::function<Reg(const ir::Node&)>;

  /// With `approximate`, floats that decide nothing need not be reproducible.
  Function(Module& module, const passes::Hoisted& part, std::vector<ir::Id> roots, int lanes = panel_rows,
           bool approximate = false)
      : NodeWriter(module, part),
        graph_(module.program.graph),
        roots_(std::move(roots)),
        reproducible_(approximate ? ir::reproducible_floats(graph_, roots_) : std::vector(graph_.size(), true)) {
    if (passes::compile_cost(graph_, roots_) <= costliest_inline) return;
    runner_ = std::make_shared<TapeRunner>(module, part, roots_, reproducible_, lanes);
  }

  /// Takes the roots from a tape that other functions run too.
  Function(Module& module, const passes::Hoisted& part, std::vector<ir::Id> roots,
           std::shared_ptr<const TapeRunner> runner)
      : NodeWriter(module, part),
        graph_(module.program.graph),
        roots_(std::move(roots)),
        reproducible_(graph_.size(), true),
        runner_(std::move(runner)) {}

  /// Writes each node that has no value yet and uses nothing of `later`. A tape waits until it can run whole.
  void write(const Leaf& leaf, ir::Uses later = 0) {
    for (const ir::Id id : runner_ ? runner_->inputs() : graph_.post_order(roots_)) {
      if ((graph_[id].uses & later) == 0 && !values_.contains(id)) keep(id, compute(id, leaf));
    }
    if (!runner_ || later != 0) return;
    std::vector<Reg> inputs;
    for (const ir::Id id : runner_->inputs()) inputs.push_back(values_.at(id));
    runner_->call(out, inputs);
    for (std::size_t i = 0; i < roots_.size(); ++i) keep(roots_[i], runner_->result(out, i, graph_[roots_[i]].type));
  }

  const Reg& operator[](ir::Id id) const { return values_.at(id); }

  /// The positions of `lanes` queries or keys.
  Reg positions(bool of_queries, const Reg& first, int lanes) {
    const Reg offset = out.slot(static_cast<std::size_t>(of_queries ? Var::QOffset : Var::KvOffset));
    const Reg position = out.resize(out.binary("add", offset, first), Kind::i32);
    return lanes == 1 ? position : out.binary("add", position, lane_numbers(lanes));
  }

  /// Which element of its parameter a Load or a Scalar reaches, in row-major order; -1 if none.
  Reg element_of(ir::Id read) {
    const ir::Node& node = graph_[read];
    const Reg zero = integer(Kind::i64, 0);
    Reg element = zero;
    Reg in_range = integer(Kind::i1, 1);
    for (std::size_t axis = 0; axis < node.args.size(); ++axis) {
      const Reg size = out.slot(slots.size(static_cast<std::size_t>(node.imm), axis));
      const Reg index = out.resize(values_.at(node.args[axis]), Kind::i64);
      const Reg position = out.select(out.compare("slt", index, zero), out.binary("add", index, size), index);
      in_range = out.binary("and", in_range, out.compare("ult", position, size));
      element = out.binary("add", out.binary("mul", element, size), position);
    }
    return out.select(in_range, element, integer(Kind::i64, -1));
  }

 private:
  Reg compute(ir::Id id, const Leaf& leaf) {
    const ir::Node& node = graph_[id];
    const bool varies = (node.uses & (ir::uses_q | ir::uses_kv | ir::uses_score)) != 0;
    if (node.op == Op::Token || node.op == Op::Summary || (node.op == Op::Var && varies)) return leaf(node);
    std::vector<Operand> operands;
    for (const ir::Id arg : node.args) operands.push_back({values_.at(arg), module_.ranges[arg]});
    return write_node(graph_, module_.ranges, id, operands, reproducible_[index_of(id)]);
  }

  void keep(ir::Id id, const Reg& value) {
    const Kind int_kind = module_.ranges[id].fits_32_bits() ? Kind::i32 : Kind::i64;
    values_[id] = graph_[id].type == ir::Type::Int ? out.resize(value, int_kind) : value;
  }

  const ir::Graph& graph_;
  std::vector<ir::Id> roots_;
  std::vector<bool> reproducible_;
  std::shared_ptr<const TapeRunner> runner_;
  std::unordered_map<ir::Id, Reg> values_;
};

/// Stores the derivatives of one key's pairs.
void store_derivatives(Function& function, const passes::Derivatives& derivatives, const Reg& slopes, const Reg& reads,
                       const Reg& key) {
  Writer& out = function.out;
  const auto store = [&](const Reg& value, const Reg& panel, std::size_t offset) {
    const Reg start = out.advance(panel, integer(Kind::i64, static_cast<std::int64_t>(offset)), 1);
    out.store(out.spread(value, panel_rows), out.advance(start, key, panel_rows * bits_of(value.kind) / 8));
  };
  store(function[derivatives.by_score], slopes, 0);
  std::size_t offset = 0;
  for (const auto& [read, derivative] : derivatives.by_read) {
    store(function.element_of(read), reads, offset + offsetof(ReadSlopes, elements));
    store(function[derivative], reads, offset + offsetof(ReadSlopes, slopes));
    offset += sizeof(ReadSlopes);
  }
}

/// A MaskFunction, a ScoreFunction or, given derivatives, a DerivativesFunction. Queries lie across lanes, and what
/// ignores the key is computed before the loop.
void write_pairs(Module& module, const passes::Hoisted& part, std::string_view name,
                 const passes::Derivatives* derivatives = nullptr) {
  const bool is_score = &part == &module.program.score;
  Function function(module, part,
                    derivatives != nullptr ? derivatives->roots_and_indices(module.program.graph, part.value)
                                           : std::vector{part.value},
                    panel_rows, is_score);
  Writer& out = function.out;
  const Reg row = out.argument("row");
  const Reg first_column = out.argument("column");
  const Reg count = out.argument("count");
  const Reg results = out.argument(is_score ? "scores" : "keep");
  const Reg slopes = derivatives != nullptr ? out.argument("slopes") : Reg{};
  const Reg reads = derivatives != nullptr ? out.argument("reads") : Reg{};

  Reg column;
  Reg address;
  const auto leaf = [&](const ir::Node& node) {
    if (node.uses == ir::uses_score) return out.load(Kind::f32, panel_rows, address);
    const bool of_queries = (node.uses & ir::uses_q) != 0;
    const Reg& first = of_queries ? row : column;
    const int lanes = of_queries ? panel_rows : 1;
    if (node.op == Op::Var) return function.positions(of_queries, first, lanes);
    const auto index = static_cast<std::size_t>(node.imm);
    const passes::TokenTable& table = part.tokens[index];
    const Reg entries = out.advance(out.slot(function.slots.tokens(index)), first, entry_bytes(table));
    return from_cell(out, out.load(table.narrow ? Kind::i32 : Kind::i64, lanes, entries), node.type);
  };
  function.write(leaf, ir::uses_kv | ir::uses_score);
  out.repeat(count, [&](const Reg& step) {
    column = out.binary("add", first_column, step);
    address = out.advance(results, step, is_score ? panel_rows * sizeof(float) : sizeof(KeepBits));
    function.write(leaf);
    const Reg value = out.spread(function[part.value], panel_rows);
    out.store(is_score ? value : out.pack(value), address);
    if (derivatives != nullptr) store_derivatives(function, *derivatives, slopes, reads, step);
  });
  function.finish(name);
}

struct TokenValue {
  ir::Id value;
  std::string name;
};

/// A TokenFunction for each value of one side. They may share a long expression, so large ones share one tape.
void write_tokens(Module& module, const passes::Hoisted& part, const std::vector<TokenValue>& of_one_side) {
  std::vector<ir::Id> all;
  std::size_t cost = 0;
  for (const TokenValue& token : of_one_side) {
    all.push_back(token.value);
    cost += passes::compile_cost(module.program.graph, {&token.value, 1});
  }
  const std::vector exact(module.program.graph.size(), true);
  const auto runner =
      cost > costliest_inline ? std::make_shared<const TapeRunner>(module, part, all, exact, panel_rows) : nullptr;
  for (const auto& [value, name] : of_one_side) {
    Function function(module, part, runner ? all : std::vector{value}, runner);
    Writer& out = function.out;
    const Reg first = out.argument("first");
    const Reg values = out.argument("values");
    function.write(
        [&](const ir::Node& node) { return function.positions(node.uses == ir::uses_q, first, panel_rows); });
    out.store(out.spread(to_cell(out, function[value]), panel_rows), values);
    function.finish(name);
  }
}

void write_bounds(Module& module) {
  const passes::TileBounds& bounds = module.program.bounds;
  Function function(module, module.program.mask, {bounds.may_keep, bounds.must_keep}, bounds_lanes);
  Writer& out = function.out;
  const Reg queries = out.argument("queries");
  const Reg keys = out.argument("keys");
  const Reg verdicts = out.argument("verdicts");
  function.write([&](const ir::Node& node) {
    const bool is_summary = node.op == Op::Summary;
    const auto var = static_cast<Var>(node.imm);
    const bool of_queries = is_summary
                                ? bounds.summaries[static_cast<std::size_t>(node.imm)].side == passes::Side::Query
                                : node.uses == ir::uses_q;
    const std::int64_t corner = var == Var::QLast || var == Var::KvLast ? 1 : 0;
    const Reg fact = integer(Kind::i64, is_summary ? std::int64_t{corner_facts} + node.imm : corner);
    const int lanes = of_queries ? 1 : bounds_lanes;
    const Reg address = out.advance(of_queries ? queries : keys, fact, lanes * std::int64_t{sizeof(Cell)});
    return from_cell(out, out.load(Kind::i64, lanes, address), node.type);
  });
  const auto give = [&](ir::Id verdict, std::int64_t offset) {
    const Reg address = out.advance(verdicts, integer(Kind::i64, offset), 1);
    out.store(out.pack(out.spread(function[verdict], bounds_lanes)), address);
  };
  give(bounds.may_keep, offsetof(Verdicts, may_keep));
  give(bounds.must_keep, offsetof(Verdicts, must_keep));
  function.finish("bounds");
}

void write_part(Module& module, const passes::Hoisted& part, const std::string& name,
                std::span<const passes::Summary> summaries = {}) {
  write_pairs(module, part, name);
  for (const passes::Side side : {passes::Side::Query, passes::Side::Key}) {
    std::vector<TokenValue> values;
    for (std::size_t i = 0; i < part.tokens.size(); ++i) {
      if (part.tokens[i].side == side) values.push_back({part.tokens[i].value, numbered(name + "_token", i)});
    }
    for (std::size_t i = 0; i < summaries.size(); ++i) {
      if (summaries[i].side == side) values.push_back({summaries[i].value, numbered("summary", i)});
    }
    write_tokens(module, part, values);
  }
}

}  // namespace

ModuleText write_module(const passes::Optimised& program) {
  Module module{program};
  write_part(module, program.mask, "mask", program.bounds.summaries);
  write_part(module, program.score, "score");
  if (program.derivatives) write_pairs(module, program.score, "derivatives", &*program.derivatives);
  write_bounds(module);
  for (const std::string& declaration : module.declarations) module.definitions += declaration;
  return {std::move(module.definitions), module.tape_slots};
}

}  // namespace maskl::cpu
