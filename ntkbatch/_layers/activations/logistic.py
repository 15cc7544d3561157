"""Tanh, Softplus and Silu, as mixtures of activations whose cross terms have a closed form.

The mixtures are near them on the whole line, so the error does not grow with the variance, as that
of a quadrature does.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._layers.activations.activation import Pointwise
from ntkbatch._layers.activations.sigmoids import gelu_expectations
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


class Mixture(Pointwise):
    """The logistic function is the sum of w Phi(b x / sqrt(2)). This has a part for each term."""

    def __init__(self) -> None:
        pass

    def _mixture(self, dtype: np.dtype) -> Sequence[tuple[float, float]]:
        return _MIXTURES[dtype.itemsize]

    def _of_parts(self, pair: Pair, gain1: Array, gain2: Array) -> tuple[Array, Array]:
        """The expectations for two parts, each with its b^2 / 2."""
        raise NotImplementedError

    def _expectations(self, pair: Pair) -> tuple[Array, Array]:
        mixture = self._mixture(pair.cov.dtype)
        terms = [(w * v, b * b / 2, c * c / 2) for w, b in mixture for v, c in mixture]
        terms.sort()  # Small terms first, which rounds less.

        def add(sums: tuple[Array, Array], term: Array) -> tuple[tuple[Array, Array], None]:
            weight, gain1, gain2 = term
            value, slope = self._of_parts(pair, gain1, gain2)
            return (sums[0] + weight * value, sums[1] + weight * slope), None

        zero = 0 * lax.stop_gradient(pair.cov + pair.gap)  # Varies as they do under `shard_map`.
        step = jax.checkpoint(add, prevent_cse=False)
        return lax.scan(step, (zero, zero), np.array(terms, zero.dtype))[0]


class Tanh(Mixture):
    """tanh(x). Its kernel has no closed form, and is computed as that of a sum of Erfs.

        E[erf(b u) erf(c v)] = (2 / pi) arcsin(2 b c K / sqrt((1 + 2 b^2 q1) (1 + 2 c^2 q2)))

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Tanh().apply_fn((), np.ones(1))[0]:.3f}")
        0.762
    """

    def _function(self, x: Array) -> Array:
        return jnp.tanh(x)

    def _of_parts(self, pair: Pair, gain1: Array, gain2: Array) -> tuple[Array, Array]:
        d = pair.damped(4 * gain1, 4 * gain2)
        return 2 / math.pi * d.arcsine, 8 / math.pi * jnp.sqrt(gain1 * gain2) * d.r / d.cosine


class Softplus(Mixture):
    """log(1 + exp(x)). Its kernel is computed as that of a sum of smoothed Relus.

    Each is the mean of relu(x + s e) over a standard normal e, and so has Relu's kernel at a
    variance that is larger by s^2.

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Softplus().apply_fn((), np.ones(1))[0]:.3f}")
        1.313
    """

    def _function(self, x: Array) -> Array:
        return jax.nn.softplus(x)

    def _mixture(self, dtype: np.dtype) -> Sequence[tuple[float, float]]:
        """Stretched by a few millionths, so that it is exactly log 2 at 0."""
        parts = super()._mixture(dtype)
        at_zero = sum(w / b for w, b in parts) / math.sqrt(math.pi)
        return [(w, b * at_zero / math.log(2)) for w, b in parts]

    def _of_parts(self, pair: Pair, gain1: Array, gain2: Array) -> tuple[Array, Array]:
        d = pair.damped(gain1, gain2)
        both_positive = 0.25 + d.arcsine / (2 * math.pi)
        scale = jnp.sqrt(pair.q1 + 1 / gain1) * jnp.sqrt(pair.q2 + 1 / gain2)
        return pair.cov * both_positive + scale * d.cosine / (2 * math.pi), both_positive


class Silu(Mixture):
    """x / (1 + exp(-x)), also called swish. Its kernel is computed as that of a sum of Gelus.

    Returns:
        An activation layer, with no params.

    Example:
        >>> print(f"{stax.Silu().apply_fn((), np.ones(1))[0]:.3f}")
        0.731
    """

    def _function(self, x: Array) -> Array:
        return jax.nn.silu(x)

    def _of_parts(self, pair: Pair, gain1: Array, gain2: Array) -> tuple[Array, Array]:
        return gelu_expectations(pair, gain1, gain2)
