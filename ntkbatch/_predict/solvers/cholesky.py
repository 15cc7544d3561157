"""The direct solver, which holds the kernel and factorizes it."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._predict import precision
from ntkbatch._predict.example_set import ExampleSet
from ntkbatch._predict.linalg import factor
from ntkbatch._predict.precision import Double, Precise
from ntkbatch._predict.regression import PointBlock, Regression
from ntkbatch._predict.solvers.budget import Budget
from ntkbatch._predict.solvers.protocol import MemoryNeed, Solver
from ntkbatch._predict.source import require_matrix
from ntkbatch._predict.variances import Variances, rounding
from ntkbatch._runtime.memory import format_bytes

# The rest is for the allocator, and for the libraries' packing buffers.
_USABLE_SHARE = 0.85
_MOST_POINTS = 2048


class Cholesky(Solver):
    name = "cholesky"
    _children = ("weights", "lower", "log_likelihood", "jitter")
    lower: Precise
    log_likelihood: Array

    @classmethod
    def cost(cls, budget: Budget) -> MemoryNeed:
        needed = _peak_bytes(budget, budget.itemsize, lean=True)
        text = f"{format_bytes(needed)} and some slack for {budget.examples:,} examples"
        return MemoryNeed(
            int(needed / _USABLE_SHARE) + 1, f"Cholesky needs {text}", 'use solver="auto"'
        )

    @classmethod
    def fit(cls, regression: Regression, y: Precise, budget: Budget, repair: bool) -> Self | None:
        source, name, usable = regression.source, regression.kernel, _USABLE_SHARE * budget.limit
        limited = source.with_options(memory_limit=budget.limit - budget.resident)
        kernel: Precise | np.ndarray
        kernel = source.run(lambda: Double(limited.train_kernels((name,))[name]))
        require_matrix(kernel.shape)
        if isinstance(kernel, np.ndarray) and _peak_bytes(budget, 8, lean=False) > usable:
            kernel = kernel.astype(jax.dtypes.canonicalize_dtype(kernel.dtype), copy=False)
        kernel = precision.as_floats(kernel, "kernel_fn(x, None)")  # Frees a copy on the host.
        lean = _peak_bytes(budget, budget.itemsize, lean=False) > usable
        factors = factor.factorize(kernel, y, regression.ridge, repair, lean)
        if factors is None:
            return None
        solver = cls(**factors._asdict())
        return solver if source.wide else precision.all_rounded(solver)

    def variances(self, regression: Regression, test: ExampleSet, budget: Budget) -> Variances:
        source = regression.source
        column = source.count * source.itemsize
        resident = budget.resident + source.wide * source.count * column  # A `Double` is copied.
        spare = max(budget.limit - resident, budget.limit // 4)
        tile_bytes = min(max(spare // 2, budget.least_tile), spare)
        points = (spare - tile_bytes) // (8 * column)
        points = max(1, min(points, test.size(source.axis), _MOST_POINTS))

        def with_factor(lower: Array) -> Variances:
            diagonal = factor.diagonal(lower)

            def of(block: PointBlock) -> Variances:
                if not regression.is_bayesian:
                    return block.variances(factor.solve(lower, block.cross), diagonal)
                values = block.prior - jnp.sum(factor.half_solve(lower, block.cross) ** 2, 0)
                sketch = factor.sketched_solve(lower, diagonal, block.cross)
                errors = rounding(block.epsilon, block.prior, sketch, jnp.ones(len(sketch)))
                return Variances(values, block.prior, errors)

            return regression.variances(of, test, points, tile_bytes)

        return source.run(with_factor, self.lower)

    def log_marginal_likelihood(self) -> Array:
        return self.log_likelihood

    def left_out_errors(self) -> Array:
        return factor.left_out_errors(self.lower, self.weights)


def _peak_bytes(budget: Budget, itemsize: int, lean: bool) -> int:
    labels = 6 * 8 * budget.examples * budget.columns
    return budget.resident + factor.peak_bytes(budget.examples, itemsize, lean) + labels
