#include "api/c/convert.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "maskl/experimental_options.hpp"

namespace maskl::c {
namespace {

static_assert(MASKL_E5M2 == static_cast<int>(DType::e5m2) && MASKL_MAX_RANK == Tensor::max_rank);

/// What each growing struct measured when it was first released. Fields added later start there, so no struct may
/// end in padding.
template <class Struct>
constexpr std::size_t first_size = 0;
template <>
constexpr std::size_t first_size<maskl_source> = offsetof(maskl_source, constant_count) + sizeof(std::size_t);
template <>
constexpr std::size_t first_size<maskl_inputs> = offsetof(maskl_inputs, seed) + sizeof(maskl_value);
template <>
constexpr std::size_t first_size<maskl_mask_properties> = offsetof(maskl_mask_properties, sink_keys) +
                                                          sizeof(std::int64_t);
template <>
constexpr std::size_t first_size<maskl_capacity> = offsetof(maskl_capacity, param_count) + sizeof(std::size_t);
template <>
constexpr std::size_t first_size<maskl_outputs> = offsetof(maskl_outputs, lse) + sizeof(void*);
template <>
constexpr std::size_t first_size<maskl_gradients> = offsetof(maskl_gradients, d_sinks) + sizeof(void*);
template <>
constexpr std::size_t first_size<maskl_signature> = offsetof(maskl_signature, gradients) + sizeof(void*);
template <>
constexpr std::size_t first_size<maskl_run_options> = offsetof(maskl_run_options, threads) + sizeof(std::int32_t);
template <>
constexpr std::size_t first_size<maskl_export_options> = offsetof(maskl_export_options, arch_count) +
                                                         sizeof(std::size_t);

/// Larger numbers than these come from fields that were never set.
constexpr std::size_t largest_size = 4096;
constexpr std::size_t most_params = 65536;

template <class Struct>
std::size_t checked_size(std::string_view name, const Struct* given) {
  const std::size_t size = required(name, given).size;
  if (size < first_size<Struct> || size > largest_size) {
    fail(ErrorCode::argument, "the size field of '{}' must be the sizeof its struct; got {}", name, size);
  }
  return size;
}

/// An older caller's struct is filled up with zeros. A newer caller's is accepted if it sets no newer field.
template <class Struct>
Struct current(std::string_view name, const Struct* given) {
  const std::size_t size = checked_size(name, given);
  const std::size_t known = std::min(size, sizeof(Struct));
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  if (std::any_of(bytes + known, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    fail(ErrorCode::unsupported, "'{}' sets a field that is newer than MaskL {}", name, version());
  }
  Struct copy{};
  std::memcpy(&copy, given, known);
  return copy;
}

Tensor tensor_of(std::string_view name, const maskl_tensor* pointer) {
  const maskl_tensor& given = required(name, pointer);
  if (given.dtype < MASKL_BOOL || given.dtype > MASKL_E5M2) {
    fail(ErrorCode::argument, "'{}' has the unknown dtype {}", name, given.dtype);
  }
  if (given.device.kind != MASKL_DEVICE_CPU && given.device.kind != MASKL_DEVICE_CUDA) {
    fail(ErrorCode::argument, "'{}' has the unknown kind of device {}", name, given.device.kind);
  }
  if (given.rank < 0 || given.rank > MASKL_MAX_RANK) {
    fail(ErrorCode::argument, "'{}' must have 0 to {} axes; got {}", name, Tensor::max_rank, given.rank);
  }
  const Device device{static_cast<Device::Kind>(given.device.kind), given.device.index};
  Tensor tensor{given.data, static_cast<DType>(given.dtype), device, given.rank};
  std::copy_n(given.shape, given.rank, tensor.shape.begin());
  std::copy_n(given.strides, given.rank, tensor.strides.begin());
  return tensor;
}

std::optional<Tensor> optional_tensor(std::string_view name, const maskl_tensor* given) {
  return given != nullptr ? std::optional(tensor_of(name, given)) : std::nullopt;
}

[[noreturn]] void refuse(std::string_view name, std::string_view kinds, const maskl_value& given) {
  fail(ErrorCode::argument, "the kind of '{}' must be {}; got {}", name, kinds, given.kind);
}

Value value_of(std::string_view name, const maskl_value& given) {
  switch (given.kind) {
    case MASKL_VALUE_BOOL: return given.integer != 0;
    case MASKL_VALUE_INT: return given.integer;
    case MASKL_VALUE_FLOAT: return given.real;
    case MASKL_VALUE_DOUBLE: return std::bit_cast<double>(given.integer);
    case MASKL_VALUE_TENSOR: return tensor_of(name, given.tensor);
    default: refuse(name, "MASKL_VALUE_BOOL, _INT, _FLOAT or _TENSOR", given);
  }
}

/// A value without a kind would otherwise be dropped in silence.
bool is_given(std::string_view name, const maskl_value& value) {
  if (value.kind != MASKL_VALUE_NONE) return true;
  if (value.real != 0 || value.integer != 0 || value.tensor != nullptr) {
    fail(ErrorCode::argument, "'{}' has a value, but its kind is MASKL_VALUE_NONE", name);
  }
  return false;
}

std::optional<Value> optional_value(std::string_view name, const maskl_value& given) {
  return is_given(name, given) ? std::optional(value_of(name, given)) : std::nullopt;
}

std::optional<float> real_of(std::string_view name, const maskl_value& given) {
  if (!is_given(name, given)) return std::nullopt;
  if (given.kind == MASKL_VALUE_DOUBLE) return static_cast<float>(std::bit_cast<double>(given.integer));
  if (given.kind != MASKL_VALUE_FLOAT) refuse(name, "MASKL_VALUE_FLOAT", given);
  return given.real;
}

std::optional<std::int64_t> bound_of(std::string_view name, const maskl_value& given) {
  if (!is_given(name, given)) return std::nullopt;
  if (given.kind != MASKL_VALUE_INT) refuse(name, "MASKL_VALUE_INT", given);
  return given.integer;
}

Offset offset_of(std::string_view name, const maskl_value& given) {
  if (!is_given(name, given)) return {};
  if (given.kind == MASKL_VALUE_END) return align_end;
  if (given.kind == MASKL_VALUE_TENSOR) return tensor_of(name, given.tensor);
  if (given.kind != MASKL_VALUE_INT) refuse(name, "MASKL_VALUE_INT, _TENSOR or _END", given);
  return given.integer;
}

/// An option's type in Inputs decides what it accepts.
template <class Given, class Option>
void read(std::string_view name, const Given& given, Option& option) {
  if constexpr (std::is_same_v<Option, std::optional<Tensor>>) {
    option = optional_tensor(name, given);
  } else if constexpr (std::is_same_v<Option, std::optional<Value>>) {
    option = optional_value(name, given);
  } else if constexpr (std::is_same_v<Option, std::optional<float>>) {
    option = real_of(name, given);
  } else if constexpr (std::is_same_v<Option, std::optional<std::int64_t>>) {
    option = bound_of(name, given);
  } else if constexpr (std::is_same_v<Option, Offset>) {
    option = offset_of(name, given);
  } else {
    option = given;
  }
}

/// Keeps the memory that `params` has.
Params renamed(Params params, std::string_view name, const maskl_param* given, std::size_t count) {
  if (count > 0) required(name, given);
  if (count > most_params) fail(ErrorCode::limit, "'{}' may have {} entries; got {}", name, most_params, count);
  params.resize(count);
  for (std::size_t i = 0; i < count; ++i) {
    if (given[i].name == nullptr) fail(ErrorCode::argument, "entry {} of '{}' has no name", i, name);
    params[i].name = given[i].name;
  }
  return params;
}

Params refilled(Params params, std::string_view name, const maskl_param* given, std::size_t count) {
  params = renamed(std::move(params), name, given, count);
  for (std::size_t i = 0; i < count; ++i) params[i].value = value_of(given[i].name, given[i].value);
  return params;
}

}  // namespace

void check_flags(std::uint32_t flags, std::uint32_t known) {
  if ((flags & ~known) != 0) fail(ErrorCode::unsupported, "MaskL {} lacks the flags {:#x}", version(), flags & ~known);
}

Params params_of(const maskl_param* given, std::size_t count) { return refilled({}, "params", given, count); }

void write(const MaskProperties& properties, maskl_mask_properties* given) {
  const std::size_t size = checked_size("properties", given);
  const maskl_mask_properties all{size,
                                  properties.looks_ahead,
                                  properties.varies_by_sequence,
                                  properties.reads_lengths,
                                  properties.window.has_value(),
                                  properties.window.value_or(0),
                                  properties.sink_keys};
  std::memset(given, 0, size);
  std::memcpy(given, &all, std::min(size, sizeof all));
}

Source source_of(const maskl_source* given) {
  const maskl_source source = current("source", given);
  return {source.mask != nullptr ? source.mask : "", source.score != nullptr ? source.score : "",
          refilled({}, "constants", source.constants, source.constant_count)};
}

const Inputs& inputs_of(const maskl_inputs* given, bool may_lack_qkv) {
  thread_local Inputs inputs;
  const maskl_inputs in = current("inputs", given);
  const bool lacks_qkv = may_lack_qkv && in.q == nullptr && in.k == nullptr && in.v == nullptr;
  inputs = {.q = lacks_qkv ? Tensor{} : tensor_of("q", in.q),
            .k = lacks_qkv ? Tensor{} : tensor_of("k", in.k),
            .v = lacks_qkv ? Tensor{} : tensor_of("v", in.v),
            .params = refilled(std::move(inputs.params), "params", in.params, in.param_count)};
#define MASKL_READ(name, is_planned) read(#name, in.name, inputs.name);
  MASKL_INPUT_OPTIONS(MASKL_READ)
#undef MASKL_READ
  return inputs;
}

Capacity capacity_of(const maskl_capacity* given) {
  const maskl_capacity in = current("capacity", given);
  const auto like = [&](std::int32_t dtype) {
    const maskl_tensor scalar{nullptr, in.device, dtype, 0, {}, {}};
    return tensor_of("capacity", &scalar);
  };
  return {.device = like(in.dtype).device,
          .dtype = like(in.dtype).dtype,
          .head_dim = in.head_dim,
          .value_dim = in.value_dim,
          .kv_dtype = like(in.kv_dtype != 0 ? in.kv_dtype : in.dtype).dtype,
          .heads = in.heads,
          .kv_heads = in.kv_heads,
          .batch = in.batch,
          .max_q_len = in.max_q_len,
          .max_kv_len = in.max_kv_len,
          .q_tokens = in.q_tokens,
          .kv_tokens = in.kv_tokens,
          .page_size = in.page_size,
          .params = params_of(in.params, in.param_count)};
}

Outputs outputs_of(const maskl_outputs* given) {
  const maskl_outputs outputs = current("outputs", given);
  return {tensor_of("out", outputs.out), optional_tensor("lse", outputs.lse)};
}

const Gradients& gradients_of(const maskl_gradients* given) {
  thread_local Gradients gradients;
  const maskl_gradients in = current("gradients", given);
  gradients = {.d_out = tensor_of("d_out", in.d_out),
               .d_lse = optional_tensor("d_lse", in.d_lse),
               .dq = tensor_of("dq", in.dq),
               .dk = tensor_of("dk", in.dk),
               .dv = tensor_of("dv", in.dv),
               .d_params = refilled(std::move(gradients.d_params), "d_params", in.d_params, in.d_param_count),
               .d_sinks = optional_tensor("d_sinks", in.d_sinks)};
  return gradients;
}

Gradients wanted_gradients_of(const maskl_gradients* given) {
  const maskl_gradients in = current("gradients", given);
  return {.d_params = renamed({}, "d_params", in.d_params, in.d_param_count)};
}

Signature signature_of(const maskl_signature* given) {
  const maskl_signature in = current("signature", given);
  Signature signature = maskl::signature_of(inputs_of(in.inputs));
  if (in.gradients == nullptr) return signature;
  signature.backward = true;
  for (const Param& wanted : wanted_gradients_of(in.gradients).d_params) signature.d_params.push_back(wanted.name);
  return signature;
}

RunOptions options_of(const maskl_run_options* given) {
  if (given == nullptr) return {};
  const maskl_run_options options = current("options", given);
  RunOptions converted{
      .stream = options.stream, .workspace = {options.workspace, options.workspace_bytes}, .threads = options.threads};
  std::uint32_t known = 0;
#define MASKL_READ(name, flag) converted.name = (options.flags & (flag)) != 0, known |= (flag);
  MASKL_RUN_FLAGS(MASKL_READ)
#undef MASKL_READ
  check_flags(options.flags, known);
  return converted;
}

ExportOptions options_of(const maskl_export_options* given) {
  if (given == nullptr) return {};
  const maskl_export_options options = current("options", given);
  if (options.arch_count > 0) required("archs", options.archs);
  ExportOptions converted;
  for (const char* arch : std::span(options.archs, options.arch_count)) {
    converted.archs.emplace_back(&required("an entry of archs", arch));
  }
  return converted;
}

}  // namespace maskl::c
