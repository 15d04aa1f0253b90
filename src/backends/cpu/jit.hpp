// LLVM, through its C interface: from a module's text to functions that this process can call.
#pragma once

#include <memory>
#include <string>

namespace maskl::cpu {

/// A module, compiled for this machine or found in the cache. Its functions last as long as it does.
class MachineCode {
 public:
  explicit MachineCode(const std::string& module);

  template <class Function>
  Function* find(const std::string& name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  void* address_of(const std::string& name) const;

  std::shared_ptr<void> jit_;
};

std::string optimised_text(const std::string& module);

/// Such as "LLVM 14.0.6 for znver3".
std::string compiler_name();

}  // namespace maskl::cpu
