// Every activation but the rectifier. To add one, write its struct and name it in `Activations`.
//
//   kName           The class of its layer, or of its operation.
//   kParameters     How many pytree leaves that has. Each is a scalar.
//   kColumns        How many values the pairs read of each example, beside its root.
//   kKeepsPositive  Whether K >= 0 gives K' >= 0. That saves a later rectifier some work.
//   prepare         Its `Constants`, from the parameters in the order of the leaves.
//   columns         Those values, from an example's variance.
//   moments         The formula.
#pragma once

#include "angles.h"

namespace ntkbatch {
namespace {

// The formula is that of a function g, with f(x) = g(sqrt(gain) x).
struct Constants {
  double gain;                     // joins the weights before it, at no cost
  double steepest;                 // the largest g'(x)^2, or any finite bound on it
  double values[kMostParameters];  // what `columns` and `moments` get as `constants`
};

// Centred Gaussians (u, v) with variances q1 and q2, in each lane of P. Let p = sqrt(q1 q2).
template <class P, int Columns>
struct Pair {
  P cov;           // K
  P gap;           // p - |K|, accurate where that subtraction is not
  P root1, root2;  // sqrt(q / 2): their product is p / 2, and never overflows as q1 q2 would
  P first[Columns ? Columns : 1], second[Columns ? Columns : 1];
};

// E[g(u) g(v)] and E[g'(u) g'(v)]. The compiler drops the second where no NTK is wanted.
template <class P>
struct Moments {
  P value, slope;
};

// z = K r with r = 1 / sqrt((1 + q1) (1 + q2)), for a pair whose first column is 1 / sqrt(1 + q).
template <class T, class P>
struct Damped {
  P r, z;
  P u;      // 1 / (1 + q1) + 1 / (1 + q2)
  P angle;  // asin z
  P cosine;

  template <int Columns>
  NTKBATCH_INLINE explicit Damped(const Pair<P, Columns>& pair) {
    P r1 = pair.first[0], r2 = pair.second[0], apart = r1 * pair.root1 - r2 * pair.root2;
    r = r1 * r2, z = pair.cov * r, u = fma(r1, r1, r2 * r2);
    // 2 (1 - |z|) as a sum of squares, so that large variances cancel nothing.
    P half = fma(pair.gap, r, apart * apart), x = u + (half + half);
    angle = arcsine<T>(z, x), cosine = quick_sqrt(x * fma(x, T(-0.25), T(1)));
  }
};

// a erf(b x) + c (Williams 1997).
struct Erf {
  static constexpr char kName[] = "Erf";
  static constexpr int kParameters = 3, kColumns = 1;
  static constexpr bool kKeepsPositive = true;

  static NTKBATCH_SHARED Constants prepare(const double* parameters) {
    double a = parameters[0], b = parameters[1], c = parameters[2], scale = 2 * a * a / kPi;
    return {2 * b * b, scale, {scale, c * c}};
  }
  template <class T, class P>
  static NTKBATCH_INLINE void columns(const T*, const P& q, P* columns) {
    columns[0] = T(1) / sqrt(q + T(1));
  }
  template <class T, class P>
  static NTKBATCH_INLINE Moments<P> moments(const T* constants, const Pair<P, kColumns>& pair) {
    T scale = constants[0], shift = constants[1];
    Damped<T, P> d(pair);
    return {fma(d.angle, scale, shift), quick_ratio(d.r * scale, d.cosine)};
  }
};

// x Phi(x) (Tsuchida et al. 2021).
struct Gelu {
  static constexpr char kName[] = "Gelu";
  static constexpr int kParameters = 0, kColumns = 1;
  static constexpr bool kKeepsPositive = true;

  static NTKBATCH_SHARED Constants prepare(const double*) {
    return {1, 1.275, {}};
  }  // It is steepest at sqrt(2).
  template <class T, class P>
  static NTKBATCH_INLINE void columns(const T*, const P& q, P* columns) {
    columns[0] = T(1) / sqrt(q + T(1));
  }
  template <class T, class P>
  static NTKBATCH_INLINE Moments<P> moments(const T*, const Pair<P, kColumns>& pair) {
    constexpr T kPerTurn = 1 / (2 * kPi);
    Damped<T, P> d(pair);
    P both_positive = fma(d.angle, kPerTurn, T(0.25)), secant = quick_ratio(T(1), d.cosine),
      w = d.r * secant;
    P p = pair.root1 * pair.root2 * T(2), bend = fma(d.z * d.z, w, p * d.r * p * d.cosine);
    return {fma(pair.cov, both_positive, bend * kPerTurn),
            fma(d.z * secant * kPerTurn, fma(w, w, d.u), both_positive)};
  }
};

using Activations = List<Erf, Gelu>;

}  // namespace
}  // namespace ntkbatch
