// Elementary functions of a `Pack`. No formula elsewhere looks at a number's bits.
#pragma once

#include "angles.h"

namespace ntkbatch {
namespace {

// (e^r - 1 - r) / r^2 on |r| <= log(2) / 2: its Taylor series, economized with Chebyshev's.
template <class T>
struct ExpSeries;

template <>
struct ExpSeries<float> {
  float terms[5] = {0.5f, 0.16666577f, 0.041666465f, 0.00836317557f, 0.00139336435f};
};

template <>
struct ExpSeries<double> {
  double terms[10] = {0.5000000000000001,     0.16666666666666669,   0.04166666666662416,
                      0.008333333333326136,   0.0013888888917198586, 0.0001984126987480218,
                      2.4801521319879672e-05, 2.755725542387983e-06, 2.7620076916113323e-07,
                      2.5105207064644226e-08};
};

// e^x = 2 half (1 + rest), where `half` is a power of two, 0 or infinite. A NaN is left in `rest`.
template <class T, int N>
struct Exponential {
  Pack<T, N> half, rest;

  NTKBATCH_INLINE explicit Exponential(const Pack<T, N>& argument) {
    using P = Pack<T, N>;
    constexpr double kLog2 = 0.6931471805599453, kHigh = 0.693359375;  // n kHigh is exact.
    constexpr double kLow = -2.1219444005469058e-4;
    constexpr int kBias = Number<T>::kIsDouble ? 1023 : 127;
    // Adding this rounds to an integer n, and leaves the exponent of 2^(n - 1) in the last bits.
    constexpr T kRounder = 1.5 / Number<T>::kEpsilon + (kBias - 1);
    constexpr ExpSeries<T> kSeries{};
    P x = min(T((kBias + 2) * kLog2), max(T((1 - kBias) * kLog2), argument));
    P rounded = fma(x, T(1 / kLog2), kRounder), n = rounded - kRounder;
    P r = fma(n, T(-kLow), fma(n, T(-kHigh), x));
    half = last_bits_as_exponent(rounded), rest = fma(r * r, polynomial(kSeries.terms, r), r);
  }
};

template <class T, int N>
NTKBATCH_INLINE Pack<T, N> exp(const Pack<T, N>& x) {
  Exponential<T, N> e(x);
  return e.half * fma(e.rest, T(2), T(2));
}

// e^x - 1, for x below the logarithm of half of the largest number.
template <class T, int N>
NTKBATCH_INLINE Pack<T, N> expm1(const Pack<T, N>& x) {
  Exponential<T, N> e(x);
  Pack<T, N> power = e.half + e.half;
  return fma(power, e.rest, power - T(1));
}

// Of one coefficient.
#if defined(__CUDACC__)
NTKBATCH_INLINE double sin(double x) { return ::sin(x); }
NTKBATCH_INLINE double cos(double x) { return ::cos(x); }
#else
NTKBATCH_INLINE double sin(double x) { return __builtin_sin(x); }
NTKBATCH_INLINE double cos(double x) { return __builtin_cos(x); }
#endif

}  // namespace
}  // namespace ntkbatch
