// Tests build their inputs on the host. An arena owns that memory, and its twin on the tested device.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "maskl/experimental.hpp"

namespace maskl::test {

using Sizes = std::vector<std::int64_t>;

/// Each test program defines this.
Device tested_device();
inline bool on_gpu() { return tested_device() != Device::cpu(); }

struct Shape {
  std::int64_t q_len = 200;
  std::int64_t kv_len = q_len;
  std::int64_t batch = 1;
  std::int64_t heads = 2;
  std::int64_t kv_heads = heads;
  std::int64_t dim = 128;
  DType dtype = DType::bf16;
};

class Arena {
 public:
  /// Pages that a test never touches cost nothing.
  Tensor zeros(DType dtype, const Sizes& shape);
  Tensor filled(DType dtype, const Sizes& shape, double value);
  /// Seeded N(0, 1), rounded to the dtype.
  Tensor normal(DType dtype, const Sizes& shape);
  /// Seeded and uniform over [low, high].
  Tensor uniform(DType dtype, const Sizes& shape, std::int64_t low, std::int64_t high);
  Tensor list(const Sizes& values, DType dtype = DType::i32);
  Tensor scalar(double value, DType dtype = DType::i32) { return filled(dtype, {}, value); }
  /// The id of each token's document.
  Tensor documents(const Sizes& lengths);
  Inputs inputs(const Shape& shape);

  /// The same view of the twin, which is first brought up to date. A buffer's twin never moves.
  Tensor send(const Tensor& host);
  Inputs send(Inputs inputs);
  Outputs send(Outputs outputs);
  Gradients send(Gradients gradients);
  /// Waits for the device, then copies the twins back.
  void fetch(const Tensor& host);
  void fetch(const Outputs& host);
  void fetch(const Gradients& host);

 private:
  struct Buffer {
    std::shared_ptr<std::byte> host;
    std::size_t bytes;
    std::optional<experimental::DeviceBuffer> twin;
  };
  Buffer& buffer_of(const Tensor& host);
  std::uint64_t next_random();

  std::vector<Buffer> buffers_;
  std::uint64_t random_state_ = 0;
};

/// What backward writes.
std::vector<Tensor> written_in(const Gradients& gradients);

/// Fewer indices than axes reach the first element of the rest.
double get(const Tensor& host, const Sizes& index);
/// Of a float tensor, in row-major order.
std::vector<double> elements_of(const Tensor& host);
void set(const Tensor& host, const Sizes& index, double value);
void fill(const Tensor& host, double value);
void copy(const Tensor& from, const Tensor& to);
bool same_bits(const Tensor& first, const Tensor& second);

/// Indices [begin, end) of one axis.
Tensor slice(Tensor tensor, int axis, std::int64_t begin, std::int64_t end);
/// One index of an axis, which goes.
Tensor select(Tensor tensor, int axis, std::int64_t index);
/// A new first axis of size 1.
Tensor lifted(Tensor tensor);

}  // namespace maskl::test
