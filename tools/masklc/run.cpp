// The run command: attention on .npy files or on seeded random input.
#include <cmath>

#include "commands.hpp"
#include "console.hpp"
#include "failure.hpp"
#include "npy.hpp"
#include "verify.hpp"

namespace masklc {
namespace {

using maskl::DType;

Array read_operand(const std::string& path) {
  Array array = parse_npy(read_file(path), path);
  if (!is_float(array.dtype())) fail("{} holds {}, but q, k and v are floats", path, maskl::name_of(array.dtype()));
  if (array.shape().size() != 4) {
    fail("{} has shape {}, but q, k and v are [batch, heads, length, dim]", path, to_text(array.shape()));
  }
  return array;
}

/// No kernel takes q, k and v in f64.
DType working_dtype(const Array& array) { return array.dtype() == DType::f64 ? DType::f32 : array.dtype(); }

Operands read_operands(const Options& options) {
  const Operands saved{read_operand(options.q_file), read_operand(options.k_file), read_operand(options.v_file)};
  const DType dtype = options.dtype.value_or(working_dtype(saved.q));
  if (!options.dtype && (working_dtype(saved.k) != dtype || working_dtype(saved.v) != dtype)) {
    fail("q, k and v hold {}, {} and {}; choose one type for all with --dtype", maskl::name_of(saved.q.dtype()),
         maskl::name_of(saved.k.dtype()), maskl::name_of(saved.v.dtype()));
  }
  return {saved.q.converted(dtype), saved.k.converted(dtype), saved.v.converted(dtype)};
}

Sizes sizes_in(const Operands& operands, const Options& options) {
  const Shape &q = operands.q.shape(), &k = operands.k.shape(), &v = operands.v.shape();
  const auto agreed = [](std::int64_t size, const std::optional<std::int64_t>& given, std::string_view what) {
    if (given && *given != size) fail("the flags give {} as {}, but in the files it is {}", what, *given, size);
    return size;
  };
  Sizes sizes{.batch = agreed(q[0], options.batch, "the batch"),
              .heads = agreed(q[1], options.heads, "the number of heads"),
              .kv_heads = agreed(k[1], options.kv_heads, "the number of key heads"),
              .q_len = agreed(q[2], options.q_len ? options.q_len : options.len, "the query length"),
              .kv_len = agreed(k[2], options.kv_len ? options.kv_len : options.len, "the key length"),
              .head_dim = agreed(q[3], options.head_dim, "the head dim"),
              .value_dim = agreed(v[3], options.value_dim, "the value dim")};
  if (k != sizes.k() || v != sizes.v() || sizes.kv_heads == 0 || sizes.heads % sizes.kv_heads != 0) {
    fail("q {}, k {} and v {} do not fit together as [batch, heads, length, dim]", to_text(q), to_text(k), to_text(v));
  }
  return sizes;
}

Operands random_operands(const Sizes& sizes, DType dtype, std::uint64_t seed) {
  return {Array::normal(dtype, sizes.q(), random_bits(seed, 0)), Array::normal(dtype, sizes.k(), random_bits(seed, 1)),
          Array::normal(dtype, sizes.v(), random_bits(seed, 2))};
}

void summarise(const Array& lse, Report& report) {
  std::int64_t empty = 0, invalid = 0;
  for (std::int64_t row = 0; row < lse.elements(); ++row) {
    empty += std::isinf(lse.get(row)) && lse.get(row) < 0 ? 1 : 0;
    invalid += std::isnan(lse.get(row)) ? 1 : 0;
  }
  report.line("rows", "{}, of which {} keep no key and {} are NaN", lse.elements(), empty, invalid);
  report.set("rows", lse.elements());
  report.set("empty_rows", empty);
  report.set("nan_rows", invalid);
}

Report attend(const Problem& problem, const std::optional<Operands>& given, maskl::Device device) {
  const Options& options = problem.options;
  Call call(problem, device, given ? std::optional(given->q.dtype()) : std::nullopt);
  std::optional<Progress> progress("running attention");
  const Operands operands = given ? *given : random_operands(problem.sizes, call.dtype, options.seed);
  const Resident q(operands.q, device), k(operands.k, device), v(operands.v, device);
  const Resident out({output_dtype(call.dtype), problem.sizes.out()}, device),
      lse({DType::f32, problem.sizes.lse()}, device);
  call.inputs.q = q.view();
  call.inputs.k = k.view();
  call.inputs.v = v.view();
  problem.program.attention.forward(call.inputs, {.out = out.view(), .lse = lse.view()}, call.run_options);
  call.synchronize();
  const Array &result = out.fetch(), &sums = lse.fetch();
  if (!options.output.empty()) write_npy(options.output, result);
  if (!options.lse_file.empty()) write_npy(options.lse_file, sums);
  progress.reset();

  Report report;
  call.describe(report);
  summarise(sums, report);
  report.set("compilations", maskl::experimental::counters().compilations);
  const bool verifying = options.verify || options.verify_rows || options.tolerance;
  if (verifying) verify(problem, operands, result, sums, report);
  if (!options.backward) return report;

  const Array d_out = Array::normal(result.dtype(), problem.sizes.out(), random_bits(options.seed, 3));
  if (verifying) keep_only_verified_rows(problem, d_out);
  const Gradients gradients(call, d_out);
  problem.program.attention.backward(call.inputs, {.out = out.view(), .lse = lse.view()}, gradients.on_device(),
                                     call.run_options);
  call.synchronize();
  gradients.summarise(report);
  if (verifying) verify_gradients(problem, operands, {result.view(), sums.view()}, gradients, report);
  return report;
}

}  // namespace

Report run(const Options& options) {
  constexpr std::int64_t default_length = 1024;
  if (options.q_file.empty() != options.k_file.empty() || options.q_file.empty() != options.v_file.empty()) {
    fail<UsageError>("give all of --q, --k and --v, or none of them for random input");
  }
  const auto given = options.q_file.empty() ? std::nullopt : std::optional(read_operands(options));
  const Problem problem(options, given ? sizes_in(*given, options) : sizes_of(options, default_length));
  return on_device(options, [&](maskl::Device device) { return attend(problem, given, device); });
}

}  // namespace masklc
