// Mehler's series for activations that are mixtures of Gaussian-smoothed steps and ramps, summed
// over a few powers of each octave.
//
// With c the correlation, y = c^2 and m_n(q) = E[(q / (q + s^2))^n / sqrt(q + s^2)] over the
// smoothing scale s, such a kernel is made of three sums of m_n(q1) m_n(q2) y^n. Their coefficients
// are those of three functions of z = sqrt(y):
//
//   slope: 1 / sqrt(1 - z^2)      odd: asin(z) / z      even: (z asin z + sqrt(1 - z^2) - 1) / z^2
//
// The terms are smooth in log n, where the trapezoidal rule converges geometrically. So two or
// three n of each octave stand for all of it, and each power is the square of an earlier one.
#pragma once

#include "formula.h"

namespace ntkbatch {
namespace {

constexpr double kRootHalf = 0.7071067811865476, kGaussianPeak = 0.3989422804014327;

// After the first `kDense` integers, each n is twice the one that is `kChains` before it. The
// weights give 1 / sqrt(1 - y) to 1.3e-6 and 6e-11; `ntkbatch/_layers/activations/elu.py` has more.
template <class T>
struct Nodes;

template <>
struct Nodes<float> {
  static constexpr int kChains = 2, kDense = 4, kCount = 22;
  static constexpr float kNegligible = 3e-7f;
  double weights[kCount] = {1.0,         0.499885657, 0.378232111, 0.282662623, 0.396727319,
                            0.465959838, 0.544799655, 0.670414269, 0.776047219, 0.95293738,
                            1.10179076,  1.35117062,  1.56121348,  1.91333343,  2.21004644,
                            2.70762428,  3.12700412,  3.83040565,  4.42333142,  5.41789337,
                            6.25629895,  7.66268184};
};

template <>
struct Nodes<double> {
  static constexpr int kChains = 3, kDense = 8, kCount = 29;
  static constexpr double kNegligible = 1e-11;
  double weights[kCount] = {1.0,
                            0.4999999880294534,
                            0.3750011164958331,
                            0.31246494821024506,
                            0.2739735738297671,
                            0.24144592270345766,
                            0.2501063812768643,
                            0.12891697617087555,
                            0.3579939544895328,
                            0.30387692294857205,
                            0.4750358226419311,
                            0.6577597785646919,
                            0.353460025074022,
                            0.7227427287432536,
                            0.9074426556975744,
                            0.5268253737033712,
                            1.0075742387262654,
                            1.2953247197696698,
                            0.7379115626399512,
                            1.4317604889944266,
                            1.831554066583179,
                            1.045759574335772,
                            2.025521393709513,
                            2.591606862355653,
                            1.4794649160824678,
                            2.8654593039137883,
                            3.6659804776061793,
                            2.0926880373080383,
                            4.053031029034527};
};

template <class T>
struct Term {
  T n = 0, slope = 0, odd = 0, even = 0;

  static constexpr Term of(double n, double weight) {
    return {T(n), T(weight), T(weight / (2 * n + 1)), T(weight / ((2 * n + 1) * (2 * n + 2)))};
  }
  // That of 2 n, where n is large.
  constexpr Term doubled() const {
    double rise = 1 / (16.0 * n);
    return of(2.0 * n, slope * 1.4142135623730951 * (1 + rise + rise * rise / 2));
  }
};

template <class T>
struct Terms : Nodes<T> {
  using Nodes<T>::kChains, Nodes<T>::kDense, Nodes<T>::kCount;
  Term<T> at[kCount];

  constexpr Terms() {
    for (int j = 0; j < kCount; ++j) {
      double n = j < kDense             ? j
                 : j < kDense + kChains ? 2 * (j - kDense) + kDense
                                        : 2 * at[j - kChains].n;
      at[j] = Term<T>::of(n, this->weights[j]);
    }
  }
};

// The powers y^n of one octave, each as 1 - y^n, which keeps its digits where y is near 1.
template <class P>
struct Powers {
  using T = typename P::Scalar;
  static constexpr int kChains = Nodes<T>::kChains, kDense = Nodes<T>::kDense;
  P deficits[kChains];

