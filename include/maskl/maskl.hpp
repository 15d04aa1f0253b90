// MaskL compiles an attention mask, written as a string, into an attention kernel.
//
//   auto attention = maskl::compile({.mask = "q>=kv && doc[q]==doc[kv]"});
//   maskl::Inputs in{.q = q, .k = k, .v = v, .params = {{"doc", doc}}};
//   attention.forward(in, {.out = out}, {.stream = stream});        // plans, then runs
//
//   auto plan = attention.plan(in, {.stream = stream});             // or plan once a step...
//   attention.forward(plan, in, {.out = out}, {.stream = stream});  // ...and run it for every layer
//
// Host tensors run on the CPU and return when done. CUDA tensors are queued on the stream, without synchronising.
// Every failure is a maskl::Error. Option structs grow at their end, so initialise them by name.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "maskl/error.hpp"
#include "maskl/export.h"
#include "maskl/tensor.hpp"

namespace maskl {

/// A value for a name that the mask or the score uses.
struct Param {
  std::string name{};
  Value value{};
};
using Params = std::vector<Param>;

struct Source {
  std::string mask{};   ///< Empty keeps every pair.
  std::string score{};  ///< Empty leaves the scaled logit as it is.
  Params constants{};   ///< Host scalars to bake into the kernels. Calls do not bind them again.
};

/// What a call reads. The views own nothing, and must stay valid until the queued work has run.
struct Inputs {
  /// [batch, heads, length, dim] with any strides. Query head h reads key head h / (heads / kv_heads).
  /// Packed: [tokens, heads, dim]. Paged k and v: [pages, kv_heads, page size, dim].
  Tensor q{}, k{}, v{};
  Params params{};
  std::optional<float> scale{};  ///< 1 / sqrt(dim) unless given.
  Offset q_offset{};             ///< The position of each sequence's first query.
  Offset kv_offset{};            ///< The position of each sequence's first key.

  /// Contiguous i32 [batch + 1], for packed tensors: sequence b is tokens cu_seqlens[b] to cu_seqlens[b + 1].
  std::optional<Tensor> cu_seqlens_q{}, cu_seqlens_kv{};
  /// Contiguous i32 [batch]: how many of each sequence's rows are in use. Outputs past them are left as they are.
  std::optional<Tensor> q_lens{}, kv_lens{};
  /// Upper bounds on the lengths that those tensors give, which keep plans small. A longer sequence is a fault.
  std::optional<std::int64_t> max_q_len{}, max_kv_len{};
  /// i32 [batch, pages per sequence]: the pages of k and v that hold each sequence. Needs kv_lens.
  std::optional<Tensor> page_table{};
  /// What 8-bit keys and values are multiplied by: a number, or an f32 tensor that broadcasts to [batch, kv_heads].
  std::optional<Value> k_scale{}, v_scale{};
  /// f16, bf16, f32 or f64 [heads]: one more logit in each row's softmax, which carries no value.
  std::optional<Tensor> sinks{};
  /// The probability, below 1, of dropping a weight after softmax. The others grow by 1 / (1 - dropout); lse ignores
  /// it.
  float dropout = 0;
  /// With b, h, q and kv, decides which pairs are dropped, alike on every device: an int, or a 0-d i64 tensor.
  /// Without one, forward() draws its own, so backward() and a captured graph need one.
  std::optional<Value> seed{};
  /// As k_scale, for e4m3 queries. With those, Hopper multiplies in e4m3, which is faster and less accurate.
  std::optional<Value> q_scale{};
  /// MLA: the rest of each query, where it lies apart. q's dims and then these make up k's. Forward only.
  std::optional<Tensor> q_tail{};
};

struct Outputs {
  Tensor out{};  ///< Shaped like q, with v's dim and the output_dtype() of q's.
  /// Natural log of each row's sum of exponentials: f32, shaped like q without its last axis.
  std::optional<Tensor> lse{};
};

/// The gradients of a loss. backward() reads the first two and overwrites the rest, with zeros for rows not in use.
struct Gradients {
  Tensor d_out{};  ///< Each has the shape and dtype of what it is the gradient of, and any strides.
  std::optional<Tensor> d_lse{};
  Tensor dq{}, dk{}, dv{};
  /// For those float parameters of the score that want one, and for the sinks: contiguous f32 tensors of their shapes.
  /// A parameter in f16 or bf16 may have its gradient in that dtype instead.
  Params d_params{};
  std::optional<Tensor> d_sinks{};
};

/// A CUstream or cudaStream_t. Null is the default stream. The CPU ignores it.
using Stream = void*;

/// Memory that the caller owns, on the tensors' device, aligned to 256 bytes. Its contents need no set-up.
struct Workspace {
  void* data = nullptr;
  std::size_t bytes = 0;
};

/// Where memory comes from when no Workspace is given. Both calls are stream-ordered: work queued on `stream` before
/// `release` may still be using the block.
class MASKL_API Allocator {
 public:
  virtual ~Allocator() = default;
  /// A block aligned to 256 bytes, or null if there is no room.
  virtual void* allocate(std::size_t bytes, Device device, Stream stream) = 0;
  virtual void release(void* data, std::size_t bytes, Device device, Stream stream) noexcept = 0;
};

namespace detail {
struct Access;
struct AttentionState;
struct PlanState;
struct StatusState;
}  // namespace detail

/// Where a GPU reports a fault: bad lengths, offsets, pages or reads, or a stale plan. Only the device can see those,
/// so the call has returned by then, and the affected rows are NaN. On the CPU the call itself fails instead.
/// Copies are handles to the same status, which threads may share.
class MASKL_API Status {
 public:
  /// With `raised_by_calls`, each call that reports here polls first.
  explicit Status(bool raised_by_calls = true);

