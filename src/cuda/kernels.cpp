// One program's kernels on one GPU: what goes into a plan and a workspace, and what runs from them.
#include <future>
#include <optional>

#include "core/fail.hpp"
#include "core/lazy.hpp"
#include "cuda/backend.hpp"
#include "cuda/decode/decoder.hpp"
#include "cuda/hopper/forward.hpp"
#include "cuda/operands.hpp"
#include "cuda/planner.hpp"
#include "cuda/platform/nvrtc.hpp"

namespace maskl::cuda {
namespace {

/// Reused, so that a call allocates nothing.
thread_local std::vector<std::uint64_t> mask_words;
thread_local std::vector<std::uint64_t> score_words;

/// Each sequence goes to the kernel that suits its number of queries. Where only the device knows those, both run.
bool may_prefill(const abi::Batch& batch) { return batch.q.max_len > abi::max_decode_queries; }
bool may_decode(const abi::Batch& batch) {
  return !may_prefill(batch) || batch.q.starts != nullptr || batch.q.used != nullptr;
}

struct Sources {
  std::string planner, decoder, forward;

  Sources(const passes::Optimised& program, const Formats& formats) {
    const ProgramData mask(program.graph, program.mask, &program.bounds);
    const ProgramData score(program.graph, program.score, nullptr);
    planner = Planner::source(mask, program.bounds);
    decoder = Decoder::source(formats, mask, score);
    forward = HopperForward::source(ForwardConfig::choose(formats, score), mask, score);
  }
};

class DeviceKernels final : public runtime::Kernels {
 public:
  DeviceKernels(passes::Optimised program, const Signature& signature)
      : program_(std::move(program)),
        gpu_(attention_gpu(signature.device)),
        formats_(Formats::of(signature)),
        mask_(program_.graph, program_.mask, &program_.bounds),
        score_(program_.graph, program_.score, nullptr),
        traits_(traits_of(mask_, program_.bounds)),
        config_(ForwardConfig::choose(formats_, score_)),
        sources_(program_, formats_) {}

  void prepare() const override {
    const ContextScope scope(gpu_);
    loaded();
  }

  std::size_t plan_bytes(const runtime::Problem& problem) const override {
    return lay_out_plan_at(nullptr, problem).bytes;
  }

  std::size_t workspace_bytes(const runtime::Problem& problem) const override {
    return lay_out_workspace_at(nullptr, problem).bytes;
  }

  void plan(const runtime::Problem& problem, void* plan, const runtime::Queue& queue) const override {
    const ContextScope scope(gpu_);
    const Loaded& kernels = loaded();
    CUstream stream = stream_of(queue.stream);
    const PlanParts parts = lay_out_plan_at(plan, problem);
    if (parts.prefill) kernels.planner.launch(*parts.prefill, mask_words.data(), stream);
    if (parts.decode) {
      kernels.planner.launch(*parts.decode, mask_words.data(), stream);
      kernels.decoder.list_tiles(*parts.decode, parts.list, stream);
    }
  }

  void forward(const runtime::Problem& problem, const void* plan, const runtime::Operands& operands,
               runtime::Scratch& scratch, const runtime::Queue& queue) const override {
    check_operands(operands, problem.batch, formats_);
    const ContextScope scope(gpu_);
    const Loaded& kernels = loaded();
    CUstream stream = stream_of(queue.stream);
    const PlanParts parts = lay_out_plan_at(plan, problem);
    const int counter_index = parts.prefill ? HopperForward::counter_index(stream) : 0;
    const bool has_tables = !program_.score.counts.empty() || !program_.score.tokens.empty();
    const bool needs_memory = has_tables || parts.decode || counter_index < 0;
    const WorkspaceParts workspace =
        lay_out_workspace_at(needs_memory ? scratch.take(workspace_bytes(problem)) : nullptr, problem);

    if (has_tables) {
      abi::Plan tokens{};
      tokens.grid = grid_of(problem.batch, Planes::of(problem.batch, score_.uses()), {abi::tile_keys});
      kernels.score_tables.launch(tokens, score_words.data(), stream);
    }
    const Bindings bindings{mask_words.data(), score_words.data(), stream};
    if (parts.prefill) kernels.forward.launch(*parts.prefill, operands, bindings, counter_index, workspace.counter);
    if (parts.decode) kernels.decoder.launch(workspace.decode, parts.list, operands, bindings);
  }

