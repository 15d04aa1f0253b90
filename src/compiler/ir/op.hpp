// The operators of the IR. grammar/arithmetic.md gives their meaning.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace maskl::ir {

/// A Float has 32 bits and a Double 64. Both are called reals.
enum class Type : std::uint8_t { Bool, Int, Float, Double };
constexpr bool is_real(Type type) { return type >= Type::Float; }

/// Operands of one operator share one type: lowering makes every conversion explicit.
enum class Op : std::uint8_t {
  Const,  // imm: the int, 0 or 1, or the float's bits
  Var,    // imm: a Var

  // imm: a parameter. `row` stands for one index per axis but the last.
  Scalar,   // ()
  Load,     // (index per axis)
  Len,      // (an index for each of the first k axes): the size of axis k, or 0 when they are out of range
  Count,    // (row, value, i): value has the type of an element
  Segment,  // (row, i): found by bisection, on an int tensor
  In,       // (row, x): x has the type of an element

  // Ints or reals.
  Neg,
  Abs,
  Sign,
  Add,
  Sub,
  Mul,
  Min,
  Max,

  // Int.
  FloorDiv,
  Mod,
  Shl,
  Shr,
  BitAnd,
  BitOr,
  BitXor,
  BitNot,
  ILog2,
  Mix,  // (state, x): one step of hash()

  // Reals.
  Div,
  Pow,
  Exp,
  Exp2,
  Expm1,
  Log,
  Log2,
  Log1p,
  Sqrt,
  Rsqrt,
  Tanh,
  Sigmoid,
  Erf,
  Sin,
  Cos,
  Tan,
  Atan,
  Floor,
  Ceil,
  Round,
  Fmod,
  Bf16,          // of a Float: the nearest that bfloat16 holds
  F16,           // likewise
  WithGradient,  // (value, carrier): the value, whose gradient goes to the carrier

  // Lt and Le take Ints or reals; Eq and Ne take any type.
  Lt,
  Le,
  Eq,
  Ne,
  Not,
  And,
  Or,
  Select,  // (condition, x, y)
  ToInt,   // each conversion takes any other type
  ToFloat,
  ToDouble,

  // Made by passes/hoist. imm: an index into its tables.
  Prefix,  // (i): 0 for i < 0 or an empty row, else the count table's entry at min(i, last)
  Token,   // (): the token table's entry for this pair's query or key

  // Made by passes/bounds.
  Summary,  // (): imm is an index into its summaries

  // imm: a bool or int tensor. A box is (first, last) for each axis in turn; its indices are read as Load would.
  // When a box holds more than box_budget elements, or its last index is below its first, these give up, as noted.
  BoxMin,  // (box): the least element, as an Int; gives up with the least Int
  BoxMax,  // (box): the greatest; gives up with the greatest Int
  AnyIn,   // (box of rows, low, high): some row holds some x in [low, high]; gives up with true
  AllIn,   // (box of rows, low, high): every row holds every x in [low, high]; gives up with false
};

// A switch over operators has no default, so that it stops compiling when one is added. It names the groups that are
// not its business, as in `case MASKL_INT_OPS:`.
#pragma GCC diagnostic error "-Wswitch"
// clang-format off
#define MASKL_READ_OPS ir::Op::Const: case ir::Op::Var: case ir::Op::Scalar: case ir::Op::Load: case ir::Op::Len: \
  case ir::Op::Count: case ir::Op::Segment: case ir::Op::In: case ir::Op::Prefix: case ir::Op::Token: \
  case ir::Op::Summary: case ir::Op::BoxMin: case ir::Op::BoxMax: case ir::Op::AnyIn: case ir::Op::AllIn
#define MASKL_NUMBER_OPS ir::Op::Neg: case ir::Op::Abs: case ir::Op::Sign: case ir::Op::Add: case ir::Op::Sub: \
  case ir::Op::Mul: case ir::Op::Min: case ir::Op::Max
#define MASKL_INT_OPS ir::Op::FloorDiv: case ir::Op::Mod: case ir::Op::Shl: case ir::Op::Shr: case ir::Op::BitAnd: \
  case ir::Op::BitOr: case ir::Op::BitXor: case ir::Op::BitNot: case ir::Op::ILog2: case ir::Op::Mix
