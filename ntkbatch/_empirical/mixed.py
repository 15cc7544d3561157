"""Trees that mix arrays with strings, functions and flags, in a form that `jit` takes."""

from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax

from ntkbatch._core import arrays
from ntkbatch._core.node import Node
from ntkbatch._core.types import PyTree, TreeDef

Value = TypeVar("Value")


def _loaded(leaf: object) -> object:
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        return leaf
    array = arrays.as_data(leaf, "argument")
    arrays.require_no_wrapping(array)
    return array


class Mixed(Node):
    """Any tree, as a pytree whose leaves are its arrays. All else in it is static."""

    _children = ("arrays",)
    arrays: list[Any]
    treedef: TreeDef
    rest: tuple[tuple[type, object] | None, ...]
    """None for each array. The type tells 1, 1.0 and True apart."""

    def __init__(self, tree: object) -> None:
        leaves, treedef = jax.tree.flatten(tree)
        self._set(
            arrays=[_loaded(leaf) for leaf in leaves if arrays.is_array_or_shape(leaf)],
            treedef=treedef,
            rest=tuple(
                None if arrays.is_array_or_shape(leaf) else (type(leaf), leaf) for leaf in leaves
            ),
        )

    def tree(self) -> PyTree:
        values = iter(self.arrays)
        return self.treedef.unflatten([next(values) if x is None else x[1] for x in self.rest])

    def holding(self, values: Sequence[object]) -> Self:
        """The same tree with other arrays."""
        return self._replace(arrays=list(values))

    def of_arrays(self, values: Sequence[Value]) -> list[Value]:
        """Of one value for each leaf of the tree, those that go with its arrays."""
        return [value for value, x in zip(values, self.rest, strict=True) if x is None]

    @property
    def is_frozen(self) -> bool:
        """Whether nothing static in it could change unseen, so that its program can be kept."""
        return all(
            x is None or callable(x[1]) or x[0].__hash__ not in (None, object.__hash__)
            for x in self.rest
        )


def spread(prefix: object, tree: object) -> list[Any]:
    """For each leaf of `tree`, the leaf of `prefix` above it. None counts as a leaf of `prefix`."""
    treedef: TreeDef
    values, treedef = jax.tree.flatten(prefix, is_leaf=lambda x: x is None)
    parts = zip(values, treedef.flatten_up_to(tree), strict=True)
    return [value for value, part in parts for _ in jax.tree.leaves(part)]
