"""A progress bar that stays out of sight until a call has taken a few seconds.

In a log, where a bar cannot be redrawn, it is a rare line instead.
"""

import importlib.util
import sys
import time
from collections.abc import Callable
from types import TracebackType
from typing import TYPE_CHECKING, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

if TYPE_CHECKING:
    from tqdm import tqdm

QUIET_SECONDS = 2.0
LOG_SECONDS = 60.0
"""The least time between two lines of a log. It grows to a fifth of the time spent."""
_REPORTS = 200
Report = Callable[[jax.Array, ArrayLike], None]
"""Called in a compiled loop with the step that is starting, and the number of steps."""


class Progress:
    """Counts finished tiles. `show` is True, False, or None for slow calls only."""

    def __init__(self, total: float, show: bool | None, unit: str = "tile") -> None:
        self._total, self._unit, self._show = total, unit, show
        self._done: float = 0
        self._started = time.monotonic()
        self._bar: tqdm | None = None
        self._last_line: tuple[float, float] | None = None  # Its time and its count.

    def __enter__(self) -> Self:
        self.move_to(0)
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

    def advance(self, count: float = 1) -> None:
        self.move_to(self._done + count)

    def move_to(self, done: float) -> None:
        self._done = done
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
            return
        if self._show is False or jax.process_index() != 0:
            return
        waited = time.monotonic() - self._started
        if not _is_watched():
            last = self._last_line[0] if self._last_line else 0
            is_due = waited - last > max(LOG_SECONDS, last / 5)
            if is_due or (self._show and self._last_line is None):
                self._print_line()
        elif self._show or (waited > QUIET_SECONDS and done < self._total):
            self._bar = _tqdm()(total=self._total, unit=self._unit, desc="ntkbatch", smoothing=0)
            self._bar.start_t -= waited  # So that the time left counts the work already done.
            self._bar.update(done)
            self._bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        elif self._last_line is not None and self._last_line[1] != self._done:
            self._print_line()

    def _print_line(self) -> None:
        waited = time.monotonic() - self._started
        line = _tqdm().format_meter(self._done, self._total, waited, 0, "ntkbatch", unit=self._unit)
        print(line, file=sys.stderr, flush=True)
        self._last_line = waited, self._done


def _is_watched() -> bool:
    """Whether standard error is a terminal or a notebook's cell."""
    in_notebook = type(sys.stderr).__module__.startswith(("ipykernel", "google.colab", "marimo"))
    return in_notebook or (hasattr(sys.stderr, "isatty") and sys.stderr.isatty())


def _tqdm() -> "type[tqdm]":
    """A notebook without widgets gets the text bar."""
    name = "tqdm.auto" if importlib.util.find_spec("ipywidgets") else "tqdm"
    return importlib.import_module(name).tqdm


def reporter(total: int, show: bool | None) -> Report:
    """Reports from inside a compiled loop. On a mesh, one device alone should call it."""
    current: list[Progress] = []

    def on_host(*counts: ArrayLike) -> None:
        step, steps = (int(np.asarray(count)) for count in counts)
        if step == 0 or not current:
            for stale in current:
                stale.close()
            current[:] = [Progress(total, show)]
        if step < steps - 1:
            current[0].move_to(total * step // steps)
        else:
            current[0].move_to(total)
            current.pop().close()

    def report(step: jax.Array, steps: ArrayLike) -> None:
        steps = jnp.asarray(steps, jnp.int32)
        due = (step % jnp.maximum(steps // _REPORTS, 1) == 0) | (step == steps - 1)
        lax.cond(due, lambda: jax.debug.callback(on_host, step, steps), lambda: None)

    return report
