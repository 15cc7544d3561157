"""Sliding windows over images whose positions are flattened into one axis.

XLA vectorizes only a long innermost loop, and one row of an image is too short. In a flattened
image each tap of a window is a contiguous slice, apart from a mask where it leaves a row.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._core.hints import stored
from ntkbatch._core.types import Shape
from ntkbatch._program.ops import AvgPool, Window

# A larger window is summed one axis at a time, which takes fewer taps but more passes.
_MOST_TAPS = 9


class Slide(NamedTuple):
    """A window's motion along one spatial axis."""

    taps: range
    """How far each is from the first."""
    stride: int
    before: int
    after: int
    size: int
    """The number of places at which the window stops."""


class Taps(NamedTuple):
    """Taps of a window that share their place along every axis but the first."""

    shifts: list[int]
    """How far each tap is from the window's anchor, in flattened positions."""
    inside: list[tuple[int, int, int]]
    """For each axis that these taps can leave: its step in positions, its length, their offset."""

    def mask(self, positions: int) -> jax.Array:
        """The anchors for which these taps stay inside the image along those axes."""
        anchor = lax.iota(np.int32, positions)
        places = [
            (anchor // step % length + offset, length) for step, length, offset in self.inside
        ]
        return functools.reduce(operator.and_, [(at >= 0) & (at < end) for at, end in places])


def slides(window: Window, spatial: Shape) -> list[Slide]:
    """How `window` moves along each axis of an image of shape `spatial`."""
    return [
        Slide(window.taps(i), stride, *window.margins(i, length), window.places(i, length))
        for i, (length, stride) in enumerate(zip(spatial, window.strides, strict=True))
    ]


def passes(moves: list[Slide], spatial: Shape, padded: bool) -> list[list[Taps]]:
    """Sums to take one after the other, which together make the window's sum at every anchor.

    Unless `padded`, the anchors from which the window leaves the image will be dropped.
    """
    offsets = [[tap - m.before * padded for tap in m.taps] for m in moves]
    if math.prod(map(len, offsets)) <= _MOST_TAPS:
        return [_taps(offsets, spatial, padded)]
    return [
        _taps([o if a == axis else [0] for a, o in enumerate(offsets)], spatial, padded)
        for axis in range(len(moves))
        if len(offsets[axis]) > 1
    ]


def _taps(offsets: list[list[int]], spatial: Shape, padded: bool) -> list[Taps]:
    steps = [math.prod(spatial[axis + 1 :]) for axis in range(len(spatial))]
    columns = []
    for rest in itertools.product(*offsets[1:]):
        places = list(zip(steps[1:], spatial[1:], rest, strict=True))
        shift = sum(step * offset for step, _, offset in places)
        rows = offsets[0] if offsets else [0]
        shifts = [shift + row * math.prod(spatial[1:]) for row in rows]
        columns.append(Taps(shifts, [place for place in places if padded and place[2]]))
    return columns


def margins(window: list[Taps]) -> tuple[int, int]:
    """How far the taps reach before the first position and after the last."""
    shifts = [shift for taps in window for shift in taps.shifts]
    return max(-min(shifts), 0), max(max(shifts), 0)


def pad(
    array: jax.Array, margin: tuple[int, int], axes: int, zero: jax.Array | None = None
) -> jax.Array:
    """Zeros around each of the last `axes` axes.

    `zero` may be zeros shaped (len(array),) that XLA cannot tell are constant. With them it pads
    by copying, which is faster on a CPU and slower on a GPU.
    """
    if not any(margin):
        return array
    if zero is not None and axes == 1:
        before, after = (lax.broadcast_in_dim(zero, (*array.shape[:-1], m), (0,)) for m in margin)
        return lax.concatenate([before, array, after], array.ndim - 1)
    widths = [(0, 0, 0)] * (array.ndim - axes) + [(*margin, 0)] * axes
    return lax.pad(array, np.zeros((), array.dtype), widths)


def shifted(padded: jax.Array, margin: tuple[int, int], axes: int, shift: int) -> jax.Array:
    """What a tap sees of an array that `pad` returned."""
    lead, start = padded.ndim - axes, margin[0] + shift
    stop = start + padded.shape[-1] - sum(margin)
    return lax.slice(padded, [0] * lead + [start] * axes, [*padded.shape[:lead], *[stop] * axes])


def window_sum(
    array: jax.Array, window: list[Taps], axes: int, zero: jax.Array | None = None
) -> jax.Array:
    """The sum over taps, which move along the last `axes` axes together."""
    margin = margins(window)
    array = stored(array) if any(margin) else array
    padded = pad(array, margin, axes, zero)
    sums = []
    for taps in window:
        part = total(shifted(padded, margin, axes, s) if s else array for s in taps.shifts)
        if taps.inside:
            mask = taps.mask(array.shape[-1]).astype(array.dtype)
            for axis in range(array.ndim - axes, array.ndim):
                part = lax.mul(part, lax.broadcast_in_dim(mask, array.shape, (axis,)))
        sums.append(part)
    return total(sums)


def wrap(moves: list[Slide], spatial: Shape, array: jax.Array, axes: int) -> jax.Array:
    """Continues each image periodically, as far as the window reaches."""
    lead = array.shape[:-axes]
    widths = [(0, 0)] * len(lead) + [(move.before, move.after) for move in moves] * axes
    return _flat(jnp.pad(array.reshape(*lead, *spatial * axes), widths, mode="wrap"), lead, axes)


def stops(moves: list[Slide], spatial: Shape, array: jax.Array, axes: int) -> jax.Array:
    """Keeps the anchors at which the window stops."""
    single = [move._replace(taps=range(1)) for move in moves]
    for axis in range(-axes, 0):
        array = _strided_sum(array, array.ndim + axis, single, spatial)
    return array


def _strided_sum(array: jax.Array, axis: int, moves: list[Slide], spatial: Shape) -> jax.Array:
    """Sums over a window that needs no padding, along one axis of positions."""
    lead, rest = array.shape[:axis], array.shape[axis + 1 :]
    if not rest:
        # Strides in the innermost loop are not vectorized, so earlier steps must stay out of it.
        array = stored(array)
        zero = 0 * lax.stop_gradient(array[..., :1])
    array = array.reshape(*lead, *spatial, *rest)
    for place, move in enumerate(moves, start=axis):
        span = (move.size - 1) * move.stride + 1
        array = total(
            lax.slice_in_dim(array, tap, tap + span, move.stride, place) for tap in move.taps
        )
    array = array.reshape(*lead, -1, *rest)
    return array if rest else array + zero


def _flat(array: jax.Array, lead: Shape, axes: int) -> jax.Array:
    positions = math.prod(array.shape[len(lead) :][: (array.ndim - len(lead)) // axes])
    return array.reshape(*lead, *[positions] * axes)


def pool(op: AvgPool, spatial: Shape, array: jax.Array, axes: int) -> jax.Array:
    """Pools each of the last `axes` axes by itself."""
    moves = slides(op.window, spatial)
    widths = [(move.before, move.after) for move in moves]
    extent = tuple(n + sum(width) for n, width in zip(spatial, widths, strict=True))
    counts = np.ones(())
    edges = op.normalize_edges and op.window.padding == "SAME"
    for i, (move, length) in enumerate(zip(moves, spatial, strict=True)):
        taps = op.window.taps_inside(i, length) if edges else np.full(move.size, len(move.taps))
        counts = np.multiply.outer(counts, taps)
    for axis in range(array.ndim - axes, array.ndim):
        if extent != spatial:
            lead, rest = array.shape[:axis], array.shape[axis + 1 :]
            array = jnp.pad(
                array.reshape(*lead, *spatial, *rest),
                [(0, 0)] * len(lead) + widths + [(0, 0)] * len(rest),
                "wrap" if op.window.padding == "CIRCULAR" else "constant",
            ).reshape(*lead, -1, *rest)
        array = _strided_sum(array, axis, moves, extent)
        weights = (1 / counts.ravel()).astype(array.dtype)
        array *= lax.broadcast_in_dim(weights, array.shape, (axis,))
    return array


def total(terms: Iterable[jax.Array]) -> jax.Array:
    """The sum of one or more arrays of one shape."""
    return functools.reduce(lax.add, terms)
