// What a convolutional network does to one entry K[p, p'] of a pair, on a CPU and on a GPU.
//
// T depends on the angle to first order, and K cannot tell an angle under 3e-4 from 0 in float32.
// So beside K and T a cell carries G = (q1 + q2) / 2 - K, which convolutions and sums act on
// linearly, and which gives p - K = G - (sqrt(q1) - sqrt(q2))^2 / 2 without that loss. Where G is
// large, or unknown and so infinite, p - K comes from K. The NNGP alone needs K alone.
#pragma once

#include "rules.h"

namespace ntkbatch {
namespace {

template <class T, bool Ntk, int N = 1>
struct Cell {
  using P = Pack<T, N>;
  using One = Cell<T, Ntk>;
  static constexpr int kParts = Ntk ? 3 : 1, kK = 0, kG = Ntk ? 1 : 0, kT = Ntk ? 2 : 0;
  P part[kParts];

  static NTKBATCH_INLINE Cell load(const One* from, Index stride) {
    Cell cell;
    NTKBATCH_UNROLL for (int i = 0; i < kParts; ++i) {
      cell.part[i] = P::load(from->part + i, stride * kParts);
    }
    return cell;
  }
  NTKBATCH_INLINE void store(One* to, Index stride) const {
    NTKBATCH_UNROLL for (int i = 0; i < kParts; ++i) part[i].store(to->part + i, stride * kParts);
  }
  friend NTKBATCH_INLINE Cell operator+(Cell a, const Cell& b) {
    NTKBATCH_UNROLL for (int i = 0; i < kParts; ++i) a.part[i] += b.part[i];
    return a;
  }

  // Zero padding. Unless the offset is 0, one position of the two is still inside: G is unknown.
  static NTKBATCH_INLINE Cell padding(Index offset) {
    Cell cell;
    for (P& value : cell.part) value = T(0);
    if (Ntk) cell.part[kG] = offset ? infinity<T>() : T(0);
    return cell;
  }
};

// Per-example values of the two sides. With OneRow all lanes share their first example.
template <class T, bool OneRow>
struct Tables {
  static constexpr Index kStride1 = OneRow ? 1 : kLanes<T>;
  const T* first;
  const Pack<T>* second;

