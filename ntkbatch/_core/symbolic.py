"""Sizes that `jax.export` leaves open until the exported program is called.

`n == m` is False for two such sizes although they may turn out equal, and `n < m` may raise. On
plain integers every function here does the obvious thing. Both kinds are annotated as `int`.
"""

import bisect
import importlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._core import compat
from ntkbatch._core.types import AnyArray

UNBOUNDED = 2**30


def any_in(sizes: Sequence[object]) -> bool:
    others = [size for size in sizes if not isinstance(size, int | np.integer | None)]
    # Imported late: on the oldest JAX it needs absl, which JAX does not install.
    return bool(others) and any(map(importlib.import_module("jax.export").is_symbolic_dim, others))


def least(a: int, b: int) -> int:
    return jax.core.min_dim(a, b) if any_in((a, b)) else min(a, b)


def most(size: int) -> int:
    """The largest that `size` can turn out to be, or `UNBOUNDED`."""

    def is_within(bound: int) -> bool:
        try:
            return bool(size <= bound)
        except compat.InconclusiveDimensionOperation:
            return False

    if not any_in([size]):
        return size
    if not is_within(UNBOUNDED):
        return UNBOUNDED
    return bisect.bisect_left(range(UNBOUNDED), True, key=is_within)


def value(size: Any) -> Any:
    """`size` as a number to compute indices with."""
    return jnp.asarray(size).astype(np.int32) if any_in([size]) else size


def may_equal(first: Sequence[int], second: Sequence[int]) -> bool:
    """Whether two shapes are equal, or can turn out so."""
    return len(first) == len(second) and all(
        a == b or any_in((a, b)) for a, b in zip(first, second, strict=True)
    )


def common(a: jax.Array, b: jax.Array) -> tuple[jax.Array | bool, jax.Array, jax.Array]:
    """For arrays whose shapes `may_equal`: whether they do, and the corner that both have."""
    if a.shape == b.shape:
        return True, a, b
    pairs = [(n, m) for n, m in zip(a.shape, b.shape, strict=True) if n != m]
    equal = jnp.all(jnp.stack([jnp.equal(value(n), value(m)) for n, m in pairs]))
    corner = tuple(map(least, a.shape, b.shape))
    return equal, leading(a, corner), leading(b, corner)


def leading(array: AnyArray, shape: Sequence[int]) -> jax.Array:
    """The corner of `array` that has this shape."""
    return lax.slice(array, (0,) * len(shape), shape)
