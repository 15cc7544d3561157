// Any function, by Mehler's series with coefficients that `hermite_table.py` has tabulated over the
// deviation s = sqrt(q). Outside the table the result is NaN, which the caller replaces.
#pragma once

#include "formula.h"

namespace ntkbatch {
namespace {

// With n its degree, it has n columns for the function, and then n for its slope.
struct Tabulated : Formula {
  static constexpr char kName[] = "Tabulated";
  static constexpr bool kKeepsPositive = false;
  // The first piece is [0, 1/2], and each later one ends at twice its start.
  static constexpr int kPieces = 7, kOrders = 24;

  // Each number is the sum of two floats. The least and the greatest s for float32 come first, then
  // those for float64, f(0) and f'(0), and Chebyshev's coefficients by piece, column and order.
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
    NTKBATCH_ROLLED for (int column = 0; column < count; ++column) {
      P value = T(0);
      NTKBATCH_ROLLED for (int piece = first; piece <= last; ++piece) {
        const Index place = kCoefficients + (Index{piece} * count + column) * kOrders;
        P sums[2] = {T(0), T(0)};
        NTKBATCH_UNROLL for (int i = kUsed - 1; i >= 0; --i) {
          sums[i % 2] = fma(basis[i], number<T>(fixed.data, place + i), sums[i % 2]);
        }
        value = if_less(piece ? T(0.25) * (1 << piece) : T(-1), s, sums[0] + sums[1], value);
      }
      const bool of_slope = column >= fixed.degree;
      const T at_zero =
          column == of_slope * fixed.degree ? number<T>(fixed.data, kAtZero + of_slope) : 0;
      // The function's own are kept as (a(s) - a(0)) / s, so that small ones keep their digits.
      if (!of_slope) value = fma(value, s, at_zero);
      write(column, if_less(T(0), q, value + fault, q + at_zero));
    }
  }

  template <class C, class P, class... Sides>
  static NTKBATCH_INLINE Moments<P> moments(const C*, const Pair<P, Sides...>& pair) {
    using T = typename P::Scalar;
    const int n = pair.fixed.degree;
    P p = abs(pair.cov) + pair.gap, cosine = if_less(T(0), p, pair.cov / p, p);
    P value = T(0), slope = T(0);
    NTKBATCH_ROLLED for (int k = n - 1; k >= 0; --k) {
      value = fma(value, cosine, pair.first(k) * pair.second(k));
      slope = fma(slope, cosine, pair.first(n + k) * pair.second(n + k));
    }
    return {value, slope};
  }
};

}  // namespace
}  // namespace ntkbatch
