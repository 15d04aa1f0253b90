// What masklc and the Python package use to look inside. These names may change in any release.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "maskl/maskl.hpp"

namespace maskl::experimental {

struct Description {
  std::string mask{};   ///< Simplified, as MaskL text.
  std::string score{};  ///< Empty without a score.
  std::vector<Parameter> parameters{};
  std::vector<std::string> rewrites{};  ///< One line for each rule that the simplifier applied.
  std::vector<std::string> unproved{};  ///< In words, each part of the mask that defeats the prover.
};

/// Parameters that `types` leaves out get the type that their use suggests.
MASKL_API Description describe(const Attention& attention, const std::vector<ParamType>& types = {});

/// The built-in names that the text reads as it is written, such as "b" and "q_len".
MASKL_API std::vector<std::string> variables(const Attention& attention);

/// Refuses what block_mask() would by the shapes and host scalars alone. It reads no tensor, and compiles nothing.
MASKL_API void check_inputs(const Attention& attention, const Inputs& inputs);

enum class Format : std::uint8_t { ir, cuda, ptx, cubin, llvm };

struct EmitOptions {
  Format format = Format::cuda;
  Signature signature{};           ///< Its device is ignored, and its parameters may be incomplete.
  std::string kernel = "forward";  ///< As `masklc emit --kernel` names them.
  std::string arch = "sm_90a";
};

/// Generated code, as text or bytes. Needs no GPU; ptx and cubin need NVRTC.
MASKL_API std::string emit(const Attention& attention, const EmitOptions& options);

/// One query's result in float64, from the plain interpreter on the program as written.
struct ReferenceRow {
  std::vector<double> out{};
  double lse = 0;
};
struct RowIndex {
  std::int64_t b = 0, h = 0, row = 0;
};
/// The inputs are host tensors.
MASKL_API std::vector<ReferenceRow> reference(const Attention& attention, const Inputs& inputs,
                                              const std::vector<RowIndex>& rows);

/// Gradients in float64, each row-major in the shape of its input.
struct ReferenceGradients {
  std::vector<double> dq{}, dk{}, dv{}, d_sinks{};
  std::vector<std::vector<double>> d_params{};  ///< In the order asked for.
};
/// Takes the host arguments of a backward call, and writes to none. Rows whose gradients are all 0 cost no time.
MASKL_API ReferenceGradients reference_gradients(const Attention& attention, const Inputs& inputs,
                                                 const Outputs& outputs, const Gradients& gradients);

/// Converts contiguous floats in host memory. Narrowing goes through f32.
MASKL_API void convert(const void* from, DType from_dtype, void* to, DType to_dtype, std::int64_t count);

/// What this process has done so far.
struct Counters {
  std::int64_t compilations = 0;  ///< By NVRTC or LLVM.
  std::int64_t disk_hits = 0;
};
MASKL_API Counters counters();

struct CacheInfo {
  std::string directory{};
  std::int64_t entries = 0;
  std::int64_t bytes = 0;
  std::int64_t ignored = 0;  ///< Entries that are never read, because another user could have written them.
  std::string obstacle{};    ///< Why nothing can be written there, or empty.
};
MASKL_API CacheInfo cache_info();
/// Empties the disk cache, and returns what it held.
MASKL_API CacheInfo clear_cache();

/// One thing that MaskL can use: what was found, or else what is missing and how to get it.
struct Finding {
  bool found = false;
  std::string detail{};
};
struct Environment {
  Finding cpu{}, nvrtc{}, driver{};
  Finding gpu{};  ///< Found when attention can run on GPU 0.
};
MASKL_API Environment environment();

/// In words, the kernels and tile sizes that an architecture such as "sm_86" gets, or if that is empty GPU 0.
MASKL_API std::vector<std::string> explain_tiles(const std::string& arch = {});

/// Names a folder in which to look for NVRTC before the usual places.
MASKL_API void add_nvrtc_directory(const std::string& directory);

/// Memory on a GPU, for programs that link no CUDA library. Copies are synchronous.
class MASKL_API DeviceBuffer {
 public:
  DeviceBuffer(Device device, std::size_t bytes);
  void* data() const { return data_.get(); }
  std::size_t bytes() const { return bytes_; }
  void upload(const void* host);
  void download(void* host) const;

 private:
  Device device_;
  std::size_t bytes_;
  std::shared_ptr<void> data_;
};

MASKL_API void synchronize(Device device);

/// Device milliseconds for each call, which queues its work on the default stream: the median of five interleaved
/// bursts of five calls, each burst queued behind a rest and each call after an L2 flush.
MASKL_API std::vector<double> time_on_gpu(Device device, const std::vector<std::function<void()>>& calls);

}  // namespace maskl::experimental
