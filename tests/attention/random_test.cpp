#include <cstring>

#include "attention/harness/gradients.hpp"
#include "support/catch.hpp"
#include "support/random_program.hpp"
#include "support/written.hpp"

namespace maskl::test {

TEST_CASE("random masks and scores agree with the reference both ways, and their blocks with its pairs", "[random]") {
  constexpr std::int64_t length = 150;
  for (std::uint64_t seed = 0; seed < seed_count(on_gpu() ? 5 : 12); ++seed) {
    const RandomProgram program =
        random_program(seed, {.positions = length, .depth = depth_of(seed), .score = RandomScore::bounded});
    CAPTURE(seed, program.mask, program.score);
    Arena arena;
    const DType dtype = on_gpu() ? DType::f16 : DType::f32;
    Inputs in =
        arena.inputs({.q_len = seed % 3 == 2 ? 3 : 140, .kv_len = length, .batch = 2, .dim = 64, .dtype = dtype});
    in.params = program.params_on(Device::cpu(), [&](std::span<const std::byte> bytes) {
      return std::memcpy(arena.zeros(DType::u8, {std::ssize(bytes) + 1}).data, bytes.data(), bytes.size());
    });
    in.q_offset = align_end;
    const Attention attention = compile({.mask = program.mask, .score = program.score});
    CHECK(fault_of(arena, attention, in) == no_fault);
    if (!on_gpu() || seed < 2) CHECK(training_fault(arena, attention, in) == no_fault);

    const Written written({.mask = program.mask, .score = program.score}, in.params);
    ir::Interpreter mask = written.interpreter(written.written.mask);
    const std::int64_t q_len = in.q.shape[2];
    const auto keeps = [&](std::int64_t b, std::int64_t h, std::int64_t row, std::int64_t column) {
      const std::int64_t offset = length - q_len;
      return mask.run({b, h, offset + row, column, offset, 0, 0, 0, q_len, length, 2, 2}).integer != 0;
    };
    const BlockMaskOptions options{.block_rows = 9, .block_columns = 16};
    CHECK(fault_in(attention.block_mask(arena.send(in), options), options, 2, {q_len, q_len}, {length, length},
                   keeps) == no_fault);
  }
}

}  // namespace maskl::test