  NTKBATCH_INLINE Tables at(Index place1, Index place2) const {
    return {first + place1 * kStride1, second + place2};
  }
  template <int N = 1>
  NTKBATCH_INLINE Pack<T, N> load1(Index place, Index stride = 0) const {
    if (OneRow) return Pack<T, N>::broadcast(first + place, stride);
    return Pack<T, N>::load(reinterpret_cast<const Pack<T>*>(first) + place, stride);
  }
  template <int N = 1>
  NTKBATCH_INLINE Pack<T, N> load2(Index place, Index stride = 0) const {
    return Pack<T, N>::load(second + place, stride);
  }
};

// Cells part of the way through a step: a Relu has found its angle, and not yet used it.
template <class T, int N>
struct Midway {
  Pack<T, N> k, g, t, gap, x;
};

// The affine part and the start of the activation, for cells whose tables lie `stride` apart.
template <Rule R, class T, bool Ntk, int N, class Table>
NTKBATCH_INLINE Midway<T, N> begin(const Factors<T>& f, const Cell<T, Ntk, N>& cell,
                                   const Table& table, Index stride, Index pixels) {
  using P = Pack<T, N>;
  using One = Cell<T, Ntk>;
  auto first = [&](int column)
                   NTKBATCH_ALWAYS { return table.template load1<N>(column * pixels, stride); };
  auto second = [&](int column)
                    NTKBATCH_ALWAYS { return table.template load2<N>(column * pixels, stride); };
  P k = fma(cell.part[One::kK], f.w_var, f.b_var), g = T(0), t = T(0);
  if (Ntk) {
    g = cell.part[One::kG] * (sizeof(T) < sizeof(double) ? f.w_var : f.short_w_var);
    P own = R == kTiedRule ? k : fma(cell.part[One::kK], f.ntk_gain, f.ntk_bias);
    t = fma(cell.part[One::kT], f.w_var, own);
  }
  if (R == kLinearRule) return {k, g, t, T(0), T(0)};
  if constexpr (R == kPlainErfRule) {  // This reads one column of the two.
    const P apart = Ntk ? cell.part[One::kG] : P(T(1));
    auto d = Damped<P>::without_gap(k, apart, first(kOwnColumns), second(kOwnColumns),
                                    shortened<T>(1, 16));
    return {d.z, if_less(apart, Number<T>::kTiny, T(0), infinity<T>()), t, d.cosine, d.r};
  }

  P root1 = first(kRoot), root2 = second(kRoot), mismatch = (root1 - root2) * (root1 - root2);
  P half_p = root1 * root2;
  if (R == kGuardedRule) {  // The rest takes a variance of 0 for an angle of 0.
    k = if_less(T(0), half_p, k, T(0)), t = if_less(T(0), half_p, t, t * (1 - f.m_pi / 2));
  }
  P gap = fma(half_p, shortened<T>(2, 16), is_acute(R) ? -k : -abs(k));  // p - |K|
  // Parallel patches are common in the input.
  if ((Ntk || R >= kListedRule) && sensitivity<R>() == kToAngle && !is_acute(R)) {
    gap = if_less(gap, half_p * (6 * Number<T>::kEpsilon), T(0), gap);
  }
  if (Ntk) gap = difference_if_less(g, half_p, mismatch, gap);
  if (R >= kListedRule && sensitivity<R>() == kToAngle) {  // That is the rounding of `mismatch`.
    gap = if_less(gap, abs(root1 - root2) * (root1 + root2) * (2 * Number<T>::kEpsilon), T(0), gap);
  }
  if (R >= kListedRule) gap = max(T(0), gap);
  if (Ntk) g = mismatch + (is_acute(R) ? gap : fma(min(k, T(0)), T(-2), gap));
  if constexpr (R >= kListedRule) {
    Moments<P> moments;
    if constexpr (R >= kSharedRule) {
      moments = shared_moments(f, k, gap, table, stride, pixels);
    } else {
      moments = listed_moments<R>(f.constants, f.fixed, k, gap, first, second);
    }
    if (Ntk) g = if_less(T(0), g, infinity<T>(), g);  // Known only for identical patches.
    return {moments.value, g, t * moments.slope, T(0), T(0)};
  }
  return {k, g, t, gap, quick_ratio(gap, half_p)};
}

template <Rule R, bool Ntk, class T, int N>
NTKBATCH_INLINE Cell<T, Ntk, N> finish(const Factors<T>& f, const Midway<T, N>& midway) {
  using P = Pack<T, N>;
  using One = Cell<T, Ntk>;
  P k = midway.k, g = midway.g, t = midway.t;
  if (is_rectifier(R)) {
    P x = max(midway.x, T(0));  // Rounding leaves it below 0, and a variance of 0 leaves it NaN.
    P chord = quick_sqrt(x), rise = midway.gap * chord * polynomial(f.bend, x);
    P slope = Ntk ? fma(-chord, polynomial(f.angle, x), T(1)) : T(0);
    if (!is_acute(R)) {  // An obtuse angle is pi less the acute one.
      P reflected = min(k, T(0)) * f.m_pi;
      slope = if_less(k, T(0), (T(2) - f.m_pi) - slope, slope);
      k = k - reflected, g = g + reflected;
    }
    k = k + rise, g = g - rise, t = t * slope;
  } else if constexpr (R == kPlainErfRule) {
    Damped<P> d;
    d.z = k, d.cosine = midway.gap, d.r = midway.x;
    const Moments<P> moments = Erf::moments(f.constants, d);
    k = moments.value, t = t * moments.slope;
  }
  Cell<T, Ntk, N> cell;
  if (Ntk) cell.part[One::kG] = g, cell.part[One::kT] = t;
  cell.part[One::kK] = k;
  return cell;
}

template <Rule R, class T, bool Ntk, int N, class Table>
NTKBATCH_INLINE Cell<T, Ntk, N> activate(const Factors<T>& f, const Cell<T, Ntk, N>& cell,
                                         const Table& table, Index stride, Index pixels) {
  return finish<R, Ntk>(f, begin<R>(f, cell, table, stride, pixels));
}

// Sums over cells. Means over all positions are nearly parallel for any two examples, so the angle
// between them lies in K's last digits: `k_low` keeps what K's additions round away.
template <class T>
struct Total {
  using V = Pack<T>;
  V k = T(0), k_low = T(0), g = T(0), t = T(0);

