// One program's kernels on one GPU: chosen for each call, compiled at first use, and launched from a plan.
#include <algorithm>

#include "backends/cuda/auxiliary/parameter_sums.hpp"
#include "backends/cuda/auxiliary/staging.hpp"
#include "backends/cuda/auxiliary/table_copy.hpp"
#include "backends/cuda/backend.hpp"
#include "backends/cuda/catalogue.hpp"
#include "backends/cuda/plan/orderer.hpp"

namespace maskl::cuda {
namespace {

using schedule::Part;
using schedule::Schedule;

/// Reused, so that a call allocates nothing.
thread_local std::vector<std::uint64_t> mask_words;
thread_local std::vector<std::uint64_t> score_words;
thread_local ModuleList needed;

void add_launch_modules(const AttentionKernel& kernel, const Assignment& work, ModuleList& modules) {
  kernel.add_launch_modules(&work, modules);
}

class DeviceKernels final : public runtime::Kernels {
 public:
  DeviceKernels(passes::Optimised program, const runtime::KernelKey& key)
      : optimised_(std::move(program)),
        key_(key),
        gpu_(gpu_of(key.device)),
        catalogue_(optimised_, key, Target::of(gpu_)),
        program_(catalogue_.program()) {}

  void prepare() const override {
    const ContextScope scope(gpu_);
    load_missing(all_modules(), gpu_);
  }
  void prepare_backward() const override { prepare(); }
  bool is_prepared() const override { return std::ranges::all_of(all_modules(), &DeferredModule::is_loaded); }

  std::size_t plan_bytes(const runtime::Problem& problem) const override {
    Carver memory = past_parts(problem, catalogue_.choose(problem), nullptr);
    catalogue_.audit().reserve_plan(problem, memory);
    return memory.bytes();
  }

  std::size_t workspace_bytes(const runtime::Problem& problem) const override {
    Carver memory;
    catalogue_.audit().reserve_workspace(problem, memory);
    return memory.bytes() + forward_workspace_bytes(problem, catalogue_.choose(problem), true);
  }

  std::size_t backward_workspace_bytes(const runtime::Problem& problem, bool deterministic) const override {
    runtime::GradientOperands gradients;
    gradients.deterministic = deterministic;
    Carver memory;
    const Part part = catalogue_.choose_backward(problem);
    const BackwardScratch shared(program_, backward_of(part), problem, gradients, memory);
    backward_of(part).reserve_workspace({problem, part}, deterministic, memory);
    return memory.bytes();
  }

  void plan(const runtime::Problem& problem, void* plan, const runtime::Queue& queue) const override {
    const ContextScope scope(gpu_);
    const Schedule schedule = catalogue_.choose(problem);
    list_plan_modules(problem, schedule);
    load_missing(needed, gpu_);
    if (problem.held != nullptr) catalogue_.holder->launch(problem, stream_of(queue.stream));

    Carver memory = past_mask_tables(problem, schedule, plan);
    const Bindings bindings{mask_words.data(), nullptr, stream_of(queue.stream)};
    for (const Part& part : schedule.forward()) forward_of(part).plan({problem, part}, memory, bindings);
    if (const std::optional<Part>& part = schedule.backward)
      backward_of(*part).plan({problem, *part}, memory, bindings);
    catalogue_.audit().seal(problem, plan, memory, bindings);
  }

  void forward(const runtime::Problem& problem, const void* plan, const runtime::Operands& given,
               runtime::Scratch& scratch, const runtime::Queue& queue) const override {
    const ContextScope scope(gpu_);
    CUstream stream = stream_of(queue.stream);
    TableCopy table(program_, problem);
    const std::optional<Schedule> with_copy = choose_with(table);
    const bool copies_table = with_copy && table.take_memory(scratch);
    const runtime::Problem& attended = copies_table ? table.problem() : problem;
    const Schedule schedule = copies_table ? *with_copy : catalogue_.choose(problem);
    runtime::Operands operands = given;
    Staging staging(key_, program_.formats, problem.batch);
    staging.add_forward(operands, std::ranges::all_of(schedule.forward(), [&](const Part& part) {
                          return forward_of(part).reads_query_tails();
                        }));
    Audit::Call audit(catalogue_.audit(), gpu_, problem, plan, queue, operands);
    list_forward_modules(problem, schedule);
    audit.add_modules(needed);
    if (staging.is_needed()) needed.push_back(&catalogue_.restride);
    if (copies_table) needed.push_back(&catalogue_.copy_table);
    load_missing(needed, gpu_);
    if (staging.is_needed()) staging.copy_in(*catalogue_.restride, scratch, stream);
    if (copies_table) table.launch(*catalogue_.copy_table, stream);

    const bool draws_tickets =
        std::ranges::any_of(schedule.forward(), [&](const Part& part) { return forward_of(part).draws_tickets(); });
    TicketCounter counter = draws_tickets ? TicketCounter::of(stream) : TicketCounter{};
    const bool holds_counter = draws_tickets && counter.needs_workspace();
    const std::size_t bytes = audit.workspace_bytes() + forward_workspace_bytes(problem, schedule, holds_counter);
    Carver workspace(bytes > 0 ? scratch.take(bytes) : nullptr);
    counter.in_workspace = take_forward_scratch(attended, holds_counter, workspace);
    audit.search_score(workspace);
    if (audit.reads_plan_tail()) audit.find_verdicts(past_parts(problem, schedule, plan));

    Carver parts = past_mask_tables(problem, schedule, plan);
    const Bindings bindings{mask_words.data(), score_words.data(), stream, counter};
    if (program_.score.has_tables()) catalogue_.score_tables->launch(problem.batch, bindings.score, stream);
    for (const Part& part : schedule.forward()) {
      Carver own = workspace;
      // A plan for a capacity may have a part for longer sequences than this call allows.
      if (part.queries.fewest > runtime::given_batch(problem).q.max_len) {
        forward_of(part).reserve_plan({problem, part}, parts);
      } else {
        forward_of(part).launch({attended, part}, parts, own, operands, bindings);
      }
    }
    audit.follow_forward(operands, bindings);
    if (staging.is_needed()) staging.copy_back(*catalogue_.restride, stream);
  }

