"""Notices when a user's kernel function is no longer the one that a predictor was trained with."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np

from ntkbatch._core import arrays
from ntkbatch._core.selection import pick, substitute
from ntkbatch._jaxpr import comparison, staleness


class Trained:
    """`function` as it is now, known by its call on a few examples."""

    def __init__(
        self,
        function: Callable[..., object],
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> None:
        self._digest = functools.partial(_digest, function, jax.tree.map(_outlined, (args, kwargs)))
        code = function, staleness.static_parts(jax.tree.structure(function))
        self._watch = staleness.Watch(code, self._digest)

    def require_unchanged(self) -> None:
        if not self._watch.is_unchanged(self._digest):
            raise ValueError(
                "The kernel function has changed since this predictor was trained, through a "
                "variable or an attribute that it reads. Train again, or bind the value when you "
                "make the function, as in `functools.partial(f, gamma=gamma)`."
            )


def _outlined(leaf: object) -> object:
    is_traced = isinstance(leaf, jax.core.Tracer)
    return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) if is_traced else leaf  # type: ignore[attr-defined]


def _digest(function: Callable[..., object], call: object) -> object:
    """Its jaxpr, or for want of one its values."""
    leaves, treedef = jax.tree.flatten(call)
    are_data = list(map(arrays.is_array_or_shape, leaves))

    def run(*data: object) -> object:
        args, kwargs = jax.tree.unflatten(treedef, substitute(are_data, data, leaves))
        return function(*args, **kwargs)

    with contextlib.suppress(Exception):
        return comparison.digest(jax.make_jaxpr(run)(*pick(are_data, leaves)))
    with contextlib.suppress(Exception):  # Its true calls report whatever is wrong.
        values = run(*map(arrays.in_memory, pick(are_data, leaves)))
        return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(values)]
    return None
