#include "backends/cpu/jit.hpp"

#include <llvm-c/Analysis.h>
#include <llvm-c/Core.h>
#include <llvm-c/IRReader.h>
#include <llvm-c/LLJIT.h>
#include <llvm-c/Target.h>
#include <llvm-c/TargetMachine.h>
#include <llvm-c/Transforms/PassBuilder.h>

#include <cmath>
#include <cstring>
#include <mutex>
#include <vector>

#include "core/counters.hpp"
#include "core/fail.hpp"
#include "core/fork.hpp"
#include "runtime/cache/cache.hpp"

namespace maskl::cpu {
namespace {

/// The optimiser's time grows faster than its input, so a module with more text than this goes without.
constexpr std::size_t largest_optimised_module = 1 << 20;
constexpr const char* pipeline = "default<O1>";

#if LLVM_VERSION_MAJOR >= 15
using Symbol = LLVMOrcCSymbolMapPair;
#else
using Symbol = LLVMJITCSymbolMapPair;
#endif

template <class Handle, class Result>
auto owned(Handle* handle, Result (*dispose)(Handle*)) {
  return std::unique_ptr<Handle, Result (*)(Handle*)>(handle, dispose);
}

std::string take(char* message) { return owned(message, LLVMDisposeMessage).get(); }

void check(LLVMErrorRef error, std::string_view action) {
  if (error == nullptr) return;
  fail(ErrorCode::compiler, "LLVM failed to {}: {}", action,
       owned(LLVMGetErrorMessage(error), LLVMDisposeErrorMessage).get());
}

/// For a call that fails with a true result and a message.
template <class Call>
void check_call(std::string_view action, Call call) {
  char* text = nullptr;
  const bool failed = call(&text) != 0;
  const auto message = owned(text, LLVMDisposeMessage);
  if (failed) fail(ErrorCode::compiler, "LLVM failed to {}: {}", action, message ? message.get() : "");
}

struct Host {
  ForkGuard guard;  ///< Every use of LLVM starts here, and LLVM has locks of its own.
  std::string triple = take(LLVMGetDefaultTargetTriple());
  std::string processor = take(LLVMGetHostCPUName());
  std::string features = take(LLVMGetHostCPUFeatures());

