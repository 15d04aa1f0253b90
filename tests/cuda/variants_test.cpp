// NVRTC needs no GPU, so kernels are compiled here for every architecture, and ptxas's report on them is judged.
#include <fmt/format.h>

#include <array>
#include <stdexcept>

#include "backends/cuda/backend.hpp"
#include "backends/cuda/driver/nvrtc.hpp"
#include "compiler/lang/lang.hpp"
#include "support/catch.hpp"

namespace maskl::cuda {
namespace {

constexpr std::array portable_archs{"sm_75", "sm_80", "sm_86", "sm_89", "sm_100", "sm_120"};
constexpr std::array attention_kernels{"forward", "decode", "backward", "statistics"};

constexpr const char* documents = "q >= kv && doc[q] == doc[kv]";
constexpr const char* listed_blocks = "causal && (chunk(64) || kv // 64 in top[h // 16, q])";
constexpr const char* softcap = "softcap(score, 50)";
constexpr const char* alibi = "score - slope[h] * abs(q - kv)";
constexpr const char* relative_bias = "score + bias[h, clamp(kv - q, -64, 64) + 64]";

/// Kernels treat each of these otherwise than documents.
constexpr std::array other_masks{"causal", "layout[q // 16, kv // 256]"};

struct Variant {
  std::string arch;
  std::string kernel;
  Signature signature{};
  const char* score = "";
  const char* mask = documents;
};

/// Of the module that has the kernel.
std::string source_of(const Variant& variant) {
  const ir::Program program = lang::Parsed({variant.mask, variant.score}).lower({}, lang::Purpose::Inspect).program;
  passes::PipelineOptions options;
  if (variant.kernel == "backward" || variant.kernel == "statistics" ||
      variant.kernel.find("scatter") != std::string::npos)
    options.backward.emplace();
  if (variant.kernel == "table_gradient") options.backward.emplace().set(program.graph.parameters().size() - 1);
  const runtime::KernelKey key = runtime::key_of(variant.signature);
  for (const std::string& source : module_sources(passes::optimise(program, options), key, variant.arch)) {
    if (source.find("maskl_" + variant.kernel + "(") != std::string::npos) return source;
  }
  throw std::invalid_argument("no module has the kernel " + variant.kernel);
}

/// The lines of ptxas's log that mean slow code: spills, products that it had to serialise, and any warning.
std::string complaints_about(const Variant& variant) {
  const std::string log = compile(source_of(variant), variant.arch).log;

  std::string complaints = log.find("spill stores") == std::string::npos ? "no report on spills\n" : "";
  for (std::size_t begin = 0; begin < log.size();) {
    const std::string line = log.substr(begin, log.find('\n', begin) - begin);
    const auto has = [&](const char* words) { return line.find(words) != std::string::npos; };
    const bool spills = has("spill stores") && !has(" 0 bytes stack frame, 0 bytes spill stores");
    if (spills || has("warning") || has("Performance Loss") || has("is injected")) complaints += line + "\n";
    begin += line.size() + 1;
  }
  return complaints;
}

void check(const Variant& variant) {
  const Signature& signature = variant.signature;
  INFO(fmt::format("{} {}: {} and {}, dims {} and {}, paged {}, dropout {}, mask '{}', score '{}'", variant.arch,
                   variant.kernel, name_of(signature.dtype), name_of(signature.kv_dtype.value_or(signature.dtype)),
                   signature.head_dim, signature.value_dim, signature.paged, signature.dropout, variant.mask,
                   variant.score));
  CHECK(complaints_about(variant) == test::no_fault);
}

}  // namespace

TEST_CASE("Hopper's kernels compile without spills") {
  for (const char* kernel : attention_kernels) {
    check({"sm_90a", kernel});
    check({"sm_90a", kernel, {.dtype = DType::f16, .head_dim = 64}, relative_bias});
  }
  check({"sm_90a", "table_gradient", {.head_dim = 32}, "score + pair[h, q, kv]", "causal"});
  check({"sm_90a", "decode", {.kv_dtype = DType::e4m3, .paged = true}});
  check({"sm_90a", "settle"});
  check({"sm_90a", "settle", {}, "", "causal && kv // 64 in top[q // 64]"});
  for (const char* mask : other_masks) check({"sm_90a", "forward", {.head_dim = 64}, "", mask});
  check({"sm_90a", "forward", {.head_dim = 96, .kv_dtype = DType::e4m3, .paged = true}});
  check({"sm_90a", "forward", {.dtype = DType::e4m3}, "", "causal"});
  check({"sm_90a", "forward", {.head_dim = 192, .value_dim = 128}});
  check({"sm_90a", "forward", {.head_dim = 80}, "", "causal"});
  check({"sm_90a", "forward", {.head_dim = 256}, alibi});
  check({"sm_90a", "backward", {}, softcap});
  check({"sm_90a", "backward", {.head_dim = 192, .value_dim = 128}});
  check({"sm_90a", "backward", {.head_dim = 256}, softcap});
  check({"sm_90a", "backward", {.head_dim = 512}});
}

TEST_CASE("the gathering kernels compile without spills", "[gather]") {
  check({"sm_90a", "latent", {.head_dim = 576, .value_dim = 512, .paged = true}, "", "causal"});
  for (const char* kernel : {"gather", "team", "runs", "scatter_keys", "scatter_rows"})
    check({"sm_90a", kernel, {}, "", listed_blocks});
  for (const char* kernel : {"hopper_runs", "hopper_scatter_rows"}) {
    check({"sm_90a", kernel, {}, "", "causal && (chunk(512) || kv // 512 in top[h, q])"});
  }
  const Signature scaled_rows{.head_dim = 576, .value_dim = 512, .kv_dtype = DType::u8, .paged = true};
  check({"sm_90a", "latent", scaled_rows, "", "kv in top[b]"});
  check({"sm_80", "gather", scaled_rows, "", "causal"});
  check({"sm_75", "gather", {.dtype = DType::f16}, "", listed_blocks});
}

TEST_CASE("every common gathering kernel compiles without spills", "[.][every_variant]") {
  for (const char* score : {"", alibi, softcap}) {
    check({"sm_90a", "latent", {.head_dim = 576, .value_dim = 512, .paged = true}, score, "causal && kv in top[b, q]"});
  }
  const std::string arch = GENERATE("sm_90a", "sm_80", "sm_86", "sm_120");
  for (const char* kernel : {"gather", "runs", "scatter_keys", "scatter_rows"}) {
    for (const int dim : {64, 128}) check({arch, kernel, {.head_dim = dim}, dim == 64 ? alibi : "", listed_blocks});
  }
}

TEST_CASE("the portable kernels compile without spills for every architecture") {
  for (const char* arch : portable_archs) {
    for (const char* kernel : attention_kernels) check({arch, kernel, {.dtype = DType::f16}});
    check({arch, "settle"});
  }
  check({"sm_80", "forward", {.dtype = DType::e4m3, .head_dim = 64, .paged = true}});
}

TEST_CASE("decoding with shared prefixes compiles without spills", "[prefix]") {
  for (const char* arch : {"sm_75", "sm_120"}) {
    check({arch, "decode", {.dtype = DType::f16, .paged = true}});
    check({arch, "list"});
    check({arch, "hold"});
  }
}

TEST_CASE("every shape of Hopper's narrow tiles compiles without spills", "[.][every_variant]") {
  const char* mask = GENERATE(documents, other_masks[0], other_masks[1]);
  for (const char* score : {"", alibi, softcap, relative_bias})
    check({"sm_90a", "forward", {.head_dim = 64}, score, mask});
  check({"sm_90a", "forward", {.head_dim = 64, .dropout = true}, "", mask});
  check({"sm_90a", "forward", {.head_dim = 64, .paged = true}, "", mask});
  check({"sm_90a", "forward", {.head_dim = 64, .kv_dtype = DType::e4m3, .paged = true}, "", mask});
}

TEST_CASE("every common variant compiles without spills", "[.][every_variant]") {
  const std::string arch = GENERATE("sm_90a", "sm_75", "sm_80", "sm_86", "sm_89", "sm_100", "sm_120");
  const DType dtype = arch == "sm_75" ? DType::f16 : DType::bf16;
  for (const std::string kernel : attention_kernels) {
    for (const auto& [head_dim, value_dim] : {std::pair{32, 32}, {64, 64}, {96, 96}, {192, 128}, {256, 256}}) {
      check({arch, kernel, {.dtype = dtype, .head_dim = head_dim, .value_dim = value_dim}});
    }
    check({arch, kernel, {.dtype = DType::f32}});
    for (const int dim : {64, 128}) {
      check({arch, kernel, {.dtype = dtype, .head_dim = dim}, dim == 64 ? alibi : softcap});
      check({arch, kernel, {.dtype = dtype, .head_dim = dim, .dropout = true}});
    }
    if (kernel == "backward" || kernel == "statistics") continue;
    check({arch, kernel, {.dtype = dtype, .head_dim = 512}});
    check({arch, kernel, {.dtype = dtype, .paged = true}});
    check({arch, kernel, {.dtype = dtype, .kv_dtype = DType::e4m3, .paged = true}});
    check({arch, kernel, {.dtype = dtype, .kv_dtype = DType::e5m2, .paged = true}});
    check({arch, kernel, {.dtype = DType::e4m3, .paged = true}});
  }
}

}  // namespace maskl::cuda
