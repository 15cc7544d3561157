"""Variances, which are differences of larger numbers and so need watching."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._predict import reports, ridge

# A variance that is negative by more than this share of the prior's is no rounding error.
_TOLERATED_DEFICIT = 1e-2


class Variances(NamedTuple):
    values: Array
    """As computed, so perhaps negative."""
    prior: Array
    """What they were before training."""

    def report(self) -> None:
        values, prior = lax.stop_gradient(self)
        largest = prior.max(initial=0)
        deficit = -values.min(initial=0) / jnp.where(largest > 0, largest, 1)
        reports.report(
            deficit > _TOLERATED_DEFICIT,
            "A variance came out negative, by {:.0%} of the prior's, and was set to 0. Either the "
            f"kernels don't belong to one network, or rounding has taken over. {ridge.REMEDY}",
            deficit,
        )
