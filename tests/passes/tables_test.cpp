// How a score's reads are classified.
#include "compiler/schedule/tables.hpp"

#include <fmt/format.h>

#include <random>

#include "compiler/ir/interpreter.hpp"
#include "compiler/lang/lang.hpp"
#include "support/catch.hpp"
#include "support/written.hpp"

namespace maskl::schedule {

TEST_CASE("a read's class follows from its indices, whatever their spelling") {
  const auto [index, expected] = GENERATE(table<const char*, const char*>({
      {"h, 3", "once for each head"},
      {"h, q", "a vector by query"},
      {"h, kv // 2", "a vector by key"},
      {"h, kv - q", "by diagonal"},
      {"h, q + n - kv", "by diagonal"},
      {"h, abs(3 * q - 3 * kv) // 5", "by diagonal"},
      {"h, 2 * q - kv", "by a query's offset plus a key's"},
      {"h, q // 14 - kv // 14 + 13, q % 14 - kv % 14 + 13", "by a query's offset plus a key's"},
      {"(q // n - kv // n + n - 1) * (2 * n - 1) + q % n - kv % n + n - 1, h", "by a query's offset plus a key's"},
      {"h, q // 32 - kv // 32 + 31, q % 32 - kv % 32 + 31", "its gradient by diagonal"},
      {"((q >> 4) - (kv >> 4) + n) * 31 + (q & 15) - (kv - kv // 16 * 16) + 15", "its gradient by diagonal"},
      {"q // 2304 - kv // 2304, q // 48 % 48 - kv // 48 % 48, q % 48 - kv % 48", "its gradient by diagonal"},
      {"h, (q - 1) // 32 - (kv - 1) // 32, (q - 1) % 32 - (kv - 1) % 32", "by a query's offset plus a key's"},
      {"h, q // 64, kv // 64", "by a query's offset plus a key's"},
      {"h, abs(q // 14 - kv // 14)", "gathered for each pair"},
      {"h, q * kv", "gathered for each pair"},
      {"b, h // 2, q, kv", "a tile"},
      {"q - q_offset, kv - kv_offset", "a tile"},
      {"kv, q", "a tile"},
      {"b % 4, q_start + q - q_offset, kv + n, h", "a tile"},
      {"q % 2, q, kv", "by a query's offset plus a key's"},
  }));
  CAPTURE(index);
  const passes::Optimised program = passes::optimise(
      lang::Parsed({"", std::string("score + t[") + index + "]"}).lower({}, lang::Purpose::Inspect).program);
  const std::vector<std::string> lines = describe_reads(program.graph, program.score);
  REQUIRE(lines.size() == 1);
  CHECK(lines[0].ends_with(expected));
}

TEST_CASE("what is said to have diagonals in squares has them") {
  std::mt19937_64 random(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp): tests repeat
  const auto one_of = [&](const std::vector<std::string>& choices) { return choices[random() % choices.size()]; };
  const auto term = [&](const std::string& position) {
    std::string text = position;
    for (std::int64_t steps = test::below(random, 3); steps > 0; --steps) {
      text = fmt::format("({} {})", text,
                         one_of({"// 16", "// 24", "// -32", "% 32", "% 48", "% 8", "% -16", ">> 3", ">> 5", "& 31",
                                 "& 23", "& -16", "+ 16", "+ 8", "- q_offset", "- q_len", "* 2"}));
    }
    return text;
  };
  int found = 0;
  for (int trial = 0; trial < 400; ++trial) {
    const std::string query = term("q"), key = term("kv");
    const std::string text = fmt::format("score + abs({} {} {})", query, one_of({"-", "-", "+"}), key);
    CAPTURE(text);
    const ir::Program program = lang::Parsed({"", text}).lower({}, lang::Purpose::Inspect).program;
    const ir::Id root = program.graph[program.score].args[1];
    if (!has_diagonals_in_squares(program.graph, root)) continue;
    ++found;
    ir::Interpreter interpreter(program.graph, root, {});
    for (int pair = 0; pair < 50; ++pair) {
      const auto inside = [&] { return 16 * (test::below(random, 20) - 5) + test::below(random, 15); };
      ir::Point point{.q = inside(), .kv = inside(), .q_offset = 16 * test::below(random, 4), .q_len = 77};
      const ir::Datum here = interpreter.run(point);
      ++point.q, ++point.kv;
      REQUIRE(test::same_bits(here, interpreter.run(point)));
    }
  }
  CHECK(found > 50);
}

}  // namespace maskl::schedule
