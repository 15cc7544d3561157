// One tile of a network with no spatial axes, in reverse.
#pragma once

#include "../dense_steps.h"
#include "coefficients.h"

namespace ntkbatch {
namespace {

// What a step read, for one vector of pairs.
template <class T>
struct DenseRecord {
  Pack<T> k, t, x;  // before its affine part; and the squared chord after
};

// A vector of examples: their table, and a cotangent for each step's log sqrt(q), or log s.
template <class T>
struct DenseExamples {
  const Pack<T>*table, *slopes;
  Pack<T>* log_roots;
  Index stride;  // of all three

  Columns<T> at(const Step& step) const {
    const Index place = (step.table + kDenseColumns) * stride;
    return {table + place, slopes + place, stride};
  }
};

template <class T>
struct DenseReverse {
  using V = Pack<T>;
  const Header& header;
  const Factors<T>* factors;
  const Sensitivities* sensitivities;
  StepCotangents<V>* sums;

  // One step for a row, whose values fill the lanes of `row`, against N vectors of columns.
  // `cotangents` has N for each buffer.
  template <bool Ntk, int N>
  NTKBATCH_INLINE void step(int s, const DenseRecord<T>* records, const DenseExamples<T>& row,
                            const DenseExamples<T>& columns, Cotangent<T, Ntk>* cotangents) const {
    const Step& step = steps_of(&header)[s];
    const Factors<T>& f = factors[s];
    AffineSums<T, Ntk> affine;
    auto each_vector = [&](const auto& activation) NTKBATCH_ALWAYS {
      NTKBATCH_UNROLL for (int v = 0; v < N; ++v) {
        const DenseRecord<T>& in = records[v];
        Cotangent<T, Ntk> cotangent = cotangents[step.target * N + v];
        cotangents[step.target * N + v] = cotangent.zero();
        activation(v, in, cotangent);
        cotangents[step.source * N + v] += affine.pull(f, in.k, in.t, cotangent);
      }
    };
    auto input = [&](int v, const DenseRecord<T>& in) NTKBATCH_ALWAYS {
      return Gaussians<T>{fma(in.k, f.w_var, f.b_var),
                          fma(in.t, f.w_var, fma(in.k, f.ntk_gain, f.ntk_bias)),
                          *row.at(step).values * columns.at(step).values[v], in.x};
    };
    V &log_root1 = row.log_roots[s * row.stride],
      *log_root2 = columns.log_roots + s * columns.stride;
    if (step.scaling) {
      each_vector([&](int v, auto& in, auto& cotangent) NTKBATCH_ALWAYS {
        const V first = *row.at(step).values, second = columns.at(step).values[v];
        if (step.scaling == kDropout) {
          const V apart = abs(first - second);
          const V gain = if_less(apart, f.scaling.one_set, f.scaling.gain, T(1));
          const V log_gain = pull_factor(gain, in.k, in.t, cotangent);
          affine.own += if_less(apart, f.scaling.one_set, log_gain, T(0));
        } else {
          const V log_s = pull_factor(first * second, in.k, in.t, cotangent);
          log_root1 += log_s, log_root2[v] += log_s;
        }
      });
    } else if (f.rule == kLinearRule) {
      each_vector([&](int v, auto&, auto& cotangent) NTKBATCH_ALWAYS {
        if (step.addend >= 0) cotangents[step.addend * N + v] += cotangent;
      });
    } else if (is_rectifier(f.rule)) {
      each_vector([&](int v, auto& in, auto& cotangent) NTKBATCH_ALWAYS {
        const V log_p = pull_rectifier(f, input(v, in), cotangent, affine.own);
        log_root1 += log_p, log_root2[v] += log_p;
      });
    } else {
      const ListedSlopes<T> pull(f, sensitivities ? sensitivities + s * kMostParameters : nullptr);
      each_vector([&](int v, auto& in, auto& cotangent) NTKBATCH_ALWAYS {
        const Gaussians<T> pair = input(v, in);
        Columns<T> second = columns.at(step);
        second.values += v, second.slopes += v;
        const auto out =
            pull({pair.k, pair.t, pair.half_p * pair.x, row.at(step), second}, cotangent, sums[s]);
        cotangent = cotangent.of(out.k, out.t);
        log_root1 += out.first, log_root2[v] += out.second;
      });
    }
    affine.add_to(sums[s]);
  }

  // `record_dense` in reverse: the cotangent of the examples' input variances, given that of the
  // last. `scratch` has room for a vector for each step and each buffer.
  V variances(const V& input, const V& last, const DenseExamples<T>& examples, V* scratch) const {
    V *read = scratch, *buffers = scratch + header.steps;
    const Step* steps = steps_of(&header);
    buffers[0] = input;
    for (int s = 0; s < header.steps; ++s) {
      const Factors<T>& f = factors[s];
      read[s] = buffers[steps[s].source];
      V q = fma(read[s], f.w_var, steps[s].addend < 0 ? V(f.b_var) : buffers[steps[s].addend]);
      if (f.rule >= kListedRule) {
        const V root = examples.table[(steps[s].table + kRootAfter) * examples.stride];
        q = root * root * T(2);
      }
      buffers[steps[s].target] = steps[s].scaling ? q * variance_gain(s, examples) : q;
    }
    for (int b = 0; b < header.buffers; ++b) buffers[b] = T(0);
    buffers[stages_of(&header)->result] = last;
    for (int s = header.steps - 1; s >= 0; --s) {
      const Factors<T>& f = factors[s];
      Cotangent<T, false> cotangent{buffers[steps[s].target]};
      buffers[steps[s].target] = T(0);
      if (steps[s].addend >= 0) buffers[steps[s].addend] += cotangent.k();
      if (steps[s].scaling) {
        const V log_gain = pull_factor(variance_gain(s, examples), read[s], V(0), cotangent);
        if (steps[s].scaling == kDropout) {
          sums[s].of[sums->kParameters] += log_gain;
        } else {
          const V log_s = fma(log_gain, T(2), examples.log_roots[s * examples.stride]);
          cotangent += {pull_normalizer(f, *examples.at(steps[s]).values, log_s, sums[s])};
        }
      } else if (f.rule != kLinearRule) {
        const Columns<T> own = examples.at(steps[s]);
        V log_root = examples.log_roots[s * examples.stride];
        if (f.rule >= kListedRule) {
          const ListedSlopes<T> pull(f,
                                     sensitivities ? sensitivities + s * kMostParameters : nullptr);
          const auto out =
              pull({fma(read[s], f.w_var, f.b_var), T(0), T(0), own, own}, cotangent, sums[s]);
          cotangent = {out.k}, log_root += out.first + out.second;
        }
        cotangent += {of_variance(log_root, *own.values)};
      }
      AffineSums<T, false> affine;
      buffers[steps[s].source] += affine.pull(f, read[s], T(0), cotangent).k();
      affine.add_to(sums[s]);
    }
    return buffers[0];
  }

  // q' / q of a scaling.
  V variance_gain(int s, const DenseExamples<T>& examples) const {
    const Step& step = steps_of(&header)[s];
    const V factor = *examples.at(step).values;
    return step.scaling == kDropout ? factors[s].scaling.gain : factor * factor;
  }

  // Fills the derivatives of a table's columns.
  void record_all_slopes(const V* table, V* slopes, Index stride) const {
    for (int s = 0; s < header.steps; ++s) {
      const Index place = (steps_of(&header)[s].table + kDenseColumns) * stride;
      if (factors[s].rule >= kListedRule) {
        record_slopes(factors[s], table + place, slopes + place, stride);
      }
    }
  }
};

}  // namespace
}  // namespace ntkbatch
