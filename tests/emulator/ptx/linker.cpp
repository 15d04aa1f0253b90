#include "emulator/ptx/linker.hpp"

#include <algorithm>

#include "emulator/instructions/decoders.hpp"
#include "emulator/machine/card.hpp"
#include "emulator/machine/memory.hpp"

namespace maskl::emulator {
namespace {

u32 place_after(u32& used, const Variable& variable) {
  const u32 offset = round_up(used, variable.alignment);
  used = offset + variable.bytes;
  return offset;
}

class Linker {
 public:
  Linker(const Module& module, std::string_view name) : module_(module) {
    const Function& entry = module.functions.at(name);
    kernel_.name = name;
    kernel_.source = module.text;
    kernel_.most_threads = entry.most_threads;
    kernel_.least_blocks = entry.least_blocks;
    for (u32 index = 0; index < special_registers.size(); ++index) globals_[special_registers[index]] = {Reg{index}};
    globals_["_"] = {sink_register};
    globals_["WARP_SZ"] = {registers_.constant(warp_size)};
    for (const Variable& parameter : entry.parameters) {
      kernel_.parameters.push_back(
          {parameter_window + place_after(kernel_.parameter_bytes, parameter), parameter.bytes});
    }
    bodies_.push_back({&entry, &(callees_[name] = {new_label(), registers_.constant(exited), {}, kernel_.parameters})});
  }

  Kernel link() && {
    while (!bodies_.empty()) {
      const auto [function, callee] = bodies_.back();
      bodies_.pop_back();
      decode_function(*function, *callee);
    }
    const u32 dynamic_begin = round_up(shared_end_, dynamic_alignment_);
    kernel_.constants.emplace_back(dynamic_shared_, dynamic_begin);
    kernel_.static_shared_bytes = dynamic_begin - card().reserved_shared_bytes();
    return std::move(kernel_);
  }

 private:
  struct Symbol {
    std::optional<Reg> reg{};
    std::optional<u32> label{};
    const Callee* callee = nullptr;
  };
  using Scope = std::unordered_map<std::string_view, Symbol>;

  u32 new_label() {
    kernel_.labels.push_back(exited);
    return kernel_.labels.size() - 1;
  }

  Span place_local(const Variable& variable) {
    return {local_window + place_after(kernel_.local_bytes, variable), variable.bytes};
  }

  Symbol place_shared(const Variable& variable) {
    if (variable.bytes != 0) return {registers_.constant(place_after(shared_end_, variable))};
    dynamic_alignment_ = std::max(dynamic_alignment_, variable.alignment);
    return {dynamic_shared_};
  }

  Symbol place_function(std::string_view name, const Function& function) {
    Callee& callee = callees_[name] = {new_label(), registers_.fresh(), {}, {}};
    if (function.result) callee.result = place_local(*function.result);
    for (const Variable& parameter : function.parameters) callee.parameters.push_back(place_local(parameter));
    bodies_.emplace_back(&function, &callee);
    return {.callee = &callee};
  }

  Symbol place_global(std::string_view name) {
    if (module_.global_addresses.contains(name)) return {registers_.constant(module_.global_addresses.at(name))};
    if (module_.shared_variables.contains(name)) return place_shared(module_.shared_variables.at(name));
    if (module_.functions.contains(name)) return place_function(name, module_.functions.at(name));
    fault("the emulator does not know the PTX name '{}'", name);
  }

  /// Registers of a family such as %r<100>, and the module's names, get their places when they are first used.
  Symbol look_up(std::string_view name) {
    const std::string_view family = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (auto scope = scopes_.rbegin(); scope != scopes_.rend(); ++scope) {
      if (const auto found = scope->find(name); found != scope->end()) return found->second;
      if (const auto found = scope->find(family); found != scope->end() && !found->second.reg && !found->second.label) {
        return (*scope)[name] = {registers_.fresh()};
      }
    }
    if (!globals_.contains(name)) globals_[name] = place_global(name);
    return globals_[name];
  }

  void decode_function(const Function& function, const Callee& callee) {
    scopes_.assign(1, {});
    for (std::size_t i = 0; i < function.parameters.size(); ++i) {
      scopes_[0][function.parameters[i].name] = {registers_.constant(callee.parameters[i].address)};
    }
    if (function.result) scopes_[0][function.result->name] = {registers_.constant(callee.result->address)};
    kernel_.labels[callee.label] = kernel_.code.size();
    link_ = callee.link;
    cursor_ = function.body;
    cursor_.expect("{");
    decode_scope();
    Statement end(kernel_, registers_, "trap");
    end.text = function.body.peek();
    decode(end);
  }

