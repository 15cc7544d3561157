"""Reading operands, wherever they lie, as the arrays that a job expects."""

from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any, Protocol, TypeAlias, TypeGuard

import jax
import numpy as np
from jax.sharding import Sharding

from ntkbatch._core import compat, sameness, symbolic
from ntkbatch._core.types import AnyArray, Shape
from ntkbatch._engine.jobs.job import BlockSpec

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
        return operand if window is ... else operand[window]
    part = np.asarray(operand[window])
    converted = part.astype(spec.dtype, copy=False)
    if part.dtype.kind in "iu" and converted is not part and not np.array_equal(converted, part):
        raise OverflowError(
            f"An input holds integers that do not fit JAX's {spec.dtype}. Convert it to floating "
            "point, or enable `jax_enable_x64`."
        )
    return converted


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
    return jax.device_put(array, sharding)


def to_host(array: AnyArray) -> jax.Array:
    """As in neural-tangents, a JAX array on the CPU."""
    if not getattr(array, "is_fully_addressable", True):
        from jax.experimental import multihost_utils

        array = multihost_utils.process_allgather(array, tiled=True)
    return jax.device_put(array, jax.local_devices(backend="cpu")[0])
