// The activations' formulas, and their coefficients for one step.
//
// For a pair with variances q1, q2 and covariance K, let p = sqrt(q1 q2) and cos(t) = K / p. The
// formulas take the angle as its squared chord, x = 2 (1 - |cos t|), which the callers can keep
// accurate where the cosine has rounded to 1.
#pragma once

#include "workspace.h"

namespace ntkbatch {
namespace {

// On 0 <= x <= 2: t = sqrt(x) Angle(x), and sin t - t cos t = x sqrt(x) Bend(x). These are the
// Taylor series, economized with Chebyshev polynomials. Errors: 1.2e-7 and 2.4e-13 at most.
template <class T>
struct Series;

template <>
struct Series<float> {
  static constexpr float kAngle[] = {1.00000009f,    0.0416622512f,   0.00472113493f,
                                     0.00060312437f, 0.000241208464f, -5.51504269e-05f,
                                     2.487434e-05f};
  static constexpr float kBend[] = {0.333333297f,    0.00833460545f,   0.000662599849f,
                                    9.14313496e-05f, -1.09081107e-06f, 5.82622316e-06f};
};

template <>
struct Series<double> {
  static constexpr double kAngle[] = {
      0.9999999999998532,     0.041666666694865934,   0.0046874991039063596,
      0.0006975558213644681,  0.00011860700447009762, 2.2127736960170633e-05,
      3.540738579345724e-06,  2.015668384158907e-06,  -1.1625407208788426e-06,
      1.1035398443885033e-06, -5.720045892892424e-07, 2.087941004997058e-07,
      -4.387336518363954e-08, 4.513109910427969e-09};
  static constexpr double kBend[] = {
      0.33333333333315596,    0.008333333358334206,    0.000669642275935933,
      7.751022851108898e-05,  1.0764514521128598e-05,  1.7474657310242468e-06,
      1.6810163152085678e-07, 1.7687469145424738e-07,  -8.225410418295325e-08,
      4.372898808332192e-08,  -1.0931561517462857e-08, 1.4901066859732443e-09};
};

template <class P, class T, int Terms>
NTKBATCH_INLINE P polynomial(const T (&coefficients)[Terms], const P& x) {
  P sum = coefficients[Terms - 1];
  NTKBATCH_UNROLL for (int i = Terms - 2; i >= 0; --i) sum = fma(sum, x, coefficients[i]);
  return sum;
}

constexpr double kPi = 3.14159265358979323846;

// Which code serves a step. After a Relu no covariance is negative, which saves a reflection.
// Tied is acute with ntk_gain = w_var and ntk_bias = b_var, as in the NTK parameterization.
enum Rule { kLinearRule, kAcuteRule, kTiedRule, kReluRule, kErfRule };

// A step's numbers. The window's size and the activation's own scale are folded into the affine
// part, which leaves, with m = (a - b)^2 / (pi (a^2 + b^2)) (Cho and Saul 2009; Williams 1996):
//   ABRelu: K' = K + m p (sin t - t cos t),  T' = T (1 - m t),  q' = q
//   Erf:    K' = scale asin(K / n) + shift,  T' = scale T / sqrt(n^2 - K^2),  n^2 = (1+q1) (1+q2)
template <class T>
struct Factors {
  T w_var, b_var, ntk_gain, ntk_bias;
  T angle[sizeof Series<T>::kAngle / sizeof(T)];  // times m
  T bend[sizeof Series<T>::kBend / sizeof(T)];    // times 2 m
  T m_pi, scale, shift;
  Rule rule;
};

// Fills `factors` from one set of coefficients. Returns 0, or NaN if any of them is not finite.
template <class T, class Stored>
T prepare(const Header* header, const Stored* set, Factors<T>* factors) {
  const Step* steps = steps_of(header);
  std::uint64_t acute = 0;  // a bit for each buffer that holds no negative covariance
  T fault = 0;
  for (int s = 0, stage = 0; s < header->steps; ++s) {
    for (; stages_of(header)[stage].end_step <= s; ++stage) {
      acute = acute >> stages_of(header)[stage].result & 1;
    }
    const Step& step = steps[s];
    Factors<T>& f = factors[s];
    double w_var = set[step.w_var], b_var = set[step.b_var], gain = set[step.ntk_gain];
    double bias = set[step.ntk_bias], a = set[step.a], b = set[step.b], c = set[step.c];
    fault += T(0 * (w_var + b_var + gain + bias + a + b + c));

    bool stays_acute = (acute >> step.source & 1) && w_var >= 0 && b_var >= 0;
    if (step.addend >= 0) stays_acute &= acute >> step.addend & 1;
    double own_scale = 1, m = 0;
    f.rule = kLinearRule;
    if (step.activation == kRelu) {
      own_scale = (a * a + b * b) / 2;
      m = own_scale > 0 ? (a - b) * (a - b) / (2 * kPi * own_scale) : 0;
      f.rule = stays_acute ? kAcuteRule : kReluRule;
      stays_acute |= a * b <= 0;
    } else if (step.activation == kErf) {
      own_scale = 2 * b * b;
      f.rule = kErfRule;
    }
    acute = (acute & ~(1ull << step.target)) | std::uint64_t{stays_acute} << step.target;

    double per_tap = own_scale / (double(step.slide[0].size) * step.slide[1].size);
    f.w_var = w_var * per_tap, f.ntk_gain = gain * per_tap;
    f.b_var = b_var * own_scale, f.ntk_bias = bias * own_scale;
    for (unsigned i = 0; i < sizeof f.angle / sizeof(T); ++i) f.angle[i] = m * Series<T>::kAngle[i];
    for (unsigned i = 0; i < sizeof f.bend / sizeof(T); ++i)
      f.bend[i] = 2 * m * Series<T>::kBend[i];
    f.m_pi = m * kPi, f.scale = 2 * a * a / kPi, f.shift = c * c;
  }
  return fault;
}

// asin(y), given y and x = 2 (1 - |y|). Small y keeps its relative accuracy.
template <class T, class P>
NTKBATCH_INLINE P arcsine(const P& y, const P& x) {
  constexpr T kSwitch = 0.7;
  P size = abs(y);
  P series = polynomial(Series<T>::kAngle, if_less(size, kSwitch, T(4) * y * y, x));
  P far = fma(-sqrt(x), series, T(kPi / 2));
  return if_less(size, kSwitch, y * series, if_less(y, T(0), -far, far));
}

// Erf's K' and T'. `gap` is p - |K|, and each example has root = sqrt(q / 2), r = 1 / sqrt(1 + q).
template <bool Ntk, class T, class P>
NTKBATCH_INLINE void erf_rule(const Factors<T>& f, P& k, P& t, const P& gap, const P& root1,
                              const P& r1, const P& root2, const P& r2) {
  // 2 (1 - |K| / n) as a sum of squares, so that large variances cancel nothing.
  P r = r1 * r2, apart = r1 * root1 - r2 * root2, half = fma(gap, r, apart * apart);
  P x = fma(r1, r1, r2 * r2) + (half + half);
  k = fma(arcsine<T>(k * r, x), f.scale, f.shift);
  if (Ntk) t = t * r * f.scale / sqrt(x * fma(x, T(-0.25), T(1)));
}

// What pairs read of one example at an activation whose input has variance q.
// The first is sqrt(q / 2): the product of two is p / 2, and never overflows as q1 q2 would.
enum Column { kRoot, kErfScale };

// Fills those columns, which lie `stride` apart, and returns q'.
template <class T>
NTKBATCH_INLINE Pack<T> record(const Factors<T>& f, Pack<T> q, Pack<T>* table, Index stride) {
  using V = Pack<T>;
  V root = table[kRoot * stride] = sqrt(max(T(0), q) * T(0.5));
  if (f.rule != kErfRule) return q;
  V r = table[kErfScale * stride] = T(1) / sqrt(q + T(1)), unused = T(0);
  erf_rule<false>(f, q, unused, V(0), root, r, root, r);
  return q;
}

}  // namespace
}  // namespace ntkbatch
