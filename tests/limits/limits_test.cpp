// What hostile text can cost. Times are of the CPU, so that a busy machine does not change them.
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <ctime>
#include <functional>

#include "maskl/experimental.hpp"
#include "support/catch.hpp"
#include "support/long_text.hpp"

namespace maskl::test {
namespace {

/// Sanitizers multiply time and memory.
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
constexpr int slowdown = 20;
#else
constexpr int slowdown = 1;
#endif

double seconds_for(const std::function<void()>& action) {
  const std::clock_t start = std::clock();
  action();
  return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
}

std::string emitted(const Source& source, const std::string& kernel,
                    experimental::Format format = experimental::Format::cuda) {
  const Attention attention = compile(source);
  Signature signature{.head_dim = 64};
  if (kernel == "backward" && source.score.find("bias") != std::string::npos) {
    signature.params = {{"bias", DType::f32, 1, true}};
    signature.d_params = {"bias"};
  }
  return experimental::emit(attention, {.format = format, .signature = signature, .kernel = kernel});
}

/// The refusal runs in a process of its own, whose peak memory is then known.
void check_quick_refusal(const Source& source, const char* named, const std::string& kernel = "forward") {
  INFO(named << " for " << (source.mask + source.score).substr(0, 100));
  const pid_t child = ::fork();
  if (child == 0) {
    try {
      emitted(source, kernel);
    } catch (const Error& error) {
      const bool is_short = std::string_view(error.what()).size() < 600;
      ::_exit(error.code() == ErrorCode::limit && mentions(error, named) && is_short ? 0 : 1);
    }
    ::_exit(2);
  }
  int status = 0;
  rusage usage{};
  REQUIRE(::wait4(child, &status, 0, &usage) == child);
  CHECK(status == 0);
  const auto seconds = [](timeval time) {
    return static_cast<double>(time.tv_sec) + 1e-6 * static_cast<double>(time.tv_usec);
  };
  CHECK(seconds(usage.ru_utime) + seconds(usage.ru_stime) < 1 * slowdown);
  CHECK(usage.ru_maxrss < 256 * 1024 * slowdown);
}

/// Each doubles with its number of levels.
Source chain_of_divisions(int levels) { return {.mask = tower(levels, "w // x + kv", "F(F(x))") + "top(q) > 0"}; }
Source many_reads(int levels) {
  return {.mask = tower(levels, "t[q + x] == t[kv - x]", "F(x) || F(x + N)") + "top(0)"};
}
Source many_searches(int levels) { return {.mask = tower(levels, "segment(t, x + kv)", "F(F(x))") + "top(q) > 0"}; }
Source deep_score(int levels) { return {.score = tower(levels, "tanh(x) + score", "F(F(x))") + "top(score)"}; }
Source flat_sum(int levels) {
  std::string sum = "kv";
  for (int term = 0; term < 1 << levels; ++term) sum += "+(q^" + std::to_string(term + 3) + "&kv)";
  return {.mask = sum + "<n"};
}

}  // namespace

TEST_CASE("past each limit, the refusal names it within 1 s and 256 MiB", "[limits]") {
  const auto check_mask = [](const std::string& mask, const char* named) {
    check_quick_refusal({.mask = mask}, named);
  };
  check_mask("true" + repeat(" ", 65533), "64 KiB");
  check_quick_refusal({.score = std::string(16 << 20, '(')}, "64 KiB");
  check_mask(repeat("(", 257) + "true" + repeat(")", 257), "256");
  for (const char* opener : {"(", "!", "not ", "abs(", "t[", "2**", "a?", "1|1^1&1<<1+1*("}) {
    check_mask(repeat(opener, 4000), "256");
  }
  check_mask(repeat("n", 257), "256 letters");

  for (const auto& [first, next] : {std::pair{"x+1", "F(x)+F(x)"},
                                    {"x", "F(F(x))"},
                                    {"x*x+kv", "F(F(x))"},
                                    {"t[x]", "F(x)-F(x+N)"},
                                    {"x**9223372036854775807", "F(F(x))"},
                                    {"hash(x,x,x,x,x,x,x,x)", "F(x)^F(x+N)"}}) {
    check_mask(tower(60, first, next) + "top(q)>n", "100000 nodes");
    check_quick_refusal({.score = tower(60, first, next) + "score+top(q)"}, "100000 nodes");
  }

  std::string parameters = "p0";
  for (int i = 1; i < 64; ++i) parameters += "||p" + std::to_string(i);
  CHECK(compile({.mask = parameters}).parameters().size() == 64);
  check_mask(parameters + "||p64", "64 parameters");
  for (int i = 64; i < 9000; ++i) parameters += "||p" + std::to_string(i);
  check_mask(parameters, "64 parameters");

  check_mask(tower(12, "count(t, x, q) == kv", "F(x) || F(x + N)") + "top(0)", "64 different rows and values");
  check_quick_refusal({.score = tower(12, "bias[q + x]", "F(x) + F(x + N)") + "score + top(0)"}, "256 places",
                      "backward");
  check_quick_refusal(deep_score(13), "4096 values", "backward");
}

TEST_CASE("below the limits, eight times the program takes about eight times as long", "[limits]") {
  for (const auto& [make, levels] : {std::pair{&chain_of_divisions, 14},
                                     {&many_reads, 12},
                                     {&many_searches, 14},
                                     {&deep_score, 14},
                                     {&flat_sum, 12}}) {
    const Source small = make(levels - 3);
    const Source large = make(levels);
    INFO((small.mask + small.score).substr(0, 60));
    const auto time_of = [](const Source& source) { return seconds_for([&] { emitted(source, "forward"); }); };
    // A quadratic pass would make it 64.
    CHECK(time_of(large) < 24 * time_of(small));
  }
}

TEST_CASE("NVRTC is quick even with the largest programs", "[limits]") {
  if (!experimental::environment().nvrtc.found) {
    WARN("NVRTC was not found");
    return;
  }
  ::setenv("MASKL_CACHE_MAX_MIB", "0", 1);
  const Source source{.mask = chain_of_divisions(14).mask, .score = deep_score(11).score};
  CHECK(seconds_for([&] { emitted(source, "backward", experimental::Format::cubin); }) < 30 * slowdown);
}

TEST_CASE("NVRTC is quick with a short score that has many branches", "[limits]") {
  if (!experimental::environment().nvrtc.found) {
    WARN("NVRTC was not found");
    return;
  }
  ::setenv("MASKL_CACHE_MAX_MIB", "0", 1);
  const Source divisions{
      .score = "score * (w // (w // (w // (w // (w // (w // (w // q + kv) + kv) + kv) + kv) + kv) + kv))"};
  CHECK(seconds_for([&] { emitted(divisions, "forward", experimental::Format::cubin); }) < 20 * slowdown);
  const Source reads{.score = "softcap(score, 2) * bias[h] + bias[q - kv] + bias[kv + 9] + bias[q + 7]"};
  CHECK(seconds_for([&] { emitted(reads, "backward", experimental::Format::cubin); }) < 20 * slowdown);
}

TEST_CASE("LLVM is quick even with the largest programs", "[limits]") {
  if (!experimental::environment().cpu.found) {
    WARN("there is no CPU back end");
    return;
  }
  ::setenv("MASKL_CACHE_MAX_MIB", "0", 1);
  const Attention attention = compile({.mask = many_searches(14).mask, .score = deep_score(14).score});
  const Signature signature{.dtype = DType::f32, .params = {{"t", DType::i32, 1, true}}, .backward = true};
  CHECK(seconds_for([&] { attention.prepare(signature); }) < 30 * slowdown);
}

}  // namespace maskl::test
