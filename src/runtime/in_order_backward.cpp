#include "runtime/in_order_backward.hpp"

#include <cstddef>
#include <utility>
#include <vector>

#include "compiler/schedule/tables.hpp"
#include "runtime/token_orders.hpp"

namespace maskl::runtime {
namespace {

/// What follows the plan in a call's scratch memory.
class ScratchPastPlan final : public Scratch {
 public:
  ScratchPastPlan(Scratch& whole, std::byte* rest) : whole_(whole), rest_(rest) {}

  void* take(std::size_t /*bytes*/) override { return rest_; }
  void* allocate(std::size_t bytes) override { return whole_.allocate(bytes); }
  void* allocate_if_allowed(std::size_t bytes) override { return whole_.allocate_if_allowed(bytes); }

 private:
  Scratch& whole_;
  std::byte* rest_;
};

KernelKey forward_key(KernelKey key) {
  key.backward = false;
  key.d_params.clear();
  return key;
}

class InOrderBackward final : public Kernels {
 public:
  InOrderBackward(std::unique_ptr<Kernels> plain, schedule::OrderForm form, const KernelKey& key, KernelMakers makers)
      : plain_(std::move(plain)),
        planner_(makers.kernels(passes::optimise({form.simple.graph, form.written_mask, form.written_score}),
                                forward_key(key))),
        orders_(std::move(form), makers.costs(key)) {}

  void prepare() const override { prepare_backward(); }
  void prepare_backward() const override {
    planner_->prepare();
    plain_->prepare_backward();
  }
  bool is_prepared() const override { return planner_->is_prepared() && plain_->is_prepared(); }

  std::size_t plan_bytes(const Problem& problem) const override { return planner_->plan_bytes(problem); }
  std::size_t workspace_bytes(const Problem& problem) const override { return planner_->workspace_bytes(problem); }
  void plan(const Problem& problem, void* plan, const Queue& queue) const override {
    planner_->plan(problem, plan, queue);
  }
  void forward(const Problem& problem, const void* plan, const Operands& operands, Scratch& scratch,
               const Queue& queue) const override {
    planner_->forward(problem, plan, operands, scratch, queue);
  }

  std::size_t backward_workspace_bytes(const Problem& problem, bool deterministic) const override {
    return (orders_.may_reorder(problem) ? aligned_size(plan_bytes(replanned(problem))) : 0) +
           plain_->backward_workspace_bytes(problem, deterministic);
  }

  void backward(const Problem& problem, const void* plan, const Operands& operands, const GradientOperands& gradients,
                Scratch& scratch, const Queue& queue) const override {
    if (!orders_.choose(problem)) return plain_->backward(problem, plan, operands, gradients, scratch, queue);
    const Problem own = replanned(problem);
    auto* memory = static_cast<std::byte*>(scratch.take(backward_workspace_bytes(problem, gradients.deterministic)));
    ScratchPastPlan rest(scratch, memory + aligned_size(plan_bytes(own)));
    planner_->plan(own, memory, queue);
    plain_->backward(own, memory, operands, gradients, rest, queue);
  }

 private:
  static Problem replanned(Problem problem) {
    problem.stamp = 0;
    problem.for_backward = true;
    problem.trusts_reads = true;  // Forward has judged them.
    return problem;
  }

  std::unique_ptr<Kernels> plain_, planner_;
  TokenOrders orders_;
};

}  // namespace

bool stores_a_gradient(const passes::Optimised& program) {
  if (!program.derivatives) return false;
  const std::vector<schedule::PairGradient> reads = schedule::pair_gradients_of(program.graph, *program.derivatives);
  return !reads.empty() && reads.front().stored_by.has_value();
}

std::unique_ptr<Kernels> make_in_order_backward(std::unique_ptr<Kernels> plain, schedule::OrderForm form,
                                                const KernelKey& key, KernelMakers makers) {
  return std::make_unique<InOrderBackward>(std::move(plain), std::move(form), key, makers);
}

}  // namespace maskl::runtime