  void declare_labels() {
    for (Cursor ahead = cursor_; ahead.peek() != "}";) {
      if (ahead.is_at_label()) scopes_.back()[ahead.peek()] = {.label = new_label()};
      if (ahead.peek() == "{") {
        ahead.skip_braces();
      } else {
        ahead.take();
      }
    }
  }

  void decode_scope() {
    scopes_.emplace_back();
    declare_labels();
    while (!cursor_.take_if("}")) {
      if (cursor_.take_if("{")) {
        decode_scope();
      } else if (cursor_.is_at_label()) {
        kernel_.labels[*look_up(cursor_.take()).label] = kernel_.code.size();
        cursor_.take();
      } else if (cursor_.peek().starts_with('.')) {
        declare();
      } else if (!cursor_.take_if(";")) {
        decode_statement();
      }
    }
    scopes_.pop_back();
  }

  void declare() {
    const std::string_view directive = cursor_.take();
    if (directive == ".reg" || directive.starts_with(".reg.")) {
      if (directive == ".reg") cursor_.take();
      declare_registers();
    } else if (directive == ".local" || directive == ".param") {
      const Variable variable = Variable::parse(cursor_);
      scopes_.back()[variable.name] = {registers_.constant(place_local(variable).address)};
    } else if (directive == ".shared") {
      const Variable variable = Variable::parse(cursor_);
      scopes_.back()[variable.name] = place_shared(variable);
    } else if (directive != ".pragma") {
      fault("the emulator lacks the PTX directive '{}'", directive);
    }
    cursor_.skip_past(";");
  }

  void declare_registers() {
    do {
      Symbol& symbol = scopes_.back()[cursor_.take()];
      if (cursor_.take_if("<")) {
        cursor_.skip_past(">");
      } else {
        symbol.reg = registers_.fresh();
      }
    } while (cursor_.take_if(","));
  }

  void decode_statement() {
    const char* begin = cursor_.peek().data();
    const bool is_guarded = cursor_.take_if("@");
    const bool is_negated = cursor_.take_if("!");
    const std::optional<Reg> guard = is_guarded ? look_up(cursor_.take()).reg : std::nullopt;
    Statement statement(kernel_, registers_, cursor_.take());
    statement.guard = guard;
    statement.guard_is_negated = is_negated;
    statement.link = link_;
    while (cursor_.peek() != ";") {
      parse_operand(statement.operands.emplace_back());
      cursor_.take_if(",");
    }
    statement.text = {begin, cursor_.take().data()};
    decode(statement);
    statement.check_all_taken();
  }

  void parse_operand(Operand& operand) {
    for (const auto& [open, close] : {std::pair{"{", "}"}, {"[", "]"}, {"(", ")"}}) {
      if (!cursor_.take_if(open)) continue;
      while (!cursor_.take_if(close)) {
        parse_operand(operand);
        cursor_.take_if(",");
      }
      return;
    }
    do {
      const Symbol symbol =
          cursor_.is_at_number() ? Symbol{registers_.constant(cursor_.take_number())} : look_up(cursor_.take());
      if (symbol.reg) operand.regs.push_back(*symbol.reg);
      operand.label = symbol.label;
      operand.callee = symbol.callee;
    } while (cursor_.take_if("|"));
    while (cursor_.take_if("+")) operand.offset += static_cast<i64>(cursor_.take_number());
  }

  const Module& module_;
  Kernel kernel_;
  Registers registers_{kernel_};
  std::unordered_map<std::string_view, Callee> callees_;
  std::vector<std::pair<const Function*, const Callee*>> bodies_;  ///< Still to decode.
  Scope globals_;
  std::vector<Scope> scopes_;
  Cursor cursor_;
  Reg link_{};
  u32 shared_end_ = card().reserved_shared_bytes();
  u32 dynamic_alignment_ = 1;
  Reg dynamic_shared_ = registers_.fresh();
};

}  // namespace

Kernel link(const Module& module, std::string_view name) { return Linker(module, name).link(); }

}  // namespace maskl::emulator
