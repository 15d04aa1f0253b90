#include "schedules.hpp"

#include <cmath>
#include <initializer_list>
#include <optional>
#include <vector>

#include "backends/cuda/explain.hpp"
#include "compiler/schedule/override.hpp"
#include "cuda/listed_modules.hpp"
#include "fuzz.hpp"

namespace maskl::test {
namespace {

template <class T>
T one_of(std::mt19937_64& random, std::initializer_list<T> choices) {
  return choices.begin()[random() % choices.size()];
}

runtime::KernelKey draw_key(std::mt19937_64& random, bool trains) {
  runtime::KernelKey key{.dtype = one_of(random, {DType::bf16, DType::f16, DType::f32}),
                         .head_dim = one_of(random, {8, 64, 72, 128})};
  if (key.dtype != DType::f32 && random() % 4 == 0) {
    key.head_dim = one_of(random, {192, 256, trains ? 256 : 576});
    key.value_dim = key.head_dim == 576 ? 512 : one_of(random, {128, key.head_dim});
  }
  key.paged = !trains && random() % 3 == 0;
  if (key.paged && key.dtype != DType::f32 && random() % 2 == 0) key.kv_dtype = DType::e4m3;
  key.dropout = random() % 8 == 0;
  return key;
}

abi::Batch draw_batch(std::mt19937_64& random, bool is_paged) {
  static const abi::i32 never_read = 0;
  abi::Batch batch{};
  batch.sequences = one_of(random, {1, 3, 200});
  batch.kv_heads = one_of(random, {1, 8});
  batch.heads = batch.kv_heads * one_of(random, {1, 4, 7, 128});
  batch.q.max_len = one_of(random, {1, 5, 17, 300, 4096});
  batch.kv.max_len = one_of(random, {batch.q.max_len, batch.q.max_len, 1, 1 << 17});
  if (is_paged || random() % 4 == 0) batch.kv.used = &never_read;
  if (random() % 4 == 0) {
    batch.q.starts = &never_read;
    batch.q.packed_tokens = batch.q.max_len + batch.sequences;
  }
  return batch;
}

void check_parts(const experimental::Explanation& explanation, const runtime::Problem& problem) {
  for (const std::int64_t queries : {1, (problem.batch.q.max_len + 1) / 2, problem.batch.q.max_len}) {
    bool forward = false, backward = false;
    for (const experimental::ExplainedPart& part : explanation.parts) {
      if (part.fewest_queries <= queries && queries <= part.most_queries)
        (part.is_backward ? backward : forward) = true;
    }
    require(forward && backward == problem.for_backward, "a sequence of any length has its kernels");
  }
  for (const experimental::ExplainedPart& part : explanation.parts) {
    require(std::isfinite(part.microseconds) && part.microseconds >= 0, "an estimate is a time");
    require(part.split >= 1, "work has at least one part");
    require(part.split == 1 || part.is_backward || !problem.batch_invariant, "batch_invariant splits no keys");
  }
}

}  // namespace

std::string check_schedule(const Compiled& compiled, const passes::Optimised* derived, std::mt19937_64& random) {
  const char* arch = one_of(random, {"sm_90a", "sm_90a", "sm_86", "sm_100"});
  const runtime::KernelKey key = draw_key(random, derived != nullptr);
  const std::vector<const Value*> arguments(compiled.arguments.begin(), compiled.arguments.end());
  const runtime::Problem problem{.batch = draw_batch(random, key.paged),
                                 .arguments = arguments,
                                 .batch_invariant = random() % 8 == 0,
                                 .for_backward = derived != nullptr};
  schedule::force(one_of(random, {"", "", "split", "reorder"}));
  check_parts(cuda::explain(compiled.optimised, key, arch, problem), problem);

  const cuda::Catalogue plain(compiled.optimised, key, cuda::Target::named(arch));
  std::optional<cuda::Catalogue> with_derivatives;
  if (derived != nullptr) with_derivatives.emplace(*derived, key, cuda::Target::named(arch));
  require(kernel_with_unlisted_module(plain, with_derivatives ? &*with_derivatives : nullptr, problem).empty(),
          "a bundle holds the modules of every kernel that may run");
  schedule::force("");

  const cuda::ModuleList modules = (with_derivatives ? *with_derivatives : plain).all_modules(problem.for_backward);
  return modules[random() % modules.size()]->source();
}

}  // namespace maskl::test
