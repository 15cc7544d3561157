"""Solving under a transform as it is done outside one, for one mapped value at a time.

An eager solve looks at its result, and starts again in float64 or with more jitter. A traced one
notes that in a `Ledger`, and each further attempt is a part of the program that runs only if asked.
"""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import accuracy, compat
from ntkbatch._core.types import PyTree
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.numerics.precision import Precise
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.tracing import in_turn, ledger, reports
from ntkbatch._predict.tracing.in_turn import ALL
from ntkbatch._predict.tracing.ledger import Report

_SHARE, _MOST_SHARED_BYTES = 1 / 16, 2**26
"""What the values that share one factorization may take, of the limit and at most."""


@dataclasses.dataclass(frozen=True)
class Task:
    """A `functools.partial` that equals any other with the same function and arguments."""

    function: Callable[..., Any]
    static: tuple[Hashable, ...] = ()

    def __call__(self, *args: object) -> Any:
        return self.function(*self.static, *args)

    def given(self, *static: Hashable) -> "Task":
        return Task(self.function, (*self.static, *static))


class _Outcome(NamedTuple):
    results: PyTree
    reports: list[Report]
    again: Array | None
    """Whether another attempt is needed. None if it never is."""


def width(value_bytes: float, limit: int | None) -> int:
    """How many labels or test sets to take at once, if each needs so much."""
    room = min(_SHARE * (limit or np.inf), _MOST_SHARED_BYTES)
    return max(int(room / max(value_bytes, 1)), 1)


def solve(
    task: Task, args: tuple[PyTree, ...], widths: Sequence[int], *, widens: bool, is_closed: bool
) -> PyTree:
    """`task(wide, repair, *args)`, from the first attempt that is sound. NaN if it fails.

    If it `widens`, the first is not to `repair`, and the others are `wide`. `widths` and
    `is_closed` are as for `in_turn.call`.
    """
    is_closed = is_closed and _is_plain(args)
    climb = Task(_climb, (task.given(widens, True), tuple(widths), accuracy.can_retry.get()))
    if not widens:
        return _told(in_turn.call(climb, args, widths, is_closed), args)
    once = Task(_once, (task.given(False, False), accuracy.can_retry.get()))
    first = in_turn.call(once, args, widths, is_closed)
    second = in_turn.call(climb, args, widths, is_closed, when=first.again)
    told = first.reports + [report.only_if(first.again) for report in second.reports]
    return _told(_Outcome(_either(first.again, second.results, first.results), told, None), args)


def use(task: Task, args: tuple[PyTree, ...], widths: Sequence[int], is_closed: bool) -> PyTree:
    """`task(*args)`, which works with what has been solved. Outside a transform, just that."""
    if not compat.is_tracing():
        return task(*args)
    once = Task(_once, (task, accuracy.can_retry.get()))
    return _told(in_turn.call(once, args, widths, is_closed and _is_plain(args)), ())


def require_valid(regularizer: Ridge, y: Precise) -> None:
    """Fails the attempt, for arguments that were reported when they were given."""
    found = ledger.current()
    assert found is not None
    found.fail_if(~jnp.isfinite(precision.rounded(y)).all())
    for variance in jax.tree.leaves(precision.all_rounded(regularizer)):
        found.fail_if(~jnp.all((variance >= 0) & (variance < np.inf)))


def _attempt(task: Task, step: Array | int, *args: PyTree) -> _Outcome:
    with ledger.opened(step, step == ledger.RETRIES) as found:
        results = task(*args)

    def spoilt(x: Array) -> Array:  # A product, so that derivatives are NaN too.
        is_float = jnp.issubdtype(jnp.result_type(x), jnp.floating)
        return x * jnp.where(found.failed, np.nan, 1) if is_float else x

    again = found.again if found.may_retry else None
    return _Outcome(jax.tree.map(spoilt, results), found.reports, again)


def _once(task: Task, _setting: Hashable, *args: PyTree) -> _Outcome:
    return _attempt(task, 0, *args)


def _climb(task: Task, widths: Sequence[int], _setting: Hashable, *args: PyTree) -> _Outcome:
    """One attempt with each jitter, until one is sound. A `while` would have no reverse mode."""
    steps = jnp.arange(ledger.RETRIES + 1, dtype=np.int32)
    attempt = in_turn.Staged(Task(_attempt, (task,)), (steps[0], *args), (ALL, *widths))
    start = attempt.zeros()
    if start.again is None:
        return attempt(steps[0], *args)

    def retry(last: _Outcome, step: Array) -> tuple[_Outcome, None]:
        assert last.again is not None
        return _either(last.again, attempt(step, *args, when=last.again), last), None

    return lax.scan(retry, compat.vary_together(start._replace(again=~start.again), args), steps)[0]


def _either(condition: Array, first: PyTree, second: PyTree) -> PyTree:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)


def _told(outcome: _Outcome, args: PyTree) -> PyTree:
    """The results, after their reports. These name the hyperparameters among `args`."""
    named = {
        id(leaf): (path[-1].name, leaf)
        for path, leaf in jax.tree_util.tree_leaves_with_path(args)
        if isinstance(leaf, jax.core.Tracer) and not leaf.ndim and hasattr(path[-1], "name")
    }
    reports.tell(outcome.reports, list(named.values()))
    return outcome.results


def _is_plain(tree: PyTree) -> bool:
    """Whether JAX can take every leaf as it is, but for rounding."""

    def is_plain(leaf: object) -> bool:
        if type(leaf) is np.ndarray or isinstance(leaf, np.generic):
            kept = jax.dtypes.canonicalize_dtype(leaf.dtype) == leaf.dtype
            return leaf.dtype.isnative and (kept or leaf.dtype.kind == "f")
        return isinstance(leaf, Array | float)

    return all(map(is_plain, jax.tree.leaves(tree)))
