"""One parameter's share of the NTK: the inner products of two terms, in the cheapest order.

Outputs come in blocks of (d diagonal, p or q free, c traced) entries, for examples a and b. Every
share has shape (d, p, a, q, b).
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import symbolic
from ntkbatch._core.division import ceil_div
from ntkbatch._empirical.examples import nominal
from ntkbatch._empirical.structured import terms
from ntkbatch._empirical.structured.terms import Dense, Outer, einsum

# What writing one entry to memory costs, and one multiply-add in a small matrix product, in
# multiply-adds of a large one.
_WRITE, _SMALL = 40, 3
# With more positions, finding equal indices by sorting beats comparing all pairs of them.
_FEW_LOOKUPS = 4


@dataclasses.dataclass(frozen=True)
class Contraction:
    blocks: tuple[tuple[int, ...], tuple[int, ...]]
    """(d, p, c) and (d, q, c)"""
    dtype: np.dtype
    room: int
    """The bytes that one intermediate array should keep to."""

    def __call__(self, first: Dense | Outer, second: Dense | Outer) -> Array:
        if isinstance(first, Outer) and isinstance(second, Outer) and first.layout == second.layout:
            first, second = self._widened(first), self._widened(second)
            share = self._cheapest(first, second)(first, second)
        else:
            first, second = (terms.dense(t, 1) for t in (first, second))
            share = self._gram(first.value, second.value)
        return terms.scaled(terms.scaled(share, first.scale), second.scale)

    def _widened(self, term: Outer) -> Outer:
        inputs = term.inputs if term.is_lookup else term.inputs.astype(self.dtype)
        return term._replace(inputs=inputs, cotangents=term.cotangents.astype(self.dtype))

    def _split(self, value: Array, side: int, axis: int = 0) -> Array:
        return value.reshape(*value.shape[:axis], *self.blocks[side], *value.shape[axis + 1 :])

    def _gram(self, first: Array, second: Array) -> Array:
        """From two arrays of shape (O, n, ...)."""
        left, right = (
            self._split(x.reshape(*x.shape[:2], math.prod(x.shape[2:])).astype(self.dtype), side)
            for side, x in enumerate((first, second))
        )
        return terms.inner(left, right, [0], [1, 3], [2, 4])

    def _cheapest(self, first: Outer, second: Outer) -> Callable[[Outer, Outer], Array]:
        _, a, g, t, j = map(nominal, first.cotangents.shape)
        _, b, _, s, _ = map(nominal, second.cotangents.shape)
        (d, p, c), q, i = map(nominal, self.blocks[0]), nominal(self.blocks[1][1]), first.width
        if first.is_lookup:
            return self._by_positions if s <= _FEW_LOOKUPS else self._by_sorting
        if t == s == 1:
            return self._by_positions
        pairs, entries = a * b * g, d * p * q
        inputs = pairs * t * s * (i + _WRITE)
        costs = {
            self._by_products: (a * p * t + b * q * s) * d * c * g * i * j
            + (a * p + b * q) * d * c * g * i * j * _WRITE
            + pairs * entries * c * i * j,
            self._by_positions: inputs + pairs * t * s * entries * (c * j + _WRITE),
            self._by_carrying: inputs
            + pairs * t * d * q * c * j * (s + 2 * _WRITE)
            + pairs * entries * c * t * j * _SMALL,
        }
        return min(costs, key=costs.__getitem__)

    def _by_products(self, first: Outer, second: Outer) -> Array:
        """Multiplies the factors out, for as many of the weights' columns as there is room."""

        def share(*cotangents: Array) -> Array:
            left, right = (
                self._split(term._replace(cotangents=part).products(), side, 2)
                for side, (term, part) in enumerate(zip((first, second), cotangents, strict=True))
            )
            # (a, g, d, p, c, j, i)
            return terms.inner(left, right, [2], [0, 3], [1, 4, 5, 6]).transpose(0, 2, 1, 4, 3)

        both = first.cotangents, second.cotangents
        columns = both[0].shape[-1]
        size = sum(math.prod(map(nominal, x.shape[:3])) for x in both) * first.width
        parts = ceil_div(columns, max(self._fitting(size), 1))
        if parts == 1:
            return share(*both)
        side = ceil_div(columns, parts)
        padded = [jnp.pad(x, [(0, 0)] * 4 + [(0, parts * side - columns)]) for x in both]
        pieces = [jnp.moveaxis(x.reshape(*x.shape[:4], parts, side), 4, 0) for x in padded]
        (d, p, _), q = self.blocks[0], self.blocks[1][1]
        zeros = jnp.zeros_like(both[0], shape=(d, p, both[0].shape[1], q, both[1].shape[1]))
        part = jax.checkpoint(share)
        return lax.scan(lambda total, xs: (total + part(*xs), None), zeros, pieces)[0]

    def _by_positions(self, first: Outer, second: Outer) -> Array:
        """The inputs' inner products times the cotangents', summed over pairs of positions."""

        def share(second: Outer) -> Array:
            inputs = self._overlaps(first, second)
            if inputs.shape[0] == inputs.shape[2] == inputs.shape[4] == 1:
                # In this form XLA computes it once for a weight and its bias.
                gram = self._gram(first.cotangents, second.cotangents)
                return gram * inputs[0, :, 0, :, 0][None, None, :, None, :]
            left, right = self._split(first.cotangents, 0), self._split(second.cotangents, 1)
            gram = terms.inner(left, right, [0, 4], [1, 3, 5], [2, 6])  # (d, g, p, a, t, q, b, s)
            return (gram * inputs[None, :, None, :, :, None]).sum((1, 4, 7))

        (d, p, _), q = self.blocks[0], self.blocks[1][1]
        positions = math.prod(
            map(nominal, (*first.cotangents.shape[2:4], second.cotangents.shape[3]))
        )
        # With one position it is no larger than the result.
        size = (positions - 1) * math.prod(map(nominal, (d, p, q, first.cotangents.shape[1])))
        return self._in_columns(share, second, size)

    def _by_carrying(self, first: Outer, second: Outer) -> Array:
        """Carries the cotangents of x2 to the positions of x1, through the inputs' products."""

        def share(second: Outer) -> Array:
            left, right = self._split(first.cotangents, 0), self._split(second.cotangents, 1)
            carried = einsum("gatbs,dqcbgsj->gbatdqcj", self._overlaps(first, second), right)
            return einsum("dpcagtj,gbatdqcj->dpaqb", left, carried)

        rows, _, _, s, j = map(nominal, second.cotangents.shape)
        size = math.prod(map(nominal, first.cotangents.shape[1:4])) * (s + 2 * rows * j)
        return self._in_columns(share, second, size)

    def _by_sorting(self, first: Outer, second: Outer) -> Array:
        """For look-ups: each example of x2 makes a table of the few rows that it uses."""
        left = self._split(first.cotangents[:, :, 0], 0)

        def column(ids: Array, cotangents: Array) -> Array:
            used = jnp.sort(ids)
            places = jnp.searchsorted(used, ids)
            table = jax.ops.segment_sum(jnp.swapaxes(cotangents[:, 0], 0, 1), places, len(ids))
            matches = jnp.minimum(jnp.searchsorted(used, first.inputs), len(ids) - 1)
            rows = jnp.where((used[matches] == first.inputs)[:, :, None, None], table[matches], 0)
            return einsum("dpcatj,atdqcj->dpaq", left, self._split(rows, 1, 2))

        def share(second: Outer) -> Array:
            return jax.vmap(column, (0, 1), 4)(second.inputs, second.cotangents)

        size = 2 * math.prod(map(nominal, (*first.cotangents.shape[1:], len(second.cotangents))))
        return self._in_columns(share, second, size)

    def _overlaps(self, first: Outer, second: Outer) -> Array:
        """The inner products of the inputs, (G, a, T, b, S)."""
        if first.is_lookup:
            equal = first.inputs[:, :, None, None] == second.inputs[None, None]
            return equal[None].astype(self.dtype)
        return terms.inner(first.inputs, second.inputs, [1], [0, 2], [3])

    def _fitting(self, size: int) -> int:
        return self.room // max(size * jnp.dtype(self.dtype).itemsize, 1)

    def _in_columns(self, share: Callable[[Outer], Array], second: Outer, size: int) -> Array:
        """`share`, for a few examples of x2 at a time if `size` entries for each are too many."""
        count, most = second.inputs.shape[0], max(self._fitting(size), 1)
        if symbolic.any_in([count]) or not size or most >= count:
            return share(second)
        parts = ceil_div(count, most)
        picks = jnp.minimum(jnp.arange(parts * ceil_div(count, parts)), count - 1).reshape(
            parts, -1
        )

        @jax.checkpoint
        def part(pick: Array) -> Array:
            inputs, cotangents = second.inputs[pick], second.cotangents[:, pick]
            return share(second._replace(inputs=inputs, cotangents=cotangents))

        shares = jnp.moveaxis(lax.map(part, picks), 0, 4)
        return shares.reshape(*shares.shape[:4], -1)[..., :count]
