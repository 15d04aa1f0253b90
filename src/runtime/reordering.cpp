#include "runtime/reordering.hpp"

#include <algorithm>
#include <utility>

#include "core/lazy.hpp"
#include "runtime/permuted_tensors.hpp"
#include "runtime/token_orders.hpp"

namespace maskl::runtime {
namespace {

using schedule::Boxes;

/// Takes a call's scratch memory, and leaves all but the first `own` bytes to the kernels that it wraps.
class SharedScratch final : public Scratch {
 public:
  SharedScratch(Scratch& whole, std::size_t own, std::size_t theirs)
      : whole_(whole), own_(static_cast<std::byte*>(whole.take(own + theirs))), theirs_(own_ + own) {}

  void* own() const { return own_; }
  void* take(std::size_t /*bytes*/) override { return theirs_; }
  void* allocate(std::size_t bytes) override { return whole_.allocate(bytes); }

 private:
  Scratch& whole_;
  std::byte* own_;
  std::byte* theirs_;
};

/// A plan is that of whichever program runs.
class ReorderingKernels final : public Kernels {
 public:
  ReorderingKernels(std::unique_ptr<Kernels> plain, schedule::LatticeForm form, KernelKey key, KernelMakers makers)
      : plain_(std::move(plain)),
        key_(std::move(key)),
        makers_(makers),
        permuter_(makers.permuter(key_)),
        orders_(std::move(form), permuter_->costs()) {}

  void prepare() const override {
    plain_->prepare();
    reordered().prepare();
    permuter_->prepare();
  }
  void prepare_backward() const override {
    plain_->prepare_backward();
    reordered().prepare_backward();
    permuter_->prepare();
  }
  bool is_prepared() const override {
    return plain_->is_prepared() && reordered_.is_made() && reordered().is_prepared() && permuter_->is_prepared();
  }

  std::size_t plan_bytes(const Problem& problem) const override {
    return most_of(problem, plain_->plan_bytes(problem),
                   [&](const Boxes&, const Problem& in_slots) { return reordered().plan_bytes(in_slots); });
  }

  std::size_t workspace_bytes(const Problem& problem) const override {
    return most_of(problem, plain_->workspace_bytes(problem), [&](const Boxes& boxes, const Problem& in_slots) {
      return forward_copies(problem, boxes) + reordered().workspace_bytes(in_slots);
    });
  }

  std::size_t backward_workspace_bytes(const Problem& problem, bool deterministic) const override {
    const std::size_t plain = plain_->backward_workspace_bytes(problem, deterministic);
    return most_of(problem, plain, [&](const Boxes& boxes, const Problem& in_slots) {
      return backward_copies(problem, boxes) + reordered().backward_workspace_bytes(in_slots, deterministic);
    });
  }

  void plan(const Problem& problem, void* plan, const Queue& queue) const override {
    if (const std::optional<Boxes> boxes = orders_.choose(problem)) {
      reordered().plan(ReorderedProblem(problem, *boxes).get(), plan, queue);
    } else {
      plain_->plan(problem, plan, queue);
    }
  }

  void forward(const Problem& problem, const void* plan, const Operands& given, Scratch& scratch,
               const Queue& queue) const override {
    const std::optional<Boxes> boxes = orders_.choose(problem);
    if (!boxes) {
      plain_->forward(problem, plan, given, scratch, queue);
      return;
    }
    const ReorderedProblem in_slots(problem, *boxes);
    SharedScratch shared(scratch, forward_copies(problem, *boxes), reordered().workspace_bytes(in_slots.get()));
    Operands operands = given;
    PermutedTensors tensors(key_, problem.batch, *boxes, shared.own());
    tensors.add_forward(operands);
    tensors.copy_in(*permuter_, queue);
    reordered().forward(in_slots.get(), plan, operands, shared, queue);
    tensors.copy_back(*permuter_, queue);
  }

  void backward(const Problem& problem, const void* plan, const Operands& given,
                const GradientOperands& given_gradients, Scratch& scratch, const Queue& queue) const override {
    const std::optional<Boxes> boxes = orders_.choose(problem);
    if (!boxes) {
      plain_->backward(problem, plan, given, given_gradients, scratch, queue);
      return;
    }
    const ReorderedProblem in_slots(problem, *boxes);
    SharedScratch shared(scratch, backward_copies(problem, *boxes),
                         reordered().backward_workspace_bytes(in_slots.get(), given_gradients.deterministic));
    Operands operands = given;
    GradientOperands gradients = given_gradients;
    PermutedTensors tensors(key_, problem.batch, *boxes, shared.own());
    tensors.add_backward(operands, gradients);
    tensors.copy_in(*permuter_, queue);
    reordered().backward(in_slots.get(), plan, operands, gradients, shared, queue);
    tensors.copy_back(*permuter_, queue);
  }

 private:
  const Kernels& reordered() const {
    return reordered_.get([&] {
      return makers_.kernels(schedule::reorder(orders_.form(), key_.backward ? &key_.d_params : nullptr), key_);
    });
  }

