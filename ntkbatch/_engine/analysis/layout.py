"""How a result is put together from tiles, learnt by looking at the results of small calls."""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from ntkbatch._core import arrays
from ntkbatch._core.types import AnyArray, PyTree, TreeDef
from ntkbatch._engine.analysis.call import Flag, is_kernel_like, resized
from ntkbatch._engine.jobs.job import BlockSpec

KeyPath = tuple[Hashable, ...]


class NotTileable(Exception):
    """The function cannot be cut into tiles. The message says why."""


class Sample(NamedTuple):
    """The result of one call: arrays as shapes and dtypes, anything else as it is."""

    rows: int
    columns: int
    treedef: TreeDef
    leaves: dict[KeyPath, Any]
    has_flag: bool

    @classmethod
    def of(cls, result: object, rows: int, columns: int) -> Self:
        has_flag = any(map(_has_flag, jax.tree.leaves(result, is_leaf=_has_flag)))
        leaves, treedef = _flattened(result)
        described = {
            path: BlockSpec(leaf.shape, leaf.dtype) if arrays.is_array(leaf) else leaf
            for path, leaf in leaves
        }
        return cls(rows, columns, treedef, described, has_flag)


@dataclasses.dataclass(frozen=True)
class Layout:
    treedef: TreeDef
    leaves: dict[KeyPath, Any]
    """By path: a `BlockSpec` for each array, and the final value of anything else."""
    has_flag: bool
    """Whether the result says if x1 is x2, which no single tile can know."""
    sizes: tuple[int, int]

    @classmethod
    def learn(
        cls, samples: Sequence[Sample], alone: Sample | None, sizes: tuple[int, int]
    ) -> "Layout":
        """From calls with both sets, and one with `x2=None` if that is how it will be called."""
        if any(sample.treedef != samples[0].treedef for sample in samples):
            raise NotTileable("the structure of its result depends on the number of examples")
        model = alone or samples[0]
        if not model.leaves.keys() <= samples[0].leaves.keys():
            raise NotTileable("its result with `x2=None` has other parts than that with two sets")
        leaves = {}
        for path, seen in model.leaves.items():
            values = [sample.leaves[path] for sample in samples]
            if not isinstance(seen, BlockSpec):
                dim = _dimension(values, samples, path)
                leaves[path] = seen if dim is None else sizes[dim]
                continue
            leaves[path] = spec = _spec(values, samples, path, sizes)
            if (seen.shape, seen.dtype) != (spec.block_shape(model[:2]), spec.dtype):
                raise NotTileable(f"{_name(path)} has another shape or dtype when `x2=None`")
        return cls(model.treedef, leaves, model.has_flag, sizes)

    @classmethod
    def whole(cls, sample: Sample) -> "Layout":
        return cls(sample.treedef, sample.leaves, sample.has_flag, (sample.rows, sample.columns))

    @property
    def ports(self) -> dict[KeyPath, BlockSpec]:
        return {path: leaf for path, leaf in self.leaves.items() if isinstance(leaf, BlockSpec)}

    def blocks(self, result: object, tile: Sequence[int]) -> list[AnyArray]:
        """The arrays of one tile's result. The reshape undoes a `squeeze` of a side of 1."""
        leaves = dict(_flattened(result)[0])
        return [leaves[path].reshape(spec.block_shape(tile)) for path, spec in self.ports.items()]

    def assemble(self, outputs: Sequence[object], x1_is_x2: Flag | None) -> PyTree:
        values = iter(outputs)
        result = self.treedef.unflatten(
            [next(values) if isinstance(leaf, BlockSpec) else leaf for leaf in self.leaves.values()]
        )
        return _with(result, *self.sizes, x1_is_x2) if self.has_flag else result


def _spec(
    seen: list[BlockSpec], samples: Sequence[Sample], path: KeyPath, sizes: tuple[int, int]
) -> BlockSpec:
    if len({len(spec.shape) for spec in seen}) > 1:
        raise NotTileable(f"the rank of {_name(path)} depends on the number of examples")
    by_axis = zip(*(spec.shape for spec in seen), strict=True)
    dims = [_dimension(lengths, samples, path) for lengths in by_axis]
    if dims.count(0) > 1 or dims.count(1) > 1:
        raise NotTileable(f"{_name(path)} pairs the examples of one set with each other")
    shape = [n if dim is None else sizes[dim] for n, dim in zip(seen[0].shape, dims, strict=True)]
    axes = tuple(dims.index(dim) if dim in dims else None for dim in (0, 1))
    return BlockSpec(tuple(shape), seen[0].dtype, axes, once=(True, True))


def _dimension(values: Sequence[object], samples: Sequence[Sample], path: KeyPath) -> int | None:
    """0 if the values are the samples' numbers of rows, 1 if of columns, None if constant."""
    for dim in (0, 1):
        if list(values) == [sample[dim] for sample in samples]:
            return dim
    if any(value != values[0] for value in values):
        raise NotTileable(f"{_name(path)} grows with the examples, but not by one axis for each")
    return None


def _name(path: KeyPath) -> str:
    return f"result{jax.tree_util.keystr(path)}"


def _has_flag(value: object) -> bool:
    return is_kernel_like(value) or "x1_is_x2" in getattr(value, "_fields", ())


def _flattened(result: object) -> tuple[list[tuple[KeyPath, Any]], TreeDef]:
    """Without what differs between tiles. A Python float is a result; an int is part of a shape."""
    leaves, treedef = jax.tree_util.tree_flatten_with_path(_with(result, -1, -1, None))
    return [(path, np.float64(x) if type(x) is float else x) for path, x in leaves], treedef


def _with(result: object, n1: int, n2: int, x1_is_x2: Flag | None) -> object:
    def update(part: Any) -> object:
        if is_kernel_like(part):
            return resized(part, n1, n2).replace(x1_is_x2=x1_is_x2)
        return part._replace(x1_is_x2=x1_is_x2) if _has_flag(part) else part

    return jax.tree.map(update, result, is_leaf=_has_flag)


def mirrored(spec: BlockSpec, diagonal_spatial: bool) -> BlockSpec:
    """`spec` with the permutation under which a kernel of a set with itself is unchanged."""
    if None in spec.axes:
        return spec
    # The results of a family of networks have an axis before those of the examples.
    lead = 1 if spec.axes == (1, 2) else 0
    order = np.arange(len(spec.shape) - lead)
    order[: 2 if diagonal_spatial else len(order) // 2 * 2] ^= 1
    order = np.concatenate([np.arange(lead), lead + order])
    return dataclasses.replace(spec, mirror=tuple(order.tolist()))
