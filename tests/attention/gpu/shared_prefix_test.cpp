// Decoding sequences whose page tables begin alike.
#include <cmath>

#include "attention/harness/faults.hpp"
#include "attention/harness/forced.hpp"
#include "attention/harness/layouts.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

struct Request {
  std::int64_t keys;
  /// It has the pages of that earlier request for so many keys.
  std::int64_t parent = 0, inherited = 0;
  std::int64_t queries = 1;
};

struct Cache {
  std::int64_t page_size = 16, heads = 8, kv_heads = 1, dim = 64;
  DType dtype = DType::bf16;
};

Inputs step_of(Arena& arena, const std::vector<Request>& requests, const Cache& cache = {}) {
  Sizes queries, keys;
  for (const Request& request : requests) queries.push_back(request.queries), keys.push_back(request.keys);
  const std::int64_t width = std::ranges::max(keys) / cache.page_size + 1;
  const Tensor table = arena.filled(DType::i32, {std::ssize(requests), width}, -1);
  std::int64_t pages = 0;
  for (std::int64_t b = 0; b < std::ssize(requests); ++b) {
    const Request& request = requests[b];
    for (std::int64_t entry = 0; entry * cache.page_size < request.keys; ++entry) {
      const bool is_shared = entry < request.inherited / cache.page_size;
      set(table, {b, entry}, is_shared ? get(table, {request.parent, entry}) : static_cast<double>(pages++));
    }
  }
  const auto pool = [&] {
    return arena.normal(cache.dtype, {pages, cache.page_size, cache.kv_heads, cache.dim}).transposed(1, 2);
  };
  return {.q = arena.normal(DType::bf16, {total(queries), cache.heads, cache.dim}),
          .k = pool(),
          .v = pool(),
          .q_offset = align_end,
          .cu_seqlens_q = running_sum(arena, queries),
          .kv_lens = arena.list(keys),
          .max_q_len = std::ranges::max(queries),
          .page_table = table};
}

Outputs run_with(Arena& arena, const Attention& attention, const Plan& plan, const Inputs& in) {
  const Outputs outputs = poisoned_outputs(arena, in);
  attention.forward(plan, arena.send(in), arena.send(outputs));
  arena.fetch(outputs);
  return outputs;
}

/// A plan that is given the table's shape alone finds nothing, and so adds up in another order.
void check_shared(Arena& arena, const Attention& attention, const Inputs& in) {
  const Outputs shared = run(arena, attention, in);
  CHECK(fault_in(shared, attention, in) == no_fault);
  Inputs blind = arena.send(in);
  blind.page_table->data = nullptr;
  const Outputs apart = run_with(arena, attention, attention.plan(blind), in);
  CHECK(!same_bits(shared, apart));
  CHECK_NOTHROW(attention.check());
}

const std::vector<Request> siblings{{420}, {390, 0, 384}, {530, 0, 400}};

}  // namespace

TEST_CASE("several prefixes of one batch are shared, at any page size", "[prefix][decode]") {
  const Forced forced("decode,split");
  const std::int64_t page_size = GENERATE(16, 1, 48);
  CAPTURE(page_size);
  // Two prompts, one of which forks again, with idle, lone and speculating requests between.
  std::vector<Request> requests{{300}, {700}, {0, 0, 0, 0}, {290, 0, 288}, {650, 1, 640}, {270}, {400, 1, 300}};
  requests.insert(requests.end(), {{690, 4, 640}, {310, 0, 288, 3}, {295, 0, 288, 3}});
  requests.insert(requests.end(), page_size == 16 ? 8 : 0, {289, 0, 288});
  Arena arena;
  check_shared(arena, compile({.mask = "causal"}), step_of(arena, requests, {.page_size = page_size}));
}

TEST_CASE("each row of a shared prefix has its own mask, score, positions and dropout", "[prefix][decode]") {
  const Forced forced("decode,split");
  Arena arena;
  Inputs in = step_of(arena, siblings, {.heads = 6, .kv_heads = 2});
  in.params = {{"padding", arena.list({0, 140, 7})}, {"slope", arena.list({1, -1, 2}, DType::f32)}};
  in.kv_offset = arena.list({0, 5, 3});
  in.sinks = arena.normal(DType::f32, {6});
  in.dropout = 0.25;
  in.seed = 3;
  check_shared(arena,
               compile({.mask = "causal && kv >= padding[b] && (kv + h + b) % 5 != 0",
                        .score = "score + slope[b] * (q - kv) / 300.0"}),
               in);
}

