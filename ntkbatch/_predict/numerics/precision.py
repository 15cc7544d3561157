"""Linear algebra in float64, whether or not `jax_enable_x64` is set."""

import functools
from collections.abc import Callable, Hashable
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import arrays, compat, wide
from ntkbatch._core.node import Node
from ntkbatch._core.types import AnyArray, PyTree, Shape
from ntkbatch._predict.numerics import placement
from ntkbatch._runtime import devices

DOUBLE_EPSILON = 2.0**-46
_Result = TypeVar("_Result")


class Double(Node):
    """A float64 array where JAX has none: the sum of two float32 ones, good to 48 bits."""

    _children = ("high", "low")
    high: Array
    low: Array

    def __init__(self, high: AnyArray, low: Array | None = None) -> None:
        """With `high` alone, it marks a result of `call` that is to keep its precision."""
        self._set(high=high, low=low)

    @property
    def shape(self) -> Shape:
        return self.high.shape

    def _stored(self) -> AnyArray:
        return joined(self)


Precise: TypeAlias = Array | Double
"""Floats with all the digits that they came with. Inside `call` each is a plain array."""


def _is_double(value: object) -> bool:
    return isinstance(value, Double)


def can_widen() -> bool:
    """Whether `call` computes in a wider type than JAX does outside it."""
    return wide.is_needed(np.float64) and devices.has_float64(devices.default_device().platform)


def widening_note() -> str:
    """For the log, when a kernel is computed again."""
    note = "float32 was not enough, so the kernel is computed again in float64."
    if devices.default_device().platform == "cpu":
        return note
    return (
        f"{note} Many GPUs, such as the T4 and the L4, do that at 1/32 or 1/64 of the rate: to "
        'stay in float32, raise `diag_reg`, or pass compute_dtype="float32".'
    )


def as_floats(value: object, name: str) -> Precise:
    """A user's array as floats that share no memory with it; a `Double` if JAX would round it."""
    if isinstance(value, Double):
        return value
    array = placement.whole(arrays.as_data(value, name))
    if jnp.iscomplexobj(array):
        raise TypeError(f"`{name}` must be real, but is complex. Pass `np.real({name})`.")
    dtype = None if jnp.issubdtype(array.dtype, jnp.floating) else float
    if isinstance(array, Array):
        return array if dtype is None else jnp.asarray(array, dtype)
    if array.dtype == np.float64 and can_widen():
        with np.errstate(over="ignore", invalid="ignore"):
            high = array.astype(np.float32)
            return Double(put(high), put((array - high).astype(np.float32)))
    # A copy, since JAX may use the memory in place, or read it later.
    return put(array.astype(jax.dtypes.canonicalize_dtype(dtype or array.dtype)))


def put(array: AnyArray) -> Array:
    """As `jnp.asarray`, which compiles a program for each shape."""
    return jnp.asarray(array) if compat.is_tracing() else jax.device_put(array)


def rounded(array: Precise) -> Array:
    return array.high if isinstance(array, Double) else array


def plain(array: Precise) -> Array:
    """Inside `call`, where there is no `Double`."""
    assert not isinstance(array, Double)
    return array


def all_rounded(tree: PyTree) -> PyTree:
    return jax.tree.map(rounded, tree, is_leaf=_is_double)


def joined(array: Precise) -> AnyArray:
    """The inverse of `as_floats`."""
    if isinstance(array, Double):
        return np.asarray(array.high, np.float64) + np.asarray(array.low)
    return array


def in_float64(array: Precise | np.ndarray) -> np.ndarray:
    """On the host. It may share the memory of `array`."""
    return np.asarray(joined(array) if isinstance(array, Double) else array, np.float64)


def epsilon(*parts: Precise) -> float:
    """The relative size of the last digit that the coarsest of `parts` holds."""
    return max(
        DOUBLE_EPSILON if isinstance(x, Double) else float(jnp.finfo(x.dtype).eps) for x in parts
    )


def call(function: Callable[..., _Result], *args: object) -> _Result:
    """`function` on `args` made float64. Its results are rounded, but for those marked `Double`."""
    return _run(functools.partial(_between, function, can_widen()), *args)


def precise(function: Callable[..., _Result]) -> Callable[..., _Result]:
    """`function` compiled, and run as by `call` unless `widen=False`. Its keywords are static."""

    def body(narrows: bool, static: tuple[tuple[str, Hashable], ...], *args: object) -> _Result:
        with jax.default_matmul_precision("highest"):
            return _between(functools.partial(function, **dict(static)), narrows, *args)

    compiled = jax.jit(body, static_argnums=(0, 1))

    @functools.wraps(function)
    def run(*args: object, widen: bool = True, **static: Hashable) -> _Result:
        if not widen:
            return compiled(False, tuple(static.items()), *args)
        return _run(functools.partial(compiled, can_widen(), tuple(static.items())), *args)

    return run


def _run(function: Callable[..., _Result], *args: object) -> _Result:
    return wide.call(function, *args) if can_widen() else function(*args)


def _between(function: Callable[..., _Result], narrows: bool, *args: object) -> _Result:
    def widen(x: Precise) -> Array:
        if isinstance(x, Double):
            return widen(x.high) + widen(x.low)
        return jnp.asarray(x, float) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x

    def narrow(x: Precise) -> Precise:
        if not isinstance(x, Double):
            return wide.narrowed(x)
        if x.high.dtype != np.float64:
            return x.high
        # XLA may drop a conversion to float32 and back, and keeps `reduce_precision`.
        high = lax.reduce_precision(x.high, exponent_bits=8, mantissa_bits=23)
        return Double(high.astype(np.float32), (x.high - high).astype(np.float32))

    results = function(*jax.tree.map(widen, args, is_leaf=_is_double))
    return jax.tree.map(narrow if narrows else rounded, results, is_leaf=_is_double)
