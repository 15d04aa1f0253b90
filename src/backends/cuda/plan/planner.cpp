#include "backends/cuda/plan/planner.hpp"

#include <algorithm>
#include <array>

#include "backends/cuda/codegen/byte_mask.hpp"
#include "backends/cuda/codegen/factors.hpp"
#include "backends/cuda/codegen/program.hpp"
#include "backends/cuda/driver/gate.hpp"
#include "compiler/schedule/reorder.hpp"

namespace maskl::cuda {
namespace {

constexpr int table_threads = abi::span_tiles * abi::warp_size;
constexpr int classify_warps = 4;
constexpr int settle_warps = 8;
constexpr int settle_blocks_per_multiprocessor = 4;

std::array<std::string, 2> parameters_of(const char* program) {
  return {"Plan plan", fmt::format("{}::Data data", program)};
}

std::string entry(const char* stage, const char* program, int threads, const char* argument = "plan") {
  return emit_entry(fmt::format("maskl_{}", stage), threads, parameters_of(program),
                    fmt::format("{}_kernel<{}>({}, data)", stage, program, argument));
}

bool needs_token_pass(const ProgramData& data) {
  return !data.program().tokens.empty() || (data.bounds() != nullptr && !data.bounds()->summaries.empty());
}

}  // namespace

std::string TableKernels::entries(const ProgramData& data, const char* program) {
  std::string text;
  if (!data.program().counts.empty()) text += entry("count", program, table_threads, "plan.grid");
  if (needs_token_pass(data)) text += entry("summarise", program, table_threads);
  return text;
}

std::string TableKernels::source(const ProgramData& score) {
  return emit_file(std::array<std::string_view, 1>{"plan/tables.cuh"},
                   emit_program(score, {.name = "Score", .tables = true}) + entries(score, "Score"));
}

TableKernels::TableKernels(const Module& module, const ProgramData& data)
    : uses_(data.uses()),
      count_tables_(static_cast<int>(data.program().counts.size())),
      visits_tokens_(needs_token_pass(data)) {
  if (count_tables_ > 0) count_ = module.kernel("maskl_count");
  if (visits_tokens_) summarise_ = module.kernel("maskl_summarise");
}

void TableKernels::launch(const abi::Plan& plan, const void* data, CUstream stream) const {
  const abi::Grid& grid = plan.grid;
  const std::int64_t heads = grid.heads;
  if (count_tables_ > 0) count_.launch({heads * grid.sequences, table_threads, count_tables_}, stream, {&plan, data});
  if (visits_tokens_) {
    summarise_.launch({heads * (grid.query_spans.slots + grid.key_spans.slots), table_threads}, stream, {&plan, data});
  }
}

void TableKernels::launch(const abi::Batch& batch, const void* data, CUstream stream) const {
  if (count_tables_ == 0 && !visits_tokens_) return;
  abi::Plan tokens{};
  tokens.grid = grid_of(batch, Planes::of(batch, uses_), {abi::tile_keys});
  launch(tokens, data, stream);
}

MaskTraits traits_of(const ProgramData& mask) {
  const auto count = [&](passes::Side side) {
    return static_cast<int>(std::ranges::count(mask.bounds()->summaries, side, &passes::Summary::side));
  };
  return {mask.uses(), count(passes::Side::Query), count(passes::Side::Key),
          mask.graph()[mask.program().value].op == ir::Op::Const, schedule::is_reordered(mask.graph(), mask.program())};
}

std::string Planner::source(const ProgramData& mask, bool transposed) {
  std::vector<std::string_view> includes{"language/boxes.cuh", "plan/classify.cuh", "plan/settle.cuh",
                                         "plan/tables.cuh"};
  if (transposed) includes.emplace_back("plan/transposed.cuh");
  const char* planned = transposed ? "TransposedForPlanning<Mask>" : "Mask";
  const std::string factors =
      schedule::is_reordered(mask.graph(), mask.program()) ? emit_factors(mask, transposed) : "";
  const std::string bytes = factors.empty() ? emit_byte_mask(mask, transposed) : "";
  if (!bytes.empty()) includes.emplace_back("plan/byte_mask.cuh");
  // Unbounded, wide loads take so many registers that one block would fill a multiprocessor.
  const std::string settle =
      emit_entry("maskl_settle", settle_warps * abi::warp_size, parameters_of(planned),
                 fmt::format("settle_kernel<{}, {}, {}>(plan, data)", planned, bytes.empty() ? "NoBytes" : "Bytes",
                             factors.empty() ? "NoFactors" : "Factors"),
                 bytes.empty() && factors.empty() ? 1 : settle_blocks_per_multiprocessor);
  return emit_file(includes, emit_program(mask, {.name = "Mask", .tables = true}) + bytes + factors +
                                 TableKernels::entries(mask, planned) +
                                 entry("classify", planned, classify_warps * abi::warp_size) + settle);
}

Planner::Planner(const Module& module, const ProgramData& mask, const Gpu& gpu)
    : gpu_(gpu),
      module_(module),
      tables_(module_, mask),
      classify_(module_.kernel("maskl_classify")),
      settle_(module_.kernel("maskl_settle")) {}

void Planner::launch(const abi::Plan& plan, const void* mask_data, CUstream stream) const {
  if (!tables_.visits_tokens()) clear_words(plan.tried_count, 2, stream);
  tables_.launch(plan, mask_data, stream);
  const std::int64_t rows = std::int64_t{plan.grid.heads} * plan.grid.rows.slots;

  classify_.launch({ceil_div(rows, classify_warps), classify_warps * abi::warp_size, 1, tables_.visits_tokens()},
                   stream, {&plan, mask_data});
  const std::int64_t most_strips = std::max(plan.capacity * ceil_div(plan.grid.rows.size, abi::warp_rows), rows);
  const std::int64_t blocks = std::min<std::int64_t>(ceil_div(most_strips, settle_warps),
                                                     gpu_.multiprocessors * settle_blocks_per_multiprocessor);
  settle_.launch({blocks, settle_warps * abi::warp_size, 1, true}, stream, {&plan, mask_data});
}

}  // namespace maskl::cuda
