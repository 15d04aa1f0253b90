// Seeded random selections against float64, in each order that a GPU can take them, forward and backward.
#include <fmt/format.h>

#include <array>
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "attention/harness/forced.hpp"
#include "attention/harness/gradients.hpp"
#include "support/catch.hpp"

namespace maskl::test {
namespace {

constexpr std::int64_t positions = 420;

/// What is compiled. Everything else is drawn.
struct Form {
  const char* mask;  ///< With {} for the choice of blocks.
  const char* row;
  int size;
  bool is_table;
  const char* score;
  bool has_dropout;
  int dim;
  DType dtype;
};

constexpr std::array forms{
    Form{"causal && (chunk(128) || {})", "b, h, q", 128, false, "", false, 128, DType::bf16},
    Form{"kv < 3 || window(20) || ({} && (q + kv + h) % 7 != 0)", "b, h // 2, q", 40, false,
         "softcap(score, 4) + bias[h, clamp(q - kv, 0, 8)]", true, 40, DType::f16},
    Form{"causal && (window(5) || {})", "b, h, q // 2", 32, true, "score + bias[h, kv % 9]", false, 64, DType::bf16},
    Form{"{}", "b, h // 2, q", 1, false, "", true, 32, DType::f32},
};

class Trial {
 public:
  Trial(const Form& form, std::uint64_t seed) : form_(form), random_(seed) {
    const std::int64_t kv_heads = between(1, 2);
    const std::int64_t kv_len = between(200, 400);
    const std::int64_t q_len = between(20, 160);
    in = arena.inputs({.q_len = q_len,
                       .kv_len = kv_len,
                       .batch = 2,
                       .heads = 2 * kv_heads,
                       .kv_heads = kv_heads,
                       .dim = form.dim,
                       .dtype = form.dtype});
    in.q_lens = arena.list({q_len, between(0, q_len)});
    in.kv_lens = arena.list({kv_len, between(q_len, kv_len)});
    in.kv_offset = between(0, 1) * between(0, positions - kv_len);
    in.q_offset = align_end;
    in.params = {{"top", form.is_table ? table() : lists()}};
    if (has_score()) in.params.push_back({"bias", arena.normal(DType::f32, {4, 9})});
    if (between(0, 1) == 0) in.sinks = arena.normal(DType::f32, {2 * kv_heads});
    in.dropout = form.has_dropout ? 0.25F : 0;
    in.seed = seed;
  }

  bool has_score() const { return *form_.score != '\0'; }
  std::string mask() const {
    const std::string choice = form_.is_table ? fmt::format("top[{}, kv // {}]", form_.row, form_.size)
                                              : fmt::format("kv // {} in top[{}]", form_.size, form_.row);
    return fmt::format(fmt::runtime(form_.mask), choice);
  }

  Arena arena;
  Inputs in;

 private:
  std::int64_t between(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(high - low + 1));
  }
  std::int64_t blocks() const { return positions / form_.size + 1; }

  template <class Fill>
  Tensor rows(DType dtype, std::int64_t width, Fill fill_row) {
    const Tensor all = arena.zeros(dtype, {2, 4, positions, width});
    for (std::int64_t i = 0; i < 8 * positions; ++i) {
      fill_row(select(select(select(all, 0, i % 2), 0, i / 2 % 4), 0, i / 8));
    }
    return all;
  }

  /// Some are empty. The others have repeats, padding and junk, and all of them name block 0.
  Tensor lists() {
    const std::int64_t width = form_.size == 1 ? between(30, 90) : (between(0, 3) == 0 ? 20 : between(2, 5));
    return rows(DType::i32, width, [&](const Tensor& row) {
      const std::int64_t used = between(0, 5) == 0 ? 0 : between(1, width);
      fill(row, -1);
      for (std::int64_t i = 0; i < used; ++i)
        set(row, {between(0, width - 1)}, static_cast<double>(between(-2, blocks() + 1)));
      if (used > 0) set(row, {between(0, width - 1)}, 0);
      if (used > 1) set(row, {between(0, width - 1)}, get(row, {between(0, width - 1)}));
    });
  }

  Tensor table() {
    return rows(DType::boolean, blocks(), [&](const Tensor& row) {
      const std::int64_t share = between(0, 4);
      for (std::int64_t i = 0; i < blocks(); ++i) set(row, {i}, share > 0 && (i == 0 || between(0, 7) < share) ? 1 : 0);
    });
  }

