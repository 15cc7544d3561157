// Puts a call in units in which no kernel overflows, as `_program/units.py` does in JAX.
//
// That is scalar work, which XLA would take ten times as long to compile as the call itself.
// `_program/unit_table.py` writes the table, and says what each field means.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "call.h"

namespace ntkbatch {
namespace {

struct UnitStep {
  std::int32_t source, addend, power, slope1, slope2, inner, shift, saturates, loss;
  std::int32_t bias, ntk_gain, ntk_bias, unit_in, unit_power, unit_out;
};

struct UnitChange {
  std::int32_t step, of_input, of_output, of_boost, squared;
};

// Its steps follow it, and then a change for each coefficient. With no steps it does nothing.
struct UnitTable {
  std::int32_t count;

  const UnitStep* steps() const { return reinterpret_cast<const UnitStep*>(this + 1); }
  const UnitChange* changes() const { return reinterpret_cast<const UnitChange*>(steps() + count); }
};

template <class T>
class Units {
 public:
  Units(const UnitTable& table, Index features) : table_(table), features_(features) {}

  Index scratch_bytes(const Call& call) const {
    if (!table_.count) return 0;
    Index values = call.sets * call.set_size + (call.n1 + own_n2(call)) * features_;
    return kAlignment + (kFirstStep + table_.count) * sizeof(Size) + values * sizeof(T);
  }

  // Points `call` at copies in `scratch`: of its coefficients, and of its inputs if they change.
  void apply(Call& call, char* scratch) {
    if (!table_.count) return;
    scratch += -reinterpret_cast<std::uintptr_t>(scratch) % kAlignment;
    rows_ = reinterpret_cast<Size*>(scratch);
    T* values = reinterpret_cast<T*>(rows_ + kFirstStep + table_.count);
    rows_[kBlank] = {-kInfinity, -kInfinity, -kInfinity, 0}, rows_[kOrdinary] = {};
    rows_[kInput] = of_inputs(call);
    for (Index at = 0; at < call.sets * call.set_size; at += call.set_size) {
      rescale(static_cast<const T*>(call.coefficients) + at, values + at, call.set_size);
    }
    call.coefficients = values;
    if (rows_[kInput].unit == 0) return;
    T *x1 = values + call.sets * call.set_size, *x2 = x1 + call.n1 * features_;
    auto scaled = [&](T x) { return times(x, -rows_[kInput].unit); };
    auto convert = [&, values = values_of(call.header)](const void* set, Index count, T* to) {
      for (const T* x = static_cast<const T*>(set); count--; x += features_, to += features_) {
        std::copy(x + values, x + features_, std::transform(x, x + values, to, scaled));
      }
    };
    convert(call.x1, call.n1, x1), convert(call.x2, own_n2(call), x2);
    call.x1 = x1, call.x2 = own_n2(call) ? x2 : x1;
  }

  // The transpose of `apply`, for a call with one set of coefficients, which were `given`.
  void pull_back(const Call& call, const T* given, const Gradients& gradients) const {
    if (!table_.count) return;
    for (Index i = 0; i < call.set_size; ++i) {
      const double shift = exponent(given, i);
      double& gradient = gradients.coefficients[i];
      if (table_.changes()[i].squared) {  // A square of 0 may stand for one that has overflowed.
        gradient *= static_cast<const T*>(call.coefficients)[i] ? 2 * times(given[i], shift) : 0;
      }
      gradient = times(gradient, shift);
    }
    if (rows_[kInput].unit == 0) return;
    auto scale = [&](void* examples, Index count) {
      T* x = static_cast<T*>(examples);
      for (Index i = 0; x && i < count * features_; ++i) x[i] = times(x[i], -rows_[kInput].unit);
    };
    scale(gradients.x1, call.n1), scale(gradients.x2, own_n2(call));
  }

 private:
  enum Row { kBlank, kOrdinary, kInput, kFirstStep };
  static constexpr int kAlignment = 64, kTop = std::numeric_limits<T>::max_exponent;
  static constexpr double kInfinity = std::numeric_limits<double>::infinity(), kLevel = 1 << 16;

  struct Size {
    double large, small, ntk, unit;
  };

  static Index own_n2(const Call& call) { return call.header->job == kRectangle ? call.n2 : 0; }
  static double level(double root) { return 2 * std::log2(std::fabs(root)); }
  template <class U>
  static U times(U x, double exponent) {
    return std::ldexp(x, int(std::fmin(std::fmax(exponent, -4.0 * kTop), 4.0 * kTop)));
  }

