#include "backends/cpu/backend.hpp"

#include <algorithm>
#include <optional>

#include "backends/cpu/backward.hpp"
#include "backends/cpu/cores.hpp"
#include "backends/cpu/forward.hpp"
#include "backends/cpu/lists.hpp"
#include "backends/cpu/orderer.hpp"
#include "backends/cpu/parts.hpp"
#include "core/lazy.hpp"
#include "core/out_of_memory.hpp"

namespace maskl::cpu {
namespace {

using runtime::Problem;
using runtime::Queue;

/// A plan's memory: past its head, that of the tiles, then the tables of what else a listed key must meet.
struct Planned {
  Planned(const Parts& parts, const Problem& problem)
      : head(static_cast<std::size_t>(problem.plan_head)), tiles(parts.tiled(), problem) {
    if (parts.listed) listed.emplace(parts.listed->graph, parts.listed->mask, problem);
  }

  std::size_t bytes() const { return head + tiles.bytes() + (listed ? listed->bytes() : 0); }

  void place(const void* memory, const CompiledParts& code) {
    memory = static_cast<const std::byte*>(memory) + head;
    tiles.place(memory, code.tiled());
    if (listed && code.listed) listed->place(static_cast<const std::byte*>(memory) + tiles.bytes(), *code.listed);
  }

  void fill(const CompiledParts& code, int threads) const {
    tiles.fill(code.tiled(), threads);
    if (listed && code.listed) listed->fill(code.listed->mask_tokens, threads);
  }

  std::size_t head;
  TilePlan tiles;
  std::optional<Tables> listed;
};

class Kernels final : public runtime::Kernels {
 public:
  Kernels(passes::Optimised program, runtime::KernelKey kernel_key)
      : parts_(std::move(program)), kernel_key_(std::move(kernel_key)) {}

  void prepare() const override { code(); }
  bool is_prepared() const override { return code_.is_made(); }

  std::size_t plan_bytes(const Problem& problem) const override { return Planned(parts_, problem).bytes(); }
  std::size_t workspace_bytes(const Problem& problem) const override { return score_tables(problem).bytes(); }

  void plan(const Problem& problem, void* memory, const Queue& queue) const override {
    Planned plan(parts_, problem);
    plan.place(memory, code());
    reporting_out_of_memory("planning", [&] { plan.fill(code(), queue.threads); });
  }

  void forward(const Problem& problem, const void* plan, const runtime::Operands& operands, runtime::Scratch& scratch,
               const Queue& queue) const override {
    void* tables = scratch.take(workspace_bytes(problem));
    run(problem, plan, tables, operands, queue, [&](const Pass& call) { run_forward(call, queue.threads); });
  }

  void prepare_backward() const override { code(); }

  std::size_t backward_workspace_bytes(const Problem& problem, bool /*deterministic*/) const override {
    return workspace_bytes(problem) + ParameterSums(parts_.scored, kernel_key_, problem).bytes();
  }

  void backward(const Problem& problem, const void* plan, const runtime::Operands& operands,
                const runtime::GradientOperands& gradients, runtime::Scratch& scratch,
                const Queue& queue) const override {
    auto* memory = static_cast<std::byte*>(scratch.take(backward_workspace_bytes(problem, gradients.deterministic)));
    ParameterSums sums(parts_.scored, kernel_key_, problem);
    sums.start(memory, gradients);
    run(problem, plan, memory + sums.bytes(), operands, queue,
        [&](const Pass& call) { run_backward(call, gradients, sums, queue.threads); });
  }

 private:
  void run(const Problem& problem, const void* plan_memory, void* table_memory, const runtime::Operands& operands,
           const Queue& queue, const std::function<void(const Pass&)>& pass) const {
    Planned plan(parts_, problem);
    Tables tables = score_tables(problem);
    const CompiledParts& compiled = code();
    if (runtime::has_queries(problem.batch)) {
      plan.place(plan_memory, compiled);
      tables.place(table_memory, compiled.scored);
      tables.fill(compiled.scored.score_tokens, queue.threads);
    }
    std::optional<Lists> lists;
    if (parts_.selection && compiled.listed && plan.listed) {
      lists.emplace(Lists{*parts_.selection, problem.arguments, *compiled.listed, *plan.listed});
    }
    const Pass call{.code = compiled.scored,
                    .math = *usable_maths().front(),
                    .kernel_key = kernel_key_,
                    .batch = problem.batch,
                    .plan = plan.tiles,
                    .lists = lists ? &*lists : nullptr,
                    .score_tables = tables,
                    .operands = operands,
                    .batch_invariant = problem.batch_invariant};
    reporting_out_of_memory("a pass over the tiles", [&] { pass(call); });
  }

  const CompiledParts& code() const {
    return code_.get([&] { return std::make_unique<CompiledParts>(parts_); });
  }
  Tables score_tables(const Problem& problem) const { return {parts_.scored.graph, parts_.scored.score, problem}; }

  Parts parts_;
  runtime::KernelKey kernel_key_;
  Lazy<CompiledParts> code_;
};

class BlockMasker final : public runtime::BlockMasker {
 public:
  explicit BlockMasker(const ir::Program& mask) : program_(passes::optimise(mask)), code_(program_) {}

  BlockMask block_mask(const Problem& problem, std::int64_t block_rows, std::int64_t block_columns,
                       const Queue& queue) const override {
    const ir::Uses uses = program_.graph[program_.mask.value].uses;
    BlockMask mask = runtime::empty_block_mask(problem.batch, uses, block_rows, block_columns);
    Tables tables(program_.graph, program_.mask, problem);
    std::vector<Cell> memory(tables.bytes() / sizeof(Cell));
    tables.place(memory.data(), code_);
    tables.fill(code_.mask_tokens, queue.threads);

    const auto store = [&](TileRow row, std::int64_t h, std::span<const Run> runs) {
      Block* blocks = mask.blocks.data() + ((row.b * mask.heads + h) * mask.rows + row.row) * mask.columns;
      for (const Run& run : runs) std::fill(blocks + run.first, blocks + run.end, run.block);
    };
    mask.evaluated =
        classify_tiles(program_, code_, problem.batch, tables, {block_rows, block_columns, queue.threads}, store);
    return mask;
  }

 private:
  passes::Optimised program_;
  Code code_;
};

}  // namespace

std::unique_ptr<runtime::Kernels> make_kernels(const passes::Optimised& program, const runtime::KernelKey& kernel_key) {
  const auto in_order = [](passes::Optimised given,
                           const runtime::KernelKey& types) -> std::unique_ptr<runtime::Kernels> {
    return std::make_unique<Kernels>(std::move(given), types);
  };
  return runtime::make_reordering_kernels(program, kernel_key, {in_order, make_orderer, box_costs});
}

std::unique_ptr<runtime::BlockMasker> make_block_masker(const ir::Program& mask) {
  return std::make_unique<BlockMasker>(mask);
}

std::string emit(const passes::Optimised& program) { return optimised_text(write_module(program).text); }

experimental::Finding find_llvm() {
  return {true, fmt::format("{}, with {} arithmetic on {} threads", compiler_name(), usable_maths().front()->name,
                            default_threads())};
}

}  // namespace maskl::cpu
