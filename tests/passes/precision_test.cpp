// How much the prover decides. tools/checks/prover.py asks the same of the back ends, at 128k tokens.
#include <algorithm>
#include <deque>
#include <functional>
#include <random>

#include "support/catch.hpp"
#include "tile_machine.hpp"

namespace maskl::test {
namespace {

constexpr std::int64_t length = 8000;
constexpr std::int64_t tile_size = 128;
constexpr std::int64_t tile_rows = (length + tile_size - 1) / tile_size;

class Data {
 public:
  Tensor table(std::initializer_list<std::int64_t> shape, const std::function<std::int64_t(std::int64_t)>& element) {
    Tensor tensor = Tensor::view(nullptr, DType::i64, Device::cpu(), shape);
    std::vector<std::int64_t>& values = memory_.emplace_back();
    for (std::int64_t i = 0; i < tensor.elements(); ++i) values.push_back(element(i));
    tensor.data = values.data();
    return tensor;
  }
  Tensor per_token(const std::function<std::int64_t(std::int64_t)>& element) { return table({length}, element); }
  std::int64_t below(std::int64_t limit) {
    return static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(limit));
  }

 private:
  std::mt19937_64 random_{1};
  std::deque<std::vector<std::int64_t>> memory_;
};

void check_precision(const char* mask, const Params& params = {}) {
  INFO(mask);
  const Compiled compiled({.mask = mask}, params);
  TileJudge judge(compiled, {.q_len = length, .kv_len = length});
  std::int64_t undecided = 0;
  std::int64_t partial = 0;
  for (std::int64_t q = 0; q < length; q += tile_size) {
    for (std::int64_t kv = 0; kv < length; kv += tile_size) {
      const Tile tile{q, std::min(q + tile_size, length) - 1, kv, std::min(kv + tile_size, length) - 1};
      if (judge.by_proof(tile) != Block::partial) continue;
      ++undecided;
      partial += judge.by_trial(tile) == Block::partial ? 1 : 0;
    }
  }
  CHECK(undecided <= 2 * partial + tile_rows);
  CHECK(compiled.optimised.bounds.unproved.empty());
}

}  // namespace

TEST_CASE("masks over positions leave few tiles undecided", "[prover]") {
  check_precision("causal");
  check_precision("window(w)", {{"w", 1000}});
  check_precision("kv <= q && kv + w > q", {{"w", 1000}});
  check_precision("causal && (kv < 4 || q - kv < w * (h + 1))", {{"w", 700}});
  check_precision("prefix(n)", {{"n", 3100}});
  check_precision("window(128) && min(q, kv) >= start", {{"start", 311}});
  check_precision("chunk(n) && q % n >= kv % n", {{"n", 1000}});
  check_precision("causal && q - kv <= q % n", {{"n", 1000}});
  check_precision("causal && (q - kv) // n % 2 == 0", {{"n", 1000}});
  check_precision("(q ^ kv) < 1024");
  check_precision("window(256) || hash(q // 32, kv // n) % 100 == 0", {{"n", 64}});
  check_precision("(q - kv) ** 2 < r * r", {{"r", 600}});
  check_precision("abs(q // 128 - kv // 128) <= 6 && abs(q % 128 - kv % 128) <= 6");
  check_precision("abs(q // n - kv // n) <= 3 && abs(q % n - kv % n) <= 40", {{"n", 300}});
  check_precision("exp(-abs(q - kv) / scale) > 0.5", {{"scale", 900.0}});
  check_precision(
      "def blk(i) = i % n // size;"
      "q < n ? (kv < n ? blk(q) == blk(kv) : blk(q) > blk(kv)) : kv >= n && blk(q) >= blk(kv)",
      {{"n", length / 2}, {"size", 32}});
}

TEST_CASE("masks over per-token data leave few tiles undecided", "[prover]") {
  Data data;
  std::vector<std::int64_t> starts{0};
  while (starts.back() < length) starts.push_back(starts.back() + 1 + data.below(700));
  const auto document = [&](std::int64_t i) { return std::ranges::upper_bound(starts, i) - starts.begin() - 1; };
  const auto start = [&](std::int64_t d) { return starts[static_cast<std::size_t>(d)]; };
  const Tensor doc = data.per_token(document);
  const Tensor real = data.per_token([](std::int64_t i) { return i >= 900; });
  const Tensor image = data.per_token([](std::int64_t i) { return i % 900 >= 400 ? i / 900 + 1 : 0; });

  check_precision("causal && doc[q] == doc[kv]", {{"doc", doc}});
  check_precision("causal && segment(at, q) == segment(at, kv)", {{"at", data.table({std::ssize(starts)}, start)}});
  check_precision("causal && count(tok, 2, q - 1) == count(tok, 2, kv - 1)",
                  {{"tok", data.per_token([&](std::int64_t i) { return document(i) != document(i + 1) ? 2 : 7; })}});
  check_precision("0 <= q - kv <= position[q]",
                  {{"position", data.per_token([&](std::int64_t i) { return i - start(document(i)); })}});
  check_precision("id[q] == id[kv]", {{"id", data.per_token([&](std::int64_t i) { return ir::mix(0, document(i)); })}});
  check_precision("causal && real[kv]", {{"real", real}});
  check_precision("level[q] == level[kv] || causal", {{"level", data.per_token(ir::ilog2)}});
  check_precision("(causal && doc[q] == doc[kv] && real[kv]) || (image[q] > 0 && image[q] == image[kv])",
                  {{"doc", doc}, {"real", real}, {"image", image}});
  check_precision("image[q] == 0 ? window(64) : image[q] == image[kv]", {{"image", image}});
  check_precision("abs(0.5 * doc[q] - 0.5 * doc[kv]) < 1.25", {{"doc", doc}});
}

TEST_CASE("masks over tables of blocks leave few tiles undecided", "[prover]") {
  Data data;
  check_precision(
      "layout[q // 16, kv // 256]",
      {{"layout", data.table({500, 32}, [](std::int64_t i) { return ir::mix(i / 256, i % 32) % 5 == 0; })}});
  check_precision("kv // 64 in top[q // 64]",
                  {{"top", data.table({125, 4}, [&](std::int64_t) { return data.below(125); })}});
}

}  // namespace maskl::test
