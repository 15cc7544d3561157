"""The forms in which a block of a Jacobian is held.

A term stands for the derivatives of O entries of each of n examples' outputs in one array: in
full, an array of shape (O, n, *shape). Each form is that array divided by the scalar `scale`.
"""

import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from ntkbatch._core.node import Node

einsum = functools.partial(jnp.einsum, precision=lax.Precision.HIGHEST)
Scale = Array | None
"""A scalar, or None for 1."""
Axes = Sequence[int]
Frame = tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]
"""Reshapes, each followed by a transpose."""


class Dense(NamedTuple):
    value: Array
    """(O, n, *shape)"""
    scale: Scale = None


class Local(NamedTuple):
    """Example i has derivatives only in part i of `axis`, so all examples share one array."""

    value: Array
    """(O, *shape)"""
    axis: int | None
    """None if there is one example."""
    scale: Scale = None


class Outer(Node):
    """A sum over T positions of outer products, in each of G groups of weights.

    A matrix product has one position, a convolution one for each pixel. For a look-up, `inputs`
    holds the indices of one-hot vectors.
    """

    _children = ("inputs", "cotangents", "scale")
    inputs: Array
    """(n, G, T, I), or (n, T) for a look-up"""
    cotangents: Array
    """(O, n, G, T, J)"""
    scale: Scale
    width: int
    """I"""
    frame: Frame
    """From (G, J, I) to the shape of the array."""

    def __init__(
        self, inputs: Array, cotangents: Array, scale: Scale, width: int, frame: Frame
    ) -> None:
        self._set(inputs=inputs, cotangents=cotangents, scale=scale, width=width, frame=frame)

    @property
    def is_lookup(self) -> bool:
        return self.inputs.ndim == 2

    @property
    def layout(self) -> Hashable:
        """Equal for terms whose factors mean the same entries of the array."""
        _, _, groups, _, columns = self.cotangents.shape
        return self.is_lookup, groups, columns, self.width, self.frame

    def products(self) -> Array:
        """(n, G, O, J, I), without the scale."""
        if not self.is_lookup:
            return einsum("ongtj,ngti->ngoji", self.cotangents, self.inputs)

        def table(ids: Array, cotangents: Array) -> Array:
            rows = jax.ops.segment_sum(jnp.moveaxis(cotangents, 2, 0), ids, self.width)
            return rows.transpose(2, 1, 3, 0)

        return jax.vmap(table, (0, 1))(self.inputs, self.cotangents)


Term = Dense | Local | Outer
Form = TypeVar("Form", bound=Term)


def scaled(value: Array, scale: Scale) -> Array:
    return value if scale is None else value * jnp.asarray(scale).astype(value.dtype)


def unscaled(term: Form) -> Form:
    """The same term with its scale multiplied in."""
    field = "cotangents" if isinstance(term, Outer) else "value"
    changes: dict[str, Any] = {"scale": None, field: scaled(getattr(term, field), term.scale)}
    return cast(Form, term._replace(**changes))


def by_example(value: Array, axis: int | None, count: int) -> Array:
    """`value` with a new leading axis of examples, and one example's part left on `axis`."""
    if axis is None:
        return jnp.broadcast_to(value[None], (count, *value.shape))
    shape = value.shape
    parts = value.reshape(*shape[:axis], count, shape[axis] // count, *shape[axis + 1 :])
    return jnp.moveaxis(parts, axis, 0)


def own_parts(term: Local, count: int) -> Array:
    """(O, n, *shape), with only each example's own part on the term's axis."""
    axis = None if term.axis is None else term.axis + 1
    return jnp.swapaxes(by_example(term.value, axis, count), 0, 1)


def dense(term: Term, count: int) -> Dense:
    if isinstance(term, Dense):
        return term
    if isinstance(term, Outer):
        value = term.products().transpose(2, 0, 1, 3, 4)
        for shape, order in term.frame:
            value = value.reshape(*value.shape[:2], *shape)
            value = value.transpose(0, 1, *(axis + 2 for axis in order))
        return Dense(value, term.scale)
    value = term.value[:, None]
    if term.axis is None:
        return Dense(value, term.scale)
    shape = (value.shape[0], count, *value.shape[2:])
    example, place = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (1, term.axis + 2))
    own = place // (shape[term.axis + 2] // count) == example
    return Dense(jnp.where(own, value, 0), term.scale)


def total(terms: Sequence[Term], count: int) -> Term:
    """The sum of the terms for one array, in the most compact form that holds it."""
    first = terms[0]
    if len(terms) == 1:
        return first
    outers = [t for t in terms if isinstance(t, Outer)]
    if len(outers) == len(terms) and all(t.layout == outers[0].layout for t in outers):
        # A weight that is used again has more positions.
        outers = list(map(unscaled, outers))
        return outers[0]._replace(
            inputs=jnp.concatenate([t.inputs for t in outers], 1 if outers[0].is_lookup else 2),
            cotangents=jnp.concatenate([t.cotangents for t in outers], 3),
        )
    if not all(isinstance(t, Local) and t.axis == getattr(first, "axis", -1) for t in terms):
        terms = [dense(term, count) for term in terms]
    parts = [unscaled(term) for term in terms if not isinstance(term, Outer)]
    return parts[0]._replace(value=functools.reduce(jnp.add, (part.value for part in parts)))


def merged(value: Array, *groups: Sequence[int]) -> Array:
    """`value` with its axes in the order of `groups`, and each group made one axis."""
    sizes = [math.prod(value.shape[axis] for axis in group) for group in groups]
    return value.transpose([axis for group in groups for axis in group]).reshape(sizes)


def inner(left: Array, right: Array, batch: Axes, rows: Axes, summed: Axes) -> Array:
    """The inner products of two arrays' rows, with axes (*batch, *rows of left, *rows of right).

    It is `einsum` as one plain matrix product, for which XLA copies neither operand.
    """
    shape = [left.shape[a] for a in (*batch, *rows)] + [right.shape[a] for a in rows]
    matrices = (merged(x, batch, rows, summed) for x in (left, right))
    return einsum("dak,dbk->dab", *matrices).reshape(shape)


def frame_of(shape: Sequence[int], order: Sequence[int]) -> Frame:
    """The frame for an array of `shape` whose axes lie in (G, J, I) in this `order`."""
    undo = tuple(order.index(axis) for axis in range(len(shape)))
    return ((tuple(shape[axis] for axis in order), undo),)
