// The functions of a Math, written once. Whatever they call is private or inlined, so that the linker cannot hand one
// instruction set's code to another.
#pragma once

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "backends/cpu/math/math.hpp"
#include "backends/cpu/math/vector.hpp"
#include "core/floats.hpp"

namespace maskl::cpu {
namespace {

inline constexpr int vectors_per_panel = panel_rows / width;

/// left x right, for rows `first` to `end` of left and `Panels` panels of right. The sums of a block of `Rows` rows
/// stay in registers until finish(row, panel, lane, sum) gets them.
template <int Rows, int Panels, class Left, class Finish>
inline void multiply(Left left, int first, int end, const float* right, int depth, int right_stride, Finish finish) {
  constexpr int vectors = Panels * vectors_per_panel;
  for (; first + Rows <= end; first += Rows) {
    Floats sums[Rows][vectors] = {};
#pragma GCC unroll 4
    for (std::int64_t step = 0; step < depth; ++step) {
#pragma GCC unroll 16
      for (int row = 0; row < Rows; ++row) {
        const Floats factor = splat(left(std::int64_t{first} + row, step));
#pragma GCC unroll 16
        for (int v = 0; v < vectors; ++v) {
          sums[row][v] += factor * load(right + v / vectors_per_panel * right_stride + step * panel_rows +
                                        v % vectors_per_panel * width);
        }
      }
    }
#pragma GCC unroll 16
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 16
      for (int v = 0; v < vectors; ++v)
        finish(first + row, v / vectors_per_panel, v % vectors_per_panel * width, sums[row][v]);
    }
  }
  if constexpr (Rows > 1)
    multiply<(Rows > 4 ? 4 : Rows / 2), Panels>(left, first, end, right, depth, right_stride, finish);
}

template <int Rows, int Panels>
[[gnu::flatten]] void score_panels(Vectors keys, const float* queries, int panels, float* scores) {
  const int stride = keys.dim * panel_rows;
  for (; panels >= Panels; panels -= Panels, queries += Panels * stride, scores += Panels * panel_scores) {
    multiply<Rows, Panels>([=](std::int64_t key, std::int64_t d) { return keys.each[key][d]; }, 0, keys.count, queries,
                           keys.dim, stride,
                           [=](int key, int panel, int lane, Floats sum) {
                             store(scores + panel * panel_scores + key * panel_rows + lane, sum);
                           });
  }
  if constexpr (Panels > 1) score_panels<8, 1>(keys, queries, panels, scores);
}

template <int Rows, int Panels>
[[gnu::flatten]] void gather_panels(Vectors values, const float* weights, const float* rescale, int panels,
                                    float* out) {
  const int stride = values.dim * panel_rows;
  for (; panels >= Panels;
       panels -= Panels, weights += Panels * panel_scores, rescale += Panels * panel_rows, out += Panels * stride) {
    multiply<Rows, Panels>([=](std::int64_t d, std::int64_t key) { return values.each[key][d]; }, 0, values.dim,
                           weights, values.count, panel_scores,
                           [=](int d, int panel, int lane, Floats sum) {
                             float* target = out + panel * stride + d * panel_rows + lane;
                             store(target, load(target) * load(rescale + panel * panel_rows + lane) + sum);
                           });
  }
  if constexpr (Panels > 1) gather_panels<8, 1>(values, weights, rescale, panels, out);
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
[[gnu::flatten]] void score_rows(Vectors keys, const float* queries, int rows, float* scores) {
  constexpr int together = 4;
  const int whole = keys.dim / width * width;
  for (int first = 0; first < keys.count; first += together) {
    const float* each[together];
    if (first + together <= keys.count) {
      for (int i = 0; i < together; ++i) each[i] = keys.each[first + i];
    } else {
      for (int i = 0; i < together; ++i) each[i] = keys.each[first + i < keys.count ? first + i : first];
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
        for (int v = 0; v < vectors; ++v) sums[v] += weights[key * Step] * load(values.each[key] + d + v * width);
      }
      for (int v = 0; v < vectors; ++v) store(out + d + v * width, load(out + d + v * width) * rescale[row] + sums[v]);
    }
    for (; d < values.dim; ++d) {
      float sum = 0;
      for (int key = 0; key < values.count; ++key) sum += weights[key * Step] * values.each[key][d];
      out[d] = out[d] * rescale[row] + sum;
    }
  }
}

inline void drop_masked(float* scores, const KeepBits* keep, int count) {
  for (int first = 0; first < panel_rows; first += width) {
    Ints lane_bits{};
    for (int lane = 0; lane < width; ++lane) lane_bits[lane] = 1 << (first + lane);
    for (int key = 0; key < count; ++key) {
      float* score = scores + key * panel_rows + first;
      store(score, (lane_bits & keep[key]) != 0 ? load(score) : splat(-infinity));
    }
  }
}

[[gnu::flatten]] inline void softmax(float* scores, const KeepBits* keep, int count, float* top, float* total,
                                     float* rescale) {
  if (keep != nullptr) drop_masked(scores, keep, count);
  float* const end = scores + count * panel_rows;
  for (int lane = 0; lane < panel_rows; lane += width) {
    const Floats old_top = load(top + lane);
    Floats new_top = old_top;
    for (const float* step = scores; step < end; step += panel_rows) {
      const Floats score = load(step + lane);
      new_top = score > new_top ? score : new_top;
    }
    // While a row has only seen -inf, any finite base gives it weights of 0.
    const Floats base = new_top == -infinity ? Floats{} : new_top;
    Floats sum{};
    for (float* step = scores; step < end; step += panel_rows) {
      const Floats weight = weight_of(load(step + lane) - base);
      store(step + lane, weight);
      sum += weight;
    }
    const Floats factor = weight_of(old_top - base);
    store(top + lane, new_top);
    store(total + lane, load(total + lane) * factor + sum);
    store(rescale + lane, factor);
  }
}

[[gnu::flatten]] inline void attend_row(Vectors keys, Vectors values, const float* query, const KeepBits* keep,
                                        float* top, float* total, float* out) {
  float row[tile_columns];
  for (int key = 0; key < tile_columns; key += width) store(row + key, splat(-infinity));
  // With a constant dim, the query stays in registers.
  if (keys.dim == 64) {
    score_rows<1>({keys.each, keys.count, 64}, query, 1, row);
  } else if (keys.dim == 128) {
    score_rows<1>({keys.each, keys.count, 128}, query, 1, row);
  } else {
    score_rows<1>(keys, query, 1, row);
  }
  if (keep != nullptr) {
    for (int key = 0; key < keys.count; ++key) row[key] = keep[key] != 0 ? row[key] : -infinity;
  }
  Floats tops = splat(*top);
  for (int key = 0; key < keys.count; key += width) tops = load(row + key) > tops ? load(row + key) : tops;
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

inline void locate(const float* first, std::int64_t stride, const std::int32_t* tokens, int count, const float** rows) {
  for (int i = 0; i < count; ++i) rows[i] = first + tokens[i] * stride;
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
  drop_masked(scores, keep, count);
  for (int first = 0; first < count * panel_rows; first += width) {
    const Floats score = load(scores + first);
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

template <DType dtype>
inline void widen_as(const void* data, std::int64_t first, std::int64_t stride, int dim, float* __restrict row) {
  int d = 0;
#ifdef __F16C__
  for (; dtype == DType::f16 && stride == 1 && d + 8 <= dim; d += 8) {
    const auto* halves = reinterpret_cast<const __m128i_u*>(static_cast<const std::uint16_t*>(data) + first + d);
    _mm256_storeu_ps(row + d, _mm256_cvtph_ps(_mm_loadu_si128(halves)));
  }
#endif
  if (stride == 1) {
    for (; d < dim; ++d) row[d] = load_float(data, dtype, first + d);
  }
  for (; d < dim; ++d) row[d] = load_float(data, dtype, first + d * stride);
}

[[gnu::flatten]] inline void widen(const void* data, DType dtype, std::int64_t first, std::int64_t stride, int dim,
                                   float* row) {
  switch (dtype) {
    case DType::f16: return widen_as<DType::f16>(data, first, stride, dim, row);
    case DType::bf16: return widen_as<DType::bf16>(data, first, stride, dim, row);
    case DType::e4m3: return widen_as<DType::e4m3>(data, first, stride, dim, row);
    case DType::e5m2: return widen_as<DType::e5m2>(data, first, stride, dim, row);
    case DType::f32: return widen_as<DType::f32>(data, first, stride, dim, row);
    case DType::boolean:
    case DType::u8:
    case DType::i8:
    case DType::i16:
    case DType::i32:
    case DType::i64:
    case DType::f64: __builtin_trap();  // The API refuses them as q, k and v.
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
          {score_panels<Rows, Panels>, gather_panels<Rows, Panels>},
          {score_rows<panel_rows>, gather_rows<panel_rows>},
          softmax,
          attend_row,
          locate,
          interval_of,
          widen,
          approximate,
          drop,
          softmax_gradient,
          chain,
          dot};
}

}  // namespace
}  // namespace maskl::cpu
