// Writes one function as LLVM's text, which means the same to every release from 14 on. Addresses are i64 values.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace maskl::cpu {

enum class Kind : std::uint8_t { i1, i8, i16, i32, i64, f32, f64 };
int bits_of(Kind kind);

/// A constant or a register. One lane is a scalar, which is spread wherever it meets a vector.
struct Reg {
  std::string name{};
  Kind kind = Kind::i64;
  int lanes = 1;
};

/// A place on the stack, for what a loop changes.
struct Variable {
  Reg pointer;  ///< Its kind and lanes are those of the contents.
};

Reg integer(Kind kind, std::int64_t value);
Reg real(Kind kind, double value);
/// The i32 vector 0, 1, 2...
Reg lane_numbers(int lanes);

class Writer {
 public:
  /// What the function needs from outside goes into `declarations`. Its first argument is the address of a frame.
  explicit Writer(std::set<std::string>& declarations) : declarations_(&declarations) {}

  /// The whole definition. Every argument is an i64.
  std::string finish(std::string_view name) const;
  Reg argument(std::string_view name);

  Reg slot(std::size_t index);
  Reg address_of_slot(std::size_t index);

  Reg spread(const Reg& x, int lanes);
  /// An instruction such as "add" or "fmul".
  Reg binary(std::string_view instruction, const Reg& x, const Reg& y);
  Reg negate(const Reg& x);
  /// A predicate such as "slt" or "oeq".
  Reg compare(std::string_view predicate, const Reg& x, const Reg& y);
  Reg select(const Reg& condition, const Reg& x, const Reg& y);
  /// An instruction such as "zext" or "bitcast".
  Reg cast(std::string_view instruction, const Reg& x, Kind kind);
  /// Truncates or sign-extends, if need be.
  Reg resize(const Reg& x, Kind kind);
  /// Bit i of the i16 is lane i of the condition.
  Reg pack(const Reg& condition);
  /// One of LLVM's intrinsics of one operand, such as "sqrt". `flag` is a further i1 argument.
  Reg intrinsic(std::string_view name, const Reg& x, Kind result, std::string_view flag = {});

  Reg load(Kind kind, int lanes, const Reg& address);
  /// One element from the address in each lane.
  Reg gather(Kind kind, const Reg& addresses);
  void store(const Reg& value, const Reg& address);
  /// base + index * bytes
  Reg advance(const Reg& base, const Reg& index, std::int64_t bytes);

  /// The address of stack space that every use of it shares.
  Reg spill_space();
  /// Calls a function at an address, whose arguments all take 64 bits.
  void call(const Reg& function, const std::vector<Reg>& arguments);

  /// Calls a function of the module that takes the frame alone.
  void call(std::string_view name);
  /// The address of constant words, which this adds to the module.
  Reg constants(std::string_view name, std::span<const std::uint32_t> words);

  Variable variable(const Reg& initial);
  Reg get(const Variable& variable);
  void set(const Variable& variable, const Reg& value);
  /// Runs `body` for as long as `condition` holds in any lane.
  void loop(const std::function<Reg()>& condition, const std::function<void()>& body);
  /// Runs `body` for each i64 from 0 up to `count`.
  void repeat(const Reg& count, const std::function<void(const Reg&)>& body);
  /// Runs the one of `count` cases that the i32 `index` names.
  void choose(const Reg& index, std::size_t count, const std::function<void(std::size_t)>& write_case);

 private:
  Reg define(std::string& block, Kind kind, int lanes, const std::string& instruction);
  Reg emit(Kind kind, int lanes, const std::string& instruction);
  std::string pointer(const std::string& type, const Reg& address);
  std::string new_label();

  std::set<std::string>* declarations_;
  std::string arguments_ = "i64 %frame";
  /// Stack space and reads of the frame come first, so that they precede every use.
  std::string entry_;
  std::string body_;
  std::map<std::size_t, Reg> slots_;
  Reg spill_space_;
  std::size_t names_ = 0;
  std::size_t block_length_ = 0;
};

}  // namespace maskl::cpu
