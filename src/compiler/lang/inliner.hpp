// Evaluates a program with its definitions inlined, on explicit stacks, so that no depth of calls can overflow.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "compiler/lang/limits.hpp"
#include "compiler/lang/names.hpp"
#include "compiler/lang/syntax.hpp"

namespace maskl::lang {

/// An expression that is being evaluated.
struct Site {
  const Resolved& program;
  const Tree& tree;  ///< The program's, or the prelude.
  const Expr& expr;
  const Expr* entry;  ///< Within the prelude, the expression of the program that led there.

  const Expr& operand(std::size_t i) const { return tree.operand(expr, i); }
  std::string quote(std::size_t i) const { return tree.quote(operand(i)); }
  std::string_view symbol() const { return tree.text.view(expr.symbol); }

  /// An error within the prelude is shown at the program's call.
  template <class... Args>
  [[noreturn]] void fail(ErrorCode code, Extent extent, fmt::format_string<Args...> format, Args&&... args) const {
    const std::string message = fmt::format(format, std::forward<Args>(args)...);
    const Text& text = program.tree->text;
    if (entry == nullptr) text.fail(code, extent, "{}", message);
    text.fail(code, entry->extent, "in '{}', at `{}`: {}", text.view(entry->symbol), tree.quote(expr), message);
  }
};

/// A Domain has a type Item, and `Item evaluate(const Site&, std::span<const Item> operands)`, which is given every
/// expression but calls of definitions and uses of a `let` or an argument.
template <class Domain>
class Inliner {
 public:
  using Item = typename Domain::Item;

  Inliner(const Resolved& program, Domain& domain) : program_(program), domain_(domain) {}

  Item run() {
    const Tree& tree = *program_.tree;
    for (const Definition& definition : tree.definitions) {
      lets_.push_back(definition.is_function ? Item{} : evaluate(definition.body));
    }
    return evaluate(tree.result);
  }

 private:
  struct Frame {
    const Tree* tree;
    Body rest;
    std::size_t arguments;  ///< Where they start on the stack.
    const Expr* entry;
  };

  Item evaluate(Body body) {
    frames_.push_back({program_.tree, body, 0, nullptr});
    while (!frames_.empty()) {
      Frame& frame = frames_.back();
      if (frame.rest.begin < frame.rest.end) {
        step({program_, *frame.tree, frame.tree->exprs[frame.rest.begin++], frame.entry});
      } else {
        replace_from(frame.arguments, stack_.back());
        frames_.pop_back();
      }
    }
    return std::exchange(stack_, {}).back();
  }

  void replace_from(std::size_t first, Item item) {
    stack_.resize(first);
    stack_.push_back(item);
  }

  void step(const Site& site) {
    const Expr& expr = site.expr;
    const std::size_t first = stack_.size() - expr.operands.size();
    const auto enter = [&](const Tree& home, std::size_t definition) {
      const bool enters_prelude = site.entry == nullptr && &home != program_.tree;
      frames_.push_back({&home, home.definitions[definition].body, first, enters_prelude ? &expr : site.entry});
    };
    if (++steps_ > max_inlining_steps) refuse_size(site);

    if (expr.kind == Expr::Kind::Argument) {
      replace_from(first, stack_[frames_.back().arguments + expr.index]);
    } else if (expr.kind == Expr::Kind::Let && site.entry == nullptr) {
      replace_from(first, lets_[expr.index]);
    } else if (expr.kind == Expr::Kind::Let || expr.kind == Expr::Kind::Call) {
      enter(site.tree, expr.index);
    } else if (expr.kind == Expr::Kind::PreludeCall) {
      enter(prelude(), expr.index);
    } else if (expr.kind == Expr::Kind::Free && program_.meanings[expr.index].kind == Meaning::Kind::Prelude) {
      enter(prelude(), program_.meanings[expr.index].index);
    } else {
      nodes_ += nodes_of(site);
      if (nodes_ > max_nodes) refuse_size(site);
      replace_from(first, domain_.evaluate(site, std::span<const Item>(stack_).subspan(first)));
    }
  }

  /// A long chain, min() or hash(), or a high power, stands for many operators.
  static std::size_t nodes_of(const Site& site) {
    if (site.expr.kind == Expr::Kind::Pow && site.tree.has_whole_exponent(site.expr)) {
      return std::max<std::size_t>(std::bit_width(static_cast<std::uint64_t>(site.operand(1).integer) >> 1), 1);
    }
    return site.expr.operands.size() > 3 ? site.expr.operands.size() - 2 : 1;
  }

  [[noreturn]] void refuse_size(const Site& site) const {
    const Extent outermost = program_.tree->exprs[frames_.front().rest.begin - 1].extent;
    site.program.tree->text.fail(ErrorCode::limit, outermost,
                                 "after inlining, the {} passes the limit of {} nodes; each call counts its whole "
                                 "body, so name repeated values with `let`",
                                 program_.tree->text.role(), max_nodes);
  }

  const Resolved& program_;
  Domain& domain_;
  std::vector<Item> lets_, stack_;
  std::vector<Frame> frames_;
  std::size_t steps_ = 0;
  std::size_t nodes_ = 0;
};

}  // namespace maskl::lang
