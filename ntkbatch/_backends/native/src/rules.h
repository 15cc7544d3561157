// Which code serves each step, and the step's numbers in the form that this code reads.
#pragma once

#include "activations.h"

namespace ntkbatch {
namespace {

// A rectifier has four rules, for the sake of speed.
enum Rule : int {
  kLinearRule,
  kAcuteRule,    // no covariance is negative, as after a Relu, which saves a reflection
  kTiedRule,     // acute, with ntk_gain = w_var and ntk_bias = b_var: the NTK parameterization
  kReluRule,     // any angle
  kGuardedRule,  // any angle, and T may be other than 0 where a variance is 0
  kListedRule,   // the first of `Activations`; the others follow
  // These stand for any of those that are called, and not inlined. See `shared_rules.h`.
  kSharedRule = kListedRule + Activations::kSize,
  kSharedAngleRule,
  // Erf where G says only whether patches are identical. Only the 3x3 step has code for it.
  kPlainErfRule = -1,
};

constexpr Rule kErfRule = kListedRule;

constexpr bool is_rectifier(Rule rule) { return rule > kLinearRule && rule < kListedRule; }
constexpr bool is_acute(Rule rule) { return rule == kAcuteRule || rule == kTiedRule; }

// A rule with the same values. Only the 3x3 step has code for a tied one, and only T needs a guard.
constexpr Rule plainest(Rule rule, bool ntk) {
  return rule == kTiedRule ? kAcuteRule : rule == kGuardedRule && !ntk ? kReluRule : rule;
}

template <Rule R>
using Listed = typename Item<R - kListedRule, Activations>::Type;

template <Rule R>
constexpr Sensitivity sensitivity() {
  if constexpr (R >= kListedRule && R < kSharedRule) return Listed<R>::kSensitivity;
  return is_rectifier(R) || R == kSharedAngleRule ? kToAngle : kToCovariance;
}

// The rule whose loops serve `R` on a CPU.
template <Rule R>
constexpr Rule looped(bool ntk) {
  if constexpr (R >= kListedRule) {
    if (!Listed<R>::kIsInlined)
      return sensitivity<R>() == kToAngle ? kSharedAngleRule : kSharedRule;
  }
  return plainest(R, ntk);
}

template <Rule R>
struct RuleConstant {
  static constexpr Rule kRule = R;
};

// A bit for each of `Activations` that is compiled. On a GPU those are a network's own.
#if !defined(NTKBATCH_LISTED)
#define NTKBATCH_LISTED ~0u
#endif
constexpr bool is_compiled(Rule rule) {
  return rule < kListedRule || NTKBATCH_LISTED >> (rule - kListedRule) & 1;
}

// Calls visit(RuleConstant<rule>()), for a rule from `R` on.
template <Rule R = kLinearRule, class Visit>
NTKBATCH_INLINE void with_rule(Rule rule, const Visit& visit) {
  if constexpr (R < kListedRule + Activations::kSize) {
    if constexpr (is_compiled(R)) {
      if (rule == R) return visit(RuleConstant<R>());
    }
    with_rule<Rule(R + 1)>(rule, visit);
  }
}

// Between parallel patches p - K is all rounding error, whose root would be an angle of 1e-8 in
// float64. Taking the larger term a little short leaves it negative, which counts as 0, at no cost.
// float32 has no digits to spare for that.
template <class T>
constexpr T shortened(double factor, int roundings) {
  return sizeof(T) < sizeof(double) ? factor : factor * (1 - roundings * Number<double>::kEpsilon);
}

// A step's numbers. The window's size and the activation's gain are folded into the affine part.
// With cos t = K / p and m = (a - b)^2 / (pi (a^2 + b^2)), that leaves of a rectifier
//   K' = K + m p (sin t - t cos t),  T' = T (1 - m t),  q' = q     (Cho and Saul 2009)
// where t is pi / 2 if p is 0.
template <class T>
struct alignas(16) Factors {
  T w_var, b_var, ntk_gain, ntk_bias;
  T short_w_var;
  T angle[sizeof(Series<T>::angle) / sizeof(T)];  // times m
  T bend[sizeof(Series<T>::bend) / sizeof(T)];    // times 2 m
  T m_pi;
  T steepest, constants[kMostParameters];  // of a listed activation
  Fixed fixed;
  struct {
    T gain, eps;        // gain is 1 / rate for Dropout
    T excess, one_set;  // of Dropout: 1 / rate - 1, and 1 if the pairs (i, i) are one example
  } scaling;
  Rule rule;
  bool follows_listed;  // so that the input's G is 0 or unknown
};

// Whether something holds of the values in each buffer.
struct BufferFlags {
  std::uint64_t bits;

