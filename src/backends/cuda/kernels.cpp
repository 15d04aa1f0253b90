// One program's kernels on one GPU: compiled at first use, and launched from a plan.
#include "backends/cuda/auxiliary/staging.hpp"
#include "backends/cuda/backend.hpp"
#include "backends/cuda/driver/images.hpp"
#include "backends/cuda/families/backward.hpp"
#include "backends/cuda/families/decoder.hpp"
#include "backends/cuda/families/forward.hpp"
#include "backends/cuda/layout.hpp"
#include "core/lazy.hpp"

namespace maskl::cuda {
namespace {

/// Reused, so that a call allocates nothing.
thread_local std::vector<std::uint64_t> mask_words;
thread_local std::vector<std::uint64_t> score_words;

std::vector<std::string> forward_sources(const DeviceProgram& program, bool plans_backward) {
  std::vector<std::string> sources{Forward::source(program.forward, program.mask, program.score),
                                   Decoder::source(program.decode, program.mask, program.score),
                                   Planner::source(program.mask)};
  if (plans_backward) sources.push_back(Planner::source(program.mask, true));
  return sources;
}

std::vector<std::string> backward_sources(const DeviceProgram& program) {
  return {Backward::source(program.backward(), program.mask, program.derived_score.value()),
          Backward::passes_source(program.backward(), program.score), Planner::source(program.mask, true)};
}

/// Compiles side by side. Loading stays on the calling thread, whose context is current.
std::vector<Module> load_all(const std::vector<std::string>& sources, const Gpu& gpu) {
  images_of(sources, gpu.arch());
  std::vector<Module> modules;
  modules.reserve(sources.size());
  for (const std::string& source : sources) modules.emplace_back(source, gpu);
  return modules;
}

class DeviceKernels final : public runtime::Kernels {
 public:
  DeviceKernels(passes::Optimised program, const Signature& signature)
      : optimised_(std::move(program)),
        gpu_(gpu_of(signature.device)),
        program_(optimised_, signature, Target::of(gpu_)) {}

  void prepare() const override {
    const ContextScope scope(gpu_);
    forward_kernels();
  }

  void prepare_backward() const override {
    const ContextScope scope(gpu_);
    backward_kernels();
  }

  bool is_prepared() const override { return optimised_.derivatives ? backward_.is_made() : forward_.is_made(); }

  std::size_t plan_bytes(const runtime::Problem& problem) const override {
    return PlanParts(program_, problem, nullptr, mask_words).bytes;
  }

  std::size_t workspace_bytes(const runtime::Problem& problem) const override {
    return ForwardWorkspace(program_, gpu_, problem, nullptr, score_words).bytes;
  }

  std::size_t backward_workspace_bytes(const runtime::Problem& problem, bool deterministic) const override {
    runtime::GradientOperands gradients;
    gradients.deterministic = deterministic;
    return BackwardWorkspace(program_, problem, gradients, nullptr, score_words).bytes;
  }

  void plan(const runtime::Problem& problem, void* plan, const runtime::Queue& queue) const override {
    const ContextScope scope(gpu_);
    const ForwardKernels& kernels = forward_kernels(problem.for_backward);
    CUstream stream = stream_of(queue.stream);
    const PlanParts parts(program_, problem, plan, mask_words);
    if (parts.prefill) kernels.planner.launch(*parts.prefill, mask_words.data(), stream);
    if (parts.decode) {
      kernels.planner.launch(*parts.decode, mask_words.data(), stream);
      kernels.decoder.list_tiles(*parts.decode, parts.list, stream);
    }
    if (parts.backward) transposed_planner().launch(*parts.backward, mask_words.data(), stream);
  }

