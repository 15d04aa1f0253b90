// One PTX instruction on its way to becoming operations. A decoder takes the modifiers that it understands, and any
// that are left make the instruction unsupported.
#pragma once

#include <initializer_list>
#include <unordered_map>

#include "emulator/machine/warp.hpp"

namespace maskl::emulator {

/// Nothing recurses, so a function's parameters have fixed places in local memory, and one register says where it
/// returns to.
struct Callee {
  u32 label;
  Reg link;
  std::optional<Span> result;
  std::vector<Span> parameters;
};

struct Operand {
  /// One register, or a {list}, or the two of `a|b`, or an address's base and coordinates.
  std::vector<Reg> regs;
  i64 offset = 0;
  std::optional<u32> label;
  const Callee* callee = nullptr;
};

struct Type {
  enum Kind : u8 { bits, unsigned_int, signed_int, ieee, brain, e4m3, predicate };
  Kind kind;
  u32 width;
  bool is_pair = false;

  bool is_float() const { return kind == ieee || kind == brain || kind == e4m3; }
  bool is_signed() const { return kind == signed_int; }
};

/// Hands out a kernel's registers.
class Registers {
 public:
  explicit Registers(Kernel& kernel) : kernel_(kernel) {}

  Reg fresh() { return Reg{kernel_.registers++}; }
  Reg constant(u64 value);
  /// The same few serve every statement.
  Reg temporary(u32 number);

 private:
  Kernel& kernel_;
  std::unordered_map<u64, Reg> constants_;
  std::vector<Reg> temporaries_;
};

class Statement {
 public:
  Statement(Kernel& kernel, Registers& registers, std::string_view name);

  bool take(std::string_view modifier);
  /// The index of the one that is there.
  std::optional<u32> take_any(std::initializer_list<std::string_view> modifiers);
  u32 take_one(std::initializer_list<std::string_view> modifiers);
  /// The rest of a modifier that starts so.
  std::optional<std::string_view> take_prefixed(std::string_view prefix);
  void ignore(std::initializer_list<std::string_view> modifiers);
  /// The first that is left.
  Type take_type();
  std::optional<Type> peek_type() const;
  Space take_space();
  void check_all_taken() const;
  [[noreturn]] void unsupported() const;

  const Operand& operand(std::size_t index) const;
  Reg operator[](std::size_t index) const;
  Reg constant(u64 value) { return registers_.constant(value); }
  Reg temporary() { return registers_.temporary(temporaries_++); }

  /// From here on, a lane waits until the lanes that its value of `lanes` names are with it.
  void gather(Reg lanes) { members_ = lanes; }
  void gather_warp() { gather(constant(all_lanes)); }

  /// Appends `action(Warp&, Lanes)`.
  template <class Action>
  void emit(Action action) {
    struct Closure final : Operation {
      explicit Closure(Action& captured) : action(std::move(captured)) {}
      void run(Warp& warp, Lanes lanes) const override { action(warp, lanes); }
      Action action;
    };
    append(new Closure(action));
  }
  /// The operation that was emitted last runs with this rounding direction of <cfenv>.
  void round_last(int direction);

  std::string_view opcode;
  std::string_view text;
  std::vector<Operand> operands;
  std::optional<Reg> guard;
  bool guard_is_negated = false;
  Reg link{};  ///< Of the enclosing function.

 private:
  /// Takes ownership. A smart pointer here would be instantiated for every closure.
  void append(Operation* operation);

  Kernel& kernel_;
  Registers& registers_;
  std::string_view name_;
  std::vector<std::string_view> modifiers_;
  std::optional<Reg> members_;
  u32 temporaries_ = 0;
};

}  // namespace maskl::emulator
