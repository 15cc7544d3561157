"""Reading operands, wherever they lie, as the arrays that a job expects."""

from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any, Protocol, TypeAlias, TypeGuard

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from ntkbatch._core import arrays, compat, sameness, symbolic
from ntkbatch._core.types import AnyArray, Shape
from ntkbatch._engine.jobs.job import BlockSpec
from ntkbatch._runtime import devices

_SLAB_BYTES = 2**20
_close = jax.jit(sameness.same_set)
Window: TypeAlias = slice | tuple[slice, ...] | EllipsisType


class Sliceable(Protocol):
    """An array on a device, on the host or on disk."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...

    def __getitem__(self, index: Any, /) -> Any: ...


Operand: TypeAlias = Sliceable | np.generic | float
"""An input of a job. A hyperparameter may be a Python number."""


def _is_on_host(operand: Operand) -> TypeGuard[Sliceable]:
    """Whether it is an array that JAX has yet to read."""
    return hasattr(operand, "shape") and not isinstance(operand, jax.Array)


def describe(operand: Operand) -> BlockSpec:
    """The operand as JAX would see it."""
    if not _is_on_host(operand):
        aval = compat.type_of(operand)
        varying = compat.varying_axes(operand)
        return BlockSpec(aval.shape, aval.dtype, weak_type=aval.weak_type, varying=varying)
    dtype = np.dtype(operand.dtype).newbyteorder("=")
    if dtype == np.longdouble:
        dtype = np.dtype(float)
    return BlockSpec(tuple(operand.shape), np.dtype(jax.dtypes.canonicalize_dtype(dtype)))


def read(operand: Any, spec: BlockSpec, window: Window = ...) -> AnyArray:
    """The part of an operand in `window`, in the spec's dtype."""
    if not _is_on_host(operand):
        return operand if window is ... else sliced(operand, window)
    part = np.asarray(operand[window])
    arrays.require_no_wrapping(part, spec.dtype)
    return part.astype(spec.dtype, copy=False)


def sliced(array: Sliceable, window: Window) -> AnyArray:
    """`array[window]`, also where it cuts across shards, which explicit mesh axes forbid.

    A part of an array that lies on several devices comes through the host, and so suits any mesh.
    """
    if not isinstance(array, jax.Array):
        return array[window]
    if isinstance(array, jax.core.Tracer):
        return unsharded(array)[window]
    if len(array.sharding.device_set) > 1:
        return to_numpy(array)[window]
    with compat.outside_transforms():
        return array[window]


def unsharded(array: jax.Array, axes: int | None = None) -> jax.Array:
    """`array` with no explicit mesh axis along its leading `axes`, or along any."""
    if (mesh := compat.explicit_mesh([array])) is None:
        return array
    names = compat.type_of(array).sharding.spec
    kept = [None if axes is None or axis < axes else name for axis, name in enumerate(names)]
    if tuple(kept) == tuple(names):
        return array
    return compat.reshard(array, NamedSharding(mesh, PartitionSpec(*kept)))


def with_auto_axes(array: AnyArray) -> AnyArray:
    """The same buffers, with a sharding that is no part of their type. A tracer stays as it is."""
    if isinstance(array, jax.core.Tracer) or not isinstance(array, jax.Array):
        return array
    sharding = array.sharding
    if not (isinstance(sharding, NamedSharding) and getattr(sharding.mesh, "explicit_axes", None)):
        return array
    mesh = Mesh(np.asarray(sharding.mesh.devices), sharding.mesh.axis_names)
    with compat.outside_transforms():
        return jax.device_put(array, NamedSharding(mesh, sharding.spec))


def slabs(shape: Sequence[int], itemsize: int) -> Iterator[Window]:
    """Windows that cover an array in order, about a mebibyte at a time."""
    if not shape:
        yield ...
        return
    step = max(1, _SLAB_BYTES // max(1, itemsize * int(np.prod(shape[1:]))))
    yield from (slice(start, start + step) for start in range(0, shape[0], step))


def are_equal(first: Sequence[Sliceable], second: Sequence[Sliceable]) -> jax.Array | np.bool_:
    """Whether two sets of examples are the same, to the rounding of float64."""
    shapes = [a.shape for a in first], [b.shape for b in second]
    if len(first) != len(second) or not all(map(symbolic.may_equal, *shapes)):
        return np.bool_(False)
    equal: jax.Array | np.bool_ = np.bool_(True)
    for a, b in zip(first, second, strict=True):
        if a is b:
            continue
        spec_a, spec_b = describe(a), describe(b)
        if isinstance(a, jax.Array) and isinstance(b, jax.Array):
            equal &= _close(a, b)
        elif isinstance(a, jax.core.Tracer) or isinstance(b, jax.core.Tracer):
            equal &= _close(read(a, spec_a), read(b, spec_b))
        else:
            windows = slabs(a.shape, spec_a.dtype.itemsize)
            with compat.outside_transforms():
                equal &= all(_close(read(a, spec_a, w), read(b, spec_b, w)) for w in windows)
    return equal


def placed(array: AnyArray, sharding: Sharding) -> jax.Array:
    if isinstance(array, jax.Array) and array.sharding == sharding:
        return array
    if not sharding.is_fully_addressable and getattr(array, "is_fully_addressable", True):
        array = np.asarray(array)  # The one form that every JAX spreads over processes.
    return jax.device_put(with_auto_axes(array), sharding)


def to_numpy(array: AnyArray) -> np.ndarray:
    """The whole array. If it lies on several processes, each of them must ask."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        from jax.experimental import multihost_utils

        with compat.outside_transforms():
            array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def addressable(groups: Sequence[Sequence[Operand]]) -> list[list[Operand]]:
    """`groups`, with each array that lies on several processes gathered by all of them, once."""
    spanning = {
        id(operand): operand
        for group in groups
        for operand in group
        if isinstance(operand, jax.Array) and not operand.is_fully_addressable
    }
    gathered: dict[int, Operand] = {key: to_numpy(array) for key, array in spanning.items()}
    return [[gathered.get(id(operand), operand) for operand in group] for group in groups]


def to_host(array: AnyArray) -> AnyArray:
    """As in neural-tangents, a JAX array on the CPU. Without a CPU backend, a NumPy array."""
    array = to_numpy(array)
    if not devices.has_cpu_backend():
        return array
    cpu = jax.local_devices(backend="cpu")[0]
    # Under `jax.set_mesh`, nothing can be computed with an array that is committed to one device.
    target = None if compat.has_ambient_mesh() else cpu
    with compat.outside_transforms(), jax.default_device(cpu):
        return jax.device_put(array, target)
