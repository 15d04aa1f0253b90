// How a score's reads are classified.
#include "compiler/schedule/tables.hpp"

#include "compiler/lang/lang.hpp"
#include "support/catch.hpp"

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

}  // namespace maskl::schedule
