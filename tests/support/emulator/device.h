// What CUDA gives a kernel, on the host. Included before kernels.cu, which is compiled unchanged.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#define __global__ __attribute__((visibility("default")))
#define __grid_constant__
#define __launch_bounds__(...)

struct Dimension {
  unsigned x;
};

// These are of driver.cc, which runs one launch at a time.
#pragma GCC visibility push(default)
extern Dimension threadIdx, blockIdx, blockDim, gridDim;
extern double* shared_memory;
void __syncthreads();
std::uint64_t exchange_in_warp(unsigned mask, std::uint64_t value, int apart);
#pragma GCC visibility pop

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int apart) {
  std::uint64_t word = 0;
  std::memcpy(&word, &value, sizeof value);
  word = exchange_in_warp(mask, word, apart);
  std::memcpy(&value, &word, sizeof value);
  return value;
}

template <class T>
T atomicAdd(T* total, T value) {
  T old = *total;
  *total = old + value;
  return old;
}

// The GPU's quick forms may be two roundings off, and the quotient is 0 for a huge divisor.
inline float sqrt_approx(float x) { return sqrtf(x) * (1 + 0x1p-23f); }
inline float __fdividef(float a, float b) {
  return fabsf(b) > 0x1p126f ? a * 0 : a / b * (1 - 0x1p-23f);
}
