// The functions of maskl.h. No exception leaves them.
#include <algorithm>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <new>

#include "api/c/convert.hpp"

struct maskl_attention {
  maskl::Attention held;
};

struct maskl_plan {
  maskl::Plan held;
};

namespace {

using namespace maskl::c;

static_assert(MASKL_ERROR_INTERNAL == static_cast<int>(maskl::ErrorCode::internal));

thread_local maskl_error last_error{sizeof(maskl_error), MASKL_OK, MASKL_SPAN_NONE, 0, 0, ""};

maskl_status record(maskl_status status, const char* message, std::optional<maskl::Span> span = {}) noexcept {
  thread_local std::string text;
  last_error = {sizeof(maskl_error), status, MASKL_SPAN_NONE, 0, 0, nullptr};
  try {
    last_error.message = text.assign(message).c_str();
  } catch (const std::bad_alloc&) {
    last_error.message = "there is not enough memory for this error's message";
  }
  if (span) {
    last_error.span = span->in_score ? MASKL_SPAN_SCORE : MASKL_SPAN_MASK;
    last_error.begin = span->begin;
    last_error.end = span->end;
  }
  return status;
}

template <class Action>
maskl_status guarded(Action action) {
  try {
    action();
    return MASKL_OK;
  } catch (const maskl::Error& error) {
    return record(static_cast<maskl_status>(error.code()), error.what(), error.span());
  } catch (const std::bad_alloc&) {
    return record(MASKL_ERROR_OUT_OF_MEMORY, "there is not enough host memory");
  } catch (const std::exception& error) {
    return record(MASKL_ERROR_INTERNAL, error.what());
  }
}

/// Zeroes the result first, so that a failure leaves nothing to free.
template <class Result, class Make>
maskl_status giving(const char* name, Result* result, Make make) {
  return guarded([&] {
    required(name, result) = {};
    *result = make();
  });
}

const maskl::Attention& held(const maskl_attention* attention) { return required("attention", attention).held; }

void check(const maskl::Status& status, std::uint32_t flags) {
  check_flags(flags, MASKL_CHECK_NO_WAIT);
  (flags & MASKL_CHECK_NO_WAIT) != 0 ? status.poll() : status.check();
}

void* copy_for_caller(const void* data, std::size_t bytes) {
  void* copy = std::malloc(std::max<std::size_t>(bytes, 1));
  if (copy == nullptr) throw std::bad_alloc();
  return bytes == 0 ? copy : std::memcpy(copy, data, bytes);
}

}  // namespace

const maskl_error* maskl_last_error() { return &last_error; }

const char* maskl_version() { return maskl::version(); }

maskl_tensor maskl_view(const void* data, int32_t dtype, maskl_device device, int32_t rank, const int64_t* shape) {
  maskl_tensor tensor{const_cast<void*>(data), device, dtype, shape == nullptr && rank != 0 ? -1 : rank, {}, {}};
  if (rank > MASKL_MAX_RANK) return tensor;
  int64_t stride = 1;
  for (int32_t axis = tensor.rank; axis > 0; --axis) {
    tensor.shape[axis - 1] = shape[axis - 1];
    tensor.strides[axis - 1] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(shape[axis - 1], 1), &stride)) stride = INT64_MAX;
  }
  return tensor;
}

maskl_value maskl_double(double number) { return {MASKL_VALUE_DOUBLE, 0, std::bit_cast<int64_t>(number), nullptr}; }

maskl_status maskl_compile(const maskl_source* source, maskl_attention** attention) {
  return giving("attention", attention, [&] { return new maskl_attention{maskl::compile(source_of(source))}; });
}

void maskl_attention_destroy(maskl_attention* attention) { delete attention; }

maskl_status maskl_properties(const maskl_attention* attention, const maskl_param* params, size_t param_count,
                              maskl_mask_properties* properties) {
  return guarded([&] { write(properties_of(held(attention), params_of(params, param_count)), properties); });
}

maskl_status maskl_prepare(const maskl_attention* attention, const maskl_signature* signature) {
  return guarded([&] { held(attention).prepare(signature_of(signature)); });
}

maskl_status maskl_is_prepared(const maskl_attention* attention, const maskl_signature* signature,
                               int32_t* is_prepared) {
  return giving("is_prepared", is_prepared, [&] { return held(attention).is_prepared(signature_of(signature)); });
}

maskl_status maskl_plan_bytes(const maskl_attention* attention, const maskl_inputs* inputs,
                              const maskl_run_options* options, size_t* bytes) {
  return giving("bytes", bytes, [&] { return held(attention).plan_bytes(inputs_of(inputs), options_of(options)); });
}

maskl_status maskl_workspace_bytes(const maskl_attention* attention, const maskl_inputs* inputs,
                                   const maskl_run_options* options, size_t* bytes) {
  return giving("bytes", bytes,
                [&] { return held(attention).workspace_bytes(inputs_of(inputs), options_of(options)); });
}

maskl_status maskl_backward_workspace_bytes(const maskl_attention* attention, const maskl_inputs* inputs,
                                            const maskl_gradients* gradients, const maskl_run_options* options,
                                            size_t* bytes) {
  return giving("bytes", bytes, [&] {
    return held(attention).backward_workspace_bytes(inputs_of(inputs), wanted_gradients_of(gradients),
                                                    options_of(options));
  });
}

