// Activations made of real or imaginary exponentials. `exponentials.py` derives their kernels.
#pragma once

#include "formula.h"

namespace ntkbatch {
namespace {

// E[(u - v)^2] / 2, or E[(u + v)^2] / 2 if that is less.
template <class P, class... Sides>
NTKBATCH_INLINE P half_distance(const Pair<P, Sides...>& pair) {
  return fma(pair.root1 - pair.root2, pair.root1 - pair.root2, pair.gap);
}

// a sin(b x + c), or with degree 1 a cos(b x + c).
struct Wave : Formula {
  static constexpr char kName[] = "Wave";
  static constexpr int kParameters = 3;
  static constexpr Sensitivity kSensitivity = kToDistance;

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D* parameters, const Fixed& fixed) {
    D a = parameters[0], b = parameters[1], c = parameters[2];
    D height = a * (fixed.degree ? cos(c) : sin(c)), slope = a * (fixed.degree ? sin(c) : cos(c));
    return {b * b, a * a, {a * a * -0.5, height * height, slope * slope}};
  }
  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C* constants, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    // The larger of A and B, and the smaller less the larger.
    P larger = exp(-half_distance(pair)), drop = larger * expm1(abs(pair.cov) * T(-2));
    P odd = if_less(pair.cov, T(0), -drop, drop) * constants[0];
    P far = if_less(pair.cov, T(0), larger, larger + drop);
    return {fma(far, constants[1], odd), fma(far, constants[2], odd)};
  }
};

// The kernel exp(-gamma E[(u - v)^2]).
struct Rbf : Formula {
  static constexpr char kName[] = "Rbf";
  static constexpr int kParameters = 1;
  static constexpr Sensitivity kSensitivity = kToDistance;

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D* parameters, const Fixed&) {
    return {1.0, kUnbounded, {parameters[0] * -2.0}};
  }
  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C* constants, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    P rate = constants[0], value = exp(rate * fma(min(pair.cov, T(0)), T(-2), half_distance(pair)));
    return {value, -rate * value};
  }
};

// a exp(b x).
struct Exp : Formula {
  static constexpr char kName[] = "Exp";
  static constexpr int kParameters = 2, kColumns = 1;

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D* parameters, const Fixed&) {
    return {parameters[1] * parameters[1], kUnbounded, {parameters[0]}};
  }
  template <class C, class P, class Write>
  static NTKBATCH_INLINE void columns(const C*, const Fixed&, const P& q, const Write& write) {
    write(0, q * typename P::Scalar(0.25));
  }
  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C* constants, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    P root = exp(fma(pair.cov, T(0.5), pair.first(0) + pair.second(0))) * constants[0];
    return {root * root, root * root};
  }
};

// a exp(b x^2). The gain -2 b stays a constant, as it may be negative.
struct Gaussian : Formula {
  static constexpr char kName[] = "Gaussian";
  static constexpr int kParameters = 2, kColumns = 1;
  static constexpr Sensitivity kSensitivity = kToDistance;

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D* parameters, const Fixed&) {
    return {1.0, kUnbounded, {parameters[1] * -2.0, parameters[0] * parameters[0]}};
  }
  template <class C, class P, class Write>
  static NTKBATCH_INLINE void columns(const C* constants, const Fixed&, const P& q,
                                      const Write& write) {
    using T = typename P::Scalar;
    write(0, P(T(1)) / sqrt(fma(q, constants[0], T(1))));
  }
  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C* constants, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    P gain = constants[0];
    Damped<P> d(pair.cov * gain, pair.gap * abs(gain), pair.first(0), pair.second(0));
    P secant = quick_ratio(P(T(1)), d.cosine), w = d.r * secant, value = w * constants[1];
    return {value, value * gain * (w * secant) * d.z};
  }
};

// exp(-x^2) sin(x). The gain is 2.
struct Gabor : Formula {
  static constexpr char kName[] = "Gabor";
  static constexpr int kColumns = 1;
  static constexpr Sensitivity kSensitivity = kToDistance;

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D*, const Fixed&) {
    return {2.0, 0.5, {}};
  }
  template <class C, class P, class Write>
  static NTKBATCH_INLINE void columns(const C*, const Fixed&, const P& q, const Write& write) {
    using T = typename P::Scalar;
    write(0, P(T(1)) / sqrt(q + T(1)));
  }
  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C*, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    Damped<P> d(pair);
    P secant = quick_ratio(P(T(1)), d.cosine), w = d.r * secant, h = d.u * secant * secant;
    // |k| < 1 / 4 and 0 < h <= 2, so a few terms of each series reach the last digit.
    constexpr ExpSeries<T> kSeries{};
    P k = w * d.z * secant * T(0.5), square = k * k, r = fma(h, T(0.25), T(-0.25));
    P mass =
        w * T(0.7788007830714049) * fma(r * r, polynomial(kSeries.terms, r), r + T(1));  // e^(-1/4)
    constexpr T kSinh[] = {1, 1. / 6, 1. / 120, 1. / 5040, 1. / 362880, 1. / 39916800};
    constexpr T kCosh[] = {1, 1. / 2, 1. / 24, 1. / 720, 1. / 40320, 1. / 3628800};
    constexpr int kLast = Number<T>::kIsDouble ? 5 : 3;
    P sinh = kSinh[kLast], cosh = kCosh[kLast];
    NTKBATCH_UNROLL for (int n = kLast - 1; n >= 0; --n) {
      sinh = fma(sinh, square, kSinh[n]), cosh = fma(cosh, square, kCosh[n]);
    }
    P rate = fma((h + T(2)) * square, sinh, fma(square, T(4), w * w * T(0.5)) * cosh);
    return {mass * k * sinh, mass * rate};
  }
};

}  // namespace
}  // namespace ntkbatch
