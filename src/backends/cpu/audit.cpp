#include "backends/cpu/audit.hpp"

#include <cstring>
#include <limits>
#include <utility>

#include "abi/audit.h"
#include "backends/cpu/backend.hpp"
#include "core/floats.hpp"
#include "runtime/faults.hpp"
#include "runtime/held_lengths.hpp"
#include "runtime/host.hpp"
#include "runtime/host_checks.hpp"

namespace maskl::cpu {
namespace {

using runtime::Operands;
using runtime::Problem;
using runtime::Queue;

/// A plan that outlives its call starts with this. One that does not overwrites it.
struct Seal {
  std::uint64_t stamp;
  std::uint64_t fingerprint;
};
constexpr std::size_t seal_bytes = runtime::workspace_alignment;

void* past_seal(const Problem& problem, const void* plan) {
  return static_cast<std::byte*>(const_cast<void*>(plan)) + (plan != nullptr && problem.stamp != 0 ? seal_bytes : 0);
}

class AuditedKernels final : public runtime::Kernels {
 public:
  AuditedKernels(std::unique_ptr<Kernels> kernels, passes::Optimised program, const runtime::KernelKey& kernel_key)
      : kernels_(std::move(kernels)),
        graph_(std::move(program.graph)),
        dtype_(kernel_key.dtype),
        value_dim_(kernel_key.value_dim),
        is_backward_(kernel_key.backward),
        mask_reads_(graph_, program.written_mask, {}, backend(), Device::cpu()),
        score_reads_(graph_, program.written_mask, program.written_score, backend(), Device::cpu()),
        pages_(graph_, program.written_mask) {}

  void prepare() const override {
    kernels_->prepare();
    mask_reads_.prepare();
    score_reads_.prepare();
  }
  bool is_prepared() const override {
    return kernels_->is_prepared() && (is_backward_ || (mask_reads_.is_prepared() && score_reads_.is_prepared()));
  }
  void prepare_backward() const override { kernels_->prepare_backward(); }

  std::size_t plan_bytes(const Problem& problem) const override { return seal_bytes + kernels_->plan_bytes(problem); }
  std::size_t workspace_bytes(const Problem& problem) const override { return kernels_->workspace_bytes(problem); }
  std::size_t backward_workspace_bytes(const Problem& problem, bool deterministic) const override {
    return kernels_->backward_workspace_bytes(problem, deterministic);
  }

  void plan(const Problem& problem, void* plan, const Queue& queue) const override {
    runtime::check_lengths(problem);
    if (problem.held != nullptr) {
      const abi::HoldArguments holding = runtime::holding_of(problem);
      for (abi::i32 b = 0; b < problem.batch.sequences; ++b) hold_sequence(holding, b);
    }
    mask_reads_.check(problem, problem, queue);
    kernels_->plan(problem, past_seal(problem, plan), queue);
    if (problem.stamp == 0) return;
    const Seal seal{problem.stamp, runtime::fingerprint_of(graph_, problem)};
    std::memcpy(plan, &seal, sizeof seal);
  }

  void forward(const Problem& problem, const void* plan, const Operands& operands, runtime::Scratch& scratch,
               const Queue& queue) const override {
    check_seal(problem, plan);
    score_reads_.check(problem, problem, queue);
    pages_.check(problem, operands);
    kernels_->forward(problem, past_seal(problem, plan), operands, scratch, queue);
    if (operands.clears_unused) clear_unused(problem, operands);
  }

  void backward(const Problem& problem, const void* plan, const Operands& operands,
                const runtime::GradientOperands& gradients, runtime::Scratch& scratch,
                const Queue& queue) const override {
    if (plan != nullptr) check_seal(problem, plan);
    kernels_->backward(problem, past_seal(problem, plan), operands, gradients, scratch, queue);
  }

 private:
  void check_seal(const Problem& problem, const void* plan) const {
    if (problem.stamp == 0) return;
    runtime::check_lengths(problem);
    Seal seal{};
    std::memcpy(&seal, plan, sizeof seal);
    if (seal.stamp != problem.stamp) runtime::raise({abi::Cause::foreign_plan});
    if (seal.fingerprint != runtime::fingerprint_of(graph_, problem)) runtime::raise({abi::Cause::stale_plan});
  }

  void clear_unused(const Problem& problem, const Operands& operands) const {
    const abi::Batch& batch = runtime::given_batch(problem);
    const auto clear = [&](abi::i32 b, abi::i32 first, abi::i32 end) {
      for (std::int64_t h = 0; h < batch.heads; ++h) {
        for (std::int64_t row = first; row < end; ++row) {
          const std::int64_t index = runtime::index_of(operands.out, b, h, row);
          for (int d = 0; d < value_dim_; ++d)
            store_float(operands.out.data, dtype_, index + d * operands.out.dim_stride, 0);
          if (operands.lse.data == nullptr) continue;
          static_cast<float*>(operands.lse.data)[runtime::index_of(operands.lse, b, h, row)] =
              -std::numeric_limits<float>::infinity();
        }
      }
    };
    const abi::i32 room = problem.lengths.q_room;
    for (abi::i32 b = 0; b < batch.sequences; ++b)
      clear(b, claimed_by(batch.q, room, b).end, room_of(batch.q, room, b).end);
    if (batch.q.starts == nullptr) return;
    clear(0, 0, start_of(batch.q, 0));
    clear(0, start_of(batch.q, batch.sequences), batch.q.packed_tokens);
  }

  std::unique_ptr<Kernels> kernels_;
  ir::Graph graph_;
  DType dtype_;
  int value_dim_;
  bool is_backward_;
  runtime::ReadCheck mask_reads_, score_reads_;
  runtime::PageCheck pages_;
};

}  // namespace

std::unique_ptr<runtime::Kernels> audited(std::unique_ptr<runtime::Kernels> kernels, passes::Optimised program,
                                          const runtime::KernelKey& kernel_key) {
  return std::make_unique<AuditedKernels>(std::move(kernels), std::move(program), kernel_key);
}

}  // namespace maskl::cpu
