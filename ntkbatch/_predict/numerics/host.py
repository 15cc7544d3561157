"""Arithmetic in NumPy where values are known, since JAX compiles each operation for each shape.

A formula is written once, for the `namespace` of its arrays. On a CPU both use the same LAPACK.
"""

import contextlib
import functools
from collections.abc import Callable, Hashable
from types import ModuleType
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import compat
from ntkbatch._core.types import AnyArray
from ntkbatch._predict.numerics import precision
from ntkbatch._predict.numerics.precision import Double
from ntkbatch._runtime.devices import default_device

_MOST_ENTRIES = 2**18
"""Larger arrays stay on an accelerator, which makes up for the time that it compiles."""
_Tree = TypeVar("_Tree")


def serves(*trees: object) -> bool:
    """Whether to work on these arrays in NumPy."""
    if compat.is_tracing() or compat.has_ambient_mesh():
        return False
    leaves = jax.tree.leaves(trees)
    if any(isinstance(x, Array) and len(x.sharding.device_set) > 1 for x in leaves):
        return False
    is_small = all(getattr(x, "size", 1) <= _MOST_ENTRIES for x in leaves)
    return is_small or default_device().platform == "cpu"


def namespace(*arrays: object) -> ModuleType:
    """`numpy`, unless one of `arrays` is JAX's."""
    return jnp if any(isinstance(x, Array) for x in jax.tree.leaves(arrays)) else np


def fetched(tree: _Tree) -> _Tree:
    """With NumPy arrays for JAX's. On a CPU they share their memory."""
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, Array) else x, tree)


def placed(tree: _Tree) -> _Tree:
    """The inverse of `fetched`, for arrays that nothing will change."""
    if compat.is_tracing():
        return jax.tree.map(lambda x: jnp.asarray(x) if _is_numpy(x) else x, tree)
    moved = iter(jax.device_put([x for x in jax.tree.leaves(tree) if _is_numpy(x)]))  # One call.
    return jax.tree.map(lambda x: next(moved) if _is_numpy(x) else x, tree)


def near(tree: _Tree) -> _Tree:
    """`tree`, in NumPy if that `serves`."""
    return fetched(tree) if serves(tree) else tree


def floats(array: AnyArray) -> Array:
    """`array` in JAX's float type, and in NumPy if that `serves`."""
    xp: ModuleType = np if serves(array) else jnp
    return xp.asarray(array, jnp.result_type(float))


def applied(function: Callable[..., _Tree], *args: object) -> _Tree:
    """`function(*args)` as JAX arrays, by way of NumPy if that `serves`."""
    return placed(function(*near(args)))


def stop_gradient(tree: _Tree) -> _Tree:
    return tree if namespace(tree) is np else lax.stop_gradient(tree)


def einsum(subscripts: str, *operands: AnyArray) -> Array:
    """For sums of elementwise products. Those of matrices are `lapack.matmul`'s."""
    xp = namespace(operands)
    return xp.einsum(subscripts, *operands, **({} if xp is np else {"precision": "highest"}))


def or_jit(function: Callable[..., _Tree]) -> Callable[..., _Tree]:
    """`function` as it is for NumPy arrays, and otherwise compiled."""
    compiled = jax.jit(function)

    @functools.wraps(function)
    def run(*args: object) -> _Tree:
        return (function if namespace(args) is np else compiled)(*args)

    return run


def or_precise(function: Callable[..., _Tree]) -> Callable[..., _Tree]:
    """As `precision.precise`, but in NumPy if that `serves`."""
    compiled = precision.precise(function)

    @functools.wraps(function)
    def run(*args: object, widen: bool = True, **static: Hashable) -> _Tree:
        if not serves(args):
            return compiled(*args, widen=widen, **static)
        return placed(call(functools.partial(function, **static), *args, widen=widen))

    return run


def call(function: Callable[..., _Tree], *args: object, widen: bool = True) -> _Tree:
    """As `precision.call`, with NumPy arrays going in and coming out."""
    widens, usual = widen and precision.can_widen(), jnp.result_type(float)
    dtype = np.dtype(np.float64) if widens else usual

    def widened(x: Any) -> np.ndarray:
        if isinstance(x, Double):
            return np.add(*fetched((x.high, x.low)), dtype=dtype)
        x = np.asarray(x)
        return np.asarray(x, dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x

    def narrowed(x: Any) -> object:
        is_marked = isinstance(x, Double)
        x = np.asarray(x.high if is_marked else x)
        if is_marked and widens and x.dtype == np.float64:
            high = x.astype(np.float32)
            return Double(high, np.subtract(x, high, out=np.empty_like(high), casting="unsafe"))
        return np.asarray(x, usual) if jnp.issubdtype(x.dtype, jnp.floating) else x

    def is_double(x: object) -> bool:
        return isinstance(x, Double)

    with np.errstate(all="ignore"):  # As in JAX, a NaN is found and reported afterwards.
        with compat.enable_x64(True) if widens else contextlib.nullcontext():
            results = function(*jax.tree.map(widened, args, is_leaf=is_double))
        return jax.tree.map(narrowed, results, is_leaf=is_double)


def _is_numpy(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic)
