"""Activations made of real or imaginary exponentials.

Their kernels follow from E[exp(s u + t v)] = exp((s^2 q1 + 2 s t K + t^2 q2) / 2). See Han et al.
(2022), "Fast Neural Kernel Embeddings for General Activations" (arXiv:2209.04121).
"""

import math

import jax.numpy as jnp
from jax import Array

from ntkbatch._core import arguments
from ntkbatch._core.types import Scalar
from ntkbatch._layers.activations.activation import Pointwise
from ntkbatch._program import ops
from ntkbatch._program.pair import Pair


class Wave(Pointwise):
    """a sin(b x + phase). With A = exp(-b^2 E(u - v)^2 / 2) and B = exp(-b^2 E(u + v)^2 / 2),

    E[f(u) f(v)]   = a^2 (A - cos(2 phase) B) / 2
    E[f'(u) f'(v)] = a^2 b^2 (A + cos(2 phase) B) / 2
    """

    _children = ("a", "b", "c")
    a: Scalar
    b: Scalar
    c: Scalar

    def __init__(self, a: Scalar = 1.0, b: Scalar = 1.0, c: Scalar = 0.0) -> None:
        self._set(a=arguments.scalar("a", a), b=arguments.scalar("b", b))
        self._set(c=arguments.scalar("c", c))

    def _at_zero(self) -> tuple[Array, Array]:
        """sin(phase) and cos(phase), up to their signs."""
        raise NotImplementedError

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        rate, (sine, cosine) = self.b**2, self._at_zero()
        near, far = (jnp.exp(-rate / 2 * pair.distance(sign)) for sign in (1, -1))
        odd = jnp.tanh(rate * pair.cov) * (near + far) / 2  # (A - B) / 2, without cancelling.
        return self.a**2 * (odd + sine**2 * far), self.a**2 * rate * (odd + cosine**2 * far)


class Sin(Wave):
    """a sin(b x + c).

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Sin().apply_fn((), np.ones(1))[0]:.3f}")
        0.841
    """

    _compiled = ops.Compiled("Wave", degree=0)

    def _function(self, x: Array) -> Array:
        return self.a * jnp.sin(self.b * x + self.c)

    def _at_zero(self) -> tuple[Array, Array]:
        return jnp.sin(self.c), jnp.cos(self.c)


class Cos(Wave):
    """a cos(b x + c).

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Cos().apply_fn((), np.ones(1))[0]:.3f}")
        0.540
    """

    _compiled = ops.Compiled("Wave", degree=1)

    def _function(self, x: Array) -> Array:
        return self.a * jnp.cos(self.b * x + self.c)

    def _at_zero(self) -> tuple[Array, Array]:
        return jnp.cos(self.c), jnp.sin(self.c)


class Rbf(Pointwise):
    """sqrt(2) sin(sqrt(2 gamma) x + pi / 4), whose kernel is exp(-gamma (q1 + q2 - 2 K)).

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Rbf().apply_fn((), np.ones(1))[0]:.3f}")
        1.144
    """

    _children = ("gamma",)
    gamma: Scalar

    def __init__(self, gamma: Scalar = 1.0) -> None:
        self._set(gamma=arguments.scalar("gamma", gamma))

    def _function(self, x: Array) -> Array:
        return math.sqrt(2) * jnp.sin(jnp.sqrt(2 * self.gamma) * x + math.pi / 4)

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        value = jnp.exp(-self.gamma * pair.distance(1))
        return value, 2 * self.gamma * value


class Exp(Pointwise):
    """a exp(b x), whose kernel is a^2 exp(b^2 (q1 + q2 + 2 K) / 2).

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Exp().apply_fn((), np.ones(1))[0]:.3f}")
        2.718
    """

    _children = ("a", "b")
    a: Scalar
    b: Scalar

    def __init__(self, a: Scalar = 1, b: Scalar = 1) -> None:
        self._set(a=arguments.scalar("a", a), b=arguments.scalar("b", b))

    def _function(self, x: Array) -> Array:
        return self.a * jnp.exp(self.b * x)

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        root = self.a * jnp.exp(self.b**2 / 4 * pair.distance(-1))
        return root**2, (self.b * root) ** 2


class Gaussian(Pointwise):
    """a exp(b x^2). With D = (1 - 2 b q1) (1 - 2 b q2) - 4 b^2 K^2,

        E[f(u) f(v)]   = a^2 / sqrt(D)
        E[f'(u) f'(v)] = 4 a^2 b^2 K / D^(3/2)

    For b > 0 the variance is infinite once q >= 1 / (4 b), and the kernel is then not finite.

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Gaussian().apply_fn((), np.ones(1))[0]:.3f}")
        0.368
    """

    _children = ("a", "b")
    a: Scalar
    b: Scalar

    def __init__(self, a: Scalar = 1, b: Scalar = -1) -> None:
        self._set(a=arguments.scalar("a", a), b=arguments.scalar("b", b))

    def _function(self, x: Array) -> Array:
        return self.a * jnp.exp(self.b * x**2)

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        d = pair.damped(-2 * self.b)
        w = d.r / d.cosine
        return self.a**2 * w, -2 * self.b * self.a**2 * w * (w / d.cosine) * d.z


class Gabor(Pointwise):
    """exp(-x^2) sin(x).

    The factor exp(-u^2 - v^2) leaves a Gaussian of mass w = det(I + 2 Cov)^(-1/2) and covariance
    k = w^2 K, whose variances add up to 1 - h / 2, with h = 2 w^2 (1 + q1 + q2). So
    E[f(u) f(v)] = w exp(h / 4 - 1 / 2) sinh(k), and E[f'(u) f'(v)] is its derivative in K.

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Gabor().apply_fn((), np.ones(1))[0]:.3f}")
        0.310
    """

    def __init__(self) -> None:
        pass

    def _function(self, x: Array) -> Array:
        return jnp.exp(-(x**2)) * jnp.sin(x)

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        d = pair.damped(2.0)
        w, h = d.r / d.cosine, (d.u1 + d.u2) / d.cosine / d.cosine
        k, mass = w * d.z / (2 * d.cosine), w * jnp.exp(h / 4 - 0.5)
        cosh = jnp.cosh(k)
        sinh = jnp.tanh(k) * cosh
        return mass * sinh, mass * ((4 + 2 * h) * k * sinh + (w * w + 8 * k * k) * cosh)
