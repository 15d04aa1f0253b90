// Expressions as instructions: one node at a time, or a whole tape.
#pragma once

#include "backends/cpu/codegen/operators.hpp"
#include "compiler/passes/ranges.hpp"
#include "compiler/passes/tape.hpp"

namespace maskl::cpu {

/// What all functions of a module share.
struct Module {
  const passes::Optimised& program;
  passes::Ranges ranges{program.graph};
  std::set<std::string> declarations{};
  std::string definitions{};
  std::size_t tapes = 0;
  std::size_t tape_slots = 0;
};

/// Writes, into a function of its own, nodes of the mask or of the score.
class NodeWriter {
 public:
  NodeWriter(Module& module, const passes::Hoisted& part)
      : out(module.declarations), slots(module.program.graph, part), module_(module), part_(part) {}

  /// Any node but a Token, a Summary, or a Var that the frame does not hold. `graph` may be a tape's.
  Reg write_node(const ir::Graph& graph, passes::Ranges& ranges, ir::Id id, std::span<const Operand> operands,
                 bool reproducible);
  void finish(std::string_view name) { module_.definitions += out.finish(name); }

  Writer out;
  const Slots slots;

 protected:
  Module& module_;

 private:
  Reg prefix(std::size_t table, const Reg& index);

  const passes::Hoisted& part_;
};

/// A function of the module that computes some roots from a tape. Its cells lie past the end of the frame.
class TapeRunner {
 public:
  TapeRunner(Module& module, const passes::Hoisted& part, std::span<const ir::Id> roots,
             const std::vector<bool>& reproducible, int lanes);

  const std::vector<ir::Id>& inputs() const { return tape_.inputs; }
  /// Writes a call, given a value for each input.
  void call(Writer& out, std::span<const Reg> inputs) const;
  /// After a call, the value of the root with that index.
  Reg result(Writer& out, std::size_t root, ir::Type type) const;

 private:
  void write_step(NodeWriter& writer, passes::Ranges& ranges, std::size_t kind, const Variable& next) const;
  Reg address_of(Writer& out, const Reg& cell) const;
  Reg load(Writer& out, const Reg& cell, ir::Type type) const;
  void store(Writer& out, const Reg& cell, const Reg& value) const;

  passes::Tape tape_;
  std::string name_;
  int lanes_;
  std::size_t first_slot_ = 0;
};

}  // namespace maskl::cpu
