#include "runtime/arguments/checks.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <limits>
#include <numeric>
#include <utility>

#include "core/fail.hpp"

namespace maskl::runtime {
namespace {

constexpr std::int64_t longest_axis = std::numeric_limits<std::int32_t>::max();
/// Far more than any machine addresses, and small enough that sums and byte counts of it cannot overflow.
constexpr std::int64_t widest_reach = std::int64_t{1} << 56;

std::int64_t element_bytes(const Tensor& tensor) { return static_cast<std::int64_t>(size_of(tensor.dtype)); }

/// Whether two tensors share a byte. Counting the first's addresses up from its lowest and the second's down from its
/// highest, they do if the distance between those is a sum of steps, each taken no more often than its axis allows.
class SharedByte {
 public:
  SharedByte(const Tensor& first, const Tensor& second) {
    for (const Tensor* tensor : {&first, &second}) {
      add(1, element_bytes(*tensor) - 1);
      for (int axis = 0; axis < tensor->rank; ++axis) {
        if (tensor->shape[axis] > 1)
          add(std::abs(tensor->strides[axis]) * element_bytes(*tensor), tensor->shape[axis] - 1);
      }
    }
    const std::span steps(steps_.data(), count_);
    std::ranges::sort(steps, {}, &Step::bytes);
    std::int64_t reach = 0;
    std::int64_t divisor = 0;
    for (Step& step : steps) {
      step.reach_below = std::exchange(reach, reach + step.bytes * step.most);
      step.divisor = divisor = std::gcd(divisor, step.bytes);
    }
  }

  /// Views of one array are decided in a few tries. Strides so irregular that the budget runs out count as sharing.
  bool exists(std::int64_t distance) { return is_reached(count_, distance); }

 private:
  struct Step {
    std::int64_t bytes, most, reach_below, divisor;
  };

  void add(std::int64_t bytes, std::int64_t most) {
    if (bytes == 0 || most == 0) return;
    Step* same =
        std::find_if(steps_.data(), steps_.data() + count_, [&](const Step& step) { return step.bytes == bytes; });
    if (same == steps_.data() + count_) steps_[count_++].bytes = bytes;
    same->most += most;
  }

  /// By the `count` shortest steps.
  bool is_reached(std::size_t count, std::int64_t distance) {
    if (count == 0) return distance == 0;
    const Step& step = steps_[count - 1];
    if (distance % step.divisor != 0) return false;
    for (std::int64_t times = std::min(step.most, distance / step.bytes); times >= 0; --times) {
      const std::int64_t rest = distance - times * step.bytes;
      if (rest > step.reach_below) break;
      if (--budget_ < 0 || is_reached(count - 1, rest)) return true;
    }
    return false;
  }

  std::array<Step, 2 * Tensor::max_rank + 1> steps_{};
  std::size_t count_ = 0;
  int budget_ = 1 << 22;
};

}  // namespace

std::string text_of(std::span<const std::int64_t> numbers) {
  std::string text;
  for (const std::int64_t number : numbers) text += fmt::format("{}{}", text.empty() ? "" : ", ", number);
  return "[" + text + "]";
}

std::string text_of(Device device) {
  return device.kind == Device::Kind::cpu ? "the CPU" : fmt::format("cuda:{}", device.index);
}

std::string text_of(const Tensor& tensor) {
  return fmt::format("{} {}", name_of(tensor.dtype), text_of(shape_of(tensor)));
}

void check_device(Device device) {
  if (device != Device::cpu() && (device.kind != Device::Kind::cuda || device.index < 0)) {
    fail(ErrorCode::argument, "a device is Device::cpu() or Device::cuda(0 or more); got kind {} with index {}",
         static_cast<int>(device.kind), device.index);
  }
}

Footprint check_shape(std::string_view name, const Tensor& tensor) {
  if (tensor.rank < 0 || tensor.rank > Tensor::max_rank) {
    fail(ErrorCode::argument, "'{}' must have 0 to {} axes; got {}", name, Tensor::max_rank, tensor.rank);
  }
  bool is_empty = false;
  for (const std::int64_t size : shape_of(tensor)) {
    if (size < 0 || size > longest_axis) {
      fail(size < 0 ? ErrorCode::argument : ErrorCode::limit, "each size of '{}' must be 0 to {}; got {}", name,
           longest_axis, text_of(shape_of(tensor)));
    }
    is_empty = is_empty || size == 0;
  }
  const std::int64_t bytes = element_bytes(tensor);
  if (is_empty) return {};

  Footprint footprint{0, bytes};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    std::int64_t reach = 0;
    if (__builtin_mul_overflow(tensor.shape[axis] - 1, tensor.strides[axis], &reach) || reach > widest_reach ||
        reach < -widest_reach) {
      fail(ErrorCode::limit, "the addresses of '{}' overflow: its shape is {} and its strides are {}", name,
           text_of(shape_of(tensor)), text_of(strides_of(tensor)));
    }
    (reach < 0 ? footprint.begin : footprint.end) += reach * bytes;
  }
  return footprint;
}

