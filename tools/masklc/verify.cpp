#include "verify.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "console.hpp"
#include "parallel.hpp"

namespace masklc {
namespace {

using maskl::experimental::ReferenceRow;
using maskl::experimental::RowIndex;

constexpr double infinity = std::numeric_limits<double>::infinity();

double accuracy_bound(maskl::DType dtype) {
  if (dtype == maskl::DType::e4m3) return 4e-2;
  return dtype == maskl::DType::bf16 ? 4e-3 : dtype == maskl::DType::f16 ? 6e-4 : 1e-5;
}

std::int64_t rows_per_head(const Problem& problem, std::int64_t quick_pairs) {
  constexpr std::int64_t fewest_rows = 16;
  const Sizes& sizes = problem.sizes;
  const std::int64_t quick_rows = quick_pairs / std::max<std::int64_t>(sizes.batch * sizes.heads * sizes.kv_len, 1);
  return std::min(sizes.q_len, problem.options.verify_rows.value_or(std::max(quick_rows, fewest_rows)));
}

/// One row at random from each of `count` equal runs, ending with the last row, where tiles are ragged.
std::vector<RowIndex> sample_rows(const Sizes& sizes, std::int64_t plane, std::int64_t count) {
  std::vector<RowIndex> rows;
  for (std::int64_t run = 0; run < count; ++run) {
    const std::int64_t first = run * sizes.q_len / count, end = (run + 1) * sizes.q_len / count;
    const auto step = static_cast<std::int64_t>(random_bits(plane, run) % (end - first));
    rows.push_back({plane / sizes.heads, plane % sizes.heads, end == sizes.q_len ? end - 1 : first + step});
  }
  return rows;
}

/// Zero where both are the same infinity or both NaN, and infinite where only one is.
double distance(double got, double wanted) {
  if (got == wanted || (std::isnan(got) && std::isnan(wanted))) return 0;
  return std::isfinite(got) && std::isfinite(wanted) ? std::fabs(got - wanted) : infinity;
}

double size_if_finite(double value) { return std::isfinite(value) ? std::fabs(value) : 0; }

struct Errors {
  double out = 0;  ///< Relative L2, over one sequence and head.
  double lse = 0;  ///< The largest, relative where the value is above 1.
};

Errors errors_of(const std::vector<ReferenceRow>& wanted, const std::vector<RowIndex>& rows, const Sizes& sizes,
                 const Array& out, const Array& lse) {
  Errors errors;
  double squared_error = 0, squared_norm = 0;
  for (std::size_t sample = 0; sample < rows.size(); ++sample) {
    const ReferenceRow& reference = wanted[sample];
    const std::int64_t row = (rows[sample].b * sizes.heads + rows[sample].h) * sizes.q_len + rows[sample].row;
    for (std::int64_t column = 0; column < sizes.value_dim; ++column) {
      const double error = distance(out.get(row * sizes.value_dim + column), reference.out[column]);
      const bool must_be_zero = reference.lse == -infinity;
      squared_error += must_be_zero && error > 0 ? infinity : error * error;
      squared_norm += std::pow(size_if_finite(reference.out[column]), 2);
    }
    const double lse_error = distance(lse.get(row), reference.lse) / std::max(1.0, size_if_finite(reference.lse));
    errors.lse = std::max(errors.lse, lse_error);
  }
  errors.out = squared_error == 0 ? 0 : std::sqrt(squared_error / squared_norm);
  return errors;
}

Call host_call(const Problem& problem, const Operands& operands) {
  Call host(problem, maskl::Device::cpu(), operands.q.dtype());
  host.inputs.q = operands.q.view();
  host.inputs.k = operands.k.view();
  host.inputs.v = operands.v.view();
  return host;
}

/// The worst relative L2 error among equal parts of a gradient. One that cancels to nothing, as dq does with a single
/// key, is judged against a scale of 1.
double worst_error(const Array& got, const std::vector<double>& wanted, std::int64_t parts) {
  double worst = 0;
  for (std::int64_t part = 0; part < parts && !wanted.empty(); ++part) {
    const std::int64_t size = got.elements() / parts;
    double squared_error = 0, squared_norm = 0;
    for (std::int64_t i = part * size; i < (part + 1) * size; ++i) {
      squared_error += std::pow(distance(got.get(i), wanted[i]), 2);
      squared_norm += std::pow(size_if_finite(wanted[i]), 2);
    }
    worst =
        std::max(worst, std::sqrt(squared_error / (squared_norm < 1e-20 ? static_cast<double>(size) : squared_norm)));
  }
  return worst;
}

}  // namespace

void verify(const Problem& problem, const Operands& operands, const Array& out, const Array& lse, Report& report) {
  const Progress progress("verifying in float64");
  const Sizes& sizes = problem.sizes;
  const Call host = host_call(problem, operands);

  const std::int64_t count = rows_per_head(problem, 1 << 24), planes = sizes.batch * sizes.heads;
  std::vector<Errors> errors(std::max<std::int64_t>(planes, 1));
  in_parallel(planes, 1, [&](std::int64_t plane, std::int64_t) {
    const std::vector<RowIndex> rows = sample_rows(sizes, plane, count);
    const auto wanted = maskl::experimental::reference(problem.program.attention, host.inputs, rows);
    errors[plane] = errors_of(wanted, rows, sizes, out, lse);
  });

  const auto worst = std::ranges::max_element(errors, {}, &Errors::out);
  const auto worst_lse = std::ranges::max_element(errors, {}, &Errors::lse);
  const double bound = problem.options.tolerance.value_or(accuracy_bound(operands.q.dtype()));
  const bool passed = worst->out <= bound && worst_lse->lse <= bound;
  report.line("verify", "{}: error {:.2e} in the worst head and {:.2e} in LSE, bound {:.0e}, on {} rows of each head",
              passed ? "passed" : "FAILED", worst->out, worst_lse->lse, bound,
              count == sizes.q_len ? "all" : std::to_string(count));
  report.set("verify/passed", passed);
  report.set("verify/error", worst->out);
  report.set("verify/lse_error", worst_lse->lse);
  report.set("verify/bound", bound);
  report.set("verify/rows_per_head", count);
  if (passed) return;
  const std::int64_t plane = (worst->out > bound ? worst : worst_lse) - errors.begin();
  report.failure = fmt::format("the {} differs from float64 by more than {:.0e}, most for b = {}, h = {}",
                               worst->out > bound ? "output" : "LSE", bound, plane / sizes.heads, plane % sizes.heads);
}

void keep_only_verified_rows(const Problem& problem, const Array& d_out) {
  const Sizes& sizes = problem.sizes;
  const std::size_t row_bytes = bytes_of(d_out.dtype(), {sizes.value_dim});
  for (std::int64_t plane = 0; plane < sizes.batch * sizes.heads; ++plane) {
    std::int64_t next = 0;
    for (const RowIndex& kept : sample_rows(sizes, plane, rows_per_head(problem, 1 << 22))) {
      std::fill_n(d_out.data() + (plane * sizes.q_len + next) * row_bytes, (kept.row - next) * row_bytes, std::byte{});
      next = kept.row + 1;
    }
  }
}

void verify_gradients(const Problem& problem, const Operands& operands, const maskl::Outputs& outputs,
                      const Gradients& gradients, Report& report) {
  const Progress progress("verifying gradients in float64");
  auto reference = maskl::experimental::reference_gradients(
      problem.program.attention, host_call(problem, operands).inputs, outputs, gradients.on_host());
  const double bound = problem.options.tolerance.value_or(2 * accuracy_bound(operands.q.dtype()));
  const std::array of_tensors{&reference.dq, &reference.dk, &reference.dv};
  std::string errors, beyond;
  for (std::size_t i = 0; i < gradients.written().size(); ++i) {
    const auto& [name, resident] = gradients.written()[i];
    const Array& got = resident.fetch();
    const double error = i < of_tensors.size() ? worst_error(got, *of_tensors[i], got.shape()[0] * got.shape()[1])
                                               : worst_error(got, reference.d_params[i - of_tensors.size()], 1);
    errors += fmt::format("{:.2e} in {}, ", error, name);
    report.set("verify_gradients/errors/" + name, error);
    if (error > bound) beyond = name;
  }
  report.line("verify", "{}: error {}bound {:.2g}", beyond.empty() ? "passed" : "FAILED", errors, bound);
  report.set("verify_gradients/passed", beyond.empty());
  report.set("verify_gradients/bound", bound);
  if (!beyond.empty() && report.failure.empty()) {
    report.failure = fmt::format("{} differs from float64 by more than {:.2g}", beyond, bound);
  }
}

}  // namespace masklc
