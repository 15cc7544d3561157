"""What a traced attempt finds out, where an eager one would raise, warn or start again."""

import contextlib
import contextvars
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from ntkbatch._core import compat
from ntkbatch._core.node import Node

RETRIES = 3
"""How many jitters are tried, after none."""


class Report(Node):
    """A `message` with places for `values`, to be told if it is `due`."""

    _children = ("due", "values")
    due: ArrayLike
    values: Sequence[ArrayLike]
    message: str
    is_error: bool

    def __init__(
        self, due: ArrayLike, message: str, values: Sequence[ArrayLike], is_error: bool
    ) -> None:
        self._set(due=due, values=lax.stop_gradient(values), message=message, is_error=is_error)

    def only_if(self, condition: ArrayLike) -> "Report":
        return self._replace(due=jnp.logical_and(self.due, condition))


class Ledger:
    """Once the attempt has failed or been given up, nothing that follows counts."""

    def __init__(self, step: Array | int, is_last: ArrayLike) -> None:
        self.step = step
        """Which jitter to try, from 0 for none."""
        self.failed, self.again = jnp.bool_(False), jnp.bool_(False)
        self.may_retry = False
        self._is_last, self._trace = is_last, compat.current_trace()
        self._reports: list[Report] = []

    @property
    def reports(self) -> list[Report]:
        return [report.only_if(~self.again) for report in self._reports]

    def add(self, report: Report) -> None:
        self._reports.append(report.only_if(~self.failed))
        if report.is_error:
            self.fail_if(report.due)

    def fail_if(self, condition: ArrayLike) -> None:
        """The results are then NaN."""
        self.failed |= jnp.logical_and(condition, ~self.again)

    def retry_unless(self, is_sound: Array) -> None:
        """Gives way to the next attempt, in float64 or with more jitter, if there is one."""
        self.again |= ~(is_sound | self._is_last | self.failed)
        self.may_retry = True


_open = contextvars.ContextVar[Ledger | None]("ledger", default=None)


def current() -> Ledger | None:
    """That of the attempt being traced. What a loop or a call within it finds cannot enter."""
    ledger = _open.get()
    return ledger if ledger and ledger._trace is compat.current_trace() else None


@contextlib.contextmanager
def opened(step: Array | int, is_last: ArrayLike) -> Iterator[Ledger]:
    ledger = Ledger(step, is_last)
    token = _open.set(ledger)
    try:
        yield ledger
    finally:
        _open.reset(token)
