// A program with its shapes, and with its parameters on a device: all that a call needs but q, k and v.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "program.hpp"
#include "report.hpp"
#include "sizes.hpp"

namespace masklc {

struct Problem {
  Problem(const Options& given, Sizes chosen);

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
  /// Empties the sequences with other numbers of queries, if the inputs give each its own.
  void keep_sequences(std::int64_t fewest_queries, std::int64_t most_queries);
  /// Adds the device, or else the architecture, with the dtype, the shapes and the layout.
  void describe(Report& report, const std::string& arch = {}) const;

  const Problem& problem;
  maskl::Device device;
  maskl::DType dtype, kv_dtype;
  maskl::Inputs inputs;  ///< q, k and v have their shapes, and no data.
  maskl::RunOptions run_options;

 private:
  void lay_out();
  maskl::Tensor place(const Array& array);
  maskl::Offset place(const Offset& offset);

  std::vector<Resident> residents_;
};

/// Runs `work` on the device that --device names. "auto" takes the GPU if there is one that can do the work, and
/// otherwise says why it takes the CPU.
Report on_device(const Options& options, const std::function<Report(maskl::Device)>& work);

}  // namespace masklc
