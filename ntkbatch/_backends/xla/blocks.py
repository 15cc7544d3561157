"""One rolled loop over blocks of pairs."""

import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._core import symbolic
from ntkbatch._core.division import ceil_div, even_piece

T = TypeVar("T")
U = TypeVar("U")


def block_shape(n1: int, n2: int, pairs: int, longest: int) -> tuple[int, int]:
    """Sides of a block of at most `pairs` pairs, as square as may be, that cover (n1, n2) well."""
    n1, n2 = symbolic.most(n1), symbolic.most(n2)
    rows = even_piece(n1, min(max(math.isqrt(pairs), pairs // n2), longest))
    return rows, even_piece(n2, min(pairs // rows, longest))


def over_pairs(
    function: Callable[[T, T], U],
    first: T,
    second: T | None,
    blank: U,
    shape: tuple[int, int],
) -> U:
    """`function(first, second)`, a tree of (..., n1, n2) arrays like `blank`, block by block.

    If `second` is None it is `first`: blocks are then square, and those below the diagonal are
    mirror images. The last block along each side overlaps the one before it.
    """
    symmetric = second is None
    second = first if second is None else second
    (n1, n2), (height, width) = map(_count, (first, second)), shape
    if symmetric:
        height = width = min(shape)
    if symbolic.most(n1) <= height and symbolic.most(n2) <= width:
        result = function(first, second)
        return jax.tree.map(_symmetrized, result) if symmetric else result
    rows, columns = ceil_div(n1, height), ceil_div(n2, width)
    steps = rows * (rows + 1) // 2 if symmetric else rows * columns
    across, strides = symbolic.value(columns), (height, width)
    height, width = symbolic.least(n1, height), symbolic.least(n2, width)
    numpy = jnp if symbolic.any_in([rows, columns]) else np
    ends = numpy.cumsum(across - numpy.arange(rows, dtype=np.int32), dtype=np.int32)

    def corner(step: jax.Array) -> tuple[jax.Array, jax.Array]:
        row = jnp.sum(step >= ends, dtype=np.int32) if symmetric else step // across
        column = step - jnp.asarray(ends)[row] + across if symmetric else step % across
        return (
            jnp.minimum(row * strides[0], symbolic.value(n1 - height)),
            jnp.minimum(column * strides[1], symbolic.value(n2 - width)),
        )

    def block(top: jax.Array, left: jax.Array) -> U:
        return function(_rows(first, top, height), _rows(second, left, width))

    def fill(whole: U, step: jax.Array) -> tuple[U, None]:
        top, left = corner(step)

        def place(matrix: jax.Array, part: jax.Array) -> jax.Array:
            lead = (np.int32(0),) * (part.ndim - 2)
            if symmetric:
                part = lax.cond(top == left, _symmetrized, lambda part: part, part)
                matrix = lax.dynamic_update_slice(matrix, part.mT, (*lead, left, top))
            return lax.dynamic_update_slice(matrix, part, (*lead, top, left))

        return jax.tree.map(place, whole, jax.checkpoint(block, prevent_cse=False)(top, left)), None

    return lax.scan(fill, blank, lax.iota(np.int32, steps))[0]


def over_examples(function: Callable[[T], U], examples: T, most: int) -> U:
    """`vmap(function)(examples)`, computed for at most `most` examples at a time."""
    n = _count(examples)
    size = even_piece(symbolic.most(n), most)
    if size == symbolic.most(n):
        return jax.vmap(function)(examples)
    count, size = ceil_div(n, size), symbolic.least(n, size)
    groups = jnp.minimum(jnp.arange(count * size), symbolic.value(n - 1)).reshape(count, size)
    step = jax.checkpoint(jax.vmap(function), prevent_cse=False)
    results = lax.map(step, jax.tree.map(lambda array: jnp.take(array, groups, axis=0), examples))
    # Not a slice: for a symbolic n, JAX cannot prove that the groups hold n examples.
    kept = jnp.arange(n)
    return jax.tree.map(lambda array: array.reshape(count * size, *array.shape[2:])[kept], results)


def _count(examples: object) -> int:
    return jax.tree.leaves(examples)[0].shape[0]


def _rows(examples: T, start: jax.Array, size: int) -> T:
    return jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, start, size), examples)


def _symmetrized(block: jax.Array) -> jax.Array:
    # Not by selecting one triangle: on a CPU, jaxlib 0.10 takes minutes to compile that.
    return block / 2 + block.mT / 2
