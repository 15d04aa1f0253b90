#include "backends/cuda/driver/tensor_map.hpp"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "backends/cuda/driver/driver.hpp"
#include "runtime/tensor_order.hpp"

namespace maskl::cuda {
namespace {

struct MapAxis {
  std::int64_t size;
  std::int64_t stride;  ///< In elements.
  int box;
};

/// `axes` follow the columns.
abi::TensorMap encode(void* data, const MapShape& shape, std::span<const MapAxis> axes) {
  constexpr std::size_t most_axes = 5;
  const std::int64_t element_bytes = shape.element_bytes;
  std::array<cuuint64_t, most_axes> extents{static_cast<cuuint64_t>(shape.dim)};
  std::array<cuuint64_t, most_axes> byte_strides{};
  std::array<cuuint32_t, most_axes> box{element_bytes == 1 ? 128U : 64U};
  const std::array<cuuint32_t, most_axes> steps{1, 1, 1, 1, 1};
  cuuint64_t span_bytes = shape.dim * element_bytes;
  for (std::size_t i = 0; i < axes.size(); ++i) {
    // An axis of one entry may come with any stride, which the driver could refuse.
    extents[i + 1] = axes[i].size;
    byte_strides[i] = (axes[i].size == 1 ? abi::round_up(shape.dim, 16) : axes[i].stride) * element_bytes;
    box[i + 1] = axes[i].box;
    span_bytes += (extents[i + 1] - 1) * byte_strides[i];
  }

  CUtensorMap encoded;
  check(driver().TensorMapEncodeTiled(
            &encoded, element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16,
            axes.size() + 1, data, extents.data(), byte_strides.data(), box.data(), steps.data(),
            CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describe a tensor to TMA");
  abi::TensorMap map;
  static_assert(sizeof(map) == sizeof(encoded));
  std::memcpy(&map, &encoded, sizeof(map));
  // Drivers through CUDA 13.1 can set a bit that is wrong for a tensor under 128 KiB.
  if (driver().version <= Version{13, 1} && span_bytes < (128 << 10)) map.opaque[1] &= ~(1ULL << 21);
  return map;
}

/// One interleaved grid, from its innermost axis on. The last axis moves its origin, in steps of 16 bytes.
abi::TensorMap map_of_boxes(const runtime::Rows& tensor, const MapShape& shape) {
  const abi::Lattice& lattice = *tensor.order->boxes;
  std::array<MapAxis, abi::lattice_axes + 1> axes{};
  int rows = abi::rows_of_a_copy(shape.box_rows, box_tokens_of(*tensor.order));
  std::int64_t tokens = 1;
  std::int64_t last_origin = lattice.lead;
  for (int i = 0; i < abi::lattice_axes; ++i) {
    const abi::LatticeAxis& axis = lattice.axes[abi::lattice_axes - 1 - i];
    axes[i] = {axis.side / axis.dilation, tokens * axis.dilation * tensor.row_stride,
               std::min(rows, 1 << axis.box_shift)};
    rows /= axes[i].box;
    last_origin += tokens * (axis.dilation - 1);
    tokens *= axis.side;
  }
  const std::int64_t step = 16 / shape.element_bytes;
  const std::int64_t last = (tensor.outer_count - 1) * tensor.outer_stride + (shape.heads - 1) * tensor.head_stride +
                            last_origin * tensor.row_stride;
  axes.back() = {last / step + 1, step, 1};
  return encode(tensor.data, shape, axes);
}

}  // namespace

abi::TensorMap tensor_map_of(const runtime::Rows& tensor, const MapShape& shape) {
  if (tensor.order != nullptr && tensor.order->boxes != nullptr) return map_of_boxes(tensor, shape);
  return encode(tensor.data, shape,
                std::array{MapAxis{tensor.row_count, tensor.row_stride, shape.box_rows},
                           MapAxis{shape.heads, tensor.head_stride, shape.box_heads},
                           MapAxis{tensor.outer_count, tensor.outer_stride, 1}});
}

}  // namespace maskl::cuda
