"""The iterative solver, for a training set whose kernel is too large to hold."""

import bisect
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._core import compat
from ntkbatch._core.types import Scalar
from ntkbatch._engine import matvec
from ntkbatch._predict import ridge
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.kernels.kernel_result import require_matrix
from ntkbatch._predict.linalg import iteration, nystrom
from ntkbatch._predict.linalg.iteration import Outcome, Stop
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.numerics.precision import Double, Precise
from ntkbatch._predict.regression import PointBlock, Regression
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.solvers.budget import Budget
from ntkbatch._predict.solvers.protocol import MemoryNeed, Solver, require_covariance_room
from ntkbatch._predict.tracing import ledger, reports
from ntkbatch._predict.variances import Variances
from ntkbatch._runtime import processes
from ntkbatch._runtime.memory import format_bytes

_TILE_SHARE, _USUAL_TILE_BYTES = 0.25, 2**28
_MOST_POINTS = 512
_REFINEMENTS, _REFINEMENT_TOLERANCE, _STILL = 3, 1e-2, 0.03


class _Estimate(NamedTuple):
    m: Array
    residual: Array
    variances: Variances
    change: Array
    """How far the last refinement moved them."""


class ConjugateGradients(Solver):
    name = "cg"
    _children = ("weights", "jitter", "residual", "passes", "y")

    @classmethod
    def cost(cls, budget: Budget) -> MemoryNeed:
        rest = _bytes_beside_tiles(budget, rank=1)
        tiles = min(int(rest * _TILE_SHARE / (1 - _TILE_SHARE)) + 1, _USUAL_TILE_BYTES)
        least = rest + max(tiles, budget.least_tile)
        return MemoryNeed(
            least,
            f"Conjugate gradients need {format_bytes(least)} for {budget.examples:,} examples and "
            f"{budget.columns:,} outputs",
            "fit fewer outputs at once",
        )

    @classmethod
    def fit(cls, regression: Regression, y: Precise, budget: Budget, repair: bool) -> Self | None:
        return cls._from(None, regression, y, budget, repair)

    def extended(
        self, regression: Regression, y: Precise, budget: Budget, repair: bool
    ) -> Self | None:
        if compat.is_tracing():
            return None
        return self._from(self.weights, regression, y, budget, repair)

    @classmethod
    def _from(
        cls, start: Precise | None, regression: Regression, y: Precise, budget: Budget, repair: bool
    ) -> Self | None:
        """`start` is a guess of the first weights."""
        source, stop = regression.source, regression.stop
        jitter: Scalar = 0.0

        def solve(
            y: Array, regularizer: Ridge, jitter: Scalar, start: Array | None = None
        ) -> tuple[Precise, Outcome]:
            system = System(regression.with_ridge(regularizer), jitter, budget)
            if start is not None:
                start = jnp.pad(start.astype(float), ((0, len(y) - len(start)), (0, 0)))
            weights, outcome = system.solve(y.astype(float), stop, start)
            return Double(weights), outcome

        first_jitter = ridge.first_jitter(source.count, source.epsilon(np.dtype(float)))
        if (found := ledger.current()) is not None:
            jitter = jnp.where(found.step > 0, first_jitter, 0.0)
        weights, outcome = source.run(solve, y, regression.ridge, jitter, start)
        wants_float64 = outcome.stalled & ~(outcome.residual <= stop.tolerance) & (not repair)
        if found is not None:
            found.retry_unless(~wants_float64 & (~outcome.is_singular | (found.step > 0)))
        elif wants_float64:
            return None
        elif outcome.is_singular:
            jitter = first_jitter
            weights, outcome = source.run(solve, y, regression.ridge, jitter)
        ridge.report_indefinite(outcome.is_singular)
        outcome.report(stop)
        ridge.report_jitter(jitter)
        y = y if source.wide else precision.rounded(y)
        return cls(weights=weights, jitter=jitter, y=y, **outcome._asdict())

    def variances(self, regression: Regression, test: ExampleSet, budget: Budget) -> Variances:
        return self._variances(regression, test, budget, joint=False)

    def covariance(self, regression: Regression, test: ExampleSet, budget: Budget) -> Variances:
        return self._variances(regression, test, budget, joint=True)

    def _variances(
        self, regression: Regression, test: ExampleSet, budget: Budget, joint: bool
    ) -> Variances:
        source = regression.source
        point_bytes = 4 * iteration.VECTORS * source.count * source.itemsize
        points = (budget.limit - budget.least_tile) // point_bytes
        points = max(1, min(points, test.size(source.axis), _MOST_POINTS))
        if joint:
            points = test.size(source.axis)
            solve_bytes = points * point_bytes // 2
            left = require_covariance_room(points, solve_bytes, budget)
            budget = budget._replace(resident=budget.limit - left - solve_bytes)
        budget = budget._replace(columns=points)
        self.cost(budget).require_within(budget)

        def with_ridge(regularizer: Ridge) -> Variances:
            system = System(regression.with_ridge(regularizer), self.jitter, budget)

            of = functools.partial(_variances, regression, system)
            return regression.variances(of, test, points, system.tile_bytes, joint)

        return source.run(with_ridge, regression.ridge)


