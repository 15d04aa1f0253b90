// A program with its shapes, and with its parameters on a device: all that a call needs but q, k and v.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "program.hpp"
#include "report.hpp"

namespace masklc {

struct Sizes {
  std::int64_t batch = 1, heads = 1, kv_heads = 1, q_len = 0, kv_len = 0, head_dim = 128, value_dim = 128;

  Shape q() const { return {batch, heads, q_len, head_dim}; }
  Shape k() const { return {batch, kv_heads, kv_len, head_dim}; }
  Shape v() const { return {batch, kv_heads, kv_len, value_dim}; }
  Shape out() const { return {batch, heads, q_len, value_dim}; }
  Shape lse() const { return {batch, heads, q_len}; }
};

/// Models hold their tensors as [batch, length, heads, dim].
inline Shape tokens_first(const Shape& shape) { return {shape[0], shape[2], shape[1], shape[3]}; }

/// From the flags. Without a default, the lengths must be given.
Sizes sizes_of(const Options& options, std::optional<std::int64_t> default_length = {});

struct Problem {
  Problem(const Options& given, const Sizes& chosen);

  /// The position of a sequence's first query, and of its first key.
  Extent origin(std::int64_t sequence) const;

  const Options& options;
  Program program;
  Sizes sizes;
  Offset q_offset, kv_offset;
};

class Call {
 public:
  /// Without a dtype, it is --dtype, or else bf16 on a GPU and f32 on the CPU.
  Call(const Problem& posed, maskl::Device where, std::optional<maskl::DType> element = {});

  bool on_gpu() const { return device != maskl::Device::cpu(); }
  void synchronize() const;
  maskl::BlockMask block_mask(Extent block) const;
  /// Adds the device, the dtype and the shapes.
  void describe(Report& report) const;

  const Problem& problem;
  maskl::Device device;
  maskl::DType dtype;
  maskl::Inputs inputs;  ///< q, k and v have their shapes, and no data.
  maskl::RunOptions run_options;

 private:
  maskl::Tensor place(const Array& array);
  maskl::Offset place(const Offset& offset);

  std::vector<Resident> residents_;
};

/// Runs `work` on the device that --device names. "auto" takes the GPU if there is one that can do the work, and
/// otherwise says why it takes the CPU.
Report on_device(const Options& options, const std::function<Report(maskl::Device)>& work);

}  // namespace masklc
