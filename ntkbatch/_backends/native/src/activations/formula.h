// What an activation's struct is given, and what it gives. It derives from `Formula`, and has:
//
//   kName        What its layer's `_compiled` calls it.
//   kParameters  The most pytree leaves that the layer has. Each is a scalar, and the others are 0.
//   prepare      Its `Constants`, from the parameters in the order of the leaves.
//   columns      Calls write(i, value) with what the pairs read of one example, from its variance.
//   moments      The formula.
//
// These are templates over their numbers, which may carry derivatives: D in place of double, C of a
// constant and P of a `Pack`. So a selection must keep the true derivative; that of `abs` at 0
// is 1.
#pragma once

#include "../elementary.h"

namespace ntkbatch {
namespace {

// The formula is that of a function g, with f(x) = g(sqrt(gain) x).
template <class D>
struct Constants {
  D gain;                     // joins the weights before it, at no cost
  D steepest;                 // the largest g'(x)^2, or any finite bound on it
  D values[kMostParameters];  // what `columns` and `moments` get as `constants`
};

constexpr double kUnbounded = 1e30;

// What a layer's static fields say.
struct Fixed {
  int degree;
  const float* data;
};

// Centred Gaussians (u, v) with variances q1 and q2, in each lane of P. Let p = sqrt(q1 q2).
template <class P, class First, class Second>
struct Pair {
  P cov;           // K
  P gap;           // p - |K|, accurate where that subtraction is not
  P root1, root2;  // sqrt(q / 2): their product is p / 2, and never overflows as q1 q2 would
  First first;     // first(i) is column i of the first example
  Second second;
  Fixed fixed;
};

// E[g(u) g(v)] and E[g'(u) g'(v)]. The compiler drops the second where no NTK is wanted.
template <class P>
struct Moments {
  P value, slope;
};

// The defaults.
struct Formula {
  static constexpr int kParameters = 0;
  static constexpr int kColumns = 0;
  static constexpr bool kKeepsPositive = true;  // K >= 0 gives K' >= 0, which saves a Relu work
  static constexpr Sensitivity kSensitivity = kToCovariance;
  static constexpr bool kIsInlined = false;  // in every loop, which is faster and slow to compile
  // Whether it is smooth in K, but written in the correlation, which a variance of 0 leaves open.
  static constexpr bool kByCorrelation = false;

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D*, const Fixed&) {
    return {1.0, kUnbounded, {}};
  }
  template <class C, class P, class Write>
  static NTKBATCH_INLINE void columns(const C*, const Fixed&, const P&, const Write&) {}
};

// With r = r1 r2 and r_i = 1 / sqrt(1 + g_i q_i): z = g K r and cosine = sqrt(1 - z^2), where g is
// the geometric mean of the two gains.
template <class P>
struct Damped {
  using T = typename P::Scalar;
  P r, z, cosine;
  P u;  // r1^2 + r2^2

  // `cov` and `gap` include g. No term of 1 - z^2 cancels another, however large the variances.
  NTKBATCH_INLINE Damped(const P& cov, const P& gap, const P& r1, const P& r2) {
    r = r1 * r2, z = cov * r, u = fma(r1, r1, r2 * r2);
    P apart = gap * r;
    cosine = quick_sqrt(fma(apart, fma(abs(z), T(2), apart), fma(-r, r, u)));
  }
  // The same from K alone. Where `apart` is 0 the two variables are one.
  static NTKBATCH_INLINE Damped without_gap(const P& cov, const P& apart, const P& r1, const P& r2,
                                            T one) {
    Damped d;
    d.r = r1 * r2, d.z = cov * d.r, d.u = fma(r1, r1, r2 * r2);
    const P least = fma(-d.r, d.r, d.u);
    d.cosine = quick_sqrt(if_less(apart, Number<T>::kTiny, least, max(least, fma(-d.z, d.z, one))));
    return d;
  }
  Damped() = default;
  // For gains of 1, and r_i in the first column.
  template <class... Sides>
  NTKBATCH_INLINE explicit Damped(const Pair<P, Sides...>& pair)
      : Damped(pair.cov, pair.gap, pair.first(0), pair.second(0)) {}

  NTKBATCH_INLINE P angle() const { return arcsine(z, cosine); }
};

}  // namespace
}  // namespace ntkbatch
