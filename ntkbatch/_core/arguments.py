"""Checking the arguments of layers, and making them hashable where they are static."""

import enum
import math
import numbers
import operator
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core.node import Node
from ntkbatch._core.spelling import suggestion
from ntkbatch._core.types import AnyArray, Scalar


def scalar(name: str, value: object) -> Scalar:
    """A hyperparameter: a float, or a 0-d JAX array, which may be traced."""
    if isinstance(value, jax.Array | np.ndarray) and value.ndim:
        raise ValueError(
            f"`{name}` must be a scalar, but has shape {value.shape}. To try several values, use "
            "`jax.vmap` or `ntkbatch.sweep`."
        )
    if isinstance(value, jax.Array) and not jnp.iscomplexobj(value):
        return value
    if isinstance(value, np.ndarray | np.generic):
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be a real number, but is {value!r}.")
    if not math.isfinite(value):
        raise ValueError(f"`{name}` must be finite, but is {value}.")
    return float(value)


def integer(name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(
            f"`{name}` sets the network's structure, so it must be a concrete integer, but is "
            f"{value!r}."
        ) from None


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, but is {value!r}.")
    return bool(value)


def positive(name: str, value: object) -> int:
    number = integer(name, value)
    if number < 1:
        raise ValueError(f"`{name}` must be at least 1, but is {number}.")
    return number


def sizes(name: str, values: object) -> tuple[int, ...]:
    """A tuple of positive integers."""
    if not isinstance(values, Iterable):
        raise TypeError(f"`{name}` must be a tuple of integers, such as (3, 3), but is {values!r}.")
    return tuple(positive(f"{name}[{i}]", value) for i, value in enumerate(values))


def choice(name: str, value: object, options: type[enum.Enum]) -> str:
    """The name of a member of `options`, given as that name or as the member."""
    value = value.value if isinstance(value, enum.Enum) else value
    if not isinstance(value, str) or value not in options.__members__:
        hint = suggestion(str(value), options.__members__)
        raise ValueError(f"{value!r} is not a valid {name}. {hint}")
    return value


def integers(name: str, values: object) -> tuple[int, ...]:
    """A tuple of integers, from one or from several."""
    if isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0:
        return tuple(integer(name, value) for value in values)
    return (integer(name, values),)


class Constant(Node):
    """A hyperparameter that is an array. Its shape is structure."""

    _children = ("value",)
    value: AnyArray | float
    shape: tuple[int, ...]

    def __init__(self, name: str, value: Any) -> None:
        value = value if isinstance(value, jax.Array) else np.array(value)
        if not jnp.issubdtype(value.dtype, jnp.number) and value.dtype != bool:
            raise TypeError(f"`{name}` must be an array of real numbers, but is {value!r}.")
        if jnp.iscomplexobj(value):
            raise TypeError(f"`{name}` must be real, but is complex.")
        scalar = isinstance(value, np.ndarray) and not value.ndim
        self._set(value=float(value) if scalar else value, shape=value.shape)

    def __repr__(self) -> str:
        known = not isinstance(self.value, jax.core.Tracer) and math.prod(self.shape) <= 16
        return repr(np.asarray(self.value).tolist()) if known else f"<array {self.shape}>"
