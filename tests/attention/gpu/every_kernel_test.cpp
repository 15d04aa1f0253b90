// Tiny calls that between them launch every kernel. Each asks `explain` which kernels could run it, and forces those in
// turn. tools/check_gpu.sh runs [every_kernel] under compute-sanitizer, and [bundled] runs the same from bundles.
#include <cmath>
#include <set>
#include <string>
#include <vector>

#include "attention/harness/faults.hpp"
#include "attention/harness/forced.hpp"
#include "attention/harness/gradients.hpp"
#include "attention/harness/layouts.hpp"
#include "maskl/capacity.hpp"

namespace maskl::test {
namespace {

struct Trial {
  Source source{};
  Inputs in{};
  bool trains = false;
  std::vector<std::string> learned{};
  bool tries_every_tile = false;  ///< Otherwise one kernel of each family.
  std::string order{};            ///< Words that are forced throughout.
};

std::string tested_arch() {
  const std::string detail = experimental::environment().gpu.detail;
  const std::size_t at = detail.rfind("(sm_") + 1;
  return detail.substr(at, detail.find(',', at) - at);
}

std::vector<std::string> kernels_for(const Trial& trial, const Attention& attention, bool backward) {
  const Forced forced(trial.order);
  const experimental::Explanation explanation =
      experimental::explain(attention, trial.in, {.for_backward = trial.trains}, tested_arch());
  std::vector<std::string> kernels;
  std::set<std::string> kinds;
  const auto add = [&](const std::string& name) {
    if (kinds.insert(trial.tries_every_tile ? name : name.substr(0, name.find(','))).second) kernels.push_back(name);
  };
  for (const experimental::ExplainedPart& part : explanation.parts) {
    if (part.is_backward != backward) continue;
    add(part.kernel);
    for (const std::string& rival : part.rivals) add(rival.substr(0, rival.rfind(':')));
  }
  REQUIRE_FALSE(kernels.empty());
  return kernels;
}

void run_every_kernel(Arena& arena, const Trial& trial, const Attention& attention) {
  for (const bool backward : {false, true}) {
    if (backward && !trial.trains) break;
    for (const std::string& kernel : kernels_for(trial, attention, backward)) {
      for (const bool split : {false, true}) {
        CAPTURE(kernel, split);
        const Forced forced(trial.order + (split ? ",split,=" : ",=") + kernel);
        if (backward) {
          const Gradients gradients = poisoned_gradients(arena, trial.in, trial.learned);
          const Outputs outputs = train(arena, attention, trial.in, gradients, {.deterministic = split});
          CHECK(fault_in(gradients, outputs, attention, trial.in) == no_fault);
        } else {
          CHECK(fault_of(arena, attention, trial.in) == no_fault);
        }
      }
    }
  }
  CHECK_NOTHROW(attention.check());
}

void run_compiled(Trial (*make)(Arena&)) {
  Arena arena;
  const Trial trial = make(arena);
  run_every_kernel(arena, trial, compile(trial.source));
}

/// A kernel that the bundle lacks would be counted, unless this process has already made it.
void run_bundled(Trial (*make)(Arena&)) {
  Arena arena;
  const Trial trial = make(arena);
  Signature signature = signature_of(trial.in);
  signature.backward = trial.trains;
  signature.d_params = trial.learned;
  const std::string bytes = export_bundle(compile(trial.source), {signature}, {.archs = {tested_arch()}});
  const experimental::Counters before = experimental::counters();
  run_every_kernel(arena, trial, load_bundle(bytes, {.allow_compiling = false}).attention);
  CHECK(experimental::counters().compilations == before.compilations);
  CHECK(experimental::counters().disk_hits == before.disk_hits);
}

// clang-format off
#define MASKL_TRIAL(name)                                                      \
  Trial name(Arena& arena);                                                    \
  TEST_CASE("every kernel for " #name, "[every_kernel]") { run_compiled(name); } \
  TEST_CASE("a bundle serves " #name, "[bundled]") { run_bundled(name); }      \
  Trial name(Arena& arena)
// clang-format on

Inputs chunk(Arena& arena, std::int64_t dim, DType dtype = DType::bf16) {
  Inputs in = arena.inputs({.q_len = 70, .kv_len = 270, .heads = 2, .kv_heads = 1, .dim = dim, .dtype = dtype});
  in.q_offset = align_end;
  return in;
}

Trial causal_chunk(const Inputs& in) {
  return {.source = {.mask = "causal"}, .in = in, .trains = true, .tries_every_tile = true};
}

Inputs paged_cache(Arena& arena, std::int64_t queries, std::int64_t heads, std::int64_t dim, DType stored,
                   std::int64_t page_size) {
  Inputs plain = padded(arena, {.q_len = queries, .kv_len = 280, .batch = 2, .heads = heads, .kv_heads = 1, .dim = dim},
                        {280, 90});
  for (Tensor* cache : {&plain.k, &plain.v}) *cache = arena.normal(stored, {2, 1, 280, dim});
  Inputs in = paged(arena, plain, page_size);
  if (dim > 512) in.v = slice(in.k, 3, 0, 512);
  return in;
}

MASKL_TRIAL(dim_64) { return causal_chunk(chunk(arena, 64)); }
MASKL_TRIAL(dim_128) { return causal_chunk(chunk(arena, 128)); }
MASKL_TRIAL(dim_256) { return causal_chunk(chunk(arena, 256)); }
MASKL_TRIAL(float32) { return causal_chunk(chunk(arena, 32, DType::f32)); }

MASKL_TRIAL(dim_512) {
  Trial trial = causal_chunk(chunk(arena, 512));
  trial.trains = !is_too_wide_to_train(arena, compile(trial.source), trial.in);
  return trial;
}

MASKL_TRIAL(dims_192_and_128) {
  Inputs in = chunk(arena, 192);
  in.v = slice(in.v, 3, 0, 128);
  return {.source = {.mask = "causal"}, .in = in, .trains = true};
}

MASKL_TRIAL(long_rows) {
  Inputs in = arena.inputs({.q_len = 70, .kv_len = 1700, .heads = 1});
  in.q_offset = align_end;
  return {.source = {.mask = "causal"}, .in = in, .trains = true};
}

MASKL_TRIAL(documents_whose_plan_picks_a_backward_kernel) {
  Inputs in = arena.inputs({.q_len = 70, .kv_len = 2400, .heads = 1});
  in.q_offset = 0;
  in.params = {{"doc", arena.zeros(DType::i32, {2400})}};
  return {.source = {.mask = "causal && doc[q] == doc[kv]"}, .in = in, .trains = true, .order = "turns"};
}

MASKL_TRIAL(halved_items) {
  return {.source = {.mask = "window(150)"}, .in = chunk(arena, 128), .trains = true, .order = "halves"};
}

MASKL_TRIAL(a_coarse_layout) {
  Inputs in = chunk(arena, 64);
  in.params = {{"layout", arena.uniform(DType::boolean, {17, 5}, 0, 1)}};
  return {.source = {.mask = "layout[q // 16, kv // 64]"}, .in = in, .tries_every_tile = true};
}

MASKL_TRIAL(packed_documents_with_sinks_and_dropout) {
  Inputs in = packed(arena, {70, 0, 1, 20}, {140, 25, 30, 20});
  in.sinks = arena.normal(DType::f32, {4});
  in.dropout = 0.2F;
  in.seed = 5;
  in.params = {{"token", arena.uniform(DType::i32, {140}, 0, 40)}};
  return {.source = {.mask = "causal && count(token, 0, q) == count(token, 0, kv)"}, .in = in, .trains = true};
}

MASKL_TRIAL(paged_decoding) {
  return {.source = {.mask = "causal"}, .in = paged_cache(arena, 2, 4, 128, DType::bf16, 16)};
}
MASKL_TRIAL(a_shared_prefix_at_dim_256) {
  const Inputs in = paged_cache(arena, 1, 4, 256, DType::bf16, 16);
  copy(select(*in.page_table, 0, 0), select(*in.page_table, 0, 1));
  set(*in.kv_lens, {1}, 270);
  return {.source = {.mask = "causal"}, .in = in};
}
MASKL_TRIAL(fp8_decoding) {
  return {.source = {.mask = "causal"}, .in = paged_cache(arena, 1, 4, 128, DType::e4m3, 16)};
}
MASKL_TRIAL(fp8_prefill) {
  return {.source = {.mask = "causal"}, .in = paged_cache(arena, 70, 2, 128, DType::e4m3, 64)};
}
MASKL_TRIAL(e4m3_queries) {
  Inputs in = paged_cache(arena, 70, 2, 128, DType::e4m3, 1);
  in.q = arena.normal(DType::e4m3, {2, 2, 70, 128});
  return {.source = {.mask = "causal"}, .in = in};
}
MASKL_TRIAL(pages_of_one) {
  return {.source = {.mask = "causal"}, .in = paged_cache(arena, 70, 2, 128, DType::bf16, 1)};
}
MASKL_TRIAL(latent) { return {.source = {.mask = "causal"}, .in = paged_cache(arena, 1, 16, 576, DType::bf16, 64)}; }

MASKL_TRIAL(a_learned_table_of_pairs) {
  Inputs in = chunk(arena, 64);
  in.params = {{"t", arena.normal(DType::bf16, {2, 272, 272})}};
  return {.source = {.score = "score + t[h, q, kv]"}, .in = in, .trains = true, .learned = {"t"}};
}

MASKL_TRIAL(a_table_of_pairs_that_is_copied) {
  Inputs in = chunk(arena, 64);
  in.params = {{"t", arena.normal(DType::f16, {270, 270, 2})}};
  return {.source = {.score = "score + t[q, kv, h]"}, .in = in, .order = "copy"};
}

MASKL_TRIAL(learned_tables_by_distance_and_key) {
  Inputs in = chunk(arena, 64);
  in.params = {{"near", arena.normal(DType::f32, {2, 41})}, {"key", arena.normal(DType::f32, {270})}};
  return {.source = {.score = "score + near[h, clamp(kv - q, -20, 20) + 20] + key[kv]"},
          .in = in,
          .trains = true,
          .learned = {"near", "key"}};
}

/// The override lets one block take several items.
MASKL_TRIAL(short_windows_with_a_table_over_two_axes) {
  Inputs in = arena.inputs({.q_len = 48, .batch = 3, .heads = 1, .dim = 32});
  in.params = {{"t", arena.normal(DType::f32, {5, 31})}};
  return {.source = {.score = "score + t[q // 16 - kv // 16 + 2, q % 16 - kv % 16 + 15]"},
          .in = in,
          .trains = true,
          .learned = {"t"},
          .tries_every_tile = true,
          .order = "split"};
}

MASKL_TRIAL(a_dense_mask_and_rows_that_are_copied) {
  Inputs in = chunk(arena, 20);
  in.params = {{"keep", arena.uniform(DType::boolean, {270, 270}, 0, 1)}};
  return {.source = {.mask = "keep[q, kv]"}, .in = in, .trains = true};
}

MASKL_TRIAL(listed_tokens) {
  Inputs in = arena.inputs({.q_len = 5, .kv_len = 150, .heads = 16, .kv_heads = 1, .dim = 64});
  in.q_offset = 0;
  in.params = {{"top", arena.uniform(DType::i32, {5, 70}, -1, 149)}};
  return {.source = {.mask = "kv in top[q]"}, .in = in, .trains = true};
}

MASKL_TRIAL(listed_blocks) {
  Inputs in = chunk(arena, 128);
  in.params = {{"top", arena.uniform(DType::i32, {2, 270, 2}, -1, 4)}};
  return {.source = {.mask = "causal && (chunk(64) || kv // 64 in top[h, q])"}, .in = in, .trains = true};
}

MASKL_TRIAL(listed_latent_keys) {
  Inputs in = paged_cache(arena, 1, 16, 576, DType::bf16, 1);
  in.params = {{"top", arena.uniform(DType::i32, {2, 70}, -1, 89)}};
  return {.source = {.mask = "kv in top[b]"}, .in = in};
}

MASKL_TRIAL(a_table_of_blocks) {
  Inputs in = chunk(arena, 32);
  in.params = {{"chosen", arena.uniform(DType::boolean, {270, 9}, 0, 1)}};
  return {.source = {.mask = "chosen[q, kv // 32]"}, .in = in, .trains = true};
}

MASKL_TRIAL(scaled_latent_rows) {
  const Tensor rows = arena.uniform(DType::u8, {1, 1, 70, 656}, 0x30, 0x3f);
  const Tensor q = arena.normal(DType::bf16, {1, 2, 1, 576});
  return {.in = {.q = slice(q, 3, 0, 512), .k = rows, .v = slice(rows, 3, 0, 512), .q_tail = slice(q, 3, 512, 576)}};
}

MASKL_TRIAL(a_lattice) {
  Inputs in = arena.inputs({.q_len = 247, .heads = 1, .dim = 64});
  in.params = {{"w", 19}};
  return {.source = {.mask = "abs(q // w - kv // w) <= 2 && abs(q % w - kv % w) <= 3"},
          .in = in,
          .trains = true,
          .order = "reorder"};
}

MASKL_TRIAL(shuffled_groups) {
  Inputs in = chunk(arena, 64);
  in.params = {{"id", arena.uniform(DType::i32, {270}, 0, 3)}};
  return {.source = {.mask = "id[q] == id[kv]"}, .in = in, .trains = true, .order = "reorder"};
}

/// Its row is repaired.
MASKL_TRIAL(a_masked_nan) {
  const Inputs in = chunk(arena, 64);
  fill(slice(in.v, 2, 7, 8), NAN);
  return {.source = {.mask = "kv != 7"}, .in = in};
}

/// Only a search of the pairs shows that no read is out of range.
MASKL_TRIAL(reads_through_a_table) {
  Inputs in = chunk(arena, 64);
  in.params = {{"at", arena.uniform(DType::i32, {270}, 0, 4)}, {"t", arena.normal(DType::f32, {9})}};
  return {.source = {.mask = "t[at[q] + at[kv]] > -1", .score = "score + t[at[kv]]"}, .in = in};
}

}  // namespace

TEST_CASE("every kernel for block masks, merges and faults", "[every_kernel]") {
  Arena arena;
  Inputs in = chunk(arena, 64);
  in.kv_lens = arena.list({270});
  const Attention causal = compile({.mask = "causal"});
  CHECK(causal.block_mask(arena.send(in)).at(0, 0, 0, 0) == Block::full);

  const Outputs whole = run(arena, causal, in);
  const Outputs nothing{arena.zeros(DType::bf16, {1, 2, 70, 64}), arena.filled(DType::f32, {1, 2, 70}, -INFINITY)};
  const Outputs merged = poisoned_outputs(arena, in);
  merge(arena.send(whole), arena.send(nothing), arena.send(merged));
  arena.fetch(merged);
  CHECK(fault_in(merged, causal, in) == no_fault);

  in.kv_lens = arena.list({271});
  CHECK(mentions(fault_after(causal, [&] { causal.forward(arena.send(in), arena.send(merged)); }), "sequence 0"));
}

TEST_CASE("every kernel for a capacity comes from a bundle", "[every_kernel][bundled]") {
  Arena arena;
  const Inputs in = padded(arena, {.q_len = 2, .kv_len = 140, .batch = 2, .dim = 32, .dtype = DType::f32}, {140, 9});
  const std::string bytes = export_bundle(compile({.mask = "causal"}), {signature_of(in)}, {.archs = {tested_arch()}});
  const experimental::Counters before = experimental::counters();
  const Attention causal = load_bundle(bytes, {.allow_compiling = false}).attention;
  Plan plan = plan_for(causal, {.device = tested_device(),
                                .dtype = DType::f32,
                                .head_dim = 32,
                                .heads = 2,
                                .batch = 4,
                                .max_q_len = 30,
                                .max_kv_len = 200});
  plan.update(arena.send(in));
  const Outputs outputs = poisoned_outputs(arena, in);
  causal.forward(plan, arena.send(in), arena.send(outputs));
  arena.fetch(outputs);
  CHECK(fault_in(outputs, causal, in) == no_fault);
  CHECK(experimental::counters().compilations == before.compilations);
  CHECK(experimental::counters().disk_hits == before.disk_hits);
}

}  // namespace maskl::test