maskl_status maskl_plan_create(const maskl_attention* attention, const maskl_inputs* inputs,
                               const maskl_run_options* options, maskl_plan** plan) {
  return giving("plan", plan,
                [&] { return new maskl_plan{held(attention).plan(inputs_of(inputs), options_of(options))}; });
}

maskl_status maskl_plan_update(maskl_plan* plan, const maskl_inputs* inputs, const maskl_run_options* options) {
  return guarded([&] {
    if (inputs == nullptr) return required("plan", plan).held.update(options_of(options));
    required("plan", plan).held.update(inputs_of(inputs, true), options_of(options));
  });
}

maskl_status maskl_plan_create_for(const maskl_attention* attention, const maskl_capacity* capacity,
                                   const maskl_run_options* options, maskl_plan** plan) {
  return giving("plan", plan,
                [&] { return new maskl_plan{plan_for(held(attention), capacity_of(capacity), options_of(options))}; });
}

maskl_status maskl_plan_bytes_for(const maskl_attention* attention, const maskl_capacity* capacity,
                                  const maskl_run_options* options, size_t* bytes) {
  return giving("bytes", bytes,
                [&] { return plan_bytes_for(held(attention), capacity_of(capacity), options_of(options)); });
}

maskl_status maskl_workspace_bytes_for(const maskl_attention* attention, const maskl_capacity* capacity,
                                       const maskl_run_options* options, size_t* bytes) {
  return giving("bytes", bytes,
                [&] { return workspace_bytes_for(held(attention), capacity_of(capacity), options_of(options)); });
}

void maskl_plan_destroy(maskl_plan* plan) { delete plan; }

maskl_status maskl_forward(const maskl_attention* attention, const maskl_plan* plan, const maskl_inputs* inputs,
                           const maskl_outputs* outputs, const maskl_run_options* options) {
  return guarded([&] {
    if (plan == nullptr) return held(attention).forward(inputs_of(inputs), outputs_of(outputs), options_of(options));
    held(attention).forward(plan->held, inputs_of(inputs), outputs_of(outputs), options_of(options));
  });
}

maskl_status maskl_backward(const maskl_attention* attention, const maskl_plan* plan, const maskl_inputs* inputs,
                            const maskl_outputs* outputs, const maskl_gradients* gradients,
                            const maskl_run_options* options) {
  return guarded([&] {
    const auto run = [&](const auto&... planned) {
      held(attention).backward(planned..., inputs_of(inputs), outputs_of(outputs), gradients_of(gradients),
                               options_of(options));
    };
    plan == nullptr ? run() : run(plan->held);
  });
}

maskl_status maskl_check(const maskl_attention* attention, uint32_t flags) {
  return guarded([&] { check(held(attention).status(), flags); });
}

maskl_status maskl_plan_check(const maskl_plan* plan, uint32_t flags) {
  return guarded([&] { check(required("plan", plan).held.status(), flags); });
}

maskl_status maskl_merge(const maskl_outputs* first, const maskl_outputs* second, const maskl_outputs* merged,
                         const maskl_run_options* options) {
  return guarded([&] { merge(outputs_of(first), outputs_of(second), outputs_of(merged), options_of(options)); });
}

maskl_status maskl_block_mask(const maskl_attention* attention, const maskl_inputs* inputs, int64_t block_rows,
                              int64_t block_columns, const maskl_run_options* options, maskl_tensor* blocks) {
  return giving("blocks", blocks, [&] {
    const maskl::RunOptions run = options_of(options);
    const maskl::BlockMask mask = held(attention).block_mask(
        inputs_of(inputs), {block_rows, block_columns, run.stream, run.check_reads, run.threads, run.trust_reads});
    const std::array shape{mask.batch, mask.heads, mask.rows, mask.columns};
    return maskl_view(copy_for_caller(mask.blocks.data(), mask.blocks.size()), MASKL_U8, {}, 4, shape.data());
  });
}

maskl_status maskl_export_bundle(const maskl_attention* attention, const maskl_signature* const* signatures,
                                 size_t count, const maskl_export_options* options, void** bytes, size_t* byte_count) {
  return giving("bytes", bytes, [&] {
    required("byte_count", byte_count) = 0;
    std::vector<maskl::Signature> wanted;
    if (count > 0) required("signatures", signatures);
    for (const maskl_signature* signature : std::span(signatures, count)) wanted.push_back(signature_of(signature));
    const std::string bundle = export_bundle(held(attention), wanted, options_of(options));
    *byte_count = bundle.size();
    return copy_for_caller(bundle.data(), bundle.size());
  });
}

maskl_status maskl_load_bundle(const void* bytes, size_t byte_count, uint32_t flags, maskl_attention** attention) {
  return giving("attention", attention, [&] {
    check_flags(flags, MASKL_LOAD_FORBID_COMPILING);
    const std::string_view bundle(&required("bytes", static_cast<const char*>(bytes)), byte_count);
    const maskl::LoadOptions options{.allow_compiling = (flags & MASKL_LOAD_FORBID_COMPILING) == 0};
    return new maskl_attention{load_bundle(bundle, options).attention};
  });
}

void maskl_free(void* memory) { std::free(memory); }
