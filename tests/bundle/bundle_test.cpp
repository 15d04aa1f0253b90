// Bundles, in a process that has an emulated GPU and no usable NVRTC.
#include <dlfcn.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <sstream>

#include "attention/harness/forced.hpp"
#include "attention/harness/gradients.hpp"
#include "runtime/cache/hash.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

constexpr const char* fresh_path = FOLDER "/fresh.maskl";

std::string contents_of(const char* path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

std::string with_checksum(const std::string& body) { return "maskl-bundle 1 " + cache::digest_of(body) + "\n" + body; }

std::int64_t kernels_made() { return experimental::counters().compilations + experimental::counters().disk_hits; }

}  // namespace

Device tested_device() { return Device::cuda(); }

TEST_CASE("a fresh bundle plans, decodes, trains and merges without NVRTC") {
  REQUIRE_FALSE(experimental::environment().nvrtc.found);
  const bool allow_compiling = GENERATE(true, false);
  const Bundle bundle = load_bundle(contents_of(fresh_path), {.allow_compiling = allow_compiling});
  const Attention& attention = bundle.attention;
  Arena arena;
  Inputs in = arena.inputs({.q_len = allow_compiling ? 1 : 150, .kv_len = 150, .dim = 64});
  in.q_offset = align_end;
  in.params = {{"doc", arena.documents({40, 110})}};

  // Neither sees the type of the score's parameter.
  const Plan plan = attention.plan(arena.send(in));
  CHECK(attention.block_mask(arena.send(in)).columns == 2);

  in.params.push_back({"gain", arena.filled(DType::bf16, {2}, 0.75)});
  const Outputs outputs = poisoned_outputs(arena, in);
  attention.forward(plan, arena.send(in), arena.send(outputs));
  const Outputs nothing{arena.zeros(DType::bf16, {1, 2, in.q.shape[2], 64}),
                        arena.filled(DType::f32, {1, 2, in.q.shape[2]}, -INFINITY)};
  const Outputs merged = poisoned_outputs(arena, in);
  arena.fetch(outputs);
  merge(arena.send(outputs), arena.send(nothing), arena.send(merged));
  arena.fetch(merged);
  CHECK(fault_in(merged, attention, in) == no_fault);

  CHECK(training_fault(arena, attention, in, poisoned_gradients(arena, in, {"gain"})) == no_fault);
  if (!allow_compiling) {
    const Forced forced("reorder");
    in.params.front().value = arena.uniform(DType::i32, {150}, 0, 2);
    CHECK(fault_of(arena, attention, in) == no_fault);
  }
  attention.prepare(bundle.signatures.at(0));  // Also what those calls did not need.
  CHECK(attention.is_prepared(bundle.signatures.at(0)));
  CHECK(kernels_made() == 0);
}

// Hidden, because no other bundle may have brought the same kernels to its process.
TEST_CASE("kernels from an NVRTC that is too new for the driver count as stale", "[.with_nvrtc]") {
  std::string body = contents_of(fresh_path);
  body.erase(0, body.find('\n') + 1);
  for (std::size_t at = 0; (at = body.find("\ncompiler ", at)) != std::string::npos;) {
    at = body.find(' ', body.find('\n', at + 1));
    body.replace(at + 1, 2, "99");
  }
  const Bundle bundle = load_bundle(with_checksum(body), {.allow_compiling = false});
  const Error error = error_of([&] { bundle.attention.prepare(bundle.signatures.at(0)); });
  CHECK(error.code() == ErrorCode::unavailable);
  CHECK(mentions(error, "cannot load PTX from NVRTC 99."));
}

// Hidden, because it needs a process of its own.
TEST_CASE("stale kernels are compiled again where NVRTC is", "[.with_nvrtc]") {
  std::string body = contents_of(fresh_path);
  body.erase(0, body.find('\n') + 1);
  for (const char* record : {"\nkernel ", "\ncompiler "}) {
    for (std::size_t at = 0; (at = body.find(record, at)) != std::string::npos;) {
      at = body.find('\n', at + 1);
      body.replace(at + 1, 4, "0000");
    }
  }
  const Bundle forbidden = load_bundle(with_checksum(body), {.allow_compiling = false});
  unsetenv("MASKL_NVRTC_DIR");
  CHECK(mentions(error_of([&] { forbidden.attention.prepare(forbidden.signatures.at(0)); }), "export it again"));
  CHECK(kernels_made() == 0);

  Arena arena;
  Inputs in = arena.inputs({.q_len = 50, .dim = 64});
  in.params = {{"doc", arena.documents({20, 30})}, {"gain", arena.filled(DType::bf16, {2}, 0.75)}};
  CHECK(fault_of(arena, load_bundle(with_checksum(body)).attention, in) == no_fault);
  CHECK(kernels_made() > 0);
}

TEST_CASE("a signature that was not exported is named, beside those that were") {
  const Bundle bundle = load_bundle(contents_of(fresh_path), {.allow_compiling = false});
  Signature other = bundle.signatures.at(0);
  other.d_params.clear();
  CHECK(mentions(error_of([&] { bundle.attention.prepare(other); }),
                 "no kernels for bf16 of dim 64 over contiguous bf16 with backward doc"));

  other.backward = false;
  other.paged = true;
  const Error error = error_of([&] { bundle.attention.prepare(other); });
  CHECK(error.code() == ErrorCode::unavailable);
  CHECK(mentions(error, "no kernels for bf16 of dim 64 over paged bf16"));
  CHECK(mentions(error, "\n  bf16 of dim 64 over contiguous bf16 with backward d_gain doc=i32[1] gain=bf16[1]"));

  other.device = Device::cpu();
  CHECK(mentions(error_of([&] { bundle.attention.prepare(other); }), "no code for the CPU"));
}

