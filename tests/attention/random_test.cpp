#include <cstring>
#include <numeric>
#include <random>

#include "attention/harness/gradients.hpp"
#include "support/catch.hpp"
#include "support/random_program.hpp"
#include "support/written.hpp"

namespace maskl::test {
namespace {

/// Batches whose lengths fall on the edges of warps and tiles, in every layout that has gradients.
class RandomBatch {
 public:
  explicit RandomBatch(std::uint64_t seed) : engine_(seed) {}

  std::int64_t one_of(const Sizes& choices) { return choices[engine_() % choices.size()]; }

  Inputs inputs(Arena& arena, std::int64_t dim) {
    const std::int64_t batch = one_of({1, 2, 3, 9});
    const std::int64_t kv_heads = one_of({1, 1, 2});
    const std::int64_t heads = kv_heads * one_of({1, 2, 3, 4});
    const Sizes q_lens = lengths(batch);
    const Sizes kv_lens = one_of({0, 1}) == 0 ? q_lens : lengths(batch);
    const bool is_packed = one_of({0, 1}) == 0;
    const auto tensor = [&](std::int64_t count, const Sizes& lens) {
      if (is_packed) return arena.normal(DType::f16, {starts_of(lens).back(), count, dim});
      return arena.normal(DType::f16, {batch, count, std::ranges::max(lens), dim});
    };
    Inputs in{.q = tensor(heads, q_lens), .k = tensor(kv_heads, kv_lens), .v = tensor(kv_heads, kv_lens)};
    if (is_packed) {
      in.cu_seqlens_q = arena.list(starts_of(q_lens));
      in.cu_seqlens_kv = arena.list(starts_of(kv_lens));
    } else if (one_of({0, 1, 2}) != 0) {
      in.q_lens = arena.list(q_lens);
      in.kv_lens = arena.list(kv_lens);
    }
    in.q_offset = one_of({0, 1}) == 0 ? Offset(align_end) : Offset(0);
    in.params = {{"doc", arena.documents(lengths(5))},
                 {"ahead", one_of({0, 0, 20, 1000})},
                 {"behind", arena.uniform(DType::i32, {heads}, 30, one_of({100, 2000}))}};
    return in;
  }

 private:
  Sizes lengths(std::int64_t count) {
    Sizes drawn(count);
    for (std::int64_t& length : drawn) length = one_of({16, 16, 64, 128, 192, 384}) + one_of({-16, -1, 0, 1, 23});
    return drawn;
  }

  static Sizes starts_of(const Sizes& lengths) {
    Sizes starts{0};
    std::partial_sum(lengths.begin(), lengths.end(), std::back_inserter(starts));
    return starts;
  }

  std::mt19937_64 engine_;
};

}  // namespace

TEST_CASE("random batches have accurate outputs and gradients", "[random][backward]") {
  for (std::uint64_t seed = 0; seed < seed_count(on_gpu() ? 16 : 2); ++seed) {
    CAPTURE(seed);
    const Attention attention = compile({.mask = seed % 4 < 2 ? "doc[q] == doc[kv] && -ahead <= q - kv < behind[0]"
                                                              : "-ahead - b <= q - kv < behind[h] || doc[kv] == 3"});
    Arena arena;
    RandomBatch random(seed);
    const Inputs in = random.inputs(arena, seed % 2 == 0 ? 64 : 128);
    const Gradients gradients = poisoned_gradients(arena, in);
    const Outputs outputs =
        train(arena, attention, in, gradients, {.deterministic = random.one_of({0, 1}) == 0, .trust_reads = true});
    CHECK(fault_in(outputs, attention, in) == no_fault);
    CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
  }
}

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
    // The programs read out of range on purpose.
    const RunOptions trusting{.trust_reads = true};
    CHECK(fault_in(run(arena, attention, in, trusting), attention, in) == no_fault);
    if (!on_gpu() || seed < 2) {
      const Gradients gradients = poisoned_gradients(arena, in);
      CHECK(fault_in(gradients, train(arena, attention, in, gradients, trusting), attention, in) == no_fault);
    }

    const Written written({.mask = program.mask, .score = program.score}, in.params);
    ir::Interpreter mask = written.interpreter(written.written.mask);
    const std::int64_t q_len = in.q.shape[2];
    const auto keeps = [&](std::int64_t b, std::int64_t h, std::int64_t row, std::int64_t column) {
      const std::int64_t offset = length - q_len;
      return mask.run({b, h, offset + row, column, offset, 0, 0, 0, q_len, length, 2, 2}).integer != 0;
    };
    const BlockMaskOptions options{.block_rows = 9, .block_columns = 16, .trust_reads = true};
    CHECK(fault_in(attention.block_mask(arena.send(in), options), options, 2, {q_len, q_len}, {length, length},
                   keeps) == no_fault);
  }
}

}  // namespace maskl::test
