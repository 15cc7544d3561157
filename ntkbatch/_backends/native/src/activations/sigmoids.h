// Erf and Gelu, whose kernels are built from one arcsine.
#pragma once

#include "formula.h"

namespace ntkbatch {
namespace {

struct DampedFormula : Formula {
  static constexpr int kColumns = 1;

  template <class C, class P, class Write>
  static NTKBATCH_INLINE void columns(const C*, const Fixed&, const P& q, const Write& write) {
    using T = typename P::Scalar;
    write(0, P(T(1)) / sqrt(q + T(1)));
  }
};

// a erf(b x) + c (Williams 1997).
struct Erf : DampedFormula {
  static constexpr char kName[] = "Erf";
  static constexpr int kParameters = 3;
  static constexpr bool kIsInlined = true;

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D* parameters, const Fixed&) {
    D a = parameters[0], b = parameters[1], c = parameters[2], scale = a * a * (2 / kPi);
    return {b * b * 2.0, scale, {scale, c * c}};
  }
  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C* constants, const Pair<P, Sides...>& pair) {
    return moments(constants, Damped<P>(pair));
  }
  template <class C, class P>
  static NTKBATCH_INLINE Moments<P> moments(const C* constants, const Damped<P>& d) {
    P scale = constants[0], shift = constants[1];
    return {fma(d.angle(), scale, shift), quick_ratio(d.r * scale, d.cosine)};
  }
};

// Those of x Phi(x) (Tsuchida et al. 2021).
template <class P>
NTKBATCH_INLINE Moments<P> gelu_moments(const Damped<P>& d, const P& cov, const P& p) {
  using T = typename P::Scalar;
  constexpr T kPerTurn = 1 / (2 * kPi);
  P both_positive = fma(d.angle(), kPerTurn, T(0.25)), secant = quick_ratio(P(T(1)), d.cosine);
  P w = d.r * secant, bend = fma(d.z * d.z, w, p * d.r * p * d.cosine);
  return {fma(cov, both_positive, bend * kPerTurn),
          fma(d.z * secant * kPerTurn, fma(w, w, d.u), both_positive)};
}

struct Gelu : DampedFormula {
  static constexpr char kName[] = "Gelu";

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D*, const Fixed&) {
    return {1.0, 1.275, {}};  // It is steepest at sqrt(2).
  }
  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C*, const Pair<P, Sides...>& pair) {
    return gelu_moments(Damped<P>(pair), pair.cov, pair.root1 * pair.root2 * typename P::Scalar(2));
  }
};

}  // namespace
}  // namespace ntkbatch