  /// Scalars and offsets choose the boxes, but may change in a plan that keeps its memory.
  template <class BytesOf>
  std::size_t most_of(const Problem& problem, std::size_t bytes, BytesOf bytes_of) const {
    if (!orders_.may_reorder(problem)) return bytes;
    Boxes boxes;
    for (int level = 0; level < schedule::padding_levels; ++level) {
      boxes.sides[0].slots = static_cast<abi::i32>(schedule::slots_for(problem.batch.q.max_len, level));
      boxes.sides[1].slots = static_cast<abi::i32>(schedule::slots_for(problem.batch.kv.max_len, level));
      for (const schedule::BoxCosts::Tile& tile : orders_.costs().tiles) {
        boxes.tokens = tile.tokens;
        bytes = std::max(bytes, bytes_of(boxes, ReorderedProblem(problem, boxes).get()));
      }
    }
    return bytes;
  }

  std::size_t forward_copies(const Problem& problem, const Boxes& boxes) const {
    Operands operands;
    PermutedTensors tensors(key_, problem.batch, boxes, nullptr);
    tensors.add_forward(operands);
    return tensors.bytes();
  }

  std::size_t backward_copies(const Problem& problem, const Boxes& boxes) const {
    Operands operands;
    GradientOperands gradients;
    PermutedTensors tensors(key_, problem.batch, boxes, nullptr);
    tensors.add_backward(operands, gradients);
    return tensors.bytes();
  }

  std::unique_ptr<Kernels> plain_;
  KernelKey key_;
  KernelMakers makers_;
  std::unique_ptr<Permuter> permuter_;
  TokenOrders orders_;
  Lazy<Kernels> reordered_;
};

/// For a program that needs the caller's order. Given another's reordered plan, it plans again in its workspace.
class InOrderKernels final : public Kernels {
 public:
  InOrderKernels(std::unique_ptr<Kernels> plain, schedule::LatticeForm form, KernelKey key, KernelMakers makers)
      : plain_(std::move(plain)),
        key_(std::move(key)),
        makers_(makers),
        orders_(std::move(form), makers.permuter(key_)->costs()) {}

  void prepare() const override { plain_->prepare(); }
  void prepare_backward() const override {
    plain_->prepare_backward();
    planner().prepare();
  }
  bool is_prepared() const override {
    return plain_->is_prepared() && (!key_.backward || (planner_.is_made() && planner().is_prepared()));
  }

  std::size_t plan_bytes(const Problem& problem) const override { return plain_->plan_bytes(problem); }
  std::size_t workspace_bytes(const Problem& problem) const override {
    return most_replanned(problem) + plain_->workspace_bytes(problem);
  }
  std::size_t backward_workspace_bytes(const Problem& problem, bool deterministic) const override {
    return most_replanned(problem) + plain_->backward_workspace_bytes(problem, deterministic);
  }

  void plan(const Problem& problem, void* plan, const Queue& queue) const override {
    plain_->plan(problem, plan, queue);
  }

  void forward(const Problem& problem, const void* plan, const Operands& operands, Scratch& scratch,
               const Queue& queue) const override {
    if (!is_reordered(problem)) {
      plain_->forward(problem, plan, operands, scratch, queue);
      return;
    }
    const Problem own = replanned(problem);
    SharedScratch shared(scratch, most_replanned(problem), plain_->workspace_bytes(own));
    planner().plan(own, shared.own(), queue);
    plain_->forward(own, shared.own(), operands, shared, queue);
  }

  void backward(const Problem& problem, const void* plan, const Operands& operands, const GradientOperands& gradients,
                Scratch& scratch, const Queue& queue) const override {
    if (!is_reordered(problem)) {
      plain_->backward(problem, plan, operands, gradients, scratch, queue);
      return;
    }
    const Problem own = replanned(problem);
    SharedScratch shared(scratch, most_replanned(problem),
                         plain_->backward_workspace_bytes(own, gradients.deterministic));
    planner().plan(own, shared.own(), queue);
    plain_->backward(own, shared.own(), operands, gradients, shared, queue);
  }

 private:
  bool is_reordered(const Problem& problem) const { return problem.stamp != 0 && orders_.choose(problem); }

  Problem replanned(Problem problem) const {
    problem.stamp = 0;
    problem.for_backward = key_.backward;
    // Forward has judged the reads.
    problem.trusts_reads |= key_.backward;
    return problem;
  }

  std::size_t most_replanned(const Problem& problem) const {
    return orders_.may_reorder(problem) ? aligned_size(planner().plan_bytes(replanned(problem))) : 0;
  }

  /// Kernels for backward make no plans.
  const Kernels& planner() const {
    if (!key_.backward) return *plain_;
    return planner_.get([&] {
      const schedule::LatticeForm& form = orders_.form();
      KernelKey forward = key_;
      forward.backward = false;
      forward.d_params.clear();
      return makers_.kernels(passes::optimise({form.simple.graph, form.written_mask, form.written_score}), forward);
    });
  }

  std::unique_ptr<Kernels> plain_;
  KernelKey key_;
  KernelMakers makers_;
  TokenOrders orders_;
  Lazy<Kernels> planner_;
};

}  // namespace

std::unique_ptr<Kernels> make_reordering_kernels(passes::Optimised program, const KernelKey& key, KernelMakers makers) {
  std::optional<schedule::LatticeForm> form = lattice_of(program, key);
  const bool keeps_order = schedule::needs_callers_order(key.dropout, program.graph.parameters().size());
  std::unique_ptr<Kernels> plain = makers.kernels(std::move(program), key);
  if (!form) return plain;
  if (keeps_order) return std::make_unique<InOrderKernels>(std::move(plain), std::move(*form), key, makers);
  return std::make_unique<ReorderingKernels>(std::move(plain), std::move(*form), key, makers);
}

}  // namespace maskl::runtime
