"""Erf and Gelu, whose kernels are built from one arcsine."""

import math
from collections.abc import Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from ntkbatch._core import arguments
from ntkbatch._core.types import Scalar
from ntkbatch._layers.activations.activation import Pointwise
from ntkbatch._network.rule import log_variance
from ntkbatch._network.state import KernelState, Scaled
from ntkbatch._program import ops
from ntkbatch._program.pair import Pair


class Erf(Pointwise):
    """a erf(b x) + c.

    With s = sqrt((1 + 2 b^2 q1) (1 + 2 b^2 q2)) and z = 2 b^2 K / s (Williams, 1997),

        E[f(u) f(v)]   = (2 / pi) a^2 arcsin z + c^2
        E[f'(u) f'(v)] = (4 / pi) a^2 b^2 / (s sqrt(1 - z^2))

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Erf().apply_fn((), np.ones(1))[0]:.3f}")
        0.843
    """

    _children: ClassVar[tuple[str, ...]] = ("a", "b", "c")
    a: Scalar
    b: Scalar
    c: Scalar

    def __init__(self, a: Scalar = 1.0, b: Scalar = 1.0, c: Scalar = 0.0) -> None:
        self._set(a=arguments.scalar("a", a), b=arguments.scalar("b", b))
        self._set(c=arguments.scalar("c", c))

    def _function(self, x: Array) -> Array:
        return self.a * jax.scipy.special.erf(self.b * x) + self.c

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        gain, height = 2 * self.b**2, 2 / math.pi * self.a**2
        d = pair.damped(gain)
        return height * d.arcsine + self.c**2, height * gain * d.r / d.cosine

    def _lower(self, k: KernelState) -> ops.Op:
        return ops.Erf(self.a, self.b, self.c)

    def _gains(self) -> Iterator[float]:
        yield from (
            log_variance(self.b),
            log_variance(self.a),
            log_variance(self.c),
            -log_variance(self.c),
        )

    def _rescaled(self, item: Scaled, place: str) -> Scaled:
        op, value = item.through(self._lower(item.k))
        return item.holding(self._replace(**vars(op))._kernel(item.k, place), value)


class Sigmoid_like(Erf):
    """erf(x / 2.4020563531719796) / 2 + 1 / 2, which is near the logistic function.

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Sigmoid_like().apply_fn((), np.ones(1))[0]:.3f}")
        0.722
    """

    _children = ()
    a, b, c = 0.5, 1 / 2.4020563531719796, 0.5

    def __init__(self) -> None:
        pass


class Gelu(Pointwise):
    """x Phi(x), where Phi is the standard normal distribution function.

    With D = (1 + q1) (1 + q2) - K^2 and z = K / sqrt((1 + q1) (1 + q2)) (Tsuchida et al., 2021),

        E[f(u) f(v)] = K / 4 + (K arcsin z + (K^2 + q1 q2 D) / ((1 + q1) (1 + q2) sqrt(D))) / (2 pi)

    and E[f'(u) f'(v)] is its derivative in K. `approximate` makes `apply_fn` use the usual tanh
    form, and leaves the kernel as it is.

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Gelu().apply_fn((), np.ones(1))[0]:.3f}")
        0.841
    """

    approximate: bool

    def __init__(self, approximate: bool = False) -> None:
        self._set(approximate=bool(approximate))

    def _function(self, x: Array) -> Array:
        return jax.nn.gelu(x, approximate=self.approximate)

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        return gelu_expectations(pair, 1.0, 1.0)


def gelu_expectations(pair: Pair, gain1: ArrayLike, gain2: ArrayLike) -> tuple[Array, Array]:
    """Those of u Phi(sqrt(gain1) u) and v Phi(sqrt(gain2) v)."""
    d, gain = pair.damped(gain1, gain2), (gain1 * gain2) ** 0.5
    both_positive, w = 0.25 + d.arcsine / (2 * math.pi), d.r / d.cosine
    scales = pair.q1 * jnp.sqrt(d.u1) * (pair.q2 * jnp.sqrt(d.u2))
    bend = d.z * d.z * w / gain + gain * scales * d.cosine
    slope = both_positive + d.z / d.cosine * (d.u1 + d.u2 + w * w) / (2 * math.pi)
    return pair.cov * both_positive + bend / (2 * math.pi), slope
