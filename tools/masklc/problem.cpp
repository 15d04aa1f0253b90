#include "problem.hpp"

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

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
  return positions->integer(positions->elements() == 1 ? 0 : sequence);
}

Offset offset_for(const Options& options, const Sizes& sizes, const std::string& text, const std::string& flag) {
  Offset offset = parse_offset(text, flag, options);
  const auto* positions = std::get_if<Array>(&offset);
  if (positions != nullptr && positions->elements() != 1 && positions->shape() != Shape{sizes.batch}) {
    fail("{} has shape {}, but the batch has {} sequences", flag, to_text(positions->shape()), sizes.batch);
  }
  return offset;
}

/// i32, with one entry for each index.
Array list_of(std::int64_t size, const std::function<std::int64_t(std::int64_t)>& entry) {
  Array list(DType::i32, {size});
  for (std::int64_t i = 0; i < size; ++i) list.data<std::int32_t>()[i] = static_cast<std::int32_t>(entry(i));
  return list;
}

/// The pool's pages are dealt out at random, as an engine's are after a while.
Array page_table_of(const Sizes& sizes, std::uint64_t seed) {
  const std::int64_t width = sizes.pages_for(sizes.kv_len);
  Array table(DType::i32, {sizes.batch, width});
  std::vector<std::int32_t> pool(sizes.k()[0]);
  std::iota(pool.begin(), pool.end(), 0);
  std::ranges::shuffle(pool, std::mt19937_64(seed));
  auto next = pool.begin();
  for (std::int64_t sequence = 0; sequence < sizes.batch; ++sequence) {
    const std::int64_t pages = sizes.pages_for(sizes.lengths(sequence).columns);
    next = std::ranges::copy_n(next, pages, table.data<std::int32_t>() + sequence * width).in;
  }
  return table;
}

std::string words_for(const Side& side) {
  if (side.layout == Layout::paged) return fmt::format("in pages of {}", side.page_size);
  return side.layout == Layout::packed ? "packed" : side.lengths.empty() ? "contiguous" : "padded";
}

}  // namespace

Problem::Problem(const Options& given, Sizes chosen)
    : options(given),
      program(given),
      sizes(std::move(chosen)),
      q_offset(offset_for(given, sizes, given.q_offset, "--q-offset")),
      kv_offset(offset_for(given, sizes, given.kv_offset, "--kv-offset")) {
  if (!given.d_params.empty() && !given.backward) fail<UsageError>("--gradient goes with --backward");
}

Extent Problem::origin(std::int64_t sequence) const {
  const std::int64_t first_key = position_of(kv_offset, sequence);
  const bool at_end = std::holds_alternative<maskl::AlignEnd>(q_offset);
  const Extent lengths = sizes.lengths(sequence);
  return {at_end ? first_key + lengths.columns - lengths.rows : position_of(q_offset, sequence), first_key};
}

Call::Call(const Problem& posed, Device where, std::optional<DType> element)
    : problem(posed),
      device(where),
      dtype(element.value_or(posed.options.dtype.value_or(on_gpu() ? DType::bf16 : DType::f32))),
      kv_dtype(posed.options.kv_dtype.value_or(dtype)),
      run_options{.check_reads = posed.options.check_reads,
                  .batch_invariant = posed.options.batch_invariant,
                  .threads = posed.options.threads,
                  .for_backward = posed.options.backward,
                  .deterministic = posed.options.deterministic,
                  .trust_reads = posed.options.trust_reads} {
  inputs.q = maskl::Tensor::view(nullptr, dtype, device, problem.sizes.q());
  inputs.k = maskl::Tensor::view(nullptr, kv_dtype, device, problem.sizes.k());
  inputs.v = maskl::Tensor::view(nullptr, kv_dtype, device, problem.sizes.v());
  for (const auto& [name, value] : problem.program.bindings) {
    const auto* array = std::get_if<Array>(&value);
    inputs.params.push_back({name, array != nullptr ? place(*array) : std::get<maskl::Value>(value)});
  }
  inputs.scale = problem.options.scale;
  inputs.dropout = problem.options.dropout.value_or(0);
  inputs.seed = problem.options.seed;
  inputs.q_offset = place(problem.q_offset);
  inputs.kv_offset = place(problem.kv_offset);
  if (problem.options.sinks) inputs.sinks = place(Array(DType::f32, {problem.sizes.heads}));
  lay_out();
}

