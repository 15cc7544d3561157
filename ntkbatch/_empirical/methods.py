"""Three ways to compute J(x1) J(x2)^T, and the loop that takes outputs and parameters in parts."""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ntkbatch._core import compat
from ntkbatch._core.division import ceil_div, even_piece
from ntkbatch._empirical import channels_last
from ntkbatch._empirical.axes import Axes
from ntkbatch._empirical.examples import Examples
from ntkbatch._empirical.structured import backward, terms
from ntkbatch._empirical.structured.contraction import Contraction
from ntkbatch._empirical.structured.tape import Tape
from ntkbatch._empirical.structured.terms import Dense, Local, Outer

Result = TypeVar("Result")
Picks = tuple[Array, ...]
"""The indices of a block's diagonal, free and traced entries."""


class NtkImplementation(enum.IntEnum):
    """How an empirical NTK is computed. All give the same values.

    See Novak, Sohl-Dickstein and Schoenholz (2022), "Fast Finite Width Neural Tangent Kernel".

    Attributes:
        AUTO: The one whose traced program should be fastest, of those that fit in memory.
        JACOBIAN_CONTRACTION: Computes both Jacobians and multiplies them.
        NTK_VECTOR_PRODUCTS: Computes each column by a backward pass on `x2` and a forward pass on
            `x1`.
        STRUCTURED_DERIVATIVES: Keeps the derivatives in weights as products of a layer's inputs
            and its cotangents, and contracts those.

    Example:
        >>> method = nb.NtkImplementation.JACOBIAN_CONTRACTION
        >>> ntk_fn = nb.empirical_ntk_fn(lambda w, x: x @ w, implementation=method)
        >>> ntk_fn(jnp.array([[1.0, 2.0]]), None, jnp.ones((2, 1))).tolist()
        [[5.0]]
    """

    AUTO = 0
    JACOBIAN_CONTRACTION = 1
    NTK_VECTOR_PRODUCTS = 2
    STRUCTURED_DERIVATIVES = 3


class Recipe(NamedTuple):
    """A method, and how much of the Jacobian it takes at once."""

    method: NtkImplementation
    room: int
    """The bytes that one intermediate array of a contraction should keep to."""
    outputs: int | None = None
    """How many entries of an output are differentiated together. None for all."""
    groups: tuple[tuple[int, ...], ...] | None = None
    """The parameters that are differentiated together. None for all."""


def axes_for(method: NtkImplementation, axes: Axes, pair: Sequence[Examples], leaf: int) -> Axes:
    """`axes` with the axis of examples singled out, if the method can use it."""
    independent = all(side.study.independent for side in pair)
    if method == NtkImplementation.STRUCTURED_DERIVATIVES or (
        method == NtkImplementation.JACOBIAN_CONTRACTION and independent
    ):
        own = [side.study.outputs[leaf] for side in pair]
        return axes.with_example(own[0] if own[0] == own[1] else None)
    return axes


def nngp(pair: Sequence[Examples], every: Sequence[Axes]) -> list[Array]:
    def forward() -> list[list[Array]]:
        sides = pair[:1] if pair[0] is pair[1] else pair
        return [side.outputs(side.network.weights) for side in sides]

    outputs = (channels_last.rewritten(forward) if pair[0].study.convolves else forward)()
    kernels = []
    for axes, first, second in zip(every, outputs[0], outputs[-1], strict=True):
        dtype = _widest(first, second)
        left, right = (axes.grouped(y.astype(dtype), i) for i, y in enumerate((first, second)))
        kernels.append(axes.kernel(terms.inner(left, right, [0], [1, 3], [2])))
    return kernels


def ntk(pair: Sequence[Examples], leaf: int, axes: Axes, recipe: Recipe) -> Array:
    """The NTK of one output."""
    example = pair[0].study.outputs[leaf]
    separate = all(s.study.independent and s.study.outputs[leaf] == example for s in pair)
    if not (separate and axes.is_paired(example)) or pair[0].count == 1:
        return _in_parts(pair, leaf, axes_for(recipe.method, axes, pair, leaf), recipe)

    def matched(first: Sequence[Array], second: Sequence[Array]) -> Array:
        one = pair[0].one(first)
        ones = one, one if pair[0] is pair[1] else pair[1].one(second)
        shapes = ones[0].shapes[leaf], ones[1].shapes[leaf]
        return _in_parts(ones, leaf, dataclasses.replace(axes, shapes=shapes), recipe)

    # Example i meets only example i, so the work is in step with one set.
    in_axes = [list(side.study.inputs) for side in pair]
    kernels = jax.vmap(matched, in_axes)(*(side.data.arrays for side in pair))
    if example in axes.traced:
        return kernels.mean(0)
    assert example is not None
    place = sum(1 if a in axes.diagonal else 2 * (a not in axes.traced) for a in range(example))
    return jnp.moveaxis(kernels.squeeze(1 + place), 0, place)


