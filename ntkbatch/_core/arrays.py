"""Turning whatever users pass as data into arrays."""

import numbers
from typing import Any

import jax
import numpy as np


def is_array(value: Any) -> bool:
    """Whether `value` is an array or offers to become one."""
    return not isinstance(value, type) and (
        hasattr(value, "__array__") or hasattr(value, "__jax_array__")
    )


def is_stored(value: Any) -> bool:
    """Whether `value` lies on disk and is read by slicing: a memmap, or a Zarr or HDF5 array."""
    return isinstance(value, np.memmap) or (
        hasattr(value, "chunks")
        and hasattr(value, "__getitem__")
        and isinstance(getattr(value, "dtype", None), np.dtype)
    )


def as_array(value: Any) -> Any:
    """`value` as a JAX, NumPy or stored array, without reading or moving it."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            "A NumPy masked array would be computed as if nothing were masked. Pass "
            "`x.filled(value)` instead."
        )
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct) or is_stored(value):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    return np.asarray(value)


def as_examples(tree: Any, name: str) -> Any:
    """A tree of data with every leaf an array. Nested lists of numbers count as one array."""

    def convert(leaf: Any) -> Any:
        try:
            array = as_array(leaf)
        except ValueError as error:
            raise ValueError(
                f"`{name}` is not a rectangular array ({error}). Give every example one shape."
            ) from error
        if isinstance(array.dtype, np.dtype) and array.dtype.kind in "OSUMm":
            raise TypeError(
                f"`{name}` must hold numbers, but has a {type(leaf).__name__} of dtype "
                f"{array.dtype}. Convert it, for example with `np.asarray({name}, float)`."
            )
        return array

    return jax.tree.map(convert, tree, is_leaf=_is_list_of_numbers)


def _is_list_of_numbers(value: Any) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return isinstance(value[0], numbers.Number | np.bool_) or _is_list_of_numbers(value[0])
