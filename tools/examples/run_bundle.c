/* Runs an exported bundle from C99, on the GPU if there is one, and checks the result. It also checks that NVRTC was
 * never loaded.
 *
 *   masklc export 'causal && doc[q] == doc[kv]' --type 'doc=i32[1]' --layout contiguous -o documents.maskl
 *   run_bundle documents.maskl
 *
 * Unless the GPU is a Hopper, the export also needs its --arch.
 */
#include <dlfcn.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "maskl/maskl.h"

enum { HEADS = 2, TOKENS = 600, DIM = 128, ELEMENTS = HEADS * TOKENS * DIM };

typedef uint16_t bf16; /* the upper half of a float */

static bf16 q[ELEMENTS], k[ELEMENTS], v[ELEMENTS], out[ELEMENTS];
static int32_t doc[TOKENS];

static void require(int holds, const char* otherwise) {
  if (holds) return;
  fprintf(stderr, "%s\n", otherwise);
  exit(1);
}

static void check(maskl_status status) {
  if (status != MASKL_OK) require(0, maskl_last_error()->message);
}

/* An application would link the driver or the CUDA runtime. This one opens the driver, so that it runs without one. */
static struct {
  int (*allocate)(void** device, size_t bytes);
  int (*to_device)(void* device, const void* host, size_t bytes);
  int (*to_host)(void* host, const void* device, size_t bytes);
} cuda;

static void bind(void* library, const char* name, void* function) {
  void* address = dlsym(library, name);
  require(address != NULL, "the NVIDIA driver lacks a function");
  memcpy(function, &address, sizeof address);
}

/* Makes the primary context of GPU 0 current, as the CUDA runtime would. Returns whether there is a GPU. */
static int open_gpu(void) {
  int (*init)(unsigned flags);
  int (*get_device)(int* device, int index);
  int (*retain_context)(void** context, int device);
  int (*set_context)(void* context);
  int device;
  void* context;
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == NULL) return 0;
  bind(library, "cuInit", &init);
  bind(library, "cuDeviceGet", &get_device);
  bind(library, "cuDevicePrimaryCtxRetain", &retain_context);
  bind(library, "cuCtxSetCurrent", &set_context);
  bind(library, "cuMemAlloc_v2", &cuda.allocate);
  bind(library, "cuMemcpyHtoD_v2", &cuda.to_device);
  bind(library, "cuMemcpyDtoH_v2", &cuda.to_host);
  return init(0) == 0 && get_device(&device, 0) == 0 && retain_context(&context, device) == 0 &&
         set_context(context) == 0;
}

/* A view of the host's array, or of a copy of it on the GPU. */
static maskl_tensor place(maskl_device device, void* data, size_t bytes, int32_t dtype, int32_t rank,
                          const int64_t* shape) {
  void* placed = data;
  if (device.kind == MASKL_DEVICE_CUDA) {
    require(cuda.allocate(&placed, bytes) == 0 && cuda.to_device(placed, data, bytes) == 0, "cannot copy to the GPU");
  }
  return maskl_view(placed, dtype, device, rank, shape);
}

static maskl_attention* load(const char* path, uint32_t flags) {
  FILE* file = fopen(path, "rb");
  require(file != NULL && fseek(file, 0, SEEK_END) == 0 && ftell(file) > 0, "cannot open the bundle");
  const size_t size = (size_t)ftell(file);
  void* bytes = malloc(size);
  require(bytes != NULL && fseek(file, 0, SEEK_SET) == 0 && fread(bytes, 1, size, file) == size,
          "cannot read the bundle");
  fclose(file);

  maskl_attention* attention;
  check(maskl_load_bundle(bytes, size, flags, &attention));
  free(bytes);
  return attention;
}

