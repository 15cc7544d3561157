"""Notices when a user's kernel function is no longer the one that a predictor was trained with."""

import contextlib
import functools
from collections.abc import Callable, Mapping

import jax
import numpy as np

from ntkbatch._core import arrays, compat
from ntkbatch._jaxpr import comparison, staleness


class Trained:
    """`function` as it is now, known by its call on a few examples."""

    def __init__(
        self,
        function: Callable[..., object],
        args: tuple[object, ...],
        kwargs: Mapping[str, object],
    ) -> None:
        self._digest = functools.partial(_digest, function, args, kwargs)
        code = function, staleness.static_parts(jax.tree.structure(function))
        self._watch = staleness.Watch(code, self._digest)

    def require_unchanged(self) -> None:
        if not self._watch.is_unchanged(self._digest):
            raise ValueError(
                "The kernel function has changed since this predictor was trained, through a "
                "variable or an attribute that it reads. Train again, or bind the value when you "
                "make the function, as in `functools.partial(f, gamma=gamma)`."
            )


def _digest(
    function: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> object:
    """Its jaxpr, or for want of one its values."""
    with compat.outside_transforms():
        with contextlib.suppress(Exception):
            traced = jax.make_jaxpr(lambda *sets: function(*sets, *args[2:], **kwargs))(*args[:2])
            return comparison.digest(traced)
        with contextlib.suppress(Exception):  # Its true calls report whatever is wrong.
            values = function(*jax.tree.map(arrays.in_memory, args[:2]), *args[2:], **kwargs)
            return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(values)]
    return None
