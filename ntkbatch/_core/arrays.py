"""The one conversion of users' data: inputs, labels and noise all become arrays here."""

import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core.types import AnyArray, PyTree


def is_array(value: object) -> bool:
    """Whether `value` is an array or offers to become one."""
    return not isinstance(value, type) and (
        hasattr(value, "__array__") or hasattr(value, "__jax_array__")
    )


def is_array_or_shape(leaf: object) -> bool:
    return is_array(leaf) or isinstance(leaf, jax.ShapeDtypeStruct)


def is_stored(value: object) -> bool:
    """Whether `value` lies on disk and is read by slicing: a memmap, or a Zarr or HDF5 array."""
    return isinstance(value, np.memmap) or (
        hasattr(value, "chunks")
        and hasattr(value, "__getitem__")
        and isinstance(getattr(value, "dtype", None), np.dtype)
    )


def is_traced(tree: object) -> bool:
    """Whether any leaf is a value of a transform, and so is not known yet."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_one_key(value: Any) -> bool:
    """Whether `value` is a single random key of JAX, typed or raw."""
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        return not value.ndim
    return getattr(value, "dtype", None) == np.uint32 and np.ndim(value) == 1


def as_array(value: Any) -> Any:
    """`value` as a JAX, NumPy or stored array. One that is stored is not read."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            "A NumPy masked array would be computed as if nothing were masked. Pass "
            "`x.filled(value)` instead."
        )
    if isinstance(value, jax.Array | jax.ShapeDtypeStruct) or is_stored(value):
        return value
    if hasattr(value, "__jax_array__"):
        return value.__jax_array__()
    return in_memory(value.toarray() if hasattr(value, "toarray") else value)


def in_memory(array: object) -> AnyArray:
    """`array`, read if it is stored, and in this machine's byte order."""
    if isinstance(array, jax.Array):
        return array
    loaded = np.asarray(array)
    return loaded if loaded.dtype.isnative else loaded.astype(loaded.dtype.newbyteorder("="))


def wraps_around(array: object, dtype: np.dtype | None = None) -> bool:
    """Whether it is a NumPy array of integers that do not fit `dtype`, by default that of JAX."""
    if not isinstance(array, np.ndarray | np.generic) or array.dtype.kind not in "iu":
        return False
    narrow = np.dtype(jax.dtypes.canonicalize_dtype(array.dtype) if dtype is None else dtype)
    if narrow.itemsize >= array.dtype.itemsize or not array.size:
        return False
    limits = np.iinfo(narrow)
    return bool(array.min() < limits.min or array.max() > limits.max)


def require_no_wrapping(array: object, dtype: np.dtype | None = None) -> None:
    if wraps_around(array, dtype):
        raise OverflowError(
            "An input holds integers that do not fit in JAX's 32 bits. Convert it to floating "
            "point, or enable `jax_enable_x64`."
        )


def as_inexact(x: jax.Array) -> jax.Array:
    """Integers and bools as floats, whose sums and products don't wrap around."""
    return x if jnp.issubdtype(jnp.result_type(x), jnp.inexact) else x * 1.0


def copied(tree: PyTree) -> PyTree:
    """`tree` with copies of its NumPy arrays, which their owner may go on to change in place."""
    return jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, tree)


def as_data(value: object, name: str) -> AnyArray:
    """One array of numbers, in memory, such as labels. It may share the memory of `value`."""
    array = _as_numbers(value, name)
    return in_memory(array) if is_stored(array) else array


def as_examples(tree: object, name: str, one_input: bool = False) -> PyTree:
    """A set of examples, with every leaf an array of numbers. Stored arrays are not read.

    Nested lists of numbers count as one array. If the set is known to be `one_input`, so does a
    list of arrays, which are then its rows.
    """
    if one_input and _is_rows(tree):
        return _as_numbers(tree, name)
    return jax.tree.map(lambda leaf: _as_numbers(leaf, name), tree, is_leaf=_is_list_of_numbers)


def second_set(x2: object) -> object:
    """`x2`, or None if it has None for each of several inputs."""
    is_absent = isinstance(x2, list | tuple) and x2 and all(second_set(x) is None for x in x2)
    return None if is_absent else x2


def _as_numbers(value: object, name: str) -> Any:
    try:
        if isinstance(value, list | tuple) and value and not _is_list_of_numbers(value):
            rows = [_as_numbers(row, name) for row in value]
            return (jnp if any(isinstance(row, jax.Array) for row in rows) else np).stack(rows)
        traced = isinstance(value, list | tuple) and any(isinstance(x, jax.Array) for x in value)
        array = jnp.asarray(value) if traced else as_array(value)
    except ValueError as error:
        raise ValueError(
            f"`{name}` is not a rectangular array ({error}). Give every example one shape."
        ) from error
    if not isinstance(array.dtype, np.dtype) or array.dtype.kind not in "OSTUMm":
        return array
    kinds = {type(entry) for entry in np.ravel(array)}
    if any(issubclass(kind, str | bytes) for kind in kinds):
        raise TypeError(
            f"`{name}` must hold numbers, but holds text. Turn classes into one-hot rows, as with "
            f"`np.asarray({name})[:, None] == np.unique({name})` or `pandas.get_dummies({name})`."
        )
    others = [k.__name__ for k in kinds if not issubclass(k, numbers.Number | np.bool_)]
    if others or array.dtype.kind != "O":
        raise TypeError(
            f"`{name}` must hold numbers, but holds {min(others or [str(array.dtype)])}. Give it "
            f"a number in every place: for missing values in a data frame, `{name}.fillna(0)`."
        )
    return np.asarray(array, float)  # As a data frame with columns of several types gives it.


def _is_rows(value: object) -> bool:
    """A tuple of sets is how several inputs are written, and is left to be refused as such."""
    if not isinstance(value, list | tuple) or not value or not is_array(value[0]):
        return False
    return isinstance(value, list) or np.ndim(value[0]) < 2


def _is_list_of_numbers(value: object) -> bool:
    if not isinstance(value, list | tuple) or not value:
        return False
    return isinstance(value[0], numbers.Number | np.bool_) or _is_list_of_numbers(value[0])
