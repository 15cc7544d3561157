// Polynomials in place of arccos and arcsin.
//
// They take an angle t as its squared chord, x = 2 (1 - |cos t|), which the callers can keep
// accurate where the cosine has rounded to 1.
#pragma once

#include "pack.h"

namespace ntkbatch {
namespace {

// On 0 <= x <= 2: t = sqrt(x) Angle(x), sin t - t cos t = x sqrt(x) Bend(x), and
// t = sin t OverSine(x / 2). These are the Taylor series, economized with Chebyshev polynomials.
// Errors: 2e-7 and 2.4e-13 at most.
template <class T>
struct Series;

template <>
struct Series<float> {
  float angle[7] = {1.00000009f,     0.0416622512f,    0.00472113493f, 0.00060312437f,
                    0.000241208464f, -5.51504269e-05f, 2.487434e-05f};
  float bend[6] = {0.333333297f,    0.00833460545f,   0.000662599849f,
                   9.14313496e-05f, -1.09081107e-06f, 5.82622316e-06f};
  float over_sine[9] = {1.0f,          0.333333111f,   0.133360767f,
                        0.0565929727f, 0.0295391455f,  -0.00346154845f,
                        0.0338143632f, -0.0254517774f, 0.0130689839f};
};

template <>
struct Series<double> {
  double angle[14] = {0.9999999999998532,     0.041666666694865934,   0.0046874991039063596,
                      0.0006975558213644681,  0.00011860700447009762, 2.2127736960170633e-05,
                      3.540738579345724e-06,  2.015668384158907e-06,  -1.1625407208788426e-06,
                      1.1035398443885033e-06, -5.720045892892424e-07, 2.087941004997058e-07,
                      -4.387336518363954e-08, 4.513109910427969e-09};
  double bend[12] = {0.33333333333315596,    0.008333333358334206,    0.000669642275935933,
                     7.751022851108898e-05,  1.0764514521128598e-05,  1.7474657310242468e-06,
                     1.6810163152085678e-07, 1.7687469145424738e-07,  -8.225410418295325e-08,
                     4.372898808332192e-08,  -1.0931561517462857e-08, 1.4901066859732443e-09};
  double over_sine[17] = {1.0,
                          0.333333333333211,
                          0.13333333339480735,
                          0.057142852023872454,
                          0.025396993471261814,
                          0.011541122644675066,
                          0.005357915445129067,
                          0.002284106937039084,
                          0.002109713349697257,
                          -0.002536870260212461,
                          0.007588919955197338,
                          -0.012442788398992967,
                          0.015570040159373291,
                          -0.01342769560130724,
                          0.0078434482268395,
                          -0.002758065660813168,
                          0.00045996777494796326};
};

template <class P, class T, int Terms>
NTKBATCH_INLINE P polynomial(const T (&coefficients)[Terms], const P& x) {
  P sum = coefficients[Terms - 1];
  NTKBATCH_UNROLL for (int i = Terms - 2; i >= 0; --i) sum = fma(sum, x, coefficients[i]);
  return sum;
}

constexpr double kPi = 3.14159265358979323846;

// The angle in [-pi / 2, pi / 2] with this sine and cosine. A small one keeps its relative
// accuracy.
template <class P>
NTKBATCH_INLINE P arcsine(const P& sine, const P& cosine) {
  using T = typename P::Scalar;
  constexpr Series<T> kSeries{};
  // Even and odd terms apart, which halves the wait for the result.
  constexpr int kLast = sizeof kSeries.over_sine / sizeof(T) - 1;
  P x = T(1) - cosine, square = x * x;
  P even = kSeries.over_sine[kLast], odd = kSeries.over_sine[kLast - 1];
  NTKBATCH_UNROLL for (int i = kLast - 2; i >= 0; i -= 2) {
    even = fma(even, square, kSeries.over_sine[i]);
    if (i) odd = fma(odd, square, kSeries.over_sine[i - 1]);
  }
  return sine * fma(odd, x, even);
}

}  // namespace
}  // namespace ntkbatch
