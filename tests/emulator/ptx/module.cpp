#include "emulator/ptx/module.hpp"

#include <cstring>

#include "emulator/machine/memory.hpp"

namespace maskl::emulator {
namespace {

std::vector<Variable> parse_parameters(Cursor& cursor) {
  std::vector<Variable> parameters;
  if (!cursor.take_if("(")) return parameters;
  while (!cursor.take_if(")")) {
    cursor.expect(".param");
    parameters.push_back(Variable::parse(cursor));
    cursor.take_if(",");
  }
  return parameters;
}

u32 parse_product(Cursor& cursor) {
  u64 product = cursor.take_number();
  while (cursor.take_if(",")) product *= cursor.take_number();
  return product;
}

}  // namespace

Variable Variable::parse(Cursor& cursor) {
  Variable variable;
  if (cursor.take_if(".align")) variable.alignment = cursor.take_number();
  variable.bytes = variable.element_bytes = value_of(cursor.take().substr(2)) / 8;
  variable.alignment = std::max(variable.alignment, variable.element_bytes);
  // This describes what a pointer points to.
  if (cursor.take_if(".ptr")) {
    cursor.skip_past(".align");
    cursor.take();
  }
  variable.name = cursor.take();
  if (cursor.take_if("[")) {
    variable.bytes *= cursor.is_at_number() ? cursor.take_number() : 0;
    cursor.expect("]");
  }
  return variable;
}

Module::Module(std::string ptx) : text(std::move(ptx)), tokens_(tokens_of(text)) {
  for (Cursor cursor(tokens_.data()); !cursor.peek().empty();) {
    const std::string_view word = cursor.take();
    if (word == ".version" || word == ".address_size") {
      cursor.take();
    } else if (word == ".target") {
      const std::string_view name = cursor.take();
      is_for_target_alone = name.ends_with('a');
      target = value_of(name.substr(3, name.find_last_of("0123456789") - 2));
    } else if (word == ".entry" || word == ".func") {
      parse_function(cursor);
    } else if (word == ".global" || word == ".const") {
      parse_global(cursor);
    } else if (word == ".shared") {
      const Variable variable = Variable::parse(cursor);
      shared_variables[variable.name] = variable;
      cursor.expect(";");
    } else if (word != ".visible" && word != ".extern" && word != ".weak") {
      fault("the emulator lacks the PTX directive '{}'", word);
    }
  }
}

void Module::parse_function(Cursor& cursor) {
  Function function;
  for (const Variable& result : parse_parameters(cursor)) function.result = result;
  const std::string_view name = cursor.take();
  function.parameters = parse_parameters(cursor);
  while (cursor.peek() != "{") {
    const std::string_view word = cursor.take();
    if (word == ";") return;
    if (word == ".maxntid") function.most_threads = parse_product(cursor);
    if (word == ".minnctapersm") function.least_blocks = cursor.take_number();
  }
  function.body = cursor;
  cursor.skip_braces();
  functions[name] = std::move(function);
}

void Module::parse_global(Cursor& cursor) {
  const Variable variable = Variable::parse(cursor);
  const u64 address = global_addresses[variable.name] = global_memory().allocate(variable.bytes);
  std::memset(global_memory().at(address, variable.bytes), 0, variable.bytes);
  if (cursor.take_if("=")) {
    cursor.take_if("{");
    u64 element = address;
    do {
      const u64 value = cursor.take_number();
      std::memcpy(global_memory().at(element, variable.element_bytes), &value, variable.element_bytes);
      element += variable.element_bytes;
    } while (cursor.take_if(","));
    cursor.take_if("}");
  }
  cursor.expect(";");
}

}  // namespace maskl::emulator
