"""What `fit` makes under a transform: the problem, which is solved within each use of it.

`vmap` could otherwise not help holding a factor for every value. Nor can `jit` tell whether it
will be mapped.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import compat
from ntkbatch._core.arrays import is_traced
from ntkbatch._core.node import Node
from ntkbatch._core.types import PyTree
from ntkbatch._predict import attempts, ridge
from ntkbatch._predict.attempts import Task
from ntkbatch._predict.kernels.example_set import ExampleSet
from ntkbatch._predict.linalg import iteration
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.numerics.precision import Double, Precise
from ntkbatch._predict.regression import Regression
from ntkbatch._predict.solvers.budget import Budget, with_room_for_tiles
from ntkbatch._predict.solvers.protocol import Solver
from ntkbatch._predict.tracing import reports
from ntkbatch._predict.tracing.in_turn import ALL


class Summary(NamedTuple):
    """The numbers that every solve gives. Those that the solver lacks are None."""

    widened: Array
    jitter: Array
    log_likelihood: Array | None
    residual: Array | None
    passes: Array | None


class _Pending:
    """What a `Deferred` needs, and has learnt, until it has its weights."""

    def __init__(self, regression: Regression) -> None:
        self.regression, self.trace = regression, compat.current_trace()
        self.summary: Summary | None = None
        self.has_predicted = False


class Deferred(Node):
    """Stands in for a `Solver`.

    A *question* is a `Task` of the regression, its solver and any further data. The weights are
    computed only once they are read, or it is flattened to leave the transform.
    """

    _children = ("y", "_summary", "_weights")
    _STATIC = ("method", "budget", "widens")
    y: Precise
    _summary: Summary
    _weights: Precise
    """A `Double` if any value of a stack could be one."""
    method: type[Solver]
    budget: Budget
    widens: bool
    _pending: _Pending | None = None
    _settled: tuple[Regression, Solver] | None = None

    def __init__(
        self, regression: Regression, y: Precise, method: type[Solver], budget: Budget, widens: bool
    ) -> None:
        self._set(y=y, method=method, budget=budget, widens=widens, _pending=_Pending(regression))

    @property
    def name(self) -> str:
        return self.method.name

    @property
    def weights(self) -> Precise:
        if self._pending is not None:
            with self._at_home(self._pending):
                question = Task(_weights, (self.widens,))
                summary, weights = self._solved(self._pending.regression, question)
            self._set(_summary=summary, _weights=weights, _pending=None)
        return self._weights

    @property
    def summary(self) -> Summary:
        if (pending := self._pending) is None:
            return self._summary
        if pending.summary is None:
            with self._at_home(pending):
                pending.summary = self._solved(pending.regression, Task(_nothing))[0]
        return pending.summary

    @property
    def jitter(self) -> Array:
        return self.summary.jitter

    @property
    def residual(self) -> Array | None:
        return self._number("residual")

    @property
    def passes(self) -> Array | None:
        return self._number("passes")

    def log_marginal_likelihood(self) -> Array:
        likelihood = self._number("log_likelihood")
        return (
            self.method.refuse("The log marginal likelihood") if likelihood is None else likelihood
        )

    def answer(self, regression: Regression, question: Task, *data: PyTree) -> PyTree:
        self._require_single()
        if self._is_known(regression):
            return use(*self.settled(regression), question, *data)
        summary, answer = self._solved(regression, question, *data)
        if self._pending is not None and self._pending.trace is compat.current_trace():
            self._pending.summary = summary
        return answer

    def predict(self, regression: Regression, question: Task, test: ExampleSet) -> Array:
        """The `answer` for the mean. A second one, or one in a loop, comes from the weights."""
        pending = self._pending
        if pending and not pending.has_predicted and pending.trace is compat.current_trace():
            pending.has_predicted = True
            return self.answer(regression, question, test)
        self._require_single()
        weights, widened = self.weights, self.summary.widened
        if not self.widens or not is_traced(widened):
            return _mean(self.widens and bool(widened), regression, weights, test)
        widths = 1, 1, ALL, ALL
        is_closed = regression.source.takes_operands(test)
        return attempts.use(Task(_mean_in), (regression, widened, weights, test), widths, is_closed)

    def settled(self, regression: Regression) -> tuple[Regression, Solver]:
        """As an eager `fit` would have left it. A stack is in float64 if any of it is."""
        if self._settled is not None:
            return self._settled
        weights, summary = self.weights, self.summary
        wide = not is_traced(summary.widened) and bool(np.any(summary.widened))
        regression, budget = _in_precision(wide, regression, self.budget)
        weights = weights if regression.source.wide else precision.rounded(weights)
        known = summary._asdict() | {"weights": weights, "y": self.y}
        if known.keys() >= set(self.method._children):
            return regression, self.method(**known)
        if len(weights.shape) == 2 and self._is_known(regression):
            with reports.now_if_known(()):
                solver = self.method.fit(regression, self.y, budget, repair=True)
            assert solver is not None
            self._set(_settled=(regression, solver))
            return regression, solver

        def whole(regression: Regression, y: Precise) -> Solver:
            deferred = Deferred(regression, y, self.method, budget, False)
            return deferred._solved(regression, Task(_solver))[1]

        solve: Callable[..., Solver] = whole
        for _ in weights.shape[2:]:
            solve = jax.vmap(solve)
        return regression, solve(regression, self.y)

    def _solved(
        self, regression: Regression, question: Task, *data: PyTree
    ) -> tuple[Summary, PyTree]:
        regression.source.require_unchanged()
        column = iteration.VECTORS * self.budget.examples * self.budget.itemsize
        widths = 1, attempts.width(column * self.budget.columns, self.budget.limit), ALL

        def solve(budget: Budget) -> tuple[Summary, PyTree]:
            return attempts.solve(
                Task(_attempt, (self.method, budget, question)),
                (regression, self.y, data),
                widths,
                widens=self.widens,
                is_closed=regression.source.takes_operands(data),
            )

        return with_room_for_tiles(solve, self.budget)

    def _number(self, name: str) -> Array | None:
        return getattr(self.summary, name) if name in self.method._children else None

    def _is_known(self, regression: Regression) -> bool:
        is_free = self._pending is None and not compat.is_per_device()
        return is_free and not is_traced((regression, self))

    def _require_single(self) -> None:
        if len(self.y.shape) != 2:
            raise ValueError(
                "This posterior is a stack of several, as `vmap` returns. Map over it, as in "
                "`jax.vmap(lambda posterior: posterior.mean(x))(stack)`."
            )

    @staticmethod
    def _at_home(pending: _Pending) -> contextlib.AbstractContextManager[object]:
        """Under the transforms of `fit` and no further ones, so that the result can be kept."""
        return compat.in_trace(pending.trace) if compat.is_tracing() else contextlib.nullcontext()

    def _flatten(self) -> tuple[list[object], object]:
        static = tuple((name, getattr(self, name)) for name in self._STATIC)
        weights = self.weights
        return [self.y, self._summary, weights], (type(self), static)


def use(regression: Regression, solver: Solver, question: Task, *data: PyTree) -> PyTree:
    """The answer from a solver that is there. `vmap` over `data` takes a few values at a time."""
    if not compat.is_tracing():
        return question(regression, solver, *data)
    source = regression.source
    points = sum(each.size(source.axis) for each in data if isinstance(each, ExampleSet))
    needed = 4 * iteration.VECTORS * source.itemsize * points * source.count
    widths = 1, ALL, attempts.width(needed, source.options.memory_limit)
    task, is_closed = Task(_ask, (question,)), source.takes_operands(data)
    return attempts.use(task, (regression, solver, data), widths, is_closed)


def _ask(question: Task, regression: Regression, solver: Solver, data: tuple[PyTree]) -> PyTree:
    return question(regression, solver, *data)


def _attempt(
    method: type[Solver],
    budget: Budget,
    question: Task,
    wide: bool,
    repair: bool,
    regression: Regression,
    y: Precise,
    data: tuple[PyTree, ...],
) -> tuple[Summary, PyTree]:
    attempts.require_valid(regression.ridge, y)
    regression, budget = _in_precision(wide, regression, budget)
    solver = method.fit(regression, y, budget, repair)
    assert solver is not None
    numbers: list[Any] = [getattr(solver, name, None) for name in Summary._fields[1:]]
    answer = use(regression, solver, question, *data) if data else question(regression, solver)
    return Summary(jnp.bool_(wide), *numbers), jax.tree.map(_checked, answer)


def _checked(result: Array) -> Array:
    """An entry that overflowed is NaN and is reported, and the others are kept."""
    lost = ~jnp.isfinite(result)
    message = f"The result has non-finite entries: {{}} of them. {ridge.FINITE_KERNEL}"
    reports.report(lost.any(), message, lost.sum())
    return result * jnp.where(lost, np.nan, 1) if result.dtype.kind == "f" else result


def _in_precision(wide: bool, regression: Regression, budget: Budget) -> tuple[Regression, Budget]:
    if not wide:
        return regression, budget
    return regression.with_source(regression.source.replace(wide=True)), budget._replace(itemsize=8)


def _nothing(regression: Regression, solver: Solver) -> None:
    return None


def _solver(regression: Regression, solver: Solver) -> Solver:
    return solver


def _weights(as_double: bool, regression: Regression, solver: Solver) -> Precise:
    weights = solver.weights
    if isinstance(weights, Double) or not as_double:
        return weights
    return Double(weights, jnp.zeros_like(weights))


def _mean(wide: bool, regression: Regression, weights: Precise, test: ExampleSet) -> Array:
    source, name = regression.source, regression.kernel
    source = source.replace(wide=True) if wide else source
    return regression.prediction(
        source.run(lambda w: source.products((name,), test, w)[name], weights)
    )


def _mean_in(regression: Regression, widened: Array, weights: Precise, test: ExampleSet) -> Array:
    wide, narrow = (Task(_mean, (flag,)) for flag in (True, False))
    return lax.cond(
        widened, lambda: wide(regression, weights, test), lambda: narrow(regression, weights, test)
    )
