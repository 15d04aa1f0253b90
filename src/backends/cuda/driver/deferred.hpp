// Modules that are compiled and loaded when a call first needs them.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "backends/cuda/driver/module.hpp"
#include "core/fail.hpp"
#include "core/lazy.hpp"

namespace maskl::cuda {

class DeferredModule {
 public:
  explicit DeferredModule(std::function<std::string()> source) : source_(std::move(source)) {}
  virtual ~DeferredModule() = default;

  std::string source() const { return source_(); }
  virtual bool is_loaded() const = 0;
  virtual void load(const std::string& source, const Gpu& gpu) const = 0;

 private:
  std::function<std::string()> source_;
};

/// `Entries` is what launches use of the module: a Kernel, or a struct of them.
template <class Entries>
class Deferred final : public DeferredModule {
 public:
  using Open = std::function<Entries(const Module&, const Gpu&)>;
  Deferred(std::function<std::string()> source, Open open)
      : DeferredModule(std::move(source)), open_(std::move(open)) {}

  bool is_loaded() const override { return loaded_.is_made(); }
  void load(const std::string& source, const Gpu& gpu) const override {
    loaded_.get([&] { return std::make_unique<Loaded>(source, gpu, open_); });
  }

  const Entries& operator*() const {
    return loaded_.get([]() -> std::unique_ptr<Loaded> { fail(ErrorCode::internal, "a module was never loaded"); })
        .entries;
  }
  const Entries* operator->() const { return &**this; }

 private:
  struct Loaded {
    Loaded(const std::string& source, const Gpu& gpu, const Open& open)
        : module(source, gpu), entries(open(module, gpu)) {}
    Module module;
    Entries entries;
  };
  Open open_;
  Lazy<Loaded> loaded_;
};

using ModuleList = std::vector<const DeferredModule*>;

/// Compiles side by side those that are not loaded yet, and loads them on the calling thread, whose context must be
/// current.
void load_missing(const ModuleList& modules, const Gpu& gpu);

}  // namespace maskl::cuda
