#include "problem.hpp"

#include "console.hpp"
#include "failure.hpp"

namespace masklc {
namespace {

using maskl::Device;
using maskl::DType;

std::int64_t position_of(const Offset& offset, std::int64_t sequence) {
  if (const auto* position = std::get_if<std::int64_t>(&offset)) return *position;
  const auto* positions = std::get_if<Array>(&offset);
  if (positions == nullptr) return 0;
  const std::int64_t index = positions->elements() == 1 ? 0 : sequence;
  return positions->dtype() == DType::i32 ? positions->data<std::int32_t>()[index]
                                          : positions->data<std::int64_t>()[index];
}

Offset offset_for(const Options& options, const Sizes& sizes, const std::string& text, const std::string& flag) {
  Offset offset = parse_offset(text, flag, options);
  const auto* positions = std::get_if<Array>(&offset);
  if (positions != nullptr && positions->elements() != 1 && positions->shape() != Shape{sizes.batch}) {
    fail("{} has shape {}, but the batch has {} sequences", flag, to_text(positions->shape()), sizes.batch);
  }
  return offset;
}

}  // namespace

Sizes sizes_of(const Options& options, std::optional<std::int64_t> default_length) {
  const auto length = [&](const std::optional<std::int64_t>& own) {
    if (!own && !options.len && (!default_length || options.q_len || options.kv_len)) {
      fail<UsageError>("give --len, or both --q-len and --kv-len");
    }
    return own ? *own : options.len ? *options.len : *default_length;
  };
  Sizes sizes{.q_len = length(options.q_len), .kv_len = length(options.kv_len)};
  sizes.batch = options.batch.value_or(sizes.batch);
  sizes.heads = options.heads.value_or(options.kv_heads.value_or(sizes.heads));
  sizes.kv_heads = options.kv_heads.value_or(sizes.heads);
  sizes.head_dim = options.head_dim.value_or(sizes.head_dim);
  sizes.value_dim = options.value_dim.value_or(sizes.head_dim);
  if (sizes.heads % sizes.kv_heads != 0) {
    fail<UsageError>("--heads ({}) must be a multiple of --kv-heads ({})", sizes.heads, sizes.kv_heads);
  }
  return sizes;
}

Problem::Problem(const Options& given, const Sizes& chosen)
    : options(given),
      program(given),
      sizes(chosen),
      q_offset(offset_for(given, sizes, given.q_offset, "--q-offset")),
      kv_offset(offset_for(given, sizes, given.kv_offset, "--kv-offset")) {
  if (!given.d_params.empty() && !given.backward) fail<UsageError>("--gradient goes with --backward");
}

Extent Problem::origin(std::int64_t sequence) const {
  const std::int64_t first_key = position_of(kv_offset, sequence);
  const bool at_end = std::holds_alternative<maskl::AlignEnd>(q_offset);
  return {at_end ? first_key + sizes.kv_len - sizes.q_len : position_of(q_offset, sequence), first_key};
}

Call::Call(const Problem& posed, Device where, std::optional<DType> element)
    : problem(posed),
      device(where),
      dtype(element.value_or(posed.options.dtype.value_or(on_gpu() ? DType::bf16 : DType::f32))),
      run_options{.check_reads = posed.options.check_reads,
                  .threads = posed.options.threads,
                  .for_backward = posed.options.backward,
                  .deterministic = posed.options.deterministic,
                  .trust_reads = posed.options.trust_reads} {
  inputs.q = maskl::Tensor::view(nullptr, dtype, device, problem.sizes.q());
  inputs.k = maskl::Tensor::view(nullptr, dtype, device, problem.sizes.k());
  inputs.v = maskl::Tensor::view(nullptr, dtype, device, problem.sizes.v());
  for (const auto& [name, value] : problem.program.bindings) {
    const auto* array = std::get_if<Array>(&value);
    inputs.params.push_back({name, array != nullptr ? place(*array) : std::get<maskl::Value>(value)});
  }
  inputs.scale = problem.options.scale;
  inputs.dropout = problem.options.dropout.value_or(0);
  inputs.seed = problem.options.seed;
  inputs.q_offset = place(problem.q_offset);
  inputs.kv_offset = place(problem.kv_offset);
}

maskl::Tensor Call::place(const Array& array) { return residents_.emplace_back(array, device).view(); }

maskl::Offset Call::place(const Offset& offset) {
  if (const auto* positions = std::get_if<Array>(&offset)) return place(*positions);
  if (std::holds_alternative<maskl::AlignEnd>(offset)) return maskl::align_end;
  if (const auto* position = std::get_if<std::int64_t>(&offset)) return *position;
  return {};
}

void Call::synchronize() const {
  if (on_gpu()) maskl::experimental::synchronize(device);
  problem.program.attention.status().poll();
}

maskl::BlockMask Call::block_mask(Extent block) const {
  const Progress progress("building the block mask");
  return problem.program.attention.block_mask(inputs, {.block_rows = block.rows,
                                                       .block_columns = block.columns,
                                                       .check_reads = run_options.check_reads,
                                                       .threads = run_options.threads,
                                                       .trust_reads = run_options.trust_reads});
}

void Call::describe(Report& report) const {
  const Sizes& sizes = problem.sizes;
  const std::string device_name = on_gpu() ? "cuda" : "cpu";
  report.line("attention", "batch {}, heads {} over {}, {} queries, {} keys, dim {}, {} on {}", sizes.batch,
              sizes.heads, sizes.kv_heads, sizes.q_len, sizes.kv_len, sizes.head_dim, maskl::name_of(dtype),
              device_name);
  report.set("device", device_name);
  report.set("dtype", std::string(maskl::name_of(dtype)));
  report.set("q_shape", sizes.q());
  report.set("k_shape", sizes.k());
}

Report on_device(const Options& options, const std::function<Report(Device)>& work) {
  if (options.device == Device::cpu()) return work(Device::cpu());
  const maskl::experimental::Finding gpu = maskl::experimental::environment().gpu;
  if (options.device) {
    if (!gpu.found) fail("--device cuda cannot be used: {}. 'masklc doctor' lists what was found", gpu.detail);
    return work(*options.device);
  }
  std::string reason = "no GPU can be used ('masklc doctor' says why)";
  try {
    if (gpu.found) return work(Device::cuda());
  } catch (const maskl::Error& error) {
    if (error.code() != maskl::ErrorCode::unsupported) throw;
    reason = error.what();
  }
  tell("note", "running on the CPU: " + reason);
  return work(Device::cpu());
}

}  // namespace masklc
