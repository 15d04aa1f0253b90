// Statistics of dropout's pattern. Each is a sum of many terms that should be independent, in standard deviations.
#include "abi/dropout.h"

#include <bitset>
#include <cmath>
#include <vector>

#include "support/catch.hpp"

namespace maskl::test {
namespace {

constexpr int side = 512;
/// The largest of the quarter million below passes this by chance once in 50,000 seeds.
constexpr double most_deviations = 6.5;
using Pattern = std::vector<std::bitset<side>>;

Pattern kept(double probability, abi::i64 seed, int b = 0, int h = 0, int first_q = 0, int first_kv = 0) {
  const auto threshold = static_cast<abi::u32>(std::ldexp(probability, 32));
  const abi::DropoutKeys head = abi::dropout_keys({nullptr, seed, threshold, 1}, b, h);
  std::vector<abi::u32> key_words(side);
  for (int kv = 0; kv < side; ++kv) key_words[kv] = abi::dropout_key_word(head, first_kv + kv);
  Pattern pattern(side);
  for (int q = 0; q < side; ++q) {
    const abi::u32 query_word = abi::dropout_query_word(head, first_q + q);
    for (int kv = 0; kv < side; ++kv) pattern[q][kv] = abi::dropout_keeps(query_word, key_words[kv], threshold);
  }
  return pattern;
}

double deviations(std::size_t count, int trials, double chance) {
  return std::abs(static_cast<double>(count) - trials * chance) / std::sqrt(trials * chance * (1 - chance));
}

double deviations(const Pattern& pattern, double chance) {
  std::size_t count = 0;
  for (const auto& row : pattern) count += row.count();
  return deviations(count, side * side, chance);
}

Pattern differences(Pattern first, const Pattern& second) {
  for (int q = 0; q < side; ++q) first[q] ^= second[q];
  return first;
}

Pattern transposed(const Pattern& pattern) {
  Pattern result(side);
  for (int pair = 0; pair < side * side; ++pair) result[pair % side][pair / side] = pattern[pair / side][pair % side];
  return result;
}

}  // namespace

TEST_CASE("dropout drops at its rate, overall and in every row and column", "[dropout]") {
  for (const double probability : {0.001, 0.1, 0.5, 0.9})
    CHECK(deviations(kept(probability, 1), 1 - probability) < most_deviations);
  const Pattern pattern = kept(0.25, 2);
  double worst = 0;
  for (const Pattern& lines : {pattern, transposed(pattern)}) {
    for (const auto& line : lines) worst = std::max(worst, deviations(line.count(), side, 0.75));
  }
  CHECK(worst < most_deviations);
}

TEST_CASE("neighbouring rows, columns, heads, sequences and seeds drop independently", "[dropout]") {
  const Pattern pattern = kept(0.5, 0);
  for (const Pattern& other :
       {kept(0.5, 1), kept(0.5, 1LL << 32), kept(0.5, 0, 1), kept(0.5, 0, 0, 1), kept(0.5, 0, 0, 0, 1),
        kept(0.5, 0, 0, 0, 0, 1), kept(0.5, 0, 0, 0, 1, 1), kept(0.5, 0, 0, 0, 1, -1), kept(0.5, 0, 0, 0, 1 << 16),
        kept(0.5, 0, 0, 0, 0, 1 << 16), transposed(pattern)}) {
    CHECK(deviations(differences(pattern, other), 0.5) < most_deviations);
  }
}

TEST_CASE("no two rows and no two columns are alike, nor do a square's corners decide each other", "[dropout]") {
  const Pattern pattern = kept(0.5, 3);
  double worst = 0;
  for (const Pattern& lines : {pattern, transposed(pattern)}) {
    for (int first = 0; first < side; ++first) {
      for (int second = 0; second < first; ++second) {
        worst = std::max(worst, deviations((lines[first] ^ lines[second]).count(), side, 0.5));
      }
    }
  }
  CHECK(worst < most_deviations);
  const Pattern beside = differences(kept(0.5, 3, 0, 0, 0, 1), kept(0.5, 3, 0, 0, 1, 1));
  CHECK(deviations(differences(differences(pattern, kept(0.5, 3, 0, 0, 1)), beside), 0.5) < most_deviations);
}

}  // namespace maskl::test
