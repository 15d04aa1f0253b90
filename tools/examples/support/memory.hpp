// Stands in for an application's own device memory.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

#include "maskl/experimental.hpp"
#include "maskl/experimental_streams.hpp"

namespace example {

using maskl::Device;
using maskl::DType;
using maskl::Tensor;
using maskl::experimental::DeviceGraph;
using maskl::experimental::DeviceStream;

inline Device best_device() { return maskl::experimental::environment().gpu.found ? Device::cuda() : Device::cpu(); }

/// Aligned as a workspace must be, on either device.
class Buffer {
 public:
  Buffer(Device device, std::size_t bytes) : bytes_(bytes) {
    if (device == Device::cpu()) {
      data_.reset(std::aligned_alloc(256, bytes / 256 * 256 + 256), std::free);
      if (!data_) throw std::bad_alloc();
    } else {
      const auto owner = std::make_shared<maskl::experimental::DeviceBuffer>(device, bytes);
      data_ = {owner, owner->data()};
    }
  }

  void* data() const { return data_.get(); }
  maskl::Workspace workspace() const { return {data(), bytes_}; }

 private:
  std::size_t bytes_;
  std::shared_ptr<void> data_;
};

/// Attention runs on the device's copy of an array, and the float64 reference on the host's.
enum class Copy : std::uint8_t { host, device };

template <class T, DType dtype>
class Mirrored {
 public:
  Mirrored(const DeviceStream& stream, std::vector<T> values)
      : host(std::move(values)), stream_(stream), twin_(stream.device(), host.size() * sizeof(T)) {
    upload();
  }

  /// Leave the host's elements alone until the stream has been synchronised.
  void upload(std::size_t first, std::size_t count) const {
    stream_.copy(static_cast<T*>(twin_.data()) + first, host.data() + first, count * sizeof(T));
  }
  void upload() const { upload(0, host.size()); }

  void download() {
    stream_.copy(host.data(), twin_.data(), host.size() * sizeof(T));
    stream_.synchronize();
  }

  Tensor view(Copy copy, std::initializer_list<std::int64_t> shape, std::initializer_list<std::int64_t> strides = {},
              std::int64_t first = 0) const {
    const T* data = copy == Copy::host ? host.data() : static_cast<const T*>(twin_.data());
    return Tensor::view(data + first, dtype, copy == Copy::host ? Device::cpu() : stream_.device(), shape, strides);
  }
  Tensor list(Copy copy) const { return view(copy, {std::ssize(host)}); }

  std::vector<T> host;

 private:
  DeviceStream stream_;
  Buffer twin_;
};

using Bf16 = std::uint16_t;
using Ints = Mirrored<std::int32_t, DType::i32>;
using Bf16s = Mirrored<Bf16, DType::bf16>;

}  // namespace example
