"""How a kernel's matrices follow a linear map of the outputs that they describe.

The functions take a `Kernel` whose spatial axes are in natural order, and return its changed
fields. An axis of the outputs appears in a matrix twice, once for each side, or once if only its
diagonal is kept.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any, NamedTuple, Protocol, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import symbolic
from ntkbatch._core.types import AnyArray, Shape

DimensionNumbers = tuple[tuple[Sequence[int], Sequence[int]], tuple[Sequence[int], Sequence[int]]]
"""As for `lax.dot_general`."""
Entry = int | slice | np.ndarray | EllipsisType | None
"""One part of an index."""


class KernelLike(Protocol):
    """What is read here of a `Kernel`, whose own methods call these functions."""

    @property
    def cov2(self) -> Array | None: ...
    @property
    def diagonal_batch(self) -> bool: ...
    @property
    def diagonal_spatial(self) -> bool: ...
    @property
    def shape1(self) -> Shape: ...
    @property
    def shape2(self) -> Shape: ...
    @property
    def batch_axis(self) -> int: ...
    @property
    def channel_axis(self) -> int: ...
    def replace(self, **changes: object) -> Self: ...


class Matrix(NamedTuple):
    """One of a kernel's arrays."""

    name: str
    value: Array
    sets: tuple[int, int]
    """The set of examples on each side: 0 for x1, 1 for x2."""
    where: dict[int, tuple[int, int]]
    """For each axis of the outputs but the channels, its two sides' axes in `value`."""


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    sizes = list(shape)
    sizes[axis] = size
    return tuple(sizes)


def spatial_axes(k: KernelLike) -> list[int]:
    ndim = len(k.shape1)
    others = [axis % ndim for axis in (k.batch_axis, k.channel_axis) if axis is not None]
    return [axis for axis in range(ndim) if axis not in others]


def matrices(k: KernelLike) -> Iterator[Matrix]:
    """Those that are there, but for a 0-d zero NTK."""
    for name, sets in (("nngp", (0, 1)), ("ntk", (0, 1)), ("cov1", (0, 0)), ("cov2", (1, 1))):
        value = getattr(k, name)
        if value is None or not np.ndim(value):
            continue
        single = {k.batch_axis % len(k.shape1): k.diagonal_batch and sets != (0, 1)}
        single |= dict.fromkeys(spatial_axes(k), k.diagonal_spatial)
        where, count = {}, 0
        for axis, once in single.items():
            where[axis] = count, count + (not once)
            count += 2 - once
        yield Matrix(name, value, sets, where)


def on_side(m: Matrix, side: int, values: Array, channel_axis: int) -> Array:
    """`values`, laid out as the outputs with one channel, reshaped to broadcast against `m`."""
    values = values.transpose(*m.where, channel_axis % values.ndim)
    shape = [1] * m.value.ndim
    for pair, size in zip(m.where.values(), values.shape, strict=False):
        shape[pair[side]] = size
    return values.reshape(shape)


def masked(k: KernelLike, mask1: Array | None, mask2: Array | None) -> dict[str, object]:
    """Zeroes the entries of positions at which all channels are hidden."""
    masks = mask1, mask1 if mask2 is None and k.cov2 is None else mask2
    changes: dict[str, object] = {"mask1": mask1, "mask2": mask2}
    for m in matrices(k):
        value = m.value
        for side, which in enumerate(m.sets):
            if (mask := masks[which]) is not None:
                hidden = jnp.all(mask, k.channel_axis, keepdims=True)
                value = jnp.where(on_side(m, side, hidden, k.channel_axis), 0, value)
        changes[m.name] = value
    return changes


def along(k: KernelLike, axis: int, linear: Callable[[Array, int], Array]) -> dict[str, object]:
    """Applies `linear(array, its axis)` to both sides of one axis of the outputs."""
    changes: dict[str, object] = {}
    for m in matrices(k):
        value = m.value
        for own in set(m.where[axis]):
            value = linear(value, own)
        changes[m.name] = value
    return changes


