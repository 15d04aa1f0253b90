// Runs attention on the tested device, and judges it by the float64 reference. Every tensor here is on the host.
#pragma once

#include <functional>
#include <string>

#include "attention/harness/arena.hpp"

namespace maskl::test {

/// By the dtype of q.
inline double accuracy_bound(DType dtype) {
  if (dtype == DType::e4m3) return 4e-2;
  return dtype == DType::bf16 ? 4e-3 : (dtype == DType::f16 ? 6e-4 : 1e-5);
}

/// The rows of one sequence and head. `starts` is given for a packed tensor.
Tensor rows_of(const Tensor& tensor, const std::optional<Tensor>& starts, std::int64_t b, std::int64_t h);

/// Contiguous outputs, full of NaN.
Outputs poisoned_outputs(Arena& arena, const Inputs& inputs);

/// Plans and runs, into poisoned outputs.
Outputs run(Arena& arena, const Attention& attention, const Inputs& inputs, const RunOptions& options = {});

/// Empty if the outputs are right; otherwise the first fault. Rows in use must be within the accuracy bound, which
/// large problems check on a sample of rows. Empty rows must be exactly 0, and rows out of use still poisoned.
std::string fault_in(const Outputs& outputs, const Attention& attention, const Inputs& inputs);

inline std::string fault_of(Arena& arena, const Attention& attention, const Inputs& inputs) {
  return fault_in(run(arena, attention, inputs), attention, inputs);
}

bool same_bits(const Outputs& first, const Outputs& second);

/// Whether to keep a pair, by row and column.
using Oracle = std::function<bool(std::int64_t b, std::int64_t h, std::int64_t row, std::int64_t column)>;

/// Empty if every block is what trying its pairs gives. `q_lens` and `kv_lens` have an entry for each sequence.
std::string fault_in(const BlockMask& mask, const BlockMaskOptions& options, std::int64_t heads, const Sizes& q_lens,
                     const Sizes& kv_lens, const Oracle& keeps);

}  // namespace maskl::test
