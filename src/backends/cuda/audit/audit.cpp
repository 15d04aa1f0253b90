#include "backends/cuda/audit/audit.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "backends/cuda/audit/source.hpp"
#include "backends/cuda/audit/words.hpp"
#include "backends/cuda/families/operands.hpp"
#include "runtime/held_lengths.hpp"

namespace maskl::cuda {
namespace {

constexpr int block_threads = abi::audit_warps * abi::warp_size;
/// What a warp reads without waiting twice.
constexpr std::int64_t loads_of_a_warp = std::int64_t{abi::warp_size} * abi::loads_in_flight;
/// More would speed up repairs, but every call waits for all of them to end.
constexpr int blocks_per_multiprocessor = 2;
constexpr int shares_of_a_row = 16;

bool is_on_device(const abi::Axis& axis) {
  return axis.starts != nullptr || axis.used != nullptr || axis.offset.data != nullptr;
}

abi::Written written(const runtime::Rows& rows, int dim, DType dtype, bool of_keys = false, float unused = 0) {
  const auto per_word = static_cast<int>(sizeof(abi::u32) / size_of(dtype));
  return {{rows.data, rows.outer_stride / per_word, rows.head_stride / per_word, rows.row_stride / per_word},
          static_cast<abi::i32>(rows.row_count),
          dim / per_word,
          of_keys,
          std::bit_cast<abi::u32>(unused)};
}

}  // namespace

Audit::Audit(const DeviceProgram& program)
    : program_(program),
      tensors_(tensors_of(program.mask)),
      mask_search_(program.optimised.graph, program.optimised.written_mask),
      score_search_(program.optimised.graph, program.optimised.written_mask, program.optimised.written_score),
      keeps_all_(program.traits.is_constant),
      entries_([this] { return audit_source(program_); },
               [this](const Module& module, const Gpu&) {
                 return Entries{program_.derived_score ? Kernel{} : module.kernel("maskl_seal"),
                                module.kernel("maskl_audit")};
               }) {
  const ir::Graph& graph = program.optimised.graph;
  for (const ProgramData* part : {&program.mask, &program.score}) {
    const SearchedRows rows(*part);
    rows_differ_by_sequence_ |= rows.differ_by_sequence;
    for (const ir::Id id : rows.segments) {
      row_subjects_.push_back(runtime::subject_for(fmt::format("'{}'", graph.parameters()[graph[id].imm].type.name)));
    }
  }
}

void Audit::add_all_modules(ModuleList& modules) const {
  modules.push_back(&entries_);
  if (program_.derived_score) return;
  if (mask_search_.has_suspects()) mask_search_.add_modules(modules);
  if (score_search_.has_suspects()) score_search_.add_modules(modules);
}

Carver Audit::past_seal(const runtime::Problem& problem, const void* plan) {
  Carver memory(plan);
  static_assert(sizeof(abi::Seal) <= runtime::room_for_seal);
  if (problem.plan_head != 0) {
    memory.take<std::byte>({problem.plan_head});
  } else if (problem.stamp != 0) {
    memory.take<abi::Seal>({1});
  }
  return memory;
}

void Audit::reserve_plan(const runtime::Problem& problem, Carver& tail) const {
  // Plans of both kinds have one size.
  if (problem.stamp == 0 && problem.plan_head == 0) tail.take<abi::Seal>({1});
  if (!has_verdicts()) return;
  tail.take<abi::Verdict>({problem.batch.sequences});
  if (mask_search_.may_be_needed(problem)) mask_search_.reserve(problem, tail);
}

std::optional<DeviceSearch::Need> Audit::mask_search_for(const runtime::Problem& problem) const {
  return has_verdicts() ? mask_search_.need_for(problem) : std::nullopt;
}

void Audit::add_plan_modules(const runtime::Problem& problem, ModuleList& modules) const {
  // Most forward calls need the audit, and a first call compiles side by side what is listed here.
  if (problem.stamp != 0 || !keeps_all_) modules.push_back(&entries_);
  if (mask_search_for(problem)) mask_search_.add_modules(modules);
}

int Audit::fingerprint_parts(const runtime::Problem& problem) const {
  const abi::Batch& batch = problem.batch;
  std::int64_t loads =
      is_on_device(batch.q) || is_on_device(batch.kv) ? std::int64_t{batch.sequences} * abi::loads_in_flight : 0;
  for (const std::size_t index : tensors_) {
    const auto& tensor = std::get<Tensor>(problem.arguments[index]->held);
    abi::Sampler sampler;
    for (int axis = 0; axis < tensor.rank; ++axis) sampler.add_axis(tensor.shape[axis], tensor.strides[axis]);
    sampler.limit_to(most_read_whole(batch));
    loads = std::max<std::int64_t>(loads, sampler.count());
  }
  return static_cast<int>(std::min<std::int64_t>(ceil_div(loads, loads_of_a_warp), abi::most_fingerprint_parts));
}

void Audit::seal(const runtime::Problem& problem, void* plan, Carver& tail, const Bindings& bindings) const {
  abi::Verdict* verdicts = has_verdicts() ? tail.take<abi::Verdict>({problem.batch.sequences}) : nullptr;
  const std::optional<DeviceSearch::Need> search = mask_search_for(problem);
  if (search) mask_search_.launch(problem, *search, tail, verdicts, bindings.stream);
  if (problem.stamp == 0) return;
  const abi::SealArguments arguments{problem.batch,
                                     static_cast<abi::Seal*>(plan),
                                     problem.stamp,
                                     fingerprint_parts(problem),
                                     most_read_whole(problem.batch),
                                     search ? nullptr : verdicts};
  entries_->seal.launch({.blocks = ceil_div(std::max(arguments.fingerprint_parts, 1), abi::audit_warps),
                         .threads = block_threads,
                         .overlaps_previous = true},
                        bindings.stream, {&arguments, bindings.mask});
}

void Audit::reserve_workspace(const runtime::Problem& problem, Carver& workspace) const {
  if (!score_search_.may_be_needed(problem)) return;
  workspace.take<abi::Verdict>({problem.batch.sequences});
  score_search_.reserve(problem, workspace);
}

Audit::Call::Call(const Audit& audit, const Gpu& gpu, const runtime::Problem& problem, const void* plan,
                  const runtime::Queue& queue, runtime::Operands& operands)
    : audit_(audit), gpu_(gpu), problem_(problem), queue_(queue) {
  if (plan == nullptr) return;
  const abi::Batch& batch = runtime::given_batch(problem);
  if (problem.stamp != 0) {
    operands.stamp = arguments_.stamp = runtime::stamp_of(problem, &static_cast<const abi::Seal*>(plan)->stamp);
    arguments_.most_read_whole = most_read_whole(problem.batch);
    arguments_.fingerprint_parts = audit.fingerprint_parts(problem);
  }
  is_needed_ = problem.stamp != 0 || is_on_device(batch.q) || is_on_device(batch.kv);
  if (audit.program_.derived_score) return;

  score_search_ = audit.score_search_.need_for(problem);
  reads_verdicts_ =
      problem.stamp != 0 ? audit.has_verdicts() && !problem.trusts_reads : audit.mask_search_for(problem).has_value();
  if (!audit.row_subjects_.empty() && !problem.trusts_reads) {
    arguments_.row_tasks = audit.rows_differ_by_sequence_ ? batch.sequences : shares_of_a_row;
    std::copy_n(audit.row_subjects_.begin(), std::min<std::size_t>(audit.row_subjects_.size(), abi::named_rows),
                arguments_.row_subjects);
  }
  if (!audit.keeps_all_) {
    arguments_.repair = repair_words_for(gpu, stream_of(queue.stream));
    operands.has_non_finite = &arguments_.repair->has_non_finite;
  }
  is_needed_ = is_needed_ || score_search_ || reads_verdicts_ || arguments_.row_tasks > 0 || !audit.keeps_all_;
}

void Audit::Call::add_modules(ModuleList& modules) const {
  if (is_needed_) modules.push_back(&audit_.entries_);
  if (score_search_) audit_.score_search_.add_modules(modules);
}

std::size_t Audit::Call::workspace_bytes() const {
  Carver workspace;
  if (score_search_) audit_.reserve_workspace(problem_, workspace);
  return workspace.bytes();
}

void Audit::Call::search_score(Carver& workspace) {
  if (!score_search_) return;
  auto* verdicts = workspace.take<abi::Verdict>({problem_.batch.sequences});
  audit_.score_search_.launch(problem_, *score_search_, workspace, verdicts, stream_of(queue_.stream));
  arguments_.verdicts[1] = verdicts;
}

void Audit::Call::find_verdicts(Carver tail) {
  arguments_.verdicts[0] = tail.take<abi::Verdict>({problem_.batch.sequences});
}

void Audit::Call::follow_forward(const runtime::Operands& operands, const Bindings& bindings) {
  if (!is_needed_) return;
  const abi::Batch& batch = runtime::given_batch(problem_);
  const Formats& formats = audit_.program_.formats;
  set_operands(arguments_.forward, operands);
  arguments_.written[0] = written(operands.out, formats.value_dim, formats.dtype);
  arguments_.written[1] = written(operands.lse, 1, DType::f32, false, -std::numeric_limits<float>::infinity());
  arguments_.clears_unused = operands.clears_unused && (batch.q.starts != nullptr || batch.q.used != nullptr);
  if (formats.paged) {
    const std::int64_t wanted = ceil_div(batch.kv.max_len, loads_of_a_warp * arguments_.forward.pages.page_size);
    const std::int64_t affordable = std::max(gpu_.multiprocessors * abi::audit_warps / batch.sequences, 1);
    arguments_.page_tasks = static_cast<int>(batch.sequences * std::min(wanted, affordable));
  }
  constexpr int rows_of_a_warp = 16;
  const bool visits_rows = arguments_.repair != nullptr || arguments_.clears_unused;
  launch(visits_rows ? abi::tokens_in(batch.q, batch.sequences) * batch.heads / rows_of_a_warp : 0, bindings);
}

void Audit::Call::follow_backward(const runtime::GradientOperands& gradients, const Bindings& bindings) {
  if (!is_needed_) return;
  const Formats& formats = audit_.program_.formats;
  arguments_.written[0] = written(gradients.dq, formats.head_dim, formats.dtype);
  arguments_.written[1] = written(gradients.dk, formats.head_dim, formats.dtype, true);
  arguments_.written[2] = written(gradients.dv, formats.value_dim, formats.dtype, true);
  for (abi::AuditedSums& sums : arguments_.sums) sums = {};
  int count = 0;
  if (gradients.d_sinks != nullptr) arguments_.sums[count++] = {gradients.d_sinks, 2 * abi::i64{problem_.batch.heads}};
  for (std::size_t i = 0; i < problem_.arguments.size() && count < abi::most_audited_sums; ++i) {
    const auto& [data, dtype] = gradients.d_params[i];
    if (data == nullptr) continue;
    const auto* tensor = std::get_if<Tensor>(&problem_.arguments[i]->held);
    arguments_.sums[count++] = {data, (tensor != nullptr ? tensor->elements() : 1) * (dtype == DType::f32 ? 2 : 1)};
  }
  launch(0, bindings);
}

void Audit::Call::launch(std::int64_t wanted_warps, const Bindings& bindings) {
  arguments_.batch = runtime::given_batch(problem_);
  arguments_.lengths = problem_.lengths;
  arguments_.report = queue_.mailbox->open(Device::cuda(gpu_.handle), take_report_word);
  arguments_.sequence_tasks = static_cast<int>(ceil_div(arguments_.batch.sequences, abi::warp_size));
  const std::int64_t tasks = std::int64_t{arguments_.fingerprint_parts} + arguments_.sequence_tasks +
                             arguments_.page_tasks + arguments_.row_tasks;
  const std::int64_t blocks = std::min<std::int64_t>(ceil_div(std::max(tasks, wanted_warps), abi::audit_warps),
                                                     std::int64_t{gpu_.multiprocessors} * blocks_per_multiprocessor);
  audit_.entries_->audit.launch({.blocks = blocks, .threads = block_threads, .overlaps_previous = true},
                                bindings.stream, {&arguments_, bindings.mask, bindings.score});
}

}  // namespace maskl::cuda
