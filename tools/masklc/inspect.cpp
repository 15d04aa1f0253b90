// The commands that run nothing: check and emit.
#include <unistd.h>

#include "commands.hpp"
#include "console.hpp"
#include "failure.hpp"
#include "files.hpp"
#include "maskl/properties.hpp"
#include "problem.hpp"

namespace masklc {
namespace {

namespace experimental = maskl::experimental;

void add_parameter(Report& report, std::size_t index, const maskl::Parameter& parameter, const Binding* binding) {
  const maskl::ParamType& type = parameter.type;
  const Array* array = binding == nullptr ? nullptr : std::get_if<Array>(&binding->value);
  const std::string form = type.rank == 0     ? "scalar"
                           : array != nullptr ? "tensor " + to_text(array->shape())
                                              : fmt::format("tensor of rank {}", type.rank);
  const char* users = !parameter.in_score ? "mask" : parameter.in_mask ? "mask and the score" : "score";
  report.line("parameter", "{}: {} {}, in the {}", type.name, maskl::name_of(type.dtype), form, users);

  const std::string path = fmt::format("parameters/{}/", index);
  report.set(path + "name", type.name);
  report.set(path + "dtype", std::string(maskl::name_of(type.dtype)));
  report.set(path + "rank", std::int64_t{type.rank});
  report.set(path + "in_mask", parameter.in_mask);
  report.set(path + "in_score", parameter.in_score);
  if (array != nullptr) report.set(path + "shape", array->shape());
}

void add_properties(Report& report, const Program& program) {
  maskl::Params params;
  for (const auto& [name, value] : program.bindings) {
    const auto* array = std::get_if<Array>(&value);
    params.push_back({name, array != nullptr ? maskl::Value(array->view()) : std::get<maskl::Value>(value)});
  }
  const maskl::MaskProperties known = properties_of(program.attention, params);
  std::string text = known.looks_ahead ? "may keep later keys" : "keeps no later key";
  if (known.window) text += fmt::format("; a window of {}", *known.window);
  if (known.sink_keys > 0) text += fmt::format(" and {} sink keys", known.sink_keys);
  if (known.varies_by_sequence) text += "; varies by sequence";
  if (known.reads_lengths) text += "; reads lengths or offsets";
  report.line("properties", "{}", text);
  report.set("properties/looks_ahead", known.looks_ahead);
  report.set("properties/varies_by_sequence", known.varies_by_sequence);
  report.set("properties/reads_lengths", known.reads_lengths);
  if (!known.window) return;
  report.set("properties/window", *known.window);
  report.set("properties/sink_keys", known.sink_keys);
}

}  // namespace

Report check(const Options& options) {
  const Program program(options);
  const experimental::Description description = program.describe();
  Report report;
  report.line("mask", "{}", description.mask);
  if (!description.score.empty()) report.line("score", "{}", description.score);
  report.set("mask", description.mask);
  report.set("score", description.score);
  report.set("parameters", std::vector<std::string>{});
  for (std::size_t index = 0; index < description.parameters.size(); ++index) {
    const maskl::Parameter& parameter = description.parameters[index];
    add_parameter(report, index, parameter, program.find(parameter.type.name));
  }
  add_properties(report, program);
  for (const std::string& part : description.unproved) report.line("unproved", "{}", part);
  report.set("unproved", description.unproved);
  return report;
}

Report emit(const Options& options) {
  const experimental::Format format = options.emit.format;
  const bool is_binary = format == experimental::Format::cubin;
  if (options.trace && format != experimental::Format::ir) fail<UsageError>("--trace goes with 'emit ir'");
  if (is_binary && options.output.empty() && (options.json || isatty(STDOUT_FILENO) != 0)) {
    fail<UsageError>("a cubin is binary; name a file for it with -o");
  }
  const Program program(options);
  const experimental::Description description = program.describe();
  const Sizes sizes = sizes_of(options, 0);
  experimental::EmitOptions request = options.emit;
  request.signature = {.dtype = options.dtype.value_or(request.signature.dtype),
                       .head_dim = static_cast<int>(sizes.head_dim),
                       .value_dim = static_cast<int>(sizes.value_dim),
                       .kv_dtype = options.kv_dtype,
                       .paged = sizes.keys.layout == Layout::paged,
                       .params = program.bound_types(),
                       .dropout = options.dropout > 0,
                       .d_params = options.d_params};

  Report report;
  const Progress progress("compiling");
  const std::string code = experimental::emit(program.attention, request);
  if (options.trace) {
    for (const std::string& rewrite : description.rewrites) report.text += "# " + rewrite + "\n";
    report.set("rewrites", description.rewrites);
  }
  report.text += code;
  if (!is_binary && !code.ends_with('\n')) report.text += '\n';
  if (options.output.empty()) {
    report.set("code", code);
  } else {
    write_file(options.output, std::exchange(report.text, ""));
    report.set("output", options.output);
  }
  return report;
}

}  // namespace masklc
