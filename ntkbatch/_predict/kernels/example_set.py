"""A training or test set: inputs, and the keywords that have a row for each."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from ntkbatch._core import arrays, compat
from ntkbatch._core.division import ceil_div
from ntkbatch._core.types import AnyArray, PyTree
from ntkbatch._engine.analysis import call
from ntkbatch._predict.numerics import host
from ntkbatch._runtime.progress import Progress

_Rows = TypeVar("_Rows")


class ExampleSet(NamedTuple):
    x: PyTree
    paired: dict[str, object]
    """This set's halves of the keywords that come as (for x1, for x2), such as `pattern`."""
    rng: object = None
    """A test set's own key, if it has one."""

    @classmethod
    def taken_from(cls, x: object, keywords: dict[str, object]) -> "ExampleSet":
        """The inputs `x` with their pairs, which are removed from `keywords`."""
        paired = {}
        for name, value in list(keywords.items()):
            if isinstance(value, tuple | list) and call.is_pair(name, value, x, x, True):
                paired[name] = arrays.as_examples(value[0], name)
                del keywords[name]
        return cls(x, paired)

    def size(self, axis: int) -> int:
        return jax.tree.leaves(self.x)[0].shape[axis]

    def take(self, index: AnyArray | slice, axis: int) -> "ExampleSet":
        def rows(array: Any) -> AnyArray:
            before = (slice(None),) * axis
            if not arrays.is_stored(array) or isinstance(index, slice):
                return host.near(array)[(*before, index)]
            distinct, places = np.unique(index, return_inverse=True)  # HDF5 reads no row twice.
            return getattr(array, "oindex", array)[(*before, distinct)].take(places, axis)

        return ExampleSet(jax.tree.map(rows, self.x), jax.tree.map(rows, self.paired), self.rng)

    def in_blocks(
        self, function: Callable[["ExampleSet"], _Rows], axis: int, most: int, show: bool | None
    ) -> _Rows:
        """Vectors with a number for each example, from blocks of one size: one program serves."""
        count = self.size(axis)
        if count <= most:
            return function(self)
        blocks = ceil_div(count, most)
        index = np.minimum(np.arange(blocks * ceil_div(count, blocks)), count - 1)
        index = index.reshape(blocks, -1)
        if compat.is_tracing():
            loaded = jax.tree.map(lambda x: jnp.asarray(arrays.in_memory(x)), self)
            each = jax.checkpoint(lambda rows: function(loaded.take(rows, axis)))
            return jax.tree.map(lambda x: x.ravel()[:count], jax.lax.map(each, index))
        parts = []
        with Progress(blocks, show, "block") as bar:
            for rows in index:
                parts.append(jax.tree.map(np.asarray, function(self.take(rows, axis))))
                bar.advance()
        return jax.tree.map(lambda *x: host.placed(np.concatenate(x)[:count]), *parts)
