"""A job's tiles as one rolled loop, whose program does not grow with their number.

The last tile of a dimension is moved back to overlap the one before it, so every tile has one
shape and holds real examples: rows of zeros would give NaN gradients. Masks make each entry count
once.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._core import symbolic
from ntkbatch._core.division import ceil_div
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.jobs import tiling
from ntkbatch._engine.jobs.job import COLUMNS, ROWS, BlockSpec, Job, Tile
from ntkbatch._runtime.progress import Report

_LARGEST_COMPENSATED = 2**16
Index: TypeAlias = int | np.int32 | jax.Array
"""A count or a position, which may be traced."""


class _Span(NamedTuple):
    """Where a tile lies along one dimension."""

    start: jax.Array  # in this device's arrays
    origin: jax.Array  # among all examples
    fresh: jax.Array | None  # which of its entries no earlier tile covers; None if all
    leads: jax.Array  # whether it speaks for the arrays that do not follow this dimension


class _Sum(NamedTuple):
    """A gradient summed over very many tiles: in float32 at least, and by Kahan's method."""

    value: jax.Array
    lost: jax.Array | None  # None where it would double the memory of a large array

    @classmethod
    def of(cls, zeros: jax.Array) -> "_Sum":
        zeros = zeros.astype(jnp.promote_types(zeros.dtype, jnp.float32))
        return cls(zeros, zeros if symbolic.most(zeros.size) <= _LARGEST_COMPENSATED else None)

    def added(self, block: jax.Array, corner: list[Index]) -> "_Sum":
        block = block.astype(self.value.dtype)
        if self.lost is None:
            return _Sum(_added(self.value, block, corner), None)
        before = lax.dynamic_slice(self.value, corner, block.shape)
        block += lax.dynamic_slice(self.lost, corner, block.shape)
        after = before + block
        lost = jnp.where(jnp.isfinite(after), block - (after - before), 0)
        return _Sum(
            lax.dynamic_update_slice(self.value, after, corner),
            lax.dynamic_update_slice(self.lost, lost, corner),
        )


Total = TypeVar("Total", jax.Array, _Sum)


def _added(total: jax.Array, block: jax.Array, corner: list[Index]) -> jax.Array:
    updated = lax.dynamic_slice(total, corner, block.shape) + block
    return lax.dynamic_update_slice(total, updated, corner)


