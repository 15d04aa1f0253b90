#include "arrays.hpp"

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

using Code = nb::dlpack::dtype_code;

/// DLPack's table of C functions, through which torch describes a tensor without running Python or allocating.
struct ExchangeApi {
  std::uint32_t major_version, minor_version;
  const ExchangeApi* previous;
  std::array<void*, 3> owning_conversions;
  int (*describe)(PyObject* array, nb::dlpack::dltensor* description);
};

const ExchangeApi* find_exchange_api(nb::handle type) {
  const nb::object capsule = nb::getattr(type, "__dlpack_c_exchange_api__", nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  while (api != nullptr && api->major_version != 1) api = api->previous;
  return api != nullptr && api->describe != nullptr ? api : nullptr;
}

/// What depends on an array's type alone.
struct Kind {
  const ExchangeApi* api;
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
  const Kind kind{find_exchange_api(type), !dispatch.is_none(), dispatches};
  known.emplace(type.inc_ref().ptr(), kind);
  return kind;
}

std::optional<DType> dtype_of(nb::dlpack::dtype given) {
  struct Row {
    Code code;
    int bits;
    DType dtype;
  };
  static constexpr std::array<Row, 11> table{{{Code::Bfloat, 16, DType::bf16},
                                              {Code::Float, 16, DType::f16},
                                              {Code::Float, 32, DType::f32},
                                              {Code::Float, 64, DType::f64},
                                              {Code::Float8_E4M3FN, 8, DType::e4m3},
                                              {Code::Bool, 8, DType::boolean},
                                              {Code::UInt, 8, DType::u8},
                                              {Code::Int, 8, DType::i8},
                                              {Code::Int, 16, DType::i16},
                                              {Code::Int, 32, DType::i32},
                                              {Code::Int, 64, DType::i64}}};
  for (const Row& row : table) {
    if (given.code == static_cast<int>(row.code) && given.bits == row.bits && given.lanes == 1) return row.dtype;
  }
  return std::nullopt;
}

[[noreturn]] void refuse(ErrorCode code, std::string_view name, const std::string& problem) {
  throw Error(code, std::string(name) + " " + problem);
}

std::string attribute_of(nb::handle array, const char* attribute) {
  return nb::str(nb::getattr(array, attribute, nb::none())).c_str();
}

Device device_of(nb::dlpack::device given, nb::handle array, std::string_view name) {
  if (given.device_type == nb::device::cuda::value) return Device::cuda(given.device_id);
  if (given.device_type == nb::device::cpu::value || given.device_type == nb::device::cuda_host::value) return {};
  refuse(ErrorCode::unsupported, name, "is on " + attribute_of(array, "device") + "; MaskL runs on cpu and cuda");
}

Tensor view_of(const nb::dlpack::dltensor& described, nb::handle array, std::string_view name) {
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
                  .device = {held.device_type(), held.device_id()},
                  .ndim = static_cast<std::int32_t>(held.ndim()),
                  .dtype = held.dtype(),
                  .shape = const_cast<std::int64_t*>(held.shape_ptr()),
                  .strides = const_cast<std::int64_t*>(held.stride_ptr())},
                 array, name);
}

Tensor memory_of(nb::handle array, std::string_view name, Use use, const ExchangeApi* api) {
  if (api != nullptr) {
    if (nb::dlpack::dltensor described; api->describe(array.ptr(), &described) == 0) {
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
  const Tensor tensor = memory_of(array, name, use, kind.api);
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