TEST_CASE("a prefix is shared in e4m3 with scales by sequence, and at wide dims", "[prefix][fp8]") {
  const Forced forced("decode,split");
  const Attention causal = compile({.mask = "causal"});
  Arena arena;
  Inputs in = step_of(arena, siblings, {.dim = 128, .dtype = DType::e4m3});
  in.k_scale = lifted(arena.list({1, -1, 2}, DType::f32)).transposed(0, 1);
  in.v_scale = 0.5;
  check_shared(arena, causal, in);
  check_shared(arena, causal, step_of(arena, siblings, {.heads = 2, .dim = GENERATE(200, 256)}));
}

TEST_CASE("a window shares what is left of a prefix whose pages are freed", "[prefix]") {
  const Forced forced("decode,split");
  Arena arena;
  const std::vector<Request> requests{{800}, {830, 0, 768}, {860, 0, 768}};
  const Inputs in = step_of(arena, requests);
  for (std::int64_t b = 0; b < 3; ++b)
    fill(slice(select(*in.page_table, 0, b), 0, 1, (requests[b].keys - 500) / 16), -1);
  check_shared(arena, compile({.mask = "kv < 4 || window(500)"}), in);
}

TEST_CASE("a plan that found a prefix serves any other page table", "[prefix][decode]") {
  const Forced forced("decode,split");
  const Attention all = compile({});
  Arena arena;
  const Inputs in = step_of(arena, siblings);
  const Plan plan = all.plan(arena.send(in));
  const double last_page = static_cast<double>(in.k.shape[0] - 1);
  set(*in.page_table, {2, 11}, last_page);
  const Outputs right = run_with(arena, all, plan, in);
  CHECK(fault_in(right, all, in) == no_fault);

  // That page is the last request's alone.
  fill(select(in.v, 0, in.k.shape[0] - 1), NAN);
  const Outputs spoiled = run_with(arena, all, plan, in);
  CHECK(same_bits(slice(spoiled.out, 0, 0, 2), slice(right.out, 0, 0, 2)));
  CHECK(is_all_nan(select(spoiled.out, 0, 2)));
  CHECK_NOTHROW(all.check());
}

TEST_CASE("lengths that change under a plan with teams are a fault", "[prefix][decode]") {
  const Forced forced("decode,split");
  const Attention causal = compile({.mask = "causal"});
  Arena arena;
  Inputs in = step_of(arena, siblings);
  in.max_q_len = 3;
  const Plan plan = causal.plan(arena.send(in));
  copy(arena.list({0, 3, 3, 3}), *in.cu_seqlens_q);
  CHECK(mentions(fault_after(causal, [&] { run_with(arena, causal, plan, in); }), "stale"));
}

TEST_CASE("prefixes are shared among more than 1,024 requests, and repeat bit for bit", "[prefix][decode][large]") {
  std::vector<Request> requests{{600}, {300}, {4500}};
  for (int b = 3; b < 1100; ++b) {
    const int parent = b % 30 == 2 ? 2 : b % 2;
    requests.push_back({requests[parent].keys + b % 40, parent, requests[parent].keys});
  }
  const Forced forced("decode");
  const Attention causal = compile({.mask = "causal"});
  Arena arena;
  const Inputs in = step_of(arena, requests, {.heads = 2});
  check_shared(arena, causal, in);
  CHECK(same_bits(run(arena, causal, in), run(arena, causal, in)));
}

TEST_CASE("queries beyond f16's range decode from an e4m3 cache", "[decode][fp8]") {
  const Attention causal = compile({.mask = "causal"});
  for (const int exponent : {60, -60}) {
    Arena arena;
    Inputs in = step_of(arena, {{150}}, {.dim = 128, .dtype = DType::e4m3});
    // Each head has a size of its own.
    for (std::int64_t i = 0; i < in.q.elements(); ++i) {
      const Sizes index{0, i / 128, i % 128};
      set(in.q, index, std::ldexp(get(in.q, index), exponent - static_cast<int>(i / 128) * 6));
    }
    in.scale = std::ldexp(0.1F, -exponent);
    CHECK(fault_of(arena, causal, in) == no_fault);
  }
}

}  // namespace maskl::test
