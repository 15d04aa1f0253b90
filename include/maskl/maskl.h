/* MaskL's C99 interface. It keeps binary compatibility; maskl.hpp says in full what each thing means.
 *
 *   maskl_source source = {.size = sizeof source, .mask = "causal"};
 *   maskl_inputs inputs = {.size = sizeof inputs, .q = &q, .k = &k, .v = &v};
 *   maskl_outputs outputs = {.size = sizeof outputs, .out = &out};
 *   maskl_attention* attention;
 *   if (maskl_compile(&source, &attention) || maskl_forward(attention, NULL, &inputs, &outputs, NULL))
 *     puts(maskl_last_error()->message);
 *   maskl_attention_destroy(attention);
 *
 * Zero is the default of every field, and null options are the default ones. A struct that starts with `size` grows
 * at its end: set that to its sizeof, and zero the fields that you do not set. The other structs never change.
 * No call keeps a pointer to a struct or a string. Handles are as safe between threads as their C++ classes. */
#ifndef MASKL_MASKL_H
#define MASKL_MASKL_H

/* NOLINTBEGIN(modernize-*) */
#include <stddef.h>
#include <stdint.h>

#include "maskl/export.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Later releases may add codes. */
typedef int32_t maskl_status;
enum {
  MASKL_OK = 0,
  MASKL_ERROR_SYNTAX = 1,
  MASKL_ERROR_TYPE = 2,
  MASKL_ERROR_LIMIT = 3,
  MASKL_ERROR_BINDING = 4,
  MASKL_ERROR_ARGUMENT = 5,
  MASKL_ERROR_BAD_READ = 6,
  MASKL_ERROR_UNSUPPORTED = 7,
  MASKL_ERROR_UNAVAILABLE = 8,
  MASKL_ERROR_COMPILER = 9,
  MASKL_ERROR_DEVICE = 10,
  MASKL_ERROR_OUT_OF_MEMORY = 11,
  MASKL_ERROR_INTERNAL = 12
};

enum { MASKL_SPAN_NONE = 0, MASKL_SPAN_MASK = 1, MASKL_SPAN_SCORE = 2 };

typedef struct maskl_error {
  size_t size;
  maskl_status status;
  int32_t span;      /* MASKL_SPAN_*: the text that the error lies in. */
  size_t begin, end; /* Byte offsets in that text; the end is exclusive. */
  const char* message;
} maskl_error;

/* This thread's latest failure, which lasts until its next one. Never null. */
MASKL_API const maskl_error* maskl_last_error(void);

/* The release, as "major.minor.patch". */
MASKL_API const char* maskl_version(void);

enum {
  MASKL_BOOL = 0,
  MASKL_U8 = 1,
  MASKL_I8 = 2,
  MASKL_I16 = 3,
  MASKL_I32 = 4,
  MASKL_I64 = 5,
  MASKL_F16 = 6,
  MASKL_BF16 = 7,
  MASKL_F32 = 8,
  MASKL_F64 = 9,
  MASKL_E4M3 = 10,
  MASKL_E5M2 = 11
};

enum { MASKL_DEVICE_CPU = 0, MASKL_DEVICE_CUDA = 1 };

typedef struct maskl_device {
  int32_t kind;
  int32_t index;
} maskl_device;

enum { MASKL_MAX_RANK = 6 };

/* A view that owns nothing. Strides count elements, and have no default. */
typedef struct maskl_tensor {
  void* data;
  maskl_device device;
  int32_t dtype;
  int32_t rank;
  int64_t shape[MASKL_MAX_RANK];
  int64_t strides[MASKL_MAX_RANK];
} maskl_tensor;

/* A view in row-major order. A bad rank or shape gives one that the call which receives it refuses. */
MASKL_API maskl_tensor maskl_view(const void* data, int32_t dtype, maskl_device device, int32_t rank,
                                  const int64_t* shape);

enum {
  MASKL_VALUE_NONE = 0,
  MASKL_VALUE_BOOL = 1,   /* in `integer` */
  MASKL_VALUE_INT = 2,    /* in `integer` */
  MASKL_VALUE_FLOAT = 3,  /* in `real` */
  MASKL_VALUE_TENSOR = 4, /* in `tensor` */
  MASKL_VALUE_END = 5,    /* As q_offset: the last query lines up with the last key. */
  MASKL_VALUE_DOUBLE = 6  /* From maskl_double, which puts its bits in `integer`. */
};

