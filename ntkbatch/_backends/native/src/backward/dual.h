// Numbers that carry their derivatives in a few directions, so that a formula is written once.
#pragma once

#include "../elementary.h"

namespace ntkbatch {
namespace {

template <class P>
struct ScalarOf {
  using Type = typename P::Scalar;
};

template <>
struct ScalarOf<double> {
  using Type = double;
};

#define NTKBATCH_DUAL(number, derivative)                                   \
  Dual r;                                                                   \
  r.value = number;                                                         \
  NTKBATCH_UNROLL for (int i = 0; i < Directions; ++i) r.d[i] = derivative; \
  return r

// P is a `Pack`, or double for a coefficient.
template <class P, int Directions = 1>
struct Dual {
  using Scalar = typename ScalarOf<P>::Type;
  using T = Scalar;
  using Ref = const Dual&;
  P value, d[Directions];

  NTKBATCH_INLINE Dual(T constant = 0) : value(constant) {
    // A compiler may drop the addition of -0, and not that of 0.
    NTKBATCH_UNROLL for (int i = 0; i < Directions; ++i) d[i] = T(-0.0);
  }
  static NTKBATCH_INLINE Dual along(int direction, const P& value, const P& rate) {
    NTKBATCH_DUAL(value, i == direction ? rate : P(T(-0.0)));
  }
  // f(this), from f and its derivative there.
  NTKBATCH_INLINE Dual through(const P& f, const P& slope) const { NTKBATCH_DUAL(f, d[i] * slope); }

  friend NTKBATCH_INLINE Dual operator+(Ref a, Ref b) {
    NTKBATCH_DUAL(a.value + b.value, a.d[i] + b.d[i]);
  }
  friend NTKBATCH_INLINE Dual operator-(Ref a, Ref b) {
    NTKBATCH_DUAL(a.value - b.value, a.d[i] - b.d[i]);
  }
  friend NTKBATCH_INLINE Dual operator-(Ref a) { NTKBATCH_DUAL(-a.value, -a.d[i]); }
  friend NTKBATCH_INLINE Dual operator*(Ref a, Ref b) {
    NTKBATCH_DUAL(a.value * b.value, a.d[i] * b.value + a.value * b.d[i]);
  }
  friend NTKBATCH_INLINE Dual operator*(Ref a, T b) { return a.through(a.value * b, b); }
  friend NTKBATCH_INLINE Dual operator*(T a, Ref b) { return b * a; }
  friend NTKBATCH_INLINE Dual operator/(Ref a, Ref b) {
    const P inverse = P(T(1)) / b.value;
    NTKBATCH_DUAL(a.value * inverse, (a.d[i] - r.value * b.d[i]) * inverse);
  }
  NTKBATCH_INLINE void operator+=(Ref other) { *this = *this + other; }

  friend NTKBATCH_INLINE Dual fma(Ref a, Ref b, Ref c) {
    NTKBATCH_DUAL(fma(a.value, b.value, c.value),
                  fma(a.d[i], b.value, fma(a.value, b.d[i], c.d[i])));
  }
  friend NTKBATCH_INLINE Dual fma(Ref a, T b, Ref c) {
    NTKBATCH_DUAL(fma(a.value, b, c.value), fma(a.d[i], b, c.d[i]));
  }
  friend NTKBATCH_INLINE Dual quick_ratio(Ref a, Ref b) { return a / b; }
  // At 0 its derivative counts as 0. That is the cusp of a kernel at parallel inputs.
  friend NTKBATCH_INLINE Dual sqrt(Ref a) {
    const P root = sqrt(a.value);
    return a.through(root, if_less(T(0), root, T(0.5) / root, T(0)));
  }
  friend NTKBATCH_INLINE Dual quick_sqrt(Ref a) { return sqrt(a); }

  friend NTKBATCH_INLINE Dual if_less(Ref a, Ref b, Ref then, Ref otherwise) {
    NTKBATCH_DUAL(if_less(a.value, b.value, then.value, otherwise.value),
                  if_less(a.value, b.value, then.d[i], otherwise.d[i]));
  }
  friend NTKBATCH_INLINE bool any_less(Ref a, T b) { return any_less(a.value, b); }
  friend NTKBATCH_INLINE Dual abs(Ref a) { return if_less(a, T(0), -a, a); }
  friend NTKBATCH_INLINE Dual min(Ref a, Ref b) { return if_less(a, b, a, b); }
  friend NTKBATCH_INLINE Dual max(Ref a, Ref b) { return if_less(b, a, a, b); }

  friend NTKBATCH_INLINE Dual exp(Ref a) {
    const P power = exp(a.value);
    return a.through(power, power);
  }
  friend NTKBATCH_INLINE Dual expm1(Ref a) {
    const P less_one = expm1(a.value);
    return a.through(less_one, less_one + T(1));
  }
  friend NTKBATCH_INLINE Dual sin(Ref a) { return a.through(sin(a.value), cos(a.value)); }
  friend NTKBATCH_INLINE Dual cos(Ref a) { return a.through(cos(a.value), -sin(a.value)); }
  friend NTKBATCH_INLINE Dual arcsine(Ref sine, Ref cosine) {
    NTKBATCH_DUAL(arcsine(sine.value, cosine.value),
                  cosine.value * sine.d[i] - sine.value * cosine.d[i]);
  }
};

#undef NTKBATCH_DUAL

}  // namespace
}  // namespace ntkbatch
