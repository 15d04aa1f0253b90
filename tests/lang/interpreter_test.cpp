// The interpreter's modes, and the reads that only tile bounds use.
#include <cmath>
#include <string>

#include "bindings.hpp"
#include "compiler/ir/reads.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

std::string bad_read_in(const char* mask) {
  const Written program({.mask = mask}, bindings_for({.mask = mask}));
  ir::Interpreter interpreter = program.interpreter(program.written.mask, {.check_reads = true});
  interpreter.run(example_pair);
  return interpreter.bad_read(program.written.mask).value_or("");
}

double score_of(const char* score, bool float64) {
  const Written program({.score = score});
  return program.interpreter(program.written.score, {.float64 = float64}).run(example_pair).real;
}

}  // namespace

TEST_CASE("the checking mode reports the first bad read that affects the result", "[interpreter]") {
  CHECK(bad_read_in("doc[q + 2] == doc[q + 3]") == "index 6 is out of range on axis 0 of 'doc', whose size is 6");
  CHECK(bad_read_in("tok[b, kv - q] > 0") == "index -2 wraps to the end on axis 1 of 'tok', whose size is 4");
  CHECK(bad_read_in("q in tok[kv]") == "index 2 is out of range on axis 0 of 'tok', whose size is 2");
  CHECK(bad_read_in("count(tok[b], 2, q) > 0") == "index 4 is out of range on axis 1 of 'tok', whose size is 4");
  CHECK(bad_read_in("segment(tok[b], q) > 0") ==
        "segment needs a row that does not decrease, but 'tok' decreases at index 1");
  for (const char* mask :
       {"causal && doc[9]", "doc[9] || q < kv", "doc[9] ? true : flag", "doc[doc[9]]", "doc[9] && doc[8]"}) {
    INFO(mask);
    CHECK(bad_read_in(mask).starts_with("index 9 "));
  }
}

TEST_CASE("the checking mode passes reads that cannot matter, and constant indices from the end", "[interpreter]") {
  for (const char* mask : {"q < kv && doc[9]", "doc[9] || causal", "causal ? flag : doc[9]", "(q < kv) * doc[9] == 0",
                           "doc[-2]", "count(doc, 0, -1) == 0", "segment(offsets, 99) > 0"}) {
    INFO(mask);
    CHECK(bad_read_in(mask).empty());
  }
}

TEST_CASE("the float64 mode widens every float but those that decide", "[interpreter]") {
  CHECK(score_of("score + log(q)", true) == 1.5 + std::log(4.0));
  CHECK(score_of("score + log(q)", false) == 1.5F + static_cast<float>(std::log(4.0)));
  // In 32 bits, 4 + 1e-8 is 4.
  CHECK(score_of("ceil(float(q) + 1e-8)", true) == 4);
  CHECK(score_of("float(q) + 1e-8 > 4 ? 1 : 0", true) == 0);
  CHECK(score_of("score + 1e-8 > 1.5 ? 1 : 0", true) == 1);
}

TEST_CASE("count gives the same answers in any order of positions", "[interpreter]") {
  const Source source{.score = "count(tok[b], h, kv)"};
  const Written program(source, bindings_for(source));
  ir::Interpreter reused = program.interpreter(program.written.score);
  std::mt19937_64 random;
  for (int i = 0; i < 300; ++i) {
    const ir::Point pair{.b = i / 100, .h = i / 10 % 2 == 0 ? 2 : 7, .kv = below(random, 8) - 2};
    CHECK(reused.run(pair).real == program.interpreter(program.written.score).run(pair).real);
  }
}

TEST_CASE("box reads see what loads would, and give up past their budget", "[interpreter]") {
  using Box = std::vector<std::int64_t>;
  const std::array<std::int32_t, 6> values{4, 5, 6, 9, 6, 5};
  const Tensor table = Tensor::view(values.data(), DType::i32, {}, {2, 3});
  CHECK(ir::box_min(table, Box{0, 1, 1, 2}) == 5);
  CHECK(ir::box_max(table, Box{-1, 0, 0, 0}) == 9);
  CHECK(ir::box_min(table, Box{0, 0, 0, ir::box_budget - 1}) == 0);
  CHECK(ir::box_min(table, Box{0, 0, 0, ir::box_budget}) == ir::least_int);
  CHECK(ir::box_max(table, Box{1, 0, 0, 0}) == ir::greatest_int);
  CHECK(ir::box_max(table, Box{ir::least_int, ir::greatest_int, 0, 0}) == ir::greatest_int);

  CHECK(ir::any_in(table, Box{0, 1}, 7, 9));
  CHECK_FALSE(ir::any_in(table, Box{0, 5}, 7, 8));
  CHECK(ir::any_in(table, Box{0, ir::box_budget / 3}, 7, 8));
  CHECK(ir::all_in(table, Box{0, 1}, 5, 6));
  CHECK_FALSE(ir::all_in(table, Box{0, 1}, 4, 6));
  CHECK_FALSE(ir::all_in(table, Box{0, 2}, 5, 5));
  CHECK_FALSE(ir::all_in(table, Box{0, 0}, ir::least_int, ir::greatest_int));
}

}  // namespace maskl::test
