"""Erf, and the activations whose kernels are built from the arcsine that Erf's is."""

import math
from collections.abc import Iterator
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import arguments
from ntkbatch._core.types import Scalar
from ntkbatch._layers.activations.activation import Pointwise
from ntkbatch._network.rule import log_variance
from ntkbatch._network.state import KernelState, Scaled
from ntkbatch._program import ops
from ntkbatch._program.pair import Pair

# (w, b) with tanh(x) = sum of w erf(b x), by bytes per number. The logistic distribution is a scale
# mixture of Gaussians, so few terms suffice. They are a least-squares fit to tanh and its slope on
# [0, 20], and miss either by at most 8e-7 and 4e-11 on the whole line.
_MIXTURES = {
    4: (
        (0.012943755857571218, 1.7608257859459788),
        (0.1393766097999245, 1.3166551666250517),
        (0.34771383202207906, 0.9888286749809817),
        (0.3427774236455604, 0.7370335837641577),
        (0.1419488820922738, 0.5451749401955135),
        (0.015239311809527312, 0.39823285131524183),
    ),
    8: (
        (6.231877278352189e-05, 2.339334604074619),
        (0.0023451077647486107, 1.9245827530722122),
        (0.020666458224517417, 1.6053107283055494),
        (0.07826532011505634, 1.3430860410621672),
        (0.16662801877570133, 1.1229632689387834),
        (0.23170564995456194, 0.9368118430670996),
        (0.22865360104361082, 0.7793227422912566),
        (0.16381817574645077, 0.6466186431917277),
        (0.0808533745422702, 0.535410715426251),
        (0.023752918129713904, 0.4423087519266175),
        (0.003147051884540314, 0.36356530457567876),
        (0.00010200503912456693, 0.2942582923850606),
    ),
}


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
        d = pair.damped(1.0)
        both_positive, w = 0.25 + d.arcsine / (2 * math.pi), d.r / d.cosine
        bend = d.z * d.z * w + pair.q1 * jnp.sqrt(d.u1) * (pair.q2 * jnp.sqrt(d.u2)) * d.cosine
        slope = both_positive + d.z / d.cosine * (d.u1 + d.u2 + w * w) / (2 * math.pi)
        return pair.cov * both_positive + bend / (2 * math.pi), slope


class Tanh(Pointwise):
    """tanh(x). Its kernel has no closed form, and is computed as that of a sum of Erfs.

        E[erf(b u) erf(c v)] = (2 / pi) arcsin(2 b c K / sqrt((1 + 2 b^2 q1) (1 + 2 c^2 q2)))

    The sum is near tanh on the whole line, so the error does not grow with the variance, as that
    of a quadrature does.

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Tanh().apply_fn((), np.ones(1))[0]:.3f}")
        0.762
    """

    def __init__(self) -> None:
        pass

    def _function(self, x: Array) -> Array:
        return jnp.tanh(x)

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        mixture = _MIXTURES[pair.cov.dtype.itemsize]
        terms = [
            (2 / math.pi * w * v, 2 * b * b, 2 * c * c) for w, b in mixture for v, c in mixture
        ]
        terms.sort()  # Small terms first, which rounds less.

        def add(sums: tuple[Array, Array], term: Array) -> tuple[tuple[Array, Array], None]:
            weight, gain1, gain2 = term
            d = pair.damped(gain1, gain2)
            slope = weight * jnp.sqrt(gain1 * gain2) * d.r / d.cosine
            return (sums[0] + weight * d.arcsine, sums[1] + slope), None

        zero = 0 * lax.stop_gradient(pair.cov + pair.gap)  # Varies as they do under `shard_map`.
        step = jax.checkpoint(add, prevent_cse=False)
        return lax.scan(step, (zero, zero), np.array(terms, zero.dtype))[0]