  Host() {
    static std::once_flag once;
    std::call_once(once, [] {
      LLVMInitializeNativeTarget();
      LLVMInitializeNativeAsmPrinter();
    });
  }
};

/// Parses and optimises a module, then returns what `use` makes of it and its target machine.
template <class Use>
std::string with_module(const std::string& text, const Host& host, Use use) {
  const bool is_small = text.size() <= largest_optimised_module;
  LLVMTargetRef target = nullptr;
  check_call("find this machine",
             [&](char** error) { return LLVMGetTargetFromTriple(host.triple.c_str(), &target, error); });
  const auto machine =
      owned(LLVMCreateTargetMachine(target, host.triple.c_str(), host.processor.c_str(), host.features.c_str(),
                                    is_small ? LLVMCodeGenLevelDefault : LLVMCodeGenLevelNone, LLVMRelocDefault,
                                    LLVMCodeModelJITDefault),
            LLVMDisposeTargetMachine);

  const auto context = owned(LLVMContextCreate(), LLVMContextDispose);
  LLVMModuleRef parsed = nullptr;
  check_call("parse", [&](char** error) {
    LLVMMemoryBufferRef buffer = LLVMCreateMemoryBufferWithMemoryRange(text.c_str(), text.size(), "maskl", 1);
    return LLVMParseIRInContext(context.get(), buffer, &parsed, error);
  });
  const auto module = owned(parsed, LLVMDisposeModule);
  LLVMSetTarget(parsed, host.triple.c_str());
  LLVMSetModuleDataLayout(parsed, owned(LLVMCreateTargetDataLayout(machine.get()), LLVMDisposeTargetData).get());
  check_call("verify", [&](char** error) { return LLVMVerifyModule(parsed, LLVMReturnStatusAction, error); });
  if (is_small) {
    const auto options = owned(LLVMCreatePassBuilderOptions(), LLVMDisposePassBuilderOptions);
    check(LLVMRunPasses(parsed, pipeline, machine.get(), options.get()), "optimise");
  }
  return use(parsed, machine.get());
}

std::string object_of(LLVMModuleRef module, LLVMTargetMachineRef machine) {
  LLVMMemoryBufferRef emitted = nullptr;
  check_call("compile", [&](char** error) {
    return LLVMTargetMachineEmitToMemoryBuffer(machine, module, LLVMObjectFile, error, &emitted);
  });
  const auto object = owned(emitted, LLVMDisposeMemoryBuffer);
  ++counted::compilations;
  return {LLVMGetBufferStart(emitted), LLVMGetBufferSize(emitted)};
}

/// What LLVM calls where the machine lacks an instruction. The C library need not be visible to a search by name.
void define_library_functions(LLVMOrcLLJITRef jit) {
  std::vector<Symbol> symbols;
  const auto add = [&](const char* name, auto* function) {
    const LLVMJITSymbolFlags flags{LLVMJITSymbolGenericFlagsExported | LLVMJITSymbolGenericFlagsCallable, 0};
    symbols.push_back({LLVMOrcLLJITMangleAndIntern(jit, name), {reinterpret_cast<std::uintptr_t>(function), flags}});
  };
  add("floor", static_cast<double (*)(double)>(::floor));
  add("floorf", ::floorf);
  add("ceilf", ::ceilf);
  add("nearbyintf", ::nearbyintf);
  add("memset", ::memset);
  add("memcpy", ::memcpy);
  add("memmove", ::memmove);
  check(LLVMOrcJITDylibDefine(LLVMOrcLLJITGetMainJITDylib(jit), LLVMOrcAbsoluteSymbols(symbols.data(), symbols.size())),
        "define symbols");
}

}  // namespace

MachineCode::MachineCode(const std::string& module) {
  const Host host;
  cache::Key key;
  key.add("module", module).add("llvm", LLVM_VERSION_STRING).add("pipeline", pipeline);
  key.add("triple", host.triple).add("processor", host.processor).add("features", host.features);
  const auto object = cache::get_or_build(key, [&] { return with_module(module, host, object_of); });

  LLVMOrcLLJITRef jit = nullptr;
  check(LLVMOrcCreateLLJIT(&jit, nullptr), "start");
  jit_.reset(jit, [](LLVMOrcLLJITRef done) {
    const ForkGuard guard;
    LLVMConsumeError(LLVMOrcDisposeLLJIT(done));
  });
  // LLVM would print what goes wrong in linking. The look-up that needed it fails too.
  const auto ignore = [](void* /*context*/, LLVMErrorRef error) { LLVMConsumeError(error); };
  LLVMOrcExecutionSessionSetErrorReporter(LLVMOrcLLJITGetExecutionSession(jit), ignore, nullptr);
  define_library_functions(jit);
  LLVMMemoryBufferRef buffer = LLVMCreateMemoryBufferWithMemoryRangeCopy(object->data(), object->size(), "maskl");
  check(LLVMOrcLLJITAddObjectFile(jit, LLVMOrcLLJITGetMainJITDylib(jit), buffer), "load");
}

void* MachineCode::address_of(const std::string& name) const {
  const ForkGuard guard;
  LLVMOrcExecutorAddress address = 0;
  check(LLVMOrcLLJITLookup(static_cast<LLVMOrcLLJITRef>(jit_.get()), &address, name.c_str()), "link");
  return reinterpret_cast<void*>(address);
}

std::string optimised_text(const std::string& module) {
  return with_module(module, Host(), [](LLVMModuleRef optimised, LLVMTargetMachineRef /*machine*/) {
    return take(LLVMPrintModuleToString(optimised));
  });
}

std::string compiler_name() { return fmt::format("LLVM {} for {}", LLVM_VERSION_STRING, Host().processor); }

}  // namespace maskl::cpu