  void backward(const runtime::Problem& problem, const void* plan, const runtime::Operands& given,
                const runtime::GradientOperands& given_gradients, runtime::Scratch& scratch,
                const runtime::Queue& queue) const override {
    const ContextScope scope(gpu_);
    CUstream stream = stream_of(queue.stream);
    TableCopy table(program_, problem);
    const std::optional<Part> with_copy = plan != nullptr ? choose_backward_with(table) : std::nullopt;
    const bool copies_table = with_copy && table.take_memory(scratch);
    const runtime::Problem& attended = copies_table ? table.problem() : problem;
    Part part = copies_table ? *with_copy : catalogue_.choose_backward(problem);
    part.is_deterministic = given_gradients.deterministic;
    runtime::Operands operands = given;
    runtime::GradientOperands gradients = given_gradients;
    Staging staging(key_, program_.formats, problem.batch);
    staging.add_backward(operands, gradients);
    Audit::Call audit(catalogue_.audit(), gpu_, problem, plan, queue, operands);
    needed.clear();
    audit.add_modules(needed);
    add_launch_modules(backward_of(part), {problem, part}, needed);
    if (staging.is_needed()) needed.push_back(&catalogue_.restride);
    const bool rounds_sums = ParameterSums::may_round(program_.derived_score.value(), gradients.deterministic);
    if (rounds_sums) needed.push_back(&catalogue_.round_sums);
    if (copies_table) needed.push_back(&catalogue_.copy_table);
    load_missing(needed, gpu_);
    if (staging.is_needed()) staging.copy_in(*catalogue_.restride, scratch, stream);
    if (copies_table) table.launch(*catalogue_.copy_table, stream);

    std::optional<Carver> planned;
    if (plan != nullptr) planned = past_forward_parts(problem, catalogue_.choose(problem), plan);
    Carver workspace(scratch.take(backward_workspace_bytes(problem, gradients.deterministic)));
    const BackwardScratch shared(program_, backward_of(part), attended, gradients, workspace);
    TicketCounter counter = TicketCounter::of(stream);
    counter.in_workspace = shared.counter;

    shared.parameter_sums.clear(stream);
    backward_of(part).launch({attended, part}, planned ? &*planned : nullptr, workspace,
                             {operands, gradients, shared.parameter_sums.exact()},
                             {mask_words.data(), score_words.data(), stream, counter});
    if (rounds_sums) shared.parameter_sums.finish(*catalogue_.round_sums, stream);
    audit.follow_backward(gradients, {mask_words.data(), nullptr, stream});
    if (staging.is_needed()) staging.copy_back(*catalogue_.restride, stream);
  }

  void add_first_modules(const runtime::Problem& problem, ModuleList& modules) const {
    if (program_.derived_score) {
      const Part part = catalogue_.choose_backward(problem);
      add_launch_modules(backward_of(part), {problem, part}, modules);
    } else {
      list_plan_modules(problem, catalogue_.choose(problem));
      modules.insert(modules.end(), needed.begin(), needed.end());
    }
  }

 private:
  /// What a backward workspace starts with. It writes the score's Data to score_words.
  struct BackwardScratch {
    ParameterSums parameter_sums;
    abi::u32* counter;

