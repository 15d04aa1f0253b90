// Rewrites each node, operands first, until no rule applies. Every decision looks at a node and its operands alone,
// so a result simplifies to itself, and means the same whatever else the graph holds.
#include "compiler/passes/simplify.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <string_view>
#include <tuple>
#include <utility>

#include "compiler/ir/print.hpp"
#include "compiler/passes/rules/matcher.hpp"

namespace maskl::passes {
namespace {

using ir::Id;
using ir::Op;

/// Longer chains of && or || keep their shape, because all pairs of terms are compared.
constexpr std::size_t max_chain_terms = 32;
/// Keeps time linear whatever the rules do.
constexpr std::size_t rewrites_per_node = 32;
constexpr std::size_t max_trace_lines = 1000;
constexpr std::size_t max_traced_nodes = 60;

/// Operands are sorted by what they depend on first, so that terms which can be hoisted together are neighbours.
int group_of(const ir::Node& node) {
  if ((node.uses & ir::uses_score) != 0) return 0;
  if ((node.uses & ir::uses_q) != 0) return (node.uses & ir::uses_kv) != 0 ? 1 : 2;
  if ((node.uses & ir::uses_kv) != 0) return 3;
  return node.op == Op::Const ? 5 : 4;
}

class Simplifier {
 public:
  Simplifier(ir::Graph& graph, Trace* trace)
      : graph_(graph), matcher_(graph), trace_(trace), rewrites_left_(rewrites_per_node * (graph.size() + 64)) {}

  Id simplify(Id root) {
    struct Task {
      Id id;
      std::optional<Id> becomes{};
    };
    std::vector<Task> tasks{{root}};
    while (!tasks.empty()) {
      const auto [id, becomes] = tasks.back();
      if (becomes) settle(id, *result_of(*becomes));
      if (result_of(id)) {
        tasks.pop_back();
        continue;
      }
      const std::size_t waiting = tasks.size();
      for (const Id arg : graph_[id].args) {
        if (!result_of(arg)) tasks.push_back({arg});
      }
      if (tasks.size() > waiting) continue;

      const Id next = step(id);
      if (next == id) {
        settle(id, id);
      } else {
        tasks.back().becomes = next;
        tasks.push_back({next});
      }
    }
    return *result_of(root);
  }

 private:
  std::optional<Id> result_of(Id id) const {
    return ir::index_of(id) < results_.size() ? results_[ir::index_of(id)] : std::nullopt;
  }

  void settle(Id id, Id result) {
    results_.resize(graph_.size());
    results_[ir::index_of(id)] = result;
  }

  void sort(std::vector<Id>& ids) const {
    std::ranges::sort(ids, {}, [&](Id id) { return std::tuple(group_of(graph_[id]), graph_[id].hash, id); });
  }

  /// One change to a node whose operands have results, or the node itself if it is as simple as can be.
  Id step(Id id) {
    const Op op = graph_[id].op;
    const bool is_chain = op == Op::And || op == Op::Or;
    std::vector<Id> args = graph_[id].args;
    for (Id& arg : args) arg = *result_of(arg);
    if (ir::info_of(op).commutes && !is_chain) sort(args);
    if (args != graph_[id].args) return graph_.with_args(id, std::move(args));
    if (rewrites_left_ == 0) return id;

    if (const std::optional<Id> constant = matcher_.fold(id)) {
      const bool by_range = std::ranges::any_of(args, [&](Id arg) { return graph_[arg].op != Op::Const; });
      record(by_range ? "fold-by-range" : "fold-constants", id, *constant);
      return *constant;
    }
    return is_chain ? merge_chains(op, args[0], args[1]) : apply_rules(op, args).value_or(id);
  }

  std::optional<Id> apply_rules(Op op, std::span<const Id> operands) {
    for (const rules::Rule* rule : rules::rules_for(op)) {
      if (const std::optional<Id> result = matcher_.apply(*rule, operands)) {
        record(rule->name, graph_.make(op, {operands.begin(), operands.end()}), *result);
        return result;
      }
    }
    return std::nullopt;
  }

  /// Stops once there are too many.
  std::vector<Id> terms_of(Op op, Id chain) const {
    std::vector<Id> terms{chain};
    for (std::size_t i = 0; i < terms.size() && terms.size() <= max_chain_terms;) {
      const ir::Node& node = graph_[terms[i]];
      if (node.op == op) {
        terms[i] = node.args[0];
        terms.push_back(node.args[1]);
      } else {
        ++i;
      }
    }
    return terms;
  }

  /// The one chain of these terms: a chain of groups, each of which is a chain.
  Id join(Op op, std::vector<Id> terms) {
    sort(terms);
    std::optional<Id> all;
    for (std::size_t i = 0; i < terms.size();) {
      const int kind = group_of(graph_[terms[i]]);
      Id group = terms[i++];
      while (i < terms.size() && group_of(graph_[terms[i]]) == kind) group = graph_.make(op, {group, terms[i++]});
      all = all ? graph_.make(op, {*all, group}) : group;
    }
    return *all;
  }

  /// Each side is already simple, so only pairs with a term from each can meet a rule.
  Id merge_chains(Op op, Id left, Id right) {
    std::vector<Id> terms = terms_of(op, left);
    std::vector<Id> others = terms_of(op, right);
    if (terms.size() + others.size() > max_chain_terms) {
      terms = {left};
      others = {right};
    }
    const std::size_t first_other = terms.size();
    terms.insert(terms.end(), others.begin(), others.end());
    for (std::size_t i = 0; i < first_other; ++i) {
      for (std::size_t j = first_other; j < terms.size(); ++j) {
        const std::optional<Id> merged = apply_rules(op, std::array{terms[i], terms[j]});
        if (!merged) continue;
        terms[i] = *merged;
        terms.erase(terms.begin() + static_cast<std::ptrdiff_t>(j));
        return join(op, std::move(terms));
      }
    }
    const Id chain = join(op, std::move(terms));
    settle(chain, chain);
    return chain;
  }

  std::string outline(Id id) const {
    const bool fits = rules::tree_fits(graph_, id, max_traced_nodes, [](Op) { return true; });
    return fits ? ir::print(graph_, id, " ") : fmt::format("{}(...)", ir::name_of(graph_[id].op));
  }

  void record(std::string_view rule, Id before, Id after) {
    --rewrites_left_;
    if (trace_ == nullptr || trace_->size() > max_trace_lines) return;
    trace_->push_back(trace_->size() == max_trace_lines
                          ? "(later rewrites are left out)"
                          : fmt::format("{}: {} -> {}", rule, outline(before), outline(after)));
  }

  ir::Graph& graph_;
  rules::Matcher matcher_;
  Trace* trace_;
  std::size_t rewrites_left_;
  std::vector<std::optional<Id>> results_;
};

}  // namespace

std::vector<Id> simplify(ir::Graph& graph, std::span<const Id> roots, Trace* trace) {
  Simplifier simplifier(graph, trace);
  std::vector<Id> results;
  results.reserve(roots.size());
  for (const Id root : roots) results.push_back(simplifier.simplify(root));
  return results;
}

}  // namespace maskl::passes
