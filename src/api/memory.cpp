#include "api/memory.hpp"

#include <cstdint>
#include <exception>
#include <utility>

#include "api/backends.hpp"
#include "core/fail.hpp"
#include "runtime/arguments/checks.hpp"

namespace maskl::api {
namespace {

using runtime::workspace_alignment;

bool is_aligned(const void* data) { return reinterpret_cast<std::uintptr_t>(data) % workspace_alignment == 0; }

}  // namespace

void check_workspace(const Workspace& workspace, std::size_t bytes, const char* needs) {
  if (workspace.data == nullptr || !is_aligned(workspace.data)) {
    fail(ErrorCode::argument, "the workspace's data must be aligned to {} bytes and not null; got the address {}",
         workspace_alignment, workspace.data);
  }
  if (workspace.bytes < bytes) {
    fail(ErrorCode::argument, "the workspace must have {} bytes, as {} says; got {}", bytes, needs, workspace.bytes);
  }
}

Memory::Memory(const RunOptions& options, Device device, std::size_t reserved)
    : options_(&options), device_(device), stream_(options.stream), reserved_(reserved) {}

Memory::~Memory() {
  if (is_allocated()) allocator_->release(data_, bytes_, device_, stream_);
}

void* Memory::take(std::size_t bytes) {
  const RunOptions& options = *options_;
  if (has_workspace(options)) return static_cast<std::byte*>(options.workspace.data) + reserved_;
  if (bytes == 0) return nullptr;
  return take_from(options.allocator ? options.allocator : backend_of(device_).default_allocator(), bytes);
}

void* Memory::take_from(std::shared_ptr<Allocator> allocator, std::size_t bytes) {
  data_ = allocator->allocate(bytes, device_, stream_);
  if (data_ == nullptr)
    fail(ErrorCode::out_of_memory, "cannot allocate {} bytes on {}", bytes, runtime::text_of(device_));
  allocator_ = std::move(allocator);
  bytes_ = bytes;
  if (!is_aligned(data_)) {
    fail(ErrorCode::argument, "an allocator's blocks must be aligned to {} bytes; got the address {}",
         workspace_alignment, data_);
  }
  return data_;
}

void* Memory::allocate(std::size_t bytes) {
  const RunOptions without_workspace{.stream = stream_, .allocator = options_->allocator};
  unforeseen_ = std::make_unique<Memory>(without_workspace, device_);
  return unforeseen_->take(bytes);
}

void* Memory::allocate_if_allowed(std::size_t bytes) {
  if (has_workspace(*options_)) return nullptr;
  optional_ = std::make_unique<Memory>(*options_, device_);
  try {
    return optional_->take(bytes);
  } catch (const std::exception&) {  // A framework's allocator throws its own kind when it has no room.
    return nullptr;
  }
}

}  // namespace maskl::api
