"""Gradient flow on a quadratic loss, as a function of the kernel's eigenvalues.

After time τ the weights are g(K) y, with g(λ) = (1 - exp(-λ τ)) / λ (Lee et al. 2019, "Wide
Neural Networks of Array Depth Evolve as Linear Models Under Gradient Descent").
"""

import functools
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core.arrays import is_traced
from ntkbatch._core.sameness import pin
from ntkbatch._predict import ridge
from ntkbatch._predict.linalg import lapack
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.numerics.precision import Double, Precise, plain
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.tracing import reports

# Closer eigenvalues than this, relatively, get the derivative in place of a difference quotient.
_CLOSE = 1e-5

_Filter: TypeAlias = Callable[[Array, Array, Array], Array]
"""A function of the eigenvalues, one time, and the jitter at that time."""


class Spectrum(NamedTuple):
    """K + ridge = V diag(λ) Vᵀ. Its methods of `times` and `b` give a result for each time."""

    values: Precise
    basis: Precise
    """V."""
    jitter: Array
    """What times too long to resolve the least eigenvalues add to them all. 0 if there are none."""
    unit: Array
    """The mean of the diagonal."""
    exposures: Array
    """The labels along each eigenvector, over their size, times the rounding of an entry of K."""
    traced: Precise | None = None
    """Under a transform the matrix itself, which a derivative decomposes again."""

    def gain(self, times: Array, b: Array) -> Array:
        """g(K) b."""
        return self.filtered(_gain, times, b)

    def learnt(self, times: Array, b: Array) -> Array:
        """K g(K) b, which is (I - exp(-K τ)) b."""
        return self.filtered(_learnt, times, b)

    def decayed(self, times: Array, b: Array) -> Array:
        """exp(-K τ) b."""
        return self.filtered(_decay, times, b)

    def filtered(self, function: _Filter, times: Array, b: Array) -> Array:
        shifts = _shifts(self.jitter, times)
        result = _of_eigenvalues(function, plain(self.values), plain(self.basis), times, shifts, b)
        if self.traced is None:
            return result
        return pin(_of_matrix(function, plain(self.traced), times, shifts, b), result)

    def matrix(self) -> Array:
        if self.traced is not None:
            return plain(self.traced)
        return (plain(self.basis) * plain(self.values)[None]) @ plain(self.basis).T

    def diagonal(self) -> Array:
        return plain(self.basis) ** 2 @ plain(self.values)

    def risks(self, times: Array) -> tuple[Array, Array]:
        """The jitter that `times` need, over the diagonal; and if there is none, the doubt."""
        return _risks(precision.rounded(self.values), self.exposures, self.jitter, self.unit, times)


def _shifts(jitter: Array, times: Array) -> Array:
    return jnp.where((jitter > 0) & (times * jitter > 1), jitter, 0)


@jax.jit
def _risks(
    values: Array, exposures: Array, jitter: Array, unit: Array, times: Array
) -> tuple[Array, Array]:
    last = lax.stop_gradient(times).max(initial=0)
    shift = _shifts(jitter, last)
    doubt = jnp.linalg.norm(_gain(values, last, shift) * exposures)
    return shift / unit, jnp.where(shift > 0, 0, doubt)


def peak_bytes(side: int, itemsize: int) -> int:
    """The kernel, the eigenvectors, and in float64 the matrix and LAPACK's work space."""
    return side**2 * (itemsize + 8 + 3 * 8)


def decompose(kernel: Precise, y: Precise, regularizer: Ridge) -> Spectrum:
    reports.require_finite(kernel, "The training set's kernel", ridge.FINITE_KERNEL)
    traced = is_traced((kernel, regularizer))
    spectrum, failed = _decompose(
        kernel, y, regularizer, epsilon=precision.epsilon(kernel), traced=traced
    )
    ridge.report_indefinite(failed)
    return spectrum


