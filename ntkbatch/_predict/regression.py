"""A kernel regression as it is posed, whichever solver takes it on."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from ntkbatch._core.node import Node
from ntkbatch._core.types import AnyArray, Shape
from ntkbatch._predict import reports
from ntkbatch._predict.example_set import ExampleSet
from ntkbatch._predict.linalg.iteration import Stop
from ntkbatch._predict.ridge import FINITE_KERNEL, Ridge
from ntkbatch._predict.source import Name, Source
from ntkbatch._predict.variances import Variances, rounding

KERNEL_OF: dict[str | None, Name] = {"nngp": "nngp", "ntk": "ntk", "ntkgp": "ntk", None: None}
"""For each `get`, the kernel that trains."""


class PointBlock(NamedTuple):
    """The kernels of some test points, with a column for each. K is the prior, and T trains."""

    prior: Array
    """The diagonal of K**."""
    prior_cross: Array
    """K*ᵀ."""
    cross: Array
    """T*ᵀ."""
    epsilon: float
    """The relative size of their last digit."""
    source: Source
    """With the memory that is left for tiles."""

    def variances(self, m: Array, diagonal: Array, spread: Array | None = None) -> Variances:
        """K** - 2 M K*ᵀ + M K Mᵀ, for Mᵀ = `m` and the `diagonal` of T.

        `spread` is K Mᵀ, unless K is the NNGP.
        """
        if spread is None:
            spread = jnp.asarray(self.source.products(("nngp",), None, m)["nngp"])
        values = self.prior - jnp.sum(m * (2 * self.prior_cross - spread), 0)
        sums = math.sqrt(len(m)) / 2 * self.epsilon * self.prior  # The rounding of those in K Mᵀ.
        return Variances(values, self.prior, rounding(self.epsilon, self.prior, m, diagonal) + sums)


class Regression(Node):
    """The arguments of `fit`, checked, but for the labels themselves."""

    _children = ("source", "ridge")
    source: Source
    ridge: Ridge
    get: str | None
    label_shape: Shape
    stop: Stop

    def __init__(
        self, source: Source, ridge: Ridge, get: str | None, label_shape: Shape, stop: Stop
    ) -> None:
        self._set(source=source, ridge=ridge, get=get, label_shape=label_shape, stop=stop)

    def with_source(self, source: Source) -> "Regression":
        return self._replace(source=source)

    def with_ridge(self, ridge: Ridge) -> "Regression":
        return self._replace(ridge=ridge)

    @property
    def kernel(self) -> Name:
        """The one that trains."""
        return KERNEL_OF[self.get]

    @property
    def is_bayesian(self) -> bool:
        """Whether that is the prior too. Networks that train by the NTK start from the NNGP."""
        return self.get != "ntk"

    def prediction(self, mean: AnyArray) -> Array:
        """A matrix with a column for each output, checked and shaped like the labels."""
        if not reports.is_traced(mean):
            reports.require_finite(mean, "The prediction", FINITE_KERNEL)
        return jnp.asarray(mean).reshape(mean.shape[0], *self.label_shape)

    def variances(
        self,
        function: Callable[[PointBlock], Variances],
        test: ExampleSet,
        points: int,
        tile_bytes: int,
    ) -> Variances:
        """`function` on so many `points` at a time. To be called inside `Source.run`."""
        source, prior = self.source, self.kernel if self.is_bayesian else "nngp"
        limit = tile_bytes + 2 * points * source.count * source.itemsize
        limited = source.with_options(memory_limit=limit, progress=False)

        def of(block: ExampleSet) -> Variances:
            kernels = limited.kernels(
                tuple(dict.fromkeys((prior, self.kernel))), block, source.train
            )
            cross = {name: jnp.asarray(kernel, float).T for name, kernel in kernels.items()}
            diagonal = limited.diagonal(prior, block)
            epsilon = source.epsilon(kernels[prior].dtype)
            return function(
                PointBlock(diagonal, cross[prior], cross[self.kernel], epsilon, limited)
            )

        return test.in_blocks(of, source.axis, points, source.progress)
