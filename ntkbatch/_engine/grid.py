"""The points of a sweep or a search, and the network at each."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from ntkbatch._core import arrays
from ntkbatch._core.types import Shape
from ntkbatch._engine.family import AnyKernelFn
from ntkbatch._engine.jobs import transfer

Point: TypeAlias = dict[str, object]
GridLike: TypeAlias = Mapping[str, Iterable[object]] | Iterable[Mapping[str, object]]
_EXAMPLE = '{"W_std": [1.0, 1.5]}'


@dataclasses.dataclass(frozen=True)
class Grid:
    points: list[Point]
    """In the order of a C array of `shape`."""
    product_of: dict[str, list[object]] | None
    """The values of each keyword, or None for points that were listed."""

    @classmethod
    def checked(cls, grid: GridLike) -> Self:
        if isinstance(grid, Mapping) and grid:
            axes = {name: _values(name, values) for name, values in grid.items()}
            rows = itertools.product(*axes.values())
            return cls([dict(zip(axes, row, strict=True)) for row in rows], axes)
        points: list[Any] = list(grid) if np.iterable(grid) else []
        if not points or not all(isinstance(point, Mapping) for point in points):
            raise TypeError(
                f"`grid` must map keywords to their values, as in {_EXAMPLE}, or list its points, "
                'as in [{"W_std": 1.0}, {"W_std": 1.5}]. For the rows of a data frame, pass '
                '`frame.to_dict("records")`.'
            )
        if odd := [point for point in points if point.keys() != points[0].keys()]:
            raise ValueError(
                f"Every point of `grid` needs the same keywords, but one has {list(points[0])} "
                f"and another {list(odd[0])}. Write out the defaults."
            )
        return cls([{name: _plain(p[name]) for name in points[0]} for p in points], None)

    @property
    def axes(self) -> dict[str, list[object]]:
        """What lies along each axis of the results."""
        return self.product_of or {"point": list(self.points)}

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self.axes.values()))

    def label(self, index: int) -> str:
        """A point, for a message."""
        shown = {k: f"{v:g}" if isinstance(v, float) else v for k, v in self.points[index].items()}
        return f"({', '.join(f'{name}={value}' for name, value in shown.items())})"

    def functions(self, make_network: Callable[..., object]) -> list[AnyKernelFn]:
        return [_kernel_fn(make_network(**point)) for point in self.points]


def _values(name: str, values: Any) -> list[object]:
    if isinstance(values, jax.Array) and isinstance(values, jax.core.Tracer):
        values = transfer.unsharded(values)
    elif arrays.is_array(values):
        values = np.asarray(values).tolist()
    if isinstance(values, str) or not np.iterable(values):
        raise TypeError(f"grid[{name!r}] must be a sequence of values, as in {_EXAMPLE}.")
    if not (listed := list(map(_plain, values))):
        raise ValueError(f"grid[{name!r}] is empty. Give it at least one value.")
    return listed


def _plain(value: Any) -> object:
    """A known scalar as a Python number, which can also be a depth."""
    is_known = isinstance(value, np.generic | jax.Array) and not isinstance(value, jax.core.Tracer)
    is_number = is_known and not value.shape and isinstance(value.dtype, np.dtype)
    return value.item() if is_number else value


def _kernel_fn(network: Any) -> AnyKernelFn:
    if callable(network):
        return network
    try:
        _, _, kernel_fn = network
    except (TypeError, ValueError):
        raise TypeError(
            f"`make_network` must return a network or a `kernel_fn`, not {type(network).__name__}."
        ) from None
    return kernel_fn
