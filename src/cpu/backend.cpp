#include "cpu/backend.hpp"

#include <algorithm>

#include "core/fail.hpp"
#include "core/lazy.hpp"
#include "core/out_of_memory.hpp"
#include "cpu/forward.hpp"
#include "cpu/threads.hpp"

namespace maskl::cpu {
namespace {

using runtime::Problem;
using runtime::Queue;

class Kernels final : public runtime::Kernels {
 public:
  Kernels(passes::Optimised program, Signature signature)
      : program_(std::move(program)), signature_(std::move(signature)) {}

  void prepare() const override { code(); }

  std::size_t plan_bytes(const Problem& problem) const override { return TilePlan(program_, problem).bytes(); }
  std::size_t workspace_bytes(const Problem& problem) const override { return score_tables(problem).bytes(); }

  void plan(const Problem& problem, void* memory, const Queue& queue) const override {
    TilePlan plan(program_, problem);
    plan.place(memory);
    reporting_out_of_memory("planning", [&] { plan.fill(code(), queue.threads); });
  }

  void forward(const Problem& problem, const void* memory, const runtime::Operands& operands, runtime::Scratch& scratch,
               const Queue& queue) const override {
    TilePlan plan(program_, problem);
    plan.place(memory);
    Tables tables = score_tables(problem);
    tables.place(scratch.take(tables.bytes()));
    tables.fill(code().score_tokens, queue.threads);
    const Forward call{code(), *usable_maths().front(), signature_, problem.batch, plan, tables, operands};
    reporting_out_of_memory("the forward pass", [&] { run_forward(call, queue.threads); });
  }

  void prepare_backward() const override { fail(ErrorCode::unsupported, "backward does not run on the CPU yet"); }
  std::size_t backward_workspace_bytes(const runtime::Problem&, bool) const override { return 0; }
  void backward(const runtime::Problem&, const void*, const runtime::Operands&, const runtime::GradientOperands&,
                runtime::Scratch&, const runtime::Queue&) const override {
    prepare_backward();
  }

 private:
  const Code& code() const {
    return code_.get([&] { return std::make_unique<Code>(program_); });
  }
  Tables score_tables(const Problem& problem) const { return {program_.graph, program_.score, problem}; }

  passes::Optimised program_;
  Signature signature_;
  Lazy<Code> code_;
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
    tables.place(memory.data());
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

std::unique_ptr<runtime::Kernels> make_kernels(const passes::Optimised& program, const Signature& signature) {
  return std::make_unique<Kernels>(program, signature);
}

std::unique_ptr<runtime::BlockMasker> make_block_masker(const ir::Program& mask) {
  return std::make_unique<BlockMasker>(mask);
}

std::string emit(const passes::Optimised& program) { return optimised_text(write_module(program)); }

experimental::Finding find_llvm() {
  return {true, fmt::format("{}, with {} arithmetic on {} cores", compiler_name(), usable_maths().front()->name,
                            usable_cores())};
}

}  // namespace maskl::cpu
