"""Relu and its kin, with finite derivatives at parallel and at zero inputs.

Write p = sqrt(q1 q2) and cos t = K / p. The angle t has a cusp at parallel inputs, where it is
given the derivative 0, the mean of its one-sided ones. At p = 0 it is pi / 2.
"""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax import Array

from ntkbatch._core import arguments
from ntkbatch._core.types import Scalar
from ntkbatch._layers.activations.activation import Activation
from ntkbatch._network.rule import log_variance
from ntkbatch._network.state import KernelState, Scaled
from ntkbatch._program import angles, ops


class Rectifier(Activation):
    """f(x) = a min(x, 0) + b max(x, 0) = a x + (b - a) relu(x).

    With t the angle between u and v (Cho and Saul, 2009),

        E[f(u) f(v)]   = a b K + (a - b)^2 sqrt(q1 q2) (sin t + (pi - t) cos t) / (2 pi)
        E[f'(u) f'(v)] = a b   + (a - b)^2 (pi - t) / (2 pi)

    `do_stabilize` changes nothing: the product q1 q2, which could overflow, is never formed.
    """

    do_stabilize: bool

    def _slopes(self) -> tuple[Scalar, Scalar]:
        raise NotImplementedError

    def _function(self, x: Array) -> Array:
        a, b = self._slopes()
        return a * jnp.minimum(x, 0) + b * jnp.maximum(x, 0)

    def _moments(self, cov: Array, q1: Array, q2: Array) -> tuple[Array, Array]:
        a, b = self._slopes()
        value, slope = _relu_moments(cov, q1, q2)
        return a * b * cov + (a - b) ** 2 * value, a * b + (a - b) ** 2 * slope

    def _moments_by_gap(
        self, cov: Array, gap: Array, before: tuple[Array, Array], after: tuple[Array, Array]
    ) -> tuple[Array, Array, Array]:
        scale = angles.root(before[0]) * angles.root(before[1])
        return angles.rectified(*self._slopes(), cov, scale, gap)

    def _lower(self, k: KernelState) -> ops.Op:
        return ops.ABRelu(*self._slopes())

    def _gains(self) -> Iterator[float]:
        yield log_variance(math.hypot(*self._slopes())) - 1

    def _rescaled(self, item: Scaled, place: str) -> Scaled:
        return item.holding(self._kernel(item.k, place), item.through(self._lower(item.k))[1])


class ABRelu(Rectifier):
    """a min(x, 0) + b max(x, 0).

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(stax.ABRelu(0.5, 2.0).apply_fn((), np.array([-2.0, 0.0, 1.0])).round(2))
        [-1.  0.  2.]
    """

    _children = ("a", "b")
    a: Scalar
    b: Scalar

    def __init__(self, a: Scalar, b: Scalar, do_stabilize: bool = False) -> None:
        self._set(a=arguments.scalar("a", a), b=arguments.scalar("b", b))
        self._set(do_stabilize=bool(do_stabilize))

    def _slopes(self) -> tuple[Scalar, Scalar]:
        return self.a, self.b


class Relu(Rectifier):
    """max(x, 0).

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(stax.Relu().apply_fn((), np.array([-2.0, 0.0, 1.0])).round(2))
        [0. 0. 1.]
    """

    def __init__(self, do_stabilize: bool = False) -> None:
        self._set(do_stabilize=bool(do_stabilize))

    def _slopes(self) -> tuple[Scalar, Scalar]:
        return 0.0, 1.0


class LeakyRelu(Rectifier):
    """alpha min(x, 0) + max(x, 0).

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(stax.LeakyRelu(0.25).apply_fn((), np.array([-2.0, 0.0, 1.0])).round(2))
        [-0.5  0.   1. ]
    """

    _children = ("alpha",)
    alpha: Scalar

    def __init__(self, alpha: Scalar, do_stabilize: bool = False) -> None:
        self._set(alpha=arguments.scalar("alpha", alpha), do_stabilize=bool(do_stabilize))

    def _slopes(self) -> tuple[Scalar, Scalar]:
        return self.alpha, 1.0


class Abs(Rectifier):
    """The absolute value.

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(stax.Abs().apply_fn((), np.array([-2.0, 0.0, 1.0])).round(2))
        [2. 0. 1.]
    """

    def __init__(self, do_stabilize: bool = False) -> None:
        self._set(do_stabilize=bool(do_stabilize))

    def _slopes(self) -> tuple[Scalar, Scalar]:
        return -1.0, 1.0


def _relu_moments(cov: Array, q1: Array, q2: Array) -> tuple[Array, Array]:
    """E[relu(u) relu(v)] and E[step(u) step(v)]."""
    p = angles.root(q1) * angles.root(q2)
    _, supplement = _sine_and_supplement(_cosine(cov, p))
    return _value(cov, p), supplement / (2 * math.pi)


@jax.custom_jvp
def _cosine(cov: Array, p: Array) -> Array:
    c = jnp.where(p == 0, 0, cov / jnp.where(p == 0, 1, p))
    return jnp.where(jnp.abs(c) >= 1 - angles.ROUNDING * jnp.finfo(c.dtype).eps, jnp.sign(c), c)


@_cosine.defjvp
def _cosine_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # The quotient rule as JAX writes it squares p, which overflows.
    (cov, p), (d_cov, d_p) = primals, tangents
    c = _cosine(cov, p)
    return c, jnp.where(p == 0, 0, (d_cov - c * d_p) / jnp.where(p == 0, 1, p))


def _sine_and_supplement(c: Array) -> tuple[Array, Array]:
    """sin t and pi - t."""
    parallel = jnp.abs(c) >= 1
    inner = jnp.where(parallel, 0, c)
    sine = jnp.where(parallel, 0, jnp.sqrt((1 - inner) * (1 + inner)))
    return sine, jnp.where(parallel, math.pi * (c > 0).astype(c.dtype), jnp.arccos(-inner))


@jax.custom_jvp
def _value(cov: Array, p: Array) -> Array:
    c = _cosine(cov, p)
    sine, supplement = _sine_and_supplement(c)
    return p * ((sine + supplement * c) / (2 * math.pi))


@_value.defjvp
def _value_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # The angle's own derivative, which is infinite at parallel inputs, cancels.
    (cov, p), (d_cov, d_p) = primals, tangents
    sine, supplement = _sine_and_supplement(_cosine(cov, p))
    return _value(cov, p), (supplement * d_cov + sine * d_p) / (2 * math.pi)
