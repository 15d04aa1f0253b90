// cuTensorMapEncodeTiled, with the requirements that cuda.h lists for it.
#include <cstring>

#include "emulator/driver/entry.hpp"
#include "emulator/machine/card.hpp"
#include "emulator/machine/tensor_map.hpp"

namespace maskl::emulator {
namespace {

u32 size_of(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8: return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16: return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_INT32:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT32: return 4;
    default: fault("the emulator lacks tensor maps of type {}", static_cast<int>(type));
  }
}

void encode(CUtensorMap* encoded, CUtensorMapDataType type, cuuint32_t rank, void* data, const cuuint64_t* extents,
            const cuuint64_t* strides, const cuuint32_t* box, const cuuint32_t* steps, CUtensorMapInterleave interleave,
            CUtensorMapSwizzle swizzle, CUtensorMapL2promotion /*promotion*/, CUtensorMapFloatOOBfill fill) {
  require_context();
  require(card().capability >= 90, "tensor maps need sm_90", CUDA_ERROR_NOT_SUPPORTED);
  require(reinterpret_cast<u64>(encoded) % 64 == 0, "a tensor map must be aligned to 64 bytes");
  require(rank >= 1 && rank <= TensorMap::most_axes, "a tensor map has 1 to 5 axes");
  if (interleave != CU_TENSOR_MAP_INTERLEAVE_NONE || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE ||
      swizzle > CU_TENSOR_MAP_SWIZZLE_128B) {
    fault("the emulator lacks this interleaving, fill or swizzle");
  }
  TensorMap map{};
  map.address = reinterpret_cast<u64>(data);
  map.rank = rank;
  map.swizzle_bytes = 16U << swizzle;
  require(map.address != 0 && map.address % 16 == 0, "a tensor must be aligned to 16 bytes");
  for (u32 axis = 0; axis < rank; ++axis) {
    require(extents[axis] >= 1 && extents[axis] <= u64{1} << 32, "an extent is 1 to 2^32");
    require(box[axis] >= 1 && box[axis] <= 256, "a box's side is 1 to 256");
    require(axis == 0 || (strides[axis - 1] % 16 == 0 && strides[axis - 1] < u64{1} << 40),
            "a stride is a multiple of 16 below 2^40");
    if (steps[axis] != 1) fault("the emulator lacks element strides");
    map.extents[axis] = extents[axis];
    map.strides[axis] = axis == 0 ? size_of(type) : strides[axis - 1];
    map.box[axis] = box[axis];
  }
  const u64 row_bytes = box[0] * map.strides[0];
  require(row_bytes % 16 == 0, "a box's row is a multiple of 16 bytes");
  if (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE) {
    require(row_bytes <= map.swizzle_bytes, "a box's row is wider than its swizzle");
    if (row_bytes < map.swizzle_bytes) fault("the emulator lacks boxes that are narrower than their swizzle");
  }
  static_assert(sizeof(map) <= sizeof(*encoded));
  *encoded = {};
  std::memcpy(encoded, &map, sizeof(map));
}

}  // namespace

void offer_tensor_maps(Functions& functions) {
  MASKL_OFFER(TensorMapEncodeTiled, [](auto... arguments) { encode(arguments...); });
}

}  // namespace maskl::emulator
