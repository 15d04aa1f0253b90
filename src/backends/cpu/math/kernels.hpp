// The functions of a Math, written once. Whatever they call is private or inlined, so that the linker cannot hand one
// instruction set's code to another.
#pragma once

#include "backends/cpu/math/copies.hpp"
#include "backends/cpu/math/math.hpp"
#include "backends/cpu/math/multiply.hpp"
#include "backends/cpu/math/vector.hpp"

namespace maskl::cpu {
namespace {

struct MultiplyAdd {
  Floats operator()(Floats sum, auto left, Floats right) const { return sum + left * right; }
};

template <int Rows, int Panels>
[[gnu::flatten]] void gather_panels(Vectors values, const float* weights, const float* rescale, int panels,
                                    float* out) {
  const auto value = [=](std::int64_t d, std::int64_t key) -> const float& { return values[key][d]; };
  add_to_panels<MultiplyAdd, Rows, Panels>(value, values.dim, {weights, values.count, panel_scores}, rescale, panels,
                                           out, values.dim * panel_rows);
}

[[gnu::flatten]] inline float dot(const float* x, const float* y, int dim) {
  Floats sums{};
  int d = 0;
  for (; d + width <= dim; d += width) sums += load(x + d) * load(y + d);
  float sum = sum_of(sums);
  for (; d < dim; ++d) sum += x[d] * y[d];
  return sum;
}

/// Four keys at a time, which share the query's loads and the sums across lanes. A key's place changes no bit.
/// Here and below, one key's scores are `Step` floats from the next one's.
template <int Step>
[[gnu::flatten]] void score_rows(Vectors keys, const float* queries, float scale, int rows, float* scores) {
  constexpr int together = 4;
  const int whole = keys.dim / width * width;
  for (int first = 0; first < keys.count; first += together) {
    const float* each[together];
    if (first + together <= keys.count) {
      for (int i = 0; i < together; ++i) each[i] = keys[first + i];
    } else {
      for (int i = 0; i < together; ++i) each[i] = keys[first + i < keys.count ? first + i : first];
    }
    for (int row = 0; row < rows; ++row) {
      const float* query = queries + row * keys.dim;
      Floats sums[together] = {};
#pragma GCC unroll 4
      for (std::int64_t d = 0; d < whole; d += width) {
        for (int i = 0; i < together; ++i) sums[i] += load(query + d) * load(each[i] + d);
      }
      Quad totals = sums_of(sums[0], sums[1], sums[2], sums[3]);
      for (int d = whole; d < keys.dim; ++d) totals += query[d] * Quad{each[0][d], each[1][d], each[2][d], each[3][d]};
      totals *= scale;
      if (Step == 1 && first + together <= keys.count) {
        __builtin_memcpy(scores + first, &totals, sizeof totals);
        continue;
      }
      for (int i = 0; i < together; ++i) {
        if (first + i < keys.count) scores[(first + i) * Step + row] = totals[i];
      }
    }
  }
}

template <int Step>
[[gnu::flatten]] void gather_rows(Vectors values, const float* weights, const float* rescale, int rows, float* out) {
  constexpr int vectors = 4;
  for (int row = 0; row < rows; ++row, ++weights, out += values.dim) {
    int d = 0;
    for (; d + vectors * width <= values.dim; d += vectors * width) {
      Floats sums[vectors] = {};
      for (int key = 0; key < values.count; ++key) {
        for (int v = 0; v < vectors; ++v) sums[v] += weights[key * Step] * load(values[key] + d + v * width);
      }
      for (int v = 0; v < vectors; ++v) store(out + d + v * width, load(out + d + v * width) * rescale[row] + sums[v]);
    }
    for (; d < values.dim; ++d) {
      float sum = 0;
      for (int key = 0; key < values.count; ++key) sum += weights[key * Step] * values[key][d];
      out[d] = out[d] * rescale[row] + sum;
    }
  }
}

/// The scores of the lanes from `first` on, with -inf for those that do not keep their key.
inline Floats kept_scores(const float* scores, KeepBits keep, int first) {
#ifdef __AVX512F__
  return _mm512_mask_loadu_ps(splat(-infinity), keep >> first, scores);
#else
  Ints lane_bits{};
  for (int lane = 0; lane < width; ++lane) lane_bits[lane] = 1 << (first + lane);
  return (lane_bits & keep) != 0 ? load(scores) : splat(-infinity);
#endif
}

/// The greatest of `top` and each score_of(key) that is not NaN. Two chains halve the wait for each comparison.
template <class ScoreOf>
inline Floats top_of(Floats top, int count, ScoreOf score_of) {
  Floats other = top;
  int key = 0;
  for (; key + 2 <= count; key += 2) {
    top = greater_of(score_of(key), top);
    other = greater_of(score_of(key + 1), other);
  }
  return greater_of(other, key < count ? greater_of(score_of(key), top) : top);
}

template <bool is_masked>
inline void softmax_of(float* scores, const KeepBits* keep, int count, float* top, float* total, float* rescale) {
  for (int lane = 0; lane < panel_rows; lane += width, scores += width) {
    const auto score_of = [&](int key) {
      return is_masked ? kept_scores(scores + key * panel_rows, keep[key], lane) : load(scores + key * panel_rows);
    };
    const Floats old_top = load(top + lane);
    const Floats new_top = top_of(old_top, count, score_of);
    // While a row has only seen -inf, any finite base gives it weights of 0.
    const Floats base = new_top == -infinity ? Floats{} : new_top;
    Floats sum{};
    for (int key = 0; key < count; ++key) {
      const Floats weight = weight_of(score_of(key) - base);
      store(scores + key * panel_rows, weight);
      sum += weight;
    }
    const Floats factor = weight_of(old_top - base);
    store(top + lane, new_top);
    store(total + lane, load(total + lane) * factor + sum);
    store(rescale + lane, factor);
  }
}

[[gnu::flatten]] inline void softmax(float* scores, const KeepBits* keep, int count, float* top, float* total,
                                     float* rescale) {
  if (keep == nullptr) return softmax_of<false>(scores, keep, count, top, total, rescale);
  softmax_of<true>(scores, keep, count, top, total, rescale);
}

[[gnu::flatten]] inline void attend_row(Vectors keys, Vectors values, const float* query, float scale, float* top,
                                        float* total, float* out) {
  float row[tile_columns];
  for (int key = 0; key < tile_columns; key += width) store(row + key, splat(-infinity));
  // With a constant dim, the query stays in registers.
  if (keys.dim == 64) {
    score_rows<1>({keys.each, keys.count, 64}, query, scale, 1, row);
  } else if (keys.dim == 128) {
    score_rows<1>({keys.each, keys.count, 128}, query, scale, 1, row);
  } else {
    score_rows<1>(keys, query, scale, 1, row);
  }
  Floats tops = splat(*top);
  for (int key = 0; key < keys.count; key += width) tops = greater_of(load(row + key), tops);
  const float new_top = greatest_of(tops);
  const float base = new_top == -infinity ? 0 : new_top;
  Floats sum{};
  for (int key = 0; key < keys.count; key += width) {
    const Floats weight = weight_of(load(row + key) - base);
    store(row + key, weight);
    sum += weight;
  }
  const float rescale = weight_of(splat(*top - base))[0];
  *top = new_top;
  *total = *total * rescale + sum_of(sum);
  gather_rows<1>(values, row, &rescale, 1, out);
}

inline std::uint64_t places_of_kept(const KeepBits* keep) {
  std::uint8_t flags[tile_columns];
  for (int key = 0; key < tile_columns; ++key) flags[key] = keep[key] != 0 ? 1 : 0;
  std::uint64_t places = 0;
  for (int key = 0; key < tile_columns; key += 8) {
    std::uint64_t eight = 0;
    __builtin_memcpy(&eight, flags + key, sizeof eight);
    // The product's top byte collects the low bit of each byte.
    places |= (eight * 0x0102040810204080U >> 56) << key;
  }
  return places;
}

inline void locate(const RowPlaces& places, const std::int32_t* tokens, const KeepBits* wanted, int count,
                   const void** __restrict rows) {
  const auto [first, stride, limit, absent] = places;
  for (int i = 0; i < count; ++i) {
    const auto token = static_cast<std::uint32_t>(tokens[i]);
    rows[i] = token < limit ? static_cast<const char*>(first) + token * stride : absent;
  }
  for (int i = 0; wanted != nullptr && i < count; ++i) rows[i] = wanted[i] != 0 ? rows[i] : absent;
}

inline Interval interval_of(const std::int32_t* tokens, int count) {
  std::int32_t least = tokens[0];
  std::int32_t greatest = least;
  for (int i = 0; i < count; ++i) {
    least = tokens[i] < least ? tokens[i] : least;
    greatest = tokens[i] > greatest ? tokens[i] : greatest;
  }
  return {least, greatest};
}

[[gnu::flatten]] inline void drop(const abi::Dropout& dropout, abi::DropoutKeys head, const int* q, const int* kv,
                                  int count, float* panel) {
  const abi::u32 threshold = dropout.threshold;
  const float scale = dropout.kept_scale;
  abi::u32 query_words[panel_rows];
  for (int lane = 0; lane < panel_rows; ++lane) query_words[lane] = abi::dropout_query_word(head, q[lane]);
  for (int key = 0; key < count; ++key, panel += panel_rows) {
    const abi::u32 key_word = abi::dropout_key_word(head, kv[key]);
#pragma GCC unroll 1  // Unrolled, it would not be vectorised.
    for (int lane = 0; lane < panel_rows; ++lane) {
      panel[lane] *= abi::dropout_keeps(query_words[lane], key_word, threshold) ? scale : 0;
    }
  }
}

[[gnu::flatten]] inline void softmax_gradient(float* scores, const KeepBits* keep, int count, const float* lse,
                                              const float* baselines, float* gradients) {
  for (int first = 0; first < count * panel_rows; first += width) {
    const Floats score = kept_scores(scores + first, keep[first / panel_rows], first % panel_rows);
    const Floats weight = score == -infinity ? Floats{} : weight_of(score - load(lse + first % panel_rows));
    const Floats gradient = weight * (load(gradients + first) - load(baselines + first % panel_rows));
    store(scores + first, weight);
    store(gradients + first, weight == 0.0F ? Floats{} : gradient);
  }
}

[[gnu::flatten]] inline void chain(const float* slopes, int count, float* gradients) {
  for (int first = 0; first < count * panel_rows; first += width) {
    const Floats gradient = load(gradients + first);
    store(gradients + first, gradient == 0.0F ? gradient : gradient * load(slopes + first));
  }
}

[[gnu::flatten]] inline void approximate(ir::Op op, float* values) {
  for (float* address = values; address < values + panel_rows; address += width) {
    const Floats x = load(address);
    switch (op) {
      case ir::Op::Exp: store(address, exp2_of(x * log2_of_e)); break;
      case ir::Op::Exp2: store(address, exp2_of(x)); break;
      case ir::Op::Sigmoid: store(address, 1.0F / (1.0F + exp2_of(x * -log2_of_e))); break;
      case ir::Op::Tanh: store(address, tanh_of(x)); break;
      default: __builtin_trap();  // Generated code asks for no other.
    }
  }
}

/// The products work on blocks of `Rows` by `Panels`.
template <int Rows, int Panels>
constexpr Math math_with(const char* name) {
  return {name,
          {score_panels<MultiplyAdd, Rows, Panels>, gather_panels<Rows, Panels>},
          {score_rows<panel_rows>, gather_rows<panel_rows>},
          nullptr,
          softmax,
          attend_row,
          places_of_kept,
          locate,
          interval_of,
          widen,
          narrow,
          to_panel,
          from_panel,
          approximate,
          drop,
          softmax_gradient,
          chain,
          dot};
}

}  // namespace
}  // namespace maskl::cpu
