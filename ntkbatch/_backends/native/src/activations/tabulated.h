// Any function, by Mehler's series with coefficients that `hermite_table.py` has tabulated over the
// deviation s = sqrt(q). Outside the table the result is NaN, which the caller replaces.
#pragma once

#include "formula.h"

namespace ntkbatch {
namespace {

// Its degree counts the terms, which come in groups. A group has columns for the function, and as
// many for its slope: the coefficients, and the norm of those from this group on.
struct Tabulated : Formula {
  static constexpr char kName[] = "Tabulated";
  static constexpr bool kKeepsPositive = false, kByCorrelation = true;
  // The first piece is [0, 1/2], and each later one ends at twice its start.
  static constexpr int kPieces = 7, kOrders = 24;
  static constexpr int kGroup = 4;

  static constexpr int column_of(int group, int of_slope, int term) {
    return (2 * group + of_slope) * (kGroup + 1) + term;
  }

  // Each number is the sum of two floats. The least and the greatest s for float32 come first, then
  // those for float64, f(0) and f'(0), and Chebyshev's coefficients by piece, function, term and
  // order.
  enum Place { kRanges, kAtZero = 4, kCoefficients = 6 };

  template <class T>
  static NTKBATCH_INLINE T number(const float* data, Index place) {
    return Number<T>::kIsDouble ? T(data[2 * place]) + data[2 * place + 1] : data[2 * place];
  }

  template <class C, class P, class Write>
  static NTKBATCH_INLINE void columns(const C*, const Fixed& fixed, const P& q,
                                      const Write& write) {
    using T = typename P::Scalar;
    constexpr int kUsed = Number<T>::kIsDouble ? kOrders : 16, kRange = 2 * Number<T>::kIsDouble;
    const int count = 2 * fixed.degree;
    const P s = sqrt(max(T(0), q));

    // Each lane's place within its piece, and the pieces that any lane is in.
    P x = fma(s, T(4), T(-1));
    int first = 0, last = 0;
    NTKBATCH_ROLLED for (int piece = 1; piece < kPieces; ++piece) {
      const T start = T(0.25) * (1 << piece);
      x = if_less(start, s, fma(s, 2 / start, T(-3)), x);
      if (any_less(-s, -start)) last = piece;
      if (!any_less(if_less(start, s, P(T(1)), P(T(-1))), T(0))) first = piece;
    }
    P basis[kUsed];
    basis[0] = T(1), basis[1] = x;
    NTKBATCH_ROLLED for (int i = 2; i < kUsed; ++i) basis[i] =
        fma(x + x, basis[i - 1], -basis[i - 2]);

    const T missing = infinity<T>() * 0;
    P fault = if_less(s, number<T>(fixed.data, kRanges + kRange), P(missing), P(T(0)));
    fault = if_less(s, number<T>(fixed.data, kRanges + kRange + 1), fault, P(missing));
    P squares = T(0);
    NTKBATCH_ROLLED for (int row = count - 1; row >= 0; --row) {
      const int of_slope = row >= fixed.degree, term = row - of_slope * fixed.degree;
      P value = T(0);
      NTKBATCH_ROLLED for (int piece = first; piece <= last; ++piece) {
        const Index place = kCoefficients + (Index{piece} * count + row) * kOrders;
        P sums[2] = {T(0), T(0)};
        NTKBATCH_UNROLL for (int i = kUsed - 1; i >= 0; --i) {
          sums[i % 2] = fma(basis[i], number<T>(fixed.data, place + i), sums[i % 2]);
        }
        value = if_less(piece ? T(0.25) * (1 << piece) : T(-1), s, sums[0] + sums[1], value);
      }
      const T at_zero = term ? 0 : number<T>(fixed.data, kAtZero + of_slope);
      // The function's own are kept as (a(s) - a(0)) / s, so that small ones keep their digits.
      if (!of_slope) value = fma(value, s, at_zero);
      value = if_less(T(0), q, value + fault, q + at_zero);
      squares = fma(value, value, term + 1 < fixed.degree ? squares : P(T(0)));
      write(column_of(term / kGroup, of_slope, term % kGroup), value);
      if (term % kGroup == 0) write(column_of(term / kGroup, of_slope, kGroup), sqrt(squares));
    }
  }

  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C*, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    constexpr T kNegligible = Number<T>::kIsDouble ? 1e-13 : 3e-8;
    auto product = [&](int group, int of_slope, int term) NTKBATCH_ALWAYS {
      return pair.first(column_of(group, of_slope, term)) *
             pair.second(column_of(group, of_slope, term));
    };
    const P p = abs(pair.cov) + pair.gap, cosine = if_less(T(0), p, pair.cov / p, p);
    const P cube = cosine * cosine * cosine;
    const P least[] = {product(0, 0, kGroup) * kNegligible, product(0, 1, kGroup) * kNegligible};
    P sums[] = {T(0), T(0)}, power = T(1);
    NTKBATCH_ROLLED for (int group = 0;;) {
      NTKBATCH_UNROLL for (int i = 0; i < 2; ++i) {
        P part = product(group, i, kGroup - 1);
        NTKBATCH_UNROLL for (int k = kGroup - 2; k >= 0; --k) part =
            fma(part, cosine, product(group, i, k));
        sums[i] = fma(part, power, sums[i]);
      }
      if (++group * kGroup == pair.fixed.degree) break;
      // By Cauchy and Schwarz the norms bound the rest. One power short, its derivative too.
      power = power * cube;
      const P excess = min(fma(-abs(power), product(group, 0, kGroup), least[0]),
                           fma(-abs(power), product(group, 1, kGroup), least[1]));
      if (!any_less(excess, T(0))) break;
      power = if_less(excess, T(0), power * cosine, T(0));
    }
    return {sums[0], sums[1]};
  }
};

}  // namespace
}  // namespace ntkbatch
