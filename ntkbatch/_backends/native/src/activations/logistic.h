// Tanh, Softplus and Silu. `logistic.py` writes them as mixtures, and gives the kernels of the
// parts.
//
// Where the sparse series has not converged by its last term, as for near neighbours of a large
// variance, all pairs of parts are summed.
#pragma once

#include "sigmoids.h"
#include "sparse_series.h"

namespace ntkbatch {
namespace {

// The logistic function is the sum of w Phi(b x / sqrt(2)). Rows are (w, b), as in `logistic.py`.
template <class T>
struct Mixture;

template <>
struct Mixture<float> {
  static constexpr int kCount = 6;
  float parts[kCount][2] = {{0.0129437559f, 1.76082579f}, {0.13937661f, 1.31665517f},
                            {0.347713832f, 0.988828675f}, {0.342777424f, 0.737033584f},
                            {0.141948882f, 0.54517494f},  {0.0152393118f, 0.398232851f}};
};

template <>
struct Mixture<double> {
  static constexpr int kCount = 12;
  double parts[kCount][2] = {
      {6.231877278352189e-05, 2.339334604074619},  {0.0023451077647486107, 1.9245827530722122},
      {0.020666458224517417, 1.6053107283055494},  {0.07826532011505634, 1.3430860410621672},
      {0.16662801877570133, 1.1229632689387834},   {0.23170564995456194, 0.9368118430670996},
      {0.22865360104361082, 0.7793227422912566},   {0.16381817574645077, 0.6466186431917277},
      {0.0808533745422702, 0.535410715426251},     {0.023752918129713904, 0.4423087519266175},
      {0.003147051884540314, 0.36356530457567876}, {0.00010200503912456693, 0.2942582923850606}};
};

// The same, stretched by a few millionths if that gives Softplus exactly log 2 at 0.
template <class T>
constexpr Mixture<T> mixture(bool for_softplus) {
  Mixture<T> result{};
  double at_zero = 0;
  for (const auto& part : result.parts) at_zero += kGaussianPeak * part[0] / (kRootHalf * part[1]);
  for (auto& part : result.parts) part[1] *= for_softplus ? at_zero / 0.6931471805599453 : 1;
  return result;
}

// `Kind` gives, for parts with the scales s, where r = 1 / sqrt(1 + q / s^2) and g = 1 / (s1 s2):
//
//   part_mean, part_term  What one part adds to the mean, and its factor in m_n.
//   excess, from_sums     For the series.
//   of_parts              The kernel of two parts.
template <class Kind>
struct Logistic : SeriesFormula {
  static constexpr bool kIsStretched = false;

  template <class C, class P, class Write>
  static NTKBATCH_INLINE void columns(const C*, const Fixed&, const P& q, const Write& write) {
    using T = typename P::Scalar;
    static constexpr Mixture<T> kMixture = mixture<T>(Kind::kIsStretched);
    static constexpr Terms<T> kTerms;
    P mean = T(0), sums[kTerms.kCount];
    for (P& sum : sums) sum = T(0);
    NTKBATCH_ROLLED for (const auto& part : kMixture.parts) {
      const T rate = part[1] * T(kRootHalf);
      P u = P(T(1)) / fma(q, rate * rate, T(1)), height = sqrt(u) * (part[0] * rate);
      mean = fma(height, Kind::part_mean(q, 1 / (rate * rate)), mean);
      auto add = [&](int j, const P& deficit) NTKBATCH_ALWAYS {
        sums[j] = sums[j] + Kind::part_term(fma(-height, deficit, height), u, kTerms.at[j].n);
      };
      Powers<P> powers(u, add);
      NTKBATCH_ROLLED for (int j = kTerms.kDense; j < kTerms.kCount; j += kTerms.kChains) {
        NTKBATCH_UNROLL for (int i = 0; i < kTerms.kChains; ++i) add(j + i, powers.squared(i));
      }
    }
    write(kInverseRoot, inverse_root(q)), write(kMeanValue, mean * T(kGaussianPeak));
    NTKBATCH_ROLLED for (int j = 0; j < kTerms.kCount; ++j) write(kFirstTerm + j, sums[j]);
  }

  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C*, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    SparseSums<P> sums(pair,
                       [&](const SparseSums<P>& so_far, const P& last, const Term<T>& term)
                           NTKBATCH_ALWAYS { return Kind::excess(so_far, pair.cov, last, term); });
    Moments<P> found =
        Kind::from_sums(sums, pair.cov, pair.first(kMeanValue) * pair.second(kMeanValue));
    if (!any_less(sums.excess, T(0))) return found;
    Moments<P> exact = of_all_parts(pair.cov, pair.gap, pair.root1, pair.root2);
    return {if_less(sums.excess, T(0), exact.value, found.value),
            if_less(sums.excess, T(0), exact.slope, found.slope)};
  }

