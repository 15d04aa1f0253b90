// The bench command.
#include <algorithm>
#include <chrono>
#include <cmath>

#include "commands.hpp"
#include "console.hpp"
#include "gradients.hpp"

namespace masklc {
namespace {

namespace experimental = maskl::experimental;
using Action = std::function<void()>;

double wall_ms(const Action& action) {
  const auto start = std::chrono::steady_clock::now();
  action();
  return std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
}

double median_wall_ms(const Action& action, std::size_t repeats) {
  std::vector<double> times(repeats);
  for (double& time : times) time = wall_ms(action);
  std::ranges::sort(times);
  return times[repeats / 2];
}

std::vector<double> device_ms(const Call& call, const std::vector<Action>& actions) {
  if (call.on_gpu()) return experimental::time_on_gpu(call.device, actions);
  std::vector<double> times(actions.size());
  std::ranges::transform(actions, times.begin(), [](const Action& action) { return median_wall_ms(action, 5); });
  return times;
}

/// Random q, k and v on the device, and room for the result.
class Workload {
 public:
  explicit Workload(Call& call)
      : call_(call),
        sizes_(call.problem.sizes),
        q_(normal(call.dtype, sizes_.q(), 0), call.device),
        k_(normal(call.kv_dtype, sizes_.k(), 1), call.device),
        v_(normal(call.kv_dtype, sizes_.v(), 2), call.device),
        out_({output_dtype(call.dtype), tokens_first(sizes_.out())}, call.device) {
    call.inputs.q = heads_first(q_.view());
    call.inputs.k = heads_first(k_.view());
    call.inputs.v = heads_first(v_.view());
    if (!call.problem.options.backward) return;
    lse_.emplace(Array(maskl::DType::f32, sizes_.lse()), call.device);
    gradients_.emplace(call, normal(call.dtype, sizes_.out(), 3), true);
  }

  maskl::Outputs outputs() const {
    return {.out = heads_first(out_.view()), .lse = lse_ ? std::optional(lse_->view()) : std::nullopt};
  }
  maskl::Gradients gradients() const { return gradients_ ? gradients_->on_device() : maskl::Gradients{}; }

  /// With queries of zeros and no score, every kept pair adds 1 to its row's sum of exponentials. So one more call
  /// counts the pairs of any mask, at any length. LSE's rounding moves a row of a million keys by a few.
  std::int64_t kept_pairs() const {
    maskl::Source source = call_.problem.program.attention.source();
    maskl::Inputs inputs = call_.inputs;
    const maskl::Attention mask = maskl::compile({.mask = source.mask});
    const maskl::Attention score = maskl::compile({.score = std::exchange(source.score, "")});
    const auto only_in_score = [&](const maskl::Param& param) {
      return type_by_use(score, param.name) && !type_by_use(mask, param.name);
    };
    std::erase_if(source.constants, only_in_score);
    std::erase_if(inputs.params, only_in_score);
    const Resident zeros({call_.dtype, tokens_first(sizes_.q())}, call_.device);
    const Resident lse({maskl::DType::f32, sizes_.lse()}, call_.device);
    inputs.dropout = 0;
    inputs.sinks.reset();
    maskl::RunOptions options = call_.run_options;
    options.clear_unused = true;
    inputs.q = heads_first(zeros.view());
    maskl::compile(source).forward(inputs, {.out = outputs().out, .lse = lse.view()}, options);
    call_.synchronize();
    const Array& logs = lse.fetch();
    std::int64_t pairs = 0;
    for (std::int64_t row = 0; row < logs.elements(); ++row) pairs += std::llround(std::exp(logs.get(row)));
    return pairs;
  }

 private:
  Array normal(maskl::DType dtype, const Shape& shape, std::uint64_t stream) const {
    const std::uint64_t seed = random_bits(call_.problem.options.seed, stream);
    return Array::normal(dtype, tokens_first(shape), seed);
  }

