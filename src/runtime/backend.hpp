// What each back end offers the API. Every method is safe to call from many threads at once.
#pragma once

#include <cstddef>
#include <memory>

#include "maskl/maskl.hpp"
#include "runtime/call.hpp"
#include "runtime/kernel_key.hpp"

namespace maskl::abi {
struct MergeArguments;
}

namespace maskl::passes {
struct Optimised;
}

namespace maskl::runtime {

inline constexpr std::size_t workspace_alignment = 256;

inline std::size_t aligned_size(std::size_t bytes) {
  return (bytes + workspace_alignment - 1) / workspace_alignment * workspace_alignment;
}

/// A call's scratch memory, taken from the caller's workspace or an allocator only if the back end asks for it.
class Scratch {
 public:
  /// Called at most once, for no more than the workspace query gave. The memory lasts until the queued work has run.
  virtual void* take(std::size_t bytes) = 0;
  /// Memory that no workspace query could foresee, which comes from the allocator even if there is a workspace. Called
  /// at most once.
  virtual void* allocate(std::size_t bytes) = 0;
  /// Memory that only makes the call faster, or null if the caller gave a workspace or there is no room. Called at most
  /// once.
  virtual void* allocate_if_allowed(std::size_t bytes) = 0;

 protected:
  ~Scratch() = default;
};

/// The machine code for one program and key. Sizes follow from shapes alone, and compile nothing.
class Kernels {
 public:
  virtual ~Kernels() = default;

  /// Compiles and loads everything that plan() and forward() can need. They do so themselves if this was not called.
  virtual void prepare() const = 0;
  /// Whether that has been done; for a key with `backward`, whether prepare_backward() has.
  virtual bool is_prepared() const = 0;

  virtual std::size_t plan_bytes(const Problem& problem) const = 0;
  virtual std::size_t workspace_bytes(const Problem& problem) const = 0;

  /// Fills `plan`, which is plan_bytes() long, aligned to 256 bytes, and may hold anything.
  virtual void plan(const Problem& problem, void* plan, const Queue& queue) const = 0;
  virtual void forward(const Problem& problem, const void* plan, const Operands& operands, Scratch& scratch,
                       const Queue& queue) const = 0;

  // The rest is called only on Kernels whose key has `backward`, and so whose program has derivatives. Their
  // plans come from Kernels with the same mask, dtype and dims, but perhaps another score, dropout or d_params.

  /// Compiles and loads what backward() needs, and no more. It does so itself if this was not called.
  virtual void prepare_backward() const = 0;
  virtual std::size_t backward_workspace_bytes(const Problem& problem, bool deterministic) const = 0;
  /// Unlike the others, these two also get batches without a query, which have a null plan and gradients of zero.
  virtual void backward(const Problem& problem, const void* plan, const Operands& operands,
                        const GradientOperands& gradients, Scratch& scratch, const Queue& queue) const = 0;
};

/// The block-mask generator alone, at any block size.
class BlockMasker {
 public:
  virtual ~BlockMasker() = default;
  /// Blocks past a sequence's length are empty.
  virtual BlockMask block_mask(const Problem& problem, std::int64_t block_rows, std::int64_t block_columns,
                               const Queue& queue) const = 0;
};

/// Serves one block that outlives its call, and releases it only after the work of every stream that used it.
class TrackingAllocator : public Allocator {
 public:
  /// Call after queueing work that uses the block. What a graph captures is its owner's to keep alive.
  virtual void note_use(Stream stream) = 0;
};

/// All that the API needs of one kind of device.
class Backend {
 public:
  virtual ~Backend() = default;

  /// A KernelKey that no kernel serves is an `unsupported` error.
  virtual std::unique_ptr<Kernels> make_kernels(passes::Optimised program, const KernelKey& key) const = 0;
  /// For a lowered program without a score.
  virtual std::unique_ptr<BlockMasker> make_block_masker(const ir::Program& mask, Device device) const = 0;
  /// There must be a row.
  virtual void merge(const abi::MergeArguments& arguments, Device device, Stream stream) const = 0;

  virtual std::shared_ptr<Allocator> default_allocator() const = 0;
  /// Over the caller's allocator, or if that is null the default one. Null where work ends with its call.
  virtual std::shared_ptr<TrackingAllocator> tracking(std::shared_ptr<Allocator> callers) const = 0;

  /// Whether the host can read its memory directly.
  virtual bool is_host() const = 0;
  /// Waits for the stream, then copies.
  virtual void copy_to_host(void* host, const void* source, std::size_t bytes, Device device, Stream stream) const = 0;
  virtual bool is_capturing(Device device, Stream stream) const = 0;
  virtual void synchronize(Device device) const = 0;
};

}  // namespace maskl::runtime
