"""Whether a call's kernels might leave the range of their type, and so need units or float64."""

import itertools
import math
import weakref

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core.types import Device
from ntkbatch._network.inputs import is_kernel
from ntkbatch._network.rule import KernelRule, log_variance

# As a share of the type's largest exponent: how far weights, and apart from them inputs, may take
# a variance from 1 before a call pays for units.
_ORDINARY = 5 / 16
_EXTREME = 96

_reaches: weakref.WeakKeyDictionary[KernelRule, float] = weakref.WeakKeyDictionary()


def is_ordinary(reach: float, dtype: np.dtype) -> bool:
    return bool(reach <= _ORDINARY * np.finfo(dtype).maxexp)


def needs_units(layer: KernelRule, ordinary_inputs: bool | None, dtype: np.dtype) -> bool:
    """`ordinary_inputs` is None if they cannot be seen."""
    if ordinary_inputs is False or (ordinary_inputs is None and _forgets_scale(layer)):
        return True
    if not all(isinstance(h, float | np.ndarray) for h in jax.tree.leaves(layer)):
        return True
    totals = list(itertools.accumulate(layer._gains(), initial=0.0))
    return not is_ordinary(max(totals) - min(totals), dtype)


def _forgets_scale(layer: KernelRule) -> bool:
    return layer._forgets_scale or any(map(_forgets_scale, layer._parts()))


def reach(data: object, axis: int | None, mask_constant: object) -> float | None:
    """The largest |log2| of an example's largest square. Blank, bad and hidden entries don't count.

    None if the inputs cannot be seen without waiting for a device or reading a disk.
    """
    largest = 0.0
    for x in jax.tree.leaves(data, is_kernel):
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
            devices: list[Device] = list(x.sharding.device_set)
            x = np.asarray(x) if len(devices) == 1 and devices[0].platform == "cpu" else x
        if type(x) is not np.ndarray or not isinstance(mask_constant, float | None):
            return None
        x = x.astype(np.float32) if x.dtype == jnp.bfloat16 else x
        # The squares of narrower types are well within the range of float32.
        if x.dtype.itemsize < (4 if x.dtype.kind == "f" else 8) or not x.size:
            continue
        if mask_constant is not None:
            low, high = np.sort(mask_constant * np.array([1 - 1e-6, 1 + 1e-6])).tolist()
            with np.errstate(over="ignore"):  # The bounds are compared in the type of x.
                hidden = np.isnan(x) if math.isnan(mask_constant) else (x >= low) & (x <= high)
            x = np.where(hidden, 0, x)
        others = tuple(other for other in range(x.ndim) if other != (axis or 0) % x.ndim)
        peaks = np.maximum(*(abs(f(others, initial=0)) for f in (x.max, x.min)))
        peaks = peaks[(peaks > 0) & (peaks < np.inf)]
        largest = max(largest, 2 * float(np.abs(np.log2(peaks)).max(initial=0)))
    return largest


def outgrows_float32(layer: KernelRule, inputs_reach: float | None) -> bool:
    """Whether the square of an input or of a known hyperparameter is near the end of its range.

    Units serve only homogeneous layers, and float64 then serves the others too.
    """
    if layer not in _reaches:
        known = {h for h in jax.tree.leaves(layer) if isinstance(h, float)}
        _reaches[layer] = max((abs(log_variance(h)) for h in known), default=0.0)
    return max(inputs_reach or 0, _reaches[layer]) > _EXTREME
