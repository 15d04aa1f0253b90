// The emulator finds each kind of mistake, and passes the same kernel without it.
#include <bit>
#include <cmath>
#include <fstream>
#include <sstream>
#include <vector>

#include "backends/cuda/driver/module.hpp"
#include "maskl/experimental.hpp"
#include "support/catch.hpp"

namespace maskl::cuda {
namespace {

constexpr int threads = 128;

/// Runs kernels of test_kernels.cu on words that start as zeros, each but the first overlapping the one before.
std::vector<std::uint32_t> run(std::initializer_list<const char*> names, bool last_errs = false) {
  const ContextScope scope(gpu_of(Device::cuda()));
  std::ostringstream source;
  source << std::ifstream(KERNELS).rdbuf();
  const Module module(source.str(), gpu_of(Device::cuda()));
  std::vector<std::uint32_t> words(1024);
  experimental::DeviceBuffer buffer(Device::cuda(), words.size() * sizeof(words[0]));
  buffer.upload(words.data());
  const void* data = buffer.data();
  for (const auto* name = names.begin(); name != names.end(); ++name) {
    const bool errs = last_errs && name + 1 == names.end();
    module.kernel(*name).launch({.threads = threads, .overlaps_previous = name != names.begin()}, nullptr,
                                {&data, &errs});
  }
  buffer.download(words.data());
  return words;
}

}  // namespace

TEST_CASE("a kernel's mistake is a fault that names it") {
  for (const auto& [name, words] : {std::pair{"overruns", "4 bytes at offset 4096 of an allocation of 4096"},
                                    {"misaligns", "not a multiple of 16"},
                                    {"overruns_shared", "outside 1024 to 1536"},
                                    {"reads_too_early", "race on shared address"},
                                    {"forgets_a_copy", "a copy that is still in flight"},
                                    {"miscounts_bytes", "lacks 0 of 1 arrivals and 64 bytes"},
                                    {"skips_a_phase", "nothing has waited for the previous phase"},
                                    {"changes_a_source", "changed while it was in flight"},
                                    {"skips_a_fence", "no fence.proxy.async"},
                                    {"overwrites_an_operand", "a read by a wgmma"}}) {
    CAPTURE(name);
    CHECK_NOTHROW(run({name}));
    const Error error = test::error_of([kernel = name] { run({kernel}, true); });
    CAPTURE(error.what());
    CHECK(test::mentions(error, words));
  }
}

TEST_CASE("an overlapping kernel must wait before it reads what the previous one writes") {
  CHECK_NOTHROW(run({"misaligns", "overlaps_blindly"}));
  CHECK_NOTHROW(run({"overruns", "overlaps_blindly"}, true));
  CHECK(test::mentions(test::error_of([] { run({"misaligns", "overlaps_blindly"}, true); }), "griddepcontrol.wait"));
}

TEST_CASE("an unknown instruction is refused by name") {
  CHECK(test::mentions(test::error_of([] { run({"unknown"}); }), "lacks the PTX instruction pmevent"));
}

TEST_CASE("lanes that diverge meet again") {
  std::vector<std::uint32_t> steps(threads / 32);
  for (int thread = 0; thread < threads; ++thread) {
    for (int n = thread; thread % 3 != 0 && n != 1; ++steps[thread / 32]) n = n % 2 == 0 ? n / 2 : 3 * n + 1;
  }
  const std::vector<std::uint32_t> sums = run({"diverges"});
  for (int thread = 0; thread < threads; ++thread) CHECK(sums[thread] == steps[thread / 32]);
}

TEST_CASE("the math library's slow paths agree with the host's") {
  const std::vector<std::uint32_t> sines = run({"sines"});
  for (int power = 0; power < threads; ++power) {
    CHECK(std::bit_cast<float>(sines[power]) == static_cast<float>(std::sin(std::ldexp(1.0, power))));
  }
}

}  // namespace maskl::cuda