  template <class P>
  static NTKBATCH_SHARED __attribute__((noinline)) Moments<P> of_all_parts(P cov, P gap, P root1,
                                                                           P root2) {
    using T = typename P::Scalar;
    static constexpr Mixture<T> kMixture = mixture<T>(Kind::kIsStretched);
    P r[2][kMixture.kCount], p = root1 * root2 * T(2);
    NTKBATCH_ROLLED for (int i = 0; i < 2 * kMixture.kCount; ++i) {
      P scaled = (i % 2 ? root2 : root1) * kMixture.parts[i / 2][1];
      r[i % 2][i / 2] = P(T(1)) / sqrt(fma(scaled, scaled, T(1)));
    }
    Moments<P> total{T(0), T(0)};
    NTKBATCH_ROLLED for (int i = 0; i < kMixture.kCount; ++i) {
      Moments<P> row{T(0), T(0)};
      NTKBATCH_ROLLED for (int j = 0; j < kMixture.kCount; ++j) {
        const T g = kMixture.parts[i][1] * kMixture.parts[j][1] / 2, weight = kMixture.parts[j][0];
        Moments<P> part = Kind::of_parts(Damped<P>(cov * g, gap * g, r[0][i], r[1][j]), cov, p, g);
        row = {fma(part.value, weight, row.value), fma(part.slope, weight, row.slope)};
      }
      const T weight = kMixture.parts[i][0];
      total = {fma(row.value, weight, total.value), fma(row.slope, weight, total.slope)};
    }
    return total;
  }
};

// 2 logistic(2 x) - 1.
struct Tanh : Logistic<Tanh> {
  static constexpr char kName[] = "Tanh";
  static constexpr Sensitivity kSensitivity = kToDistance;

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D*, const Fixed&) {
    return {4.0, 0.25, {}};
  }
  template <class P, class T>
  static NTKBATCH_INLINE P part_mean(const P&, T) {
    return T(0);
  }
  template <class P, class T>
  static NTKBATCH_INLINE P part_term(const P& power, const P&, T) {
    return power;
  }
  template <class P, class T>
  static NTKBATCH_INLINE P excess(const SparseSums<P>& sums, const P&, const P& last,
                                  const Term<T>& term) {
    return fma(last, -term.slope, sums.slope * Nodes<T>::kNegligible);
  }
  template <class P>
  static NTKBATCH_INLINE Moments<P> from_sums(const SparseSums<P>& sums, const P& cov, const P&) {
    constexpr typename P::Scalar kScale = 2 / kPi;
    return {cov * sums.odd * kScale, sums.slope * kScale};
  }
  template <class P, class T>
  static NTKBATCH_INLINE Moments<P> of_parts(const Damped<P>& d, const P&, const P&, T g) {
    return {d.angle() * T(2 / kPi), quick_ratio(d.r * (g * T(2 / kPi)), d.cosine)};
  }
};

// x / 2 and an even function.
template <class Kind>
struct Ramp : Logistic<Kind> {
  template <class P, class T>
  static NTKBATCH_INLINE P excess(const SparseSums<P>&, const P& cov, const P& last,
                                  const Term<T>& term) {
    return fma(last * abs(cov), -term.odd, Nodes<T>::kNegligible);
  }
  template <class P>
  static NTKBATCH_INLINE Moments<P> from_sums(const SparseSums<P>& sums, const P& cov,
                                              const P& means) {
    using T = typename P::Scalar;
    P turns = cov * T(0.5 / kPi);
    return {fma(cov, fma(turns, sums.even, T(0.25)), means), fma(turns, sums.odd, T(0.25))};
  }
};

// log(1 + e^x).
struct Softplus : Ramp<Softplus> {
  static constexpr char kName[] = "Softplus";
  static constexpr bool kIsStretched = true;

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D*, const Fixed&) {
    return {1.0, 1.0, {}};
  }
  template <class P, class T>
  static NTKBATCH_INLINE P part_mean(const P& q, T variance) {
    return q + variance;
  }
  template <class P, class T>
  static NTKBATCH_INLINE P part_term(const P& power, const P&, T) {
    return power;
  }
  template <class P, class T>
  static NTKBATCH_INLINE Moments<P> of_parts(const Damped<P>& d, const P& cov, const P&, T g) {
    P both_positive = fma(d.angle(), T(0.5 / kPi), T(0.25));
    return {fma(cov, both_positive, quick_ratio(d.cosine, d.r * (g * T(2 * kPi)))), both_positive};
  }
};

// x logistic(x), a mixture of Gelus.
struct Silu : Ramp<Silu> {
  static constexpr char kName[] = "Silu";

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D*, const Fixed&) {
    return {1.0, 1.21, {}};  // It is steepest at 2.4.
  }
  template <class P, class T>
  static NTKBATCH_INLINE P part_mean(const P& q, T) {
    return q;
  }
  template <class P, class T>
  static NTKBATCH_INLINE P part_term(const P& power, const P& u, T n) {
    return power * fma(u, 2 * n + 1, T(1));
  }
  template <class P, class T>
  static NTKBATCH_INLINE Moments<P> of_parts(const Damped<P>& d, const P& cov, const P& p, T g) {
    Moments<P> scaled = gelu_moments(d, cov * g, p * g);
    return {scaled.value * (1 / g), scaled.slope};
  }
};

}  // namespace
}  // namespace ntkbatch