  // That of 1 / 0 is finite, so that it keeps a blank blank.
  static double inner_level(const UnitStep& step, const T* given) {
    const double inner = level(given[step.inner]);
    return step.saturates < 0 ? std::min(-inner, kLevel) : inner;
  }

  static double total(double a, double b) {
    double top = std::max(a, b);
    return std::isfinite(top) ? top + std::log2(1 + std::exp2(std::min(a, b) - top)) : top;
  }

  static Size suited(double large, double small, double ntk) {
    double least = large - kTop / 4, most = small + kTop / 4;
    double shift = least > most ? (least + most) / 2 : std::min(std::max(0.0, least), most);
    if (!std::isfinite(shift)) shift = 0;  // A blank input.
    return {large, small, ntk,
            std::rint(std::fmax(shift, std::max(large, ntk) - kTop * 7 / 8) / 2)};
  }

  Size of_inputs(const Call& call) const {
    double large = 0, small = kInfinity;
    for (Index i = 0; i < call.n1 + own_n2(call); ++i) {
      const T* x = i < call.n1 ? static_cast<const T*>(call.x1) + i * features_
                               : static_cast<const T*>(call.x2) + (i - call.n1) * features_;
      T peak = largest(x, values_of(call.header));
      if (peak > 0 && peak < kInfinity) {
        large = std::max<double>(large, peak), small = std::min<double>(small, peak);
      }
    }
    return suited(level(large), level(std::min(small, large)), -kInfinity);
  }

  // Of one example's absolute values. Separate maxima let the compiler use vectors.
  static T largest(const T* x, Index count) {
    constexpr int kRuns = 16;
    T peaks[kRuns] = {};
    Index i = 0;
    for (; i + kRuns <= count; i += kRuns) {
      for (int r = 0; r < kRuns; ++r) peaks[r] = std::max(peaks[r], std::fabs(x[i + r]));
    }
    for (; i < count; ++i) peaks[0] = std::max(peaks[0], std::fabs(x[i]));
    return *std::max_element(peaks, peaks + kRuns);
  }

  // Coefficient i is multiplied by 2 to this power.
  double exponent(const T* given, Index i) const {
    const UnitChange& change = table_.changes()[i];
    const UnitStep& step = table_.steps()[change.step];
    double power = change.of_input * step.unit_power * rows_[step.unit_in].unit +
                   change.of_output * rows_[step.unit_out].unit;
    if (change.of_boost) {
      double inner = inner_level(step, given) + rows_[step.source].large;
      double boost = std::floor((-4 * (std::numeric_limits<T>::digits - 1) - inner) / 2);
      if (boost > 0 && boost < kInfinity) power += change.of_boost * boost;
    }
    return power;
  }

  void rescale(const T* given, T* changed, Index count) const {
    for (int s = 0; s < table_.count; ++s) {
      const UnitStep& step = table_.steps()[s];
      const Size &source = rows_[step.source], &addend = rows_[step.addend];
      double loss = step.loss / kLevel, bias = level(given[step.bias]);
      double large = step.power * source.large + loss, small = step.power * source.small;
      double outer = total(level(given[step.slope1]), level(given[step.slope2])) + step.shift;
      double inner = inner_level(step, given);
      auto gain = [&](double variance) {
        return step.saturates ? std::fmin(outer + inner, outer - variance) : outer + inner;
      };
      double ntk = total(step.power * source.ntk + loss + gain(large), addend.ntk);
      double own = total(large + level(given[step.ntk_gain]), level(given[step.ntk_bias]));
      rows_[kFirstStep + s] =
          suited(total(total(large + gain(large), addend.large), bias),
                 total(total(small + gain(small), addend.small), bias), total(ntk, own));
    }
    for (Index i = 0; i < count; ++i) {
      const UnitChange& change = table_.changes()[i];
      const UnitStep& step = table_.steps()[change.step];
      T value = times(given[i], exponent(given, i)), square = value * value;
      // Times a blank kernel any factor gives 0, but one that has overflowed would give NaN.
      bool useless = std::isinf(square) && rows_[step.source].small == -kInfinity;
      changed[i] = !change.squared ? value : useless ? 0 : square;
    }
  }

  const UnitTable& table_;
  const Index features_;
  Size* rows_ = nullptr;
};

}  // namespace
}  // namespace ntkbatch
