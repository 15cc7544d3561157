// One step in reverse, for one cell: from the cotangents of its output to those of what it read.
//
// An activation also reads each example's variance q. The pairs add up a cotangent for log sqrt(q),
// which the example's pass against itself then takes back. G and the chords only make values more
// exact, and have no cotangent.
#pragma once

#include "../scalings.h"
#include "dual.h"

namespace ntkbatch {
namespace {

// The cotangents of K and T.
template <class T, bool Ntk>
struct Cotangent {
  static constexpr int kParts = Ntk ? 2 : 1;
  Pack<T> part[kParts];

  static NTKBATCH_INLINE Cotangent of(const Pack<T>& k, const Pack<T>& t) {
    Cotangent result;
    result.part[kParts - 1] = t, result.part[0] = k;
    return result;
  }
  static NTKBATCH_INLINE Cotangent zero() { return of(T(0), T(0)); }
  NTKBATCH_INLINE Pack<T> k() const { return part[0]; }
  NTKBATCH_INLINE Pack<T> t() const { return Ntk ? part[kParts - 1] : T(0); }

  friend NTKBATCH_INLINE Cotangent operator+(const Cotangent& a, const Cotangent& b) {
    return of(a.k() + b.k(), a.t() + b.t());
  }
  NTKBATCH_INLINE void operator+=(const Cotangent& other) { *this = *this + other; }
  NTKBATCH_INLINE Cotangent operator*(const Pack<T>& factor) const {
    return of(k() * factor, t() * factor);
  }
};

// The cotangents of one step's numbers: the affine part of its `Factors`, then what its
// parameters get but for their share of the gain. A listed activation has one for each of those.
// Any other step has them for its `Sensitivities::values`.
template <class P>
struct StepCotangents {
  enum { kWVar, kBVar, kNtkGain, kNtkBias, kParameters, kCount = kParameters + kMostParameters };
  P of[kCount];

  void clear() {
    for (P& value : of) value = 0;
  }
};

// Moves sums from the lanes into `totals`, where many more can be added.
template <class T>
void move_to_totals(int steps, StepCotangents<Pack<T>>* sums, StepCotangents<double>* totals) {
  for (int s = 0; s < steps; ++s) {
    for (int i = 0; i < totals->kCount; ++i) totals[s].of[i] += sum_of_lanes(sums[s].of[i]);
    sums[s].clear();
  }
}

// Sums for the affine part of a step, which stay in registers during a loop over cells.
template <class T, bool Ntk>
struct AffineSums {
  using V = Pack<T>;
  V w_var = T(0), b_var = T(0), ntk_gain = T(0), ntk_bias = T(0),
    own = T(0);  // the first `Sensitivities::values`

  // From the cotangent after the affine part to that of its inputs k and t.
  NTKBATCH_INLINE Cotangent<T, Ntk> pull(const Factors<T>& f, const V& k, const V& t,
                                         const Cotangent<T, Ntk>& after) {
    w_var = fma(after.k(), k, w_var), b_var += after.k();
    if (!Ntk) return after * f.w_var;
    w_var = fma(after.t(), t, w_var);
    ntk_gain = fma(after.t(), k, ntk_gain), ntk_bias += after.t();
    return after.of(fma(after.t(), f.ntk_gain, after.k() * f.w_var), after.t() * f.w_var);
  }

