#include "backends/cpu/codegen/nodes.hpp"

#include <algorithm>

#include "backends/cpu/codegen/module.hpp"

namespace maskl::cpu {

using ir::Op;

Reg NodeWriter::write_node(const ir::Graph& graph, passes::Ranges& ranges, ir::Id id, std::span<const Operand> operands,
                           bool reproducible) {
  const ir::Node& node = graph[id];
  switch (node.op) {
    case Op::Const:
      if (is_real(node.type)) return real(node.type == ir::Type::Float ? Kind::f32 : Kind::f64, ir::real_of(node));
      return integer(node.type == ir::Type::Bool ? Kind::i1 : Kind::i64, node.imm);
    case Op::Var: return out.slot(static_cast<std::size_t>(node.imm));
    case Op::Prefix: return prefix(static_cast<std::size_t>(node.imm), operands[0].reg);
    case Op::Select: {
      const Kind kind = std::max(operands[1].reg.kind, operands[2].reg.kind);
      const Reg chosen = out.resize(operands[1].reg, kind);
      return out.select(operands[0].reg, chosen, out.resize(operands[2].reg, kind));
    }
    default: break;
  }
  if (ir::reads_parameter(node.op)) return write_read(out, slots, graph, node, operands);
  if (operands[0].reg.kind >= Kind::f32) return write_real_operator(out, node.op, operands, reproducible);
  return write_int_operator(out, node.op, operands, ranges[id].fits_32_bits());
}

Reg NodeWriter::prefix(std::size_t table, const Reg& index) {
  const ir::Graph& graph = module_.program.graph;
  const auto parameter = static_cast<std::size_t>(graph[part_.counts[table].count].imm);
  const auto last_axis = static_cast<std::size_t>(graph.parameters()[parameter].type.rank - 1);
  const Reg one = integer(index.kind, 1);
  const Reg last = out.binary("sub", out.resize(out.slot(slots.size(parameter, last_axis)), index.kind), one);
  const Reg entry = out.binary("add", minimum(out, maximum(out, index, integer(index.kind, -1)), last), one);
  return out.gather(Kind::i32, out.advance(out.slot(slots.counts(table)), entry, 4));
}

TapeRunner::TapeRunner(Module& module, const passes::Hoisted& part, std::span<const ir::Id> roots,
                       const std::vector<bool>& reproducible, int lanes)
    : tape_(module.program.graph, roots, reproducible), name_(numbered("tape", module.tapes++)), lanes_(lanes) {
  module.tape_slots = std::max(module.tape_slots, std::size_t{tape_.cells} * lanes);
  NodeWriter writer(module, part);
  Writer& out = writer.out;
  first_slot_ = writer.slots.end();
  passes::Ranges ranges(tape_.generic);
  const Reg words = out.constants(name_ + "_words", tape_.words);
  const Reg end = out.advance(words, integer(Kind::i64, std::ssize(tape_.words)), 4);
  const Variable next = out.variable(words);
  out.loop([&] { return out.compare("ult", out.get(next), end); },
           [&] {
             out.choose(out.load(Kind::i32, 1, out.get(next)), tape_.kinds.size() + 1,
                        [&](std::size_t kind) { write_step(writer, ranges, kind, next); });
           });
  writer.finish(name_);
}

void TapeRunner::write_step(NodeWriter& writer, passes::Ranges& ranges, std::size_t kind, const Variable& next) const {
  Writer& out = writer.out;
  const Reg step = out.get(next);
  std::int64_t words = 1;
  const auto take = [&](Kind size) {
    const Reg address = out.advance(step, integer(Kind::i64, words), 4);
    words += bits_of(size) / 32;
    return out.load(size, 1, address);
  };
  const Reg cell = take(Kind::i32);
  if (kind == tape_.kinds.size()) {
    store(out, cell, take(Kind::i64));
  } else {
    const ir::Id id = tape_.kinds[kind];
    std::vector<Operand> operands;
    for (const ir::Id arg : tape_.generic[id].args) {
      operands.push_back({load(out, take(Kind::i32), tape_.generic[arg].type), ranges[arg]});
    }
    store(out, cell, writer.write_node(tape_.generic, ranges, id, operands, tape_.exact_kinds[index_of(id)]));
  }
  out.set(next, out.advance(step, integer(Kind::i64, words), 4));
}

void TapeRunner::call(Writer& out, std::span<const Reg> inputs) const {
  for (std::int64_t i = 0; i < std::ssize(inputs); ++i) store(out, integer(Kind::i64, i), inputs[i]);
  out.call(name_);
}

Reg TapeRunner::result(Writer& out, std::size_t root, ir::Type type) const {
  return load(out, integer(Kind::i64, tape_.results[root]), type);
}

Reg TapeRunner::address_of(Writer& out, const Reg& cell) const {
  return out.advance(out.address_of_slot(first_slot_), cell, lanes_ * std::int64_t{sizeof(Cell)});
}

Reg TapeRunner::load(Writer& out, const Reg& cell, ir::Type type) const {
  return from_cell(out, out.load(Kind::i64, lanes_, address_of(out, cell)), type);
}

void TapeRunner::store(Writer& out, const Reg& cell, const Reg& value) const {
  const Reg contents = out.spread(to_cell(out, value), lanes_);
  out.store(contents, address_of(out, cell));
}

}  // namespace maskl::cpu
