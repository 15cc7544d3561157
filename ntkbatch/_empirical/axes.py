"""What becomes of each axis of an output: it is traced, kept once, or kept for each set."""

import dataclasses
import math
import operator
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from ntkbatch._core.types import Shape


def checked(name: str, axes: Any) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, axes if np.ndim(axes) else (axes,)))
    except TypeError:
        raise TypeError(
            f"`{name}` must be an integer or a sequence of integers, not {axes!r}. For none, "
            "pass ()."
        ) from None


@dataclasses.dataclass(frozen=True)
class Axes:
    """The axes of one output, sorted into four groups.

    The methods see an output as (diagonal, free, traced, examples), each group flattened, and
    give sums of shape (diagonal, free of x1, examples of x1, free of x2, examples of x2). Where no
    axis is singled out for the examples, there is one example and the batch is among the rest.
    """

    shapes: tuple[Shape, Shape]
    diagonal: tuple[int, ...]
    traced: tuple[int, ...]
    example: int | None = None

    @classmethod
    def of(cls, shapes: tuple[Shape, Shape], trace_axes: Shape, diagonal_axes: Shape) -> Self:
        rank = len(shapes[0])
        if len(shapes[1]) != rank:
            raise ValueError(
                f"An output has shape {shapes[0]} for x1 but {shapes[1]} for x2. Both need the "
                "same number of axes."
            )
        groups = []
        for name, axes in (("diagonal_axes", diagonal_axes), ("trace_axes", trace_axes)):
            if not all(-rank <= axis < rank for axis in axes):
                raise ValueError(f"{name}={axes} is out of range for an output of {shapes[0]}.")
            groups.append(tuple(sorted({axis % rank for axis in axes})))
            if any(shapes[0][axis] != shapes[1][axis] for axis in axes):
                raise ValueError(
                    f"{name}={axes} pairs entries of outputs of shapes {shapes[0]} and "
                    f"{shapes[1]}, which differ there. For all entries, pass {name}=()."
                )
        if set(groups[0]) & set(groups[1]):
            raise ValueError(
                f"trace_axes={trace_axes} and diagonal_axes={diagonal_axes} share an axis of an "
                f"output of {shapes[0]}. To keep its diagonal, pass trace_axes=()."
            )
        return cls(shapes, groups[0], groups[1])

    def is_paired(self, axis: int | None) -> bool:
        return axis in self.diagonal or axis in self.traced

    def with_example(self, axis: int | None) -> Self:
        usable = axis is not None and axis < len(self.shapes[0]) and not self.is_paired(axis)
        return dataclasses.replace(self, example=axis if usable else None)

    @property
    def free(self) -> tuple[int, ...]:
        every = range(len(self.shapes[0]))
        return tuple(axis for axis in every if not self.is_paired(axis) and axis != self.example)

    @property
    def _examples(self) -> tuple[int, ...]:
        return () if self.example is None else (self.example,)

    def sizes(self, side: int) -> Shape:
        """The sizes of (diagonal, free, traced, examples) for x1 or x2."""
        groups = self.diagonal, self.free, self.traced, self._examples
        return tuple(math.prod(self.shapes[side][axis] for axis in group) for group in groups)

    @property
    def sum_shape(self) -> Shape:
        (diagonal, free1, _, n1), (_, free2, _, n2) = self.sizes(0), self.sizes(1)
        return diagonal, free1, n1, free2, n2

    def grouped(self, output: Array, side: int) -> Array:
        order = (*self.diagonal, *self.free, *self.traced, *self._examples)
        return output.transpose(order).reshape(self.sizes(side))

    def basis(self, side: int, picks: tuple[Array, ...], dtype: np.dtype) -> Array:
        """Unit cotangents for the picked diagonal, free and traced entries, for one example each.

        They lie along a leading axis, and have length 1 along the examples. A pick that is out of
        range gives zeros.
        """
        shape, rest = self.shapes[side], (*self.diagonal, *self.free, *self.traced)
        d, f, t = (
            pick[:, None] == jnp.arange(size)[None]
            for pick, size in zip(picks, self.sizes(side), strict=False)
        )
        units = d[:, None, None, :, None, None] & f[None, :, None, None, :, None]
        units &= t[None, None, :, None, None, :]
        order = (*rest, *self._examples)
        lengths = [shape[axis] if axis in rest else 1 for axis in order]
        units = units.reshape(math.prod(units.shape[:3]), *lengths).astype(dtype)
        return units.transpose(0, *(1 + order.index(axis) for axis in range(len(shape))))

    def kernel(self, total: Array) -> Array:
        """A sum as users see it: axes in the output's order, with the two sets' side by side."""
        own = (*self.free, *self._examples)
        labels = [(axis, 0) for axis in self.diagonal]
        labels += [(axis, side) for side in (0, 1) for axis in own]
        total = total.reshape([self.shapes[side][axis] for axis, side in labels])
        mean = total / jnp.asarray(self.sizes(0)[2]).astype(total.dtype)
        return mean.transpose([labels.index(label) for label in sorted(labels)])
