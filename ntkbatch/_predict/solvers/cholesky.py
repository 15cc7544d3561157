"""The direct solver, which holds the kernel and factorizes it."""

import weakref
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._core import compat
from ntkbatch._predict import ridge
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.kernels.kernel_result import require_matrix
from ntkbatch._predict.kernels.source import Name, Source
from ntkbatch._predict.linalg import extension, factor, lapack
from ntkbatch._predict.linalg.extension import Border
from ntkbatch._predict.numerics import host, precision
from ntkbatch._predict.numerics.precision import Double, Precise
from ntkbatch._predict.regression import PointBlock, Regression
from ntkbatch._predict.solvers.budget import FACTORING_SHARE, Budget
from ntkbatch._predict.solvers.protocol import MemoryNeed, Solver, require_covariance_room
from ntkbatch._predict.tracing import reports
from ntkbatch._predict.variances import Variances, rounding
from ntkbatch._runtime.memory import format_bytes

_MOST_POINTS = 2048
_COLUMNS, _DRIFT_COLUMNS = 8, 14
"""How many columns of a kernel are alive for each test point, without a drift and with one."""
_MOST_WIDENED = 1024
"""An update copies no larger float32 factor to float64, which would take most of its time."""
_WORTH_SETTLING = 0.25
"""With more test points for each example, a factor without a drift saves more than it costs."""

_priors: "weakref.WeakKeyDictionary[Cholesky, Precise]" = weakref.WeakKeyDictionary()
"""The training set's NNGP, from the first variance of an NTK posterior that needed it."""


