// Which masks are selections, and that their parts keep what the mask does.
#include "compiler/schedule/selection.hpp"

#include <array>

#include "abi/lists.h"
#include "support/catch.hpp"
#include "support/written.hpp"

namespace maskl::test {
namespace {

constexpr std::int64_t length = 24;

/// A mask over `top`, whose lists of three entries hold repeats and junk.
struct Selected {
  explicit Selected(const char* mask, Params more = {})
      : entries(random_entries()),
        text({.mask = mask}, with_lists(std::move(more))),
        optimised(passes::optimise(text.written)),
        selection(schedule::selection_of(optimised.graph, optimised.mask)) {}

  static std::vector<std::int32_t> random_entries() {
    std::mt19937_64 random(1);
    std::vector<std::int32_t> all(length * 3);
    for (std::int32_t& entry : all) entry = static_cast<std::int32_t>(below(random, 12) - 4);
    return all;
  }
  Params with_lists(Params more) {
    more.push_back(
        {"top",
         Tensor{.data = entries.data(), .dtype = DType::i32, .rank = 2, .shape = {length, 3}, .strides = {3, 1}}});
    return more;
  }

  std::vector<std::int32_t> entries;
  Written text;
  passes::Optimised optimised;
  std::optional<schedule::Selection> selection;
};

void check_parts(const char* mask, Params params = {}) {
  CAPTURE(mask);
  const Selected selected(mask, std::move(params));
  REQUIRE(selected.selection);
  const schedule::Selection& selection = *selected.selection;
  const ir::Id remainder = selection.remainder.value_or(selection.listed);
  const std::array roots{selection.listed, remainder, selection.row[0], selection.shift, selection.size};
  ir::Interpreter parts(selection.graph, roots, selected.text.arguments);
  ir::Interpreter whole = selected.text.interpreter(selected.text.written.mask);
  const auto& top = std::get<Tensor>(selected.text.arguments[selection.parameter]->held);

  std::mt19937_64 random(2);
  int wrong = 0;
  for (int trial = 0; trial < 2000; ++trial) {
    const ir::Point pair = random_pair(random, length);
    const bool is_wanted = parts.run(pair).integer != 0;
    const ir::Row list = ir::row_of(top, std::array{parts[selection.row[0]].integer});
    bool is_named = false;
    for (std::int64_t i = 0; i < list.length; ++i) {
      const abi::KeyRun run =
          abi::keys_named(list[i].integer, parts[selection.shift].integer, parts[selection.size].integer,
                          {0, length, static_cast<int>(pair.kv_offset)});
      is_named |= run.first <= pair.kv - pair.kv_offset && pair.kv - pair.kv_offset < run.end;
    }
    const std::int64_t times = (is_named && is_wanted ? 1 : 0) + (selection.remainder ? parts[remainder].integer : 0);
    wrong += times != whole.run(pair).integer ? 1 : 0;
  }
  CHECK(wrong == 0);
}

}  // namespace

TEST_CASE("a selection's parts count each kept pair once", "[selection]") {
  check_parts("kv in top[q]");
  check_parts("causal && kv // 3 in top[q // 4]");
  check_parts("causal && (chunk(4) || kv >> 2 in top[q])");
  check_parts("kv < 2 || window(3) || ((kv - kv_offset + 1) // 2 in top[h] && q != 5)");
  check_parts("count(top[0], 1, kv) < 2 && kv in top[b]");
  for (const std::int64_t size :
       {std::int64_t{5}, std::int64_t{0}, std::int64_t{-3}, ir::greatest_int, ir::least_int}) {
    check_parts("window(2) || kv // n in top[q]", {{"n", size}});
  }
}

TEST_CASE("a list that does not bound the keys is no selection", "[selection]") {
  for (const char* mask : {"kv not in top[q]", "causal || kv in top[q]", "kv % 4 in top[q]", "q in top[kv]",
                           "q - kv in top[0]", "kv in top[q] || kv in top[q + 1]", "(kv in top[q]) != (q == kv)"}) {
    CAPTURE(mask);
    CHECK_FALSE(Selected(mask).selection);
  }
}

TEST_CASE("a table is a selection only where tiles would suit it badly", "[selection]") {
  for (const char* mask : {"top[q, kv // 8] != 0", "window(3) || 0 != top[q // 2, kv >> 4]", "top[h, kv // 8] != 0"}) {
    CAPTURE(mask);
    CHECK(Selected(mask).selection.value().is_table);
  }
  for (const char* mask : {"top[q, kv] != 0", "top[q // 16, kv // 8] != 0", "top[b, kv // 8] != 0",
                           "top[q, kv // 8] == 0", "top[kv // 8, q] != 0"}) {
    CAPTURE(mask);
    CHECK_FALSE(Selected(mask).selection);
  }
}

TEST_CASE("a selection knows which rows share a list", "[selection]") {
  const auto heads = [](const char* mask) { return Selected(mask).selection.value().heads_per_list(24, 2); };
  CHECK(heads("kv in top[q]") == 12);
  CHECK(heads("kv in top[h]") == 1);
  CHECK(heads("kv in top[h // 8]") == 4);
  CHECK(heads("kv in top[q + h * num_kv_heads // num_heads]") == 12);

  const Selected by_scalar("kv in top[h // n]", {{"n", std::int64_t{6}}});
  CHECK(by_scalar.selection.value().heads_per_list(24, 2) == 1);
  CHECK(by_scalar.selection.value().heads_per_list(24, 2, by_scalar.text.arguments) == 6);

  const auto queries = [](const char* mask) { return Selected(mask).selection.value().queries_per_list; };
  CHECK(queries("kv in top[q]") == 1);
  CHECK(queries("kv in top[(q - q_offset) // 6]") == 6);
  CHECK(queries("kv in top[q // 8 + q // 12]") == 4);
  CHECK(queries("kv in top[q // 8 + q % 2]") == 1);
}

}  // namespace maskl::test
