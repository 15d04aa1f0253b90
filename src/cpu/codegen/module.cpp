#include "cpu/codegen/module.hpp"

#include <algorithm>
#include <unordered_map>

#include "cpu/codegen/operators.hpp"
#include "ir/exactness.hpp"
#include "passes/ranges.hpp"

namespace maskl::cpu {
namespace {

using ir::Op;
using ir::Var;

/// What all functions of a module share.
struct Module {
  const passes::Optimised& program;
  passes::Ranges ranges{program.graph};
  std::set<std::string> declarations{};
  std::string definitions{};
};

/// Writes the expressions of one function.
class Function {
 public:
  /// Gives the value of a Var, Token or Summary that the frame does not hold.
  using Leaf = std::function<Reg(const ir::Node&)>;

  Function(Module& module, const passes::Hoisted& part, std::vector<ir::Id> roots)
      : out(module.declarations),
        slots(module.program.graph, part),
        module_(module),
        graph_(module.program.graph),
        part_(part),
        roots_(std::move(roots)),
        order_(graph_.post_order(roots_)) {}

  /// Floats that decide nothing may then be approximated.
  void allow_approximation() { reproducible_ = ir::reproducible_floats(graph_, roots_); }

  /// Writes each node that has no value yet and uses nothing of `later`.
  void write(const Leaf& leaf, ir::Uses later = 0) {
    for (const ir::Id id : order_) {
      if ((graph_[id].uses & later) != 0 || values_.contains(id)) continue;
      const Reg value = compute(id, leaf);
      const Kind int_kind = module_.ranges[id].fits_32_bits() ? Kind::i32 : Kind::i64;
      values_[id] = graph_[id].type == ir::Type::Int ? out.resize(value, int_kind) : value;
    }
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

  void finish(std::string_view name) { module_.definitions += out.finish(name); }

  Writer out;
  const Slots slots;

 private:
  Reg compute(ir::Id id, const Leaf& leaf) {
    const ir::Node& node = graph_[id];
    std::vector<Operand> operands;
    for (const ir::Id arg : node.args) operands.push_back({values_.at(arg), module_.ranges[arg]});
    switch (node.op) {
      case Op::Const:
        if (node.type == ir::Type::Float) return real(Kind::f32, ir::float_of(node));
        return integer(node.type == ir::Type::Bool ? Kind::i1 : Kind::i64, node.imm);
      case Op::Var:
        if ((node.uses & (ir::uses_q | ir::uses_kv | ir::uses_score)) != 0) return leaf(node);
        return out.slot(static_cast<std::size_t>(node.imm));
      case Op::Token:
      case Op::Summary: return leaf(node);
      case Op::Prefix: return prefix(static_cast<std::size_t>(node.imm), operands[0].reg);
      case Op::Select: {
        const Kind kind = std::max(operands[1].reg.kind, operands[2].reg.kind);
        const Reg chosen = out.resize(operands[1].reg, kind);
        return out.select(operands[0].reg, chosen, out.resize(operands[2].reg, kind));
      }
      default: break;
    }
    if (ir::reads_parameter(node.op)) return write_read(out, slots, graph_, node, operands);
    if (operands[0].reg.kind == Kind::f32) {
      return write_float_operator(out, node.op, operands, reproducible_.empty() || reproducible_[index_of(id)]);
    }
    return write_int_operator(out, node.op, operands, module_.ranges[id].fits_32_bits());
  }

  Reg prefix(std::size_t table, const Reg& index) {
    const auto parameter = static_cast<std::size_t>(graph_[part_.counts[table].count].imm);
    const auto last_axis = static_cast<std::size_t>(graph_.parameters()[parameter].type.rank - 1);
    const Reg one = integer(index.kind, 1);
    const Reg last = out.binary("sub", out.resize(out.slot(slots.size(parameter, last_axis)), index.kind), one);
    const Reg entry = out.binary("add", minimum(out, maximum(out, index, integer(index.kind, -1)), last), one);
    return out.gather(Kind::i32, out.advance(out.slot(slots.counts(table)), entry, 4));
  }

  Module& module_;
  const ir::Graph& graph_;
  const passes::Hoisted& part_;
  std::vector<ir::Id> roots_;
  std::vector<ir::Id> order_;
  std::vector<bool> reproducible_;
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
  Function function(module, part,
                    derivatives != nullptr ? derivatives->roots_with(part.value) : std::vector{part.value});
  Writer& out = function.out;
  const bool is_score = &part == &module.program.score;
  if (is_score) function.allow_approximation();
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

void write_tokens(Module& module, const passes::Hoisted& part, ir::Id value, std::string_view name) {
  Function function(module, part, {value});
  Writer& out = function.out;
  const Reg first = out.argument("first");
  const Reg values = out.argument("values");
  function.write([&](const ir::Node& node) { return function.positions(node.uses == ir::uses_q, first, panel_rows); });
  out.store(out.spread(to_cell(out, function[value]), panel_rows), values);
  function.finish(name);
}

void write_bounds(Module& module) {
  const passes::TileBounds& bounds = module.program.bounds;
  Function function(module, module.program.mask, {bounds.may_keep, bounds.must_keep});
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

void write_part(Module& module, const passes::Hoisted& part, const std::string& name) {
  write_pairs(module, part, name);
  for (std::size_t i = 0; i < part.tokens.size(); ++i) {
    write_tokens(module, part, part.tokens[i].value, numbered(name + "_token", i));
  }
}

}  // namespace

std::string write_module(const passes::Optimised& program) {
  Module module{program};
  write_part(module, program.mask, "mask");
  write_part(module, program.score, "score");
  if (program.derivatives) write_pairs(module, program.score, "derivatives", &*program.derivatives);
  for (std::size_t i = 0; i < program.bounds.summaries.size(); ++i) {
    write_tokens(module, program.mask, program.bounds.summaries[i].value, numbered("summary", i));
  }
  write_bounds(module);
  for (const std::string& declaration : module.declarations) module.definitions += declaration;
  return std::move(module.definitions);
}

}  // namespace maskl::cpu
