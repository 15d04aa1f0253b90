// Where plans and scratch space live.
#pragma once

#include <cstddef>
#include <memory>

#include "maskl/maskl.hpp"
#include "runtime/backend.hpp"

namespace maskl::api {

inline bool has_workspace(const RunOptions& options) {
  return options.workspace.data != nullptr || options.workspace.bytes != 0;
}

/// `needs` names the query that gave `bytes`.
void check_workspace(const Workspace& workspace, std::size_t bytes, const char* needs);

/// Memory from the call's workspace or else its allocator, taken at most once and given back on the call's stream.
class Memory final : public runtime::Scratch {
 public:
  /// It leaves the first `reserved` bytes of a workspace alone. The caller has checked the workspace's size.
  Memory(const RunOptions& options, Device device, std::size_t reserved = 0);
  ~Memory();
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;

  /// Only while the options that it was made with live.
  void* take(std::size_t bytes) override;
  void* allocate(std::size_t bytes) override;
  void* allocate_if_allowed(std::size_t bytes) override;
  /// In place of take(), whatever the options say.
  void* take_from(std::shared_ptr<Allocator> allocator, std::size_t bytes);
  bool is_allocated() const { return allocator_ != nullptr; }

 private:
  const RunOptions* options_;
  Device device_;
  Stream stream_;
  std::size_t reserved_;
  std::shared_ptr<Allocator> allocator_;
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
  std::unique_ptr<Memory> unforeseen_, optional_;
};

}  // namespace maskl::api
