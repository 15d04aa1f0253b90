#include "compiler/schedule/selection.hpp"

#include <algorithm>
#include <iterator>
#include <numeric>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "abi/batch.h"
#include "compiler/ir/interpreter.hpp"
#include "compiler/passes/expr.hpp"
#include "compiler/passes/simplify.hpp"

namespace maskl::schedule {
namespace {

using ir::Op;
using passes::Expr;

constexpr ir::Uses uses_pair = ir::uses_q | ir::uses_kv;
/// Each list that is tried costs a pass over the mask.
constexpr int most_lists_tried = 4;

constexpr std::int64_t least_table_block = 8;
constexpr std::int64_t greatest_table_block = 1 << 16;
constexpr std::int64_t most_table_queries = 15;

bool is_of_pairs(Expr x) { return (x.uses() & uses_pair) == uses_pair; }
bool is_of_sequence(Expr x) { return (x.uses() & (uses_pair | ir::uses_h)) == 0; }

Expr without_tables(passes::Builder& builder, const passes::Hoisted& mask) {
  const Expr counted = rewrite(builder[mask.value], [&](Expr, Expr x) {
    return x.op() == Op::Token ? builder[mask.tokens[static_cast<std::size_t>(x.imm())].value] : x;
  });
  return rewrite(counted, [&](Expr, Expr x) {
    if (x.op() != Op::Prefix) return x;
    const ir::Id count = mask.counts[static_cast<std::size_t>(x.imm())].count;
    std::vector<ir::Id> args = builder[count].node().args;
    args.back() = x.operand(0).id();
    return builder[builder.graph().with_args(count, std::move(args))];
  });
}

/// (position + shift) // size.
struct Blocks {
  Expr shift;
  Expr size;
};

/// What `x` adds to the position of one side.
std::optional<Expr> shift_of(Expr x, ir::Uses side) {
  Expr shift = x.builder().integer(0);
  while (x.op() == Op::Add || x.op() == Op::Sub) {
    const bool is_second = x.op() == Op::Add && is_of_sequence(x.operand(0));
    const Expr term = x.operand(is_second ? 0 : 1);
    if (!is_of_sequence(term)) return std::nullopt;
    shift = apply(x.op(), shift, term);
    x = x.operand(is_second ? 1 : 0);
  }
  constexpr std::int64_t limit = std::int64_t{1} << 32;
  const bool is_small = -limit < shift.range().low && shift.range().high < limit;
  return x.op() == Op::Var && x.uses() == side && is_small ? std::optional(shift) : std::nullopt;
}

std::optional<Blocks> blocks_of(Expr x, ir::Uses side) {
  Expr size = x.builder().integer(1);
  if (x.op() == Op::FloorDiv && is_of_sequence(x.operand(1))) {
    size = x.operand(1);
    x = x.operand(0);
  } else if (x.op() == Op::Shr && x.operand(1).op() == Op::Const &&
             static_cast<std::uint64_t>(x.operand(1).imm()) < 63) {
    size = x.builder().integer(std::int64_t{1} << x.operand(1).imm());
    x = x.operand(0);
  }
  const std::optional<Expr> shift = shift_of(x, side);
  return shift ? std::optional(Blocks{*shift, size}) : std::nullopt;
}

/// Whether `mask` can only gain pairs when `term` turns true.
bool is_monotonic(Expr mask, Expr term) {
  std::unordered_set<ir::Id> holders{term.id()};
  const auto holds = [&](Expr x) { return holders.contains(x.id()); };
  for (const Expr x : post_order(mask)) {
    if (std::ranges::none_of(x.operands(), holds)) continue;
    if (x.op() != Op::And && x.op() != Op::Or && (x.op() != Op::Select || holds(x.operand(0)))) return false;
    holders.insert(x.id());
  }
  return true;
}

Expr simplified(Expr x) { return x.builder()[passes::simplify(x.builder().graph(), x.id())]; }

Expr assuming(Expr mask, Expr term, bool value) {
  return simplified(rewrite(mask, [&](Expr original, Expr rebuilt) {
    return original.same(term) ? mask.builder().boolean(value) : rebuilt;
  }));
}

/// A guess at whether most rows keep few keys: windows, blocks, the first or last keys, and rows of their own.
bool looks_short(Expr condition) {
  struct Guess {
    bool is_short = false;
    bool is_one_sided = false;  ///< It cuts a query's keys off at one end.
  };
  std::unordered_map<ir::Id, Guess> guesses;
  for (const Expr x : post_order(condition)) {
    if (x.type() != ir::Type::Bool) continue;
    Guess guess;
    if (x.op() == Op::And || x.op() == Op::Or) {
      const Guess a = guesses[x.operand(0).id()];
      const Guess b = guesses[x.operand(1).id()];
      guess = x.op() == Op::And ? Guess{a.is_short || b.is_short || (a.is_one_sided && b.is_one_sided),
                                        a.is_one_sided || b.is_one_sided}
                                : Guess{a.is_short && b.is_short, false};
    } else if (x.op() == Op::Lt || x.op() == Op::Le) {
      const bool bounds_distance = x.operand(0).op() == Op::Abs;
      guess = is_of_pairs(x) ? Guess{bounds_distance, true} : Guess{(x.uses() & uses_pair) != 0, false};
    } else {
      guess.is_short = x.op() == Op::Eq && (x.uses() & uses_pair) != 0;
    }
    guesses[x.id()] = guess;
  }
  return guesses[condition.id()].is_short;
}

/// The blocks of queries through which alone the indices depend on q, if they have one shift and constant sizes.
void find_query_blocks(const std::vector<Expr>& indices, passes::Builder& builder, Selection& selection) {
  selection.query_shift = builder.integer(0).id();
  selection.queries_per_list = 1;
  std::optional<Expr> shift;
  std::int64_t size = 0;
  std::unordered_set<ir::Id> seen;
  for (std::vector<Expr> waiting = indices; !waiting.empty();) {
    const Expr x = waiting.back();
    waiting.pop_back();
    if ((x.uses() & ir::uses_q) == 0 || !seen.insert(x.id()).second) continue;
    const bool divides = x.op() == Op::FloorDiv || x.op() == Op::Shr || x.op() == Op::Var;
    const std::optional<Blocks> blocks = divides ? blocks_of(x, ir::uses_q) : std::nullopt;
    if (!blocks) {
      for (const Expr operand : x.operands()) waiting.push_back(operand);
      continue;
    }
    if (blocks->size.op() != Op::Const || blocks->size.imm() < 1 || (shift && !shift->same(blocks->shift))) return;
    shift = blocks->shift;
    size = std::gcd(size, blocks->size.imm());
  }
  if (!shift || size > abi::position_limit) return;
  selection.queries_per_list = size;
  selection.query_shift = simplified(*shift).id();
}

/// The In or the Load that a condition may select keys by.
std::optional<ir::Id> read_in(const ir::Graph& graph, ir::Id id) {
  const auto is_zero = [&](ir::Id x) { return graph[x].op == Op::Const && graph[x].imm == 0; };
  const ir::Node& node = graph[id];
  if ((node.uses & ir::uses_kv) == 0 || node.type != ir::Type::Bool) return std::nullopt;
  if (node.op == Op::In) return id;
  const bool tests_int = node.op == Op::Ne && graph[node.args[0]].type == ir::Type::Int;
  const ir::Id read = tests_int && is_zero(node.args[1]) ? node.args[0] : id;
  if (graph[read].op != Op::Load || graph[read].args.size() < 2) return std::nullopt;
  const Op of_block = graph[graph[read].args.back()].op;
  return of_block == Op::FloorDiv || of_block == Op::Shr ? std::optional(read) : std::nullopt;
}

bool suits_gathering(const Selection& table) {
  const std::int64_t size = table.constant_size().value_or(0);
  const bool is_fine =
      table.differs_by_query() ? table.queries_per_list <= most_table_queries : (table.row_uses() & ir::uses_h) != 0;
  return is_fine && size >= least_table_block && size <= greatest_table_block;
}

/// Fills in all of `selection` but its graph, which is the builder's.
bool select_by(Expr mask, Expr search, Selection& selection) {
  const Expr read = mask.builder()[read_in(selection.graph, search.id()).value()];
  std::vector<Expr> indices = read.operands();
  const Expr value = indices.back();
  indices.pop_back();
  const auto uses_key = [](Expr x) { return (x.uses() & ir::uses_kv) != 0; };
  if (value.type() != ir::Type::Int || std::ranges::any_of(indices, uses_key)) return false;
  const std::optional<Blocks> blocks = blocks_of(value, ir::uses_kv);
  if (!blocks || !is_monotonic(mask, search)) return false;

  selection.parameter = static_cast<std::size_t>(read.imm());
  selection.is_table = read.op() == Op::Load;
  selection.search = search.id();
  selection.row.clear();
  for (const Expr index : indices) selection.row.push_back(index.id());
  selection.shift = simplified(blocks->shift).id();
  selection.size = blocks->size.id();
  find_query_blocks(indices, mask.builder(), selection);
  if (selection.is_table && !suits_gathering(selection)) return false;

  const Expr remainder = assuming(mask, search, false);
  const bool has_remainder = remainder.op() != Op::Const || remainder.imm() != 0;
  if (has_remainder && !looks_short(remainder)) return false;
  selection.listed = simplified(assuming(mask, search, true) && !remainder).id();
  if (has_remainder) selection.remainder = remainder.id();
  return true;
}

}  // namespace

ir::Uses Selection::row_uses() const {
  ir::Uses uses = 0;
  for (const ir::Id index : row) uses |= graph[index].uses;
  return uses;
}

std::optional<std::int64_t> Selection::constant_size() const {
  return graph[size].op == Op::Const ? std::optional(graph[size].imm) : std::nullopt;
}

int Selection::heads_per_list(int heads, int kv_heads, std::span<const Value* const> arguments) const {
  // The row depends on h only through the largest expressions of it that the host can evaluate.
  std::vector<bool> is_known(graph.size());
  const auto known = [&](ir::Id id) { return static_cast<bool>(is_known[ir::index_of(id)]); };
  const auto is_known_of_head = [&](ir::Id id) { return known(id) && graph[id].uses == ir::uses_h; };
  std::vector<ir::Id> roots;
  for (const ir::Id id : graph.post_order(row)) {
    const ir::Node& node = graph[id];
    const bool is_given =
        node.op != Op::Scalar ||
        (!arguments.empty() && !graph.parameters()[static_cast<std::size_t>(node.imm)].type.is_tensor);
    is_known[ir::index_of(id)] = (node.uses & ~ir::uses_h) == 0 && is_given && std::ranges::all_of(node.args, known);
    if (!known(id)) std::ranges::copy_if(node.args, std::back_inserter(roots), is_known_of_head);
  }
  std::ranges::copy_if(row, std::back_inserter(roots), is_known_of_head);

  int shared = std::max(heads / std::max(kv_heads, 1), 1);
  if (roots.empty()) return shared;
  const std::vector<const Value*> none(graph.parameters().size());
  ir::Interpreter interpreter(graph, roots, arguments.empty() ? none : arguments);
  std::vector<ir::Datum> before(roots.size());
  for (int h = 0; h < heads && shared > 1; ++h) {
    interpreter.run({.h = h, .num_heads = heads, .num_kv_heads = kv_heads});
    for (std::size_t i = 0; i < roots.size(); ++i) {
      const ir::Datum now = interpreter[roots[i]];
      if (std::exchange(before[i], now) != now) shared = std::gcd(shared, h);
    }
  }
  return shared;
}

std::optional<Selection> selection_of(const ir::Graph& graph, const passes::Hoisted& mask) {
  bool has_search = false;
  for (std::size_t i = 0; i < graph.size() && !has_search; ++i) {
    has_search = read_in(graph, static_cast<ir::Id>(i)).has_value();
  }
  if (!has_search) return std::nullopt;

  Selection selection;
  selection.graph = graph;
  passes::Builder builder(selection.graph);
  const Expr plain = simplified(without_tables(builder, mask));
  std::vector<Expr> searches = post_order(plain);
  std::erase_if(searches, [&](Expr x) { return !read_in(selection.graph, x.id()); });
  // A list that changes with the query is the one that tiles serve worst.
  std::stable_partition(searches.begin(), searches.end(), [](Expr x) { return x.op() == Op::In; });
  std::stable_partition(searches.begin(), searches.end(), is_of_pairs);
  searches.resize(std::min<std::size_t>(searches.size(), most_lists_tried));
  if (std::ranges::none_of(searches, [&](Expr x) { return select_by(plain, x, selection); })) return std::nullopt;
  return selection;
}

}  // namespace maskl::schedule
