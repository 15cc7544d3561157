"""Where a predictor's arrays lie, and whose they are."""

import copy
import functools
import numbers
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from ntkbatch._core import arrays, compat
from ntkbatch._core.types import AnyArray
from ntkbatch._runtime.devices import default_device

_Tree = TypeVar("_Tree")


def in_one_piece(array: AnyArray) -> AnyArray:
    """An array that may be spread over a mesh, in one piece: on the host, unless it is traced."""
    if isinstance(array, jax.core.Tracer):
        return _replicated(array)
    if not isinstance(array, jax.Array):
        return array
    if len(array.sharding.device_set) == 1 and not isinstance(array.sharding, NamedSharding):
        return array
    if not array.is_fully_addressable:
        from jax.experimental import multihost_utils

        with compat.outside_transforms():
            return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def whole(array: AnyArray) -> AnyArray:
    """The same, but a JAX array stays one, and goes where the solvers work: the default device."""
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        return in_one_piece(array)
    if not array.committed:
        return array
    if array.sharding == compat.on_device(default_device()) and not compat.has_ambient_mesh():
        return array
    return jnp.asarray(np.asarray(in_one_piece(array)))


def _replicated(array: jax.Array) -> jax.Array:
    """Only explicit axes need it, whose sharding is part of the type."""
    if compat.explicit_mesh([array]) is None:
        return array
    sharding = compat.type_of(array).sharding
    if not any(sharding.spec):
        return array
    return compat.auto_axes(lambda x: x, NamedSharding(sharding.mesh, PartitionSpec()))(array)


def owned(tree: _Tree, most_stored_bytes: float = 0) -> _Tree:
    """`tree` with copies of the arrays that a user can change in place, and in new containers.

    Stored arrays stay on disk if together they are larger than `most_stored_bytes`.
    """
    stored = [leaf for leaf in jax.tree.leaves(tree) if arrays.is_stored(leaf)]
    reads = sum(leaf.size * leaf.dtype.itemsize for leaf in stored) <= most_stored_bytes

    def own(leaf: object) -> object:
        if arrays.is_stored(leaf):
            return np.array(arrays.in_memory(leaf)) if reads else leaf
        changeable = arrays.is_array(leaf) and not isinstance(leaf, jax.Array)
        return copy.deepcopy(leaf) if changeable else leaf

    return jax.tree.map(own, tree)


def with_own_arguments(function: Callable[..., object]) -> Callable[..., object]:
    """A `functools.partial` with copies of those arguments that are arrays, or trees of them."""

    def own(argument: object) -> object:
        leaves = jax.tree.leaves(argument)
        is_data = all(isinstance(x, np.ndarray | jax.Array | numbers.Number) for x in leaves)
        return (
            copy.deepcopy(argument)
            if is_data and not any(map(arrays.is_stored, leaves))
            else argument
        )

    if type(function) is not functools.partial:
        return function
    keywords = {name: own(argument) for name, argument in function.keywords.items()}
    return functools.partial(function.func, *map(own, function.args), **keywords)
