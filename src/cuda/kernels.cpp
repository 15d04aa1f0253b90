// One program's kernels on one GPU: what goes into a plan and a workspace, and what runs from them.
#include <future>

#include "core/lazy.hpp"
#include "cuda/backend.hpp"
#include "cuda/hopper/forward.hpp"
#include "cuda/operands.hpp"
#include "cuda/platform/nvrtc.hpp"

namespace maskl::cuda {
namespace {

/// Reused, so that a call allocates nothing.
thread_local std::vector<std::uint64_t> mask_words;
thread_local std::vector<std::uint64_t> score_words;

class DeviceKernels final : public runtime::Kernels {
 public:
  DeviceKernels(passes::Optimised program, Signature signature)
      : program_(std::move(program)),
        signature_(std::move(signature)),
        gpu_(attention_gpu(signature_.device)),
        mask_(program_.graph, program_.mask, &program_.bounds),
        score_(program_.graph, program_.score, nullptr),
        traits_(traits_of(mask_, program_.bounds)),
        config_(ForwardConfig::choose(signature_, score_)) {}

  void prepare() const override {
    const ContextScope scope(gpu_);
    loaded();
  }

  std::size_t plan_bytes(const runtime::Problem& problem) const override {
    Carver measure;
    lay_out(problem, measure);
    return measure.bytes();
  }

  std::size_t workspace_bytes(const runtime::Problem& problem) const override {
    Carver measure;
    score_.pack(problem, measure, score_words);
    measure.take<abi::u32>({1});
    return measure.bytes();
  }

  void plan(const runtime::Problem& problem, void* plan, const runtime::Queue& queue) const override {
    const ContextScope scope(gpu_);
    Carver memory(plan);
    const abi::Plan laid_out = lay_out(problem, memory);
    loaded().planner.launch(laid_out, mask_words.data(), stream_of(queue.stream));
  }

  void forward(const runtime::Problem& problem, const void* plan, const runtime::Operands& operands,
               runtime::Scratch& scratch, const runtime::Queue& queue) const override {
    check_operands(operands, problem.batch, signature_);
    const ContextScope scope(gpu_);
    const HopperForward& kernel = loaded().forward;
    CUstream stream = stream_of(queue.stream);
    Carver plan_memory(plan);
    const abi::Plan laid_out = lay_out(problem, plan_memory);

    const int counter_index = HopperForward::counter_index(stream);
    const bool has_tables = !program_.score.counts.empty() || !program_.score.tokens.empty();
    Carver workspace(has_tables || counter_index < 0 ? scratch.take(workspace_bytes(problem)) : nullptr);
    score_.pack(problem, workspace, score_words);
    if (has_tables) {
      abi::Plan tokens{};
      tokens.grid = grid_of(problem.batch, Planes::of(problem.batch, score_.uses()), {abi::tile_keys});
      kernel.score_tables().launch(tokens, score_words.data(), stream);
    }
    kernel.launch(laid_out, operands, {mask_words.data(), score_words.data(), stream}, counter_index,
                  workspace.take<abi::u32>({1}));
  }

 private:
  struct Loaded {
    Planner planner;
    HopperForward forward;
  };

  const Loaded& loaded() const {
    return loaded_.get([&] {
      // The modules compile side by side. Loading stays on this thread, whose context is current.
      auto planner = std::async(std::launch::async, cached_cubin, Planner::source(mask_, program_.bounds), gpu_.arch());
      const HopperForward forward(config_, mask_, score_, gpu_);
      planner.get();
      return std::make_unique<Loaded>(Loaded{{mask_, program_.bounds, gpu_}, forward});
    });
  }

  /// Also fills mask_words.
  abi::Plan lay_out(const runtime::Problem& problem, Carver& memory) const {
    mask_.pack(problem, memory, mask_words);
    const TileShape tile{config_.tile_rows() / heads_per_tile(config_, problem.batch, traits_.uses)};
    abi::Plan plan = lay_out_plan(problem.batch, traits_, tile, true, memory);
    plan.section_rows = schedule_for(config_, plan.grid).section_rows;
    return plan;
  }

  passes::Optimised program_;
  Signature signature_;
  const Gpu& gpu_;
  ProgramData mask_;
  ProgramData score_;
  MaskTraits traits_;
  ForwardConfig config_;
  Lazy<Loaded> loaded_;
};

}  // namespace

std::unique_ptr<runtime::Kernels> make_kernels(passes::Optimised program, const Signature& signature) {
  return std::make_unique<DeviceKernels>(std::move(program), signature);
}

}  // namespace maskl::cuda