  const Call& call_;
  const Sizes& sizes_;
  Resident q_, k_, v_, out_;
  std::optional<Resident> lse_;
  std::optional<Gradients> gradients_;
};

void add_first_result(Report& report, double milliseconds, const experimental::Counters& before) {
  const experimental::Counters after = experimental::counters();
  const std::int64_t compilations = after.compilations - before.compilations, hits = after.disk_hits - before.disk_hits;
  report.line("first result", "{:.1f} ms ({} compiled, {} from the disk cache)", milliseconds, compilations, hits);
  report.set("first_result_ms", milliseconds);
  report.set("compilations", compilations);
  report.set("disk_hits", hits);
}

void add_kernel(Report& report, double milliseconds, std::int64_t pairs, const Sizes& sizes) {
  const double flops = 2 * static_cast<double>(pairs) * static_cast<double>(sizes.head_dim + sizes.value_dim);
  const double tflops = flops / milliseconds / 1e9;
  report.line("kernel", "{:.4f} ms, {:.4g} TFLOP/s on {} kept pairs", milliseconds, tflops, pairs);
  report.set("kernel_ms", milliseconds);
  report.set("tflops", tflops);
  report.set("kept_pairs", pairs);
}

/// Five products to forward's two, whatever a back end recomputes.
void add_backward(Report& report, double milliseconds, std::int64_t pairs, const Sizes& sizes) {
  const double flops = 2 * static_cast<double>(pairs) * static_cast<double>(3 * sizes.head_dim + 2 * sizes.value_dim);
  const double tflops = flops / milliseconds / 1e9;
  report.line("backward", "{:.4f} ms, {:.4g} TFLOP/s", milliseconds, tflops);
  report.set("backward_ms", milliseconds);
  report.set("backward_tflops", tflops);
}

Report measure(const Problem& problem, maskl::Device device) {
  const Progress progress("timing");
  Call call(problem, device);
  std::optional<Workload> workload;
  if (!problem.options.plan_only) workload.emplace(call);
  const maskl::Outputs outputs = workload ? workload->outputs() : maskl::Outputs{};
  Report report;
  call.describe(report);
  call.synchronize();  // starts CUDA, which is no part of the first result

  std::optional<maskl::Attention> attention;
  std::optional<maskl::Plan> plan;
  const Action update = [&] { plan->update(call.run_options); };
  const Action forward = [&] { attention->forward(*plan, call.inputs, outputs, call.run_options); };
  const experimental::Counters before = experimental::counters();
  const double first_ms = wall_ms([&] {
    attention = maskl::compile(problem.program.attention.source());
    plan = attention->plan(call.inputs, call.run_options);
    if (workload) forward();
    call.synchronize();
  });
  add_first_result(report, first_ms, before);

  std::vector<Action> actions{update};
  if (workload) actions.push_back(forward);
  if (workload && problem.options.backward) {
    actions.emplace_back([&, gradients = workload->gradients()] {
      attention->backward(*plan, call.inputs, outputs, gradients, call.run_options);
    });
    actions.back()();  // compiles
  }
  const std::vector<double> times = device_ms(call, actions);
  const auto plan_bytes = static_cast<std::int64_t>(attention->plan_bytes(call.inputs, call.run_options));
  report.line("plan", "{:.4f} ms, {}", times[0], byte_size(plan_bytes));
  report.set("plan_ms", times[0]);
  report.set("plan_bytes", plan_bytes);
  if (!workload) return report;

  const std::int64_t pairs = workload->kept_pairs();
  add_kernel(report, times[1], pairs, problem.sizes);
  if (problem.options.backward) add_backward(report, times[2], pairs, problem.sizes);
  if (call.on_gpu()) {
    const double host_us = 1000 * median_wall_ms(forward, 21);  // few enough that the launch queue never fills
    call.synchronize();
    report.line("host", "{:.1f} us to queue a planned call", host_us);
    report.set("host_us", host_us);
  }
  return report;
}

}  // namespace

Report bench(const Options& options) {
  constexpr std::int64_t default_length = 4096;
  const Problem problem(options, sizes_of(options, default_length));
  return on_device(options, [&](maskl::Device device) { return measure(problem, device); });
}

}  // namespace masklc
