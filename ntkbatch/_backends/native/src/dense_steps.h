// The steps of a network with no spatial axes.
//
// Beside K and T a pair carries `near`, the squared chord between the two examples' unit vectors,
// and `far`, that to the second's opposite. Where a layer joins two parts whose shares of an
// example's length are (e, f), near' = e1 e2 near_e + f1 f2 near_f + (e1 - e2)^2 + (f1 - f2)^2.
// Nothing in that cancels, so angles near 0 and pi keep their accuracy at any depth.
#pragma once

#include "scalings.h"
#include "shared_rules.h"

namespace ntkbatch {
namespace {

// A step's table starts with these. The columns of its activation follow, or that of its scaling.
enum DenseColumn { kShare, kOtherShare, kRootAfter, kDenseColumns };

template <class T, int N>
struct DenseState {
  Pack<T, N> k, t, near, far;
};

// Fills the table of a vector of examples from their input variances. Returns the last variances.
template <class T>
Pack<T> record_dense(const Header& header, const Factors<T>* factors, const Pack<T>& input,
                     const Pack<T>& numbers, Pack<T>* tables, Index stride, Pack<T>* variances) {
  using V = Pack<T>;
  variances[0] = input;
  for (int s = 0; s < header.steps; ++s) {
    const Step& step = steps_of(&header)[s];
    const Factors<T>& f = factors[s];
    V* table = tables + step.table * stride;
    if (step.scaling) {
      const V q = variances[step.source], s = normalizer(f, q);
      table[kDenseColumns * stride] = step.scaling == kDropout ? numbers : s;
      variances[step.target] = q * (step.scaling == kDropout ? V(f.scaling.gain) : s * s);
      continue;
    }
    V part = variances[step.source] * f.w_var;
    V other = step.addend >= 0 ? variances[step.addend] : V(f.b_var), q = part + other;
    table[kShare * stride] = if_less(T(0), q, sqrt(part / q), T(1));
    table[kOtherShare * stride] = if_less(T(0), q, sqrt(other / q), T(0));
    variances[step.target] =
        f.rule == kLinearRule ? q : record(f, q, table + kDenseColumns * stride, stride);
    if (f.rule >= kListedRule) table[kRootAfter * stride] = sqrt(variances[step.target] * T(0.5));
  }
  return variances[stages_of(&header)->result];
}

// One step for one row against N vectors of columns.
template <bool Ntk, Rule R, class T, int N>
NTKBATCH_INLINE void dense_step(const Factors<T>& f, const T* row, const Pack<T>* columns,
                                const DenseState<T, N>& in, const DenseState<T, N>* addend,
                                DenseState<T, N>& out) {
  using P = Pack<T, N>;
  auto of_row = [&](int column) NTKBATCH_ALWAYS { return P(row[column * kLanes<T>]); };
  auto of_columns = [&](int column) NTKBATCH_ALWAYS { return P::load(columns + column * N); };
  auto first = [&](int column) NTKBATCH_ALWAYS { return of_row(kDenseColumns + column); };
  auto second = [&](int column) NTKBATCH_ALWAYS { return of_columns(kDenseColumns + column); };
  P e1 = of_row(kShare), e2 = of_columns(kShare);
  P f1 = of_row(kOtherShare), f2 = of_columns(kOtherShare);
  P both = e1 * e2, turn = fma(e1 - e2, e1 - e2, (f1 - f2) * (f1 - f2));
  P near = fma(both, in.near, turn), far = T(0), k, t = T(0);
  if (R == kLinearRule && addend) {
    k = in.k + addend->k, t = in.t + addend->t;
    near = fma(f1 * f2, addend->near, near);
    far = fma(f1 * f2, addend->far, fma(both, in.far, turn));
  } else {
    k = fma(in.k, f.w_var, f.b_var);
    if (Ntk) t = fma(in.t, f.w_var, fma(in.k, f.ntk_gain, f.ntk_bias));
    if (!is_acute(R)) far = fma(f1 * f2, T(4), fma(both, in.far, turn));
  }

  if constexpr (is_rectifier(R)) {
    P x = is_acute(R) ? near : min(near, far), chord = sqrt(x);
    P bend = x * chord * polynomial(f.bend, x), half_p = first(kRoot) * second(kRoot);
    P slope = Ntk ? fma(-chord, polynomial(f.angle, x), T(1)) : T(0);
    if (!is_acute(R)) {  // An obtuse angle is pi less the acute one.
      k = if_less(far, near, fma(-k, f.m_pi, k), k);
      P reflected = fma(x - T(2), f.m_pi, near);
      slope = if_less(far, near, (T(2) - f.m_pi) - slope, slope);
      near = if_less(far, near, reflected, near);
    }
    if (R == kGuardedRule) slope = if_less(T(0), half_p, slope, 1 - f.m_pi / 2);
    k = fma(half_p, bend, k), t = t * slope;
    near = near - bend, far = T(4) - near;
    if (!is_acute(R)) near = max(T(0), near), far = max(T(0), far);
  } else if constexpr (R >= kListedRule) {
    P root1 = first(kRoot), root2 = second(kRoot), half_p = root1 * root2;
    P gap = half_p * min(near, far);
    Moments<P> moments;
    if constexpr (R >= kSharedRule) {
      moments =
          shared_moments(f, k, gap,
                         ColumnPlaces<T>{row + kDenseColumns * kLanes<T>,
                                         columns + kDenseColumns * N, kLanes<T>, N, 0, 1, true});
    } else {
      moments = listed_moments<R>(f.constants, f.fixed, k, gap, first, second);
    }
    k = moments.value, t = t * moments.slope;
    // Two points move no further apart than the steepest slope allows. That bound keeps identical
    // examples at distance 0, where subtracting K' would leave its rounding.
    P after = fma(of_row(kRootAfter), of_columns(kRootAfter), Number<T>::kTiny);
    P apart = root1 - root2, bound = fma(half_p, near, apart * apart) * f.steepest;
    near = max(T(0), min(bound, after + after - k)) / after;
    // A function of the angle alone makes one point of multiples, which no bound shows.
    if (sensitivity<R>() == kToAngle) near = if_less(near, 8 * Number<T>::kEpsilon, T(0), near);
    // An odd function keeps opposite examples opposite, but for rounding.
    near = if_less(near, 4 - 16 * Number<T>::kEpsilon, near, T(4)), far = T(4) - near;
  }
  out.k = k, out.near = near, out.far = far;
  if (Ntk) out.t = t;
}

template <bool Ntk, Rule R, class T, int N>
void dense_rows(const Step& step, const Factors<T>& f, const T* const* row_tables,
                const Pack<T>* columns, DenseState<T, N>* states, int rows, int stride) {
  for (int i = 0; i < rows; ++i) {
    const T* row = row_tables[i] + Index{step.table} * kLanes<T>;
    auto &in = states[step.source * stride + i], &out = states[step.target * stride + i];
    const auto* addend = step.addend >= 0 ? states + step.addend * stride + i : nullptr;
    dense_step<Ntk, R>(f, row, columns + Index{step.table} * N, in, addend, out);
  }
}

// A LayerNorm changes no angle. Dropout adds to each example a part of its own, whose share of the
// variance is 1 - rate.
template <bool Ntk, class T, int N>
void scale_rows(const Step& step, const Factors<T>& f, const T* const* row_tables,
                const Pack<T>* columns, DenseState<T, N>* states, int rows, int stride) {
  using P = Pack<T, N>;
  const Index place = step.table + kDenseColumns;
  const P second = P::load(columns + place * N);
  const T rate = 1 / f.scaling.gain, parted = 2 * f.scaling.excess * rate;
  for (int i = 0; i < rows; ++i) {
    const auto& in = states[step.source * stride + i];
    auto& out = states[step.target * stride + i];
    const P first = row_tables[i][place * kLanes<T>];
    P gain = first * second, near = in.near, far = in.far;
    if (step.scaling == kDropout) {
      const P apart = abs(first - second);
      gain = if_less(apart, f.scaling.one_set, f.scaling.gain, T(1));
      near = if_less(apart, f.scaling.one_set, near, fma(near, rate, parted));
      far = if_less(apart, f.scaling.one_set, far, fma(far, rate, parted));
    }
    out.k = in.k * gain, out.near = near, out.far = far;
    if (Ntk) out.t = in.t * gain;
  }
}

// Takes `rows` states through the steps from `first` to `end`. Buffers lie `stride` apart.
template <bool Ntk, class T, int N>
void run_dense(const Header& header, int first, int end, const Factors<T>* factors,
               const T* const* row_tables, const Pack<T>* columns, DenseState<T, N>* states,
               int rows, int stride) {
  for (int s = first; s < end; ++s) {
    auto run = dense_rows<Ntk, kLinearRule, T, N>;
    with_rule(factors[s].rule, [&](auto rule) NTKBATCH_ALWAYS {
      run = dense_rows<Ntk, looped<decltype(rule)::kRule>(Ntk), T, N>;
    });
    if (steps_of(&header)[s].scaling) run = scale_rows<Ntk, T, N>;
    run(steps_of(&header)[s], factors[s], row_tables, columns, states, rows, stride);
  }
}

// Where the affine steps that end a stage begin. No activation reads their angles.
inline int last_affine_run(const Header& header, const Stage& stage) {
  int s = stage.end_step;
  for (; s > stage.tail_step; --s) {
    const Step& step = steps_of(&header)[s - 1];
    if (step.activation != kLinear || step.addend >= 0 || step.scaling) break;
  }
  return s;
}

}  // namespace
}  // namespace ntkbatch
