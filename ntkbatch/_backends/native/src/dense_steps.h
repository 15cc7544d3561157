// The steps of a network with no spatial axes.
//
// Beside K and T a pair carries `near`, the squared chord between the two examples' unit vectors,
// and `far`, that to the second's opposite. Where a layer joins two parts whose shares of an
// example's length are (e, f), near' = e1 e2 near_e + f1 f2 near_f + (e1 - e2)^2 + (f1 - f2)^2.
// Nothing in that cancels, so angles near 0 and pi keep their accuracy at any depth.
#pragma once

#include "rules.h"

namespace ntkbatch {
namespace {

enum DenseColumn { kErfRootAfter = kErfScale + 1, kShare, kOtherShare, kDenseColumns };

template <class T, int N>
struct DenseState {
  Pack<T, N> k, t, near, far;
};

// Fills the table of a vector of examples from their input variances. Returns the last variances.
template <class T>
Pack<T> record_dense(const Header& header, const Factors<T>* factors, const Pack<T>& input,
                     Pack<T>* table, Index stride, Pack<T>* variances) {
  using V = Pack<T>;
  variances[0] = input;
  for (int s = 0; s < header.steps; ++s, table += kDenseColumns * stride) {
    const Step& step = steps_of(&header)[s];
    const Factors<T>& f = factors[s];
    V part = variances[step.source] * f.w_var;
    V other = step.addend >= 0 ? variances[step.addend] : V(f.b_var), q = part + other;
    table[kShare * stride] = if_less(T(0), q, sqrt(part / q), T(1));
    table[kOtherShare * stride] = if_less(T(0), q, sqrt(other / q), T(0));
    variances[step.target] = f.rule == kLinearRule ? q : record(f, q, table, stride);
    if (f.rule == kErfRule) table[kErfRootAfter * stride] = sqrt(variances[step.target] * T(0.5));
  }
  return variances[stages_of(&header)->result];
}

// One step for one row against N vectors of columns.
template <bool Ntk, Rule R, class T, int N>
NTKBATCH_INLINE void dense_step(const Factors<T>& f, const T* row, const Pack<T>* columns,
                                const DenseState<T, N>& in, const DenseState<T, N>* addend,
                                DenseState<T, N>& out) {
  using P = Pack<T, N>;
  auto first = [&](int column) { return P(row[column * kLanes<T>]); };
  auto second = [&](int column) { return P::load(columns + column * N); };
  P e1 = first(kShare), e2 = second(kShare), f1 = first(kOtherShare), f2 = second(kOtherShare);
  P both = e1 * e2, turn = fma(e1 - e2, e1 - e2, (f1 - f2) * (f1 - f2));
  P near = fma(both, in.near, turn), far = T(0), k, t = T(0);
  if (R == kLinearRule && addend) {
    k = in.k + addend->k, t = in.t + addend->t;
    near = fma(f1 * f2, addend->near, near);
    far = fma(f1 * f2, addend->far, fma(both, in.far, turn));
  } else {
    k = fma(in.k, f.w_var, f.b_var);
    if (Ntk) t = fma(in.t, f.w_var, fma(in.k, f.ntk_gain, f.ntk_bias));
    if (R != kAcuteRule) far = fma(f1 * f2, T(4), fma(both, in.far, turn));
  }

  if (R == kAcuteRule || R == kReluRule) {
    P x = R == kAcuteRule ? near : min(near, far), chord = sqrt(x);
    P bend = x * chord * polynomial(f.bend, x), half_p = first(kRoot) * second(kRoot);
    P slope = Ntk ? fma(-chord, polynomial(f.angle, x), T(1)) : T(0);
    if (R == kReluRule) {  // An obtuse angle is pi less the acute one.
      k = if_less(far, near, fma(-k, f.m_pi, k), k);
      P reflected = fma(x - T(2), f.m_pi, near);
      slope = if_less(far, near, (T(2) - f.m_pi) - slope, slope);
      near = if_less(far, near, reflected, near);
    }
    k = fma(half_p, bend, k), t = t * slope;
    near = near - bend, far = T(4) - near;
    if (R == kReluRule) near = max(T(0), near), far = max(T(0), far);
  } else if (R == kErfRule) {
    P root1 = first(kRoot), root2 = second(kRoot), half_p = root1 * root2;
    erf_rule<Ntk>(f, k, t, half_p * min(near, far), root1, first(kErfScale), root2,
                  second(kErfScale));
    // Erf moves two points no further apart than its steepest slope allows. That bound keeps
    // identical examples at distance 0, where subtracting K' would leave its rounding.
    P after = fma(first(kErfRootAfter), second(kErfRootAfter), Number<T>::kTiny);
    P apart = root1 - root2, bound = fma(half_p, near, apart * apart) * f.scale;
    near = min(max(T(0), min(bound, after + after - k)) / after, T(4)), far = T(4) - near;
  }
  out.k = k, out.near = near, out.far = far;
  if (Ntk) out.t = t;
}

// Takes `rows` states, in buffer 0, through every step. Buffers lie `stride` apart.
template <bool Ntk, class T, int N>
const DenseState<T, N>* run_dense(const Header& header, const Factors<T>* factors,
                                  const T* const* row_tables, const Pack<T>* columns,
                                  DenseState<T, N>* states, int rows, int stride) {
  for (int s = 0; s < header.steps; ++s, columns += kDenseColumns * N) {
    const Step& step = steps_of(&header)[s];
    const Factors<T>& f = factors[s];
    for (int i = 0; i < rows; ++i) {
      const T* row = row_tables[i] + Index{s} * kDenseColumns * kLanes<T>;
      auto &in = states[step.source * stride + i], &out = states[step.target * stride + i];
      const auto* addend = step.addend >= 0 ? states + step.addend * stride + i : nullptr;
      switch (f.rule) {
        case kLinearRule:
          dense_step<Ntk, kLinearRule>(f, row, columns, in, addend, out);
          break;
        case kTiedRule:
        case kAcuteRule:
          dense_step<Ntk, kAcuteRule>(f, row, columns, in, addend, out);
          break;
        case kReluRule:
          dense_step<Ntk, kReluRule>(f, row, columns, in, addend, out);
          break;
        case kErfRule:
          dense_step<Ntk, kErfRule>(f, row, columns, in, addend, out);
          break;
      }
    }
  }
  return states + stages_of(&header)->result * stride;
}

}  // namespace
}  // namespace ntkbatch