  NTKBATCH_INLINE void add_to(StepCotangents<V>& sums) const {
    sums.of[sums.kWVar] += w_var, sums.of[sums.kBVar] += b_var;
    sums.of[sums.kNtkGain] += ntk_gain, sums.of[sums.kNtkBias] += ntk_bias;
    sums.of[sums.kParameters] += own;
  }
};

// An activation's input.
template <class T>
struct Gaussians {
  Pack<T> k, t, half_p;
  Pack<T> x;  // the squared chord, 2 (1 - |cos t|)
};

// Of `Factors`' K' = K + m p (sin t - t cos t) and T' = T (1 - m t). Changes `cotangent` to that of
// the input, and returns that of log p. At the cusp the angle counts as constant, as on XLA.
template <class T, bool Ntk>
NTKBATCH_INLINE Pack<T> pull_rectifier(const Factors<T>& f, const Gaussians<T>& in,
                                       Cotangent<T, Ntk>& cotangent, Pack<T>& log_m) {
  using V = Pack<T>;
  constexpr T kCusp = Number<T>::kIsDouble ? 0x1p-26 : 3.4526698e-4;  // sqrt(epsilon)
  const T m = f.m_pi * T(1 / kPi);
  const V k = cotangent.k(), t = cotangent.t();
  V turn = sqrt(in.x) * polynomial(f.angle, in.x);  // m t
  turn = if_less(in.k, T(0), f.m_pi - turn, turn);
  turn = if_less(T(0), in.half_p, turn, f.m_pi / 2);
  const V height = in.half_p * sqrt(in.x * fma(in.x, T(-0.25), T(1)));  // p sin t / 2
  V log_p = k * height * (2 * m), of_k = fma(-k, turn, k), weight = k * in.k;
  if (Ntk) weight = fma(t, in.t, weight);
  log_m += fma(-turn, weight, log_p);
  if (Ntk) {
    const V by_angle = if_less(in.half_p * kCusp, height, t * in.t * (m / 2) / height, T(0));
    of_k += by_angle, log_p = fma(-by_angle, in.k, log_p);
  }
  cotangent = cotangent.of(of_k, fma(-t, turn, t));
  return log_p;
}

// A step's numbers as functions of one of its activation's parameters.
struct Sensitivities {
  // The constants of a listed activation; log m of a rectifier; log gain and eps of a scaling.
  Dual<double> gain, values[kMostParameters];
};

// Fills one of those for each parameter.
template <class Stored>
void differentiate_step(const Step& step, Rule rule, const Fixed& fixed, const Stored* set,
                        Sensitivities* each) {
  using D = Dual<double>;
  for (int i = 0; i < kMostParameters; ++i) {
    D parameters[kMostParameters];
    for (int j = 0; j < kMostParameters; ++j) {
      parameters[j] = D::along(0, set[step.parameters[j]], i == j);
    }
    each[i] = {1.0, {}};
    if (step.scaling) {
      const D gain = step.scaling == kDropout ? 1.0 / parameters[0] : parameters[1];
      if (gain.value) each[i].values->d[0] = gain.d[0] / gain.value;
      each[i].values[1] = parameters[0] * parameters[0];
    } else if (is_rectifier(rule)) {
      const D a = parameters[0], b = parameters[1], apart = a - b, gain = (a * a + b * b) * 0.5;
      each[i].gain = gain;
      if (apart.value) each[i].values->d[0] = 2 * apart.d[0] / apart.value - gain.d[0] / gain.value;
    }
    with_rule<kListedRule>(rule, [&](auto listed) {
      Constants<D> constants = Listed<decltype(listed)::kRule>::prepare(parameters, fixed);
      each[i].gain = constants.gain;
      for (int j = 0; j < kMostParameters; ++j) each[i].values[j] = constants.values[j];
    });
  }
}

// Where a listed activation finds one example's columns, and their derivatives in log sqrt(q).
template <class T>
struct Columns {
  const Pack<T>*values, *slopes;
  Index stride;
};

// Fills those derivatives.
template <class T>
void record_slopes(const Factors<T>& f, const Pack<T>* values, Pack<T>* slopes, Index stride) {
  using D = Dual<Pack<T>>;
  const Pack<T> root = values[kRoot * stride], q = root * root * T(2);
  slopes[kRoot * stride] = root;
  auto write = [&](int i, const D& column) { slopes[(kOwnColumns + i) * stride] = column.d[0]; };
  with_rule<kListedRule>(f.rule, [&](auto rule) {
    Listed<decltype(rule)::kRule>::columns(f.constants, f.fixed, D::along(0, q, q + q), write);
  });
}

// A listed activation in reverse, from the derivatives of its formula.
template <class T>
struct ListedSlopes {
  using V = Pack<T>;
  enum Direction { kCov, kFirst, kSecond, kDirections };

  struct Input {
    V k, t, gap;
    Columns<T> first, second;
  };
  struct Output {
    V k, t, first, second;  // the last two for log sqrt(q)
  };
  using Pull = Output (*)(const Factors<T>& f, const Input& in, const V& k, const V& t);
  using PullParameters = void (*)(const Factors<T>& f, const Sensitivities* each, const Input& in,
                                  const V& k, const V& t, StepCotangents<V>& sums);

  ListedSlopes(const Factors<T>& f, const Sensitivities* each) : f_(f), each_(each) {
    with_rule<kListedRule>(f.rule, [&](auto rule) {
      constexpr Rule kRule = decltype(rule)::kRule;
      pull_ = pull<kRule>;
      if constexpr (Listed<kRule>::kParameters > 0) {
        if (each) pull_parameters_ = pull_parameters<kRule>;
      }
    });
  }

  template <bool Ntk>
  NTKBATCH_INLINE Output operator()(const Input& in, const Cotangent<T, Ntk>& after,
                                    StepCotangents<V>& sums) const {
    if (pull_parameters_) pull_parameters_(f_, each_, in, after.k(), after.t(), sums);
    return pull_(f_, in, after.k(), after.t());
  }