    BackwardScratch(const DeviceProgram& program, const BackwardKernel& kernel, const runtime::Problem& problem,
                    const runtime::GradientOperands& gradients, Carver& memory)
        : parameter_sums(program.derived_score.value(), kernel.stored_parameters(), problem, gradients, memory),
          counter(memory.take<abi::u32>({1})) {
      program.derived_score->pack(problem, memory, score_words, parameter_sums.addresses());
    }
  };

  const ForwardKernel& forward_of(const Part& part) const { return *catalogue_.forward()[part.kernel]; }
  const BackwardKernel& backward_of(const Part& part) const { return *catalogue_.backward()[part.kernel]; }
  ModuleList all_modules() const { return catalogue_.all_modules(program_.derived_score.has_value()); }

  /// The choice for a call that reads a copy of its table, if it repays one.
  std::optional<Schedule> choose_with(const TableCopy& table) const {
    if (!table.is_possible()) return std::nullopt;
    const Schedule schedule = catalogue_.choose(table.problem());
    return table.is_repaid(schedule.forward().front(), false) ? std::optional(schedule) : std::nullopt;
  }
  std::optional<Part> choose_backward_with(const TableCopy& table) const {
    if (!table.is_possible()) return std::nullopt;
    const Part part = catalogue_.choose_backward(table.problem());
    return table.is_repaid(part, true) ? std::optional(part) : std::nullopt;
  }

  void list_forward_modules(const runtime::Problem& problem, const Schedule& schedule) const {
    needed.clear();
    for (const Part& part : schedule.forward()) add_launch_modules(forward_of(part), {problem, part}, needed);
    if (program_.score.has_tables()) needed.push_back(&catalogue_.score_tables);
  }

  void list_plan_modules(const runtime::Problem& problem, const Schedule& schedule) const {
    // A first call compiles the forward kernels along with the planners.
    list_forward_modules(problem, choose_with(TableCopy(program_, problem)).value_or(schedule));
    for (const Part& part : schedule.forward()) forward_of(part).add_plan_modules(&part, needed);
    if (const std::optional<Part>& part = schedule.backward) backward_of(*part).add_plan_modules(&*part, needed);
    catalogue_.audit().add_plan_modules(problem, needed);
    if (problem.held != nullptr) needed.push_back(&catalogue_.holder);
  }

  /// A plan holds the mask's tables, each forward part, and then backward's. This writes the mask's Data to mask_words.
  Carver past_mask_tables(const runtime::Problem& problem, const Schedule& schedule, const void* plan) const {
    const Carver before = Audit::past_seal(problem, plan);
    Carver after = before;
    program_.mask.pack(problem, after, mask_words);
    const bool are_read = !program_.mask.program().counts.empty() || schedule.backward ||
                          std::ranges::any_of(schedule.forward(), &Part::reads_token_tables);
    return are_read ? after : before;
  }

  Carver past_forward_parts(const runtime::Problem& problem, const Schedule& schedule, const void* plan) const {
    Carver memory = past_mask_tables(problem, schedule, plan);
    for (const Part& part : schedule.forward()) forward_of(part).reserve_plan({problem, part}, memory);
    return memory;
  }

  Carver past_parts(const runtime::Problem& problem, const Schedule& schedule, const void* plan) const {
    Carver memory = past_forward_parts(problem, schedule, plan);
    if (const std::optional<Part>& part = schedule.backward) backward_of(*part).reserve_plan({problem, *part}, memory);
    return memory;
  }

  /// What a forward workspace starts with. It writes the score's Data to score_words, and returns the ticket counter.
  abi::u32* take_forward_scratch(const runtime::Problem& problem, bool holds_counter, Carver& memory) const {
    program_.score.pack(problem, memory, score_words);
    return holds_counter ? memory.take<abi::u32>({1}) : nullptr;
  }

  std::size_t forward_workspace_bytes(const runtime::Problem& problem, const Schedule& schedule,
                                      bool holds_counter) const {
    Carver memory;
    take_forward_scratch(problem, holds_counter, memory);
    // A part ends before the next begins, so they take turns in one piece of memory.
    std::size_t bytes = 0;
    for (const Part& part : schedule.forward()) {
      Carver own = memory;
      forward_of(part).reserve_workspace({problem, part}, own);
      bytes = std::max(bytes, own.bytes());
    }
    return bytes;
  }

  passes::Optimised optimised_;
  runtime::KernelKey key_;
  const Gpu& gpu_;
  Catalogue catalogue_;
  const DeviceProgram& program_;
};

}  // namespace

void add_first_modules(const runtime::Kernels& kernels, const runtime::Problem& problem, ModuleList& modules) {
  dynamic_cast<const DeviceKernels&>(kernels).add_first_modules(problem, modules);
}

std::unique_ptr<runtime::Kernels> make_kernels(passes::Optimised program, const runtime::KernelKey& key) {
  return std::make_unique<DeviceKernels>(std::move(program), key);
}

}  // namespace maskl::cuda
