#include "compiler/lang/precision.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "compiler/lang/mixed_types.hpp"

namespace maskl::lang {

using ir::Curve;
using ir::Id;
using ir::Op;
using ir::Type;

Narrower::Data Narrower::data_of(Id id) {
  while (data_.size() <= index_of(id)) data_.push_back(infer(graph_[static_cast<Id>(data_.size())]));
  return data_[index_of(id)];
}

Narrower::Data Narrower::data_of_other_type(const ir::Node& node) const {
  if (node.type == Type::Bool || (node.uses & ir::uses_score) != 0) return Data::Small;
  if (node.type == Type::Float) return Data::RealTables;
  if (node.op == Op::Load && size_of(graph_.parameters()[node.imm].type.dtype) <= 2) return Data::Small;
  if (node.op == Op::ToInt && graph_[node.args[0]].type == Type::Bool) return Data::Small;
  if ((node.uses & ir::uses_memory) != 0) return Data::IntTables;
  return ((node.uses & ir::uses_q) != 0) != ((node.uses & ir::uses_kv) != 0) ? Data::Positions : Data::Small;
}

Narrower::Data Narrower::infer(const ir::Node& node) const {
  if (node.type != Type::Double) return Data::Constants;
  if (node.op == Op::Const) {
    const double value = ir::real_of(node);
    return std::fpclassify(value) == std::fpclassify(static_cast<float>(value)) ? Data::Constants : Data::Extreme;
  }
  if (ir::reads_parameter(node.op))
    return graph_.parameters()[node.imm].type.is_tensor ? Data::RealTables : Data::Small;
  if (node.op == Op::ToDouble) return data_of_other_type(graph_[node.args[0]]);
  if (info_of(node.op).curve == Curve::Bounded && (node.uses & ir::uses_score) != 0) return Data::Small;
  Data most = node.op == Op::Select ? Data::Small : Data::Constants;
  for (const Id arg : node.args) most = std::max(most, data_[index_of(arg)]);
  return most;
}

bool Narrower::can_narrow(Id id) {
  const Data data = data_of(id);
  const ir::Node& node = graph_[id];
  if (data == Data::Constants || data == Data::Extreme) return false;
  if (ir::reads_parameter(node.op) || node.op == Op::ToDouble) return false;
  if (node.op == Op::Add || node.op == Op::Sub) {
    // Large terms may cancel, but a sum with the score is no more accurate than the score.
    const auto is_score = [&](Id arg) {
      return (graph_[arg].uses & ir::uses_score) != 0 && data_[index_of(arg)] == Data::Small;
    };
    const bool varies = (node.uses & (ir::uses_q | ir::uses_kv)) != 0;
    return std::ranges::any_of(node.args, is_score) || (varies && data == Data::Small);
  }
  if (node.op == Op::Mul || node.op == Op::Div) {
    // Two factors may lie beyond the range of floats though their product does not.
    return !std::ranges::all_of(node.args, [&](Id arg) { return data_[index_of(arg)] == Data::RealTables; });
  }
  switch (info_of(node.op).curve) {
    case Curve::Plain: return true;
    case Curve::Smooth:
    case Curve::Bounded: return data < Data::RealTables;
    case Curve::Periodic: return data < Data::IntTables;
    case Curve::Steps: break;
  }
  return false;
}

Id Narrower::narrowed(Id root) {
  for (std::vector<Id> waiting{root}; !waiting.empty();) {
    const Id id = waiting.back();
    if (narrowed_.contains(id)) {
      waiting.pop_back();
    } else if (!can_narrow(id)) {
      narrowed_.emplace(id, convert(graph_, graph_[id].op == Op::ToDouble ? graph_[id].args[0] : id, Type::Float));
    } else {
      std::vector<Id> args = graph_[id].args;
      for (Id& arg : args) {
        if (graph_[arg].type != Type::Double) continue;
        const auto known = narrowed_.find(arg);
        if (known == narrowed_.end()) waiting.push_back(arg);
        if (known != narrowed_.end()) arg = known->second;
      }
      if (waiting.back() == id) narrowed_.emplace(id, graph_.with_args(id, std::move(args)));
    }
  }
  return narrowed_.at(root);
}

}  // namespace maskl::lang