@dataclasses.dataclass(frozen=True)
class Loop:
    """One device's share of a job: along each dimension, piece `position` of `shards`."""

    job: Job
    tile: Tile
    shards: Tile
    position: Sequence[Index]

    @classmethod
    def alone(cls, job: Job, tile: Tile) -> "Loop":
        return cls(job, tile, (1,) * len(tile), (0,) * len(tile))

    @functools.cached_property
    def _sizes(self) -> Tile:
        return tiling.local_sizes(self.job, self.shards)

    @functools.cached_property
    def _counts(self) -> list[int]:
        return [ceil_div(n, side) for n, side in zip(self._sizes, self.tile, strict=True)]

    @property
    def _side(self) -> int:
        """The number of tiles along a side of the whole of a square job."""
        return self._counts[ROWS] * self.shards[ROWS]

    @property
    def _matrix_steps(self) -> int | jax.Array:
        rows, columns = self._counts[:2]
        if not self.job.triangle:
            return rows * (self._side if self.job.square else columns)
        # Row i takes columns i, i + 1, ... halfway round, so every row has as much to do. With
        # an even number of rows, the upper half also takes the column exactly opposite.
        if self.shards[ROWS] == 1:
            return rows * (rows + 1) // 2
        steps = rows * ((self._side + 1) // 2)
        if self._side % 2:
            return steps
        return steps + jnp.clip(self._side // 2 - self.position[ROWS] * rows, 0, rows)

    @property
    def steps(self) -> int | jax.Array:
        return symbolic.value(self._matrix_steps * math.prod(self._counts[2:]))

    def zeros(self) -> list[jax.Array]:
        sizes = list(self._sizes)
        if self.job.square:
            sizes[COLUMNS] *= self.shards[ROWS]
        return [spec.zeros(sizes) for spec in self.job.outputs]

    def run(self, *operands: jax.Array, report: Report | None = None) -> list[jax.Array]:
        if self.tile == self.job.sizes and math.prod(self.shards) == 1:
            return list(self._traced(np.zeros(2, np.int32), *operands))
        if not self.job.sums:
            return self.advance(self.zeros(), 0, self.steps, *operands, report=report)
        totals = self.advance(
            list(map(_Sum.of, self.zeros())), 0, self.steps, *operands, report=report
        )
        return [t.value.astype(p.dtype) for p, t in zip(self.job.outputs, totals, strict=True)]

    def advance(
        self,
        totals: list[Total],
        first: Index,
        last: int | jax.Array,
        *operands: jax.Array,
        report: Report | None = None,
    ) -> list[Total]:
        """Adds tiles `first` to `last` into `totals`."""

        def body(step: jax.Array, totals: list[Total]) -> list[Total]:
            step = jnp.asarray(step, jnp.int32)
            if report:
                report(step, last)
            spans, weight = self._locate(step)
            blocks = [
                self._read(spec, operand, spans, weight)
                for spec, operand in zip(self.job.inputs, operands, strict=True)
            ]
            origin = jnp.stack([spans[ROWS].origin, spans[COLUMNS].origin])
            results = self._compute(step, origin, blocks)
            return [
                self._add(spec, total, block, spans, weight)
                for spec, total, block in zip(self.job.outputs, totals, results, strict=True)
            ]

        return lax.fori_loop(first, last, body, list(totals))

    def _traced(self, origin: AnyArray, *blocks: jax.Array) -> Sequence[jax.Array]:
        return cast(Sequence[jax.Array], self.job.compute(origin, *blocks))

    def _compute(
        self, step: jax.Array, origin: jax.Array, blocks: list[jax.Array]
    ) -> list[jax.Array]:
        job = self.job

        def compute() -> list[jax.Array]:
            results = zip(job.outputs, self._traced(origin, *blocks), strict=True)
            return [block.astype(spec.dtype) for spec, block in results]

        if job.home.platform != "cpu":
            return compute()
        # XLA would fuse the tile's last steps into the update of the result, which runs on one
        # core. It fuses nothing across a conditional, and cannot tell that this one always holds.
        return lax.cond(step != -1, compute, lambda: [p.zeros(self.tile) for p in job.outputs])

    def _locate(self, step: jax.Array) -> tuple[list[_Span], jax.Array | None]:
        """The spans of a step's tile, and its weight if its mirror image is added too."""
        rest, step = _divmod(step, self._matrix_steps)
        rows = self._counts[ROWS]
        if self.job.triangle:
            offset, row = _divmod(step, rows)
            first = self.position[ROWS] * symbolic.value(rows)
            column = _divmod(first + row + offset, self._side)[1]
            leads, weight = offset == 0, jnp.where(offset == 0, 0.5, 1.0)
        else:
            row, column = _divmod(step, self._side if self.job.square else self._counts[COLUMNS])
            leads, weight = None, None
        spans = [self._span(ROWS, row, self.position[ROWS])]
        if self.job.square:  # Every device holds all columns, cut as the devices' rows are.
            piece, column = _divmod(column, rows)
            span = self._span(COLUMNS, column, piece)
            spans.append(span._replace(start=span.origin))
        else:
            spans.append(self._span(COLUMNS, column, self.position[COLUMNS]))
        if leads is not None:
            spans[COLUMNS] = spans[COLUMNS]._replace(leads=leads)
        for dim in range(2, len(self.tile)):
            rest, index = _divmod(rest, self._counts[dim])
            spans.append(self._span(dim, index, self.position[dim]))
        return spans, weight

    def _span(self, dim: int, index: jax.Array, piece: Index) -> _Span:
        size, side = self._sizes[dim], self.tile[dim]
        due = index * symbolic.value(side)
        start = jnp.minimum(due, symbolic.value(size - side))
        fresh = None if size % side == 0 else start + lax.iota(jnp.int32, side) >= due
        origin = piece * symbolic.value(size) + start
        return _Span(start, origin, fresh, (index == 0) & (piece == 0))

    def _places(
        self, spec: BlockSpec, spans: list[_Span]
    ) -> list[tuple[list[Index], tuple[int, ...]]]:
        """The corners at which a block lies in an array, each with the order of its axes."""
        starts = dict(zip(spec.axes, (span.start for span in spans), strict=True))
        corner: list[Index] = [starts.get(axis, np.int32(0)) for axis in range(len(spec.shape))]
        places = [(corner, tuple(range(len(corner))))]
        if spec.mirror and self.shards[ROWS] == 1:  # Otherwise the image is on another device.
            places.append(([corner[axis] for axis in spec.mirror], spec.mirror))
        return places

    def _read(
        self, spec: BlockSpec, array: jax.Array, spans: list[_Span], weight: jax.Array | None
    ) -> jax.Array:
        if any(axis is not None for axis in spec.axes):
            shape = spec.block_shape(self.tile)
            blocks = [
                lax.dynamic_slice(array, corner, shape).transpose(order)
                for corner, order in self._places(spec, spans)
            ]
            array = functools.reduce(jnp.add, blocks)
        if self.job.square and not self.job.triangle and not any(spec.once[:2]):
            array = _without_overlap(spec, array, spans)
        return _counted_once(spec, array, spans, weight)

    def _add(
        self,
        spec: BlockSpec,
        total: Total,
        block: jax.Array,
        spans: list[_Span],
        weight: jax.Array | None,
    ) -> Total:
        block = _counted_once(spec, block, spans, weight)
        for corner, order in self._places(spec, spans):
            if isinstance(total, _Sum):
                total = total.added(block.transpose(order), corner)
            else:
                total = _added(total, block.transpose(order), corner)
        return total


def _without_overlap(spec: BlockSpec, block: jax.Array, spans: list[_Span]) -> jax.Array:
    """Off the diagonal, a tile that was moved back repeats its last example instead.

    It would otherwise hold pairs of one example with itself, where a user's function may have no
    derivative unless it is told so by `x2=None`.
    """
    on_diagonal = spans[ROWS].origin == spans[COLUMNS].origin
    for axis, span in zip(spec.axes[:2], spans, strict=False):
        if axis is not None and span.fresh is not None and jnp.issubdtype(block.dtype, jnp.inexact):
            keep = lax.broadcast_in_dim(span.fresh | on_diagonal, block.shape, (axis,))
            block = jnp.where(keep, block, lax.slice_in_dim(block, -1, None, axis=axis))
    return block


def _counted_once(
    spec: BlockSpec, block: jax.Array, spans: list[_Span], weight: jax.Array | None
) -> jax.Array:
    for axis, once, span in zip(spec.axes, spec.once, spans, strict=True):
        keep = span.leads if axis is None else span.fresh
        if once and keep is not None:
            keep = lax.broadcast_in_dim(keep, block.shape, () if axis is None else (axis,))
            block = jnp.where(keep, block, jnp.zeros((), block.dtype))
    return block * weight.astype(block.dtype) if spec.mirror and weight is not None else block


def _divmod(a: jax.Array, b: int | jax.Array) -> tuple[jax.Array, jax.Array]:
    """For non-negative numbers, without the sign handling that `//` would trace."""
    b = jnp.asarray(symbolic.value(b), jnp.int32)
    return lax.div(a, b), lax.rem(a, b)
