"""The kernels of several networks on the same examples, with the work that they have in common."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import arrays
from ntkbatch._core.division import even_piece
from ntkbatch._core.traits import KernelFunction
from ntkbatch._core.types import AnyArray, PyTree, TreeDef
from ntkbatch._engine.tiler import Tiler

KernelFn: TypeAlias = Callable[..., object]


def can_map(function: KernelFn, arguments: object) -> bool:
    """`vmap` would load an input that is on disk, and cannot see into a user's function."""
    stored = any(map(arrays.is_stored, jax.tree.leaves(arguments)))
    return isinstance(function, KernelFunction) and not stored


def groups(functions: Sequence[KernelFn]) -> list[list[int]]:
    """The functions' places, gathered by the structure of their networks."""
    found: dict[Hashable, list[int]] = {}
    for index, function in enumerate(functions):
        key = jax.tree.structure(function) if isinstance(function, KernelFunction) else index
        found.setdefault(key, []).append(index)
    return list(found.values())


def parts(functions: Sequence[KernelFn], most: int) -> list[list[int]]:
    """The functions' places, in parts of at most `most` that `kernels` can take together."""
    return [
        group[start : start + size]
        for group in groups(functions)
        for size in [even_piece(len(group), most)]
        for start in range(0, len(group), size)
    ]


def kernels(
    batched: Tiler,
    functions: Sequence[KernelFn],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> PyTree:
    """The results of one part, along a leading axis, within the limit of `batched`."""
    stack = Stack.of(functions)
    return jax.vmap(lambda values: batched.with_function(stack.rebuild(values))(*args, **kwargs))(
        stack.columns
    )


@dataclasses.dataclass(frozen=True)
class Stack:
    """Networks of one structure: the hyperparameters that vary, and how to put them back."""

    columns: list[AnyArray]
    rebuild: Callable[[Sequence[jax.Array]], KernelFn]

    @classmethod
    def of(cls, functions: Sequence[KernelFn]) -> "Stack":
        """What is the same in all is not mapped, so the work that it alone sets is shared."""
        treedef: TreeDef = jax.tree.structure(functions[0])
        by_leaf = list(zip(*map(jax.tree.leaves, functions), strict=True))
        keys = [tuple(v if type(v) is float else (id(v),) for v in values) for values in by_leaf]
        varying = {key: v for key, v in zip(keys, by_leaf, strict=True) if len(set(key)) > 1}

        def rebuild(values: Sequence[jax.Array]) -> KernelFn:
            by_key = dict(zip(varying, values[1:], strict=True))
            leaves = (by_key.get(key, same[0]) for key, same in zip(keys, by_leaf, strict=True))
            return treedef.unflatten(leaves)

        return cls([np.arange(len(functions)), *map(jnp.asarray, varying.values())], rebuild)
