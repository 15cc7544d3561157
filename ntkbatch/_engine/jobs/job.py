"""A job: a function of blocks, and how the blocks are cut from and added into whole arrays.

A job loops over dimensions: rows, columns, and one more for each enclosing `vmap`.
"""

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from ntkbatch._core import compat
from ntkbatch._core.traits import Traits
from ntkbatch._core.types import AnyArray, Device, Shape
from ntkbatch._engine.options import BatchOptions

ROWS, COLUMNS = 0, 1
Tile = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class BlockSpec:
    """An array that a job reads in blocks, or adds blocks into."""

    shape: Shape
    dtype: np.dtype
    axes: tuple[int | None, ...] = (None, None)
    """For each loop dimension, the array's axis that follows it."""
    once: tuple[bool, ...] = (False, False)
    """For each loop dimension, whether an entry that several tiles cover counts only once.

    True of results and their cotangents; false of data, and of gradients, which are sums.
    """
    mirror: tuple[int, ...] | None = None
    """In a triangular job, the permutation of axes that swaps the two examples of an entry."""
    weak_type: bool = False
    varying: frozenset[Hashable] = frozenset()
    """The axes of an enclosing `shard_map` along which the array differs."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_inexact(self) -> bool:
        return bool(jax.dtypes.issubdtype(self.dtype, np.inexact))

    @property
    def is_sum(self) -> bool:
        """Whether, as an output, it adds up the tiles along some dimension."""
        return any(a is None and not once for a, once in zip(self.axes, self.once, strict=True))

    def block_shape(self, tile: Sequence[int]) -> Shape:
        sides = dict(zip(self.axes, tile, strict=True))
        return tuple(sides.get(axis, size) for axis, size in enumerate(self.shape))

    def block(self, tile: Sequence[int]) -> "BlockSpec":
        return dataclasses.replace(self, shape=self.block_shape(tile))

    def block_bytes(self, tile: Sequence[int]) -> int:
        return math.prod(self.block_shape(tile)) * self.dtype.itemsize

    def spec(
        self, tile: Sequence[int] | None = None, sharding: Sharding | None = None
    ) -> jax.ShapeDtypeStruct:
        """The type of the array, or of one block, outside any `shard_map`."""
        shape = self.shape if tile is None else self.block_shape(tile)
        return jax.ShapeDtypeStruct(shape, self.dtype, sharding=sharding, weak_type=self.weak_type)

    def aval(self) -> jax.core.ShapedArray:
        """The type of the array where it is traced."""
        aval = compat.shaped_array(self.shape, self.dtype, self.varying)
        return aval.update(weak_type=self.weak_type)

    def zeros(self, tile: Sequence[int] | None = None) -> jax.Array:
        shape = self.shape if tile is None else self.block_shape(tile)
        return compat.vary(jnp.zeros(shape, self.dtype), self.varying)

    def window(self, spans: Sequence[slice]) -> tuple[slice, ...]:
        """The index of the entries that lie in one span of each loop dimension."""
        by_axis = dict(zip(self.axes, spans, strict=True))
        return tuple(by_axis.get(axis, slice(None)) for axis in range(len(self.shape)))

    def mapped(self, size: int | None, once: bool) -> "BlockSpec":
        """This spec in a job with one more dimension, which leads its axes if `size` is given."""
        flags = (*self.once, once)
        if size is None:
            return dataclasses.replace(self, axes=(*self.axes, None), once=flags)
        return dataclasses.replace(
            self,
            shape=(size, *self.shape),
            axes=(*(None if axis is None else axis + 1 for axis in self.axes), 0),
            once=flags,
            mirror=self.mirror and (0, *(axis + 1 for axis in self.mirror)),
        )


ORIGIN = BlockSpec((2,), np.dtype(np.int32))
"""The first argument of a job's `compute`."""


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Job:
    """Compared by identity, since it is a parameter of a primitive. Never holds a tracer."""

    compute: Callable[..., Sequence[AnyArray]]
    """Maps the tile's first row and column, then a block of each input, to output blocks."""
    sizes: Tile
    inputs: tuple[BlockSpec, ...]
    outputs: tuple[BlockSpec, ...]
    options: BatchOptions
    traits: Traits
    home: Device
    """The device that the data are on, or the default one."""
    pinned: bool = False
    """Whether the data are committed to that device alone."""
    square: bool = False
    """Rows and columns must be cut alike, so that tiles lie on the diagonal or clear of it."""
    triangle: bool = False
    """Only one of two mirrored tiles is computed. Implies `square`."""
    shapes: tuple[Tile, ...] | None = None
    """The only (rows, columns) that `compute` takes, if it was traced ahead of time."""
    obstacle: str | None = None
    """Why rows and columns cannot be cut at all."""
    untraceable: str | None = None
    """Why `compute` needs concrete arrays."""
    transforms: tuple[str, ...] = ()
    live: tuple[tuple[int, int], ...] = ()
    """Results and derivatives that are alive beside this job's own, under differentiation.

    Each is its bytes, and how many leading inputs it depends on: a `vmap` over those multiplies it.
    """
    memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict, init=False)
    """Derived jobs, plans and compiled programs."""

    def __repr__(self) -> str:
        return f"Job({', '.join((str(self.sizes), *self.transforms))})"

    @property
    def result_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.outputs)

    @property
    def live_bytes(self) -> int:
        return sum(size for size, _ in self.live)

    @property
    def is_empty(self) -> bool:
        """Whether there is no tile to compute, so that the outputs are zeros."""
        return 0 in self.sizes[2 if self.obstacle else 0 :]

    @property
    def sums(self) -> bool:
        """Whether outputs are sums over tiles, not tiles set side by side."""
        return "transpose" in self.transforms


def tile_of(specs: Sequence[BlockSpec], blocks: Sequence[AnyArray], sizes: Tile) -> Tile:
    """The tile from which `blocks` were cut. A dimension that no spec follows is whole."""
    tile = list(sizes)
    for spec, block in zip(specs, blocks, strict=False):
        for dim, axis in enumerate(spec.axes):
            if axis is not None:
                tile[dim] = block.shape[axis]
    return tuple(tile)
