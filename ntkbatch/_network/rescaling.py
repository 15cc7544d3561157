"""Whether a call needs the units of `_fusion.units`, and the reference rules run in them."""

import copy
import dataclasses
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._layers.activations.activation import Activation, Erf, Rectifier
from ntkbatch._layers.activations.powers import Sign
from ntkbatch._layers.affine import Affine
from ntkbatch._layers.branching import FanOut, Identity
from ntkbatch._layers.combinators import parallel
from ntkbatch._layers.merging import FanInSum
from ntkbatch._layers.pooling import Flatten, Pool
from ntkbatch._layers.regularizers import Dropout, LayerNorm
from ntkbatch._layers.repetition import repeat
from ntkbatch._network.inputs import is_kernel
from ntkbatch._network.layer import Layer
from ntkbatch._network.state import KernelState
from ntkbatch._program import ops, units
from ntkbatch._program.units import Scale

# As a share of the type's largest exponent: how far weights, and apart from them inputs, may take
# a variance from 1 before a call pays for units.
_TAME = 5 / 16
_EXTREME = 96

_reaches: weakref.WeakKeyDictionary[Layer, float] = weakref.WeakKeyDictionary()


def is_tame(layer: Layer, dtype: Any) -> bool:
    """Whether the hyperparameters are known, and no run of layers scales a variance far."""
    if not all(isinstance(h, float | np.ndarray) for h in jax.tree.leaves(layer)):
        return False
    totals = list(itertools.accumulate(_gains(layer), initial=0.0))
    return is_ordinary(max(totals) - min(totals), dtype)


def _gains(layer: Layer) -> Iterator[float]:
    """log2 of what each layer does to a variance, roughly. Other coefficients go up and down."""
    kinds = Affine | Activation | FanInSum | repeat
    for part in jax.tree.leaves(layer, lambda node: isinstance(node, kinds)):
        if isinstance(part, repeat):
            inner = list(_gains(part.layer))
            yield from (*inner, sum(inner) * (part.n - 1))
        elif isinstance(part, FanInSum):
            yield 1.0
        elif isinstance(part, Rectifier):
            yield _level(math.hypot(*part._slopes())) - 1
        elif isinstance(part, Affine):
            yield from (_level(part.b_std), -_level(part.b_std), _level(part.W_std))
        elif isinstance(part, Erf):
            yield from (_level(part.b), _level(part.a), _level(part.c), -_level(part.c))


def _level(root: Any) -> float:
    return 2 * math.log2(abs(root)) if root else 0.0


def reach(data: Any, axis: int | None, mask_constant: Any) -> float | None:
    """The largest |log2| of an example's largest square. Blank, bad and hidden entries don't count.

    None if the inputs cannot be seen without waiting for a device or reading a disk.
    """
    found = 0.0
    for x in jax.tree.leaves(data, is_kernel):
        if isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer):
            devices: list[Any] = list(x.sharding.device_set)
            x = np.asarray(x) if len(devices) == 1 and devices[0].platform == "cpu" else x
        if type(x) is not np.ndarray or not isinstance(mask_constant, float | None):
            return None
        if x.dtype.kind != "f" or x.dtype.itemsize < 4 or not x.size:
            continue
        shown: Any = True
        if mask_constant is not None:
            low, high = np.sort(mask_constant * np.array([1 - 1e-6, 1 + 1e-6]))
            shown = (x == x) if math.isnan(mask_constant) else (x < low) | (x > high)
        others = tuple(np.delete(np.arange(x.ndim), axis or 0))
        peaks = np.maximum(*(abs(f(others, initial=0, where=shown)) for f in (x.max, x.min)))
        peaks = peaks[(peaks > 0) & (peaks < np.inf)]
        found = max(found, 2 * float(np.abs(np.log2(peaks)).max(initial=0)))
    return found


