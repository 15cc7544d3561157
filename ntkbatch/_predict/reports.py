"""Telling the user what went wrong, from compiled code too."""

import contextlib
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ntkbatch._core import accuracy, compat
from ntkbatch._core.types import AnyArray, Scalar
from ntkbatch._engine.jobs import transfer
from ntkbatch._predict import precision
from ntkbatch._runtime import devices, memory

_WORTH_CHECKING = 2**26
_UNCHECKED = (
    "JAX has no CPU backend, so under `jit`, `vmap` and `grad` a prediction cannot report that it "
    "is inaccurate. Add one, as in JAX_PLATFORMS=cuda,cpu."
)


def is_traced(tree: object) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def now_if_known(tree: object) -> contextlib.AbstractContextManager[None]:
    """Leaves the caller's transforms if `tree` holds none of their values.

    What is computed there can be checked and kept.
    """
    known = compat.is_tracing() and not compat.is_per_device() and not is_traced(tree)
    return compat.outside_transforms() if known else contextlib.nullcontext()


def report(
    due: ArrayLike, message: str, *values: ArrayLike, error: type[Exception] | None = None
) -> None:
    """If `due`, raises `error` or else warns, with `values` put into `message`."""
    if not is_traced((due, values)):
        if due and error:
            raise error(message.format(*map(np.asarray, values)))
        _warn(message, due, *values)
        return
    if not devices.has_cpu_backend():
        _warn(_UNCHECKED, True)
        return
    tell = functools.partial(jax.debug.callback, functools.partial(_warn, message))
    values = jax.tree.map(lax.stop_gradient, values)
    lax.cond(due, lambda: tell(due, *values), lambda: None)


def _warn(message: str, due: ArrayLike, *values: ArrayLike) -> None:
    if np.asarray(due):  # Under `vmap` the callback runs for every value.
        accuracy.warn(message.format(*map(np.asarray, values)))


@jax.jit
def _count_nonfinite(array: Array) -> Array:
    return jnp.sum(~jnp.isfinite(array), dtype=np.float32)


def require_finite(tree: object, name: str, advice: str = "Remove or replace them.") -> None:
    message = f"{name} has non-finite entries (NaN or infinity): {{:.0f}} of them. {advice}"
    for leaf in jax.tree.leaves(precision.all_rounded(tree)):
        if isinstance(leaf, jax.Array):
            with now_if_known(leaf):
                count = _count_nonfinite(leaf)
                due = count > 0
        else:
            parts = (leaf[window] for window in transfer.slabs(leaf.shape, leaf.dtype.itemsize))
            count = sum(np.size(part) - np.isfinite(part).sum() for part in parts)
            due = count > 0
        report(due, message, count, error=accuracy.NonFiniteError)


def require_range(
    value: Scalar | np.ndarray, name: str, test: Callable[[AnyArray], AnyArray], wanted: str
) -> None:
    array = jnp.asarray(value) if is_traced(value) else np.asarray(value, float)
    report(~test(array).all(), f"`{name}` must be {wanted}, but is {{}}.", array, error=ValueError)


def has_room(needed: float) -> bool:
    return needed <= _WORTH_CHECKING or memory.has_room(needed, (devices.default_device(),))


def require_room(needed: float, what: str, advice: str) -> None:
    if not has_room(needed):
        free = memory.free_on((devices.default_device(),))
        raise memory.MemoryBudgetError(
            f"{what} needs {memory.format_bytes(needed)}, but {memory.format_bytes(free)} is "
            f"free. {advice}",
            int(needed),
            free,
        )
