"""Taking any number of examples through a map's steps, within a memory limit."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import compat, symbolic
from ntkbatch._core.division import ceil_div, even_piece
from ntkbatch._core.types import AnyArray, Shape
from ntkbatch._engine.jobs import transfer
from ntkbatch._features import sample, scratch, steps
from ntkbatch._features.steps import Features, Steps
from ntkbatch._runtime import devices, memory

_BLOCK_BYTES = {"cpu": 2**26}
_BLOCK_BYTES_ELSEWHERE = 2**30
_CHUNK = 256, 4096
"""The most examples that meet the last matrices at once, on a CPU and elsewhere."""
_MOST_EXCESS = 24
"""No formula, with its derivative, is taken to hold more than so many times what shapes tell."""


class Tiles(NamedTuple):
    """Images go in blocks that suit the cache, and their vectors in larger chunks."""

    images: int
    """How many steps have positions to work on."""
    block: int
    chunk: int


def room(limit: int | None, needed: int, what: str, fix: str) -> int:
    """The bytes that are left beside those `needed`."""
    allowed, source = memory.limit(limit, (devices.default_device(),))
    if needed > allowed:
        raise memory.MemoryBudgetError(
            f"{what} needs {memory.format_bytes(needed)}, and {source} allows "
            f"{memory.format_bytes(allowed)}. {fix}, or raise `memory_limit`.",
            needed,
            allowed,
        )
    return allowed - needed


def features(todo: Steps, x: AnyArray, axis: int, dtype: np.dtype, limit: int | None) -> Array:
    """Those of examples along this `axis`. Stored ones are read a chunk at a time."""
    count, shape = x.shape[axis], tuple(int(n) for n in np.delete(x.shape, axis))
    width = width_of(todo, shape, dtype)
    if symbolic.any_in(x.shape):  # An export's number of examples cannot be tiled.
        ones = jnp.expand_dims(jnp.moveaxis(x, axis, 0), 1)
        return lax.map(lambda one: features(todo, one, 0, dtype, limit)[0], ones)
    if not count:
        return jnp.zeros((0, width), dtype)
    if isinstance(x, jax.core.Tracer) or compat.is_tracing() or _is_traced(todo):
        x = transfer.unsharded(x) if isinstance(x, jax.Array) else np.asarray(x[:], dtype)
        todo, tiles = _plan(todo, shape, dtype, count, limit, None)
        return _compiled(todo, jnp.moveaxis(x, axis, 0).astype(dtype), tiles)
    # Sets of nearly equal size share a compiled program.
    step = 2 ** max(count.bit_length() - 3, 0)
    todo, tiles = _plan(
        todo, shape, dtype, step * ceil_div(count, step), limit, count * width * dtype.itemsize
    )
    result = _aligned((count, width), dtype)
    heap = memory.Heap(devices.default_device(), 0)
    for start in range(0, count, tiles.chunk):
        part = np.asarray(sample.read(x, start, min(start + tiles.chunk, count), axis), dtype)
        filled = part[np.minimum(np.arange(tiles.chunk), len(part) - 1)]
        heap.trim()
        result[start : start + len(part)] = np.asarray(_compiled(todo, filled, tiles))[: len(part)]
    return jax.device_put(result)


def run(todo: Steps, state: Features, free: int, limit: int | None) -> Features:
    """`steps.run`, in as many pieces as keep its scratch within `free` bytes, or else the limit."""
    size = len(state.nngp)
    while (needed := scratch.measured(_in_pieces, (todo, state), size)) > free and size > 1:
        size = even_piece(len(state.nngp), scratch.smaller(size, needed, free))
    if needed > free:
        room(limit, 2 * needed, "Building the features of one example", "Lower `rank`")
    return _in_pieces(todo, state, size)


def width_of(todo: Steps, shape: Shape, dtype: np.dtype) -> int:
    return _outlines(todo, shape, dtype)[-1].nngp.shape[-1]


def _is_traced(todo: Steps) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(todo))


def _aligned(shape: tuple[int, int], dtype: np.dtype) -> np.ndarray:
    """An array that JAX can use in place on a CPU."""
    size = shape[0] * shape[1] * dtype.itemsize
    buffer = np.empty(size + 64, np.uint8)
    start = -buffer.ctypes.data % 64
    return buffer[start : start + size].view(dtype).reshape(shape)


def _outlines(todo: Steps, shape: Shape, dtype: np.dtype) -> list[Features]:
    """The shapes of one example's features: at the start, and after each step."""
    states = [Features(jax.ShapeDtypeStruct((1, *shape), dtype))]  # type: ignore[arg-type]
    for step in todo:
        states.append(_outline(step, states[-1]))
    return states


def _outline(step: steps.Step, state: Features) -> Features:
    if isinstance(step, steps.Compare):
        return Features(jax.ShapeDtypeStruct((1, len(step.landmarks)), state.nngp.dtype))  # type: ignore[arg-type]
    return _one_step.eval_shape(step, state)