  NTKBATCH_INLINE void operator+=(const Total& other) {  // Knuth's two-sum
    V sum = k + other.k, part = sum - k;
    k_low += ((k - (sum - part)) + (other.k - part)) + other.k_low;
    k = sum, g += other.g, t += other.t;
  }
};

// G / K at an angle of 0.02. Below it, an error of two float32 ulps in K moves the angle by 1e-5.
constexpr double kLeastGap = 2e-4;

// G after a pool, which leaves it as a difference, with the rounding error of its terms. `apart` is
// zero for one position of equal examples.
template <class T>
NTKBATCH_INLINE Pack<T> pooled_gap(const Pack<T>& k, const Pack<T>& q1, const Pack<T>& q2,
                                   const Pack<T>& apart) {
  return if_less(T(0), apart, max(T(0), fma(q1 + q2, shortened<T>(0.5, 8), -k)), T(0));
}

// What turns the sum of a stage's Flatten or GlobalAvgPool into a mean.
constexpr double mean_scale(const Stage& stage) {
  const double pixels = double(stage.pool[0].in) * stage.pool[1].in;
  return 1 / (stage.sink == kMeanOfAll ? pixels * pixels : pixels);
}

// The cell that follows Flatten or GlobalAvgPool, which end the stage before `stage`. `differ` is
// zero for equal examples. `margin` becomes negative where G may be mostly rounding error.
template <bool Ntk, class T, class Table>
NTKBATCH_INLINE Cell<T, Ntk> mean_cell(const Stage& stage, const Total<T>& sum, const Table& table,
                                       const Pack<T>& differ, Pack<T>* record, Pack<T>& margin) {
  using V = Pack<T>;
  using One = Cell<T, Ntk>;
  const Stage& before = (&stage)[-1];
  T scale = mean_scale(before);
  V g = sum.g;
  if (stage.variances >= 0 && record) {
    record[stage.variances] = sum.k, record[stage.variances + 1] = sum.k_low;
  } else if (Ntk && stage.variances >= 0) {
    auto q = table.at(stage.variances, stage.variances);
    constexpr T kOne = shortened<T>(1, 8);
    g = (q.load1(0) * kOne - sum.k) + (q.load2(0) * kOne - sum.k);
    g = max(T(0), (g + (q.load1(1) - sum.k_low) + (q.load2(1) - sum.k_low)) * T(0.5));
    // Errors average out over all pairs of positions. Flatten's own sum of G, if known, has none.
    V least_g = sum.k * T(before.sink == kMeanOfAll ? kLeastGap / 20 : kLeastGap);
    if (before.sink == kMeanOfDiagonal) {
      g = if_less(sum.g, infinity<T>(), sum.g, g);
      least_g = if_less(sum.g, infinity<T>(), T(0), least_g);
    }
    margin = g - least_g;
  }
  One cell;
  if (Ntk) cell.part[One::kG] = if_less(T(0), differ, g * scale, T(0));
  if (Ntk) cell.part[One::kT] = sum.t * scale;
  cell.part[One::kK] = (sum.k + sum.k_low) * scale;
  return cell;
}

// Where one example is nearly a multiple of the other, G is mostly the difference in length, and
// says little of the angle. That is so if no value of the second is `slack` from `ratio` times the
// first's.
template <class T>
struct NearMultiple {
  Pack<T> ratio, slack;

  template <class Table>
  NTKBATCH_INLINE explicit NearMultiple(const Table& table) {
    Pack<T> peak = table.load2(kPeakPlace);
    ratio = peak / table.load1(kPeakPlace), slack = min(T(1), abs(ratio - T(1))) * peak * T(0.02);
    slack = if_less(ratio, infinity<T>(), slack, T(0));  // Nothing is a multiple of a blank.
  }
  // Negative if these two values allow it.
  NTKBATCH_INLINE Pack<T> excess(const Pack<T>& first, const Pack<T>& second) const {
    return abs(ratio * first - second) - slack;
  }
};

}  // namespace
}  // namespace ntkbatch
