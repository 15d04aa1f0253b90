// Lattices, with their tokens in boxes. The cost model would leave inputs this small in order.
#include <cmath>
#include <limits>
#include <random>

#include "attention/harness/faults.hpp"
#include "attention/harness/forced.hpp"
#include "attention/harness/gradients.hpp"
#include "attention/harness/words.hpp"
#include "support/written.hpp"

namespace maskl::test {
namespace {

constexpr const char* image = "abs(q // w - kv // w) <= 2 && abs(q % w - kv % w) <= 3";

DType tested_dtype() { return on_gpu() ? DType::f16 : DType::f32; }

std::string order_of(const Attention& attention, const Inputs& inputs, const RunOptions& options = {}) {
  return experimental::explain(attention, inputs, options).parts.front().rows;
}

bool is_reordered(const Attention& attention, const Inputs& inputs, const RunOptions& options = {}) {
  return order_of(attention, inputs, options).find("boxes") != std::string::npos;
}

/// 13 x 19 pixels.
Inputs small_image(Arena& arena) {
  Inputs in = arena.inputs({.q_len = 247, .heads = 2, .kv_heads = 1, .dim = 64, .dtype = tested_dtype()});
  in.params = {{"w", 19}};
  return in;
}

void check_both_ways(Arena& arena, const Attention& attention, const Inputs& in, const Gradients& gradients,
                     const RunOptions& options = {}) {
  const Outputs outputs = train(arena, attention, in, gradients, options);
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
  CHECK_NOTHROW(attention.check());
}

/// Shapes without data.
Inputs shaped(std::int64_t tokens, std::int64_t heads, std::int64_t dim, Params params = {}) {
  static const std::array<std::byte, 16> nothing{};
  Tensor tensor = Tensor::view(nothing.data(), DType::bf16, Device::cpu(), Sizes{1, heads, tokens, dim});
  tensor.strides.fill(0);
  return {.q = tensor, .k = tensor, .v = tensor, .params = std::move(params)};
}

struct DrawnLattice {
  std::string mask;
  Params params;
  std::int64_t tokens = 0;
};

DrawnLattice draw_lattice(std::uint64_t seed) {
  std::mt19937_64 engine(seed);
  const auto within = [&](std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(engine() % static_cast<std::uint64_t>(high - low + 1));
  };
  const std::int64_t width = within(9, 21), height = within(7, 12), text = within(1, 30), reach = within(1, 3);
  const std::string w = within(0, 1) == 0 ? "w" : std::to_string(width);
  const Params params = w == "w" ? Params{{"w", width}} : Params{};
  const auto row = [&](const std::string& i) { return words("(", i, ") //", w); };
  const auto column = [&](const std::string& i) {
    return (seed + seed / 8) % 2 == 0 ? words("(", i, ") %", w) : words("((", i, ") -", row(i), "*", w, ")");
  };
  const auto near = [&](const std::string& i, const std::string& j) {
    return words("abs(", row(i), "-", row(j), ") <=", reach, "&& abs(", column(i), "-", column(j), ") <= 2");
  };
  const std::string after_text = words("-", text);
  switch (seed % 8) {
    case 0: return {near("q", "kv"), params, width * height + within(0, 5)};
    case 1: return {words("neighbourhood2d(", height, ",", w, ", 3,", within(1, 2), ", 2)"), params, width * height};
    case 2: return {words("causal && neighbourhood3d(3, 7,", w, ", 3, 1, 1)"), params, 21 * width};
    case 3: return {words("window(150) && (q - kv) %", w, "== 0"), params, within(200, 300)};
    case 4:
      return {words("min(q, kv) <", text, "|| (", near("q" + after_text, "kv" + after_text), ")"), params,
              text + width * height};
    case 5:
      return {words(column("q"), "==", column("kv"), "|| (h == 0 &&", row("q"), "==", row("kv"), ")"), params, 230};
    case 6:
      return {"((q >> 4) + 2) // 4 == ((kv >> 4) + 2) // 4 && ((q & 15) + 2) // 4 == ((kv & 15) + 2) // 4",
              {},
              16 * height};
    default: return {words("((q ^ kv) & 3) == 0 && q + kv < q_len + kv_len - b && kv >= kv_offset +", text), {}, 210};
  }
}

}  // namespace

TEST_CASE("random lattices are right in boxes, both ways", "[reorder][random]") {
  const std::uint64_t kind = GENERATE(0, 1, 2, 3, 4, 5, 6, 7);
  const Forced forced("reorder");
  DYNAMIC_SECTION("kind " << kind) {
    for (std::uint64_t round = 0; round < seed_count(1); ++round) {
      const std::uint64_t seed = round * 8 + kind;
      const DrawnLattice drawn = draw_lattice(seed);
      CAPTURE(seed, drawn.mask, drawn.tokens);
      const Attention attention = compile({.mask = drawn.mask});
      Arena arena;
      const bool is_chunk = seed % 3 == 1;
      Inputs in = arena.inputs({.q_len = is_chunk ? drawn.tokens * 2 / 3 : drawn.tokens,
                                .kv_len = drawn.tokens,
                                .batch = seed % 2 == 0 ? 1 : 2,
                                .heads = 2,
                                .kv_heads = seed % 4 < 2 ? 1 : 2,
                                .dim = seed % 5 == 2 ? 128 : (seed % 5 == 3 ? 21 : 64),
                                .dtype = tested_dtype()});
      in.params = drawn.params;
      in.q_offset = align_end;
      if (seed % 4 == 3) in.dropout = 0.2F, in.seed = 5;
      if (seed % 3 == 0) in.kv_offset = seed % 2 == 0 ? 7 : -40;
      CHECK(is_reordered(attention, in));
      check_both_ways(arena, attention, in, poisoned_gradients(arena, in), {.deterministic = seed % 2 == 1});
    }
  }
}

TEST_CASE("in boxes, scores, tables and sinks see true positions", "[reorder]") {
  const Forced forced("reorder");
  Arena arena;
  Inputs in = small_image(arena);
  in.params.push_back({"bias", arena.normal(DType::f32, {2, 5, 7})});
  in.params.push_back({"valid", arena.uniform(DType::i32, {247}, 0, 9)});
  in.params.push_back({"gain", arena.normal(DType::f32, {247})});
  in.sinks = arena.normal(DType::f32, {2});
  const Attention attention = compile(
      {.mask = words(image, "&& valid[kv] > 0"),
       .score = "score + bias[h, q // w - kv // w + 2, q % w - kv % w + 3] + gain[kv] + float(kv - q) / kv_len"});
  REQUIRE(is_reordered(attention, in));
  Gradients gradients = poisoned_gradients(arena, in, {"bias", "gain"});
  gradients.d_lse = arena.normal(DType::f32, {1, 2, 247});
  check_both_ways(arena, attention, in, gradients);

  set(*in.sinks, {1}, 1000);
  train(arena, attention, in, gradients);
  CHECK(std::isfinite(get(*gradients.d_sinks, {1})));
}

TEST_CASE("global tokens leave their boxes, as far as there is room", "[reorder]") {
  const Forced forced("reorder");
  Arena arena;
  Inputs in = arena.inputs({.q_len = 247, .batch = 2, .heads = 1, .dim = 64, .dtype = tested_dtype()});
  const Tensor is_global = arena.zeros(DType::i32, {2, 247});
  for (const std::int64_t token : {0, 77, 246}) set(is_global, {0, token}, 1);
  for (std::int64_t token = 5; token < 240; ++token) set(is_global, {1, token}, 1);
  in.params = {{"w", 19}, {"g", is_global}};
  const Attention attention = compile({.mask = words("g[b, q] > 0 || (", image, ") || (g[b, kv] > 0 && kv != q + 9)")});
  REQUIRE(order_of(attention, in).ends_with("with global tokens apart"));
  check_both_ways(arena, attention, in, poisoned_gradients(arena, in));
}

TEST_CASE("boxes of keys start where a window does, and may overhang on any side", "[reorder]") {
  const Forced forced("reorder");
  const Attention attention = compile({.mask = image});
  for (const auto& [height, width] : {std::pair{24, 32}, {21, 30}}) {
    Arena arena;
    Inputs in = arena.inputs({.q_len = height * width, .heads = 1, .dim = 64, .dtype = tested_dtype()});
    in.params = {{"w", width}};
    CHECK(fault_of(arena, attention, in) == no_fault);
  }
}

TEST_CASE("a reordered plan serves other scores and dropout, and the other way round", "[reorder][plan]") {
  const Forced forced("reorder");
  const bool plans_with_dropout = GENERATE(false, true);
  Arena arena;
  const Attention planner = compile({.mask = image});
  const Attention attention =
      compile({.mask = "abs(q // w - kv // w) < 3 && abs(q % w - kv % w) < 4", .score = "score / 2"});
  const Inputs plain = small_image(arena);
  Inputs dropping = plain;
  dropping.dropout = 0.3F;
  dropping.seed = 11;
  CHECK(is_reordered(attention, dropping));
  CHECK(!is_reordered(attention, plain, {.batch_invariant = true}));
  const Plan plan = planner.plan(arena.send(plans_with_dropout ? dropping : plain), {.for_backward = true});
  for (const Inputs& in : {plain, dropping}) {
    const Outputs outputs = poisoned_outputs(arena, in);
    const Gradients gradients = poisoned_gradients(arena, in);
    const Inputs sent = arena.send(in);
    const Outputs results = arena.send(outputs);
    const Gradients written = arena.send(gradients);
    attention.forward(plan, sent, results, {.workspace = workspace_of(arena, attention.workspace_bytes(sent))});
    attention.backward(plan, sent, results, written,
                       {.workspace = workspace_of(arena, attention.backward_workspace_bytes(sent, written))});
    arena.fetch(outputs);
    arena.fetch(gradients);
    CHECK(fault_in(outputs, attention, in) == no_fault);
    CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
  }
}

TEST_CASE("a new width fits a plan's memory, and compiles nothing", "[reorder][plan]") {
  const Forced forced("reorder");
  Arena arena;
  const Attention attention = compile({.mask = image});
  Inputs in = small_image(arena);
  // Every other element, which must be copied first.
  in.q = arena.normal(tested_dtype(), {1, 2, 247, 128});
  in.q.shape[3] = 64;
  in.q.strides[3] = 2;
  attention.prepare(signature_of(arena.send(in)));
  REQUIRE(attention.is_prepared(signature_of(arena.send(in))));
  const experimental::Counters before = experimental::counters();
  const std::size_t plan_bytes = attention.plan_bytes(arena.send(in));
  const Workspace scratch = workspace_of(arena, attention.workspace_bytes(arena.send(in)));
  Plan plan = attention.plan(arena.send(in), {.workspace = workspace_of(arena, plan_bytes)});
  for (const int width : {19, 5, 200, 33, 0, -7}) {
    CAPTURE(width);
    in.params = {{"w", width}};
    const Inputs sent = arena.send(in);
    CHECK(attention.plan_bytes(sent) == plan_bytes);
    plan.update(sent);
    const Outputs outputs = poisoned_outputs(arena, in);
    attention.forward(plan, sent, arena.send(outputs), {.workspace = scratch});
    arena.fetch(outputs);
    CHECK(fault_in(outputs, attention, in) == no_fault);
  }
  CHECK(experimental::counters().compilations == before.compilations);
  CHECK(experimental::counters().disk_hits == before.disk_hits);
}

TEST_CASE("in boxes, a masked NaN stays out, and bad reads and stale plans are faults", "[reorder][faults]") {
  const Forced forced("reorder");
  Arena arena;
  const Attention attention = compile({.mask = words(image, "&& valid[kv + ahead] > 0")});
  Inputs in = small_image(arena);
  const Tensor valid = arena.filled(DType::i32, {247}, 1);
  set(valid, {0}, 0);
  in.params.insert(in.params.end(), {{"valid", valid}, {"ahead", 0}});
  REQUIRE(is_reordered(attention, in));
  const Tensor value = select(select(select(in.v, 0, 0), 0, 0), 0, 0);
  fill(value, std::numeric_limits<double>::quiet_NaN());
  const Outputs outputs = run(arena, attention, in);
  fill(value, 0);
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK_NOTHROW(attention.check());

  const Plan plan = attention.plan(arena.send(in));
  set(valid, {100}, 0);
  const Error stale = fault_after(attention, [&] { attention.forward(plan, arena.send(in), arena.send(outputs)); });
  CHECK(mentions(stale, "plan"));

  in.params.back().value = 1;
  CHECK(mentions(fault_after(attention, [&] { attention.forward(arena.send(in), arena.send(outputs)); }), "'valid'"));
}

TEST_CASE("the spellings of a lattice get one box, and masks that gain nothing none", "[reorder][explain]") {
  const std::string boxes = "in boxes of 8 x 8 in a lattice of 256 x 256";
  for (const char* mask : {"abs(q // 256 - kv // 256) <= 8 && abs(q % 256 - kv % 256) <= 8",
                           "max(abs((q >> 8) - (kv >> 8)), abs((q & 255) - (kv & 255))) < 9",
                           "def x(i) = i - i // 256 * 256; -8 <= x(q) - x(kv) <= 8 && abs(kv // 256 - q // 256) <= 8",
                           "neighbourhood2d(256, 256, 17, 1, 1)"}) {
    CAPTURE(mask);
    CHECK(order_of(compile({.mask = mask}), shaped(65536, 8, 64)) == boxes);
  }
  const Attention sized = compile({.mask = "neighbourhood2d(n, n, 17, 1, 1)"});
  CHECK(order_of(sized, shaped(65536, 8, 64, {{"n", 256}})) == boxes);
  CHECK(!is_reordered(sized, shaped(1600, 8, 64, {{"n", 40}})));
  CHECK(order_of(compile({.mask = "neighbourhood3d(16, 48, 80, 9, 1, 1)"}), shaped(61440, 12, 128))
            .ends_with("in a lattice of 16 x 48 x 80"));
  CHECK(order_of(compile({.mask = "window(4096) && (kv - q) % 6 == 0"}), shaped(30000, 8, 128)).find("dilated by 6") !=
        std::string::npos);
  const Attention with_globals = compile({.mask = "neighbourhood2d(256, 256, 17, 1, 1) || kv % 1000 == 0 || q < 4"});
  CHECK(experimental::explain(with_globals, shaped(65536, 8, 64), {}, "sm_90a").parts.front().split > 1);
  CHECK(order_of(with_globals, shaped(65536, 8, 64)) == boxes + ", with global tokens apart");
  for (const char* mask : {"causal", "causal && chunk(512)", "window(64) && (q - kv) % 2 == 0",
                           "causal && (q - kv) % 16 != 5", "q % 8192 // 32 >= kv % 8192 // 32"}) {
    CAPTURE(mask);
    CHECK(!is_reordered(compile({.mask = mask}), shaped(16384, 16, 128)));
  }
}

TEST_CASE("boxes move with shifted windows, which then cost little more than others", "[reorder][explain]") {
  const Attention windows =
      compile({.mask = "def window_of(x) = (x + shift) // 8;"
                       "window_of(q // 128) == window_of(kv // 128) && window_of(q % 128) == window_of(kv % 128)"});
  const auto microseconds = [&](int shift) {
    return experimental::explain(windows, shaped(16384, 64, 32, {{"shift", shift}})).parts.front().microseconds;
  };
  for (const int shift : {3, 4}) CHECK(microseconds(shift) < 1.3 * microseconds(0));
}

TEST_CASE("a union of lattices gets boxes that suit all its parts", "[reorder][explain]") {
  for (const char* mask :
       {"q // 128 == kv // 128 || q % 128 == kv % 128", "((q ^ kv) & 127) == 0 || q >> 7 == kv >> 7"}) {
    CAPTURE(mask);
    CHECK(order_of(compile({.mask = mask}), shaped(16384, 16, 64)) == "in boxes of 8 x 8 in a lattice of 128 x 128");
  }
  CHECK(is_reordered(compile({.mask = "causal && (q - kv < 128 || (q - kv) % 128 == 0)"}), shaped(16384, 16, 128)));
  // A few long rows already fill their tiles.
  CHECK(!is_reordered(compile({.mask = "q // 1024 == kv // 1024 || (q - kv) % 1024 == 0"}), shaped(16384, 16, 128)));
}

}  // namespace maskl::test