Footprint check_readable(std::string_view name, const Tensor& tensor, Device device) {
  const Footprint footprint = check_shape(name, tensor);
  if (tensor.device != device) {
    fail(ErrorCode::argument, "'{}' must be on {}, where q is; it is on {}", name, text_of(device),
         text_of(tensor.device));
  }
  if (footprint.bytes() == 0) return footprint;
  if (tensor.data == nullptr) fail(ErrorCode::argument, "'{}' is {}, but its data is null", name, text_of(tensor));
  if ((reinterpret_cast<std::uintptr_t>(tensor.data) & (size_of(tensor.dtype) - 1)) != 0) {
    fail(ErrorCode::argument, "'{}' holds {}, so its data must be aligned to {} bytes; got the address {}", name,
         name_of(tensor.dtype), size_of(tensor.dtype), tensor.data);
  }
  return footprint;
}

void check_dtype(std::string_view name, const Tensor& tensor, std::initializer_list<DType> allowed) {
  if (std::ranges::find(allowed, tensor.dtype) != allowed.end()) return;
  std::string choices;
  for (const DType& dtype : allowed) {
    if (!choices.empty()) choices += &dtype + 1 == allowed.end() ? " or " : ", ";
    choices += name_of(dtype);
  }
  fail(ErrorCode::argument, "'{}' must hold {}; got {}", name, choices, name_of(tensor.dtype));
}

void check_sizes(std::string_view name, const Tensor& tensor, std::span<const std::int64_t> expected,
                 std::string_view axes) {
  if (!std::ranges::equal(shape_of(tensor), expected)) {
    fail(ErrorCode::argument, "'{}' must have the shape {} = {}; got {}", name, axes, text_of(expected),
         text_of(shape_of(tensor)));
  }
}

void check_writable(const Checked& output) {
  if (output.footprint.bytes() == 0) return;
  const Tensor& tensor = output.tensor;
  // Each axis must step over everything that the axes with smaller strides reach.
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const std::int64_t step = std::abs(tensor.strides[axis]);
    std::int64_t inner_reach = 0;
    for (int other = 0; other < tensor.rank; ++other) {
      if (other == axis || tensor.shape[other] == 1 || std::abs(tensor.strides[other]) > step) continue;
      inner_reach += (tensor.shape[other] - 1) * std::abs(tensor.strides[other]);
    }
    if (step <= inner_reach) {
      fail(ErrorCode::argument, "the elements of '{}' must not overlap; its shape is {} and its strides are {}",
           output.name, text_of(shape_of(tensor)), text_of(strides_of(tensor)));
    }
  }
}

void check_apart(const Checked& output, const Checked& other) {
  if (output.footprint.bytes() == 0 || other.footprint.bytes() == 0) return;
  const auto distance = static_cast<std::int64_t>(reinterpret_cast<std::uintptr_t>(other.tensor.data) -
                                                  reinterpret_cast<std::uintptr_t>(output.tensor.data));
  const bool meet = distance < output.footprint.end - other.footprint.begin &&
                    distance > output.footprint.begin - other.footprint.end;
  if (meet &&
      SharedByte(output.tensor, other.tensor).exists(distance + other.footprint.end - 1 - output.footprint.begin)) {
    fail(ErrorCode::argument, "'{}' must not share memory with '{}'; they start at {} and {}", output.name, other.name,
         output.tensor.data, other.tensor.data);
  }
}

}  // namespace maskl::runtime
