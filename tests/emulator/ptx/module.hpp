// A PTX file's variables and functions. Bodies are decoded later, for the kernels that are asked for.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>

#include "emulator/machine/kernel.hpp"
#include "emulator/ptx/tokens.hpp"

namespace maskl::emulator {

struct Variable {
  std::string_view name;
  u32 alignment = 1;
  u32 element_bytes = 0;
  u32 bytes = 0;  ///< None for dynamic shared memory.

  /// From just after its state space, up to any initialiser.
  static Variable parse(Cursor& cursor);
};

struct Function {
  std::optional<Variable> result;
  std::vector<Variable> parameters;
  u32 most_threads = most_warps * warp_size;
  u32 least_blocks = 1;
  Cursor body;
};

class Module {
 public:
  explicit Module(std::string ptx);
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;

  const std::string text;
  u32 target = 0;  ///< 10 * major + minor
  bool is_for_target_alone = false;
  std::unordered_map<std::string_view, Function> functions;
  std::unordered_map<std::string_view, Variable> shared_variables;
  std::unordered_map<std::string_view, u64> global_addresses;

 private:
  void parse_function(Cursor& cursor);
  void parse_global(Cursor& cursor);

  std::vector<std::string_view> tokens_;
};

}  // namespace maskl::emulator
