"""A kernel regression as it is posed, whichever solver takes it on."""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from ntkbatch._core.arrays import is_traced
from ntkbatch._core.node import Node
from ntkbatch._core.types import AnyArray, Shape
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.kernels.feature_stream import FeatureOptions
from ntkbatch._predict.kernels.source import Name, Source
from ntkbatch._predict.linalg import lapack
from ntkbatch._predict.linalg.iteration import Stop
from ntkbatch._predict.numerics import host
from ntkbatch._predict.ridge import FINITE_KERNEL, Ridge
from ntkbatch._predict.tracing import reports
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
    joint: Array | None = None
    """All of K**, if the covariance is asked for."""

    def variances(self, m: Array, diagonal: Array, spread: Array | None = None) -> Variances:
        """K** - 2 M K*ᵀ + M K Mᵀ, for Mᵀ = `m` and the `diagonal` of T.

        `spread` is K Mᵀ, unless K is the NNGP.
        """
        if spread is None:
            spread = host.floats(self.source.products(("nngp",), None, m)["nngp"])
        sums = math.sqrt(len(m)) / 2 * self.epsilon * self.prior  # The rounding of those in K Mᵀ.
        errors = rounding(self.epsilon, self.prior, m, diagonal) + sums
        return self.less(m, 2 * self.prior_cross - spread, errors)

    def less(self, a: Array, b: Array, errors: Array) -> Variances:
        """K** - aᵀ b."""
        covariance = None if self.joint is None else self.joint - lapack.matmul(a.T, b)
        return Variances(self.prior - (a * b).sum(0), self.prior, errors, covariance)


class Regression(Node):
    """The arguments of `fit`, checked, but for the labels themselves."""

    _children = ("source", "ridge")
    source: Source
    ridge: Ridge
    get: str | None
    label_shape: Shape
    stop: Stop
    features: FeatureOptions | None

    def __init__(
        self,
        source: Source,
        ridge: Ridge,
        get: str | None,
        label_shape: Shape,
        stop: Stop,
        features: FeatureOptions | None,
    ) -> None:
        self._set(source=source, ridge=ridge, get=get, label_shape=label_shape, stop=stop)
        self._set(features=features)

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
        if not is_traced(mean):
            reports.require_finite(mean, "The prediction", FINITE_KERNEL)
        return self.like_labels(mean)

    def like_labels(self, matrix: AnyArray) -> Array:
        """With the axes of one label in place of its columns."""
        shape = *matrix.shape[:-1], *self.label_shape
        return host.applied(lambda matrix: matrix.reshape(shape), matrix)

    def variances(
        self,
        function: Callable[[PointBlock], Variances],
        test: ExampleSet,
        points: int,
        tile_bytes: int,
        joint: bool = False,
    ) -> Variances:
        """`function` on so many `points` at a time. To be called inside `Source.run`.

        If `joint`, those are all of `test`, and their covariance is computed too.
        """
        source, prior = self.source, self.kernel if self.is_bayesian else "nngp"
        limit = tile_bytes + points * (2 * source.count + joint * points) * source.itemsize
        limited = source.with_options(memory_limit=limit, progress=False)

        def of(block: ExampleSet) -> Variances:
            kernels = limited.kernels(
                tuple(dict.fromkeys((prior, self.kernel))), block, source.train, on_host=True
            )
            epsilon = source.epsilon(kernels[prior].dtype)
            cross = {name: host.floats(kernels.pop(name)).T for name in list(kernels)}
            if joint:
                within = host.floats(limited.kernels((prior,), block, None)[prior])
                diagonal = within.diagonal()
            else:
                within, diagonal = None, host.near(limited.diagonal(prior, block))
            parts = diagonal, cross[prior], cross[self.kernel]
            return function(PointBlock(*parts, epsilon, limited, within))

        return test.in_blocks(of, source.axis, points, source.progress)
