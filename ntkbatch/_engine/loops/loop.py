"""A job's tiles as one rolled loop, whose program does not grow with their number.

The last tile of a dimension is moved back to overlap the one before it, so every tile has one
shape and holds real examples: rows of zeros would give NaN gradients. Masks make each entry count
once.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._core import symbolic
from ntkbatch._core.division import ceil_div
from ntkbatch._engine.jobs import tiling
from ntkbatch._engine.jobs.job import COLUMNS, ROWS, BlockSpec, Job, Tile
from ntkbatch._runtime.progress import Report

_LARGEST_COMPENSATED = 2**16


class _Span(NamedTuple):
    """Where a tile lies along one dimension."""

    start: Any  # in this device's arrays
    origin: Any  # among all examples
    fresh: Any  # which of its entries no earlier tile covers; None if all
    leads: Any  # whether it speaks for the arrays that do not follow this dimension


class _Sum(NamedTuple):
    """A gradient summed over very many tiles: in float32 at least, and by Kahan's method."""

    value: Any
    lost: Any  # None where it would double the memory of a large array

    @classmethod
    def of(cls, zeros: Any) -> "_Sum":
        zeros = zeros.astype(jnp.promote_types(zeros.dtype, jnp.float32))
        return cls(zeros, zeros if symbolic.most(zeros.size) <= _LARGEST_COMPENSATED else None)

    def added(self, block: Any, corner: list[Any]) -> "_Sum":
        block = block.astype(self.value.dtype)
        if self.lost is None:
            return _Sum(_added(self.value, block, corner), None)
        before = lax.dynamic_slice(self.value, corner, block.shape)
        block += lax.dynamic_slice(self.lost, corner, block.shape)
        after = before + block
        lost = jnp.where(jnp.isfinite(after), block - (after - before), 0)
        return _Sum(
            *(lax.dynamic_update_slice(*x, corner) for x in zip(self, (after, lost), strict=True))
        )


def _added(total: Any, block: Any, corner: list[Any]) -> Any:
    updated = lax.dynamic_slice(total, corner, block.shape) + block
    return lax.dynamic_update_slice(total, updated, corner)


