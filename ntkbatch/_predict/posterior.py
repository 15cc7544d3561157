"""A fitted kernel regression."""

import functools
import os
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ntkbatch._core import compat
from ntkbatch._core.node import Node
from ntkbatch._predict import moments, precision, reports, ridge, scores, solver_choice
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.solver_choice import Problem
from ntkbatch._predict.solvers import cholesky, conjugate_gradients
from ntkbatch._predict.solvers.conjugate_gradients import Stop
from ntkbatch._predict.source import Examples, Source
from ntkbatch._predict.system import System

KERNEL_OF = {"nngp": "nngp", "ntk": "ntk", "ntkgp": "ntk", None: None}
"""For each `get`, the kernel that trains."""
_MOST_POINTS = 2048


class Solution(NamedTuple):
    weights: Any
    """(K + ridge)⁻¹ y, with a column for each output."""
    lower: Any = None
    log_likelihood: Any = None
    jitter: Any = 0.0
    residual: Any = None
    passes: Any = None


class Posterior(Node):
    """What `fit` and `load` return. It is a pytree, and can be passed to and from `jit`.

    Attributes:
        get: Which posterior it is.
        solver: "cholesky" or "cg".
        reason: Why that solver.
    """

    _children = ("_source", "_ridge", "_solution")
    _source: Source
    _ridge: Ridge
    _solution: Solution
    _label_shape: tuple[int, ...]
    _stop: Stop
    get: str | None
    solver: str
    reason: str

    def __init__(self) -> None:
        raise TypeError("A Posterior comes from `fit` or `load`.")

    @property
    def weights(self) -> Any:
        """(K + ridge)⁻¹ y, shaped like the labels."""
        weights = precision.rounded(self._solution.weights)
        return weights.reshape(*weights.shape[:-1], *self._label_shape)

    @property
    def jitter(self) -> Any:
        """What had to be added to the kernel's diagonal, as a share of it. Usually 0."""
        return self._solution.jitter

    @property
    def residual(self) -> Any:
        """For "cg", the largest `|y - (K + ridge) w| / |y|` of any output. Otherwise None."""
        return self._solution.residual

    @property
    def passes(self) -> Any:
        """For "cg", how many times the kernel was multiplied. Otherwise None."""
        return self._solution.passes

    @property
    def converged(self) -> Any:
        """False if "cg" stopped above its tolerance."""
        return self.residual is None or self.residual <= self._stop.tolerance

    def mean(self, x: Any, **keywords: Any) -> Any:
        """The prediction at the inputs `x`, shaped like labels.

        `keywords` are those that go with `x`, such as `pattern=(graphs, graphs)`.
        """
        source, name = self._source, KERNEL_OF[self.get]
        test = source.test(x, keywords, "x")
        if (limit := source.options.memory_limit) is not None:
            source = source.with_options(memory_limit=max(limit - self._held(limit), limit // 4))
        mean = source.run(lambda w: source.products((name,), test, w)[name], self._solution.weights)
        if not reports.is_traced(mean):
            reports.require_finite(mean, "The prediction", ridge.FINITE_KERNEL)
        return jnp.asarray(mean).reshape(mean.shape[0], *self._label_shape)

    def variance(self, x: Any, **keywords: Any) -> Any:
        """The variance of each output at the inputs `x`, without noise. Its shape is (len(x),).

        With the solver "cg" it takes a solve, like that of `fit`, for each few hundred inputs.
        """
        source = self._source
        test = source.test(x, keywords, "x")
        if not test.count(source.axis):
            return jnp.zeros(0)
        prior_name = "nngp" if self.get == "ntk" else KERNEL_OF[self.get]

        def variances(problem: Problem, lower: Any, regularizer: Ridge) -> Any:
            count = test.count(source.axis)
            points, limited, explained = self._explainer(problem, lower, regularizer, count)
            prior = limited.diagonal(prior_name, test)
            found = prior - limited.in_blocks(explained, test, points, source.progress)
            return jnp.maximum(found, 0), moments.deficit(found, prior)

        def attempt(problem: Problem) -> Any:
            function = functools.partial(variances, problem)
            return source.run(function, self._solution.lower, self._ridge)

        problem = source.problem(1)
        problem = problem._replace(held=self._held(problem.limit))
        found, deficit = solver_choice.with_room_for_tiles(attempt, problem)
        reports.require_finite(found, "The variance", ridge.FINITE_KERNEL)
        moments.report_deficit(deficit)
        return found

    def _held(self, limit: int) -> int:
        """The bytes that it keeps on the device. Larger inputs than `fit` copies are the user's."""
        inputs, solution = (
            sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(t) if isinstance(x, jax.Array))
            for t in (self._source.train, self._solution)
        )
        return solution + inputs * (inputs <= solver_choice.INPUT_SHARE * limit)

    def _explainer(
        self, problem: Problem, lower: Any, regularizer: Ridge, count: int
    ) -> tuple[int, Source, Any]:
        """How many points to take at once, and by how much training lowers their variances."""
        source, name = self._source, KERNEL_OF[self.get]
        column = source.count * source.itemsize
        if lower is None:
            points = (problem.limit - problem.least_tile) // (
                4 * conjugate_gradients.VECTORS * column
            )
            points = max(1, min(points, count, _MOST_POINTS // 4))
            chosen = solver_choice.choose(problem._replace(columns=points), solver_choice.CG)
            system, room = System(source, name, regularizer, self.jitter, chosen), chosen.tile_bytes
        else:  # A `Double` is copied to be used.
            held = problem.held + source.wide * source.count * column
            spare = max(problem.limit - held, problem.limit // 4)
            room = min(max(spare // 2, problem.least_tile), spare)
            points = max(1, min((spare - room) // (8 * column), count, _MOST_POINTS))
        limited = source.with_options(memory_limit=room + 2 * points * column, progress=False)

        def solved(b: Any) -> Any:
            if lower is not None:
                return cholesky.solve(lower, b)
            found, outcome = system.solve(b, self._stop)
            if not compat.is_tracing():
                outcome.report(self._stop)
            return found

        def explained(test: Examples) -> Any:
            names = ("nngp", "ntk") if self.get == "ntk" else (name,)
            cross = {
                k: jnp.asarray(v, float).T
                for k, v in limited.kernels(names, test, source.train).items()
            }
            if self.get == "ntk":  # With M = T* (T + ridge)⁻¹: 2 M K*ᵀ - M K Mᵀ.
                m = solved(cross["ntk"])
                spread = limited.products(("nngp",), None, m)["nngp"]
                return jnp.sum(m * (2 * cross["nngp"] - spread), 0)
            if lower is not None:
                return jnp.sum(cholesky.half_solve(lower, cross[name]) ** 2, 0)
            # 2 mᵀb - mᵀA m errs by the square of the solve's error, and towards more variance.
            m = solved(cross[name])
            return jnp.sum(m * (2 * cross[name] - system.times(m)), 0)

        return points, limited, explained

    def log_marginal_likelihood(self) -> Any:
        """log N(y | 0, K + ridge), summed over the outputs. It needs the solver "cholesky"."""
        return self._direct("The log marginal likelihood").log_likelihood

    def leave_one_out_error(self) -> Any:
        """The mean squared error of predicting each label from the other examples.

        It needs the solver "cholesky".
        """
        solution = self._direct("The leave-one-out error")
        return scores.left_out(solution.lower, solution.weights)

    def _direct(self, what: str) -> Solution:
        if self._solution.lower is None:
            raise ValueError(
                f"{what} needs the direct solver, and this posterior is from {self.solver!r}. Fit "
                'with solver="cholesky", on a part of the examples if all of them don\'t fit.'
            )
        return self._solution

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, atomically, that `load` reads."""
        from ntkbatch._predict import archive  # It builds posteriors.

        archive.save(self, path)

    def __repr__(self) -> str:
        shape = getattr(precision.rounded(self._solution.weights), "shape", "?")
        return f"<Posterior get={self.get!r} solver={self.solver!r} weights={shape}>"


def posterior(
    source: Source,
    regularizer: Ridge,
    solution: Solution,
    get: str | None,
    label_shape: tuple[int, ...],
    stop: Stop,
    reason: str,
) -> Posterior:
    made = object.__new__(Posterior)
    made._set(_source=source, _ridge=regularizer, _solution=solution)
    made._set(_label_shape=label_shape, _stop=stop, get=get, reason=reason)
    made._set(solver=solver_choice.CG if solution.lower is None else solver_choice.CHOLESKY)
    return made
