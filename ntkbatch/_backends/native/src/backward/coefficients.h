// From the cotangents of each step's numbers to those of a call's coefficients: `prepare` in
// reverse.
#pragma once

#include "../workspace.h"
#include "slopes.h"

namespace ntkbatch {
namespace {

template <class T, class Stored>
class Coefficients {
 public:
  Coefficients(const Call& call, const Gradients& gradients)
      : header_(*call.header),
        set_(static_cast<const Stored*>(call.coefficients)),
        gradients_(gradients) {}

  void carve(Arena& arena) { each_ = arena.take<Sensitivities>(header_.steps * kMostParameters); }

  void differentiate(const Factors<T>* factors) {
    for (int s = 0; s < header_.steps; ++s) {
      differentiate_step(steps_of(&header_)[s], factors[s].rule, factors[s].fixed, set_,
                         each_ + s * kMostParameters);
    }
  }

  // Those of step `s` are at `s * kMostParameters`. Null if no parameter's gradient is wanted.
  const Sensitivities* sensitivities() const { return gradients_.of_parameters ? each_ : nullptr; }

  void add(const Factors<T>* factors, const StepCotangents<double>* totals) const {
    double* gradient = gradients_.coefficients;
    for (int s = 0; s < header_.steps; ++s) {
      const Step& step = steps_of(&header_)[s];
      const Sensitivities* each = each_ + s * kMostParameters;
      const double *total = totals[s].of, *parameters = total + totals->kParameters;
      const double per_tap = 1 / (double(step.slide[0].size) * step.slide[1].size);
      const std::int32_t places[] = {step.w_var, step.b_var, step.ntk_gain, step.ntk_bias};
      double of_gain = 0;
      for (int i = 0; i < totals->kParameters; ++i) {
        const double scaled =
            total[i] * (i == totals->kWVar || i == totals->kNtkGain ? per_tap : 1);
        gradient[places[i]] += scaled * set_[step.gain] * each->gain.value;
        of_gain += scaled * set_[places[i]];
      }
      gradient[step.gain] += of_gain * each->gain.value;
      for (int i = 0; i < kMostParameters; ++i) {
        const double own =
            factors[s].rule >= kListedRule
                ? parameters[i]
                : parameters[0] * each[i].values[0].d[0] + parameters[1] * each[i].values[1].d[0];
        gradient[step.parameters[i]] += own + of_gain * set_[step.gain] * each[i].gain.d[0];
      }
    }
  }

 private:
  const Header& header_;
  const Stored* set_;
  const Gradients& gradients_;
  Sensitivities* each_ = nullptr;
};

// The cotangent that a call was given for the entry (i, j), with its mirror image in a triangle.
template <class Stored>
Stored seed_of(const Header& header, const Sides<Stored>& sides, const Stored* matrix, int output,
               Index i, Index j) {
  if (!matrix || (header.job == kTriangle && j < i)) return 0;
  matrix += output * sides.matrix_size;
  if (header.job == kVariances) return matrix[j];
  const Stored own = matrix[i * sides.row_stride + j * sides.column_stride];
  return header.job == kTriangle && i != j ? own + matrix[j * sides.row_stride + i] : own;
}

// Where the gradients of a call's rows and columns are added up; null if they are not wanted.
template <class Stored>
struct SideGradients {
  Stored* of[2];

  SideGradients(const Header& header, const Sides<Stored>& sides, const Gradients& gradients) {
    Stored* first = static_cast<Stored*>(gradients.x1);
    of[sides.swapped] = first;
    of[!sides.swapped] = header.job == kRectangle ? static_cast<Stored*>(gradients.x2) : first;
  }
};

inline bool has_listed(const Header& header) {
  for (int s = 0; s < header.steps; ++s) {
    if (steps_of(&header)[s].activation >= kListed) return true;
  }
  return false;
}

}  // namespace
}  // namespace ntkbatch