@dataclasses.dataclass(frozen=True)
class Loop:
    """One device's share of a job: along each dimension, piece `position` of `shards`."""

    job: Job
    tile: Tile
    shards: Tile
    position: Sequence[Any]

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
    def _matrix_steps(self) -> Any:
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
    def steps(self) -> Any:
        return symbolic.value(self._matrix_steps * math.prod(self._counts[2:]))

    def zeros(self) -> list[jax.Array]:
        sizes = list(self._sizes)
        if self.job.square:
            sizes[COLUMNS] *= self.shards[ROWS]
        return [port.zeros(sizes) for port in self.job.outputs]

    def run(self, *operands: Any, report: Report | None = None) -> list[Any]:
        if self.tile == self.job.sizes and math.prod(self.shards) == 1:
            return list(self.job.compute(np.zeros(2, np.int32), *operands))
        if not self.job.sums:
            return self.advance(self.zeros(), 0, self.steps, *operands, report=report)
        totals = self.advance(
            list(map(_Sum.of, self.zeros())), 0, self.steps, *operands, report=report
        )
        return [t.value.astype(p.dtype) for p, t in zip(self.job.outputs, totals, strict=True)]

    def advance(
        self,
        totals: list[Any],
        first: Any,
        last: Any,
        *operands: Any,
        report: Report | None = None,
    ) -> list[Any]:
        """Adds tiles `first` to `last` into `totals`."""

        def body(step: Any, totals: list[Any]) -> list[Any]:
            step = jnp.asarray(step, jnp.int32)
            if report:
                report(step, last)
            spans, weight = self._locate(step)
            blocks = [
                self._read(port, operand, spans, weight)
                for port, operand in zip(self.job.inputs, operands, strict=True)
            ]
            origin = jnp.stack([spans[ROWS].origin, spans[COLUMNS].origin])
            results = self._compute(step, origin, blocks)
            return [
                self._add(port, total, block, spans, weight)
                for port, total, block in zip(self.job.outputs, totals, results, strict=True)
            ]

        return lax.fori_loop(first, last, body, list(totals))

    def _compute(self, step: Any, origin: Any, blocks: list[Any]) -> Sequence[Any]:
        job = self.job

        def compute() -> list[Any]:
            results = zip(job.outputs, job.compute(origin, *blocks), strict=True)
            return [block.astype(port.dtype) for port, block in results]

        if job.home.platform != "cpu":
            return compute()
        # XLA would fuse the tile's last steps into the update of the result, which runs on one
        # core. It fuses nothing across a conditional, and cannot tell that this one always holds.
        return lax.cond(step != -1, compute, lambda: [p.zeros(self.tile) for p in job.outputs])

    def _locate(self, step: Any) -> tuple[list[_Span], Any]:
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

    def _span(self, dim: int, index: Any, piece: Any) -> _Span:
        size, side = self._sizes[dim], self.tile[dim]
        due = index * symbolic.value(side)
        start = jnp.minimum(due, symbolic.value(size - side))
        fresh = None if size % side == 0 else start + lax.iota(jnp.int32, side) >= due
        origin = piece * symbolic.value(size) + start
        return _Span(start, origin, fresh, (index == 0) & (piece == 0))

    def _places(self, port: BlockSpec, spans: list[_Span]) -> list[tuple[list[Any], Any]]:
        """The corners at which a block lies in an array, each with the order of its axes."""
        starts = dict(zip(port.axes, (span.start for span in spans), strict=True))
        corner = [starts.get(axis, np.int32(0)) for axis in range(len(port.shape))]
        places: list[tuple[list[Any], Any]] = [(corner, tuple(range(len(corner))))]
        if port.mirror and self.shards[ROWS] == 1:  # Otherwise the image is on another device.
            places.append(([corner[axis] for axis in port.mirror], port.mirror))
        return places

    def _read(self, port: BlockSpec, array: Any, spans: list[_Span], weight: Any) -> Any:
        if any(axis is not None for axis in port.axes):
            shape = port.block_shape(self.tile)
            blocks = [
                lax.dynamic_slice(array, corner, shape).transpose(order)
                for corner, order in self._places(port, spans)
            ]
            array = functools.reduce(jnp.add, blocks)
        if self.job.square and not self.job.triangle and not any(port.once[:2]):
            array = _without_overlap(port, array, spans)
        return _counted_once(port, array, spans, weight)

    def _add(self, port: BlockSpec, total: Any, block: Any, spans: list[_Span], weight: Any) -> Any:
        block = _counted_once(port, block, spans, weight)
        for corner, order in self._places(port, spans):
            add = _Sum.added if isinstance(total, _Sum) else _added
            total = add(total, block.transpose(order), corner)
        return total


def _without_overlap(port: BlockSpec, block: Any, spans: list[_Span]) -> Any:
    """Off the diagonal, a tile that was moved back repeats its last example instead.

    It would otherwise hold pairs of one example with itself, where a user's function may have no
    derivative unless it is told so by `x2=None`.
    """
    on_diagonal = spans[ROWS].origin == spans[COLUMNS].origin
    for axis, span in zip(port.axes[:2], spans, strict=False):
        if axis is not None and span.fresh is not None and jnp.issubdtype(block.dtype, jnp.inexact):
            keep = lax.broadcast_in_dim(span.fresh | on_diagonal, block.shape, (axis,))
            block = jnp.where(keep, block, lax.slice_in_dim(block, -1, None, axis=axis))
    return block


def _counted_once(port: BlockSpec, block: Any, spans: list[_Span], weight: Any) -> Any:
    for axis, once, span in zip(port.axes, port.once, spans, strict=True):
        keep = span.leads if axis is None else span.fresh
        if once and keep is not None:
            keep = lax.broadcast_in_dim(keep, block.shape, () if axis is None else (axis,))
            block = jnp.where(keep, block, jnp.zeros((), block.dtype))
    return block * weight.astype(block.dtype) if port.mirror else block


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    """For non-negative numbers, without the sign handling that `//` would trace."""
    b = jnp.asarray(symbolic.value(b), jnp.int32)
    return lax.div(a, b), lax.rem(a, b)
