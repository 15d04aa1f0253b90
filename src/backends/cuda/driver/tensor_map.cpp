#include "backends/cuda/driver/tensor_map.hpp"

#include <array>
#include <cstring>

#include "backends/cuda/driver/driver.hpp"

namespace maskl::cuda {

abi::TensorMap tensor_map_of(const runtime::Rows& tensor, const MapShape& shape) {
  const std::int64_t element_bytes = shape.element_bytes;
  const std::array<std::int64_t, 3> sizes{tensor.row_count, shape.heads, tensor.outer_count};
  const std::array<std::int64_t, 3> strides{tensor.row_stride, tensor.head_stride, tensor.outer_stride};
  std::array<cuuint64_t, 4> extents{static_cast<cuuint64_t>(shape.dim)};
  std::array<cuuint64_t, 3> byte_strides{};
  cuuint64_t span_bytes = shape.dim * element_bytes;
  for (std::size_t axis = 0; axis < sizes.size(); ++axis) {
    // An axis of one entry may come with any stride, which the driver could refuse.
    extents[axis + 1] = sizes[axis];
    byte_strides[axis] = (sizes[axis] == 1 ? abi::round_up(shape.dim, 16) : strides[axis]) * element_bytes;
    span_bytes += (extents[axis + 1] - 1) * byte_strides[axis];
  }
  const std::array<cuuint32_t, 4> box{element_bytes == 1 ? 128U : 64U, static_cast<cuuint32_t>(shape.box_rows),
                                      static_cast<cuuint32_t>(shape.box_heads), 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};

  CUtensorMap encoded;
  check(
      driver().TensorMapEncodeTiled(
          &encoded, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, extents.size(),
          tensor.data, extents.data(), byte_strides.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
          CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
      "describe a tensor to TMA");
  abi::TensorMap map;
  static_assert(sizeof(map) == sizeof(encoded));
  std::memcpy(&map, &encoded, sizeof(map));
  // Drivers through CUDA 13.1 can set a bit that is wrong for a tensor under 128 KiB.
  if (driver().version <= Version{13, 1} && span_bytes < (128 << 10)) map.opaque[1] &= ~(1ULL << 21);
  return map;
}

}  // namespace maskl::cuda