def _variances(regression: Regression, system: "System", block: PointBlock) -> Variances:
    """A variance can be far below the tolerance, so the solve is refined until they hold still."""

    def estimate(m: Array) -> _Estimate:
        product = system.times(m)
        variances = block.variances(m, system.diagonal, product if regression.is_bayesian else None)
        return _Estimate(m, block.cross - product, variances, jnp.zeros_like(block.prior))

    def refined(old: _Estimate) -> _Estimate:
        new = estimate(old.m + system.solve(old.residual, refinement)[0])
        return new._replace(change=jnp.abs(new.variances.values - old.variances.values))

    refinement = regression.stop._replace(tolerance=_REFINEMENT_TOLERANCE)
    m, outcome = system.solve(block.cross, regression.stop)
    outcome.report(regression.stop)
    best = estimate(m)
    if compat.is_tracing():
        best = jax.lax.fori_loop(0, _REFINEMENTS - 1, lambda _, old: refined(old), best)
    else:
        for _ in range(_REFINEMENTS):
            best = refined(best)
            if (best.change <= _STILL * best.variances.values + best.variances.errors).all():
                break
    return best.variances._replace(errors=jnp.maximum(best.variances.errors, best.change))


def _bytes_beside_tiles(budget: Budget, rank: int) -> int:
    count, itemsize = budget.examples, budget.itemsize
    vectors = iteration.VECTORS * count * budget.columns * itemsize
    return budget.resident + vectors + nystrom.peak_bytes(count, rank, itemsize)


def shares(budget: Budget) -> tuple[int, int]:
    """The preconditioner's rank, and the bytes for the kernel's tiles."""
    tile_bytes = max(min(int(_TILE_SHARE * budget.limit), _USUAL_TILE_BYTES), budget.least_tile)
    rest, ranks = budget.limit - tile_bytes, range(1, nystrom.best_rank(budget.examples) + 1)
    rank = max(bisect.bisect_right(ranks, rest, key=lambda r: _bytes_beside_tiles(budget, r)), 1)
    # A large model's kernel is slow in small tiles.
    return rank, max(tile_bytes, (rest - _bytes_beside_tiles(budget, rank)) // 2)


class System:
    """(K + ridge + jitter diag(K)) x = b.

    Each pass computes K's tiles again, or reads them from `out`. To be made and used inside
    `Source.run`.
    """

    def __init__(self, regression: Regression, jitter: Scalar, budget: Budget) -> None:
        source, name = regression.source, regression.kernel
        rank, self.tile_bytes = shares(budget)
        self._name, self._progress = name, source.progress
        self._source = source.with_options(memory_limit=self.tile_bytes, progress=False)
        reads = source.out is not None and not compat.is_tracing()
        writer = source.with_options(memory_limit=self.tile_bytes)  # A pass holds a chunk.
        self._stored = writer.stored((name,))[name] if reads else None
        if self._stored is None:
            diagonal = self._source.diagonal(name, source.train)
        else:
            require_matrix(self._stored.shape)
            diagonal = jnp.asarray(self._stored.vindex[(np.arange(source.count),) * 2], float)
        reports.require_finite(diagonal, "The training set's kernel", ridge.FINITE_KERNEL)
        self.diagonal, self._shift = diagonal, regression.ridge.shift(diagonal) + jitter * diagonal

        block_bytes = nystrom.block_bytes(source.count, rank, budget.itemsize)
        roomy = self._source.with_options(memory_limit=self.tile_bytes + block_bytes)

        def entries(rows: np.ndarray, columns: np.ndarray | slice) -> Array:
            if self._stored is not None:
                return jnp.asarray(self._stored.oindex[rows, columns], float)
            first, second = (source.train.take(index, source.axis) for index in (rows, columns))
            return jnp.asarray(roomy.kernels((name,), first, second)[name], float)

        self._preconditioner = nystrom.build(entries, rank, diagonal, self._shift, self._progress)

    def solve(self, b: Array, stop: Stop, start: Array | None = None) -> tuple[Array, Outcome]:
        arguments = self.times, self._preconditioner, b, stop, self._progress, self._agreed
        return iteration.solve(*arguments, start)

    def times(self, v: Array) -> Array:
        v = self._agreed(v)
        if self._stored is None:
            product = self._source.products((self._name,), None, v)[self._name]
        else:
            product = matvec.stored_product(self._stored, np.asarray(v), is_symmetric=True)
        return jnp.asarray(product, v.dtype) + self._shift[:, None] * v

    def _agreed(self, value: Array) -> Array:
        if not self._source.is_shared or compat.is_tracing():
            return value
        return jnp.asarray(processes.of_first(np.asarray(value)))
