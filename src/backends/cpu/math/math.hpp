// The arithmetic of a tile, in the best instruction set that the machine has.
//
// Queries lie across vector lanes, a panel of 16 at a time. So keys and values need no transposing, and softmax needs
// no sums across lanes. A panel is [step][16] floats, where a step is a key or an element of the head dim.
#pragma once

#include <cstdint>
#include <vector>

#include "abi/dropout.h"
#include "compiler/ir/op.hpp"
#include "maskl/tensor.hpp"

namespace maskl::cpu {

inline constexpr int panel_rows = 16;
inline constexpr int tile_panels = 4;
inline constexpr int tile_rows = tile_panels * panel_rows;
inline constexpr int tile_columns = 64;
/// The floats from one panel of scores to the next.
inline constexpr int panel_scores = tile_columns * panel_rows;

/// Bit i says whether row i of a panel keeps a key.
using KeepBits = std::uint16_t;

/// Keys or values as f32, wherever each one lies.
struct Vectors {
  const float* const* each;
  int count;
  int dim;
};

struct Interval {
  std::int32_t least;
  std::int32_t greatest;
};

/// The two matrix products, over some units of queries.
struct Products {
  /// scores = keys x queries
  void (*score)(Vectors keys, const float* queries, int units, float* scores);
  /// out = out x rescale + values x weights
  void (*gather)(Vectors values, const float* weights, const float* rescale, int units, float* out);
};

struct Math {
  const char* name;
  /// A unit is a panel.
  Products by_panel;
  /// For a handful of queries, which would leave most lanes idle. A unit is a row, and `queries` and `out` are
  /// [row][dim]; the scores are still a panel.
  Products by_row;
  /// One step of online softmax on a panel: scores become weights, each row's top score and total weight are brought
  /// up to date, and `rescale` says what that does to earlier weights. `keep` is null when every pair is kept.
  void (*softmax)(float* scores, const KeepBits* keep, int count, float* top, float* total, float* rescale);
  /// Both products and the softmax step between them, for one query whose scores stay as they are.
  void (*attend_row)(Vectors keys, Vectors values, const float* query, const KeepBits* keep, float* top, float* total,
                     float* out);
  /// Where each token's row lies.
  void (*locate)(const float* first, std::int64_t stride, const std::int32_t* tokens, int count, const float** rows);
  Interval (*interval_of)(const std::int32_t* tokens, int count);
  /// Copies one row of any float dtype but f64.
  void (*widen)(const void* data, DType dtype, std::int64_t first, std::int64_t stride, int dim, float* row);
  /// Exp, Exp2, Sigmoid or Tanh of a panel's 16 values, in place and to a few units in the last place.
  void (*approximate)(ir::Op op, float* values);
  /// Zeroes or scales a panel whose queries and keys have those positions.
  void (*drop)(const abi::Dropout& dropout, abi::DropoutKeys head, const int* q, const int* kv, int count,
               float* panel);

  /// Scores become weights, and the gradients of weights become those of scores. Both are 0 for a pair left out.
  void (*softmax_gradient)(float* scores, const KeepBits* keep, int count, const float* lse, const float* baselines,
                           float* gradients);
  /// Multiplies a panel's gradients by slopes. A gradient of 0 stays 0, whatever its slope.
  void (*chain)(const float* slopes, int count, float* gradients);
  float (*dot)(const float* x, const float* y, int dim);
};

/// Those that this machine can run, the best first.
const std::vector<const Math*>& usable_maths();

extern const Math portable_math;
extern const Math avx2_math;
extern const Math avx512_math;

}  // namespace maskl::cpu