  // Calls visit(n, 1 - y^n) for the first integers, given 1 - y.
  template <class Visit>
  NTKBATCH_INLINE Powers(const P& step, const Visit& visit) {
    P deficit = T(0);
    NTKBATCH_UNROLL for (int n = 0; n < kDense; ++n) {
      visit(n, deficit);
      if (n >= kDense / 2 && n < kDense / 2 + kChains) deficits[n - kDense / 2] = deficit;
      deficit = n ? fma(-deficit, step, deficit + step) : step;
    }
  }
  // Goes up an octave in one chain.
  NTKBATCH_INLINE const P& squared(int chain) {
    P& deficit = deficits[chain];
    return deficit = fma(-deficit, deficit, deficit + deficit);
  }
};

// 1 / sqrt(q), the activation's mean, and then m_n for each term.
enum SeriesColumn { kInverseRoot, kMeanValue, kFirstTerm };

struct SeriesFormula : Formula {
  static constexpr int kColumns = kFirstTerm + Nodes<double>::kCount;

  template <class P>
  static NTKBATCH_INLINE P inverse_root(const P& q) {
    using T = typename P::Scalar;
    return if_less(T(0), q, P(T(1)) / sqrt(q), T(0));
  }
};

// The three sums, as far as the table's terms go and until the rest is negligible.
template <class P>
struct SparseSums {
  using T = typename P::Scalar;
  static constexpr int kChains = Nodes<T>::kChains;
  P slope = T(0), odd = T(0), even = T(0);
  P excess;  // negative in the lanes that need further terms
  Powers<P> powers;

  // size(sums, product, term) is negative where that term was not negligible.
  template <class Size, class... Sides>
  NTKBATCH_INLINE SparseSums(const Pair<P, Sides...>& pair, const Size& size)
      : powers(sine_squared(pair), [&](int j, const P& deficit) NTKBATCH_ALWAYS {
          constexpr Terms<T> kTerms;
          add(kTerms.at[j], pair.first(kFirstTerm + j) * pair.second(kFirstTerm + j), deficit);
        }) {
    static constexpr Terms<T> kTerms;
    NTKBATCH_ROLLED for (int j = kTerms.kDense; j < kTerms.kCount; j += kChains) {
      auto product = [&](int i) NTKBATCH_ALWAYS {
        return pair.first(kFirstTerm + j + i) * pair.second(kFirstTerm + j + i);
      };
      if (!add_octave(kTerms.at + j, product, size)) break;
    }
  }

  // Returns whether any lane needs another. One that doesn't gets none, whatever the others need.
  template <class Product, class Size>
  NTKBATCH_INLINE bool add_octave(const Term<T>* terms, const Product& product, const Size& size) {
    P last;
    NTKBATCH_UNROLL for (int i = 0; i < kChains; ++i) last =
        add(terms[i], product(i), powers.squared(i));
    excess = size(*this, last, terms[kChains - 1]);
    for (P& deficit : powers.deficits) deficit = if_less(excess, T(0), deficit, T(1));
    return any_less(excess, T(0));
  }

 private:
  template <class... Sides>
  static NTKBATCH_INLINE P sine_squared(const Pair<P, Sides...>& pair) {
    P gap = pair.gap * pair.first(kInverseRoot) * pair.second(kInverseRoot);
    return gap * (T(2) - gap);
  }
  NTKBATCH_INLINE P add(const Term<T>& term, const P& product, const P& deficit) {
    P part = fma(-product, deficit, product);
    slope = fma(part, term.slope, slope), odd = fma(part, term.odd, odd);
    even = fma(part, term.even, even);
    return part;
  }
};

}  // namespace
}  // namespace ntkbatch
