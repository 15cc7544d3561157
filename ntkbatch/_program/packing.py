"""A program as few arrays, since each argument of a compiled call costs time."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core.node import Node
from ntkbatch._core.types import Shape, TreeDef
from ntkbatch._program import structure
from ntkbatch._program.ops import Program

_MOST_SEPARATE = 8


class PackedProgram(Node):
    """A folded program, with the coefficients that are JAX arrays set apart.

    It is made outside the compiled call, whose size then doesn't grow with the depth. Making it
    runs no JAX operation, each of which would be compiled by itself under `vmap` or `grad`.
    """

    _children = ("known", "traced")
    known: Program
    traced: tuple[Array, ...]
    slots: tuple[bytes | None, ...]
    """For each leaf with traced entries, the index of each among `traced`, or -1 if it is known."""

    def __init__(self, program: Program, spatial: Shape, dtype: np.dtype) -> None:
        tree: TreeDef
        values, tree = jax.tree.flatten(program)
        traced = {id(value): value for value in values if isinstance(value, jax.Array)}
        order = {key: slot for slot, key in enumerate(traced)}
        slots = np.array([order.get(id(value), -1) for value in values], np.int32)
        known = np.array([0 if id(value) in order else value for value in values], dtype)
        places = structure.fold(tree.unflatten(range(len(values))), spatial, np.dtype(int))
        scalars = tuple(traced.values())
        self._set(
            known=jax.tree.map(lambda place: np.asarray(known[place]), places),
            traced=scalars if len(scalars) <= _MOST_SEPARATE else (jnp.stack(scalars),),
            slots=tuple(
                slots[place].tobytes() if slots[place].max() >= 0 else None
                for place in jax.tree.leaves(places)
            ),
        )

    def unpacked(self, dtype: np.dtype) -> Program:
        if not self.traced:
            return self.known
        traced = jnp.concatenate([lax.convert_element_type(x, dtype).ravel() for x in self.traced])

        def filled(leaf: Array, packed: bytes | None) -> Array:
            if packed is None:
                return leaf
            slots = np.frombuffer(packed, np.int32).reshape(leaf.shape)
            if slots.min() == slots.max():
                return lax.broadcast(lax.index_in_dim(traced, slots.max(), 0, False), leaf.shape)
            return jnp.where(slots >= 0, traced[np.maximum(slots, 0)], leaf)

        tree: TreeDef
        leaves, tree = jax.tree.flatten(self.known)
        return tree.unflatten(map(filled, leaves, self.slots))
