#include "maskl/experimental.hpp"

#include <algorithm>
#include <array>

#include "api/backends.hpp"
#include "api/state.hpp"
#include "compiler/ir/print.hpp"
#include "compiler/passes/simplify.hpp"
#include "core/counters.hpp"
#include "core/fail.hpp"
#include "core/floats.hpp"
#include "runtime/arguments/layout.hpp"

namespace maskl::experimental {
namespace {

ir::Program inspect(const Attention& attention, const std::vector<ParamType>& types) {
  return detail::Access::state_of(attention).variants.parsed().lower(types, lang::Purpose::Inspect).program;
}

/// Sections of the optimised program, each under a comment that names it.
class Listing {
 public:
  explicit Listing(const passes::Optimised& program) : graph_(program.graph) {
    add("mask", program.mask);
    for (std::size_t i = 0; i < program.bounds.summaries.size(); ++i) {
      const passes::Summary& summary = program.bounds.summaries[i];
      const char* reduce = std::array{"minimum", "maximum", "bitwise or"}[static_cast<std::size_t>(summary.reduce)];
      add(fmt::format("summary {}: the {} over each {} of a tile", i, reduce, name_of(summary.side)), summary.value);
    }
    add("a tile may keep a pair if", program.bounds.may_keep);
    add("a tile must keep every pair if", program.bounds.must_keep);
    add("score", program.score);
    if (!program.derivatives) return;
    add("its derivative by score", program.derivatives->by_score);
    for (const auto& [read, derivative] : program.derivatives->by_read) {
      add("its derivative by " + ir::print(graph_, read), derivative);
    }
  }

  const std::string& text() const { return text_; }

 private:
  static const char* name_of(passes::Side side) { return side == passes::Side::Query ? "query" : "key"; }

  void add(const std::string& title, ir::Id value) {
    text_ += fmt::format("{}# {}\n{}\n", text_.empty() ? "" : "\n", title, ir::print(graph_, value));
  }

  void add(const std::string& part, const passes::Hoisted& hoisted) {
    for (std::size_t i = 0; i < hoisted.counts.size(); ++i) {
      add(fmt::format("{}, prefix table {}", part, i), hoisted.counts[i].count);
    }
    for (std::size_t i = 0; i < hoisted.tokens.size(); ++i) {
      const passes::TokenTable& table = hoisted.tokens[i];
      add(fmt::format("{}, token table {}: for each {}", part, i, name_of(table.side)), table.value);
    }
    add(part, hoisted.value);
  }

  const ir::Graph& graph_;
  std::string text_;
};

}  // namespace

Description describe(const Attention& attention, const std::vector<ParamType>& types) {
  ir::Program program = inspect(attention, types);
  Description description{.parameters = program.graph.parameters(),
                          .unproved = passes::optimise(program).bounds.unproved};
  const std::vector<ir::Id> simple =
      passes::simplify(program.graph, std::array{program.mask, program.score}, &description.rewrites);
  description.mask = ir::print(program.graph, simple[0]);
  if (!attention.source().score.empty()) description.score = ir::print(program.graph, simple[1]);
  return description;
}

std::vector<std::string> variables(const Attention& attention) {
  const ir::Program program = inspect(attention, {});
  std::vector<std::string> names;
  for (const ir::Id id : program.graph.post_order(std::array{program.mask, program.score})) {
    const ir::Node& node = program.graph[id];
    if (node.op == ir::Op::Var) names.emplace_back(name_of(static_cast<ir::Var>(node.imm)));
  }
  return names;
}

void check_inputs(const Attention& attention, const Inputs& inputs) {
  const api::Call checked(detail::Access::state_of(attention).variants, runtime::block_mask_key(inputs.q.device),
                          inputs, api::Need::Mask);
}

std::string emit(const Attention& attention, const EmitOptions& options) {
  constexpr std::array kernels{"forward", "decode", "latent", "gather", "backward", "table_gradient", "plan"};
  if (std::ranges::find(kernels, options.kernel) == kernels.end()) {
    fail(ErrorCode::argument,
         "the kernel to emit must be 'forward', 'decode', 'latent', 'gather', 'backward', 'table_gradient' or 'plan'; "
         "got '{}'",
         options.kernel);
  }
  const ir::Program written = inspect(attention, options.signature.params);
  passes::PipelineOptions pipeline;
  if (options.kernel == "backward" || options.kernel == "table_gradient") {
    pipeline.backward = api::differentiable_set(written.graph.parameters(), options.signature.d_params);
  }
  const passes::Optimised program = passes::optimise(written, pipeline);
  if (options.format == Format::ir) return Listing(program).text();
  if (options.format == Format::llvm) return cpu::emit(program);

  Signature on_gpu = options.signature;
  on_gpu.device = Device::cuda();
  return cuda::emit(program, runtime::key_of(on_gpu), options);
}

Counters counters() { return {counted::compilations, counted::disk_hits}; }

Environment environment() { return {cpu::find_llvm(), cuda::find_nvrtc(), cuda::find_driver(), cuda::find_gpu()}; }

void convert(const void* from, DType from_dtype, void* to, DType to_dtype, std::int64_t count) {
  if (!is_real(ir::type_of(from_dtype)) || !is_real(ir::type_of(to_dtype))) {
    fail(ErrorCode::argument, "convert takes floats to floats; got {} to {}", name_of(from_dtype), name_of(to_dtype));
  }
  for (std::int64_t i = 0; i < count; ++i) {
    const double value =
        from_dtype == DType::f64 ? static_cast<const double*>(from)[i] : load_float(from, from_dtype, i);
    if (to_dtype == DType::f64) {
      static_cast<double*>(to)[i] = value;
    } else {
      store_float(to, to_dtype, i, static_cast<float>(value));
    }
  }
}

}  // namespace maskl::experimental
