"""A training set's labels, and the decompositions of its kernels, each made when first needed."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._core import arrays
from ntkbatch._core.types import Scalar, Shape
from ntkbatch._predict import precision, reports, ridge
from ntkbatch._predict.linalg import factor, spectrum
from ntkbatch._predict.linalg.factor import Factor
from ntkbatch._predict.linalg.spectrum import Spectrum
from ntkbatch._predict.outputs import Outputs, kernel_matrix
from ntkbatch._predict.precision import Precise
from ntkbatch._predict.ridge import Ridge

USE_FIT = "`ntkbatch.predict.fit` solves within a memory limit, for the end of training."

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
            return cls(jnp.where(endless, jnp.inf, finite).ravel(), given.shape)

    def shaped(self, rows: Array) -> Array:
        """An array with a row for each time, with the axes of `t` in their place."""
        return rows.reshape((*self.shape, *rows.shape[1:]))


def field(kernels: object, name: str, argument: str) -> object:
    """A kernel from anything with `nngp` or `ntk`. A bare array serves for either."""
    if not any(hasattr(kernels, known) for known in ("nngp", "ntk")):
        return kernels
    if getattr(kernels, name, None) is None:
        raise AttributeError(f"`{argument}` has no `{name}`. Compute it with get=('nngp', 'ntk').")
    return getattr(kernels, name)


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

    def decomposed(
        self, name: str, kernel: Precise, clock: Clock, repair: bool = True
    ) -> Decomposition | None:
        """A `Factor` for the end of training, or else a `Spectrum`.

        Unless `repair`, None if the kernel's precision is not enough.
        """
        itemsize = sum(part.dtype.itemsize for part in jax.tree.leaves(kernel))
        self.require_room(clock, itemsize, name)
        data, key = (kernel, self.y, self.regularizer), (name, clock.is_end)
        if clock.is_end:
            lean = not reports.has_room(factor.peak_bytes(self.outputs.side, itemsize, False))
            return self._once(key, data, lambda: factor.factorize(*data, repair, lean))
        eigen = self._once(key, data, lambda: spectrum.decompose(*data))
        with reports.now_if_known((eigen, clock)):
            jitter, doubt = eigen.risks(jnp.asarray(clock.times))
            may_refuse = not repair and not reports.is_traced((jitter, doubt))
            if may_refuse and (jitter > 0 or doubt > ridge.DOUBT_WORTH_FLOAT64):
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
            reports.require_room(needed, f"Solving with a {side:,} x {side:,} kernel", USE_FIT)

    def forget(self) -> None:
        self._decompositions.clear()

    def _once(self, key: tuple[str, bool], data: object, make: Callable[[], _Made]) -> _Made:
        if key in self._decompositions:
            return self._decompositions[key]
        with reports.now_if_known(data):
            made = make()
        if made is not None and not reports.is_traced(made):
            self._decompositions[key] = made
        return made
