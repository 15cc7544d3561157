// Polynomials, and the activations whose kernels depend on the angle and a power of the scale.
// `powers.py` gives their kernels.
#pragma once

#include "formula.h"

namespace ntkbatch {
namespace {

// The angle t between u and v, which is pi / 2 where a variance is 0.
template <class P>
struct Angle {
  using T = typename P::Scalar;
  P p, cosine, sine;

  template <class... Sides>
  NTKBATCH_INLINE explicit Angle(const Pair<P, Sides...>& pair) {
    p = pair.root1 * pair.root2 * T(2);
    P inverse = if_less(T(0), p, quick_ratio(P(T(1)), p), T(0)), gap = pair.gap * inverse;
    cosine = pair.cov * inverse;
    sine = if_less(T(0), p, quick_sqrt(gap * (T(2) - gap)), T(1));
  }
  // pi / 2 - t. Parallel variables get exactly a right angle, whatever their cosine's rounding.
  NTKBATCH_INLINE P complement() const {
    P right = if_less(cosine, T(0), P(T(-kPi / 2)), P(T(kPi / 2)));
    return if_less(sine, Number<T>::kTiny, right, arcsine(cosine, sine));
  }
  // E[step(u) step(v)]
  NTKBATCH_INLINE P both_positive() const { return fma(complement(), T(0.5 / kPi), T(0.25)); }
};

struct Sign : Formula {
  static constexpr char kName[] = "Sign";
  static constexpr Sensitivity kSensitivity = kToAngle;

  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C*, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    return {Angle<P>(pair).complement() * T(2 / kPi), T(0)};
  }
};

// 1 where x >= 0. A variable of variance 0 passes it always, not half of the time.
struct Heaviside : Formula {
  static constexpr char kName[] = "Heaviside";
  static constexpr int kColumns = 1;
  static constexpr Sensitivity kSensitivity = kToAngle;

  template <class C, class P, class Write>
  static NTKBATCH_INLINE void columns(const C*, const Fixed&, const P& q, const Write& write) {
    using T = typename P::Scalar;
    write(0, if_less(T(0), q, P(T(1)), P(T(2))));
  }
  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C*, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    return {Angle<P>(pair).both_positive() * (pair.first(0) * pair.second(0)), T(0)};
  }
};

// From the kernels of degrees 0 and 1, by E_(n+1) = (2 n + 1) K E_n + n^2 (q1 q2 - K^2) E_(n-1).
// That holds for x^n, and for its positive part (Cho and Saul 2009).
template <class P, class... Sides>
NTKBATCH_INLINE Moments<P> raised(const Pair<P, Sides...>& pair, P lower, P value) {
  using T = typename P::Scalar;
  const int degree = pair.fixed.degree;
  if (!degree) return {lower, T(0)};
  P determinant = pair.gap * fma(abs(pair.cov), T(2), pair.gap);
  NTKBATCH_ROLLED for (int n = 1; n < degree; ++n) {
    P next = fma(pair.cov * T(2 * n + 1), value, determinant * (T(n) * T(n)) * lower);
    lower = value, value = next;
  }
  return {value, lower * (T(degree) * T(degree))};
}

struct Monomial : Formula {
  static constexpr char kName[] = "Monomial";

  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C*, const Pair<P, Sides...>& pair) {
    return raised(pair, P(typename P::Scalar(1)), pair.cov);
  }
};

// Of degree 2 or more.
struct RectifiedMonomial : Formula {
  static constexpr char kName[] = "RectifiedMonomial";

  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C*, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    Angle<P> t(pair);
    P step = t.both_positive();
    return raised(pair, step, fma(pair.cov, step, t.p * t.sine * T(0.5 / kPi)));
  }
};

// K^degree.
struct Hermite : Formula {
  static constexpr char kName[] = "Hermite";

  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C*, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    P lower = T(0), value = T(1);
    NTKBATCH_ROLLED for (int n = 0; n < pair.fixed.degree; ++n) {
      lower = value, value = value * pair.cov;
    }
    return {value, lower * T(pair.fixed.degree)};
  }
};

// The sum over k of m_k(q1) m_k(q2) K^k / k!, where column k is m_k, the mean of the k-th
// derivative. The layer asks for a column for each of its coefficients.
struct Polynomial : Formula {
  static constexpr char kName[] = "Polynomial";
  static constexpr int kParameters = kMostParameters;
  static constexpr bool kKeepsPositive = false;

  // The constants are the derivatives at 0.
  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D* parameters, const Fixed&) {
    Constants<D> constants{1.0, kUnbounded, {}};
    double factorial = 1;
    for (int n = 0; n < kParameters; factorial *= ++n) {
      constants.values[n] = parameters[n] * factorial;
    }
    return constants;
  }
  // m_k is the sum over j of f^(k + 2 j)(0) (q / 2)^j / j!.
  template <class C, class P, class Write>
  static NTKBATCH_INLINE void columns(const C* constants, const Fixed& fixed, const P& q,
                                      const Write& write) {
    using T = typename P::Scalar;
    for (int k = 0; k <= fixed.degree; ++k) {
      int j = (fixed.degree - k) / 2;
      P mean = constants[k + 2 * j];
      for (; j > 0; --j) mean = fma(mean, q * (T(0.5) / j), constants[k + 2 * j - 2]);
      write(k, mean);
    }
  }
  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C*, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    static_assert(kParameters == 8);
    constexpr T kInverse[] = {1, T(1) / 2, T(1) / 3, T(1) / 4, T(1) / 5, T(1) / 6, T(1) / 7, 0};
    P value = T(0), slope = T(0);
    NTKBATCH_ROLLED for (int k = pair.fixed.degree; k >= 0; --k) {
      P step = pair.cov * kInverse[k];
      slope = fma(slope, step,
                  k < pair.fixed.degree ? pair.first(k + 1) * pair.second(k + 1) : P(T(0)));
      value = fma(value, step, pair.first(k) * pair.second(k));
    }
    return {value, slope};
  }
};

// The kernel p exp(gamma (cos t + shift)).
struct ExpNormalized : Formula {
  static constexpr char kName[] = "ExpNormalized";
  static constexpr int kParameters = 2;

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D* parameters, const Fixed&) {
    return {1.0, kUnbounded, {parameters[0], parameters[1]}};
  }
  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C* constants, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    // |K| + gap is p, in a form that leaves parallel variables a cosine of exactly 1.
    P p = abs(pair.cov) + pair.gap, cosine = if_less(T(0), p, pair.cov / p, T(0));
    P decay = exp((cosine + constants[1]) * constants[0]);
    return {p * decay, decay * constants[0]};
  }
};

}  // namespace
}  // namespace ntkbatch
