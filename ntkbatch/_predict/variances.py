"""Variances, which are differences of larger numbers and so need watching."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._predict import reports, ridge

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

    def report(self) -> None:
        values, prior, errors = lax.stop_gradient(self)
        largest = prior.max(initial=0)
        deficit = -values.min(initial=0) / jnp.where(largest > 0, largest, 1)
        reports.report(
            deficit > _TOLERATED_DEFICIT,
            "A variance came out negative, by {:.0%} of the prior's, and was set to 0. Either the "
            f"kernels don't belong to one network, or rounding has taken over. {ridge.REMEDY}",
            deficit,
        )
        lost = errors > _TOLERATED_ERROR * jnp.maximum(values, 0)
        reports.report(
            lost.any() & ~(deficit > _TOLERATED_DEFICIT),
            f"{{}} of {values.size} variances are near or below the rounding of the kernel, and "
            f"may be off by {{:.0e}}: they are small, but their digits are noise. {ridge.REMEDY}",
            lost.sum(),
            jnp.where(lost, errors, 0).max(initial=0),
        )


def rounding(epsilon: float, prior: Array | float, m: Array, diagonal: Array) -> Array:
    """The error of k** - 2 mᵀk* + mᵀK m, for each column of `m`, if those of K are independent."""
    spread = jnp.einsum("...ij,i->...j", m**2, diagonal, precision="highest")
    return lax.stop_gradient(
        _ROUNDINGS * epsilon * (jnp.broadcast_to(prior, spread.shape) + spread)
    )
