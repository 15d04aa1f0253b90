// Each rule is tried on its own pattern, filled at random, and the interpreter compares the two sides.
#include <limits>
#include <set>
#include <string>

#include "compiler/ir/print.hpp"
#include "compiler/passes/rules/matcher.hpp"
#include "compiler/passes/simplify.hpp"
#include "support/catch.hpp"
#include "support/written.hpp"

namespace maskl::test {
namespace {

using ir::Id;
using ir::Op;
using ir::Type;
using passes::rules::Matcher;
using passes::rules::Rule;
using passes::rules::Symbol;

constexpr float infinity = std::numeric_limits<float>::infinity();
constexpr std::int64_t limit = abi::position_limit;

/// Three scalars of each dtype, expressions over them with assorted ranges, and values to give them.
class Bench {
 public:
  static constexpr std::array dtypes{DType::boolean, DType::f32, DType::i64, DType::i32,
                                     DType::i8,      DType::u8,  DType::f64};
  static constexpr std::size_t scalars = 3 * dtypes.size();

  Bench() : graph(parameters()) {
    for (std::size_t i = 0; i < scalars; ++i) {
      values_[i] = Tensor{.data = &bits_[i], .dtype = dtypes[i / 3]};
      arguments_[i] = &values_[i];
    }
  }

  /// `any` is the type of the wildcards that have none. If it is Double, so are the reals.
  Matcher::Bindings fill(const Rule& rule, Type any) {
    Matcher::Bindings bindings;
    const Type real_type = any == Type::Double ? any : Type::Float;
    for (const Symbol& symbol : rule.before.symbols()) {
      if (symbol.kind == Symbol::Kind::Anything) bindings[symbol.value] = expression(any);
      const Type type = is_real(symbol.type) ? real_type : symbol.type;
      if (symbol.kind == Symbol::Kind::Typed) bindings[symbol.value] = expression(type);
      if (symbol.kind == Symbol::Kind::Constant) bindings[symbol.value] = graph.constant(type, {integer(), real()});
    }
    return bindings;
  }

  bool agree(Id before, Id after) {
    ir::Interpreter interpreter(graph, std::array{before, after}, arguments_);
    for (int round = 0; round < 24; ++round) {
      for (std::size_t i = 0; i < scalars; ++i) {
        bits_[i] = dtypes[i / 3] == DType::f32 ? std::bit_cast<std::uint32_t>(real()) : integer();
        if (dtypes[i / 3] == DType::f64) bits_[i] = std::bit_cast<std::int64_t>(double{real()});
        if (dtypes[i / 3] == DType::boolean) bits_[i] &= 1;
      }
      const auto position = [&] { return std::clamp(integer(), -limit, limit - 1); };
      const ir::Datum expected = interpreter.run({.q = position(), .kv = position()});
      if (!same_bits(expected, interpreter[after])) return false;
    }
    return true;
  }

  ir::Graph graph;

 private:
  static std::vector<Parameter> parameters() {
    std::vector<Parameter> list;
    for (std::size_t i = 0; i < scalars; ++i) {
      list.push_back({{std::string(name_of(dtypes[i / 3])) + "_" + std::to_string(i % 3), dtypes[i / 3], 0, true}});
    }
    return list;
  }

  std::int64_t integer() {
    static constexpr std::array<std::int64_t, 10> edges{
        ir::least_int, ir::least_int, 1LL << 62, 1LL << 31, -(1LL << 31), 1 << 24, 256, 128, 64, -128};
    const std::int64_t near = below(random_, 3) == 0 ? edges[below(random_, edges.size())] : 0;
    return ir::wrapping_add(near, below(random_, 7) - 3);
  }

  float real() {
    static constexpr std::array values{
        0.0F,  0.0F,   1.0F,     2.0F,      0.25F,     0.1F,     2.5F,
        3e38F, 1e-40F, 0x1p127F, 0x1p-126F, 0x1p-130F, infinity, std::numeric_limits<float>::quiet_NaN()};
    return values[below(random_, values.size())] * (below(random_, 2) == 0 ? 1.0F : -1.0F);
  }

  Id scalar(std::int64_t dtype) { return graph.make(Op::Scalar, {}, 3 * dtype + below(random_, 3)); }

  Id expression(Type type) {
    if (type == Type::Double) return scalar(6);
    if (type != Type::Int) return scalar(type == Type::Bool ? 0 : 1);
    switch (below(random_, 8)) {
      case 0: return graph.var(below(random_, 2) == 0 ? ir::Var::Q : ir::Var::Kv);
      case 1: return graph.make(Op::Add, {scalar(5), graph.integer(integer())});
      case 2: return graph.make(below(random_, 2) == 0 ? Op::Min : Op::Max, {scalar(2), graph.integer(integer())});
      case 3: return scalar(2);
      default: return scalar(2 + below(random_, 4));
    }
  }

  std::mt19937_64 random_;
  std::array<std::int64_t, scalars> bits_{};
  std::array<Value, scalars> values_;
  std::array<const Value*, scalars> arguments_{};
};

std::vector<const Rule*> all_rules() {
  std::vector<const Rule*> all;
  for (int op = 0; op <= static_cast<int>(Op::AllIn); ++op) {
    for (const Rule* rule : passes::rules::rules_for(static_cast<Op>(op))) all.push_back(rule);
  }
  return all;
}

/// The types that a rule's untyped wildcards can have.
std::vector<Type> types_for(const Rule& rule) {
  std::vector<Type> types;
  for (const Type type : {Type::Int, Type::Float, Type::Double, Type::Bool}) {
    Bench bench;
    try {
      Matcher(bench.graph).build(rule.before, bench.fill(rule, type));
      types.push_back(type);
    } catch (const Error& error) {
      REQUIRE(mentions(error, "ill-typed"));
    }
  }
  return types;
}

}  // namespace

TEST_CASE("every rule is true, and the simplifier reaches it", "[simplify]") {
  std::set<std::string_view> names;
  for (const Rule* rule : all_rules()) {
    INFO(rule->name);
    CHECK(names.insert(rule->name).second);
    const std::vector<Type> types = types_for(*rule);
    REQUIRE_FALSE(types.empty());

    Bench bench;
    Matcher matcher(bench.graph);
    const std::uint64_t wanted = seed_count(60);
    std::uint64_t applied = 0;
    bool reached = false;
    for (std::uint64_t attempt = 0; attempt < 200 * wanted && (applied < wanted || !reached); ++attempt) {
      const Id before = matcher.build(rule->before, bench.fill(*rule, types[attempt % types.size()]));
      const std::optional<Id> after = matcher.apply(*rule, std::vector(bench.graph[before].args));
      if (!after) continue;
      ++applied;
      if (!bench.agree(before, *after)) FAIL(print(bench.graph, before) << " is not " << print(bench.graph, *after));
      if (reached) continue;
      passes::Trace trace;
      passes::simplify(bench.graph, before, &trace);
      const std::string label = std::string(rule->name) + ":";
      reached = std::ranges::any_of(trace, [&](const std::string& line) { return line.starts_with(label); });
    }
    CHECK(applied >= wanted / 4);
    CHECK(reached);
  }
}

}  // namespace maskl::test
