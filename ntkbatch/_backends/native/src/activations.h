// Every activation but the rectifier. To add one, write its struct as `activations/formula.h` says,
// and name it here.
#pragma once

#include "activations/elu.h"
#include "activations/exponentials.h"
#include "activations/logistic.h"
#include "activations/powers.h"
#include "activations/sigmoids.h"
#include "activations/tabulated.h"

namespace ntkbatch {
namespace {

// `kErfRule` is the first.
using Activations =
    List<Erf, Gelu, Wave, Rbf, Exp, Gaussian, Gabor, Sign, Heaviside, Monomial, RectifiedMonomial,
         Hermite, Polynomial, ExpNormalized, Tanh, Softplus, Silu, Elu, Tabulated>;

}  // namespace
}  // namespace ntkbatch