#define MASKL_REAL_OPS ir::Op::Div: case ir::Op::Pow: case ir::Op::Exp: case ir::Op::Exp2: case ir::Op::Expm1: \
  case ir::Op::Log: case ir::Op::Log2: case ir::Op::Log1p: case ir::Op::Sqrt: case ir::Op::Rsqrt: case ir::Op::Tanh: \
  case ir::Op::Sigmoid: case ir::Op::Erf: case ir::Op::Sin: case ir::Op::Cos: case ir::Op::Tan: case ir::Op::Atan: \
  case ir::Op::Floor: case ir::Op::Ceil: case ir::Op::Round: case ir::Op::Fmod: case ir::Op::Bf16: case ir::Op::F16: \
  case ir::Op::WithGradient
#define MASKL_COMPARISON_OPS ir::Op::Lt: case ir::Op::Le: case ir::Op::Eq: case ir::Op::Ne
#define MASKL_LOGIC_OPS ir::Op::Not: case ir::Op::And: case ir::Op::Or
#define MASKL_CONVERSION_OPS ir::Op::ToInt: case ir::Op::ToFloat: case ir::Op::ToDouble
// clang-format on

/// AnyIn counts rows x row length against it, and AllIn that times the number of values.
inline constexpr std::int64_t box_budget = 4096;

enum class Var : std::uint8_t {
  B,
  H,
  Q,
  Kv,
  QOffset,
  KvOffset,
  QStart,
  KvStart,
  QLen,
  KvLen,
  NumHeads,
  NumKvHeads,
  Score,  // the only real, a Float
  // The positions at a tile's corners, inclusive and in range. Tile bounds use them in place of Q and Kv.
  QFirst,
  QLast,
  KvFirst,
  KvLast,
};

/// What a value depends on, as a set of bits.
using Uses = std::uint8_t;
inline constexpr Uses uses_b = 1;         // b itself
inline constexpr Uses uses_sequence = 2;  // a length, start or offset, which may differ between sequences
inline constexpr Uses uses_h = 4;
inline constexpr Uses uses_q = 8;    // also QFirst, QLast, and query tokens and summaries
inline constexpr Uses uses_kv = 16;  // likewise
inline constexpr Uses uses_score = 32;
inline constexpr Uses uses_memory = 64;  // a tensor of rank 1 or more, or a table
inline constexpr Uses uses_entry = 128;  // only while lowering: the place in a row that is yet to be reduced

/// A set of types.
using Types = std::uint8_t;
constexpr Types only(Type type) { return static_cast<Types>(1U << static_cast<unsigned>(type)); }

/// What an operator does to reals, which says what it costs and how exactly its operands must be known.
enum class Curve : std::uint8_t {
  Plain,     ///< Continuous and cheap, or not on reals.
  Smooth,    ///< Costly, and a small relative error in an operand makes a small error in the result.
  Bounded,   ///< Smooth, with a result of at most about 1.
  Periodic,  ///< Smooth only while its operand is small.
  Steps,     ///< A rounding error in an operand can move the result by a whole step.
};

struct OpInfo {
  Op op;
  std::string_view name;
  /// How many operands of one type it takes; 0 for leaves, Select, and reads of parameters and tables.
  int arity = 0;
  Types takes = 0;
  std::optional<Type> gives{};  ///< The operands' type unless given.
  bool commutes = false;
  Curve curve = Curve::Plain;

  bool is_costly() const { return curve != Curve::Plain && curve != Curve::Steps; }
};
const OpInfo& info_of(Op op);

/// Whether the language calls it by its name, as a function of reals.
constexpr bool is_real_function(Op op) { return op > Op::Div && op < Op::WithGradient; }
/// Whether imm is a parameter.
constexpr bool reads_parameter(Op op) { return (op >= Op::Scalar && op <= Op::In) || op >= Op::BoxMin; }
/// Whether imm is a table or a summary.
constexpr bool reads_table(Op op) { return op >= Op::Prefix && op <= Op::Summary; }

/// "bool", "int", "float" or "double".
std::string_view name_of(Type type);
/// A lower-case identifier, such as "floor_div".
std::string_view name_of(Op op);
/// As the language spells it, such as "q_offset".
std::string_view name_of(Var var);

}  // namespace maskl::ir
