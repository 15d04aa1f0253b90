// Random inputs, and how far a result lies from float64.
#pragma once

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <span>
#include <vector>

#include "memory.hpp"

namespace example {

inline constexpr double accuracy_bound = 4e-3;

/// N(0, 1), in runs copied from a small random block: fresh samples would take far longer than the attention.
class Noise {
 public:
  Noise() : block_(1 << 18) {
    std::normal_distribution<float> normal;
    std::vector<float> samples(block_.size());
    for (float& sample : samples) sample = normal(random_);
    maskl::experimental::convert(samples.data(), DType::f32, block_.data(), DType::bf16, std::ssize(samples));
  }

  void fill(std::span<Bf16> values) {
    constexpr std::size_t run = 4096;
    for (std::size_t done = 0; done < values.size(); done += run) {
      std::copy_n(&block_[random_() % (block_.size() - run)], std::min(run, values.size() - done), &values[done]);
    }
  }

  std::vector<Bf16> values(std::size_t count) {
    std::vector<Bf16> made(count);
    fill(made);
    return made;
  }

 private:
  std::mt19937 random_;
  std::vector<Bf16> block_;
};

inline std::vector<std::int32_t> shuffled_pages(std::int64_t count) {
  std::vector<std::int32_t> pages(count);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937());
  return pages;
}

/// The relative L2 error of one row of a sequence, over up to four heads. It is infinite for a NaN, and for anything
/// but 0 where no key is kept. All tensors are the host's.
inline double row_error(const maskl::Attention& attention, const maskl::Inputs& inputs, const Tensor& out,
                        std::int64_t b, std::int64_t row) {
  const std::int64_t heads = out.shape[1];
  const std::int64_t step = (heads + 3) / 4;
  std::vector<maskl::experimental::RowIndex> rows;
  for (std::int64_t h = (b + row) % step; h < heads; h += step) rows.push_back({b, h, row});
  const auto wanted = maskl::experimental::reference(attention, inputs, rows);

  const std::int64_t start =
      inputs.cu_seqlens_q ? (static_cast<const std::int32_t*>(inputs.cu_seqlens_q->data)[b] + row) * out.strides[0]
                          : b * out.strides[0] + row * out.strides[2];
  double error = 0, norm = 0;
  std::vector<double> got(wanted.front().out.size());
  for (std::size_t i = 0; i < rows.size(); ++i) {
    const Bf16* stored = static_cast<const Bf16*>(out.data) + start + rows[i].h * out.strides[1];
    maskl::experimental::convert(stored, DType::bf16, got.data(), DType::f64, std::ssize(got));
    for (std::size_t d = 0; d < got.size(); ++d) {
      error += std::pow(got[d] - wanted[i].out[d], 2);
      norm += std::pow(wanted[i].out[d], 2);
    }
  }
  if (std::isnan(error)) return INFINITY;
  return error == 0 ? 0 : std::sqrt(error / norm);
}

}  // namespace example
