#include "emulator/ptx/statement.hpp"

#include <algorithm>
#include <cfenv>

namespace maskl::emulator {
namespace {

std::optional<Type> type_named(std::string_view name) {
  if (name == "pred") return Type{Type::predicate, 1};
  const bool is_pair = name.ends_with("x2");
  if (is_pair) name.remove_suffix(2);
  if (name == "bf16") return Type{Type::brain, 16, is_pair};
  if (name == "e4m3") return Type{Type::e4m3, 8, is_pair};
  const std::size_t kind = std::string_view("busf").find(name.substr(0, 1));
  if (name.empty() || kind == std::string_view::npos) return std::nullopt;
  u32 width = 8;
  for (const std::string_view digits : {"8", "16", "32", "64"}) {
    if (name.substr(1) == digits) return Type{static_cast<Type::Kind>(kind), width, is_pair};
    width *= 2;
  }
  return std::nullopt;
}

}  // namespace

Reg Registers::constant(u64 value) {
  const auto [entry, is_new] = constants_.try_emplace(value);
  if (is_new) kernel_.constants.emplace_back(entry->second = fresh(), value);
  return entry->second;
}

Reg Registers::temporary(u32 number) {
  while (temporaries_.size() <= number) temporaries_.push_back(fresh());
  return temporaries_[number];
}

Statement::Statement(Kernel& kernel, Registers& registers, std::string_view name)
    : opcode(name.substr(0, name.find('.'))), kernel_(kernel), registers_(registers), name_(name) {
  for (name.remove_prefix(opcode.size()); !name.empty(); name.remove_prefix(1 + modifiers_.back().size())) {
    modifiers_.push_back(name.substr(1, name.find('.', 1) - 1));
  }
}

bool Statement::take(std::string_view modifier) {
  const auto found = std::find(modifiers_.begin(), modifiers_.end(), modifier);
  if (found == modifiers_.end()) return false;
  modifiers_.erase(found);
  return true;
}

std::optional<u32> Statement::take_any(std::initializer_list<std::string_view> modifiers) {
  for (u32 index = 0; index < modifiers.size(); ++index) {
    if (take(modifiers.begin()[index])) return index;
  }
  return std::nullopt;
}

u32 Statement::take_one(std::initializer_list<std::string_view> modifiers) {
  const std::optional<u32> index = take_any(modifiers);
  if (!index) unsupported();
  return *index;
}

std::optional<std::string_view> Statement::take_prefixed(std::string_view prefix) {
  for (const std::string_view modifier : modifiers_) {
    if (modifier.starts_with(prefix) && take(modifier)) return modifier.substr(prefix.size());
  }
  return std::nullopt;
}

void Statement::ignore(std::initializer_list<std::string_view> modifiers) {
  for (const std::string_view modifier : modifiers) take(modifier);
}

std::optional<Type> Statement::peek_type() const {
  for (const std::string_view modifier : modifiers_) {
    if (const std::optional<Type> type = type_named(modifier)) return type;
  }
  return std::nullopt;
}

Type Statement::take_type() {
  for (const std::string_view modifier : modifiers_) {
    if (const std::optional<Type> type = type_named(modifier); type && take(modifier)) return *type;
  }
  unsupported();
}

/// A launch has no clusters, so a cluster's shared memory is the block's.
Space Statement::take_space() {
  if (take("global")) return Space::global;
  if (take_any({"shared", "shared::cta", "shared::cluster"})) return Space::shared;
  ignore({"param", "param::entry", "param::func", "local", "const"});
  return Space::generic;
}

void Statement::check_all_taken() const {
  if (!modifiers_.empty()) unsupported();
}

void Statement::unsupported() const { fault("the emulator lacks the PTX instruction {}", name_); }

const Operand& Statement::operand(std::size_t index) const {
  if (index >= operands.size()) unsupported();
  return operands[index];
}

Reg Statement::operator[](std::size_t index) const {
  if (operand(index).regs.size() != 1) unsupported();
  return operands[index].regs[0];
}

void Statement::append(Operation* operation) {
  kernel_.code.push_back({std::unique_ptr<Operation>(operation), guard, guard_is_negated, members_, text});
}

void Statement::round_last(int direction) {
  if (direction == FE_TONEAREST) return;
  std::unique_ptr<Operation> inner = std::move(kernel_.code.back().operation);
  kernel_.code.pop_back();
  emit([operation = std::move(inner), direction](Warp& warp, Lanes lanes) {
    std::fesetround(direction);
    operation->run(warp, lanes);
    std::fesetround(FE_TONEAREST);
  });
}

}  // namespace maskl::emulator
