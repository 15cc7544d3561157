"""A training set's labels, and the decompositions of its kernels, each made when first needed."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._core import arrays, compat
from ntkbatch._core.types import PyTree, Scalar, Shape
from ntkbatch._predict import attempts, ridge, room
from ntkbatch._predict.attempts import Task
from ntkbatch._predict.linalg import factor, spectrum
from ntkbatch._predict.linalg.factor import Factor
from ntkbatch._predict.linalg.spectrum import Spectrum
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.numerics.precision import Precise
from ntkbatch._predict.outputs import Outputs, kernel_matrix
from ntkbatch._predict.ridge import Ridge
from ntkbatch._predict.tracing import ledger, reports
from ntkbatch._predict.tracing.in_turn import ALL

USE_FIT = "`ntkbatch.predict.fit` solves within a memory limit, for the end of training."
_LABEL_BYTES = 64
"""For each entry of the labels, while they are solved for."""

Decomposition: TypeAlias = Factor | Spectrum
_Made = TypeVar("_Made", bound=Decomposition | None)


class Clock(NamedTuple):
    """Training times, as the τ of exp(-K τ)."""

    times: Array | np.ndarray
    """A vector."""
    shape: Shape
    is_end: bool = False
    """Whether it stands for t=None, for which a Cholesky factor is enough."""

    @classmethod
    def of(cls, t: object, learning_rate: Scalar = 1.0, steps: float = 1.0) -> "Clock":
        """τ = t `learning_rate` / `steps`."""
        if t is None:
            return cls(np.array([np.inf], np.float32), (), True)
        with reports.now_if_known((t, learning_rate)):
            given = jnp.array(arrays.as_data(t, "t"), float)
            reports.require_range(
                given, "t", lambda t: t >= 0, "None, or times that are not negative"
            )
            endless = jnp.isinf(given)  # Kept apart, as 0 times infinity would spoil a derivative.
            finite = jnp.where(endless, 0, given) * (learning_rate / steps)
            times = jnp.where(endless, jnp.inf, finite)
            if arrays.is_traced(times):  # Nothing was raised.
                times = jnp.where((given >= 0) & (learning_rate > 0), times, jnp.nan)
            return cls(times.ravel(), given.shape)

    def shaped(self, rows: Array) -> Array:
        """An array with a row for each time, with the axes of `t` in their place."""
        return rows.reshape((*self.shape, *rows.shape[1:]))


class Training:
    """Its methods name the `argument` that a kernel came from, in their errors."""

    def __init__(
        self, y: object, trace_axes: int | Iterable[int], regularizer: Ridge, name: str = "y_train"
    ) -> None:
        with reports.now_if_known(y):
            labels = precision.as_floats(y, name)
            self.outputs = Outputs.of(labels.shape, trace_axes, name)
            reports.require_finite(labels, f"`{name}`")
            self.y = self.outputs.matrix(labels)
        self.regularizer = regularizer
        self._decompositions: dict[tuple[str | None, bool], Any] = {}

    @classmethod
    def per_example(cls, y: object, diag_reg: object, absolute: bool, noise: object) -> "Training":
        """For a kernel of shape (n, n), whatever the shape of one label."""
        with reports.now_if_known(y):
            labels = precision.as_floats(y, "y")
        regularizer = Ridge.checked(diag_reg, absolute, noise, (*labels.shape, 0)[0])
        return cls(labels, range(1, len(labels.shape)), regularizer, "y")

    @classmethod
    def of(cls, outputs: Outputs, y: Precise, regularizer: Ridge) -> "Training":
        """From the parts of another, unchecked."""
        training = object.__new__(cls)
        training.outputs, training.y, training.regularizer = outputs, y, regularizer
        training._decompositions = {}
        return training

    @property
    def labels(self) -> Array:
        return self.outputs.array(precision.rounded(self.y))

    def arguments(self) -> dict[str, object]:
        """What a predictor was given for it."""
        return {
            "y_train": jax.tree.map(self.outputs.array, self.y),
            "trace_axes": self.outputs.traced,
            "diag_reg": self.regularizer.diag_reg,
            "diag_reg_absolute_scale": self.regularizer.absolute,
        }

    def unflattened(self, matrix: Precise) -> Precise:
        """The inverse of `square`."""
        return jax.tree.map(self.outputs.covariance, matrix)

    def clock(self, t: object, learning_rate: Scalar) -> Clock:
        """The loss is half the mean over all entries of the labels, which slows time."""
        return Clock.of(t, learning_rate, math.prod(self.outputs.shape))

    def square(self, kernel: object, argument: str) -> Precise:
        """A kernel of the training set with itself, as a matrix."""
        with reports.now_if_known(kernel):
            floats = precision.as_floats(kernel, argument)
            self.outputs.check_square(floats.shape, f"`{argument}`")
            return kernel_matrix(floats)

    def cross(self, kernel: object, argument: str) -> tuple[Precise, Outputs]:
        """A test-train kernel as a matrix, and the form of the outputs on that test set."""
        floats = precision.as_floats(kernel, argument)
        outputs = self.outputs.tested_by(floats.shape, f"`{argument}`")
        reports.require_finite(floats, f"`{argument}`", ridge.FINITE_KERNEL)
        return kernel_matrix(floats), outputs

    def is_traced_with(self, kernel: PyTree) -> bool:
        """Whether a decomposition is a part of the caller's program, and not made now and kept."""
        return compat.is_per_device() or arrays.is_traced((kernel, self.y, self.regularizer))

    def label_width(self, limit: int | None = None) -> int:
        """How many sets of labels `vmap` may solve for at once."""
        return attempts.width(_LABEL_BYTES * math.prod(self.outputs.shape), limit)

    def answer(
        self, question: Task, name: str, kernel: Precise, clock: Clock, *data: PyTree
    ) -> PyTree:
        """`question(decomposition, times, y, *data)`. `vmap` decomposes one kernel at a time."""
        if not self.is_traced_with(kernel):
            return question(self.decomposed(name, kernel, clock), clock.times, self.y, *data)
        return attempts.solve(
            Task(_attempt, (question, self.outputs, clock.is_end)),
            (kernel, self.regularizer, self.y, clock.times, data),
            (1, 1, self.label_width(), ALL, ALL),
            widens=False,
            is_closed=True,
        )

    def decomposed(
        self, name: str, kernel: Precise, clock: Clock, repair: bool = True, lean: bool = False
    ) -> Decomposition | None:
        """A `Factor` for the end of training, or else a `Spectrum`.

        Unless `repair`, None if the kernel's precision is not enough. A traced attempt is given up
        instead. A factor is `lean` if asked, or if free memory is short.
        """
        itemsize = sum(part.dtype.itemsize for part in jax.tree.leaves(kernel))
        self.require_room(clock, itemsize, name)
        data, key = (kernel, self.y, self.regularizer), (name, clock.is_end)
        if clock.is_end:
            lean |= not room.has_room(factor.peak_bytes(self.outputs.side, itemsize, False))
            return self._once(key, data, lambda: factor.factorize(*data, repair, lean))
        eigen = self._once(key, data, lambda: spectrum.decompose(*data))
        with reports.now_if_known((eigen, clock)):
            jitter, doubt = eigen.risks(jnp.asarray(clock.times))
            is_short = (jitter > 0) | (doubt > ridge.DOUBT_WORTH_FLOAT64)
            if not repair and (found := ledger.current()) is not None:
                found.retry_unless(~is_short)
            elif not repair and not arrays.is_traced(is_short) and is_short:
                return None
            ridge.report_jitter(jitter)
            ridge.report_doubt(doubt)
        return eigen

    def peak_bytes(self, clock: Clock, itemsize: int) -> int:
        if clock.is_end:
            return factor.peak_bytes(self.outputs.side, itemsize, lean=True)
        return spectrum.peak_bytes(self.outputs.side, itemsize)

    def require_room(self, clock: Clock, itemsize: int, name: str | None = None) -> None:
        """For a decomposition, and unless the kernel `name` is there already, for its kernel."""
        if (name, clock.is_end) not in self._decompositions:
            side = self.outputs.side
            needed = self.peak_bytes(clock, itemsize) - (side**2 * itemsize if name else 0)
            room.require_room(needed, f"Solving with a {side:,} x {side:,} kernel", USE_FIT)

    def forget(self) -> None:
        self._decompositions.clear()

    def _once(self, key: tuple[str, bool], data: object, make: Callable[[], _Made]) -> _Made:
        if key in self._decompositions:
            return self._decompositions[key]
        with reports.now_if_known(data):
            made = make()
        if made is not None and not arrays.is_traced(made):
            self._decompositions[key] = made
        return made


def _attempt(
    question: Task,
    outputs: Outputs,
    is_end: bool,
    wide: bool,
    repair: bool,
    kernel: Precise,
    regularizer: Ridge,
    y: Precise,
    times: Array,
    data: tuple[PyTree, ...],
) -> PyTree:
    attempts.require_valid(regularizer, y)
    clock = Clock(times, times.shape, is_end)
    return question(
        Training.of(outputs, y, regularizer).decomposed("", kernel, clock), times, y, *data
    )
