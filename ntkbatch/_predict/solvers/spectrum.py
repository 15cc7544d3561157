"""Gradient flow on a quadratic loss, as a function of the kernel's eigenvalues.

After time τ the weights are g(K) y, with g(λ) = (1 - exp(-λ τ)) / λ (Lee et al. 2019, "Wide
Neural Networks of Any Depth Evolve as Linear Models Under Gradient Descent").
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._predict import precision, reports, ridge
from ntkbatch._predict.precision import Double
from ntkbatch._predict.ridge import Ridge

# Closer eigenvalues than this, relatively, get the derivative in place of a difference quotient.
_CLOSE = 1e-5


class Spectrum(NamedTuple):
    """K + ridge = V diag(λ) Vᵀ."""

    values: Any
    vectors: Any
    """None if the matrix is traced. It is then kept, and decomposed where it is used."""
    matrix: Any
    jitter: Any
    """What times too long to resolve the least eigenvalues add to them all. 0 if there are none."""
    unit: Any
    """The mean of the diagonal."""
    exposures: Any
    """The labels along each eigenvector, over their size, times the rounding of an entry of K."""

    def evolved(self, times: Any, b: Any) -> Any:
        """g(K) b for each of `times`, stacked."""
        shifts = _shifts(self.jitter, times)
        if self.vectors is None:
            return _of_matrix(self.matrix, times, shifts, b)
        return _of_eigenvalues(self.values, self.vectors, times, shifts, b)

    def times(self, b: Any) -> Any:
        """K b."""
        if self.vectors is None:
            return self.matrix @ b
        return self.vectors @ (self.values[:, None] * (self.vectors.T @ b))

    def risks(self, times: Any) -> tuple[Any, Any]:
        """The jitter that `times` need, over the diagonal; and if there is none, the doubt."""
        return _risks(precision.rounded(self.values), self.exposures, self.jitter, self.unit, times)


def _shifts(jitter: Any, times: Any) -> Any:
    return jnp.where((jitter > 0) & (times * jitter > 1), jitter, 0)


@jax.jit
def _risks(values: Any, exposures: Any, jitter: Any, unit: Any, times: Any) -> tuple[Any, Any]:
    last = lax.stop_gradient(times).max(initial=0)
    shift = _shifts(jitter, last)
    doubt = jnp.linalg.norm(_filter(values, last, shift) * exposures)
    return shift / unit, jnp.where(shift > 0, 0, doubt)


def peak_bytes(side: int, itemsize: int) -> int:
    """The kernel, the eigenvectors, and in float64 the matrix and LAPACK's work space."""
    return side**2 * (itemsize + 8 + 3 * 8)


def decompose(kernel: Any, y: Any, regularizer: Ridge) -> Spectrum:
    reports.require_finite(kernel, "The training set's kernel", ridge.FINITE_KERNEL)
    traced = reports.is_traced((kernel, regularizer))
    spectrum, failed = _decompose(
        kernel, y, regularizer, epsilon=precision.epsilon(kernel), traced=traced
    )
    ridge.report_indefinite(failed)
    return spectrum


@precision.precise
def _decompose(kernel: Any, y: Any, regularizer: Ridge, *, epsilon: float, traced: bool) -> Any:
    side, diagonal = len(kernel), jnp.diagonal(kernel)
    matrix = (kernel + kernel.T) / 2 + jnp.diag(regularizer.shift(diagonal))
    values, vectors = jnp.linalg.eigh(lax.stop_gradient(matrix))
    unit = lax.stop_gradient(jnp.where(diagonal.max() > 0, diagonal.mean(), 1))
    own_error = 4 * jnp.finfo(values.dtype).eps * values[-1]
    floor = jnp.maximum(ridge.rounding_floor(side, epsilon) * unit, own_error)
    jitter = jnp.maximum(ridge.first_jitter(side, epsilon) * unit, 10 * floor)
    indefinite = values[0] < -1e3 * jitter
    jitter = jnp.where(values[0] > floor, 0, jitter)
    y = lax.stop_gradient(y)
    size = jnp.mean(y**2)
    shares = jnp.mean((vectors.T @ y) ** 2, 1) / jnp.where(size > 0, size, 1)
    basis, whole = (None, Double(matrix)) if traced else (Double(vectors), None)
    exposures = epsilon * unit * jnp.sqrt(shares)
    return Spectrum(Double(values), basis, whole, jitter, unit, exposures), indefinite


def _filter(values: Any, time: Any, shift: Any) -> Any:
    # Negative eigenvalues are rounding errors of zeros, whose derivative still counts.
    values = values + shift - lax.stop_gradient(jnp.minimum(values, 0))
    endless = jnp.isinf(time)
    time = jnp.where(endless, 1, time)
    x = values * time
    near = (x < 1e-4) & ~endless
    safe, small = jnp.where(near, 1, values), jnp.where(near, x, 0)
    series = time * (1 - small / 2 + small**2 / 6 - small**3 / 24)
    return jnp.where(near, series, jnp.where(endless, 1, -jnp.expm1(-x)) / safe)


def _of_eigenvalues(values: Any, vectors: Any, times: Any, shifts: Any, b: Any) -> Any:
    filters = jax.vmap(_filter, (None, 0, 0))(values, times, shifts)
    return jnp.einsum("ik,tkc->tic", vectors, filters[:, :, None] * (vectors.T @ b)[None])


@jax.custom_jvp
def _of_matrix(matrix: Any, times: Any, shifts: Any, b: Any) -> Any:
    values, vectors = jnp.linalg.eigh(matrix)
    return _of_eigenvalues(values, vectors, times, shifts, b)


@_of_matrix.defjvp
def _of_matrix_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    """By Daleckii and Krein's formula. The derivative of `eigh` is NaN at equal eigenvalues."""
    (matrix, times, shifts, b), (d_matrix, d_times, _, d_b) = primals, tangents
    values, vectors = jnp.linalg.eigh(matrix)
    result, rest = jax.jvp(
        lambda times, b: _of_eigenvalues(values, vectors, times, shifts, b),
        (times, b),
        (d_times, d_b),
    )
    change, projected = vectors.T @ d_matrix @ vectors, vectors.T @ b

    @jax.checkpoint  # Or the backward pass would keep a matrix for each time.
    def at(moment: Any) -> Any:
        time, shift = moment
        g, slope = jax.jvp(lambda v: _filter(v, time, shift), (values,), (jnp.ones_like(values),))
        gaps = values[:, None] - values[None]
        reach = jnp.abs(values) + shift + 1 / jnp.maximum(time, np.float32(1e-30))
        close = jnp.abs(gaps) <= _CLOSE * reach[None]
        quotients = (g[:, None] - g[None]) / jnp.where(close, 1, gaps)
        return (
            jnp.where(close, (slope[:, None] + slope[None]) / 2, quotients) * change
        ) @ projected

    return result, rest + jnp.einsum("ik,tkc->tic", vectors, lax.map(at, (times, shifts)))
