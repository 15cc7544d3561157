"""Whether a function that begins in NumPy and ends in JAX needs the 64 bits of its inputs.

Called directly, `jnp.exp(-(a - b) ** 2)` takes the difference and its square in NumPy. Traced, it
takes them in 32 bits, in which time stamps cancel to nothing and the squares of prices wrap around.
"""

import collections
import contextlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from ntkbatch._core.types import AnyArray
from ntkbatch._engine.analysis.call_shapes import CallShapes
from ntkbatch._engine.jobs import transfer
from ntkbatch._jaxpr import links

_TILE = 4, 4
# Floats are worth a look if they are this large, or this many times their range.
_LARGE, _OFFSET = 2**10, 2**8
_TOLERANCE = 1e-4
"""Of the largest entry."""


class Narrowing:
    """Compares the function on a few of the caller's examples with that on their narrow copies."""

    def __init__(self, shapes: CallShapes, operands: Sequence[AnyArray]) -> None:
        self._shapes = shapes
        self._narrowed = [
            index
            for index, (spec, x) in enumerate(zip(shapes.inputs, operands, strict=True))
            if spec.axes != (None, None) and spec.dtype.itemsize < x.dtype.itemsize
        ]
        self._begins_in_numpy: bool | None = None

    def matters(self, operands: list[AnyArray]) -> bool:
        shapes = self._shapes
        if not self._narrowed or 0 in shapes.sizes or self._begins_in_numpy is False:
            return False
        blocks = shapes.real_blocks(operands, _TILE)
        axes = {i: shapes.inputs[i].axes for i in self._narrowed}
        if not any(_is_delicate(blocks[i], own) for i, own in axes.items()):
            return False
        # Whatever is wrong will be met again, and reported.
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            if self._begins_in_numpy is None:
                direct = jax.make_jaxpr(lambda: shapes.compute(False, *blocks))()
                self._begins_in_numpy = bool(_work(shapes.trace(_TILE, False)) - _work(direct))
            return self._begins_in_numpy and any(map(self._differs, (blocks, self._near(blocks))))
        return False

    def _near(self, blocks: list[AnyArray]) -> list[AnyArray]:
        """With the rows, rounded, as the columns. Far apart, all examples may give 0."""
        near = list(blocks)
        for i, j in zip(*self._shapes.form.sets(range(len(blocks))), strict=False):
            if (blocks[i].shape, blocks[i].dtype) == (blocks[j].shape, blocks[j].dtype):
                near[j] = blocks[i].astype(self._shapes.inputs[i].dtype).astype(blocks[i].dtype)
        return near

    def _differs(self, blocks: list[AnyArray]) -> bool:
        narrow = map(jnp.asarray, map(transfer.read, blocks, self._shapes.inputs))
        results = (self._shapes.compute(False, *each) for each in (blocks, narrow))
        for pair in zip(*results, strict=True):
            direct, traced = (np.asarray(result).astype(complex) for result in pair)
            largest = np.abs(direct).max(initial=0, where=np.isfinite(direct))
            if not np.allclose(traced, direct, 0, _TOLERANCE * largest, equal_nan=True):
                return True
        return False


def _is_delicate(block: AnyArray, axes: Sequence[int | None]) -> bool:
    """Integers of any size may wrap around, in a power."""
    if block.dtype.kind != "f":
        return True
    examples = tuple(axis for axis in axes if axis is not None)
    with np.errstate(all="ignore"):
        peak, extent = np.abs(block).max(examples), np.ptp(block, examples)
        return bool(((peak > _LARGE) | ((extent > 0) & (peak > _OFFSET * extent))).any())


def _work(closed: ClosedJaxpr) -> collections.Counter[str]:
    names = (eqn.primitive.name for eqn in closed.jaxpr.eqns)
    return collections.Counter(name for name in names if name not in links.REARRANGING)
