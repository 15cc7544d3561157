"""Telling the user what went wrong, from compiled code too."""

import contextlib
import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from ntkbatch._core import accuracy, compat
from ntkbatch._core.arrays import is_traced
from ntkbatch._core.selection import pick
from ntkbatch._core.types import AnyArray, Scalar, TreeDef
from ntkbatch._engine.jobs import transfer
from ntkbatch._predict.numerics import host, precision
from ntkbatch._predict.tracing import callback, in_turn, ledger
from ntkbatch._predict.tracing.ledger import Report
from ntkbatch._runtime import devices

_MOST_NAMES = 4
_FEW_ENTRIES, _ENTRIES_AT_ONCE = 2**10, 2**18
_UNCHECKED = (
    "JAX has no CPU backend, so under `jit`, `vmap` and `grad` a prediction cannot report that it "
    "is inaccurate. Add one, as in JAX_PLATFORMS=cuda,cpu."
)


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
    if is_traced((due, values)):
        tell([Report(due, message, values, error is not None)])
    elif due:
        text = message.format(*map(np.asarray, values))
        if error:
            raise error(text)
        accuracy.warn(text)


def tell(reports: list[Report], named: Sequence[tuple[str, Array]] = ()) -> None:
    """Warns when the program runs. Under `vmap` it gives the index, and those `named` that vary."""
    if (found := ledger.current()) is not None:
        for each in reports:
            found.add(each)
    elif reports and not devices.has_cpu_backend():
        accuracy.warn(_UNCHECKED)
    elif reports:
        values, structure = jax.tree.flatten(reports)
        listener = functools.partial(_warn, structure, [name for name, _ in named])
        due = functools.reduce(jnp.logical_or, (each.due for each in reports))
        callback.call(listener, due, [*values, *(lax.stop_gradient(x) for _, x in named)])


def _warn(
    structure: TreeDef,
    names: list[str],
    index: tuple[int, ...],
    values: list[np.ndarray],
    mapped: list[bool],
) -> None:
    count, place = structure.num_leaves, ""
    if index:
        pairs = pick(mapped[count:], list(zip(names, values[count:], strict=True)))
        known = list(dict.fromkeys(f"{name}={value:g}" for name, value in pairs))[:_MOST_NAMES]
        place = f"At index {index[0] if len(index) == 1 else index} of `vmap`"
        place += f" ({', '.join(known)}): " if known else ": "
    for each in structure.unflatten(values[:count]):
        if each.due:
            accuracy.warn(place + each.message.format(*each.values))


@jax.jit
def _count_nonfinite(array: Array) -> Array:
    return jnp.sum(~jnp.isfinite(array), dtype=np.float32)


def _count_in_turn(array: Array) -> Array:
    """XLA may copy what it sums, which `vmap` would make a copy of every value's."""
    if not is_traced(array) or ledger.current() or array.size < _FEW_ENTRIES:
        return _count_nonfinite(array)
    width = max(_ENTRIES_AT_ONCE // array.size, 1)
    return in_turn.call(_count_nonfinite, (lax.stop_gradient(array),), (width,), is_closed=True)


def require_finite(tree: object, name: str, advice: str = "Remove or replace them.") -> None:
    message = f"{name} has non-finite entries (NaN or infinity): {{:.0f}} of them. {advice}"
    count: Array | int
    due: Array | bool
    for leaf in jax.tree.leaves(precision.all_rounded(tree)):
        leaf = host.near(leaf)
        if isinstance(leaf, jax.Array):
            with now_if_known(leaf):
                count = _count_in_turn(leaf)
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
