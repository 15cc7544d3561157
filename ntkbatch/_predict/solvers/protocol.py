"""What `fit` and `Posterior` ask of a solver."""

import abc
from typing import ClassVar, NamedTuple, NoReturn, Self

import jax
from jax import Array

from ntkbatch._core.node import Node
from ntkbatch._core.types import AnyArray, Scalar
from ntkbatch._features.feature_map import FeatureMap
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.numerics.precision import Double, Precise
from ntkbatch._predict.regression import Regression
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.solvers.budget import Budget
from ntkbatch._predict.variances import Variances
from ntkbatch._runtime.memory import MemoryBudgetError, format_bytes

_COVARIANCES = 5
"""How many matrices like a covariance are alive while it is computed."""


class MemoryNeed(NamedTuple):
    least_limit: int
    """The least `memory_limit` under which a solver runs."""
    summary: str
    """A clause, such as "Cholesky needs 3 MiB for 500 examples"."""
    remedy: str
    """What to do if that is too much, other than raising the limit."""

    def require_within(self, budget: Budget) -> None:
        if self.least_limit > budget.limit:
            raise MemoryBudgetError(
                f"{self.summary}, but {budget.limit_origin} allows {format_bytes(budget.limit)}. "
                f"Raise `memory_limit`, or {self.remedy}.",
                self.least_limit,
                budget.limit,
            )


def require_covariance_room(points: int, solve_bytes: int, budget: Budget) -> int:
    """Returns what is left for tiles, beside the solve for all `points` and their covariance."""
    needed = budget.resident + solve_bytes + _COVARIANCES * points**2 * budget.itemsize
    least = needed + max(budget.least_tile, needed // 16)
    summary = f"The covariance of {points:,} points needs {format_bytes(least)}"
    MemoryNeed(least, summary, "ask for fewer at once, or for `variance`").require_within(budget)
    return budget.limit - needed


class Solver(Node, abc.ABC):
    """The class is a method of solving, and an instance is what it made of one training set.

    An instance is the arrays named in `_children`. Files and pickles keep them under those names.
    """

    name: ClassVar[str]
    """What `fit` takes as `solver`."""
    is_exact: ClassVar[bool] = True
    """Whether it solves with the kernel itself. Only then may "auto" choose it."""

    weights: Precise
    """(K + ridge)⁻¹ y, or those of the features, with a column for each output."""
    jitter: Scalar
    y: Precise | None = None
    """The labels, which files of format 1 lack."""
    diag_reg: Precise | None = None
    """The one that it used, if it may choose that."""
    feature_map: FeatureMap | None = None
    residual: Array | None = None
    passes: Array | None = None

    def __init__(self, **arrays: object) -> None:
        self._set(**{name: arrays.get(name) for name in self._children})

    def arrays(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in self._children}

    @classmethod
    @abc.abstractmethod
    def cost(cls, budget: Budget) -> MemoryNeed:
        """The memory that it needs, from sizes alone."""

    @classmethod
    @abc.abstractmethod
    def fit(cls, regression: Regression, y: Precise, budget: Budget, repair: bool) -> Self | None:
        """Solves for the labels `y`, a matrix, under a limit that covers its `cost`.

        If the kernel's precision is not enough: with `repair` it does what it can and warns, and
        without it returns None, to be asked again in float64.
        """

    def labels(self, regression: Regression, budget: Budget) -> Precise:
        """Those that it was fitted to. If they were not kept, (K + ridge) times the weights."""
        if self.y is not None:
            return self.y
        name, source = regression.kernel, regression.source
        source = source.with_options(memory_limit=max(budget.limit // 4, budget.least_tile))

        def product(weights: Array, regularizer: Ridge) -> Precise:
            diagonal = source.diagonal(name, source.train)
            shift = regularizer.shift(diagonal) + self.jitter * diagonal
            return Double(source.products((name,), None, weights)[name] + shift[:, None] * weights)

        return source.run(product, self.weights, regression.ridge)

    def extended(
        self, regression: Regression, y: Precise, budget: Budget, repair: bool
    ) -> Self | None:
        """As `fit`, for a training set that starts with its own. None asks for a new `fit`."""
        return None

    def for_scores(self, budget: Budget) -> Self:
        """With whatever `extended` has put off done, which the scores need."""
        return self

    def resident_bytes(self) -> int:
        """What it keeps on the device."""
        return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self) if isinstance(x, Array))

    def mean(self, regression: Regression, test: ExampleSet) -> AnyArray:
        """The predictions, with a column for each output."""
        source, name = regression.source, regression.kernel
        return source.run_on_host(lambda w: source.products((name,), test, w)[name], self.weights)

    @abc.abstractmethod
    def variances(self, regression: Regression, test: ExampleSet, budget: Budget) -> Variances:
        """One for each example of `test`. `Regression.variances` supplies their kernels."""

    def covariance(self, regression: Regression, test: ExampleSet, budget: Budget) -> Variances:
        """The same with their covariance, for which all of `test` must fit at once."""
        self.refuse("The covariance")

    def log_marginal_likelihood(self) -> Array:
        self.refuse("The log marginal likelihood")

    def left_out_errors(self, regression: Regression, budget: Budget) -> Array:
        """Each label less its prediction from the other examples, with a row for each."""
        self.refuse("The leave-one-out error")

    @classmethod
    def refuse(cls, score: str) -> NoReturn:
        raise ValueError(
            f"{score} needs the direct solver, and this posterior is from {cls.name!r}. Fit "
            'with solver="cholesky", on a part of the examples if all of them don\'t fit, or '
            'approximately with solver="features".'
        )