@precision.precise
def _decompose(
    kernel: Array, y: Array, regularizer: Ridge, *, epsilon: float, traced: bool
) -> tuple[Spectrum, Array]:
    side, diagonal = len(kernel), jnp.diagonal(kernel)
    matrix = (kernel + kernel.T) / 2 + jnp.diag(regularizer.shift(diagonal))
    values, vectors = lapack.eigh(lax.stop_gradient(matrix))
    unit = lax.stop_gradient(jnp.where(diagonal.max() > 0, diagonal.mean(), 1))
    own_error = 4 * jnp.finfo(values.dtype).eps * values[-1]
    floor = jnp.maximum(ridge.rounding_floor(side, epsilon) * unit, own_error)
    jitter = jnp.maximum(ridge.first_jitter(side, epsilon) * unit, 10 * floor)
    indefinite = values[0] < -1e3 * jitter
    jitter = jnp.where(values[0] > floor, 0, jitter)
    y = lax.stop_gradient(y)
    size = jnp.mean(y**2)
    shares = jnp.mean((vectors.T @ y) ** 2, 1) / jnp.where(size > 0, size, 1)
    exposures = epsilon * unit * jnp.sqrt(shares)
    kept = Double(matrix) if traced else None
    return Spectrum(Double(values), Double(vectors), jitter, unit, exposures, kept), indefinite


def _clipped(values: Array) -> Array:
    """Negative eigenvalues are rounding errors of zeros, whose derivative still counts."""
    return values - lax.stop_gradient(jnp.minimum(values, 0))


def _gain(values: Array, time: Array, shift: Array) -> Array:
    values, endless = _clipped(values) + shift, jnp.isinf(time)
    time = jnp.where(endless, 1, time)
    x = values * time
    near = (x < 1e-4) & ~endless
    safe, small = jnp.where(near, 1, values), jnp.where(near, x, 0)
    series = time * (1 - small / 2 + small**2 / 6 - small**3 / 24)
    # JAX takes the derivative of `expm1` from its value, in which a small one is lost.
    risen = jnp.where(x < 1, -jnp.expm1(-x), 1 - jnp.exp(-x))
    return jnp.where(near, series, jnp.where(endless, 1, risen) / safe)


def _decay(values: Array, time: Array, shift: Array) -> Array:
    """1 - λ g(λ), without that subtraction."""
    values, endless = _clipped(values) + shift, jnp.isinf(time)
    left = jnp.where(endless, 0, jnp.exp(-values * jnp.where(endless, 0, time)))
    return left + (1 - left) * shift / jnp.where(shift > 0, values, 1)


def _learnt(values: Array, time: Array, shift: Array) -> Array:
    early = _clipped(values) * _gain(values, time, shift)
    return jnp.where(early < 0.5, early, 1 - _decay(values, time, shift))


def _of_eigenvalues(
    function: _Filter, values: Array, vectors: Array, times: Array, shifts: Array, b: Array
) -> Array:
    filters = jax.vmap(function, (None, 0, 0))(values, times, shifts)
    return jnp.einsum("ik,tkc->tic", vectors, filters[:, :, None] * (vectors.T @ b)[None])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _of_matrix(function: _Filter, matrix: Array, times: Array, shifts: Array, b: Array) -> Array:
    values, vectors = lapack.eigh(matrix)
    return _of_eigenvalues(function, values, vectors, times, shifts, b)


@_of_matrix.defjvp
@jax.default_matmul_precision("highest")  # A rule runs later, outside its caller's setting.
def _of_matrix_jvp(
    function: _Filter, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    """By Daleckii and Krein's formula. The derivative of `eigh` is NaN at equal eigenvalues."""
    (matrix, times, shifts, b), (d_matrix, d_times, _, d_b) = primals, tangents
    values, vectors = lapack.eigh(matrix)
    result, rest = jax.jvp(
        lambda times, b: _of_eigenvalues(function, values, vectors, times, shifts, b),
        (times, b),
        (d_times, d_b),
    )
    change, projected = vectors.T @ d_matrix @ vectors, vectors.T @ b

    @jax.checkpoint  # Or the backward pass would keep a matrix for each time.
    def at(moment: tuple[Array, Array]) -> Array:
        time, shift = moment
        g, slope = jax.jvp(lambda v: function(v, time, shift), (values,), (jnp.ones_like(values),))
        gaps = values[:, None] - values[None]
        reach = jnp.abs(values) + shift + 1 / jnp.maximum(time, np.float32(1e-30))
        close = jnp.abs(gaps) <= _CLOSE * reach[None]
        quotients = (g[:, None] - g[None]) / jnp.where(close, 1, gaps)
        return (
            jnp.where(close, (slope[:, None] + slope[None]) / 2, quotients) * change
        ) @ projected

    return result, rest + jnp.einsum("ik,tkc->tic", vectors, lax.map(at, (times, shifts)))