 private:
  template <Rule R>
  static Output pull(const Factors<T>& f, const Input& in, const V& k, const V& t) {
    using D = Dual<V, kDirections>;
    auto read = [](Direction direction, const Columns<T>& from, int i) NTKBATCH_ALWAYS {
      return D::along(direction, from.values[i * from.stride], from.slopes[i * from.stride]);
    };
    auto first = [&](int column) NTKBATCH_ALWAYS { return read(kFirst, in.first, column); };
    auto second = [&](int column) NTKBATCH_ALWAYS { return read(kSecond, in.second, column); };
    D cov = D::along(kCov, in.k, T(1));
    D gap = D::along(kCov, in.gap, if_less(in.k, T(0), T(1), T(-1)));
    gap.d[kFirst] = gap.d[kSecond] = abs(in.k) + in.gap;
    const Moments<D> moments = listed_moments<R>(f.constants, f.fixed, cov, gap, first, second);
    auto along = [&](Direction i) NTKBATCH_ALWAYS {
      return fma(t * in.t, moments.slope.d[i], k * moments.value.d[i]);
    };
    V of_cov = along(kCov);
    if constexpr (Listed<R>::kByCorrelation) {  // Price's theorem, where a variance is 0.
      const V unknown = if_less(T(0), abs(t * in.t), infinity<T>() * 0, T(0));
      of_cov = if_less(T(0), gap.d[kFirst], of_cov, fma(k, moments.slope.value, unknown));
    }
    return {of_cov, t * moments.slope.value, along(kFirst), along(kSecond)};
  }

  template <Rule R>
  static void pull_parameters(const Factors<T>& f, const Sensitivities* each, const Input& in,
                              const V& k, const V& t, StepCotangents<V>& sums) {
    using D = Dual<V>;
    auto fixed = [](const V& value) { return D::along(0, value, T(0)); };
    for (int i = 0; i < Listed<R>::kParameters; ++i) {
      D constants[kMostParameters], columns[2][kOwnColumns + kMostParameters];
      bool moves = false;
      for (int j = 0; j < kMostParameters; ++j) {
        constants[j] = D::along(0, f.constants[j], T(each[i].values[j].d[0]));
        moves |= each[i].values[j].d[0] != 0;
      }
      if (!moves) continue;
      for (int side = 0; side < 2; ++side) {
        const V root = (side ? in.second : in.first).values[0];
        auto write = [&](int j, const D& value) { columns[side][kOwnColumns + j] = value; };
        columns[side][kRoot] = fixed(root);
        Listed<R>::columns(constants, f.fixed, fixed(root * root * T(2)), write);
      }
      const Moments<D> moments = listed_moments<R>(
          constants, f.fixed, fixed(in.k), fixed(in.gap), [&](int j) { return columns[0][j]; },
          [&](int j) { return columns[1][j]; });
      sums.of[sums.kParameters + i] += fma(t * in.t, moments.slope.d[0], k * moments.value.d[0]);
    }
  }

  const Factors<T>& f_;
  const Sensitivities* each_;
  Pull pull_ = nullptr;
  PullParameters pull_parameters_ = nullptr;
};

// K' = factor K and T' = factor T in reverse. Returns the cotangent of log factor.
template <class T, bool Ntk>
NTKBATCH_INLINE Pack<T> pull_factor(const Pack<T>& factor, const Pack<T>& k, const Pack<T>& t,
                                    Cotangent<T, Ntk>& cotangent) {
  cotangent = cotangent * factor;
  return Ntk ? fma(cotangent.t(), t, cotangent.k() * k) : cotangent.k() * k;
}

// `normalizer` in reverse: the cotangent of q, from that of log s.
template <class T>
Pack<T> pull_normalizer(const Factors<T>& f, const Pack<T>& s, const Pack<T>& log_s,
                        StepCotangents<Pack<T>>& sums) {
  if (!f.scaling.gain) return T(0);
  const Pack<T> inverse_root = s / f.scaling.gain,
                q = log_s * inverse_root * inverse_root * T(-0.5);
  sums.of[sums.kParameters] += log_s, sums.of[sums.kParameters + 1] += q;
  return q;
}

// The cotangent of a variance, from that of the logarithm of its root. Where a variance is 0, so
// is its derivative in whatever it depends on.
template <class T>
NTKBATCH_INLINE Pack<T> of_variance(const Pack<T>& log_root, const Pack<T>& root) {
  const Pack<T> twice = root * root * T(4);
  return if_less(T(0), twice, log_root / twice, T(0));
}

}  // namespace
}  // namespace ntkbatch
