// The operators of the IR. grammar/arithmetic.md gives their meaning.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace maskl::ir {

enum class Type : std::uint8_t { Bool, Int, Float };

/// Operands of one operator share one type: lowering makes every conversion explicit.
enum class Op : std::uint8_t {
  Const,  // imm: the int, 0 or 1, or the float's bits
  Var,    // imm: a Var

  // imm: a parameter. `row` stands for one index per axis but the last.
  Scalar,   // ()
  Load,     // (index per axis)
  Len,      // (row): 0 when the row is out of range
  Count,    // (row, value, i): value has the type of an element
  Segment,  // (row, i): found by bisection, on an int tensor
  In,       // (row, x): x has the type of an element

  // Int or Float.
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

  // Float.
  Div,
  Pow,
  Exp,
  Exp2,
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
  Floor,
  Ceil,
  Round,

  // Lt and Le take Int or Float; Eq and Ne take any type.
  Lt,
  Le,
  Eq,
  Ne,
  Not,
  And,
  Or,
  Select,   // (condition, x, y)
  ToInt,    // from Bool or Float
  ToFloat,  // from Bool or Int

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
  Score,  // the only Float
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

/// A set of types.
using Types = std::uint8_t;
constexpr Types only(Type type) { return static_cast<Types>(1U << static_cast<unsigned>(type)); }

struct OpInfo {
  Op op;
  std::string_view name;
  /// How many operands of one type it takes; 0 for leaves, Select, and reads of parameters and tables.
  int arity = 0;
  Types takes = 0;
  std::optional<Type> gives{};  ///< The operands' type unless given.
  bool commutes = false;
};
const OpInfo& info_of(Op op);

/// Whether imm is a parameter.
constexpr bool reads_parameter(Op op) { return (op >= Op::Scalar && op <= Op::In) || op >= Op::BoxMin; }
/// Whether imm is a table or a summary.
constexpr bool reads_table(Op op) { return op >= Op::Prefix && op <= Op::Summary; }

/// "bool", "int" or "float".
std::string_view name_of(Type type);
/// A lower-case identifier, such as "floor_div".
std::string_view name_of(Op op);
/// As the language spells it, such as "q_offset".
std::string_view name_of(Var var);

}  // namespace maskl::ir
