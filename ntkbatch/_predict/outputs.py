"""Labels, predictions and kernels as matrices, and back."""

import dataclasses
import math
import operator
from collections.abc import Iterable
from typing import Self, TypeVar

import jax
import numpy as np
from jax import Array

from ntkbatch._core.types import Shape
from ntkbatch._predict.numerics import host
from ntkbatch._predict.numerics.precision import Double, Precise

_Floats = TypeVar("_Floats", Array, Double, Precise)


@dataclasses.dataclass(frozen=True)
class Outputs:
    """How the axes of the labels divide into a matrix's rows, which a kernel pairs, and columns."""

    shape: Shape
    traced: tuple[int, ...]

    @classmethod
    def of(cls, shape: Shape, trace_axes: int | Iterable[int], name: str = "y_train") -> Self:
        if not shape or 0 in shape:
            raise ValueError(f"`{name}` needs a label for each example, but has shape {shape}.")
        axes = [operator.index(axis) for axis in np.atleast_1d(np.asarray(trace_axes, object))]
        if not all(-len(shape) <= axis < len(shape) for axis in axes):
            raise ValueError(f"trace_axes={trace_axes} are not axes of `{name}`, of shape {shape}.")
        # The only axis of a vector counts the examples.
        traced = sorted({axis % len(shape) for axis in axes}) if len(shape) > 1 else ()
        return cls(tuple(shape), tuple(traced))

    @property
    def _kept(self) -> tuple[int, ...]:
        return tuple(axis for axis in range(len(self.shape)) if axis not in self.traced)

    @property
    def example_axis(self) -> int:
        return self._kept[0]

    @property
    def rows(self) -> Shape:
        return tuple(self.shape[axis] for axis in self._kept)

    @property
    def columns(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.traced)

    @property
    def side(self) -> int:
        return math.prod(self.rows)

    @property
    def kernel_shape(self) -> Shape:
        """That of a kernel that pairs these outputs with themselves."""
        return tuple(n for n in self.rows for _ in range(2))

    def with_rows(self, rows: Shape) -> "Outputs":
        sizes = dict(zip(self._kept, rows, strict=True))
        return Outputs(tuple(sizes.get(i, n) for i, n in enumerate(self.shape)), self.traced)

    def tested_by(self, shape: Shape, name: str) -> "Outputs":
        """The outputs on the test set of a test-train kernel of this shape."""
        if tuple(shape[1::2]) != self.rows or len(shape) % 2:
            self._refuse(shape, name)
        return self.with_rows(tuple(shape[::2]))

    def check_square(self, shape: Shape, name: str) -> None:
        if tuple(shape) != self.kernel_shape:
            self._refuse(shape, name)

    def _refuse(self, shape: Shape, name: str) -> None:
        raise ValueError(
            f"{name} has shape {tuple(shape)}, which doesn't suit labels of shape {self.shape} "
            f"with trace_axes={self.traced}: its second, fourth, ... axes should have the lengths "
            f"{self.rows}. Give one label for each example, and list in `trace_axes` the axes of "
            "the labels that the kernel lacks."
        )

    def matrix(self, y: _Floats) -> _Floats:
        """An array that broadcasts to `shape`, as (side, columns)."""

        def flat(y: Array) -> Array:
            y = host.namespace(y).broadcast_to(y, self.shape).transpose(self._kept + self.traced)
            return y.reshape(self.side, math.prod(self.columns))

        return jax.tree.map(lambda part: host.applied(flat, part), y)

    def array(self, matrix: Array) -> Array:
        """The inverse of `matrix`, which keeps leading axes."""
        lead = matrix.ndim - 2
        order = lead + np.argsort(self._kept + self.traced)
        shape = *matrix.shape[:lead], *self.rows, *self.columns
        axes = *range(lead), *order.tolist()
        return host.applied(lambda matrix: matrix.reshape(shape).transpose(axes), matrix)

    def covariance(self, matrix: Array) -> Array:
        """A (side, side) matrix with the axes of a kernel, after any leading ones."""
        lead, count = matrix.ndim - 2, len(self.rows)
        order = [lead + axis + second for axis in range(count) for second in (0, count)]
        matrix = matrix.reshape((*matrix.shape[:lead], *self.rows, *self.rows))
        return matrix.transpose((*range(lead), *order))


def kernel_matrix(kernel: _Floats) -> _Floats:
    """A kernel of shape (n1, n2, a1, a2, ...) as (n1 a1 ..., n2 a2 ...)."""

    def flat(k: Array) -> Array:
        if k.ndim == 2:  # Without a copy.
            return k
        order = *range(0, k.ndim, 2), *range(1, k.ndim, 2)
        return k.transpose(order).reshape(math.prod(k.shape[::2]), math.prod(k.shape[1::2]))

    return jax.tree.map(flat, kernel)
