// What invalid programs are told.
#include <string>

#include "bindings.hpp"
#include "support/catch.hpp"
#include "support/long_text.hpp"
#include "support/random_program.hpp"

namespace maskl::test {
namespace {

using lang::Purpose;

struct Refusal {
  const char* mask;
  const char* underlined;
  const char* advice;
};

void inspect(const Source& source) { lang::Parsed(source).lower({}, Purpose::Inspect); }

void check_refusals(ErrorCode code, std::initializer_list<Refusal> cases) {
  for (const auto& [text, underlined, advice] : cases) {
    const std::string mask = text;
    INFO(mask);
    const Error error = error_of([&] { Written({.mask = mask}, bindings_for({.mask = mask})); });
    INFO(error.what());
    CHECK(error.code() == code);
    CHECK(mentions(error, advice));
    REQUIRE(error.span());
    CHECK(mask.substr(error.span()->begin, error.span()->end - error.span()->begin) == underlined);
  }
}

std::string binding_error(const Source& source, const std::vector<ParamType>& types) {
  const Error error = error_of([&] { lang::Parsed(source).lower(types, Purpose::Call); });
  CHECK(error.code() == ErrorCode::binding);
  return error.what();
}

bool has(const std::string& text, const char* words) { return text.find(words) != std::string::npos; }

}  // namespace

TEST_CASE("a diagnostic gives the line and column, and underlines the text", "[lang]") {
  CHECK(binding_error({.mask = "q >= kvv"}, {}) ==
        "mask:1:6: unknown name 'kvv'; did you mean 'kv'? No parameter is bound to it\nq >= kvv\n     ^~~");
  const Error error = error_of([] { inspect({.score = "let x = 1;\n\tscore + )\n# end"}); });
  CHECK(std::string(error.what()) == "score:2:10: expected an expression, but found ')'\n score + )\n         ^");
  CHECK(error.span() == Span{true, 20, 21});
}

TEST_CASE("text that C and Python read differently is refused with both spellings", "[lang]") {
  check_refusals(ErrorCode::syntax, {
                                        {"q >= kv & doc[q] == doc[kv]", "&", "`(a < b) & (c < d)`, or `&&`"},
                                        {"q & 1 == 0", "&", "`(q & 1)`"},
                                        {"q < 3 | kv < 3", "|", "`||`"},
                                        {"q ^ 2 < 100", "^", "`**`"},
                                        {"kv in doc & flag", "&", "parentheses"},
                                        {"!q == kv", "!q", "`!(q == kv)` to negate the comparison, or `(!q) == kv`"},
                                        {"q < kv > 3", "q < kv > 3", "`q < kv && kv > 3`"},
                                        {"q != kv != 3", "q != kv != 3", "`q != kv && kv != 3`"},
                                        {"q < kv == flag", "q < kv == flag", "parentheses"},
                                        {"0 < q in doc", "in", "chain"},
                                        {"(q - kv)^2 < 100", "^", "`** 2`"},
                                        {"sqrt(q^2 + kv^2) < 9", "^", "`** 2`"},
                                        {"let d = q^2; d + 1 < 9", "^", "`^ 0x2`"},
                                        {"q == 010", "010", "`10`"},
                                    });
  check_refusals(ErrorCode::type, {
                                      {"q / 64 == kv / 64", "/", "`q // 64` to floor, or `float(q) / 64`"},
                                      {"q / n > 1", "/", "`q // n`"},
                                      {"0 < flag < 2", "flag", "`&&`"},
                                      {"q >> 1.0 > 1", "1.0", "needs an int"},
                                      {"(half ^ q) > 1", "half", "`**`"},
                                      {"q % 2 ** n == 0", "2 ** n", "`1 << n`"},
                                      {"doc[q / 2.0]", "q / 2.0", "`//`"},
                                      {"~doc[q]", "~doc[q]", "`!`"},
                                      {"causal & ~n", "~n", "`(~n) != 0`"},
                                      {"doc[q] & doc[kv]", "doc[q] & doc[kv]", "`&&`"},
                                      {"doc[q] | n | doc[kv]", "doc[q] | n | doc[kv]", "`(doc[q] | n | doc[kv]) != 0`"},
                                      {"~doc[q] & doc[kv] & causal", "~doc[q] & doc[kv]", "`&&`"},
                                      {"q >= kv // causal", "causal", "`#`"},
                                      {"flag % 2 == 0", "flag", "`int(flag)`"},
                                  });
}

TEST_CASE("pasted Python and C are told what to write", "[lang]") {
  check_refusals(ErrorCode::syntax, {
                                        {"q = kv", "=", "`==`"},
                                        {"causal && doc[q] = doc[kv]", "=", "`==`"},
                                        {"d = q - kv; d < 3", "=", "`let d = ...;`"},
                                        {"return q >= kv", "return", "leave out `return`"},
                                        {"def mask(x): return x", ":", "`def f(x) = ...;`"},
                                        {"lambda b, h, q, kv: q >= kv", "b", "leave out `lambda"},
                                        {"torch.where(causal, true, false)", "torch.where", "`where(...)`"},
                                        {"torch.minimum(q, kv) > 0", "torch.minimum", "`min(...)`"},
                                        {"(q - kv).abs() < 3", "(q - kv).abs", "`abs(q - kv)`"},
                                        {"q > float(\"-inf\")", "\"-inf\"", "`-inf`"},
                                        {"q >= kv // keep the past", "the", "`#`"},
                                        {"/* causal */ true", "/*", "`# comment`"},
                                        {"q \u2265 kv", "\u2265", "`>=`"},
                                        {"tok[:, q]", ":", "slices"},
                                        {"q < 1u", "1u", "`1`"},
                                    });
}

TEST_CASE("malformed text is a syntax error", "[lang]") {
  check_refusals(ErrorCode::syntax, {
                                        {" # nothing", "", "expected an expression"},
                                        {"(q > kv", "", "expected ')'"},
                                        {"q >", "", "the end of the mask"},
                                        {"q kv", "kv", "expected an operator"},
                                        {"flag ? true", "", "':'"},
                                        {"true if flag", "", "'else'"},
                                        {"doc[]", "]", "an index"},
                                        {"let x = 1 x", "x", "';'"},
                                        {"true; false", "false", "one expression"},
                                        {"flag == not flag", "not", "parentheses"},
                                        {"q @ kv", "@", "unexpected character"},
                                        {"q < \xff", "\xff", "0xff"},
                                        {"q < 1__0", "1__0", "not a number"},
                                        {"q < 0x", "0x", "not a number"},
                                        {"q < 9223372036854775808", "9223372036854775808", "64 bits"},
                                        {"q < 0x1_0000_0000_0000_0000", "0x1_0000_0000_0000_0000", "64 bits"},
                                        {"q < 1e309", "1e309", "`inf`"},
                                    });
}

TEST_CASE("names and types that do not fit are type errors", "[lang]") {
  check_refusals(ErrorCode::type, {
                                      {"q - kv", "q - kv", "`q - kv != 0`"},
                                      {"half && flag", "half", "not a condition"},
                                      {"1", "1", "`true`"},
                                      {"score > 0", "score", "`where(keep, score, -inf)`"},
                                      {"q % 0 == 1", "0", "zero"},
                                      {"let q = 1; true", "q", "built in"},
                                      {"def f(kv) = kv; true", "kv", "built in"},
                                      {"def f(x, x) = x; true", "x", "two arguments"},
                                      {"def f(x) = f(x); true", "f", "recursion"},
                                      {"windw(3)", "windw", "did you mean 'window'?"},
                                      {"clip(q, 0, 1) > 0", "clip", "did you mean 'clamp'?"},
                                      {"doc(q)", "doc", "`doc[...]`"},
                                      {"causal()", "causal", "is a value"},
                                      {"band(1)", "band(1)", "takes 2 arguments, not 1"},
                                      {"min(q) > 0", "min(q)", "at least 2"},
                                      {"q[0]", "q", "not a tensor"},
                                      {"q in 3", "3", "must be a row"},
                                      {"count(tok[q], 1, kv) > 0", "tok[q]", "free of q, kv"},
                                      {"count(doc, kv, q) > 0", "kv", "free of q, kv"},
                                      {"segment(slope, q) > 0", "slope", "row of ints"},
                                      {"flag && chunk(true)", "chunk(true)", "in 'chunk', at `q // n`"},
                                      {"sum(q) > 0", "sum(q)", "takes a row"},
                                      {"t[q] && t[q, kv]", "t[q, kv]", "used elsewhere as a tensor with 1 axis"},
                                      {"t[0, 0, 0, 0, 0, 0, 0]", "t[0, 0, 0, 0, 0, 0, 0]", "at most 6 axes"},
                                  });
  CHECK(mentions(error_of([] { inspect({.score = "causal"}); }), "`where(causal, score, -inf)`"));
}

TEST_CASE("bindings must match the text", "[lang]") {
  check_refusals(ErrorCode::binding,
                 {
                     {"doc == 1", "doc", "bound as a tensor with 1 axis, but here it has 0 indices"},
                     {"n[q]", "n[q]", "bound as a scalar"},
                     {"q in tok", "tok", "must be a row"},
                     {"sum(doc) > doc", "sum(doc) > doc", "for each entry of a row of 'doc'"},
                     {"dot(doc, offsets) > 0", "dot(doc, offsets)", "have 6 entries, but those of 'offsets' have 4"},
                     {"casual", "casual", "did you mean 'causal'?"},
                     {"window", "window", "`window(...)`"},
                 });
  CHECK(has(binding_error({.mask = "q < size"}, {{"sise"}}), "did you mean 'sise'?"));
  CHECK(has(binding_error({.mask = "q < size"}, {{"size"}, {"sizes"}}), "'sizes' is bound, but is unused"));
  CHECK(has(binding_error({.mask = "q < size"}, {{"size"}, {"sizes"}}), "did you mean 'size'?"));
  CHECK(has(binding_error({.mask = "q < n"}, {{"n"}, {"n"}}), "bound twice"));
  CHECK(has(binding_error({.mask = "causal"}, {{"q_len"}}), "built in"));
  CHECK(has(binding_error({.mask = "q < n"}, {{"n", DType::e4m3}}), "e4m3"));
  CHECK(has(binding_error({.mask = "q < n", .constants = {{"n", 1}}}, {{"n"}}), "baked in"));
  CHECK(has(binding_error({.mask = "q < n", .constants = {{"n", Tensor{}}}}, {}), "host scalar"));
  CHECK(has(binding_error({.constants = {{"n", 1}}}, {}), "unused"));
}

TEST_CASE("programs within the limits are accepted, however long", "[lang][limits]") {
  CHECK(holds("true" + repeat(" ", 65532)));
  CHECK(holds(repeat("(", 256) + "true" + repeat(")", 256)));
  CHECK(holds(repeat("0|0^0&0<<0+0*(", 255) + "q" + repeat(")", 255) + "|4"));
  CHECK(holds("0" + repeat("+q", 32000) + "==128000"));
  CHECK(holds(repeat("zero?false:", 5000) + "true"));
  CHECK(holds(tower(2500, "x", "F(x)+1") + "top(q)>n"));
  CHECK(holds(tower(15, "x+1", "F(x)+F(x)") + "top(q)>n"));
  CHECK(holds("let x = q;" + repeat("let x = x + x - q;", 3000) + "x == q"));
}

TEST_CASE("a damaged program lowers or gets a diagnostic, never an internal error", "[lang]") {
  int refused = 0;
  for (std::uint64_t seed = 0; seed < seed_count(1500); ++seed) {
    std::mt19937_64 random(seed);
    const RandomProgram program = random_program(seed, {.depth = 3});
    std::string mask = program.mask;
    const std::array<const char*, 16> scraps{"",   "",    "/",    "^",    "&", "~", "!", "**",
                                             ".5", "[q]", "true", " in ", ",", "(", ")", "<"};
    const std::size_t at = random() % mask.size();
    const std::size_t length = random() % 3;
    mask.replace(at, length, scraps[random() % scraps.size()]);
    INFO(mask);
    bool is_valid = false;
    try {
      const Written bound({.mask = mask}, program.params);
      is_valid = true;
      inspect({.mask = mask});
    } catch (const Error& error) {
      INFO(error.what());
      CHECK((error.code() <= ErrorCode::binding && !is_valid));
      ++refused;
    }
  }
  CHECK(refused > 0);
}

}  // namespace maskl::test