  void forward(const runtime::Problem& problem, const void* plan, const runtime::Operands& given,
               runtime::Scratch& scratch, const runtime::Queue& queue) const override {
    const ContextScope scope(gpu_);
    const ForwardKernels& kernels = forward_kernels();
    CUstream stream = stream_of(queue.stream);
    const PlanParts parts(program_, problem, plan, mask_words);
    runtime::Operands operands = given;
    Staging staging(program_.signature, program_.formats, problem.batch);
    staging.add_forward(operands);
    staging.copy_in(kernels.restride, scratch, stream);

    const bool draws_tickets = parts.prefill && program_.forward.is_hopper();
    TicketCounter counter = draws_tickets ? TicketCounter::of(stream) : TicketCounter{};
    const bool needs_memory =
        program_.score.has_tables() || parts.decode || (draws_tickets && counter.needs_workspace());
    const ForwardWorkspace workspace(program_, gpu_, problem,
                                     needs_memory ? scratch.take(workspace_bytes(problem)) : nullptr, score_words);
    counter.in_workspace = workspace.counter;

    const Bindings bindings{mask_words.data(), score_words.data(), stream};
    kernels.score_tables.launch(problem.batch, bindings.score, stream);
    if (parts.prefill) kernels.prefill.launch(*parts.prefill, operands, bindings, counter);
    if (parts.decode) kernels.decoder.launch(workspace.decode, parts.list, operands, bindings);
    staging.copy_back(kernels.restride, stream);
  }

  void backward(const runtime::Problem& problem, const void* plan, const runtime::Operands& given,
                const runtime::GradientOperands& given_gradients, runtime::Scratch& scratch,
                const runtime::Queue& queue) const override {
    const ContextScope scope(gpu_);
    const BackwardKernels& kernels = backward_kernels();
    CUstream stream = stream_of(queue.stream);

    runtime::Operands operands = given;
    runtime::GradientOperands gradients = given_gradients;
    Staging staging(program_.signature, program_.formats, problem.batch);
    staging.add_backward(operands, gradients);
    staging.copy_in(kernels.restride, scratch, stream);

    const std::optional<abi::Plan> tiles =
        plan != nullptr ? PlanParts(program_, problem, plan, mask_words).backward : std::nullopt;
    void* memory = scratch.take(backward_workspace_bytes(problem, gradients.deterministic));
    BackwardWorkspace workspace(program_, problem, gradients, memory, score_words);
    TicketCounter counter = TicketCounter::of(stream);
    counter.in_workspace = workspace.counter;

    workspace.parameter_sums->clear(stream);
    kernels.backward.launch(workspace.arguments, tiles ? &*tiles : nullptr, operands, gradients,
                            {mask_words.data(), score_words.data(), stream}, counter);
    workspace.parameter_sums->finish(kernels.round_sums, stream);
    staging.copy_back(kernels.restride, stream);
  }

 private:
  struct ForwardKernels {
    Forward prefill;
    Decoder decoder;
    TableKernels score_tables;
    Kernel restride;
    Planner planner;
  };
  struct BackwardKernels {
    Backward backward;
    Kernel restride, round_sums;
  };

  /// With `plans_backward`, a first call compiles the transposed planner along with them.
  const ForwardKernels& forward_kernels(bool plans_backward = false) const {
    return forward_.get([&] {
      const std::vector<Module> modules = load_all(forward_sources(program_, plans_backward), gpu_);
      return std::make_unique<ForwardKernels>(ForwardKernels{{program_.forward, modules[0], gpu_},
                                                             {program_.decode, modules[1]},
                                                             {modules[1], program_.score},
                                                             Staging::kernel_in(modules[1]),
                                                             {program_.mask, gpu_}});
    });
  }

  const Planner& transposed_planner() const {
    return transposed_planner_.get([&] { return std::make_unique<Planner>(program_.mask, gpu_, true); });
  }

  const BackwardKernels& backward_kernels() const {
    return backward_.get([&] {
      const std::vector<Module> modules = load_all(backward_sources(program_), gpu_);
      transposed_planner();
      return std::make_unique<BackwardKernels>(
          BackwardKernels{{program_.backward(), modules[0], modules[1], program_.derived_score.value(), gpu_},
                          Staging::kernel_in(modules[1]),
                          ParameterSums::kernel_in(modules[1])});
    });
  }

  passes::Optimised optimised_;
  const Gpu& gpu_;
  DeviceProgram program_;
  Lazy<ForwardKernels> forward_;
  Lazy<Planner> transposed_planner_;
  Lazy<BackwardKernels> backward_;
};

}  // namespace

std::unique_ptr<runtime::Kernels> make_kernels(passes::Optimised program, const Signature& signature) {
  return std::make_unique<DeviceKernels>(std::move(program), signature);
}

std::vector<std::string> module_sources(const passes::Optimised& program, const Signature& signature,
                                        const std::string& arch) {
  const DeviceProgram device_program(program, signature, Target::of(arch, signature.device));
  return program.derivatives ? backward_sources(device_program) : forward_sources(device_program, signature.backward);
}

}  // namespace maskl::cuda
