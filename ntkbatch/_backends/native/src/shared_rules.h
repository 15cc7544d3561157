// On a CPU most of `Activations` are compiled once for each precision, and every loop calls that
// one copy. Inlined in each loop, they would double the time that the library takes to build.
#pragma once

#include <utility>

#include "rules.h"

namespace ntkbatch {
namespace {

// Where the pairs of consecutive vectors find their examples' columns.
template <class T>
struct ColumnPlaces {
  const T* first;
  const Pack<T>* second;
  Index column1, column2;  // from one column to the next
  Index next1, next2;      // from one vector's to the next's
  bool one_row;            // whether the first example is the same in all lanes
};

template <class T>
using SharedPack = Pack<T, kRegisters / 16>;

template <Rule R, class T, class P = SharedPack<T>>
Moments<P> shared_formula(const Factors<T>& f, const P& cov, const P& gap,
                          const ColumnPlaces<T>& places) {
  auto first = [&](int column) NTKBATCH_ALWAYS {
    const T* from = places.first + column * places.column1;
    if (places.one_row) return P::broadcast(from, places.next1);
    return P::load(reinterpret_cast<const Pack<T>*>(from), places.next1 / kLanes<T>);
  };
  auto second = [&](int column) NTKBATCH_ALWAYS {
    return P::load(places.second + column * places.column2, places.next2);
  };
  return listed_moments<R>(f.constants, f.fixed, cov, gap, first, second);
}

template <class T, int... Place>
NTKBATCH_INLINE auto formula_of(Rule rule, std::integer_sequence<int, Place...>) {
  static constexpr decltype(&shared_formula<kListedRule, T>) kFormulas[] = {
      shared_formula<Rule(kListedRule + Place), T>...};
  return kFormulas[rule - kListedRule];
}

template <class T, int N>
NTKBATCH_INLINE Moments<Pack<T, N>> shared_moments(const Factors<T>& f, const Pack<T, N>& cov,
                                                   const Pack<T, N>& gap, ColumnPlaces<T> places) {
  constexpr int kN = sizeof(SharedPack<T>) / sizeof(Pack<T>);
  static_assert(N % kN == 0);
  const auto formula = formula_of<T>(f.rule, std::make_integer_sequence<int, Activations::kSize>());
  Moments<Pack<T, N>> all;
  NTKBATCH_UNROLL for (int start = 0; start < N; start += kN) {
    SharedPack<T> covs, gaps;
    NTKBATCH_UNROLL for (int i = 0; i < kN; ++i) covs.v[i] = cov.v[start + i],
                                                 gaps.v[i] = gap.v[start + i];
    const Moments<SharedPack<T>> part = formula(f, covs, gaps, places);
    NTKBATCH_UNROLL for (int i = 0; i < kN; ++i) {
      all.value.v[start + i] = part.value.v[i], all.slope.v[start + i] = part.slope.v[i];
    }
    places.first += kN * places.next1, places.second += kN * places.next2;
  }
  return all;
}

// For `Tables`, whose columns lie `pixels` apart.
template <class T, int N, class Table>
NTKBATCH_INLINE Moments<Pack<T, N>> shared_moments(const Factors<T>& f, const Pack<T, N>& cov,
                                                   const Pack<T, N>& gap, const Table& table,
                                                   Index stride, Index pixels) {
  constexpr Index kStride1 = Table::kStride1;
  return shared_moments(f, cov, gap,
                        ColumnPlaces<T>{table.first, table.second, pixels * kStride1, pixels,
                                        stride * kStride1, stride, kStride1 == 1});
}

}  // namespace
}  // namespace ntkbatch