  const Form& form_;
  std::mt19937_64 random_;
};

/// A sink's gradient is one sum over rows, whose terms may all but cancel, and each has the rounding of its output. So
/// it is held to float64 by the size of those terms, and to f32's precision given the outputs that backward read.
void check_sink_gradients(const Attention& attention, const Inputs& in, const Outputs& outputs,
                          const Gradients& gradients) {
  const std::vector<double> wanted = experimental::reference_gradients(attention, in, outputs, gradients).d_sinks;
  double squared_error = 0, squared_terms = 0;
  const std::vector<double> out = elements_of(outputs.out), d_out = elements_of(gradients.d_out);
  const std::vector<double> lse = elements_of(outputs.lse.value());
  const std::int64_t heads = in.q.shape[1], rows = in.q.shape[2], dim = in.v.shape[3];
  for (std::int64_t h = 0; h < heads; ++h) {
    double sum = 0, size = 0;
    for (std::int64_t b = 0; b < in.q.shape[0]; ++b) {
      const std::int64_t first = (b * heads + h) * rows;
      for (std::int64_t row = first; row < first + static_cast<std::int64_t>(get(in.q_lens.value(), {b})); ++row) {
        const double weight = std::exp(get(in.sinks.value(), {h}) - lse[row]);
        const double before = sum;
        for (std::int64_t i = row * dim; i < (row + 1) * dim; ++i) {
          sum -= weight * out[i] * d_out[i];
          size += std::abs(weight * out[i] * d_out[i]);
        }
        squared_terms += (sum - before) * (sum - before);
      }
    }
    const double got = get(gradients.d_sinks.value(), {h});
    CHECK(std::abs(got - sum) <= 1e-6 * size);
    squared_error += (got - wanted[h]) * (got - wanted[h]);
  }
  CHECK(std::sqrt(squared_error) <= 2 * accuracy_bound(in.q.dtype) * std::sqrt(squared_terms));
}

/// In every order, and twice, since the deterministic mode must repeat.
void check_random_trials(std::size_t index) {
  const Form& form = forms[index];
  const auto orders = on_gpu() && form.size > 1
                          ? std::vector{"gather,query-major", "portable key-major", "Hopper key-major"}
                          : std::vector{"gather,query-major,split"};
  for (const char* order : orders) {
    const Forced forced(order);
    for (std::uint64_t seed = 0; seed < (on_gpu() ? 3 : 2); ++seed) {
      Trial trial(form, 10 * index + seed);
      const bool deterministic = seed > 0;
      const RunOptions options{.batch_invariant = seed == 2, .deterministic = deterministic};
      CAPTURE(trial.mask(), order, seed);
      const Attention attention = compile({.mask = trial.mask(), .score = form.score});
      const std::vector<std::string> learned(trial.has_score() ? 1 : 0, "bias");
      const Gradients gradients = poisoned_gradients(trial.arena, trial.in, learned);
      const Outputs outputs = train(trial.arena, attention, trial.in, gradients, options);
      CHECK(fault_in(outputs, attention, trial.in) == no_fault);
      Gradients without_sinks = gradients;
      without_sinks.d_sinks.reset();
      CHECK(fault_in(without_sinks, outputs, attention, trial.in) == no_fault);
      if (trial.in.sinks) check_sink_gradients(attention, trial.in, outputs, gradients);

      Gradients again = poisoned_gradients(trial.arena, trial.in, learned);
      again.d_out = gradients.d_out;
      CHECK(same_bits(outputs, train(trial.arena, attention, trial.in, again, options)));
      if (deterministic) CHECK(same_bits(gradients, again));
    }
  }
}

}  // namespace

TEST_CASE("random selections of whole blocks match float64", "[gather][selection]") { check_random_trials(0); }
TEST_CASE("random selections with a window, a score and dropout match float64", "[gather][selection]") {
  check_random_trials(1);
}
TEST_CASE("random selections by a table match float64", "[gather][selection]") { check_random_trials(2); }
TEST_CASE("random selections of tokens match float64", "[gather][selection]") { check_random_trials(3); }

TEST_CASE("a table may choose any number of blocks, at any positions, for queries or for heads",
          "[gather][selection]") {
  const char* order = on_gpu() ? GENERATE("gather,query-major", "portable key-major", "Hopper key-major") : "";
  const auto [mask, queries] =
      GENERATE(std::pair{"top[q, kv // 32] != 0 && q != 3", 24}, std::pair{"top[h, kv // 32] != 0", 2});
  const std::int64_t blocks = GENERATE(40, 140);
  CAPTURE(order, mask, blocks);
  const Forced forced(order);
  Arena arena;
  Inputs in = arena.inputs({.q_len = queries, .kv_len = 32 * blocks, .dim = 16});
  in.q_offset = 0;
  in.kv_offset = -70;
  const Tensor top = arena.uniform(DType::u8, {24, blocks}, 0, 1);
  fill(slice(slice(top, 0, 0, 12), 1, 5, blocks - 4), 0);
  in.params = {{"top", top}};
  const Attention attention = compile({.mask = mask});
  const Gradients gradients = poisoned_gradients(arena, in);
  const Outputs outputs = train(arena, attention, in, gradients);
  CHECK(fault_in(outputs, attention, in) == no_fault);
  CHECK(fault_in(gradients, outputs, attention, in) == no_fault);
}

TEST_CASE("a table is gathered from, unless its lists would dwarf it", "[selection]") {
  Arena arena;
  const auto kernels_for = [&](const char* mask, const Sizes& table, std::int64_t heads, std::int64_t kv_heads) {
    const Tensor k = arena.zeros(DType::bf16, {1, kv_heads, 32768, 128});
    const Inputs in{.q = arena.zeros(DType::bf16, {1, heads, 32768, 128}),
                    .k = k,
                    .v = k,
                    .params = {{"t", arena.zeros(DType::boolean, table)}}};
    std::string names;
    for (const auto& part :
         experimental::explain(compile({.mask = mask}), in, {.for_backward = true}, "sm_90a").parts) {
      names += part.kernel.substr(0, part.kernel.find(',')) + ";";
    }
    return names;
  };
  CHECK(kernels_for("t[h // 16, q, kv // 64]", {2, 32768, 512}, 32, 2) == "portable gather;Hopper key-major backward;");
  CHECK(kernels_for("t[h, q, kv // 512]", {8, 32768, 64}, 8, 8) == "Hopper key-major;Hopper key-major backward;");
  CHECK(kernels_for("t[q, kv // 8]", {32768, 4096}, 32, 32) == "Hopper forward;Hopper backward;");
}

}  // namespace maskl::test
