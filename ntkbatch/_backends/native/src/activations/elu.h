// x for x > 0, and e^x - 1 elsewhere. `elu.py` derives its kernel.
#pragma once

#include "sparse_series.h"

namespace ntkbatch {
namespace {

// With x = q / 2, m_n = sqrt(x / 2) e^x E_(n + 1/2)(x), an exponential integral.
struct Elu : SeriesFormula {
  static constexpr char kName[] = "Elu";

  template <class D>
  static NTKBATCH_SHARED Constants<D> prepare(const D*, const Fixed&) {
    return {1.0, 1.0, {}};
  }

  // For a large n (Abramowitz and Stegun 5.1.52), from root = sqrt(x).
  template <class P, class T>
  static NTKBATCH_INLINE P far_term(const P& root, T n) {
    const T order = n + T(0.5);
    P h = quick_ratio(P(T(1)), fma(root, root, order)), share = h * order;
    return root * h * fma(share * h, fma(fma(share, T(3), T(-2)), h, T(1)), T(1)) * T(kRootHalf);
  }

  template <class C, class P, class Write>
  static NTKBATCH_INLINE void columns(const C*, const Fixed&, const P& q, const Write& write) {
    using T = typename P::Scalar;
    static constexpr Terms<T> kTerms;
    constexpr bool kIsDouble = Number<T>::kIsDouble;
    constexpr T kSmall = kIsDouble ? 3 : 1;
    constexpr int kFractions = kIsDouble ? kTerms.kCount : 12, kRecurred = kIsDouble ? 16 : 8;
    P x = max(T(0), q) * T(0.5), root = sqrt(x), height = root * T(kRootHalf), tails[kFractions];

    // The continued fraction (5.1.22), which converges unless both x and n are small.
    for (P& tail : tails) tail = T(0);
    NTKBATCH_ROLLED for (int k = 16; k > 0; --k) {
      NTKBATCH_ROLLED for (int j = 0; j < kFractions; ++j) {
        const T order = kTerms.at[j].n + T(0.5);
        tails[j] = quick_ratio(P(k * (order + (k - 1))), x + (order + 2 * k) - tails[j]);
      }
    }
    // Then m_0 comes from the series of erf, and the next from a recurrence (5.1.14).
    P small = min(x, kSmall), series = T(0);
    NTKBATCH_ROLLED for (int k = kIsDouble ? 28 : 11; k > 0; --k) {
      series = fma(series, small, small) * (T(2) / (2 * k + 1));
    }
    P rise = expm1(small) * T(0.5) - height * series * T(2 * kGaussianPeak);
    P recurred = fma(rise + T(0.5), T(1 / kGaussianPeak), height * T(-2));

    NTKBATCH_ROLLED for (int j = 0, n = 0; j < kTerms.kCount; ++j) {
      const T wanted = kTerms.at[j].n;
      P term =
          j < kFractions ? height / (x + (wanted + T(0.5)) - tails[j]) : far_term(root, wanted);
      if (!j) {
        P mean = fma(fma(height, T(2), term), T(kGaussianPeak), T(-0.5));
        write(kMeanValue, if_less(x, kSmall, rise, mean));
      }
      if (wanted < kRecurred) {
        for (; n < wanted; ++n) recurred = fma(-small, recurred, height) * (1 / (n + T(0.5)));
        term = if_less(x, kSmall, recurred, term);
      }
      write(kFirstTerm + j, term);
    }
    write(kInverseRoot, inverse_root(q));
  }

  // Terms past the table's are computed for each pair. They are negligible by n = 1e22.
  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C*, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    constexpr Terms<T> kTerms;
    auto size = [&](const SparseSums<P>&, const P& last, const Term<T>& term) NTKBATCH_ALWAYS {
      return fma(-last, fma(abs(pair.cov), term.odd, term.slope), 2 * kTerms.kNegligible);
    };
    SparseSums<P> sums(pair, size);
    Term<T> terms[kTerms.kChains];
    NTKBATCH_UNROLL for (int i = 0; i < kTerms.kChains; ++i) {
      terms[i] = kTerms.at[kTerms.kCount - kTerms.kChains + i];
    }
    auto product = [&](int i) NTKBATCH_ALWAYS {
      return far_term(pair.root1, terms[i].n) * far_term(pair.root2, terms[i].n);
    };
    NTKBATCH_ROLLED for (int octave = 0; octave < 72 && any_less(sums.excess, T(0)); ++octave) {
      for (Term<T>& term : terms) term = term.doubled();
      sums.add_octave(terms, product, size);
    }
    P level = fma(pair.first(kFirstTerm) + pair.second(kFirstTerm), T(kGaussianPeak / 2), T(0.25));
    P rate = fma(fma(pair.cov, sums.even, sums.odd), T(0.5 / kPi), level);
    return {fma(pair.cov, rate, pair.first(kMeanValue) * pair.second(kMeanValue)),
            fma(fma(pair.cov, sums.odd, sums.slope), T(0.5 / kPi), level)};
  }
};

}  // namespace
}  // namespace ntkbatch
