"""The results of a sweep, gathered from its parts."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core.types import AnyArray, PyTree, TreeDef
from ntkbatch._engine.jobs import transfer

Placer: TypeAlias = Callable[[AnyArray], AnyArray]


class Results:
    """Those of all points, in the order of the grid. A point that has none gets NaN."""

    def __init__(self, count: int) -> None:
        self._lacking = np.ones(count, bool)
        self._void = np.zeros(count, bool)
        self._treedef: TreeDef | None = None
        self._totals: list[AnyArray] = []

    @property
    def is_empty(self) -> bool:
        return self._treedef is None

    def add_one(self, index: int, result: object) -> None:
        def expand(leaf: object) -> AnyArray:
            return (leaf if isinstance(leaf, jax.Array) else np.asarray(leaf))[None]

        self.add([index], jax.tree.map(expand, result))

    def add_void(self, index: int, result: object) -> None:
        """A result whose numbers mean nothing. Its flags are kept."""
        self.add_one(index, result)
        self._void[index] = True

    def add(self, indices: list[int], results: object) -> None:
        leaves, treedef = jax.tree.flatten(results)
        if self._treedef is None:
            self._treedef = treedef
            self._totals = [np.zeros((len(self._void), *x.shape[1:]), x.dtype) for x in leaves]
        shapes = [[x.shape[1:] for x in group] for group in (self._totals, leaves)]
        if treedef != self._treedef or shapes[0] != shapes[1]:
            raise ValueError(
                f"The points of this sweep give results of different forms: {shapes[0]} and "
                f"{shapes[1]}. Ask for kernels by name with `get`, or bring them to one shape "
                "with `reduce`."
            )
        for position, (total, leaf) in enumerate(zip(self._totals, leaves, strict=True)):
            if isinstance(leaf, jax.core.Tracer) or isinstance(total, jax.Array):
                total = jnp.asarray(total).at[np.array(indices)].set(transfer.unsharded(leaf))
            else:
                total = total.astype(np.result_type(total, leaf.dtype), copy=False)
                total[indices] = transfer.to_numpy(leaf)
            self._totals[position] = total
        self._lacking[indices] = False

    def stacked(self, places: Sequence[Placer] = ()) -> PyTree:
        """The results along a leading axis, each put on its devices by one of `places`."""

        def finish(total: AnyArray, place: Placer) -> AnyArray:
            if isinstance(total, jax.Array):
                return total
            keeps_precision = transfer.describe(total).dtype != total.dtype  # JAX would cut it.
            if (unknown := self._lacking | self._void & (total.dtype != bool)).any():
                total = total.astype(np.result_type(total, np.float32))
                total[unknown] = np.nan
            return total if keeps_precision else place(total)

        if len(places) != len(self._totals):
            places = [jnp.asarray] * len(self._totals)
        assert self._treedef is not None
        return self._treedef.unflatten(map(finish, self._totals, places))