  NTKBATCH_SHARED bool of(int buffer) const { return bits >> buffer & 1; }
  NTKBATCH_SHARED bool of_inputs(const Step& step) const {
    return of(step.source) && (step.addend < 0 || of(step.addend));
  }
  NTKBATCH_SHARED void set(int buffer, bool value) {
    bits = (bits & ~(std::uint64_t{1} << buffer)) | std::uint64_t{value} << buffer;
  }
};

// What the coefficients so far say of the values.
template <class T>
struct Known {
  BufferFlags acute{0};      // no covariance is negative
  BufferFlags vanishing{1};  // T is 0 wherever a variance is
  BufferFlags listed{0};     // a listed activation gave them, but for affine steps
  T fault = 0;               // NaN if a coefficient is not finite
};

template <class T, class Stored>
NTKBATCH_SHARED void prepare_step(const Header* header, const Step& step, const Stored* set,
                                  Known<T>& known, Factors<T>& f) {
  auto& [acute, vanishing, listed, fault] = known;
  double w_var = set[step.w_var], b_var = set[step.b_var], ntk_gain = set[step.ntk_gain];
  double ntk_bias = set[step.ntk_bias], gain = set[step.gain], parameters[kMostParameters];
  double sum = w_var + b_var + ntk_gain + ntk_bias + gain;
  for (int i = 0; i < kMostParameters; ++i) sum += parameters[i] = set[step.parameters[i]];
  fault += T(0 * sum);

  // A bias alone makes all patches parallel, which the acute rules don't look for.
  bool stays_acute = acute.of_inputs(step) && w_var > 0 && b_var >= 0;
  // In the standard parameterization a parameter of variance 0 still adds to T.
  bool vanishes =
      b_var > 0 || (ntk_bias == 0 && (w_var > 0 ? vanishing.of_inputs(step) : ntk_gain == 0));
  f.rule = kLinearRule;
  if (step.scaling == kDropout) {
    const double rate = parameters[0], one_set = parameters[1];
    f.scaling = {T(1 / rate), 0, T((1 - rate) / rate), T(one_set)};
  } else {
    const double floor = parameters[0];
    f.scaling = {T(parameters[1]), T(floor * floor), 0, 0};
  }
  if (step.activation == kRelu) {
    constexpr Series<T> series{};
    double a = parameters[0], b = parameters[1], mean = (a * a + b * b) / 2;
    double m_pi = mean > 0 ? (a - b) * (a - b) / (2 * mean) : 0, m = m_pi / kPi;
    for (unsigned i = 0; i < sizeof f.angle / sizeof(T); ++i) {
      f.angle[i] = m * series.angle[i];
    }
    for (unsigned i = 0; i < sizeof f.bend / sizeof(T); ++i) {
      f.bend[i] = 2 * m * series.bend[i];
    }
    f.m_pi = m_pi, gain *= mean;
    f.rule = header->wants_ntk && !vanishes ? kGuardedRule : stays_acute ? kAcuteRule : kReluRule;
    stays_acute |= a * b <= 0;
  } else if (step.activation >= kListed) {
    f.rule = Rule(kListedRule + (step.activation - kListed));
    f.fixed = {step.degree, floats_of(header) + step.data};
    with_rule<kListedRule>(f.rule, [&](auto rule) {
      using Activation = Listed<decltype(rule)::kRule>;
      static_assert(Activation::kParameters <= kMostParameters);
      Constants<double> constants = Activation::prepare(parameters, f.fixed);
      gain *= constants.gain, f.steepest = constants.steepest;
      for (int i = 0; i < kMostParameters; ++i) f.constants[i] = constants.values[i];
      stays_acute &= Activation::kKeepsPositive;
    });
  }
  f.follows_listed = listed.of_inputs(step);
  listed.set(step.target, f.rule == kLinearRule ? f.follows_listed : f.rule >= kListedRule);
  acute.set(step.target, stays_acute), vanishing.set(step.target, vanishes);

  double per_tap = gain / (double(step.slide[0].size) * step.slide[1].size);
  f.w_var = w_var * per_tap, f.ntk_gain = ntk_gain * per_tap;
  f.b_var = b_var * gain, f.ntk_bias = ntk_bias * gain;
  f.short_w_var = shortened<T>(w_var * per_tap, 64);
}

// Fills `factors` from one set of coefficients, and for each output a fault: 0, or NaN if a
// coefficient that leads to it is not finite.
template <class T, class Stored>
NTKBATCH_SHARED void prepare(const Header* header, const Stored* set, Factors<T>* factors,
                             T* faults) {
  Known<T> known, kept;
  for (int i = 0; i < header->stages; ++i) {
    const Stage& stage = stages_of(header)[i];
    auto take = [&](int first, int end) {
      for (int s = first; s < end; ++s) {
        prepare_step(header, steps_of(header)[s], set, known, factors[s]);
      }
    };
    if (stage.resumes) known = kept;
    take(stage.first_step, stage.tail_step);
    if (stage.next) kept = known;
    take(stage.tail_step, stage.end_step);
    known.acute = {known.acute.of(stage.result)};
    known.vanishing = {known.vanishing.of(stage.result)};
    known.listed = {0};
    faults[stage.output] = known.fault;
  }
}

// What pairs read of one example at an activation: sqrt(q / 2), then a listed one's own columns.
enum Column { kRoot, kOwnColumns };

// A listed activation's formula. first(column) and second(column) read the two examples' tables.
template <Rule R, class C, class P, class First, class Second>
NTKBATCH_INLINE Moments<P> listed_moments(const C* constants, const Fixed& fixed, const P& cov,
                                          const P& gap, const First& first, const Second& second) {
  auto own1 = [&](int i) NTKBATCH_ALWAYS { return first(kOwnColumns + i); };
  auto own2 = [&](int i) NTKBATCH_ALWAYS { return second(kOwnColumns + i); };
  Pair<P, decltype(own1), decltype(own2)> pair{cov,  gap,  first(kRoot), second(kRoot),
                                               own1, own2, fixed};
  return Listed<R>::moments(constants, pair);
}

template <class T>
NTKBATCH_SHARED Pack<T> record_listed(const Factors<T>& f, Pack<T> q, Pack<T>* table,
                                      Index stride) {
  using V = Pack<T>;
  auto write = [&](int i, const V& value)
                   NTKBATCH_ALWAYS { table[(kOwnColumns + i) * stride] = value; };
  auto own = [&](int column) NTKBATCH_ALWAYS { return table[column * stride]; };
  with_rule<kListedRule>(f.rule, [&](auto rule) NTKBATCH_ALWAYS {
    Listed<decltype(rule)::kRule>::columns(f.constants, f.fixed, q, write);
    q = listed_moments<decltype(rule)::kRule>(f.constants, f.fixed, q, V(0), own, own).value;
  });
  return q;
}

// Fills the columns, which lie `stride` apart, for an input of variance q. Returns q'.
template <class T>
NTKBATCH_INLINE Pack<T> record(const Factors<T>& f, Pack<T> q, Pack<T>* table, Index stride) {
  table[kRoot * stride] = sqrt(max(T(0), q) * T(0.5));
  return f.rule < kListedRule ? q : record_listed(f, q, table, stride);
}

}  // namespace
}  // namespace ntkbatch
