#include "cuda/listed_modules.hpp"

#include <vector>

#include "backends/cuda/backend.hpp"
#include "backends/cuda/plan/orderer.hpp"
#include "compiler/lang/lang.hpp"
#include "compiler/schedule/reorder.hpp"
#include "runtime/token_orders.hpp"
#include "support/catch.hpp"

namespace maskl::test {

TEST_CASE("a bundle's list of modules has those of every kernel that may run") {
  const Source source = GENERATE(Source{"causal"}, Source{"causal && doc[q] == doc[kv]", "score + t[h, q, kv]"},
                                 Source{"", "score + t[h, kv - q] + u[kv]"}, Source{"keep[q, kv]"},
                                 Source{"", "score + t[q // 16 - kv // 16, q % 16 - kv % 16]"}, Source{"kv in top[q]"},
                                 Source{"causal && (chunk(64) || kv // 64 in top[h, q])"});
  const ir::Program program = lang::Parsed(source).lower({}, lang::Purpose::Inspect).program;
  std::vector<Value> values;
  passes::ParameterSet learned;
  for (const Parameter& parameter : program.graph.parameters()) {
    const std::vector<std::int64_t> shape(parameter.type.rank, 64);
    learned[values.size()] = parameter.in_score;
    values.emplace_back(Tensor::view(nullptr, parameter.type.dtype, Device::cpu(), shape));
  }
  std::vector<const Value*> arguments(values.size());
  std::ranges::transform(values, arguments.begin(), [](const Value& value) { return &value; });
  const passes::Optimised plain = passes::optimise(program), derived = passes::optimise(program, {.backward = learned});

  for (const char* arch : {"sm_86", "sm_90a"}) {
    for (const runtime::KernelKey& key : {runtime::KernelKey{.head_dim = 64},
                                          {.head_dim = 128},
                                          {.head_dim = 256},
                                          {.dtype = DType::f32, .head_dim = 64},
                                          {.kv_dtype = DType::e4m3, .head_dim = 128, .paged = true},
                                          {.head_dim = 576, .value_dim = 512, .paged = true}}) {
      const cuda::Catalogue forward(plain, key, cuda::Target::named(arch));
      const cuda::Catalogue backward(derived, key, cuda::Target::named(arch));
      for (const auto& [queries, keys] : {std::pair{1, 90000}, {40, 9000}, {100, 100}, {8192, 8192}}) {
        runtime::Problem problem{.arguments = arguments, .for_backward = !key.paged};
        problem.batch.sequences = 2;
        problem.batch.heads = 16;
        problem.batch.kv_heads = 1;
        problem.batch.q.max_len = queries;
        problem.batch.kv.max_len = keys;
        CAPTURE(source.mask, source.score, arch, key.head_dim, queries);
        CHECK(kernel_with_unlisted_module(forward, key.paged ? nullptr : &backward, problem) == no_fault);
      }
    }
  }
}

TEST_CASE("a bundle of a lattice or of groups holds the modules of both orders") {
  const char* mask = GENERATE("neighbourhood2d(n, n, 7, 1, 1) || is_global[kv] > 0", "id[q] == id[kv]");
  const bool backward = GENERATE(false, true);
  CAPTURE(mask, backward);
  passes::PipelineOptions options;
  if (backward) options.backward.emplace();
  const passes::Optimised plain =
      passes::optimise(lang::Parsed({mask}).lower({}, lang::Purpose::Inspect).program, options);
  const runtime::KernelKey key{.head_dim = 64, .dropout = true, .backward = backward};
  const std::vector<std::string> held = cuda::module_sources(plain, key, "sm_90a");

  const schedule::OrderForm form = runtime::order_form_of(plain, key).value();
  CHECK(std::ranges::count(held, cuda::ordering_source(form)) == 1);
  const passes::Optimised reordered = schedule::reorder(form, backward ? &key.d_params : nullptr);
  for (const auto& [program, own_key] : {std::pair(&plain, key), {&reordered, runtime::reordered_key(key, form)}}) {
    const cuda::Catalogue catalogue(*program, own_key, cuda::Target::named("sm_90a"));
    for (const cuda::DeferredModule* module : catalogue.all_modules(backward))
      CHECK(std::ranges::count(held, module->source()) > 0);
  }
}

}  // namespace maskl::test