_one_step = jax.jit(lambda step, state: step(state))


def _sizes(todo: Steps, shape: Shape, dtype: np.dtype) -> tuple[int, int, int]:
    """How many steps work on positions, and the bytes of an example in those and in the rest.

    Every step's output is counted, since a derivative keeps them all.
    """
    states = _outlines(todo, shape, dtype)
    spread = [i for i, state in enumerate(states) if np.prod(state.nngp.shape[:-1]) > 1]
    images = 0 if isinstance(todo[0], steps.Compare) else max(spread, default=-1) + 1
    sizes = [_bytes(step, state) for step, state in zip(todo, states, strict=False)]
    return images, sum(sizes[:images]), 2 * sample.bytes_of(states[0]) + sum(sizes[images:])


def _bytes(step: steps.Step, state: Features) -> int:
    total = sample.bytes_of(_outline(step, state)) * (3 if isinstance(step, steps.Activate) else 1)
    for branch in step.branches if isinstance(step, steps.Sum) else ():
        inner = state
        for part in branch:
            total, inner = total + _bytes(part, inner), _outline(part, inner)
    return total


def _plan(
    todo: Steps, shape: Shape, dtype: np.dtype, count: int, limit: int | None, result: int | None
) -> tuple[Steps, Tiles]:
    """`result` is its bytes, or None under a transform, where a derivative may follow."""
    images, image_bytes, vector_bytes = _sizes(todo, shape, dtype)
    least, platform = 2 * max(image_bytes, vector_bytes), devices.default_device().platform
    what, held = f"Computing the features of {count:,} examples", result or 0
    half = (room(limit, held + least, what, "Pass fewer at a time") + least) // 2
    chunk = even_piece(count, min(_CHUNK[platform != "cpu"], half // vector_bytes))
    if isinstance(todo[0], steps.Compare):
        # Its landmarks are read again for each chunk, and the engine needs room beside the chunk.
        chunk = even_piece(count, min(_CHUNK[1], half // (4 * vector_bytes)))
        todo = (todo[0]._replace(memory_limit=limit and limit // 2), *todo[1:])
    block_bytes = min(half, _BLOCK_BYTES.get(platform, _BLOCK_BYTES_ELSEWHERE))
    tiles = Tiles(images, even_piece(chunk, block_bytes // max(image_bytes, 1)), chunk)
    estimate = tiles.block * image_bytes + chunk * vector_bytes
    if isinstance(todo[0], steps.Compare) or _MOST_EXCESS * estimate <= 2 * half:
        return todo, tiles

    def needed(program: Callable[..., Array]) -> int:
        x = jax.ShapeDtypeStruct((tiles.chunk, *shape), dtype)
        return scratch.measured(program, (todo, x), tiles) + 2 * x.size * dtype.itemsize

    while (most := needed(_pulled_back if result is None else _compiled)) > 2 * half:
        if tiles.chunk == 1:  # A derivative may need more, but none need follow.
            room(limit, held + needed(_compiled), what, "Build a map of lower `rank`")
            break
        block = scratch.smaller(tiles.block, most, 2 * half) if images else 1
        chunk = tiles.chunk if images and tiles.block > 1 else ceil_div(tiles.chunk, 8)
        tiles = Tiles(images, even_piece(chunk, block), chunk)
    return todo, tiles


@functools.partial(jax.jit, static_argnames="tiles")
def _compiled(todo: Steps, x: Array, tiles: Tiles) -> Array:
    def of_chunk(state: Features) -> Features:
        if tiles.images:
            state = _mapped(functools.partial(steps.run, todo[: tiles.images]), state, tiles.block)
        return steps.run(todo[tiles.images :], state)

    return _mapped(of_chunk, Features(x), tiles.chunk).nngp


@functools.partial(jax.jit, static_argnames="tiles")
def _pulled_back(todo: Steps, x: Array, tiles: Tiles) -> Array:
    result, pull_back = jax.vjp(lambda x: _compiled(todo, x, tiles), x)
    return pull_back(result)[0]


@functools.partial(jax.jit, static_argnames="size")
def _in_pieces(todo: Steps, state: Features, size: int) -> Features:
    return _mapped(functools.partial(steps.run, todo), state, size)


def _mapped(function: Callable[[Features], Features], state: Features, size: int) -> Features:
    """In one rolled loop, whose passes a derivative computes again."""
    count = len(state.nngp)
    if count <= size:
        return function(state)
    passes = ceil_div(count, size)

    def cut(array: Array) -> Array:
        margins = [(0, passes * size - count)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, margins).reshape(passes, size, *array.shape[1:])

    results = lax.map(jax.checkpoint(function, prevent_cse=False), jax.tree.map(cut, state))
    return jax.tree.map(lambda a: a.reshape(passes * size, *a.shape[2:])[:count], results)
