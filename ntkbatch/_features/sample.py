"""A random sample of examples, which is read and taken through a map's steps block by block."""

import itertools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from ntkbatch._core import arrays
from ntkbatch._core.division import ceil_div
from ntkbatch._core.types import AnyArray
from ntkbatch._engine.jobs import transfer
from ntkbatch._features.steps import Features

_LEAST_EXAMPLES = 128
"""Positions are drawn from at least this many, since those of one example are alike."""


def take(x: AnyArray, index: np.ndarray, axis: int, dtype: np.dtype) -> np.ndarray:
    """These examples, with their batch axis first. Of a stored array it reads one chunk at once."""
    if isinstance(x, np.ndarray | jax.Array):
        part = np.asarray(transfer.sliced(x, (*(slice(None),) * axis, index)))  # type: ignore[arg-type]
        return _finite(np.moveaxis(part, axis, 0), dtype)
    result = np.empty((len(index), *np.delete(x.shape, axis)), dtype)
    length = x.chunks[axis] if x.chunks and isinstance(x.chunks[axis], int) else 1
    for _, group in itertools.groupby(np.argsort(index), lambda i: index[i] // length):
        wanted = index[places := list(group)]
        part = read(x, int(wanted[0]), int(wanted[-1]) + 1, axis)
        result[places] = _finite(np.asarray(part)[wanted - wanted[0]], dtype)
    return result


def read(x: AnyArray, start: int, stop: int, axis: int) -> AnyArray:
    """A run of examples, with their batch axis first."""
    part = arrays.in_memory(transfer.sliced(x, (slice(None),) * axis + (slice(start, stop),)))
    return part.transpose(axis, *(i for i in range(part.ndim) if i != axis)) if axis else part


def _finite(part: np.ndarray, dtype: np.dtype) -> np.ndarray:
    with np.errstate(over="ignore"):
        part = part.astype(dtype)
    if not np.isfinite(part).all():
        raise ValueError(
            f"`x` holds NaN, or values that are infinite in {dtype}. Drop or fill those examples."
        )
    return part


def checked(values: AnyArray) -> np.ndarray:
    """Features or kernels of finite examples."""
    if not np.isfinite(values := np.asarray(values)).all():
        raise FloatingPointError(
            f"The network's kernels leave the range of {values.dtype} on these examples. Scale "
            "the examples or `W_std` down, or enable `jax_enable_x64`."
        )
    return values


class Cache:
    """The blocks that were used last, up to a number of bytes."""

    def __init__(self, allowed_bytes: int) -> None:
        self._allowed, self._held, self._blocks = allowed_bytes, 0, dict[object, Features]()

    def get(self, key: object, compute: Callable[[], Features]) -> Features:
        if (block := self._blocks.pop(key, None)) is None:
            block = compute()
            self._held += bytes_of(block)
        self._blocks[key] = block
        self.shrink(self._allowed)
        return block

    def shrink(self, allowed_bytes: int) -> None:
        self._allowed = min(self._allowed, allowed_bytes)
        while self._held > self._allowed:
            self._held -= bytes_of(self._blocks.pop(next(iter(self._blocks))))


def bytes_of(state: Features) -> int:
    return sum(math.prod(part.shape) * part.dtype.itemsize for part in state if part is not None)


def positions(
    block_at: Callable[[int], Features],
    examples: int,
    shape: Sequence[int],
    count: int,
    rng: np.random.Generator,
) -> Features:
    """About `count` positions, or all that there are, as rows of NumPy arrays.

    `block_at(i)` has this `shape`, but for its width. Only the first `examples` of them all count.
    """
    block, size = shape[0], math.prod(shape[1:])
    examples = min(examples, max(ceil_div(count, ceil_div(size, 4)), _LEAST_EXAMPLES))
    each = min(size, ceil_div(count, examples))
    rows = jax.tree.map(
        lambda a: np.empty((examples * each, a.shape[-1]), a.dtype), block_at(0)._replace(lost=None)
    )
    for start in range(0, examples, block):
        real = min(block, examples - start)
        places = rng.random((real, size)).argsort(1)[:, :each] + size * np.arange(real)[:, None]
        for target, source in zip(rows[:2], block_at(start // block), strict=False):
            if target is not None:
                flat = np.asarray(source).reshape(block * size, target.shape[1])
                target[start * each : (start + real) * each] = checked(flat[places.ravel()])
    return rows
