// Scores drawn from every way of indexing a table. Each way reaches a tile, and sends back its gradient, differently.
#include <algorithm>
#include <random>

#include "attention/harness/forced.hpp"
#include "attention/harness/narrow_gradients.hpp"
#include "support/catch.hpp"
#include "support/written.hpp"

namespace maskl::test {
namespace {

enum class Read : std::uint8_t { by_query, by_key, by_distance, tile, gathered, bucketed, by_lattice };
constexpr std::uint64_t classes = 7;

struct Axis {
  std::string index;
  std::int64_t size;
};

/// The seed picks the class of the first read, so that any seven seeds in a row try them all. No index is out of range.
class DrawnScore {
 public:
  DrawnScore(std::uint64_t seed, Arena& arena) : engine_(seed), arena_(arena) {
    const std::int64_t kv_heads = one_of<std::int64_t>({1, 2});
    shape_ = {.q_len = one_of<std::int64_t>({19, 64, 77, 136}),
              .kv_len = one_of<std::int64_t>({72, 128, 141}),
              .batch = one_of<std::int64_t>({1, 2, 3}),
              .heads = 2,
              .kv_heads = kv_heads,
              .dim = one_of<std::int64_t>({32, 64, 128}),
              .dtype = one_of<DType>({DType::bf16, DType::f16, on_gpu() ? DType::bf16 : DType::f32})};
    inputs = arena.inputs(shape_);
    inputs.q_offset = q_offset_ = one_of<std::int64_t>({0, 0, 8, 21});
    inputs.kv_offset = kv_offset_ = one_of<std::int64_t>({0, 0, 0, 3});
    source.mask = one_of<std::string>({"", "kv <= q + 40", "(q + 2 * kv) % 5 != 0"});
    source.score = combined("score", read(static_cast<Read>(seed % classes)));
    kernel = one_of<std::string>({"", "split", "Hopper backward", "portable backward,split", "sweeps"});
    for (std::int64_t more = below(engine_, 3); more > 0; --more) {
      source.score = combined(source.score, read(static_cast<Read>(engine_() % classes)));
    }
  }

  Source source;
  Inputs inputs;
  std::vector<std::string> learned;
  std::string kernel;  ///< To force, where there is such a one.

 private:
  template <class T>
  T one_of(const std::vector<T>& choices) {
    return choices[engine_() % choices.size()];
  }

  /// Each keeps the score about as large as it was, so that the usual bounds on the error hold.
  std::string combined(const std::string& score, const std::string& entry) {
    return one_of<std::string>({score + " + 0.5 * " + entry, score + " - " + entry + " / 2", entry + " + " + score,
                                "(" + score + ") * sigmoid(" + entry + ")",
                                "(" + score + ") * 0.75 + 0.25 * score * tanh(" + entry + ")"});
  }

  Axis query() { return one_of<Axis>({{"q", q_offset_ + shape_.q_len}, {"q - q_offset", shape_.q_len}}); }
  Axis key() { return one_of<Axis>({{"kv", kv_offset_ + shape_.kv_len}, {"kv - kv_offset", shape_.kv_len}}); }
  Axis distance() {
    return one_of<Axis>({{"kv - q + 200", 400},
                         {"200 + q - kv", 400},
                         {"clamp(kv - q, -20, 20) + 20", 41},
                         {"min(abs(q - kv), 90)", 91},
                         {"(q - kv) // 4 % 9", 9}});
  }

  std::vector<Axis> axes_of(Read read) {
    switch (read) {
      case Read::by_query: return {one_of<Axis>({query(), {"q % 11", 11}})};
      case Read::by_key: return {one_of<Axis>({key(), {"kv // 4", 40}})};
      case Read::by_distance: return {distance()};
      case Read::tile:
        // The last has indices that wrap.
        return one_of<std::vector<Axis>>({{query(), key()},
                                          {query(), key()},
                                          {key(), query()},
                                          {{"q - q_offset - 9", shape_.q_len}, {"kv - 70", 144}}});
      case Read::gathered:
        return one_of<std::vector<Axis>>(
            {{{"2 * q + kv", 460}}, {{"(7 * q + 3 * kv) % 31", 31}}, {{"q // 8", 20}, {"kv // 8", 20}}});
      case Read::bucketed:
        if (below(engine_, 3) == 0) return {buckets({query()}), buckets({key()})};
        return {below(engine_, 2) == 0 ? buckets({distance()}) : buckets({query(), key()})};
      case Read::by_lattice:
        return one_of<std::vector<Axis>>(
            {{{"q // 12 - kv // 12 + 14", 29}, {"q % 12 - kv % 12 + 11", 23}},
             {{"q // 32 - kv // 32 + 5", 11}, {"q % 32 - kv % 32 + 31", 63}},
             {{"(q // 7 - kv // 7 + 22) * 13 + q % 7 - kv % 7 + 6", 590}},
             {{"q // 12 - kv // 12", 29}, {"q % 12 - kv % 12 + 11", 23}},
             {{"clamp(q // 12 - kv // 12, -2, 2) + 2", 5}, {"abs(q % 12 - kv % 12)", 12}}});
    }
    return {};
  }

