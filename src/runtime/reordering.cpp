#include "runtime/reordering.hpp"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "compiler/schedule/override.hpp"
#include "core/lazy.hpp"
#include "runtime/in_order_backward.hpp"
#include "runtime/ordered_call.hpp"
#include "runtime/token_orders.hpp"

namespace maskl::runtime {
namespace {

using schedule::Boxes;

enum class Size : std::uint8_t { plan, workspace, backward_workspace, deterministic_workspace };

/// All that a reordered program's memory depends on, in a batch whose sequences are alike.
const std::vector<std::int64_t>& shapes_of(const Problem& problem, Size size) {
  const abi::Batch& batch = problem.batch;
  thread_local std::vector<std::int64_t> key;
  key.assign({static_cast<std::int64_t>(size), batch.sequences, batch.heads, batch.kv_heads, batch.q.max_len,
              batch.kv.max_len});
  for (const bool flag : {problem.batch_invariant, problem.for_backward, problem.trusts_reads, problem.stamp != 0})
    key.push_back(flag ? 1 : 0);
  for (const Value* argument : problem.arguments) {
    const Tensor* tensor = argument != nullptr ? std::get_if<Tensor>(&argument->held) : nullptr;
    key.push_back(tensor != nullptr ? tensor->rank : -1);
    if (tensor == nullptr) continue;
    for (const auto& numbers : {tensor->shape, tensor->strides})
      key.insert(key.end(), numbers.begin(), numbers.begin() + tensor->rank);
  }
  return key;
}

/// Serves two programs, of which only one will run. The first allocates copies of all the tensors that the second does.
template <class MostBytes>
class SharedScratch final : public Scratch {
 public:
  SharedScratch(Scratch& whole, MostBytes most_bytes) : whole_(whole), most_bytes_(most_bytes) {}

  void* take(std::size_t /*bytes*/) override {
    if (!taken_) taken_ = whole_.take(most_bytes_());
    return *taken_;
  }
  void* allocate(std::size_t bytes) override {
    if (!allocated_) allocated_ = whole_.allocate(bytes);
    return *allocated_;
  }
  /// Only the program in the caller's order asks.
  void* allocate_if_allowed(std::size_t bytes) override { return whole_.allocate_if_allowed(bytes); }

 private:
  Scratch& whole_;
  MostBytes most_bytes_;
  std::optional<void*> taken_, allocated_;
};

/// Past its head, a plan is that of whichever program runs.
class ReorderingKernels final : public Kernels {
 public:
  ReorderingKernels(std::unique_ptr<Kernels> plain, schedule::OrderForm form, KernelKey key, KernelMakers makers)
      : plain_(std::move(plain)),
        key_(std::move(key)),
        makers_(makers),
        orders_(std::move(form), makers.costs(key_)),
        orderer_(makers.orderer(orders_.form(), key_)) {}

  void prepare() const override {
    plain_->prepare();
    reordered().prepare();
    orderer_->prepare();
  }
  void prepare_backward() const override {
    plain_->prepare_backward();
    reordered().prepare_backward();
    orderer_->prepare();
  }
  bool is_prepared() const override {
    return plain_->is_prepared() && reordered_.is_made() && reordered().is_prepared() && orderer_->is_prepared();
  }

  std::size_t plan_bytes(const Problem& problem) const override {
    return most_of(problem, Size::plan,
                   [](const Kernels& kernels, const Problem& own) { return kernels.plan_bytes(own); });
  }
  std::size_t workspace_bytes(const Problem& problem) const override {
    return most_of(problem, Size::workspace,
                   [](const Kernels& kernels, const Problem& own) { return kernels.workspace_bytes(own); });
  }
  std::size_t backward_workspace_bytes(const Problem& problem, bool deterministic) const override {
    const Size size = deterministic ? Size::deterministic_workspace : Size::backward_workspace;
    return most_of(problem, size, [&](const Kernels& kernels, const Problem& own) {
      return kernels.backward_workspace_bytes(own, deterministic);
    });
  }

  void plan(const Problem& problem, void* plan, const Queue& queue) const override {
    const std::optional<Boxes> boxes = orders_.choose(problem);
    if (!boxes) return plain_->plan(problem, plan, queue);
    const OrderedCall call(orders_.form(), problem, *boxes, orderer_->label_bytes(problem), plan);
    prepare_first(call);
    orderer_->fill(problem, call.tables(), call.label_memory(), queue);
    const auto in_slots = [&] { reordered().plan(call.in_slots(), plan, queue); };
    if (!has_groups()) return in_slots();
    // For sorted ids, the kernels that do nothing then start while the others run.
    const auto in_order = [&] { plain_->plan(call.in_order(), plan, queue); };
    orderer_->run_if({call.tables().is_sorted, false}, false, std::cref(in_order));
    orderer_->run_if({call.tables().is_sorted, true}, true, std::cref(in_slots));
  }

