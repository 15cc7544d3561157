"""Every activation with every argument, written for either library's `stax`."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np


def erf_kernel(cov, q1, q2):
    return 2 / np.pi * jnp.arcsin(2 * cov / jnp.sqrt((1 + 2 * q1) * (1 + 2 * q2)))


def erf_slopes(cov, q1, q2):
    return 4 / np.pi / jnp.sqrt((1 + 2 * q1) * (1 + 2 * q2) - 4 * cov**2)


def hermite(s, degree):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return s.Hermite(degree)


# neural-tangents has these, and is right about them wherever the two inputs differ.
SHARED = {
    "Sin": lambda s: s.Sin(1.2, 0.7, 0.4),
    "Cos": lambda s: s.Cos(0.8, -1.3, 0.2),
    "Sigmoid_like": lambda s: s.Sigmoid_like(),
    "Gelu": lambda s: s.Gelu(),
    "Gelu_approximate": lambda s: s.Gelu(approximate=True),
    "Gabor": lambda s: s.Gabor(),
    "Sign": lambda s: s.Sign(),
    "Rbf": lambda s: s.Rbf(0.6),
    "Exp": lambda s: s.Exp(0.7, -0.4),
    "Gaussian": lambda s: s.Gaussian(1.3, -0.6),
    "Gaussian_growing": lambda s: s.Gaussian(0.5, 0.01),
    "ExpNormalized": lambda s: s.ExpNormalized(0.7, -0.3, do_clip=True),
    "Hermite": lambda s: hermite(s, 3),
    "Monomial": lambda s: s.Monomial(4),
    "RectifiedMonomial_0": lambda s: s.RectifiedMonomial(0),
    "RectifiedMonomial_1": lambda s: s.RectifiedMonomial(1),
    "RectifiedMonomial_3": lambda s: s.RectifiedMonomial(3),
    "Polynomial": lambda s: s.Polynomial([0.3, -1.0, 0.5, 0.2]),
    "Elementwise": lambda s: s.Elementwise(jax.scipy.special.erf, erf_kernel),
    "Elementwise_slopes": lambda s: s.Elementwise(jax.scipy.special.erf, erf_kernel, erf_slopes),
    "ElementwiseNumerical": lambda s: s.ElementwiseNumerical(jax.nn.softplus, 5),
    "ElementwiseNumerical_df": lambda s: s.ElementwiseNumerical(jnp.sin, 4, jnp.cos),
}
ACTIVATIONS = SHARED | {
    "Tanh": lambda s: s.Tanh(),
    "Silu": lambda s: s.Silu(),
    "Softplus": lambda s: s.Softplus(),
    "Elu": lambda s: s.Elu(),
    "Relu": lambda s: s.Relu(),
    "ABRelu": lambda s: s.ABRelu(-0.3, 1.2),
    "Erf": lambda s: s.Erf(1.1, 0.7, 0.3),
}
# At least one for each formula of the compiled kernels.
_NOT_LISTED = "Elementwise", "Relu", "ABRelu", "RectifiedMonomial_1", "Sigmoid_like", "Gelu_"
LISTED = {name: make for name, make in ACTIVATIONS.items() if not name.startswith(_NOT_LISTED)}
LISTED["ElementwiseNumerical"] = lambda s: s.ElementwiseNumerical(jax.nn.sigmoid, 10)


def side_by_side(s, first, layers):
    """One network, and so one compilation, with an output for each of `layers`."""
    return s.serial(first, s.FanOut(len(layers)), s.parallel(*layers))


def stored_case(s):
    """The first layer, the activations and the inputs behind `oracle/activations.npz`."""
    random = np.random.RandomState(0)
    x1, x2 = (random.normal(size=(n, 3, 2, 2)) for n in (3, 2))
    return s.Dense(4, 0.9, 0.3), [make(s) for make in SHARED.values()], x1, x2
