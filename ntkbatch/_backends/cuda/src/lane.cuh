// `Pack` for a GPU, where a thread is one lane. `simd.h` says what each function does.
#pragma once

#include "../../native/src/call.h"

namespace ntkbatch {
namespace {

template <class T>
constexpr int kLanes = 1;

NTKBATCH_INLINE float fused(float a, float b, float c) { return ::fmaf(a, b, c); }
NTKBATCH_INLINE double fused(double a, double b, double c) { return ::fma(a, b, c); }
NTKBATCH_INLINE float root(float x) { return ::sqrtf(x); }
NTKBATCH_INLINE double root(double x) { return ::sqrt(x); }
NTKBATCH_INLINE float absolute(float x) { return ::fabsf(x); }
NTKBATCH_INLINE double absolute(double x) { return ::fabs(x); }
NTKBATCH_INLINE float quick_quotient(float a, float b) { return __fdividef(a, b); }
NTKBATCH_INLINE double quick_quotient(double a, double b) { return a / b; }
NTKBATCH_INLINE double quick_root(double x) { return ::sqrt(x); }
NTKBATCH_INLINE float quick_root(float x) {
#if defined(__CUDACC__)
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
#else
  return sqrt_approx(x);
#endif
}

#if defined(__CUDACC__)
NTKBATCH_INLINE float shifted(float x) { return __uint_as_float(__float_as_uint(x) << 23); }
NTKBATCH_INLINE double shifted(double x) {
  return __hiloint2double(unsigned(__double2loint(x)) << 20, 0);
}
#else
template <class T>
NTKBATCH_INLINE T shifted(T x) {
  std::uint64_t bits = 0;
  __builtin_memcpy(&bits, &x, sizeof x);
  bits <<= Number<T>::kFractionBits;
  __builtin_memcpy(&x, &bits, sizeof x);
  return x;
}
#endif

template <class T, int N = 1>
struct Pack {
  static_assert(N == 1);
  using Scalar = T;
  T v;

  Pack() = default;
  NTKBATCH_INLINE Pack(T value) : v(value) {}

  static NTKBATCH_INLINE Pack load(const Pack* from, Index = 1) { return *from; }
  static NTKBATCH_INLINE Pack broadcast(const T* from, Index) { return *from; }

  friend NTKBATCH_INLINE Pack operator+(Pack a, Pack b) { return a.v + b.v; }
  friend NTKBATCH_INLINE Pack operator-(Pack a, Pack b) { return a.v - b.v; }
  friend NTKBATCH_INLINE Pack operator*(Pack a, Pack b) { return a.v * b.v; }
  friend NTKBATCH_INLINE Pack operator/(Pack a, Pack b) { return a.v / b.v; }
  friend NTKBATCH_INLINE Pack operator-(Pack a) { return -a.v; }
  NTKBATCH_INLINE void operator+=(Pack other) { v += other.v; }

  friend NTKBATCH_INLINE Pack fma(Pack a, Pack b, Pack c) { return fused(a.v, b.v, c.v); }
  friend NTKBATCH_INLINE Pack sqrt(Pack a) { return root(a.v); }
  friend NTKBATCH_INLINE Pack quick_sqrt(Pack a) { return quick_root(a.v); }
  friend NTKBATCH_INLINE Pack quick_ratio(Pack a, Pack b) { return quick_quotient(a.v, b.v); }
  friend NTKBATCH_INLINE Pack abs(Pack a) { return absolute(a.v); }
  friend NTKBATCH_INLINE Pack last_bits_as_exponent(Pack a) { return shifted(a.v); }
  friend NTKBATCH_INLINE bool any_less(Pack a, T b) { return a.v < b; }
  friend NTKBATCH_INLINE Pack max(Pack a, Pack b) { return a.v > b.v ? a.v : b.v; }
  friend NTKBATCH_INLINE Pack min(Pack a, Pack b) { return a.v < b.v ? a.v : b.v; }
  friend NTKBATCH_INLINE Pack if_less(Pack a, Pack b, Pack then, Pack otherwise) {
    return a.v < b.v ? then.v : otherwise.v;
  }
  friend NTKBATCH_INLINE Pack difference_if_less(Pack a, Pack b, Pack c, Pack otherwise) {
    return a.v < b.v ? a.v - c.v : otherwise.v;
  }
};

}  // namespace
}  // namespace ntkbatch
