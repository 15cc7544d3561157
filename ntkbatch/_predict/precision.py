"""Linear algebra in float64, whether or not `jax_enable_x64` is set."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._core import arrays, wide
from ntkbatch._core.node import Node
from ntkbatch._runtime.devices import default_device


class Double(Node):
    """A float64 array where JAX has none: the sum of two float32 ones, good to 48 bits."""

    _children = ("high", "low")
    high: Any
    low: Any

    def __init__(self, high: Any, low: Any = None) -> None:
        """With `high` alone, it marks a result of `call` that is to keep its precision."""
        self._set(high=high, low=low)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.high.shape


def _is_double(value: Any) -> bool:
    return isinstance(value, Double)


def is_available() -> bool:
    """Whether the hardware computes in float64."""
    return bool(default_device().platform != "tpu")


def can_widen() -> bool:
    """Whether `call` computes in a wider type than JAX does outside it."""
    return wide.is_needed(np.float64) and is_available()


def held(value: Any) -> Any:
    """A user's array as a JAX array of floats, or a `Double` if that would round it."""
    if isinstance(value, Double):
        return value
    array = arrays.as_examples(value, "an argument")
    if isinstance(array, list | tuple) and all(map(arrays.is_array, array)):
        array = (jnp if any(isinstance(row, jax.Array) for row in array) else np).array(array)
    if not arrays.is_array(array):
        raise TypeError(f"Kernels and labels must be arrays, but one is {type(value).__name__}.")
    if not isinstance(array, jax.Array):
        array = np.asarray(array[...])
        if array.dtype == np.float64 and can_widen():
            with np.errstate(over="ignore", invalid="ignore"):
                high = array.astype(np.float32)
                return Double(jnp.asarray(high), jnp.asarray((array - high).astype(np.float32)))
    if jnp.iscomplexobj(array):
        raise TypeError("Kernels and labels must be real, but an argument is complex.")
    return jnp.asarray(array, None if jnp.issubdtype(array.dtype, jnp.floating) else float)


def rounded(tree: Any) -> Any:
    """`tree` with each `Double` as an ordinary array."""
    return jax.tree.map(lambda x: x.high if _is_double(x) else x, tree, is_leaf=_is_double)


def epsilon(array: Any) -> float:
    """The relative size of the last digit that `array` holds."""
    return 2.0**-46 if _is_double(array) else float(jnp.finfo(array.dtype).eps)


def call(function: Callable[..., Any], *args: Any) -> Any:
    """`function` on `args` made float64. Its results are rounded, but for those marked `Double`."""
    return _run(functools.partial(_between, function, can_widen()), *args)


def precise(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` compiled, and run as by `call` unless `widen=False`. Its keywords are static."""

    def body(narrows: bool, static: Any, *args: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return _between(functools.partial(function, **dict(static)), narrows, *args)

    compiled = jax.jit(body, static_argnums=(0, 1))

    @functools.wraps(function)
    def run(*args: Any, widen: bool = True, **static: Any) -> Any:
        if not widen:
            return compiled(False, tuple(static.items()), *args)
        return _run(functools.partial(compiled, can_widen(), tuple(static.items())), *args)

    return run


def _run(function: Callable[..., Any], *args: Any) -> Any:
    return wide.call(function, *args) if can_widen() else function(*args)


def _between(function: Callable[..., Any], narrows: bool, *args: Any) -> Any:
    def widen(x: Any) -> Any:
        if _is_double(x):
            return widen(x.high) + widen(x.low)
        return jnp.asarray(x, float) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x

    def narrow(x: Any) -> Any:
        if not _is_double(x):
            return wide.narrowed(x)
        if x.high.dtype != np.float64:
            return x.high
        # XLA may drop a conversion to float32 and back, and keeps `reduce_precision`.
        high = lax.reduce_precision(x.high, exponent_bits=8, mantissa_bits=23)
        return Double(high.astype(np.float32), (x.high - high).astype(np.float32))

    results = function(*jax.tree.map(widen, args, is_leaf=_is_double))
    return jax.tree.map(narrow, results, is_leaf=_is_double) if narrows else rounded(results)
