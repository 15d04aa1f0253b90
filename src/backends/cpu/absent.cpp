// What stands in for the CPU back end in a build without LLVM: block masks by trying every pair, and errors.
#include "backends/cpu/backend.hpp"
#include "core/fail.hpp"
#include "runtime/host.hpp"

namespace maskl::cpu {
namespace {

constexpr const char* absence =
    "this build has no CPU back end; install LLVM 14 or newer and build with -DMASKL_CPU=ON";

class InterpretedMasker final : public runtime::BlockMasker {
 public:
  explicit InterpretedMasker(ir::Program program) : program_(std::move(program)) {}

  BlockMask block_mask(const runtime::Problem& problem, std::int64_t block_rows, std::int64_t block_columns,
                       const runtime::Queue& /*queue*/) const override {
    const ir::Uses uses = program_.graph[program_.mask].uses;
    BlockMask mask = runtime::empty_block_mask(problem.batch, uses, block_rows, block_columns);
    ir::Interpreter keeps(program_.graph, program_.mask, problem.arguments);
    for (std::int64_t plane = 0; plane < mask.batch * mask.heads; ++plane) {
      ir::Point point = runtime::first_point(problem.batch, plane / mask.heads, plane % mask.heads);
      for (std::int64_t row = 0; row < point.q_len; ++row) {
        Block* blocks = mask.blocks.data() + (plane * mask.rows + row / block_rows) * mask.columns;
        for (std::int64_t column = 0; column < point.kv_len; ++column) {
          Block& block = blocks[column / block_columns];
          if (block == Block::partial) continue;
          point.q = point.q_offset + row;
          point.kv = point.kv_offset + column;
          const Block pair = keeps.run(point).integer != 0 ? Block::full : Block::empty;
          const bool is_first = row % block_rows == 0 && column % block_columns == 0;
          block = is_first || block == pair ? pair : Block::partial;
          mask.evaluated += is_first ? 1 : 0;
        }
      }
    }
    return mask;
  }

 private:
  ir::Program program_;
};

}  // namespace

std::unique_ptr<runtime::Kernels> make_kernels(const passes::Optimised& /*program*/,
                                               const runtime::KernelKey& /*kernel_key*/) {
  fail(ErrorCode::unavailable, "cannot run on host tensors: {}", absence);
}

std::unique_ptr<runtime::BlockMasker> make_block_masker(const ir::Program& mask) {
  return std::make_unique<InterpretedMasker>(mask);
}

std::string emit(const passes::Optimised& /*program*/) {
  fail(ErrorCode::unavailable, "cannot emit LLVM IR: {}", absence);
}

experimental::Finding find_llvm() { return {false, absence}; }

}  // namespace maskl::cpu