  void forward(const Problem& problem, const void* plan, const Operands& given, Scratch& scratch,
               const Queue& queue) const override {
    const std::optional<Boxes> boxes = orders_.choose(problem);
    if (!boxes) return plain_->forward(problem, plan, given, scratch, queue);
    OrderedCall call(orders_.form(), problem, *boxes, orderer_->label_bytes(problem), plan);
    Operands operands = given;
    call.order_forward(key_, operands);
    SharedScratch shared(scratch, [&] { return workspace_bytes(problem); });
    Scratch& memory = has_groups() ? shared : scratch;
    run(
        call, [&] { reordered().forward(call.in_slots(), plan, operands, memory, queue); },
        [&] { plain_->forward(call.in_order(), plan, given, memory, queue); });
  }

  void backward(const Problem& problem, const void* plan, const Operands& given,
                const GradientOperands& given_gradients, Scratch& scratch, const Queue& queue) const override {
    const std::optional<Boxes> boxes = orders_.choose(problem);
    if (!boxes) return plain_->backward(problem, plan, given, given_gradients, scratch, queue);
    OrderedCall call(orders_.form(), problem, *boxes, orderer_->label_bytes(problem), plan);
    Operands operands = given;
    GradientOperands gradients = given_gradients;
    if (has_groups()) prepare_first(call);
    call.order_backward(key_, operands, gradients);
    SharedScratch shared(scratch, [&] { return backward_workspace_bytes(problem, gradients.deterministic); });
    Scratch& memory = has_groups() ? shared : scratch;
    run(
        call, [&] { reordered().backward(call.in_slots(), plan, operands, gradients, memory, queue); },
        [&] { plain_->backward(call.in_order(), plan, given, given_gradients, memory, queue); });
  }

 private:
  bool has_groups() const { return !orders_.form().is_lattice; }

  const Kernels& reordered() const {
    return reordered_.get([&] {
      return makers_.kernels(schedule::reorder(orders_.form(), key_.backward ? &key_.d_params : nullptr),
                             reordered_key(key_, orders_.form()));
    });
  }

  void prepare_first(const OrderedCall& call) const {
    if (orderer_->is_prepared()) return;
    const std::array<Orderer::Request, 2> requests{{{reordered(), call.in_slots()}, {*plain_, call.in_order()}}};
    orderer_->prepare_with(std::span(requests).first(has_groups() ? 2 : 1));
  }

  /// Only the plan knows whether it has sorted its groups.
  template <class InSlots, class InOrder>
  void run(const OrderedCall& call, const InSlots& in_slots, const InOrder& in_order) const {
    if (!has_groups()) return in_slots();
    orderer_->run_if({call.tables().is_sorted, true}, false, std::cref(in_slots));
    orderer_->run_if({call.tables().is_sorted, false}, false, std::cref(in_order));
  }

  /// Scalars and offsets choose the boxes, but may change in a plan that keeps its memory.
  template <class BytesOf>
  std::size_t most_of(const Problem& problem, Size size, BytesOf bytes_of) const {
    if (!orders_.may_reorder(problem)) return bytes_of(*plain_, problem);
    const std::size_t label_bytes = orderer_->label_bytes(problem);
    if (has_groups()) {
      const OrderedCall call(orders_.form(), problem, padded_sides(problem.batch, 0, 0), label_bytes);
      return std::max(bytes_of(*plain_, call.in_order()), bytes_of(reordered(), call.in_slots()));
    }
    const auto in_boxes = [&] { return most_in_boxes(problem, label_bytes, bytes_of); };
    return std::max(bytes_of(*plain_, problem),
                    schedule::forces_anything() ? in_boxes() : sizes_.get(shapes_of(problem, size), in_boxes));
  }

  template <class BytesOf>
  std::size_t most_in_boxes(const Problem& problem, std::size_t label_bytes, BytesOf bytes_of) const {
    std::size_t bytes = 0;
    for (int of_keys = 0; of_keys < schedule::padding_levels; ++of_keys) {
      for (int of_queries = 0; of_queries <= of_keys; ++of_queries) {
        Boxes boxes = padded_sides(problem.batch, of_queries, of_keys);
        for (const schedule::BoxCosts::Tile& tile : orders_.costs().tiles) {
          boxes.tokens = tile.tokens;
          bytes = std::max(bytes,
                           bytes_of(reordered(), OrderedCall(orders_.form(), problem, boxes, label_bytes).in_slots()));
        }
      }
    }
    return bytes;
  }

  std::unique_ptr<Kernels> plain_;
  KernelKey key_;
  KernelMakers makers_;
  TokenOrders orders_;
  std::unique_ptr<Orderer> orderer_;
  Lazy<Kernels> reordered_;
  RecentValues<std::size_t> sizes_;
};

}  // namespace

std::unique_ptr<Kernels> make_reordering_kernels(passes::Optimised program, const KernelKey& key, KernelMakers makers) {
  std::optional<schedule::OrderForm> form = order_form_of(program, key);
  const bool keeps_order = form && stores_a_gradient(program);
  std::unique_ptr<Kernels> plain = makers.kernels(std::move(program), key);
  if (!form) return plain;
  if (keeps_order) return make_in_order_backward(std::move(plain), std::move(*form), key, makers);
  return std::make_unique<ReorderingKernels>(std::move(plain), std::move(*form), key, makers);
}

}  // namespace maskl::runtime
