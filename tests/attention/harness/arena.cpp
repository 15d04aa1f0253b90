#include "attention/harness/arena.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <stdexcept>

#include "core/floats.hpp"
#include "maskl/experimental_options.hpp"

namespace maskl::test {
namespace {

std::byte* address(const Tensor& tensor, std::int64_t offset) {
  return static_cast<std::byte*>(tensor.data) + offset * static_cast<std::int64_t>(size_of(tensor.dtype));
}

std::int64_t offset_of(const Tensor& tensor, const Sizes& index) {
  return std::inner_product(index.begin(), index.end(), tensor.strides.begin(), std::int64_t{0});
}

/// Calls `visit` with the offsets of each element in two tensors of one shape.
template <class Visit>
void for_each_pair(const Tensor& first, const Tensor& second, Visit visit) {
  Sizes index(static_cast<std::size_t>(first.rank));
  for (std::int64_t left = first.elements(); left > 0; --left) {
    visit(offset_of(first, index), offset_of(second, index));
    for (int axis = first.rank - 1; axis >= 0 && ++index[axis] == first.shape[axis]; --axis) index[axis] = 0;
  }
}

void store(const Tensor& tensor, std::int64_t offset, double value) {
  const auto put = [&](auto element) { static_cast<decltype(element)*>(tensor.data)[offset] = element; };
  switch (tensor.dtype) {
    case DType::boolean: return put(value != 0);
    case DType::u8: return put(static_cast<std::uint8_t>(value));
    case DType::i8: return put(static_cast<std::int8_t>(value));
    case DType::i16: return put(static_cast<std::int16_t>(value));
    case DType::i32: return put(static_cast<std::int32_t>(value));
    case DType::i64: return put(static_cast<std::int64_t>(value));
    case DType::f64: return put(value);
    default: return store_float(tensor.data, tensor.dtype, offset, static_cast<float>(value));
  }
}

const std::vector<float>& normal_pool() {
  static const std::vector<float> pool = [] {
    std::mt19937 engine(1);  // NOLINT(cert-msc32-c, cert-msc51-cpp): tests repeat
    std::normal_distribution<float> distribution;
    std::vector<float> values(1 << 14);
    for (float& value : values) value = distribution(engine);
    return values;
  }();
  return pool;
}

}  // namespace

std::uint64_t Arena::next_random() {
  random_state_ = random_state_ * 6364136223846793005U + 1442695040888963407U;
  return random_state_ >> 33;
}

Tensor Arena::zeros(DType dtype, const Sizes& shape) {
  Tensor tensor = Tensor::view(nullptr, dtype, Device::cpu(), shape);
  const std::size_t bytes = std::max<std::size_t>(static_cast<std::size_t>(tensor.elements()) * size_of(dtype), 1);
  const std::shared_ptr<std::byte> host(static_cast<std::byte*>(std::calloc(bytes, 1)), std::free);
  if (!host) throw std::bad_alloc();
  buffers_.push_back({host, bytes, {}});
  tensor.data = host.get();
  return tensor;
}

Tensor Arena::filled(DType dtype, const Sizes& shape, double value) {
  const Tensor tensor = zeros(dtype, shape);
  for (std::int64_t i = tensor.elements(); i-- > 0;) store(tensor, i, value);
  return tensor;
}

Tensor Arena::normal(DType dtype, const Sizes& shape) {
  const Tensor tensor = zeros(dtype, shape);
  const std::vector<float>& pool = normal_pool();
  for (std::int64_t i = tensor.elements(); i-- > 0;) store(tensor, i, pool[(next_random() >> 8) % pool.size()]);
  return tensor;
}

Tensor Arena::uniform(DType dtype, const Sizes& shape, std::int64_t low, std::int64_t high) {
  const Tensor tensor = zeros(dtype, shape);
  for (std::int64_t i = tensor.elements(); i-- > 0;) {
    store(tensor, i, static_cast<double>(low + static_cast<std::int64_t>(next_random()) % (high - low + 1)));
  }
  return tensor;
}

Tensor Arena::list(const Sizes& values, DType dtype) {
  const Tensor tensor = zeros(dtype, {std::ssize(values)});
  for (std::int64_t i = 0; i < std::ssize(values); ++i) store(tensor, i, static_cast<double>(values[i]));
  return tensor;
}

Tensor Arena::documents(const Sizes& lengths) {
  Sizes ids;
  for (std::int64_t id = 0; id < std::ssize(lengths); ++id) ids.insert(ids.end(), lengths[id], id);
  return list(ids);
}

Inputs Arena::inputs(const Shape& shape) {
  const Sizes keys{shape.batch, shape.kv_heads, shape.kv_len, shape.dim};
  return {.q = normal(shape.dtype, {shape.batch, shape.heads, shape.q_len, shape.dim}),
          .k = normal(shape.dtype, keys),
          .v = normal(shape.dtype, keys)};
}

Arena::Buffer& Arena::buffer_of(const Tensor& host) {
  for (Buffer& buffer : buffers_) {
    if (host.data >= buffer.host.get() && host.data < buffer.host.get() + buffer.bytes) return buffer;
  }
  throw std::logic_error("this tensor is not from the arena");
}

Tensor Arena::send(const Tensor& host) {
  Tensor sent = host;
  sent.device = tested_device();
  if (!on_gpu() || host.data == nullptr) return sent;
  Buffer& buffer = buffer_of(host);
  if (!buffer.twin) buffer.twin.emplace(tested_device(), buffer.bytes);
  buffer.twin->upload(buffer.host.get());
  sent.data = static_cast<std::byte*>(buffer.twin->data()) + (address(host, 0) - buffer.host.get());
  return sent;
}

Inputs Arena::send(Inputs inputs) {
  for (Tensor* tensor : {&inputs.q, &inputs.k, &inputs.v}) *tensor = send(*tensor);
  experimental::for_each_setting(inputs, [&](std::string_view, Tensor& tensor) { tensor = send(tensor); });
  return inputs;
}

Outputs Arena::send(Outputs outputs) {
  outputs.out = send(outputs.out);
  if (outputs.lse) outputs.lse = send(*outputs.lse);
  return outputs;
}

Gradients Arena::send(Gradients gradients) {
  for (Tensor* tensor : {&gradients.d_out, &gradients.dq, &gradients.dk, &gradients.dv}) *tensor = send(*tensor);
  for (auto* tensor : {&gradients.d_lse, &gradients.d_sinks}) {
    if (*tensor) *tensor = send(**tensor);
  }
  for (Param& param : gradients.d_params) param.value = send(std::get<Tensor>(param.value.held));
  return gradients;
}

void Arena::fetch(const Tensor& host) {
  if (!on_gpu()) return;
  experimental::synchronize(tested_device());
  const Buffer& buffer = buffer_of(host);
  if (buffer.twin) buffer.twin->download(buffer.host.get());
}

void Arena::fetch(const Outputs& host) {
  fetch(host.out);
  if (host.lse) fetch(*host.lse);
}

void Arena::fetch(const Gradients& host) {
  for (const Tensor& tensor : written_in(host)) fetch(tensor);
}

std::vector<Tensor> written_in(const Gradients& gradients) {
  std::vector<Tensor> tensors{gradients.dq, gradients.dk, gradients.dv};
  if (gradients.d_sinks) tensors.push_back(*gradients.d_sinks);
  for (const Param& param : gradients.d_params) tensors.push_back(std::get<Tensor>(param.value.held));
  return tensors;
}

std::vector<double> elements_of(const Tensor& host) {
  std::vector<double> values;
  for_each_pair(host, host, [&](std::int64_t offset, std::int64_t) {
    values.push_back(host.dtype == DType::f64 ? static_cast<const double*>(host.data)[offset]
                                              : load_float(host.data, host.dtype, offset));
  });
  return values;
}

double get(const Tensor& host, const Sizes& index) {
  const std::int64_t offset = offset_of(host, index);
  if (host.dtype == DType::i32) return static_cast<const std::int32_t*>(host.data)[offset];
  return load_float(host.data, host.dtype, offset);
}

void set(const Tensor& host, const Sizes& index, double value) { store(host, offset_of(host, index), value); }

void fill(const Tensor& host, double value) {
  for_each_pair(host, host, [&](std::int64_t offset, std::int64_t) { store(host, offset, value); });
}

void copy(const Tensor& from, const Tensor& to) {
  const std::size_t bytes = size_of(to.dtype);
  for_each_pair(from, to,
                [&](std::int64_t i, std::int64_t j) { std::memcpy(address(to, j), address(from, i), bytes); });
}

bool same_bits(const Tensor& first, const Tensor& second) {
  if (first.dtype != second.dtype || first.shape != second.shape) return false;
  bool same = true;
  for_each_pair(first, second, [&](std::int64_t i, std::int64_t j) {
    same = same && std::memcmp(address(first, i), address(second, j), size_of(first.dtype)) == 0;
  });
  return same;
}

Tensor slice(Tensor tensor, int axis, std::int64_t begin, std::int64_t end) {
  tensor.data = address(tensor, begin * tensor.strides[axis]);
  tensor.shape[axis] = end - begin;
  return tensor;
}

Tensor select(Tensor tensor, int axis, std::int64_t index) {
  tensor = slice(tensor, axis, index, index);
  tensor.strides[axis] = 0;
  for (auto* numbers : {&tensor.shape, &tensor.strides}) {
    std::rotate(numbers->begin() + axis, numbers->begin() + axis + 1, numbers->end());
  }
  --tensor.rank;
  return tensor;
}

Tensor lifted(Tensor tensor) {
  for (auto* numbers : {&tensor.shape, &tensor.strides})
    std::rotate(numbers->begin(), numbers->end() - 1, numbers->end());
  tensor.shape[0] = 1;
  ++tensor.rank;
  return tensor;
}

}  // namespace maskl::test
