// Programs so large that they run from a tape.
#include <cstring>

#include "attention/harness/gradients.hpp"
#include "support/catch.hpp"
#include "support/long_text.hpp"
#include "support/random_program.hpp"
#include "support/written.hpp"

namespace maskl::test {
namespace {

const std::string long_hash = tower(9, "hash(x, 7)", "F(F(x))");

/// The program's result in parentheses, followed by `more`, which may call top().
std::string extended(const std::string& program, const std::string& more) {
  const std::size_t result = program.rfind(';') + 1;
  return long_hash + program.substr(0, result) + "(" + program.substr(result) + "\n)" + more;
}

}  // namespace

TEST_CASE("random masks and scores agree with the reference when they run from a tape", "[tape]") {
  constexpr std::int64_t length = 24;
  for (std::uint64_t seed = 0; seed < seed_count(on_gpu() ? 2 : 6); ++seed) {
    const RandomProgram program = random_program(seed, {.positions = length, .score = RandomScore::bounded});
    CAPTURE(seed, program.mask, program.score);
    Arena arena;
    Inputs in = arena.inputs({.q_len = seed % 2 == 1 ? 3 : length,
                              .kv_len = length,
                              .batch = 2,
                              .dim = 64,
                              .dtype = on_gpu() ? DType::f16 : DType::f32});
    in.params = program.params_on(Device::cpu(), [&](std::span<const std::byte> bytes) {
      return std::memcpy(arena.zeros(DType::u8, {std::ssize(bytes) + 1}).data, bytes.data(), bytes.size());
    });
    // Long work for each pair, for each key's table and summary, and for the tile bounds.
    const Attention attention =
        compile({.mask = extended(program.mask, " ? top(q * 64 + kv) % 4 > 0 : top(kv) % 3 == q % 3"),
                 .score = extended(program.score, " + top(q - kv) % 3")});
    in.q_offset = 0;
    CHECK(fault_in(run(arena, attention, in, {.trust_reads = true}), attention, in) == no_fault);
  }
}

TEST_CASE("a score that runs from a tape has gradients", "[tape][backward]") {
  Arena arena;
  Inputs in = arena.inputs({.q_len = 20, .heads = 1, .dim = 64, .dtype = on_gpu() ? DType::bf16 : DType::f32});
  in.params = {{"bias", arena.normal(DType::f32, {40})}, {"gain", 0.5F}};
  const std::string steps = tower(9, "x + sin(x + bias[q - kv]) / 1024", "F(F(x))");
  const Attention attention = compile({.mask = "causal", .score = steps + "top(score * gain)"});
  CHECK(training_fault(arena, attention, in, poisoned_gradients(arena, in, {"bias", "gain"})) == no_fault);
}

}  // namespace maskl::test
