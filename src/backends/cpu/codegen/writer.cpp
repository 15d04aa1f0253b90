#include "backends/cpu/codegen/writer.hpp"

#include <fmt/core.h>
#include <llvm/Config/llvm-config.h>

#include <algorithm>
#include <array>
#include <bit>

namespace maskl::cpu {
namespace {

/// LLVM's time for a block grows faster than its length.
constexpr std::size_t longest_block = 200;
/// Room for a box's 12 operands in 16 lanes.
constexpr int spill_cells = 12 * 16;

struct KindInfo {
  std::string_view type;
  std::string_view suffix;  ///< In an intrinsic's name.
  int bits;
};

const KindInfo& info_of(Kind kind) {
  static constexpr std::array<KindInfo, 7> table{{{"i1", "i1", 1},
                                                  {"i8", "i8", 8},
                                                  {"i16", "i16", 16},
                                                  {"i32", "i32", 32},
                                                  {"i64", "i64", 64},
                                                  {"float", "f32", 32},
                                                  {"double", "f64", 64}}};
  return table[static_cast<std::size_t>(kind)];
}

bool is_float(Kind kind) { return kind >= Kind::f32; }

std::string type_of(Kind kind, int lanes) {
  return lanes == 1 ? std::string(info_of(kind).type) : fmt::format("<{} x {}>", lanes, info_of(kind).type);
}

std::string suffix_of(Kind kind, int lanes) {
  return lanes == 1 ? fmt::format(".{}", info_of(kind).suffix) : fmt::format(".v{}{}", lanes, info_of(kind).suffix);
}

std::string type_of(const Reg& x) { return type_of(x.kind, x.lanes); }
std::string typed(const Reg& x) { return type_of(x) + " " + x.name; }

std::string pointer_to(const std::string& type) { return LLVM_VERSION_MAJOR >= 15 ? "ptr" : type + "*"; }

}  // namespace

int bits_of(Kind kind) { return info_of(kind).bits; }

Reg integer(Kind kind, std::int64_t value) {
  return {kind == Kind::i1 ? (value != 0 ? "true" : "false") : std::to_string(value), kind};
}

Reg real(Kind kind, double value) { return {fmt::format("0x{:016X}", std::bit_cast<std::uint64_t>(value)), kind}; }

Reg lane_numbers(int lanes) {
  std::string elements = "i32 0";
  for (int lane = 1; lane < lanes; ++lane) elements += fmt::format(", i32 {}", lane);
  return {"<" + elements + ">", Kind::i32, lanes};
}

std::string Writer::finish(std::string_view name) const {
  return fmt::format("define void @{}({}) nounwind {{\n{}{}  ret void\n}}\n", name, arguments_, entry_, body_);
}

Reg Writer::argument(std::string_view name) {
  arguments_ += fmt::format(", i64 %{}", name);
  return {fmt::format("%{}", name)};
}

Reg Writer::define(std::string& block, Kind kind, int lanes, const std::string& instruction) {
  Reg result{fmt::format("%t{}", names_++), kind, lanes};
  block += fmt::format("  {} = {}\n", result.name, instruction);
  return result;
}

std::string Writer::new_label() { return fmt::format("block{}", names_++); }

Reg Writer::emit(Kind kind, int lanes, const std::string& instruction) {
  if (++block_length_ % longest_block == 0) body_ += fmt::format("  br label %{0}\n{0}:\n", new_label());
  return define(body_, kind, lanes, instruction);
}

Reg Writer::address_of_slot(std::size_t index) {
  return define(entry_, Kind::i64, 1, fmt::format("add i64 %frame, {}", 8 * index));
}

Reg Writer::slot(std::size_t index) {
  Reg& known = slots_[index];
  if (known.name.empty()) {
    const std::string type = pointer_to("i64");
    const Reg at = define(entry_, Kind::i64, 1, fmt::format("inttoptr {} to {}", typed(address_of_slot(index)), type));
    known = define(entry_, Kind::i64, 1, fmt::format("load i64, {} {}", type, at.name));
  }
  return known;
}

Reg Writer::spread(const Reg& x, int lanes) {
  if (x.lanes >= lanes) return x;
  const std::string type = type_of(x.kind, lanes);
  const Reg first = emit(x.kind, lanes, fmt::format("insertelement {} poison, {}, i32 0", type, typed(x)));
  return emit(x.kind, lanes,
              fmt::format("shufflevector {}, {} poison, <{} x i32> zeroinitializer", typed(first), type, lanes));
}

Reg Writer::binary(std::string_view instruction, const Reg& x, const Reg& y) {
  const Reg left = spread(x, y.lanes);
  const Reg right = spread(y, x.lanes);
  return emit(x.kind, left.lanes, fmt::format("{} {}, {}", instruction, typed(left), right.name));
}

Reg Writer::negate(const Reg& x) {
  return is_float(x.kind) ? emit(x.kind, x.lanes, "fneg " + typed(x)) : binary("sub", integer(x.kind, 0), x);
}

Reg Writer::compare(std::string_view predicate, const Reg& x, const Reg& y) {
  Reg result = binary(fmt::format("{} {}", is_float(x.kind) ? "fcmp" : "icmp", predicate), x, y);
  result.kind = Kind::i1;
  return result;
}

Reg Writer::select(const Reg& condition, const Reg& x, const Reg& y) {
  const int lanes = std::max({condition.lanes, x.lanes, y.lanes});
  const Reg choice = spread(condition, lanes);
  const Reg left = spread(x, lanes);
  const Reg right = spread(y, lanes);
  return emit(x.kind, lanes, fmt::format("select {}, {}, {}", typed(choice), typed(left), typed(right)));
}

Reg Writer::cast(std::string_view instruction, const Reg& x, Kind kind) {
  return emit(kind, x.lanes, fmt::format("{} {} to {}", instruction, typed(x), type_of(kind, x.lanes)));
}

Reg Writer::resize(const Reg& x, Kind kind) {
  return x.kind == kind ? x : cast(x.kind < kind ? "sext" : "trunc", x, kind);
}

Reg Writer::pack(const Reg& condition) {
  const Kind kind = condition.lanes == 16 ? Kind::i16 : (condition.lanes == 8 ? Kind::i8 : Kind::i1);
  const Reg bits = emit(kind, 1, fmt::format("bitcast {} to {}", typed(condition), type_of(kind, 1)));
  return kind == Kind::i16 ? bits : cast("zext", bits, Kind::i16);
}

Reg Writer::intrinsic(std::string_view name, const Reg& x, Kind result, std::string_view flag) {
  const std::string head = fmt::format("{} @llvm.{}{}{}", type_of(result, x.lanes), name, suffix_of(result, x.lanes),
                                       result == x.kind ? "" : suffix_of(x.kind, x.lanes));
  declarations_->insert(fmt::format("declare {}({}{})\n", head, type_of(x), flag.empty() ? "" : ", i1"));
  return emit(result, x.lanes, fmt::format("call {}({}{}{})", head, typed(x), flag.empty() ? "" : ", i1 ", flag));
}

std::string Writer::pointer(const std::string& type, const Reg& address) {
  return emit(Kind::i64, 1, fmt::format("inttoptr {} to {}", typed(address), pointer_to(type))).name;
}

Reg Writer::load(Kind kind, int lanes, const Reg& address) {
  const std::string type = type_of(kind, lanes);
  return emit(kind, lanes, fmt::format("load {}, {} {}, align 1", type, pointer_to(type), pointer(type, address)));
}

Reg Writer::gather(Kind kind, const Reg& addresses) {
  if (addresses.lanes == 1) return load(kind, 1, addresses);
  // A function of its own, which only a program small enough to optimise inlines.
  const std::string type = type_of(kind, addresses.lanes);
  const std::string head = fmt::format("{} @gather{}", type, suffix_of(kind, addresses.lanes));
  Writer inner(*declarations_);
  Reg result{"poison", kind, addresses.lanes};
  for (int lane = 0; lane < addresses.lanes; ++lane) {
    const Reg address =
        inner.emit(Kind::i64, 1, fmt::format("extractelement {} %at, i32 {}", type_of(addresses), lane));
    const Reg element = inner.load(kind, 1, address);
    result = inner.emit(kind, result.lanes,
                        fmt::format("insertelement {}, {}, i32 {}", typed(result), typed(element), lane));
  }
  declarations_->insert(fmt::format("define internal {}({} %at) alwaysinline nounwind {{\n{}  ret {}\n}}\n", head,
                                    type_of(addresses), inner.body_, typed(result)));
  return emit(kind, addresses.lanes, fmt::format("call {}({})", head, typed(addresses)));
}

void Writer::store(const Reg& value, const Reg& address) {
  const std::string target = pointer(type_of(value), address);
  body_ += fmt::format("  store {}, {} {}, align 1\n", typed(value), pointer_to(type_of(value)), target);
}

Reg Writer::advance(const Reg& base, const Reg& index, std::int64_t bytes) {
  return binary("add", base, binary("mul", resize(index, Kind::i64), integer(Kind::i64, bytes)));
}

Reg Writer::spill_space() {
  if (spill_space_.name.empty()) {
    const Reg space = define(entry_, Kind::i64, 1, fmt::format("alloca i64, i32 {}, align 64", spill_cells));
    spill_space_ = define(entry_, Kind::i64, 1, fmt::format("ptrtoint {} {} to i64", pointer_to("i64"), space.name));
  }
  return spill_space_;
}

void Writer::call(const Reg& function, const std::vector<Reg>& arguments) {
  std::string types;
  std::string values;
  for (const Reg& each : arguments) {
    types += (types.empty() ? "" : ", ") + type_of(each);
    values += (values.empty() ? "" : ", ") + typed(each);
  }
  const std::string target = pointer(fmt::format("void ({})", types), function);
  body_ += fmt::format("  call void {}({})\n", target, values);
}

void Writer::call(std::string_view name) { body_ += fmt::format("  call void @{}(i64 %frame) noinline\n", name); }

Reg Writer::constants(std::string_view name, std::span<const std::uint32_t> words) {
  const std::string type = fmt::format("[{} x i8]", words.size_bytes());
  std::string text = fmt::format("@{} = private constant {} c\"", name, type);
  constexpr std::string_view digits = "0123456789ABCDEF";
  for (const std::byte byte : std::as_bytes(words)) {
    text += {'\\', digits[std::to_integer<int>(byte) / 16], digits[std::to_integer<int>(byte) % 16]};
  }
  declarations_->insert(text + "\"\n");
  return emit(Kind::i64, 1, fmt::format("ptrtoint {} @{} to i64", pointer_to(type), name));
}

Variable Writer::variable(const Reg& initial) {
  Variable variable{define(entry_, initial.kind, initial.lanes, "alloca " + type_of(initial))};
  set(variable, initial);
  return variable;
}

Reg Writer::get(const Variable& variable) {
  const Reg& place = variable.pointer;
  return emit(place.kind, place.lanes,
              fmt::format("load {}, {} {}", type_of(place), pointer_to(type_of(place)), place.name));
}

void Writer::set(const Variable& variable, const Reg& value) {
  const Reg& place = variable.pointer;
  const Reg contents = spread(value, place.lanes);
  body_ += fmt::format("  store {}, {} {}\n", typed(contents), pointer_to(type_of(place)), place.name);
}

void Writer::loop(const std::function<Reg()>& condition, const std::function<void()>& body) {
  const std::string label = new_label();
  body_ += fmt::format("  br label %{0}.test\n{0}.test:\n", label);
  const Reg again = compare("ne", pack(condition()), integer(Kind::i16, 0));
  body_ += fmt::format("  br {1}, label %{0}.body, label %{0}.done\n{0}.body:\n", label, typed(again));
  body();
  body_ += fmt::format("  br label %{0}.test\n{0}.done:\n", label);
}

void Writer::repeat(const Reg& count, const std::function<void(const Reg&)>& body) {
  const Variable counter = variable(integer(Kind::i64, 0));
  loop([&] { return compare("slt", get(counter), count); },
       [&] {
         const Reg step = get(counter);
         body(step);
         set(counter, binary("add", step, integer(Kind::i64, 1)));
       });
}

void Writer::choose(const Reg& index, std::size_t count, const std::function<void(std::size_t)>& write_case) {
  const std::string label = new_label();
  body_ += fmt::format("  switch {}, label %{}.done [", typed(index), label);
  for (std::size_t i = 0; i < count; ++i) body_ += fmt::format(" i32 {1}, label %{0}.{1}", label, i);
  body_ += " ]\n";
  for (std::size_t i = 0; i < count; ++i) {
    body_ += fmt::format("{}.{}:\n", label, i);
    write_case(i);
    body_ += fmt::format("  br label %{}.done\n", label);
  }
  body_ += label + ".done:\n";
}

}  // namespace maskl::cpu
