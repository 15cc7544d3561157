"""The keywords of `apply_fn` and `kernel_fn` that travel through a network to its layers."""

import contextlib
import contextvars
import numbers
import weakref
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from ntkbatch._core.spelling import check_keywords
from ntkbatch._network import inputs
from ntkbatch._network.requirements import Requirements

if TYPE_CHECKING:
    from ntkbatch._network.layer import Layer

_requirements: "weakref.WeakKeyDictionary[Layer, Requirements]" = weakref.WeakKeyDictionary()
_passed: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar(
    "passed", default=frozenset()
)


def requirements_of(layer: "Layer") -> Requirements:
    """`layer._requirements()`, which walks the whole network, found once."""
    if layer not in _requirements:
        _requirements[layer] = layer._requirements()
    return _requirements[layer]


def check(who: str, given: Collection[str], known: Collection[str], layer: "Layer") -> None:
    """Refuses a keyword that no layer can take. A user's own layer may take any."""
    unknown = [name for name in given if name not in known and name not in _passed.get()]
    if unknown and not requirements_of(layer).foreign:
        check_keywords(who, unknown, known)


@contextlib.contextmanager
def passing(names: Collection[str]) -> Iterator[None]:
    """While a user's layer runs: it may hand its keywords on to layers of ours that it wraps."""
    token = _passed.set(_passed.get() | set(names))
    try:
        yield
    finally:
        _passed.reset(token)


def mask_constant(value: Any) -> Any:
    """As a Python float where possible, which is then compared in each input's own precision."""
    if value is None:
        return None
    if isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct) and not value.shape:
        return value
    if isinstance(value, jax.Array | np.ndarray | np.generic) and not value.shape:
        value = value.item()
    if not isinstance(value, numbers.Real):
        raise TypeError(
            f"`mask_constant` must be the one number (or NaN) that marks hidden entries, but is "
            f"{value!r}."
        )
    return float(value)


def outline(given: dict[str, Any]) -> dict[str, Any]:
    """As much of the keywords as a dry run reads: which of their parts are None."""
    pattern = given["pattern"]
    if isinstance(pattern, list | tuple):
        pattern = tuple(None if part is None else True for part in pattern)
    elif pattern is not None:
        pattern = True
    return {"pattern": pattern, "mask_constant": None if given["mask_constant"] is None else True}


def check_whole_positions(who: str, sources: Any, data: Any, constant: Any) -> None:
    """Refuses concrete inputs that hide some channels of a position and not others."""
    if not isinstance(constant, float):
        return
    for given in data:
        for k, x in zip(inputs.leaves(sources), inputs.leaves(given), strict=False):
            if isinstance(x, jax.core.Tracer) or inputs.is_kernel(x):
                continue
            x = np.asarray(x)
            mask = np.isnan(x) if np.isnan(constant) else x == constant
            if (mask.any(k.channel_axis) != mask.all(k.channel_axis)).any():
                raise NotImplementedError(
                    f"{who} gets positions at which `mask_constant` hides some channels and not "
                    "others, which a kernel cannot describe. Hide whole positions, or put a "
                    "Dense before it."
                )
