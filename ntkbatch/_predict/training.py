"""A training set's labels, and the solvers of its kernels, each made when it is first needed."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._predict import precision, reports, ridge
from ntkbatch._predict.outputs import Outputs, kernel_matrix
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.solvers import cholesky, spectrum

USE_FIT = "`ntkbatch.predict.fit` solves within a memory limit, for the end of training."


class Clock(NamedTuple):
    """Training times, as the τ of exp(-K τ)."""

    times: Any
    """A vector, or None for the end of training."""
    shape: tuple[int, ...]

    @classmethod
    def of(cls, t: Any, learning_rate: Any = 1.0, steps: float = 1.0) -> "Clock":
        """τ = t `learning_rate` / `steps`."""
        if t is None:
            return cls(None, ())
        t = t if reports.is_traced(t) else np.asarray(t, float)
        with reports.now_if_known((t, learning_rate)):
            t = jnp.asarray(t, float)
            reports.require_range(t, "t", lambda t: t >= 0, "None, or times that are not negative")
            endless = jnp.isinf(t)  # Kept apart, since 0 times infinity would spoil a derivative.
            times = jnp.where(endless, jnp.inf, jnp.where(endless, 0, t) * (learning_rate / steps))
            return cls(times.ravel(), t.shape)

    def shaped(self, rows: Any) -> Any:
        """An array with a row for each time, with the axes of `t` in their place."""
        return rows.reshape((*self.shape, *rows.shape[1:]))


def checked_rate(learning_rate: Any) -> Any:
    wanted = "positive and finite"
    reports.require_range(learning_rate, "learning_rate", lambda x: (x > 0) & (x < np.inf), wanted)
    return learning_rate


def field(kernels: Any, name: str, who: str) -> Any:
    """A kernel from anything with `nngp` or `ntk`. A bare array serves for either."""
    if not any(hasattr(kernels, known) for known in ("nngp", "ntk")):
        return kernels
    if getattr(kernels, name, None) is None:
        raise AttributeError(f"{who} has no `{name}`. Compute it with get=('nngp', 'ntk').")
    return getattr(kernels, name)


class Training:
    def __init__(self, y: Any, trace_axes: Any, regularizer: Ridge, name: str = "y_train") -> None:
        with reports.now_if_known(y):
            y = precision.held(y)
            self.outputs = Outputs.of(y.shape, trace_axes, name)
            reports.require_finite(y, f"`{name}`")
            self.y = self.outputs.matrix(y)
        self.regularizer = regularizer
        self._kept: dict[Hashable, Any] = {}

    @classmethod
    def per_example(cls, y: Any, diag_reg: Any, absolute: bool, noise: Any) -> "Training":
        """For a kernel of shape (n, n), whatever the shape of one label."""
        with reports.now_if_known(y):
            y = precision.held(y)
        regularizer = Ridge(diag_reg, absolute, noise, y.shape[0] if y.shape else 0)
        return cls(y, range(1, len(y.shape)), regularizer, "y")

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_kept": {}}

    @property
    def labels(self) -> Any:
        return self.outputs.array(precision.rounded(self.y))

    def clock(self, t: Any, learning_rate: Any) -> Clock:
        """The loss is half the mean over all entries of the labels, which slows time."""
        return Clock.of(t, learning_rate, math.prod(self.outputs.shape))

    def square(self, kernel: Any, who: str) -> Any:
        """A kernel of the training set with itself, as a matrix."""
        with reports.now_if_known(kernel):
            kernel = precision.held(kernel)
            self.outputs.check_square(kernel.shape, who)
            return kernel_matrix(kernel)

    def cross(self, kernel: Any, who: str) -> tuple[Any, Outputs]:
        """A test-train kernel as a matrix, and the form of the outputs on that test set."""
        kernel = precision.held(kernel)
        outputs = self.outputs.tested_by(kernel.shape, who)
        reports.require_finite(kernel, who, ridge.FINITE_KERNEL)
        return kernel_matrix(kernel), outputs

    def solver(self, name: str, kernel: Any, clock: Clock, repair: bool = True) -> Any:
        """A `Factor` for the end of training, or else a `Spectrum`.

        Unless `repair`, None if the kernel's precision is not enough.
        """
        itemsize = sum(part.dtype.itemsize for part in jax.tree.leaves(kernel))
        self.require_room(clock, itemsize, name)
        data = kernel, self.y, self.regularizer
        if clock.times is None:
            side = self.outputs.side
            lean = not reports.has_room(cholesky.peak_bytes(side, itemsize, False))
            return self._once((name, True), data, lambda: cholesky.factorize(*data, repair, lean))
        found = self._once((name, False), data, lambda: spectrum.decompose(*data))
        with reports.now_if_known((found, clock)):
            jitter, doubt = found.risks(clock.times)
            may_refuse = not repair and not reports.is_traced((jitter, doubt))
            if may_refuse and (jitter > 0 or doubt > ridge.DOUBT_WORTH_FLOAT64):
                return None
            ridge.report_jitter(jitter)
            ridge.report_doubt(doubt)
        return found

    def solver_bytes(self, clock: Clock, itemsize: int) -> int:
        if clock.times is None:
            return cholesky.peak_bytes(self.outputs.side, itemsize, lean=True)
        return spectrum.peak_bytes(self.outputs.side, itemsize)

    def require_room(self, clock: Clock, itemsize: int, name: str | None = None) -> None:
        """For a solver, and unless the kernel `name` is there already, for its kernel."""
        if (name, clock.times is None) not in self._kept:
            side = self.outputs.side
            needed = self.solver_bytes(clock, itemsize) - (side**2 * itemsize if name else 0)
            reports.require_room(needed, f"Solving with a {side:,} x {side:,} kernel", USE_FIT)

    def forget(self) -> None:
        self._kept.clear()

    def _once(self, key: Hashable, data: Any, make: Callable[[], Any]) -> Any:
        if key in self._kept:
            return self._kept[key]
        with reports.now_if_known(data):
            made = make()
        if made is not None and not reports.is_traced(made):
            self._kept[key] = made
        return made
