"""A progress bar that stays out of sight until a call has taken a few seconds."""

import importlib.util
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

QUIET_SECONDS = 2.0
_REPORTS = 200
Report = Callable[[Any, Any], None]
"""Called in a compiled loop with the step that is starting, and the number of steps."""


class Progress:
    """Counts finished tiles. `show` is True, False, or None for slow calls only."""

    def __init__(self, total: float, show: bool | None, unit: str = "tile") -> None:
        self._total, self._unit, self._show = total, unit, show
        self._done: float = 0
        self._started = time.monotonic()
        self._bar: Any = None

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
        waited = time.monotonic() - self._started
        slow = self._show is None and waited > QUIET_SECONDS and done < self._total
        if (self._show or slow) and jax.process_index() == 0:
            self._bar = _tqdm()(total=self._total, unit=self._unit, desc="ntkbatch", smoothing=0)
            self._bar.start_t -= waited  # So that the time left counts the work already done.
            self._bar.update(done)
            self._bar.refresh()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _tqdm() -> Any:
    """A notebook without widgets gets the text bar."""
    name = "tqdm.auto" if importlib.util.find_spec("ipywidgets") else "tqdm"
    return importlib.import_module(name).tqdm


def reporter(total: int, show: bool | None, speaks: Callable[[], Any]) -> Report:
    """Reports from inside a compiled loop, on the one device for which `speaks()` is true."""
    current: list[Progress] = []

    def on_host(step: Any, steps: Any) -> None:
        step, steps = int(np.asarray(step)), int(np.asarray(steps))
        if step == 0 or not current:
            for stale in current:
                stale.close()
            current[:] = [Progress(total, show)]
        if step < steps - 1:
            current[0].move_to(total * step // steps)
        else:
            current[0].move_to(total)
            current.pop().close()

    def report(step: Any, steps: Any) -> None:
        steps = jnp.asarray(steps, jnp.int32)
        due = (step % jnp.maximum(steps // _REPORTS, 1) == 0) | (step == steps - 1)
        lax.cond(due & speaks(), lambda: jax.debug.callback(on_host, step, steps), lambda: None)

    return report
