// LayerNorm, masks and Dropout, on a CPU and on a GPU. None mixes positions, so none mixes offsets.
//
// The first two multiply K and T by s1 s2, where s belongs to one position of one example. Dropout
// divides the variances by its rate, and K and T too where an output meets itself.
#pragma once

#include "cells.h"

namespace ntkbatch {
namespace {

// What pairs read of one example.
enum FactorColumn { kFactor, kHalfScaled };  // s, and s q / 2
enum DropoutColumn { kHalfAdded, kNumber };  // (q' - q) / 2, and the example's place in its set

// The factor of a `Normalize`. A variance that has overflowed gives NaN, not 0.
template <class T>
NTKBATCH_INLINE Pack<T> normalizer(const Factors<T>& f, const Pack<T>& q) {
  const Pack<T> total = q + f.scaling.eps;
  return if_less(T(0), total, f.scaling.gain / sqrt(total), T(0)) + q * T(0);
}

// Fills the columns of one pixel, whose variance is q, in an example's table. Returns q'.
template <class T>
NTKBATCH_INLINE Pack<T> record_scaling(const Step& step, const Factors<T>& f, const Pack<T>& q,
                                       const Pack<T>& mean, Pack<T>* table, Index pixel,
                                       Index pixels) {
  Pack<T>* columns = table + step.table + pixel;
  if (step.scaling == kDropout) {
    columns[kHalfAdded * pixels] = q * (f.scaling.excess / 2);
    columns[kNumber * pixels] = table[kNumberPlace];
    return q * f.scaling.gain;
  }
  const Pack<T> s = step.scaling == kMask ? table[step.mask + pixel]
                                          : normalizer(f, step.scaling == kNormAll ? mean : q);
  columns[kFactor * pixels] = s, columns[kHalfScaled * pixels] = s * q * T(0.5);
  return q * (s * s);
}

// The mean of an image of variances, of which variance(i, j) is one. Short sums round less.
template <class T, class Variance>
NTKBATCH_INLINE Pack<T> mean_variance(int height, int width, const Variance& variance) {
  Total<T> total;
  NTKBATCH_ROLLED for (int i = 0; i < height; ++i) {
    NTKBATCH_ROLLED for (int j = 0; j < width; ++j) total += {variance(i, j)};
  }
  return (total.k + total.k_low) / (T(height) * width);
}

// With h = s q / 2, G' = s1 s2 G + (s1 - s2) (h1 - h2). Where the factors even out two lengths,
// those terms cancel. What their rounding could explain is dropped, so parallel stays parallel; and
// if they are larger than the variances, K says more of the angle.
template <class T, bool Ntk, int N, class Table>
NTKBATCH_INLINE Cell<T, Ntk, N> scaled(Cell<T, Ntk, N> cell, const Table& table, Index stride,
                                       Index pixels) {
  using P = Pack<T, N>;
  using One = Cell<T, Ntk>;
  const P s1 = table.template load1<N>(kFactor * pixels, stride);
  const P s2 = table.template load2<N>(kFactor * pixels, stride), both = s1 * s2;
  cell.part[One::kK] = cell.part[One::kK] * both;
  if (!Ntk) return cell;
  constexpr T kRounding = (sizeof(T) < sizeof(double) ? 2 : 16) * Number<T>::kEpsilon;
  const P h1 = table.template load1<N>(kHalfScaled * pixels, stride);
  const P h2 = table.template load2<N>(kHalfScaled * pixels, stride), apart = s1 - s2;
  const P kept = if_less(T(0), both, cell.part[One::kG] * both, T(0));
  const P g = fma(abs(apart) * -kRounding, h1 + h2, fma(apart, h1 - h2, kept));
  cell.part[One::kG] = if_less(fma(s1, h1, s2 * h2), kept, infinity<T>(), max(T(0), g));
  cell.part[One::kT] = cell.part[One::kT] * both;
  return cell;
}

// `aligned` says that the cell pairs equal positions.
template <class T, bool Ntk, int N, class Table>
NTKBATCH_INLINE Cell<T, Ntk, N> dropped(const Factors<T>& f, Cell<T, Ntk, N> cell, bool aligned,
                                        const Table& table, Index stride, Index pixels) {
  using P = Pack<T, N>;
  using One = Cell<T, Ntk>;
  P added = T(0);
  if (Ntk) {
    added = table.template load1<N>(kHalfAdded * pixels, stride) +
            table.template load2<N>(kHalfAdded * pixels, stride);
  }
  if (aligned) {
    const P apart = abs(table.template load1<N>(kNumber * pixels, stride) -
                        table.template load2<N>(kNumber * pixels, stride));
    const P gain = if_less(apart, f.scaling.one_set, f.scaling.gain, T(1));
    added = if_less(apart, f.scaling.one_set, T(0), added);
    cell.part[One::kK] = cell.part[One::kK] * gain;
    if (Ntk) cell.part[One::kT] = cell.part[One::kT] * gain;
  }
  if (Ntk) cell.part[One::kG] += added;
  return cell;
}

// `differ`, which is zero for equal examples, at the start of `stage`. Dropout parts two copies.
template <class T, class Table>
NTKBATCH_INLINE Pack<T> differ_at(const Header& header, const Stage& stage,
                                  const Factors<T>* factors, const Table& table,
                                  const Pack<T>& differ) {
  NTKBATCH_ROLLED for (int s = 0; s < stage.first_step; ++s) {
    if (steps_of(&header)[s].scaling != kDropout || factors[s].scaling.excess == 0) continue;
    const Pack<T> apart = abs(table.load1(kNumberPlace) - table.load2(kNumberPlace));
    return if_less(apart, factors[s].scaling.one_set, differ, T(1));
  }
  return differ;
}

}  // namespace
}  // namespace ntkbatch