  /// Throws the latest fault that has been reported, once. It does not wait.
  void poll() const;
  /// Waits for the GPUs that may report here, then polls.
  void check() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::StatusState> state_;
};

struct RunOptions {
  Stream stream = nullptr;
  /// For plan(), the plan's home for its whole life. For forward() and backward(), scratch space for that call.
  Workspace workspace{};
  std::shared_ptr<Allocator> allocator{};  ///< By default, the driver's stream-ordered pool or the heap.
  /// Fails at once on the first parameter read that affects a result and is out of range or counts from the end, and
  /// names its pair. It synchronises and visits every pair, so it is for debugging.
  bool check_reads = false;
  /// Makes each sequence's result bitwise independent of the rest of its batch. A plan keeps the choice it was made
  /// with.
  bool batch_invariant = false;
  int threads = 0;  ///< CPU threads; 0 follows OMP_NUM_THREADS, or uses every core that the process may.
  /// For plan(): the plan also serves backward().
  bool for_backward = false;
  /// For backward() on a GPU: bitwise repeatable, at some cost in speed. Everything else always is.
  bool deterministic = false;
  /// A parameter read that is out of range gives 0, instead of being a fault.
  bool trust_reads = false;
  /// For forward(): rows that belong to no sequence get the output 0 and the LSE -inf, instead of being left alone.
  bool clear_unused = false;
  /// Stands in for the Attention's own. A plan keeps the one that it was made with.
  std::optional<Status> status{};
};

struct ParamType {
  std::string name{};
  DType dtype = DType::i64;  ///< A host scalar is boolean, i64 or f32, which stands for any float.
  int rank = 0;
  bool is_tensor = false;  ///< Tells a 0-d tensor from a host scalar.
  /// The size of the last axis. Only a sum, any, all, min, max or dot over the rows needs it, so == leaves it out.
  std::optional<std::int64_t> row_length{};

  bool operator==(const ParamType& other) const {
    return name == other.name && dtype == other.dtype && rank == other.rank && is_tensor == other.is_tensor;
  }
};

/// Everything that machine code depends on, besides the Source. Lengths, strides and values are not part of it.
struct Signature {
  Device device{};
  DType dtype = DType::bf16;
  int head_dim = 128;
  int value_dim = 0;                ///< 0 means head_dim.
  std::optional<DType> kv_dtype{};  ///< dtype unless given.
  bool paged = false;
  std::vector<ParamType> params{};
  bool dropout = false;
  bool backward = false;                ///< Adds the backward kernels to the forward ones.
  std::vector<std::string> d_params{};  ///< The parameters whose gradients backward computes.

  bool operator==(const Signature&) const = default;
};

MASKL_API Signature signature_of(const Inputs& inputs);

enum class Block : std::uint8_t { empty = 0, partial = 1, full = 2 };

struct BlockMaskOptions {
  std::int64_t block_rows = 128;
  std::int64_t block_columns = 128;
  Stream stream = nullptr;
  bool check_reads = false;
  int threads = 0;
  bool trust_reads = false;
};

/// An exact block mask in host memory, judged on the pairs that are in range.
struct BlockMask {
  std::int64_t batch = 0;  ///< 1 if every sequence has the same mask.
  std::int64_t heads = 0;  ///< 1 if every head has the same mask.
  std::int64_t rows = 0;
  std::int64_t columns = 0;
  std::vector<Block> blocks{};  ///< [batch, heads, rows, columns]
  std::int64_t evaluated = 0;   ///< How many of them no proof decided, so that their pairs were tried.

  Block at(std::int64_t b, std::int64_t h, std::int64_t row, std::int64_t column) const {
    const std::int64_t plane = (batch == 1 ? 0 : b) * heads + (heads == 1 ? 0 : h);
    return blocks[static_cast<std::size_t>((plane * rows + row) * columns + column)];
  }
};

/// Which tiles to visit, and in what order, for given shapes, offsets and mask parameters. Running never writes to a
/// plan, so threads and streams may share one. Copies are handles to the same plan, and dropping the last one with
/// work in flight is safe.
class MASKL_API Plan {
 public:
  /// Builds the plan again in place, after the contents of its tensors changed. A CUDA graph can capture this.
  void update(const RunOptions& options = {});
  /// The same for inputs of the same shapes and types, with other addresses or host scalars.
  void update(const Inputs& inputs, const RunOptions& options = {});

