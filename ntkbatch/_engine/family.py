"""The kernels of several networks on the same examples, with the work that they have in common."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ntkbatch._core import arrays, compat
from ntkbatch._core.division import even_piece
from ntkbatch._core.hints import stored
from ntkbatch._core.traits import Family, KernelFunction
from ntkbatch._core.types import AnyArray, PyTree, TreeDef
from ntkbatch._engine.jobs import transfer
from ntkbatch._engine.tiler import Tiler

AnyKernelFn: TypeAlias = Callable[..., object]
"""One of ours, or a user's own."""


def can_map(function: AnyKernelFn, arguments: object) -> bool:
    """`vmap` would load an input that is on disk, and cannot see into a user's function."""
    on_disk = any(map(arrays.is_stored, jax.tree.leaves(arguments)))
    return isinstance(function, KernelFunction) and not on_disk


def groups(functions: Sequence[AnyKernelFn]) -> list[list[int]]:
    """The functions' places, gathered by the structure of their networks."""
    found: dict[Hashable, list[int]] = {}
    for index, function in enumerate(functions):
        key = jax.tree.structure(function) if isinstance(function, KernelFunction) else index
        found.setdefault(key, []).append(index)
    return list(found.values())


def parts(
    functions: Sequence[AnyKernelFn],
    most: int,
    args: Sequence[object] = (),
    kwargs: Mapping[str, object] | None = None,
) -> list[list[int]]:
    """The functions' places, in parts of at most `most` that `kernels` can take together.

    Without the arguments of the call, networks that start alike are taken to share their start,
    and so to give results of one form.
    """
    found = []
    for group in _families(functions, most, args, kwargs or {}):
        size = even_piece(len(group), most // len(group[0].places))
        found += [_places(group[start : start + size]) for start in range(0, len(group), size)]
    return found


def kernels(
    tiler: Tiler,
    functions: Sequence[AnyKernelFn],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> PyTree:
    """The results of one part, along a leading axis, within the limit of `tiler`."""
    found = _families(functions, len(functions), args, tiler.added | dict(kwargs))
    results, *others = (_together(tiler, group, args, kwargs) for group in found)
    if others:
        results = jax.tree.map(lambda *each: jnp.concatenate(each), results, *others)
    swaps = _swaps([place for group in found for place in _places(group)])
    return jax.tree.map(functools.partial(_reordered, swaps), results) if swaps else results


def _families(
    functions: Sequence[AnyKernelFn],
    most: int,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> list[list[Family]]:
    """All functions in families, some of one member. `vmap` can take those of each list."""
    own = cast(Sequence[KernelFunction], functions)
    alone = [Family([place], function) for place, function in enumerate(own)]
    is_uniform = isinstance(own[0], KernelFunction) and len(set(map(type, own))) == 1
    offered = own[0]._families(own, most) if is_uniform else alone
    shared, rest = [], [family for family in offered if len(family.places) == 1]
    for group in _by_structure([family for family in offered if len(family.places) > 1]):
        places, function = group[0]
        if not args or function._stands_in(own[places[-1]], *args, **kwargs):
            shared.append(group)
        else:
            rest += [alone[place] for place in _places(group)]
    return shared + _by_structure(sorted(rest, key=lambda family: family.places))


def _by_structure(families: list[Family]) -> list[list[Family]]:
    return [[families[i] for i in group] for group in groups([f.function for f in families])]


def _places(families: list[Family]) -> list[int]:
    return [place for family in families for place in family.places]


def _together(
    tiler: Tiler, group: list[Family], args: Sequence[object], kwargs: Mapping[str, object]
) -> PyTree:
    """The results of families of one structure, with one axis for all their members."""
    is_shared = len(group[0].places) > 1
    if is_shared and len(group) == 1:
        return tiler.with_function(group[0].function)(*args, **kwargs)
    stack = Stack.of([family.function for family in group])
    run = jax.vmap(lambda values: tiler.with_function(stack.rebuild(values))(*args, **kwargs))
    results = run(stack.columns)
    return jax.tree.map(_merged, results) if is_shared else results


def _merged(leaf: AnyArray) -> AnyArray:
    """With its first two axes as one."""
    shape = (leaf.shape[0] * leaf.shape[1], *leaf.shape[2:])
    if not isinstance(leaf, jax.Array):
        return leaf.reshape(shape)
    leaf = transfer.unsharded(leaf, 2)
    return leaf.reshape(shape) if compat.is_tracing() else compat.reshaped_in_place(leaf, shape)


def _swaps(places: list[int]) -> list[tuple[int, int]]:
    """The exchanges that move entry i of an array to `places[i]`."""
    places, swaps = list(places), []
    for i in range(len(places)):
        while (j := places[i]) != i:
            places[i], places[j] = places[j], j
            swaps.append((i, j))
    return swaps


def _reordered(swaps: list[tuple[int, int]], leaf: AnyArray) -> AnyArray:
    """In place, since the limit has room for the results only once."""
    if not isinstance(leaf, jax.Array):
        leaf = np.require(leaf, requirements="W")
        for i, j in swaps:
            leaf[[i, j]] = leaf[[j, i]]
        return leaf
    swap = _swapped if compat.is_tracing() else _swapped_in_place
    return swap(transfer.unsharded(leaf, 1), np.array(swaps, np.uint32))


def _swapped(array: jax.Array, swaps: AnyArray) -> jax.Array:
    def swap(array: jax.Array, pair: jax.Array) -> tuple[jax.Array, None]:
        # XLA would otherwise read the entries during the updates, from a copy of the whole.
        first, second = stored(jnp.stack([lax.dynamic_index_in_dim(array, i) for i in pair]))
        array = lax.dynamic_update_index_in_dim(array, second, pair[0], 0)
        return lax.dynamic_update_index_in_dim(array, first, pair[1], 0), None

    return lax.scan(swap, array, jnp.asarray(swaps))[0]


_swapped_in_place = jax.jit(_swapped, donate_argnums=0)


@dataclasses.dataclass(frozen=True)
class Stack:
    """Networks of one structure: the hyperparameters that vary, and how to put them back."""

    columns: list[AnyArray]
    rebuild: Callable[[Sequence[jax.Array]], AnyKernelFn]

    @classmethod
    def of(cls, functions: Sequence[AnyKernelFn]) -> "Stack":
        """What is the same in all is not mapped, so the work that it alone sets is shared."""
        treedef: TreeDef = jax.tree.structure(functions[0])
        by_leaf = list(zip(*map(jax.tree.leaves, functions), strict=True))
        keys = [tuple(v if type(v) is float else (id(v),) for v in values) for values in by_leaf]
        varying = {key: v for key, v in zip(keys, by_leaf, strict=True) if len(set(key)) > 1}
        if not varying and len(functions) > 1:  # Or `vmap` would copy the result, past the limit.
            varying = dict(zip(keys[:1], by_leaf, strict=False))

        def rebuild(values: Sequence[jax.Array]) -> AnyKernelFn:
            by_key = dict(zip(varying, values[1:], strict=True))
            leaves = (by_key.get(key, same[0]) for key, same in zip(keys, by_leaf, strict=True))
            return treedef.unflatten(leaves)

        return cls([np.arange(len(functions)), *map(jnp.asarray, varying.values())], rebuild)
