#include "arrays.hpp"

#include <dlpack.h>
#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_map>

namespace maskl::python {
namespace {

/// DLPack's C function through which torch describes a tensor without running Python or allocating.
using Describe = DLPackDLTensorFromPyObjectNoSync;

Describe find_describe(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api =
      static_cast<const DLPackExchangeAPIHeader*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (api != nullptr && api->version.major != DLPACK_MAJOR_VERSION) api = api->prev_api;
  return api != nullptr ? reinterpret_cast<const DLPackExchangeAPI*>(api)->dltensor_from_py_object_no_sync : nullptr;
}

/// What depends on an array's type alone.
struct Kind {
  Describe describe;
  bool is_torch;
  /// A subclass of torch's Tensor that computes by itself, so that its memory, if it has any, is not what it holds.
  bool dispatches;
};

/// The GIL guards the types that were seen, which are kept alive so that their addresses are not reused.
Kind kind_of(nb::handle type) {
  static auto& known = *new std::unordered_map<PyObject*, Kind>;
  if (const auto found = known.find(type.ptr()); found != known.end()) return found->second;
  const nb::object dispatch = nb::getattr(type, "__torch_dispatch__", nb::none());
  const bool dispatches =
      !dispatch.is_none() &&
      !nb::getattr(dispatch, "__name__", nb::none()).equal(nb::str("_disabled_torch_dispatch_impl"));
  const Kind kind{find_describe(type), !dispatch.is_none(), dispatches};
  known.emplace(type.inc_ref().ptr(), kind);
  return kind;
}

std::optional<DType> dtype_of(DLDataType given) {
  struct Row {
    DLDataTypeCode code;
    int bits;
    DType dtype;
  };
  static constexpr std::array<Row, 12> table{{{kDLBfloat, 16, DType::bf16},
                                              {kDLFloat, 16, DType::f16},
                                              {kDLFloat, 32, DType::f32},
                                              {kDLFloat, 64, DType::f64},
                                              {kDLFloat8_e4m3fn, 8, DType::e4m3},
                                              {kDLFloat8_e5m2, 8, DType::e5m2},
                                              {kDLBool, 8, DType::boolean},
                                              {kDLUInt, 8, DType::u8},
                                              {kDLInt, 8, DType::i8},
                                              {kDLInt, 16, DType::i16},
                                              {kDLInt, 32, DType::i32},
                                              {kDLInt, 64, DType::i64}}};
  for (const Row& row : table) {
    if (given.code == row.code && given.bits == row.bits && given.lanes == 1) return row.dtype;
  }
  return std::nullopt;
}

[[noreturn]] void refuse(ErrorCode code, std::string_view name, const std::string& problem) {
  throw Error(code, std::string(name) + " " + problem);
}

std::string attribute_of(nb::handle array, const char* attribute) {
  return nb::str(nb::getattr(array, attribute, nb::none())).c_str();
}

Device device_of(DLDevice given, nb::handle array, std::string_view name) {
  if (given.device_type == kDLCUDA) return Device::cuda(given.device_id);
  if (given.device_type == kDLCPU || given.device_type == kDLCUDAHost) return {};
  refuse(ErrorCode::unsupported, name, "is on " + attribute_of(array, "device") + "; MaskL runs on cpu and cuda");
}

Tensor view_of(const DLTensor& described, nb::handle array, std::string_view name) {
  const std::optional<DType> dtype = dtype_of(described.dtype);
  if (!dtype) refuse(ErrorCode::unsupported, name, "has the unsupported dtype " + attribute_of(array, "dtype"));
  const auto rank = static_cast<std::size_t>(described.ndim);
  return Tensor::view(static_cast<std::byte*>(described.data) + described.byte_offset, *dtype,
                      device_of(described.device, array, name), std::span(described.shape, rank),
                      std::span(described.strides, described.strides != nullptr ? rank : 0));
}

/// The slower way, through __dlpack__ or the buffer protocol: NumPy, and torch before 2.10.
Tensor imported(nb::handle array, std::string_view name, Use use) {
  nb::ndarray<nb::ro> held;
  if (array.is_none() || !nb::try_cast(array, held, false)) {
    refuse(ErrorCode::argument, name,
           std::string("must be a dense torch tensor or a NumPy array of numbers, but this ") +
               nb::inst_name(array).c_str() + " is not");
  }
  if (nb::ndarray<> writable; use == Use::write && !nb::try_cast(array, writable, false)) {
    refuse(ErrorCode::argument, name, "is read-only");
  }
  return view_of({.data = const_cast<void*>(held.data()),
                  .device = {static_cast<DLDeviceType>(held.device_type()), held.device_id()},
                  .ndim = static_cast<std::int32_t>(held.ndim()),
                  .dtype = {held.dtype().code, held.dtype().bits, held.dtype().lanes},
                  .shape = const_cast<std::int64_t*>(held.shape_ptr()),
                  .strides = const_cast<std::int64_t*>(held.stride_ptr()),
                  .byte_offset = 0},
                 array, name);
}

Tensor memory_of(nb::handle array, std::string_view name, Use use, Describe describe) {
  if (describe != nullptr) {
    if (DLTensor described; describe(array.ptr(), &described) == 0) {
      return view_of(described, array, name);
    }
    PyErr_Clear();
  }
  return imported(array, name, use);
}

/// torch negates the imaginary part of a conjugate by a flag that DLPack drops. Such a view has no stride of 1, so
/// other tensors are spared the question.
bool is_lazily_negated(const Tensor& tensor, nb::handle array) {
  return std::ranges::count(tensor.strides, 1) == 0 && nb::hasattr(array, "is_neg") &&
         nb::cast<bool>(array.attr("is_neg")());
}

/// A view of a storage that was freed, as FSDP does, has its offset for an address. Others are spared the question.
bool lacks_storage(const Tensor& tensor, nb::handle array) {
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  if (address == 0 || address >> 40 != 0 || tensor.elements() == 0) return false;
  try {
    return nb::cast<std::uintptr_t>(array.attr("untyped_storage")().attr("data_ptr")()) == 0;
  } catch (const nb::python_error&) {
    return true;
  }
}

}  // namespace

Tensor tensor_of(nb::handle array, std::string_view name, Use use) {
  const Kind kind = kind_of(array.type());
  if (kind.dispatches) {
    refuse(ErrorCode::unsupported, name,
           std::string("is a ") + nb::inst_name(array).c_str() +
               ", which defines __torch_dispatch__; pass the plain tensor that it wraps");
  }
  const Tensor tensor = memory_of(array, name, use, kind.describe);
  if (kind.is_torch && lacks_storage(tensor, array)) refuse(ErrorCode::argument, name, "has no storage");
  if (is_lazily_negated(tensor, array)) refuse(ErrorCode::argument, name, "is negated lazily; call its resolve_neg()");
  return tensor;
}

Workspace workspace_of(nb::handle array, Device device) {
  const Tensor tensor = tensor_of(array, "workspace", Use::write);
  if (tensor.rank != 1 || tensor.shape[0] == 0 || tensor.strides[0] != 1 || tensor.device != device) {
    refuse(ErrorCode::argument, "workspace", "must be a contiguous array with one axis, not empty, on q's device");
  }
  Workspace workspace{tensor.data, static_cast<std::size_t>(tensor.shape[0]) * size_of(tensor.dtype)};
  if (std::align(workspace_alignment, 0, workspace.data, workspace.bytes) == nullptr) workspace.bytes = 0;
  return workspace;
}

}  // namespace maskl::python
