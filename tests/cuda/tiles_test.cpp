// The choice of kernel family and tile sizes.
#include "backends/cuda/families/tiles.hpp"

#include "support/catch.hpp"

namespace maskl::cuda {
namespace {

Formats formats_of(DType dtype, int head_dim, int value_dim) {
  return Formats::of({.dtype = dtype, .head_dim = head_dim, .value_dim = value_dim});
}

}  // namespace

TEST_CASE("every narrow dim has tiles on every GPU, within its shared memory, and a score keeps the plan's tiles") {
  const Target target = Target::named(GENERATE("sm_75", "sm_80", "sm_86", "sm_90a", "sm_100", "sm_120"));
  std::string faults;
  for (const Pass pass : {Pass::forward, Pass::decode, Pass::backward}) {
    const int widest = pass == Pass::backward ? 256 : 512;
    for (int head_dim = 8; head_dim <= widest; head_dim += 8) {
      for (const int value_dim : {8, head_dim, widest}) {
        const Formats formats = formats_of(head_dim % 16 == 0 ? DType::bf16 : DType::f16, head_dim, value_dim);
        const Tiles plain = choose_tiles(pass, formats, target, {});
        const Tiles scored = choose_tiles(pass, formats, target, {.has_pair_code = true});
        const bool fits = std::max(plain.shared_bytes, scored.shared_bytes) <= target.shared_bytes;
        const bool covers = plain.value_part * plain.value_parts >= value_dim;
        const bool shares_plans = plain.rows == scored.rows && plain.warps == scored.warps &&
                                  plain.plan_columns(pass) == scored.plan_columns(pass);
        if (!fits || !covers || !shares_plans) faults += describe(pass, plain) + "\n";
      }
    }
  }
  CHECK(faults == test::no_fault);
}

TEST_CASE("Hopper's own kernels run on sm_90a alone, for narrow floats and the dims that they hold") {
  const Target hopper = Target::named("sm_90a");
  const auto family = [](Pass pass, const Target& target, DType dtype, int head_dim, int value_dim) {
    return choose_tiles(pass, formats_of(dtype, head_dim, value_dim), target, {}).family;
  };
  for (int dim = 1; dim <= 256; ++dim) CHECK(family(Pass::forward, hopper, DType::bf16, dim, dim) == Family::hopper);
  CHECK(family(Pass::forward, hopper, DType::f16, 192, 128) == Family::hopper);
  for (int dim = 1; dim <= 256; ++dim) CHECK(family(Pass::backward, hopper, DType::bf16, dim, 64) == Family::hopper);
  CHECK(family(Pass::forward, hopper, DType::f16, 512, 512) == Family::portable);
  CHECK(family(Pass::forward, hopper, DType::f32, 64, 64) == Family::portable);
  CHECK(family(Pass::forward, Target::named("sm_100"), DType::f16, 64, 64) == Family::portable);
}

TEST_CASE("what no kernel serves is refused with its cause") {
  const auto refusal = [](Pass pass, const char* arch, DType dtype, int dim) {
    return test::error_of([&] { choose_tiles(pass, formats_of(dtype, dim, dim), Target::named(arch), {}); });
  };
  CHECK(test::mentions(refusal(Pass::forward, "sm_70", DType::f16, 64), "sm_75 (Turing) or newer, not sm_70"));
  CHECK(test::mentions(refusal(Pass::forward, "h100", DType::f16, 64), "named like sm_86"));
  CHECK(test::mentions(refusal(Pass::forward, "", DType::f16, 64), "named like sm_86"));
  CHECK(test::mentions(refusal(Pass::forward, "sm_80", DType::f16, 1024), "at most 576"));
  CHECK(test::mentions(refusal(Pass::backward, "sm_80", DType::f16, 512), "dims up to 256"));
  CHECK(test::mentions(refusal(Pass::backward, "sm_75", DType::f32, 256), "64 KiB of shared memory; f16 would"));
}

}  // namespace maskl::cuda
