// Keeps a stream busy without loading the GPU, while a benchmark queues its calls.
#pragma once

extern "C" __global__ void maskl_idle(long long cycles) {
  const long long start = clock64();
  while (clock64() - start < cycles) {
  }
}