TEST_CASE("a bundle of format 1 is read for ever") {
  const Bundle bundle = load_bundle(contents_of(VERSION_1));
  const Source& source = bundle.attention.source();
  CHECK(source.mask == "# two lines\nwindow(w) && (open || doc[q] == doc[kv])");
  CHECK(source.score == "softcap(score, cap) * gain");
  REQUIRE(source.constants.size() == 3);
  CHECK((source.constants[0].name == "w" && source.constants[0].value == Value(-5'000'000'000)));
  CHECK((source.constants[1].name == "open" && source.constants[1].value == Value(true)));
  CHECK((source.constants[2].name == "cap" && source.constants[2].value == Value(0.1F)));
  const Signature training{.device = Device::cuda(),
                           .value_dim = 128,
                           .kv_dtype = DType::bf16,
                           .params = {{"doc", DType::i32, 1, true}, {"gain", DType::f32}},
                           .dropout = true,
                           .backward = true,
                           .d_params = {"gain"}};
  const Signature serving{.device = Device::cuda(),
                          .dtype = DType::f16,
                          .head_dim = 64,
                          .value_dim = 64,
                          .kv_dtype = DType::e4m3,
                          .paged = true,
                          .params = {{"doc", DType::u8, 1, true}, {"gain", DType::f32, 0, true}}};
  CHECK(bundle.signatures == std::vector{training, serving});
}

TEST_CASE("a bundle holds all of a double, and the length of a reduced row") {
  const auto record = [](const std::string& kind, const std::string& contents) {
    return kind + " " + std::to_string(contents.size()) + "\n" + contents + "\n";
  };
  const Bundle bundle = load_bundle(with_checksum(
      record("mask", "sum(t) > x") + record("score", "") + record("constant", "x f32 1036831949 4591870180066957722") +
      record("signature", "bf16 64 64 bf16 0 0 0") + record("parameter", "t i32 1 1 5")));
  CHECK(bundle.attention.source().constants.at(0).value == Value(0.1));
  CHECK(bundle.signatures.at(0).params.at(0).row_length == 5);
}

TEST_CASE("stale kernels that cannot be compiled again ask for a new export") {
  const bool allowed = GENERATE(true, false);
  const Bundle bundle = load_bundle(contents_of(VERSION_1), {.allow_compiling = allowed});
  const Error error = error_of([&] { bundle.attention.prepare(bundle.signatures[0]); });
  CHECK(mentions(error, "(by MaskL 0.1.0 for sm_90a) are not for this GPU and this build of MaskL"));
  CHECK(mentions(error, allowed ? "NVRTC was not found; export it again" : "allow_compiling is off; export it again"));
}

TEST_CASE("every truncation and every changed byte of a bundle is refused") {
  const std::string whole = contents_of(VERSION_1);
  for (std::size_t at = 0; at < whole.size(); ++at) {
    std::string changed = whole;
    changed[at] ^= 1;
    CHECK_THROWS_AS(load_bundle(changed), Error);
    CHECK_THROWS_AS(load_bundle(whole.substr(0, at)), Error);
  }
  CHECK(mentions(error_of([] { load_bundle("causal"); }), "not a bundle"));
  CHECK(mentions(error_of([] { load_bundle("maskl-bundle 2 anything"); }), "upgrade MaskL"));
}

TEST_CASE("malformed records are refused even under a good checksum") {
  const std::string start = "mask 6\ncausal\nscore 0\n\n";
  const std::string whole = start + "signature 21\nbf16 64 64 bf16 0 0 0\n";
  CHECK(load_bundle(with_checksum(whole)).signatures.size() == 1);
  const auto code_of = [](const std::string& body) {
    return error_of([&] { load_bundle(with_checksum(body)); }).code();
  };
  for (const std::string& body :
       {std::string(), start, whole.substr(start.size()), start + "parameter 9\nw i64 0 0\n"}) {
    CAPTURE(body);
    CHECK(code_of(body) == ErrorCode::argument);
  }
  for (const char* record :
       {"mask 4\ntrue\n", "remark 99\nshort\n", "remark 2\nlong\n", "remark -1\n", "remark",
        "remark 18446744073709551615\n\n", "constant 7\nw i64 x\n", "constant 6\nw u8 1\n", "signature 4\nbf16\n",
        "signature 20\nbf16 0 64 bf16 0 0 0\n", "signature 21\nbf16 64 64 bf16 2 0 0\n", "parameter 9\nw i64 7 1\n",
        "gradient 0\n\n", "compiler 8\nt 13 0 0\n", "kernel 0\n\n"}) {
    CAPTURE(record);
    CHECK(code_of(whole + record) == ErrorCode::argument);
  }
}

}  // namespace maskl::test

int status_before_tests() {
  setenv("CUDA_FORCE_PTX_JIT", "1", 1);
  const std::string command = "'" MASKLC
                              "' export 'doc[q] == doc[kv]' --score 'q - kv < w ? score * gain[h] : -inf'"
                              " --constant w=99 --type 'doc=i32[1]' --type 'gain=bf16[1]' --head-dim 64"
                              " --arch sm_86 --arch sm_90 --backward --gradient gain -o '" +
                              std::string(maskl::test::fresh_path) + "' >/dev/null";
  if (std::system(command.c_str()) != 0) return 1;
  setenv("MASKL_NVRTC_DIR", FOLDER, 1);
  if (dlopen(EMULATOR, RTLD_NOW) != nullptr) return 0;
  std::puts(dlerror());
  return 1;
}