static void attend(const maskl_attention* attention, maskl_device device) {
  const int64_t shape[] = {1, HEADS, TOKENS, DIM};
  const maskl_tensor queries = place(device, q, sizeof q, MASKL_BF16, 4, shape);
  const maskl_tensor keys = place(device, k, sizeof k, MASKL_BF16, 4, shape);
  const maskl_tensor values = place(device, v, sizeof v, MASKL_BF16, 4, shape);
  const maskl_tensor result = place(device, out, sizeof out, MASKL_BF16, 4, shape);
  const maskl_tensor ids = place(device, doc, sizeof doc, MASKL_I32, 1, &shape[2]);

  const maskl_param params[] = {{"doc", {.kind = MASKL_VALUE_TENSOR, .tensor = &ids}}};
  const maskl_inputs inputs = {
      .size = sizeof inputs, .q = &queries, .k = &keys, .v = &values, .params = params, .param_count = 1};
  const maskl_outputs outputs = {.size = sizeof outputs, .out = &result};
  maskl_plan* plan;
  check(maskl_plan_create(attention, &inputs, NULL, &plan));
  check(maskl_forward(attention, plan, &inputs, &outputs, NULL));
  maskl_plan_destroy(plan);

  /* The copy waits for the default stream. */
  if (device.kind == MASKL_DEVICE_CUDA) require(cuda.to_host(out, result.data, sizeof out) == 0, "the GPU failed");
}

static void fill_randomly(bf16* values) {
  for (int i = 0; i < ELEMENTS; ++i) {
    const float value = (float)(rand() % 2001 - 1000) / 577; /* of variance 1 */
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    values[i] = (bf16)(bits >> 16);
  }
}

static double element(const bf16* tensor, int head, int token, int d) {
  const uint32_t bits = (uint32_t)tensor[(head * TOKENS + token) * DIM + d] << 16;
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

/* The relative L2 error of every seventh row, against the definition in float64. */
static double error_of_head(int head) {
  double error = 0, norm = 0;
  for (int row = 0; row < TOKENS; row += 7) {
    double sums[DIM] = {0}, total = 0;
    for (int key = row; key >= 0 && doc[key] == doc[row]; --key) {
      double logit = 0;
      for (int d = 0; d < DIM; ++d) logit += element(q, head, row, d) * element(k, head, key, d);
      const double weight = exp(logit / sqrt(DIM));
      total += weight;
      for (int d = 0; d < DIM; ++d) sums[d] += weight * element(v, head, key, d);
    }
    for (int d = 0; d < DIM; ++d) {
      error += pow(element(out, head, row, d) - sums[d] / total, 2);
      norm += pow(sums[d] / total, 2);
    }
  }
  return sqrt(error / norm);
}

static int is_nvrtc_loaded(void) {
  char line[4096];
  int found = 0;
  FILE* maps = fopen("/proc/self/maps", "r");
  require(maps != NULL, "cannot read /proc/self/maps");
  while (fgets(line, sizeof line, maps) != NULL) found |= strstr(line, "libnvrtc") != NULL;
  fclose(maps);
  return found;
}

int main(int argc, char** argv) {
  require(argc == 2, "usage: run_bundle FILE");
  fill_randomly(q);
  fill_randomly(k);
  fill_randomly(v);
  for (int token = 0; token < TOKENS; ++token) doc[token] = token / 250;

  /* A bundle holds GPU code alone. The CPU compiles the bundle's text. */
  const int on_gpu = open_gpu();
  maskl_attention* attention = load(argv[1], on_gpu ? MASKL_LOAD_FORBID_COMPILING : 0);
  attend(attention, (maskl_device){on_gpu ? MASKL_DEVICE_CUDA : MASKL_DEVICE_CPU, 0});
  maskl_attention_destroy(attention);

  require(!is_nvrtc_loaded(), "NVRTC was loaded");
  printf("MaskL %s ran the bundle on the %s, and NVRTC was never loaded\n", maskl_version(), on_gpu ? "GPU" : "CPU");
  for (int head = 0; head < HEADS; ++head) {
    const double error = error_of_head(head);
    printf("head %d: error %.1e against float64\n", head, error);
    require(error <= 4e-3, "that is past the bound of 4e-3");
  }
  return 0;
}
