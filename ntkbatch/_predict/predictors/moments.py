"""The means and covariances of predictions, at the end of training or on the way.

K is the NNGP kernel and T the one that trains. The results have a row for each of `times`.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._core.types import AnyArray
from ntkbatch._predict.linalg.factor import Factor
from ntkbatch._predict.linalg.spectrum import Spectrum
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.numerics.precision import Double, Precise
from ntkbatch._predict.training import Decomposition
from ntkbatch._predict.variances import Variances, rounding

_Rows = TypeVar("_Rows")


class Gaussian(NamedTuple):
    """A normal distribution over the outputs.

    Attributes:
        mean: Shaped like the labels.
        covariance: Shaped like a kernel. It is the same for each output along `trace_axes`.

    Example:
        >>> predict_fn = nb.predict.gp_inference(np.eye(2), np.ones((2, 3)))
        >>> gaussian = predict_fn("nngp", np.full((1, 2), 0.5), np.ones((1, 1)))
        >>> print(gaussian.mean, gaussian.covariance)
        [[1. 1. 1.]] [[0.5]]
    """

    mean: Array
    covariance: Array


def _weights(kernel: Decomposition, times: Array, y: Array) -> Array:
    return (
        precision.plain(kernel.weights)[None]
        if isinstance(kernel, Factor)
        else kernel.gain(times, y)
    )


def weights(kernel: Decomposition | None, times: AnyArray, y: Precise) -> Precise:
    """The w for which the mean is T* w, as (side, times, columns)."""
    if isinstance(kernel, Factor):  # Without the factor, which a derivative would keep and follow.
        return jax.tree.map(lambda w: w[:, None], kernel.weights)
    return _by_time(kernel, times, y)


@precision.precise
def _by_time(kernel: Spectrum, times: Array, y: Array) -> Precise:
    return Double(jnp.moveaxis(kernel.gain(times, y), 0, 1))


@precision.precise
def test_mean(
    kernel: Decomposition, times: Array, y: Array, cross: Array, start: Array | None = None
) -> Array:
    """How far the test outputs move, if the training outputs begin at `start`."""
    moved = _weights(kernel, times, y)
    if start is not None:
        moved -= kernel.gain(times, start)
    return jnp.einsum("ij,tjc->tic", cross, moved)


@precision.precise
def train_mean(spectrum: Spectrum, times: Array, y: Array, start: Array) -> Array:
    """y + exp(-T τ) (f₀ - y)."""
    moved = start[None] + spectrum.learnt(times, y - start)
    return jnp.where(jnp.isinf(times)[:, None, None], y[None], moved)


def _each_time(function: Callable[[Array], _Rows], kernel: Decomposition, times: Array) -> _Rows:
    """One time after another, unless each would decompose the kernel again."""
    if not isinstance(kernel, Spectrum) or kernel.traced is not None:
        return function(times)
    return lax.map(lambda time: jax.tree.map(lambda x: x[0], function(time[None])), times)


def test_covariance(
    kernel: Decomposition | None,
    times: AnyArray,
    train: Precise,
    cross: Precise,
    prior: Precise,
    nngp: tuple[Precise, Precise] | None = None,
) -> Array:
    """If T = K, the posterior's. Otherwise the ensemble's, for which `nngp` is (K, K*).

    `train` is T, of which `kernel` is the decomposition, and `cross` is T*.
    """
    epsilon = precision.epsilon(train, cross, prior, *(nngp or ()))
    covariances, variances = _test_covariance(kernel, times, cross, prior, nngp, epsilon=epsilon)
    variances.report()
    return covariances


@precision.precise
def _test_covariance(
    kernel: Decomposition,
    times: Array,
    cross: Array,
    prior: Array,
    nngp: tuple[Array, Array] | None,
    *,
    epsilon: float,
) -> tuple[Array, Variances]:
    def at(times: Array) -> tuple[Array, Array]:
        m = kernel.gain(2 * times if nngp is None else times, cross.T)
        errors = rounding(epsilon, jnp.diagonal(prior), m, kernel.diagonal())
        if nngp is None:  # K** - K* g(K, 2 τ) K*ᵀ
            return prior[None] - jnp.einsum("ik,tkj->tij", cross, m), errors
        # With M = T* g(T, τ): K** + M K Mᵀ - M K*ᵀ - K* Mᵀ.
        inner = jnp.einsum("kl,tlj->tkj", nngp[0], m) - 2 * nngp[1].T[None]
        return prior[None] + jnp.einsum("tki,tkj->tij", m, inner), errors

    return _repaired(*_each_time(at, kernel, times), prior)


def train_covariance(
    spectrum: Decomposition | None, times: AnyArray, train: Precise, nngp: Precise | None = None
) -> Array:
    """exp(-T τ) K exp(-T τ). Without `nngp`, K is T, which is `train`, with its ridge."""
    epsilon = precision.epsilon(train)
    covariances, variances = _train_covariance(spectrum, times, nngp, epsilon=epsilon)
    variances.report()
    return covariances


@precision.precise
def _train_covariance(
    spectrum: Spectrum, times: Array, nngp: Array | None, *, epsilon: float
) -> tuple[Array, Variances]:
    prior = spectrum.matrix() if nngp is None else nngp

    def at(times: Array) -> tuple[Array, Array]:
        decay = spectrum.decayed(times, jnp.eye(len(prior)))
        decay = jnp.where(jnp.isinf(times)[:, None, None], 0, decay)
        errors = rounding(epsilon, 0.0, decay, jnp.diagonal(prior))
        return jax.vmap(lambda decay: decay @ prior @ decay)(decay), errors

    return _repaired(*_each_time(at, spectrum, times), prior)


def _repaired(covariances: Array, errors: Array, prior: Array) -> tuple[Array, Variances]:
    """Symmetric and with no negative variance; and the variances as they were."""
    covariances = (covariances + covariances.mT) / 2
    variances = Variances(jnp.diagonal(covariances, axis1=1, axis2=2), jnp.diagonal(prior), errors)
    negative = jnp.eye(len(prior), dtype=bool)[None] & (covariances < 0)
    return jnp.where(negative, 0, covariances), variances