def forgets_scale(layer: Layer) -> bool:
    """Whether an ordinary output may come from an extreme input through ordinary weights."""
    parts = jax.tree.leaves(layer, lambda node: isinstance(node, LayerNorm | Sign))
    return any(isinstance(part, Layer) for part in parts)


def is_ordinary(level: float, dtype: Any) -> bool:
    return bool(level <= _TAME * np.finfo(dtype).maxexp)


def outgrows_float32(layer: Layer, inputs_reach: float | None) -> bool:
    """Whether the square of an input or of a known hyperparameter is near the end of its range.

    Units serve only homogeneous layers, and float64 then serves the others too.
    """
    if layer not in _reaches:
        known = {h for h in jax.tree.leaves(layer) if isinstance(h, float)}
        _reaches[layer] = max((abs(_level(h)) for h in known), default=0.0)
    return max(inputs_reach or 0, _reaches[layer]) > _EXTREME


@dataclasses.dataclass(frozen=True)
class Scaled:
    """A kernel in the unit of its scale."""

    k: KernelState
    scale: Scale

    def in_unit(self, unit: Any) -> KernelState:
        return self.k.map(lambda matrix: units.times(matrix, 2 * (self.scale.unit - unit)))


def run(steps: Iterable[tuple[Layer, str]], items: Any) -> Any:
    """Maps `Scaled` kernels, or nested lists of them, through a chain of layers."""
    for step, place in steps:
        items = _through(step, place, items)
    return items


def _through(step: Any, place: str, items: Any) -> Any:
    if isinstance(step, Identity | FanOut):
        return step._kernel(items, place)
    if isinstance(step, parallel):
        return type(items)(run(one._chain(at), x) for one, at, x in step._branches(items, place))
    if isinstance(step, FanInSum) and isinstance(items, list | tuple):
        total = units.of_sum([item.scale for item in items])
        return Scaled(step._kernel([item.in_unit(total.unit) for item in items], place), total)
    if isinstance(items, Scaled) and (found := _in_units(step, place, items)) is not None:
        return found
    states = step._kernel(jax.tree.map(lambda item: item.in_unit(0), items), place)
    ordinary = Scale.ordinary(jax.tree.leaves(items)[0].scale.unit.dtype)
    return jax.tree.map(lambda k: Scaled(k, ordinary), states)


def _in_units(step: Any, place: str, item: Scaled) -> Scaled | None:
    """The output of a layer that can take its input in any unit. Others get true values."""
    k, scale = item.k, item.scale
    if isinstance(step, Pool | Flatten | Dropout):
        return Scaled(step._kernel(k, place), scale)
    if isinstance(step, LayerNorm):
        unit = jnp.maximum(scale.unit, 0)
        eps = jnp.asarray(step.eps, unit.dtype)
        least = jnp.minimum(eps, jnp.finfo(eps.dtype).tiny)
        step = _changed(step, eps=jnp.maximum(units.times(eps, -2 * unit), least))
        return Scaled(step._kernel(item.in_unit(unit), place), Scale.ordinary(unit.dtype))
    if isinstance(step, Affine):
        weights = step._roots(k)
        if len(k.spatial) != len(weights.window.shape if weights.window else k.spatial):
            return None  # The layer itself says what is wrong.
        op, scale = units.step(weights, scale, k.spatial, k.ntk is not None)
        result = step._kernel(k.replace(coefficients=op), place)
        return Scaled(result.replace(coefficients=None), scale)
    if isinstance(step, Rectifier | Erf) or getattr(step, "_power", None) is not None:
        op, scale = units.step(step._lower(k), scale, k.spatial, k.ntk is not None)
        step = _changed(step, a=op.a, b=op.b, c=op.c) if isinstance(op, ops.Erf) else step
        return Scaled(step._kernel(k, place), scale)
    return None


def _changed(layer: Layer, **fields: Any) -> Layer:
    twin = copy.copy(layer)
    twin._set(**fields)
    return twin