class Product(NamedTuple):
    """The axes of a `dot_general` of the outputs with a constant."""

    contracted: dict[int, int]
    """From an axis of the outputs to the constant's."""
    shared: dict[int, int]
    result: list[tuple[bool, int]]
    """For each axis of the result, whether the outputs supply it, and as which of their axes."""

    @classmethod
    def of(cls, numbers: DimensionNumbers, on_left: bool, ndim: int, other_ndim: int) -> "Product":
        """`on_left` says whether the outputs are the left operand."""
        step = 1 if on_left else -1
        contracted, shared = (dict(zip(*pair[::step], strict=True)) for pair in numbers)
        taken = contracted | shared
        own = [(True, axis) for axis in range(ndim) if axis not in taken]
        other = [(False, axis) for axis in range(other_ndim) if axis not in taken.values()]
        first, second = (own, other)[::step]
        return cls(contracted, shared, [(True, axis) for axis in shared] + first + second)

    def shape(self, shape: Shape, other: Shape) -> Shape:
        return tuple(shape[axis] if own else other[axis] for own, axis in self.result)

    def moved(self, axis: int) -> int | None:
        return None if axis in self.contracted else self.result.index((True, axis))


def product_layout(
    k: KernelLike, product: Product, other1: Shape, other2: Shape, who: str
) -> dict[str, object]:
    """The static fields after a `dot_general`. Raises if the kernel doesn't determine it."""
    batch, channel = (axis % len(k.shape1) for axis in (k.batch_axis, k.channel_axis))
    if channel in product.contracted | product.shared:
        raise ValueError(
            f"{who} has the channel axis, {channel}, in `dimension_numbers`, but that axis is "
            "infinite in a kernel. Leave it out, or use Dense."
        )
    for axis in product.contracted:
        name = "diagonal_batch" if axis == batch else "diagonal_spatial"
        if getattr(k, name):
            raise ValueError(
                f"{who} sums over axis {axis}, but the kernel holds only that axis's diagonal. "
                f"Compute it with `{name}=False`."
            )
    return {
        "shape1": product.shape(k.shape1, other1),
        "shape2": product.shape(k.shape2, other2),
        "batch_axis": product.moved(batch),
        "channel_axis": product.moved(channel),
    }


def multiplied(k: KernelLike, product: Product, other1: Array, other2: Array) -> dict[str, object]:
    """The matrices after a `dot_general`."""
    batch, channel = (axis % len(k.shape1) for axis in (k.batch_axis, k.channel_axis))
    order = sorted(product.result, key=lambda entry: entry != (True, batch))
    order.remove((True, channel))
    partners = {other: own for own, other in (product.contracted | product.shared).items()}
    changes: dict[str, object] = {}
    for m in matrices(k):
        labels = {(True, axis): pair for axis, pair in m.where.items()}
        for axis in range(other1.ndim):
            new = m.value.ndim + 2 * axis
            fresh = new, new + (not k.diagonal_spatial)
            labels[False, axis] = m.where[partners[axis]] if axis in partners else fresh
        operands: list[Any] = [m.value, list(range(m.value.ndim))]
        for side, which in enumerate(m.sets):
            other = jnp.asarray((other1, other2)[which], m.value.dtype)
            operands += [other, [labels[False, axis][side] for axis in range(other.ndim)]]
        result = [label for entry in order for label in sorted(set(labels[entry]))]
        changes[m.name] = jnp.einsum(*operands, result, precision=lax.Precision.HIGHEST)
    return changes


def spelled_out(idx: Entry | tuple[Entry, ...], ndim: int, who: str) -> list[Entry]:
    """An index with an entry for each axis, and None for each new one."""
    entries = list(idx) if isinstance(idx, tuple) else [idx]
    missing = ndim - sum(entry is not None and entry is not ... for entry in entries)
    dots = [i for i, entry in enumerate(entries) if entry is ...]
    if missing < 0 or len(dots) > 1:
        raise IndexError(f"{who} has the index {idx}, which doesn't suit {ndim} axes. Shorten it.")
    at = dots[0] if dots else len(entries)
    return [*entries[:at], *[slice(None)] * missing, *entries[at + 1 :]]


