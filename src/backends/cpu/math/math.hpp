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
  const float* operator[](std::int64_t index) const { return static_cast<const float*>(each[index]); }

  const void* const* each;
  int count;
  int dim;
};

/// How each row of a tensor is stored, in any float dtype but f64.
struct RowFormat {
  DType dtype;
  std::int64_t stride;
  int dim;
};

/// Where the rows of one sequence and head lie.
struct RowPlaces {
  const void* first;
  std::int64_t stride;  ///< In bytes.
  std::uint32_t count;
  const void* absent;  ///< Stands for any other row.
};

struct Interval {
  std::int32_t least;
  std::int32_t greatest;
};

/// The two matrix products, over some units of queries.
struct Products {
  /// scores = keys x queries x scale
  void (*score)(Vectors keys, const float* queries, float scale, int units, float* scores);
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
  /// As by_panel, where the machine is quicker with bf16; else null. Each float of a key, a value or a query stands for
  /// two neighbouring elements in bf16, and `dim` counts those pairs. Weights are rounded to bf16, as on a GPU.
  const Products* by_pairs;
  /// One step of online softmax on a panel: scores become weights, each row's top score and total weight are brought
  /// up to date, and `rescale` says what that does to earlier weights. `keep` is null when every pair is kept.
  void (*softmax)(float* scores, const KeepBits* keep, int count, float* top, float* total, float* rescale);
  /// Both products and the softmax step between them, for one query that keeps all the keys and has no score.
  void (*attend_row)(Vectors keys, Vectors values, const float* query, float scale, float* top, float* total,
                     float* out);
  /// A bit for each of tile_columns keys that some row keeps.
  std::uint64_t (*places_of_kept)(const KeepBits* keep);
  /// Where each token's row lies. One that is not `wanted` is absent, unless that is null.
  void (*locate)(const RowPlaces& places, const std::int32_t* tokens, const KeepBits* wanted, int count,
                 const void** rows);
  Interval (*interval_of)(const std::int32_t* tokens, int count);
  /// Copies each row that is not null to its place in `rows`, which is [count][dim].
  void (*widen)(const void* const* each, int count, RowFormat format, float* rows);
  /// Stores row x factor, in a dtype of 16 or 32 bits.
  void (*narrow)(const float* row, float factor, RowFormat format, void* stored);
  /// Lays rows across a panel's lanes, bit for bit. Those left over get zeros.
  void (*to_panel)(Vectors rows, float* panel);
  /// Turns a panel of `steps` steps into [lane][step].
  void (*from_panel)(const float* panel, int steps, float* rows);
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
extern const Products avx512_bf16_products;

}  // namespace maskl::cpu