def _widest(*values: Array | jax.ShapeDtypeStruct) -> np.dtype:
    return functools.reduce(jnp.promote_types, (x.dtype for x in values), jnp.dtype(jnp.float32))


def _in_parts(pair: Sequence[Examples], leaf: int, axes: Axes, recipe: Recipe) -> Array:
    weights = pair[0].network.weights
    dtype = _widest(*weights, *(side.study.types[leaf] for side in pair))
    (diagonal, free1, traced, n1), (_, free2, _, n2) = axes.sizes(0), axes.sizes(1)
    if not weights or 0 in (*axes.sum_shape, traced):
        return axes.kernel(jnp.zeros(axes.sum_shape, dtype))
    varying = compat.varying_axes(weights[0])
    sizes = d, p, q, c = diagonal, free1, free2, traced
    if recipe.outputs is not None:
        # Free entries come first: every block of x1's must meet every block of x2's.
        q = even_piece(free2, recipe.outputs)
        whole_rows = recipe.method == NtkImplementation.NTK_VECTOR_PRODUCTS
        p = free1 if whole_rows else even_piece(free1, recipe.outputs)
        d = even_piece(diagonal, recipe.outputs // q)
        c = even_piece(traced, recipe.outputs // (q * d))
    sides = d, p, q, c
    counts = [1 if a == b else ceil_div(a, b) for a, b in zip(sizes, sides, strict=True)]
    contract = Contraction(((d, p, c), (d, q, c)), dtype, recipe.room)
    mirrored = pair[0] is pair[1] and counts[1:3] == [1, 1]
    blocks: list[Callable[..., Array]] = [
        _Block(pair, leaf, axes, group, contract, mirrored, recipe.method)
        for group in recipe.groups or (tuple(range(len(weights))),)
    ]
    if pair[0].study.convolves:
        blocks = list(map(channels_last.rewritten, blocks))
    if math.prod(counts) == len(blocks) == 1:
        return axes.kernel(blocks[0](*map(jnp.arange, sides)))

    def add(total: Array, step: Array) -> tuple[Array, None]:
        group, *index = jnp.unravel_index(step, (len(blocks), *counts))
        starts = [i * side for i, side in zip(index, sides, strict=True)]
        picks = [start + jnp.arange(side) for start, side in zip(starts, sides, strict=True)]
        branches = [lambda *xs, b=b: compat.vary(b(*xs), varying) for b in blocks]
        # Under `grad` each step is computed again, and nothing is saved from it.
        block = jax.checkpoint(lambda: lax.switch(group, branches, *picks))()
        corner = starts[0], starts[1], 0 * step, starts[2], 0 * step
        block += lax.dynamic_slice(total, corner, block.shape)
        return lax.dynamic_update_slice(total, block, corner), None

    zeros = jnp.zeros((d * counts[0], p * counts[1], n1, q * counts[2], n2), dtype)
    steps = jnp.arange(len(blocks) * math.prod(counts))
    total = lax.scan(add, compat.vary(zeros, varying), steps)[0]
    return axes.kernel(total[:diagonal, :free1, :, :free2])


@dataclasses.dataclass(frozen=True)
class _Block:
    """The share of some parameters in the NTK between some entries of one output."""

    pair: Sequence[Examples]
    leaf: int
    axes: Axes
    group: tuple[int, ...]
    contract: Contraction
    mirrored: bool
    """Whether both sides have the same Jacobian."""
    method: NtkImplementation

    def __call__(self, d: Array, p: Array, q: Array, c: Array) -> Array:
        if self.method == NtkImplementation.NTK_VECTOR_PRODUCTS:
            return self._columns(d, q, c)
        structured = self.method == NtkImplementation.STRUCTURED_DERIVATIVES
        jacobian = self._structured if structured else self._jacobian
        first = jacobian(self.pair[0], self._basis(0, (d, p, c)))
        second = first if self.mirrored else jacobian(self.pair[1], self._basis(1, (d, q, c)))
        _, _, n1, _, n2 = self.axes.sum_shape
        total = jnp.zeros((d.shape[0], p.shape[0], n1, q.shape[0], n2), self.contract.dtype)
        for left, right in zip(first, second, strict=True):
            if left is not None and right is not None:
                total += self.contract(left, right)
        return total

    def _basis(self, side: int, picks: Picks) -> Array:
        basis = self.axes.basis(side, picks, self.pair[side].study.types[self.leaf].dtype)
        return compat.vary(basis, compat.varying_axes(self.pair[side].network.weights[0]))

    def _output(self, side: Examples) -> tuple[Callable[[list[Array]], Array], list[Array]]:
        """The output as a function of the group's parameters, and their values."""
        weights = side.network.weights

        def output(chosen: list[Array]) -> Array:
            given = dict(zip(self.group, chosen, strict=True))
            return side.outputs([given.get(i, w) for i, w in enumerate(weights)])[self.leaf]

        return output, [weights[index] for index in self.group]

    def _pullback(self, side: Examples) -> Callable[[Array], list[Array]]:
        pull = jax.vjp(*self._output(side))[1]
        return lambda unit: pull(unit)[0]

    def _jacobian(self, side: Examples, basis: Array) -> Sequence[Dense | Outer | None]:
        def rows(side: Examples) -> list[Array]:
            return jax.vmap(self._pullback(side))(basis)

        if self.axes.example is None:
            return [Dense(value[:, None]) for value in rows(side)]
        return [Dense(jnp.swapaxes(value, 0, 1)) for value in side.each(rows)]

    def _structured(self, side: Examples, basis: Array) -> Sequence[Dense | Outer | None]:
        def of(side: Examples) -> Sequence[Dense | Outer | None]:
            shape, axis = side.shapes[self.leaf], self.axes.example
            count = 1 if axis is None else shape[axis]
            units = jnp.broadcast_to(basis, (basis.shape[0], *shape))
            seed = Local(units, None if count == 1 else axis)
            may_spread = count == 1 or not side.study.independent
            return backward.jacobian(Tape(*self._output(side)), seed, count, may_spread)

        try:
            return of(side)
        except backward.Spreads:  # A loop, say. One example at a time, it needs no rule.
            stacked = side.each(lambda one: [t and terms.unscaled(t) for t in of(one)])
            return [term and _unstacked(term) for term in stacked]

    def _columns(self, d: Array, q: Array, c: Array) -> Array:
        pull, push = self._pullback(self.pair[1]), pushforward(*self._output(self.pair[0]))
        columns = jax.vmap(lambda unit: self.axes.grouped(push(pull(unit)), 0))(
            self._basis(1, (d, q, c))
        )
        columns = columns.reshape(d.shape[0], q.shape[0], c.shape[0], *columns.shape[1:4])
        i, k = jnp.arange(d.shape[0])[:, None], jnp.arange(c.shape[0])[None]
        # (d, c, q, p). A pick out of range has a column of zeros, wherever it is read.
        entries = columns.at[i, :, k, d[:, None], :, c[None]].get(mode="clip")
        total = entries.astype(self.contract.dtype).sum(1)
        return jnp.swapaxes(total, 1, 2)[:, :, None, :, None]


def _unstacked(term: Dense | Outer) -> Dense | Outer:
    """One term, from those of single examples stacked along a leading axis."""
    if isinstance(term, Dense):
        return Dense(jnp.swapaxes(term.value[:, :, 0], 0, 1))
    cotangents = jnp.swapaxes(term.cotangents[:, :, 0], 0, 1)
    return term._replace(inputs=term.inputs[:, 0], cotangents=cotangents)


def pushforward(
    function: Callable[[list[Array]], Result], weights: list[Array]
) -> Callable[[list[Array]], Result]:
    """The map v -> J v. As the transpose of a backward pass, it serves `custom_vjp` too."""
    output, pull = jax.vjp(function, weights)
    push = jax.linear_transpose(pull, output)
    return lambda tangents: push((tangents,))[0]