typedef struct maskl_value {
  int32_t kind;
  float real;
  int64_t integer;
  const maskl_tensor* tensor;
} maskl_value;

/* A float with all 64 bits, such as a Unix time. It serves wherever MASKL_VALUE_FLOAT does. */
MASKL_API maskl_value maskl_double(double number);

typedef struct maskl_param {
  const char* name;
  maskl_value value;
} maskl_param;

typedef struct maskl_source {
  size_t size;
  const char* mask;
  const char* score;
  const maskl_param* constants;
  size_t constant_count;
} maskl_source;

typedef struct maskl_inputs {
  size_t size;
  const maskl_tensor *q, *k, *v;
  const maskl_param* params;
  size_t param_count;
  maskl_value scale;
  maskl_value q_offset, kv_offset;
  const maskl_tensor *cu_seqlens_q, *cu_seqlens_kv;
  const maskl_tensor *q_lens, *kv_lens;
  maskl_value max_q_len, max_kv_len;
  const maskl_tensor* page_table;
  maskl_value k_scale, v_scale;
  const maskl_tensor* sinks;
  float dropout;
  maskl_value seed;
  maskl_value q_scale;
  const maskl_tensor* q_tail;
} maskl_inputs;

typedef struct maskl_outputs {
  size_t size;
  const maskl_tensor *out, *lse;
} maskl_outputs;

/* maskl_backward reads the first two tensors, and overwrites the rest. */
typedef struct maskl_gradients {
  size_t size;
  const maskl_tensor *d_out, *d_lse;
  const maskl_tensor *dq, *dk, *dv;
  const maskl_param* d_params;
  size_t d_param_count;
  const maskl_tensor* d_sinks;
} maskl_gradients;

/* Which machine code is meant. Of the inputs, the types and head dims matter, and their data may be null. */
typedef struct maskl_signature {
  size_t size;
  const maskl_inputs* inputs;
  const maskl_gradients* gradients; /* If not null, adds backward. Only the names in d_params are read. */
} maskl_signature;

enum {
  MASKL_RUN_CHECK_READS = 1,
  MASKL_RUN_BATCH_INVARIANT = 2,
  MASKL_RUN_FOR_BACKWARD = 4,
  MASKL_RUN_DETERMINISTIC = 8,
  MASKL_RUN_TRUST_READS = 16,
  MASKL_RUN_CLEAR_UNUSED = 32
};

typedef struct maskl_run_options {
  size_t size;
  void* stream; /* A CUstream or cudaStream_t. */
  void* workspace;
  size_t workspace_bytes;
  uint32_t flags; /* MASKL_RUN_* */
  int32_t threads;
} maskl_run_options;

typedef struct maskl_attention maskl_attention;
typedef struct maskl_plan maskl_plan;

/* A call that makes a handle or a block of memory sets it to null if it fails. Destroying null does nothing. */
MASKL_API maskl_status maskl_compile(const maskl_source* source, maskl_attention** attention);
MASKL_API void maskl_attention_destroy(maskl_attention* attention);

/* As maskl::MaskProperties in properties.hpp. The caller sets `size`, and the rest is overwritten. */
typedef struct maskl_mask_properties {
  size_t size;
  int32_t looks_ahead, varies_by_sequence, reads_lengths;
  int32_t has_window;
  int64_t window, sink_keys;
} maskl_mask_properties;

MASKL_API maskl_status maskl_properties(const maskl_attention* attention, const maskl_param* params, size_t param_count,
                                        maskl_mask_properties* properties);

/* Another thread may prepare while this one runs other signatures. Asking whether it is done does not wait. */
MASKL_API maskl_status maskl_prepare(const maskl_attention* attention, const maskl_signature* signature);
MASKL_API maskl_status maskl_is_prepared(const maskl_attention* attention, const maskl_signature* signature,
                                         int32_t* is_prepared);

MASKL_API maskl_status maskl_plan_bytes(const maskl_attention* attention, const maskl_inputs* inputs,
                                        const maskl_run_options* options, size_t* bytes);
MASKL_API maskl_status maskl_workspace_bytes(const maskl_attention* attention, const maskl_inputs* inputs,
                                             const maskl_run_options* options, size_t* bytes);
