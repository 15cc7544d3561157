"""A program as few arrays, since each argument of a compiled call costs time."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core.node import Node
from ntkbatch._core.types import AnyArray, Shape, TreeDef
from ntkbatch._program import structure
from ntkbatch._program.ops import Program

_MOST_SEPARATE = 8


class PackedProgram(Node):
    """A folded program, with the coefficients that are JAX arrays set apart.

    It is made outside the compiled call, whose size then doesn't grow with the depth. Making it
    runs no JAX operation, each of which would be compiled by itself under `vmap` or `grad`.
    """

    _children = ("known", "traced")
    known: AnyArray
    """Every leaf, flattened, one after another."""
    traced: tuple[Array, ...]
    tree: TreeDef
    shapes: tuple[Shape, ...]
    slots: bytes
    """For each entry of `known`, the index of the one among `traced` that replaces it, or -1."""

    def __init__(self, program: Program, spatial: Shape, dtype: np.dtype) -> None:
        values, tree = jax.tree.flatten(program)
        traced = {id(value): value for value in values if isinstance(value, jax.Array)}
        order = {key: slot for slot, key in enumerate(traced)}
        indices = jax.tree.unflatten(tree, range(len(values)))
        places, folded = jax.tree.flatten(structure.fold(indices, spatial, np.dtype(int)))
        entries = [values[index] for place in places for index in place.flat]
        scalars = tuple(traced.values())
        self._set(
            known=np.array([0 if id(value) in order else value for value in entries], dtype),
            traced=scalars if len(scalars) <= _MOST_SEPARATE else (jnp.stack(scalars),),
            tree=folded,
            shapes=tuple(place.shape for place in places),
            slots=np.array([order.get(id(value), -1) for value in entries], np.int32).tobytes(),
        )

    def unpacked(self, dtype: np.dtype) -> Program:
        slots, values = np.frombuffer(self.slots, np.int32), jnp.asarray(self.known)
        for slot, traced in enumerate(self.traced):
            traced = lax.convert_element_type(traced, dtype)
            if traced.ndim:
                values = jnp.where(slots >= 0, traced[np.maximum(slots, 0)], values)
            else:
                values = lax.select(slots == slot, lax.broadcast(traced, values.shape), values)
        constants, leaves, start = lax.stop_gradient(values), [], 0
        for shape in self.shapes:
            end = start + math.prod(shape)
            source = values if slots[start:end].max() >= 0 else constants
            leaves.append(lax.slice(source, (start,), (end,)).reshape(shape))
            start = end
        return self.tree.unflatten(leaves)