class Cholesky(Solver):
    name = "cholesky"
    _children = ("weights", "lower", "log_likelihood", "jitter", "y", "drift")
    lower: Precise
    log_likelihood: Array | None
    drift: Array | None = None
    """How far the ridge has moved from the one in the factor, as `extension` describes."""

    @classmethod
    def cost(cls, budget: Budget) -> MemoryNeed:
        needed = _peak_bytes(budget, budget.itemsize, lean=True)
        text = f"{format_bytes(needed)} and some slack for {budget.examples:,} examples"
        return MemoryNeed(
            int(needed / FACTORING_SHARE) + 1, f"Cholesky needs {text}", 'use solver="auto"'
        )

    @classmethod
    def fit(cls, regression: Regression, y: Precise, budget: Budget, repair: bool) -> Self | None:
        source, name, usable = regression.source, regression.kernel, FACTORING_SHARE * budget.limit
        limited = source.with_options(memory_limit=budget.limit - budget.resident)
        kernel: Precise | np.ndarray
        kernel = source.run_on_host(lambda: Double(limited.train_kernels((name,))[name]))
        require_matrix(kernel.shape)
        if isinstance(kernel, np.ndarray) and _peak_bytes(budget, 8, lean=False) > usable:
            kernel = kernel.astype(jax.dtypes.canonicalize_dtype(kernel.dtype), copy=False)
        kernel = precision.as_floats(kernel, "kernel_fn(x, None)")  # Frees a copy on the host.
        factors = factor.factorize(kernel, y, regression.ridge, repair, _is_lean(budget))
        if factors is None:
            return None
        solver = cls(**factors._asdict(), y=y)
        return solver if source.wide else precision.all_rounded(solver)

    def labels(self, regression: Regression, budget: Budget) -> Precise:
        if self.y is not None:
            return self.y
        return extension.labels(self.lower, self.weights, widen=not _is_lean(budget))

    def extended(
        self, regression: Regression, y: Precise, budget: Budget, repair: bool
    ) -> Self | None:
        source, name, old = regression.source, regression.kernel, self.lower.shape[0]
        square = source.count**2 * source.itemsize
        if _is_lean(budget._replace(resident=budget.resident + 2 * square)):
            _priors.pop(self, None)
        prior = None if compat.is_tracing() else _priors.get(self)
        limited = source.with_options(memory_limit=budget.limit - budget.resident - square)
        added = source.train.take(slice(old, None), source.axis)
        if not limited.is_pairwise(name, added):
            return None
        names = (name,) if prior is None else (name, "nngp")
        borders = source.run_on_host(lambda: _borders(limited, names, added, old))
        kernels = borders[name]
        reports.require_finite(kernels, "The new examples' kernel", ridge.FINITE_KERNEL)
        epsilon = precision.epsilon(self.lower, kernels.corner)
        data = self.lower, self.drift, self.jitter, kernels, y, regression.ridge
        widen = source.wide or (source.count <= _MOST_WIDENED and not _is_lean(budget))
        factors, drift = extension.extend(*data, epsilon=epsilon, widen=widen)
        if compat.is_tracing():
            reports.report(~factors.sound, _UNSOUND)
            lost = jnp.where(factors.sound, 1, np.nan)
            spoilt = {key: getattr(factors, key) for key in ("lower", "weights", "log_likelihood")}
            factors = factors._replace(**jax.tree.map(lambda x: x * lost, spoilt))
            ridge.report_jitter(factors.jitter)
            ridge.report_doubt(jnp.where(factors.sound & (factors.jitter == 0), factors.doubt, 0))
        else:
            is_rounded = precision.epsilon(kernels.corner) < epsilon  # `fit` uses every digit.
            if not (factors.is_accurate() if is_rounded or not repair else factors.sound):
                return None
            factors.report()
        likelihood = factors.log_likelihood if drift is None else None
        solver = type(self)(**factors._asdict() | {"log_likelihood": likelihood}, y=y, drift=drift)
        solver = solver if source.wide else precision.all_rounded(solver)
        if prior is not None:
            _priors[solver] = jax.tree.map(_grown, prior, *borders["nngp"])
        return solver

    def for_scores(self, budget: Budget) -> Self:
        if self.drift is None:
            return self
        widen = isinstance(self.lower, Double) or not _is_lean(budget)
        epsilon = precision.epsilon(self.lower)
        factors = extension.settle(self.lower, self.drift, self.y, epsilon=epsilon, widen=widen)
        return self._replace(lower=factors.lower, log_likelihood=factors.log_likelihood, drift=None)

    def resident_bytes(self) -> int:
        return super().resident_bytes() + sum(x.nbytes for x in jax.tree.leaves(_priors.get(self)))

    def variances(self, regression: Regression, test: ExampleSet, budget: Budget) -> Variances:
        return self._variances(regression, test, budget, joint=False)

    def covariance(self, regression: Regression, test: ExampleSet, budget: Budget) -> Variances:
        return self._variances(regression, test, budget, joint=True)

    def _variances(
        self, regression: Regression, test: ExampleSet, budget: Budget, joint: bool
    ) -> Variances:
        source, solver, count = regression.source, self, test.size(regression.source.axis)
        column = source.count * source.itemsize
        square, resident = source.count * column, budget.resident
        is_many = count > _WORTH_SETTLING * source.count
        if self.drift is not None and is_many and not _is_lean(budget):
            solver, resident = self.for_scores(budget), resident + square
        copy, prior = source.wide * square, None  # A `Double` is copied.
        resident += copy
        if not (regression.is_bayesian or compat.is_tracing()):
            room = budget.limit - resident
            if self not in _priors and 2 * square + copy + budget.least_tile <= room:
                _priors[self] = _prior(source.with_options(memory_limit=room - square))
                resident += square
            prior = _priors.get(self)
            resident += copy * (prior is not None)
        spare = max(budget.limit - resident, budget.limit // 4)
        tile_bytes = min(max(spare // 2, budget.least_tile), spare)
        point_bytes = (_COLUMNS if solver.drift is None else _DRIFT_COLUMNS) * column
        points = max(1, min((spare - tile_bytes) // point_bytes, count, _MOST_POINTS))
        if joint:
            points, taken = count, budget._replace(resident=budget.limit - spare)
            tile_bytes = require_covariance_room(count, count * point_bytes, taken)

        def with_factor(lower: Array, drift: Array | None, prior: Array | None) -> Variances:
            diagonal = factor.diagonal(lower)

            def of(block: PointBlock) -> Variances:
                if not regression.is_bayesian:
                    m = extension.solve(lower, drift, block.cross, block.epsilon)
                    spread = None if prior is None else lapack.matmul(prior, m)
                    return block.variances(m, diagonal, spread)
                half = factor.half_solve(lower, block.cross)
                # The error of a quadratic form is the square of the solve's.
                tolerance = block.epsilon if joint else block.epsilon**0.5
                other = extension.corrected(lower, drift, half, tolerance)
                sketch = factor.sketched_solve(lower, diagonal, block.cross)
                ones = np.ones(len(sketch), sketch.dtype)
                return block.less(half, other, rounding(block.epsilon, block.prior, sketch, ones))

            return regression.variances(of, test, points, tile_bytes, joint)

        return source.run_on_host(with_factor, solver.lower, solver.drift, prior)

    def log_marginal_likelihood(self) -> Array:
        assert self.log_likelihood is not None
        return self.log_likelihood

    def left_out_errors(self, regression: Regression, budget: Budget) -> Array:
        return factor.left_out_errors(self.lower, self.weights)


_UNSOUND = (
    "The new examples make the kernel singular to within its rounding errors, or change its scale "
    "too much, so the updated posterior gives NaN. Call `update` outside `jit`, `vmap` and "
    f"`grad`, where it then fits again. {ridge.REMEDY}"
)


def _prior(source: Source) -> Precise:
    def kernel() -> Precise:
        return Double(host.floats(source.kernels(("nngp",), source.train, None)["nngp"]))

    return source.run_on_host(kernel)


def _borders(
    source: Source, names: tuple[Name, ...], added: ExampleSet, old: int
) -> dict[Name, Border]:
    """Against the joined set: Dropout would take a copy of the old set for that very set."""
    cross, corner = (
        source.kernels(names, added, other, on_host=True) for other in (source.train, None)
    )
    kernels = {name: (host.near(cross[name])[:, :old], corner[name]) for name in names}
    return {name: Border(*jax.tree.map(Double, pair)) for name, pair in kernels.items()}


def _grown(kernel: Array, cross: Array, corner: Array) -> Array:
    kernel, cross, corner = host.near((kernel, cross, corner))
    return extension.bordered(kernel, cross.T, cross, corner)


def _is_lean(budget: Budget) -> bool:
    """Whether there is no room to compute in float64 with a float32 kernel."""
    return _peak_bytes(budget, budget.itemsize, lean=False) > FACTORING_SHARE * budget.limit


def _peak_bytes(budget: Budget, itemsize: int, lean: bool) -> int:
    labels = 6 * 8 * budget.examples * budget.columns
    return budget.resident + factor.peak_bytes(budget.examples, itemsize, lean) + labels