/* Of the gradients, only the names in d_params are read. */
MASKL_API maskl_status maskl_backward_workspace_bytes(const maskl_attention* attention, const maskl_inputs* inputs,
                                                      const maskl_gradients* gradients,
                                                      const maskl_run_options* options, size_t* bytes);

/* A plan may outlive its attention. */
MASKL_API maskl_status maskl_plan_create(const maskl_attention* attention, const maskl_inputs* inputs,
                                         const maskl_run_options* options, maskl_plan** plan);
/* With null inputs, it reads the tensors that the plan already has. For a capacity's plan, q, k and v may be null. */
MASKL_API maskl_status maskl_plan_update(maskl_plan* plan, const maskl_inputs* inputs,
                                         const maskl_run_options* options);
MASKL_API void maskl_plan_destroy(maskl_plan* plan);

/* As maskl::Capacity in capacity.hpp. */
typedef struct maskl_capacity {
  size_t size;
  maskl_device device;
  int32_t dtype, kv_dtype; /* A kv_dtype of 0 means dtype. */
  int32_t head_dim, value_dim;
  int64_t heads, kv_heads;
  int64_t batch, max_q_len, max_kv_len;
  int64_t q_tokens, kv_tokens;
  int64_t page_size;
  const maskl_param* params;
  size_t param_count;
} maskl_capacity;

/* One plan for every batch up to those bounds. It is empty until maskl_plan_update is given inputs. */
MASKL_API maskl_status maskl_plan_create_for(const maskl_attention* attention, const maskl_capacity* capacity,
                                             const maskl_run_options* options, maskl_plan** plan);
MASKL_API maskl_status maskl_plan_bytes_for(const maskl_attention* attention, const maskl_capacity* capacity,
                                            const maskl_run_options* options, size_t* bytes);
MASKL_API maskl_status maskl_workspace_bytes_for(const maskl_attention* attention, const maskl_capacity* capacity,
                                                 const maskl_run_options* options, size_t* bytes);

/* With a null plan, it plans first. */
MASKL_API maskl_status maskl_forward(const maskl_attention* attention, const maskl_plan* plan,
                                     const maskl_inputs* inputs, const maskl_outputs* outputs,
                                     const maskl_run_options* options);

/* Takes the inputs and outputs, lse included, of a forward call. The plan is null, or MASKL_RUN_FOR_BACKWARD made it.
 */
MASKL_API maskl_status maskl_backward(const maskl_attention* attention, const maskl_plan* plan,
                                      const maskl_inputs* inputs, const maskl_outputs* outputs,
                                      const maskl_gradients* gradients, const maskl_run_options* options);

enum { MASKL_CHECK_NO_WAIT = 1 };

/* These fail, once, with the latest fault that a GPU has reported. They wait for it first, unless the flag is set. */
MASKL_API maskl_status maskl_check(const maskl_attention* attention, uint32_t flags);
MASKL_API maskl_status maskl_plan_check(const maskl_plan* plan, uint32_t flags);

MASKL_API maskl_status maskl_merge(const maskl_outputs* first, const maskl_outputs* second, const maskl_outputs* merged,
                                   const maskl_run_options* options);

enum { MASKL_BLOCK_EMPTY = 0, MASKL_BLOCK_PARTIAL = 1, MASKL_BLOCK_FULL = 2 };

/* Gives u8 [batch or 1, heads or 1, rows, columns] in host memory, whose data is for maskl_free. */
MASKL_API maskl_status maskl_block_mask(const maskl_attention* attention, const maskl_inputs* inputs,
                                        int64_t block_rows, int64_t block_columns, const maskl_run_options* options,
                                        maskl_tensor* blocks);

typedef struct maskl_export_options {
  size_t size;
  const char* const* archs; /* Such as "sm_80"; with none, sm_90a. */
  size_t arch_count;
} maskl_export_options;

/* `signatures` points to `count` pointers. The bytes are for maskl_free. */
MASKL_API maskl_status maskl_export_bundle(const maskl_attention* attention, const maskl_signature* const* signatures,
                                           size_t count, const maskl_export_options* options, void** bytes,
                                           size_t* byte_count);

enum { MASKL_LOAD_FORBID_COMPILING = 1 };

MASKL_API maskl_status maskl_load_bundle(const void* bytes, size_t byte_count, uint32_t flags,
                                         maskl_attention** attention);

MASKL_API void maskl_free(void* memory);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*) */

#endif
