"""Variances, which are differences of larger numbers and so need watching."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ntkbatch._core.types import AnyArray
from ntkbatch._predict import ridge
from ntkbatch._predict.linalg import lapack
from ntkbatch._predict.numerics import host
from ntkbatch._predict.tracing import reports

# A variance that is negative by more than this share of the prior's is no rounding error.
_TOLERATED_DEFICIT = 1e-2
_TOLERATED_ERROR = 0.05
_ROUNDINGS = 8
"""How many of its last digits an entry of a kernel is taken to be off by."""


class Variances(NamedTuple):
    values: Array
    """As computed, so perhaps negative."""
    prior: Array
    """What they were before training."""
    errors: Array
    """How far off they may be."""
    covariance: Array | None = None
    """The matrix whose diagonal they are, if it was asked for."""

    def repaired(self) -> Array:
        """The covariance, made symmetric, if there is one, or else the values. None is negative."""
        xp = host.namespace(self)
        values = xp.maximum(self.values, 0)
        if self.covariance is None:
            return values
        on_diagonal = xp.eye(len(values), dtype=bool)
        return xp.where(on_diagonal, values[:, None], (self.covariance + self.covariance.T) / 2)

    def report(self) -> None:
        values, prior, errors = host.stop_gradient(host.near(self[:3]))
        xp, largest = host.namespace(values, prior, errors), prior.max(initial=0)
        deficit = -values.min(initial=0) / xp.where(largest > 0, largest, 1)
        reports.report(
            deficit > _TOLERATED_DEFICIT,
            "A variance came out negative, by {:.0%} of the prior's, and was set to 0. Either the "
            f"kernels don't belong to one network, or rounding has taken over. {ridge.REMEDY}",
            deficit,
        )
        lost = errors > _TOLERATED_ERROR * xp.maximum(values, 0)
        reports.report(
            lost.any() & ~(deficit > _TOLERATED_DEFICIT),
            f"{{}} of {values.size} variances are near or below the rounding of the kernel, and "
            f"may be off by {{:.0e}}: they are small, but their digits are noise. {ridge.REMEDY}",
            lost.sum(),
            xp.where(lost, errors, 0).max(initial=0),
        )


def rounding(epsilon: float, prior: Array | float, m: Array, diagonal: AnyArray) -> Array:
    """The error of k** - 2 mᵀk* + mᵀK m, for each column of `m`, if those of K are independent."""
    spread = host.einsum("...ij,i->...j", m**2, diagonal)
    prior = host.namespace(prior, spread).broadcast_to(prior, spread.shape)
    return host.stop_gradient(_ROUNDINGS * epsilon * (prior + spread))


def beyond_features(kernel: Array, root: Array, features: Array) -> Variances:
    """S Sᵀ + (K - Φ Φᵀ): what features leave of the prior, and what they never held of it.

    Without the second term a variance would fall to 0 far from the landmarks (Quiñonero-Candela
    and Rasmussen 2005, "DTC"). The arguments are the matrices K, S and Φ, or the three diagonals.
    """
    xp, covariance = host.namespace(kernel, root), None
    if kernel.ndim == 1:
        prior, values = kernel, root + xp.maximum(kernel - features, 0)
    else:
        missing = _semi_definite(kernel - lapack.matmul(features, features.T))
        covariance = (lapack.matmul(root, root.T) + missing).astype(kernel.dtype)
        prior, values = kernel.diagonal(), covariance.diagonal()
    errors = host.stop_gradient(_ROUNDINGS * jnp.finfo(kernel.dtype).eps * prior)
    return Variances(values.astype(kernel.dtype), prior, errors, covariance)


def _semi_definite(matrix: Array) -> Array:
    """Without its negative eigenvalues, and scaled back to its own diagonal, where positive."""
    xp = host.namespace(matrix)
    values, vectors = lapack.eigh(host.stop_gradient(matrix))
    raised = matrix - lapack.matmul(vectors * xp.minimum(values, 0)[None], vectors.T)
    is_kept = (matrix.diagonal() > 0) & (raised.diagonal() > 0)
    old, new = (xp.where(is_kept, x.diagonal(), 1) for x in (matrix, raised))
    scales = xp.where(is_kept, xp.sqrt(old / new), 0)
    return scales[:, None] * raised * scales[None]