void Call::lay_out() {
  const Sizes& sizes = problem.sizes;
  const auto lengths = [&](std::int64_t Extent::*side) {
    return place(list_of(sizes.batch, [&](std::int64_t b) { return sizes.lengths(b).*side; }));
  };
  const auto starts = [&](std::int64_t Extent::*side) {
    std::int64_t sum = 0;
    return place(
        list_of(sizes.batch + 1, [&](std::int64_t b) { return sum += b > 0 ? sizes.lengths(b - 1).*side : 0; }));
  };
  if (sizes.queries.layout == Layout::packed) {
    inputs.cu_seqlens_q = starts(&Extent::rows);
  } else if (!sizes.queries.lengths.empty()) {
    inputs.q_lens = lengths(&Extent::rows);
  }
  if (sizes.keys.layout == Layout::packed) {
    inputs.cu_seqlens_kv = starts(&Extent::columns);
  } else if (sizes.keys.layout == Layout::paged || !sizes.keys.lengths.empty()) {
    inputs.kv_lens = lengths(&Extent::columns);
  }
  if (sizes.keys.layout == Layout::paged) inputs.page_table = place(page_table_of(sizes, problem.options.seed));
  inputs.max_q_len = sizes.q_len;
  inputs.max_kv_len = sizes.kv_len;
  // The library cannot see that lengths which it gets in different ways are equal, and would ask for an offset.
  const bool are_equal = sizes.queries.lengths == sizes.keys.lengths && sizes.q_len == sizes.kv_len;
  if (are_equal && std::holds_alternative<std::monostate>(problem.q_offset)) inputs.q_offset = 0;
}

void Call::keep_sequences(std::int64_t fewest_queries, std::int64_t most_queries) {
  if (!inputs.cu_seqlens_q && !inputs.q_lens) return;
  const auto kept = [&](std::int64_t b) {
    const Extent lengths = problem.sizes.lengths(b);
    return lengths.rows >= fewest_queries && lengths.rows <= most_queries ? lengths : Extent{};
  };
  inputs.q_lens = place(list_of(problem.sizes.batch, [&](std::int64_t b) { return kept(b).rows; }));
  inputs.kv_lens = place(list_of(problem.sizes.batch, [&](std::int64_t b) { return kept(b).columns; }));
  inputs.max_q_len = most_queries;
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

void Call::describe(Report& report, const std::string& arch) const {
  const Sizes& sizes = problem.sizes;
  const std::string device_name = on_gpu() ? "cuda" : "cpu";
  report.line("attention", "batch {}, heads {} over {}, {} queries, {} keys, dim {}, {} on {}", sizes.batch,
              sizes.heads, sizes.kv_heads, sizes.q_len, sizes.kv_len, sizes.head_dim, maskl::name_of(dtype),
              arch.empty() ? device_name : arch);
  const std::string queries = words_for(sizes.queries), keys = words_for(sizes.keys);
  if (queries != words_for({}) || keys != words_for({}) || kv_dtype != dtype) {
    report.line("layout", "queries {}, {} keys {}", queries, maskl::name_of(kv_dtype), keys);
  }
  report.set(arch.empty() ? "device" : "arch", arch.empty() ? device_name : arch);
  report.set("dtype", std::string(maskl::name_of(dtype)));
  report.set("kv_dtype", std::string(maskl::name_of(kv_dtype)));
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