  std::string read(Read kind) {
    const std::int64_t batch = shape_.batch, heads = shape_.heads;
    std::vector<Axis> axes = one_of<std::vector<Axis>>({{},
                                                        {{"h", heads}},
                                                        {{"b", batch}},
                                                        {{"b", batch}, {"h", heads}},
                                                        {{"b", 1}, {"h", heads}},
                                                        {{"b", batch}, {"h", 1}},
                                                        {{"b % 2", 2}, {"h // 2", 1}}});
    const bool is_head_last = !axes.empty() && below(engine_, 5) == 0;
    for (const Axis& axis : axes_of(kind)) axes.insert(axes.end() - (is_head_last ? 1 : 0), axis);
    const DType dtype = one_of<DType>({DType::f32, DType::bf16, DType::f16});
    const std::string name = "t" + std::to_string(inputs.params.size());
    inputs.params.push_back({name, table(dtype, sizes_of(axes))});
    // The first is always learned.
    if (learned.empty() || below(engine_, 4) != 0) learned.push_back(name);
    // A bias that is the same along a row has a gradient of 0, which no relative error describes.
    return kind == Read::by_query ? "(" + indexed(name, axes) + " * (kv % 3 - 1))" : indexed(name, axes);
  }

  Axis buckets(const std::vector<Axis>& axes) {
    constexpr std::int64_t count = 13;
    const std::string name = "buckets" + std::to_string(inputs.params.size());
    const DType dtype = one_of<DType>({DType::u8, DType::i32, DType::i64});
    inputs.params.push_back({name, arena_.uniform(dtype, sizes_of(axes), 0, count - 1)});
    return {indexed(name, axes), count};
  }

  /// Contiguous, cut from rows of a multiple of 8, cut from an odd place, or with its ends' axes swapped.
  Tensor table(DType dtype, Sizes sizes) {
    const int last = static_cast<int>(sizes.size()) - 1;
    const std::int64_t columns = sizes.back(), way = below(engine_, 5);
    if (way == 0) {
      std::swap(sizes.front(), sizes.back());
      return arena_.normal(dtype, sizes).transposed(0, last);
    }
    const std::int64_t skipped = way == 1 ? 1 : 0;
    if (way < 4) sizes.back() = (columns + 8) / 8 * 8;
    return slice(arena_.normal(dtype, sizes), last, skipped, skipped + columns);
  }

  static Sizes sizes_of(const std::vector<Axis>& axes) {
    Sizes sizes(axes.size());
    std::ranges::transform(axes, sizes.begin(), &Axis::size);
    return sizes;
  }

  static std::string indexed(std::string text, const std::vector<Axis>& axes) {
    for (const Axis& axis : axes) text.append(&axis == axes.data() ? "[" : ", ").append(axis.index);
    return text + "]";
  }

  std::mt19937_64 engine_;
  Arena& arena_;
  Shape shape_;
  std::int64_t q_offset_ = 0, kv_offset_ = 0;
};

}  // namespace

TEST_CASE("tables indexed in every way give accurate outputs and gradients", "[random][tables]") {
  for (std::uint64_t seed = 0; seed < seed_count(2 * classes); ++seed) {
    DYNAMIC_SECTION("seed " << seed) {
      Arena arena;
      const DrawnScore drawn(seed, arena);
      const Inputs& in = drawn.inputs;
      CAPTURE(drawn.source.mask, drawn.source.score, name_of(in.q.dtype), in.q.shape, in.k.shape, drawn.kernel);
      const Forced forced(drawn.kernel);
      // Each class has its gradients in both dtypes, in each mode.
      const bool is_even_round = seed / classes % 2 == 0;
      const auto usual_gradients = is_even_round ? poisoned_narrow_gradients : poisoned_gradients;
      const auto ordered_gradients = is_even_round ? poisoned_gradients : poisoned_narrow_gradients;
      const Attention attention = compile(drawn.source);
      const Gradients usual = usual_gradients(arena, in, drawn.learned);
      const Outputs outputs = train(arena, attention, in, usual);
      CHECK(fault_in(outputs, attention, in) == no_fault);
      CHECK(fault_in(usual, outputs, attention, in) == no_fault);

      const Gradients first = ordered_gradients(arena, in, drawn.learned);
      Gradients second = ordered_gradients(arena, in, drawn.learned);
      second.d_out = first.d_out;
      const Outputs again = train(arena, attention, in, first, {.threads = 1, .deterministic = true});
      CHECK(fault_in(first, again, attention, in) == no_fault);
      train(arena, attention, in, second, {.threads = 3, .deterministic = true});
      CHECK(same_bits(first, second));
    }
  }
}

}  // namespace maskl::test
