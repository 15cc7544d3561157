// Every activation but the rectifier. To add one, write its struct as `activations/formula.h` says,
// and name it here.
#pragma once

#include "activations/exponentials.h"
#include "activations/powers.h"
#include "activations/sigmoids.h"

namespace ntkbatch {
namespace {

using Activations = List<Erf, Gelu, Wave, Rbf, Exp, Gaussian, Gabor, Sign, Heaviside, Monomial,
                         RectifiedMonomial, Hermite, Polynomial, ExpNormalized>;

}  // namespace
}  // namespace ntkbatch
