"""The two sets of examples, each with its share of the keywords."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ntkbatch._core import arrays, compat
from ntkbatch._core.node import Node
from ntkbatch._core.types import PyTree
from ntkbatch._empirical.finite_network import Network
from ntkbatch._empirical.mixed import Mixed, spread
from ntkbatch._engine.analysis import call
from ntkbatch._engine.jobs import transfer


class Sets(Node):
    """The data of one call. A keyword that is a pair is split; any other goes to both sets."""

    _children = ("first", "second")
    first: Mixed
    second: Mixed | None
    """None if it is the first. Each holds `(x, keywords)`."""
    rows: frozenset[str]
    """The pairs that have a row for each example."""
    pairs: frozenset[str]

    def __init__(
        self, x1: object, x2: object, keywords: dict[str, Any], rows: frozenset[str] | None = None
    ) -> None:
        """A tile is told its `rows`: another keyword may happen to be as long as its side."""
        if x1 is None:
            raise TypeError("The kernel function needs its first set of examples, `x1`.")
        alone = arrays.second_set(x2) is None
        x1 = arrays.as_examples(x1, "x1")
        x2 = x1 if alone else arrays.as_examples(x2, "x2")
        if rows is None:
            rows = frozenset(n for n, v in keywords.items() if call.is_pair(n, v, x1, x2, alone))
        pairs = rows | {n for n, v in keywords.items() if type(v) is tuple and len(v) == 2}
        first, second = dict(keywords), dict(keywords)
        for name in pairs:
            one, other = keywords[name]
            first[name], second[name] = one, one if alone and other is None else other
        same = alone and all(first[name] is second[name] for name in pairs)
        self._set(
            first=Mixed((x1, first)),
            second=None if same else Mixed((x2, second)),
            rows=rows,
            pairs=pairs,
        )

    def holding(self, first: Mixed, second: Mixed) -> "Sets":
        return self._replace(first=first, second=second)

    def sliced(self, data: Mixed) -> list[bool]:
        """For each array of a set, whether `batch` cuts it."""
        tree = data.tree()
        return data.of_arrays(spread((True, {name: name in self.rows for name in tree[1]}), tree))

    def keyed(self) -> tuple[Mixed, Mixed]:
        """Both sets. The second has the first's `rng` only if its examples are the same."""
        if self.second is None:
            return self.first, self.first
        (x1, _), (x2, keywords) = self.first.tree(), self.second.tree()
        key = keywords.get("rng")
        if "rng" in self.pairs or not arrays.is_array_or_shape(key):
            return self.first, self.second
        same = transfer.are_equal(jax.tree.leaves(x1), jax.tree.leaves(x2))
        keywords["rng"] = lax.select(jnp.asarray(same), key, jax.random.fold_in(key, 1))
        return self.first, Mixed((x2, keywords))


def per_device(network: Network, data: Sets) -> Network:
    """In a `shard_map`, each device's own copy, or JAX would sum derivatives over the devices."""
    if not compat.is_per_device():
        return network
    results = [outputs(network, network.weights, side, data.rows) for side in data.keyed()]
    varying = frozenset().union(*map(compat.varying_axes, jax.tree.leaves((results, network))))
    return jax.tree.map(lambda x: compat.vary(x, varying), network)


def outputs(
    network: Network, weights: Sequence[jax.Array], data: Mixed, rows: frozenset[str]
) -> PyTree:
    """The network's outputs on one set."""
    x, keywords = data.tree()
    return network(weights, x, keywords, rows)