  /// The mask that the plan's tensors describe now. Synchronises the stream.
  BlockMask block_mask(const BlockMaskOptions& options = {}) const;

  /// Where the calls that use this plan report their faults.
  const Status& status() const;
  void check() const { status().check(); }

 private:
  friend struct detail::Access;
  explicit Plan(std::shared_ptr<detail::PlanState> state) : state_(std::move(state)) {}
  std::shared_ptr<detail::PlanState> state_;
};

/// A name that a call must bind.
struct Parameter {
  ParamType type{};  ///< As its use suggests; what is bound decides.
  bool in_mask = false;
  bool in_score = false;
};

/// A checked mask and score. Immutable, cheap to copy and safe to share between threads.
class MASKL_API Attention {
 public:
  const Source& source() const;
  const std::vector<Parameter>& parameters() const;

  /// Compiles and loads the signature's kernels now. Otherwise their first use does. It may run on another thread, as
  /// under std::async, and holds up only the calls that need the same kernels.
  void prepare(const Signature& signature) const;
  /// Whether that has been done. It does not wait for a compiler.
  bool is_prepared(const Signature& signature) const;

  /// Reads the shapes and types of q, k and v, never their data, which may be null.
  Plan plan(const Inputs& inputs, const RunOptions& options = {}) const;

  void forward(const Plan& plan, const Inputs& inputs, const Outputs& outputs, const RunOptions& options = {}) const;
  void forward(const Inputs& inputs, const Outputs& outputs, const RunOptions& options = {}) const;

  /// Takes the inputs and the outputs, lse included, of a forward call. Paged and 8-bit inputs have no backward.
  void backward(const Plan& plan, const Inputs& inputs, const Outputs& outputs, const Gradients& gradients,
                const RunOptions& options = {}) const;
  void backward(const Inputs& inputs, const Outputs& outputs, const Gradients& gradients,
                const RunOptions& options = {}) const;

  /// The Workspace that plan() needs, and the one that forward() needs with a plan. Without a plan it needs their sum.
  std::size_t plan_bytes(const Inputs& inputs, const RunOptions& options = {}) const;
  std::size_t workspace_bytes(const Inputs& inputs, const RunOptions& options = {}) const;
  /// The same for backward(), whose plan is for_backward. Of the gradients it reads only the names in d_params.
  std::size_t backward_workspace_bytes(const Inputs& inputs, const Gradients& gradients,
                                       const RunOptions& options = {}) const;

  /// Needs only the shapes of q and k, and the mask's parameters. Synchronises the stream.
  BlockMask block_mask(const Inputs& inputs, const BlockMaskOptions& options = {}) const;

  /// Where its calls report their faults.
  const Status& status() const;
  void check() const { status().check(); }

 private:
  friend struct detail::Access;
  explicit Attention(std::shared_ptr<const detail::AttentionState> state) : state_(std::move(state)) {}
  std::shared_ptr<const detail::AttentionState> state_;
};

/// Parses and checks. No machine code is made until a Signature is known.
MASKL_API Attention compile(const Source& source);

/// From attention over two disjoint sets of keys, makes the attention over their union. Both parts need their lse, and
/// a row whose lse is -inf adds nothing, whatever it holds. Each out is f16, bf16 or f32, with any strides. `merged`
/// may be either part. Of the options, only the stream applies.
MASKL_API void merge(const Outputs& first, const Outputs& second, const Outputs& merged,
                     const RunOptions& options = {});

struct ExportOptions {
  /// The GPUs to compile for, such as "sm_80". Kernels run on exactly their own. Empty means sm_90a, which is Hopper.
  std::vector<std::string> archs{};
};

/// The bytes of a bundle: the source, the signatures and their GPU kernels, which every later release can load. It
/// needs NVRTC but no GPU, and ignores the signatures' devices.
MASKL_API std::string export_bundle(const Attention& attention, const std::vector<Signature>& signatures,
                                    const ExportOptions& options = {});

struct LoadOptions {
  /// Whether to compile kernels that the bundle lacks, or holds from another release. If not, needing one is an error.
  bool allow_compiling = true;
};

struct Bundle {
  Attention attention;
  std::vector<Signature> signatures{};  ///< On GPU 0.
};

/// The bundled kernels run without NVRTC. They are machine code, so load only bundles that you trust.
MASKL_API Bundle load_bundle(std::string_view bytes, const LoadOptions& options = {});

/// The release, as "major.minor.patch".
MASKL_API const char* version();

}  // namespace maskl
