// The kernels that the families offer, and the schedules that are chosen from them.
#include "backends/cuda/catalogue.hpp"

#include <fmt/format.h>

#include "compiler/lang/lang.hpp"
#include "support/catch.hpp"

namespace maskl::cuda {
namespace {

using schedule::Turns;

passes::Optimised program_of(const char* mask, const char* score = "") {
  return passes::optimise(lang::Parsed({mask, score}).lower({}, lang::Purpose::Inspect).program);
}

runtime::KernelKey key_for(DType dtype, int head_dim, int value_dim) {
  return {.dtype = dtype, .head_dim = head_dim, .value_dim = value_dim};
}

runtime::Problem problem_of(int sequences, int heads, int kv_heads, int queries, int keys) {
  runtime::Problem problem;
  problem.batch.sequences = sequences;
  problem.batch.heads = heads;
  problem.batch.kv_heads = kv_heads;
  problem.batch.q.max_len = queries;
  problem.batch.kv.max_len = keys;
  return problem;
}

/// All of a schedule that a plan depends on.
std::string plan_of(const Catalogue& catalogue, const runtime::Problem& problem) {
  const auto text_of = [](const schedule::Part& part) {
    return fmt::format("{}: {} heads, split {}, {} x {}; ", part.kernel, part.packed_heads, part.split,
                       part.tile.queries, part.tile.keys);
  };
  const schedule::Schedule chosen = catalogue.choose(problem);
  return text_of(chosen.forward()[0]) + (chosen.backward ? text_of(*chosen.backward) : "");
}

}  // namespace

TEST_CASE("every narrow dim has kernels on every GPU, and a score keeps the plan's tiles") {
  const Target target = Target::named(GENERATE("sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"));
  const passes::Optimised plain = program_of("causal");
  const passes::Optimised scored = program_of("causal", "softcap(score, 30)");
  for (int head_dim = 8; head_dim <= 512; head_dim += 8) {
    for (const int value_dim : {8, head_dim, 256, 512}) {
      const runtime::KernelKey key = key_for(head_dim % 16 == 0 ? DType::bf16 : DType::f16, head_dim, value_dim);
      const Catalogue without(plain, key, target);
      const Catalogue with(scored, key, target);
      for (const int queries : {1, 12, 50, 200, 4000}) {
        runtime::Problem problem = problem_of(3, 16, 2, queries, queries < 100 ? 9000 : queries);
        problem.for_backward = target.arch != "sm_75" || head_dim + value_dim <= 896;
        CAPTURE(target.arch, head_dim, value_dim, queries);
        REQUIRE(plan_of(with, problem) == plan_of(without, problem));
      }
    }
  }
}

TEST_CASE("Hopper's own kernels run long sequences on sm_90a alone, for narrow floats and the dims that they hold") {
  const passes::Optimised program = program_of("causal");
  const runtime::Problem problem = problem_of(2, 32, 8, 8192, 8192);
  const auto forward = [&](const char* arch, DType dtype, int head_dim, int value_dim) {
    const Catalogue catalogue(program, key_for(dtype, head_dim, value_dim), Target::named(arch));
    return catalogue.forward()[catalogue.choose(problem).forward()[0].kernel]->name();
  };
  for (int dim = 1; dim <= 256; ++dim) {
    CHECK(forward("sm_90a", DType::bf16, dim, dim).starts_with("Hopper"));
    const Catalogue catalogue(program, key_for(DType::bf16, dim, 64), Target::named("sm_90a"));
    CHECK(catalogue.backward()[catalogue.choose_backward(problem).kernel]->name().starts_with("Hopper"));
  }
  CHECK(forward("sm_90a", DType::f16, 192, 128).starts_with("Hopper"));
  CHECK(forward("sm_90a", DType::f32, 64, 64).starts_with("portable"));
  CHECK(forward("sm_100", DType::f16, 64, 64).starts_with("portable"));
}

TEST_CASE("a mask's meaning picks Hopper's forward tile for narrow heads") {
  const auto tile_of = [](const char* mask) {
    const passes::Optimised program = program_of(mask);
    const Catalogue catalogue(program, key_for(DType::bf16, 64, 64), Target::named("sm_90a"));
    return catalogue.forward()[catalogue.choose(problem_of(2, 32, 8, 8192, 8192)).forward()[0].kernel]->name();
  };
  for (const char* mask : {"true", "causal", "kv < n || causal"})
    CHECK_THAT(tile_of(mask), Catch::Contains("192 queries x 128 keys"));
  CHECK_THAT(tile_of("abs(q - kv) < 9"), Catch::Contains("x 64 keys"));
  for (const char* mask : {"max(q - kv, kv - q) < 9", "q - 9 < kv < q + 9"})
    CHECK(tile_of(mask) == tile_of("abs(q - kv) < 9"));
  CHECK_THAT(tile_of("causal && layout[q // 16, kv // 256]"), Catch::Contains("128 queries x 128 keys"));
}

TEST_CASE("the few short sequences of a long packed batch go to the decoding kernel") {
  const passes::Optimised program = program_of("causal");
  const Catalogue catalogue(program, key_for(DType::bf16, 128, 128), Target::named("sm_90a"));
  runtime::Problem problem = problem_of(68, 32, 8, 3000, 3000);
  const abi::i32 starts = 0;
  problem.batch.q.starts = problem.batch.kv.starts = &starts;
  problem.batch.q.packed_tokens = problem.batch.kv.packed_tokens = 32768;
  const schedule::Schedule chosen = catalogue.choose(problem);
  REQUIRE(chosen.forward().size() == 2);
  CHECK_THAT(catalogue.forward()[chosen.forward()[1].kernel]->name(), Catch::Contains("decode"));
}

TEST_CASE("keys of unknown lengths may be split, unless each sequence fills the GPU alone") {
  const passes::Optimised program = program_of("causal");
  const Catalogue catalogue(program, key_for(DType::bf16, 128, 128), Target::named("sm_90a"));
  const abi::i32 lengths = 0;
  const auto split_for = [&](int queries) {
    runtime::Problem problem = problem_of(64, 32, 8, queries, 8192);
    problem.batch.kv.used = &lengths;
    return catalogue.choose(problem).forward()[0].split;
  };
  CHECK(split_for(64) > 1);
  CHECK(split_for(8192) == 1);
}

TEST_CASE("what no kernel serves is refused with its cause") {
  const passes::Optimised program = program_of("causal");
  const auto refusal = [&](const char* arch, DType dtype, int dim) {
    return test::error_of([&] { Catalogue(program, key_for(dtype, dim, dim), Target::named(arch)).backward(); });
  };
  CHECK(test::mentions(refusal("sm_70", DType::f16, 64), "sm_75 (Turing) or newer, not sm_70"));
  CHECK(test::mentions(refusal("h100", DType::f16, 64), "named like sm_86"));
  CHECK(test::mentions(refusal("", DType::f16, 64), "named like sm_86"));
  CHECK(test::mentions(refusal("sm_80", DType::f16, 1024), "at most 576"));
  CHECK(test::mentions(refusal("sm_75", DType::f16, 512),
                       "no backward kernel for f16 at dims 512 and 512 fits in 64 KiB"));
  CHECK(test::mentions(refusal("sm_75", DType::f32, 256), "64 KiB of shared memory; f16 would"));
}

TEST_CASE("backward splits the long columns of sinks, and takes turns only under a narrow window, in any spelling") {
  const auto [mask, is_split, takes_turns] = GENERATE(table<const char*, bool, bool>({
      {"window(500)", false, true},
      {"abs(q - kv) < 250", false, true},
      {"window(2000)", false, false},
      {"q // 4096 == kv // 4096", false, false},
      {"kv < 4 || window(400)", true, true},
      {"causal && (q - kv < 400 || kv < 4)", true, true},
      {"q < 4 || window(400)", false, true},
      {"kv < 4 || window(6000)", false, false},
      {"causal || kv < 100", false, false},
  }));
  CAPTURE(mask);
  const passes::Optimised program = program_of(mask);
  const Catalogue catalogue(program, key_for(DType::bf16, 128, 128), Target::named("sm_90a"));
  const schedule::Part part = catalogue.choose_backward(problem_of(1, 32, 8, 16384, 16384));
  CHECK((part.split > 1) == is_split);
  CHECK(part.turns == (takes_turns ? Turns::taken : Turns::omitted));
}

TEST_CASE("a window that is a parameter decides backward's turns, and nothing that a plan depends on") {
  const passes::Optimised program = program_of("causal && q - kv < w");
  const Catalogue catalogue(program, key_for(DType::bf16, 128, 128), Target::named("sm_90a"));
  runtime::Problem problem = problem_of(1, 32, 8, 16384, 16384);
  problem.for_backward = true;
  Value window = std::int64_t{300};
  const std::array<const Value*, 1> arguments{&window};
  problem.arguments = arguments;
  const std::string narrow = plan_of(catalogue, problem);
  CHECK(catalogue.choose_backward(problem).turns == Turns::taken);
  window = std::int64_t{4096};
  CHECK(catalogue.choose_backward(problem).turns == Turns::omitted);
  CHECK(plan_of(catalogue, problem) == narrow);
  window = Tensor::view(nullptr, DType::i64, Device::cuda(0), {});
  CHECK(catalogue.choose_backward(problem).turns == Turns::by_plan);
}

TEST_CASE("the plan decides the turns of documents, if the call is long enough to hide a launch") {
  const passes::Optimised program = program_of("causal && doc[q] == doc[kv]");
  const Catalogue catalogue(program, key_for(DType::bf16, 128, 128), Target::named("sm_90a"));
  CHECK(catalogue.choose_backward(problem_of(1, 32, 8, 16384, 16384)).turns == Turns::by_plan);
  CHECK(catalogue.choose_backward(problem_of(1, 2, 2, 4096, 4096)).turns == Turns::taken);
}

TEST_CASE("forward may split the rows of global queries, unless the other rows even them out") {
  const auto split_of = [](const char* mask, int sequences) {
    const passes::Optimised program = program_of(mask);
    const Catalogue catalogue(program, key_for(DType::bf16, 64, 64), Target::named("sm_90a"));
    return catalogue.choose(problem_of(sequences, 12, 12, 16384, 16384)).forward()[0].split;
  };
  CHECK(split_of("band(256, 256) || q < 8 || kv < 8", 1) > 1);
  CHECK(split_of("q < 8 || abs(q - kv) <= 256", 1) > 1);
  CHECK(split_of("band(256, 256) || q < 8 || kv < 8", 8) == 1);
  CHECK(split_of("band(256, 256) || kv < 8", 1) == 1);
}

TEST_CASE("a late chunk may split its keys under a window or documents, unless they are known to be short") {
  const auto split_of = [](const char* mask, int queries) {
    const passes::Optimised program = program_of(mask);
    const Catalogue catalogue(program, key_for(DType::bf16, 128, 128), Target::named("sm_90a"));
    return catalogue.choose(problem_of(1, 32, 8, queries, 131072)).forward()[0].split;
  };
  for (const char* mask : {"window(65536)", "kv < 4 || window(32768)", "causal && doc[q] == doc[kv]", "window(w[b])"}) {
    CAPTURE(mask);
    CHECK(split_of(mask, 32) > 1);
    CHECK(split_of(mask, 128) > 1);
    CHECK(split_of(mask, 16384) == 1);
  }
  CHECK(split_of("window(128)", 128) == 1);
}

}  // namespace maskl::cuda