def is_whole(entry: Entry) -> bool:
    return isinstance(entry, slice) and entry == slice(None)


def _is_integer(entry: object) -> bool:
    return (
        entry is not None
        and not isinstance(entry, slice)
        and not getattr(entry, "ndim", isinstance(entry, list))
    )


def _reach(entry: Any) -> int:
    """The least size of an axis that these integers can index."""
    return int(max(np.max(entry) + 1, -np.min(entry)))


def indexed_shape(shape: Shape, entries: Sequence[Any]) -> Shape:
    for size, entry in zip(shape, (e for e in entries if e is not None), strict=True):
        if isinstance(entry, slice):
            continue
        if not symbolic.any_in([size]):
            np.broadcast_to(False, size)[entry]  # Raises if it is out of range.
        elif np.size(entry) and symbolic.least(size, needed := _reach(entry)) != needed:
            raise IndexError(f"a symbolic axis needs the constraint '{size} >= {needed}'")
    if symbolic.any_in(shape):
        return jax.eval_shape(lambda: jnp.zeros(shape, bool)[tuple(entries)]).shape
    return np.empty((*shape, 0))[tuple(entries)].shape[:-1]  # The last axis saves the memory.


def index_layout(k: KernelLike, entries: Sequence[Any], who: str) -> dict[str, object]:
    """The static fields after indexing. Raises if the kernel doesn't determine it."""
    places = [i for i, entry in enumerate(entries) if entry is not None]
    batch, channel = places[k.batch_axis], places[k.channel_axis]
    if not is_whole(entries[channel]):
        raise NotImplementedError(
            f"{who} indexes the channel axis, which is infinite in a kernel. Give that axis `:`."
        )
    if _is_integer(entries[batch]):
        raise NotImplementedError(
            f"{who} would remove the batch axis, which a kernel needs. Index it with a slice."
        )
    picks = [i for i in places if not isinstance(entries[i], slice)]
    ranks = sum(np.ndim(entries[i]) for i in picks)
    if ranks > 1 or (ranks and picks[-1] - picks[0] >= len(picks)):
        raise NotImplementedError(
            f"{who} has an index that merges or reorders axes. Use one list of integers at most, "
            "and index other axes in a layer of their own."
        )
    return {
        "shape1": indexed_shape(k.shape1, entries),
        "shape2": indexed_shape(k.shape2, entries),
        "batch_axis": batch - sum(map(_is_integer, entries[:batch])),
        "channel_axis": channel - sum(map(_is_integer, entries[:channel])),
    }


def indexed(k: KernelLike, entries: Sequence[Any]) -> dict[str, object]:
    """The matrices after indexing."""
    own = [entry for entry in entries if entry is not None]
    layout = index_layout(k, entries, "The index")
    after = k.replace(**layout)
    group = 1 if k.diagonal_spatial else 2
    changes: dict[str, object] = {}
    for m in matrices(k):
        value = m.value
        for axis, pair in reversed(m.where.items()):
            entry = own[axis]
            entry = operator.index(entry) if _is_integer(entry) else entry
            for at in sorted(set(pair), reverse=True):
                value = value if is_whole(entry) else value[(slice(None),) * at + (entry,)]
        lead = m.value.ndim - group * (len(m.where) - 1)
        shapes = [(after.shape1, after.shape2)[which] for which in m.sets[:group]]
        tail = [shape[axis] for axis in spatial_axes(after) for shape in shapes]
        changes[m.name] = value.reshape(*value.shape[:lead], *tail)  # Adds the new axes.
    return changes


def full_mask(mask: AnyArray, shape: Shape, channel_axis: int) -> Array:
    """`mask` broadcast to `shape` along every axis but the channels."""
    return jnp.broadcast_to(mask, with_size(shape, channel_axis, mask.shape[channel_axis]))