  void prepare_backward() const override { fail(ErrorCode::unsupported, "backward does not run on a GPU yet"); }
  std::size_t backward_workspace_bytes(const runtime::Problem&, bool) const override { return 0; }
  void backward(const runtime::Problem&, const void*, const runtime::Operands&, const runtime::GradientOperands&,
                runtime::Scratch&, const runtime::Queue&) const override {
    prepare_backward();
  }

 private:
  struct Loaded {
    Planner planner;
    TableKernels score_tables;
    Decoder decoder;
    HopperForward forward;
  };

  struct PlanParts {
    std::optional<abi::Plan> prefill, decode;
    abi::DecodeList list{};
    std::size_t bytes = 0;
  };

  struct WorkspaceParts {
    abi::u32* counter = nullptr;
    abi::DecodeArguments decode{};
    std::size_t bytes = 0;
  };

  const Loaded& loaded() const {
    return loaded_.get([&] {
      // The modules compile side by side. Loading stays on this thread, whose context is current.
      auto planner = std::async(std::launch::async, cached_cubin, sources_.planner, gpu_.arch());
      auto decoder = std::async(std::launch::async, cached_cubin, sources_.decoder, gpu_.arch());
      const Module forward(sources_.forward, gpu_);
      planner.get();
      decoder.get();
      const Module decoding(sources_.decoder, gpu_);
      return std::make_unique<Loaded>(Loaded{
          {mask_, program_.bounds, gpu_}, {decoding, score_, false}, {formats_, decoding}, {config_, forward, gpu_}});
    });
  }

  /// Also fills mask_words.
  PlanParts lay_out_plan_at(const void* address, const runtime::Problem& problem) const {
    const abi::Batch& batch = problem.batch;
    Carver memory(address);
    mask_.pack(problem, memory, mask_words);
    PlanParts parts;
    if (may_prefill(batch)) {
      const TileShape tile{config_.tile_rows() / heads_per_tile(config_, batch, traits_.uses)};
      parts.prefill = lay_out_plan(batch, traits_, tile, true, memory);
      parts.prefill->section_rows = schedule_for(config_, parts.prefill->grid).section_rows;
      parts.prefill->min_queries = abi::max_decode_queries + 1;
    }
    if (may_decode(batch)) {
      parts.decode = lay_out_plan(batch, traits_, {abi::max_decode_queries}, false, memory);
      parts.decode->max_queries = abi::max_decode_queries;
      parts.list = Decoder::lay_out_list(batch, memory);
    }
    parts.bytes = memory.bytes();
    return parts;
  }

  /// Also fills score_words.
  WorkspaceParts lay_out_workspace_at(void* address, const runtime::Problem& problem) const {
    Carver memory(address);
    score_.pack(problem, memory, score_words);
    WorkspaceParts parts{.counter = memory.take<abi::u32>({1})};
    if (may_decode(problem.batch)) parts.decode = Decoder::split(formats_, gpu_, problem, memory);
    parts.bytes = memory.bytes();
    return parts;
  }

  passes::Optimised program_;
  const Gpu& gpu_;
  Formats formats_;
  ProgramData mask_;
  ProgramData score_;
  MaskTraits traits_;
  ForwardConfig config_;
  Sources sources_;
  Lazy<Loaded> loaded_;
};

}  // namespace

std::unique_ptr<runtime::Kernels> make_kernels(passes::Optimised program, const Signature& signature) {
  if (signature.dropout) fail(ErrorCode::unsupported, "dropout does not run on a GPU yet");
  return std::make_unique<DeviceKernels>(std::move(program), signature);
}

std::vector<std::string> module_sources(const passes::Optimised& program, const Signature& signature) {
  const Sources sources(program, Formats::of(signature));
  return {sources.planner, sources.decoder, sources.forward};
}

}  // namespace maskl::cuda
